"""Watching a run without slowing it down: timers, metrics, the profiler window and the closing report.

`loss.item()` makes Python, the host, wait until the device has finished its queue. Then the device is idle. So a
step only queues work: timestamps, and a copy of its metrics into pinned memory (host memory that a GPU can write to
by itself). The host reads them a step later.
"""

import math
import os
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor
from torch.cuda import Event

from dist import Device, Transfer, UserError

WARMUP_STEPS = 2  # left out of the report, since they include compiling, autotuning and page faults


# ---------------------------------------------------------------------------------------------------------------------
# Timers


class Clock:
    """Splits a step into phases. Each runs from its mark to the next, so together they are the whole step."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.naming = False  # whether marks also open named ranges, as they do in the profiler's window
        self._marks: list[tuple[str, Event]] = []  # each phase so far, and when it began
        self._range = ExitStack()  # the named range that is open
        self._now: tuple[str, int | None] = ("data", None)

    def start(self) -> None:
        self._marks = [("data", self.device.event())]
        self.device.moves = []
        self.mark("data")

    def mark(self, phase: str, block: int | None = None) -> None:
        if not self._marks:
            return  # between steps nothing is timed
        current_phase, _ = self._marks[-1]
        if phase != current_phase:
            self._marks.append((phase, self.device.event()))
        self._now = phase, block
        if self.naming:
            self._range.close()
            self._range.enter_context(_named_range(phase if block is None else f"{phase} block {block}", self.device))

    @contextmanager
    def aside(self, phase: str) -> Iterator[None]:
        """Times an interruption as `phase`. Afterwards the earlier phase continues."""
        phase_before, block_before = self._now
        self.mark(phase)
        yield
        self.mark(phase_before, block_before)

    def stop(self) -> tuple[list[tuple[str, Event]], list[Transfer]]:
        self._range.close()
        marks = [*self._marks, ("end", self.device.event())]
        transfers = self.device.moves or []
        self._marks, self.device.moves = [], None
        return marks, transfers


@contextmanager
def _named_range(name: str, device: Device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.profiler.record_function(name))  # for Perfetto
        if device.cuda is not None:
            stack.enter_context(device.cuda.nvtx.range(name))  # for Nsight
        yield


# ---------------------------------------------------------------------------------------------------------------------
# Metrics without syncs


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


@dataclass
class _Pending:
    """A step that has been queued. The device may still be at work on it."""

    step: int
    lr: float
    numbers: Tensor  # in pinned memory, once the last mark has passed
    profiled: bool
    marks: list[tuple[str, Event]]
    transfers: list[Transfer]


class Metrics:
    """A queue of steps whose metrics are being copied to the host, and the state after the last step read."""

    def __init__(self, clock: Clock) -> None:
        self.step = 0  # the newest step that has been read
        self.skipped = 0  # how many updates in a row, up to that step, had a gradient that was not finite
        self.stop = False  # whether some rank had been asked to stop by then
        self._clock = clock
        self._queue: deque[_Pending] = deque()
        self._report = _Report()

    def push(self, step: int, lr: float, numbers: Tensor, stop: Tensor) -> None:
        """Ends a step. `numbers` is what train_step returned, and `stop` the ranks' vote."""
        on_host = self._clock.device.download(torch.cat([numbers, stop]))
        marks, transfers = self._clock.stop()
        self._queue.append(_Pending(step, lr, on_host, self._clock.naming, marks, transfers))

    def read(self, everything: bool = False) -> list[Record]:
        """On a GPU the newest step stays queued, so that the device has work while the host reads the others."""
        records = []
        while self._queue:
            if len(self._queue) == 1 and self._clock.device.is_cuda and not (everything or self.stop):
                break
            records.append(self._finish(self._queue.popleft()))
        return records

    def _finish(self, pending: _Pending) -> Record:
        _, end_of_step = pending.marks[-1]
        end_of_step.synchronize()  # the copy must have landed before the host reads it
        loss, accuracy, grad_norm, votes = pending.numbers.tolist()
        phases = [(phase, start.elapsed_time(end)) for (phase, start), (_, end) in pairwise(pending.marks)]
        self._report.add(phases, pending.transfers, pending.profiled)
        self.step = pending.step
        self.skipped = 0 if math.isfinite(grad_norm) else self.skipped + 1
        self.stop = votes > 0
        return Record(pending.step, pending.lr, loss, accuracy, grad_norm, self.stop, sum(ms for _, ms in phases))

    def report(self) -> list[str]:
        """Where the time went, in the steps read so far."""
        self._clock.device.drain()
        return self._report.lines()


# ---------------------------------------------------------------------------------------------------------------------
# Where the time went


