"""The bench that every op's file uses: check each version, then time the right ones. python -m dev.lab runs all."""

import argparse
import importlib
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from torch import Tensor

import dist
from dev import bench, contenders
from dist import Device, UserError
from kernels import Kernels
from llmpy import machine, twins
from llmpy.twins import TOLERANCE, Case, disagreement
from train_gpt2 import Config

OPS = ["encoder", "layernorm", "gelu", "attention", "classifier", "adamw"]
AWKWARD = [(Config(1, 1, 8, 2), 1, 1), (Config(1, 3, 24, 129), 3, 7), (Config(1, 5, 200, 1001), 1, 131)]  # and B, T
AWKWARD += [(Config(1, 2, 32, 128), 2, 128)]  # whole tiles: at the other lengths, cuDNN's twin is really flash

Timed = dict[str, tuple[Callable[[Any], object], float]]  # a pass's name -> how to call it on k, and its least work


@dataclass
class Version:
    """Functions with the names and signatures of kernels.py's; or the name of a version that the trainer ships."""

    functions: str | dict[str, Callable[..., Any]]
    gain: str
    dtype: torch.dtype | None = torch.float64  # the widest that it takes, for the check; None for the timed one


@dataclass
class Sizes:
    config: Config
    B: int
    T: int
    dtype: torch.dtype
    where: torch.device
    _inputs: list[Tensor] = field(default_factory=list)

    def random(self, *shape: int, wide: bool = False) -> Tensor:
        """A version may overwrite it: the values are put back before each timed call."""
        self._inputs.append(torch.randn(shape, dtype=torch.float32 if wide else self.dtype, device=self.where))
        return self._inputs[-1]

    def tokens(self, *shape: int) -> Tensor:
        return contenders.text_like(*shape, V=self.config.V).to(self.where)


def _can_run(name: object, device: Device, sizes: Sizes) -> bool:
    if name == "Triton":
        return device.triton or os.environ.get("TRITON_INTERPRET") == "1"
    if name in ("flash (CPU)", "flash", "cuDNN", "efficient"):
        return name in twins.attention_operators(device, sizes.dtype, sizes.config.C // sizes.config.NH, sizes.T)
    return True


def problem(op: str, k: Any, dtype: torch.dtype, where: torch.device) -> str | None:
    """k in `dtype`, against kernels.py in float64."""
    for config, B, T in AWKWARD:
        expected = Case(config, B, T, torch.float64, torch.device("cpu")).run(op, Kernels())
        try:
            found = disagreement(Case(config, B, T, dtype, where).run(op, k), expected, TOLERANCE[dtype], False)
        except Exception as error:  # whatever the version raises
            found = f"{type(error).__name__}: {error}"
        if found:
            return f"at B={B}, T={T}, C={config.C}: {found}"
    return None


def _seconds(call: Callable[[], object], device: Device, inputs: Sequence[tuple[Tensor, Tensor]] = ()) -> float:
    """Of one call, among as many as fit in a twentieth of a second. `inputs` pairs each with the values to put back."""
    device.drain()
    end, events = time.perf_counter() + 0.05, list[tuple[Any, Any]]()
    while not events or (time.perf_counter() < end and len(events) < 30):
        for tensor, values in inputs:
            tensor.copy_(values)
        before = device.event()
        call()
        events.append((before, device.event()))
    device.drain()
    return mean(before.elapsed_time(after) for before, after in events) / 1000


@cache
def _bandwidth(name: str) -> float:
    device = dist.choose_device(name)
    a, b = torch.zeros(2, 1 << 26, device=device.where)
    return 2 * a.nbytes / min(_seconds(lambda: a.copy_(b), device) for _ in range(4))


def run(op: str, versions: list[Version], timed: Callable[[Sizes], Timed], argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=f"Checks, then times, each version of {op}.")
    parser.add_argument("files", nargs="*", type=Path, help="your own versions, as for --kernels")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--case", help="MODEL:BxT (default: d12:1x1024, or d12:8x1024 on a GPU)")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    try:
        device, plain = dist.choose_device(args.device), twins.functions(op, "plain")
        versions = versions + [Version(twins.read_file(path), f"{path}.", torch.float32) for path in args.files]
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
    work = bench.workload(args.case or ("d12:8x1024" if device.is_cuda else "d12:1x1024"), args.device)
    dtype = torch.bfloat16 if device.capability >= (8, 0) else torch.float32
    sizes, right, status = Sizes(work.config, work.B, work.T, dtype, device.where), {}, 0
    machine.reuse_freed_memory()

    print(f"\n{op} on {device.name}, {dtype}, B={work.B}, T={work.T}, C={work.C}\n")
    for number, version in enumerate(versions, 1):
        name = version.functions
        if not _can_run(name, device, sizes):
            print(f"{number}. not for this device. {version.gain}")
            continue
        k = Kernels(**twins.functions(op, name) if isinstance(name, str) else plain | name)
        found = problem(op, k, version.dtype or dtype, device.where)
        print(f"{number}. {f'WRONG {found}' if found else 'right'}. {version.gain}")
        status |= bool(found)
        if not found:
            right[number] = k

    arithmetic = op == "attention"
    ceiling = machine.matmul_ceiling(device.where, dtype) if arithmetic else _bandwidth(args.device)
    unit = "GFLOP/s" if arithmetic else "GB/s"
    print(f"\n| Pass | Version | ms | {unit} | Of the measured {ceiling / 1e9:,.0f} {unit} |\n{'|---' * 5}|")
    passes = timed(sizes)
    seconds_of = partial(_seconds, device=device, inputs=[(tensor, tensor.clone()) for tensor in sizes._inputs])
    for title, (call, amount) in passes.items():
        rounds = [{n: seconds_of(partial(call, k)) for n, k in right.items()} for _ in range(args.rounds + 1)]
        for number in right:
            seconds = median(times[number] for times in rounds[1:])  # the first round is the warm-up
            rate = amount / seconds
            print(
                f"| {title} | {number} | {1000 * seconds:.3f} | {rate / 1e9:,.1f} | {rate / ceiling:.0%} |", flush=True
            )
    return status


def main(argv: list[str] | None = None) -> int:
    modules = {op: importlib.import_module(f"dev.{op}") for op in OPS}
    return max(run(op, module.VERSIONS, module.timed, argv) for op, module in modules.items())


if __name__ == "__main__":
    raise SystemExit(main())
