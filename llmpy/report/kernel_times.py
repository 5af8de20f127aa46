"""The time of each function of kernels.py, or of its twin, in the profiler's window."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.cuda import Event

from dist import Device
from llmpy.twins import watched
from train_gpt2 import Model


class KernelTimes:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._calls: list[tuple[str, Event, Event]] = []

    @contextmanager
    def timing(self, model: Model) -> Iterator[Model]:
        """Yields a copy of the model, in which each kernel is timed, and has a range of its name in the trace."""
        timed, store = replace(model, k=watched(model.k, self._call)), model.store
        before, store.sum_of_squares = store.sum_of_squares, timed.k.sum_of_squares
        try:
            yield timed
        finally:
            store.sum_of_squares = before

    def _call(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with torch.profiler.record_function(name):
            start = self._device.event()
            result = function(*args, **kwargs)
            self._calls.append((name, start, self._device.event()))
        return result

    def lines(self, step_ms: list[float]) -> list[str]:
        """`step_ms` has the time of each step that was timed, all of which have ended."""
        ms, n, whole = defaultdict[str, float](float), len(step_ms), sum(step_ms)
        for name, start, end in self._calls:
            ms[name] += start.elapsed_time(end)
        calls = Counter(name for name, *_ in self._calls)
        lines = [f"time by kernel, as the mean of {n} profiled step{'s' * (n > 1)}; the profiler slows them down"]
        for name in sorted(ms, key=ms.__getitem__, reverse=True):
            lines.append(f"  {name:26}{ms[name] / n:12.2f} ms {ms[name] / whole:7.1%} {calls[name] / n:6.0f} calls")
        rest = max(whole - sum(ms.values()), 0)
        lines.append(f"  {'the rest':26}{rest / n:12.2f} ms {rest / whole:7.1%}")
        return [*lines, f"  {'whole profiled step':26}{whole / n:12.2f} ms {1:7.1%}"]
