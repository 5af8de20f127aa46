"""Llama, written as the differences from GPT-2. Run it with `--architecture llama`; chapter 24 derives the maths.

    GPT-2                                       Llama
    LayerNorm                                   RMSNorm, which has no mean and no bias
    a learned vector for each position, wpe     RoPE, which rotates the queries and keys by their position
    keys and values for each head               grouped-query attention: several heads share their keys and values
    GELU                                        SwiGLU, which multiplies the outputs of two matmuls

Llama also has no biases. The weights keep GPT-2's names where they can, so an RMSNorm is still called ln.

To try an idea, copy this file, edit the copy, and run it with `--architecture COPY.py`. The trainer uses each function
here in place of the one with the same name in train_gpt2.py. A function that has a parameter called `config` receives
the model's Config. The ops in the second half of the file are added to `k`. The notation is that of kernels.py.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import train_gpt2
from dist import UserError
from llmpy.architectures.definitions import FunctionsIn
from train_gpt2 import Shapes, Tensors

# ---------------------------------------------------------------------------------------------------------------------
# The shape. The weights start as GPT-2's do, so this file needs no `initialize`


@dataclass(frozen=True)
class Config(train_gpt2.Config):
    """GPT-2's fields, and five more. Set them as in `--config NKV=2,tied=0`. You can add fields of your own."""

    NKV: int = 0  # heads of keys and values. 0 means NH, so that no head shares them
    F: int = 0  # the width of the MLP. 0 means about 8C/3, which gives the MLP as many weights as GPT-2's
    tied: bool = True  # whether the head uses wte, or has a matrix of its own
    rope_base: float = 10000.0  # a larger base makes RoPE's slowest rotations slower
    eps: float = 1e-5  # RMSNorm adds it to the mean square

    arch = FunctionsIn(globals())  # tells the trainer to use the functions in this file

    def __post_init__(self) -> None:
        object.__setattr__(self, "NKV", self.NKV or self.NH)  # the way to set a field of a frozen dataclass
        object.__setattr__(self, "F", self.F or math.ceil(8 * self.C / 3 / 64) * 64)
        if self.NKV < 1 or self.NH % self.NKV != 0:
            raise UserError(f"{self.NH} heads cannot share NKV={self.NKV} key-value heads equally; change NKV")
        if self.C % (2 * self.NH) != 0:
            raise UserError(f"RoPE needs heads of an even size, and C / NH is {self.C / self.NH:g}; change C or NH")
        if not (self.F > 0 and self.rope_base > 0 and self.eps >= 0):
            raise UserError(f"F={self.F}, rope_base={self.rope_base} and eps={self.eps}; give positive numbers")


def parameter_shapes(config: Config) -> list[Shapes]:
    """A table for each block, and then the outer table. A matrix is (out, in)."""
    C, F, hs = config.C, config.F, config.C // config.NH
    block: Shapes = {"qw": (C, C), "kw": (config.NKV * hs, C), "vw": (config.NKV * hs, C), "attprojw": (C, C)}
    block |= {"gatew": (F, C), "upw": (F, C), "fcprojw": (C, F)}
    block |= {"ln1w": (C,), "ln2w": (C,)}
    outer: Shapes = {"wte": (config.Vp, C), "lnfw": (C,)}
    if not config.tied:
        outer["headw"] = (config.Vp, C)
    return [block] * config.L + [outer]


# ---------------------------------------------------------------------------------------------------------------------
# The embedding, the block, the final norm and the head


def embedding_forward(k: Any, tokens: Tensor, w: Tensors, start: int) -> Tensor:
    """The embedding knows nothing of positions. Each block applies RoPE instead."""
    return k.lookup_forward(tokens, w.wte)


def embedding_backward(k: Any, dout: Tensor, tokens: Tensor, dw: Tensors) -> None:
    k.lookup_backward(dout, tokens, dw.wte)


def block_forward(
    k: Any, x: Tensor, branch: Tensor | None, w: Tensors, B: int, NH: int, config: Config
) -> tuple[Tensor, Tensors]:
    """Returns the MLP's output, and the activations s. As in GPT-2, the block's result is s.x2 + that output."""
    s, hs = Tensors(), config.C // NH
    s.ln1, s.x1, s.rrms1 = k.rmsnorm_forward(x, branch, w.ln1w, config.eps)  # (N, C)
    query = k.matmul_forward(s.ln1, w.qw, None)  # (N, NH * hs)
    key = k.matmul_forward(s.ln1, w.kw, None)  # (N, NKV * hs)
    s.v = k.matmul_forward(s.ln1, w.vw, None)  # (N, NKV * hs)
    s.q = k.rope_forward(query, B, hs, config.rope_base)  # s.q and s.k are the queries and keys after RoPE
    s.k = k.rope_forward(key, B, hs, config.rope_base)
    qkv = k.repeat_kv_forward(s.q, s.k, s.v, NH, config.NKV)  # (N, 3C). Not saved, since most of it is copies
    s.att, s.lse = k.attention_forward(qkv, B, NH)  # (N, C)
    attproj = k.matmul_forward(s.att, w.attprojw, None)  # (N, C)

    s.ln2, s.x2, s.rrms2 = k.rmsnorm_forward(s.x1, attproj, w.ln2w, config.eps)  # (N, C)
    s.gate = k.matmul_forward(s.ln2, w.gatew, None)  # (N, F)
    s.up = k.matmul_forward(s.ln2, w.upw, None)  # (N, F)
    s.glu = k.swiglu_forward(s.gate, s.up)  # (N, F)
    return k.matmul_forward(s.glu, w.fcprojw, None), s  # (N, C)


