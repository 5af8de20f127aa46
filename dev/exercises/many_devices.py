"""The exercises of the book's second part.

Those in ON_RANKS run under torchrun. They judge only after their last message, or a rank that had found a fault
would leave the others waiting.
"""

import itertools
import random
from unittest import mock

import torch

from dev.exercises import Yours, randn, require, same
from lessons import ranks

ON_RANKS = ("butterfly", "clip_shards", "best_token")


def butterfly(yours: Yours) -> None:
    everyone, before = randn(ranks.world(), 6), ranks.counted["sent"]
    x = everyone[ranks.rank()].clone()
    with mock.patch.object(ranks, "start_exchange", wraps=ranks.start_exchange) as exchange:
        yours(x)
    same("x", x, everyone.sum(0))
    rounds = ranks.world().bit_length() - 1
    same("the number of calls of ranks.start_exchange", exchange.call_count, rounds)
    same("the number of bytes sent", ranks.counted["sent"] - before, rounds * x.nbytes)


def clip_shards(yours: Yours) -> None:
    whole, before = randn(3, 20 * ranks.world()), ranks.counted["sent"]
    clipped = {longest: {l: ranks.share(chunk).clone() for l, chunk in enumerate(whole)} for longest in (0.5, 100)}
    for longest, grads in clipped.items():
        yours(grads, longest)
    for longest, grads in clipped.items():
        expected = ranks.share(whole, dim=1) * min(1, longest / float(whole.norm()))
        same(f"after clip_shards(grads, {longest}), grads", torch.stack(list(grads.values())), expected, within=1e-5)
    require(ranks.counted["sent"] - before <= 32, "it sends more than one number in each call")


def best_token(yours: Yours) -> None:
    logits, before = randn(9, 50 * ranks.world()) - 10, ranks.counted["sent"]
    logits[0, [7, 8, -1]] = -1  # a tie, within a rank and between two
    same("the result", yours(ranks.share(logits, dim=1).clone()), logits.argmax(1))
    require(ranks.counted["sent"] - before <= 8 * logits[:, 0].nbytes, "it sends more than a few numbers for each row")


def divide(yours: Yours) -> None:
    def slowest(costs: list[int], cuts: list[int]) -> int:
        return max(sum(costs[first:end]) for first, end in itertools.pairwise([0, *cuts, len(costs)]))

    dice = random.Random(0)
    cases = [([2] * 12 + [11], 4), ([3], 1), *((dice.choices(range(1, 10), k=8), W) for W in (2, 3, 3, 4, 5, 8))]
    for costs, W in cases:
        counts = yours(list(costs), W)
        said = f"divide({costs}, {W}) is {counts}"
        require(counts and len(counts) == W and min(counts) > 0, f"{said}, and should be {W} counts, none of them 0")
        require(sum(counts) == len(costs), f"{said}, which does not add up to {len(costs)}")
        best = min(slowest(costs, list(cuts)) for cuts in itertools.combinations(range(1, len(costs)), W - 1))
        same(f"{said}. Its slowest stage", slowest(costs, list(itertools.accumulate(counts[:-1]))), best)


def zigzag(yours: Yours) -> None:
    for W, T in (2, 4), (2, 8), (3, 12), (4, 64):
        parts = [list(yours(r, W, T) or []) for r in range(W)]
        where = f"for W = {W} and T = {T},"
        same(f"{where} the sorted list of every rank's positions", sorted(sum(parts, [])), list(range(T)))
        same(f"{where} each rank's count of positions", [len(part) for part in parts], [T // W] * W)
        work = [sum(position + 1 for position in part) for part in parts]
        same(f"{where} each rank's count of scores", work, [T * (T + 1) / 2 / W] * W)
        runs = [sum(position - 1 not in part for position in part) for part in parts]
        require(max(runs) <= 2, f"{where} a rank has {max(runs)} separate stretches of positions; two are enough")
