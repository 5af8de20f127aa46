"""An edit to a file of a checkout runs as written, or is refused. None is ignored in silence."""

import ast
import re

import pytest

from llmpy.architectures.edits import SHIPPED
from tests.editing import MULT, WINDOW, checkout, edit_file
from tests.helpers import ROOT, metrics, python, slow, train

KERNELS, TRAINER, LLAMA = "kernels.py", "train_gpt2.py", "llmpy/architectures/llama.py"
TWINS = "plain: encoder; fused: layernorm, matmul, head, gelu, classifier, norm, adamw; flash (CPU): attention"
OPTIONS = "--num_iterations 3 --batch_size 2 --sequence_length 64 --learning_rate 0.03 --val_loss_every 0"
# Longer than the inputs of the check at start-up, so only the text shows that a twin would be wrong
LATE = "lambda x, f=gelu_forward: f(x) * (1 + (len(x) > 99))"
CLASS = "\n\nclass Kernels:"


def banner(title, output):
    return " ".join(re.search(rf"^{title} +(.*(\n {{9}}.*)*)", output, re.M)[1].split())


def test_the_record_of_the_shipped_code_is_current(tmp_path):
    python("-m dev.figures digests", checkout(tmp_path))
    written = (tmp_path / SHIPPED.relative_to(ROOT)).read_text()
    assert written == SHIPPED.read_text(), "bring the twins into line, then run python -m dev.figures digests"


def test_comments_docstrings_annotations_and_layout_are_no_edits(tokens, tmp_path):
    for path in [checkout(tmp_path) / KERNELS, tmp_path / TRAINER, tmp_path / "dist.py"]:
        text = ast.unparse(ast.parse(path.read_text("utf-8")))
        path.write_text("# notes\n\n" + text.replace('"""x', '"""Note. x').replace("dout: Tensor", "dout"), "utf-8")
    output = python(f"train_gpt2.py {tokens} --num_iterations 1 --output_dir run", tmp_path)
    assert banner("kernels", output) == TWINS and not re.search("^edited|^warning", output, re.M)
    assert not (tmp_path / "run/step_000001/source").exists()


@pytest.mark.slow
def test_the_installed_package_is_not_edited(wheel, tokens, tmp_path):
    output = python(f"-m llmpy {tokens} --num_iterations 1", tmp_path, PYTHONPATH=str(wheel))
    assert banner("kernels", output) == TWINS and not re.search("^edited", output, re.M)


