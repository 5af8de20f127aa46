"""A kernel file to copy and change. It may define any of the functions of kernels.py; helpers' names start with _.

    python -m dev.gelu dev/my_gelu.py                  checks it and times it
    python train_gpt2.py --kernels dev/my_gelu.py      trains with it

This one uses (1 + tanh u) / 2 = sigmoid(2u).
"""

import math

import torch
from torch import Tensor

_A = 2 * math.sqrt(2 / math.pi)  # 2u = x (A + B x²)
_B = _A * 0.044715


def _gate(x: Tensor) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return (x * x).mul_(_B).add_(_A).mul_(x).sigmoid_()


def gelu_forward(x: Tensor) -> Tensor:
    return _gate(x).mul_(x).to(x.dtype)


def gelu_backward(dout: Tensor, x: Tensor, db: Tensor) -> Tensor:
    gate = _gate(x)
    slope = x.to(gate.dtype).square().mul_(3 * _B).add_(_A).mul_(x)
    dx = slope.addcmul_(slope, gate, value=-1).add_(1).mul_(gate).mul_(dout)  # gate (1 + x 2u' (1 - gate))
    db += dx.sum(0)
    return dx.to(x.dtype)
