"""Any tokenizer but the two built in, run by the `tokenizers` library; and a placeholder for a missing tokenizer."""

import hashlib
import importlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from dist import UserError
from llmpy.tokenizer.builtin import BYTE_OF, END_OF_TEXT, Part, Tokenizer

# The library's memory grows with the text that it is given, so a long document is cut into parts.
_PART, _CONTEXT, _MAX_UNCUT = 1 << 16, 1024, 1 << 22  # characters
_SURROGATES = re.compile("[\ud800-\udfff]")


def library_problem(name: str) -> str:
    """Why the library cannot run this tokenizer, or "" if it can."""
    with suppress(ImportError):
        if importlib.import_module("tokenizers").__version__.startswith("0."):
            return ""
    return f"the tokenizer of {name} needs the tokenizers library, from before 1.0; run pip install 'tokenizers<1'"


class HFTokenizer(Tokenizer):
    """`V` is the model's vocabulary size. A tokenizer may have a few added tokens for which the model has no row.

    There is no end-of-text token until the caller sets `eot`.
    """

    def __init__(self, name: str, backend: Any, V: int | None) -> None:
        super().__init__(name)
        self.backend, self.eot = backend, None
        self.size = max(backend.get_vocab().values()) + 1
        self.usable_size = min(V or self.size, self.size)
        self.prefix_ids, self.suffix_ids = added_around(backend)
        self._model, self._unknown = backend.model, unknown_id(backend)
        self.added_tokens = {token.content for token in backend.get_added_tokens_decoder().values()}
        self.other_end_ids: list[int] = []  # other stop tokens, from generation_config.json
        self.note = ""  # ends the description
        self.drops_characters = self._unknown is None and not getattr(self._model, "byte_fallback", True)

    def __str__(self) -> str:
        return f"the tokenizer of {self.name}"

    @cached_property
    def key(self) -> str:
        whole = f"{self.backend.to_str()} {self.backend.encode_special_tokens} {self.eot}"
        return hashlib.sha256(whole.encode()).hexdigest()

    @property
    def plain_markers(self) -> list[str]:
        markers = dict.fromkeys(
            [END_OF_TEXT] if self.eot is None else [END_OF_TEXT, self.backend.id_to_token(self.eot)]
        )
        return [x for x in markers if len(x) > 2 and (x not in self.added_tokens or self.backend.encode_special_tokens)]

    def description(self, marks_documents: bool = True) -> str:
        def spelt(ids: list[int]) -> str:
            return " ".join(f"{self.backend.id_to_token(i)} ({i})" for i in ids) or "nothing"

        if not marks_documents:
            return f"{self.usable_size:,}, from {self}{self.note}"
        after = f", {spelt(self.suffix_ids)} after" if self.suffix_ids else ""
        return f"{self.usable_size:,}, from {self}; {spelt(self._opening)} before each document{after}{self.note}"

    @property
    def _opening(self) -> list[int]:
        """The ids that start a document: what the tokenizer puts before a text, such as [CLS], or else end-of-text."""
        return self.prefix_ids if self.prefix_ids or self.suffix_ids else self.end_ids[:1]

    def _run(self, encode_batch: Any, texts: list[str]) -> list[Any]:
        try:
            return encode_batch([_valid(text) for text in texts], add_special_tokens=False)
        except Exception as error:  # the only kind that the library raises
            raise UserError(f"{self} cannot spell this text ({error}); give it an unknown token") from error

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._run(self.backend.encode_batch_fast, texts)]

    def _checked(self, ids: list[int]) -> np.ndarray:
        if (highest := max(ids, default=0)) >= self.usable_size:
            raise UserError(
                f"{self} gives {self.backend.id_to_token(highest)} the id {highest}, and the model has only "
                f"{self.usable_size} tokens; take it out of the text, or resize the model's embeddings"
            )
        return np.array(ids, np.uint16)

    def encode(self, text: str) -> np.ndarray:
        """uint16 ids: those of transformers with add_special_tokens=False. A literal special token is that token."""
        return self.encode_parts([part._replace(marks=[]) for part in self.split_into_parts([(True, text)])])

    def token_bytes(self, token: int) -> bytes:
        spelling = self.backend.id_to_token(token) or ""
        if type(self.backend.decoder).__name__ == "ByteLevel" and set(spelling) <= BYTE_OF.keys():
            return bytes(BYTE_OF[c] for c in spelling)
        if getattr(self._model, "byte_fallback", True) and re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        return self.decode([token, token])[len(self.decode([token])) :].encode()  # as it looks inside a text

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode([int(token) for token in tokens], skip_special_tokens=False)

    @property
    def end_ids(self) -> list[int]:
        return [*super().end_ids, *self.suffix_ids[:1], *self.prefix_ids[:1], *self.other_end_ids]

    def markers(self, template: str) -> dict[str, int]:
        added = self.backend.get_added_tokens_decoder().items()
        return {x.content: i for i, x in added if x.content.strip() and (x.special or x.content in template)}

    def encode_with_markers(self, text: str) -> list[int]:
        return self.encode(text).tolist()

    def encode_prompt(self, text: str) -> list[int]:
        """An empty prompt becomes end-of-text or, if there is none, a line break as in nanoGPT."""
        return self.prefix_ids + self.encode(text).tolist() or self.end_ids[:1] or [self._model.token_to_id("\n") or 0]

    def split_into_parts(self, pieces: Iterable[tuple[bool, str]]) -> Iterator[Part]:
        opening, closing = self._opening, self.suffix_ids
        held: Part | None = None
        for begins, text in pieces:
            if held and not begins:
                held = held._replace(text=held.text + text)
            else:
                yield from [held] if held else []
                held = Part(closing + opening if held else opening if begins else [], text)
            (marks, text, context), start = held, 0
            for near in range(_PART, len(text) - _PART, _PART):
                if cut := self._place_to_cut(text, near):
                    yield Part(marks, text[start:cut], context)
                    marks, context, start = [], text[cut - _CONTEXT : cut], cut
                elif near - start > _MAX_UNCUT:
                    raise UserError(
                        f"{self} finds no place to cut in {_MAX_UNCUT:,} characters that begin {text[start:][:20]!r}; "
                        "split that document"
                    )
            held = Part(marks, text[start:], context)
        if held:
            yield from (held, Part(closing, ""))

    def _place_to_cut(self, text: str, near: int) -> int | None:
        """A position where a token ends, whatever follows and wherever the text starts."""
        first, last = near - _CONTEXT, near + _CONTEXT
        offsets = self._run(self.backend.encode_batch, [text[first:last]])[0].offsets
        for cut in sorted({first + end for _, end in offsets if first + end >= near} - {last})[:16] or [near]:
            starts, end = [cut - _CONTEXT, cut - _CONTEXT + 1], cut + _CONTEXT
            a, b, whole_a, whole_b = self._encode_all([text[start:stop] for stop in (cut, end) for start in starts])
            if whole_a[: len(a)] == a and whole_b[: len(b)] == b and whole_a[len(a) :] == whole_b[len(b) :]:
                return cut
        return None

    def encode_parts(self, parts: list[Part]) -> np.ndarray:
        whole = self._encode_all([part.context + part.text for part in parts])
        contexts = iter(self._encode_all([part.context for part in parts if part.context]))
        ids = []
        for part, tokens in zip(parts, whole):
            ids += part.marks + tokens[len(next(contexts)) if part.context else 0 :]
        return self._checked(ids)

    def count_unknown(self, tokens: np.ndarray) -> int:
        return 0 if self._unknown in (None, *self.end_ids) else int((tokens == self._unknown).sum())

    def _lacks(self, character: str) -> bool:
        normalizer, splitter = self.backend.normalizer, self.backend.pre_tokenizer
        text = normalizer.normalize_str(_valid(character)) if normalizer else _valid(character)
        words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
        return any(not self._model.tokenize(symbol) for word in words for symbol in word)

    def describe_lost_text(self, characters: set[str], unknown: int, count: int) -> str:
        if unknown:
            spelling = self.backend.id_to_token(self._unknown)
            return f"{unknown:,} of the {count:,} tokens are {spelling}, which stands for whatever {self} does not know"
        lacking = sorted(filter(self._lacks, characters)) if self.drops_characters else []
        more = f" and {len(lacking) - 10} more" if len(lacking) > 10 else ""
        shown = ", ".join(map(repr, lacking[:10]))
        return f"these characters are left out, as {self} has no token for them: {shown}{more}" if lacking else ""


