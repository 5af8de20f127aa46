"""A number means what its reader thinks: which tokens were scored or trained on, and what a resume has changed."""

import json
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from llmpy import hf_model
from llmpy.tokenizer import Tokenizer
from tests import oracle
from tests.helpers import SMALL, megabytes, metrics, patterned, python, refusal, run, slow, train, write_shard
from tests.test_dist import job

BOOK = "".join(f"Chapter {i}: the café was {'very ' * (i % 4)}quiet, 静か.\n" for i in range(200))


def summed_loss(checkpoint, ids, T, V):
    """By the autograd model, over every token but the first, T at a time."""
    reference, stored = oracle.GPT2(2, 2, 16, V), load_file(checkpoint / "model.safetensors")
    for (l, name), p in reference.by_llmc_name().items():
        hf_model.as_stored(name, p.data, V).copy_(stored["transformer." + hf_model.stored_name(l, name)])
    rows = [torch.tensor(ids[first : first + T + 1]) for first in range(0, len(ids) - 1, T)]
    with torch.no_grad():
        return sum(F.cross_entropy(reference.logits(r[None, :-1])[0], r[1:], reduction="sum").item() for r in rows)


def scored(options, capsys):
    capsys.readouterr()
    assert run(f"--inference_only 1 --device cpu {options}") == 0
    line = re.search(r"^scored .*", capsys.readouterr().out, re.M)[0]
    return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,]*\.?\d*(?<!,)", line)]


@pytest.mark.parametrize("name", ["bytes", pytest.param("gpt2", marks=pytest.mark.hub)])
def test_all_of_a_text_is_scored(name, tmp_path, capsys):
    tokenizer, book = Tokenizer(name), tmp_path / "book.txt"
    book.write_text(BOOK, "utf-8")
    options = f"--input_text {book} --tokenizer {name} --num_iterations 9 --learning_rate 0.02 --val_loss_every 0"
    train(f"{SMALL} {options}", tmp_path / "run")
    model, saved = f"--model {tmp_path / 'run'} --input_text {book}", tmp_path / "run/step_000009"
    for words in BOOK if name == "bytes" else BOOK[:700], "Hi é":
        book.write_text(words, "utf-8")
        ids = [tokenizer.eot, *tokenizer.encode(words).tolist()]
        total, count = summed_loss(saved, ids, 8, tokenizer.size), len(ids) - 1
        expected = [count, 8, total / count, math.exp(total / count), total / math.log(2) / len(words.encode())]
        assert scored(model, capsys) == pytest.approx(expected, rel=1e-4)  # 8: what it was trained on, and not 64

    book.write_text(BOOK, "utf-8")
    ids = [tokenizer.eot, *tokenizer.encode(BOOK).tolist()]
    expected = [64, len(ids) - 1, 8, summed_loss(saved, ids[:65], 8, tokenizer.size) / 64]
    assert scored(f"{model} --val_max_steps 2", capsys)[:4] == pytest.approx(expected, rel=1e-4)


def test_all_of_uneven_shards_is_scored_on_any_ranks(tokens, tmp_path):
    train(f"{tokens} --num_iterations 9 --learning_rate 0.02", tmp_path / "run")
    (tmp_path / "shards").mkdir()
    shards = [patterned(count, count).tolist() for count in (1, 5, 17, 6006)]
    for i, ids in enumerate(shards):
        write_shard(tmp_path / f"shards/{i}.bin", ids)
    options = f"--model {tmp_path / 'run'} --inference_only 1 --device cpu --input_bin {tmp_path / 'shards'}"
    job(2, "none", f"{options} --batch_size 7 --output_dir {tmp_path / 'scores'}")
    total = sum(summed_loss(tmp_path / "run/step_000009", ids, 8, 257) for ids in shards)
    row = json.loads((tmp_path / "scores/metrics.jsonl").read_text())
    assert row["tokens"] == 6025 and row["val_loss"] == pytest.approx(total / 6025) and "bits_per_byte" not in row


