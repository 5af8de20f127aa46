"""Text to token ids and back: GPT-2's byte-pair encoding, or plain bytes. Any other is in huggingface.py."""

import json
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dist import UserError
from llmpy import hub
from train_gpt2 import GPT2_VOCAB

BUILT_IN = ("gpt2", "bytes")
BYTE_VOCAB = 257  # the 256 bytes, and end-of-text
MAX_VOCAB = 65536  # token ids are stored as uint16
END_OF_TEXT = "<|endoftext|>"

_GPT2_PATTERN = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"""

# A byte-level vocabulary spells each byte as a printable character: itself if it is one, else the next from U+0100 on.
_PRINTABLE = [b for b in range(256) if chr(b).isprintable() and b != 32]
BYTE_OF = {chr(b): b for b in _PRINTABLE}
BYTE_OF |= {chr(256 + i): b for i, b in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Tokenizer:
    """`name` is "gpt2" or "bytes". Nothing is downloaded until GPT-2's vocabulary is first needed."""

    def __init__(self, name: str, files: dict[str, bytes] | None = None) -> None:
        self.name = self.key = name  # the key is equal for tokenizers that give the same ids
        self.files = files or {}  # the files that came with a model, to store in its checkpoints
        self.size = self.usable_size = GPT2_VOCAB if name == "gpt2" else BYTE_VOCAB
        self.eot: int | None = self.size - 1  # end-of-text
        self.end_ids = [self.size - 1]  # the tokens that say that a document is over
        self.prefix_ids: list[int] = []  # what the tokenizer itself puts before a text, such as <s>
        self.suffix_ids: list[int] = []  # and after it
        self.added_tokens = {END_OF_TEXT: self.size - 1}
        self.special_tokens = {END_OF_TEXT}

    def __str__(self) -> str:
        return f"the tokenizer {self.name}"

    @cached_property
    def vocab(self) -> dict[str, int]:
        if "tokenizer.json" in self.files:  # a model that has brought the vocabulary needs no download
            return json.loads(self.files["tokenizer.json"])["model"]["vocab"] | self.added_tokens
        return json.loads(self.checkpoint_files()["vocab.json"])

    @cached_property
    def _encoding(self) -> Any:
        import tiktoken  # only here, so that byte tokens and shards work without it

        ranks = {bytes(BYTE_OF[c] for c in token): i for token, i in self.vocab.items() if token != END_OF_TEXT}
        return tiktoken.Encoding("gpt2", pat_str=_GPT2_PATTERN, mergeable_ranks=ranks, special_tokens=self.added_tokens)

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text, with nothing around them. A literal "<|endoftext|>" is ordinary text."""
        if self.name == "bytes":
            return [list(text.encode("utf-8", "replace")) for text in texts]
        if sum(map(len, texts)) > 1024 * max(len(texts), 64):  # threads pay only for many long texts
            return self._encoding.encode_ordinary_batch(texts, num_threads=min(os.cpu_count() or 1, 16))
        return [self._encoding.encode_ordinary(text) for text in texts]

    def encode(self, text: str) -> np.ndarray:
        return np.array(self.encode_all([text])[0], np.uint16)

    def encode_with_markers(self, text: str) -> list[int]:
        """Like `encode`, but the spelling of a special token always means that token."""
        return [token for ids in self.encode_all(text.split(END_OF_TEXT)) for token in self.end_ids[:1] + ids][1:]

    def encode_prompt(self, text: str) -> list[int]:
        """An empty prompt becomes end-of-text or, if there is none, a line break as in nanoGPT."""
        ids = self.encode_with_markers(text)
        if ids[: len(self.prefix_ids)] != self.prefix_ids:
            ids = self.prefix_ids + ids
        return ids or self.end_ids[:1] or [self.vocab.get("\n", 0)]

    def around_a_document(self) -> tuple[list[int], list[int]]:
        """The ids before each document, and after it. One of them has end-of-text, so that a model learns to stop."""
        if self.suffix_ids or self.eot is None or self.eot in self.prefix_ids:
            return self.prefix_ids, self.suffix_ids
        return (self.prefix_ids, [self.eot]) if self.prefix_ids else ([self.eot], [])

    def token_bytes(self, token: int) -> bytes:
        if token == self.eot:
            return END_OF_TEXT.encode()
        return bytes([token]) if self.name == "bytes" else self._encoding.decode_single_token_bytes(token)

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode("utf-8", "replace")

    def lost_in(self, text: str, ids: list[int]) -> str:
        """Describes what `ids` do not say of `text`, or returns ""."""
        return ""

    def require_fit(self, V: int = MAX_VOCAB) -> None:
        """Raises if there is no way to turn text into the tokens of a model with a vocabulary of V."""
        if self.usable_size > V:
            raise UserError(f"{self} has {self.usable_size:,} tokens, and the model has {V:,}; drop --tokenizer")

    def checkpoint_files(self) -> dict[str, bytes]:
        """The files from which transformers can load this tokenizer."""
        if self.files or self.name not in BUILT_IN:
            return self.files
        if self.name == "gpt2":  # tiktoken's own "gpt2" has these bytes too, but on a host that many networks block
            names = "vocab.json", "merges.txt"
            return {name: hub.fetch("openai-community/gpt2", name, prefer_cache=True).read_bytes() for name in names}
        vocab = dict(sorted(BYTE_OF.items(), key=lambda item: item[1])) | self.added_tokens
        return {"vocab.json": json.dumps(vocab).encode(), "merges.txt": b"#version: 0.2\n"}
