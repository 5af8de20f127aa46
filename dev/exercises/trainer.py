"""The exercises of the book's third part."""

import itertools
import math
import random

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import train_gpt2
from dev.exercises import Wrong, Yours, randn, require, same

_CONFIG = train_gpt2.Config(L=2, NH=2, C=12, V=50, maxT=8)


def sgd_step(yours: Yours) -> None:
    model = train_gpt2.new_model(_CONFIG, dtype=torch.float64)
    chunks = [chunk.weights for chunk in model.store.chunks.values() if chunk.weights is not None]
    for call in 1, 2:
        batch = torch.randint(_CONFIG.V, (3, 6))
        before = [chunk.clone() for chunk in chunks]
        slopes = []  # of the mean loss, along one direction in each chunk, from the forward pass alone
        directions = [randn(len(chunk)) for chunk in chunks]
        for chunk, start, direction in zip(chunks, before, directions):
            ends = []
            for distance in 1e-7, -1e-7, 0:
                chunk.copy_(start + distance * direction)
                ends.append(train_gpt2.token_losses(model, batch).mean())
            slopes.append((ends[0] - ends[1]) / 2e-7)
        yours(model, batch, 0.1)
        for l, (chunk, start, direction, slope) in enumerate(zip(chunks, before, directions, slopes)):
            what = f"in call {call}, chunk {l}'s move along a random direction"
            same(what, (chunk - start) @ direction, -0.1 * slope, within=1e-6)


def round_at_random(yours: Yours) -> None:
    for value, low, high in (1.001, 1, 1 + 2**-7), (-3.01, -3 - 2**-6, -3), (260.5, 260, 262), (0.5, 0.5, 0.5):
        x = torch.full((100_000,), value)
        rounded = yours(x.clone())
        require(getattr(rounded, "dtype", None) == torch.bfloat16, "the result should be a tensor of bfloat16")
        same(f"the least and the most that {value} is rounded to", [rounded.min(), rounded.max()], [low, high])
        mean = rounded.double().mean()
        require(abs(mean - value) <= 0.01 * (high - low), f"on average, {value} is rounded to {mean:.6f}")


class _Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, func: Yours, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self.values = max(self.values, result.numel())
        return result


def losses_by_columns(yours: Yours) -> None:
    N, C, V = 40, 3, 50
    for columns, scale in (10, 1), (7, 1), (7, 1000):
        x, wte, targets = scale * randn(N, C), randn(V, C), torch.randint(V, (N,))
        with _Largest() as largest:
            losses = yours(x, wte, targets, columns)
        expected = F.cross_entropy(x @ wte.T, targets, reduction="none")
        same(f"with V = {V}, {columns} columns and logits of about {scale}, the result", losses, expected)
        require(largest.values <= N * (columns + 1), f"it made a tensor of {largest.values} values, for N = {N}")


def smooth(yours: Yours) -> None:
    for loss, expected in (3.0, 2.1), (math.nan, 2), (math.inf, 2):
        same(f"smooth(2.0, {loss})", yours(torch.tensor(2.0), torch.tensor(loss)), expected, within=1e-6)
    try:
        yours(torch.ones((), device="meta"), torch.ones((), device="meta"))
    except RuntimeError as error:
        raise Wrong(f"it reads a value back, so it would wait for a GPU ({str(error).splitlines()[0]})") from None


def exposed(yours: Yours) -> None:
    dice = random.Random(0)
    cases = [([2, 2, 2], [1, 1, 1]), ([1, 1, 1], [2, 2, 2])]
    cases += [(dice.choices(range(1, 9), k=5), dice.choices(range(1, 9), k=5)) for _ in range(10)]
    for compute, send in cases:
        end = max(sum(compute[: i + 1]) + sum(send[i:]) for i in range(len(send)))  # the longest chain of waits
        same(f"exposed({compute}, {send})", yours(list(compute), list(send)), end - sum(compute))


def saved_bytes(yours: Yours) -> None:
    shapes = (_CONFIG, 3, 5), (train_gpt2.Config(L=3, NH=5, C=20, V=50, maxT=8), 2, 7)
    for recompute, (config, B, T) in itertools.product(range(4), shapes):
        saved: list[train_gpt2.Tensors] = []
        train_gpt2.forward(train_gpt2.new_model(config, recompute=recompute), torch.randint(50, (B, T)), saved)
        counted = sum(tensor.nbytes for s in saved[: config.L] for tensor in vars(s).values())
        same(f"saved_bytes({config!r}, {B}, {T}, {recompute})", yours(config, B, T, recompute), counted)


def count_misses(yours: Yours) -> None:
    for L, slots in (4, 2), (4, 4), (5, 3), (7, 2):
        up = list(range(L))
        turning, repeating = L - slots, L - max(0, 2 * slots - L)
        for order, misses in (up, L), (up + up[::-1], L + turning), (up + up, L + repeating):
            same(f"count_misses({order}, {slots})", yours(list(order), slots), misses)


def hidden(yours: Yours) -> None:
    dice = random.Random(0)
    for count in 1, 1, 2, 2, 3, 3, 4, 4, 5, 5:
        spans = [(start, start + dice.randint(1, 8)) for start in dice.choices(range(20), k=2 * count)]
        rows = spans[:count], spans[count:]
        busy = [{tick for start, end in row for tick in range(start, end)} for row in rows]
        network, compute = ([(start / 4, end / 4) for start, end in row] for row in rows)
        same(f"hidden({network}, {compute})", yours(list(network), list(compute)), len(busy[0] & busy[1]) / 4)


def orthogonal(yours: Yours) -> None:
    for rows, columns, scale in (3, 3, 1), (4, 9, 100), (9, 4, 1e-3):
        x = scale * randn(rows, columns)
        U, _, Vh = torch.linalg.svd(x, full_matrices=False)
        same(f"the result for {rows} x {columns} values of about {scale}", yours(x), U @ Vh, within=1e-6)


def answer_mask(yours: Yours) -> None:
    start, end = 1, 0
    for lengths in [(2, 1)], [(1, 3), (2, 0), (3, 2)], [(0, 2), (4, 1)]:  # of each question and its answer
        ids, scored = list[int](), list[bool]()
        for question, answer in lengths:
            ids += [7] * question + [end, start] + [8] * answer + [end]
            scored += [False] * (question + 2) + [True] * (answer + 1)
        same(f"answer_mask({ids}, {start}, {end})", yours(list(ids), start, end), scored[1:])
