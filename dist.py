"""The device, and data parallelism by hand.

torchrun starts one process, a rank, for each GPU. Every rank holds the whole model and takes its own rows of the
batch; before the update the ranks add up their gradients. An exchange that all ranks join in is a collective, and
the library that carries it is NCCL between GPUs, or gloo between CPUs.

Block l's gradient is finished long before the backward pass is, so it can travel while block l-1 computes:

    main stream   | block 11 | block 10 | block 9  | ... | block 0  |          | norm | update |
    side stream              | sum 11   | sum 10   | ... | sum 1    | sum 0    |
                                                                               ^ the main stream's one wait

A CUDA stream is a queue that the GPU works through in order. The host, this Python program, only adds to the queues,
and a "wait" is an entry in one queue that blocks it until another queue has caught up. The host does not wait.
On a CPU there are no streams. gloo runs each collective on a thread of its own, and there the host does wait.

Read two methods first: Ranks.reduce starts an all-reduce, and Ranks.wait waits for its result.
"""

import importlib.util
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TypeVar, cast

import torch
import torch.distributed as c10d
from torch import Tensor
from torch.cuda import Event, Stream

_T = TypeVar("_T")
Done = Event | futures.Future[None]  # marks the end of work that was started: on a stream, or else on a thread


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


# ---------------------------------------------------------------------------------------------------------------------
# The device


