"""No edit to a file is lost or ignored: each is announced, kept in checkpoints, and reported if it came too late."""

import importlib
import json
import re
import shutil
import sys

import pytest
import torch

import kernels
import llmpy
from llmpy.architectures.edits import STOCK_STATEMENTS
from llmpy.architectures.sources import current_statements
from llmpy.imports import FOUR_FILES
from tests.editing import WINDOW, checkout, edit, edit_file
from tests.helpers import ROOT, build, metrics, python, train

LLAMA = "llmpy/architectures/llama.py"
EDITS = {  # by the name that a run announces
    "LAYERNORM_EPS": ("kernels.py", "LAYERNORM_EPS = 1e-5", "LAYERNORM_EPS = 1e-3"),
    "Kernels": ("kernels.py", "self.__dict__.update(twins)", "self.__dict__.update(twins, note=1)"),
    "parameter_shapes": ("train_gpt2.py", '"ln1w": (C,),', '"ln1w": (C,), "morew": (C,),'),
    "Chunk": ("train_gpt2.py", "self.v, self.layout.n_decay", "self.v, 0"),
    "Schedule": ("train_gpt2.py", "return learning_rate(step - 1", "return 2 * learning_rate(step - 1"),
    "MAX_SKIPPED": ("train_gpt2.py", "MAX_SKIPPED = 10", "MAX_SKIPPED = 11"),
    "_tokens_and_targets": ("train_gpt2.py", "batch[:, :-1], batch[:, 1:]", "batch[:, :-1], batch[:, :-1]"),
    "Ranks": ("dist.py", "    def wait(self) -> None:", "    def wait(self, unused: int = 0) -> None:"),
    "Record": ("profile_utils.py", "class Record:", "class Record(object):"),
    "_rotate": (LLAMA, "(2 * i / hs)", "(1 * i / hs)"),
}


def notebook(folder, code):
    (folder / "notebook.py").write_text(code)
    return python("notebook.py", folder)


def editing(file, old, new):
    """A line of a notebook that edits a file."""
    return f"p = pathlib.Path({file!r}); p.write_text(p.read_text('utf-8').replace({old!r}, {new!r}), 'utf-8')\n"


def test_the_record_of_the_shipped_text_is_current():
    assert current_statements() == STOCK_STATEMENTS, "run python -m dev.figures digests"


def test_every_edit_is_announced_and_copied(tokens, tmp_path):
    checkout(tmp_path)
    for file, old, new in EDITS.values():
        edit_file(tmp_path / file, old, new)
    output = python(f"train_gpt2.py {tokens} --architecture llama --num_iterations 1 --output_dir run", tmp_path)
    announced = re.search(r"^edited .*", output, re.M)[0]
    assert [name for name in EDITS if not re.search(rf"\b{name}\b", announced)] == []
    for file, *_ in EDITS.values():
        assert (tmp_path / "run/step_000001/source" / file.split("/")[-1]).read_bytes() == (
            tmp_path / file
        ).read_bytes()


@pytest.mark.parametrize("first", ["llmpy; llmpy.load", "train_gpt2"])
def test_every_edit_after_the_import_is_reported(first, tmp_path):
    code = f"import pathlib, {first}\n"
    edits = [edit for edit in EDITS.values() if "llmpy" in first or edit[0] != LLAMA]
    for file, old, new in edits:
        code += (
            editing(file, old, new) + "import llmpy; llmpy.load(architecture='llama', n_layer=1, n_embd=8, n_head=1)\n"
        )
        code += editing(file, new, old)
    reported = re.findall(r"warning: (\S+) has changed on the disk", notebook(checkout(tmp_path), code))
    assert reported == [file.split("/")[-1] for file, *_ in edits]


@pytest.mark.parametrize("name", EDITS)
def test_after_a_reload_an_edit_runs_or_is_refused(name, tmp_path):
    file, old, new = EDITS[name]
    code = f"import importlib, pathlib, llmpy, train_gpt2\nllmpy.load\n{editing(file, old, new + ' ')}"
    code += f"importlib.reload(importlib.import_module({file[:-3].replace('/', '.')!r}))\n"
    code += f"try: print(llmpy.load(architecture={'llama' if file == LLAMA else 'gpt2'!r}, n_layer=1).k)\n"
    output = notebook(checkout(tmp_path), code + "except llmpy.UserError as error: print(error)")
    runs = {"LAYERNORM_EPS": "as edited: layernorm", "_rotate": "as edited: rope"}
    assert runs.get(name, f"{file} has been reloaded") in output and "warning" not in output


