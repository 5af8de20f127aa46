"""Chooses, for each op, the fastest version that this device has and that agrees with kernels.py."""

import difflib
import importlib
import inspect
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import kernels
from dist import Device, UserError, fixed_order
from kernels import Kernels
from llmpy import fused
from llmpy.flags import SpeedFlags
from train_gpt2 import Config

# Largest error allowed, as a share of the largest value in the tensor. TF32 products keep only 10 bits, like fp16.
TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}

# Each op's functions are checked, and replaced, together: a backward reads what its own forward saved.
OPS = {
    "encoder": ("encoder_forward", "encoder_backward"),
    "layernorm": ("layernorm_forward", "layernorm_backward"),
    "matmul": ("matmul_forward", "matmul_backward"),
    "attention": ("attention_forward", "attention_backward"),
    "gelu": ("gelu_forward", "gelu_backward"),
    "classifier": ("classifier",),
    "norm": ("sum_of_squares",),
    "adamw": ("adamw",),
}
_NAMES = [name for names in OPS.values() for name in names]
TRITON_OPS = ("layernorm", "matmul", "gelu", "classifier", "adamw")

Functions = dict[str, Callable[..., Any]]
Results = dict[str, Tensor]


# ---------------------------------------------------------------------------------------------------------------------
# Choosing


class KernelSet(Kernels):
    chosen: dict[str, str]  # for each op, the name of its version

    def __str__(self) -> str:
        ops: dict[str, list[str]] = {}
        for op, version in self.chosen.items():
            ops.setdefault(version, []).append(op)
        return "; ".join(f"{version}: {', '.join(names)}" for version, names in ops.items())


def _prefers_cudnn(device: Device) -> bool:
    """PyTorch's own rule: Hopper and the data-centre Blackwells, with a cuDNN newer than 9.15.0."""
    try:
        return device.capability in ((9, 0), (10, 0), (10, 3)) and (torch.backends.cudnn.version() or 0) > 91500
    except RuntimeError:  # another cuDNN on LD_LIBRARY_PATH hides PyTorch's
        return False


def attention_operators(device: Device, dtype: torch.dtype, hs: int, T: int = fused.CUDNN_TILE) -> list[str]:
    """The fused attention operators that can take this problem, best first."""
    if not device.is_cuda:
        return ["flash (CPU)"]
    half, capability = dtype.itemsize == 2, device.capability
    flash = half and capability >= (8, 0) and hs % 8 == 0
    usable = {
        "cuDNN": flash and hs <= 128 and T % fused.CUDNN_TILE == 0 and _prefers_cudnn(device),
        "flash": flash and hs <= 192,
        "efficient": dtype != torch.float64 and hs % (8 if half else 4) == 0,
    }
    return [name for name in usable if usable[name]]


