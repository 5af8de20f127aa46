"""Text to token ids and back: GPT-2's byte-pair encoding, or plain bytes."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from dist import UserError
from llmpy import hub
from train_gpt2 import GPT2_VOCAB

BYTE_VOCAB = 257  # the 256 bytes, and end-of-text

# tiktoken's own "gpt2" is built from these same bytes, but fetches them from a host that many networks block.
GPT2_FILES = {
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
}
_GPT2_PATTERN = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"""

_WINDOW, _UNSURE = 1 << 19, 256  # characters at a time; and how many of their last tokens are not trusted
_NO_PLACE_TO_START = re.compile(rb"[\x80-\xbf]|'[a-z]")  # inside a character, or at what would become a contraction


class Tokenizer:
    """`name` is "gpt2" or "bytes". Nothing is downloaded until GPT-2's vocabulary is first needed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.size = GPT2_VOCAB if name == "gpt2" else BYTE_VOCAB
        self.eot = self.size - 1  # end-of-text, which goes before each document

    def encode(self, text: str) -> np.ndarray:
        """uint16 ids. A literal "<|endoftext|>" is ordinary text."""
        if self.name == "bytes":
            return np.frombuffer(text.encode("utf-8", "replace"), np.uint8).astype(np.uint16)
        return np.concatenate([np.array(ids, np.uint16) for ids in _in_windows(text)])

    def token_bytes(self, token: int) -> bytes:
        if token == self.eot:
            return b"<|endoftext|>"
        return bytes([token]) if self.name == "bytes" else _gpt2().decode_single_token_bytes(token)

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode("utf-8", "replace")


def _in_windows(text: str) -> Iterator[list[int]]:
    """GPT-2's ids, a window of text at a time: tiktoken takes 50 bytes a character, and panics at a million spaces.

    A window's last tokens may be wrong for want of what follows. So they are dropped, and the next window starts where
    they did. That gives the ids of the whole text, since no merge has crossed the place where a token starts.
    """
    start = 0
    while len(text) - start > _WINDOW:
        ids = _gpt2().encode_ordinary(text[start : start + _WINDOW])
        start += _WINDOW
        for dropped in range(_UNSURE, 2 * _UNSURE):
            if not _NO_PLACE_TO_START.match(tail := _gpt2().decode_bytes(ids[-dropped:])):
                ids, start = ids[:-dropped], start - len(tail.decode())
                break
        yield ids
    yield _gpt2().encode_ordinary(text[start:])


def tokenizer_for(V: int) -> str:
    """The name of the tokenizer that a model with a vocabulary of V is taken to use."""
    return "gpt2" if V >= GPT2_VOCAB else "bytes"


def gpt2_file(name: str) -> Path:
    path = hub.fetch("openai-community/gpt2", name)
    if hashlib.sha256(path.read_bytes()).hexdigest() != GPT2_FILES[name]:
        raise UserError(f"{path} is not GPT-2's {name}; delete it so that it is downloaded again")
    return path


def is_gpt2_vocabulary(vocab_json: bytes) -> bool:
    """Whether it gives each of GPT-2's tokens the same id. It may be formatted differently, or have more."""
    if hashlib.sha256(vocab_json).hexdigest() == GPT2_FILES["vocab.json"]:
        return True
    try:
        return json.loads(gpt2_file("vocab.json").read_bytes()).items() <= json.loads(vocab_json).items()
    except (ValueError, AttributeError):
        return False


@cache
def _gpt2() -> Any:
    import tiktoken  # only here, so that byte tokens and shards work without it

    # vocab.json spells each byte as a printable character: itself if it is one, else the next from U+0100 on.
    printable = [b for b in range(256) if chr(b).isprintable() and b != 32]
    others = [b for b in range(256) if b not in printable]
    byte = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
    vocab = json.loads(gpt2_file("vocab.json").read_bytes())
    special = {"<|endoftext|>": vocab.pop("<|endoftext|>")}
    ranks = {bytes(byte[c] for c in token): rank for token, rank in vocab.items()}  # ids are in merge order
    return tiktoken.Encoding("gpt2", pat_str=_GPT2_PATTERN, mergeable_ranks=ranks, special_tokens=special)
