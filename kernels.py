"""The maths of GPT-2, written out. Each backward sits under its forward.

This file is the specification: it runs on any device and in any float dtype. The trainer calls it as `k` (see the
end). The command line replaces an unedited function with a faster version, its twin. A function that you change or
add runs as you wrote it; `python -m dev.gradcheck` then says whether its backward matches its forward.

    B  sequences in a micro-batch     C   channels             V   tokens in the vocabulary
    T  tokens in a sequence           NH  heads                Vp  V padded to a multiple of 128
    N  B * T, one row per token       hs  head size, C / NH    dx  the gradient of the loss with respect to x

A backward function returns the gradient of its input, and adds those of its parameters into `dw` and `db`.
"""

import copy
import math
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

LAYERNORM_EPS = 1e-5
GELU_SCALE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


def _wide(x: Tensor) -> Tensor:
    """x in at least fp32. bf16 is good enough to store a number, but not to add many of them up."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, where total is at least fp32."""
    if a.dtype == torch.bfloat16:
        total += a @ b  # multiplied in bf16, which is fast on a GPU
    else:
        total.addmm_(_wide(a), _wide(b))  # needs no temporary. fp16 is widened, since its product could overflow


# ---------------------------------------------------------------------------------------------------------------------
# Encoder: a token's vector plus its position's vector


def encoder_forward(tokens: Tensor, wte: Tensor, wpe: Tensor) -> Tensor:
    """tokens: (B, T); wte: (Vp, C); wpe: (at least T, C). Returns (N, C)."""
    B, T = tokens.shape
    return (wte[tokens] + wpe[:T]).view(B * T, -1)


def encoder_backward(dout: Tensor, tokens: Tensor, dwte: Tensor, dwpe: Tensor) -> None:
    """dout: (N, C). Each row is added to its token's row of dwte, and to its position's row of dwpe."""
    B, T = tokens.shape
    dout = _wide(dout)
    dwpe[:T] += dout.view(B, T, -1).sum(0)
    dwte.index_add_(0, tokens.flatten(), dout)  # dwte[token] += row, for each token and its row


# ---------------------------------------------------------------------------------------------------------------------
# LayerNorm, together with the residual add that comes before it, so that a twin can do both in one pass


