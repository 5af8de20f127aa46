"""A stored model knows its code: other code is refused, an upgrade is not, and an export takes the code along."""

import io
import json
import shutil
import subprocess
import tarfile

import pytest
import torch

import kernels
import llmpy
import train_gpt2
from tests.editing import LLAMA, RELU, SMALL, WINDOW, checkout, define, edit, edit_file, replaced, written
from tests.helpers import ROOT, metrics, python, refusal, run, slow, tensors, train, with_transformers

STEPS = "--num_iterations 4 --checkpoint_every 2 --keep_checkpoints 0 --batch_size 2 --sequence_length 64"
RESUME = "train_gpt2.py --resume 1 --device cpu --output_dir run"
HALVED = "    return lnf\n", "    return lnf * 0.5\n"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def source_of(folder):
    return sorted(path.name for path in folder.glob("source/*"))


def cut(folder):
    """Takes a run back to step 2, and returns the losses of all its steps."""
    shutil.rmtree(folder / "run/step_000004")
    return metrics(folder / "run")


# ---------------------------------------------------------------------------------------------------------------------
# Other code


@pytest.mark.parametrize("file, changes", [("kernels.py", WINDOW), slow("train_gpt2.py", HALVED)])
def test_a_lost_edit_is_refused_until_its_file_is_put_back(file, changes, tokens, tmp_path, capsys):
    edit_file(checkout(tmp_path) / file, *changes)
    python(f"train_gpt2.py {tokens} {STEPS} --output_dir run", tmp_path)
    losses, folder, copy = cut(tmp_path), tmp_path / "run", tmp_path / "run/step_000002/source" / file
    uses = [f"--resume 1 --output_dir {folder}", f"--model {folder} --export {tmp_path / 'out'}"]
    uses += [
        f"--model {folder} --inference_only 1 --input_val_bin {tmp_path / 'val.bin'}",
        f"{tokens} --model {folder}",
    ]
    for options in uses:
        assert f"results here would be wrong; put back {copy}" in refusal(options, capsys)
    assert not (tmp_path / "out").exists() and metrics(folder) == losses

    edit_file(tmp_path / file, changes[1], changes[1].replace("32", "31").replace("0.5", "0.6"))
    assert f"put back run/step_000002/source/{file}" in python(RESUME, tmp_path, status=1)
    shutil.copy(copy, tmp_path)
    output = python(RESUME, tmp_path)
    assert metrics(folder) == losses and "warning" not in output and "code differs" not in output


def test_a_changed_architecture_is_refused_until_its_copy_is_given(tokens, tmp_path, capsys):
    path = written(tmp_path, RELU)
    train(f"{tokens} {STEPS} --architecture {path}", tmp_path / "run")
    losses, copy = cut(tmp_path), tmp_path / "run/step_000002/source/mine.py"
    edit_file(path, "x.relu()", "x.abs()")
    for name in path, "gpt2":
        options = f"--resume 1 --output_dir {tmp_path / 'run'} --architecture {name}"
        assert f"give {copy} to --architecture" in refusal(options, capsys)
    assert train(f"--resume 1 --device cpu --architecture {copy} --keep_checkpoints 1", tmp_path / "run") == losses
    assert copy.exists()  # so the same command works again


def test_a_model_that_was_edited_from_python_needs_the_same_assignment(monkeypatch, tmp_path):
    def load(eps):
        monkeypatch.setattr(kernels, "LAYERNORM_EPS", eps)
        return llmpy.load(tmp_path, device="cpu")

    monkeypatch.setattr(kernels, "LAYERNORM_EPS", 0.125)
    saved = llmpy.save(llmpy.load(**SMALL), tmp_path)
    assert config_of(saved)["model_type"] == "llmpy-edited" and load(0.125)
    with pytest.raises(llmpy.UserError, match=r"different code in layernorm_forward.*use the code that made it"):
        load(0.25)


