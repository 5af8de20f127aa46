"""The last matmul, which fills a buffer with a tile of logits: python -m dev.head"""

from torch import Tensor

from dev.lab import Sizes, Timed, Version, run


def with_a_temporary(x: Tensor, wte: Tensor, logits: Tensor) -> None:
    logits.copy_(x @ wte.T)


VERSIONS = [
    Version({"head": with_a_temporary}, "As on paper: the product is a new tensor, and is then copied.", name="paper"),
    Version("plain", "kernels.py: the library writes straight into the buffer."),
    Version("fused", "For fp32 on a CPU: a strip of the vocabulary at a time, and oneDNN's products where they win."),
]


def timed(s: Sizes) -> Timed:
    rows = min(s.B * s.T, 8192 if s.where.type == "cuda" else 512)  # the default --loss_chunk
    x, wte = s.random(rows, s.config.C), s.random(s.config.Vp, s.config.C)
    logits = x.new_empty(rows, s.config.Vp)
    return {"forward": lambda k: k.head(x, wte, logits)}


if __name__ == "__main__":
    raise SystemExit(run("head", VERSIONS, timed))
