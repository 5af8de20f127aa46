"""The trainer as a user runs it."""

import json
import math
import os
import re
import shlex
import sys

import pytest
import torch
from torch.distributed.run import get_args_parser

import dist
import llmpy
from llmpy import flags
from tests.editing import checkout
from tests.helpers import SMALL, metrics, patterned, python, refusal, run, slow, train, write_shard


@pytest.mark.slow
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
        ("--batch_size 4 --sequence_length 64 --total_batch_size 1000", "use 1024"),
        ("--sequence_length 1025", "use 1024 or less"),
        ("--n_embd 100 --n_head 3", "do not divide among 3 heads"),
        ("--model my--run", "no such file or folder"),
        ("--model ~nobody-at-all/x", "no such file or folder"),
        ("--device cuda:007", "cpu, cuda"),
        ("--timeout 1e30", "at most 1e9"),
    ],
)
def test_mistakes_get_a_message(options, message, capsys):
    assert message in refusal(f"{SMALL} {options}", capsys)


@pytest.mark.parametrize("value", [slow("9" * 18), slow("9" * 30), "9" * 400], ids=["18", "30", "400"])
def test_no_number_is_so_large_as_to_give_a_traceback(value, tokens, monkeypatch, capsys):
    monkeypatch.setattr(dist.Ranks, "vote", lambda *_: torch.ones(1))  # every run stops after its first step
    for name in sorted(set(flags.DEFAULTS) - {"model", "output_dir"}):
        status = run(f"{tokens} --peak_tflops 1 --val_max_steps 1 --{name} {value}")
        assert status == 0 or "error: " in capsys.readouterr().err, name


@pytest.mark.parametrize("flag", ["model", "input_bin", "hellaswag", "output_dir"])
def test_a_path_that_is_too_long(flag, tokens, tmp_path, capsys):
    for path in "a" * 300, "a/" * 3000:
        assert "too long" in refusal(f"{tokens} --{flag} {tmp_path}/{path}", capsys)


def test_a_tilde_means_home(tokens, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert run(f"{tokens} --num_iterations 1 --output_dir=~/x --offload disk --offload_dir=~/y") == 0
    assert sorted(os.listdir("home")) == ["x", "y"] and not os.path.exists("~")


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
    python(f"-m llmpy {tokens} --num_iterations 3 --output_dir installed", tmp_path, fresh=True, PYTHONPATH=str(wheel))
    assert metrics(tmp_path / "installed") == pytest.approx(train(f"{tokens} --num_iterations 3", tmp_path / "here"))


def test_llmcs_124m_command_line(tmp_path, monkeypatch):
    """As far as building the model, which is too large to train here."""
    with open(tmp_path / "fineweb_train_000001.bin", "wb") as file:
        file.write(write_shard(tmp_path / "fineweb_val_000000.bin", patterned(600_000)).read_bytes())
    monkeypatch.setattr("llmpy.run.check", lambda s, origin, *_: sys.exit(json.dumps(vars(origin.config))))
    assert '"L": 12, "NH": 12, "C": 768, "V": 50257' in run(
        f"--input_bin '{tmp_path}/fineweb_train_*.bin' --input_val_bin '{tmp_path}/fineweb_val_*.bin' "
        f"--val_loss_every 250 --sample_every 0 --output_dir {tmp_path / 'log'} --write_tensors 0 --model d12 "
        "--batch_size 32 --sequence_length 1024 --total_batch_size 524288 --dtype bfloat16 --compile 1 "
        "--tensorcores 1 --flash 1 --num_iterations 18865 --weight_decay 0.1 --zero_stage 1 "
        "--learning_rate 0.0006 --warmup_iters 700 --learning_rate_decay_frac 0.0 --overfit_single_batch 0"
    )


def test_help_fits_a_screen_and_names_every_flag(capsys):
    def printed(options):
        assert run(options) == 0
        return capsys.readouterr().out

    short, full = printed("--help"), printed("--help all")
    assert len(short.splitlines()) <= 45 and set(re.findall(r"--(\w+)", short)) >= set(flags.DEFAULTS)
    explained = [set(re.findall(r"^  --(\w+)", text, re.M)) for text in (short, full)]
    assert len(explained[0]) == 12 and explained[1] == set(flags.DEFAULTS)
    examples = re.findall(r"^  \w+ train_gpt2.py (.*?)   ", short, re.M)
    assert len(examples) == 3 and all(flags.parse(shlex.split(example)).given for example in examples)


@pytest.mark.slow
def test_a_character_that_the_terminal_lacks_ends_nothing(tmp_path):
    (text := tmp_path / "東京.txt").write_text("東京の駅 " * 400, "utf-8")
    (tmp_path / "mine.py").write_text(
        "import kernels\n\ndef gelu_forward(x):\n    print('→ gelu')\n    return kernels.gelu_forward(x)\n", "utf-8"
    )
    options = f"{SMALL} --num_iterations 1 --input_text {text} --kernels {tmp_path / 'mine.py'}"
    assert "? gelu" in python(f"train_gpt2.py {options} --output_dir {tmp_path / '東'}", PYTHONIOENCODING="cp1252")
    assert (tmp_path / "東/step_000001").exists()
    for command, printed in [
        (f"lessons.plain --steps 1 --input_text {text}", "sent 0 bytes"),
        (f"dev.prepare_data {text} --tokenizer bytes --output_dir {tmp_path / '京'}", "--input_bin"),
    ]:
        assert printed in python(f"-m {command}", PYTHONIOENCODING="cp1252")


def test_a_renamed_copy_trains_and_so_does_a_profiled_one(tokens, tmp_path):
    expected = train(f"{tokens} --num_iterations 2", tmp_path / "here")
    (checkout(tmp_path) / "train_gpt2.py").rename(tmp_path / "mine.py")
    for name, command in ("renamed", "mine.py"), ("profiled", "-m cProfile -o profile mine.py"):
        assert "edited" not in python(f"{command} {tokens} --num_iterations 2 --output_dir {name}", tmp_path)
        assert metrics(tmp_path / name) == pytest.approx(expected, abs=1e-6)


def test_the_command_line_and_load_have_one_set_of_defaults(reciter, tmp_path):
    options = {"model": reciter / "run", "optimizer": "muon", "device": "cpu"}
    ours = llmpy.train(**options, num_iterations=1, sample_every=0, input_text=reciter / "a.jsonl", sequence_length=7)
    assert llmpy.load(**options).muon_lr_factor == ours.muon_lr_factor == 50
