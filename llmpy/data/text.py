"""Turns files of text or records into tokens, and caches the tokens. Files are streamed, never read whole."""

import dataclasses
import json
import os
import re
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np
from tqdm import tqdm

from dist import UserError
from llmpy.data.cache import stamps, write_once
from llmpy.data.decoding import COLUMNAR, JSON, TABLES, ending, look_at, no_nuls, read_file
from llmpy.data.documents import ChatReading, Reading, unescaped
from llmpy.data.records import MAX_RECORD, PlacedRecord, columnar_rows, delimiter_of, json_values, table_rows
from llmpy.data.shards import Shard
from llmpy.hub import is_lfs_pointer, refuse_lfs_pointer
from llmpy.tokenizer import Tokenizer

Piece = tuple[bool, str]  # whether it begins a document, and some text

_CACHE_VERSION = 2
_BLOCK = 1 << 18  # characters
_PEEK = 1 << 16  # characters that show what kind of file it is
_MAX_PENDING = 1 << 25  # characters that may wait for the threads, so that huge records go one at a time
MAX_LINE = MAX_RECORD  # characters in one JSON Lines record
_LAST_WORD_END = re.compile(r".*\S(?=[ \n])", re.DOTALL)


def stdlib_files() -> list[Path]:
    """The default data: the source of Python's standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    if not files:
        raise UserError("this Python came without the source of its standard library; give --input_text a file")
    return files


def json_lines(file: IO[str], path: Path) -> Iterator[tuple[int, Any]]:
    """Each record with its line number. Blank lines are skipped."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
        if len(line) == MAX_LINE:
            raise UserError(f"{path}, line {number} is over the limit of {MAX_LINE} characters; split the record")
        if line := no_nuls(line).lstrip("\ufeff").rstrip("\x1a").strip():
            try:
                record = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{path}, line {number} is not JSON ({error}); JSON Lines holds one whole record on each line"
                ) from error
            yield number, record


def _records(file: IO[str], path: Path, reading: Reading) -> Iterator[PlacedRecord] | None:
    """None if the file is plain text."""
    kind, start = ending(path), look_at(path, reading.encoding, lambda x: no_nuls(x.read(_PEEK))).lstrip("\ufeff")
    delimiter = delimiter_of(start.split("\n")[0], reading.names) if kind in ("", ".txt") else None
    current = reading.version > 1
    if current and (kind in TABLES or delimiter == "\t"):  # a spreadsheet saves its "text" with tabs, as .txt
        return table_rows(file, path, reading)
    if current and kind in JSON and not _has_a_record_a_line(kind, start.lstrip()):
        return json_values(file, path)
    if kind in JSON:
        return ((f"{path}, line {n}", record) for n, record in json_lines(file, path))
    if kind in TABLES or delimiter == "\t":
        now = "a new run would take a document from each row"
        reading.notes.setdefault("old", f"this run keeps reading {path} as plain text, as it began to; {now}")
    elif reading.template or isinstance(reading, ChatReading):
        flag = "--text_template" if reading.template else "--loss_on answers"
        raise UserError(
            f"{flag} takes fields from records, and {path} is plain text; drop the flag, or name only files "
            "that end in .csv, .tsv, .json, .jsonl, .parquet or .arrow"
        )
    elif better := _ending_it_looks_like(start, delimiter) if kind in ("", ".txt") else _ending_inside(path):
        fix = f"if it holds records, let its name end in {better}"
        reading.notes.setdefault("name", f"{path} is read as plain text, punctuation and all; {fix}")
    reading.plain_text = reading.plain_text or str(path)
    return None


def _has_a_record_a_line(kind: str, start: str) -> bool:
    """A [ opens one array of all the records, unless each line is a list of its own, as a chat may be."""
    return bool(re.match(r".*\]\s*\n\s*\[", start)) if start.startswith("[") else kind != ".json"


def _ending_it_looks_like(start: str, delimiter: str | None) -> str:
    if delimiter in (",", ";", "|"):
        return ".csv"
    if re.match(r'[\s[]*\{\s*"[^"]*"\s*:', start):
        return ".json"
    return ".tsv" if re.match(r".*\t.*\n([^\t\n]+\t.*\n){2}", start) else ""


def _ending_inside(path: Path) -> str:
    """A download may get a name such as train.jsonl?download=true."""
    return next((x for x in TABLES + JSON if re.search(re.escape(x) + r"\W", path.name.lower())), "")


