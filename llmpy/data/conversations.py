"""Chats as batches: one conversation in each row, with a mask on its scored targets.

Two files are cached. The first has each conversation as uint32: its length, its number of answers, and its ids with
their flags. The second is an index of what fits the sequence length. Both are read when needed.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from dist import UserError
from llmpy.cache import write_once
from llmpy.console import first_of, warn
from llmpy.data.documents import Reading, read_conversation
from llmpy.data.shards import row_at
from llmpy.data.tokens import cache_key
from llmpy.tokenizer import MAX_VOCAB, ChatTemplate

_SCORED, _ENDS_AN_ANSWER = MAX_VOCAB, 2 * MAX_VOCAB  # the flags, which are added to an id


@dataclass
class Conversations:
    """Gives batches, as a Dataset does."""

    ids: Path
    index: np.ndarray  # memory-mapped. For each row: where its ids start, their number, how many are scored, a digest
    T: int
    digest: str  # of the ids. Checkpoints store the fingerprint, so its parts must never change
    is_shortened: bool  # whether some conversation has lost its last exchanges
    first: int = 0  # how many rows of the whole index come before these
    seed: int | None = None

    def __post_init__(self) -> None:
        self.rows: int = len(self.index)
        self.tokens, self.n_targets = int(self.index[:, 1].sum()), int(self.index[:, 2].sum())
        name = f"{self.digest}:{self.first}:{self.rows}" + (":shortened" if self.is_shortened else "")
        self.fingerprint = hashlib.sha256(name.encode()).hexdigest()[:16]

    def entries(self, positions: Iterable[int]) -> np.ndarray:
        return self.index[[row_at(position, self.rows, self.seed) for position in positions]]

    def batch(self, positions: Iterable[int], length: int = 0) -> tuple[Tensor, Tensor]:
        """The ids, and the mask of their targets. Attention is causal, so padding on the right changes nothing."""
        entries = self.entries(positions)
        rows = np.zeros((len(entries), length or entries[:, 1].max()), np.int64)
        for row, (start, count, _, _) in zip(rows, entries):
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
        ids, scored, ends = template.encode(turns, context + 1, where)
        answers = sum(turn.scored and turn.role == "assistant" for turn in turns)
        unanswered += answers == 0
        if ends:
            row = np.array(ids, "<u4") + np.array(scored, "<u4") * _SCORED
            digest.update(np.array([len(ids), sum(scored)], "<u4").tobytes() + row.tobytes())
            row[np.array(ends) - 1] += _ENDS_AN_ANSWER
            out.write(np.array([len(ids), answers], "<u4").tobytes() + row.tobytes())
            if lost := template.tokenizer.lost_in("".join(turn.content for turn in turns), ids):
                reading.notes.setdefault("lost", f"{where} {lost}")
    return [digest.hexdigest(), reading.count, unanswered, reading.warnings()]


def _write_index(out: IO[bytes], ids: Path, T: int) -> int:
    """Returns how many conversations lose their last exchanges."""
    shortened = 0
    with open(ids, "rb") as file:
        while header := file.read(8):
            start, (length, answers) = file.tell() // 4, np.frombuffer(header, "<u4").tolist()
            row = np.frombuffer(file.read(4 * length), "<u4")[: T + 1]
            if len(ends := np.flatnonzero(row >= _ENDS_AN_ANSWER)):
                row, shortened = row[: ends[-1] + 1], shortened + (len(ends) < answers)
                digest = int(hashlib.blake2b((row % _SCORED).data, digest_size=7).hexdigest(), 16)
                out.write(np.array([start, len(row), np.count_nonzero(row & _SCORED), digest], "<i8").data)
    return shortened


def tokenize_chats(files: list[Path], reading: Reading, template: ChatTemplate, context: int, T: int) -> Conversations:
    """Of each conversation, the whole exchanges that fit a sequence of T tokens."""
    key = ["chats", template.source, template.named_tokens, context, *cache_key(files, template.tokenizer, reading)]
    ids, facts = write_once(key, lambda out: _write_ids(out, files, reading, template, context))
    digest, count, unanswered, notes = facts
    index, shortened = write_once([*key, digest, T], lambda out: _write_index(out, ids, T))
    rows, too_long = index.stat().st_size // 32, f"as too long for --sequence_length {T}, of at most {context}"
    counts = {"left out, with no answer to score": unanswered, f"left out, {too_long}": count - unanswered - rows}
    counts[f"cut after the last answer that fits, {too_long}"] = shortened
    problems = [f"{x}: {n:,} of the {count:,} conversations in {first_of(files)}" for x, n in counts.items() if n]
    if rows == 0:
        raise UserError(". ".join(problems) or f"{first_of(files)} is empty; give a file with conversations in it")
    for problem in notes + problems:
        warn(problem)
    return Conversations(ids, np.memmap(index, "<i8", "r", shape=(rows, 4)), T, digest, shortened > 0)
