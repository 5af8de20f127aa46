"""A GPU made of CPU tensors: stand-ins for torch.cuda and for the operators that only CUDA has.

The operators assert the constraints of the real ones and return real numbers. Streams and events keep vector clocks,
which tests/races.py reads.
"""

import itertools
import math
import threading
import time
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import reduce
from operator import or_
from unittest import mock

import torch
import torch.distributed as c10d
from torch.testing._internal.distributed.fake_pg import FakeStore

from llmpy.device import Device


class NotReady(Exception):
    """An event's time was read before the host knew that it had passed."""


class Stream:
    def __init__(self, cuda):
        self.cuda, self.id = cuda, next(cuda.ids)
        cuda.streams.append(self)
        self.clock = Counter()  # for each stream, how much of its work comes before our next operator

    def wait_stream(self, other):
        self.cuda.order(self, other.clock)

    def wait_event(self, event):
        self.cuda.order(self, event.clock)


class Event:
    def __init__(self, cuda):
        self.cuda = cuda

    def record(self):
        self.clock, self.time = self.cuda.current.clock | self.cuda.host.clock, time.perf_counter()

    def synchronize(self):
        self.cuda.block_host(self.clock)

    def query(self):
        return self.clock <= self.cuda.host.clock

    def elapsed_time(self, later):
        if not (self.clock | later.clock) <= self.cuda.host.clock:
            raise NotReady
        return 1000 * (later.time - self.time)


class Cuda:
    """What the trainer uses of torch.cuda."""

    def __init__(self, capability):
        self.capability, self.ids = capability, itertools.count()
        self.streams, self._thread = [], threading.local()
        self.host, self.main = Stream(self), Stream(self)
        self.host_waits = 0
        self.calls = []  # the CUDA-only operators that have run

    @property
    def current(self):
        return getattr(self._thread, "stream", self.main)

    def order(self, stream, clock):
        stream.clock |= clock

    def block_host(self, clock):
        self.host_waits += 1
        self.order(self.host, clock)

    def Stream(self, priority=0):
        return Stream(self)

    def Event(self, enable_timing):
        return Event(self)

    def current_stream(self):
        return self.current

    @contextmanager
    def stream(self, stream):
        previous, self._thread.stream = self.current, stream
        try:
            yield
        finally:
            self._thread.stream = previous

    def synchronize(self, where):
        self.block_host(reduce(or_, [Counter(stream.clock) for stream in self.streams]))

    def max_memory_allocated(self):
        return 0

    def get_device_capability(self, where):
        return self.capability

    def get_device_name(self, where):
        return "stand-in GPU"


def _attend(q, k, v):
    scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(-1) @ v.float(), scores.logsumexp(-1)


def _laid_out(x, dtype):
    return x.to(dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _operators(cuda):
    seed, offset = 11, 22

    def admit(name, dropout, causal, *tensors):
        cuda.calls.append(name)
        q = tensors[0]
        assert dropout == 0.0 and causal is True
        assert all(t.dim() == 4 and t.shape == q.shape and t.dtype == q.dtype and t.stride(3) == 1 for t in tensors)
        assert all(stride * q.itemsize % 16 == 0 for t in tensors for stride in t.stride()[:3])
        if name != "efficient":
            assert q.dtype in (torch.bfloat16, torch.float16) and cuda.capability >= (8, 0) and q.shape[3] % 8 == 0

    def forward(name, q, k, v, dropout, causal):
        admit(name, dropout, causal, q, k, v)
        out, lse = _attend(q, k, v)
        return _laid_out(out, q.dtype), lse, torch.tensor(seed), torch.tensor(offset)

    def backward(name, do, q, k, v, o, lse, dropout, causal, rng):
        admit(name, dropout, causal, q, k, v, o, do)
        assert [int(x) for x in rng] == [seed, offset] and lse.dtype == torch.float32
        scale = 1 / math.sqrt(q.shape[-1])
        p = (q.float() @ k.float().mT * scale - lse[..., None]).exp().tril()
        ds = p * (do.float() @ v.float().mT - (do.float() * o).sum(-1, keepdim=True)) * scale
        return tuple(_laid_out(g, q.dtype) for g in (ds @ k.float(), ds.mT @ q.float(), p.mT @ do.float()))

    def flash(q, k, v, dropout=0.0, causal=False, name="flash"):
        o, lse, *rng = forward(name, q, k, v, dropout, causal)
        return o, lse, torch.empty(0), torch.empty(0), q.shape[2], k.shape[2], *rng, torch.empty(0)

    def flash_backward(do, q, k, v, o, lse, cq, ck, mq, mk, dropout, causal, *rng):
        assert mq == mk == q.shape[2]
        return backward("flash", do, q, k, v, o, lse, dropout, causal, rng)

    def cudnn(q, k, v, bias, keep_lse, dropout=0.0, causal=False):
        assert bias is None and keep_lse
        return flash(q, k, v, dropout, causal, "cuDNN")

    def cudnn_backward(do, q, k, v, o, lse, seed, offset, bias, cq, ck, mq, mk, dropout, causal):
        assert bias is None and mq == mk == q.shape[2]
        return backward("cuDNN", do, q, k, v, o, lse, dropout, causal, (seed, offset))

    def efficient(q, k, v, bias, keep_lse, dropout=0.0, causal=False):
        assert bias is None and keep_lse
        return forward("efficient", q, k, v, dropout, causal)

    def efficient_backward(do, q, k, v, bias, o, lse, seed, offset, dropout, mask, causal=False):
        assert bias is None and mask == [True, True, True, False]
        return *backward("efficient", do, q, k, v, o, lse, dropout, causal, (seed, offset)), torch.empty(0)

    def addmm(c, a, b, out_dtype, *, out):
        cuda.calls.append("addmm into fp32")
        assert a.dtype == b.dtype and a.itemsize == 2 and c.dtype == out.dtype == out_dtype == torch.float32
        return out.copy_(c + a.float() @ b.float())

    pairs = {"flash": (flash, flash_backward), "cudnn": (cudnn, cudnn_backward)}
    pairs["efficient"] = efficient, efficient_backward
    operators = {"addmm.dtype_out": addmm}
    for name, functions in pairs.items():
        operators |= {f"_scaled_dot_product_{name}_attention{end}": f for end, f in zip(("", "_backward"), functions)}
    return operators


@contextmanager
def gpu(capability=(8, 0), where="cpu", cuda=None):
    """A Device that takes the CUDA branch everywhere. With where="meta", PyTorch's own shape functions run instead."""
    cuda = cuda or Cuda(capability)
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, function in _operators(cuda).items():
            library.impl(name, function, "CPU")
        library.impl("addmm.dtype_out", lambda c, a, b, dtype, *, out: out, "Meta", allow_override=True)  # 2.11's fails
    device = Device(torch.device(where), cuda)
    try:
        with mock.patch("llmpy.triton_kernels._launch", lambda *a, **k: None) if device.triton else nullcontext():
            yield device
    finally:
        library._destroy()


@contextmanager
def one_rank_of(world, rank=0):
    """A process group whose collectives send nothing."""
    if world > 1:
        c10d.init_process_group("fake", rank=rank, world_size=world, store=FakeStore())
    try:
        yield
    finally:
        if world > 1:
            c10d.destroy_process_group()
