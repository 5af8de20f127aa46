"""The exercises of the book's first part."""

import math

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from dev.exercises import Yours, randn, require, same
from lessons import plain


def merge_commonest(yours: Yours) -> None:
    cases = {"abcabdab": "XcXdX", "xyzyzy": "xXXy", "aaab": "Xab", "abcd": "Xcd", "cdabab": "cdXX", "aaaaa": "XXa"}
    for text, merged in cases.items():
        expected = [300 if c == "X" else ord(c) for c in merged]
        same(f"the result for the bytes of {text!r}, with new = 300,", yours(list(text.encode()), 300), expected)


def one_head(yours: Yours) -> None:
    for T, hs in (1, 3), (2, 3), (7, 5):
        q, k, v = randn(3, T, hs)
        expected = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]
        out = yours(q, k, v)
        require(getattr(out, "shape", None) == (T, hs), f"for T = {T} and hs = {hs}, the result is not (T, hs)")
        require(torch.allclose(out[0].double(), v[0]), "row 0 can see only itself, so it should be v[0]")
        same(f"the output for T = {T} and hs = {hs} (are the scores scaled?)", out, expected)


def rmsnorm_dx(yours: Yours) -> None:
    for N, C in (1, 3), (5, 8):
        x, w, dout = randn(N, C).requires_grad_(), randn(C), randn(N, C)
        (expected,) = torch.autograd.grad(F.rms_norm(x, (C,), w, eps=1e-5), x, dout)
        same(f"dx for N = {N} and C = {C}", yours(dout, x.detach(), w), expected)


def new_matrix(yours: Yours) -> None:
    for rows, columns, branches in (256, 256, 1), (128, 512, 1), (512, 128, 8):
        call = f"new_matrix({rows}, {columns}, {branches})"
        matrices = [yours(rows, columns, branches) for _ in range(branches)]
        require(all(getattr(w, "shape", None) == (rows, columns) for w in matrices), f"{call} has the wrong shape")
        x = randn(256, columns)
        total = torch.stack([x @ w.double().T for w in matrices]).sum(0)
        same(f"the variance of the sum of {branches} of x @ {call}.T", total.var(), 1, within=0.03)
        require(torch.linalg.matrix_rank(matrices[0]) > 100, f"the rows of {call} are alike, and would learn alike")


def clip(yours: Yours) -> None:
    for longest in 0.5, 100:
        dw = {l: {"fcw": randn(3, 2), "fcb": randn(3)} for l in range(2)}
        copies = {(l, name): torch.zeros_like(x) for l, table in dw.items() for name, x in table.items()}
        for (l, name), copy in copies.items():
            copy.grad = dw[l][name].clone()
        torch.nn.utils.clip_grad_norm_(copies.values(), longest)
        yours(dw, longest)
        for (l, name), copy in copies.items():
            same(f"after clip(dw, {longest}), dw[{l}][{name!r}]", dw[l][name], copy.grad, within=1e-5)


def inverse_sqrt(yours: Yours) -> None:
    for warmup, rates in (4, {0: 0.5, 2: 1.5, 3: 2, 15: 1, 63: 0.5}), (1, {0: 2, 1: math.sqrt(2), 99: 0.2}):
        for step, rate in rates.items():
            same(f"inverse_sqrt({step}, 2.0, {warmup})", yours(step, 2.0, warmup), rate)


def top_p(yours: Yours) -> None:
    probs = [0.125, 0.5, 0.0625, 0.3125]
    for p, kept in (
        (0.25, [0, 8, 0, 0]),
        (0.5, [0, 8, 0, 0]),
        (0.6, [0, 8, 0, 5]),
        (0.9, [2, 8, 0, 5]),
        (1, [2, 8, 1, 5]),
    ):
        expected = [sixteenths / sum(kept) for sixteenths in kept]
        same(f"top_p({probs}, {p})", yours(torch.tensor(probs), p), expected, within=1e-6)


def next_logits(yours: Yours) -> None:
    w = {l: plain.initialize(l) for l in range(plain.L + 1)}
    for table in w.values():
        for tensor in table.values():
            tensor += 0.05 * torch.randn_like(tensor)  # so that every bias matters, and attention is not even
    tokens, outer = torch.randint(plain.V, (1, plain.T)), w[plain.OUTER]
    with FlopCounterMode(display=False) as window:
        x = plain.forward(tokens, w, [])
    expected = F.layer_norm(x, (plain.C,), outer["lnfw"], outer["lnfb"]) @ outer["wte"].T
    cache: list[list[torch.Tensor]] = [[] for _ in range(plain.L)]
    for position, token in enumerate(tokens[0, :12].tolist()):
        with FlopCounterMode(display=False) as one:
            logits = yours(token, w, cache)
        same(f"the result at position {position}", logits, expected[position], within=1e-3)
    require(one.get_total_flops() < 2 * window.get_total_flops() / plain.T, "it computes earlier tokens again")
