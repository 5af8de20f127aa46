"""Twins of kernels.py and llama.py in Triton, for the memory-bound work between the matmuls.

A GPU runs many copies of a kernel at once, called programs. Each program finds its part of the work from its
program_id, loads that part once, and stores the results. A tensor arrives as a pointer to its first value: X is such
a pointer, and x holds values loaded from it. Triton calls every run-time argument a tl.tensor, even a number such as N.
`at` holds the offsets of a program's values. Its size is a power of two, so the mask `inside` says which values exist.

Values are widened to fp32 as they are loaded, and tl.store rounds them to the dtype of its pointer.
Offsets are 64-bit, since N x Vp passes 2**31 at 42 x 1024 tokens.
Widths are compile-time constants, which lets loads be 16 bytes wide. Sums down a column go through atomic adds, so
their last bits may differ from run to run.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from llmpy.twins import fused

# In the interpreter, these work only to the right of a tensor.
_EPS = tl.constexpr(1e-5)
_GELU_SCALE = tl.constexpr(math.sqrt(2 / math.pi))
_GELU_CUBIC = tl.constexpr(0.044715)


def _dense(x: Any) -> Any:
    """The kernels assume rows laid end to end. Ours always are, but a user's kernel may hand over a strided view."""
    return x if x is None else x.contiguous()


def _launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """`grid` is the number of programs; triton.cdiv divides and rounds up. A program has 32 x num_warps threads."""
    if not args[0].is_meta:  # the memory predictor runs a step on tensors that have no values
        kernel[grid](*args, **constants)


@triton.jit
def _load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask=mask, other=0.0).to(tl.float32)


# ---------------------------------------------------------------------------------------------------------------------
# LayerNorm: a whole row sits in registers


