"""GELU, from a dozen passes over memory to one: python -m dev.gelu"""

import torch

from dev import my_gelu
from dev.lab import Sizes, Timed, Version, run

VERSIONS = [
    Version("plain", "kernels.py: every operator is a pass over memory, into a new tensor."),
    Version(
        {"gelu_forward": my_gelu.gelu_forward, "gelu_backward": my_gelu.gelu_backward},
        "my_gelu.py: a sigmoid in place of the tanh, and fewer passes, most of them in place.",
        name="sigmoid",
    ),
    Version("fused", "PyTorch's operator: one pass, and a second for the bias. A CPU's forward keeps the sigmoid."),
    Version("Triton", "Triton: the bias gradient is summed while dx is in registers.", torch.float32),
]


def timed(s: Sizes) -> Timed:
    (x, dout), db = s.random(2, s.B * s.T, 4 * s.config.C), s.random(4 * s.config.C, wide=True)
    return {"forward": lambda k: k.gelu_forward(x), "backward": lambda k: k.gelu_backward(dout, x, db)}


if __name__ == "__main__":
    raise SystemExit(run("gelu", VERSIONS, timed))
