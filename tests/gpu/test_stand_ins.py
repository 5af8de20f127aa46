"""The code that a GPU would run, on stand-in operators and on the meta device."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

import dist
import train_gpt2
from llmpy.settings import PRESETS
from tests import fake_cuda
from tests.helpers import CONFIG, build, gradient_error, pair, random_batch, refusal, train
from train_gpt2 import Config

CARDS = [((9, 0), "bfloat16", "cuDNN"), ((8, 0), "bfloat16", "flash"), ((7, 5), "float32", "efficient")]


@pytest.mark.parametrize("capability, dtype, attention", CARDS)
def test_each_card_gets_its_operator_and_the_right_gradient(capability, dtype, attention):
    with fake_cuda.gpu(capability) as gpu:
        config = replace(CONFIG, maxT=128)
        model, reference = pair(config, "--sequence_length 128", dtype=None, device=gpu, scale=0.1)
        assert model.store.dtype == getattr(torch, dtype) and model.k.chosen["attention"] == attention
        gpu.cuda.calls.clear()
        assert gradient_error(model, reference, random_batch(config, 2, 128)) < (4e-2 if dtype == "bfloat16" else 1e-5)
        assert gpu.cuda.calls.count(attention) == 2 * CONFIG.L
        assert gpu.cuda.calls.count("addmm into fp32") == (4 * CONFIG.L + 1 if dtype == "bfloat16" else 0)


def test_a_head_size_that_no_operator_takes_gets_plain_attention():
    with fake_cuda.gpu() as gpu:
        assert build(Config(1, 2, 12, 200), device=gpu).k.chosen["attention"] == "plain"


def test_updates_too_small_for_bf16_add_up_in_the_master_weights():
    with fake_cuda.gpu() as gpu:
        model, _ = pair(dtype=None, device=gpu)
        chunk, waits = model.store.fetch(0, "update"), gpu.cuda.host_waits
        before = chunk.master.clone()
        for _ in range(3):
            train_gpt2.train_step(model, [random_batch(CONFIG, 2, 5)], 1e-6)
        assert (chunk.master - before).abs().max().item() == pytest.approx(3e-6, rel=0.1)
        assert torch.equal(chunk.weights, chunk.master.bfloat16()) and gpu.cuda.host_waits == waits


@pytest.mark.parametrize("capability, options", [((9, 0), ""), ((8, 0), ""), ((7, 5), ""), ((8, 0), "--kernels plain")])
def test_a_d48_step_reads_nothing_back(capability, options):
    """A meta tensor has no values, so .item() or an `if` on one raises."""
    config = Config(*PRESETS["d48"])
    with fake_cuda.gpu(capability, "meta") as gpu:
        model = build(config, f"--sequence_length 1024 {options}", device=gpu)
        numbers = train_gpt2.train_step(model, [random_batch(config, 9, 1024)], 1e-4)
    assert numbers.is_meta and numbers.shape == (3,) and gpu.cuda.host_waits == 0


def test_a_batch_that_is_already_on_the_gpu_is_not_read_back():
    with fake_cuda.gpu(where="meta") as gpu:
        assert train_gpt2.train_step(build(device=gpu), [random_batch(CONFIG, 2, 5).to("meta")], 1e-4).is_meta


def test_a_whole_run(tokens, tmp_path, monkeypatch, capsys):
    options = f"{tokens} --num_iterations 20 --sample_every 20 --sample_tokens 12"
    expected = train(options, tmp_path / "cpu")
    with fake_cuda.gpu() as gpu:
        monkeypatch.setattr(dist, "choose_device", lambda *_: gpu)
        assert train(options, tmp_path / "gpu") == pytest.approx(expected, abs=0.01)
    assert "stand-in GPU, bfloat16 with float32 master weights" in capsys.readouterr().out


@pytest.mark.parametrize("capability, tf32", [((7, 5), False), ((8, 0), True)])
def test_the_banner_names_tf32_only_where_there_is_any(capability, tf32, tokens, tmp_path, monkeypatch, capsys):
    with fake_cuda.gpu(capability) as gpu:
        monkeypatch.setattr(dist, "choose_device", lambda *_: gpu)
        train(f"{tokens} --dtype float32 --num_iterations 1", tmp_path / "run")
    assert ("TF32" in capsys.readouterr().out) == tf32


def test_a_driver_that_is_too_old_is_named(tokens, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", Mock(side_effect=RuntimeError("The NVIDIA driver is too old")))
    message = refusal(f"{tokens} --device cuda", capsys)
    assert "install a build that suits the driver" in message and "too old" in message


def test_nccls_own_reason_is_kept(tokens, monkeypatch, capsys):
    error = torch.distributed.DistBackendError("NCCL error in: NCCLUtils.cpp\nLast error:\nno room in /dev/shm")
    monkeypatch.setattr(torch.distributed, "init_process_group", Mock(side_effect=error))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    message = refusal(tokens, capsys)
    assert "no room in /dev/shm" in message and "lost contact" not in message


def test_bf16_on_a_t4_is_refused(tokens, monkeypatch, capsys):
    with fake_cuda.gpu((7, 5)) as gpu:
        monkeypatch.setattr(dist, "choose_device", lambda *_: gpu)
        assert "use --dtype float32" in refusal(f"{tokens} --dtype bfloat16", capsys)