def block_backward(
    k: Any, dout: Tensor, s: Tensors, w: Tensors, dw: Tensors, B: int, NH: int, config: Config
) -> Tensor:
    """The same calls, last to first. Two matmuls read ln2, so dln2 is a sum. Three read ln1, so dln1 is a sum too."""
    hs = config.C // NH
    dglu = k.matmul_backward(dout, s.glu, w.fcprojw, dw.fcprojw, None)
    dgate, dup = k.swiglu_backward(dglu, s.gate, s.up)
    dln2 = k.matmul_backward(dup, s.ln2, w.upw, dw.upw, None)
    dln2 += k.matmul_backward(dgate, s.ln2, w.gatew, dw.gatew, None)
    dx2 = k.rmsnorm_backward(dln2, dout, s.x2, s.rrms2, w.ln2w, dw.ln2w)

    datt = k.matmul_backward(dx2, s.att, w.attprojw, dw.attprojw, None)
    qkv = k.repeat_kv_forward(s.q, s.k, s.v, NH, config.NKV)
    dqkv = k.attention_backward(datt, qkv, s.att, s.lse, B, NH)
    dq, dk, dv = k.repeat_kv_backward(dqkv, NH, config.NKV)
    dkey = k.rope_backward(dk, B, hs, config.rope_base)
    dquery = k.rope_backward(dq, B, hs, config.rope_base)
    dln1 = k.matmul_backward(dv, s.ln1, w.vw, dw.vw, None)
    dln1 += k.matmul_backward(dkey, s.ln1, w.kw, dw.kw, None)
    dln1 += k.matmul_backward(dquery, s.ln1, w.qw, dw.qw, None)
    return k.rmsnorm_backward(dln1, dx2, s.x1, s.rrms1, w.ln1w, dw.ln1w)


def final_norm_forward(k: Any, x: Tensor, branch: Tensor | None, w: Tensors, config: Config) -> tuple[Tensor, Tensors]:
    s = Tensors()
    lnf, s.x, s.rrms = k.rmsnorm_forward(x, branch, w.lnfw, config.eps)
    return lnf, s


def final_norm_backward(k: Any, dout: Tensor, s: Tensors, w: Tensors, dw: Tensors) -> Tensor:
    return k.rmsnorm_backward(dout, None, s.x, s.rrms, w.lnfw, dw.lnfw)


def head_matrix(w: Tensors, config: Config) -> Tensor:
    return w.wte if config.tied else w.headw


def drop_activations(s: Tensors, recompute: int) -> Tensors:
    """Saves memory. Level 1 drops s.glu. Level 2 also drops s.ln1 and s.ln2. Level 3 keeps only s.x1."""
    if recompute == 3:
        return Tensors(x1=s.x1)
    if recompute == 2:
        del s.ln1, s.ln2
    if recompute >= 1:
        del s.glu
    return s


def restore_activations(k: Any, s: Tensors, w: Tensors, B: int, NH: int, recompute: int, config: Config) -> Tensors:
    """Computes the dropped activations again. These calls must repeat those of block_forward."""
    if recompute == 3:
        _, s = block_forward(k, s.x1, None, w, B, NH, config)
        return s
    if recompute == 2:
        s.ln1, *_ = k.rmsnorm_forward(s.x1, None, w.ln1w, config.eps)
        s.ln2, *_ = k.rmsnorm_forward(s.x2, None, w.ln2w, config.eps)
    if recompute >= 1:
        s.glu = k.swiglu_forward(s.gate, s.up)
    return s


# ---------------------------------------------------------------------------------------------------------------------
# The new ops. First the lookup, which is GPT-2's encoder without the positions


