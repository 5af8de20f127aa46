"""Turns documents and chats into tokens, and caches the tokens. Files are streamed, never read whole."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from dist import UserError
from llmpy.cache import write_once
from llmpy.console import first_of, warn
from llmpy.data.documents import Piece, Reading, read_conversation, read_pieces, read_tools
from llmpy.data.records import NOT_READ
from llmpy.data.shards import Shard, id_dtype, row_at
from llmpy.tokenizer import BUILT_IN, END_OF_TEXT, MAX_VOCAB, ChatTemplate, Tokenizer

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
            yield np.array(found, id_dtype(tokenizer.usable_size))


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
    return Text(Shard.bare(path, id_dtype(tokenizer.usable_size)), *facts)


# ---------------------------------------------------------------------------------------------------------------------
# Chats. A conversation is one row of a batch, or several if its template rewrites earlier turns. Two files are cached.
# The first has each conversation as uint32: its numbers of rows and of answers, and then each row's length and its ids
# with their flags. The second is an index of what fits in a sequence

_SCORED, _ENDS_AN_ANSWER = MAX_VOCAB, 2 * MAX_VOCAB  # the flags, which are added to an id


@dataclass
class Conversations:
    """Gives batches, as a Dataset does."""

    ids: Path
    # Memory-mapped. For each row: where its ids start, their number, how many are scored, a digest, and 1 if the row
    # before it is of the same conversation
    index: np.ndarray
    digest: str  # of the ids. Checkpoints store the fingerprint, so its parts must never change
    is_shortened: bool  # whether some conversation has lost its last exchanges
    first: int = 0  # how many rows of the whole index come before these
    seed: int | None = None

    def __post_init__(self) -> None:
        self.rows: int = len(self.index)
        self.tokens, self.n_targets = int(self.index[:, 1].sum()), int(self.index[:, 2].sum())
        self.unit = "rows" if self.index[:, 4].any() else "conversations"
        name = f"{self.digest}:{self.first}:{self.rows}" + (":shortened" if self.is_shortened else "")
        self.fingerprint = hashlib.sha256(name.encode()).hexdigest()[:16]

    def entries(self, positions: Iterable[int]) -> np.ndarray:
        return self.index[[row_at(position, self.rows, self.seed) for position in positions]]

    def batch(self, positions: Iterable[int], length: int = 0) -> tuple[Tensor, Tensor]:
        """The ids, and the mask of their targets. Attention is causal, so padding on the right changes nothing."""
        entries = self.entries(positions)
        rows = np.zeros((len(entries), length or entries[:, 1].max()), np.int64)
        for row, (start, count, *_) in zip(rows, entries):
            row[:count] = np.fromfile(self.ids, "<u4", count, offset=4 * start)
        return torch.from_numpy(rows % _SCORED), torch.from_numpy((rows[:, 1:] & _SCORED) > 0)

    def micro_batches(self, position: int, count: int, B: int, rank: int = 0, world: int = 1) -> list[Any]:
        """As Dataset's. All ranks must have the same shapes, so each pads to the longest row that any of them has."""
        together = np.arange(position, position + count).reshape(-1, world * B).tolist()
        return [self.batch(x[rank * B : (rank + 1) * B], self.entries(x)[:, 1].max()) for x in together]


def _write_ids(out: IO[bytes], files: list[Path], reading: Reading, template: ChatTemplate, context: int) -> list[Any]:
    digest, unanswered = hashlib.sha256(), 0
    for where, record in tqdm((x for path in files for x in reading.records(path)), "tokenizing", unit=" chats"):
        turns = read_conversation(record, where, reading)
        tools = read_tools(record.get("tools"), where) if template.reads("tools") else []
        rows = template.encode(turns, context + 1, where, tools)
        answers = sum(turn.scored and turn.role == "assistant" for turn in turns)
        unanswered += answers == 0
        out.write(np.array([len(rows), answers], "<u4").data)
        for ids, scored, ends in rows:
            digest.update(np.array([len(ids), sum(scored), *(np.array(scored) * 65536 + ids)], "<u4").data)
            row = np.array(ids, "<u4") + np.array(scored, "<u4") * _SCORED
            row[np.array(ends) - 1] += _ENDS_AN_ANSWER
            out.write(np.array([len(ids)], "<u4").tobytes() + row.tobytes())
            if lost := template.tokenizer.lost_in("".join(turn.content for turn in turns), ids):
                reading.notes.setdefault("lost", f"{where} {lost}")
        given = [name for name in ("tools", *NOT_READ) if record.get(name)]
        given += [name for turn in turns for name in turn.fields if name != "tool_call_id"]
        for name in [name for name in given if name in NOT_READ or not template.reads(name)]:
            reading.notes.setdefault(name, f'the field "{name}" of a chat is not read by the template, as in {where}')
    return [digest.hexdigest(), reading.count, unanswered, reading.warnings()]


def _write_index(out: IO[bytes], ids: Path, T: int) -> tuple[int, int]:
    """Returns how many conversations have a row, and how many of those lose an answer."""
    used = shortened = 0
    with open(ids, "rb") as file:
        while header := file.read(8):
            (n_rows, answers), kept = np.frombuffer(header, "<u4").tolist(), 0
            for _ in range(n_rows):
                length, start = int.from_bytes(file.read(4), "little"), file.tell() // 4
                row = np.frombuffer(file.read(4 * length), "<u4")[: T + 1]
                if len(ends := np.flatnonzero(row >= _ENDS_AN_ANSWER)):
                    row = row[: ends[-1] + 1]
                    digest = int(hashlib.blake2b((row % _SCORED).data, digest_size=7).hexdigest(), 16)
                    entry = start, len(row), np.count_nonzero(row & _SCORED), digest, kept > 0
                    out.write(np.array(entry, "<i8").data)
                    kept += len(ends)
            used, shortened = used + (kept > 0), shortened + (0 < kept < answers)
    return used, shortened


def tokenize_chats(files: list[Path], reading: Reading, template: ChatTemplate, context: int, T: int) -> Conversations:
    """Of each conversation, the whole exchanges that fit a sequence of T tokens."""
    key = ["chat rows", template.source, template.named_tokens, context, *cache_key(files, template.tokenizer, reading)]
    ids, facts = write_once(key, lambda out: _write_ids(out, files, reading, template, context))
    digest, count, unanswered, notes = facts
    index, (used, shortened) = write_once([*key, digest, T], lambda out: _write_index(out, ids, T))
    too_long = f"as too long for --sequence_length {T}, of at most {context} (the context, maxT)"
    counts = {"left out, with no answer to score": unanswered, f"left out, {too_long}": count - unanswered - used}
    counts[f"cut to the answers that fit, {too_long}"] = shortened
    problems = [f"{x}: {n:,} of the {count:,} conversations in {first_of(files)}" for x, n in counts.items() if n]
    if used == 0:
        raise UserError(". ".join(problems) or f"{first_of(files)} is empty; give a file with conversations in it")
    for problem in notes + problems:
        warn(problem)
    return Conversations(ids, np.memmap(index, "<i8", "r").reshape(-1, 5), digest, shortened > 0)
