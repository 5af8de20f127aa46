"""Using a model without changing it: scoring, sampling and chat. All run the trainer's own forward pass."""

import codecs
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import train_gpt2
from dist import Ranks, UserError
from llmpy import architectures, console, twins
from llmpy.console import warn
from llmpy.data import Dataset, Rows, read_records
from llmpy.kv_cache import KVCache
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
# Sampling, of several texts at a time. An edited model samples without the KV cache, which may be wrong for it


@dataclass
class Request:
    """One text to write."""

    prompt: list[int]
    count: int  # the most tokens to add
    seed: int = 0
    ends_it: Callable[[int], bool] | None = None  # whether to stop at a token, which is then left out


def row_seed(seed: int, i: int) -> int:
    """The seed of the i-th of several texts. They lie far apart, so that nearby seeds share no text."""
    return (seed + i * 0x9E3779B1) % 2**32


@dataclass
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    window: int | None = None  # how many earlier tokens the model sees
    vocab: int | None = None  # each token is below this
    pause: Pause = lambda: None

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


def _last_logits(model: Model, rows: list[list[int]], start: int = 0) -> Tensor:
    """Calls chunked_loss, whose head may have been edited, and captures the logits that it gives the classifier."""
    taken = []

    def take(logits: Tensor, *_: object) -> tuple[int, int]:
        taken.append(logits.to("cpu", copy=True))
        return 0, 0

    tokens = torch.tensor(rows, device=model.store.device.where)
    x = train_gpt2.forward(model, tokens, start=start) if start else train_gpt2.forward(model, tokens)
    train_gpt2.chunked_loss(replace(model, k=model.k.replace(classifier=take)), x[-len(rows) :], tokens[:, -1:])
    return torch.cat(taken)


def _next_logits(model: Model, cache: KVCache | None, windows: dict[int, list[int]]) -> Tensor:
    """The logits after the tokens that each of these rows sees."""
    if not cache:
        return torch.cat([_last_logits(model, [tokens]) for tokens in windows.values()])
    cache.read({row: tuple(x[:-1]) for row, x in windows.items() if cache.lengths[row] != len(x) - 1})
    model, start = cache.step(list(windows))
    return _last_logits(model, [tokens[-1:] for tokens in windows.values()], start)


def sample(model: Model, requests: Sequence[Request], **how: Any) -> list[list[int]]:
    """The new tokens of each text, as it would be written alone. `how` has any of the fields of Sampling."""
    s, edits = Sampling(**how), architectures.find_edits(model.config, model.k)
    window, edited = s.window or model.config.maxT, bool(edits.to_forward_pass)
    if "classifier" in edits.parts:
        warn("a sample does not use the edited classifier; to change the logits, edit chunked_loss")
    chosen, cache = getattr(model.k, "chosen", {}), None
    if requests and not edited and chosen.get("attention", chosen.get("grouped_attention", "plain")) != "plain":
        cache = KVCache(model, len(requests), min(window, max(len(x.prompt) + x.count for x in requests)))
    # Positions are absolute, so a row's cache restarts when its window slides. To do that rarely, slide by a quarter.
    kept = window if edited else window - window // 4
    generators = [torch.Generator().manual_seed(x.seed) for x in requests]
    texts = [list(x.prompt) for x in requests]
    windows = {row: x.prompt[-window:] for row, x in enumerate(requests) if x.count}  # of the rows that have not ended
    while windows:
        s.pause()
        with twins.without_cudnn():
            all_logits = _next_logits(model, cache, windows)
        for row, logits in zip(list(windows), all_logits):
            request, seen = requests[row], windows.pop(row)
            token = s.pick(logits[: s.vocab or model.config.V].double(), texts[row], generators[row])
            if not (request.ends_it and request.ends_it(token)):
                texts[row].append(token)
                if len(texts[row]) < len(request.prompt) + request.count:
                    windows[row] = texts[row][-(len(seen) + 1 if len(seen) < window else kept) :]
    return [text[len(x.prompt) :] for text, x in zip(texts, requests)]


def next_tokens(model: Model, prompt: list[int], count: int, seed: int = 0, **how: Any) -> list[int]:
    return sample(model, [Request(prompt, count, seed)], **how)[0]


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


