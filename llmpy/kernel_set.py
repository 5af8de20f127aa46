"""Chooses, for each op, the fastest version that this device has and that agrees with kernels.py."""

import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace

import torch

from llmpy import fused
from llmpy.config import Config
from llmpy.device import Device
from llmpy.kernel_check import OPS, Case, check

Functions = dict[str, Callable[..., object]]


class Kernels(SimpleNamespace):
    """The functions of kernels.py, some replaced by twins. `chosen` maps each op to the name of its version."""

    chosen: dict[str, str]

    def replace(self, **functions: object) -> "Kernels":
        return Kernels(**(vars(self) | functions))

    def __str__(self) -> str:
        ops: dict[str, list[str]] = {}
        for op, version in self.chosen.items():
            ops.setdefault(version, []).append(op)
        return "; ".join(f"{version}: {', '.join(names)}" for version, names in ops.items())


def _defined(op: str, module: object) -> Functions:
    return {name: getattr(module, name) for name in OPS[op] if hasattr(module, name)}


def attention_operators(cuda: bool, capability: tuple[int, int], dtype: torch.dtype, hs: int) -> list[str]:
    """The fused attention operators that can take this problem, best first."""
    if not cuda:
        return ["flash (CPU)"]
    half = dtype.itemsize == 2
    flash = half and capability >= (8, 0) and hs % 8 == 0
    efficient = dtype != torch.float64 and hs % (8 if half else 4) == 0
    usable = {
        "cuDNN": flash and capability >= (9, 0) and hs <= 128,
        "flash": flash and hs <= 192,
        "efficient": efficient,
    }
    return [name for name in usable if usable[name]]


def _twins(op: str, config: Config, device: Device, dtype: torch.dtype) -> list[tuple[str, Functions]]:
    """The versions of an op that are worth trying, best first."""
    if op == "attention":
        names = attention_operators(bool(device.cuda), device.capability, dtype, config.C // config.NH)
        return [(name, dict(zip(OPS[op], fused.ATTENTION[name]))) for name in names]
    if op == "encoder" or (op == "matmul" and not (device.cuda and dtype.itemsize == 2)):
        return []  # kernels.py already makes the calls that a twin would
    return [("fused", _defined(op, fused))]


def choose(
    spec: ModuleType, config: Config, device: Device, dtype: torch.dtype, *, kernels: str = "auto", flash: bool = True
) -> Kernels:
    """`spec` is kernels.py; the options are the flags of the same names."""
    k = Kernels(**{name: getattr(spec, name) for names in OPS.values() for name in names})
    k.chosen = dict.fromkeys(OPS, "plain")
    if kernels == "plain" or device.where.type == "mps":
        return k
    case = Case(config, 2, 16, dtype, device.where)
    for op in OPS:
        for version, functions in _twins(op, config, device, dtype) if flash or op != "attention" else []:
            twin = k.replace(**functions)
            problem = None if device.where.type == "meta" else check(op, twin, spec, case)
            if problem is None:
                k, k.chosen[op] = twin, version
                break
            print(f"warning: not using the {version} {op} kernel: {problem}", file=sys.stderr)
    return k
