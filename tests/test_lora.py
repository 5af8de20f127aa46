"""--lora, held to autograd and to transformers' gradients."""

import json
import shutil
from contextlib import nullcontext
from functools import partial

import gguf
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

import kernels
import llmpy
import train_gpt2
from dist import UserError
from llmpy import lora, machine, memory
from llmpy.architectures import find_edits, llama
from llmpy.formats import huggingface
from tests import fake_cuda
from tests.editing import LLAMA, RELU, SMALL, edit, replaced, written
from tests.helpers import (
    CONFIG,
    CPU,
    EIGHT_STEPS,
    assert_identical,
    assert_same_run,
    build,
    cut_short,
    job,
    metrics,
    pair,
    predicted_and_counted,
    random_batch,
    refusal,
    run,
    settings_for,
    slow,
    tensors,
    train,
)
from tests.llamas import BATCH, VARIANTS
from train_gpt2 import Config, Stored


def adapted(model):
    """Each matrix that has an adapter, keyed like the oracle's."""
    tables = [vars(model.store.fetch(l, "forward").w) for l in range(model.config.L)]
    return {(l, name): x for l, table in enumerate(tables) for name, x in table.items() if isinstance(x, lora.Adapted)}


def randomize_up(model):
    """While `up` is zero, `down` has no gradient."""
    torch.manual_seed(1)
    for x in adapted(model).values():
        x.up.normal_(std=0.1)


def with_adapters(model, reference):
    """The oracle's loss as a function of copies of the model's adapters, and those copies."""
    names = {id(p): name for name, p in reference.named_parameters()}
    frozen = reference.requires_grad_(False).by_llmc_name()
    ours = {key: (x.up, x.down) for key, x in adapted(model).items()}
    leaves = {key: [x.double().clone().requires_grad_() for x in both] for key, both in ours.items()}

    def loss(batch):
        merged = {names[id(frozen[key])]: frozen[key] + up @ down for key, (up, down) in leaves.items()}
        return torch.func.functional_call(reference, merged, (batch[:, :-1], batch[:, 1:]))

    return loss, {(l, f"{name}.{x}"): p for (l, name), both in leaves.items() for x, p in zip(("up", "down"), both)}


def gradient_error(model, reference):
    randomize_up(model)
    batch, (loss, leaves) = random_batch(CONFIG, 4, 9), with_adapters(model, reference)
    train_gpt2.train_step(model, batch.split(2), 0.0)
    loss(batch).backward()
    found = tensors(model, "grad")
    assert found.keys() == leaves.keys() and len(found) == 2 * 4 * CONFIG.L
    return max((found[key] / 36 - p.grad).norm() / p.grad.norm() for key, p in leaves.items())


@pytest.mark.parametrize("options", ["", "--kernels plain --loss_chunk 5", "--recompute 2", "--recompute 3"])
def test_the_gradients_are_autograds(options):
    assert gradient_error(*pair(options=f"--lora 3 {options}")) < 1e-10


@pytest.mark.parametrize("on_gpu", [False, True])
def test_in_bf16(on_gpu):
    with fake_cuda.gpu() if on_gpu else nullcontext(CPU) as device:
        assert gradient_error(*pair(options="--lora 8", dtype="bfloat16", device=device, scale=0.02)) < 4e-2


def test_with_onednn(monkeypatch):
    monkeypatch.setattr(lora.fused, "suits_onednn", lambda x, w, with_avx2=False: w.is_contiguous())
    assert gradient_error(*pair(options="--lora 3", dtype="float32")) < 1e-4


@pytest.mark.parametrize("name", ["tied", "untied", *VARIANTS])
def test_each_architecture_has_the_gradients_of_transformers(name, llamas):
    """The frozen matrices are set so that the merged model is the stored one. The chain rule gives the rest."""
    stored = huggingface.Source(str(llamas / name))
    model = build(stored.config, "--lora 2", "float64", stored=Stored(stored.open_weights()))
    expected = torch.load(llamas / name / "answers.pt")["float64"]
    randomize_up(model)
    for x in adapted(model).values():
        x.frozen -= x.up @ x.down
    loss, _ = train_gpt2.forward_backward(model, BATCH)
    assert loss.item() == pytest.approx(expected["loss"].item(), rel=1e-12) and len(adapted(model)) == 14
    found = tensors(model, "grad")
    for (l, matrix), x in adapted(model).items():
        dw = expected[huggingface.stored_name(model.config, l, matrix)]
        torch.testing.assert_close(found[l, f"{matrix}.up"], dw @ x.down.T, rtol=1e-9, atol=1e-10)
        torch.testing.assert_close(found[l, f"{matrix}.down"], x.up.T @ dw, rtol=1e-9, atol=1e-10)


