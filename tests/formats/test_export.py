"""--export and llmpy.export."""

import json
import os
import signal
from itertools import count

import pytest
import torch
from safetensors.torch import load_file

import llmpy
import train_gpt2
from tests import warm
from tests.helpers import ROOT, on_ranks, random_batch, refusal, run, train, with_transformers

KINDS = {"gpt2": "", "tied": "--architecture llama --config NKV=1", "untied": "--architecture llama --config tied=0"}


@pytest.fixture
def trained(tokens, tmp_path):
    train(f"{tokens} --num_iterations 20 --learning_rate 0.02", tmp_path / "run")
    return tmp_path / "run"


def test_transformers_opens_the_folder_itself_with_the_same_loss(tokens, tmp_path):
    expected, batch = {}, random_batch(train_gpt2.Config(1, 1, 1, 257), 2, 8)
    for name, options in KINDS.items():
        train(f"{tokens} {options} --num_iterations 9 --learning_rate 0.02", tmp_path / "runs" / name)
        assert run(f"--model {tmp_path / 'runs' / name} --export {tmp_path / name}") == 0
        files = ["config.json", "merges.txt", "model.safetensors", "tokenizer_config.json", "vocab.json"]
        assert sorted(os.listdir(tmp_path / name)) == files
        expected[name] = (
            train_gpt2.token_losses(llmpy.load(tmp_path / "runs" / name, device="cpu"), batch).mean().item()
        )
    code = f"x, result = torch.tensor({batch.tolist()}), {{}}\nfor name in {list(KINDS)}:\n"
    code += "    model, info = transformers.AutoModelForCausalLM.from_pretrained(name, output_loading_info=True)\n"
    code += "    assert not any(info.values())\n"
    code += "    assert transformers.AutoTokenizer.from_pretrained(name)('hi').input_ids == [104, 105]\n"
    assert with_transformers(tmp_path, code + "    result[name] = model(x, labels=x).loss.item()") == pytest.approx(
        expected, abs=1e-5
    )
    assert json.loads((tmp_path / "gpt2/config.json").read_text())["n_ctx"] == 1024


@pytest.mark.parametrize("flags", [{}, {"inference_only": 1}, {"offload": "disk"}, {"dtype": "bfloat16"}, None])
def test_from_python_the_weights_are_the_checkpoints(flags, trained, tmp_path):
    model = trained if flags is None else llmpy.load(trained, device="cpu", **flags)
    found = load_file(llmpy.export(model, tmp_path / "a/b") / "model.safetensors")
    torch.testing.assert_close(found, load_file(trained / "step_000020/model.safetensors"), rtol=0, atol=0)


def test_on_two_ranks_with_zero(tokens, tmp_path):
    flags = dict(zip([x[2:] for x in tokens.split()[::2]], tokens.split()[1::2]))
    flags |= {"num_iterations": 2, "zero_stage": 1, "output_dir": "run"}
    code = f"import llmpy\nmodel = llmpy.train(**{flags})\n"
    (tmp_path / "script.py").write_text(code + "llmpy.export(model, 'out')")
    on_ranks(2, "script.py", tmp_path, PYTHONPATH=str(ROOT))
    on_ranks(2, f"{ROOT}/train_gpt2.py --model run --export again", tmp_path)
    files = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("run/step_000002", "out", "again")]
    assert files[0] == files[1] == files[2]


def test_what_is_refused(trained, tmp_path, capsys):
    out = tmp_path / "out"
    assert "has not been trained" in refusal(f"--export {out}", capsys)
    for flag in "--num_iterations 5", "--dtype bfloat16", "--input_text README.md", f"--output_dir {out}":
        assert f"cannot take {flag.split()[0]}" in refusal(f"--model {trained} {flag} --export {out}", capsys)
    assert "is not empty" in refusal(f"--model {trained} --export {trained}", capsys)
    before = (trained / "metrics.jsonl").read_bytes()
    for name in "metrics.jsonl", "metrics.jsonl/a":
        assert "cannot write" in refusal(f"--model {trained} --export {trained / name}", capsys)
    assert (trained / "metrics.jsonl").read_bytes() == before
    model = llmpy.load(trained, device="cpu")
    model.store.fetch(1, "forward").w.fcw[0] = torch.nan
    with pytest.raises(llmpy.UserError, match="not finite"):
        llmpy.export(model, out)
    assert not any(out.iterdir())


# Exports, and is killed just before its Nth change to the folder
KILLED = """
import os, signal, sys, train_gpt2
left, folder = int(sys.argv[1]), sys.argv[-1]
def count_down(event, arguments):
    global left
    is_a_change = event in ("os.mkdir", "os.rename", "os.rmdir") or (event == "open" and arguments[2] & os.O_WRONLY)
    if is_a_change and str(arguments[0]).startswith(folder) and (left := left - 1) == 0:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count_down)
train_gpt2.main(sys.argv[2:])
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_a_second_try_works_after_a_kill_at_any_point(stride, reciter, tmp_path):
    expected = contents(llmpy.export(reciter / "run", tmp_path / "whole"))
    for n in count(1, stride):
        out = tmp_path / str(n)
        command = ["--model", str(reciter / "run"), "--export", str(out)]
        status, printed = warm.run(["-c", KILLED, str(n), *command], ROOT, [dict(os.environ)])
        if status == 0:
            break
        assert status == -signal.SIGKILL, printed
        if (out / "config.json").exists():  # other programs would take it for a model, so it must be whole
            assert all((out / name).read_bytes() == expected[name] for name in expected)
        assert run(" ".join(command)) == 0 and contents(out) == expected
    assert n > 20 and run(" ".join(command)) == 1


def test_a_second_try_works_after_ctrl_c_at_each_rename(reciter, tmp_path, monkeypatch):
    expected, real = contents(llmpy.export(reciter / "run", tmp_path / "whole")), os.replace
    for name in expected:

        def replace(old, new, name=name):
            if os.path.basename(new) == name:
                raise KeyboardInterrupt
            real(old, new)

        options = f"--model {reciter / 'run'} --export {tmp_path / name}"
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace)
            assert run(options) == 130 and not (tmp_path / name / "config.json").exists()
        assert run(options) == 0 and contents(tmp_path / name) == expected


def test_what_a_killed_export_left_does_not_expose_other_files(reciter, tmp_path, capsys):
    for left, mine in (".partial00", "model.safetensors"), (".partial00.ready", "notes.txt"):
        (tmp_path / mine / left).mkdir(parents=True)
        (tmp_path / mine / mine).write_text("mine")
        assert "is not empty" in refusal(f"--model {reciter / 'run'} --export {tmp_path / mine}", capsys)
        assert (tmp_path / mine / mine).read_text() == "mine"
