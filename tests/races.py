"""A happens-before checker for the CUDA branch.

Every operator is logged with the bytes that it reads and writes, on the stream that is current. Two accesses race if
they overlap, one is a write, and no chain of waits puts one before the other. The host is one more stream, which
reads and writes pinned memory. Freeing a tensor counts as a write by the stream that made it, whose next allocation
may get the same bytes.
"""

import sys
import weakref
from collections import defaultdict
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dist import Device
from llmpy import offload
from llmpy.offload import Files
from tests import fake_cuda
from tests.helpers import ROOT


def _site(depth):
    """The innermost `depth` lines of the product on the call stack."""
    frame, lines = sys._getframe(), []
    while frame and len(lines) < depth:
        path = Path(frame.f_code.co_filename)
        if path.parent in (ROOT, ROOT / "llmpy"):
            lines.append(f"{path.name}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(lines)


class _Cuda(fake_cuda.Cuda):
    def __init__(self, without):
        super().__init__((8, 0))
        self.without, self.waits = without, set()

    def order(self, stream, clock):
        self.waits.add(site := _site(2))  # with its caller, so that each use of a waiting function counts apart
        if site != self.without:
            super().order(stream, clock)


class Checker(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.races, self.pinned = cuda, set(), set()
        self.history = defaultdict(dict)  # storage -> {(stream, first byte, end, written): (tick, operator)}
        self.streams = defaultdict(set)  # operator -> the streams that it ran on

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.is_view or "empty" in func.__name__:
            return result
        named = dict(zip((a.name for a in func._schema.arguments), args)) | kwargs
        written = [named.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        written += [args[0]] if func.namespace == "c10d" else []
        self.streams[func.name()].add(self.cuda.current)
        for tensors, write in ((args, kwargs), False), ((written, result), True):
            for t in tree_leaves(tensors):
                if isinstance(t, torch.Tensor) and t.numel():
                    by_host = t.untyped_storage()._cdata in self.pinned and not named.get("non_blocking")
                    self.access(t, write, self.cuda.host if by_host else self.cuda.current, func.name())
        return result

    def access(self, t, write, stream, operator):
        key = t.untyped_storage()._cdata
        if key not in self.history:
            weakref.finalize(t.untyped_storage(), self._free, key, stream)
        first = t.storage_offset() * t.itemsize
        end = first + (1 + sum((n - 1) * stride for n, stride in zip(t.shape, t.stride()))) * t.itemsize
        self.log(key, first, end, write, stream, operator)

    def log(self, key, first, end, write, stream, operator):
        stream.clock |= self.cuda.host.clock  # what the host has seen finish is before anything that it queues
        stream.clock[stream.id] += 1
        for (other, a, b, wrote), (tick, earlier) in self.history[key].items():
            if a < end and first < b and (write or wrote) and tick > stream.clock[other]:
                self.races.add(f"{operator} at {_site(1)} races with {earlier}")
        self.history[key][stream.id, first, end, write] = stream.clock[stream.id], operator

    def _free(self, key, stream):
        if key not in self.pinned:  # PyTorch holds back freed pinned memory until its copies are done
            self.log(key, 0, 2**62, True, stream, "free")
        self.pinned.discard(key)
        del self.history[key]


class _Thread:
    """In place of a ThreadPoolExecutor: the job runs at once, but on the clock of another host thread."""

    def __init__(self, cuda):
        self.cuda, self.host = cuda, fake_cuda.Stream(cuda)

    def submit(self, function, *args):
        cuda, caller, future = self.cuda, self.cuda.host, Future()
        self.host.clock |= caller.clock
        cuda.host = self.host
        value = function(*args)
        cuda.host, clock = caller, self.host.clock.copy()

        def result():  # not a wait that could be left out: it is how the caller gets the job's event
            cuda.host.clock |= clock
            return value

        future.result = result
        return future

    def shutdown(self):
        self.cuda.host.clock |= self.host.clock


@contextmanager
def watched_gpu(without=None):
    """Yields a stand-in device and its checker. The wait at the site `without` does nothing."""
    checker = Checker(_Cuda(without))
    pinned, tolist, transfer = Device.pinned, torch.Tensor.tolist, Files._transfer

    def watched_pinned(*args):
        t = pinned(*args)
        checker.pinned.add(t.untyped_storage()._cdata)
        return t

    def watched_tolist(t):
        if t.untyped_storage()._cdata in checker.pinned:
            checker.access(t, False, checker.cuda.host, "tolist")
        return tolist(t)

    def watched_transfer(files, write, kind, l, start, data):
        transfer(files, write, kind, l, start, data)
        checker.access(data, not write, checker.cuda.host, "file transfer")
        checker.log((kind, l), start, start + len(data), write, checker.cuda.host, "file transfer")

    with (
        mock.patch.object(offload, "ThreadPoolExecutor", lambda *_, **__: _Thread(checker.cuda)),
        mock.patch.object(Files, "_transfer", watched_transfer),
        fake_cuda.gpu(cuda=checker.cuda) as gpu,
        mock.patch.object(Device, "pinned", watched_pinned),
        mock.patch.object(torch.Tensor, "tolist", watched_tolist),
    ):
        yield gpu, checker
