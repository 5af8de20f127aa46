"""Text to token ids and back: GPT-2's byte-pair encoding, or plain bytes. Any other is in huggingface.py."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dist import UserError
from llmpy import hub
from train_gpt2 import GPT2_VOCAB

BYTE_VOCAB = 257  # the 256 bytes, and end-of-text
MAX_VOCAB = 65536  # token ids are stored as uint16
END_OF_TEXT = "<|endoftext|>"

# tiktoken's own "gpt2" is built from these same bytes, but fetches them from a host that many networks block.
GPT2_FILES = {
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
}
_GPT2_PATTERN = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"""

_WINDOW, _UNSURE = 1 << 19, 256  # characters at a time; and how many of their last tokens are not trusted
_NO_PLACE_TO_START = re.compile(rb"[\x80-\xbf]|'[a-z]")  # inside a character, or at what would become a contraction


# A byte-level vocabulary spells each byte as a printable character: itself if it is one, else the next from U+0100 on.
_PRINTABLE = [b for b in range(256) if chr(b).isprintable() and b != 32]
BYTE_OF = {chr(b): b for b in _PRINTABLE}
BYTE_OF |= {chr(256 + i): b for i, b in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Part(NamedTuple):
    """Some text that can be tokenized by itself."""

    marks: list[int]  # the tokens that go before it, where a document ends or begins
    text: str
    context: str = ""  # the preceding text, for a tokenizer that treats the start of a text specially


class Tokenizer:
    """`name` is "gpt2" or "bytes". Nothing is downloaded until GPT-2's vocabulary is first needed."""

    drops_characters = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.files: dict[str, bytes] = {}  # the files that came with a model, to store in its checkpoints
        self.size = self.usable_size = GPT2_VOCAB if name == "gpt2" else BYTE_VOCAB
        self.eot: int | None = self.size - 1  # end-of-text, which goes before each document
        self.prefix_ids: list[int] = []  # what the tokenizer itself puts before a text, such as [CLS]
        self.suffix_ids: list[int] = []  # and after it

    def __str__(self) -> str:
        return f"the tokenizer {self.name}"

    @cached_property
    def key(self) -> str:
        """Equal for tokenizers that give the same ids."""
        return self.name

    @property
    def plain_markers(self) -> list[str]:
        """The spellings of end-of-text that are ordinary text in the data."""
        return [END_OF_TEXT]

    @cached_property
    def _encoding(self) -> Any:
        if "tokenizer.json" in self.files:  # a model that has brought the vocabulary needs no download
            return _tiktoken(json.loads(self.files["tokenizer.json"])["model"]["vocab"])
        return _tiktoken(json.loads(self.files["vocab.json"])) if "vocab.json" in self.files else _gpt2()

    def encode(self, text: str) -> np.ndarray:
        """uint16 ids. A literal "<|endoftext|>" is ordinary text."""
        if self.name == "bytes":
            return np.frombuffer(text.encode("utf-8", "replace"), np.uint8).astype(np.uint16)
        return np.concatenate([np.array(ids, np.uint16) for ids in _in_windows(text, self._encoding)])

    def token_bytes(self, token: int) -> bytes:
        if token == self.eot:
            return END_OF_TEXT.encode()
        return bytes([token]) if self.name == "bytes" else self._encoding.decode_single_token_bytes(token)

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode("utf-8", "replace")

    def require_usable(self) -> None:
        """Raises if there is no way to turn text into this model's tokens."""

    @property
    def end_ids(self) -> list[int]:
        """The tokens that say that a document is over."""
        return [] if self.eot is None else [self.eot]

    def markers(self, template: str) -> dict[str, int]:
        """The tokens that may give a chat its structure under this template, by their spellings."""
        return {END_OF_TEXT: self.size - 1}

    def encode_with_markers(self, text: str) -> list[int]:
        """Like `encode`, but the spelling of a special token always means that token."""
        return [token for part in text.split(END_OF_TEXT) for token in self.end_ids + self.encode(part).tolist()][1:]

    def encode_prompt(self, text: str) -> list[int]:
        """Never empty. Samples show end-of-text as <|endoftext|>, so in a prompt that text means the token."""
        return self.encode_with_markers(text) or self.end_ids

    def split_into_parts(self, pieces: Iterable[tuple[bool, str]]) -> Iterator[Part]:
        eot = self.end_ids
        return (Part(eot if begins else [], text) for begins, text in pieces)

    def encode_parts(self, parts: list[Part]) -> np.ndarray:
        if self.name == "bytes" or any(len(part.text) > _WINDOW for part in parts):
            return np.concatenate([x for p in parts for x in (np.array(p.marks, np.uint16), self.encode(p.text))])
        ids = []  # an array for each short record would take longer than its tokens do
        for marks, text, _ in parts:
            ids += marks + self._encoding.encode_ordinary(text)
        return np.array(ids, np.uint16)

    def count_unknown(self, tokens: np.ndarray) -> int:
        return 0

    def describe_lost_text(self, characters: set[str], unknown: int, count: int) -> str:
        """Describes what tokenizing lost, or "". The text had these characters, and `unknown` of `count` tokens."""
        return ""

    def checkpoint_files(self) -> dict[str, bytes]:
        """The files from which transformers can load this tokenizer."""
        if self.files:
            return self.files
        if self.name == "gpt2":
            return {name: gpt2_file(name).read_bytes() for name in GPT2_FILES}
        vocab = dict(sorted(BYTE_OF.items(), key=lambda item: item[1])) | {END_OF_TEXT: self.eot}
        return {"vocab.json": json.dumps(vocab).encode(), "merges.txt": b"#version: 0.2\n"}


def _in_windows(text: str, encoding: Any) -> Iterator[list[int]]:
    """GPT-2's ids, a window of text at a time: tiktoken takes 50 bytes a character, and panics at a million spaces.

    A window's last tokens may be wrong, since the text that follows is missing. So they are dropped, and the next
    window starts at their start. No merge crosses the start of a token, so the ids are those of the whole text.
    """
    start = 0
    while len(text) - start > _WINDOW:
        ids = encoding.encode_ordinary(text[start : start + _WINDOW])
        start += _WINDOW
        for dropped in range(_UNSURE, 2 * _UNSURE):
            if not _NO_PLACE_TO_START.match(tail := encoding.decode_bytes(ids[-dropped:])):
                ids, start = ids[:-dropped], start - len(tail.decode())
                break
        yield ids
    yield encoding.encode_ordinary(text[start:])


def tokenizer_for(V: int) -> str:
    """The name of the tokenizer that a model with a vocabulary of V is taken to use."""
    return "gpt2" if V >= GPT2_VOCAB else "bytes"


def gpt2_file(name: str) -> Path:
    path = hub.fetch("openai-community/gpt2", name, prefer_cache=True)
    if hashlib.sha256(path.read_bytes()).hexdigest() != GPT2_FILES[name]:
        raise UserError(f"{path} is not GPT-2's {name}; delete it so that it is downloaded again")
    return path


@cache
def _gpt2() -> Any:
    return _tiktoken(json.loads(gpt2_file("vocab.json").read_bytes()))


def _tiktoken(vocab: dict[str, int]) -> Any:
    """From GPT-2's vocabulary, whose ids are in the order of its merges."""
    import tiktoken  # only here, so that byte tokens and shards work without it

    ranks = {bytes(BYTE_OF[c] for c in token): rank for token, rank in vocab.items() if token != END_OF_TEXT}
    special = {END_OF_TEXT: GPT2_VOCAB - 1}
    return tiktoken.Encoding("gpt2", pat_str=_GPT2_PATTERN, mergeable_ranks=ranks, special_tokens=special)
