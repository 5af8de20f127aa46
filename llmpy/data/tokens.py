"""Turns documents into tokens, and caches the tokens. Files are streamed, never read whole."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from tqdm import tqdm

from dist import UserError
from llmpy.cache import write_once
from llmpy.data.documents import Piece, Reading, read_pieces
from llmpy.data.shards import Shard
from llmpy.tokenizer import BUILT_IN, END_OF_TEXT, Tokenizer

# A tokenizer's memory grows with the text that it is given, so a long document is cut into parts.
_PART, _CONTEXT, _MAX_UNCUT, _GROUP = 1 << 16, 512, 1 << 19, 1 << 20  # characters
# The text just before a part, the part's own text, and whether it is its document's first part and its last
_Part = tuple[str, str, bool, bool]


def _place_to_cut(tokenizer: Tokenizer, text: str, near: int) -> int | None:
    """A position where a token ends, whatever follows and wherever the text starts."""
    for cut in range(near, near + 64):
        starts, end = [cut - _CONTEXT, cut - _CONTEXT + 1], cut + _CONTEXT
        a, b, whole_a, whole_b = tokenizer.encode_all([text[start:stop] for stop in (cut, end) for start in starts])
        if whole_a[: len(a)] == a and whole_b[: len(b)] == b and whole_a[len(a) :] == whole_b[len(b) :]:
            return cut
    return None


def _parts(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[_Part]:
    context, text, is_first, near = "", "", True, _PART
    for begins, more in pieces:
        if begins and text:
            yield context, text, is_first, True
            context, text, is_first, near = "", "", True, _PART
        text, start = text + more, 0
        while near + _PART < len(text):
            if (cut := _place_to_cut(tokenizer, text, near)) or near - start >= _MAX_UNCUT:
                yield context, text[start : cut or near], is_first, False
                context, start, is_first = text[cut - _CONTEXT : cut] if cut else "", cut or near, False
            near += _PART
        text, near = text[start:], near - start
    if text:
        yield context, text, is_first, True


def _groups(parts: Iterable[_Part]) -> Iterator[list[_Part]]:
    """Each is enough work for all of a tokenizer's threads."""
    group, size = [], 0
    for part in parts:
        group.append(part)
        if (size := size + len(part[1])) > _GROUP:
            yield group
            group, size = [], 0
    yield group


def tokenize(pieces: Iterable[Piece], tokenizer: Tokenizer, reading: Reading) -> Iterator[np.ndarray]:
    """The tokens in order, with those that mark each document. A mark that the text has already is not added."""
    opening, closing = tokenizer.around_a_document()
    if not reading.end_of_text:  # as in transformers, the joined text gets only what the tokenizer itself adds
        pieces, opening, closing = ((False, text) for _, text in pieces), tokenizer.prefix_ids, tokenizer.suffix_ids

    def is_at_edge(marks: list[int], edge: list[int]) -> bool:
        return bool(marks) and marks[0] in edge and not tokenizer.decode(edge[: edge.index(marks[0])]).strip()

    has_ended = False
    with tqdm(desc="tokenizing", unit=" tokens", unit_scale=True, mininterval=1) as bar:
        for group in _groups(_parts(pieces, tokenizer)):
            found: list[int] = []
            encoded = tokenizer.encode_all([context + text for context, text, _, _ in group])
            for (context, text, is_first, is_last), ids in zip(group, encoded):
                ids = ids[len(tokenizer.encode(context)) :] if context else ids
                if is_first and not is_at_edge(opening, ids[:4]) and (closing or not has_ended):
                    found += opening
                has_ended = is_at_edge(closing or tokenizer.end_ids, ids[:-5:-1])
                found += ids + closing if is_last and not has_ended else ids
                if "lost" not in reading.notes and (lost := tokenizer.lost_in(text, ids)):
                    reading.notes["lost"] = f"the text {lost}"
                if tokenizer.name in BUILT_IN and END_OF_TEXT in text:
                    fix = f"if it divides documents, add --separator '{END_OF_TEXT}'"
                    reading.notes["marker"] = f"the text holds {END_OF_TEXT}, which is read as ordinary text; {fix}"
            bar.update(len(found))
            yield np.array(found, "<u2")


def cache_key(files: list[Path], tokenizer: Tokenizer, reading: Reading) -> list[Any]:
    """It changes when a file does."""
    stamps = [(path.resolve(), path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return [tokenizer.key, tokenizer.eot, tokenizer.usable_size, reading.key, stamps]


class Text(NamedTuple):
    """The warnings are kept with the tokens, so that every run gets them and not just the first."""

    shard: Shard
    size: int  # in UTF-8 bytes
    documents: int
    notes: list[str]


def tokenize_once(files: list[Path], tokenizer: Tokenizer, reading: Reading) -> Text:
    """The files' tokens, from the cache if the files have not changed."""
    size = documents = 0

    def counted() -> Iterator[Piece]:
        nonlocal size, documents
        for begins, text in (piece for path in files for piece in read_pieces(path, reading)):
            size, documents = size + len(text.encode(errors="replace")), documents + begins
            yield begins, text

    def write(out: IO[bytes]) -> list[Any]:
        out.writelines(tokens.data for tokens in tokenize(counted(), tokenizer, reading))
        return [size, documents, reading.warnings()]

    path, facts = write_once(["text", *cache_key(files, tokenizer, reading)], write)
    if path.stat().st_size == 0:
        raise UserError(f"{files[0]} is empty, as is any other file; give a file with text in it")
    return Text(Shard(path, 0, path.stat().st_size // 2), *facts)
