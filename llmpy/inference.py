"""Using a model without changing it: scoring, sampling and chat. All run the trainer's own forward pass."""

import codecs
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import train_gpt2
from dist import Ranks, UserError
from kernels import Kernels
from llmpy import architectures, console, twins
from llmpy.console import warn
from llmpy.data import Dataset, Rows, read_records
from llmpy.tokenizer import ChatTemplate, Tokenizer, Turn
from train_gpt2 import Config, Model

Pause = Callable[[], object]  # called between batches or tokens, equally often on all ranks. It may raise to stop


def _for_this_rank(batches: Sequence[Any], ranks: Ranks, pause: Pause) -> Iterator[Any]:
    """The ranks share the work of scoring, and get the result that one rank would."""
    quiet = ranks.rank > 0 or None  # None shows the bar only in a terminal
    for first in tqdm(range(0, len(batches), ranks.world), "scoring", delay=2, leave=False, disable=quiet):
        pause()
        yield from batches[first + ranks.rank : first + ranks.rank + 1]


def score(
    model: Model, data: Rows, rows: Sequence | None, B: int, pause: Pause = lambda: None, sizes: Tensor | None = None
) -> tuple[float, int, int]:
    """The mean loss of these rows, or else of every token; the number of targets; and the sum of their `sizes`."""
    tails = data.tails() if rows is None and isinstance(data, Dataset) else []
    rows = range(data.rows) if rows is None else rows
    loss, count, size = 0.0, 0, 0
    for part in _for_this_rank([rows[i : i + B] for i in range(0, len(rows), B)] + tails, model.ranks, pause):
        batch = part if isinstance(part, Tensor) else data.batch(part)
        with twins.without_cudnn():
            loss += train_gpt2.token_losses(model, batch).sum().item()
        targets = batch[0][:, 1:][batch[1]] if isinstance(batch, tuple) else batch[:, 1:]
        count += targets.numel()
        size += 0 if sizes is None else int(sizes[targets].sum())
    loss, count, size = map(sum, zip(*model.ranks.collect((loss, count, size))))
    return loss / count, count, size


@dataclass
class HellaSwag:
    rows: list[tuple[Tensor, int]]  # four for each example: the tokens of ctx + " " + ending, and the ending's length
    labels: list[int]

    def scores(self, model: Model, tokens: int, pause: Pause = lambda: None) -> Tensor:
        """(examples, 4): the mean loss over each ending's tokens. A batch has one row, or at most `tokens` tokens."""
        lengths = [len(ids) for ids, _ in self.rows]
        order = sorted(range(len(lengths)), key=lambda i: -lengths[i])  # so that little is padding
        B, means = max(tokens // max(lengths), 1), torch.zeros(len(order))
        for ours in _for_this_rank([order[i : i + B] for i in range(0, len(order), B)], model.ranks, pause):
            rows = [self.rows[i] for i in ours]
            # Attention is causal, so padding on the right changes nothing before it.
            batch = torch.nn.utils.rnn.pad_sequence([ids for ids, _ in rows], batch_first=True)
            with twins.without_cudnn():
                losses = train_gpt2.token_losses(model, batch).cpu()
            for i, row, (ids, ending) in zip(ours, losses, rows):
                means[i] = row[: len(ids) - 1][-ending:].mean()
        return torch.stack(model.ranks.collect(means)).sum(0).view(-1, 4)

    def accuracy(self, model: Model, tokens: int, pause: Pause = lambda: None) -> float:
        """NaN if a loss is not finite, since the accuracy would otherwise look like that of random guesses."""
        scores = self.scores(model, tokens, pause)
        right = scores.argmin(1) == torch.tensor(self.labels)
        return right.double().mean().item() if scores.isfinite().all() else math.nan


def read_hellaswag(path: Path, encoding: str, tokenizer: Tokenizer, config: Config) -> HellaSwag:
    """An ending is encoded with its context. A row longer than the model's context loses its beginning."""
    tokenizer.require_fit(config.V)
    found = HellaSwag([], [])
    for where, record in read_records(path, encoding, [["ctx", "endings", "label"]]):
        record = record if isinstance(record, dict) else {}
        context, endings, label = record.get("ctx"), record.get("endings"), str(record.get("label"))
        texts: list[Any] = [context, *endings] if isinstance(endings, list) else []
        if len(texts) != 5 or not all(isinstance(t, str) for t in texts) or label not in ("0", "1", "2", "3"):
            fix = "give the validation split, as the test split has no labels"
            raise UserError(f'{where} needs "ctx", four "endings" and a "label" from 0 to 3; {fix}')
        start = tokenizer.encode_prompt(texts[0])
        for ending in texts[1:]:
            ids = tokenizer.encode_prompt(f"{texts[0]} {ending}")
            shared = len(os.path.commonprefix([start, ids]))  # type: ignore[type-var]
            found.rows.append((torch.tensor(ids[-config.maxT - 1 :]), max(len(ids) - shared, 1)))
        found.labels.append(int(label))
    if not found.labels:
        raise UserError(f"{path} is empty; give --hellaswag the file hellaswag_val.jsonl")
    return found


# ---------------------------------------------------------------------------------------------------------------------
# Sampling. The KV cache is one more twin of attention, which remembers keys and values. It is right only if every other
# op treats each token by itself, or is told the position, as RoPE is. So an edited model samples without the cache.


class _Cache:
    """The keys and values of the first `length` positions, for every block."""

    def __init__(self, model: Model, window: int) -> None:
        config, store = model.config, model.store
        shape = config.L, 2, architectures.key_value_heads(config), window, architectures.head_size(config)
        self._kv = torch.empty(shape, dtype=store.dtype, device=store.device.where)
        self._block = 0
        self.length = 0

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, None]:
        """q: (T, NH, hs); k, v: (T, NKV, hs). Each block calls it in turn: with a prompt, and then with one token."""
        T, end = len(q), self.length + len(q)
        keys, values = self._kv[self._block, :, None, :, :end]  # each is (1, NKV, end, hs)
        keys[0, :, self.length :] = k.transpose(0, 1)
        values[0, :, self.length :] = v.transpose(0, 1)
        attend = torch.nn.functional.scaled_dot_product_attention
        out = attend(q.transpose(0, 1)[None], keys, values, is_causal=T > 1, enable_gqa=k.shape != q.shape)
        self._block = (self._block + 1) % len(self._kv)
        if self._block == 0:
            self.length = end
        return out[0].transpose(0, 1).reshape(T, -1).contiguous(), None

    def attention_forward(self, qkv: Tensor, B: int, NH: int) -> tuple[Tensor, None]:
        return self._attend(*qkv.view(len(qkv), 3, NH, -1).unbind(1))

    def grouped_attention_forward(self, query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, None]:
        hs = self._kv.shape[-1]
        return self._attend(*(x.unflatten(1, (-1, hs)) for x in (query, key, value)))

    def kernels(self, model: Model) -> Kernels:
        """The model's kernels, with those that must know of the earlier positions replaced."""
        if architectures.family(model.config) == "gpt2":
            return model.k.replace(attention_forward=self.attention_forward)
        k = model.k.replace(grouped_attention_forward=self.grouped_attention_forward)
        name = "scaled_rope_forward" if architectures.is_variant(model.config) else "rope_forward"
        rope = vars(k)[name]
        return k.replace(**{name: lambda *arguments: rope(*arguments, start=self.length)})


