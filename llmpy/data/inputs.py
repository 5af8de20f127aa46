"""What a run trains on, and what it validates on or scores. Validation leaves out the records that training has too."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from dist import UserError
from llmpy.cache import write_once
from llmpy.console import first_of, warn
from llmpy.data.conversations import Conversations, tokenize_chats
from llmpy.data.documents import Reading
from llmpy.data.files import Files
from llmpy.data.shards import Dataset, Shard, open_shard
from llmpy.data.tokens import Text, tokenize_once
from llmpy.flags import Settings
from llmpy.tokenizer import ChatTemplate, Tokenizer
from train_gpt2 import Config

Rows = Dataset | Conversations
_MAX_HELD_TOKENS, _MAX_HELD_CHATS = 1 << 24, 1 << 14


class Inputs(NamedTuple):
    train: Rows | None
    val: Rows | None
    copies: int = 0  # the records that are left out of validation, as training has them too
    text: Text | None = None  # what is trained on or scored, if that is a text


def _times_in(train: Iterator[int], val: np.ndarray) -> np.ndarray:
    """How often each digest in `val` occurs in `train`."""
    distinct, which = np.unique(val, return_inverse=True)
    counts = np.zeros(len(distinct), np.int64)
    while len(block := np.fromiter(itertools.islice(train, 512), np.int64)):
        places = distinct.searchsorted(block).clip(max=len(distinct) - 1)
        np.add.at(counts, places[distinct[places] == block], 1)
    return counts[which]


def _documents(shard: Shard, mark: int | None, part: range) -> Iterator[tuple[int, int, int]]:
    """The start, end and digest of each document that reaches into a part of the shard. `mark` starts a document."""
    start, end, digest = 0, 0, hashlib.blake2b(digest_size=7)
    for tokens in shard.blocks(range(shard.count)):
        for i, piece in enumerate(np.split(tokens, np.flatnonzero(tokens == mark))):
            if i > 0:
                if start < part.stop and end > part.start:
                    yield start, end, int(digest.hexdigest(), 16)
                start, digest = end, hashlib.blake2b(digest_size=7)
            digest.update(piece.data)
            end += len(piece)
    if start < part.stop:
        yield start, end, int(digest.hexdigest(), 16)


def without_copies(
    train: Shard, trained: range, val: Shard, held: range, tokenizer: Tokenizer, end_of_text: int
) -> tuple[Iterator[np.ndarray], int]:
    """The tokens of val[held], without the documents that train[trained] has too; and the number of those."""
    mark = next(itertools.chain(*tokenizer.around_a_document()), None) if end_of_text else None
    starts, ends, digests = np.fromiter(_documents(val, mark, held), "3i8").T
    is_in_both = (val == train) & (starts < trained.stop) & (ends > trained.start)  # one document may span the cut
    is_copy = _times_in((digest for _, _, digest in _documents(train, mark, trained)), digests) > is_in_both
    parts = (range(max(a, held.start), min(b, held.stop)) for a, b in zip(starts[~is_copy], ends[~is_copy]))
    return (tokens for part in parts for tokens in val.blocks(part)), int(is_copy.sum())


def open_tokens(s: Settings, files: Files, tokenizer: Tokenizer, V: int) -> Inputs:
    def open_(paths: list[Path], are_shards: object, reading: Reading) -> tuple[list[Shard], Text | None]:
        if are_shards or not paths:
            return [open_shard(path) for path in paths], None
        tokenizer.require_fit(V)
        text = tokenize_once(paths, tokenizer, reading)
        for note in text.notes:
            warn(note)
        return [text.shard], text

    T, val_is_shards = s.sequence_length, s.input_val_bin or (s.input_bin and not s.input_val_text)
    train, text = open_(files.train, s.input_bin, Reading(s))
    val, val_text = open_(files.val, val_is_shards, Reading(s, for_validation=bool(files.train)))
    is_asked_for = s.inference_only or s.input_val_bin or s.input_val_text
    if val and is_asked_for and max(shard.count for shard in val) <= (1 if s.inference_only else T):
        raise UserError(f"{first_of(files.val)} is too short for one sequence of {T} tokens; lower --sequence_length")
    if s.inference_only:
        return Inputs(None, Dataset(val, T, V) if val else None, text=val_text)

    copies = 0
    if text and (val_text or not val):
        whole = text.shard
        held = 0 if val else min(whole.count // 10, _MAX_HELD_TOKENS)  # the last tenth, if that fills one sequence
        trained = range(whole.count - held if held > T else whole.count)
        source, part = (val[0], range(val[0].count)) if val else (whole, range(trained.stop, whole.count))

        def write(out: IO[bytes]) -> int:
            kept, copies = without_copies(whole, trained, source, part, tokenizer, s.end_of_text)
            out.writelines(tokens.data for tokens in kept)
            return copies

        if part:
            path, copies = write_once(["validation", whole, trained, source], write)
            train, val = [replace(whole, count=trained.stop)], [Shard(path, 0, path.stat().st_size // 2)]
    validation = Dataset(val, T, V)
    return Inputs(Dataset(train, T, V, s.shuffle_seed), validation if validation.rows else None, copies, text)


def open_conversations(s: Settings, files: Files, template: ChatTemplate, config: Config) -> Inputs:
    template.tokenizer.require_fit(config.V)
    how = template, config.maxT, s.sequence_length
    train = tokenize_chats(files.train, Reading(s), *how) if files.train else None
    val = tokenize_chats(files.val, Reading(s, for_validation=bool(train)), *how) if files.val else None
    if train is None:
        return Inputs(None, val)
    if val is None:
        cut = train.rows - min(train.rows // 10, _MAX_HELD_CHATS)
        train, val = replace(train, index=train.index[:cut]), replace(train, index=train.index[cut:], first=cut)
    is_new = _times_in(iter(train.index[:, 3]), val.index[:, 3]) == 0 if val.rows else []
    kept = replace(val, index=val.index[is_new])
    return Inputs(replace(train, seed=s.shuffle_seed), kept if kept.rows else None, val.rows - kept.rows)
