"""For dev.gradcheck: runs a real step of a small model, in float64 on the CPU, and watches each kernel call.

It assumes nothing about which kernels exist or what arguments they take, so it works for an edited model too.
"""

import copy
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import train_gpt2
from kernels import Kernels
from llmpy.architectures import functions_of, seeded
from llmpy.twins import TOLERANCE
from train_gpt2 import Config, Stored


def watched(k: Kernels, watch: Callable[..., Any]) -> Kernels:
    """A copy of k in which each call becomes watch(its name, the function, its arguments)."""
    return k.replace(**{name: partial(watch, name, function) for name, function in functions_of(k).items()})


def copied(x: Any) -> Any:
    """A copy that keeps the tensor's strides, since a kernel may handle those wrongly."""
    if not isinstance(x, Tensor):
        return x
    return x.clone() if 0 in x.stride() else x.new_empty_strided(x.shape, x.stride()).copy_(x)


def as_tuple(result: Any) -> tuple[Any, ...]:
    return () if result is None else tuple(result) if isinstance(result, tuple | list) else (result,)


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        names = [p.name for p in inspect.signature(function).parameters.values() if p.kind < p.VAR_POSITIONAL]
    except (ValueError, TypeError):  # one of PyTorch's own
        names = []
    return (names + [f"argument {i + 1}" for i in range(len(names), count)])[:count]


class Probe:
    def __init__(self, config: Config, B: int, T: int, loss_chunk: int, stored: Stored | None = None) -> None:
        generator = torch.Generator().manual_seed(0)

        def fill(l: int, w: dict[str, Tensor]) -> None:
            """A fresh model's zeros, ones and tiny activations would hide many faults."""
            config.arch.initialize(config, 0, l, w)
            for tensor in w.values():
                scale = tensor.shape[-1] ** -0.5 if tensor.dim() > 1 else 0.2
                tensor += scale * torch.randn(tensor.shape, generator=generator)

        self.model = train_gpt2.new_model(
            config, dtype=torch.float64, loss_chunk=loss_chunk, stored=stored or Stored(fill)
        )
        self.batch = torch.randint(config.V, (B, T + 1), generator=generator)

    def gradient(self, times: int = 1, **changes: Any) -> dict[tuple[int, str], Tensor]:
        """The gradient of each (table, name), from a copy of the model with these fields changed."""
        store = self.model.store
        store.zero_gradients()
        for _ in range(times):
            self.forward_backward(**changes)
        tables = [vars(store.fetch(l, "backward").dw) for l in range(len(store.layouts))]
        return {(l, name): tensor.clone() for l, table in enumerate(tables) for name, tensor in table.items()}

    def forward_backward(self, reduce: bool = False, **changes: Any) -> Tensor:
        """Returns the summed loss."""
        with self.same_random_numbers():
            return train_gpt2.forward_backward(replace(self.model, **changes), self.batch, reduce)[0]

    def same_random_numbers(self) -> AbstractContextManager[None]:
        """An op that uses random numbers gets the same numbers in each pass."""
        return seeded(self.model.t.device)

    def uses_random_numbers(self) -> bool:
        with self.same_random_numbers():
            before = torch.get_rng_state()
            train_gpt2.forward_backward(self.model, self.batch)
            return not torch.equal(before, torch.get_rng_state())

    def corrupted_by(self, recompute: int) -> str | None:
        """What goes wrong under this level of recomputation, if anything does."""
        tolerance, expected = TOLERANCE[self.model.store.dtype], self.gradient(recompute=0)
        floor = tolerance * max(x.norm() for x in expected.values())  # some gradients are only rounding
        try:
            gradient = self.gradient(recompute=recompute)
        except AttributeError as error:  # the block does not have an activation that is dropped or used
            return f"fails ({error})"
        for (l, name), found in gradient.items():
            if (found - expected[l, name]).norm() > tolerance * max(expected[l, name].norm(), floor):
                return f"changes the gradient of {name}"
        return None

    def sent_too_early(self) -> str | None:
        """A weight whose gradient is incomplete when its chunk's all-reduce starts, if there is one."""
        store, ranks, sent = self.model.store, copy.copy(self.model.ranks), dict[int, Tensor]()
        vars(ranks)["reduce"] = lambda grad: sent.update({grad.data_ptr(): grad.clone()})
        store.zero_gradients()
        self.forward_backward(reduce=True, ranks=ranks)
        for l, layout in enumerate(store.layouts):
            grad = store.fetch(l, "backward").grad
            assert grad is not None
            late = (grad - sent.get(grad.data_ptr(), 0)).nan_to_num()
            if names := [name for name, x in layout.views(late).items() if x.any()]:
                return names[0]
        return None
