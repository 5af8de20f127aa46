"""Llama's SwiGLU, from a pass for each operator to one pass: python -m dev.swiglu"""

import torch

from dev.lab import Sizes, Timed, Version, run

VERSIONS = [
    Version("plain", "llama.py: every operator is a pass over memory, into a new tensor."),
    Version("fused", "PyTorch's operators for SiLU: two passes forward, and four backward."),
    Version("Triton", "Triton: one pass each way. One sigmoid serves both gradients.", torch.float32),
]


def timed(s: Sizes) -> Timed:
    gate, up, dout = s.random(3, s.B * s.T, vars(s.config)["F"])
    return {"forward": lambda k: k.swiglu_forward(gate, up), "backward": lambda k: k.swiglu_backward(dout, gate, up)}


if __name__ == "__main__":
    raise SystemExit(run("swiglu", VERSIONS, timed))
