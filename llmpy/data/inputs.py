"""Which files the flags name, and what a run trains on, validates on or scores."""

import glob
import hashlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from dist import UserError
from llmpy.cache import write_once
from llmpy.console import first_of, warn
from llmpy.data.documents import Reading
from llmpy.data.shards import Dataset, Shard, open_shard
from llmpy.data.tokens import Conversations, Text, tokenize_chats, tokenize_once
from llmpy.flags import Settings
from llmpy.run_folder import written_by_a_run
from llmpy.tokenizer import ChatTemplate, Tokenizer
from train_gpt2 import Config

_SPLIT = re.compile(
    r"\b(?:(?P<train>train(?:ing)?)|(?P<val>val|valid|validation|dev(?:el)?|h[eo]ld ?out)"
    r"|(?P<test>test(?:ing|a|b)?|eval(?:uation)?))(?:sets?|data|dataset)?\b"
)
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|(state|dataset_(infos?|dict))\.json|cache-\w+\.arrow", re.I)


def splits_in(name: str) -> list[str]:
    """The splits that the words of a name stand for. The words of myTest_2.csv are my, test and csv."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return [str(match.lastgroup) for match in _SPLIT.finditer(" ".join(words))]


def _split_of(below: Path) -> str:
    """In a file's name the last such word counts. A folder that is also named for training holds nothing out."""
    named = splits_in(below.name)[-1:]
    for words in map(splits_in, below.parent.parts):
        named += ["train"] if "train" in words else words
    return next((split for split in ("test", "val", "train") if split in named), "")


def _matches(pattern: str, top: Path) -> Iterator[Path]:
    for path in map(Path, glob.iglob(pattern, recursive=True)):
        if len(path.parts) > len(top.parts) + 30:
            raise UserError(f"{path} is over 30 folders deep; remove the link that leads round in a loop")
        if not path.is_dir():
            yield path


@dataclass
class Files:
    train: list[Path] = field(default_factory=list)
    val: list[Path] = field(default_factory=list)
    left_out: dict[Path, str] = field(default_factory=dict)  # each with the reason

    def find(self, flag: str, pattern: str, output_dir: str = "") -> dict[Path, str]:
        """The data that a path, a folder or a glob names, in order. Each file has its split, or ""."""
        path, output = Path(pattern), Path(output_dir).resolve() if output_dir else None
        if not pattern or path.is_file():
            return {path: ""} if pattern else {}
        if (path / "blobs").is_dir() and (revision := next(path.glob("snapshots/*"), None)):
            raise UserError(f"{path} is a folder of the Hugging Face cache; give one revision in it: {revision}")
        top = next(folder for folder in [path, *path.parents] if folder.is_dir())
        inside = "**/*" if not flag.endswith("_bin") else "*.bin" if any(top.glob("*.bin")) else "*.npy"
        names = _matches(f"{glob.escape(pattern)}/{inside}" if path == top else pattern, top)
        found: dict[Path, str] = {}
        for file in sorted(names, key=str):
            in_output = output and top.resolve() in output.parents and file.parent.resolve().is_relative_to(output)
            if not file.exists():
                self.left_out[file] = "a link to a file that is not there"
            elif in_output or written_by_a_run(file, output) or written_by_a_run(file.parent, output):
                self.left_out[file] = "the output of a run"
            elif _NOT_DATA.fullmatch(file.name):
                self.left_out[file] = "part of a data set that is not its data"
            else:
                found[file] = _split_of(file.relative_to(top))
        if not found:
            raise UserError(f"{flag} {pattern} matches no file of data; check the path, and put a glob in quotes")
        is_typed = path != top and set(found.values()) <= set(splits_in(path.name)[-1:])  # as in 'test-*.csv'
        return dict.fromkeys(found, "") if is_typed else found


def choose_files(train: tuple[str, str], val: tuple[str, str], output_dir: str = "", scoring: bool = False) -> Files:
    """`train` and `val` are each a flag and its value. With `scoring`, `val` of the result is what is scored."""

    def named(found: dict[Path, str], *splits: str) -> list[Path]:
        return [path for path in found if found[path] in splits]

    files = Files()
    given = files.find(*train, output_dir)
    other = files.find(*val, output_dir) or (given if scoring else {})
    files.val = named(other, "val") or named(other, "test") or list(other) or named(given, "val")
    if not scoring:
        held_out = {path.resolve() for path in files.val + named(given, "val", "test")}
        # Beside the splits of a data set, a file with no such word may be the whole of the data
        wanted = (named(given, "val", "test") and named(given, "train")) or named(given, "train", "")
        files.train = [path for path in wanted if path.resolve() not in held_out or path == Path(train[1])]
        if given and not files.train:
            fix = "To train on such a file, rename it or give its own path"
            raise UserError(f"every file of {' '.join(train)} is held out: {first_of(list(given))}. {fix}")
    for used in files.train, files.val:  # one path for each file. A path that is not a link is preferred
        used[:] = sorted({x.resolve(): x for x in sorted(used, key=Path.is_symlink)[::-1]}.values(), key=str)
    targets = {path.resolve() for path in files.train + files.val}
    for path in sorted((given | other).keys() - {*files.train, *files.val}):
        files.left_out[path] = "a second path to a file" if path.resolve() in targets else "not named for this split"
    return files


Rows = Dataset | Conversations
_MAX_HELD_TOKENS, _MAX_HELD_CHATS = 1 << 24, 1 << 14


class Inputs(NamedTuple):
    files: Files
    train: Rows | None
    val: Rows | None
    copies: int = 0  # the records that are left out of validation, as training has them too
    text: Text | None = None  # what is trained on or scored, if that is a text
    template: ChatTemplate | None = None  # for a run on chats, and for --chat 1
    hellaswag: Any = None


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
            shards = [open_shard(path) for path in paths]
            if narrow := [x.path for x in shards if tokenizer.usable_size > 65536 and np.dtype(x.dtype).itemsize < 4]:
                fix = f"make the shards again with python -m dev.prepare_data --tokenizer {tokenizer.name}"
                raise UserError(f"{narrow[0]} has 16-bit ids, so it is not from {tokenizer}, which needs 32; {fix}")
            return shards, None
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
        return Inputs(files, None, Dataset(val, T, V) if val else None, text=val_text)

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
            train, val = [replace(whole, count=trained.stop)], [Shard.bare(path, source.dtype)]
    validation = Dataset(val, T, V)
    return Inputs(files, Dataset(train, T, V), validation if validation.rows else None, copies, text)


def open_conversations(s: Settings, files: Files, template: ChatTemplate, config: Config) -> Inputs:
    template.tokenizer.require_fit(config.V)
    how = template, config.maxT, s.sequence_length or config.maxT
    train = tokenize_chats(files.train, Reading(s), *how) if files.train else None
    val = tokenize_chats(files.val, Reading(s, for_validation=bool(train)), *how) if files.val else None
    if train is None:
        return Inputs(files, None, val)
    if val is None:
        cut = train.rows - min(train.rows // 10, _MAX_HELD_CHATS)
        while cut < train.rows and train.index[cut, 4]:  # the rows of one conversation stay together
            cut += 1
        train, val = replace(train, index=train.index[:cut]), replace(train, index=train.index[cut:], first=cut)
    is_new = _times_in(iter(train.index[:, 3]), val.index[:, 3]) == 0 if val.rows else []
    kept = replace(val, index=val.index[is_new])
    return Inputs(files, train, kept if kept.rows else None, val.rows - kept.rows)
