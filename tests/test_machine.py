"""A device's peak FLOP/s, which MFU is measured against."""

import re
from types import SimpleNamespace

import pytest
import torch

import dist
from llmpy import machine
from llmpy.twins import fused
from tests import fake_cuda
from tests.helpers import metrics, settings_for, train


def peak_tflops(card, options="--dtype bfloat16"):
    """On the meta device nothing can be measured, so a card that is not in the table gives None."""
    device = dist.Device(torch.device("meta"), SimpleNamespace(get_device_name=lambda _: card))
    peak, _ = machine.peak_flops(device, settings_for(options=options))
    return pytest.approx(peak / 1e12) if peak else None


@pytest.mark.parametrize(
    "card, tflops",
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("A100-PCIE-40GB", 312),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H200", 989),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA GH200 144G HBM3e", 989),
        ("NVIDIA B200", 2250),
        ("NVIDIA GeForce RTX 3090", 71),
        ("NVIDIA GeForce RTX 4090", 165.2),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("NVIDIA H200 NVL", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA L40", None),
        ("NVIDIA GB200", None),
        ("NVIDIA GeForce RTX 3090 Ti", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", None),
        ("NVIDIA GH200 480GB MIG 1g.12gb", None),
        ("GRID A100-20C", None),
        ("NVIDIA L4-12Q", None),
    ],
)
def test_peak_flops_are_those_of_exactly_this_card(card, tflops):
    assert peak_tflops(card) == tflops


@pytest.mark.parametrize(
    "card, options, tflops",
    [
        ("Tesla T4", "--dtype float16", 65),
        ("Tesla T4", "--dtype float32", 8.1),  # it has no TF32
        ("NVIDIA A100-SXM4-80GB", "--dtype float32", 156),
        ("NVIDIA A100-SXM4-80GB", "--dtype float32 --tensorcores 0", 19.5),
    ],
)
def test_peak_flops_follow_the_precision(card, options, tflops):
    assert peak_tflops(card, options) == tflops


@pytest.mark.parametrize("card, source", [("NVIDIA L4", "published"), ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "measured")])
def test_every_card_gets_an_mfu_and_is_told_of_what(card, source, tokens, tmp_path, monkeypatch, capsys):
    with fake_cuda.gpu() as gpu:
        gpu.cuda.name = card
        monkeypatch.setattr(dist, "choose_device", lambda *_: gpu)
        train(f"{tokens} --num_iterations 2", tmp_path / "run")
    assert re.search(rf"^mfu .*{source}", capsys.readouterr().out, re.M) and min(metrics(tmp_path / "run", "mfu")) > 0


@pytest.mark.parametrize("tensorcores, precision", [(1, "high"), (0, "highest")])
def test_a_measured_peak_is_warm_and_in_the_runs_precision(tensorcores, precision, monkeypatch):
    """The clock is a fake: the first matmul takes 5 s, as starting cuBLAS may, and each later one 0.1 s."""
    seen, mm, before = [], torch.mm, torch.get_float32_matmul_precision()
    monkeypatch.setattr(
        torch, "mm", lambda *a, **k: (seen.append(torch.get_float32_matmul_precision()), mm(*a, **k))[1]
    )
    monkeypatch.setattr(machine, "time", SimpleNamespace(perf_counter=lambda: 4.9 * bool(seen) + 0.1 * len(seen)))
    monkeypatch.setattr(fused, "suits_onednn", lambda *_: False)  # as on a real GPU
    monkeypatch.setattr(machine, "matmul_ceiling", machine.matmul_ceiling.__wrapped__)  # without the tests' cache
    with fake_cuda.gpu() as gpu, machine.tensor_cores(gpu, tensorcores):
        peak, _ = machine.peak_flops(gpu, settings_for(options=f"--dtype float32 --tensorcores {tensorcores}"))
    assert peak == pytest.approx(2 * 1024**3 / 0.1) and set(seen) == {precision}
    assert torch.get_float32_matmul_precision() == before
