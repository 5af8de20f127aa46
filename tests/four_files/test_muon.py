"""Muon: its maths against PyTorch's and an SVD, and one run whatever the layout."""

import json
import math
import random
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file

import kernels
import llmpy
import train_gpt2
from dist import UserError
from llmpy import memory
from llmpy.settings import PRESETS
from llmpy.twins import fused
from tests import fake_cuda
from tests.editing import edit, patched
from tests.helpers import (
    CONFIG,
    CPU,
    assert_identical,
    assert_same_run,
    build,
    count_disk_bytes,
    cut_short,
    job,
    metrics,
    pair,
    predicted_and_counted,
    python,
    random_batch,
    refusal,
    run,
    settings_for,
    slow,
    tensors,
    train,
    with_transformers,
)
from tests.races import SPLIT, WHOLE, watch
from train_gpt2 import Config, Schedule

MUON = "--optimizer muon"
STEPS = f"{MUON} --n_layer 3 --num_iterations 6 --grad_clip 0.1 --val_loss_every 3 --checkpoint_every 2"
BOTH = pytest.mark.parametrize("muon", [kernels.muon, fused.muon], ids=["plain", "twin"])
SHAPES = [(32, 32), (128, 32), (32, 128), (24, 40), (1, 7), (7, 1)]


def update(muon, w, grad, m, shapes=None, *, divisor=1.0, skip=0.0, lr=1.0, beta=0.95, weight_decay=0.0):
    divisor, skip = torch.tensor([divisor, skip], dtype=w.dtype)
    flat = w.view(-1), None, grad.reshape(-1), m.view(-1)
    muon(*flat, shapes or [w.shape], divisor=divisor, skip=skip, lr=lr, beta=beta, weight_decay=weight_decay)


def five_rounds(s):
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return s


def by_svd(x):
    """What the iteration does, with none of its matmuls."""
    U, S, Vh = torch.linalg.svd(x, full_matrices=False)
    return U * five_rounds(S / S.norm()) @ Vh


# ---------------------------------------------------------------------------------------------------------------------
# The maths


def test_the_range_that_the_comment_gives():
    ends = five_rounds(torch.logspace(math.log10(0.002), 0, 10**4, dtype=torch.float64))
    assert 0.68 < ends.min() < 0.69 and 1.2 < ends.max() < 1.21


@BOTH
@pytest.mark.parametrize("rows, columns", SHAPES)
def test_a_step_is_near_the_svds_orthogonal_factor(muon, rows, columns):
    torch.manual_seed(0)
    U, _, Vh = torch.linalg.svd(torch.randn(rows, columns, dtype=torch.float64), full_matrices=False)
    grad = U * torch.logspace(2, 0, len(Vh), dtype=torch.float64) @ Vh  # strong directions, and 100 times weaker ones
    w = torch.zeros_like(grad)
    update(muon, w, grad, torch.zeros_like(w))
    moved = -w / math.sqrt(max(1, rows / columns))
    assert torch.linalg.matrix_norm(moved - U @ Vh, 2) < 0.32
    torch.testing.assert_close(moved, by_svd(grad), rtol=0, atol=1e-9)


@BOTH
@pytest.mark.parametrize("rows, columns", SHAPES[:4])
def test_five_updates_are_those_of_torch_optim_muon(muon, rows, columns):
    torch.manual_seed(0)
    start = torch.randn(rows, columns) / 4
    theirs, ours, m = torch.nn.Parameter(start.clone()), start.clone(), torch.zeros(rows, columns)
    optimizer = torch.optim.Muon([theirs], lr=0.02, weight_decay=0.5, momentum=0.95, nesterov=True)
    for _ in range(5):
        theirs.grad = torch.randn(rows, columns)
        update(muon, ours, 3 * theirs.grad, m, divisor=3.0, lr=0.02, weight_decay=0.5)
        optimizer.step()
    assert (ours - theirs).norm() / (theirs - start).norm() < 0.02  # it iterates in bf16
    torch.testing.assert_close(m, optimizer.state[theirs]["momentum_buffer"])


