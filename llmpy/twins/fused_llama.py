"""Twins of the ops in llama.py, for any device. They make fewer passes over memory, and fewer temporaries."""

from functools import lru_cache

import torch
from torch import Tensor

from llmpy.twins import fused


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def lookup_backward(dout: Tensor, tokens: Tensor, dwte: Tensor) -> None:
    fused.add_rows(dout.to(dwte.dtype), tokens, dwte)


def rmsnorm_forward(x: Tensor, branch: Tensor | None, w: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    if branch is not None:
        x = x + branch
    length = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=_wide(x.dtype))
    rrms = length.square_().div_(x.shape[1]).add_(eps).rsqrt_()
    return (x * rrms).mul_(w).to(x.dtype), x, rrms


def rmsnorm_backward(dout: Tensor, dresidual: Tensor | None, x: Tensor, rrms: Tensor, w: Tensor, dw: Tensor) -> Tensor:
    """With g = dout * rrms, dw is the sum of g * x, and dx is g * w less a multiple of x."""
    g, w = dout * rrms, w.to(rrms.dtype)
    product = g * x
    dw += product.sum(0)
    multiple = (product @ w)[:, None].mul_(rrms.square()).div_(-x.shape[1])
    dx = g.mul_(w) if dresidual is None else torch.addcmul(dresidual, g, w, out=g)
    return dx.addcmul_(x, multiple).to(x.dtype)


@lru_cache(2)
def cos_sin(start: int, T: int, hs: int, base: float, dtype: torch.dtype, where: torch.device) -> list[Tensor]:
    """Each is (T, 1, hs / 2). All the blocks use the same ones."""
    i, t = (torch.arange(*ends, dtype=_wide(dtype), device=where) for ends in ((0, hs // 2), (start, start + T)))
    angle = t.view(T, 1, 1) * (1 / base ** (2 * i / hs))
    return [angle.cos().to(dtype), angle.sin().to(dtype)]


def _rotate(x: Tensor, B: int, hs: int, base: float, start: int, direction: int) -> Tensor:
    cos, sin = cos_sin(start, len(x) // B, hs, base, x.dtype, x.device)
    pairs = x.reshape(B, len(x) // B, -1, 2, hs // 2)
    out = (pairs * cos[:, None]).contiguous()
    out[:, :, :, 0].addcmul_(pairs[:, :, :, 1], sin, value=-direction)
    out[:, :, :, 1].addcmul_(pairs[:, :, :, 0], sin, value=direction)
    return out.view(x.shape)


def rope_forward(x: Tensor, B: int, hs: int, base: float, start: int = 0) -> Tensor:
    return _rotate(x, B, hs, base, start, 1)


def rope_backward(dout: Tensor, B: int, hs: int, base: float) -> Tensor:
    return _rotate(dout, B, hs, base, 0, -1)


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate).mul_(up)


def swiglu_backward(dout: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    dgate = dout * up
    torch.ops.aten.silu_backward.grad_input(dgate, gate, grad_input=dgate)
    return dgate, torch.nn.functional.silu(gate).mul_(dout)