@dataclass
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0
    window: int | None = None  # how many earlier tokens the model sees
    vocab: int | None = None  # each token is below this
    pause: Pause = lambda: None
    ends_it: Callable[[int], bool] | None = None  # whether to stop at a token, which is then left out

    def pick(self, logits: Tensor, earlier: list[int], generator: torch.Generator) -> int:
        if not logits.isfinite().all():
            raise UserError("the model's output is not finite; use weights from before it diverged, or --dtype float32")
        seen, penalty = [token for token in set(earlier) if token < len(logits)], self.repetition_penalty
        logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        if self.temperature == 0 or self.top_k == 1:
            return int(logits.argmax())
        if 0 < self.top_k < len(logits):
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[-1], -math.inf)
        probs = ((logits - logits.max()) / self.temperature).softmax(0)
        if self.top_p < 1:  # a token is dropped if the likelier tokens already add up to top_p
            falling, order = probs.sort(descending=True)
            probs[order[1:][falling.cumsum(0)[:-1] >= self.top_p]] = 0
        return int(torch.multinomial(probs, 1, generator=generator))


def _last_logits(model: Model, tokens: list[int], start: int) -> Tensor:
    """Calls chunked_loss, whose head may have been edited, and captures the logits that it gives the classifier."""
    taken = []

    def take(logits: Tensor, *_: object) -> tuple[int, int]:
        taken.append(logits[0].clone())
        return 0, 0

    row = torch.tensor([tokens], device=model.store.device.where)
    x = train_gpt2.forward(model, row, start=start) if start else train_gpt2.forward(model, row)
    train_gpt2.chunked_loss(replace(model, k=model.k.replace(classifier=take)), x[-1:], row[:, -1:])
    return taken[0]


def next_tokens(model: Model, prompt: list[int], count: int, **how: Any) -> list[int]:
    """Samples `count` tokens after `prompt`. `how` has any of the fields of Sampling."""
    s, edits = Sampling(**how), architectures.find_edits(model.config, model.k)
    window, edited = s.window or model.config.maxT, bool(edits.to_forward_pass)
    if "classifier" in edits.parts:
        warn("a sample does not use the edited classifier; to change the logits, edit chunked_loss")
    model, cache = replace(model), None
    chosen = getattr(model.k, "chosen", {})
    if not edited and chosen.get("attention", chosen.get("grouped_attention", "plain")) != "plain":
        cache = _Cache(model, min(window, len(prompt) + count))
        model.k = cache.kernels(model)
    # Positions are absolute, so the cache restarts whenever the window slides. To do that rarely, slide by a quarter.
    kept = window if edited else window - window // 4
    generator = torch.Generator().manual_seed(s.seed)
    tokens, first = list(prompt), max(len(prompt) - window, 0)  # the window is tokens[first:]
    for _ in range(count):
        s.pause()
        if len(tokens) - first > window:
            first = len(tokens) - kept
            if cache:
                cache.length = 0
        known = cache.length if cache else 0
        with twins.without_cudnn():
            logits = _last_logits(model, tokens[first + known :], known)
        token = s.pick(logits[: s.vocab or model.config.V].cpu().double(), tokens, generator)
        if s.ends_it and s.ends_it(token):
            break
        tokens.append(token)
    return tokens[len(prompt) :]