def _versions(op: str, config: Config, device: Device, speed: SpeedFlags, T: int) -> list[str]:
    """The versions of an op that are worth trying, best first."""
    dtype = getattr(torch, speed.dtype)
    bare = speed.kernels == "plain" or device.where.type == "mps"
    if op == "encoder":  # a CPU always adds in a fixed order, so there kernels.py makes the calls that a twin would
        return ["fused", "plain"] if device.is_cuda and not bare else ["plain"]
    if op == "attention" and speed.flash and not bare:
        return [*attention_operators(device, dtype, config.C // config.NH, T), "plain"]
    if speed.compile and op != "matmul":
        return ["compiled"]
    if bare or op == "attention" or (op == "matmul" and not (device.is_cuda and dtype.itemsize == 2)):
        return ["plain"]
    if op in TRITON_OPS and speed.kernels != "fused" and device.triton and dtype != torch.float64:
        return ["Triton", "fused", "plain"]
    return ["fused", "plain"]


def expected(config: Config, device: Device, speed: SpeedFlags, T: int) -> dict[str, str]:
    """What `choose` picks if every twin passes its check."""
    return {op: _versions(op, config, device, speed, T)[0] for op in OPS}


def functions(op: str, version: str) -> Functions:
    """One version of one op. What a twin leaves out comes from kernels.py."""
    plain = {name: getattr(kernels, name) for name in OPS[op]}
    if version in fused.ATTENTION:
        return dict(zip(plain, fused.ATTENTION[version]))
    if version == "compiled":
        return {name: _compiled(function) for name, function in plain.items()}
    module = {"plain": kernels, "fused": fused}.get(version) or importlib.import_module("llmpy.triton_kernels")
    return {name: getattr(module, name, function) for name, function in plain.items()}


def choose(config: Config, device: Device, speed: SpeedFlags, T: int) -> KernelSet:
    """For sequences of T tokens. Each twin is first run beside kernels.py, at this model's widths."""
    if speed.compile:
        _require_compiler(device)
    spec = Kernels(**{name: getattr(kernels, name) for name in _NAMES})
    case = Case(config, 2, 17, getattr(torch, speed.dtype), device.where)
    found: Functions = {}
    chosen = {}
    for op in OPS:
        for version in _versions(op, config, device, speed, T):
            if (problem := _problem(op, version, spec, case)) is None:
                found |= functions(op, version)
                chosen[op] = version
                break
            print(f"warning: not using the {version} {op} kernel: {problem}", file=sys.stderr)
    if speed.kernels not in ("auto", "fused", "plain"):
        path = Path(speed.kernels)
        for op, theirs in _checked_file(path, spec, case).items():
            found |= theirs
            chosen[op] = path.name
    return KernelSet(**found, chosen=chosen)


def _problem(op: str, version: str, spec: Kernels, case: "Case") -> str | None:
    try:
        twin = spec.replace(**functions(op, version))
    except ImportError as error:
        return str(error)
    if version in ("plain", "compiled") or case.where.type == "meta":
        return None
    problem = check(op, twin, spec, case)
    if version == "cuDNN" and not problem:  # so far only its fallback has run
        return check(op, twin, spec, Case(case.config, 2, fused.CUDNN_TILE, case.dtype, case.where))
    return problem


def read_file(path: Path) -> Functions:
    """The kernels that a user's file defines."""
    try:
        found = runpy.run_path(str(path), run_name="user_kernels")
    except Exception as error:  # anything that their code can raise
        raise UserError(f"--kernels {path} does not load: {type(error).__name__}: {error}; correct it") from error
    for name, value in found.items():
        theirs = inspect.isfunction(value) and value.__module__ == "user_kernels" and not name.startswith("_")
        if theirs and name not in _NAMES:
            close = difflib.get_close_matches(name, _NAMES, n=1)
            fix = f"did you mean {close[0]}?" if close else f"the kernels are {', '.join(_NAMES)}."
            raise UserError(f"{path} defines {name}, which is not in kernels.py; {fix} Start a helper's name with _")
    defined = {name: found[name] for name in _NAMES if found.get(name) not in (None, getattr(kernels, name))}
    if not defined:
        raise UserError(f"{path} defines no kernel; define any of {', '.join(_NAMES)}")
    return defined


def _checked_file(path: Path, spec: Kernels, case: "Case") -> dict[str, Functions]:
    """The functions of each op that a user's file has a part in."""
    defined, ops = read_file(path), {}
    for op, names in OPS.items():
        if theirs := {name: defined[name] for name in names if name in defined}:
            ops[op] = functions(op, "plain") | theirs  # its other half must save what kernels.py's does
            for trial in case, Case(case.config, 1, 1, case.dtype, case.where):
                if problem := check(op, spec.replace(**ops[op]), spec, trial):
                    raise UserError(
                        f"{' or '.join(theirs)} in {path} is wrong: {problem}. Correct it; or, to change the maths "
                        "itself, edit kernels.py"
                    )
    return ops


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


# ---------------------------------------------------------------------------------------------------------------------
# Checking: a twin and kernels.py run on the same seeded inputs, and what they return or change is compared


class Case:
    """Inputs for each op at one size. `run` calls one op's functions from `k` on them."""

    def __init__(self, config: Config, B: int, T: int, dtype: torch.dtype, where: torch.device, seed: int = 0) -> None:
        self.config, self.B, self.T, self.N = config, B, T, B * T
        self.dtype, self.wide = dtype, torch.promote_types(dtype, torch.float32)
        self.where, self.seed = where, seed
        self._generator = torch.Generator()

    def run(self, op: str, k: Kernels) -> Results:
        self._generator.manual_seed(self.seed)
        return getattr(self, "_" + op)(k)

    def _random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.where, dtype or self.dtype)

    def _gradient(self, *shape: int) -> Tensor:
        return self._random(*shape, dtype=self.wide)  # not zero: a kernel must add to it

    def _tokens(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=self._generator).to(self.where)

    def _encoder(self, k: Kernels) -> Results:
        rows, C = min(self.config.V, self.N), self.config.C  # few enough rows that tokens repeat
        tokens, dwte, dwpe = self._tokens(rows, self.B, self.T), self._gradient(rows, C), self._gradient(self.T + 1, C)
        out = k.encoder_forward(tokens, self._random(rows, C), self._random(self.T + 1, C))
        k.encoder_backward(self._random(self.N, C), tokens, dwte, dwpe)
        with fixed_order():  # as the step calls it on gathered rows
            k.encoder_backward(self._random(self.N, C), tokens, dwte, dwpe)
        return {"encoder_forward's out": out, "encoder_backward's dwte": dwte, "encoder_backward's dwpe": dwpe}

    def _layernorm(self, k: Kernels) -> Results:
        N, C = self.N, self.config.C
        results: Results = {}
        for skip in False, True:
            w, dw, db = self._random(C), self._gradient(C), self._gradient(C)
            branch, dresidual = (self._random(N, C), self._random(N, C)) if skip else (None, None)
            x = self._random(N, C) + 1
            x[0] *= 1e-3  # a row on which eps matters
            out, x, mean, rstd = k.layernorm_forward(x, branch, w, self._random(C))
            dx = k.layernorm_backward(self._random(N, C), dresidual, x, mean, rstd, w, dw, db)
            named = _named("layernorm_forward", out=out, x=x, mean=mean, rstd=rstd)
            named |= _named("layernorm_backward", dx=dx, dw=dw, db=db)
            results |= {f"{name} with a residual" if skip else name: value for name, value in named.items()}
        return results

    def _matmul(self, k: Kernels) -> Results:
        N, C, OC = self.N, self.config.C, 24
        x, w, dw, db = self._random(N, C), self._random(OC, C), self._gradient(OC, C), self._gradient(OC)
        out = k.matmul_forward(x, w, self._random(OC))
        dx = k.matmul_backward(self._random(N, OC), x, w, dw, db)
        k.matmul_backward(self._random(N, OC), x, w, dw, None)
        return _named("matmul_forward", out=out) | _named("matmul_backward", dx=dx, dw=dw, db=db)

    def _attention(self, k: Kernels) -> Results:
        qkv = self._random(self.N, 3 * self.config.C)
        out, lse = k.attention_forward(qkv, self.B, self.config.NH)
        dqkv = k.attention_backward(self._random(*out.shape), qkv, out, lse, self.B, self.config.NH)
        return _named("attention_forward", out=out) | _named("attention_backward", dqkv=dqkv)

    def _gelu(self, k: Kernels) -> Results:
        x, db = self._random(self.N, 4 * self.config.C) * 2, self._gradient(4 * self.config.C)
        out = k.gelu_forward(x)
        dx = k.gelu_backward(self._random(*x.shape), x, db)
        return _named("gelu_forward", out=out) | _named("gelu_backward", dx=dx, db=db)

    def _classifier(self, k: Kernels) -> Results:
        V, N = self.config.V, min(self.N, 32)
        logits, targets = self._random(N, self.config.Vp) * 3, self._tokens(V, N)
        logits[:, V:].fill_(50)  # padding that would win if it were scored
        targets[::2] = logits[::2, :V].argmax(1)
        losses, hits = k.classifier(logits, targets, V)
        return _named("classifier", losses=losses, hits=hits, gradient=logits)

    def _norm(self, k: Kernels) -> Results:
        return _named("sum_of_squares", result=k.sum_of_squares(self._gradient(128 * self.N)))

    def _adamw(self, k: Kernels) -> Results:
        n = 128 * self.N
        master, m, v = self._gradient(n), self._gradient(n), self._gradient(n) ** 2
        weights = None if self.dtype == self.wide else master.to(self.dtype)
        hyper: dict[str, Any] = {"lr": 0.5, "beta1": 0.9, "beta2": 0.95, "eps": 0.01, "weight_decay": 0.3}
        for n_decay, t, divisor, skip in (n - 16, 1, 4, 0), (n, 1, float("nan"), 1), (0, 2, 0.5, 0):
            scalars = {"t": t, "divisor": divisor, "skip": skip}
            on_device: dict[str, Any] = {
                name: torch.full((), x, dtype=self.wide, device=self.where) for name, x in scalars.items()
            }
            k.adamw(master, weights, self._gradient(n), m, v, n_decay, **on_device, **hyper)
        return _named("adamw", master=master, m=m, v=v, weights=master if weights is None else weights)


def _named(function: str, **tensors: Tensor) -> Results:
    return {f"{function}'s {name}": value for name, value in tensors.items()}


def disagreement(got: Results, expected: Results, tolerance: float, same_dtype: bool = True) -> str | None:
    """Says what is wrong with `got`, or None if nothing is."""
    for name, want in expected.items():
        have = got[name]
        if not isinstance(have, Tensor) or have.shape != want.shape or (same_dtype and have.dtype != want.dtype):
            found = f"{have.dtype} {tuple(have.shape)}" if isinstance(have, Tensor) else type(have).__name__
            return f"{name} is {found}, where kernels.py gives {want.dtype} {tuple(want.shape)}"
        have, want = have.cpu().double(), want.cpu().double()
        error = ((have - want).abs().max() / want.abs().max().clamp(min=1e-30)).item()
        if not error <= tolerance:
            return f"{name} differs from kernels.py by {error:.2g} of its largest value (allowed: {tolerance:g})"
    return None


def check(op: str, twin: Kernels, spec: Kernels, case: Case) -> str | None:
    """Says why `twin` cannot stand in for `spec` on this op, or None if it can."""
    tf32 = case.where.type == "cuda" and case.dtype == torch.float32 and op in ("matmul", "attention")
    expected = case.run(op, spec)
    try:
        return disagreement(case.run(op, twin), expected, TOLERANCE[torch.float16 if tf32 else case.dtype])
    except Exception as error:  # whatever a kernel raises, from a typo to a compiler's refusal
        return f"{type(error).__name__}: {str(error).strip()[:600]}"
