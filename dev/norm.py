"""sum_of_squares, one chunk's part of the gradient's norm: python -m dev.norm"""

from dev.lab import Sizes, Timed, Version, run

VERSIONS = [
    Version("plain", "kernels.py: the squares are written to a new tensor, and then read again."),
    Version("fused", "PyTorch's norm squares as it sums, so the gradient is read once."),
]


def timed(s: Sizes) -> Timed:
    grad = s.random(12 * s.config.C**2, wide=True)
    return {"sum": lambda k: k.sum_of_squares(grad)}


if __name__ == "__main__":
    raise SystemExit(run("norm", VERSIONS, timed))