def layernorm_forward(x: Tensor, branch: Tensor | None, w: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """x, branch: (N, C); w, b: (C). Returns LayerNorm(x + branch), x + branch, and each row's mean and rstd (N, 1).

    rstd is the reciprocal of the standard deviation.
    """
    if branch is not None:
        x = x + branch
    mean = _wide(x).mean(1, keepdim=True)
    centred = x - mean
    rstd = torch.rsqrt((centred**2).mean(1, keepdim=True) + LAYERNORM_EPS)
    out = centred * rstd * w + b
    return out.to(x.dtype), x, mean, rstd


def layernorm_backward(
    dout: Tensor, dresidual: Tensor | None, x: Tensor, mean: Tensor, rstd: Tensor, w: Tensor, dw: Tensor, db: Tensor
) -> Tensor:
    """dout, x: (N, C), where x is the sum that the forward returned. dresidual is what reaches x by the skip path.

    The result is the gradient of both terms of that sum.
    """
    dout = _wide(dout)
    norm = (x - mean) * rstd
    dw += (dout * norm).sum(0)
    db += dout.sum(0)
    dnorm = dout * w
    # Moving one input also moves its row's mean and variance: those are the two subtracted terms.
    dx = rstd * (dnorm - dnorm.mean(1, keepdim=True) - norm * (dnorm * norm).mean(1, keepdim=True))
    if dresidual is not None:
        dx += dresidual
    return dx.to(x.dtype)


# ---------------------------------------------------------------------------------------------------------------------
# Matmul: nearly all of the arithmetic. The forward is one product, and the backward is two of that size


def matmul_forward(x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
    """x: (N, in); w: (out, in); b: (out), or None where there is no bias. Returns x @ w.T + b, (N, out)."""
    if b is None:
        return x @ w.T
    return torch.addmm(b, x, w.T)


def matmul_backward(dout: Tensor, x: Tensor, w: Tensor, dw: Tensor, db: Tensor | None) -> Tensor:
    """dout: (N, out). db is None where there is no bias, or where another kernel has summed its gradient."""
    if db is not None:
        db += _wide(dout).sum(0)
    _add_product(dw, dout.T, x)  # dw += dout.T @ x
    return dout @ w


def head(x: Tensor, wte: Tensor, logits: Tensor) -> None:
    """The last matmul, which has no bias, and fills `logits`, (N, Vp). Its backward is matmul_backward too."""
    torch.mm(x, wte.T, out=logits)


# ---------------------------------------------------------------------------------------------------------------------
# Causal attention: the only place where one token sees another


def _split_heads(x: Tensor, B: int, NH: int) -> Tensor:
    """(N, C) -> (B, NH, T, hs)"""
    N, C = x.shape
    return _wide(x).reshape(B, N // B, NH, C // NH).transpose(1, 2).contiguous()


def _merge_heads(x: Tensor) -> Tensor:
    """(B, NH, T, hs) -> (N, C)"""
    B, NH, T, hs = x.shape
    return x.transpose(1, 2).reshape(B * T, NH * hs)


def _scores(q: Tensor, k: Tensor) -> Tensor:
    """(B, NH, T, T): how well query i matches key j, and -inf where j is in i's future."""
    T, hs = q.shape[2:]
    future = torch.ones(T, T, dtype=torch.bool, device=q.device).triu_(1)  # true where j >= i + 1
    return (q @ k.mT).div_(math.sqrt(hs)).masked_fill_(future, -math.inf)


def attention_forward(qkv: Tensor, B: int, NH: int) -> tuple[Tensor, Tensor]:
    """qkv: (N, 3C). Returns the output (N, C) and lse (B, NH, T, 1), the log of each softmax's denominator.

    The T x T weights are not kept: lse is enough to rebuild them.
    """
    q, k, v = (_split_heads(part, B, NH) for part in qkv.chunk(3, dim=1))
    scores = _scores(q, k)
    top = scores.amax(3, keepdim=True)  # subtracted so that exp cannot overflow
    att = scores.sub_(top).exp_()
    total = att.sum(3, keepdim=True)
    att /= total
    return _merge_heads(att @ v).to(qkv.dtype), top + total.log()


def attention_backward(dout: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, B: int, NH: int) -> Tensor:
    """dout, out: (N, C). Returns dqkv, (N, 3C)."""
    q, k, v = (_split_heads(part, B, NH) for part in qkv.chunk(3, dim=1))
    dout = _split_heads(dout, B, NH)
    att = _scores(q, k).sub_(lse).exp_()
    dv = att.mT @ dout
    datt = dout @ v.mT
    # Softmax: dscores = att * (datt - sum(att * datt)). That sum over T keys equals dout . out, a sum over hs.
    expected = (dout * _split_heads(out, B, NH)).sum(3, keepdim=True)
    dscores = datt.sub_(expected).mul_(att).div_(math.sqrt(q.shape[3]))
    dq = dscores @ k
    dk = dscores.mT @ q
    return _merge_heads(torch.cat([dq, dk, dv], dim=1)).to(qkv.dtype)


# ---------------------------------------------------------------------------------------------------------------------
# GELU, in the tanh form that GPT-2 was trained with


def gelu_forward(x: Tensor) -> Tensor:
    """x: (N, 4C). With t = tanh(u(x)), gelu = x(1 + t)/2."""
    h = _wide(x)
    t = torch.tanh(GELU_SCALE * (h + GELU_CUBIC * h**3))
    return (0.5 * h * (1 + t)).to(x.dtype)


def gelu_backward(dout: Tensor, x: Tensor, db: Tensor) -> Tensor:
    """dout, x: (N, 4C). The product rule gives two terms.

    db (4C) is the bias gradient of the matmul that made x. It is summed here, while dx is at hand.
    """
    h = _wide(x)
    t = torch.tanh(GELU_SCALE * (h + GELU_CUBIC * h**3))
    du = GELU_SCALE * (1 + 3 * GELU_CUBIC * h**2)
    dx = dout * (0.5 * (1 + t) + 0.5 * h * (1 - t**2) * du)
    db += dx.sum(0)
    return dx.to(x.dtype)


# ---------------------------------------------------------------------------------------------------------------------
# Classifier: softmax, cross-entropy and their backward in one, on one tile of rows


def classifier(logits: Tensor, targets: Tensor, V: int) -> tuple[Tensor, Tensor]:
    """logits: (rows, Vp); targets: (rows). Returns each row's loss, and whether its top logit was the target.

    Overwrites logits with the gradient of the summed loss: softmax(logits), minus 1 at the target.
    """
    real = _wide(logits[:, :V])  # the padding is never scored
    rows = torch.arange(len(targets), device=targets.device)
    top, guess = real.max(1)
    probs = (real - top[:, None]).exp_()
    total = probs.sum(1)
    losses = total.log() - (real[rows, targets] - top)
    probs /= total[:, None]
    probs[rows, targets] -= 1
    logits[:, :V] = probs
    logits[:, V:].zero_()
    return losses, guess == targets


# ---------------------------------------------------------------------------------------------------------------------
# The update, on flat buffers


def sum_of_squares(x: Tensor) -> Tensor:
    """One chunk's part of the squared gradient norm. x is flat. A twin may assume a length that 128 divides."""
    return (x**2).sum()


def _copy_unless(skip: Tensor, new: Tensor, buffer: Tensor) -> None:
    """`if not skip: buffer[:] = new`, but decided on the device, so that Python does not wait for `skip`."""
    torch.where(skip.bool(), buffer, new, out=buffer)


def adamw(
    master: Tensor,
    weights: Tensor | None,
    grad: Tensor,
    m: Tensor,
    v: Tensor,
    n_decay: int,
    *,
    t: Tensor,
    divisor: Tensor,
    skip: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    """Makes the t-th update to the fp32 `master`, with the gradient grad / divisor. The first n_decay values decay.

    `weights`, if given, receives the low-precision copy. t, divisor and skip are scalars on the device. If skip
    is 1, nothing changes. `grad` is never changed.
    """
    g = grad / divisor
    new_m = beta1 * m + (1 - beta1) * g
    new_v = beta2 * v + (1 - beta2) * g**2
    _copy_unless(skip, new_m, m)
    _copy_unless(skip, new_v, v)
    del g, new_m, new_v  # frees their memory
    # m and v start at zero, so early on they are too small by these two factors.
    change = (m / (1 - beta1**t)) / ((v / (1 - beta2**t)).sqrt() + eps)
    change[:n_decay] += weight_decay * master[:n_decay]
    new_master = master - lr * change
    _copy_unless(skip, new_master, master)
    if weights is not None:
        weights.copy_(master)


def _orthogonalize(x: Tensor) -> Tensor:
    """x: (..., rows, columns). Every matrix is U S V.T: a rotation, a stretch along each axis, and another rotation.
    The stretches, on the diagonal of S, are its singular values. This returns nearly U V.T, in which they are all 1.

    A matrix's gradient is mostly a few strong directions, so a plain step hardly moves along the others. U V.T moves
    equally along all. An SVD would find U V.T exactly, but slowly. This Newton-Schulz iteration needs only matmuls.
    Each round leaves U and V alone, and turns a singular value s into a*s + b*s^3 + c*s^5. That more than triples a
    small s. After five rounds, all values from 0.002 to 1 lie between 0.68 and 1.21.
    """
    if x.shape[-2] > x.shape[-1]:  # the same result, with a smaller `square`. mT transposes each matrix of a stack
        return _orthogonalize(x.mT).mT
    a, b, c = 3.4445, -4.7750, 2.0315  # Keller Jordan's values: small s grow fast, but s ends only near 1
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)  # the root of the sum of all s^2, so now s <= 1
    for _ in range(5):
        square = x @ x.mT  # U S^2 U.T
        x = a * x + (b * square + c * square @ square) @ x
    return x


def muon(
    master: Tensor,
    weights: Tensor | None,
    grad: Tensor,
    m: Tensor,
    shapes: list[tuple[int, ...]],
    *,
    divisor: Tensor,
    skip: Tensor,
    lr: float,
    beta: float,
    weight_decay: float,
) -> None:
    """Like adamw, but for whole matrices of these shapes, which lie end to end. Muon has one moment, and no v."""
    g = grad / divisor
    new_m = beta * m + (1 - beta) * g
    _copy_unless(skip, new_m, m)
    del new_m
    ahead = beta * m + (1 - beta) * g  # Nesterov's momentum: the next m, if the next gradient were g again
    sizes = [math.prod(shape) for shape in shapes]
    for shape, w, direction in zip(shapes, master.split(sizes), ahead.split(sizes)):
        rows, columns = shape[-2:]
        # In a tall matrix, the rows of U V.T are shorter than 1. This factor brings their typical length back to 1.
        scale = math.sqrt(max(1, rows / columns))
        change = scale * _orthogonalize(direction.view(shape)).flatten() + weight_decay * w
        _copy_unless(skip, w - lr * change, w)
    if weights is not None:
        weights.copy_(master)


# ---------------------------------------------------------------------------------------------------------------------
# The trainer's `k`


class Kernels:
    """The functions above, gathered in one object so that a model can use faster twins of some in their place."""

    def __init__(self, **twins: object) -> None:
        for name, value in globals().items():  # all that this file defines, so a function that you add is here too
            if callable(value) and not isinstance(value, type) and not name.startswith("_"):
                setattr(self, name, value)
        self.__dict__.update(twins)

        if TYPE_CHECKING:  # only for editors and mypy. It never runs, so you need not add your function here
            self.encoder_forward, self.encoder_backward = encoder_forward, encoder_backward
            self.layernorm_forward, self.layernorm_backward = layernorm_forward, layernorm_backward
            self.matmul_forward, self.matmul_backward = matmul_forward, matmul_backward
            self.attention_forward, self.attention_backward = attention_forward, attention_backward
            self.gelu_forward, self.gelu_backward = gelu_forward, gelu_backward
            self.classifier, self.sum_of_squares, self.adamw = classifier, sum_of_squares, adamw
            self.head, self.muon = head, muon

    def replace(self, **functions: object) -> "Kernels":
        """A copy, with these functions in place of those of the same names."""
        for name in functions:
            if not hasattr(self, name):
                raise AttributeError(f"there is no {name} in kernels.py to replace; check its spelling")
        changed = copy.copy(self)
        changed.__dict__.update(functions)
        return changed


# Not part of the trainer: llmpy uses this record of the file to notice edits
__source__ = Path(__file__).read_bytes() if "__file__" in globals() else b""
__defined__ = dict(globals())