def _documents(records: Iterable[PlacedRecord], reading: Reading) -> Iterator[Piece]:
    separator = unescaped(reading.separator)
    for where, record in records:
        text = reading.document(record, where)
        if separator and separator in text:
            yield from ((True, document) for document in text.split(separator) if document.strip())
        elif text:
            yield True, text


def _blocks(file: IO[str], separator: str = "") -> Iterator[Piece]:
    """Yields a long document in pieces. It is cut only at the end of a word, where the tokenizer would cut too."""
    first, text = True, file.read(_BLOCK).lstrip("\ufeff")
    while text:
        more = file.read(_BLOCK)
        if separator:
            ended = no_nuls(text).split(separator)
            text = ended.pop() if more else ""
            for document in ended:
                if document.strip() or (document and not first):
                    yield first, document
                first = True
        sure = max(len(text) - len(separator), 0) if more else len(text)  # the rest may be the start of a separator
        word_end = _LAST_WORD_END.match(text, 0, sure) if more else None
        may_wait = separator and sure < _BLOCK // 2  # the text after a separator is short, so wait for more
        cut = word_end.end() if word_end else 0 if may_wait else sure
        if cut:
            yield first, no_nuls(text[:cut])
            first = False
        text = text[cut:] + more


def _as_one_text(pieces: Iterable[Piece], begins: bool) -> Iterator[Piece]:
    """Joins the documents. A token may span two of them, so the text is cut again at the ends of words."""
    held, size = list[str](), 0
    for _, piece in pieces:
        held.append(piece)
        if (size := size + len(piece)) >= _BLOCK:
            text = "".join(held)
            cut = word_end.end() if (word_end := _LAST_WORD_END.match(text)) else size
            yield begins, text[:cut]
            begins, held, size = False, [text[cut:]], size - cut
    if size:
        yield begins, "".join(held)


def read_pieces(path: Path, reading: Reading, bar: Any = None) -> Iterator[Piece]:
    """A plain text is one document. Any other file has one in each record."""
    return read_records(path, reading, lambda records: _documents(records, reading), bar)


def read_records(
    path: Path, reading: Reading, convert: Callable[[Iterator[PlacedRecord]], Iterator[Any]], bar: Any = None
) -> Iterator[Any]:
    """Yields from convert(the file's records). For a plain text, it yields pieces."""

    def parse(file: IO[str]) -> Iterator[Any]:
        records = _records(file, path, reading)
        return _blocks(file, unescaped(reading.separator)) if records is None else convert(records)

    if is_lfs_pointer(path) and not reading.keeps_misreading(str(path), "reads a Git LFS pointer as text"):
        refuse_lfs_pointer(path)
    if path.suffix.lower() not in COLUMNAR:
        yield from read_file(path, reading.encoding, parse, bar)
        return
    yield from convert(columnar_rows(path, reading))
    if bar is not None:
        bar.update(path.stat().st_size)


def pieces(path: Path, encoding: str, field: str, bar: Any = None) -> Iterator[Piece]:
    """A text file is one document. Any other file has one in each record."""
    return read_pieces(path, Reading(encoding, field), bar)


def tokenize(source: Iterable[Piece], tokenizer: Tokenizer, workers: int = 0) -> Iterator[np.ndarray]:
    """The tokens in order, with end-of-text before each document. Threads help, since tokenizers release the GIL."""
    workers = workers or min(os.cpu_count() or 1, 16)
    tokenizer.encode("")  # loads the vocabulary once, before the threads need it
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[tuple[Future[np.ndarray], int]] = deque()
        group, size = [], 0
        for part in tokenizer.split_into_parts(source):
            group.append(part)
            if (size := size + len(part.text)) >= _BLOCK:
                pending.append((pool.submit(tokenizer.encode_parts, group), size))
                group, size = [], 0
                while len(pending) > 2 * workers or sum(size for _, size in pending) > _MAX_PENDING:
                    yield pending.popleft()[0].result()
        yield from (future.result() for future, _ in pending)
        if group:
            yield tokenizer.encode_parts(group)


