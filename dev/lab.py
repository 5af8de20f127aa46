"""The bench that every op's file uses: check each version, then time the right ones.

python -m dev.lab runs every op. python -m dev.lab FILE.py runs the ops that the file defines.
"""

import argparse
import importlib.util
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from torch import Tensor

import dist
import kernels
from dev import bench, contenders
from dev.probe import watched
from dist import Device, UserError
from kernels import Kernels
from llmpy import machine, twins
from llmpy.architectures import family, find_edits, head_size, key_value_heads, llama, op_of
from llmpy.console import warn
from llmpy.report import Limits, Work, least_work
from llmpy.twins.cases import TOLERANCE, Case, check, disagreement, guarded
from llmpy.twins.choice import GROUPED_PARTS, attention_operators, read_file
from train_gpt2 import Config

LLAMA_OPS = ["lookup", "rmsnorm", "rope", "repeat_kv", "grouped_attention", "swiglu"]
OPS = ["encoder", "layernorm", "matmul", "gelu", "attention", "head", "classifier", "norm", "adamw", "muon"]
OPS += LLAMA_OPS
AWKWARD = [(Config(1, 1, 8, 2), 1, 1), (Config(1, 3, 24, 129), 3, 7), (Config(1, 5, 200, 1001), 1, 131)]  # and B, T
AWKWARD += [(Config(1, 2, 32, 128), 2, 128)]  # whole tiles: at the other lengths, cuDNN's twin is really flash
AWKWARD_LLAMAS = [(llama.Config(1, 1, 8, 2, F=1), 1, 1), (llama.Config(1, 6, 48, 129, NKV=2, F=37), 3, 7)]
AWKWARD_LLAMAS += [(llama.Config(1, 5, 200, 9, NKV=1, F=203), 1, 131), (llama.Config(1, 4, 64, 128, NKV=2), 2, 128)]

Timed = dict[str, Callable[[Any], object]]  # a pass's name -> how to call it on k


@dataclass
class Version:
    """Functions with the names and signatures of kernels.py's; or the name of a version that the trainer ships.

    Or a file of such functions, which is read only if this device can run the version.
    """

    functions: str | dict[str, Callable[..., Any]] | Path
    gain: str
    dtype: torch.dtype | None = torch.float64  # the widest that it takes, for the check; None for the timed one
    name: str = ""  # for --versions. One that the trainer ships has that name, as one word

    def __post_init__(self) -> None:
        if isinstance(self.functions, str) and not self.name:
            self.name = "-".join(re.findall(r"\w+", self.functions.lower()))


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


def plain_kernels() -> Kernels:
    """Those of kernels.py and llama.py. If you have added one of Llama's ops to kernels.py, yours is taken."""
    of_llama = llama.Config(1, 1, 2).arch.new_kernels
    return Kernels(**{name: function for name, function in of_llama.items() if not hasattr(kernels, name)})


def _awkward(op: str) -> Sequence[tuple[Config, int, int]]:
    return AWKWARD_LLAMAS if op in LLAMA_OPS else AWKWARD


def is_edited(op: str) -> bool:
    """One of Llama's ops counts as edited if you have added it to kernels.py."""
    ops = {op, *GROUPED_PARTS} if op == "grouped_attention" else {op}
    edited = find_edits(Config(1, 1, 2)).ops | find_edits(llama.Config(1, 1, 2)).ops
    return bool(ops & {*edited, *(name for name in LLAMA_OPS if hasattr(kernels, f"{name}_forward"))})


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton") is not None


def _obstacle(op: str, version: Version, device: Device, sizes: Sizes) -> str:
    """Why a version cannot be tried, if it cannot."""
    name, hs = version.functions, head_size(sizes.config)
    if name in ("flash (CPU)", "flash", "cuDNN", "efficient"):
        grouped = op == "grouped_attention"  # its checks have fewer key-value heads, whatever the timed size has
        can_run = name in attention_operators(device, sizes.dtype, hs, sizes.T, grouped)
    elif name == "fused" and (op == "head" or (op == "matmul" and not device.is_cuda)):
        can_run = not device.is_cuda and sizes.dtype.itemsize > 2
    elif op == "matmul" and name in ("fused", "Triton"):
        can_run = device.is_cuda and sizes.dtype.itemsize == 2
    elif name == "tiled":
        can_run = not device.is_cuda and sizes.dtype == torch.bfloat16
    elif op == "attention" and version.name == "triton" and _interpreting():
        can_run = sizes.dtype != torch.bfloat16  # the interpreter's bf16 products are wrong
    else:
        can_run = version.name != "triton" or device.triton or _interpreting()
    return "" if can_run else "not for this device"


