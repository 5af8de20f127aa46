"""Runs a twin and kernels.py on the same seeded inputs, to find a twin that is wrong on this device."""

import inspect
import math
import re
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

import kernels
from dist import fixed_order
from kernels import Kernels
from llmpy.architectures import functions_of, head_size, key_value_heads, llama, llama_variants, model_type
from train_gpt2 import Config

# Largest error allowed, as a share of the largest value in the tensor. TF32 products keep only 10 bits, like fp16.
TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}

# The names of what each op's forward returns, and of what its backward returns
_RESULTS = {
    "encoder": ("out", ""),
    "layernorm": ("out x mean rstd", "dx"),
    "matmul": ("out", "dx"),
    "attention": ("out lse", "dqkv"),
    "gelu": ("out", "dx"),
    "lookup": ("out", ""),
    "rmsnorm": ("out x rrms", "dx"),
    "rope": ("out", "dx"),
    "scaled_rope": ("out", "dx"),
    "repeat_kv": ("qkv", "dq dk dv"),
    "grouped_attention": ("out lse", "dquery dkey dvalue"),
    "swiglu": ("out", "dgate dup"),
}
OPS = (*_RESULTS, "head", "classifier", "norm", "adamw", "muon")
_MAY_CHANGE = {"dout", "dw", "db", "dwte", "dwpe", "lse"}  # the arguments that a forward or a backward may write to

Results = dict[str, Tensor]


def signature_of(kernel: str) -> inspect.Signature:
    return inspect.signature((vars(llama_variants) | vars(llama) | vars(kernels))[kernel])


class Case:
    """Inputs for each op at one size. `run` calls one op's functions from `k` on them."""

    def __init__(self, config: Config, B: int, T: int, dtype: torch.dtype, where: torch.device, seed: int = 0) -> None:
        self.config, self.B, self.T, self.N = config, B, T, B * T
        self.dtype, self.wide = dtype, torch.promote_types(dtype, torch.float32)
        self.where, self.seed = where, seed
        self._generator = torch.Generator()

    def run(self, op: str, k: Kernels) -> Results:
        self._generator.manual_seed(self.seed)
        if op not in _RESULTS:
            return getattr(self, "_" + op)(k)
        results = self._forward_and_backward(op, k, self._inputs(op, k, again=False))
        with fixed_order() if op in ("encoder", "lookup") else nullcontext():  # as the step calls it on gathered rows
            again = self._forward_and_backward(op, k, self._inputs(op, k, again=True))
        return results | {f"{name}, in a second case,": value for name, value in again.items()}

    def _random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.where, dtype or self.dtype)

    def _gradient(self, *shape: int) -> Tensor:
        return self._random(*shape, dtype=self.wide)  # not zero: a kernel must add to it

    def _tokens(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=self._generator).to(self.where)

    def _inputs(self, op: str, k: Kernels, again: bool) -> dict[str, Any]:
        """An op's arguments, by their names. The second case, `again`, takes the other path through a kernel."""
        config, N, C, random, gradient = self.config, self.N, self.config.C, self._random, self._gradient
        hs, NKV, rows = head_size(config), key_value_heads(config), min(config.V, N)  # so few rows that tokens repeat
        given: dict[str, Any] = {"B": self.B, "NH": config.NH, "NKV": NKV, "hs": hs, "base": 500.0, "eps": 3e-5, "k": k}
        if op in ("encoder", "lookup"):
            given |= {"tokens": self._tokens(rows, self.B, self.T), "wte": random(rows, C), "dwte": gradient(rows, C)}
            return given | {"wpe": random(self.T + 1, C), "dwpe": gradient(self.T + 1, C)}
        if op in ("layernorm", "rmsnorm"):
            C = hs if model_type(config) == "qwen3" and not again else C  # QK-norm has narrower rows
            given |= {"x": random(N, C) + 1, "w": random(C), "b": random(C), "dw": gradient(C), "db": gradient(C)}
            given["x"][0] *= 1e-3  # a row on which eps matters
            return given | {name: random(N, C) if again else None for name in ("branch", "dresidual")}
        if op == "matmul":
            may_use_onednn = again and self.where.type == "cpu" and self.dtype == torch.float32 and C >= 256
            n, m = (1024, 512) if may_use_onednn else (24, C)
            given |= {"x": random(N, m), "w": random(n, m), "dw": gradient(n, m), "db": None if again else gradient(n)}
            return given | {"b": None if again and hasattr(config, "NKV") else random(n)}
        if op == "gelu":
            return {"x": 2 * random(N, 4 * C), "db": gradient(4 * C)}
        if op == "swiglu":
            return {name: 2 * random(N, vars(config)["F"]) for name in ("gate", "up")}
        if op in ("rope", "scaled_rope"):
            given["scaling"] = () if again else (8.0, 1.0, 4.0, 20)
            return given | {"x": random(N, (NKV if again else config.NH) * hs), "start": 5 if again else 0}
        if op == "attention":
            return given | {"qkv": random(N, 3 * config.NH * hs)}
        names = ("q", "k", "v") if op == "repeat_kv" else ("query", "key", "value")
        return given | {name: random(N, heads * hs) for name, heads in zip(names, (config.NH, NKV, NKV))}

    def _forward_and_backward(self, op: str, k: Kernels, given: dict[str, Any]) -> Results:
        results: Results = {}
        for function, names in zip((f"{op}_forward", f"{op}_backward"), map(str.split, _RESULTS[op])):
            arguments = signature_of(function).parameters
            returned = getattr(k, function)(*(given[name] for name in arguments))
            found = dict(zip(names, returned, strict=True)) if len(names) > 1 else dict.fromkeys(names, returned)
            given = given | found | ({"dout": self._random(*found[names[0]].shape)} if "dout" not in given else {})
            found |= {name: given[name] for name in arguments if name[:2] in ("dw", "db") and given[name] is not None}
            if "dquery" in found and self.T == 1:  # dquery and dkey are zero apart from rounding
                found = {"result": torch.cat(list(found.values()), dim=1)}
            results |= _named(function, **{name: x for name, x in found.items() if name != "lse"})  # its form is free
        return results

    def _head(self, k: Kernels) -> Results:
        Vp = min(self.config.Vp, 1152)
        logits = self._random(self.N, Vp)
        k.head(self._random(self.N, self.config.C), self._random(Vp, self.config.C), logits)
        return _named("head", logits=logits)

    def _classifier(self, k: Kernels) -> Results:
        V, N = self.config.V, min(self.N, 32)
        logits, targets = self._random(N, self.config.Vp) * 3, self._tokens(V, N)
        logits[:, V:].fill_(50)  # padding that would win if it were scored
        targets[::2] = logits[::2, :V].argmax(1)
        losses, hits = k.classifier(logits, targets, V)
        return _named("classifier", losses=losses, hits=hits, gradient=logits)

    def _norm(self, k: Kernels) -> Results:
        return _named("sum_of_squares", result=k.sum_of_squares(self._gradient(128 * self.N)))

    def _updates(self, name: str, k: Kernels, n: int, *shapes: Any, **hyper: Any) -> Results:
        """Three updates, of which the second is skipped."""
        master, m, v = self._gradient(n) / 4, self._gradient(n) / 4, self._gradient(n) ** 2
        weights = None if self.dtype == self.wide else master.to(self.dtype)
        for n_decay, *numbers in (n - 16, 1, 4, 0), (n, 1, math.nan, 1), (0, 2, 0.5, 0):
            t, hyper["divisor"], hyper["skip"] = (self._gradient().fill_(x) for x in numbers)
            hyper |= {"t": t} if name == "adamw" else {}
            getattr(k, name)(master, weights, self._gradient(n), m, *(shapes or (v, n_decay)), **hyper)
        return _named(name, master=master, m=m, v=v, weights=master if weights is None else weights)

    def _adamw(self, k: Kernels) -> Results:
        return self._updates("adamw", k, 128 * self.N, lr=0.5, beta1=0.9, beta2=0.95, eps=0.01, weight_decay=0.3)

    def _muon(self, k: Kernels) -> Results:
        """The matrices are small for any model, since the work grows as the cube of the width."""
        shapes = [(3, 32, 32), (32, 32), (128, 32), (32, 128), (24, 40)]
        return self._updates("muon", k, sum(map(math.prod, shapes)), shapes, lr=0.25, beta=0.9, weight_decay=0.3)


