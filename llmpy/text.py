"""Text files and JSON Lines, as people save them, into tokens. Everything streams: no file is ever held whole."""

import codecs
import gzip
import hashlib
import io
import json
import mimetypes
import os
import re
import sysconfig
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from dist import UserError
from llmpy.data import Shard
from llmpy.tokenizer import Tokenizer

Piece = tuple[bool, str]  # whether it begins a document, and some text

_CACHE_VERSION = 1
_BLOCK = 1 << 18  # characters
_IN_HAND = 1 << 25  # characters that may wait for the threads, so that huge records go one at a time
MAX_LINE = 1 << 28  # characters in one JSON Lines record
_BOMS = [(b"\xff\xfe\0\0", "utf-32"), (b"\0\0\xfe\xff", "utf-32"), (b"\xff\xfe", "utf-16"), (b"\xfe\xff", "utf-16")]
_BOMS += [(b"\xef\xbb\xbf", "utf-8")]
_ONLY_TEXT = "move it away, or name only the text files, with a glob in quotes such as 'folder/**/*.txt'"
_LAST_WORD_END = re.compile(r".*\S(?=[ \n])", re.DOTALL)


def stdlib_files() -> list[Path]:
    """The text that every Python has."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    if not files:
        raise UserError("this Python came without the source of its standard library; give --input_text a file")
    return files


def read_file(path: Path, encoding: str, parse: Callable[[IO[str]], Iterator[Any]], bar: Any = None) -> Iterator[Any]:
    """Yields from parse(the file as text). A byte-order mark overrules `encoding`; line ends become "\\n"."""
    try:
        codecs.lookup(encoding)
        with open(path, "rb") as raw:
            binary: Any = gzip.open(raw) if raw.peek(3)[:3] == b"\x1f\x8b\x08" else raw  # noqa: SIM115
            start = binary.peek(4)
            if start.startswith((b"PAR1\x15", b"\x88\xd8\x34\x01", b"%PDF-", b"PK\x03\x04")):
                raise UserError(
                    f"{path} is not text; give token shards to --input_bin and Parquet to python -m dev.prepare_data, "
                    f"and save documents as plain text; or {_ONLY_TEXT}"
                )
            encoding = next((name for mark, name in _BOMS if start.startswith(mark)), encoding)
            file, done = io.TextIOWrapper(binary, encoding), 0
            for item in parse(file):
                yield item
                if bar is not None:
                    bar.update(raw.tell() - done)
                    done = raw.tell()
    except LookupError as error:
        raise UserError(f"--encoding {encoding} is not a text encoding; try utf-8, cp1252 or utf-16-le") from error
    except UnicodeError as error:
        kind = mimetypes.guess_type(path)[0] or ""
        if kind.startswith(("image/", "audio/", "video/", "font/")):
            raise UserError(f"{path} is not text but {kind}; {_ONLY_TEXT}") from error
        raise UserError(
            f"{path} is not {encoding} text ({getattr(error, 'reason', error)}); name its encoding with --encoding, "
            f"such as cp1252, utf-16-le or shift_jis. If it is not text at all, {_ONLY_TEXT}"
        ) from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is a cut-off or damaged gzip file ({error}); download or make it again") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error}; give a whole file that you may read") from error


def _no_nuls(text: str) -> str:
    if "\0" in text:  # binary data and unmarked UTF-16 both decode as UTF-8 often enough
        raise UnicodeError("it holds NUL characters")
    return text


def json_lines(file: IO[str], path: Path) -> Iterator[tuple[int, Any]]:
    """Each record with its line number. Blank lines are passed over."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
        if len(line) == MAX_LINE:
            raise UserError(f"{path}, line {number} is over the limit of {MAX_LINE} characters; split the record")
        if line := _no_nuls(line).lstrip("\ufeff").rstrip("\x1a").strip():
            try:
                record = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{path}, line {number} is not JSON ({error}); JSON Lines holds one whole record on each line"
                ) from error
            yield number, record