class TokenStream:
    """Iterates over the tokens of some files. Problems that it finds are added to reading.notes."""

    def __init__(
        self, files: Iterable[Path], reading: Reading, tokenizer: Tokenizer, workers: int = 0, bar: Any = None
    ) -> None:
        self._files, self._reading, self._tokenizer, self._workers, self._bar = files, reading, tokenizer, workers, bar
        self.text_bytes, self.documents, self._characters = 0, 0, set[str]()

    def _pieces(self) -> Iterator[Piece]:
        reading, tokenizer = self._reading, self._tokenizer
        spelt_out, end = tokenizer.plain_markers, tokenizer.decode(tokenizer.end_ids[:1])
        last = " "  # the last character so far
        for path in self._files:
            for begins, text in read_pieces(path, reading, self._bar):
                self.documents += begins
                self.text_bytes += len(text) if text.isascii() else len(text.encode(errors="replace"))
                if tokenizer.drops_characters:
                    self._characters.update(text)
                for marker in spelt_out:
                    if marker in text:
                        fix = f"if it divides documents, add --separator '{marker}'"
                        reading.notes.setdefault(
                            "marker", f"{path} holds {marker}, which is tokenized as ordinary text; {fix}"
                        )
                if begins and not (reading.end_of_text or last.isspace() or text[:1].isspace()):
                    fix = "to end each record with a line break, give a --text_template that ends in \\n"
                    reading.notes.setdefault("glued", f"in {path}, a document runs into the next with no space; {fix}")
                last = text[-1:] or last
                if end and text.endswith(end) and reading.end_of_text:
                    twice = f"{path} ends a document with {end}, so that comes twice; add --separator '{end}'"
                    reading.notes.setdefault("marker", twice)
                yield begins, text

    def __iter__(self) -> Iterator[np.ndarray]:
        notes, tokenizer, count, unknown = self._reading.notes, self._tokenizer, 0, 0
        pieces = self._pieces()
        if not self._reading.end_of_text:  # as in transformers, the text gets only what the tokenizer itself adds
            pieces = _as_one_text(pieces, begins=bool(tokenizer.prefix_ids or tokenizer.suffix_ids))
        for tokens in tokenize(pieces, tokenizer, self._workers):
            count, unknown = count + len(tokens), unknown + tokenizer.count_unknown(tokens)
            yield tokens
        if loss := tokenizer.describe_lost_text(self._characters, unknown, count):
            notes["lost"] = f"of the text, {loss}"
        if self.documents > 1 and tokenizer.eot is None and self._reading.end_of_text:
            notes["end"] = f"{tokenizer} has no end-of-text token, so each document runs straight into the next"
        self._reading.finish()
        if self._reading.separator and self.documents == 1:
            notes["separator"] = f"--separator {self._reading.separator} divides nothing: the text is one document"


def progress(files: list[Path]) -> tqdm:
    total = sum(path.stat().st_size for path in files)
    return tqdm(desc="tokenizing", total=total, unit="B", unit_scale=True, mininterval=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CachedTokens(Shard):
    """The notes are kept with the tokens, so that every run gets its warnings and not just the first."""

    text_bytes: int
    documents: int
    notes: dict[str, str] = dataclasses.field(compare=False)


def tokenize_once(
    files: list[Path],
    tokenizer: Tokenizer,
    encoding: str,
    field: str,
    template: str = "",
    separator: str = "",
    version: int = 2,  # this default was released; a run gives READING_VERSION
    end_of_text: bool = True,
    requires_fields: bool = True,
) -> CachedTokens:
    """The files' tokens, from the cache if the files have not changed."""
    reading = Reading(encoding, field, template, separator, version, end_of_text, requires_fields)

    def write(out: IO[bytes]) -> list[Any]:
        with progress(files) as bar:
            stream = TokenStream(files, reading, tokenizer, bar=bar)
            out.writelines(tokens.astype("<u2", copy=False).data for tokens in stream)
        return [stream.text_bytes, stream.documents, reading.notes]

    key = [_CACHE_VERSION, tokenizer.key, tokenizer.usable_size, dataclasses.astuple(reading), stamps(files)]
    cached, (text_bytes, documents, notes) = write_once(key, write)
    if cached.stat().st_size == 0:
        raise UserError(f"{files[0]} is empty{', and so are the rest' * (len(files) > 1)}; give a file with text in it")
    count = cached.stat().st_size // 2
    return CachedTokens(cached, 0, count, text_bytes=text_bytes, documents=documents, notes=notes)
