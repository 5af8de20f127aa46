"""--inference_only 1 scores the tokens that its user thinks it does."""

import json
import math
import re
import shutil

import numpy as np
import pyarrow.parquet
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import llmpy
from dev import oracle
from llmpy import inference
from llmpy.formats import huggingface
from llmpy.tokenizer import Tokenizer, load_tokenizer
from tests import published
from tests.helpers import BOOK, SMALL, job, metrics, patterned, run, train, write_shard
from train_gpt2 import Config


def summed_loss(checkpoint, ids, T, V):
    """By the autograd model, over every token but the first, T at a time."""
    reference, stored = oracle.GPT2(2, 2, 16, V), load_file(checkpoint / "model.safetensors")
    config = Config(2, 2, 16, V)
    for (l, name), p in reference.by_llmc_name().items():
        theirs = stored["transformer." + huggingface.stored_name(config, l, name)]
        huggingface.as_stored(config, name, p.data).copy_(theirs)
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
    assert "tiny is an untrained model" in capsys.readouterr().err
    assert run(f"{tokens} --inference_only 1 --model {tmp_path / 'run'} --sequence_length 16") == 0
    err = capsys.readouterr().err
    assert "trained on sequences of 8" in err and f"weights  {tmp_path / 'run/step_000001'}" in err
    assert "only --input_val_bin is scored" in err
    scoring = f"--inference_only 1 --device cpu --model {tmp_path / 'run'} --input_bin {tmp_path}"
    assert run(f"{scoring}/train.bin") == 0 and "not a validation loss" in capsys.readouterr().err
    assert run(scoring) == 0
    out, err = capsys.readouterr()
    assert "scored 499 tokens" in out and "not a validation loss" not in err  # of a folder of splits, only val.bin


@pytest.mark.parametrize("maxT, expected", [(200, 200), (4096, 2048)])
def test_a_score_has_the_trained_length_up_to_2048(maxT, expected, tmp_path, capsys):
    llmpy.export(llmpy.load(n_layer=1, n_head=1, n_embd=8, config={"maxT": maxT}, sequence_length=maxT), tmp_path / "m")
    (tmp_path / "a.txt").write_text(BOOK[:3000], "utf-8")
    options = f"--model {tmp_path / 'm'} --input_text {tmp_path / 'a.txt'}"
    assert scored(options, capsys)[1] == expected
    assert run(f"{options} --inference_only 1 --plan 1") == 0 and f"4 x {expected} tokens" in capsys.readouterr().out


def test_validation_is_spread_unless_the_first_batches_are_asked_for(tokens, tmp_path):
    """The model learns the first third of the validation data, and cannot learn the rest."""
    val = write_shard(tmp_path / "long.bin", [*patterned(2000), *np.random.default_rng(0).integers(200, size=4001)])
    options = f"{tokens} --input_val_bin {val} --num_iterations 60 --learning_rate 0.02 --checkpoint_every 30"
    for name, more in ("spread", ""), ("first", "--val_max_steps 20"):
        train(f"{options} {more}", tmp_path / name)
        before = metrics(tmp_path / name, "val_loss")
        shutil.rmtree(tmp_path / name / "step_000060")
        train("--resume 1 --device cpu", tmp_path / name)
        assert metrics(tmp_path / name, "val_loss") == before
    ids, saved = np.fromfile(val, "<u2")[512:].tolist(), tmp_path / "first/step_000060"
    whole, first = summed_loss(saved, ids, 8, 257) / 6000, summed_loss(saved, ids[:1921], 8, 257) / 1920
    assert metrics(tmp_path / "first", "val_loss")[-1] == pytest.approx(first, abs=1e-4) and first < whole - 2
    assert metrics(tmp_path / "spread", "val_loss")[-1] == pytest.approx(whole, abs=0.15)


def test_hellaswag_encodes_an_ending_with_its_context_and_reads_parquet(tmp_path):
    backend = published.llama_like()
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer, config = load_tokenizer(str(tmp_path)), Config(1, 1, 8, 90, 64)
    record = {"ctx": "Übermorgen 21", "endings": ["Bär läuft", "Brücke", "Vögel singen", "Stunden"], "label": "2"}
    (tmp_path / "a.jsonl").write_text(json.dumps(record | {"label": 2}))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"ind": 4} | record]), tmp_path / "a.parquet")
    for name in "a.jsonl", "a.parquet":
        found = inference.read_hellaswag(tmp_path / name, "utf-8", tokenizer, config)
        assert found.labels == [2]
        for (ids, length), ending in zip(found.rows, record["endings"], strict=True):
            assert ids.tolist() == backend.encode(f"{record['ctx']} {ending}").ids
            assert "".join(map(backend.id_to_token, ids[-length:].tolist())) == f" {ending}".replace(" ", "▁")
