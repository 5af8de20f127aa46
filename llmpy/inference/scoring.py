"""The validation loss, the score of a text, and HellaSwag. The ranks share the work, and get the one-rank result."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

import train_gpt2
from dist import Ranks, UserError
from llmpy import data
from llmpy.data import Conversations, Dataset, Rows
from llmpy.tokenizer import Tokenizer
from llmpy.twins import without_cudnn
from train_gpt2 import Config, Model

_T = TypeVar("_T")
Pause = Callable[[], object]  # called between batches or tokens, equally often on all ranks. It may raise to stop


def no_pause() -> None:
    pass


def _for_this_rank(batches: Sequence[_T], ranks: Ranks, pause: Pause) -> Iterator[_T]:
    for first in range(0, len(batches), ranks.world):
        pause()
        yield from batches[first + ranks.rank : first + ranks.rank + 1]


def validation_loss(model: Model, val: Rows, rows: Sequence[int], B: int, pause: Pause = no_pause) -> float:
    """The mean loss over these rows, computed B rows at a time."""
    loss, count, _ = _totals(model, _row_batches(val, rows, B, model.ranks, pause))
    return loss / count


def _row_batches(val: Rows, rows: Sequence[int], B: int, ranks: Ranks, pause: Pause) -> Iterator[train_gpt2.Batch]:
    return (val.batch(rows[first : first + B]) for first in _for_this_rank(range(0, len(rows), B), ranks, pause))


def _totals(model: Model, batches: Iterable[train_gpt2.Batch], sizes: Tensor | None = None) -> tuple[float, int, int]:
    """For the scored targets of every rank's batches: their summed loss, their number, and their summed `sizes`."""
    loss, count, size = 0.0, 0, 0
    for batch in batches:
        loss += train_gpt2.token_losses(model, batch).sum().item()
        targets = batch[0][:, 1:][batch[1]] if isinstance(batch, tuple) else batch[:, 1:]
        count += targets.numel()
        size += 0 if sizes is None else int(sizes[targets].sum())
    losses, counts, all_sizes = zip(*model.ranks.collect((loss, count, size)))
    return sum(losses), sum(counts), sum(all_sizes)


def _tails(dataset: Dataset) -> list[Tensor]:
    """The ends of the shards, too short to be rows. Each is a batch of one."""
    lengths = [(shard, (shard.count - 1) % dataset.T + 1) for shard in dataset.shards if shard.count]
    return [torch.tensor([shard.read(shard.count - n, n, dataset.V).tolist()]) for shard, n in lengths if n > 1]


def score(
    model: Model, dataset: Rows, limit: int | None, B: int, tokenizer: Tokenizer | None, pause: Pause
) -> dict[str, float]:
    """Scores every token or, with a limit, the whole rows within that many tokens. With a tokenizer, also per byte.

    The keys of the result are fields of metrics.jsonl.
    """
    ranks, rows = model.ranks, min(dataset.rows, limit // dataset.T) if limit else dataset.rows
    tails = [] if (limit and rows) or isinstance(dataset, Conversations) else _tails(dataset)
    sizes = None
    if tokenizer:
        sizes = torch.tensor([len(tokenizer.token_bytes(i)) for i in range(tokenizer.size - 1)] + [0])
    ours = _row_batches(dataset, range(rows), B, ranks, pause)
    quiet = True if ranks.rank > 0 else None  # None shows the bar only in a terminal
    shown = tqdm(ours, "scoring", math.ceil(rows / B / ranks.world), unit=" batches", delay=2, disable=quiet)
    with without_cudnn():
        loss, count, size = _totals(model, itertools.chain(shown, _for_this_rank(tails, ranks, pause)), sizes)
    found = {"val_loss": loss / count, "tokens": count, "perplexity": torch.tensor(loss / count).double().exp().item()}
    return found | (per_byte(loss, size) if size else {})


def per_byte(summed_loss: float, size: int) -> dict[str, float]:
    return {"bytes": size, "bits_per_byte": summed_loss / math.log(2) / size}


@dataclass
class HellaSwag:
    rows: list[tuple[Tensor, int]]  # four for each example: the tokens of ctx + " " + ending, and the ending's length
    labels: list[int]

    def _batches(self, B: int, tokens: int | None) -> list[list[int]]:
        """Sorted by length, so that little padding is needed. A batch has at most B rows and `tokens` tokens."""
        order = sorted(range(len(self.rows)), key=lambda i: -len(self.rows[i][0]))
        batches, first = [], 0
        while first < len(order):
            count = B if tokens is None else min(B, max(tokens // (len(self.rows[order[first]][0]) - 1), 1))
            batches.append(order[first : first + count])
            first += count
        return batches

    def scores(self, model: Model, B: int, tokens: int | None = None, pause: Pause = no_pause) -> Tensor:
        """(examples, 4): the mean loss over each ending's tokens."""
        means: dict[int, float] = {}
        for ours in _for_this_rank(self._batches(B, tokens), model.ranks, pause):
            rows = [self.rows[i] for i in ours]
            # Attention is causal, so padding on the right changes nothing before it.
            batch = torch.nn.utils.rnn.pad_sequence([ids for ids, _ in rows], batch_first=True)
            with without_cudnn():
                losses = train_gpt2.token_losses(model, batch).cpu()
            for i, row, (ids, ending) in zip(ours, losses, rows):
                means[i] = row[: len(ids) - 1][-ending:].mean().item()
        for theirs in model.ranks.collect(means.copy()):
            means |= theirs
        return torch.tensor([means[i] for i in range(len(self.rows))]).view(-1, 4)

    def accuracy(self, model: Model, B: int, tokens: int | None = None, pause: Pause = no_pause) -> float:
        """NaN if a loss is not finite, since the accuracy would otherwise look like that of random guesses."""
        scores = self.scores(model, B, tokens, pause)
        right = scores.argmin(1) == torch.tensor(self.labels)
        return right.double().mean().item() if scores.isfinite().all() else math.nan


def read_hellaswag(path: Path, encoding: str, tokenizer: Tokenizer, config: Config) -> HellaSwag:
    """An ending is encoded with its context, since many tokenizers put a space at the start of a text.

    A row longer than the model's context loses its beginning.
    """
    found = HellaSwag([], [])
    for where, record in data.read_records(path, encoding, [["ctx", "endings", "label"]]):
        record = record if isinstance(record, dict) else {}
        context, endings, label = record.get("ctx"), record.get("endings"), str(record.get("label"))
        texts: list[Any] = [context, *endings] if isinstance(endings, list) else []
        if len(texts) != 5 or not all(isinstance(t, str) for t in texts) or label not in ("0", "1", "2", "3"):
            raise UserError(
                f'{where} needs "ctx", four "endings" and a "label" from 0 to 3; '
                "give the validation split, as the test split has no labels"
            )
        start = tokenizer.encode_prompt(texts[0])
        for ending in texts[1:]:
            ids = tokenizer.encode_prompt(f"{texts[0]} {ending}")
            shared = len(os.path.commonprefix([start, ids]))  # type: ignore[type-var]
            if max(ids) >= config.V:
                raise UserError(f"{where} has tokens beyond the model's {config.V}; see --tokenizer")
            found.rows.append((torch.tensor(ids[-config.maxT - 1 :]), max(len(ids) - shared, 1)))
        found.labels.append(int(label))
    if not found.labels:
        raise UserError(f"{path} is empty; give --hellaswag the file hellaswag_val.jsonl")
    return found
