"""The machine that a run is on: its memory, its rate of arithmetic, and settings that hold for a whole process."""

import ctypes
import math
import os
import platform
import re
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import torch
from torch import Tensor

from dist import Device
from llmpy import lora
from llmpy.architectures import head_name, head_size, tables
from llmpy.flags import Settings
from llmpy.twins import fused
from train_gpt2 import Config, Layout


class DescribedGpu(Device):
    """An absent GPU, for plans. It gets a GPU's defaults and kernels. It has no streams, and its tensors are empty."""

    is_cuda, name, capability = True, "a CUDA GPU", (8, 0)

    def __init__(self, capability: tuple[int, int] = capability) -> None:
        super().__init__(torch.device("meta"))
        self.capability = capability


def _field(path: str, name: str) -> int:
    match = os.path.exists(path) and re.search(rf"^{name}:?\s+(\d+)", Path(path).read_text(), re.M)
    return int(match[1]) if match else 0


def free_memory() -> int:
    """Bytes that each rank of this node can allocate without swapping, within a container's limit."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # the limit reads "max" where there is none
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - _field("/sys/fs/cgroup/memory.stat", "anon"))
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def peak_resident() -> int:
    """The most memory that this process has held. Linux's getrusage would count its parent's too."""
    return 1024 * _field("/proc/self/status", "VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reuse_freed_memory() -> None:
    """Makes glibc keep the memory that PyTorch frees, which saves page faults. It cannot be undone."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
        ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD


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
_CPU_INSTRUCTIONS = {"bfloat16": "amx_bf16 avx512_bf16 bf16", "float16": "amx_fp16 avx512_fp16 fp16_arith"}


def count_parameters(config: Config) -> int:
    """The parameters in the shape table, without the padding of wte and the head."""
    shapes = [(name, shape) for table in tables(config) for name, shape in table.items()]
    padded = "wte", head_name(config)
    return sum(math.prod((config.V, *shape[1:]) if name in padded else shape) for name, shape in shapes)


def flops_per_token(config: Config, T: int, scored: float = 1, lora_rank: int = 0) -> int:
    """6 for each parameter, or 4 if it is frozen, plus 6·L·C·T for attention. A fraction `scored` reaches the head."""
    only_looked_up = 0 if head_name(config) == "wte" else config.V * config.C  # wte, if the head does not use it
    skipped = round((1 - scored) * config.V * config.C)
    attention = config.L * config.NH * head_size(config) * T  # NH * hs is usually C
    multiplied = count_parameters(config) - only_looked_up - skipped
    return (4 if lora_rank else 6) * multiplied + 6 * (lora.count_trained(config, lora_rank) + attention)


def muon_flops(config: Config, layouts: list[Layout]) -> int:
    """The FLOPs of Muon's update of these chunks, for matrices in GPT-2's proportions. MFU leaves them out."""
    return 25 * config.C * sum(layout.n_muon for layout in layouts)


def cpu_is_fast_in(dtype: str) -> bool:
    """Whether this CPU has instructions for matmuls in a 16-bit dtype, and PyTorch has oneDNN, which uses them."""
    found = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and any(map(found.get, _CPU_INSTRUCTIONS[dtype].split()))


@contextmanager
def tensor_cores(device: Device, wanted: int) -> Iterator[None]:
    """Inside the `with`, a GPU's fp32 matmuls use TF32 if that is wanted. Other fp32 matmuls are exact."""
    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    overall, before = "highest", (cuda.fp32_precision, cpu.fp32_precision)
    with suppress(RuntimeError):  # raised once a backend has been set separately
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if device.is_cuda and wanted else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        cuda.fp32_precision, cpu.fp32_precision = before


def peak_flops(device: Device, s: Settings) -> tuple[float, str]:
    """The FLOP/s that MFU is measured against, and where that figure comes from. It is 0 on MPS."""
    if s.peak_tflops:
        return 1e12 * s.peak_tflops, "given for each device by --peak_tflops"
    for pattern, (half, tf32, fp32) in _CARDS.items():
        if re.fullmatch(pattern, device.name.removeprefix("NVIDIA ")):
            tflops = half if s.dtype != "float32" else tf32 if s.tensorcores else fp32
            return 1e12 * tflops, "this card's published dense peak"
    if device.where.type not in ("cpu", "cuda"):
        return 0, ""
    measured = matmul_ceiling(device.where, getattr(torch, s.dtype))
    return measured, "measured here; a published peak would give less MFU" if device.is_cuda else "measured here"


def matmul_ceiling(where: torch.device, dtype: torch.dtype, seconds: float = 0.3) -> float:
    """FLOP/s of the fastest of some square matmuls, at the precision that PyTorch is set to."""
    emulated = dtype.itemsize == 2 and not cpu_is_fast_in(str(dtype).removeprefix("torch."))
    n = 8192 if where.type == "cuda" else 256 if emulated else 1024  # an emulated matmul of 1024 can take seconds
    a, b, out = (torch.full((n, n), 0.01, dtype=dtype, device=where) for _ in range(3))
    products = [partial(torch.mm, a, b, out=out)]
    if fused.suits_onednn(a, b):  # a step uses oneDNN too, and must not exceed this ceiling
        products.append(partial(fused.onednn_linear, a, b))
    return 2 * n**3 / min(_fastest(product, seconds / len(products)) for product in products)


def copy_ceiling(where: torch.device) -> float:
    """Bytes read and written in a second, by the fastest of some copies of a tensor that outgrows most caches."""
    a, b = torch.ones(2, 1 << (26 if where.type == "cuda" else 24), device=where)
    return 8 * 2 * a.nbytes / _fastest(lambda: [a.copy_(b) for _ in range(8)][-1], 0.1)


def _fastest(work: Callable[[], Tensor], seconds: float) -> float:
    """The shortest time of some calls. Reading a value of the result waits for the device."""
    work().view(-1)[0].item()  # not timed: starting cuBLAS alone can outlast `seconds`
    best, end = math.inf, time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or best == math.inf:
        work().view(-1)[0].item()
        best = min(best, time.perf_counter() - start)
    return best
