"""A record that training has too is left out of validation, in a run and in prepared shards."""

import random
import shlex

import numpy as np
import pytest

from dev import prepare_data
from llmpy import flags
from llmpy.run.model import Origin
from llmpy.run.setup import complete, open_data
from llmpy.tokenizer import Tokenizer
from tests.chat_models import assistant, user
from tests.helpers import BYTES, SMALL, as_table, json_lines, metrics, refusal, run, train
from train_gpt2 import Config

CONFIG = Config(1, 1, 8, 257, 128)


def stream(texts):
    return [token for text in texts for token in [256, *text.encode()]]


def tokens_in(rows):
    return [token for shard in rows.shards for token in shard.read(0, shard.count).tolist()] if rows else []


def opened(options, T=2):
    asked = complete(flags.parse(shlex.split(f"{options} --sequence_length {T}")))
    return open_data(asked, Origin(CONFIG, Tokenizer("bytes")))[1]


def written(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json_lines({"text": text} for text in texts))
    return path


@pytest.mark.parametrize("seed", range(12))
def test_the_last_tenth_loses_exactly_its_copies(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("llmpy.data.shards._BLOCK", 7)
    rng = random.Random(seed)
    texts = [str(rng.randrange(40)) * 5 for _ in range(40)]
    whole = stream(texts)
    cut, expected, copies = len(whole) - len(whole) // 10, [], 0
    starts = [len(stream(texts[:i])) for i in range(41)]
    for i, text in enumerate(texts):
        if starts[i + 1] > cut:
            is_copy = any(other == text and j != i and starts[j] < cut for j, other in enumerate(texts))
            copies, expected = (
                copies + is_copy,
                expected + ([] if is_copy else whole[max(starts[i], cut) : starts[i + 1]]),
            )
    inputs = opened(f"--input_text {written(tmp_path / 'a.jsonl', texts)}")
    assert tokens_in(inputs.train) == whole[:cut] and inputs.copies == copies
    assert tokens_in(inputs.val) == (expected if len(expected) > 2 else [])


def test_a_validation_file_loses_its_copies_whatever_its_format(tmp_path, capsys):
    written(tmp_path / "train.jsonl", [f"text {i}" for i in range(99)])
    (tmp_path / "val.csv").write_text(as_table([{"text": x} for x in ("text 5", "a new text", "text 98", "text 9 ")]))
    assert tokens_in(opened(f"--input_text {tmp_path}").val) == stream(["a new text", "text 9 "])
    assert run(f"{SMALL} --num_iterations 1 --input_text {tmp_path}") == 0
    assert "2 records are left out of validation" in capsys.readouterr().out


def test_a_folder_with_all_and_its_parts_reports_no_validation_loss(tmp_path, capsys):
    texts = [f"text {i}" for i in range(99)]
    for name, part in ("all", texts), ("first", texts[:50]), ("second", texts[50:]):
        written(tmp_path / "set" / name / "train.jsonl", part)
    train(f"{SMALL} --num_iterations 1 --input_text {tmp_path / 'set'}", tmp_path / "run")
    assert metrics(tmp_path / "run", "val_loss") == [] and "all occur in training" in capsys.readouterr().err


def test_held_out_chats_lose_their_copies(tmp_path):
    chats = [[user(f"q{i}"), assistant("a")] for i in [*range(27), 3, 99, 26]]
    (tmp_path / "a.jsonl").write_text(json_lines(chats))
    inputs = opened(f"--input_text {tmp_path / 'a.jsonl'}", T=128)
    assert (inputs.train.rows, inputs.val.rows, inputs.copies) == (27, 1, 2)
    assert "q99" in BYTES.decode(inputs.val.batch([0])[0][0].tolist())


def prepared(options, folder):
    assert prepare_data.main(shlex.split(f"{options} --tokenizer bytes --output_dir {folder}")) == 0
    return [np.fromfile(next(folder.glob(f"*_{x}_*.bin")), "<u2")[512:].tolist() for x in ("val", "train")]


def test_shards_hold_out_a_tenth_of_the_tokens_without_copies(tmp_path, capsys):
    texts = [f"text {i:04}" for i in [*range(99), 2]]
    (tmp_path / "wide.csv").write_text(as_table([{"text": text, "other": "x" * 500} for text in texts]))
    assert prepared(tmp_path / "wide.csv", tmp_path / "out") == [stream(texts[:2] + texts[3:10]), stream(texts[10:])]
    assert "1 records are left out" in capsys.readouterr().out


def test_shards_of_bytes_are_not_read_as_gpt2s(tmp_path, capsys):
    prepared(written(tmp_path / "test.jsonl", [f"text {i}" for i in range(999)]), tmp_path / "out")
    options = f"{SMALL} --model d6 --num_iterations 1 --input_bin {tmp_path / 'out'}"
    assert run(options) == 0 and "vocabulary 257" in capsys.readouterr().out
    assert "made with the tokenizer bytes" in refusal(f"{options} --tokenizer gpt2", capsys)