def _records(file: IO[str], path: Path, field: str) -> Iterator[Piece]:
    for number, record in json_lines(file, path):
        text = record.get(field) if isinstance(record, dict) else record
        if not isinstance(text, str) and not (text is None and isinstance(record, dict) and field in record):
            has = f"its fields are {', '.join(record)}" if isinstance(record, dict) else "it is not an object"
            raise UserError(f'{path}, line {number} has no text in "{field}" ({has}); name the field with --text_field')
        if text:
            yield True, text


def _blocks(file: IO[str]) -> Iterator[Piece]:
    """One document, cut only where a word ends, as there the tokenizer would cut too."""
    first, text = True, file.read(_BLOCK).lstrip("\ufeff")
    while text:
        more = file.read(_BLOCK)
        word_end = _LAST_WORD_END.match(text) if more else None
        cut = word_end.end() if word_end else len(text)
        yield first, _no_nuls(text[:cut])
        first, text = False, text[cut:] + more


def pieces(path: Path, encoding: str, field: str, bar: Any = None) -> Iterator[Piece]:
    """A text file is one document. A JSON Lines file has one on each line."""
    is_json = Path(path.name.lower().removesuffix(".gz")).suffix in (".jsonl", ".ndjson", ".json")
    return read_file(path, encoding, (lambda file: _records(file, path, field)) if is_json else _blocks, bar)


def tokenize(source: Iterable[Piece], tokenizer: Tokenizer, workers: int = 0) -> Iterator[np.ndarray]:
    """The tokens in order, with end-of-text before each document. Threads do: tiktoken works outside the GIL."""
    workers = workers or min(os.cpu_count() or 1, 16)
    eot = np.array([tokenizer.eot], np.uint16)
    tokenizer.encode("")  # loads the vocabulary once, before the threads need it

    def encode(group: list[Piece]) -> np.ndarray:
        return np.concatenate([part for begins, text in group for part in (eot[: int(begins)], tokenizer.encode(text))])

    with ThreadPoolExecutor(workers) as pool:
        pending: deque[tuple[Future[np.ndarray], int]] = deque()
        group, size = [], 0
        for piece in source:
            group.append(piece)
            if (size := size + len(piece[1])) >= _BLOCK:
                pending.append((pool.submit(encode, group), size))
                group, size = [], 0
                while len(pending) > 2 * workers or sum(size for _, size in pending) > _IN_HAND:
                    yield pending.popleft()[0].result()
        yield from (future.result() for future, _ in pending)
        if group:
            yield encode(group)


def progress(files: list[Path]) -> tqdm:
    total = sum(path.stat().st_size for path in files)
    return tqdm(desc="tokenizing", total=total, unit="B", unit_scale=True, mininterval=1)


def tokenize_once(files: list[Path], tokenizer: Tokenizer, encoding: str, field: str) -> Shard:
    """The files' tokens, from the cache if the files have not changed. A lock lets one process on a node do it."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llmpy"
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    key = json.dumps([_CACHE_VERSION, tokenizer.name, encoding, field, stamps])
    cached = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.bin"
    partial = cached.with_suffix(".partial")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(cached.with_suffix(".lock")):
            if not cached.exists():
                try:
                    with open(partial, "wb") as out, progress(files) as bar:
                        source = (piece for path in files for piece in pieces(path, encoding, field, bar))
                        out.writelines(tokens.astype("<u2", copy=False).data for tokens in tokenize(source, tokenizer))
                        out.flush()
                        os.fsync(out.fileno())
                    partial.replace(cached)
                finally:
                    partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"cannot write tokens to {folder}: {error}; make room, or set XDG_CACHE_HOME") from error
    if cached.stat().st_size == 0:
        raise UserError(f"{files[0]} is empty{', and so are the rest' * (len(files) > 1)}; give a file with text in it")
    return Shard(cached, 0, cached.stat().st_size // 2)
