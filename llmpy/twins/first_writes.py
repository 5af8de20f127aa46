"""Saves a CPU from filling gradients with zeros: the first matmul writes its result instead of adding it.

The store marks each such matrix `_unwritten`, and the matmul twins in fused.py look for that mark. This is right only
for the shipped step, so it is off outside `writing_first`. docs/speed.md gives the gain.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from llmpy.twins import fused
from train_gpt2 import Chunk, Model, Store, Use


class FirstWriteStore(Store):
    """For a step that is not edited."""

    writes_first = False

    def fetch(self, l: int, use: Use) -> Chunk:
        chunk = self.chunks[l]
        if self.writes_first and use == "backward" and chunk.grad is None and l < self.L:
            chunk.grad = torch.empty(chunk.layout.size, dtype=self.wide)
            _mark_unwritten(chunk, [name for name, shape in chunk.layout.shapes.items() if len(shape) == 2])
        return super().fetch(l, use)

    def zero_gradients(self) -> None:
        *blocks, outer = self.chunks.values()
        if not self.writes_first or outer.grad is None:
            return super().zero_gradients()
        for chunk in blocks:
            chunk.grad = None
        head = "headw" if "headw" in outer.layout.shapes else "wte"
        _mark_unwritten(outer, [head])  # the head's backward comes before the embedding's


def _mark_unwritten(chunk: Chunk, matrices: list[str]) -> None:
    """Marks the gradients of these matrices, and zeroes the rest of the chunk's gradient."""
    assert chunk.grad is not None
    chunk.grad[chunk.layout.used :].zero_()
    for name, dw in vars(chunk.dw).items():
        if name in matrices:
            vars(dw)["_unwritten"] = True
        else:
            dw.zero_()


@contextmanager
def writing_first(model: Model, batches: Sequence[object] = ()) -> Iterator[None]:
    """Around one whole call of train_step. Give its batches if they may have masks."""
    skips_head = any(isinstance(batch, tuple) and not batch[1].any() for batch in batches)
    our_twin = model.k.matmul_backward in (fused.matmul_backward, fused.tiled_matmul_backward)
    if not (isinstance(store := model.store, FirstWriteStore) and our_twin) or skips_head:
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
