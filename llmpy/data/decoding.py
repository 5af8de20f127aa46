"""Opens a file as text, whether it is compressed or not, and explains a file that is not text."""

import codecs
import gzip
import io
import mimetypes
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from dist import UserError

TABLES, JSON, COLUMNAR = (".csv", ".tsv", ".tab"), (".jsonl", ".ndjson", ".json"), (".parquet", ".arrow")
_BOMS = [(b"\xff\xfe\0\0", "utf-32"), (b"\0\0\xfe\xff", "utf-32"), (b"\xff\xfe", "utf-16"), (b"\xfe\xff", "utf-16")]
_BOMS += [(b"\xef\xbb\xbf", "utf-8")]
_GZIP, _ZSTD = b"\x1f\x8b\x08", (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd begins with the last of these
# How these begin: Parquet, an llm.c shard, PDF, zip (as in .xlsx), .npy and .xls
_OTHER_DATA = (b"PAR1\x15", b"\x88\xd8\x34\x01", b"%PDF-", b"PK\x03\x04", b"\x93NUMPY", b"\xd0\xcf\x11\xe0")
_ONLY_TEXT = "move it away, or name only the text files, with a glob in quotes such as 'folder/**/*.txt'"


def ending(path: Path) -> str:
    """The end of the name that says what kind of file this is, such as .jsonl for a.jsonl.zst."""
    return Path(re.sub(r"\.(gz|zstd?)$", "", path.name.lower())).suffix


def holds_records(path: Path) -> bool:
    return ending(path) in TABLES + JSON + COLUMNAR


def no_nuls(text: str) -> str:
    if "\0" in text:  # binary data and unmarked UTF-16 both decode as UTF-8 often enough
        raise UnicodeError("it holds NUL characters")
    return text


def import_pyarrow(path: Path) -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"reading {path} needs pyarrow; run pip install pyarrow") from error
    return pyarrow


def _not_text(path: Path, start: bytes) -> str:
    """The message for a file that is known not to be text, or "". Some text has control bytes, as UTF-16 does."""
    kind = mimetypes.guess_type(path)[0] or ""
    if kind.startswith(("image/", "audio/", "video/", "font/")):
        return f"{path} is not text but {kind}; {_ONLY_TEXT}"
    if start.startswith(_OTHER_DATA) or (
        re.search(rb"[\0-\x08]", start) and ending(path) not in (".txt", ".md", *TABLES, *JSON)
    ):
        return (
            f"{path} is not text but a binary file; unpack an archive, give token shards to --input_bin, let the name "
            "of a Parquet or Arrow file end in .parquet or .arrow, and save a spreadsheet as CSV and a document as "
            f"plain text; or {_ONLY_TEXT}"
        )
    return ""


@contextmanager
def _opened(path: Path, encoding: str) -> Iterator[tuple[IO[str], IO[bytes]]]:
    """The file as text, and as it is on the disk."""
    start, compression = b"", ""
    try:
        codecs.lookup(encoding)
        with open(path, "rb") as raw:
            binary: Any = raw
            if raw.peek(4).startswith(_GZIP):
                binary, compression = gzip.open(raw), "gzip"  # noqa: SIM115
            elif raw.peek(4).startswith(_ZSTD):
                binary, compression = io.BufferedReader(import_pyarrow(path).CompressedInputStream(raw, "zstd")), "zstd"
            if (start := binary.peek(4)).startswith(_OTHER_DATA):
                raise UserError(_not_text(path, start))
            encoding = next((name for mark, name in _BOMS if start.startswith(mark)), encoding)
            yield io.TextIOWrapper(binary, encoding), raw
    except LookupError as error:
        raise UserError(f"--encoding {encoding} is not a text encoding; try utf-8, cp1252 or utf-16-le") from error
    except UnicodeError as error:
        raise UserError(
            _not_text(path, start)
            or f"{path} is not {encoding} text ({getattr(error, 'reason', error)}); name its encoding with --encoding, "
            f"such as cp1252, utf-16-le or shift_jis. If it is not text at all, {_ONLY_TEXT}"
        ) from error
    except (EOFError, zlib.error, OSError) as error:
        if compression:
            fix = "download or make it again"
            if compression == "zstd":
                fix += ". But if it was made with --long, unpack it with zstd -d --long=31"
            raise UserError(f"{path} is a cut-off or damaged {compression} file ({error}); {fix}") from error
        raise UserError(f"cannot read {path}: {error}; give a file that you may read") from error


def read_file(path: Path, encoding: str, parse: Callable[[IO[str]], Iterator[Any]], bar: Any = None) -> Iterator[Any]:
    """Yields from parse(the file as text). A byte-order mark overrules `encoding`; line ends become "\\n"."""
    with _opened(path, encoding) as (file, raw):
        done = 0
        for item in parse(file):
            yield item
            if bar is not None:
                bar.update(raw.tell() - done)
                done = raw.tell()


def look_at(path: Path, encoding: str, look: Callable[[IO[str]], Any]) -> Any:
    """Returns look(the file as text). This opens the file again, because a zstd stream cannot be rewound."""
    with _opened(path, encoding) as (file, _):
        return look(file)
