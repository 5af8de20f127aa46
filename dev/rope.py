"""Llama's RoPE on the queries, from a matrix for each position to one pass: python -m dev.rope"""

import torch
from torch import Tensor

from dev.lab import Sizes, Timed, Version, run


def forward_by_matrix(x: Tensor, B: int, hs: int, base: float, start: int = 0) -> Tensor:
    T, wide = len(x) // B, torch.promote_types(x.dtype, torch.float32)
    speed = base ** -(torch.arange(0, hs, 2, dtype=wide, device=x.device) / hs)
    angle = torch.arange(start, start + T, dtype=wide, device=x.device)[:, None] * speed
    cos, sin = angle.cos().diag_embed(), angle.sin().diag_embed()
    rotation = torch.cat([torch.cat([cos, sin], dim=2), torch.cat([-sin, cos], dim=2)], dim=1)  # (T, hs, hs)
    return (x.reshape(B, T, -1, hs).to(wide) @ rotation).reshape(x.shape).to(x.dtype)


VERSIONS = [
    Version(
        {"rope_forward": forward_by_matrix},
        "As on paper: each position has a rotation matrix, which is nearly all zeros.",
        name="paper",
    ),
    Version("plain", "llama.py: four products for each pair, but each call computes the angles again."),
    Version("fused", "The cosines and sines are kept in tables, and the products take three passes."),
    Version("Triton", "Triton: the same tables, and one pass.", torch.float32),
]


def timed(s: Sizes) -> Timed:
    (x, dout), hs, base = s.random(2, s.B * s.T, s.config.C), s.config.C // s.config.NH, 10000.0
    return {
        "forward": lambda k: k.rope_forward(x, s.B, hs, base),
        "backward": lambda k: k.rope_backward(dout, s.B, hs, base),
    }


if __name__ == "__main__":
    raise SystemExit(run("rope", VERSIONS, timed))