@pytest.mark.parametrize("seed", range(12))
def test_the_twin_in_fp32_on_any_table_and_any_spectrum(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sides = [1, 3, 16, 16, 64, 200]
    shapes = [(*rng.choice([(), (), (3,), (2, 2)]), rng.choice(sides), rng.choice(sides)) for _ in range(5)]
    grads = [torch.randn(*s[:-1], rank := rng.choice([1, 4, 64])) @ torch.randn(rank, s[-1]) for s in shapes]
    grad = torch.cat([rng.choice([0, 1e-4, 1, 1e6]) * g.flatten() for g in grads])
    ours, expected = torch.zeros_like(grad), torch.zeros_like(grad).double()
    update(fused.muon, ours, grad, torch.zeros_like(ours), shapes)
    update(kernels.muon, expected, grad.double(), torch.zeros_like(expected), shapes)
    assert (ours - expected).norm() <= 2e-3 * expected.norm()


@BOTH
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_skipped_update_changes_no_bit(muon, poison):
    w, grad, m = torch.randn(3, 16, 64)
    grad[3, 3], before = poison, (w.clone(), m.clone())
    update(muon, w, grad, m, divisor=poison, skip=1.0, weight_decay=0.1)
    assert w.equal(before[0]) and m.equal(before[1])


@pytest.mark.parametrize("options", ["--kernels plain", "", "--offload cpu --muon_lr_factor 2"])
def test_whole_steps_are_autograds_with_an_svd_and_adamw(options):
    model, reference = pair(options=f"{MUON} {options}")
    named = reference.by_llmc_name()
    muons = {key: p for key, p in named.items() if key[0] < CONFIG.L and p.dim() == 2}
    rest = [{"params": [p], "weight_decay": 0.1 * (p.dim() == 2)} for key, p in named.items() if key not in muons]
    adamw, moments = torch.optim.AdamW(rest, 0.01, (0.9, 0.95)), dict.fromkeys(muons, 0)
    lr = 0.02 if "factor" in options else 0.08
    for step in range(3):
        batch = random_batch(CONFIG, 4, 12, step)
        assert train_gpt2.train_step(model, list(batch.chunk(2)), 0.01, 0.1, 0.1)[2] > 0.1  # clipping is at work
        reference.zero_grad()
        reference(batch[:, :-1], batch[:, 1:]).backward()
        norm = torch.cat([p.grad.flatten() for p in named.values()]).norm()
        for p in named.values():
            p.grad *= 0.1 / norm
        adamw.step()
        for key, p in muons.items():
            moments[key] = 0.95 * moments[key] + p.grad
            parts = (p.grad + 0.95 * moments[key]).chunk(3 if key[1] == "qkvw" else 1)
            p.data -= lr * (0.1 * p.data + (2 if key[1] == "fcw" else 1) * torch.cat([by_svd(x) for x in parts]))
    for key, found in tensors(model, "weights").items():
        torch.testing.assert_close(found[: len(named[key])], named[key].data, rtol=0, atol=1e-8)


def test_the_linear_schedule_is_pytorchs():
    schedule = Schedule(50, 2.0, 10, 0.1, schedule="linear", cooldown_frac=0.5)
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], 2.0), torch.optim.lr_scheduler
    phases = [rates.LinearLR(optimizer, 0.1, 1, 9), rates.LinearLR(optimizer, 1, 0.1, 20)]
    theirs = rates.SequentialLR(optimizer, phases, [30])
    for step in range(1, 51):
        assert schedule.lr(step) == pytest.approx(theirs.get_last_lr()[0]), step
        optimizer.step()
        theirs.step()


# ---------------------------------------------------------------------------------------------------------------------
# With everything else


@pytest.mark.parametrize("world, scenario, count", [(2, "none", 2), slow(2, "cuda", 6), slow(4, "none", 6)])
def test_every_layout_gives_the_one_rank_run(world, scenario, count, tokens, tmp_path):
    """Of four ranks, one has no block."""
    common = f"{tokens} {STEPS} --dtype float32 --total_batch_size 128 --batch_size 2"
    train(common, tmp_path / "one")
    layouts = ["", "--zero_stage 0", "--overlap 0", "--offload cpu --zero_stage 0", "--offload disk"]
    layouts = [*layouts, "--offload cpu --overlap 0 --kernels plain"][:count]
    job(world, scenario, *(f"{common} {how} --output_dir {tmp_path / str(i)}" for i, how in enumerate(layouts)))
    expected = load_file(tmp_path / "one/step_000006/optimizer.safetensors")
    for i in range(len(layouts)):
        assert_same_run(tmp_path / str(i), tmp_path / "one")
        torch.testing.assert_close(load_file(tmp_path / f"{i}/step_000006/optimizer.safetensors"), expected)


