"""kernels.py against autograd in float64."""

import pytest
import torch
import torch.nn.functional as F

import kernels
from dev import oracle

SHAPES = [(1, 1, 1, 3), (1, 7, 2, 6), (3, 1, 3, 9), (2, 5, 4, 16)]  # B, T, NH, C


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
