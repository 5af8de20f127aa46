"""Writes text with the trainer's own forward pass.

The KV cache is one more twin of attention, which remembers keys and values. It is right only if every other op treats
each token by itself, or is told the position, as Llama's RoPE is. So an edited model samples without the cache.
"""

import codecs
import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import train_gpt2
from dist import UserError
from kernels import Kernels
from llmpy.architectures import family, find_edits, key_value_heads
from llmpy.console import warn
from llmpy.inference.scoring import Pause, no_pause
from llmpy.offload import one_at_a_time
from llmpy.tokenizer import Tokenizer
from llmpy.twins import without_cudnn
from train_gpt2 import Model


class _Cache:
    """The keys and values of the first `length` positions, for every block."""

    def __init__(self, model: Model, window: int) -> None:
        config, store = model.config, model.store
        shape = config.L, 2, key_value_heads(config), window, config.C // config.NH
        self._kv = torch.empty(shape, dtype=store.dtype, device=store.device.where)
        self._block = 0
        self.length = 0

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, None]:
        """q: (T, NH, hs); k, v: (T, NKV, hs).

        Called once by each block in turn: with a whole prompt first, and with one token at a time after that.
        """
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
        q, k, v = qkv.view(len(qkv), 3, NH, -1).unbind(1)
        group = NH // self._kv.shape[2]  # after repeat_kv, the heads of a group hold copies, and one is kept
        return self._attend(q, k[:, ::group], v[:, ::group])

    def grouped_attention_forward(self, query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, None]:
        hs = self._kv.shape[-1]
        return self._attend(*(x.unflatten(1, (-1, hs)) for x in (query, key, value)))

    def kernels(self, model: Model) -> Kernels:
        """The model's kernels, with those that must know of the earlier positions replaced."""
        k = model.k.replace(attention_forward=self.attention_forward)
        if family(model.config) == "gpt2":
            return k
        if hasattr(k, "grouped_attention_forward"):
            k = k.replace(grouped_attention_forward=self.grouped_attention_forward)
        rope = vars(k)["rope_forward"]
        return k.replace(rope_forward=lambda *arguments: rope(*arguments, start=self.length))


def _penalized(logits: Tensor, tokens: list[int], penalty: float) -> Tensor:
    """A penalty above 1 lowers the logit of each of these tokens, whether that logit is positive or negative."""
    seen = torch.tensor(tokens)
    seen = seen[seen < len(logits)]
    return logits.index_put((seen,), torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty))


def _pick(logits: Tensor, temperature: float, top_k: int, generator: torch.Generator, top_p: float = 1) -> int:
    if not logits.isfinite().all():
        raise UserError("the model's output is not finite; use weights from before it diverged, or --dtype float32")
    if temperature == 0 or top_k == 1:
        return int(logits.argmax())
    if 0 < top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -math.inf)
    probs = ((logits - logits.max()) / temperature).softmax(0)
    if top_p < 1:  # a token is dropped if the likelier tokens already add up to top_p
        falling, order = probs.sort(descending=True)
        probs[order[1:][falling.cumsum(0)[:-1] >= top_p]] = 0
    return int(torch.multinomial(probs, 1, generator=generator))


def _last_logits(model: Model, tokens: list[int], start: int) -> Tensor:
    """Calls chunked_loss, whose head may have been edited, and captures the logits that it gives the classifier."""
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
    pause: Pause = no_pause,
    ends_it: Callable[[int], bool] | None = None,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
) -> list[int]:
    """Samples `count` tokens after `prompt`. Each is below `vocab`, and is chosen from the last `window` tokens.

    Sampling stops early at a token for which `ends_it` is true. That token is left out.
    """
    window, vocab = window or model.config.maxT, vocab or model.config.V
    edited = find_edits(model.config, model.k).to_forward_pass
    if "classifier" in edited:
        warn(
            "samples come from the softmax of the logits, whatever the edited classifier does with them; "
            "to change the logits, edit chunked_loss"
        )
    model, cache = copy.copy(model), None
    if not edited and getattr(model.k, "chosen", {}).get("attention", "plain") != "plain":
        cache = _Cache(model, min(window, len(prompt) + count))
        model.k = cache.kernels(model)
    # Positions are absolute, so the cache restarts whenever the window slides. To do that rarely, slide by a quarter.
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
        with one_at_a_time(model.store), without_cudnn():
            logits = _last_logits(model, tokens[first + known :], known)
        logits = logits[:vocab].cpu().double()
        if repetition_penalty != 1:
            logits = _penalized(logits, tokens, repetition_penalty)
        token = _pick(logits, temperature, top_k, generator, top_p)
        if ends_it and ends_it(token):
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


def continue_text(model: Model, tokenizer: Tokenizer, prompt: str, count: int, **how: Any) -> str:
    """The prompt, and what the model writes after it. `how` has the keywords of next_tokens.

    Every rank does the same work, so that none is left waiting.
    """
    vocab = min(model.config.V, tokenizer.size)
    start = [min(token, vocab - 1) if token == tokenizer.eot else token for token in tokenizer.encode_prompt(prompt)]
    new = next_tokens(model, start, count, vocab=vocab, **how)
    text = whole_characters(tokenizer, start + new)  # decoded alone, `new` could lose a space
    return prompt + text[len(tokenizer.decode(start)) :]


def whole_characters(tokenizer: Tokenizer, tokens: list[int]) -> str:
    """The text, without a last character of which the tokens hold only the first bytes."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(b"".join(map(tokenizer.token_bytes, tokens[-3:])))
    unfinished = len(decoder.getstate()[0])  # bytes
    while unfinished and (size := len(tokenizer.token_bytes(tokens[-1]))) <= unfinished:
        tokens, unfinished = tokens[:-1], unfinished - size
    text = tokenizer.decode(tokens)
    return text.removesuffix("\ufffd") if unfinished else text
