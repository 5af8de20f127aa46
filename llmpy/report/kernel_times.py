"""The time and the speed of each function of kernels.py, or of its twin, in the profiler's window."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.cuda import Event

from dist import Device
from llmpy.architectures import Edits, op_of
from llmpy.report.roofline import Limits, Work, least_work
from llmpy.twins import watched
from train_gpt2 import Model


class KernelTimes:
    def __init__(self, device: Device, limits: Limits | None, edits: Edits) -> None:
        """Without `limits`, the table has only the times."""
        self._device, self._limits = device, limits
        self._unedited = {name for name in edits.called if op_of(name) not in edits.ops}
        self._calls: list[tuple[str, Event, Event]] = []
        self._work: defaultdict[str, Work] = defaultdict(Work)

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
        earlier_calls = len(self._calls)
        with torch.profiler.record_function(name):
            start = self._device.event()
            result = function(*args, **kwargs)
            end = self._device.event()
        if len(self._calls) == earlier_calls:  # or else it called other kernels, whose time must not count twice
            self._calls.append((name, start, end))
            if name in self._unedited:
                self._work[name] += least_work(name, *args, **kwargs)
        return result

    def lines(self, step_ms: list[float]) -> list[str]:
        """`step_ms` has the time of each step that was timed, all of which have ended."""
        n, whole = len(step_ms), sum(step_ms)
        times = defaultdict[str, list[float]](list)
        for name, start, end in self._calls:
            times[name].append(start.elapsed_time(end))
        ms = {name: sum(calls) for name, calls in times.items()}

        def row(name: str, total: float) -> str:
            return f"  {name:27}{total / n:9.2f} ms {total / whole:6.1%}"

        lines = [f"time by kernel, as the mean of {n} profiled step{'s' * (n > 1)}; the profiler slows them down"]
        for name in sorted(ms, key=ms.__getitem__, reverse=True):
            lines.append(f"{row(name, ms[name])} {len(times[name]) / n:4.0f} calls{self._speed(name, ms[name])}")
        lines += [row("the rest", max(whole - sum(ms.values()), 0)), row("whole profiled step", whole)]
        if self._limits:
            lines.append(f"the limits, as measured here: {self._limits}")
        return lines

    def _speed(self, name: str, ms: float) -> str:
        if self._limits is None:
            return ""
        if name not in self._work:
            return "   edited, so its bytes and FLOPs are not known"
        work, seconds = self._work[name], max(ms / 1000, 1e-9)
        limit, share = self._limits.nearest(work, seconds)
        rates = f"{work.nbytes / seconds / 1e9:7,.1f} GB/s {work.flops / seconds / 1e9:9,.1f} GFLOP/s"
        return f" {rates} {share:5.0%} of the {limit} limit"
