"""Llama 3, Mistral, Qwen2 and Qwen3, written as the differences from llama.py. Chapter 24 explains each difference.

    Llama 3          scaled RoPE, whose slow rotations are slower still, for a longer context
    Mistral, Qwen3   a head size of their own, so that NH * hs need not be C
    Qwen2            biases on the queries, keys and values
    Qwen3            QK-norm: an RMSNorm on each head's query and key

The functions that are not in this file are those of llama.py. To try an idea on one of these models, copy this file.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dist import UserError
from llmpy.architectures import llama
from llmpy.architectures.definitions import FunctionsIn
from train_gpt2 import Shapes, Tensors

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")  # as transformers names them
Scaling = tuple[float, ...]  # empty for plain RoPE, or (factor, low, high, context), explained near the end


@dataclass(frozen=True)
class Config(llama.Config):
    """Llama's fields, and three more."""

    model_type: str = "llama"
    hs: int = 0  # the channels of one head. 0 means C / NH
    rope_scaling: Scaling = ()

    arch = FunctionsIn(globals())

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "hs", self.hs or self.C // self.NH)
        if self.model_type not in MODEL_TYPES:
            raise UserError(f"there is no model_type {self.model_type!r}; use one of {', '.join(MODEL_TYPES)}")
        if self.hs % 2 != 0:
            raise UserError(f"RoPE needs heads of an even size, and hs is {self.hs}; change hs")
        x = self.rope_scaling
        are_positive = isinstance(x, tuple) and all(isinstance(n, int | float) and n > 0 for n in x)
        if x != () and not (are_positive and len(x) == 4 and x[1] < x[2]):
            fix = "give (factor, low, high, context), all above 0 and with low below high, such as (8, 1, 4, 8192)"
            raise UserError(f"rope_scaling is {x!r}; {fix}")


def parameter_shapes(config: Config) -> list[Shapes]:
    C, F, hs = config.C, config.F, config.hs
    Q, KV = config.NH * hs, config.NKV * hs  # the channels of all the queries, and of all the keys or values
    block: Shapes = {"qw": (Q, C), "kw": (KV, C), "vw": (KV, C), "attprojw": (C, Q)}
    block |= {"gatew": (F, C), "upw": (F, C), "fcprojw": (C, F)}
    block |= {"ln1w": (C,), "ln2w": (C,)}
    if config.model_type == "qwen2":
        block |= {"qb": (Q,), "kb": (KV,), "vb": (KV,)}
    if config.model_type == "qwen3":
        block |= {"qnormw": (hs,), "knormw": (hs,)}
    outer: Shapes = {"wte": (config.Vp, C), "lnfw": (C,)}
    if not config.tied:
        outer["headw"] = (config.Vp, C)
    return [block] * config.L + [outer]


def _biases(w: Tensors, config: Config) -> tuple[Tensor | None, ...]:
    """Those of the queries, keys and values. Given dw, this returns their gradients."""
    return (w.qb, w.kb, w.vb) if config.model_type == "qwen2" else (None, None, None)


def block_forward(
    k: Any, x: Tensor, branch: Tensor | None, w: Tensors, B: int, NH: int, config: Config
) -> tuple[Tensor, Tensors]:
    s, N, hs = Tensors(), len(x), config.hs
    qb, kb, vb = _biases(w, config)
    s.ln1, s.x1, s.rrms1 = k.rmsnorm_forward(x, branch, w.ln1w, config.eps)  # (N, C)
    query = k.matmul_forward(s.ln1, w.qw, qb)  # (N, NH * hs)
    key = k.matmul_forward(s.ln1, w.kw, kb)  # (N, NKV * hs)
    s.v = k.matmul_forward(s.ln1, w.vw, vb)  # (N, NKV * hs)
    if config.model_type == "qwen3":  # QK-norm. The view gives each head a row of its own
        query, s.query, s.qrrms = k.rmsnorm_forward(query.view(-1, hs), None, w.qnormw, config.eps)
        key, s.key, s.krrms = k.rmsnorm_forward(key.view(-1, hs), None, w.knormw, config.eps)
    s.q = k.scaled_rope_forward(query.view(N, -1), B, hs, config.rope_base, config.rope_scaling)
    s.k = k.scaled_rope_forward(key.view(N, -1), B, hs, config.rope_base, config.rope_scaling)
    s.att, s.lse = k.grouped_attention_forward(s.q, s.k, s.v, B, NH, config.NKV, k)  # (N, NH * hs)
    attproj = k.matmul_forward(s.att, w.attprojw, None)  # (N, C)

    s.ln2, s.x2, s.rrms2 = k.rmsnorm_forward(s.x1, attproj, w.ln2w, config.eps)  # from here on, as in llama.py
    s.gate = k.matmul_forward(s.ln2, w.gatew, None)
    s.up = k.matmul_forward(s.ln2, w.upw, None)
    s.glu = k.swiglu_forward(s.gate, s.up)
    return k.matmul_forward(s.glu, w.fcprojw, None), s


