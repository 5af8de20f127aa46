"""Counts the bytes of live tensors on a real step, operator by operator. It is slow, and only for measuring."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Tracker(TorchDispatchMode):
    """Enter it before the tensors are made. It can stand in for the model's clock, to keep a peak for each phase."""

    def __init__(self, where: torch.device) -> None:
        super().__init__()
        self._type = where.type
        self._live: dict[int, int] = {}
        self.now = 0
        self.peaks: dict[str, int] = {}
        self._phase = ""

    def mark(self, phase: str, block: int | None = None) -> None:
        self._phase = phase if block is None else f"{phase} block {block}"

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
