"""Whole runs with --loss_on answers, and --epochs."""

import json
import random
import shutil

import pytest
import torch

import dist
import llmpy
import train_gpt2
from llmpy import data
from llmpy.formats import huggingface
from llmpy.tokenizer import ChatTemplate
from tests import fake_cuda
from tests.chat_models import CHATS, MODELS, assistant, user
from tests.helpers import (
    SMALL,
    assert_identical,
    assert_same_run,
    build,
    cut_short,
    job,
    json_lines,
    metrics,
    refusal,
    run,
    settings_for,
    tensors,
    train,
)

TINY = SMALL.replace("--batch_size 12 --sequence_length 8 ", "")


@pytest.fixture
def unequal(tmp_path):
    """Flags for 40 conversations. Their answers have 1 or 40 letters, and the longest has 64 tokens and a target."""
    rng = random.Random(0)
    chats = [[user("q" * rng.randint(1, 6)), assistant("ab"[i % 2] * rng.choice([1, 1, 40]))] for i in range(40)]
    chats[36:] = [[user(x * 3), assistant("b" * n)] for x, n in zip("wxyz", [1, 40, 1, 1])]  # no copies are held out
    chats[1] = [user("q" * 6), assistant("b" * 40)]
    (tmp_path / "chats.jsonl").write_text(json_lines(chats))
    return f"{TINY} --input_text {tmp_path / 'chats.jsonl'}"


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_gradients_are_transformers(name, chat_models, tmp_path):
    (tmp_path / "a.jsonl").write_text(json_lines(CHATS))
    expected, options = torch.load(chat_models / name / "answers.pt"), f"--input_text {tmp_path / 'a.jsonl'}"
    options += f" --model {chat_models / name} --loss_on answers --device cpu --sample_every 0"
    losses = train(f"{options} --batch_size 3 --num_iterations 1", tmp_path / "run")
    train(f"{options} --batch_size 2 --inference_only 1", tmp_path / "score")
    assert losses + metrics(tmp_path / "score", "val_loss") == pytest.approx(
        [expected["loss in float32"]] * 2, abs=1e-5
    )
    assert metrics(tmp_path / "score", "tokens") == [expected["mask"].sum()]

    loaded = llmpy.load(chat_models / name, device="cpu")
    config, settings = loaded.config, settings_for(loaded.config, f"{options} --sequence_length 256 --batch_size 1")
    files = data.Files([tmp_path / "a.jsonl"])
    rows = data.open_conversations(settings, files, ChatTemplate(loaded.tokenizer), config).train
    model = build(config, "--kernels plain", "float64", stored=llmpy.run.find_model(settings).weights(0))
    assert train_gpt2.train_step(model, rows.micro_batches(0, 3, 1), 0.0)[0] == pytest.approx(
        expected["loss"], rel=1e-11
    )
    theirs = {name.removeprefix("transformer."): x for name, x in expected["gradients"].items()}
    for (l, weight), grad in tensors(model, "grad").items():
        ours = huggingface.as_stored(config, weight, grad) / expected["mask"].sum()
        torch.testing.assert_close(ours, theirs.pop(huggingface.stored_name(config, l, weight)), rtol=0, atol=1e-11)
    assert not theirs


def test_every_layout_gives_one_curve(unequal, tmp_path):
    options = f"{unequal} --epochs 1.5 --val_loss_every 3"
    train(f"{options} --batch_size 6", tmp_path / "one")
    train(f"{options} --batch_size 1 --total_batch_size {6 * 64} --offload cpu", tmp_path / "micro")
    layouts = {"ranks": "--batch_size 3", "zero": f"--batch_size 1 --total_batch_size {6 * 64} --zero_stage 1"}
    job(2, "none", *(f"{options} {more} --output_dir {tmp_path / name}" for name, more in layouts.items()))
    job(3, "none", f"{options} --batch_size 2 --overlap 0 --output_dir {tmp_path / 'three'}")
    assert len(metrics(tmp_path / "one")) == 9
    for name in "micro", *layouts, "three":
        assert_same_run(tmp_path / name, tmp_path / "one")


def test_on_a_stand_in_gpu(unequal, tmp_path, monkeypatch):
    options = f"{unequal} --batch_size 4 --num_iterations 8 --sample_every 8 --sample_tokens 4"
    expected = train(options, tmp_path / "cpu")
    with fake_cuda.gpu() as gpu:
        monkeypatch.setattr(dist, "choose_device", lambda *_: gpu)
        assert train(options, tmp_path / "gpu") == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("more", ["", "--optimizer muon --architecture llama"])