def _named(function: str, **tensors: Tensor) -> Results:
    return {f"{function}'s {name}": value for name, value in tensors.items()}


def disagreement(got: Results, expected: Results, tolerance: float, same_dtype: bool = True) -> str | None:
    """Says what is wrong with `got`, or None if nothing is."""
    for name, want in expected.items():
        have = got[name]
        if not isinstance(have, Tensor) or have.shape != want.shape or (same_dtype and have.dtype != want.dtype):
            found = f"{have.dtype} {tuple(have.shape)}" if isinstance(have, Tensor) else type(have).__name__
            return f"{name} is {found}, where the plain version gives {want.dtype} {tuple(want.shape)}"
        wide = torch.promote_types(want.dtype, torch.float32)
        have, want = have.to(want.device, wide), want.to(wide)
        error = ((have - want).abs_().max() / want.abs().max().clamp(min=1e-30)).item()
        if not error <= tolerance:
            problem = f"{name} differs from the plain version's by {error:.2g} times its largest value"
            hint = "; a kernel must add to that gradient, with +=" if re.search(r"backward's d[wb]", name) else ""
            return f"{problem} (allowed: {tolerance:g}){hint}"
    return None


def tolerance_for(op: str, dtype: torch.dtype, where: torch.device) -> float:
    multiplies = op in ("matmul", "head", "muon") or "attention" in op or op not in OPS
    return TOLERANCE[torch.float16 if multiplies and where.type == "cuda" and dtype == torch.float32 else dtype]


def guarded(twin: Kernels, spec: Kernels) -> Kernels:
    """A copy of `twin` whose forwards and backwards raise if they change a tensor that the step may read again."""

    def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(inspect.signature(getattr(spec, name)).parameters, args))
        before = {key: x.clone() for key, x in given.items() if isinstance(x, Tensor) and key not in _MAY_CHANGE}
        result = getattr(twin, name)(*args, **kwargs)
        for key, x in before.items():
            if not torch.allclose(given[key], x, rtol=0, atol=0, equal_nan=True):
                raise ValueError(f"{name} changes its argument {key}, which the step may read again; use a new tensor")
        return result

    passes = [name for name in functions_of(twin) if name.endswith(("_forward", "_backward"))]
    return twin.replace(**{name: partial(call, name) for name in passes})


def check(op: str, twin: Kernels, spec: Kernels, case: Case) -> str | None:
    """Says why `twin` cannot stand in for `spec` on this op, or None if it can."""
    expected = case.run(op, spec)
    try:
        got = case.run(op, guarded(twin, spec))
        return disagreement(got, expected, tolerance_for(op, case.dtype, case.where))
    except Exception as error:  # whatever a kernel raises, from a typo to a compiler's refusal
        return f"{type(error).__name__}: {str(error).strip()[:600]}"