@pytest.mark.slow
def test_bf16_with_ranks_and_offload(tokens, tmp_path):
    common = f"{tokens} {STEPS} --batch_size 2 --total_batch_size 32"
    expected = train(common, tmp_path / "fp32")
    layouts = ["--zero_stage 0", "", "--offload disk"]
    job(2, "cuda", *(f"{common} {how} --output_dir {tmp_path / str(i)}" for i, how in enumerate(layouts)))
    assert metrics(tmp_path / "0") == pytest.approx(expected, abs=0.01) and metrics(tmp_path / "0") != expected
    for other in "12":
        assert metrics(tmp_path / other) == pytest.approx(metrics(tmp_path / "0"), abs=1e-3)


@pytest.mark.slow
def test_a_non_finite_gradient_on_one_rank_makes_all_skip(tokens, tmp_path):
    job(2, "poison", f"{tokens} {STEPS} --output_dir {tmp_path}/run")
    assert [norm is None for norm in metrics(tmp_path / "run", "grad_norm")] == [i == 2 for i in range(6)]


@pytest.mark.parametrize("rank", range(3))
def test_under_zero_a_rank_iterates_on_its_own_blocks_alone(rank):
    with fake_cuda.one_rank_of(3, rank):
        config = Config(4, 2, 16, 100, 8)
        model, calls = build(config, MUON), []
        model.k = model.k.replace(muon=lambda master, *_, **__: calls.append(len(master)))
        train_gpt2.train_step(model, [random_batch(config, 1, 8)], 1e-3)
    assert calls == [12 * 16**2] * (2 if rank == 0 else 1)


@pytest.mark.parametrize("options, B", [("", SPLIT), ("", WHOLE), ("--offload cpu", SPLIT), ("--overlap 0", SPLIT)])
@pytest.mark.parametrize("zero", [0, 1])
def test_no_race_and_no_wait_of_the_hosts(options, B, zero):
    with fake_cuda.one_rank_of(2, rank=1):
        checker = watch(f"{MUON} --zero_stage {zero} {options}", B)
    assert checker.races == set() and bool(checker.streams["c10d::broadcast_"]) == zero


@pytest.mark.parametrize("options", ["", "--kernels plain"])
def test_a_step_reads_nothing_back(options):
    config = Config(*PRESETS["d6"])
    with fake_cuda.one_rank_of(2), fake_cuda.gpu(where="meta") as gpu:
        model = build(config, f"{MUON} {options}", device=gpu)
        assert train_gpt2.train_step(model, [random_batch(config, 2, 64)], 1e-4).is_meta and gpu.cuda.host_waits == 0


@pytest.mark.parametrize("dtype, kind", [("float32", "auto"), slow("bfloat16", "auto"), slow("bfloat16", "plain")])
@pytest.mark.parametrize("meta, world, options", [(1, 1, ""), (1, 2, ""), (0, 1, ""), (0, 2, "--offload disk")])
def test_the_peak_is_predicted_within_2_percent(meta, world, options, dtype, kind, tmp_path):
    options += f" {MUON} --batch_size 1 --sequence_length 8 --dtype {dtype} --kernels {kind} --offload_dir {tmp_path}"
    with fake_cuda.gpu(where="meta") if meta else nullcontext(CPU) as device:
        prediction, counted, _ = predicted_and_counted(Config(3, 2, 128, 257, 16), options, device, world)
    assert prediction.peak.name == "update" == max(counted, key=counted.get)
    assert prediction.peak.total == pytest.approx(counted["update"], rel=0.02)


