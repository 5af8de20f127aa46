"""The CPU's short cuts change no result: gradients written without zeros, oneDNN, and the head in tiles."""

import math

import pytest
import torch

import kernels
import llmpy
import train_gpt2
from llmpy.twins import fused
from llmpy.twins.first_writes import writing_first
from tests.editing import edit
from tests.helpers import CONFIG, assert_identical, build, cut_short, gradient_error, pair, random_batch, tensors, train
from train_gpt2 import Config

WIDE = Config(L=1, NH=4, C=512, V=3000, maxT=16)


@pytest.fixture
def dirty(monkeypatch):
    """Memory that nobody has filled holds NaN. Gives the sizes of the buffers that were taken so."""
    sizes = []
    monkeypatch.setattr(torch, "empty", lambda n, **how: sizes.append(n) or torch.full((n,), math.nan, **how))
    return sizes


def steps(model, micro_steps=2):
    for step in range(3):
        with writing_first(model):
            train_gpt2.train_step(model, [random_batch(CONFIG, 3, 7, step + i) for i in range(micro_steps)], 0.01)
    return tensors(model, "grad"), tensors(model, "weights")


@pytest.mark.parametrize("micro_steps", [1, 3])
@pytest.mark.parametrize("options", ["", "--loss_chunk 8 --recompute 3", "--optimizer muon"])
def test_writing_gives_what_adding_to_zeros_does(options, micro_steps, request):
    ours, plain = pair(options=options)[0], pair(options=f"{options} --kernels plain")[0]
    sizes = request.getfixturevalue("dirty")
    torch.testing.assert_close(steps(ours, micro_steps), steps(plain, micro_steps), rtol=0, atol=1e-6)
    assert sizes == [ours.store.layouts[0].size] * 3 * CONFIG.L


def test_a_run_writes_first(tokens, tmp_path, monkeypatch):
    betas, real = [], torch.Tensor.addmm_
    monkeypatch.setattr(torch.Tensor, "addmm_", lambda *args, beta=1: betas.append(beta) or real(*args, beta=beta))
    train(f"{tokens} --num_iterations 2 --total_batch_size 192", tmp_path / "run")
    assert betas[-18:] == [0] * 9 + [1] * 9  # the head and two blocks' four matrices, in each of two micro-batches


@pytest.mark.parametrize("how", ["swapped", "edited"])
def test_another_matmul_or_block_finds_zeros(how, monkeypatch, request):
    if how == "edited":
        edit(monkeypatch, train_gpt2, "block_backward", "    dgelu = ", "    dw.fcw += 0 * w.fcw\n    dgelu = ")
    model = build()
    if how == "swapped":
        model.k = model.k.replace(matmul_backward=kernels.matmul_backward)
    sizes = request.getfixturevalue("dirty")
    assert all(x.isfinite().all() for x in steps(model)[0].values()) and not sizes


def test_a_step_that_is_cut_short_leaves_no_rubbish(request):
    model, reference = pair()
    request.getfixturevalue("dirty")
    whole, model.k = model.k, model.k.replace(gelu_backward=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        steps(model)
    assert not llmpy.gradient(model, "fcw", CONFIG.L - 1).any()
    model.k = whole
    assert gradient_error(model, reference, random_batch(CONFIG, 3, 7)) < 1e-10


def pretend(monkeypatch, name, capability):
    capabilities = {**torch.cpu.get_capabilities(), "cpu_name": name}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs an x86 CPU")
@pytest.mark.parametrize(
    "name, capability, expected",
    [("AMD EPYC", "AVX512", 8), ("AMD EPYC", "AVX2", 2), ("AMD EPYC", "DEFAULT", 0), ("Intel Xeon", "AVX512", 0)],
)
def test_each_cpus_rule_gives_autograds_gradient(name, capability, expected, monkeypatch, capsys):
    """With AMD's AVX-512: three of the block's matrices and the head's first chunk, each both ways."""
    pretend(monkeypatch, name, capability)
    model, reference = pair(WIDE, "--loss_chunk 40", "float32", scale=0.02)
    with torch.profiler.profile() as profile:
        assert gradient_error(model, reference, random_batch(WIDE, 3, 16)) < 1e-5
    assert sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) == expected
    assert "not using" not in capsys.readouterr().err


@pytest.mark.parametrize("capability", ["AVX512", "AVX2"])
@pytest.mark.parametrize("rows, Vp", [(1, 128), (32, 128), (33, 1152), (64, 2048), (100, 22016)])
def test_the_heads_tiles_cover_all_the_logits(rows, Vp, capability, monkeypatch):
    pretend(monkeypatch, "AMD EPYC", capability)
    x, wte, logits = torch.randn(rows, 24), torch.randn(Vp, 24), torch.full((rows, Vp), math.nan)
    fused.head(x, wte, logits)
    torch.testing.assert_close(logits, x @ wte.T)


def test_a_wide_model_resumes_bit_for_bit(tokens, tmp_path):
    options = f"{tokens} --n_layer 1 --n_embd 512 --num_iterations 4 --checkpoint_every 2 --val_loss_every 0"
    train(options, tmp_path / "whole")
    cut_short(options, tmp_path / "cut", keep="step_000002")
    train(f"{options} --resume 1", tmp_path / "cut")
    assert_identical(tmp_path / "cut", tmp_path / "whole")
