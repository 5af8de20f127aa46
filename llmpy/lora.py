"""--lora: each matrix of a block gets an adapter, and only the adapters are trained. Chapter 40 has the maths.

The step is the usual one. The store's chunks hold the adapters, so the gradients, the all-reduce, ZeRO and AdamW see
nothing else. The frozen weights lie beside the chunks, and the two matmul kernels use both.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dist import Ranks
from kernels import Kernels
from llmpy.architectures import tables
from llmpy.twins import fused
from train_gpt2 import Chunk, Config, Fill, Layout, Shapes, Store, Tensors

OPS = {"matmul", "encoder", "lookup"}  # the ops that `with_adapters` changes


@dataclass
class Adapted:
    """Stands for the matrix `frozen + up @ down`. It is no tensor, so code that would miss the adapter fails."""

    frozen: Any  # (out, in). None among the gradients
    down: Tensor  # (rank, in)
    up: Tensor  # (out, rank)

    def merged(self) -> Tensor:
        return torch.addmm(self.frozen.to(self.up), self.up, self.down)


def adapter_shapes(table: Shapes, rank: int) -> Shapes:
    found: Shapes = {}
    for name, shape in table.items():
        if len(shape) == 2:
            found |= {f"{name}.down": (rank, shape[1]), f"{name}.up": (shape[0], rank)}
    return found


def count_trained(config: Config, rank: int) -> int:
    return sum(math.prod(shape) for table in tables(config)[:-1] for shape in adapter_shapes(table, rank).values())


def chunk_layouts(config: Config, ranks: Ranks, rank: int) -> list[Layout]:
    """The outer chunk has no adapter. It holds only padding, so that no kernel or collective gets an empty tensor."""
    shapes = [adapter_shapes(table, rank) for table in tables(config)[:-1]] + [{"padding": (1,)}]
    layouts = [Layout(table, ranks.rank, ranks.world, ranks.zero) for table in shapes]
    layouts[-1].shapes = {}
    return layouts


def _joined(frozen: dict[str, Any], adapters: dict[str, Tensor]) -> dict[str, Any]:
    names = [name for name in frozen if f"{name}.up" in adapters]
    return frozen | {name: Adapted(frozen[name], adapters[f"{name}.down"], adapters[f"{name}.up"]) for name in names}


@dataclass
class AdaptedChunk(Chunk):
    frozen: Any = None  # the frozen weights by name, in the dtype that the model computes in
    discarded: Any = None  # by name, where a kernel may add a frozen weight's gradient. None for a matrix

    @property
    def w(self) -> Tensors:
        return Tensors(**_joined(self.frozen, vars(super().w)))

    @property
    def dw(self) -> Tensors:
        return Tensors(**_joined(self.discarded, vars(super().dw)))

    def merged(self, adapters: dict[str, Tensor]) -> dict[str, Tensor]:
        """The weights of an ordinary model, on the CPU."""
        joined = _joined(self.frozen, adapters)
        return {name: x.merged() if isinstance(x, Adapted) else x.cpu() for name, x in joined.items()}


class LoraStore(Store):
    def __init__(self, config: Config, ranks: Ranks, dtype: torch.dtype, k: Kernels, rank: int, seed: int) -> None:
        super().__init__(chunk_layouts(config, ranks, rank), ranks.device, dtype, k, training=True)
        self._seed, self._frozen_layouts = seed, [Layout(table) for table in tables(config)]
        self._frozen = [self.zeros(layout.size, dtype) for layout in self._frozen_layouts]
        # A norm's backward always sums a gradient. All the blocks add theirs to the same vectors, which nothing reads
        vectors = {entry for layout in self._frozen_layouts for entry in layout.shapes.items() if len(entry[1]) < 2}
        unread = {(name, shape): self.zeros(math.prod(shape), self.wide).view(shape) for name, shape in vectors}
        for l, layout in enumerate(self._frozen_layouts):
            chunk = self.chunks[l]
            beside = layout.views(self._frozen[l]), {x: unread.get((x, shape)) for x, shape in layout.shapes.items()}
            self.chunks[l] = AdaptedChunk(chunk.layout, chunk.weights, None, chunk.master, chunk.m, chunk.v, *beside)

    def load(self, **fills: Fill | None) -> None:
        """`master` gives the frozen weights. A resumed run, which has moments, gets its adapters from there too."""
        master, resumed = fills.get("master"), bool(fills.get("m"))
        super().load(**fills | {"master": master and partial(self._fill_both, master, resumed)})

    def _fill_both(self, master: Fill, resumed: bool, l: int, adapters: dict[str, Tensor]) -> None:
        generator = torch.Generator().manual_seed(hash((self._seed, l)) % 2**63)
        for name, tensor in adapters.items():
            if name.endswith(".down"):  # as in peft. `up` stays zero, so training starts from the frozen model
                bound = 1 / math.sqrt(tensor.shape[1])
                tensor.uniform_(-bound, bound, generator=generator)
        values = torch.zeros(self._frozen_layouts[l].size, dtype=self.wide)
        master(l, self._frozen_layouts[l].views(values) | (adapters if resumed else {}))
        self._frozen[l].copy_(values)


def _matmul_forward(usual: Callable[..., Tensor], x: Tensor, w: Tensor | Adapted, b: Tensor | None) -> Tensor:
    if not isinstance(w, Adapted):
        return usual(x, w, b)
    return usual(x, w.frozen, b).addmm_(x @ w.down.T, w.up.T)


def _matmul_backward(usual: Callable[..., Tensor], dout: Tensor, x: Tensor, w: Any, dw: Any, db: object) -> Tensor:
    """The large product dout.T @ x is never computed. The head is a frozen matrix that has no adapter."""
    if not isinstance(w, Adapted):
        return fused.input_gradient(dout, w)
    dthin = usual(dout, x @ w.down.T, w.up, dw.up, None)
    dx = usual(dthin, x, w.down, dw.down, None)
    if fused.suits_onednn(dout, w.frozen):
        return dx.add_(fused.input_gradient(dout, w.frozen))
    return dx.addmm_(dout, w.frozen)


def with_adapters(k: Any) -> Kernels:
    """The kernels of twins.choose, made to take the weights of a LoraStore."""
    found: dict[str, Any] = {name: lambda *_: None for name in vars(k).keys() & {"encoder_backward", "lookup_backward"}}
    found["matmul_forward"] = partial(_matmul_forward, k.matmul_forward)
    found["matmul_backward"] = partial(_matmul_backward, k.matmul_backward)
    return k.replace(**found, stands_for=k.stands_for | {name: (found[name], k.stands_for[name][1]) for name in found})