@pytest.mark.parametrize("dtype, slots", [("float32", 2), ("bfloat16", 3)])
@pytest.mark.parametrize("micro_steps, overlap, world", [(1, 1, 1), (3, 1, 2), (2, 0, 2), (1, 1, 3)])
def test_offload_moves_the_bytes_predicted(dtype, slots, micro_steps, overlap, world, tmp_path, monkeypatch):
    moved, config = count_disk_bytes(monkeypatch), Config(5, 2, 16, 100, 8)
    options = f"{MUON} --offload disk --offload_dir {tmp_path} --offload_slots {slots} --overlap {overlap}"
    options += f" --dtype {dtype} --batch_size 2 --total_batch_size {16 * micro_steps * world}"
    with fake_cuda.one_rank_of(world):
        model = build(config, options)
        for _ in range(2):
            moved.clear()
            train_gpt2.train_step(model, [random_batch(config, 2, 8)] * micro_steps, 1e-3)
            model.store._outward.last.result()
        model.store.close()
    prediction = memory.MemoryPredictor(config, CPU, world)(settings_for(config, options, world=world))
    assert (moved["preadv"], moved["pwritev"]) == prediction.moved


def test_the_plan_shows_the_saving(capsys):
    assert run(f"{MUON} --model d12 --device cpu --plan 1") == 0
    out = capsys.readouterr().out  # 124.5M values have two moments with AdamW; 84.9M of them have one with Muon
    assert "656.1 MB" in next(line for line in out.splitlines() if line.startswith("moments, with Muon"))