@pytest.mark.parametrize(
    "announced, file, changes",
    [
        ("attention_forward", KERNELS, WINDOW),
        slow("rope_forward", LLAMA, ("(2 * i / hs)", "(0 * i / hs)")),
        ("gelu_forward", KERNELS, (CLASS, f"for name in ['gelu_forward']:\n    globals()[name] = {LATE}{CLASS}")),
        slow("Store in train_gpt2.py", TRAINER, ("else values[part]", "else 2 * values[part]")),
        slow("new_model", TRAINER, ("k = Kernels(**config.arch.new_kernels)", "k = Kernels(gelu_forward=torch.abs)")),
        slow("gelu_forward", KERNELS, ("(0.5 * h * (1 + t))", "(h * (1 + t))")),
        slow(
            "gelu_forward",
            KERNELS,
            ("self.__dict__.update(twins)", f"vars(self).update({{'gelu_forward': {LATE}}} | twins)"),
        ),
        slow("layernorm_forward", KERNELS, ("LAYERNORM_EPS = 1e-5", "LAYERNORM_EPS = 1e-3")),
        slow("block_forward", TRAINER, ("k.gelu_forward(s.fch)  #", "k.gelu_forward(9 * s.fch)  #")),
        slow("head_matrix", TRAINER, ("initialize, head_matrix\n", "initialize, lambda w: w.wte[:].flip(0)\n")),
        slow("weight morew", TRAINER, ('{"qkvw": (3', '{"morew": (C, C), "qkvw": (3')),
        slow("Config.mult", TRAINER, [x.replace("= 1.0", "= 2.0") for x in MULT]),
        slow("forward", TRAINER, ("    return lnf\n", "    return lnf / 2\n")),
        slow("chunked_loss", TRAINER, ("        losses[first", "        logits *= 2\n        losses[first")),
        slow("update in train_gpt2.py", TRAINER, ("model.t += 1 - skip", "model.t += 9 - skip")),
        slow("Schedule in train_gpt2.py", TRAINER, ("return learning_rate(", "return 2 * learning_rate(")),
        slow(
            "Ranks in dist.py",
            "dist.py",
            ("    def sum(", "    def sum(self, x):\n        return 2 * x\n\n    def _sum("),
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_an_edit_is_announced_and_stored_and_is_what_trains(announced, file, changes, tokens, tmp_path):
    options = f"{tokens} {OPTIONS} --architecture {'llama' if file == LLAMA else 'gpt2'}"
    stock = train(options, tmp_path / "stock")
    edit_file(checkout(tmp_path) / file, *changes)
    script = "import sys, train_gpt2\nfor name in 'auto', 'plain':\n"
    (tmp_path / "both.py").write_text(
        script + "    train_gpt2.main([*sys.argv[1:], '--kernels', name, '--output_dir', name])"
    )
    output = python(f"both.py {options}", tmp_path)
    assert announced in banner("edited", output).split(":")[0].split(", ") and "not using" not in output
    assert metrics(tmp_path / "auto") == pytest.approx(metrics(tmp_path / "plain"), abs=1e-5)
    assert metrics(tmp_path / "auto") != pytest.approx(stock, abs=1e-4)
    (copy,) = (tmp_path / "auto/step_000003/source").iterdir()
    assert copy.name == file.split("/")[-1] and copy.read_bytes() == (tmp_path / file).read_bytes()


@pytest.mark.parametrize(
    "old, new, flag, stock_value",
    [
        ("= 0, 1, 0.95", "= 9, 1, 0.95", "--weight_decay 9", 0.1),
        slow("= 0, 1, 0.95", "= 0, 1, 0.5", "--beta2 0.5", 0.95),
        slow("field(default=8,", "field(default=3,", "--optimizer muon --muon_lr_factor 3", 8),
        slow("warmup_iters: int = 0", "warmup_iters: int = 3", "--warmup_iters 3", 0),
        slow("    seed: int = 0,", "    seed: int = 7,", "--seed 7", None),
    ],
)
def test_an_edited_default_acts_like_its_flag_and_gives_way_to_it(old, new, flag, stock_value, tokens, tmp_path):
    *others, name, _ = flag.split()
    options = f"{tokens} {OPTIONS} {' '.join(others)}"
    given = f"{options} {name} {stock_value or 0}"
    stock, expected = train(given, tmp_path / "stock"), train(f"{options} {flag}", tmp_path / "flag")
    edit_file(checkout(tmp_path) / TRAINER, old, new)
    python(f"train_gpt2.py {options} --output_dir edited", tmp_path)
    python(f"train_gpt2.py {given} --output_dir given", tmp_path)
    assert metrics(tmp_path / "edited") == expected != stock == metrics(tmp_path / "given")


def test_a_default_of_new_model_reaches_the_model_and_keeps_the_twins(tmp_path):
    edit_file(checkout(tmp_path) / TRAINER, "loss_chunk: int = 512", "loss_chunk: int = 7")
    output = python('-c "import llmpy; m = llmpy.load(n_layer=1); print(m.loss_chunk, m.k)"', tmp_path)
    assert output == f"7 {TWINS}\n"


@pytest.mark.parametrize(
    "old, new, options, message",
    [
        ("else values[part]", "else 2 * values[part]", "--offload cpu", "would ignore your edit to Store"),
        slow("beta2: float = BETA2\n", "beta2: float = 0.5\n", "", "gives beta2 two defaults"),
        slow("t, loss_chunk, recompute)", "t, 7, recompute)", "", "new_model sets loss_chunk to 7"),
        slow(
            "isinstance(chunk.layout, MuonLayout):\n            done = update_with_muon(",
            "0:\n            print(",
            "--optimizer muon",
            "never calls k.muon",
        ),
    ],
)
def test_an_edit_that_a_run_would_ignore_is_refused(old, new, options, message, tokens, tmp_path):
    edit_file(checkout(tmp_path) / TRAINER, old, new)
    assert message in python(f"train_gpt2.py {tokens} --num_iterations 1 {options}", tmp_path, status=1)


@pytest.mark.slow
def test_an_edit_to_a_method_that_the_command_line_replaces_draws_a_warning(tokens, tmp_path):
    edit_file(checkout(tmp_path) / TRAINER, "| loss {record.loss:.6f}", "| LOSS {record.loss:.6f}")
    assert "uses only `step` of the edited Run" in python(f"train_gpt2.py {tokens} --num_iterations 1", tmp_path)


NOTEBOOK = f"""
import importlib, pathlib, llmpy, train_gpt2

def load():
    try:
        llmpy.load(n_layer=1, n_embd=8, n_head=1)
        print("loaded")
    except llmpy.UserError as error:
        print(error)

for name in {[TRAINER, KERNELS, "dist.py", "profile_utils.py", LLAMA]}:  # the first is before llmpy has seen it
    text = (path := pathlib.Path(name)).read_bytes()
    path.write_bytes(text + b"NEW = 1")
    load()
    path.write_bytes(text)
load()
path.write_bytes(text + b"NEW = 1")
importlib.reload(llmpy.architectures.llama)
load()
"""


def test_a_file_that_has_changed_since_it_was_imported_is_refused(tmp_path):
    (checkout(tmp_path) / "notebook.py").write_text(NOTEBOOK)
    names = [TRAINER, KERNELS, "dist.py", "profile_utils.py", "llama.py", "loaded", "llama.py"]
    assert [
        x.split(" has changed since it was imported")[0] for x in python("notebook.py", tmp_path).splitlines()
    ] == names


@pytest.mark.parametrize("name", [TRAINER, KERNELS, "dist.py", "profile_utils.py"])
def test_a_file_can_be_pasted_into_a_notebook(name):
    exec((ROOT / name).read_text(encoding="utf-8"), cell := {"__name__": "builtins"})
    assert cell["__source__"] == b""
