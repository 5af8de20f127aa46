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
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import profile_utils
import train_gpt2
from dist import Device
from llmpy import offload
from llmpy.formats import whole_chunk
from llmpy.offload import Files
from tests import fake_cuda
from tests.helpers import ROOT, build, random_batch
from train_gpt2 import Config


def _site(depth):
    """The innermost `depth` lines of the product on the call stack."""
    frame, lines = sys._getframe(), []
    while frame and len(lines) < depth:
        path = Path(frame.f_code.co_filename)
        if path.parent == ROOT or path.is_relative_to(ROOT / "llmpy"):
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


DEEP = Config(L=5, NH=2, C=16, V=100, maxT=16)


SPLIT, WHOLE = 1, 24  # micro-batch sizes on either side of the point where splitting the embedding stops paying


@cache
def watch(options, B, without=None):
    with watched_gpu(without) as (gpu, checker):
        model = build(DEEP, options, device=gpu)
        metrics, batches = profile_utils.Metrics(model.clock), [random_batch(DEEP, B, 16)] * 2
        with checker:
            model.store.load(master=partial(train_gpt2.initialize, DEEP, 0))
            for step in 1, 2:
                model.clock.start()
                host_waits = gpu.cuda.host_waits
                metrics.push(step, 0.1, train_gpt2.train_step(model, batches, 1e-3), model.ranks.vote(False))
                assert gpu.cuda.host_waits == host_waits or "disk" in options, "the host waited during a step"
                try:
                    metrics.read()
                except fake_cuda.NotReady:
                    assert without
            train_gpt2.token_losses(model, batches[0])
            for l in range(DEEP.L + 1):
                for kind in "master", "m", "v":
                    whole_chunk(model, l, kind)
            model.store.load(master=partial(train_gpt2.initialize, DEEP, 0))  # leaves copies in flight
            model.store.close()
        del model, metrics  # freeing the buffers is the last thing that could race
    return checker
