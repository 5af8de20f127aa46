"""Blocks in host memory or on disk give the resident run, and move what the schedule says."""

import errno
import itertools
import os
from contextlib import closing
from unittest.mock import Mock

import pytest

import dist
import train_gpt2
from llmpy import machine, memory, run_folder
from llmpy.memory import Tracker
from tests import fake_cuda
from tests.helpers import (
    CPU,
    assert_identical,
    assert_same_run,
    build,
    count_disk_bytes,
    cut_short,
    job,
    metrics,
    random_batch,
    refusal,
    run,
    slow,
    train,
)
from train_gpt2 import Config

STEPS = "--n_layer 5 --num_iterations 6 --learning_rate 0.01 --grad_clip 0.1 --val_loss_every 3 --checkpoint_every 2"


@pytest.mark.parametrize("tier", ["cpu", "disk"])
@pytest.mark.parametrize(
    "options",
    [
        slow(""),
        "--total_batch_size 288 --recompute 3",
        slow("--dtype bfloat16 --offload_slots 3 --recompute 2"),
        slow("--overlap 0 --kernels plain --total_batch_size 192"),
        slow("--n_layer 1"),
        "cuda",
    ],
)
def test_losses_and_samples_are_the_resident_runs(tier, options, tokens, tmp_path, capsys, monkeypatch):
    with fake_cuda.gpu() as gpu:
        if options == "cuda":
            monkeypatch.setattr(dist, "choose_device", lambda *_: gpu)
        common, samples = f"{tokens} {STEPS} --sample_every 3 --sample_tokens 10 {options.replace('cuda', '')}", []
        for name in "none", tier:
            train(f"{common} --offload {name}", tmp_path / name)
            out = capsys.readouterr().out
            samples.append([text.split("-----")[0] for text in out.split("--- sample ---")[1:]])
    for key in "loss", "grad_norm", "val_loss":
        assert metrics(tmp_path / tier, key) == pytest.approx(metrics(tmp_path / "none", key), abs=1e-5)
    assert samples[0] == samples[1] and len(samples[0]) == 2
    assert "offload out" in out and "ms stalled" in out and "ms copying" in out


@pytest.mark.slow
@pytest.mark.parametrize("world, scenario", [(2, "cuda"), (3, "none")])
def test_with_ranks_and_zero(world, scenario, tokens, tmp_path):
    common = f"{tokens} {STEPS} --dtype float32 --total_batch_size 96 --batch_size 2"
    train(common, tmp_path / "resident")
    layouts = itertools.product(["cpu", "disk"], [0, 1], [0, 1])
    runs = {tmp_path / f"{t}{z}{o}": f"--offload {t} --zero_stage {z} --overlap {o}" for t, z, o in layouts}
    job(world, scenario, *(f"{common} {options} --output_dir {folder}" for folder, options in runs.items()))
    for folder in runs:
        assert metrics(folder) == pytest.approx(metrics(tmp_path / "resident"), abs=1e-5)
        assert_same_run(folder, tmp_path / "resident")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("L, slots", [(5, 2), (5, 3), (4, 4), (1, 2)])
@pytest.mark.parametrize("micro_steps, overlap, world", [(1, 1, 1), (3, 1, 2), (2, 0, 2)])
def test_the_bytes_moved_are_those_predicted(dtype, L, slots, micro_steps, overlap, world, tmp_path, monkeypatch):
    moved, config = count_disk_bytes(monkeypatch), Config(L, 2, 16, 100, 8)
    options = f"--offload disk --offload_dir {tmp_path} --offload_slots {slots} --overlap {overlap} --zero_stage 1"
    with fake_cuda.one_rank_of(world):
        model = build(config, options, dtype)
        for _ in range(2):
            moved.clear()
            train_gpt2.train_step(model, [random_batch(config, 2, 8)] * micro_steps, 1e-3)
            model.store._outward.last.result()
        model.store.close()
    layout, itemsize = model.store.layouts[0], model.store.dtype.itemsize
    expected = memory.bytes_per_step(layout, itemsize, L, min(slots, L), micro_steps, overlap)
    assert (moved["preadv"], moved["pwritev"]) == expected


@pytest.mark.parametrize("first, second", [("disk", "none"), slow("none", "disk"), slow("cpu", "disk")])
def test_a_checkpoint_opens_with_offload_on_or_off(first, second, tokens, tmp_path):
    train(f"{tokens} {STEPS}", tmp_path / "whole")
    cut_short(f"{tokens} {STEPS} --offload {first}", tmp_path / "cut")
    train(f"{tokens} {STEPS} --offload {second} --resume 1", tmp_path / "cut")
    assert_identical(tmp_path / "cut", tmp_path / "whole")
    train(f"{tokens} --n_layer 5 --model {tmp_path / 'cut'} --inference_only 1 --offload {first}", tmp_path / "scored")
    assert metrics(tmp_path / "scored", "val_loss") == metrics(tmp_path / "whole", "val_loss")[-1:]


@pytest.mark.slow
def test_the_whole_model_is_never_in_memory(tokens, tmp_path):
    options = f"{tokens} --n_layer 48 --n_embd 64 --batch_size 1 --val_loss_every 0 --offload disk --resume 1"
    with Tracker(CPU.where) as tracker:
        tracker.mark("all")
        for steps in 1, 2:  # initialise and save; resume and save
            train(f"{options} --num_iterations {steps} --peak_tflops 1", tmp_path / "run")
    assert tracker.peaks["all"] < (tmp_path / "run/step_000002/model.safetensors").stat().st_size * 0.75


def test_too_little_room_is_refused_before_the_first_step(tokens, tmp_path, monkeypatch, capsys):
    options, full = f"{tokens} --offload_dir {tmp_path}", OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr(os, "posix_fallocate", Mock(side_effect=full), raising=False)
    assert "No space left on device; make room" in refusal(f"{options} --offload disk", capsys)
    monkeypatch.setattr(machine, "free_memory", lambda: 1e8)
    message = refusal(f"{options} --n_layer 12 --n_embd 256 --offload cpu", capsys)
    assert "--offload cpu needs 0.15 GB, and 0.10 GB is free" in message


@pytest.mark.parametrize("writes", [slow(2), 95, slow(104), slow(108)])
def test_a_failed_write_stops_the_run_and_loses_nothing(writes, tokens, tmp_path, monkeypatch, capsys):
    expected, count, real = train(f"{tokens} {STEPS}", tmp_path / "whole"), itertools.count(), os.pwritev

    def failing_once(*args):
        if next(count) == writes:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*args)

    monkeypatch.setattr(os, "pwritev", failing_once)
    assert run(f"{tokens} {STEPS} --offload disk --output_dir {tmp_path / 'run'}") == 1
    assert "No space left on device; make room" in capsys.readouterr().err
    assert len(run_folder.checkpoints(tmp_path / "run")) >= (writes > 2)
    assert train(f"{tokens} {STEPS} --offload disk --resume 1", tmp_path / "run") == expected


def test_two_runs_share_a_folder_and_leave_nothing(tmp_path):
    config, options = Config(4, 2, 16, 100, 8), f"--offload disk --offload_dir {tmp_path}"
    a, b, alone = build(config, options), build(config, f"{options} --seed 1"), build(config)
    with closing(a.store), closing(b.store):
        for _ in range(3):
            losses = [train_gpt2.train_step(m, [random_batch(config, 2, 8)], 0.01)[0] for m in (a, b, alone)]
            assert losses[0] == losses[2] != losses[1]
        assert not list(tmp_path.iterdir())