def test_five_steps_are_those_of_pytorchs_adamw_and_leave_the_rest_alone():
    model, reference = pair(options="--lora 3")
    loss, leaves = with_adapters(model, reference)
    optimizer = torch.optim.AdamW(leaves.values(), 0.01, (0.9, 0.95), weight_decay=0.1)
    before = {(l, name): llmpy.weight(model, name, l) for l, name in [(0, "ln1w"), (1, "fcb"), (None, "wte")]}
    for step in range(5):
        batch = random_batch(CONFIG, 2, 9, step)
        found, *_ = train_gpt2.train_step(model, [batch], 0.01, weight_decay=0.1)
        optimizer.zero_grad()
        (expected := loss(batch)).backward()
        torch.nn.utils.clip_grad_norm_(leaves.values(), 1.0)
        optimizer.step()
        assert found.item() == pytest.approx(expected.item(), rel=1e-6)
    for (l, name), p in leaves.items():
        torch.testing.assert_close(llmpy.weight(model, name, l), p.detach(), rtol=0, atol=1e-5)
    assert all(llmpy.weight(model, name, l).equal(x) for (l, name), x in before.items())
    merged = reference.by_llmc_name()[1, "fcw"] + leaves[1, "fcw.up"] @ leaves[1, "fcw.down"]
    torch.testing.assert_close(llmpy.weight(model, "fcw", 1), merged.detach(), rtol=0, atol=1e-5)
    assert llmpy.gradient(model, "fcw.up", 1).shape == (64, 3)
    with pytest.raises(UserError, match="fcw is frozen"):
        llmpy.gradient(model, "fcw", 1)


def test_a_frozen_weight_has_no_state_and_no_matmul_for_its_gradient():
    config, flops, N = Config(2, 2, 128, 256, 16), [], 32
    with memory.Tracker(CPU.where) as tracker:
        model = build(config, "--lora 1 --kernels plain", "bfloat16")
        train_gpt2.train_step(model, [random_batch(config, 2, 16)], 0.1)
        tracker.mark("after")
    assert tracker.starts["after"] < 2 * machine.count_parameters(config) + 20 * lora.count_trained(config, 1) + 2e4
    for rank in 0, 4:
        model = build(config, f"--lora {rank} --kernels plain", "bfloat16")  # the counter misses fp32's addmm_
        with FlopCounterMode(display=False) as counter:
            train_gpt2.forward_backward(model, random_batch(config, 2, 16))
        flops.append(counter.get_total_flops())
    in_matmuls = 12 * config.L * config.C**2 + config.V * config.C
    assert flops[0] - flops[1] >= 2 * N * in_matmuls - 8 * N * lora.count_trained(config, 4)
    expected = machine.flops_per_token(config, 16) - 2 * machine.count_parameters(config) + 6 * 16 * 128 * 4 * 2
    assert machine.flops_per_token(config, 16, lora_rank=4) == expected


def test_a_step_reads_nothing_back():
    with fake_cuda.gpu(where="meta") as gpu, fake_cuda.one_rank_of(2):
        numbers = train_gpt2.train_step(build(options="--lora 4", device=gpu), [random_batch(CONFIG, 2, 9)], 1e-4)
    assert numbers.is_meta and gpu.cuda.host_waits == 0


@pytest.mark.parametrize("world, options", [(1, "--dtype float32"), (2, "--zero_stage 1 --recompute 3")])
@pytest.mark.parametrize("config", [Config(6, 6, 384), llama.Config(5, 4, 256, 5000, NKV=2, tied=False)])
def test_the_peak_is_predicted_within_2_percent(config, world, options):
    with fake_cuda.gpu(where="meta") as gpu:
        prediction, counted, _ = predicted_and_counted(config, f"--lora 32 --batch_size 2 {options}", gpu, world)
    assert prediction.peak.total == pytest.approx(max(counted.values()), rel=0.02)


def test_a_budget_never_chooses_offload():
    config = Config(12, 12, 768)
    with pytest.raises(UserError, match="nothing fits.*--offload none"):
        memory.fit(settings_for(config, "--lora 8 --memory_budget 1GB"), memory.MemoryPredictor(config, CPU, 1))


