"""Text to token ids and back: by GPT-2's byte-pair encoding, as plain bytes, or by any tokenizer.json."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import tokenizers

from dist import UserError
from llmpy import hub
from llmpy.console import warn
from train_gpt2 import GPT2_VOCAB

BUILT_IN = ("gpt2", "bytes")
BYTE_VOCAB = 257  # the 256 bytes, and end-of-text
MAX_VOCAB = 262144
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
        return np.array(self.encode_all([text])[0], np.int64)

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

    def files_to_store(self, V: int) -> dict[str, bytes]:
        """For a model with a vocabulary of V. A run on shards needs no network, so it may go without them."""
        try:
            return self.checkpoint_files() if self.files or self.size <= V else {}
        except UserError as error:
            warn(f"checkpoints will have no tokenizer files: {error}")
            return {}

    def checkpoint_files(self) -> dict[str, bytes]:
        """The files from which transformers can load this tokenizer."""
        if self.files or self.name not in BUILT_IN:
            return self.files
        if self.name == "gpt2":  # tiktoken's own "gpt2" has these bytes too, but on a host that many networks block
            names = "vocab.json", "merges.txt"
            return {name: hub.fetch("openai-community/gpt2", name, prefer_cache=True).read_bytes() for name in names}
        vocab = dict(sorted(BYTE_OF.items(), key=lambda item: item[1])) | self.added_tokens
        return {"vocab.json": json.dumps(vocab).encode(), "merges.txt": b"#version: 0.2\n"}


_SURROGATES = re.compile("[\ud800-\udfff]")  # JSON can spell half of a pair. tiktoken replaces it too


class HFTokenizer(Tokenizer):
    """`V` is the model's vocabulary size. A tokenizer may have a few added tokens for which the model has no row."""

    def __init__(self, name: str, files: dict[str, bytes], V: int | None) -> None:
        super().__init__(name, files)
        self.backend = backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode("utf-8-sig"))
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None  # so that a text always has the same tokens
        self.key, self.vocab = hashlib.sha256(backend.to_str().encode()).hexdigest(), backend.get_vocab()
        self.size = max(self.vocab.values()) + 1
        self.usable_size = min(V or self.size, self.size)
        self.eot, self.end_ids = None, []  # these come from the tokenizer's other files
        added = backend.get_added_tokens_decoder()
        self.added_tokens = {token.content: i for i, token in added.items()}
        self.special_tokens = {token.content for token in added.values() if token.special}
        model = json.loads(backend.to_str())["model"]
        self._unknown = self.vocab.get(model.get("unk_token"), model.get("unk_id"))
        self._characters = set[str]()  # those that are known to have a token

        probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
        probe.post_processor = backend.post_processor
        around = probe.encode("a")
        place = around.special_tokens_mask.index(0)
        self.prefix_ids, self.suffix_ids = around.ids[:place], around.ids[place + 1 :]

    def __str__(self) -> str:
        return f"the tokenizer of {self.name}"

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        """A literal special token is that token."""
        texts = [text if text.isascii() else _SURROGATES.sub("\ufffd", text) for text in texts]
        try:
            found = [x.ids for x in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # the only kind that the library raises
            raise UserError(f"{self} cannot spell this text ({error}); give it an unknown token") from error
        if (highest := max((max(ids) for ids in found if ids), default=0)) >= self.usable_size:
            fix = f"the model has only {self.usable_size} tokens; take it out of the text, or resize the embeddings"
            raise UserError(f"{self} gives {self.backend.id_to_token(highest)} the id {highest}, and {fix}")
        return found

    def encode_with_markers(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def token_bytes(self, token: int) -> bytes:
        spelling = self.backend.id_to_token(token) or ""
        if isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel) and set(spelling) <= BYTE_OF.keys():
            return bytes(BYTE_OF[c] for c in spelling)
        if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        return self.decode([token, token])[len(self.decode([token])) :].encode()  # as it looks inside a text

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode([int(token) for token in tokens], skip_special_tokens=False)

    def lost_in(self, text: str, ids: list[int]) -> str:
        if self._unknown is not None and self._unknown not in self.end_ids and self._unknown in ids:
            return f"has words that {self} does not know, which become {self.backend.id_to_token(self._unknown)}"
        if self._unknown is None and (new := sorted(set(text) - self._characters)):
            *found, alone = self.encode_all([*(f"a{c}" for c in new), "a"])
            if lacking := [c for c, longer in zip(new, found) if longer == alone and not c.isspace()]:
                return f"has characters that are left out, as {self} has no token for them: {str(lacking[:10])[1:-1]}"
            self._characters.update(new)
        return ""


class MissingTokenizer(Tokenizer):
    """Training on shards needs no tokenizer. So only work that needs text is refused, with this reason."""

    def __init__(self, reason: str, files: dict[str, bytes] | None = None) -> None:
        super().__init__("unknown", files)
        self.reason, self.eot, self.end_ids = reason, None, []

    def require_fit(self, V: int = MAX_VOCAB) -> NoReturn:
        raise UserError(self.reason)

    def encode_all(self, texts: Any) -> NoReturn:
        raise UserError(self.reason)