def test_an_unedited_model_may_start_an_experiment_but_not_resume_in_one(tokens, tmp_path, monkeypatch, capsys):
    train(f"{tokens} --num_iterations 1", folder := tmp_path / "run")
    assert not source_of(folder / "step_000001") and "edits" not in config_of(folder / "step_000001")
    edit(monkeypatch, kernels, "_scores", *WINDOW)
    for options in f"--resume 1 --output_dir {folder}", f"--model {folder} --inference_only 1":
        assert "undo the edits" in refusal(options, capsys)
    assert run(f"{tokens} --model {folder} --num_iterations 1") == 0
    assert "different code in attention_forward; unless that is the experiment" in capsys.readouterr().err


def test_a_run_that_resumes_under_another_schedule_keeps_its_checkpoint(monkeypatch, tokens, tmp_path, capsys):
    with monkeypatch.context() as editing:
        edit(editing, train_gpt2, "learning_rate", "return peak * (decay_frac", "return 2 * peak * (decay_frac")
        train(f"{tokens} --num_iterations 1 --val_loss_every 0 --keep_checkpoints 1", tmp_path / "run")
    train("--device cpu --num_iterations 3 --checkpoint_every 1 --resume 1", tmp_path / "run")
    assert "the code differs" in capsys.readouterr().out
    assert [path.name[-1] for path in sorted(tmp_path.glob("run/step_*"))] == ["1", "3"]


def test_a_counter_in_an_edited_kernel_is_not_other_code(tokens, tmp_path):
    counting = "calls = 0\n" + replaced(
        RELU, "    return x.relu()", "    global calls\n    calls += 1\n    return x.relu()"
    )
    options = f"--device cpu --architecture {written(tmp_path, counting)}"
    train(f"{tokens} {options} --num_iterations 1", tmp_path / "run")
    assert len(train(f"{options} --num_iterations 2 --resume 1", tmp_path / "run")) == 2


@pytest.mark.parametrize(
    "imports, expression",
    [
        ("from parts import SLOPES", "SLOPES[0] * x"),
        ("import parts", "parts.SLOPES[0] * x"),
        ("from parts import scaled", "scaled(x)"),
        ("from parts import *", "scaled(x)"),
        ("from package.parts import scaled", "scaled(x)"),
    ],
)
def test_an_imported_module_is_read_anew_and_compared_but_never_copied(imports, expression, tmp_path):
    (tmp_path / "package").mkdir()
    written(tmp_path / "package", "", "__init__.py")
    path = written(tmp_path, f"{imports}\ndef gelu_forward(x): return {expression}")

    def load(model, slope, token):
        for folder in tmp_path, tmp_path / "package":
            written(folder, f"TOKEN = {token!r}\nSLOPES = ({slope},)\ndef scaled(x): return SLOPES[0] * x", "parts.py")
        return llmpy.load(model, architecture=path, **SMALL)

    assert [load("tiny", slope, "").k.gelu_forward(1) for slope in (2, 3)] == [2, 3]
    saved = llmpy.save(load("tiny", 2, "hf_private"), tmp_path / "run")
    for folder in saved, llmpy.export(load(saved, 2, "hf_private_too"), tmp_path / "out"):
        assert source_of(folder) == ["mine.py"]
        assert not [x for x in folder.rglob("*.*") if b"hf_private" in x.read_bytes()]
    with pytest.raises(llmpy.UserError, match="different code in gelu_forward"):
        load(saved, 3, "")
    assert not list(tmp_path.rglob("__pycache__"))


def test_a_file_that_a_config_inherits_from_is_not_copied(tmp_path):
    written(tmp_path, f"{LLAMA}\nTOKEN = 'hf_private'", "base.py")
    model = llmpy.load(architecture=written(tmp_path, "from base import Config"), **SMALL)
    assert source_of(llmpy.save(model, tmp_path / "run")) == ["mine.py"]


# ---------------------------------------------------------------------------------------------------------------------
# Upgrades


def upgrade(folder, file, old, new):
    """Changes a line of the shipped code, as a new release would. The reader's edits stay, as after `git pull`."""
    edit_file(checkout(folder / "release") / file, old, new)
    python("-m dev.figures digests", folder / "release")
    shutil.copy(folder / "release/llmpy/architectures/shipped.json", folder / "llmpy/architectures")
    edit_file(folder / file, old, new)


