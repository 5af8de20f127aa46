"""The Triton kernels without a GPU: run by the interpreter, compiled ahead of time, and counted."""

import os
import re

import pytest
import torch

import dist
import kernels
from dev import bench, traffic
from llmpy import twins
from llmpy.twins.cases import Case, check
from tests import fake_cuda
from tests.helpers import CONFIG, CPU, gradient_error, metrics, pair, python, random_batch, slow, train
from train_gpt2 import Config

triton_kernels = pytest.importorskip("llmpy.twins.triton_kernels", reason="needs Triton")
interpreted = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="a GPU runs the real ones")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")  # the interpreter's


@pytest.fixture
def gpu(monkeypatch):
    with fake_cuda.gpu() as device:
        monkeypatch.setattr(dist.Device, "triton", property(lambda self: bool(self.cuda)))
        yield device


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("C, V, B, T", [(8, 2, 1, 1), (200, 129, 3, 23), (1600, 50257, 1, 3)])
@pytest.mark.parametrize("op", twins.TRITON_OPS)
def test_each_kernel_matches_kernels_py(op, C, V, B, T, dtype, gpu):
    dtype = torch.float16 if (op, dtype) == ("matmul", torch.float32) else dtype  # that twin is for half precision
    twin = kernels.Kernels(**twins.functions(op, "Triton"))
    assert check(op, twin, kernels, Case(Config(1, 1, C, V), B, T, dtype, CPU.where)) is None


@interpreted
def test_the_classifier_on_ties_far_targets_and_strided_targets():
    logits = torch.zeros(3, 256)
    logits[0, 0] = 500
    losses, hits = triton_kernels.classifier(logits, torch.tensor([[1, 9], [0, 9], [130, 9]])[:, 0], 200)
    assert losses.tolist() == pytest.approx([500, 5.298317, 5.298317]) and hits.tolist() == [False, True, False]


@interpreted
def test_a_models_gradient(gpu):
    model, reference = pair(dtype="float32", device=gpu, scale=0.1)
    assert list(model.k.chosen.values()).count("Triton") == 4
    assert gradient_error(model, reference, random_batch(CONFIG, 3, 7)) < 1e-5


@interpreted
@pytest.mark.parametrize("dtype, tolerance, ops", [("float32", 1e-5, 4), slow("bfloat16", 2e-2, 5)])
def test_a_model_trains_through_them_to_the_same_losses(
    dtype, tolerance, ops, gpu, tokens, tmp_path, monkeypatch, capsys
):
    options = (
        f"{tokens} --batch_size 2 --num_iterations 6 --learning_rate 0.02 --val_loss_every 0 --overfit_single_batch 1"
    )
    expected = train(f"{options} --kernels plain", tmp_path / "plain")
    monkeypatch.setattr(dist, "choose_device", lambda *_: gpu)
    assert train(f"{options} --dtype {dtype}", tmp_path / "triton") == pytest.approx(expected, abs=tolerance)
    assert expected[-1] < expected[0] - 1
    assert len(re.search(r"Triton: ([^;]*)", capsys.readouterr().out)[1].split(",")) == ops


@interpreted
@pytest.mark.slow
def test_the_whole_tuned_path_fine_tunes_validates_and_samples(gpu, shakespeare, tmp_path, monkeypatch, capsys):
    options = f"--input_text {shakespeare} --batch_size 1 --sequence_length 128 --val_max_steps 1 --sample_tokens 5"
    shape = "--n_layer 1 --n_head 2 --n_embd 16"
    train(f"{options} {shape} --device cpu --num_iterations 30 --learning_rate 0.02", tmp_path / "base")
    options += f" --model {tmp_path / 'base'} --num_iterations 2 --learning_rate 0.01 --prompt ROMEO: --temperature 0"
    capsys.readouterr()
    train(f"{options} --device cpu --kernels plain", tmp_path / "plain")
    text = re.search("--- sample ---\n.*\n-----", capsys.readouterr().out, re.S)[0]
    gpu.cuda.capability = 9, 0
    monkeypatch.setattr(dist, "choose_device", lambda *_: gpu)
    train(options, tmp_path / "tuned")
    for key in "loss", "val_loss":
        assert metrics(tmp_path / "tuned", key) == pytest.approx(metrics(tmp_path / "plain", key), abs=2e-2)
    out = capsys.readouterr().out
    assert text in out and "Triton: layernorm, matmul, gelu, classifier, adamw; cuDNN: attention" in out
    assert gpu.cuda.plans == {(2, 2, 128, 128), (1, 2, 128, 128)}  # the start-up check's, and the run's


@interpreted
@pytest.mark.parametrize("broken", [lambda x: 1 / 0, lambda x: x])
def test_one_that_fails_gives_way_to_the_pytorch_twin(broken, gpu, monkeypatch, capsys):
    monkeypatch.setattr(triton_kernels, "gelu_forward", broken)
    chosen = pair(dtype=None, device=gpu)[0].k.chosen
    assert (chosen["gelu"], chosen["layernorm"]) == ("fused", "Triton")
    assert "warning: not using the Triton gelu kernel" in capsys.readouterr().err


def test_they_compile_without_spills_and_with_vector_loads():
    output = python("-m dev.triton_aot", TRITON_INTERPRET="0")
    launched = {name for name, kernel in vars(triton_kernels).items() if hasattr(kernel, "arg_names")}
    for name in launched - {"_load", "_gelu_gate"}:
        assert all(re.search(rf"{name} \| \d+ \| bf16 \| {sm} ", output) for sm in (80, 90)), name


def test_a_block_takes_at_most_30_calls():
    counted = {name: traffic.count(bench.workload("d6:4x1024", "meta"), name) for name in ("auto", "fused", "plain")}
    assert 20 < counted["auto"].calls[1] <= 30
    assert counted["auto"].nbytes < counted["fused"].nbytes < counted["plain"].nbytes
