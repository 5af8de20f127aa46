"""The least work that each kernel must do, and how near a measured time comes to the device's limits.

The profile and the lab both use these formulas. They describe the maths and not any one version of it, so a version
that makes extra passes over memory shows as slow. docs/20-profiling.md works through an example.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kernels
from llmpy import machine
from llmpy.architectures import llama


@dataclass(frozen=True)
class Work:
    flops: int = 0
    nbytes: int = 0  # read and written

    def __add__(self, other: "Work") -> "Work":
        return Work(self.flops + other.flops, self.nbytes + other.nbytes)


class Limits(NamedTuple):
    """What the device does in a second, in a large matmul and in a large copy."""

    flops: float
    nbytes: float

    def __str__(self) -> str:
        return f"{self.nbytes / 1e9:,.1f} GB/s in a copy, and {self.flops / 1e9:,.0f} GFLOP/s in a matmul"

    def nearest(self, work: Work, seconds: float) -> tuple[str, float]:
        """Which limit holds this work back, and the share of that limit that was reached."""
        for_memory, for_arithmetic = work.nbytes / self.nbytes, work.flops / self.flops  # seconds, at best
        if for_memory >= for_arithmetic:
            return "memory", for_memory / seconds
        return "arithmetic", for_arithmetic / seconds


def measure_limits(where: torch.device, dtype: torch.dtype) -> Limits:
    """The matmul runs at the precision that PyTorch is set to now."""
    flops = machine.matmul_ceiling(where, dtype, precision=torch.get_float32_matmul_precision())
    return Limits(flops, machine.copy_ceiling(where))


def _once(*tensors: Tensor | None) -> Work:
    """Reading or writing each of these once. An argument may stand in for a result of the same size."""
    return Work(nbytes=sum(x.nbytes for x in tensors if x is not None))


def _updating(*tensors: Tensor | None) -> Work:
    """Reading each of these, and writing it back."""
    return _once(*tensors, *tensors)


def _each(flops: int, x: Tensor | None) -> Work:
    """So many operations for each value of x. An exp or a tanh counts as one."""
    return Work(flops=0 if x is None else flops * x.numel())


def _rows(tokens: Tensor, table: Tensor) -> Work:
    """One pass over the tokens' rows of an embedding table."""
    return Work(nbytes=tokens.numel() * table[0].nbytes)


def _encoder_forward(tokens: Tensor, wte: Tensor, wpe: Tensor) -> Work:
    adding = Work(flops=tokens.numel() * wte.shape[1])
    return adding + _rows(tokens, wte) + _once(wpe[: tokens.shape[1]]) + _rows(tokens, wte)


def _lookup_backward(dout: Tensor, tokens: Tensor, dwte: Tensor) -> Work:
    return _each(1, dout) + _once(dout) + _rows(tokens, dwte) + _rows(tokens, dwte)


def _encoder_backward(dout: Tensor, tokens: Tensor, dwte: Tensor, dwpe: Tensor) -> Work:
    return _lookup_backward(dout, tokens, dwte) + _each(1, dout) + _updating(dwpe[: tokens.shape[1]])


def _norm_forward(flops: int, x: Tensor, branch: Tensor | None) -> Work:
    """With a branch, the sum is written too. The weights and the rows' statistics are too small to count."""
    return _each(flops, x) + _each(1, branch) + _once(x, x, branch, branch)


def _norm_backward(flops: int, dout: Tensor, dresidual: Tensor | None, x: Tensor) -> Work:
    return _each(flops, x) + _each(1, dresidual) + _once(dout, dresidual, x, x)


