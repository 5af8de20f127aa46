"""Llama's RMSNorm with its residual add, from a pass for each operator to one pass: python -m dev.rmsnorm"""

import torch

from dev.lab import Sizes, Timed, Version, run
from llmpy.architectures import llama

VERSIONS = [
    Version("plain", "llama.py: every operator is a pass over memory, into a new tensor."),
    Version("fused", "PyTorch's operators: one squares as it sums, and most of the others work in place."),
    Version("Triton", "Triton: a row is read once. The residual adds and the sum for dw join it.", torch.float32),
]


def timed(s: Sizes) -> Timed:
    C, eps = s.config.C, 1e-5
    (x, branch, dout), w, dw = s.random(3, s.B * s.T, C), s.random(C), s.random(C, wide=True)
    _, _, rrms = llama.rmsnorm_forward(x, None, w, eps)
    return {
        "forward": lambda k: k.rmsnorm_forward(x, branch, w, eps),
        "backward": lambda k: k.rmsnorm_backward(dout, branch, x, rrms, w, dw),
    }


if __name__ == "__main__":
    raise SystemExit(run("rmsnorm", VERSIONS, timed))
