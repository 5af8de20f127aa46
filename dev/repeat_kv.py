"""The copies of Llama's keys and values, which dev.grouped_attention's twins avoid: python -m dev.repeat_kv"""

from dev.lab import Sizes, Timed, Version, run
from llmpy.architectures import key_value_heads

VERSIONS = [Version("plain", "llama.py: one operator makes all the copies.")]


def timed(s: Sizes) -> Timed:
    N, C, NH, NKV = s.B * s.T, s.config.C, s.config.NH, key_value_heads(s.config)
    query, (key, value), dout = s.random(N, C), s.random(2, N, C // NH * NKV), s.random(N, 3 * C)
    return {
        "forward": lambda k: k.repeat_kv_forward(query, key, value, NH, NKV),
        "backward": lambda k: k.repeat_kv_backward(dout, NH, NKV),
    }


if __name__ == "__main__":
    raise SystemExit(run("repeat_kv", VERSIONS, timed))
