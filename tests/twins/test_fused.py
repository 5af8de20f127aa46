"""The fused twins against kernels.py."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernels
import train_gpt2
from llmpy import twins
from llmpy.twins import fused
from llmpy.twins.cases import Case, check
from tests.editing import edit
from tests.helpers import CONFIG, CPU, settings_for, slow
from train_gpt2 import Config

OPS = ["encoder", "layernorm", "matmul", "attention", "gelu", "head", "classifier", "norm", "adamw"]


def chosen(config=CONFIG, dtype=torch.float32, name="auto"):
    speed = replace(settings_for(config, f"--kernels {name}"), dtype=str(dtype).removeprefix("torch."))
    return twins.choose(config, CPU, speed)


@pytest.mark.parametrize("dtype", [slow(torch.float64), torch.float32, slow(torch.bfloat16)])
@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(sizes=st.tuples(*(st.integers(1, n) for n in (3, 40, 3, 12, 600))), seed=st.integers(0, 1000))
def test_twins_agree_with_kernels_py(dtype, sizes, seed):
    B, T, NH, hs, V = sizes
    config = Config(1, NH, NH * (hs + 2), V + 1)
    k = chosen(config, dtype)
    assert [op for op in OPS if k.chosen[op] == "plain"] == ["encoder"] + ["head"] * (dtype == torch.bfloat16)
    case = Case(config, B, T, dtype, CPU.where, seed)
    assert [check(op, k, kernels, case) for op in OPS] == [None] * len(OPS)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("T", [256, 257, slow(700), slow(1024)])
def test_attention_twin_on_sequences_that_it_splits(dtype, T):
    k = chosen(dtype=dtype)
    assert k.chosen["attention"] == "flash (CPU)"
    assert check("attention", k, kernels, Case(CONFIG, 2, T, dtype, CPU.where)) is None


def test_a_twin_overwrites_dout_only_in_the_shipped_block(monkeypatch):
    def overwrites():
        dout = torch.ones(3, 8)
        chosen().gelu_backward(dout, torch.zeros(3, 8), torch.zeros(8))
        return not dout.eq(1).all()

    assert overwrites()
    edit(monkeypatch, train_gpt2, "block_backward", "    dgelu = ", "    dout = 1 * dout\n    dgelu = ")
    assert not overwrites()


def test_gelu_twin_far_from_zero():
    x = torch.tensor([[-1e30, -100, 0, 100, 1e30]])
    assert fused.gelu_forward(x).equal(x.relu())


def test_layernorm_sums_many_bf16_rows_in_fp32():
    case = Case(CONFIG, 64, 64, torch.bfloat16, CPU.where)
    assert check("layernorm", chosen(dtype=torch.bfloat16), kernels, case) is None


@pytest.mark.parametrize("name", ["plain", "auto"])
def test_classifier_on_hopeless_targets_and_on_ties(name):
    k = chosen(name=name)
    logits = torch.zeros(3, 256)
    logits[0, 0] = 500  # the target's probability underflows
    losses, hits = k.classifier(logits, torch.tensor([1, 0, 130]), 200)
    assert losses.tolist() == pytest.approx([500, 5.298317, 5.298317]) and hits.tolist() == [False, True, False]


def test_the_norm_of_a_large_gradient_keeps_its_small_terms():
    x = torch.full((1 << 24,), 0.01)
    k = chosen()
    assert k.sum_of_squares(x).item() == pytest.approx(len(x) * 1e-4, rel=1e-5)
