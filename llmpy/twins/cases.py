"""Runs a twin and kernels.py on the same seeded inputs, and compares what they return or change.

That finds a twin that is wrong on this device. The inputs suit the shipped kernels; for edited ones, see probe.py.
"""

import inspect
import math
import re
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dist import fixed_order
from kernels import Kernels
from llmpy.architectures import family, functions_of, key_value_heads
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
LLAMA_OPS = ("lookup", "rmsnorm", "rope", "repeat_kv", "grouped_attention", "swiglu")  # their Case needs Llama's Config
_MAY_CHANGE = {"dout", "dw", "db", "dwte", "dwpe", "lse"}  # the arguments that a forward or a backward may write to

Results = dict[str, Tensor]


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
        found = _named("matmul_forward", out=out) | _named("matmul_backward", dx=dx, dw=dw, db=db)
        if family(self.config) == "llama":
            found["matmul_forward's out, with no bias"] = k.matmul_forward(x, w, None)
        if self.where.type == "cpu" and self.dtype == torch.float32 and C >= 256:  # a large matrix may go to oneDNN
            x, w = self._random(N, 512), self._random(1024, 512)
            found["matmul_forward's out, of a large matrix"] = k.matmul_forward(x, w, self._random(1024))
        return found

    def _head(self, k: Kernels) -> Results:
        Vp = min(self.config.Vp, 1152)
        logits = self._random(self.N, Vp)
        k.head(self._random(self.N, self.config.C), self._random(Vp, self.config.C), logits)
        return _named("head", logits=logits)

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

    def _lookup(self, k: Any) -> Results:
        rows, C = min(self.config.V, self.N), self.config.C
        tokens, dwte = self._tokens(rows, self.B, self.T), self._gradient(rows, C)
        out = k.lookup_forward(tokens, self._random(rows, C))
        k.lookup_backward(self._random(self.N, C), tokens, dwte)
        with fixed_order():
            k.lookup_backward(self._random(self.N, C), tokens, dwte)
        return _named("lookup_forward", out=out) | _named("lookup_backward", dwte=dwte)

    def _rmsnorm(self, k: Any) -> Results:
        N, C = self.N, self.config.C
        results: Results = {}
        for skip in False, True:
            x, w, dw = self._random(N, C), self._random(C), self._gradient(C)
            branch, dresidual = (self._random(N, C), self._random(N, C)) if skip else (None, None)
            x[0] *= 1e-3  # a row on which eps matters
            out, x, rrms = k.rmsnorm_forward(x, branch, w, 3e-5)
            dx = k.rmsnorm_backward(self._random(N, C), dresidual, x, rrms, w, dw)
            named = _named("rmsnorm_forward", out=out, x=x, rrms=rrms) | _named("rmsnorm_backward", dx=dx, dw=dw)
            results |= {f"{name} with a residual" if skip else name: value for name, value in named.items()}
        return results

    def _rope(self, k: Any) -> Results:
        query, key, _ = self._query_key_value()
        how, results = (self.B, self.config.C // self.config.NH, 500.0), Results()
        for kind, x in ("queries", query), ("keys", key):
            results[f"rope_forward's out, for {kind},"] = k.rope_forward(x, *how)
            results[f"rope_forward's out, for {kind} with start=5,"] = k.rope_forward(x, *how, start=5)
            results[f"rope_backward's dx, for {kind},"] = k.rope_backward(self._random(*x.shape), *how)
        return results

    def _query_key_value(self) -> list[Tensor]:
        hs, NKV = self.config.C // self.config.NH, key_value_heads(self.config)
        return [self._random(self.N, heads * hs) for heads in (self.config.NH, NKV, NKV)]

    def _grouped_attention(self, k: Any) -> Results:
        inputs, how = self._query_key_value(), (self.B, self.config.NH, key_value_heads(self.config), k)
        out, lse = k.grouped_attention_forward(*inputs, *how)
        grads = k.grouped_attention_backward(self._random(*out.shape), *inputs, out, lse, *how)
        named = dict(zip(("dquery", "dkey", "dvalue"), grads, strict=True))
        if self.T == 1:  # dquery and dkey are zero apart from rounding, so compare all three as one tensor
            named = {"result": torch.cat(grads, dim=1)}
        return _named("grouped_attention_forward", out=out) | _named("grouped_attention_backward", **named)

    def _repeat_kv(self, k: Any) -> Results:
        how = self.config.NH, key_value_heads(self.config)
        qkv = k.repeat_kv_forward(*self._query_key_value(), *how)
        dq, dk, dv = k.repeat_kv_backward(self._random(self.N, 3 * self.config.C), *how)
        return _named("repeat_kv_forward", qkv=qkv) | _named("repeat_kv_backward", dq=dq, dk=dk, dv=dv)

    def _swiglu(self, k: Any) -> Results:
        gate, up, dout = (self._random(self.N, vars(self.config)["F"]) * 2 for _ in range(3))
        out, (dgate, dup) = k.swiglu_forward(gate, up), k.swiglu_backward(dout, gate, up)
        return _named("swiglu_forward", out=out) | _named("swiglu_backward", dgate=dgate, dup=dup)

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

    def _muon(self, k: Kernels) -> Results:
        """The matrices are small for any model, since the work grows as the cube of the width."""
        shapes: list[tuple[int, ...]] = [(3, 32, 32), (32, 32), (128, 32), (32, 128), (24, 40)]
        n = sum(map(math.prod, shapes))
        master, m = self._gradient(n) / 4, self._gradient(n) / 4  # a few times as large as the update
        weights = None if self.dtype == self.wide else master.to(self.dtype)
        for scalars in (4, 0), (float("nan"), 1), (0.5, 0):
            divisor, skip = (torch.full((), x, dtype=self.wide, device=self.where) for x in scalars)
            grad = self._gradient(n)
            k.muon(master, weights, grad, m, shapes, divisor=divisor, skip=skip, lr=0.25, beta=0.9, weight_decay=0.3)
        return _named("muon", master=master, m=m, weights=master if weights is None else weights)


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
    multiplies = op in ("matmul", "attention") or op not in (*OPS, "rmsnorm", "rope", "swiglu")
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
