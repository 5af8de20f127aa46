"""The KV cache: one more twin of attention, which remembers the keys and values of several texts.

It is right only if every other op treats each token by itself, or is told the position, as RoPE is.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import train_gpt2
from llmpy import architectures
from llmpy.twins import fused
from train_gpt2 import Model

_PROMPT_TOKENS = 1024  # prompts are read in batches of about this size, so many need no more memory than a few


class KVCache:
    """Has B rows of T positions. Row b holds the first `lengths[b]` positions of its text."""

    def __init__(self, model: Model, B: int, T: int) -> None:
        config, store = model.config, model.store
        shape = config.L, 2, B, architectures.key_value_heads(config), T, architectures.head_size(config)
        self._kv = torch.zeros(shape, dtype=store.dtype, device=store.device.where)
        self._model, self._block, self.lengths = model, 0, [0] * B

    def read(self, prompts: dict[int, tuple[int, ...]]) -> None:
        """Fills each of these rows with the keys and values of its prompt. Equal prompts are computed once."""
        row_of = {prompt: row for row, prompt in prompts.items()}
        waiting = sorted(filter(None, row_of), key=len, reverse=True)
        while waiting:
            T = len(waiting[0])
            alike = [x for x in waiting[: max(_PROMPT_TOKENS // T, 1)] if len(x) > 3 / 4 * T]
            tokens = torch.tensor([x + (0,) * (T - len(x)) for x in alike], device=self._kv.device)
            train_gpt2.forward(self._for([row_of[x] for x in alike], [range(T)] * len(alike)), tokens)
            waiting = waiting[len(alike) :]
        for row, prompt in prompts.items():
            self.lengths[row] = len(prompt)  # the padding after it is masked, and later overwritten
            self._kv[:, :, row] = self._kv[:, :, row_of[prompt]]

    def step(self, rows: list[int]) -> tuple[Model, int]:
        """The model and the `start` for one forward pass, which adds one token to each of these rows."""
        starts = [self.lengths[row] for row in rows]
        for row in rows:
            self.lengths[row] += 1
        model = self._for(rows, [range(start, start + 1) for start in starts])
        return model, starts[0] if len(set(starts)) == 1 else 0

    def _for(self, rows: list[int], positions: list[range]) -> Model:
        """The model, with the kernels that must know of the positions replaced."""
        config, where, k = self._model.config, self._kv.device, self._model.k
        self._rows, self._positions = torch.tensor(rows, device=where), torch.tensor(positions, device=where)
        self._end, self._seen, are_level = max(x.stop for x in positions), None, len(set(positions)) == 1
        if not are_level:  # a row sees only its own positions
            self._seen = (torch.arange(self._end) < torch.tensor(self.lengths).view(-1, 1, 1, 1)).to(where)
        if architectures.family(config) == "gpt2":
            found: dict[str, Any] = {"attention_forward": lambda qkv, *_: self._attend(*qkv.chunk(3, dim=1))}
            if not are_level:
                found["encoder_forward"] = lambda tokens, wte, wpe: (wte[tokens] + wpe[self._positions])[:, 0]
        else:
            name = "scaled_rope_forward" if architectures.is_variant(config) else "rope_forward"
            found = {"grouped_attention_forward": self._attend}
            found[name] = partial(vars(k)[name], start=positions[0].start) if are_level else self._rope_forward
        return replace(self._model, k=k.replace(**found))

    def _rope_forward(self, x: Tensor, B: int, hs: int, base: float, scaling: fused.Scaling = ()) -> Tensor:
        tables = fused.cos_sin(0, self._kv.shape[4], hs, base, scaling, self._model.store.wide, x.device)
        cos, sin = (table[self._positions[:, 0]] for table in tables)
        return fused.rotate_by(x, 1, cos, sin, 1).to(x.dtype)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, *shape: object) -> tuple[Tensor, None]:
        """Each block calls it in turn: with whole prompts, or with one token for each row."""
        keys, values = self._kv[self._block, :, :, :, : self._end]  # each is (B, NKV, end, hs)
        self._block = (self._block + 1) % len(self._kv)
        (n, T), (B, NKV, _, hs) = self._positions.shape, keys.shape
        q, k, v = (x.view(n, T, -1, hs) for x in (query, key, value))
        keys[self._rows[:, None], :, self._positions] = k
        values[self._rows[:, None], :, self._positions] = v
        attend = torch.nn.functional.scaled_dot_product_attention
        if T > 1:
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            out = attend(q, k, v, is_causal=True, enable_gqa=k.shape != q.shape).transpose(1, 2)
        else:  # all B rows attend, since picking some would copy the cache. A group of heads takes the place of T
            queries = q.new_zeros(B, NKV, q.shape[2] // NKV, hs)
            queries[self._rows] = q.view(n, NKV, -1, hs)
            out = attend(queries, keys, values, attn_mask=self._seen)[self._rows]
        return out.reshape(n * T, -1), None