def block_backward(
    k: Any, dout: Tensor, s: Tensors, w: Tensors, dw: Tensors, B: int, NH: int, config: Config
) -> Tensor:
    N, hs = len(dout), config.hs
    dglu = k.matmul_backward(dout, s.glu, w.fcprojw, dw.fcprojw, None)
    dgate, dup = k.swiglu_backward(dglu, s.gate, s.up)
    dln2 = k.matmul_backward(dup, s.ln2, w.upw, dw.upw, None)
    dln2 += k.matmul_backward(dgate, s.ln2, w.gatew, dw.gatew, None)
    dx2 = k.rmsnorm_backward(dln2, dout, s.x2, s.rrms2, w.ln2w, dw.ln2w)

    datt = k.matmul_backward(dx2, s.att, w.attprojw, dw.attprojw, None)
    dq, dk, dv = k.grouped_attention_backward(datt, s.q, s.k, s.v, s.att, s.lse, B, NH, config.NKV, k)
    dkey = k.scaled_rope_backward(dk, B, hs, config.rope_base, config.rope_scaling)
    dquery = k.scaled_rope_backward(dq, B, hs, config.rope_base, config.rope_scaling)
    if config.model_type == "qwen3":
        dkey = k.rmsnorm_backward(dkey.view(-1, hs), None, s.key, s.krrms, w.knormw, dw.knormw)
        dquery = k.rmsnorm_backward(dquery.view(-1, hs), None, s.query, s.qrrms, w.qnormw, dw.qnormw)
    dqb, dkb, dvb = _biases(dw, config)
    dln1 = k.matmul_backward(dv, s.ln1, w.vw, dw.vw, dvb)
    dln1 += k.matmul_backward(dkey.view(N, -1), s.ln1, w.kw, dw.kw, dkb)
    dln1 += k.matmul_backward(dquery.view(N, -1), s.ln1, w.qw, dw.qw, dqb)
    return k.rmsnorm_backward(dln1, dx2, s.x1, s.rrms1, w.ln1w, dw.ln1w)


# ---------------------------------------------------------------------------------------------------------------------
# Scaled RoPE. A model was first trained on `context` positions. A pair that makes under `low` turns in that context
# would meet new angles in a longer text, so its speed is divided by `factor`. A pair that makes over `high` turns keeps
# its speed. Between the two, the speed is a mixture


def _rotate(x: Tensor, B: int, hs: int, base: float, scaling: Scaling, start: int, direction: int) -> Tensor:
    """As in llama.py, apart from the `if`."""
    T = len(x) // B
    heads = x.to(torch.promote_types(x.dtype, torch.float32)).reshape(B, T, -1, hs)
    a, b = heads.chunk(2, dim=3)
    i = torch.arange(hs // 2, dtype=heads.dtype, device=x.device)
    t = torch.arange(start, start + T, dtype=heads.dtype, device=x.device)
    speed = 1 / base ** (2 * i / hs)
    if scaling:
        factor, low, high, context = scaling
        turns = speed * context / (2 * math.pi)
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        speed = kept * speed + (1 - kept) * speed / factor
    angle = direction * t.view(T, 1, 1) * speed
    cos, sin = angle.cos(), angle.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=3).view(x.shape).to(x.dtype)


def scaled_rope_forward(x: Tensor, B: int, hs: int, base: float, scaling: Scaling, start: int = 0) -> Tensor:
    return _rotate(x, B, hs, base, scaling, start, 1)


def scaled_rope_backward(dout: Tensor, B: int, hs: int, base: float, scaling: Scaling) -> Tensor:
    return _rotate(dout, B, hs, base, scaling, 0, -1)
