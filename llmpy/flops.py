"""How much arithmetic a step is, and how much a device can do."""

import re
import time
from argparse import Namespace
from functools import cache

import torch

from llmpy.config import Config
from llmpy.device import Device

# Dense bf16 TFLOP/s, by the name that the driver gives. TF32 is half of it.
_CARDS = {r"\bA100\b": 312, r"\bH100 PCIe": 756, r"\bH100 (80GB HBM3|SXM)": 989, r"\bH200$": 989}


def per_token(config: Config, T: int) -> int:
    """6 for each parameter, plus 6·L·C·T for causal attention, as llm.c counts. nanoGPT counts 12·L·C·T."""
    L, C = config.L, config.C
    parameters = L * (12 * C * C + 13 * C) + (config.V + config.maxT + 2) * C
    return 6 * parameters + 6 * L * C * T


def peak(device: Device, args: Namespace) -> float | None:
    """The FLOP/s that MFU is a share of, or None if that is not known."""
    if args.peak_tflops:
        return 1e12 * args.peak_tflops
    if device.cuda:
        known = [tflops for pattern, tflops in _CARDS.items() if re.search(pattern, device.name)]
        share = 1 if args.dtype != "float32" else 0.5 if args.tensorcores else 0
        return 1e12 * known[0] * share if known and share else None
    return matmul_ceiling(device.where, getattr(torch, args.dtype)) if device.where.type == "cpu" else None


@cache
def matmul_ceiling(where: torch.device, dtype: torch.dtype, seconds: float = 0.3) -> float:
    """FLOP/s of the fastest of some square matmuls."""
    n = 8192 if where.type == "cuda" else 1024 if dtype.itemsize > 2 else 256  # half precision can crawl on a CPU
    a, b, out = (torch.full((n, n), 0.01, dtype=dtype, device=where) for _ in range(3))
    best, end = 0.0, time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not best:
        torch.mm(a, b, out=out)[0, 0].item()  # reading the result waits for it
        best = max(best, 2 * n**3 / (time.perf_counter() - start))
    return best