def test_all_the_whole_rows_of_a_validation_shard_are_scored(tokens, tmp_path, capsys):
    options = f"{tokens} --input_val_bin {write_shard(tmp_path / 'long.bin', patterned(3004))}"
    train(f"{options} --num_iterations 2 --val_max_steps 99", tmp_path / "run")
    expected = [3000, 3003, 8, metrics(tmp_path / "run", "val_loss")[-1]]
    assert scored(f"{options} --model {tmp_path / 'run'}", capsys)[:4] == pytest.approx(expected, abs=1e-6)


def test_scoring_warns_of_a_model_or_a_length_that_was_not_trained(tokens, tmp_path, capsys):
    train(f"{tokens} --num_iterations 1", tmp_path / "run")
    assert run(f"{tokens} --inference_only 1 --output_dir {tmp_path / 'run'}") == 0
    error = capsys.readouterr().err
    assert "tiny is an untrained model" in error and "only --input_val_bin is scored" in error
    assert run(f"{tokens} --inference_only 1 --model {tmp_path / 'run'} --sequence_length 16") == 0
    err = capsys.readouterr().err
    assert "trained on sequences of 8" in err and f"weights  {tmp_path / 'run/step_000001'}" in err
    scoring = f"--inference_only 1 --device cpu --model {tmp_path / 'run'} --input_bin {tmp_path}"
    assert run(f"{scoring}/train.bin") == 0 and "not a validation loss" in capsys.readouterr().err
    assert run(scoring) == 0 and "all 2 shards are scored as one" in capsys.readouterr().err


@pytest.mark.parametrize(
    "held, flags",
    [
        ("b.bin", "--input_bin {0} --input_val_bin {0}/b.bin"),
        ("b.bin", "--input_bin '{0}/*.bin' --input_val_bin {0}/../link.bin"),
        ("val.bin", "--input_bin {0}"),
        ("web_val_000000.bin", "--input_bin {0} --input_val_bin {0}"),
    ],
)
def test_a_validation_shard_is_not_trained_on(held, flags, tokens, tmp_path, capsys):
    (folder := tmp_path / "shards").mkdir()
    write_shard(folder / "web_train_000001.bin", patterned(4000))
    (tmp_path / "link.bin").symlink_to(write_shard(folder / held, patterned(500)))
    expected = train(f"{tokens} --num_iterations 4", tmp_path / "expected")
    assert train(f"{SMALL} --num_iterations 4 {flags.format(folder)}", tmp_path / "run") == expected
    assert metrics(tmp_path / "run", "val_loss") == metrics(tmp_path / "expected", "val_loss")
    assert f"left out of --input_bin, as validation or test data: {folder / held}" in capsys.readouterr().err


def test_one_file_given_for_both_draws_a_warning(tokens, tmp_path, capsys):
    assert run(f"{tokens} --num_iterations 1 --input_val_bin {tmp_path / 'train.bin'}") == 0
    assert "train.bin is trained on, so its validation loss" in capsys.readouterr().err


def test_a_run_that_began_on_its_validation_shard_resumes_along_its_curve(tokens, tmp_path, capsys):
    """The first release took every file. Here the shard gets its telling name only once the run is under way."""
    (tmp_path / "val.bin").rename(tmp_path / "v.bin")
    options = f"{SMALL} --input_bin {tmp_path} --warmup_iters 0 --learning_rate_decay_frac 1 --resume 1"
    expected = train(f"{options} --num_iterations 6", tmp_path / "whole")
    train(f"{options} --num_iterations 3", tmp_path / "run")
    (tmp_path / "v.bin").rename(tmp_path / "val.bin")
    assert train(f"{options} --num_iterations 6", tmp_path / "run") == expected
    assert "goes on with all the files that it began with" in capsys.readouterr().err


