"""Causal attention, from the whole T x T matrix to tiles: python -m dev.attention"""

import math
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from dev.lab import Sizes, Timed, Version, run

TILE = 128


def _heads(x: Tensor, B: int, NH: int) -> Tensor:
    """(N, C) -> (B, NH, T, hs), in at least fp32"""
    return x.view(B, len(x) // B, NH, -1).transpose(1, 2).to(torch.promote_types(x.dtype, torch.float32)).contiguous()


def _scores(q: Tensor, k: Tensor, i: slice, j: slice) -> Tensor:
    """Of query tile i and key tile j. Only the tile on the diagonal holds any of the future."""
    scores = (q[:, :, i] @ k[:, :, j].mT).div_(math.sqrt(q.shape[3]))
    return scores + torch.full_like(scores[0, 0], -math.inf).triu_(1) if i == j else scores


def tiled_forward(qkv: Tensor, B: int, NH: int) -> tuple[Tensor, Tensor]:
    """Online softmax: keep a running maximum, and when it rises, shrink what has been summed so far to match."""
    q, k, v = _heads(qkv, B, 3 * NH).chunk(3, dim=1)
    out, lse = torch.zeros_like(q), torch.empty_like(q[..., :1])
    tiles = [slice(start, start + TILE) for start in range(0, q.shape[2], TILE)]
    for n, i in enumerate(tiles):
        top, total = torch.full_like(lse[:, :, i], -math.inf), torch.zeros_like(lse[:, :, i])
        for j in tiles[: n + 1]:
            scores = _scores(q, k, i, j)
            higher = torch.maximum(top, scores.amax(3, keepdim=True))
            weights, shrink, top = scores.sub_(higher).exp_(), (top - higher).exp(), higher
            total = total * shrink + weights.sum(3, keepdim=True)
            out[:, :, i].mul_(shrink).add_(weights @ v[:, :, j])
        out[:, :, i] /= total
        lse[:, :, i] = top + total.log()
    return out.transpose(1, 2).reshape(len(qkv), -1).to(qkv.dtype), lse


def tiled_backward(dout: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, B: int, NH: int) -> Tensor:
    """With lse known, each tile's weights can be rebuilt on their own."""
    packed, dout = _heads(qkv, B, 3 * NH), _heads(dout, B, NH)
    dpacked, expected = torch.zeros_like(packed), (dout * _heads(out, B, NH)).sum(3, keepdim=True)
    (q, k, v), (dq, dk, dv) = packed.chunk(3, dim=1), dpacked.chunk(3, dim=1)
    tiles = [slice(start, start + TILE) for start in range(0, q.shape[2], TILE)]
    for n, i in enumerate(tiles):
        for j in tiles[: n + 1]:
            att = _scores(q, k, i, j).sub_(lse[:, :, i]).exp_()
            dscores = (dout[:, :, i] @ v[:, :, j].mT).sub_(expected[:, :, i]).mul_(att).div_(math.sqrt(q.shape[3]))
            dv[:, :, j] += att.mT @ dout[:, :, i]
            dq[:, :, i] += dscores @ k[:, :, j]
            dk[:, :, j] += dscores.mT @ q[:, :, i]
    return dpacked.transpose(1, 2).reshape(qkv.shape).to(qkv.dtype)


VERSIONS = [
    Version("plain", "kernels.py: the whole T x T matrix, half of it computed only to be masked."),
    Version(
        {"attention_forward": tiled_forward, "attention_backward": tiled_backward},
        "Tiles with an online softmax: the future is skipped, and a tile fits in cache.",
        name="tiles",
    ),
    Version("flash (CPU)", "PyTorch's flash operator: the same loops in C++. Its backward is given strips of keys."),
    Version("efficient", "The memory-efficient CUDA operator: tiles stay on the chip.", None),
    Version("flash", "FlashAttention-2: the same, with the work shared out better among warps.", None),
    Version("cuDNN", "cuDNN: uses the asynchronous copies and matmuls of Hopper.", None),
    Version(
        Path(__file__).with_name("triton_attention.py"),
        "The loops of `tiles` as Triton kernels: a tile of scores never leaves the chip.",
        None,
        name="triton",
    ),
]


def timed(s: Sizes) -> Timed:
    NH, qkv, dout = s.config.NH, s.random(s.B * s.T, 3 * s.config.C), s.random(s.B * s.T, s.config.C)
    saved = cache(lambda k: k.attention_forward(qkv, s.B, NH))  # each version's own, made in the warm-up
    return {
        "forward": lambda k: k.attention_forward(qkv, s.B, NH),
        "backward": lambda k: k.attention_backward(dout, qkv, *saved(k), s.B, NH),
    }


if __name__ == "__main__":
    raise SystemExit(run("attention", VERSIONS, timed))
