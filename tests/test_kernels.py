"""kernels.py against autograd in float64, and the fused twins against kernels.py."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import kernels
from llmpy import fused, twins
from llmpy.twins import OPS, Case, check
from tests import oracle
from tests.helpers import CONFIG, CPU, settings_for
from train_gpt2 import Config

SHAPES = [(1, 1, 1, 3), (1, 7, 2, 6), (3, 1, 3, 9), (2, 5, 4, 16)]  # B, T, NH, C


def chosen(config=CONFIG, dtype=torch.float32, name="auto"):
    speed = replace(settings_for(config, f"--kernels {name}"), dtype=str(dtype).removeprefix("torch."))
    return twins.choose(config, CPU, speed, config.maxT)


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-11)


def agree(ours, expected, dout, inputs, grads):
    close(ours, expected)
    for got, want in zip(grads, torch.autograd.grad(expected, inputs, dout), strict=True):
        close(got, want)


@pytest.mark.parametrize("B, T, NH, C", SHAPES)
class TestAgainstAutograd:
    """Parameter gradients start at one, which shows that they are added to."""

    def test_encoder(self, B, T, NH, C):
        wte, wpe, dout = leaves((3, C), (T + 2, C), (B * T, C))
        tokens, dwte, dwpe = torch.randint(3, (B, T)), torch.ones_like(wte), torch.ones_like(wpe)
        kernels.encoder_backward(dout, tokens, dwte, dwpe)
        expected = (F.embedding(tokens, wte) + F.embedding(torch.arange(T), wpe)).flatten(0, 1)
        agree(kernels.encoder_forward(tokens, wte, wpe), expected, dout, [wte, wpe], [dwte - 1, dwpe - 1])

    def test_layernorm(self, B, T, NH, C):
        x, branch, dout, dskip, w, b = leaves(*[(B * T, C)] * 4, C, C)
        dw, db = torch.ones_like(w), torch.ones_like(b)
        out, total, mean, rstd = kernels.layernorm_forward(x, branch, w, b)
        dx = kernels.layernorm_backward(dout, dskip, total, mean, rstd, w, dw, db)
        expected = [F.layer_norm(x + branch, (C,), w, b), x + branch]
        agree([out, total], expected, [dout, dskip], [x, branch, w, b], [dx, dx, dw - 1, db - 1])

    def test_matmul(self, B, T, NH, C):
        x, w, b, dout = leaves((B * T, C), (5, C), 5, (B * T, 5))
        dw, db = torch.ones_like(w), torch.ones_like(b)
        dx = kernels.matmul_backward(dout, x, w, dw, db)
        agree(kernels.matmul_forward(x, w, b), F.linear(x, w, b), dout, [x, w, b], [dx, dw - 1, db - 1])

    def test_attention(self, B, T, NH, C):
        qkv, dout = leaves((B * T, 3 * C), (B * T, C))
        out, lse = kernels.attention_forward(qkv.detach(), B, NH)
        dqkv = kernels.attention_backward(dout.detach(), qkv.detach(), out, lse, B, NH)
        expected = F.scaled_dot_product_attention(*qkv.view(B, T, 3, NH, -1).permute(2, 0, 3, 1, 4), is_causal=True)
        agree(out, expected.transpose(1, 2).reshape(B * T, C), dout, [qkv], [dqkv])

    def test_gelu(self, B, T, NH, C):
        x, b, dout = leaves((B * T, C), C, (B * T, C))
        db = torch.ones_like(b)
        dx = kernels.gelu_backward(dout, x + b, db)
        agree(kernels.gelu_forward(x + b), oracle.activation(x + b), dout, [x, b], [dx, db - 1])

    def test_classifier(self, B, T, NH, C):
        (logits,) = leaves((B * T, C))
        targets = torch.randint(C, (B * T,))
        padded = F.pad(logits.detach(), (0, 4), value=99)
        losses, hits = kernels.classifier(padded, targets, C)
        expected = F.cross_entropy(logits, targets, reduction="none")
        agree(losses, expected, torch.ones_like(losses), [logits], [padded[:, :C]])
        assert hits.tolist() == (logits.argmax(1) == targets).tolist() and not padded[:, C:].any()


def test_adamw_is_torch_optims():
    decayed, rest = leaves(5, 3)
    master = torch.cat([decayed, rest]).detach()
    m, v = torch.zeros_like(master), torch.zeros_like(master)
    groups = [{"params": [decayed], "weight_decay": 0.3}, {"params": [rest], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=0.1, betas=(0.9, 0.95), eps=1e-3)
    for step in 1, 2, 3:
        grad = torch.randn_like(master)
        decayed.grad, rest.grad = (grad / 4).split([5, 3])
        optimizer.step()
        scalars = dict(zip(("t", "divisor", "skip"), torch.tensor([step, 4, 0], dtype=torch.float64)))
        kernels.adamw(master, None, grad, m, v, 5, **scalars, lr=0.1, beta1=0.9, beta2=0.95, eps=1e-3, weight_decay=0.3)
        close(master, torch.cat([decayed, rest]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(sizes=st.tuples(*(st.integers(1, n) for n in (3, 40, 3, 12, 600))), seed=st.integers(0, 1000))
def test_twins_agree_with_kernels_py(dtype, sizes, seed):
    B, T, NH, hs, V = sizes
    config = Config(1, NH, NH * (hs + 2), V + 1)
    k = chosen(config, dtype)
    assert [op for op in OPS if k.chosen[op] == "plain"] == ["encoder"]
    case = Case(config, B, T, dtype, CPU.where, seed)
    assert [check(op, k, kernels, case) for op in OPS] == [None] * len(OPS)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("T", [256, 257, 700, 1024])
def test_attention_twin_on_sequences_that_it_splits(dtype, T):
    k = chosen(dtype=dtype)
    assert k.chosen["attention"] == "flash (CPU)"
    assert check("attention", k, kernels, Case(CONFIG, 2, T, dtype, CPU.where)) is None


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