def _row_shape(C: int) -> dict[str, int]:
    """The constants of a kernel whose BLOCK holds one row. A warp of 32 threads takes 256 values, 8 for each thread."""
    block = triton.next_power_of_2(C)
    return {"C": C, "BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


@triton.jit
def _layernorm_forward(
    X: tl.tensor, Branch: tl.tensor, W: tl.tensor, B: tl.tensor,
    Out: tl.tensor, Sum: tl.tensor, Mean: tl.tensor, Rstd: tl.tensor,
    C: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    at, inside = row * C + column, column < C
    x = _load(X + at, inside)
    if Branch is not None:
        stored = (x + _load(Branch + at, inside)).to(Sum.dtype.element_ty)
        tl.store(Sum + at, stored, mask=inside)
        x = stored.to(tl.float32)  # the backward pass sees the rounded sum, so take the statistics from that
    mean = tl.sum(x) / C
    centred = tl.where(inside, x - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred) / C + _EPS)
    tl.store(Out + at, centred * rstd * _load(W + column, inside) + _load(B + column, inside), mask=inside)
    tl.store(Mean + row, mean)
    tl.store(Rstd + row, rstd)


def layernorm_forward(x: Tensor, branch: Tensor | None, w: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (N, C), x, branch = x.shape, _dense(x), _dense(branch)
    out, total = torch.empty_like(x), None if branch is None else torch.empty_like(x)
    mean, rstd = (x.new_empty(N, 1, dtype=torch.float32) for _ in range(2))
    _launch(_layernorm_forward, (N,), x, branch, w, b, out, total, mean, rstd, **_row_shape(C))
    return out, x if total is None else total, mean, rstd


@triton.jit
def _layernorm_backward(
    Dout: tl.tensor, Dresidual: tl.tensor, X: tl.tensor, Mean: tl.tensor, Rstd: tl.tensor, W: tl.tensor,
    Dx: tl.tensor, Dw: tl.tensor, Db: tl.tensor, N: tl.tensor,
    C: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    w = _load(W + column, column < C)
    dw, db = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for i in range(ROWS):
        row = tl.program_id(0).to(tl.int64) * ROWS + i
        at, inside = row * C + column, (column < C) & (row < N)
        dout, rstd = _load(Dout + at, inside), _load(Rstd + row, row < N)
        norm = (_load(X + at, inside) - _load(Mean + row, row < N)) * rstd
        dnorm = dout * w
        dx = rstd * (dnorm - tl.sum(dnorm) / C - norm * (tl.sum(dnorm * norm) / C))
        if Dresidual is not None:
            dx += _load(Dresidual + at, inside)
        tl.store(Dx + at, dx, mask=inside)
        dw += dout * norm
        db += dout
    tl.atomic_add(Dw + column, dw, mask=column < C, sem="relaxed")
    tl.atomic_add(Db + column, db, mask=column < C, sem="relaxed")


def layernorm_backward(
    dout: Tensor, dresidual: Tensor | None, x: Tensor, mean: Tensor, rstd: Tensor, w: Tensor, dw: Tensor, db: Tensor
) -> Tensor:
    (N, C), dx, rows = x.shape, x.new_empty(x.shape), 16
    tensors = _dense(dout), _dense(dresidual), _dense(x), mean, rstd, w, dx, dw, db
    _launch(_layernorm_backward, (triton.cdiv(N, rows),), *tensors, N, ROWS=rows, **_row_shape(C))
    return dx


# ---------------------------------------------------------------------------------------------------------------------
# GELU and bias gradients. (1 + tanh u) / 2 is sigmoid(2u), which is one exp


@triton.jit
def _gelu_gate(x: tl.tensor) -> tl.tensor:
    return tl.sigmoid((x + x * x * x * _GELU_CUBIC) * _GELU_SCALE * 2)


@triton.jit
def _gelu_forward(X: tl.tensor, Out: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = _load(X + at, at < n)
    tl.store(Out + at, x * _gelu_gate(x), mask=at < n)


def gelu_forward(x: Tensor) -> Tensor:
    out, block = x.new_empty(x.shape), 2048
    _launch(_gelu_forward, (triton.cdiv(x.numel(), block),), _dense(x), out, x.numel(), BLOCK=block, num_warps=4)
    return out


@triton.jit
def _bias_backward(
    Dout: tl.tensor, X: tl.tensor, Dx: tl.tensor, Db: tl.tensor, N: tl.tensor,
    C: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Adds the column sums of a tile to Db. Given X, the tile first goes back through the GELU, into Dx."""
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([STEP, BLOCK], tl.float32)
    for i in range(0, ROWS, STEP):
        row = tl.program_id(0).to(tl.int64) * ROWS + i + tl.arange(0, STEP)
        at, inside = row[:, None] * C + column[None, :], (row[:, None] < N) & (column[None, :] < C)
        d = _load(Dout + at, inside)
        if X is not None:
            x = _load(X + at, inside)
            gate = _gelu_gate(x)
            d *= gate + x * gate * (1 - gate) * 2 * _GELU_SCALE * (1 + x * x * 3 * _GELU_CUBIC)
            tl.store(Dx + at, d, mask=inside)
        total += d
    tl.atomic_add(Db + column, tl.sum(total, 0), mask=column < C, sem="relaxed")


def _sum_columns(dout: Tensor, x: Tensor | None, db: Tensor) -> Tensor:
    (N, C), dout, x, rows, block = dout.shape, _dense(dout), _dense(x), 64, 256
    grid, dx = (triton.cdiv(N, rows), triton.cdiv(C, block)), None if x is None else dout
    _launch(_bias_backward, grid, dout, x, dx, db, N, C=C, BLOCK=block, ROWS=rows, STEP=8, num_warps=4)
    return dout


def gelu_backward(dout: Tensor, x: Tensor, db: Tensor) -> Tensor:
    return _sum_columns(dout, x, db)


def matmul_backward(dout: Tensor, x: Tensor, w: Tensor, dw: Tensor, db: Tensor | None) -> Tensor:
    """The products stay with cuBLAS."""
    if db is not None:
        _sum_columns(dout, None, db)
    return fused.matmul_backward(dout, x, w, dw, None)


# ---------------------------------------------------------------------------------------------------------------------
# Classifier: one program for each row, and two passes along it. The second should find the row still in L2


@triton.jit
def _classifier(
    Logits: tl.tensor, Targets: tl.tensor, Losses: tl.tensor, Hits: tl.tensor,
    V: tl.constexpr, Vp: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    Logits += row * Vp
    target = tl.load(Targets + row).to(tl.int32)
    top, total = -float("inf"), 0.0
    for start in range(0, Vp, BLOCK):
        column = start + tl.arange(0, BLOCK)
        # Masking the load at V, which is odd, would make it one value wide. So load up to Vp, and then drop.
        x = tl.where(column < V, _load(Logits + column, column < Vp), -float("inf"))
        higher = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(x - higher))
        top = higher
    guess, at_target = tl.full([BLOCK], Vp, tl.int32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, Vp, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.where(column < V, _load(Logits + column, column < Vp), -float("inf"))
        guess = tl.minimum(guess, tl.where(x == top, column, Vp))
        at_target += tl.where(column == target, x, 0.0)
        gradient = tl.exp(x - top) * (1 / total) - tl.where(column == target, 1.0, 0.0)
        tl.store(Logits + column, gradient, mask=column < Vp)
    tl.store(Losses + row, tl.log(total) - (tl.sum(at_target) - top))
    tl.store(Hits + row, (tl.min(guess) == target).to(tl.int8))


def classifier(logits: Tensor, targets: Tensor, V: int) -> tuple[Tensor, Tensor]:
    rows, Vp = logits.shape
    losses, hits = logits.new_empty(rows, dtype=torch.float32), logits.new_empty(rows, dtype=torch.int8)
    block = min(triton.next_power_of_2(Vp), 4096)
    shape = {"V": V, "Vp": Vp, "BLOCK": block, "num_warps": max(block // 256, 1)}
    _launch(_classifier, (rows,), logits, _dense(targets), losses, hits, **shape)
    return losses, hits.view(torch.bool)


# ---------------------------------------------------------------------------------------------------------------------
# AdamW: clipping, the skip, the update and the bf16 copy in one pass


@triton.jit
def _adamw(
    Master: tl.tensor, M: tl.tensor, V: tl.tensor, Grad: tl.tensor, Weights: tl.tensor,
    T: tl.tensor, Divisor: tl.tensor, Skip: tl.tensor, n: tl.tensor, n_decay: tl.tensor,
    lr: tl.tensor, beta1: tl.tensor, beta2: tl.tensor, eps: tl.tensor, weight_decay: tl.tensor,
    log_beta1: tl.tensor, log_beta2: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    if tl.load(Skip) == 0:
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        inside, t = at < n, tl.load(T)
        g = _load(Grad + at, inside) / tl.load(Divisor)
        m = beta1 * _load(M + at, inside) + (1 - beta1) * g
        v = beta2 * _load(V + at, inside) + (1 - beta2) * g * g
        master = _load(Master + at, inside)
        change = (m / (1 - tl.exp(t * log_beta1))) / (tl.sqrt(v / (1 - tl.exp(t * log_beta2))) + eps)
        master -= lr * (change + tl.where(at < n_decay, weight_decay * master, 0.0))
        tl.store(M + at, m, mask=inside)
        tl.store(V + at, v, mask=inside)
        tl.store(Master + at, master, mask=inside)
        if Weights is not None:
            tl.store(Weights + at, master, mask=inside)


def adamw(master: Tensor, weights: Tensor | None, grad: Tensor, m: Tensor, v: Tensor, n_decay: int, **o: Any) -> None:
    n, block = len(master), 1024
    tensors = master, m, v, grad, weights, o["t"], o["divisor"], o["skip"]
    numbers = [float(o[name]) for name in ("lr", "beta1", "beta2", "eps", "weight_decay")]
    logs = [math.log(max(o[name], 1e-30)) for name in ("beta1", "beta2")]
    _launch(_adamw, (triton.cdiv(n, block),), *tensors, n, n_decay, *numbers, *logs, BLOCK=block, num_warps=4)


# ---------------------------------------------------------------------------------------------------------------------
# Llama's SwiGLU. Each value depends on no other, so the tensors are treated as flat, and a program takes BLOCK values


@triton.jit
def _swiglu_forward(Gate: tl.tensor, Up: tl.tensor, Out: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    gate = _load(Gate + at, inside)
    up = _load(Up + at, inside)
    tl.store(Out + at, gate * tl.sigmoid(gate) * up, mask=inside)


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    out, n, block = up.new_empty(up.shape), up.numel(), 1024
    _launch(_swiglu_forward, (triton.cdiv(n, block),), _dense(gate), _dense(up), out, n, BLOCK=block, num_warps=4)
    return out


@triton.jit
def _swiglu_backward(
    Dout: tl.tensor, Gate: tl.tensor, Up: tl.tensor, Dgate: tl.tensor, Dup: tl.tensor,
    n: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    dout = _load(Dout + at, inside)
    gate = _load(Gate + at, inside)
    up = _load(Up + at, inside)
    p = tl.sigmoid(gate)  # computing it again is cheaper than saving it and loading it
    tl.store(Dgate + at, dout * up * (p + gate * p * (1 - p)), mask=inside)
    tl.store(Dup + at, dout * gate * p, mask=inside)


def swiglu_backward(dout: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    dgate, dup = up.new_empty(up.shape), up.new_empty(up.shape)
    n, block = up.numel(), 1024
    tensors = _dense(dout), _dense(gate), _dense(up), dgate, dup
    _launch(_swiglu_backward, (triton.cdiv(n, block),), *tensors, n, BLOCK=block, num_warps=4)
    return dgate, dup


# ---------------------------------------------------------------------------------------------------------------------
# Llama's RMSNorm, with its residual add. As in LayerNorm, a whole row sits in registers


@triton.jit
def _rmsnorm_forward(
    X: tl.tensor, Branch: tl.tensor, W: tl.tensor, Out: tl.tensor, Total: tl.tensor, Rrms: tl.tensor,
    eps: tl.tensor, C: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    at = row * C + column
    inside = column < C
    x = _load(X + at, inside)  # 0 past the end of the row, which adds nothing to the sum of squares
    if Branch is not None:  # decided when the kernel is compiled
        total = (x + _load(Branch + at, inside)).to(Total.dtype.element_ty)  # the dtype that Total points to
        tl.store(Total + at, total, mask=inside)
        x = total.to(tl.float32)  # the backward pass sees the rounded total, so take rrms from that
    rrms = tl.rsqrt(tl.sum(x * x) / C + eps)
    w = _load(W + column, inside)
    tl.store(Out + at, x * rrms * w, mask=inside)
    tl.store(Rrms + row, rrms)


def rmsnorm_forward(x: Tensor, branch: Tensor | None, w: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    N, C = x.shape
    out, rrms = x.new_empty(N, C), x.new_empty(N, 1, dtype=torch.float32)
    total = None if branch is None else x.new_empty(N, C)
    _launch(_rmsnorm_forward, (N,), _dense(x), _dense(branch), w, out, total, rrms, float(eps), **_row_shape(C))
    return out, x if total is None else total, rrms


@triton.jit
def _rmsnorm_backward(
    Dout: tl.tensor, Dresidual: tl.tensor, X: tl.tensor, Rrms: tl.tensor, W: tl.tensor, Dx: tl.tensor, Dw: tl.tensor,
    N: tl.tensor, C: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """One program for every ROWS rows. dx needs a sum along each row, and dw needs a sum down each column.

    All programs add to the same Dw, so those adds must be atomic, which is slow. So each program first sums its own
    rows in registers, and then adds to Dw once.
    """
    column = tl.arange(0, BLOCK)
    w = _load(W + column, column < C)
    dw = tl.zeros([BLOCK], tl.float32)
    for i in range(ROWS):
        row = tl.program_id(0).to(tl.int64) * ROWS + i
        at = row * C + column
        inside = (column < C) & (row < N)  # the last program may have fewer rows
        dout = _load(Dout + at, inside)
        rrms = _load(Rrms + row, row < N)
        norm = _load(X + at, inside) * rrms
        dw += dout * norm
        dnorm = dout * w
        dx = rrms * (dnorm - norm * (tl.sum(dnorm * norm) / C))
        if Dresidual is not None:
            dx += _load(Dresidual + at, inside)
        tl.store(Dx + at, dx, mask=inside)
    tl.atomic_add(Dw + column, dw, mask=column < C, sem="relaxed")  # relaxed: no load or store waits for this add


def rmsnorm_backward(dout: Tensor, dresidual: Tensor | None, x: Tensor, rrms: Tensor, w: Tensor, dw: Tensor) -> Tensor:
    N, C = x.shape
    dx, rows = x.new_empty(N, C), 16
    tensors = _dense(dout), _dense(dresidual), _dense(x), _dense(rrms), w, dx, dw
    _launch(_rmsnorm_backward, (triton.cdiv(N, rows),), *tensors, N, ROWS=rows, **_row_shape(C))
    return dx


# ---------------------------------------------------------------------------------------------------------------------
# Llama's RoPE. Here a row is one head of one token: HALF values of a, and then HALF values of b.
# The cosines and sines come from small tables, which all heads, sequences and blocks share


@triton.jit
def _rope(
    X: tl.tensor, Cos: tl.tensor, Sin: tl.tensor, Out: tl.tensor, n_rows: tl.tensor, T: tl.tensor,
    HEADS: tl.constexpr, HALF: tl.constexpr, DIRECTION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program for every ROWS rows. Cos and Sin are (T, HALF). A DIRECTION of -1 rotates back, for the backward."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]  # (ROWS, 1)
    pair = tl.arange(0, BLOCK)[None, :]  # (1, BLOCK). Together they broadcast to a tile, as in PyTorch
    at = row.to(tl.int64) * (2 * HALF) + pair  # row itself stays 32-bit, since a GPU divides those faster
    inside = (row < n_rows) & (pair < HALF)
    a = _load(X + at, inside)
    b = _load(X + at + HALF, inside)
    position = (row // HEADS) % T  # of the row's token, in its own sequence
    cos = _load(Cos + position * HALF + pair, inside)
    sin = _load(Sin + position * HALF + pair, inside) * DIRECTION
    tl.store(Out + at, a * cos - b * sin, mask=inside)
    tl.store(Out + at + HALF, a * sin + b * cos, mask=inside)


def _rotate(x: Tensor, B: int, hs: int, base: float, start: int, direction: int, scaling: fused.Scaling = ()) -> Tensor:
    T, heads = len(x) // B, x.shape[1] // hs
    cos, sin = fused.cos_sin(start, T, hs, base, scaling, torch.float32, x.device)
    out, n_rows = x.new_empty(x.shape), len(x) * heads
    block = triton.next_power_of_2(hs // 2)
    rows = triton.cdiv(1024, block)  # so that a program rotates 1,024 pairs
    shape = {"HEADS": heads, "HALF": hs // 2, "DIRECTION": direction, "ROWS": rows, "BLOCK": block, "num_warps": 4}
    _launch(_rope, (triton.cdiv(n_rows, rows),), _dense(x), cos, sin, out, n_rows, T, **shape)
    return out


def rope_forward(x: Tensor, B: int, hs: int, base: float, start: int = 0) -> Tensor:
    return _rotate(x, B, hs, base, start, 1)


def rope_backward(dout: Tensor, B: int, hs: int, base: float) -> Tensor:
    return _rotate(dout, B, hs, base, 0, -1)


def scaled_rope_forward(x: Tensor, B: int, hs: int, base: float, scaling: fused.Scaling, start: int = 0) -> Tensor:
    return _rotate(x, B, hs, base, start, 1, scaling)  # only the tables differ


def scaled_rope_backward(dout: Tensor, B: int, hs: int, base: float, scaling: fused.Scaling) -> Tensor:
    return _rotate(dout, B, hs, base, 0, -1, scaling)
