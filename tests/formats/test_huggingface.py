"""OpenAI's weights and vocabulary, against published values and transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from llmpy import hub
from llmpy.tokenizer import Tokenizer
from tests.helpers import LFS_POINTER, metrics, refusal, run, train, with_transformers, write_shard

# From llm.c's test_gpt2.cu
PUBLISHED = [5.270009, 4.060681, 3.320085, 2.717550, 2.181066, 1.653923, 1.168050, 0.736873, 0.401021, 0.187493]


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_llmcs_ten_losses(kernels, shakespeare, tmp_path):
    tokenizer, paragraphs = Tokenizer("gpt2"), shakespeare.read_text().split("\n\n")[:30]
    shard = write_shard(tmp_path / "val.bin", [t for p in paragraphs for t in [50256, *tokenizer.encode(p + "\n\n")]])
    options = f"--model gpt2 --input_bin {shard} --overfit_single_batch 1 --num_iterations 10 --sample_every 0"
    losses = train(f"{options} --kernels {kernels} --dtype float32 --tensorcores 0", tmp_path / "run")
    assert losses == pytest.approx(PUBLISHED, abs=2e-3)
    assert metrics(tmp_path / "run", "accuracy")[0] == 45 / 256
    assert metrics(tmp_path / "run", "grad_norm")[0] == pytest.approx(30.498, rel=2e-3)


@pytest.mark.hub
@pytest.mark.slow
def test_fine_tuning_on_text_starts_where_transformers_is(tmp_path, capsys):
    text = "Dr. O'Neil's café sold 1,234 crêpes — 日本語 🙂\n\n\tand   wasn't   sorry.  \n" * 12
    (tmp_path / "my.txt").write_text(text, encoding="utf-8")
    ids, loss = with_transformers(
        tmp_path,
        "name = 'distilbert/distilgpt2'\n"
        "ids = transformers.AutoTokenizer.from_pretrained(name)(open('my.txt', encoding='utf-8').read()).input_ids\n"
        "x = torch.tensor([[50256] + ids[:32]])\n"
        "result = ids, transformers.GPT2LMHeadModel.from_pretrained(name)(x, labels=x).loss.item()",
    )
    assert Tokenizer("gpt2").encode(text).tolist() == ids and Tokenizer("gpt2").decode(ids) == text
    options = f"--model distilbert/distilgpt2 --input_text {tmp_path / 'my.txt'} --device cpu --shuffle 0"
    losses = train(
        f"{options} --batch_size 1 --sequence_length 32 --num_iterations 2 --sample_tokens 4", tmp_path / "o"
    )
    assert losses[0] == pytest.approx(loss, abs=1e-4)
    first, last = metrics(tmp_path / "o", "val_loss")
    assert last < first and "--- sample ---" in capsys.readouterr().out


@pytest.mark.parametrize(
    "config, message",
    [
        ({"model_type": "qwen3_moe"}, "model_type = 'qwen3_moe'"),
        ({"activation_function": "relu"}, "activation_function"),
        ({"n_layer": 10**9}, "outside 1 to 1024"),
        ({}, "has no tensor h.0."),
    ],
)
def test_a_folder_that_is_not_gpt2(config, message, tokens, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"n_layer": 2, "n_head": 2, "n_embd": 16} | config))
    save_file({"other": torch.zeros(1)}, tmp_path / "model.safetensors")
    assert message in refusal(f"{tokens} --model {tmp_path}", capsys)


@pytest.mark.hub
@pytest.mark.slow
def test_a_gpt2_with_another_vocabulary_is_not_fed_our_tokens(tmp_path, capsys):
    vocab = json.loads(hub.fetch("openai-community/gpt2", "vocab.json").read_bytes())
    (tmp_path / "vocab.json").write_text(json.dumps(vocab | {"a": vocab["b"], "b": vocab["a"]}))
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "my.txt").write_text("some words " * 500)
    assert "could not make one" in refusal(f"--model {tmp_path} --input_text {tmp_path / 'my.txt'}", capsys)


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "pytorch_model.bin", "vocab.json", "ckpt.pt", "a.bin"]
)
def test_a_git_lfs_pointer_as_a_part_of_a_model(name, reciter, tmp_path, capsys):
    folder = shutil.copytree(reciter / "run/step_000080", tmp_path / "model")
    (folder / "state.json").unlink()
    for gone in {"pytorch_model.bin": ["model.safetensors"], "ckpt.pt": ["config.json"]}.get(name, []):
        (folder / gone).unlink()
    (folder / name).write_text(LFS_POINTER)
    error = refusal(f"--model {folder / name if name == 'a.bin' else folder} --inference_only 1 --device cpu", capsys)
    assert f"{name} is a Git LFS pointer" in error and "git lfs pull" in error


def test_a_run_that_is_saved_in_a_models_folder_is_mentioned(reciter, tmp_path, capsys):
    folder = shutil.copytree(reciter / "run/step_000080", tmp_path / "model")
    train(f"--model {folder} --input_text {reciter / 'a.jsonl'} --num_iterations 1 --sample_every 0", folder)
    assert run(f"--model {folder} --inference_only 1 --sample_tokens 1") == 0
    assert f"for that run, give {folder / 'step_000001'}" in capsys.readouterr().err