def check_sampling(tokenizer: Tokenizer, prompt: str, V: int, window: int, stop_at_end: bool) -> None:
    tokens = tokenizer.encode(prompt).tolist()
    if (highest := max(tokens, default=0)) >= V:
        raise UserError(f"--prompt holds token id {highest}, beyond the vocabulary of {V}; see --tokenizer")
    if len(tokens) > window:
        warn(f"the model sees the last {window} of the prompt's {len(tokens)} tokens")
    if stop_at_end and not tokenizer.end_ids:
        raise UserError(f"{tokenizer} has no end-of-text token to stop at; drop --stop_at_end")
    if lost := tokenizer.lost_in(prompt, tokens):
        warn(f"the prompt {lost}")


def continue_text(model: Model, tokenizer: Tokenizer, prompt: str | list[int], count: int, **how: Any) -> str:
    """The prompt, and what the model writes after it. Every rank does the same work, so none is left waiting."""
    vocab = min(model.config.V, tokenizer.size)
    ids = tokenizer.encode_prompt(prompt) if isinstance(prompt, str) else prompt
    start = [min(token, vocab - 1) if token == tokenizer.eot else token for token in ids]
    new = next_tokens(model, start, count, vocab=vocab, **how)
    text = whole_characters(tokenizer, start + new)  # decoded alone, `new` could lose a space
    return prompt + text[len(tokenizer.decode(start)) :] if isinstance(prompt, str) else text


def whole_characters(tokenizer: Tokenizer, tokens: list[int]) -> str:
    """The text, without a last character of which the tokens hold only the first bytes."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(b"".join(map(tokenizer.token_bytes, tokens[-3:])))
    unfinished = len(decoder.getstate()[0])  # bytes
    while unfinished and (size := len(tokenizer.token_bytes(tokens[-1]))) <= unfinished:
        tokens, unfinished = tokens[:-1], unfinished - size
    text = tokenizer.decode(tokens)
    return text.removesuffix("\ufffd") if unfinished else text


def template_for_chat(tokenizer: Tokenizer, V: int) -> ChatTemplate:
    tokenizer.require_fit(V)
    if not (template := ChatTemplate(tokenizer)).is_own:
        warn("this model has no chat template, so it may not answer well; train it on chats first")
    return template


def answer(
    model: Model, template: ChatTemplate, turns: list[Turn], count: int, show: Any = None, tools: Any = None, **how: Any
) -> str:
    """The next answer, of at most `count` tokens. `show` receives each new piece of its text."""
    tokenizer, window, tokens, text = template.tokenizer, how["window"], list[int](), ""
    system = turns[:1] if turns[0].role == "system" else []
    starts = [len(system)] + [i for i, turn in enumerate(turns) if turn.role == "user" and i > len(system)]
    if (length := len(template.prompt(system + turns[starts[-1] :], tools))) > window:
        warn(f"the model sees only the last {window} of the {length} tokens of this question")

    def take(token: int) -> bool:
        nonlocal text
        if token in template.end_ids or console.stdout_pipe_is_closed():
            return True
        tokens.append(token)
        before, text = text, whole_characters(tokenizer, [x for x in tokens if x not in template.markers.values()])
        if show:
            show(text[len(before) :])
        return False

    how["seed"] = (how["seed"] + len(turns) - 1) % 2**32  # new random numbers for each turn
    how |= {"vocab": min(model.config.V, tokenizer.size), "ends_it": take}
    for start in starts:  # each time that the window is full, the oldest question is dropped with its answer
        prompt, left = template.prompt(system + turns[start:], tools) + tokens, count - len(tokens)
        room = left if start == starts[-1] else min(left, window + 1 - len(prompt))
        if room > 0 and len(next_tokens(model, prompt, room, **how)) < room:
            return text
    warn(f"the answer is cut off after {count} tokens; for more, raise --sample_tokens, or `count` in Python")
    return text


def converse(model: Model, template: ChatTemplate, system: str, count: int, **how: Any) -> None:
    """Answers each line of the standard input. Only the answers go to the standard output."""
    turns = [Turn("system", system)] if system else []

    def show(text: str) -> None:
        print(console.printable(text), end="", flush=True)

    while not console.stdout_pipe_is_closed():
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError as error:
            raise UserError(f"the input is not {error.encoding} text; convert it, or set PYTHONIOENCODING") from error
        if not line:
            break
        if question := line.lstrip("\ufeff").strip():
            turns.append(Turn("user", question))
            turns.append(Turn("assistant", answer(model, template, turns, count, show, **how)))
            print()
