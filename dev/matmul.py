"""The MLP's first matmul, from a loop over rows to one call of the BLAS library: python -m dev.matmul"""

import torch
from torch import Tensor

from dev.lab import Sizes, Timed, Version, run

TILE = 128


def forward_by_row(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return torch.stack([w @ row + b for row in x])


def forward_by_tile(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return torch.cat([torch.addmm(b, rows, w.T) for rows in x.split(TILE)])


def backward_with_a_temporary(dout: Tensor, x: Tensor, w: Tensor, dw: Tensor, db: Tensor | None) -> Tensor:
    if db is not None:
        db += dout.sum(0, dtype=db.dtype)
    dw += dout.T @ x
    return dout @ w


VERSIONS = [
    Version({"matmul_forward": forward_by_row}, "A row at a time: all of w is read again for each.", name="rows"),
    Version({"matmul_forward": forward_by_tile}, f"{TILE} rows at a time share each reading of w.", name="tiles"),
    Version(
        {"matmul_backward": backward_with_a_temporary},
        "The backward as on paper: dout.T @ x is made, rounded to the dtype of x, and then added.",
        name="paper",
    ),
    Version("plain", "kernels.py: the library makes its own tiles. Except in bf16, it adds straight into dw."),
    Version("fused", "On a CPU, oneDNN's products where they win. On a GPU, bf16 products added into the fp32 dw."),
    Version("Triton", "The same products, and Triton sums the bias gradient.", None),
    Version("tiled", "For bf16 on a CPU: dout.T @ x a tile at a time, each added to dw from the cache.", None),
]


def timed(s: Sizes) -> Timed:
    N, C = s.B * s.T, s.config.C
    x, w, b, dout = s.random(N, C), s.random(4 * C, C), s.random(4 * C), s.random(N, 4 * C)
    dw, db = s.random(4 * C, C, wide=True), s.random(4 * C, wide=True)
    return {"forward": lambda k: k.matmul_forward(x, w, b), "backward": lambda k: k.matmul_backward(dout, x, w, dw, db)}


if __name__ == "__main__":
    raise SystemExit(run("matmul", VERSIONS, timed))
