"""Watching a run without slowing it down.

`loss.item()` makes the host wait until the device has run dry, and then the device waits for the host. So a step
only queues things: timestamps, and a copy of its numbers into pinned memory. They are read a step later.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llmpy.device import Device


class Clock:
    """Splits a step into phases. Each runs from its mark to the next, so together they are the whole step."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._marks: list[tuple[str, Any]] = []

    def start(self) -> None:
        self._marks = [("data", self.device.event())]

    def mark(self, phase: str, block: int | None = None) -> None:
        if self._marks and self._marks[-1][0] != phase:  # outside a step, nothing is timed
            self._marks.append((phase, self.device.event()))

    def stop(self) -> list[tuple[str, Any]]:
        self.mark("end")
        marks, self._marks = self._marks, []
        return marks


@dataclass
class Record:
    """One finished step."""

    step: int
    lr: float
    loss: float
    accuracy: float
    grad_norm: float
    stop: bool  # some rank had been asked to stop
    ms: float


class Metrics:
    """Steps whose numbers are on their way to the host."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._queue: deque[tuple[int, float, Tensor, list[tuple[str, Any]]]] = deque()

    def push(self, step: int, lr: float, numbers: Tensor, stop: Tensor) -> None:
        """Ends a step. `numbers` is what train_step returned."""
        on_host = self._clock.device.download(torch.cat([numbers, stop]))
        self._queue.append((step, lr, on_host, self._clock.stop()))

    def read(self, everything: bool = False) -> list[Record]:
        """On a GPU this leaves the newest step alone, so the device has work for as long as the host is here."""
        records = []
        while len(self._queue) > (1 if self._clock.device.cuda and not everything else 0):
            step, lr, on_host, marks = self._queue.popleft()
            (_, first), (_, last) = marks[0], marks[-1]
            last.synchronize()  # the copy must have landed before the host reads it
            loss, accuracy, grad_norm, stop = on_host.tolist()
            records.append(Record(step, lr, loss, accuracy, grad_norm, stop > 0, first.elapsed_time(last)))
        return records
