"""The machine that a run is on: its memory, its rate of arithmetic, and settings that hold for a whole process."""

import ctypes
import itertools
import math
import os
import platform
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from dist import Device
from llmpy.architectures import head_name, tables
from llmpy.flags import SpeedFlags
from llmpy.twins import fused
from train_gpt2 import Config, Layout


class DescribedGpu(Device):
    """An absent GPU, for plans. It gets a GPU's defaults and kernels. It has no streams, and its tensors are empty."""

    def __init__(self, capability: tuple[int, int] = (8, 0)) -> None:
        super().__init__(torch.device("meta"))
        self._capability = capability

    @property
    def is_cuda(self) -> bool:
        return True

    @property
    def name(self) -> str:
        return "a CUDA GPU"

    @property
    def capability(self) -> tuple[int, int]:
        return self._capability


# ---------------------------------------------------------------------------------------------------------------------
# The host's memory


def _field(path: str, name: str) -> int | None:
    with suppress(OSError):
        if match := re.search(rf"^{name}:?\s+(\d+)", Path(path).read_text(), re.M):
            return int(match[1])
    return None


def free_memory() -> int:
    """Bytes that can be allocated without swapping, within a container's limit."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # the limit reads "max" where there is none
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - (_field("/sys/fs/cgroup/memory.stat", "anon") or 0))
    return free


def peak_resident() -> int:
    """The most memory that this process has held. psutil knows that only on Windows."""
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    memory = psutil.Process().memory_info()
    return 1024 * (_field("/proc/self/status", "VmHWM") or 0) or getattr(memory, "peak_wset", memory.rss)


def cached_share() -> float:
    """The fraction of this process's file reads that came from the page cache. Linux only."""
    return max(0, 1 - (_field("/proc/self/io", "read_bytes") or 0) / (_field("/proc/self/io", "rchar") or 1))


def for_the_node(nbytes: int) -> int:
    """What the ranks of this node need together, if each needs nbytes."""
    return nbytes * int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def reuse_freed_memory() -> None:
    """Makes glibc keep the memory that PyTorch frees, as CUDA's caching allocator does. It cannot be undone.

    By default each large tensor gets newly mapped memory, whose page faults cost more than writing the tensor.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


# ---------------------------------------------------------------------------------------------------------------------
# Speed: the FLOPs of a step, and the FLOP/s and bytes/s of a device

# NVIDIA's dense TFLOP/s with fp32 sums: (bf16 or fp16, TF32, fp32). A pattern must match the whole of the name that
# the driver gives, since a MIG slice, a virtual GPU and a laptop's chip each add to the name of a faster card.
_CARDS = {
    r"Tesla T4": (65, 8.1, 8.1),  # it has no TF32
    r"GeForce RTX 3090": (71, 35.6, 35.6),
    r"GeForce RTX 4090": (165.2, 82.6, 82.6),
    r"L4": (121, 60, 30.3),
    r"L40S": (362, 183, 91.6),
    r"A100(-(SXM4?|PCIE)-\d+GB| 80GB PCIe)?": (312, 156, 19.5),
    r"H100 PCIe": (756, 378, 51),
    r"H100 NVL": (835, 417.5, 60),
    r"H100 (80GB HBM3|SXM\S*( \d+GB)?)|H200|GH200( \d+GB?( HBM3e?)?)?": (989, 494.5, 67),
    r"B200": (2250, 1100, 75),
}

# Any one of these gives a CPU fast matmuls in that dtype. The last name of each is Arm's.
_CPU_INSTRUCTIONS = {
    "bfloat16": ("amx_bf16", "avx512_bf16", "bf16"),
    "float16": ("amx_fp16", "avx512_fp16", "fp16_arith"),
}


def count_parameters(config: Config) -> int:
    """The parameters in the shape table, without the padding of wte and the head."""
    shapes = [(name, shape) for table in tables(config) for name, shape in table.items()]
    padded = "wte", head_name(config)
    return sum(math.prod((config.V, *shape[1:]) if name in padded else shape) for name, shape in shapes)


def flops_per_token(config: Config, T: int, scored: float = 1) -> int:
    """6 for each parameter, plus 6·L·C·T for causal attention, as llm.c counts. nanoGPT counts 12·L·C·T.

    Only the fraction `scored` of the tokens goes through the head.
    """
    only_looked_up = 0 if head_name(config) == "wte" else config.V * config.C  # wte, if the head does not use it
    skipped = round((1 - scored) * config.V * config.C)
    return 6 * (count_parameters(config) - only_looked_up - skipped) + 6 * config.L * config.C * T


def muon_flops(config: Config, layout: Layout) -> int:
    """The FLOPs of Muon's update of one chunk, for matrices in GPT-2's proportions. MFU leaves them out."""
    return 25 * config.C * layout.n_muon


def cpu_is_fast_in(dtype: str) -> bool:
    """Whether this CPU has instructions for matmuls in a 16-bit dtype, and PyTorch has oneDNN, which uses them."""
    found = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and any(found.get(name) for name in _CPU_INSTRUCTIONS[dtype])


def slow_dtype_warning(device: Device, dtype: str) -> str:
    """Empty, unless this device is a CPU that has to emulate matmuls in this dtype."""
    if device.name != "cpu" or dtype not in _CPU_INSTRUCTIONS or cpu_is_fast_in(dtype):
        return ""
    return (
        f"{dtype} matmuls are emulated on this CPU, so they are several times slower than float32 ones; "
        "for speed, use --dtype float32"
    )


def precision_for(device: Device, tensorcores: int) -> str:
    """PyTorch's name for the precision of a run's fp32 matmuls."""
    return "high" if device.is_cuda and tensorcores else "highest"  # high is TF32


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """Sets the precision inside the `with`. Afterwards it restores PyTorch's global and per-backend settings."""
    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    overall, each = "highest", (cuda.fp32_precision, cpu.fp32_precision)
    with suppress(RuntimeError):  # raised once a backend has been set separately
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        cuda.fp32_precision, cpu.fp32_precision = each


