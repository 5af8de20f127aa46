"""Llama's embedding, which is dev.encoder without the positions: python -m dev.lookup"""

from dev.lab import Sizes, Timed, Version, run

VERSIONS = [
    Version("plain", "llama.py: one gather, and one scatter-add."),
    Version("fused", "The same, unless the sums must be in a fixed order. dev.encoder times that case."),
]


def timed(s: Sizes) -> Timed:
    tokens, dout = s.tokens(s.B, s.T), s.random(s.B * s.T, s.config.C)
    wte, dwte = s.random(s.config.Vp, s.config.C), s.random(s.config.Vp, s.config.C, wide=True)
    return {
        "forward": lambda k: k.lookup_forward(tokens, wte),
        "backward": lambda k: k.lookup_backward(dout, tokens, dwte),
    }


if __name__ == "__main__":
    raise SystemExit(run("lookup", VERSIONS, timed))
