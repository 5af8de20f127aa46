"""The CPU's short cuts change no result: oneDNN, and the head in tiles."""

import math

import pytest
import torch

from llmpy.twins import fused
from tests.helpers import assert_identical, cut_short, gradient_error, pair, random_batch, train
from train_gpt2 import Config

WIDE = Config(L=1, NH=4, C=512, V=3000, maxT=16)


def pretend(monkeypatch, name, capability):
    capabilities = {**torch.cpu.get_capabilities(), "cpu_name": name}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs an x86 CPU")
@pytest.mark.parametrize(
    "name, capability, expected",
    [("AMD EPYC", "AVX512", 9), ("AMD EPYC", "AVX2", 3), ("AMD EPYC", "DEFAULT", 0), ("Intel Xeon", "AVX512", 0)],
)
def test_each_cpus_rule_gives_autograds_gradient(name, capability, expected, monkeypatch, capsys):
    """With AMD's AVX-512: three of the block's matrices and the head's first chunk, each both ways.

    The head's second chunk has only 8 rows, so it goes to oneDNN as a sample's rows do: forward, and with AVX2 too.
    """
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


@pytest.mark.slow
def test_a_wide_model_resumes_bit_for_bit(tokens, tmp_path):
    options = f"{tokens} --n_layer 1 --n_embd 512 --num_iterations 4 --checkpoint_every 2 --val_loss_every 0"
    train(options, tmp_path / "whole")
    cut_short(options, tmp_path / "cut", keep="step_000002")
    train(f"{options} --resume 1", tmp_path / "cut")
    assert_identical(tmp_path / "cut", tmp_path / "whole")