def published_peak(device: Device, speed: SpeedFlags) -> float | None:
    """The maker's FLOP/s for this card at the run's precision, if the table has them."""
    for pattern, (half, tf32, fp32) in _CARDS.items():
        if re.fullmatch(pattern, device.name.removeprefix("NVIDIA ")):
            return 1e12 * (half if speed.dtype != "float32" else tf32 if speed.tensorcores else fp32)
    return None


def peak_flops(device: Device, speed: SpeedFlags, given_tflops: float | None) -> float | None:
    """The FLOP/s that MFU is measured against: given, published or else measured. None on MPS."""
    if given_tflops:
        return 1e12 * given_tflops
    if published := published_peak(device, speed):
        return published
    if device.where.type not in ("cpu", "cuda"):
        return None
    return matmul_ceiling(device.where, getattr(torch, speed.dtype), precision=precision_for(device, speed.tensorcores))


@cache
def matmul_ceiling(where: torch.device, dtype: torch.dtype, seconds: float = 0.3, precision: str = "") -> float:
    """FLOP/s of the fastest of some square matmuls. `precision` is PyTorch's setting for fp32, if not the current."""
    try:
        with matmul_precision(precision or torch.get_float32_matmul_precision()):
            return _fastest_matmul(where, dtype, seconds)
    finally:
        _forget_memory(where)


def _forget_memory(where: torch.device) -> None:
    """A measurement's tensors must not count as the run's memory."""
    if where.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(where)


def _fastest_matmul(where: torch.device, dtype: torch.dtype, seconds: float) -> float:
    emulated = dtype.itemsize == 2 and not cpu_is_fast_in(str(dtype).removeprefix("torch."))
    n = 8192 if where.type == "cuda" else 256 if emulated else 1024  # an emulated matmul of 1024 can take seconds
    a, b, out = (torch.full((n, n), 0.01, dtype=dtype, device=where) for _ in range(3))
    products = [lambda: torch.mm(a, b, out=out)]
    if fused.suits_onednn(a, b):  # a step uses oneDNN too, and must not exceed this ceiling
        products.append(lambda: fused.onednn_linear(a, b))
    products[0]()[0, 0].item()  # not timed: starting cuBLAS alone can outlast `seconds`
    best, end, turns = 0.0, time.perf_counter() + seconds, itertools.cycle(products)
    while (start := time.perf_counter()) < end or not best:
        next(turns)()[0, 0].item()  # reading the result waits for it
        best = max(best, 2 * n**3 / (time.perf_counter() - start))
    return best


@cache
def copy_ceiling(where: torch.device) -> float:
    """Bytes read and written in a second, by the fastest of some copies.

    The tensors are larger than most caches. On a CPU they are small enough to stay below a profiled run's peak memory.
    """
    a, b = torch.ones(2, 1 << (26 if where.type == "cuda" else 24), device=where)
    best, copies = 0.0, 8
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(copies):
            a.copy_(b)
        a[0].item()  # reading the result waits for it
        best = max(best, copies * 2 * a.nbytes / (time.perf_counter() - start))
    del a, b
    _forget_memory(where)
    return best