def _wide(x: Tensor) -> Tensor:
    """x in at least fp32, as in kernels.py."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def lookup_forward(tokens: Tensor, wte: Tensor) -> Tensor:
    """tokens: (B, T); wte: (Vp, C). Returns (N, C)."""
    return wte[tokens.flatten()]


def lookup_backward(dout: Tensor, tokens: Tensor, dwte: Tensor) -> None:
    dwte.index_add_(0, tokens.flatten(), _wide(dout))  # dwte[token] += row, for each token and its row


# ---------------------------------------------------------------------------------------------------------------------
# RMSNorm divides each row by its root mean square. Like LayerNorm in kernels.py, it first does the residual add


def rmsnorm_forward(x: Tensor, branch: Tensor | None, w: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """x, branch: (N, C); w: (C). Returns RMSNorm(x + branch), x + branch, and rrms (N, 1).

    rrms is the reciprocal of each row's root mean square.
    """
    if branch is not None:
        x = x + branch
    rrms = torch.rsqrt((_wide(x) ** 2).mean(1, keepdim=True) + eps)
    return (x * rrms * w).to(x.dtype), x, rrms


def rmsnorm_backward(dout: Tensor, dresidual: Tensor | None, x: Tensor, rrms: Tensor, w: Tensor, dw: Tensor) -> Tensor:
    """dout, x: (N, C), where x is the sum that the forward returned. dresidual comes from the residual stream."""
    dout = _wide(dout)
    norm = x * rrms
    dw += (dout * norm).sum(0)
    dnorm = dout * w
    # Moving one input also moves its row's root mean square: that is the subtracted term.
    dx = rrms * (dnorm - norm * (dnorm * norm).mean(1, keepdim=True))
    if dresidual is not None:
        dx += dresidual
    return dx.to(x.dtype)


# ---------------------------------------------------------------------------------------------------------------------
# RoPE, rotary position embeddings. In each head, channels i and i + hs/2 are a point (a, b) in a plane. At position t,
# that point is rotated by the angle t * speed[i]. A score then depends on how far apart the two tokens are


def _rotate(x: Tensor, B: int, hs: int, base: float, start: int, direction: int) -> Tensor:
    """x: (N, heads * hs). Rotates forward if `direction` is 1, and back if it is -1."""
    T = len(x) // B
    heads = _wide(x).reshape(B, T, -1, hs)
    a, b = heads.chunk(2, dim=3)  # each is (B, T, heads, hs / 2)
    i = torch.arange(hs // 2, dtype=heads.dtype, device=x.device)
    t = torch.arange(start, start + T, dtype=heads.dtype, device=x.device)
    speed = 1 / base ** (2 * i / hs)  # in radians for each position: from 1 down to nearly 1 / base
    angle = direction * t.view(T, 1, 1) * speed  # (T, 1, hs / 2), the same for every head
    cos, sin = angle.cos(), angle.sin()
    rotated = torch.cat([a * cos - b * sin, a * sin + b * cos], dim=3)
    return rotated.view(x.shape).to(x.dtype)


def rope_forward(x: Tensor, B: int, hs: int, base: float, start: int = 0) -> Tensor:
    """x: queries or keys, (N, heads * hs). `start` is the first row's position. Only the KV cache gives one."""
    return _rotate(x, B, hs, base, start, 1)


def rope_backward(dout: Tensor, B: int, hs: int, base: float) -> Tensor:
    """The gradient is rotated back, by the same angles."""
    return _rotate(dout, B, hs, base, 0, -1)


# ---------------------------------------------------------------------------------------------------------------------
# Grouped-query attention. Each group of NH / NKV query heads shares one head of keys and values. Once every query head
# has its own copy of those, the rest is GPT-2's attention


def repeat_kv_forward(q: Tensor, k: Tensor, v: Tensor, NH: int, NKV: int) -> Tensor:
    """q: (N, NH * hs); k, v: (N, NKV * hs). Returns the qkv that attention_forward takes, (N, 3C)."""
    N, group = len(q), NH // NKV
    q = q.reshape(N, NKV, group, -1)
    k = k.reshape(N, NKV, 1, -1).expand(q.shape)  # the same keys for each head of a group
    v = v.reshape(N, NKV, 1, -1).expand(q.shape)
    return torch.stack([q, k, v], dim=1).view(N, -1)


def repeat_kv_backward(dout: Tensor, NH: int, NKV: int) -> tuple[Tensor, Tensor, Tensor]:
    """dout: (N, 3C). Returns dq, dk and dv. A value that was copied receives the sum of its copies' gradients."""
    N, group = len(dout), NH // NKV
    dq, dk, dv = dout.reshape(N, 3, NKV, group, -1).unbind(1)  # each is (N, NKV, group, hs)
    return dq.flatten(1), dk.sum(2).flatten(1), dv.sum(2).flatten(1)


# ---------------------------------------------------------------------------------------------------------------------
# SwiGLU: `gate` decides how much of `up` passes


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    """gate, up: (N, F). With p = sigmoid(gate), the result is gate * p * up."""
    g = _wide(gate)
    return (g * torch.sigmoid(g) * up).to(up.dtype)


def swiglu_backward(dout: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Returns dgate and dup. The slope of p is p(1 - p), so the slope of gate * p is p + gate * p(1 - p)."""
    g, dout = _wide(gate), _wide(dout)
    p = torch.sigmoid(g)
    dgate = dout * up * (p + g * p * (1 - p))
    dup = dout * g * p
    return dgate.to(up.dtype), dup.to(up.dtype)
