"""Chooses, for each op, the fastest version that this device has and that may replace the function in kernels.py.

A twin is used only if that function is unedited, and only if the two agree on this device.
"""

import difflib
import importlib
import inspect
import runpy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import kernels
from dist import Device, UserError
from kernels import Kernels
from llmpy.architectures import (
    Edits,
    default_kernels,
    find_edits,
    functions_of,
    kernel_digest,
    key_value_heads,
    op_of,
    with_config,
)
from llmpy.console import warn
from llmpy.flags import KERNEL_CHOICES, SpeedFlags
from llmpy.twins import fused, fused_llama
from llmpy.twins.cases import LLAMA_OPS, OPS, Case, check
from llmpy.twins.probe import Probe, shallow
from train_gpt2 import Config

TRITON_OPS = ("layernorm", "matmul", "gelu", "classifier", "adamw")
TRITON_LLAMA_OPS = ("rmsnorm", "rope", "swiglu")
GROUPED_PARTS = {"repeat_kv", "attention"}  # the ops that grouped_attention calls, and that its twins skip
# With --compile 1. For these ops, a CPU runs the compiled text of kernels.py more slowly than the fused twin.
_COMPILED_ON_A_CPU = {"gelu": "compiled twin", "adamw": "compiled twin", "classifier": "fused"}
_MODULES = {"Triton": "llmpy.twins.triton_kernels", "compiled twin": "llmpy.twins.compiled"}  # slow to import

Functions = dict[str, Callable[..., Any]]


class KernelSet(Kernels):
    chosen: dict[str, str]  # for each op, the name of its version
    _shown: dict[str, str]  # the version to show in the banner, for each op or function that the step calls
    stands_for: dict[str, tuple[object, str]]  # each function, with the digest of the code that it replaces

    def __str__(self) -> str:
        ops: dict[str, list[str]] = {}
        for op, version in getattr(self, "_shown", self.chosen).items():
            ops.setdefault(version, []).append(op)
        for name, (function, digest) in getattr(self, "stands_for", {}).items():
            if function is getattr(kernels, name, None) and kernel_digest(kernels, name) != digest:
                ops.setdefault("CHANGED since, through a helper or a constant", []).append(name)
        return "; ".join(f"{version}: {', '.join(names)}" for version, names in ops.items())


def _prefers_cudnn(device: Device) -> bool:
    """PyTorch's own rule: Hopper and the data-centre Blackwells, with a cuDNN newer than 9.15.0."""
    try:
        return device.capability in ((9, 0), (10, 0), (10, 3)) and (torch.backends.cudnn.version() or 0) > 91500
    except RuntimeError:  # another cuDNN on LD_LIBRARY_PATH hides PyTorch's
        return False


def attention_operators(
    device: Device, dtype: torch.dtype, hs: int, T: int = fused.CUDNN_TILE, grouped: bool = False
) -> list[str]:
    """The fused attention operators that can take this problem, best first. `grouped` means that NKV is below NH."""
    if not device.is_cuda:
        return ["flash (CPU)"]
    half, capability = dtype.itemsize == 2, device.capability
    flash = half and capability >= (8, 0) and hs % 8 == 0
    usable = {
        "cuDNN": flash and hs <= 128 and T % fused.CUDNN_TILE == 0 and _prefers_cudnn(device),
        "flash": flash and hs <= 192,
        "efficient": dtype != torch.float64 and hs % (8 if half else 4) == 0 and not grouped,
    }
    return [name for name in usable if usable[name]]


def _versions(op: str, config: Config, device: Device, speed: SpeedFlags, T: int, edits: Edits) -> list[str]:
    """The versions of an op that are worth trying, best first."""
    dtype = getattr(torch, speed.dtype)
    if op not in map(op_of, edits.called):
        return ["plain"]
    bare = speed.kernels == "plain" or device.where.type == "mps" or op in edits.ops
    if op in ("encoder", "lookup"):  # a CPU always adds in a fixed order, so there a twin would make the same calls
        return ["fused", "plain"] if device.is_cuda and not bare else ["plain"]
    hs = config.C // config.NH
    if op == "attention" and speed.flash and not bare:
        return [*attention_operators(device, dtype, hs, T), "plain"]
    if op == "grouped_attention":
        if bare or not speed.flash or edits.ops & GROUPED_PARTS:
            return ["plain"]
        return [*attention_operators(device, dtype, hs, T, key_value_heads(config) < config.NH), "plain"]
    if op == "muon":  # all matmuls, so neither Triton nor the compiler has anything to add
        return ["plain"] if bare else ["fused", "plain"]
    wide_on_a_cpu = not device.is_cuda and dtype.itemsize > 2
    if op == "head":
        return ["fused", "plain"] if wide_on_a_cpu and not bare else ["plain"]
    if op == "matmul" and not device.is_cuda and dtype == torch.bfloat16 and not bare:
        return ["tiled", "plain"]
    if speed.compile and op in _COMPILED_ON_A_CPU and not device.is_cuda and not bare:
        return [_COMPILED_ON_A_CPU[op], "compiled"]
    if speed.compile and op != "matmul":
        return ["compiled"]
    if (
        bare
        or op in ("attention", "repeat_kv")
        or (op == "matmul" and not (wide_on_a_cpu or device.is_cuda and dtype.itemsize == 2))
    ):
        return ["plain"]
    if op in TRITON_OPS + TRITON_LLAMA_OPS and speed.kernels != "fused" and device.triton and dtype != torch.float64:
        return ["Triton", "fused", "plain"]
    return ["fused", "plain"]