def continue_texts(
    model: Model, tokenizer: Tokenizer, prompts: Sequence[Any], count: int, seed: int, ends_it: Any, **how: Any
) -> list[str]:
    """Each prompt, a text or ids, with what the model writes after it. Every rank does the same, so none waits."""
    vocab, requests, texts = min(model.config.V, tokenizer.size), list[Request](), []
    for i, prompt in enumerate(prompts):
        ids = tokenizer.encode_prompt(prompt) if isinstance(prompt, str) else prompt
        start = [min(token, vocab - 1) if token == tokenizer.eot else token for token in ids]
        requests.append(Request(start, count, row_seed(seed, i), ends_it))
    for prompt, x, new in zip(prompts, requests, sample(model, requests, vocab=vocab, **how)):
        text = whole_characters(tokenizer, x.prompt + new)  # decoded alone, `new` could lose a space
        texts.append(prompt + text[len(tokenizer.decode(x.prompt)) :] if isinstance(prompt, str) else text)
    return texts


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


@dataclass
class Answer:
    prompt: list[int]  # the ids that come before it
    tokens: list[int]  # its own ids. The last is a stop token, unless the answer is cut off
    text: str = ""
    is_cut_off: bool = False


def _write(answer: Answer, template: ChatTemplate, show: Any, token: int) -> bool:
    """Adds a token to the answer. Returns whether the answer has ended."""
    answer.tokens.append(token)
    if token in template.end_ids or console.stdout_pipe_is_closed():
        answer.is_cut_off = False
        return True
    visible = [x for x in answer.tokens if x not in template.markers.values()]
    before, answer.text = answer.text, whole_characters(template.tokenizer, visible)
    if show:
        show(answer.text[len(before) :])
    return False


def _requests(answer: Answer, template: ChatTemplate, turns: list[Turn], tools: Any, count: int, window: int) -> Any:
    """Yields a Request for each part of an answer. When the window is full, the oldest question and answer leave."""
    system = turns[:1] if turns[0].role == "system" else []
    starts = [len(system)] + [i for i, turn in enumerate(turns) if turn.role == "user" and i > len(system)]
    for start in itertools.takewhile(lambda _: answer.is_cut_off, starts):
        prompt, left = template.prompt(system + turns[start:], tools), count - len(answer.tokens)
        if start == starts[-1] and len(prompt) > window:
            warn(f"the model sees only the last {window} of the {len(prompt)} tokens of this question")
        room = left if start == starts[-1] else min(left, window + 1 - len(prompt) - len(answer.tokens))
        if room > 0:
            answer.prompt = prompt
            yield Request(prompt + answer.tokens, room)


def answers(
    model: Model, template: ChatTemplate, chats: list[list[Turn]], count: int, tools: Any, seed: int, **how: Any
) -> list[Answer]:
    """The next answer in each chat, of at most `count` tokens. `show`, in `how`, receives each new piece of text."""
    found, show = [Answer([], [], is_cut_off=True) for _ in chats], how.pop("show", None)
    writers = [partial(_write, answer, template, show) for answer in found]
    parts = [_requests(answer, template, turns, tools, count, how["window"]) for answer, turns in zip(found, chats)]
    seeds = [row_seed(seed + len(turns) - 1, i) for i, turns in enumerate(chats)]  # new random numbers for each turn
    while asked := {i: part for i, x in enumerate(parts) if (part := next(x, None))}:
        requests = [replace(x, seed=seeds[i], ends_it=writers[i]) for i, x in asked.items()]
        sample(model, requests, vocab=min(model.config.V, template.tokenizer.size), **how)
    return found


def texts_of(found: list[Answer], count: int) -> list[str]:
    if cut := sum(answer.is_cut_off for answer in found):
        which = "the answer is" if len(found) == 1 else f"{cut} of the {len(found)} answers are"
        warn(f"{which} cut off after {count} tokens; for more, raise --sample_tokens, or `count` in Python")
    return [answer.text for answer in found]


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
            found = answers(model, template, [turns], count, None, show=show, **how)
            turns.append(Turn("assistant", texts_of(found, count)[0]))
            print()
