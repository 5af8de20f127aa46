"""The docs' flags, names, commands and links, held to the code."""

import pkgutil
import re

import pytest

from dev import figures
from llmpy import flags
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OTHER_TOOLS = {"help", "standalone", "nnodes", "nproc-per-node", "rdzv-backend", "rdzv-endpoint", "rdzv-id", "nodes"}
OTHER_TOOLS |= {"node-rank", "master-addr", "master-port", "ntasks-per-node", "gpus-per-node", "requeue", "nvtx", "set"}
OTHER_TOOLS |= {"capture-range", "capture-range-end", "profile-from-start", "target-processes", "logdir"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(path):
    return path.read_text(encoding="utf-8")


@each_page
def test_flags_exist(page):
    for line in read(page).replace("\\\n", " ").splitlines():
        known = {*flags.DEFAULTS, *OTHER_TOOLS}
        tools = [ROOT / f"dev/{name}.py" for name in re.findall(r"\bdev\.(\w+)", line)]
        for tool in tools if "python " in line else ROOT.glob("dev/*.py"):  # a command is held to its own tool
            known |= set(re.findall(r'"--(\w+)"', read(tool) + read(ROOT / "dev/lab.py") * ("dev.lab" in read(tool))))
        known |= {"toy"} if "gpu-check" in line else set()
        assert set(re.findall(r"(?<![\w-])--([a-z][\w-]*)", line)) <= known, line


@each_page
def test_names_exist(page):
    text = read(page)
    for name in re.findall(r"`((?:train_gpt2|kernels|dist|profile_utils|llmpy|dev|tests)(?:\.\w+)+)`", text):
        if not name.endswith(".py"):
            pkgutil.resolve_name(name)
    for path in re.findall(r"\b(?:llmpy|dev|tests)/\w+\.py", text):
        assert (ROOT / path).exists(), path
    for path, selection in re.findall(r"pytest (tests/\w+\.py) -k (\w+)", text):
        assert re.search(rf"def test\w*{selection}", read(ROOT / path)), selection
    for target in re.findall(r"(?:^|`)make ([\w-]+)", text, re.M):
        assert f"\n{target}:" in read(ROOT / "Makefile"), target


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(path), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], anchor


def test_the_chapter_on_architecture_is_the_patch_that_is_tested():
    blocks = re.findall(r"```(python|diff)\n(.*?)```", read(ROOT / "docs/10-architecture.md"), re.S)
    shown = ["+" * (kind == "python") + line for kind, code in blocks for line in code.splitlines()]
    patch = re.findall(r"^[+-](?:def|  ).*", read(ROOT / "dev/patches/swiglu.patch"), re.M)
    needed = [line for line in patch if '"""' not in line and "self." not in line]
    assert [line for line in shown if line[0] in "+-" and line[1:]] == needed


def test_the_flag_reference_is_current():
    assert read(ROOT / "docs/flags.md").endswith(figures.flag_tables()), "run python -m dev.figures flags"


def test_the_readme_links_every_page_and_the_map_names_every_file():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in read(PAGES[0])] == []
    files = [path for folder in ("llmpy", "dev") for path in ROOT.glob(f"{folder}/*.py") if path.name[:2] != "__"]
    assert [path.name for path in files if f"`{path.name}`" not in read(ROOT / "docs/contributing.md")] == []