@pytest.mark.parametrize("output", ["texts/runs/a", "texts", "."])
def test_a_run_does_not_read_its_own_output_or_another_runs(output, tmp_path, capsys):
    (tmp_path / "texts/guide/step_1").mkdir(parents=True)
    (tmp_path / "texts/guide/step_1/book.txt").write_text(BOOK, "utf-8")
    (tmp_path / "texts/plan.txt").write_text(BOOK[:999], "utf-8")
    options = f"{SMALL} --input_text {tmp_path / 'texts'} --warmup_iters 0 --learning_rate_decay_frac 1 --resume 1"
    expected = train(f"{options} --num_iterations 4", tmp_path / "elsewhere")
    train(f"{options} --num_iterations 2 --profile_steps 1:1", tmp_path / output)
    assert train(f"{options} --num_iterations 4", tmp_path / output) == expected
    if output == "texts/runs/a":
        assert train(f"{options} --num_iterations 4", tmp_path / "texts/runs/b") == expected
        (tmp_path / "texts/runs/b/log.txt").write_text("step 1 | loss 5.5")
        assert train(f"{options} --num_iterations 5", tmp_path / "texts/runs/b")[:4] == expected
        (tmp_path / "texts/tee.log").write_text("step 1 | loss 5.5")
        assert "tee.log: if it is not data" in refusal(f"{options} --output_dir {tmp_path / 'texts/runs/b'}", capsys)


def test_a_resume_says_what_changes(tokens, tmp_path, capsys):
    def told(options):
        capsys.readouterr()
        train(f"{options} --resume 1 --device cpu", tmp_path / "run")
        return "\n".join(re.findall(r"^changed +(.*)", capsys.readouterr().out, re.M))

    assert told(f"{tokens} --num_iterations 10 --dtype bfloat16") == ""
    assert told("--dtype bfloat16") == "no step is left to take; to train on, raise --num_iterations above 10"
    changes = told("--num_iterations 20")
    before, after = metrics(tmp_path / "run", "lr")[9:11]
    assert "--num_iterations was 10, and is now 20" in changes and "--dtype was bfloat16, and is now float32" in changes
    assert f"the learning rate goes from {before:.2e} to {after:.2e}" in changes and len(changes.splitlines()) == 3
    write_shard(tmp_path / "val.bin", patterned(500, seed=1))
    assert "validation scores other tokens" in told("")
    assert "with 1 rank, and now runs on cpu with 2" in job(
        2, "none", f"--resume 1 --device cpu --output_dir {tmp_path}/run"
    )


@pytest.mark.parametrize(
    "flag", [slow("--compile 1"), "--hellaswag {}/h.jsonl", "--profile_steps 1:2 --output_dir {}/run"]
)
def test_the_least_budget_holds_with_any_flag(flag, tokens, tmp_path, capsys):
    lengths = np.random.default_rng(0).integers(900, 1020, 12)
    lines = [json.dumps({"ctx": "a" * n, "endings": list("abcd"), "label": 0}) for n in lengths]
    (tmp_path / "h.jsonl").write_text("\n".join(lines))
    shape = "--n_layer 1 --n_embd 128 --batch_size 48" if "hellaswag" in flag else ""
    options = f"{tokens} {shape} --num_iterations 2 --offload none {flag.format(tmp_path)}"
    least = int(re.search(r"the least that would is (\d+)MB", refusal(f"{options} --memory_budget 1MB", capsys))[1])
    output = python(f"train_gpt2.py {options} --memory_budget {least}MB", fresh=True)
    assert megabytes(output.splitlines()[-1])[0] <= least and "more than --memory_budget" not in output


def test_a_budget_that_is_overrun_all_the_same_is_reported(tokens, monkeypatch, capsys):
    monkeypatch.setattr("llmpy.machine.peak_resident", lambda: 3e9)
    assert run(f"{tokens} --num_iterations 1 --memory_budget 2GB") == 0
    assert "has held 3.00 GB, which is more than --memory_budget 2.00 GB" in capsys.readouterr().err