def problem(op: str, k: Any, dtype: torch.dtype, where: torch.device) -> str | None:
    """k in `dtype`, against the plain kernels in float64."""
    for config, B, T in _awkward(op):
        expected = Case(config, B, T, torch.float64, torch.device("cpu")).run(op, plain_kernels())
        try:
            got = Case(config, B, T, dtype, where).run(op, guarded(k, plain_kernels()))
            found = disagreement(got, expected, TOLERANCE[dtype], False)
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


def _arguments(versions: dict[str, list[Version]], argv: list[str] | None) -> argparse.Namespace:
    """`versions` are those of each op that is to be run."""
    listing = [
        f"versions of {op}:\n" + "".join(f"  {n}. {v.name:10} {v.gain}\n" for n, v in enumerate(ours, 1))
        for op, ours in versions.items()
    ]
    parser = argparse.ArgumentParser(
        prog=f"python -m dev.{next(iter(versions)) if len(versions) == 1 else 'lab'}",
        description=f"Checks each version of {', '.join(versions)} against the plain one, then times the right ones.",
        epilog="\n".join(listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("files", nargs="*", type=Path, help="your own versions, as for --kernels; see dev/my_gelu.py")
    parser.add_argument("--versions", nargs="+", metavar="NAME", help="only these of those below, by name or number")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="cpu or cuda")
    default = "d12:1x1024, or smollm2:1x1024 for Llama's ops; on a GPU, B is 8"
    parser.add_argument("--case", help=f"the size to time, as MODEL:BxT (default: {default})")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="the dtype to time (default: the trainer's)")
    parser.add_argument("--rounds", type=int, default=5, help="of timing, whose median is shown (default: 5)")
    args = parser.parse_args(argv)
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    picks = args.versions or []
    args.files += [Path(pick) for pick in picks if pick.endswith(".py")]  # a file that follows the names
    args.versions = [pick.lower() for pick in picks if not pick.endswith(".py")]
    names = dict.fromkeys(version.name for ours in versions.values() for version in ours)
    for pick in set(args.versions) - {*names, *(str(n + 1) for n in range(max(map(len, versions.values()))))}:
        parser.error(f"there is no version {pick}; choose among {', '.join(names)}")
    return args


def _right_ones(
    op: str, versions: list[Version], args: argparse.Namespace, device: Device, sizes: Sizes
) -> tuple[dict[str, Kernels], bool]:
    """The versions to time, by number and name as two cells of the table; and whether any version was wrong."""
    spec, edited = plain_kernels(), is_edited(op)
    plain, right, wrong = twins.functions(op, "plain", spec), {}, False
    files = [Version(read_file(path, spec), "Your file.", torch.float32, path.name) for path in args.files]
    for number, version in enumerate(versions + files, 1):
        functions, ours = version.functions, number <= len(versions)
        about = f"[{version.name}] {version.gain}" if version.name else version.gain
        if ours and args.versions and not {version.name, str(number)} & {*args.versions}:
            continue
        if isinstance(functions, dict) and not functions.keys() & plain.keys():
            obstacle = f"not tried, as it has no {' or '.join(plain)}"
        elif edited and ours and functions != "plain":
            obstacle = f"not tried, as it is for {op} as it was before your edit"
        else:
            obstacle = _obstacle(op, version, device, sizes)
        if obstacle:
            print(f"{number}. {obstacle}. {about}")
            continue
        functions = read_file(functions, spec) if isinstance(functions, Path) else functions
        k = spec.replace(**twins.functions(op, functions, spec) if isinstance(functions, str) else functions)
        found = problem(op, k, version.dtype or sizes.dtype, device.where)
        if not (found or ours):  # a fault may begin past the lengths that `problem` tries
            found = check(op, k, spec, Case(sizes.config, sizes.B, sizes.T, sizes.dtype, sizes.where))
            found = found and f"at the timed size: {found}"
        borrowed = [name for name in plain if getattr(k, name) is plain[name] and functions != "plain"]
        note = f" Its {borrowed[0]} is plain's, so that is not timed." if borrowed else ""
        # A function counts as Triton's if its file imports triton. So that covers a user's file too.
        in_triton = any("triton" in getattr(getattr(k, name), "__globals__", ()) for name in plain)
        if interpreted := in_triton and _interpreting():
            note = " Not timed, as Triton's interpreter says nothing about a GPU's speed."
        print(f"{number}. {f'WRONG {found}' if found else 'right'}. {about}{note}")
        wrong |= bool(found)
        if not (found or interpreted):
            right[f"{number} | {version.name}"] = k
    return right, wrong


