"""Chooses, for each op that is not edited, the fastest version that agrees with kernels.py on this device."""

import importlib
import inspect
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import kernels
from dist import Device, UserError
from kernels import Kernels
from llmpy.architectures import Edits, find_edits, functions_of, head_size, key_value_heads, op_of, with_config
from llmpy.console import warn
from llmpy.flags import KERNEL_CHOICES, Settings
from llmpy.twins import fused
from llmpy.twins.cases import OPS, Case, check
from train_gpt2 import Config

GROUPED_PARTS = {"repeat_kv", "attention"}  # the ops that grouped_attention calls, and that its twins skip
_NOT_COMPILED = ("encoder", "lookup", "matmul", "head", "grouped_attention", "muon")  # they have nothing to fuse
Functions = dict[str, Callable[..., Any]]


def versions(op: str, config: Config, device: Device, s: Settings, edits: Edits) -> list[str]:
    """The versions of an op that are worth trying, best first."""
    dtype, gpu, hs, T = getattr(torch, s.dtype), device.is_cuda, head_size(config), s.sequence_length
    half, triton = dtype.itemsize == 2, device.triton and s.kernels != "fused" and dtype != torch.float64
    in_a_block = triton and not edits.to_block  # Triton checks no shapes, and an edited block may pass it any
    attention = attention_operators(device, dtype, hs, T, op != "attention" and key_value_heads(config) < config.NH)
    table = [  # a version, the ops that it has, and whether it suits this run
        *[(name, ["attention"], s.flash) for name in attention],
        *[(name, ["grouped_attention"], s.flash and not edits.ops & GROUPED_PARTS) for name in attention],
        ("fused", ["gelu", "classifier", "adamw"], not gpu),  # on a CPU, these are faster than compiled code
        ("compiled", [op], s.compile and op not in _NOT_COMPILED),
        ("Triton", ["classifier", "adamw"], triton),
        ("Triton", ["layernorm", "gelu", "rmsnorm", "rope", "scaled_rope", "swiglu"], in_a_block),
        ("Triton", ["matmul"], in_a_block and half),
        ("tiled", ["matmul"], not gpu and dtype == torch.bfloat16),
        ("fused", ["matmul"], half if gpu else not half),
        ("fused", ["head"], not gpu and not half),
        ("fused", ["encoder", "lookup"], gpu),  # a CPU always adds in a fixed order, and needs no twin for that
        ("fused", ["layernorm", "gelu", "classifier", "norm", "adamw", "muon"], True),
        ("fused", ["rmsnorm", "rope", "scaled_rope", "swiglu"], True),
    ]
    found = [version for version, ops, suits in table if op in ops and suits]
    if s.kernels == "plain" or device.where.type == "mps" or op in edits.ops:
        found = [version for version in found if version == "compiled"]
    return [*dict.fromkeys(found), "plain"]


def _prefers_cudnn(device: Device) -> bool:
    """PyTorch's own rule: Hopper and the data-centre Blackwells, with a cuDNN newer than 9.15.0."""
    try:
        return device.capability in ((9, 0), (10, 0), (10, 3)) and (torch.backends.cudnn.version() or 0) > 91500
    except RuntimeError:  # another cuDNN on LD_LIBRARY_PATH hides PyTorch's
        return False


def attention_operators(device: Device, dtype: torch.dtype, hs: int, T: int = 0, grouped: bool = False) -> list[str]:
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


def functions(op: str, version: str, spec: object = kernels) -> Functions:
    """One version of one op. What a twin leaves out comes from `spec`, the plain kernels."""
    plain = {name: function for name, function in functions_of(spec).items() if op_of(name) == op}
    if version == "compiled":
        return {name: _compiled(function) for name, function in plain.items()}
    twins = {"plain": {}, "fused": vars(fused), "tiled": {"matmul_backward": fused.tiled_matmul_backward}}
    twins |= fused.ATTENTION
    found = vars(importlib.import_module("llmpy.twins.triton_kernels")) if version == "Triton" else twins[version]
    return {name: found.get(name, function) for name, function in plain.items()}


class KernelSet(Kernels):
    chosen: dict[str, str]  # for each op that the step calls, the name of its version
    stands_for: dict[str, tuple[object, str]]  # each function, with the digest of the edit that it runs, or ""

    def __str__(self) -> str:
        ops: dict[str, list[str]] = {}
        for op, version in self.chosen.items():
            ops.setdefault(version, []).append(op)
        return "; ".join(f"{version}: {', '.join(names)}" for version, names in ops.items())


