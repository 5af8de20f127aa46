"""The predictor against an allocation tracker on the real step, and the planner against its budget."""

import json
import random
import re
import shlex
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import train_gpt2
from llmpy import memory
from llmpy.memory import Tracker
from llmpy.settings import PRESETS
from tests import fake_cuda
from tests.helpers import (
    CONFIG,
    CPU,
    gradient_error,
    megabytes,
    pair,
    predicted_and_counted,
    python,
    random_batch,
    refusal,
    run,
    settings_for,
    slow,
    train,
)
from train_gpt2 import Config


def grid():
    rng = random.Random(0)
    for i in range(48):
        meta = i % 3 == 0
        if meta:
            config = Config(*PRESETS["d48" if i < 6 else rng.choice(["d6", "d12", "d24"])])
            B, T, chunk = rng.choice([1, 8, 32]), rng.choice([128, 1024]), rng.choice([0, 1000, 8192])
        else:
            config = Config(
                rng.randint(1, 5), rng.choice([1, 2, 4]), rng.choice([32, 64]), rng.choice([257, 3000]), 128
            )
            B, T, chunk = rng.choice([1, 3, 8]), rng.choice([16, 128]), rng.choice([0, 50, 256])
        world = rng.choice([1, 1, 2, 3])
        options = (
            f"--batch_size {B} --sequence_length {T} --total_batch_size {B * T * world * rng.choice([1, 1, 2])} "
            f"--loss_chunk {chunk} --dtype {rng.choice(['float32', 'bfloat16'])} --recompute {rng.randint(0, 3)} "
            f"--kernels {rng.choice(['auto', 'fused', 'plain'])} --flash {rng.choice([1, 1, 0])} "
            f"--zero_stage {rng.randint(0, 1)}"
        )
        yield meta, config, world, options + " --offload disk" * (not meta and i % 4 == 0)


GRID = [case if i % 4 == 2 else slow(*case) for i, case in enumerate(grid())]


@pytest.mark.parametrize("meta, config, world, options", GRID, ids=lambda x: "" if isinstance(x, str) else None)
def test_the_peak_is_predicted_within_2_percent(meta, config, world, options, tmp_path):
    with fake_cuda.gpu(where="meta") if meta else nullcontext(CPU) as device:
        prediction, counted, _ = predicted_and_counted(config, f"{options} --offload_dir {tmp_path}", device, world)
    assert prediction.peak.total == pytest.approx(max(counted.values()), rel=0.02), options
    assert counted[prediction.peak.name] == pytest.approx(max(counted.values()), rel=0.02), "the wrong moment"


def test_the_sorted_sum_of_gathered_rows_is_predicted():
    """With few tokens, its (Vp, C) result is the peak."""
    options = "--batch_size 1 --sequence_length 128"
    with fake_cuda.gpu(where="meta") as gpu:
        prediction, counted, _ = predicted_and_counted(Config(*PRESETS["d6"]), options, gpu, 2)
    assert prediction.peak.name == "backward" and prediction.peak.total == pytest.approx(counted["backward"], rel=0.02)


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("level", [1, 2, 3])
def test_recomputing_gives_the_same_gradient(level, kernels):
    assert gradient_error(*pair(options=f"--recompute {level} --kernels {kernels}"), random_batch(CONFIG, 3, 7)) < 1e-10


def test_saved_values_are_llmcs():
    config = Config(12, 12, 768)
    for level, expected in enumerate([16, 12, 10, 1]):
        settings = settings_for(config, f"--batch_size 1 --sequence_length 64 --recompute {level}")
        first = memory.MemoryPredictor(config, CPU, 1)(settings).timeline[0]
        assert first.parts["saved activations"] // (4 * 64 * 768) == expected


@pytest.mark.parametrize("budget, world", [(40, 1), (6, 1), (4.2, 1), (3.6, 4)])
def test_the_planners_choice_for_a_gpu_stays_in_budget(budget, world):
    options = f"--model d12 --sequence_length 1024 --total_batch_size 16384 --memory_budget {budget}GB"
    with fake_cuda.gpu(where="meta") as gpu:
        prediction, counted, chosen = predicted_and_counted(Config(*PRESETS["d12"]), options, gpu, world)
    assert max(counted.values()) + prediction.allowance <= 1.001 * prediction.needed <= 1.001 * budget * 1e9
    assert chosen.total_batch_size == 16384 and chosen.offload == "none"
    assert ((chosen.batch_size, chosen.recompute) == (16, 0)) == (budget == 40)  # with room, nothing is given up


