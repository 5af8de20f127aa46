"""The trainer as a user runs it."""

import json
import math

import pytest
from torch.distributed.run import get_args_parser

from llmpy import flags
from tests.helpers import SMALL, metrics, patterned, python, refusal, run, train, write_shard


def test_with_no_flags_and_no_network_it_learns_python(tmp_path):
    output = python(f"-m torch.distributed.run --standalone train_gpt2.py --output_dir {tmp_path}", HF_HUB_OFFLINE="1")
    assert metrics(tmp_path, "val_loss")[-1] < 2.2 and sum(metrics(tmp_path)[-20:]) / 20 < 2.2
    for expected in "learning_rate=", "| acc ", "| norm ", " tok/s", " left", "val loss", "--- sample ---":
        assert expected in output


def test_metrics_file(tokens, tmp_path):
    train(f"{tokens} --num_iterations 5 --val_loss_every 2 --warmup_iters 5 --learning_rate 0.01", tmp_path)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows if "val_loss" in row] == [0, 2, 4, 5]
    steps = [row for row in rows if "loss" in row]
    assert [(row["step"], row["lr"]) for row in steps] == [(i, pytest.approx(0.002 * i)) for i in range(1, 6)]
    assert set(steps[0]) == {"step", "loss", "accuracy", "grad_norm", "lr", "ms", "tokens_per_s", "mfu", "version"}
    assert steps[0]["loss"] == pytest.approx(math.log(257), abs=0.1)
    assert steps[0]["tokens_per_s"] * steps[0]["ms"] == pytest.approx(1000 * 8 * 12)


def test_the_micro_batch_size_changes_nothing(tokens, tmp_path):
    common = f"{tokens} --num_iterations 6 --total_batch_size 48"
    one, many = (train(f"{common} --batch_size {B}", tmp_path / str(B)) for B in (6, 1))
    assert one == pytest.approx(many, abs=1e-5)
    assert metrics(tmp_path / "6", "val_loss") == pytest.approx(metrics(tmp_path / "1", "val_loss"), abs=1e-5)
    assert train(f"{common} --batch_size 6 --seed 1", tmp_path / "other") != pytest.approx(one, abs=1e-3)


def test_a_run_that_stays_non_finite_stops(tokens, tmp_path, capsys):
    assert run(f"{tokens} --learning_rate 1e30 --num_iterations 50 --output_dir {tmp_path}") == 1
    assert "non-finite since step 2" in capsys.readouterr().err
    assert metrics(tmp_path, "grad_norm")[1:] == [None] * 10


@pytest.mark.parametrize(
    "options, message",
    [
        ("--batchsize 4", "did you mean --batch_size?"),
        ("--batch_size 0", "1 or more"),
        ("--learning_rate nan", "a number, 0 or more"),
        ("--flash true", "--flash"),
        ("--zero_stage 2", "--zero_stage"),
        ("--device tpu", "cpu, cuda"),
        ("--device cuda:99", "use --device c"),
        ("--input_bin a.bin b.bin", "in quotes"),
        ("--input_bin nowhere/*.bin", "nowhere/*.bin matches no file"),
        ("--input_text nowhere.txt", "nowhere.txt matches no file"),
        ("--input_text a --input_bin b", "give one of them"),
        ("--model ./nowhere", "no such file or folder"),
        ("--batch_size 4 --sequence_length 64 --total_batch_size 1000", "use 768 or 1024"),
        ("--sequence_length 1025", "use 1024 or less"),
        ("--n_embd 100 --n_head 3", "use --n_head 2"),
    ],
)
def test_mistakes_get_a_message(options, message, capsys):
    assert message in refusal(f"{SMALL} {options}", capsys)


def test_data_too_short_for_one_batch(tmp_path, capsys):
    options = f"{SMALL} --batch_size 4 --num_iterations 3 --input_bin {tmp_path / 'x.bin'}"
    write_shard(tmp_path / "x.bin", patterned(32))
    assert "3 sequences of 8, and one batch takes 4" in refusal(options, capsys)
    write_shard(tmp_path / "x.bin", patterned(33))
    assert run(options) == 0


def test_torchrun_takes_none_of_our_flags_for_its_own():
    theirs = get_args_parser()._option_string_actions
    assert [name for name in flags.DEFAULTS if any(option.startswith("--" + name) for option in theirs)] == []


def test_the_wheel_runs_from_any_folder(wheel, tokens, tmp_path):
    assert {path.name.split("-")[0] for path in wheel.iterdir()} == {"llmpy"}
    assert "llmpy = llmpy.__main__:main" in next(wheel.glob("*/entry_points.txt")).read_text()
    python(f"-m llmpy {tokens} --num_iterations 3 --output_dir installed", cwd=tmp_path, PYTHONPATH=str(wheel))
    assert metrics(tmp_path / "installed") == pytest.approx(train(f"{tokens} --num_iterations 3", tmp_path / "here"))
