"""Llama's attention, with and without copies of the keys and values: python -m dev.grouped_attention"""

from functools import cache

import dist
import kernels
from dev.lab import Sizes, Timed, Version, is_edited, run
from kernels import Kernels
from llmpy import twins
from llmpy.architectures import key_value_heads
from llmpy.twins.choice import attention_operators

VERSIONS = [
    Version("plain", "llama.py: a copy of the keys and values for each head, and then the trainer's attention."),
    Version("flash (CPU)", "PyTorch's flash operator: the heads of a group read the same keys and values."),
    Version("flash", "FlashAttention-2, in the same way. Its backward sums each group's gradients afterwards.", None),
    Version("cuDNN", "cuDNN, in the same way.", None),
]


def timed(s: Sizes) -> Timed:
    N, C, NH, NKV = s.B * s.T, s.config.C, s.config.NH, key_value_heads(s.config)
    (query, dout), (key, value) = s.random(2, N, C), s.random(2, N, C // NH * NKV)
    operators = attention_operators(dist.choose_device(s.where.type), s.dtype, C // NH, s.T)

    @cache
    def how(k: Kernels) -> tuple[int, int, int, Kernels]:
        """The last four arguments. As in the trainer, a version that calls attention gets attention's twin."""
        if operators and k.attention_forward is kernels.attention_forward and not is_edited("attention"):
            k = k.replace(**twins.functions("attention", operators[0]))
        return s.B, NH, NKV, k

    saved = cache(lambda k: k.grouped_attention_forward(query, key, value, *how(k)))  # made in the warm-up
    return {
        "forward": lambda k: k.grouped_attention_forward(query, key, value, *how(k)),
        "backward": lambda k: k.grouped_attention_backward(dout, query, key, value, *saved(k), *how(k)),
    }


if __name__ == "__main__":
    raise SystemExit(run("grouped_attention", VERSIONS, timed))