def expected(config: Config, device: Device, speed: SpeedFlags, T: int, edits: Edits | None = None) -> dict[str, str]:
    """What `choose` picks if every twin passes its check."""
    edits = edits or find_edits(config)
    ops = [*OPS, "muon"] if getattr(speed, "optimizer", "") == "muon" else OPS
    ops = [*ops, *(op for op in LLAMA_OPS if op in map(op_of, edits.called))]
    return {op: _versions(op, config, device, speed, T, edits)[0] for op in ops}


def functions(op: str, version: str, spec: object = kernels) -> Functions:
    """One version of one op. What a twin leaves out comes from `spec`, the plain kernels."""
    plain = {name: function for name, function in functions_of(spec).items() if op_of(name) == op}
    if version in fused.ATTENTION:
        return {name: fused.ATTENTION[version][name] for name in plain}
    if version == "compiled":
        return {name: _compiled(function) for name, function in plain.items()}
    if version == "tiled":
        return plain | {"matmul_backward": fused.tiled_matmul_backward}
    modules = {"plain": spec, "fused": fused_llama if op in LLAMA_OPS else fused}
    module = modules.get(version) or importlib.import_module(_MODULES[version])
    return {name: getattr(module, name, function) for name, function in plain.items()}


def choose(
    config: Config,
    device: Device,
    speed: SpeedFlags,
    T: int,
    B: int = 2,
    loss_chunk: int = 0,
    optimizer: str = "adamw",
) -> KernelSet:
    """For micro-batches of B x T tokens. Each twin is first run beside kernels.py, at this model's widths."""
    if speed.compile:
        _require_compiler(device)
    spec, dtype = default_kernels(config), getattr(torch, speed.dtype)
    edits, digests = find_edits(config, spec), {name: kernel_digest(spec, name) for name in functions_of(spec)}
    if optimizer != "muon":
        edits = replace(edits, called=tuple(name for name in edits.called if name != "muon"))
    case, chosen = Case(config, 2, 17, dtype, device.where), {}
    for op in dict.fromkeys([*OPS, *map(op_of, edits.called)]):
        for version in _versions(op, config, device, speed, T, edits):
            if (problem := _problem(op, version, spec, case)) is None:
                chosen[op] = version
                break
            warn(f"not using the {version} {op} kernel: {problem}", every_rank=True)

    found: Functions = {}
    for op, version in chosen.items():
        found |= functions(op, version, spec)
    if edits.changes_calls and device.where.type != "meta":
        probe = Probe(shallow(config), spec, device, dtype, 1 if T > 256 else 2, T)
        found |= _check_in_edited_block(found, chosen, probe)
    shown = {op: version for op, version in chosen.items() if op in map(op_of, edits.called)}
    shown |= {op: "as edited" if shown[op] == "plain" else "as edited, compiled" for op in shown if op in edits.ops}

    if speed.kernels not in KERNEL_CHOICES:
        path = Path(speed.kernels)
        theirs = _checked_file(path, spec, edits, device, Case(config, B, T, dtype, device.where), loss_chunk)
        if "grouped_attention" in chosen and GROUPED_PARTS & {*map(op_of, theirs)}:
            found |= functions("grouped_attention", "plain", spec)
            chosen["grouped_attention"] = shown["grouped_attention"] = "plain"
        for op in dict.fromkeys(map(op_of, theirs)):
            found |= (plain := functions(op, "plain", spec)) | {name: theirs[name] for name in plain if name in theirs}
            chosen[op], displaced = path.name, chosen[op]
            if missing := [name for name in plain if name not in theirs]:  # forward and backward must match
                del shown[op]
                shown |= {name: "plain" if name in missing else path.name for name in plain}
                if displaced != "plain":
                    warn(
                        f"{path} has no {missing[0]}, so that goes back from {displaced} to plain, which is "
                        "slower; define both to compare speeds"
                    )
            else:
                shown[op] = path.name
    if chosen.get("grouped_attention") not in (None, "plain", "compiled"):  # a twin, which need not call its parts
        shown = {op: version for op, version in shown.items() if op not in GROUPED_PARTS or version.endswith(".py")}
    found = functions_of(spec) | found
    stands_for = {name: (function, digests[name]) for name, function in found.items()}
    return KernelSet(**found, chosen=chosen, _shown=shown, stands_for=stands_for)


def _problem(op: str, version: str, spec: Kernels, case: Case) -> str | None:
    try:
        twin = spec.replace(**functions(op, version, spec))
    except ImportError as error:
        return str(error)
    if version in ("plain", "compiled") or case.where.type == "meta":
        return None
    problem = check(op, twin, spec, case)
    if version == "cuDNN" and not problem:  # so far only its fallback has run
        return check(op, twin, spec, Case(case.config, 2, fused.CUDNN_TILE, case.dtype, case.where))
    return problem