NEW_HELPER = "kernels.py", "promote_types(x.dtype, torch.float32)", "promote_types(torch.float32, x.dtype)"
NEW_SCORES = "kernels.py", "T, hs = q.shape[2:]", "T, hs = q.shape[-2:]"
NEW_LLAMA = "llmpy/architectures/llama.py", "(g * torch.sigmoid(g) * up)", "(g * g.sigmoid() * up)"


@pytest.mark.parametrize(
    "edited, architecture, change, warns",
    [
        (WINDOW, "gpt2", NEW_HELPER, False),
        slow(WINDOW, "gpt2", NEW_SCORES, True),  # the release has changed the very function that was edited
        slow((), "gpt2", NEW_SCORES, False),
        slow((), "llama", NEW_LLAMA, False),
        slow((), "copy.py", NEW_LLAMA, False),
        slow((), "relu.py", NEW_HELPER, False),
    ],
)
def test_an_upgrade_alone_is_never_refused(edited, architecture, change, warns, tokens, tmp_path):
    edit_file(checkout(tmp_path) / "kernels.py", *edited)
    architecture = f"--architecture {architecture.replace('copy', 'my_llama')}"
    written(tmp_path, LLAMA, "my_llama.py"), written(tmp_path, RELU, "relu.py")
    python(f"train_gpt2.py {tokens} {STEPS} {architecture} --output_dir run", tmp_path)
    losses = cut(tmp_path)
    upgrade(tmp_path, *change)
    assert ("warning" in python(f"{RESUME} {architecture}", tmp_path)) == warns
    assert metrics(tmp_path / "run") == pytest.approx(losses, abs=1e-5)