@pytest.mark.parametrize("options", ["", slow("--dtype bfloat16"), slow("--kernels plain"), slow("--offload disk")])
def test_resuming_is_bit_for_bit_and_needs_no_flag(options, tokens, tmp_path):
    train(f"{tokens} {STEPS} {options} --muon_lr_factor 3 --cooldown_frac 0.9", tmp_path / "whole")
    cut_short(f"{tokens} {STEPS} {options} --muon_lr_factor 3 --cooldown_frac 0.9", tmp_path / "cut")
    train(f"--resume 1 --device cpu {options}", tmp_path / "cut")
    assert_identical(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.slow
def test_resuming_on_other_layouts(tokens, tmp_path):
    common = f"{tokens} {STEPS} --total_batch_size 96 --batch_size 2"
    train(common, tmp_path / "whole")
    cut_short(common, folder := tmp_path / "cut", keep="step_000002")
    job(3, "none", f"--resume 1 --device cpu --offload cpu --keep_checkpoints 0 --output_dir {folder}")
    assert_same_run(folder, tmp_path / "whole")
    (folder / "step_000006").rename(tmp_path / "aside")
    train("--resume 1 --device cpu", folder)
    assert_same_run(folder, tmp_path / "whole")


def test_a_checkpoint_has_one_moment_for_each_of_muons_matrices(tokens, tmp_path):
    train(f"{tokens} {STEPS}", tmp_path / "run")
    saved = tmp_path / "run/step_000006"
    moments, weights = (load_file(saved / f"{name}.safetensors") for name in ("optimizer", "model"))
    weights = {name.removeprefix("transformer."): w for name, w in weights.items()}
    muons = {name for name, w in weights.items() if "h." in name and w.dim() == 2}
    assert len(muons) == 12 and set(moments) == {f"m.{n}" for n in weights} | {f"v.{n}" for n in weights.keys() - muons}
    assert json.loads((saved / "state.json").read_text())["version"] == 2
    code = f"result = transformers.AutoModelForCausalLM.from_pretrained({str(saved)!r})(torch.tensor([[5, 6]])).logits"
    theirs = torch.tensor(with_transformers(tmp_path, f"{code}.tolist()")).log_softmax(2)[0, 0, 6]
    ours = train_gpt2.token_losses(llmpy.load(saved, device="cpu"), torch.tensor([[5, 6]]))
    assert ours.item() == pytest.approx(-theirs.item(), abs=1e-5)


@pytest.mark.parametrize("first, second", [("muon", "adamw"), ("adamw", "muon")])
def test_the_other_optimizer_takes_a_runs_weights_but_not_its_moments(first, second, tokens, tmp_path, capsys):
    train(f"{tokens} --num_iterations 4 --optimizer {first}", folder := tmp_path / "first")
    message = refusal(f"--resume 1 --optimizer {second} --output_dir {folder}", capsys)
    assert f"was trained with {first}" in message and "--model" in message
    train(f"{tokens} --num_iterations 2 --model {folder} --optimizer {second}", tmp_path / "second")
    assert metrics(tmp_path / "second", "val_loss")[0] == metrics(folder, "val_loss")[-1]


@pytest.mark.parametrize("flag, needs", [("muon_lr_factor", "optimizer muon"), ("cooldown_frac", "schedule linear")])
def test_a_flag_that_would_do_nothing_is_refused(flag, needs, tokens, capsys):
    assert f"does nothing without --{needs}" in refusal(f"{tokens} --{flag} 0.5", capsys)


def test_a_resume_on_the_linear_schedule_falls_to_its_own_end(tokens, tmp_path, capsys):
    options = f"{tokens} --num_iterations 8 --checkpoint_every 2"
    train(f"{options} --schedule linear", tmp_path / "linear")
    cut_short(options, tmp_path / "cut", keep="step_000002")
    train("--resume 1 --device cpu --schedule linear", tmp_path / "cut")
    assert metrics(tmp_path / "cut", "lr")[2:] == metrics(tmp_path / "linear", "lr")[2:]
    assert "--learning_rate_decay_frac was 0.1, and is now 0.0" in capsys.readouterr().out


@pytest.mark.parametrize("batch_size, warned", [(1, True), (16, False)])
def test_a_batch_too_small_for_muon_gets_a_warning(batch_size, warned, tokens, tmp_path, capsys):
    train(f"{tokens} {MUON} --n_embd 64 --sequence_length 16 --batch_size {batch_size} --num_iterations 1", tmp_path)
    assert ("Muon takes most of a step" in capsys.readouterr().err) == warned


def test_from_python(tmp_path):
    model, batch = llmpy.load("tiny", n_layer=1, optimizer="muon", device="cpu"), random_batch(CONFIG, 2, 8)
    before = llmpy.weight(model, "attprojw", 0).clone()
    train_gpt2.train_step(model, [batch], 0.01)
    expected = -0.08 * by_svd(llmpy.gradient(model, "attprojw", 0).double())
    torch.testing.assert_close((llmpy.weight(model, "attprojw", 0) - before).double(), expected, rtol=0, atol=1e-4)
    llmpy.save(model, tmp_path / "saved")
    assert llmpy.weight(llmpy.load(tmp_path / "saved", device="cpu"), "fcw", 0).equal(llmpy.weight(model, "fcw", 0))
    assert llmpy.load(tmp_path / "saved", optimizer="muon").muon_lr_factor == 50  # as for any trained weights
    with pytest.raises(UserError, match="adamw or muon"):
        train_gpt2.new_model(CONFIG, optimizer="Muon")


# ---------------------------------------------------------------------------------------------------------------------
# Edits


def test_a_new_matrix_in_the_table_is_muons(tokens, tmp_path):
    options = f"{tokens} {MUON} --num_iterations 1 --learning_rate 0.01 --weight_decay 0 --warmup_iters 1"
    code = "import sys, train_gpt2; [train_gpt2.main([*sys.argv[1:], *more.split()]) for more in "
    code += "('--output_dir after', '--output_dir before --learning_rate 0')]"
    python(f'-c "{code}" {options}', cwd=patched(tmp_path, "swiglu"))
    before, after = (load_file(tmp_path / name / "step_000001/model.safetensors") for name in ("before", "after"))
    gate = next(name for name in after if "gatew" in name)
    short = gate.removeprefix("transformer.")
    moments = load_file(tmp_path / "after/step_000001/optimizer.safetensors")
    moved, expected = (before[gate] - after[gate]).double(), by_svd(moments[f"m.{short}"].double())
    assert f"v.{short}" not in moments and torch.cosine_similarity(moved.flatten(), expected.flatten(), 0) > 0.9999


@pytest.mark.parametrize("name, change", [("_orthogonalize", ("range(5)", "range(1)")), ("muon", ("max(1,", "max(9,"))])
def test_an_edited_muon_is_what_runs(name, change, tokens, tmp_path, monkeypatch, capsys):
    shipped = train(f"{tokens} {STEPS}", tmp_path / "shipped")
    assert "as edited" not in capsys.readouterr().out
    edit(monkeypatch, kernels, name, *change)
    edited = train(f"{tokens} {STEPS}", tmp_path / "edited")
    assert "as edited: muon" in " ".join(capsys.readouterr().out.split()) and edited != pytest.approx(shipped, abs=1e-4)
