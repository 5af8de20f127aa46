"""Twins of kernels.py for --compile 1 on a CPU, written so that torch.compile makes one C++ loop of each.

On a CPU, torch.compile makes slow code from these ops in kernels.py. GELU's tanh is slower than a sigmoid, and AdamW
needs temporaries as large as the weights that it updates.
"""

import math
from typing import Any

import torch
from torch import Tensor

from llmpy.twins import fused

_SCALE, _CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _gelu_gate(x: Tensor) -> Tensor:
    """(1 + tanh u) / 2, which equals sigmoid(2u)."""
    return torch.sigmoid(_SCALE * (x + _CUBIC * x**3))


@torch.compile(dynamic=True)
def _gelu(x: Tensor) -> Tensor:
    wide = fused.cpu_wide(x)
    return (wide * _gelu_gate(wide)).to(x.dtype)


@torch.compile(dynamic=True)
def _gelu_backward_in_place(dout: Tensor, x: Tensor) -> None:
    x = fused.cpu_wide(x)
    gate = _gelu_gate(x)
    dout *= gate + x * gate * (1 - gate) * _SCALE * (1 + 3 * _CUBIC * x**2)


def gelu_forward(x: Tensor) -> Tensor:
    return _gelu(x)


def gelu_backward(dout: Tensor, x: Tensor, db: Tensor) -> Tensor:
    _gelu_backward_in_place(dout, x)
    db += fused.column_sums(dout, db.dtype)  # not compiled: the loop would then read down the columns, slowly
    return dout


@torch.compile(dynamic=True)
def _adamw_loop(numbers: Tensor, master: Tensor, weights: Tensor | None, grad: Tensor, m: Tensor, v: Tensor) -> None:
    grad_scale, m_rate, v_rate, v_correction, eps, shrink, step_size = numbers.unbind()
    g = grad * grad_scale
    m += m_rate * (g - m)
    v += v_rate * (g * g - v)
    master.copy_(shrink * master - step_size * m / ((v * v_correction).sqrt() + eps))
    if weights is not None:
        weights.copy_(master)


def adamw(
    master: Tensor, weights: Tensor | None, grad: Tensor, m: Tensor, v: Tensor, n_decay: int, **options: Any
) -> None:
    """Clipping, the update and the bf16 copy in one pass. On a CPU, float() of a tensor costs no sync."""
    names = "skip", "t", "divisor", "lr", "beta1", "beta2", "eps", "weight_decay"
    skip, t, divisor, lr, beta1, beta2, eps, weight_decay = (float(options[name]) for name in names)
    for part, decay in (slice(0, n_decay), weight_decay), (slice(n_decay, len(master)), 0):
        if not skip and part.start < part.stop:
            # These go in as one tensor. As Python floats, each new value would compile the loop again
            numbers = [1 / divisor, 1 - beta1, 1 - beta2, 1 / (1 - beta2**t), eps, 1 - lr * decay, lr / (1 - beta1**t)]
            parts: list[Any] = [None if x is None else x[part].detach() for x in (master, weights, grad, m, v)]
            _adamw_loop(master.new_tensor(numbers), *parts)
