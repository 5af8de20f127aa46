"""The pages of the docs, and the blocks of code and output in them."""

import re

from tests.helpers import ROOT

CHAPTERS = sorted(ROOT.glob("docs/[0-9]*.md"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read(path):
    return path.read_text(encoding="utf-8")


def blocks(page):
    """(language, text) of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", read(page), re.S | re.M)


def shown_after(command):
    (shown,) = re.findall(rf"{re.escape(command)}\n```\n\n```text\n(.*?)```", "".join(map(read, CHAPTERS)), re.S)
    return shown


def lesson_runs(W):
    """(lesson, its options, lines shown) for each run on W ranks. The losses depend on Python's version."""
    pattern = rf"-node {W} -m lessons\.(\w+) (.*?) --steps \d+\n```\n\n```text\n((?s:.*?))```"
    for lesson, options, shown in re.findall(pattern, "".join(map(read, CHAPTERS))):
        yield lesson, options, [line for line in shown.splitlines() if not line.startswith(("step", "W = ", "..."))]
