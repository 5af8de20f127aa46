"""Measures of a model that change nothing in it. Each is split among the ranks and gives the one-rank result."""

from argparse import Namespace
from collections.abc import Callable

from torch import Tensor

from llmpy.data import Dataset
from llmpy.protocols import Ranks

TokenLosses = Callable[[Tensor], Tensor]  # (B, T + 1) tokens -> (B, T) losses


def validation_loss(token_losses: TokenLosses, val: Dataset, args: Namespace, ranks: Ranks) -> float:
    """Over the first --val_max_steps global batches, or all the data if there is less."""
    rows = min(val.rows, args.val_max_steps * args.total_batch_size // val.T)
    B = args.batch_size
    starts = range(ranks.rank * B, rows, ranks.world * B)
    sums = [token_losses(val.batch(range(i, min(i + B, rows)))).sum() for i in starts]
    return sum(ranks.collect(sum(total.item() for total in sums))) / (rows * val.T)