@dataclass
class Device:
    """A GPU or the CPU. Streams and events all come from here, so that tests can put a stand-in for torch.cuda."""

    where: torch.device  # where tensors live
    cuda: ModuleType | None = None  # torch.cuda, on a GPU
    moves: "list[Transfer] | None" = None  # the copies and collectives of the step that is being timed
    has_peers: bool = False  # whether there are other ranks

    @property
    def is_cuda(self) -> bool:
        return self.cuda is not None

    @property
    def name(self) -> str:
        return self.where.type if self.cuda is None else self.cuda.get_device_name(self.where)

    @property
    def capability(self) -> tuple[int, int]:
        """(9, 0) on an H100, (8, 0) on an A100, (7, 5) on a T4; (0, 0) without CUDA."""
        return (0, 0) if self.cuda is None else self.cuda.get_device_capability(self.where)

    @property
    def triton(self) -> bool:
        return self.capability >= (8, 0) and self.where.type != "cpu" and importlib.util.find_spec("triton") is not None

    def new_stream(self, priority: int = 0) -> Stream | None:
        return None if self.cuda is None else self.cuda.Stream(priority=priority)

    def current_stream(self) -> Stream:
        assert self.cuda is not None
        return self.cuda.current_stream()

    def on(self, stream: Stream | None) -> AbstractContextManager[object]:
        """Inside the `with`, work is queued on this stream."""
        return nullcontext() if self.cuda is None else self.cuda.stream(stream)

    def event(self) -> Event:
        """A timestamp that the current stream takes when it gets this far. The host does not wait for it."""
        if self.cuda is None:
            return cast(Event, _HostEvent())
        event = self.cuda.Event(enable_timing=True)
        event.record()
        return event

    def drain(self) -> None:
        """The host waits for every stream. Never part of a step."""
        if self.cuda is not None:
            self.cuda.synchronize(self.where)

    def adopt_thread(self) -> None:
        """A new thread starts on GPU 0, and using streams from there would open a context of 0.5 GB on that card."""
        if self.cuda is not None:
            self.cuda.set_device(self.where)

    @contextmanager
    def cleanup(self, tidy: Callable[[], object]) -> Iterator[None]:
        """Like try/finally, for a function `tidy` that waits for the device or for the other ranks.

        After an error on one of several GPUs, `tidy` is not called. It could wait for a collective that never ends.
        """
        try:
            yield
        except BaseException:
            if not (self.is_cuda and self.has_peers):
                tidy()
            raise
        tidy()

    def transfer(self, kind: str, nbytes: int) -> "Transfer":
        transfer = Transfer(self, kind, nbytes)
        if self.moves is not None:
            self.moves.append(transfer)
        return transfer

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Host memory that a GPU can read and write while the host does something else."""
        return torch.empty(shape, dtype=dtype, pin_memory=self.where.type == "cuda")

    def upload(self, x: Tensor) -> Tensor:
        """Starts a copy to the device. PyTorch does not hand out the pinned memory again until the copy has run."""
        staged = x  # a batch that is already on a GPU stays there. A copy to the host would make the host wait
        if self.is_cuda and x.is_cpu:
            staged = self.pinned(x.shape, x.dtype).copy_(x)
        with self.transfer("batches to the device", x.nbytes):
            return torch.empty_like(x, device=self.where).copy_(staged, non_blocking=self.is_cuda)

    def download(self, x: Tensor) -> Tensor:
        """Starts a copy to the host. It may be read once an event recorded after this call has passed."""
        with self.transfer("metrics to the host", x.nbytes):
            return self.pinned(x.shape, x.dtype).copy_(x, non_blocking=self.is_cuda)


class _HostEvent:
    """torch.cuda.Event for a device whose work is finished when the call returns."""

    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, later: "_HostEvent") -> float:
        return 1000 * (later._seconds - self._seconds)

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


@dataclass
class Transfer:
    """One copy or collective. As a context, it times what is queued inside it on the current stream."""

    device: Device
    kind: str
    nbytes: int
    start: Event | None = None
    end: Event | None = None

    def __enter__(self) -> "Transfer":
        self.start = self.device.event()
        return self

    def __exit__(self, *_: object) -> None:
        self.end = self.device.event()


def choose_device(name: str, local_rank: int = 0, local_ranks: int = 1) -> Device:
    """The device that --device names, or the best one present if that is empty. `local_ranks` share this machine."""
    mps_usable = torch.backends.mps.is_available() and local_ranks == 1
    if name == "":
        name = "cuda" if torch.cuda.is_available() else "mps" if mps_usable else "cpu"
    if name == "mps" and not mps_usable:
        raise UserError("--device mps needs a Mac with Metal, and one rank; use --device cpu")
    if not name.startswith("cuda"):
        return Device(torch.device(name))
    count = torch.cuda.device_count()
    index = torch.device(name).index
    if count == 0:
        raise UserError(f"--device {name}: PyTorch {torch.__version__} sees no CUDA device here; use --device cpu")
    if local_ranks > count:
        fix = f"use --nproc-per-node {count}, or add --device cpu to run all {local_ranks} on the CPU"
        raise UserError(f"{local_ranks} ranks on a node with {count} GPU(s); {fix}")
    if index is not None and (index >= count or local_ranks > 1):
        raise UserError(f"--device {name} with {count} GPU(s) and {local_ranks} rank(s); use --device cuda")
    where = torch.device("cuda", local_rank if index is None else index)
    torch.cuda.set_device(where)
    return Device(where, torch.cuda)


@contextmanager
def fixed_order() -> Iterator[None]:
    """Inside the `with`, operators always add numbers in the same order. A GPU otherwise adds them as they arrive."""
    before = torch.get_deterministic_debug_mode()
    if before == 0:  # off
        torch.set_deterministic_debug_mode("warn")  # on; an operator that has no such order warns
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


# ---------------------------------------------------------------------------------------------------------------------
# The ranks

# From torch 2.13 on, the *_single functions replace the *_tensor functions.
_reduce_scatter = getattr(c10d, "reduce_scatter_single", None) or c10d.reduce_scatter_tensor
_all_gather = getattr(c10d, "all_gather_single", None) or c10d.all_gather_into_tensor


def _wait_for(work: c10d.Work, transfer: Transfer) -> None:
    """Runs on a thread of its own, to record when gloo has finished the collective."""
    with transfer:
        work.wait()


class Ranks:
    """This process's place among the `world` ranks. Without torchrun, or with `alone`, there is nothing to send."""

    def __init__(self, device: Device, overlap: bool = True, zero_stage: int = 0, alone: bool = False) -> None:
        self.device = device
        self.connected = c10d.is_initialized() and not alone
        self.rank = c10d.get_rank() if self.connected else 0
        self.world = c10d.get_world_size() if self.connected else 1
        device.has_peers = self.world > 1
        self.configure(overlap, zero_stage)
        self.may_split = True  # see splits_embedding. llmpy turns it off for an edited backward pass
        self.may_scatter = True  # see reduce. Muon needs the whole summed gradient, even under ZeRO
        self._side = device.new_stream(priority=-1)  # high priority: a collective must not queue behind matmuls
        self._waiter = futures.ThreadPoolExecutor(1)  # for gloo
        self._running: list[Done | None] = []

    def configure(self, overlap: bool, zero_stage: int) -> None:
        """With ZeRO stage 1, each rank updates one shard of every chunk, and keeps Adam's moments only for it.

        A model's layout depends on this setting, so call this before making the model.
        """
        self.overlap = overlap  # whether gradients travel during the backward pass, or after it
        self.zero = self.connected and zero_stage == 1

    # -----------------------------------------------------------------------------------------------------------------
    # Collectives that run beside the computation

    def _start(self, collective: Callable[..., c10d.Work | None], transfer: Transfer) -> Done | None:
        """Starts a collective, and returns what marks its end."""
        done: Done | None
        if self._side is None:
            work = collective(async_op=True)
            assert work is not None
            done = self._waiter.submit(_wait_for, work, transfer)
        else:
            self._side.wait_stream(self.device.current_stream())  # the chunk must be complete before NCCL reads it
            with self.device.on(self._side), transfer:  # `transfer` puts an event before and after, for the report
                collective(async_op=False)  # to NCCL this means "on the current stream"; the host carries on
            done = transfer.end
        self._running.append(done)
        return done

    def wait(self) -> None:
        """Whatever comes next sees the results of every collective started so far."""
        for done in self._running:
            if isinstance(done, futures.Future):
                done.result()
        if self._side is not None and self._running:
            self.device.current_stream().wait_stream(self._side)  # the main stream is about to read what NCCL writes
        self._running.clear()

    def reduce(self, grad: Tensor) -> Done | None:
        """Starts summing one chunk's gradient over the ranks, in place. Under ZeRO only our shard gets the sum."""
        if not self.connected:
            return self.device.event()  # on one rank, the gradient is already the sum
        if self.zero and self.may_scatter:
            transfer = self.device.transfer("reduce-scatter", grad.nbytes)
            return self._start(partial(_reduce_scatter, self._shard(grad), grad), transfer)
        transfer = self.device.transfer("all-reduce", grad.nbytes)
        return self._start(partial(c10d.all_reduce, grad), transfer)

    def share_weights(self, weights: Tensor) -> Done | None:
        """Under ZeRO each rank has updated one shard of a chunk. Starts sending it, and receiving the others."""
        if not self.zero:
            return None
        transfer = self.device.transfer("all-gather of weights", weights.nbytes)
        return self._start(partial(_all_gather, weights, self._shard(weights)), transfer)

    def share_block(self, weights: Tensor, owner: int) -> Done | None:
        """Like share_weights, for a chunk that one rank, its owner, has updated alone."""
        if not self.zero:
            return None
        transfer = self.device.transfer("broadcast of weights", weights.nbytes)
        return self._start(partial(c10d.broadcast, weights, owner), transfer)

    def _shard(self, flat: Tensor) -> Tensor:
        return flat.chunk(self.world)[self.rank]

    def splits_embedding(self, dx_bytes: int, grad_bytes: int) -> bool:
        """Whether gathering every rank's dx moves fewer bytes than reducing the outer chunk's gradient.

        An all-reduce moves the gradient twice, and a reduce-scatter once. See backward_with_split_embedding.
        """
        reduced_bytes = grad_bytes if self.zero and self.may_scatter else 2 * grad_bytes
        return self.may_split and self.world > 1 and self.overlap and self.world * dx_bytes < reduced_bytes

    # -----------------------------------------------------------------------------------------------------------------
    # Collectives whose result is needed at once. They go on the main stream, so call them only after wait()

    def sum(self, x: Tensor) -> Tensor:
        """x becomes the sum of every rank's x."""
        if self.connected:
            c10d.all_reduce(x)
        return x

    def vote(self, yes: bool) -> Tensor:
        """How many ranks say yes. It stays on the device, to be read later with the metrics."""
        return self.sum(torch.full((1,), float(yes), device=self.device.where))

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's x, one after another along the first dimension."""
        if not self.connected:
            return x
        everyone = x.new_empty(self.world * len(x), *x.shape[1:])
        with self.device.transfer("all-gather of token rows", everyone.nbytes):
            _all_gather(everyone, x.contiguous())
        return everyone

    def collect(self, value: _T) -> list[_T]:
        """Every rank's value. The host waits for the result, so a step never calls this."""
        values = [value] * self.world
        if self.world > 1:
            c10d.all_gather_object(values, value)
        return values