@pytest.mark.parametrize("architecture", ["", slow("--architecture qwen2 --config NKV=1")])
def test_a_run_resumes_and_is_the_same_on_two_ranks(architecture, tokens, tmp_path):
    train(f"{tokens} {architecture} --num_iterations 3", tmp_path / "base")
    options = f"{tokens} {EIGHT_STEPS} --model {tmp_path / 'base'} --lora 2"
    train(options, tmp_path / "whole")
    cut_short(options, tmp_path / "cut")
    shutil.copytree(tmp_path / "cut", tmp_path / "two")
    shutil.rmtree(tmp_path / "base")  # a checkpoint needs nothing outside itself
    train("--device cpu --resume 1 --recompute 3", tmp_path / "cut")
    job(2, "runs", f"--device cpu --resume 1 --zero_stage 1 --output_dir {tmp_path / 'two'}")
    assert_identical(tmp_path / "cut", tmp_path / "whole")
    assert_same_run(tmp_path / "two", tmp_path / "whole")
    ours, theirs = (load_file(tmp_path / name / "step_000008/model.safetensors") for name in ("whole", "two"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
    first, last = metrics(tmp_path / "whole", "val_loss")
    assert last < first and json.loads((tmp_path / "two/step_000008/state.json").read_text())["version"] == 4


def test_bf16_resumes_bit_for_bit(tokens, tmp_path):
    train(options := f"{tokens} {EIGHT_STEPS} --lora 2 --dtype bfloat16", tmp_path / "whole")
    cut_short(options, tmp_path / "cut")
    train("--device cpu --resume 1 --dtype bfloat16", tmp_path / "cut")
    assert_identical(tmp_path / "cut", tmp_path / "whole")


def test_a_checkpoint_and_its_exports_are_merged(tmp_path):
    model, batch = llmpy.load("tiny", lora=2, architecture="qwen3", **SMALL), random_batch(CONFIG, 2, 9)
    loss = partial(train_gpt2.token_losses, batch=batch)
    untrained = loss(model)
    assert untrained.equal(loss(llmpy.load("tiny", architecture="qwen3", **SMALL)))
    for _ in range(3):
        train_gpt2.train_step(model, [batch], 0.05)
    assert loss(model).mean() < untrained.mean() - 0.05 and not find_edits(model.config, model.k).parts
    saved, direct = llmpy.save(model, tmp_path / "run"), llmpy.export(model, tmp_path / "direct")
    assert run(f"--model {saved} --export {tmp_path / 'later'}") == 0
    for folder in saved, direct, tmp_path / "later":
        torch.testing.assert_close(loss(llmpy.load(folder, device="cpu")), loss(model))
    in_file = {x.name: x.data for x in gguf.GGUFReader(llmpy.export(model, tmp_path / "a.gguf")).tensors}
    torch.testing.assert_close(torch.tensor(in_file["blk.0.ffn_up.weight"]), llmpy.weight(model, "upw", 0))
    merged = llmpy.load(direct, device="cpu")
    assert llmpy.generate(model, ["a", "bcd"], 9, temperature=0) == llmpy.generate(
        merged, ["a", "bcd"], 9, temperature=0
    )


def test_the_banner_the_plan_and_the_profiler(tokens, tmp_path, capsys):
    train(f"{tokens} --lora 2 --num_iterations 2 --profile_steps 2:2 --sample_every 2", tmp_path / "run")
    out, err = capsys.readouterr()
    assert "adapters of rank 2 have 1,024 parameters" in out and "matmul_backward" in out and "random weights" in err
    assert run(f"--model d12 --device cpu --lora 8 --plan 1 --output_dir {tmp_path}") == 0
    assert json.loads((tmp_path / "plan.json").read_text())["parts"]["Adam's moments"] == 8 * (16 * 768 * 8 * 12 + 128)
    assert run(f"{tokens} --lora 2 --inference_only 1 --model {tmp_path / 'run'} --output_dir {tmp_path / 'x'}") == 0
    assert metrics(tmp_path / "x", "val_loss")[0] == pytest.approx(metrics(tmp_path / "run", "val_loss")[-1], abs=1e-4)


def test_what_it_does_not_work_with_is_refused_by_name(tokens, tmp_path, capsys, monkeypatch):
    for flag in "--optimizer muon", "--offload cpu", "--write_tensors 1":
        assert f"--lora does not work with {flag}" in refusal(
            f"{tokens} --lora 2 {flag} --output_dir {tmp_path}", capsys
        )
    train(f"{tokens} --lora 2 --num_iterations 1", tmp_path / "run")
    assert "--lora is 0" in refusal(f"--lora 0 --resume 1 --output_dir {tmp_path / 'run'}", capsys)
    twin = written(tmp_path, "def matmul_forward(x, w, b):\n    return x @ w.T + b\n")
    assert "would skip your" in refusal(f"{tokens} --lora 2 --kernels {twin}", capsys)
    edit(monkeypatch, kernels, "matmul_backward", "dout @ w", "2 * dout @ w")
    assert "would skip your" in refusal(f"{tokens} --lora 2", capsys)


def test_a_users_architecture_works_unless_it_would_miss_an_adapter(tmp_path):
    model = llmpy.load("tiny", lora=2, architecture=written(tmp_path, RELU), recompute=1, **SMALL)
    losses = [train_gpt2.train_step(model, [random_batch(CONFIG, 2, 9)], 0.05)[0] for _ in range(3)]
    assert losses[-1] < losses[0] and find_edits(model.config, model.k).ops == {"gelu"}
    for change in ("k.matmul_forward(s.ln2, w.upw, None)", "s.ln2 @ w.upw.T"), ("w.upw, dw.upw", "w.upw[:], dw.upw"):
        with pytest.raises(UserError, match="--lora cannot follow"):
            llmpy.load("tiny", lora=2, architecture=written(tmp_path, replaced(LLAMA, *change)), **SMALL)
