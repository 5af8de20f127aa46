"""How much arithmetic a step is, and how much a device can do."""

import time

import torch

from llmpy.config import Config


def per_token(config: Config, T: int) -> int:
    """6 for each parameter, plus 6·L·C·T for causal attention, as llm.c counts. nanoGPT counts 12·L·C·T."""
    L, C = config.L, config.C
    parameters = L * (12 * C * C + 13 * C) + (config.V + config.maxT + 2) * C
    return 6 * parameters + 6 * L * C * T


def matmul_ceiling(where: torch.device, dtype: torch.dtype, seconds: float = 0.3) -> float:
    """FLOP/s of the fastest of some square matmuls."""
    n = 8192 if where.type == "cuda" else 1024 if dtype.itemsize > 2 else 256  # half precision can crawl on a CPU
    a, b, out = (torch.full((n, n), 0.01, dtype=dtype, device=where) for _ in range(3))
    best, end = 0.0, time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not best:
        torch.mm(a, b, out=out)[0, 0].item()  # reading the result waits for it
        best = max(best, 2 * n**3 / (time.perf_counter() - start))
    return best