def test_a_lost_edit_comes_back_from_the_checkpoint(tokens, tmp_path):
    """The file is put back while the run is going on, as when the next experiment is being prepared."""
    original = (checkout(tmp_path) / "kernels.py").read_text(encoding="utf-8")
    edit_file(tmp_path / "kernels.py", *WINDOW)
    options = f"{tokens} --sequence_length 64 --batch_size 2 --num_iterations 2 --output_dir run".split()
    restore = f"import pathlib, train_gpt2\npathlib.Path('kernels.py').write_text({original!r}, 'utf-8')\n"
    notebook(tmp_path, f"{restore}train_gpt2.main({options})")
    source = tmp_path / "run/step_000002/source"
    assert [path.name for path in source.iterdir()] == ["kernels.py"]
    scoring = f"train_gpt2.py --model run --inference_only 1 --input_val_bin {tmp_path / 'val.bin'} --output_dir"
    assert "run/step_000002/source has a copy" in python(f"{scoring} without", tmp_path)
    shutil.copy(source / "kernels.py", tmp_path)
    assert "warning" not in python(f"{scoring} with", tmp_path)
    assert metrics(tmp_path / "with", "val_loss") == pytest.approx(metrics(tmp_path / "run", "val_loss")[-1:], abs=1e-6)


def test_each_architecture_gets_the_files_beside_it_as_they_are_now(tmp_path, monkeypatch, capsys):
    def slope(folder):
        model = llmpy.load(architecture=folder / "act.py", n_layer=1, device="cpu")
        return model.k.gelu_forward(torch.ones(())).item(), model

    for name, value in ("a", 2), ("b", 30):
        (tmp_path / name / "parts").mkdir(parents=True)
        (tmp_path / name / "parts/__init__.py").touch()
        (tmp_path / name / "parts/one.py").write_text("ONE = 1\n")
        (tmp_path / name / "consts.py").write_text(f"from parts.one import ONE\nSLOPE = {value} * ONE\n")
        (tmp_path / name / "act.py").write_text("from consts import SLOPE\ndef gelu_forward(x): return SLOPE * x\n")
    (two, model), (thirty, _) = slope(tmp_path / "a"), slope(tmp_path / "b")
    (tmp_path / "a/consts.py").write_text("SLOPE = 400\n")
    assert (two, thirty, slope(tmp_path / "a")[0]) == (2, 30, 400) and capsys.readouterr().err == ""
    assert not list(tmp_path.rglob("__pycache__"))

    monkeypatch.syspath_prepend(tmp_path / "a")
    monkeypatch.setitem(sys.modules, "consts", importlib.import_module("consts"))  # as a notebook would
    assert slope(llmpy.save(model, tmp_path / "run") / "source")[0] == 2 and slope(tmp_path / "a")[0] == 400
    (tmp_path / "a/consts.py").write_text("SLOPE = 5000\n")
    assert slope(tmp_path / "a")[0] == 400 and "consts.py has changed on the disk" in capsys.readouterr().err
    monkeypatch.undo()
    del sys.modules["consts"]


def test_a_module_that_changed_before_llmpy_saw_it(tmp_path):
    (checkout(tmp_path) / "ops.py").write_text("def gelu_forward(x): return x.relu()\n")
    code = f"import kernels, llmpy, ops, pathlib\n{editing('ops.py', 'relu', 'tanh')}"
    output = notebook(tmp_path, code + "kernels.gelu_forward = ops.gelu_forward\nllmpy.load(n_layer=1)")
    assert "ops.py has changed on the disk" in output


@pytest.mark.parametrize("name", FOUR_FILES)
def test_a_file_can_be_pasted_into_a_notebook(name):
    exec((ROOT / f"{name}.py").read_text(encoding="utf-8"), cell := {"__name__": "builtins"})
    assert cell["__source__"] == b""


def test_what_a_notebook_assigns_is_copied(monkeypatch, tmp_path):
    edit(monkeypatch, kernels, "_scores", *WINDOW)
    monkeypatch.setattr(kernels, "LAYERNORM_EPS", 0.125)
    source = llmpy.save(build(), tmp_path) / "source"
    assert "tril_(-32)" in (source / "notebook_cells.py").read_text()
    assert "LAYERNORM_EPS = 0.125" in (source / "constants.txt").read_text()


def test_a_run_of_the_shipped_code_has_no_copy_and_keeps_its_version(tokens, tmp_path):
    for name, version in ("gpt2", 1), ("llama", 3):
        train(f"{tokens} --num_iterations 1 --architecture {name}", tmp_path / name)
        assert not (tmp_path / name / "step_000001/source").exists()
        assert json.loads((tmp_path / name / "step_000001/state.json").read_text())["version"] == version


def test_an_edit_to_a_method_that_the_command_line_replaces(tokens, tmp_path):
    edit_file(checkout(tmp_path) / "train_gpt2.py", "| loss {record.loss:.6f}", "| LOSS {record.loss:.6f}")
    assert "uses only `step` of the edited Run" in python(f"train_gpt2.py {tokens} --num_iterations 1", tmp_path)
