"""Using a model without changing it: the validation loss, HellaSwag, and writing text."""

import copy
import math
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import train_gpt2
from dist import UserError
from llmpy import _edits, text
from llmpy.data import Dataset
from llmpy.fused import without_cudnn
from llmpy.tokenizer import Tokenizer
from train_gpt2 import Config, Model

# ---------------------------------------------------------------------------------------------------------------------
# Scores. Each is split among the ranks, and gives the one-rank result


def validation_loss(model: Model, val: Dataset, tokens: int, B: int) -> float:
    """Over the first `tokens` tokens, or all the data if there is less, B sequences at a time."""
    ranks, rows = model.ranks, min(val.rows, tokens // val.T)
    batches = val.micro_batches(0, rows, B, ranks.rank, ranks.world)
    sums = [train_gpt2.token_losses(model, batch).sum() for batch in batches]
    return sum(ranks.collect(sum(total.item() for total in sums))) / (rows * val.T)


@dataclass
class HellaSwag:
    rows: list[tuple[Tensor, int]]  # four an example: the tokens of ctx + " " + ending, and how many are the ending
    labels: list[int]

    def scores(self, model: Model, B: int) -> Tensor:
        """(examples, 4): the mean loss over each ending's tokens."""
        ranks = model.ranks
        order = sorted(range(len(self.rows)), key=lambda i: -len(self.rows[i][0]))  # like lengths need little padding
        ours, means = order[ranks.rank :: ranks.world], []
        for first in range(0, len(ours), B):
            rows = [self.rows[i] for i in ours[first : first + B]]
            # Attention is causal, so padding on the right changes nothing before it.
            batch = torch.nn.utils.rnn.pad_sequence([tokens for tokens, _ in rows], batch_first=True)
            with without_cudnn():
                losses = train_gpt2.token_losses(model, batch)
            means += [row[: len(tokens) - 1][-ending:].mean() for row, (tokens, ending) in zip(losses, rows)]
        scores = torch.empty(len(order))
        for rank, theirs in enumerate(ranks.collect([mean.item() for mean in means])):
            scores[order[rank :: ranks.world]] = torch.tensor(theirs)
        return scores.view(-1, 4)

    def accuracy(self, model: Model, B: int) -> float:
        return (self.scores(model, B).argmin(1) == torch.tensor(self.labels)).double().mean().item()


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
        start = tokenizer.encode(texts[0]).tolist() or [tokenizer.eot]
        for ending in texts[1:]:
            end = tokenizer.encode(" " + ending).tolist()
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
) -> list[int]:
    """`count` tokens that follow `prompt`, each below `vocab` and chosen from at most `window` before it."""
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
        if len(tokens) - first > window:
            first = len(tokens) - kept
            if cache:
                cache.length = 0
        known = cache.length if cache else 0
        with without_cudnn():
            logits = _last_logits(model, tokens[first + known :], known)
        tokens.append(_pick(logits[:vocab].cpu().double(), temperature, top_k, generator))
    return tokens[len(prompt) :]


def check_prompt(tokens: list[int], V: int, window: int) -> None:
    if (highest := max(tokens, default=0)) >= V:
        raise UserError(f"--prompt holds token id {highest}, beyond the vocabulary of {V}; see --tokenizer")
    if len(tokens) > window:
        print(f"warning: the model sees the last {window} of the prompt's {len(tokens)} tokens", file=sys.stderr)


def continue_text(
    model: Model, tokenizer: Tokenizer, prompt: str, count: int, temperature: float, top_k: int, seed: int, window: int
) -> str:
    """The prompt, and what the model writes after it. Every rank does the same work, so that none is left waiting."""
    vocab = min(model.config.V, tokenizer.size)
    start = tokenizer.encode(prompt).tolist() or [min(tokenizer.eot, vocab - 1)]
    new = next_tokens(model, start, count, temperature=temperature, top_k=top_k, seed=seed, window=window, vocab=vocab)
    return prompt + tokenizer.decode(new)
