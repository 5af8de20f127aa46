"""bf16 on a CPU: its twins against autograd, and what a run says about this CPU's instructions."""

import shutil

import pytest
import torch

import kernels
import llmpy
import train_gpt2
from llmpy.twins import fused
from tests.helpers import Products, assert_identical, cut_short, gradient_error, metrics, pair, random_batch, run, train
from train_gpt2 import Config

BF16 = torch.bfloat16


@pytest.mark.parametrize("kind, matmul", [("auto", "tiled"), ("plain", "plain")])
def test_every_matmul_is_in_bf16_and_the_gradient_is_autograds(kind, matmul):
    config = Config(L=2, NH=2, C=16, V=201, maxT=300)  # long enough for strips of keys, and tiles of logits
    model, reference = pair(config, f"--kernels {kind} --loss_chunk 200", "bfloat16", scale=0.1)
    batch = random_batch(config, 1, 300)
    assert model.k.chosen["matmul"] == matmul and gradient_error(model, reference, batch) < 4e-2
    with Products() as products:
        train_gpt2.forward_backward(model, batch)
    assert products.dtypes == [BF16] * 3 * (4 * config.L + 2)


@pytest.mark.parametrize("backward", [kernels.matmul_backward, fused.tiled_matmul_backward])
@pytest.mark.parametrize("outputs", [1, 64, 200])
def test_each_product_is_rounded_once_and_added_in_fp32(backward, outputs, monkeypatch):
    """The sum is so large that bf16 would lose every term of it."""
    monkeypatch.setattr(fused, "CPU_DW_TILE", 64 * 24)
    torch.manual_seed(0)
    dout, x, w = (torch.randint(-3, 4, shape).to(BF16) for shape in [(700, outputs), (700, 24), (outputs, 24)])
    dw, db = torch.full((outputs, 24), 2.0**20), torch.full((outputs,), 2.0**20)
    backward(dout, x, w, dw, db)
    assert (dw - 2**20).equal((dout.double().T @ x.double()).to(BF16).float())
    assert (db - 2**20).equal(dout.double().sum(0).float())


def test_a_weights_gradient_may_be_too_large_for_fp16():
    ones, dw = torch.ones(100, 2, dtype=torch.float16), torch.zeros(2, 2)
    kernels.matmul_backward(1000 * ones, ones, ones[:2], dw, None)
    assert dw.eq(100_000).all()


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_the_classifiers_tiles_give_the_loss_in_fp32(dtype):
    torch.manual_seed(0)
    logits, targets = (3 * torch.randn(150, 256)).to(dtype), torch.randint(201, (150,))
    exact = logits[:, :201].double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(exact, targets, reduction="none")
    expected.sum().backward()
    losses, hits = fused.classifier(logits, targets, 201)
    torch.testing.assert_close(losses, expected.float())
    torch.testing.assert_close(logits[:, :201], exact.grad.to(dtype))
    assert hits.equal(exact.argmax(1) == targets) and not logits[:, 201:].any()


def test_a_run_follows_fp32s_curve_and_resumes_bit_for_bit(tokens, tmp_path):
    options = f"{tokens} --num_iterations 20 --checkpoint_every 10"
    expected = train(options, tmp_path / "fp32")
    options += " --dtype bfloat16"
    assert train(options, tmp_path / "whole") == pytest.approx(expected, abs=0.01)
    cut_short(options, tmp_path / "cut", keep="step_000010")
    train(f"{options} --resume 1", tmp_path / "cut")
    assert_identical(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_kernels_follow_the_eager_ones(tokens, tmp_path, capsys):
    options = f"{tokens} --num_iterations 6 --dtype bfloat16 --n_layer 3"
    expected = train(options, tmp_path / "eager")
    for i, more in enumerate(["", "--offload disk"]):
        train(f"{options} --compile 1 {more}", tmp_path / str(i))
        assert metrics(tmp_path / str(i)) == pytest.approx(expected, abs=0.01)
        out, err = capsys.readouterr()
        assert "compiled: layernorm" in out and "not using" not in err


@pytest.mark.parametrize(
    "instructions, dtype, advised, warned",
    [
        ("amx_bf16", "float32", True, False),
        ("avx512_bf16", "float32", True, False),
        ("avx2", "float32", False, False),
        ("amx_bf16", "bfloat16", False, False),
        ("avx2", "bfloat16", False, True),
        ("amx_bf16", "float16", False, True),
        ("amx_fp16", "float16", False, False),
    ],
)
def test_a_run_says_which_dtype_suits_this_cpu(instructions, dtype, advised, warned, tokens, monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: True})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert run(f"{tokens} --num_iterations 1 --peak_tflops 1 --dtype {dtype}") == 0
    out, err = capsys.readouterr()
    assert out.count("--dtype bfloat16 should") == advised and err.count("use --dtype float32") == warned
    llmpy.load("tiny", n_layer=1, n_embd=16, dtype=dtype)
    assert capsys.readouterr().err.count("use --dtype float32") == warned