@pytest.mark.slow
def test_training_at_the_least_budget_stays_inside_it(tokens, tmp_path, capsys):
    options = f"--input_bin {tmp_path / 'train.bin'} --device cpu --n_embd 512 --sequence_length 256 --sample_every 0"
    options += f" --total_batch_size 1024 --num_iterations 2 --offload_dir {tmp_path}"
    least = int(re.search(r"the least that would is (\d+)MB", refusal(f"{options} --memory_budget 1MB", capsys))[1])
    assert "nothing fits" in refusal(f"{options} --memory_budget {least - 1}MB", capsys)
    for budget in least, least + 250:
        lines = python(f"train_gpt2.py {options} --memory_budget {budget}MB", fresh=True).splitlines()
        assert "predicted peak" in next(line for line in lines if line.startswith(("memory", "model")))
        assert megabytes(lines[-1])[0] <= budget
        assert ("offload=disk" in " ".join(lines)) == (budget == least)


@pytest.mark.slow
def test_the_allowance_covers_the_gap_that_a_freed_logits_buffer_leaves(tokens):
    options = "--device cpu --tokenizer gpt2 --n_layer 1 --n_embd 16 --batch_size 2 --sequence_length 1024"
    shards = re.search(r"--input_bin \S+", tokens)[0]
    options += " --loss_chunk 0 --num_iterations 12 --sample_every 0"
    output = python(f"train_gpt2.py {shards} {options}", fresh=True)
    measured, allowed = megabytes(output.splitlines()[-1])
    assert measured <= allowed


def test_a_plan_needs_no_gpu_weights_or_data(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("llmpy.hub.fetch", None)
    options = "--model gpt2-xl --device cuda --sequence_length 1024 --total_batch_size 524288 --input_bin 'no/*.bin'"
    with Tracker(torch.device("cpu")) as tracker:
        tracker.mark("all")
        assert run(f"{options} --plan 1 --plan_ranks 8 --recompute 1 --memory_budget 24GB --output_dir {tmp_path}") == 0
    assert tracker.peaks["all"] < 1e4 and (tmp_path / "memory.png").read_bytes().startswith(b"\x89PNG")
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert plan["peak_bytes"] == sum(plan["parts"].values()) <= 24e9 - plan["allowance_bytes"]
    assert plan["parts"]["weights"] == pytest.approx(2 * 1.5576e9, rel=1e-3) and plan["flags"]["zero_stage"] == 1
    assert {candidate["flags"]["recompute"] for candidate in plan["candidates"]} == {1}  # ours is left alone
    assert plan["command"] in capsys.readouterr().out
    assert run(shlex.join(shlex.split(plan["command"])[4:]) + " --plan 1 --plan_ranks 8") == 0
    assert json.loads((tmp_path / "plan.json").read_text())["peak_bytes"] == plan["peak_bytes"]


def test_a_plan_for_an_absent_gpu_says_what_it_assumes(capsys):
    assert run("--model d12 --device cuda --plan 1 --memory_budget 16GB") == 0
    assert re.search(r"T4, add --dtype float32.*\ntorchrun [^\n]*--dtype bfloat16", capsys.readouterr().out, re.S)


def test_offload_slots_follow_the_budget(tmp_path):
    options = f"--model d48 --device cuda --offload cpu --batch_size 1 --plan 1 --output_dir {tmp_path}"
    plans = []
    for gigabytes in 4.5, 12:
        assert run(f"{options} --memory_budget {gigabytes}GB") == 0
        plans.append(plan := json.loads((tmp_path / "plan.json").read_text()))
        assert 0 <= gigabytes * 1e9 - plan["peak_bytes"] - plan["allowance_bytes"] < 0.6e9  # no room for one more
    assert plans[0]["flags"]["offload_slots"] < plans[1]["flags"]["offload_slots"]
    assert plans[0]["moved_bytes"][0] > plans[1]["moved_bytes"][0]


def test_a_plan_with_its_measured_curve(tmp_path):
    assert run(f"--device cpu --plan 1 --plan_measure 1 --output_dir {tmp_path}") == 0
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert plan["measured_peak_bytes"] == pytest.approx(plan["peak_bytes"], rel=0.02)


def test_a_budget_changes_no_loss(tokens, tmp_path):
    options = f"{tokens.replace('--batch_size 12', '')} --total_batch_size 192 --num_iterations 4"
    assert train(f"{options} --memory_budget 1GiB", tmp_path / "a") == pytest.approx(train(options, tmp_path / "b"))


@pytest.mark.parametrize("fail", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_out_of_memory_names_the_flags(fail, tokens, monkeypatch, capsys):
    monkeypatch.setattr(train_gpt2, "train_step", lambda *args: fail())
    assert re.search("out of memory.*--batch_size.*--recompute.*--memory_budget", refusal(tokens, capsys))


@pytest.mark.parametrize(
    "flag", [slow("--compile 1"), slow("--hellaswag {}/h.jsonl"), slow("--profile_steps 1:2 --output_dir {}/run")]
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
