"""Counts the memory that a step holds: a real one, or an edited one on tensors that have no values."""

import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import train_gpt2
from dist import Device, Ranks
from llmpy import twins
from llmpy.architectures import default_kernels, find_edits, seeded
from profile_utils import Clock
from train_gpt2 import Config, Stored


class Tracker(TorchDispatchMode, Clock):
    """Counts the bytes of live tensors on a real step, operator by operator. It is slow, and only for measuring.

    Enter it before the tensors are made. As the model's clock, it keeps a peak for each phase.
    """

    def __init__(self, where: torch.device) -> None:
        TorchDispatchMode.__init__(self)
        Clock.__init__(self, Device(where))
        self._type = where.type
        self._live: dict[int, int] = {}
        self.now = 0
        self.peaks: dict[str, int] = {}
        self.starts: dict[str, int] = {}  # what was live as each phase began
        self._phase = ""

    def mark(self, phase: str, block: int | None = None) -> None:
        self._phase = phase if block is None else f"{phase} block {block}"
        self.starts[self._phase] = self.now

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = {t.untyped_storage()._cdata for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        for t in tree_leaves(result):
            if isinstance(t, torch.Tensor) and t.device.type == self._type:
                storage = t.untyped_storage()
                if storage._cdata not in self._live and storage._cdata not in inputs:
                    self._live[storage._cdata] = storage.nbytes()
                    self.now += storage.nbytes()
                    weakref.finalize(storage, self._free, storage._cdata)
        if self._phase:
            self.peaks[self._phase] = max(self.peaks.get(self._phase, 0), self.now)
        return result

    def _free(self, key: int) -> None:
        self.now -= self._live.pop(key)


@dataclass
class Traced:
    """Bytes of one micro-batch. The last four fields are each phase's peak, beyond the saved activations."""

    kept: int  # the activations that each block saves
    loss_row: int  # for each row of logits: the logits, and the kernels' temporaries
    first_forward: int
    forward: int
    loss: int  # without the rows of logits
    backward: int


def trace(config: Config, chosen: dict[str, str], dtype: torch.dtype, B: int, T: int, recompute: int) -> Traced:
    """Traces a model of three blocks, in milliseconds at any size. Raises if the step needs real values."""
    config, device, k = replace(config, L=3), Device(torch.device("meta")), default_kernels(config)
    for op, version in chosen.items():
        if op == "matmul" and version != "plain":  # the twin's operator has no meta version in torch 2.11
            k = k.replace(matmul_backward=lambda dout, x, w, dw, db: dout @ w)
        elif version not in ("plain", "compiled"):  # nor have Triton's kernels and the compiled twins
            k = k.replace(**twins.functions(op, "fused" if version in ("Triton", "compiled twin") else version, k))
    if chosen["gelu"] not in ("plain", "compiled") and find_edits(config).changes_calls:  # as twins.choose will find
        k = k.replace(gelu_backward=twins.preserving_dout(k.gelu_backward))
    model = train_gpt2.new_model(config, 0, Ranks(device, alone=True), dtype=dtype, k=k, stored=Stored(None))
    for l in range(config.L + 1):
        model.store.fetch(l, "backward")  # so that the gradients are not counted
    with seeded(device.where), Tracker(device.where) as tracker:
        model = replace(model, clock=tracker, loss_chunk=0, recompute=recompute)
        train_gpt2.forward_backward(model, torch.zeros(B, T + 1, dtype=torch.int64, device=device.where))
    peak, start = tracker.peaks, tracker.starts
    kept = start["forward block 2"] - start["forward block 1"]
    return Traced(
        kept,
        loss_row=(peak["loss"] - start["loss"]) // (B * T),
        first_forward=peak["forward block 0"] - kept,
        forward=peak["forward block 1"] - 2 * kept,
        loss=start["loss"] - 3 * kept,
        backward=peak["backward block 1"] - 2 * kept,
    )