# ---------------------------------------------------------------------------------------------------------------------
# Joining a job, and stopping one


def leave() -> None:
    if c10d.is_initialized():
        c10d.destroy_process_group()  # to NCCL, this too is a collective


@contextmanager
def join(device_name: str, timeout: float, stay: bool = False) -> Iterator[Ranks]:
    """Joins the job that torchrun has described in the environment, if any. Leaves it at the end, unless `stay`.

    A rank waits `timeout` seconds for a rank that does not answer.
    """
    local_rank, local_ranks = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = choose_device(device_name, local_rank, local_ranks)
    launched = "RANK" in os.environ and "MASTER_ADDR" in os.environ and device.where.type != "mps"
    if launched and not c10d.is_initialized():
        # If PyTorch imported this module later, it would keep the job's threads alive, and they can abort the exit.
        importlib.import_module("torch.distributed.nn")
        if device.is_cuda:
            c10d.init_process_group("nccl", timeout=timedelta(seconds=timeout), device_id=device.where)
        else:
            c10d.init_process_group("gloo", timeout=timedelta(seconds=timeout))
    with nullcontext() if stay else device.cleanup(leave):
        yield Ranks(device)


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Inside the `with`, a stop signal is only added to the yielded list. A second Ctrl-C stops at once."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]  # from Ctrl-C, and from `kill`
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup sets SIG_IGN
        numbers.append(signal.SIGHUP)  # from a terminal that has closed

    def record(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    before = {}
    if threading.current_thread() is threading.main_thread():  # only the main thread may handle signals
        for number in numbers:
            if signal.getsignal(number) is not None:  # a handler that was set from C could not be put back
                before[number] = signal.signal(number, record)
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


# Not part of the trainer: llmpy uses this record of the file to notice edits
__source__ = Path(__file__).read_bytes() if "__file__" in globals() else b""
__defined__ = dict(globals())