def choose(config: Config, device: Device, s: Settings) -> KernelSet | None:
    """Each twin is first run beside kernels.py, at this model's widths. An edited new_model chooses for itself."""
    spec, edits = Kernels(**config.arch.new_kernels), find_edits(config)
    if "new_model" in edits.parts:
        if s.compile or s.kernels not in KERNEL_CHOICES:
            raise UserError("an edited new_model chooses its own kernels; drop --kernels and --compile")
        return None
    if s.compile:
        _require_compiler(device)
    ops = [op for op in dict.fromkeys(map(op_of, edits.called)) if op != "muon" or s.optimizer == "muon"]
    theirs = {} if s.kernels in KERNEL_CHOICES else _checked_file(Path(s.kernels), spec, ops, config, device, s)
    found, chosen = functions_of(spec), {}
    for op in ops:
        if op in map(op_of, theirs):
            chosen[op] = Path(s.kernels).name
            continue
        skips_theirs = op == "grouped_attention" and GROUPED_PARTS & {*map(op_of, theirs)}
        for version in ["plain"] if skips_theirs else versions(op, config, device, s, edits):
            if not (problem := _problem(op, version, spec, config, device, s)):
                found |= functions(op, version, spec)
                chosen[op] = version
                break
            warn(f"not using the {version} {op} kernel: {problem}", every_rank=True)
        if op in edits.ops:
            chosen[op] = "as edited" if chosen[op] == "plain" else "as edited, compiled"
    if chosen.get("grouped_attention") in fused.ATTENTION:
        chosen = {op: version for op, version in chosen.items() if op not in GROUPED_PARTS or op in map(op_of, theirs)}

    found |= theirs
    for name in [name for name in found if name.endswith("_backward") and (name in theirs or name == "gelu_backward")]:
        if edits.to_block or name == "matmul_backward":  # the twin may overwrite dout, which the step may need again
            found[name] = partial(_preserving_dout, found[name])
    stands_for = {name: (function, edits.parts.get(name, "")) for name, function in found.items()}
    return KernelSet(**found, chosen=chosen, stands_for=stands_for)


def _problem(op: str, version: str, spec: Kernels, config: Config, device: Device, s: Settings) -> str | None:
    try:
        twin = spec.replace(**functions(op, version, spec))
    except ImportError as error:
        return str(error)
    if version in ("plain", "compiled") or device.where.type == "meta":
        return None
    lengths = [17, fused.CUDNN_TILE] if version == "cuDNN" else [17]  # at 17, its fallback runs
    problems = (check(op, twin, spec, Case(config, 2, T, getattr(torch, s.dtype), device.where)) for T in lengths)
    return next(filter(None, problems), None)


def _preserving_dout(backward: Callable[..., Any], dout: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return backward(dout.clone(), *args, **kwargs)


def read_file(path: Path, spec: object = kernels) -> Functions:
    """The kernels that a user's file defines."""
    known = functions_of(spec)
    try:
        found = runpy.run_path(str(path), run_name="user_kernels")
    except Exception as error:  # anything that their code can raise
        raise UserError(f"--kernels {path} does not load: {type(error).__name__}: {error}; correct it") from error
    for name, value in found.items():
        if inspect.isfunction(value) and value.__module__ == "user_kernels" and name[0] != "_" and name not in known:
            fix = f"its kernels are {', '.join(known)}. Start a helper's name with _"
            raise UserError(f"{path} defines {name}, which this model does not have; {fix}")
    defined = {name: found[name] for name in known if found.get(name) not in (None, known[name])}
    if not defined:
        raise UserError(f"{path} defines no kernel; define any of {', '.join(known)}")
    return defined


def _checked_file(path: Path, spec: Kernels, ops: list[str], config: Config, device: Device, s: Settings) -> Functions:
    """The file's functions, checked against kernels.py on small inputs and at the run's own shape."""
    theirs = {name: with_config(function, config) for name, function in read_file(path, spec).items()}
    for op in dict.fromkeys(map(op_of, theirs)):
        if op not in ops:
            fix = "use --optimizer muon" if op == "muon" else "call it in the block"
            raise UserError(f"{path} defines {op}, which the step never calls; take it out, or {fix}")
        if op not in OPS or op in find_edits(config).ops:
            raise UserError(f"{op} is edited or new, so its twin in {path} cannot be checked; edit {op} itself")
        for B, T in [(2, 17), (1, 1), (s.batch_size, s.sequence_length)] if device.where.type != "meta" else []:
            case = Case(config, B, T, getattr(torch, s.dtype), device.where)
            if problem := check(op, spec.replace(**theirs), spec, case):
                fix = "Correct it; or, to change the maths itself, edit kernels.py or the architecture's file"
                raise UserError(f"{op} in {path} is wrong at B={B} and T={T}: {problem}. {fix}")
        if missing := [name for name in functions(op, "plain", spec) if name not in theirs]:
            warn(f"{path} has no {missing[0]}, so the plain one runs, which is slower; define both to compare speeds")
    return theirs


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
        fix, reason = "install them, or use --compile 0", str(error).strip().splitlines()[0]
        raise UserError(f"--compile 1 needs {needs}, and Python's headers; {fix} ({reason})") from error
