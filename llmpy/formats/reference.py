"""What transformers computes from a GPT-2's or a Llama's weights. An edited model is exported only if it agrees.

A reader may have edited the four files and llama.py, so this forward pass uses none of their code.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from llmpy.architectures import family, head_name, stock_shapes
from train_gpt2 import Config, Fill


def reference_losses(config: Config, fill: Fill, batch: Tensor) -> Tensor:
    """batch: (B, T + 1). Returns the loss at each position, (B, T), in float64."""
    block, outer_shapes = stock_shapes(config)
    llama = vars(config) if family(config) == "llama" else {}  # Llama's fields. Empty for a GPT-2
    tokens, targets, C = batch[:, :-1], batch[:, 1:], config.C
    T, hs = tokens.shape[1], C // config.NH

    def read(l: int) -> dict[str, Tensor]:
        shapes = block if l < config.L else outer_shapes
        fill(l, w := {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()})
        return w

    def norm(x: Tensor, w: dict[str, Tensor], name: str) -> Tensor:
        if llama:
            return F.rms_norm(x, (C,), w[f"{name}w"], llama["eps"])
        return F.layer_norm(x, (C,), w[f"{name}w"], w[f"{name}b"], 1e-5)

    def linear(x: Tensor, w: dict[str, Tensor], name: str) -> Tensor:
        return F.linear(x, w[f"{name}w"], w.get(f"{name}b"))

    def rotated(x: Tensor) -> Tensor:
        angle = torch.outer(torch.arange(T).double(), llama["rope_base"] ** -(torch.arange(0, hs, 2).double() / hs))
        z = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angle)
        return torch.cat([z.real, z.imag], -1)

    outer = read(config.L)
    x = outer["wte"][tokens] + (0 if llama else outer["wpe"][:T])
    for w in map(read, range(config.L)):
        h = norm(x, w, "ln1")
        parts = [linear(h, w, name) for name in "qkv"] if llama else linear(h, w, "qkv").chunk(3, -1)
        q, k, v = (part.unflatten(2, (-1, hs)).transpose(1, 2) for part in parts)
        q, k = (rotated(q), rotated(k)) if llama else (q, k)
        att = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + linear(att.transpose(1, 2).flatten(2), w, "attproj")
        h = norm(x, w, "ln2")
        if llama:
            h = F.silu(linear(h, w, "gate")) * linear(h, w, "up")
        else:
            h = F.gelu(linear(h, w, "fc"), approximate="tanh")
        x = x + linear(h, w, "fcproj")
    head = outer[head_name(config)][: config.V]
    tiles = zip(norm(x, outer, "lnf").flatten(0, 1).split(512), targets.flatten().split(512))
    return torch.cat([F.cross_entropy(rows @ head.T, y, reduction="none") for rows, y in tiles]).view(targets.shape)
