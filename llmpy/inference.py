"""Using a model without changing it: the validation loss, HellaSwag, and writing text."""

import copy
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

import train_gpt2
from dist import Ranks, UserError
from llmpy import _edits, text
from llmpy.data import Dataset
from llmpy.fused import without_cudnn
from llmpy.tokenizer import Tokenizer
from train_gpt2 import Config, Model

# ---------------------------------------------------------------------------------------------------------------------
# Scores. Each is split among the ranks, and gives the one-rank result


_T = TypeVar("_T")
_Pause = Callable[[], object]  # called between batches or tokens, as often on every rank. It may raise, to stop


def _carry_on() -> None:
    pass


def _our_share(batches: Sequence[_T], ranks: Ranks, pause: _Pause) -> Iterator[_T]:
    for first in range(0, len(batches), ranks.world):
        pause()
        yield from batches[first + ranks.rank : first + ranks.rank + 1]


def validation_loss(model: Model, val: Dataset, tokens: int, B: int, pause: _Pause = _carry_on) -> float:
    """Over the whole rows within the first `tokens` tokens, B at a time."""
    rows = min(val.rows, tokens // val.T)
    return _totals(model, _row_batches(val, rows, B, model.ranks, pause))[0] / (rows * val.T)


def _row_batches(val: Dataset, rows: int, B: int, ranks: Ranks, pause: _Pause) -> Iterator[Tensor]:
    return (val.batch(range(first, min(first + B, rows))) for first in _our_share(range(0, rows, B), ranks, pause))


def _totals(model: Model, batches: Iterable[Tensor], weights: Tensor | None = None) -> tuple[float, int]:
    """Over every rank's batches: the sum of the losses, and that of the targets' `weights`."""
    loss, weight = 0.0, 0
    for batch in batches:
        loss += train_gpt2.token_losses(model, batch).sum().item()
        weight += 0 if weights is None else int(weights[batch[:, 1:]].sum())
    losses, weighed = zip(*model.ranks.collect((loss, weight)))
    return sum(losses), sum(weighed)


def _score(
    model: Model, data: Dataset, limit: int | None, B: int, tokenizer: Tokenizer | None, pause: _Pause
) -> dict[str, float]:
    """Of every token; or, given a limit, of those that validation would take. Given a tokenizer, the data is text.

    The names are those of metrics.jsonl.
    """
    ranks, rows = model.ranks, min(data.rows, limit // data.T) if limit else data.rows
    tails = [] if limit and rows else data._tails()
    count = rows * data.T + sum(tail.shape[1] - 1 for tail in tails)
    sizes = (
        torch.tensor([len(tokenizer.token_bytes(i)) for i in range(tokenizer.size - 1)] + [0]) if tokenizer else None
    )
    ours = _row_batches(data, rows, B, ranks, pause)
    quiet = True if ranks.rank > 0 else None  # None: unless it is to a terminal
    shown = tqdm(ours, "scoring", math.ceil(rows / B / ranks.world), unit=" batches", delay=2, disable=quiet)
    with without_cudnn():
        loss, size = _totals(model, itertools.chain(shown, _our_share(tails, ranks, pause)), sizes)
    found = {"val_loss": loss / count, "tokens": count, "perplexity": torch.tensor(loss / count).double().exp().item()}
    return found | (_per_byte(loss, size) if size else {})


def _per_byte(summed_loss: float, size: int) -> dict[str, float]:
    return {"bytes": size, "bits_per_byte": summed_loss / math.log(2) / size}


@dataclass
class HellaSwag:
    rows: list[tuple[Tensor, int]]  # four an example: the tokens of ctx + " " + ending, and how many are the ending
    labels: list[int]

    def _batches(self, B: int, tokens: int | None) -> list[list[int]]:
        """Longest first, as like lengths need little padding. Each has at most B rows, and at most `tokens` tokens."""
        order = sorted(range(len(self.rows)), key=lambda i: -len(self.rows[i][0]))
        batches, first = [], 0
        while first < len(order):
            count = B if tokens is None else min(B, max(tokens // (len(self.rows[order[first]][0]) - 1), 1))
            batches.append(order[first : first + count])
            first += count
        return batches

    def scores(self, model: Model, B: int, tokens: int | None = None, pause: _Pause = _carry_on) -> Tensor:
        """(examples, 4): the mean loss over each ending's tokens."""
        means: dict[int, float] = {}
        for ours in _our_share(self._batches(B, tokens), model.ranks, pause):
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

    def accuracy(self, model: Model, B: int, tokens: int | None = None, pause: _Pause = _carry_on) -> float:
        """NaN if a loss is not finite: it would otherwise pass for a guess."""
        scores = self.scores(model, B, tokens, pause)
        right = scores.argmin(1) == torch.tensor(self.labels)
        return right.double().mean().item() if scores.isfinite().all() else math.nan


def read_hellaswag(path: Path, encoding: str, tokenizer: Tokenizer, config: Config) -> HellaSwag:
    """A row longer than the context loses its beginning."""
    found = HellaSwag([], [])
    for number, record in text.read_file(path, encoding, partial(text.json_lines, path=path)):
        record = record if isinstance(record, dict) else {}
        context, endings, label = record.get("ctx"), record.get("endings"), str(record.get("label"))
        texts: list[Any] = [context, *endings] if isinstance(endings, list) else []
        if len(texts) != 5 or not all(isinstance(t, str) for t in texts) or label not in ("0", "1", "2", "3"):
            raise UserError(
                f'{path}, line {number} needs "ctx", four "endings" and a "label" from 0 to 3; '
                "give hellaswag_val.jsonl, as the test split has no labels"
            )
        start = tokenizer._prompt(texts[0])
        for ending in texts[1:]:
            end = tokenizer.encode(" " + ending).tolist() or tokenizer._prompt("")
            if max(start + end) >= config.V:
                raise UserError(f"{path}, line {number} has tokens beyond the model's {config.V}; see --tokenizer")
            found.rows.append((torch.tensor((start + end)[-config.maxT - 1 :]), len(end)))
        found.labels.append(int(label))
    if not found.labels:
        raise UserError(f"{path} is empty; give --hellaswag the file hellaswag_val.jsonl")
    return found


# ---------------------------------------------------------------------------------------------------------------------
# Text: the trainer's own forward pass. The cache is one more twin of attention, which remembers keys and values. It
# needs every other op to treat each token by itself, wherever it stands: so an edited model goes without


class _Cache:
    """The keys and values of the first `length` positions, for every block."""

    def __init__(self, model: Model, window: int) -> None:
        L, NH, C = model.config.L, model.config.NH, model.config.C
        self._kv = torch.empty(L, 2, NH, window, C // NH, dtype=model.store.dtype, device=model.store.device.where)
        self._block = 0
        self.length = 0

    def attention_forward(self, qkv: Tensor, B: int, NH: int) -> tuple[Tensor, None]:
        """Called once by each block in turn: with a whole prompt first, and with one token at a time after that."""
        T, end = len(qkv), self.length + len(qkv)
        heads = qkv.view(T, 3, NH, -1).permute(1, 2, 0, 3)
        kv = self._kv[self._block, :, :, :end]
        kv[:, :, self.length :] = heads[1:]
        out = torch.nn.functional.scaled_dot_product_attention(heads[:1], kv[:1], kv[1:], is_causal=T > 1)
        self._block = (self._block + 1) % len(self._kv)
        if self._block == 0:
            self.length = end
        return out[0].transpose(0, 1).reshape(T, -1).contiguous(), None


def _pick(logits: Tensor, temperature: float, top_k: int, generator: torch.Generator) -> int:
    if not logits.isfinite().all():
        raise UserError("the model's output is not finite; use weights from before it diverged, or --dtype float32")
    if temperature == 0 or top_k == 1:
        return int(logits.argmax())
    if 0 < top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -math.inf)
    return int(torch.multinomial(((logits - logits.max()) / temperature).softmax(0), 1, generator=generator))


def _last_logits(model: Model, tokens: list[int], start: int) -> Tensor:
    """The head is in chunked_loss, and may have been edited. So call that, and take what it hands the classifier."""
    taken = []

    def take(logits: Tensor, *_: object) -> tuple[int, int]:
        taken.append(logits[0].clone())
        return 0, 0

    row = torch.tensor([tokens], device=model.store.device.where)
    x = train_gpt2.forward(model, row, start=start) if start else train_gpt2.forward(model, row)
    headless = copy.copy(model)
    headless.k = model.k.replace(classifier=take)
    train_gpt2.chunked_loss(headless, x[-1:], row[:, -1:])
    return taken[0]


def next_tokens(
    model: Model,
    prompt: list[int],
    count: int,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
    window: int | None = None,
    vocab: int | None = None,
    pause: _Pause = _carry_on,
    ends_it: Callable[[int], bool] | None = None,
) -> list[int]:
    """`count` tokens that follow `prompt`, each below `vocab` and chosen from at most `window` before it.

    There are fewer if `ends_it` is true of one, which is then left out.
    """
    window, vocab = window or model.config.maxT, vocab or model.config.V
    edited = _edits.find(model.config, model.k).of_the_model
    if "classifier" in edited:
        print("warning: samples come from the softmax of the logits, whatever the edited classifier does with them; "
              "to change the logits, edit chunked_loss", file=sys.stderr)  # fmt: skip
    model, cache = copy.copy(model), None
    if not edited and getattr(model.k, "chosen", {}).get("attention", "plain") != "plain":
        cache = _Cache(model, min(window, len(prompt) + count))
        model.k = model.k.replace(attention_forward=cache.attention_forward)
    # Positions are absolute, so when the window slides a cache must start again: for its sake, slide a quarter at once.
    kept = window if edited else window - window // 4
    generator = torch.Generator().manual_seed(seed)
    tokens, first = list(prompt), max(len(prompt) - window, 0)  # the window is tokens[first:]
    for _ in range(count):
        pause()
        if len(tokens) - first > window:
            first = len(tokens) - kept
            if cache:
                cache.length = 0
        known = cache.length if cache else 0
        with without_cudnn():
            logits = _last_logits(model, tokens[first + known :], known)
        token = _pick(logits[:vocab].cpu().double(), temperature, top_k, generator)
        if ends_it and ends_it(token):
            break
        tokens.append(token)
    return tokens[len(prompt) :]


def check_prompt(tokens: list[int], V: int, window: int) -> None:
    if (highest := max(tokens, default=0)) >= V:
        raise UserError(f"--prompt holds token id {highest}, beyond the vocabulary of {V}; see --tokenizer")
    if len(tokens) > window:
        print(f"warning: the model sees the last {window} of the prompt's {len(tokens)} tokens", file=sys.stderr)


def _check_sampling(tokenizer: Tokenizer, prompt: str, stop_at_end: bool) -> list[str]:
    """Returns what to warn of."""
    if stop_at_end and not tokenizer._ends:
        raise UserError(f"{tokenizer} has no end-of-text token to stop at; drop --stop_at_end")
    tokens = tokenizer.encode(prompt)
    loss = tokenizer._loss(set(prompt), tokenizer._count_unknown(tokens), len(tokens))
    return [f"of the prompt, {loss}"] if loss else []


def continue_text(
    model: Model,
    tokenizer: Tokenizer,
    prompt: str,
    count: int,
    temperature: float,
    top_k: int,
    seed: int,
    window: int,
    pause: _Pause = _carry_on,
    ends_it: Callable[[int], bool] | None = None,
) -> str:
    """The prompt, and what the model writes after it. Every rank does the same work, so that none is left waiting."""
    vocab = min(model.config.V, tokenizer.size)
    start = [min(token, vocab - 1) if token == tokenizer.eot else token for token in tokenizer._prompt(prompt)]
    new = next_tokens(
        model,
        start,
        count,
        temperature=temperature,
        top_k=top_k,
        seed=seed,
        window=window,
        vocab=vocab,
        pause=pause,
        ends_it=ends_it,
    )
    return prompt + tokenizer.decode(start + new)[len(tokenizer.decode(start)) :]  # alone, they may lose a first space