def _check_in_edited_block(found: Functions, chosen: dict[str, str], probe: Probe) -> Functions:
    """Tests the twins in an edited block, which may use them in new ways. Updates `chosen`; returns replacements."""
    twins = {name: f for name, f in found.items() if chosen[op_of(name)] not in ("plain", "compiled")}
    problems, overwrite = probe.compare(twins)
    changed = {name: preserving_dout(found[name]) for name in overwrite}
    for op, problem in {op_of(name): problem for name, problem in problems.items()}.items():
        warn(f"not using the {chosen[op]} {op} kernel in the edited block: {problem}", every_rank=True)
        chosen[op] = "plain"
        changed |= functions(op, "plain", probe.model.k)
    return changed


def preserving_dout(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a backward function that overwrites its dout, for a caller that needs dout again."""
    return lambda dout, *args, **kwargs: backward(dout.clone(), *args, **kwargs)


def read_file(path: Path, spec: object = kernels) -> Functions:
    """The kernels that a user's file defines."""
    known = functions_of(spec)
    try:
        found = runpy.run_path(str(path), run_name="user_kernels")
    except Exception as error:  # anything that their code can raise
        raise UserError(f"--kernels {path} does not load: {type(error).__name__}: {error}; correct it") from error
    for name, value in found.items():
        theirs = inspect.isfunction(value) and value.__module__ == "user_kernels" and not name.startswith("_")
        if theirs and name not in known:
            if op_of(name) in LLAMA_OPS and op_of(name) not in map(op_of, known):
                fix = "give --architecture llama, or a --model that is a Llama"
                raise UserError(f"{path} defines {name}, which only a Llama has; {fix}")
            close = difflib.get_close_matches(name, known, n=1)
            fix = f"did you mean {close[0]}?" if close else f"the kernels are {', '.join(known)}."
            homes = "kernels.py" if known.keys() <= vars(kernels).keys() else "kernels.py or the architecture's file"
            raise UserError(f"{path} defines {name}, which is not in {homes}; {fix} Start a helper's name with _")
    defined = {name: found[name] for name in known if found.get(name) not in (None, known[name])}
    if not defined:
        raise UserError(f"{path} defines no kernel; define any of {', '.join(known)}")
    return defined


def _checked_file(path: Path, spec: Kernels, edits: Edits, device: Device, run: Case, loss_chunk: int) -> Functions:
    """The file's functions, checked against kernels.py on small inputs and in a step of the run's own shape."""
    config = run.config
    theirs = {name: with_config(function, config) for name, function in read_file(path, spec).items()}
    if unused := [name for name in theirs if name not in edits.called]:
        fix = "use --optimizer muon" if unused[0] == "muon" else "call it in the block"
        raise UserError(f"{path} defines {unused[0]}, which the step never calls; take it out, or {fix}")

    def refuse(op: str, problem: str) -> UserError:
        home = "kernels.py" if op in (*OPS, "head", "muon") else "the architecture's file"
        fix = f"Correct it; or, to change the maths itself, edit {home}"
        return UserError(f"{op} in {path} is wrong: {problem}. {fix}")

    for op in [op for op in (*OPS, "head", "muon", *LLAMA_OPS) if op in map(op_of, theirs) and op not in edits.ops]:
        for B, T in (2, 17), (1, 1):
            if problem := check(op, spec.replace(**theirs), spec, Case(config, B, T, run.dtype, run.where)):
                raise refuse(op, problem)
    if device.where.type == "meta":
        return theirs
    config = shallow(config, vocabulary=bool({*map(op_of, theirs)} - {"layernorm", "attention", "gelu", "muon"}))
    optimizer = "muon" if "muon" in edits.called else "adamw"
    problems, overwrite = Probe(config, spec, device, run.dtype, run.B, run.T, loss_chunk, optimizer).compare(theirs)
    for name, problem in problems.items():
        raise refuse(op_of(name), f"at the run's B={run.B} and T={run.T}, {problem}")
    wanted_again = [name for name in overwrite if edits.changes_calls or name == "matmul_backward"]
    return theirs | {name: preserving_dout(theirs[name]) for name in wanted_again}


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    fast = torch.compile(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        if "lr" in kwargs:  # as a tensor, so that a new value does not mean compiling again
            kwargs["lr"] = torch.full_like(kwargs["t"], kwargs["lr"])
        return fast(*(x.detach() if isinstance(x, torch.Tensor) else x for x in args), **kwargs)

    return call


def _require_compiler(device: Device) -> None:
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(2, device=device.where))
    except Exception as error:  # inductor wraps whatever went wrong in classes that change between versions
        needs = "Triton and a C compiler" if device.is_cuda else "a C++ compiler (g++ or clang++, or one named by $CXX)"
        reason = str(error).strip().splitlines()[0]
        fix = "install them, or use --compile 0"
        raise UserError(f"--compile 1 needs {needs}, and Python's headers; {fix} ({reason})") from error
