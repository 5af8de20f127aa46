"""Softmax, cross-entropy and their gradient on a tile of logits: python -m dev.classifier"""

import torch
from torch import Tensor

from dev.lab import Sizes, Timed, Version, run


def textbook(logits: Tensor, targets: Tensor, V: int) -> tuple[Tensor, Tensor]:
    real = logits[:, :V].to(torch.promote_types(logits.dtype, torch.float32))
    one_hot = torch.zeros_like(real).scatter_(1, targets[:, None], 1)
    losses, hits = -(one_hot * real.log_softmax(1)).sum(1), real.argmax(1) == targets
    logits.copy_(torch.nn.functional.pad(real.softmax(1) - one_hot, (0, logits.shape[1] - V)))
    return losses, hits


VERSIONS = [
    Version(
        {"classifier": textbook}, "As on paper: a one-hot matrix, and the softmax once for each use.", name="paper"
    ),
    Version("plain", "kernels.py: the target is indexed, and one exp serves the loss and the gradient."),
    Version("fused", "PyTorch's softmax in place, and the argmax in two levels so that it vectorises."),
    Version("Triton", "Triton: a running maximum and sum in one pass, the gradient in a second.", torch.float32),
]


def timed(s: Sizes) -> Timed:
    rows = min(s.B * s.T, 8192 if s.where.type == "cuda" else 256)
    logits, targets = s.random(rows, s.config.Vp), s.tokens(rows)
    return {"both": lambda k: k.classifier(logits, targets, s.config.V)}


if __name__ == "__main__":
    raise SystemExit(run("classifier", VERSIONS, timed))
