"""The encoder, from a loop to a scatter: python -m dev.encoder

The last pass asks for sums "in a fixed order", as ranks do whose results must agree to the last bit.
"""

import torch
from torch import Tensor

from dev.lab import Sizes, Timed, Version, run
from dist import fixed_order
from kernels import Kernels


def forward_by_token(tokens: Tensor, wte: Tensor, wpe: Tensor) -> Tensor:
    return torch.stack([wte[token] + wpe[t] for row in tokens.tolist() for t, token in enumerate(row)])


def backward_by_token(dout: Tensor, tokens: Tensor, dwte: Tensor, dwpe: Tensor) -> None:
    for i, token in enumerate(tokens.flatten().tolist()):
        dwte[token] += dout[i]
        dwpe[i % tokens.shape[1]] += dout[i]


def backward_by_sorting(dout: Tensor, tokens: Tensor, dwte: Tensor, dwpe: Tensor) -> None:
    (B, T), dout = tokens.shape, dout.to(dwte.dtype)
    ordered, order = tokens.flatten().sort()
    distinct, counts = ordered.unique_consecutive(return_counts=True)  # its size depends on the data: a sync on a GPU
    dwte[distinct] += torch.segment_reduce(dout[order], "sum", lengths=counts)
    dwpe[:T] += dout.view(B, T, -1).sum(0)


VERSIONS = [
    Version(
        {"encoder_forward": forward_by_token, "encoder_backward": backward_by_token},
        "A Python loop over tokens.",
        name="loop",
    ),
    Version({"encoder_backward": backward_by_sorting}, "Backward, equal tokens are summed first.", name="sorted"),
    Version("plain", "kernels.py: one scatter-add, with no temporaries and no sync. A CPU trains with this."),
    Version("fused", "For a GPU, which is slow at a fixed order: it sorts first. On a CPU that only costs time."),
]


def timed(s: Sizes) -> Timed:
    C, tokens = s.config.C, s.tokens(s.B, s.T)
    wte, wpe, dout = s.random(s.config.Vp, C), s.random(s.T, C), s.random(s.B * s.T, C)
    dwte, dwpe = s.random(s.config.Vp, C, wide=True), s.random(s.T, C, wide=True)

    def backward(k: Kernels) -> None:
        k.encoder_backward(dout, tokens, dwte, dwpe)

    def backward_in_fixed_order(k: Kernels) -> None:
        with fixed_order():
            backward(k)

    return {
        "forward": lambda k: k.encoder_forward(tokens, wte, wpe),
        "backward": backward,
        "backward, in a fixed order": backward_in_fixed_order,
    }


if __name__ == "__main__":
    raise SystemExit(run("encoder", VERSIONS, timed))
