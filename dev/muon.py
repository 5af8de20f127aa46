"""Muon on one block's matrices, from an SVD to batches of matmuls: python -m dev.muon"""

import math
from typing import Any

import torch
from torch import Tensor

from dev.lab import Sizes, Timed, Version, run


def by_svd(
    master: Tensor, weights: Tensor | None, grad: Tensor, m: Tensor, shapes: list[tuple[int, ...]], **o: Any
) -> None:
    """The iteration changes only the singular values. So applying its five rounds to those gives the same update."""
    if o["skip"]:  # on a GPU this `if` is a sync, which is why kernels.py does not have it
        return
    g = grad / o["divisor"]
    m.lerp_(g, 1 - o["beta"])
    ahead, sizes = g.lerp(m, o["beta"]), [math.prod(shape) for shape in shapes]
    for shape, w, direction in zip(shapes, master.split(sizes), ahead.split(sizes)):
        u, s, vt = torch.linalg.svd(direction.view(shape), full_matrices=False)
        s = s / s.norm(dim=-1, keepdim=True).clamp(min=1e-7)
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        scale = math.sqrt(max(1, shape[-2] / shape[-1]))
        w -= o["lr"] * (scale * (u @ s.diag_embed() @ vt).flatten() + o["weight_decay"] * w)
    if weights is not None:
        weights.copy_(master)


VERSIONS = [
    Version({"muon": by_svd}, "An SVD of each matrix, and then the five rounds on its singular values.", name="svd"),
    Version("plain", "kernels.py: three matmuls in each round and no SVD, always in fp32."),
    Version(  # checked in the timed dtype, since that decides whether a GPU iterates in bf16
        "fused",
        "Matrices of one shape form a batch. A CPU does fewer FLOPs than are counted; a GPU can use bf16.",
        None,
    ),
]


def timed(s: Sizes) -> Timed:
    C = s.config.C
    shapes = [(3, C, C), (C, C), (4 * C, C), (C, 4 * C)]
    master, grad, m = s.random(3, 12 * C**2, wide=True)
    weights = master.to(s.dtype) if s.dtype != master.dtype else None
    one, zero = torch.ones((), device=s.where), torch.zeros((), device=s.where)
    options = {"divisor": one, "skip": zero, "lr": 1e-6, "beta": 0.95, "weight_decay": 0.1}
    return {"update": lambda k: k.muon(master, weights, grad, m, shapes, **options)}


if __name__ == "__main__":
    raise SystemExit(run("muon", VERSIONS, timed))
