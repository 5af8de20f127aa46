"""LayerNorm with its residual add, from a row at a time to one pass: python -m dev.layernorm"""

import torch
from torch import Tensor

import kernels
from dev.lab import Sizes, Timed, Version, run


def forward_by_row(x: Tensor, branch: Tensor | None, w: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    branches = [None] * len(x) if branch is None else branch.split(1)
    rows = [kernels.layernorm_forward(row, extra, w, b) for row, extra in zip(x.split(1), branches)]
    return tuple(map(torch.cat, zip(*rows)))


def forward_in_place(x: Tensor, branch: Tensor | None, w: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    x = x if branch is None else x + branch
    mean = x.mean(1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    out = x - mean
    rstd = (torch.linalg.vector_norm(out, dim=1, keepdim=True) ** 2 / len(w) + kernels.LAYERNORM_EPS).rsqrt()
    return torch.addcmul(b, out.mul_(rstd), w, out=out).to(x.dtype), x, mean, rstd


VERSIONS = [
    Version(
        {"layernorm_forward": forward_by_row},
        "The forward a row at a time, as in C: Python's calls are the cost.",
        name="rows",
    ),
    Version("plain", "kernels.py: all rows in each call, but each call makes a new tensor."),
    Version(
        {"layernorm_forward": forward_in_place},
        "The forward reuses one buffer, and squares as it sums.",
        name="in-place",
    ),
    Version("fused", "PyTorch's operator reads each row once; the residual adds are still passes of their own."),
    Version("Triton", "Triton: the residual adds and the sums for dw and db join that one pass.", torch.float32),
]


def timed(s: Sizes) -> Timed:
    C = s.config.C
    (x, branch, dout), (w, b), (dw, db) = s.random(3, s.B * s.T, C), s.random(2, C), s.random(2, C, wide=True)
    _, _, mean, rstd = kernels.layernorm_forward(x, None, w, b)
    return {
        "forward": lambda k: k.layernorm_forward(x, branch, w, b),
        "backward": lambda k: k.layernorm_backward(dout, branch, x, mean, rstd, w, dw, db),
    }


if __name__ == "__main__":
    raise SystemExit(run("layernorm", VERSIONS, timed))
