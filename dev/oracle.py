"""GPT-2 as PyTorch users write it: modules, SDPA and autograd. It shares no code with the trainer.

The tests hold our gradients to it, and the benchmarks time it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def activation(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


class Block(nn.Module):
    def __init__(self, NH: int, C: int) -> None:
        super().__init__()
        self.NH = NH
        self.ln1, self.qkv, self.attproj = nn.LayerNorm(C), nn.Linear(C, 3 * C), nn.Linear(C, C)
        self.ln2, self.fc, self.fcproj = nn.LayerNorm(C), nn.Linear(C, 4 * C), nn.Linear(4 * C, C)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (t.unflatten(2, (self.NH, -1)).transpose(1, 2) for t in self.qkv(self.ln1(x)).chunk(3, dim=2))
        x = x + self.attproj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.fcproj(activation(self.fc(self.ln2(x))))


class GPT2(nn.Module):
    def __init__(self, L: int, NH: int, C: int, V: int, maxT: int = 1024) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(V, C), nn.Embedding(maxT, C)
        self.blocks = nn.ModuleList(Block(NH, C) for _ in range(L))
        self.lnf = nn.LayerNorm(C)
        for p in self.parameters():
            if p.dim() == 2:
                nn.init.normal_(p, std=0.02)

    def logits(self, tokens: Tensor) -> Tensor:
        x = self.wte(tokens) + self.wpe.weight[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return F.linear(self.lnf(x), self.wte.weight)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(tokens).flatten(0, 1), targets.flatten())

    def by_llmc_name(self) -> dict[tuple[int, str], Any]:
        """Parameters keyed by (chunk, llm.c's name); the chunk after the last block holds the embeddings."""
        L = len(self.blocks)
        found: dict[tuple[int, str], Any] = {(L, "wte"): self.wte.weight, (L, "wpe"): self.wpe.weight}
        found |= {(L, "lnfw"): self.lnf.weight, (L, "lnfb"): self.lnf.bias}
        for l, block in enumerate(self.blocks):
            for name, module in block.named_children():
                found |= {(l, name + "w"): module.weight, (l, name + "b"): module.bias}
        return found


def adamw(model: nn.Module, lr: float, weight_decay: float, **options: Any) -> torch.optim.AdamW:
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95), eps=1e-8, **options)
