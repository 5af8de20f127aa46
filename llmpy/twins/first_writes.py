"""Saves a CPU from filling gradients with zeros: the first matmul writes its result instead of adding it.

The store marks each such matrix `_unwritten`, and the matmul twins in fused.py look for that mark. This is right only
for the shipped step, so it is off outside `writing_first`. docs/speed.md gives the gain.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from llmpy.twins import fused
from train_gpt2 import Chunk, Model, Store, Use


class FirstWriteStore(Store):
    """For a step that is not edited."""

    writes_first = False

    def fetch(self, l: int, use: Use) -> Chunk:
        chunk = self.chunks[l]
        if self.writes_first and use == "backward" and chunk.grad is None and l < self.L:
            chunk.grad = torch.empty(chunk.layout.size, dtype=self.wide)
            dw = chunk.dw
            _mark_unwritten(chunk.grad, dw.qkvw, dw.attprojw, dw.fcw, dw.fcprojw)
        return super().fetch(l, use)

    def zero_gradients(self) -> None:
        *blocks, outer = self.chunks.values()
        if not self.writes_first or outer.grad is None:
            return super().zero_gradients()
        for chunk in blocks:
            chunk.grad = None
        _mark_unwritten(outer.grad, outer.dw.wte)  # the head's backward comes before the embedding's


def _mark_unwritten(grad: Tensor, *matrices: Tensor) -> None:
    """Marks the matrices, which lie at the start of `grad`, and zeroes the rest."""
    for dw in matrices:
        vars(dw)["_unwritten"] = True
    grad[sum(dw.numel() for dw in matrices) :].zero_()


@contextmanager
def writing_first(model: Model) -> Iterator[None]:
    """Around one whole call of train_step."""
    our_twin = model.k.matmul_backward in (fused.matmul_backward, fused.tiled_matmul_backward)
    if not (isinstance(store := model.store, FirstWriteStore) and our_twin):
        yield
        return
    store.writes_first = True
    try:
        yield
    finally:
        store.writes_first = False
        for chunk in store.chunks.values():
            for dw in vars(chunk.dw).values():
                if vars(dw).pop("_unwritten", False):  # the step was cut short
                    dw.zero_()
