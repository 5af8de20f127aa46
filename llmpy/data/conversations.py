"""The data of --loss_on answers: one conversation in each row, with a mask on its answers.

Two files are cached. The first has every conversation that fits the model's context, as uint32: its length, its number
of scored tokens, and then its ids, with _SCORED added to those that are scored. The second is an index of the
conversations that fit the sequence length. Both are read when needed, so memory does not grow with the data.
"""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from dist import UserError
from llmpy.data.cache import stamps, write_once
from llmpy.data.documents import ChatReading
from llmpy.data.shards import row_at
from llmpy.data.text import progress, read_records
from llmpy.tokenizer import MAX_VOCAB, ChatTemplate

_CACHE_VERSION = "conversations 1"
_SCORED = MAX_VOCAB


@dataclass(frozen=True)
class Tokenized:
    """The first file, and what was found while it was written."""

    path: Path
    context: int
    records: int
    without_answer: int  # records with nothing to score
    longest: int  # the sequence length that every conversation in the file fits
    digest: str
    notes: dict[str, str]


def tokenize_conversations(files: list[Path], reading: ChatReading, template: ChatTemplate, context: int) -> Tokenized:
    tokenizer = template.tokenizer

    def write(out: IO[bytes]) -> list[Any]:
        digest, characters = hashlib.sha256(), set[str]()
        without_answer = longest = tokens = unknown = 0
        with progress(files) as bar:
            each_file = (read_records(path, reading, lambda records: records, bar) for path in files)
            for where, record in itertools.chain.from_iterable(each_file):
                turns = reading.turns(record, where)
                if not any(turn.scored for turn in turns):
                    without_answer += 1
                elif encoded := template.encode(turns, context + 1, where):
                    ids, scored = np.array(encoded[0]), encoded[1]
                    row = np.concatenate([[len(ids), scored.sum()], ids + _SCORED * scored]).astype("<u4")
                    out.write(row.data)
                    digest.update(row.data)
                    longest, tokens = max(longest, len(ids) - 1), tokens + len(ids)
                    unknown += tokenizer.count_unknown(ids)
                    characters.update(*(turn.content for turn in turns if tokenizer.drops_characters))
                    if problem := template.problem_in(turns):
                        reading.notes.setdefault(problem, f"{where} {problem}")
        reading.finish()
        if loss := tokenizer.describe_lost_text(characters, unknown, tokens):
            reading.notes["lost"] = f"of the text, {loss}"
        return [reading.records, without_answer, longest, digest.hexdigest(), reading.notes]

    how = [tokenizer.key, tokenizer.usable_size, template.source, template.named_tokens, context, astuple(reading)]
    path, facts = write_once([_CACHE_VERSION, *how, stamps(files)], write)
    return Tokenized(path, context, *facts)


def _read(path: Path, dtype: str, start: int, count: int) -> np.ndarray:
    try:
        return np.fromfile(path, dtype, count, offset=start * np.dtype(dtype).itemsize)
    except OSError as error:
        raise UserError(f"cannot read the cached tokens in {path}: {error.strerror}; resume the run") from error


@dataclass(frozen=True)
class Conversations:
    """Gives batches, as a Dataset does. It uses a part of the index: `rows` entries, starting at entry `first`."""

    source: Tokenized
    index: Path  # three int64 for each conversation: where its ids start, their number, and how many are scored
    T: int
    rows: int
    tokens: int  # in the whole index
    n_targets: int  # the scored tokens of the whole index
    first: int = 0
    seed: int | None = None

    @staticmethod
    def fitting(source: Tokenized, T: int) -> "Conversations":
        """All the conversations that have at most T + 1 tokens."""

        def write(out: IO[bytes]) -> list[int]:
            rows = tokens = n_targets = 0
            with open(source.path, "rb") as file:
                while header := file.read(8):
                    length, scored = np.frombuffer(header, "<u4").tolist()
                    if length <= T + 1:
                        out.write(np.array([file.tell() // 4, length, scored], "<i8").data)
                        rows, tokens, n_targets = rows + 1, tokens + length, n_targets + scored
                    file.seek(4 * length, 1)
            return [rows, tokens, n_targets]

        index, totals = write_once([_CACHE_VERSION, source.digest, T], write)
        return Conversations(source, index, T, *totals)

    @property
    def fingerprint(self) -> str:
        """Checkpoints store it, so this must never change."""
        return hashlib.sha256(f"{self.source.digest}:{self.first}:{self.rows}".encode()).hexdigest()[:16]

    def _entries(self, positions: Iterable[int]) -> np.ndarray:
        """The index's entry for the row at each position."""
        rows = [self.first + row_at(position, self.rows, self.seed) for position in positions]
        return np.stack([_read(self.index, "<i8", 3 * row, 3) for row in rows])

    def count(self, positions: Iterable[int]) -> tuple[int, int]:
        """How many targets these rows have, and how many of those are scored."""
        entries = self._entries(positions)
        return int((entries[:, 1] - 1).sum()), int(entries[:, 2].sum())

    def _padded(self, entries: np.ndarray, length: int) -> tuple[Tensor, Tensor]:
        """Attention is causal, so padding on the right changes nothing before it."""
        rows = np.zeros((len(entries), length), np.int64)
        for row, (start, count, _) in zip(rows, entries):
            row[:count] = _read(self.source.path, "<u4", start, count)
        return torch.from_numpy(rows % _SCORED), torch.from_numpy(rows[:, 1:] >= _SCORED)

    def batch(self, positions: Iterable[int]) -> tuple[Tensor, Tensor]:
        """The ids, padded to the longest of these rows, and the mask of their targets."""
        entries = self._entries(positions)
        return self._padded(entries, entries[:, 1].max())

    def micro_batches(
        self, position: int, count: int, B: int, rank: int = 0, world: int = 1
    ) -> list[tuple[Tensor, Tensor]]:
        """As Dataset's. All ranks must have the same shapes, so each pads to the longest row that any of them has."""
        entries = self._entries(range(position, position + count)).reshape(-1, world, B, 3)
        return [self._padded(together[rank], together[:, :, 1].max()) for together in entries]

    def runs(self, position: int) -> Iterator[tuple[bool, list[int]]]:
        """One row, cut wherever its mask changes: whether each part is scored, and its ids."""
        ids, mask = self.batch([position])
        for scored, part in itertools.groupby(zip([False, *mask[0].tolist()], ids[0].tolist()), lambda x: x[0]):
            yield scored, [token for _, token in part]