def _has_its_own(k: Kernels, op: str, title: str) -> bool:
    """Whether a pass times a function of this version, and not one that it has borrowed from the plain version."""
    plain = twins.functions(op, "plain", plain_kernels())
    own = [name for name in plain if getattr(k, name) is not plain[name]]
    return len(own) in (0, len(plain)) or title.startswith((own[0].removeprefix(f"{op}_"), "both"))


def work_of(call: Callable[[Any], object], k: Kernels) -> Work:
    """The least work of a pass, which is that of the last kernel to return."""
    found = []

    def note(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        found.append(least_work(name, *args, **kwargs))
        return result

    call(watched(k, note))
    return found[-1]


def _run(op: str, versions: list[Version], timed: Callable[[Sizes], Timed], args: argparse.Namespace) -> int:
    try:
        device = dist.choose_device(args.device)
        model, B = "smollm2" if op in LLAMA_OPS else "d12", 8 if device.is_cuda else 1
        case = bench.workload(args.case or f"{model}:{B}x1024", args.device)
        config = case.config
        if op in LLAMA_OPS and family(config) != "llama":
            config = llama.Config(config.L, config.NH, config.C)
        dtype_name = args.dtype or contenders.default_dtype(device)
        dtype = getattr(torch, dtype_name)
        multiplies = op in ("matmul", "attention", "grouped_attention", "head")
        if multiplies and contenders.is_emulated(device, dtype_name):
            warn(f"{dtype_name} matmuls are emulated on this CPU, so they are slow; for speed, use --dtype float32")
        sizes = Sizes(config, case.B, case.T, dtype, device.where)
        machine.reuse_freed_memory()
        widths = f", NH={config.NH}, NKV={key_value_heads(config)}, F={vars(config)['F']}" if op in LLAMA_OPS else ""
        print(f"\n{op} on {device.name}, {dtype}, B={case.B}, T={case.T}, C={case.C}{widths}\n")
        try:
            Case(*_awkward(op)[0], torch.float64, torch.device("cpu")).run(op, plain_kernels())
        except (AttributeError, TypeError, ValueError):
            print(f"not tried: your edit changes what {op} takes or returns. To check it: python -m dev.gradcheck")
            return 1
        right, wrong = _right_ones(op, versions, args, device, sizes)
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
    if not right:
        return int(wrong)

    if op == "muon" and not device.is_cuda:  # a CPU iterates in fp32, whatever the weights' dtype
        dtype = torch.float32
    limits = Limits(machine.matmul_ceiling(device.where, dtype), machine.copy_ceiling(device.where))
    print(f"\nThe limits, as measured here: {limits}")
    print(f"\n| Pass | Version | Name | ms | GB/s | GFLOP/s | Limit | Share of the limit |\n{'|---' * 8}|")
    passes = timed(sizes)
    seconds_of = partial(_seconds, device=device, inputs=[(tensor, tensor.clone()) for tensor in sizes._inputs])
    for title, call in passes.items():
        work = work_of(call, next(iter(right.values())))
        racing = {label: k for label, k in right.items() if _has_its_own(k, op, title)}
        rounds = [{label: seconds_of(partial(call, k)) for label, k in racing.items()} for _ in range(args.rounds + 1)]
        for label in racing:
            seconds = median(times[label] for times in rounds[1:])  # the first round is the warm-up
            limit, share = limits.nearest(work, seconds)
            rates = f"{work.nbytes / seconds / 1e9:,.1f} | {work.flops / seconds / 1e9:,.1f}"
            print(f"| {title} | {label} | {1000 * seconds:.3f} | {rates} | {limit} | {share:.0%} |", flush=True)
    return int(wrong)


def run(op: str, versions: list[Version], timed: Callable[[Sizes], Timed], argv: list[str] | None = None) -> int:
    return _run(op, versions, timed, _arguments({op: versions}, argv))


def main(argv: list[str] | None = None) -> int:
    modules = {op: importlib.import_module(f"dev.{op}") for op in OPS}
    args = _arguments({op: module.VERSIONS for op, module in modules.items()}, argv)
    try:
        wanted = {op_of(name) for path in args.files for name in read_file(path, plain_kernels())} or {*OPS}
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
    if unknown := sorted(wanted - {*OPS}):
        raise SystemExit(f"error: the lab has no inputs for {unknown[0]}; the trainer checks it, with --kernels FILE")
    return max(_run(op, module.VERSIONS, module.timed, args) for op, module in modules.items() if op in wanted)


if __name__ == "__main__":
    raise SystemExit(main())
