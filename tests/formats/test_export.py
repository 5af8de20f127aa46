"""--export and llmpy.export."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file

import kernels
import llmpy
import train_gpt2
from llmpy.formats import huggingface, reference_losses
from tests.editing import WINDOW, checkout, edit, edit_file
from tests.helpers import ROOT, SMALL, on_ranks, python, random_batch, refusal, run, train, with_transformers
from tests.llamas import BATCH

KINDS = {"gpt2": "", "tied": "--architecture llama --config NKV=1", "untied": "--architecture llama --config tied=0"}
PRINT = "    s.ln1, s.x1, s.mean1", "    print('in the block')\n    s.ln1, s.x1, s.mean1"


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


@pytest.mark.parametrize("name", ["tied", "untied"])
def test_the_reference_is_transformers_llama(name, llamas):
    source = huggingface.Source(str(llamas / name))
    expected = torch.load(llamas / name / "answers.pt")["float64"]["loss"]
    torch.testing.assert_close(reference_losses(source.config, source.open_weights(), BATCH).sum(), expected)


@pytest.mark.parametrize("flags", [{}, {"inference_only": 1}, {"offload": "disk"}, {"dtype": "bfloat16"}, None])
def test_from_python_the_weights_are_the_checkpoints(flags, trained, tmp_path):
    model = trained if flags is None else llmpy.load(trained, device="cpu", **flags)
    found = load_file(llmpy.export(model, tmp_path / "a/b") / "model.safetensors")
    torch.testing.assert_close(found, load_file(trained / "step_000020/model.safetensors"), rtol=0, atol=0)


def test_on_two_ranks_with_zero(tokens, tmp_path):
    flags = dict(zip([x[2:] for x in tokens.split()[::2]], tokens.split()[1::2]))
    code = f"import llmpy\nmodel = llmpy.train(**{flags}, num_iterations=2, zero_stage=1, output_dir='run')\n"
    (tmp_path / "script.py").write_text(code + "llmpy.export(model, 'out')")
    on_ranks(2, "script.py", tmp_path, PYTHONPATH=str(ROOT))
    on_ranks(2, f"{ROOT}/train_gpt2.py --model run --export again", tmp_path)
    files = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("run/step_000002", "out", "again")]
    assert files[0] == files[1] == files[2]


def test_a_print_and_a_new_name_do_not_prevent_it(tokens, tmp_path, capsys):
    edit_file(checkout(tmp_path) / "train_gpt2.py", *PRINT)
    edit_file(
        tmp_path / "kernels.py",
        "    out = centred * rstd * w + b\n    return out.",
        "    y = centred * rstd * w + b\n    return y.",
    )
    python(f"train_gpt2.py {tokens} --num_iterations 2 --output_dir run", tmp_path)
    python("train_gpt2.py --model run --export out", tmp_path)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["model_type"] == "gpt2" and "edits" not in config
    message = refusal(f"--model {tmp_path / 'run'} --export {tmp_path / 'unchecked'}", capsys)
    assert "with the code that made it" in message and "source has a copy" in message
    with pytest.raises(llmpy.UserError, match="with the code that made it"):
        llmpy.export(llmpy.load(tmp_path / "run", device="cpu"), tmp_path / "unchecked")


@pytest.mark.parametrize(
    "module, name, old, new",
    [
        (kernels, "_scores", WINDOW[0], WINDOW[1].replace("32", "900")),
        (kernels, "layernorm_forward", "LAYERNORM_EPS", "1e-6"),
        (kernels, "encoder_forward", "wte[tokens]", "wte[tokens] * (tokens != 256)[..., None]"),
        (kernels, "encoder_forward", "wte[tokens]", "wte[tokens] * (tokens // 64 != 3)[..., None]"),
        (train_gpt2, "chunked_loss", "        losses[first", "        logits *= 1.001\n        losses[first"),
    ],
)
def test_other_maths_is_refused_and_leaves_nothing(module, name, old, new, trained, tmp_path, monkeypatch, capsys):
    edit(monkeypatch, module, name, old, new)
    assert "loss on real text differs by" in refusal(f"--model {trained} --export {tmp_path / 'out'}", capsys)
    with pytest.raises(llmpy.UserError, match="loss on real text differs by"):
        llmpy.export(llmpy.load(trained, device="cpu"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("    s, hs = Tensors()", "    print(1)\n    s, hs = Tensors()", ""),
        ("(2 * i / hs)", "(1 * i / hs)", "edits to rope_forward, rope_backward"),
        ('"ln1w": (C,),', '"ln1w": (C,), "morew": (C,),', "its weights differ (morew)"),
    ],
)
def test_a_copy_of_llama(old, new, message, llamas, tmp_path, capsys):
    (path := tmp_path / "mine.py").write_bytes((ROOT / "llmpy/architectures/llama.py").read_bytes())
    edit_file(path, old, new)
    assert run(f"--model {llamas / 'untied'} --architecture {path} --export {tmp_path / 'out'}") == bool(message)
    assert message in capsys.readouterr().err and (tmp_path / "out/config.json").exists() != bool(message)


def test_what_is_refused(trained, tmp_path, capsys):
    out = tmp_path / "out"
    assert "--model names" in refusal(f"--export {out}", capsys)
    assert "has not been trained" in refusal(f"--model d6 --export {out}", capsys)
    assert "cannot take --num_iterations" in refusal(
        f"{SMALL} --model {trained} --num_iterations 5 --export {out}", capsys
    )
    for taken in trained, trained / "metrics.jsonl":
        assert "not an empty folder" in refusal(f"--model {trained} --export {taken}", capsys)
    assert "cannot write" in refusal(f"--model {trained} --export {trained / 'metrics.jsonl/a'}", capsys)
    model = llmpy.load(trained, device="cpu")
    model.store.fetch(1, "forward").w.fcw[0] = torch.nan
    with pytest.raises(llmpy.UserError, match="not finite"):
        llmpy.export(model, out)
    assert not out.exists()