def _matmul_forward(x: Tensor, w: Tensor, b: Tensor | None = None) -> Work:
    """Each value of x is multiplied and added once for each row of w."""
    out = Work(nbytes=x.nbytes // w.shape[1] * len(w))
    return _each(2 * len(w), x) + _once(x, w) + out


def _matmul_backward(dout: Tensor, x: Tensor, w: Tensor, dw: Tensor, db: Tensor | None) -> Work:
    return _each(4 * len(w), x) + _once(dout, x, w, x) + _updating(dw)


def _attention_forward(out: Tensor, inputs: list[Tensor], B: int) -> Work:
    """Two products, each over the half of the T x T scores that is not masked. `out` gives the result's size."""
    T = len(out) // B
    return _each(2 * T, out) + _once(*inputs, out)


def _attention_backward(dout: Tensor, inputs: list[Tensor], B: int) -> Work:
    """Five products: one rebuilds the scores, and there are two for each product of the forward."""
    T = len(dout) // B
    return _each(5 * T, dout) + _once(dout, dout, *inputs, *inputs)


def _repeat_kv_backward(dout: Tensor, NH: int, NKV: int) -> Work:
    """The queries' third of dout needs no work."""
    dkv = dout[:, dout.shape[1] // 3 :]
    return _each(1, dkv) + _once(dkv) + Work(nbytes=dkv.nbytes * NKV // NH)


def _muon(master: Tensor, weights: Tensor | None, grad: Tensor, m: Tensor, shapes: list[tuple[int, ...]]) -> Work:
    """In each of five rounds, a matrix has two products with its long side, and one without."""
    flops = 0
    for shape in shapes:
        short, long = sorted(shape[-2:])
        flops += math.prod(shape[:-2]) * 5 * 2 * (2 * short**2 * long + short**3)
    return Work(flops) + _once(grad, weights) + _updating(master, m)


# Each formula takes the arguments of its kernel in kernels.py or llama.py, in order
_FORMULAS: dict[str, Callable[..., Work]] = {
    "encoder_forward": _encoder_forward,
    "encoder_backward": _encoder_backward,
    "layernorm_forward": lambda x, branch, *_: _norm_forward(7, x, branch),
    "layernorm_backward": lambda dout, dresidual, x, *_: _norm_backward(13, dout, dresidual, x),
    "matmul_forward": _matmul_forward,
    "matmul_backward": _matmul_backward,
    "head": lambda x, wte, _: _matmul_forward(x, wte),
    "attention_forward": lambda qkv, B, _: _attention_forward(qkv.chunk(3, dim=1)[0], [qkv], B),
    "attention_backward": lambda dout, qkv, out, lse, B, _: _attention_backward(dout, [qkv], B),
    "gelu_forward": lambda x: _each(8, x) + _once(x, x),
    "gelu_backward": lambda dout, x, _: _each(19, x) + _once(dout, x, x),
    "classifier": lambda logits, *_: _each(5, logits) + _updating(logits),
    "sum_of_squares": lambda x: _each(2, x) + _once(x),
    "adamw": lambda master, weights, grad, m, v, *_: _each(17, m) + _once(grad, weights) + _updating(master, m, v),
    "muon": _muon,
    "lookup_forward": lambda tokens, wte: _rows(tokens, wte) + _rows(tokens, wte),
    "lookup_backward": _lookup_backward,
    "rmsnorm_forward": lambda x, branch, *_: _norm_forward(4, x, branch),
    "rmsnorm_backward": lambda dout, dresidual, x, *_: _norm_backward(9, dout, dresidual, x),
    "rope_forward": lambda x, *_: _each(3, x) + _once(x, x),
    "rope_backward": lambda dout, *_: _each(3, dout) + _once(dout, dout),
    "grouped_attention_forward": lambda q, k, v, B, *_: _attention_forward(q, [q, k, v], B),
    "grouped_attention_backward": lambda dout, q, k, v, out, lse, B, *_: _attention_backward(dout, [q, k, v], B),
    "repeat_kv_forward": lambda q, k, v, *_: _once(q, k, v) + _once(q, q, q),
    "repeat_kv_backward": _repeat_kv_backward,
    "swiglu_forward": lambda gate, up: _each(3, up) + _once(gate, up, up),
    "swiglu_backward": lambda dout, gate, up: _each(9, up) + _once(dout) + _updating(gate, up),
}


def least_work(name: str, *args: Any, **kwargs: Any) -> Work:
    """Of one call of a shipped kernel. No value is read, so this does not wait for the device."""
    if kwargs:  # puts them in order, and leaves out the keyword-only ones
        args = inspect.signature(getattr(llama, name, None) or getattr(kernels, name)).bind(*args, **kwargs).args
    return _FORMULAS[name](*args)