@pytest.fixture
def old(tmp_path):
    """A checkout of the last release that stored its edits in another way."""
    archive = subprocess.run(["git", "archive", "a338ae4", "llmpy", ":(glob)*.py"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "old", filter="data")
    return tmp_path / "old"


@pytest.mark.parametrize(
    "file, changes, advice",
    [
        slow("kernels.py", WINDOW, "put back run/step_000002/source/kernels.py"),
        slow("train_gpt2.py", HALVED, "repeat the edits of run/step_000002/source/train_gpt2.py in today's file"),
    ],
)
def test_an_earlier_releases_edit_resumes_once_it_is_in_todays_file(file, changes, advice, old, tokens, tmp_path):
    edit_file(old / file, *changes)
    python(f"train_gpt2.py {tokens} {STEPS} --output_dir {tmp_path / 'run'}", old)
    losses = cut(tmp_path)
    assert python(RESUME, checkout(tmp_path), status=1).endswith(f"would be wrong; {advice}\n")
    if file == "kernels.py":
        edit_file(tmp_path / file, changes[0], changes[1].replace("32", "31"))
        assert advice in python(RESUME, tmp_path, status=1)
        shutil.copy(tmp_path / "run/step_000002/source/kernels.py", tmp_path)
    else:
        edit_file(tmp_path / file, *changes)
    python(RESUME, tmp_path)
    assert metrics(tmp_path / "run") == pytest.approx(losses, abs=1e-5)


@pytest.mark.parametrize("changes", [(), slow(("(2 * i / hs)", "(1 * i / hs)"))])
def test_an_earlier_releases_copy_of_llama_py_resumes(changes, old, tokens, tmp_path, capsys):
    path = written(tmp_path, replaced((old / "llmpy/architectures/llama.py").read_text("utf-8"), *changes))
    python(f"train_gpt2.py {tokens} {STEPS} --architecture {path} --output_dir {tmp_path / 'run'}", old)
    losses, options = cut(tmp_path), f"--resume 1 --device cpu --architecture {path}"
    text = path.read_text("utf-8")
    edit_file(path, "(g * torch.sigmoid(g) * up)", "(g * up)")
    assert "source/mine.py to --architecture" in refusal(f"{options} --output_dir {tmp_path / 'run'}", capsys)
    written(tmp_path, text)
    assert train(options, tmp_path / "run") == pytest.approx(losses, abs=1e-5) and capsys.readouterr().err == ""


# ---------------------------------------------------------------------------------------------------------------------
# Exports


def test_an_edited_model_is_exported_with_its_code_and_loads_again(tokens, tmp_path, capsys):
    options, out = f"--architecture {written(tmp_path, RELU)}", tmp_path / "out"
    train(f"{tokens} {options} --num_iterations 1", tmp_path / "run")
    assert run(f"--model {tmp_path / 'run'} {options} --export {out}") == 0
    assert "imports: source/mine.py" in capsys.readouterr().err and source_of(out) == ["mine.py"]
    assert config_of(out)["model_type"] == "llmpy-edited" and "architectures" not in config_of(out)
    assert f"Its copy in {out}/source" in refusal(f"--model {out} --inference_only 1", capsys)
    models = [llmpy.load(x, architecture=out / "source/mine.py", device="cpu") for x in (out, tmp_path / "run")]
    assert capsys.readouterr().err == "" and "as edited: gelu" in str(models[0].k)
    torch.testing.assert_close(*(tensors(model, "weights") for model in models), rtol=0, atol=0)


@pytest.mark.slow
def test_so_is_a_model_that_was_edited_in_place_and_transformers_refuses_it(tokens, tmp_path, capsys):
    edit_file(checkout(mine := tmp_path / "mine") / "kernels.py", *WINDOW)
    edit_file(mine / "train_gpt2.py", *HALVED)
    python(f"train_gpt2.py {tokens} --num_iterations 1 --output_dir run", mine)
    output = python("train_gpt2.py --model run --export ../out", mine)
    assert "imports: source/kernels.py, source/train_gpt2.py" in output
    scoring = (
        f"--model {tmp_path / 'out'} --inference_only 1 --sequence_length 8 --input_val_bin {tmp_path / 'val.bin'}"
    )
    assert f"put back {tmp_path / 'out/source/kernels.py'}, and put back" in refusal(scoring, capsys)
    shutil.copytree(tmp_path / "out/source", checkout(tmp_path / "theirs"), dirs_exist_ok=True)
    python(f"train_gpt2.py {scoring} --output_dir scored", tmp_path / "theirs")
    expected = metrics(mine / "run", "val_loss")[-1:]
    assert metrics(tmp_path / "theirs/scored", "val_loss") == pytest.approx(expected, abs=1e-6)
    code = "try: transformers.AutoModelForCausalLM.from_pretrained('out')\n"
    assert "llmpy-edited" in with_transformers(tmp_path, code + "except ValueError as error: result = str(error)")


LION = "def lion(master, weights, grad, *_, lr, **__):\n    master -= lr * grad.sign()"


@pytest.mark.parametrize(
    "module, name, old, new",
    [
        (kernels, "adamw", "master - lr * change", "master - lr * change.sign()"),
        (kernels, "classifier", "probs[rows, targets] -= 1", "probs[rows, targets] -= 0.9"),
        (train_gpt2, "block_backward", "(dout, s.gelu", "(dout / 2, s.gelu"),
        (train_gpt2, "update", "model.k.adamw(", "model.k.lion("),
    ],
)
def test_an_edit_to_training_alone_exports_as_a_plain_gpt2(module, name, old, new, monkeypatch, tmp_path, capsys):
    with monkeypatch.context() as editing:
        define(editing, kernels, LION)
        edit(editing, module, name, old, new)
        saved = llmpy.save(model := llmpy.load(**SMALL), tmp_path / "run")
        llmpy.export(model, tmp_path / "a")
    assert config_of(saved)["model_type"] == "gpt2" and name in " ".join(config_of(saved)["edits"])
    for folder in tmp_path / "a", llmpy.export(saved, tmp_path / "b"):
        assert config_of(folder)["model_type"] == "gpt2" and "edits" not in config_of(folder) and not source_of(folder)
    assert capsys.readouterr().err == ""


def test_a_new_kernel_that_the_forward_pass_calls_is_part_of_it(tmp_path):
    text = "def scaled(x): return 2 * x\ndef embedding_forward(k, tokens, w, start): return k.scaled(w.wte[tokens[0]])"
    llmpy.save(llmpy.load(architecture=written(tmp_path, text), **SMALL), tmp_path / "run")
    with pytest.raises(llmpy.UserError, match="different code in embedding_forward"):
        llmpy.load(tmp_path / "run", architecture=written(tmp_path, replaced(text, "2 * x", "3 * x")), device="cpu")
