"""AdamW on one chunk, from a pass for each operator to a single pass: python -m dev.adamw"""

from typing import Any

import torch
from torch import Tensor

from dev.lab import Sizes, Timed, Version, run


def in_place(
    master: Tensor, weights: Tensor | None, grad: Tensor, m: Tensor, v: Tensor, n_decay: int, **o: Any
) -> None:
    if o["skip"]:  # on a GPU this `if` is a sync, which is why kernels.py does not have it
        return
    t, g = o["t"].item(), grad.div_(o["divisor"])
    m.lerp_(g, 1 - o["beta1"])
    v.mul_(o["beta2"]).addcmul_(g, g, value=1 - o["beta2"])
    denominator = torch.div(v, 1 - o["beta2"] ** t, out=g).sqrt_().add_(o["eps"])
    master[:n_decay] *= 1 - o["lr"] * o["weight_decay"]
    master.addcdiv_(m, denominator, value=-o["lr"] / (1 - o["beta1"] ** t))
    if weights is not None:
        weights.copy_(master)


VERSIONS = [
    Version("plain", "kernels.py: some twenty passes, each into a new tensor."),
    Version(
        {"adamw": in_place}, "In place, as torch.optim's loop does it: nine passes and no allocation.", name="in-place"
    ),
    Version("fused", "PyTorch's fused operator: one pass, in tiles that stay in the cache; one more for bf16."),
    Version("Triton", "Triton: the division and the bf16 copy join the pass.", torch.float32),
]


def timed(s: Sizes) -> Timed:
    n = 12 * s.config.C**2
    master, grad, m, v = s.random(4, n, wide=True).abs_()
    weights = master.to(s.dtype) if s.dtype != master.dtype else None
    one, zero = torch.ones((), device=s.where), torch.zeros((), device=s.where)
    options = {"t": one, "divisor": one, "skip": zero, "lr": 1e-6, "beta1": 0.9, "beta2": 0.95, "eps": 1e-8}
    return {"update": lambda k: k.adamw(master, weights, grad, m, v, n, weight_decay=0.1, **options)}


if __name__ == "__main__":
    raise SystemExit(run("adamw", VERSIONS, timed))