class _Report:
    """Totals over the steps that count: not the warm-up, and not those that the profiler slowed down."""

    def __init__(self) -> None:
        self.seen = self.steps = 0
        self.phase_ms: defaultdict[str, float] = defaultdict(float)
        self.transfer_ms: defaultdict[str, float] = defaultdict(float)
        self.transfer_bytes: Counter[str] = Counter()
        self.transfer_count: Counter[str] = Counter()
        self._unfinished: list[Transfer] = []

    def add(self, phases: list[tuple[str, float]], transfers: list[Transfer], profiled: bool) -> None:
        self.seen += 1
        if self.seen > WARMUP_STEPS and not profiled:
            self.steps += 1
            for phase, ms in phases:
                self.phase_ms[phase] += ms
            self._unfinished += transfers
        self._count_transfers()

    def _count_transfers(self) -> None:
        unfinished, self._unfinished = self._unfinished, []
        for transfer in unfinished:
            if transfer.start is None or transfer.end is None or not transfer.end.query():
                self._unfinished.append(transfer)  # offload may still be copying after its step has ended
                continue
            self.transfer_ms[transfer.kind] += transfer.start.elapsed_time(transfer.end)
            self.transfer_bytes[transfer.kind] += transfer.nbytes
            self.transfer_count[transfer.kind] += 1

    def lines(self) -> list[str]:
        self._count_transfers()
        n, warmup = self.steps, min(self.seen, WARMUP_STEPS)
        profiled = " and the profiled ones" if self.seen > n + warmup else ""
        left_out = f"it leaves out the first {warmup}{profiled}"
        if n == 0:
            return [f"too few steps for a report of time: {left_out}"] if self.seen else []
        total = sum(self.phase_ms.values())
        lines = [f"time in a step, as the mean of {n}; {left_out}"]
        lines += [f"  {phase:26}{ms / n:12.2f} ms {ms / total:7.1%}" for phase, ms in self.phase_ms.items()]
        lines += [f"  {'step':26}{total / n:12.2f} ms {1:7.1%}", f"{'moved in a step':28}{'MB':>12}   count      MB/s"]
        for kind, nbytes in self.transfer_bytes.items():
            rate = nbytes / 1e3 / max(self.transfer_ms[kind], 1e-6)
            lines.append(f"  {kind:26}{nbytes / 1e6 / n:12.3f} {self.transfer_count[kind] / n:7.0f} {rate:9,.0f}")
        sending = sum(ms for kind, ms in self.transfer_ms.items() if kind.startswith(("all-", "reduce-", "broadcast")))
        if sending > 0:
            exposed = self.phase_ms.get("reduce", 0)  # the computation stood still for this long
            lines.append(f"communication: {exposed / n:.2f} ms exposed, {max(sending - exposed, 0) / n:.2f} ms hidden")
        copying = sum(ms for kind, ms in self.transfer_ms.items() if kind.startswith("offload"))
        if copying > 0:
            lines.append(f"offload: {self.phase_ms.get('stall', 0) / n:.2f} ms stalled, {copying / n:.2f} ms copying")
        return lines


# ---------------------------------------------------------------------------------------------------------------------
# The profiler window


def _under_nsight() -> bool:
    exported = "NSYS_PROFILING_", "NV_NSIGHT_INJECTION_", "CUDA_INJECTION64_"  # by nsys and ncu, to what they start
    return any(name.startswith(exported) for name in os.environ)


def _check(call: str, cuda: ModuleType) -> None:
    status = int(getattr(cuda.cudart(), call)())
    if status != 0:
        raise UserError(f"{call} failed with CUDA error {status}; check that this user may profile the GPU")


class Profiler(ExitStack):
    """Records steps `window` and nothing else. As a context, it stops whatever it has started, also on an error."""

    def __init__(self, window: range | None, folder: str, clock: Clock, rank: int) -> None:
        super().__init__()
        self._window, self._folder, self._clock, self._rank = window or range(0), Path(folder), clock, rank

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        with ExitStack() as stack:
            if step in self._window:
                if not self._clock.naming:
                    self._open()
                stack.enter_context(_named_range(f"step {step}", self._clock.device))
            self._clock.start()
            stack.callback(self._clock._range.close)
            yield
        if step + 1 not in self._window:
            self.close()

    def _open(self) -> None:
        """Starts each profiler, and registers how to stop it. They are stopped in the opposite order."""
        device, cuda = self._clock.device, self._clock.device.cuda
        self._folder.mkdir(parents=True, exist_ok=True)  # on another node it may not be there yet
        device.drain()  # earlier steps' kernels must not land in the window
        if not _under_nsight():  # NVIDIA's profiler. A GPU can be traced by only one at a time
            activities = [torch.profiler.ProfilerActivity.CPU]
            if device.where.type == "cuda":
                activities.append(torch.profiler.ProfilerActivity.CUDA)
            else:
                os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the tracer complains that it finds no GPU
            tracer = torch.profiler.profile(activities=activities)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*clears events")  # torch 2.11 says so even of a single window
                tracer.start()
            self.enter_context(device.cleanup(partial(self._write_trace, tracer)))
        if cuda is not None:
            cuda.memory._record_memory_history(stacks="python", max_entries=200_000)  # C++ stacks take minutes
            self.callback(cuda.memory._record_memory_history, enabled=None)
            self.callback(cuda.memory._dump_snapshot, str(self._folder / f"memory_rank{self._rank}.pickle"))
            _check("cudaProfilerStart", cuda)
            self.enter_context(device.cleanup(partial(_check, "cudaProfilerStop", cuda)))
        self.enter_context(device.cleanup(device.drain))  # the window's own kernels must finish inside it
        self._clock.naming = True
        self.callback(setattr, self._clock, "naming", False)

    def _write_trace(self, tracer: torch.profiler.profile) -> None:
        tracer.stop()
        tracer.export_chrome_trace(str(self._folder / f"trace_rank{self._rank}.json"))


# Not part of the trainer: llmpy uses this record of the file to notice edits
__source__ = Path(__file__).read_bytes() if "__file__" in globals() else b""
__defined__ = dict(globals())
