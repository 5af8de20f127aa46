"""Runs a real step of a small model with random weights, and watches each kernel call.

It assumes nothing about which kernels exist or what arguments they take, so it works for an edited model too.
"""

import copy
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

import train_gpt2
from dist import Device, Ranks, UserError
from kernels import Kernels
from llmpy.architectures import Edits, RngUse, default_kernels, functions_of, op_of, seeded
from llmpy.twins.cases import TOLERANCE, disagreement, tolerance_for
from train_gpt2 import Config, Stored

SMALL_VOCABULARY = 257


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
    def __init__(
        self,
        config: Config,
        k: Kernels,
        device: Device,
        dtype: torch.dtype,
        B: int,
        T: int,
        loss_chunk: int = 0,
        optimizer: str = "adamw",
        stored: Stored | None = None,
    ) -> None:
        generator = torch.Generator().manual_seed(0)

        def fill(l: int, w: dict[str, Tensor]) -> None:
            """A fresh model's zeros, ones and tiny activations would hide many faults."""
            config.arch.initialize(config, 0, l, w)
            for tensor in w.values():
                scale = tensor.shape[-1] ** -0.5 if tensor.dim() > 1 else 0.2
                tensor += scale * torch.randn(tensor.shape, generator=generator)

        ranks = Ranks(replace(device, moves=None), alone=True)
        self.model = train_gpt2.new_model(
            config,
            0,
            ranks,
            dtype=dtype,
            loss_chunk=loss_chunk,
            optimizer=optimizer,
            k=k,
            stored=stored or Stored(fill),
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

    def same_random_numbers(self) -> AbstractContextManager[RngUse]:
        """An op that uses random numbers gets the same numbers in each pass."""
        return seeded(self.model.t.device)

    def compare(self, others: dict[str, Callable[..., Any]]) -> tuple[dict[str, str], set[str]]:
        """Runs each of `others` on the same inputs as its kernel. Returns which differ, and which change dout."""
        problems: dict[str, str] = {}
        overwrite: set[str] = set()
        own_lse: dict[int, tuple[object, object]] = {}  # by id of our lse; the other kernel's may have another form

        def watch(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if name not in others or name in problems:
                return function(*args, **kwargs)
            their_args = [own_lse[id(x)][1] if id(x) in own_lse else copied(x) for x in args]
            their_kwargs = {key: copied(x) for key, x in kwargs.items()}
            with torch.random.fork_rng([self.model.t.device] if self.model.t.is_cuda else []):  # same random numbers
                try:
                    theirs = as_tuple(others[name](*their_args, **their_kwargs))
                except Exception as error:  # whatever a kernel raises, from a typo to a compiler's refusal
                    problems[name] = f"{name} raises {type(error).__name__}: {str(error).strip()[:600]}"
            ours = as_tuple(result := function(*args, **kwargs))
            if name in problems:
                return result
            has_both = op_of(name) + "_backward" in others
            if name.endswith("attention_forward") and has_both and len(ours) == len(theirs) == 2:
                own_lse[id(ours[1])], ours = (ours[1], theirs[1]), ours[:1]
            names = argument_names(function, len(args))
            pairs = {f"result {i}": pair for i, pair in enumerate(zip_longest(ours, theirs), 1)}
            pairs |= {
                f"{key}, afterwards,": (x, y) for key, x, y in zip(names, args, their_args) if id(x) not in own_lse
            }
            pairs |= {f"{key}, afterwards,": (x, their_kwargs[key]) for key, x in kwargs.items()}
            if name.endswith("_backward") and args and not torch.equal(*pairs.pop(f"{names[0]}, afterwards,")):
                overwrite.add(name)
            if name in ("adamw", "muon"):
                pairs.pop("grad, afterwards,", None)
            expected = {f"{name}'s {key}": x for key, (x, _) in pairs.items() if isinstance(x, Tensor)}
            got = {f"{name}'s {key}": y for key, (_, y) in pairs.items()}
            tolerance = tolerance_for(op_of(name), self.model.store.dtype, self.model.t.device)
            if problem := disagreement(got, expected, tolerance):
                problems[name] = problem
            return result

        self.forward_backward()  # so that there are gradients to add to
        k = watched(self.model.k, watch)
        self.forward_backward(k=k)
        if others.keys() & {"sum_of_squares", "adamw", "muon"}:
            self.model.store.sum_of_squares = k.sum_of_squares
            n_tokens = self.batch[:, 1:].numel()
            norm = self.model.store.squared_norm().sqrt() / n_tokens
            hyper = {"lr": 0.1, "weight_decay": 0.3, "beta1": 0.9, "beta2": 0.95, "eps": 1e-8}
            train_gpt2.update(replace(self.model, k=k), norm, n_tokens, 1.0, **hyper)
        return problems, overwrite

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


def shallow(config: Config, vocabulary: bool = False) -> Config:
    """A model of the same width that is quick to run."""
    return replace(config, L=min(config.L, 2), V=config.V if vocabulary else min(config.V, SMALL_VOCABULARY))


def check_wiring(
    config: Config, edits: Edits, k: Kernels, ranks: Ranks, dtype: torch.dtype, T: int, recompute: int
) -> None:
    """Refuses an edit that works by itself, but not with this run's recomputation or ranks."""
    sends_early = ranks.world > 1 and ranks.overlap and not edits.may_split
    if not (recompute or sends_early):
        return
    shapes = [(shallow(config), k, dtype)]
    if config.L > 2 and edits.parts.keys() & {"forward", "backward", "backward_and_reduce_block"}:  # only these know l
        narrow = replace(shallow(config), L=config.L, C=min(config.C, 16 * config.NH))
        shapes.append((narrow, default_kernels(narrow), torch.float32))
    for shape, kernels, precision in shapes:
        probe = Probe(shape, kernels, ranks.device, precision, 1 if T > 256 else 2, T)
        if recompute and (symptom := probe.corrupted_by(recompute)):
            raise UserError(
                f"--recompute {recompute} {symptom}: restore_activations does not repeat what block_forward does; "
                "edit it and drop_activations to match, or use --recompute 0"
            )
        if sends_early and (name := probe.sent_too_early()):
            raise UserError(
                f"backward adds to the gradient of {name} after ranks.reduce has sent its chunk, or never sends it, so "
                "the ranks would drift apart; move that call after the last addition, or use --overlap 0"
            )