def _valid(text: str) -> str:
    """JSON can spell half of a surrogate pair. tiktoken replaces it like this too."""
    return text if text.isascii() else _SURROGATES.sub("\ufffd", text)


def added_around(backend: Any) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before a text, and after it."""
    from tokenizers import Tokenizer as Backend
    from tokenizers.models import WordLevel

    probe = Backend(WordLevel({"a": 0}, "a"))
    probe.post_processor = backend.post_processor
    found = probe.encode("a")
    place = found.special_tokens_mask.index(0)
    return found.ids[:place], found.ids[place + 1 :]


def unknown_id(backend: Any) -> int | None:
    model = json.loads(backend.to_str())["model"]
    return backend.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")


class MissingTokenizer(Tokenizer):
    """Training on shards needs no tokenizer. So only work that needs text is refused, with this reason."""

    def __init__(self, reason: str, files: dict[str, bytes] | None = None) -> None:
        super().__init__("unknown")
        self.reason, self.files, self.eot = reason, files or {}, None

    def require_usable(self) -> None:
        raise UserError(self.reason)

    def encode(self, text: str) -> np.ndarray:
        raise UserError(self.reason)

    def token_bytes(self, token: int) -> bytes:
        raise UserError(self.reason)

    def checkpoint_files(self) -> dict[str, bytes]:
        return self.files