def test_a_resume_is_exact_and_needs_no_flag(more, unequal, tmp_path, monkeypatch, capsys):
    options = f"{unequal} --batch_size 4 --epochs 1.2 --checkpoint_every 2 --val_loss_every 4 {more}"
    train(options, tmp_path / "whole")
    cut_short(options, tmp_path / "cut")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    train("--resume 1 --device cpu", tmp_path / "cut")
    assert_identical(tmp_path / "cut", tmp_path / "whole")
    assert json.loads((tmp_path / "cut/step_000011/state.json").read_text())["version"] == 3
    resume = f"--resume 1 --device cpu --output_dir {tmp_path / 'cut'}"
    assert "was trained with answers" in refusal(f"{resume} --loss_on all", capsys)
    (tmp_path / "chats.jsonl").write_text((tmp_path / "chats.jsonl").read_text().replace('"a"', '"a", "weight": 0', 1))
    assert "is not what" in refusal(resume, capsys)


def test_the_banner_shows_the_mask_and_the_lengths(unequal, tmp_path, capsys):
    train(f"{unequal} --batch_size 4 --epochs 2 --shuffle 0 --sample_every 99 --sample_tokens 2", tmp_path / "run")
    out = capsys.readouterr().out
    assert "36 conversations, 4 for validation" in " ".join(out.split())
    assert "4 conversations of up to 64 tokens" in out
    assert "example  user:\\nqqqq<|endoftext|>assistant:\\n[[a<|endoftext|>]]\n" in out
    assert "2.00 passes over the training data, by step 18" in out and "--- sample ---\nuser:\nwww" in out
    speeds, times = metrics(tmp_path / "run", "tokens_per_s"), metrics(tmp_path / "run", "ms")
    chats = [json.loads(line) for line in (tmp_path / "chats.jsonl").read_text().splitlines()]
    targets = sum(len(f"user:\n{q['content']}.assistant:\n{a['content']}") for q, a in chats[:36])
    assert sum(speed * ms / 1000 for speed, ms in zip(speeds, times)) == pytest.approx(2 * targets)  # no padding


def test_validation_is_the_score_of_the_held_out_conversations(unequal, tmp_path):
    train(f"{unequal} --batch_size 3 --num_iterations 4", tmp_path / "run")
    (tmp_path / "val.jsonl").write_text("\n".join((tmp_path / "chats.jsonl").read_text().splitlines()[-4:]))
    options = f"--model {tmp_path / 'run'} --input_text {tmp_path / 'val.jsonl'} --loss_on answers --inference_only 1"
    train(f"{options} --device cpu", tmp_path / "score")
    assert metrics(tmp_path / "score", "val_loss") == pytest.approx(
        metrics(tmp_path / "run", "val_loss")[-1:], abs=1e-6
    )


def test_a_plan_follows_the_data(unequal, capsys):
    assert run(f"{unequal} --batch_size 4 --epochs 1 --plan 1") == 0
    assert "4 x 64 tokens" in capsys.readouterr().out
    assert run(f"{SMALL} --loss_on answers --plan 1") == 0  # with a sequence length, it needs no data


def test_a_total_batch_size_rounds_the_sequence_length_up(unequal, tmp_path, capsys):
    (tmp_path / "val.jsonl").write_text(json_lines([[user("q"), assistant("a" * 50)]] * 2))
    for total, T in (4 * 69, 69), (512, 128):
        options = f"--input_val_text {tmp_path / 'val.jsonl'} --batch_size 4 --total_batch_size {total}"
        assert run(f"{unequal} {options} --num_iterations 0") == 0
        assert f"4 conversations of up to {T} tokens x 1 " in capsys.readouterr().out


def test_epochs(tokens, tmp_path, capsys):
    """There are 499 rows, and a step takes 12."""
    expected = train(f"{tokens} --num_iterations 21", tmp_path / "steps")
    assert "0.51 passes over the training data, by step 21" in capsys.readouterr().out
    assert train(f"{tokens} --epochs 0.5", tmp_path / "epochs") == expected
    shutil.copytree(tmp_path / "epochs", tmp_path / "on")
    assert len(train("--resume 1 --device cpu --epochs 0.6 --total_batch_size 48", tmp_path / "epochs")) == 21 + 8
    assert "0.60 passes over the training data, by step 29" in capsys.readouterr().out
    assert len(train("--resume 1 --device cpu --num_iterations 23", tmp_path / "on")) == 23
    assert len(train("--resume 1 --device cpu", tmp_path / "on")) == 23
    assert "give one of them" in refusal(f"{tokens} --epochs 1 --num_iterations 9", capsys)
    assert "cannot be used together" in refusal(f"{tokens} --epochs 1 --overfit_single_batch 1", capsys)
    assert "above 0" in refusal(f"{tokens} --epochs 0", capsys)
