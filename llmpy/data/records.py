"""Reads CSV, TSV, JSON, Parquet and Arrow files, one record at a time. Each comes with its location, for messages."""

import codecs
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from dist import UserError
from llmpy.hub import refuse_lfs_pointer

Records = Iterator[tuple[str, Any]]
Wanted = list[list[str]]  # the sets of columns that may hold the text, best first

MAX_RECORD, MAX_CELL, BLOCK = 1 << 28, 1 << 24, 1 << 16  # characters
PLAIN_TEXT = "plain text"
NOT_READ = ["functions", "documents", "chat_template_kwargs"]  # other trainers give these to a chat template
BESIDE_TURNS = ["system", "system_prompt", "tools", *NOT_READ]  # the other columns that belong to a chat
_TOOLS = ("tools", "tool_calls")
_KINDS = dict.fromkeys([".csv", ".tsv", ".tab"], "table") | dict.fromkeys([".jsonl", ".ndjson", ".json"], "JSON")
_KINDS |= {".parquet": "Parquet"} | dict.fromkeys([".arrow", ".feather", ".ipc"], "Arrow")
_BOMS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", codecs.BOM_UTF8: "utf-8-sig"}
_BOMS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_DELIMITERS = "\t,;|\x1f"  # the last is for a single column, whose cells may hold any of the others unquoted
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]+")


def _pyarrow(path: Path) -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"reading {path} needs pyarrow; run pip install pyarrow") from error
    return pyarrow


@contextmanager
def opened(path: Path, encoding: str) -> Iterator[IO[str]]:
    """The file as text, whether it is compressed or not. A byte-order mark overrules `encoding`."""
    refuse_lfs_pointer(path)
    try:
        with open(path, "rb") as raw:
            binary: Any = gzip.open(raw) if raw.peek().startswith(b"\x1f\x8b") else raw  # noqa: SIM115
            if raw.peek().startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
                binary = io.BufferedReader(_pyarrow(path).CompressedInputStream(raw, "zstd"))
            encoding = next((name for mark, name in _BOMS.items() if binary.peek(4).startswith(mark)), encoding)
            if "\0" in binary.peek(4).decode(encoding, "ignore"):  # binary data often passes for UTF-8
                raise UnicodeError("it holds NUL characters")
            yield io.TextIOWrapper(binary, encoding)
    except LookupError as error:
        raise UserError(f"--encoding {encoding} is not a text encoding; try utf-8, cp1252 or utf-16-le") from error
    except UnicodeError as error:
        fix = "If it is text, name its encoding with --encoding, such as cp1252 or utf-16-le. Otherwise unpack it, save"
        fix += " a spreadsheet as CSV, give token shards to --input_bin, or give a glob such as 'folder/**/*.txt'"
        raise UserError(f"{path} is not {encoding} text ({getattr(error, 'reason', error)}). {fix}") from error
    except (EOFError, zlib.error, OSError) as error:
        raise UserError(f"cannot read {path} ({error}); if it is cut off or damaged, download it again") from error


def kind_of(path: Path, encoding: str, wanted: Wanted) -> str:
    """By the end of its name. A spreadsheet also saves a table with tabs as .txt."""
    ending = Path(re.sub(r"(\.gz|\.zstd?)?(\?.*)?$", "", path.name.lower(), count=1)).suffix
    if ending == ".txt":
        with opened(path, encoding) as file:
            line = file.readline(BLOCK)
        if "\t" in line and any(len(_places(_cells(line, "\t"), names)) == len(names) for names in wanted):
            return "table"
    return _KINDS.get(ending, PLAIN_TEXT)


def read_records(path: Path, encoding: str, wanted: Wanted, every: bool = False) -> Records:
    """A file whose name does not say what it holds is read as JSON. With `every`, no column is left out."""
    kind, columns = kind_of(path, encoding, wanted), [*itertools.chain(*wanted), *BESIDE_TURNS]
    if kind in ("Parquet", "Arrow"):
        return _columnar_rows(path, kind, [] if every else columns)
    return _table_rows(path, encoding, wanted, columns, every) if kind == "table" else _json_values(path, encoding)


def _json_values(path: Path, encoding: str) -> Records:
    """The items of an array, or else values that follow one another, however they are spread over lines."""
    with opened(path, encoding) as file:
        decoder, text, at, line, in_array = json.JSONDecoder(strict=False), file.read(BLOCK), 0, 1, False
        has_a_list_a_line = bool(re.match(r"\s*\[.*\]\s*\n\s*\[", text))  # each is a chat
        while at < len(text):
            if gap := _BETWEEN_VALUES.match(text, at):
                end = gap.end()
            elif text[at] == ("]" if in_array else "[") and not has_a_list_a_line:
                end, in_array = at + 1, not in_array
            else:
                try:
                    value, end = decoder.raw_decode(text, at)
                except (ValueError, RecursionError) as error:
                    if len(text) - at >= MAX_RECORD:
                        raise UserError(f"{path}, line {line} is over {MAX_RECORD:,} characters; split it") from error
                    reason, place = getattr(error, "msg", str(error)), getattr(error, "pos", at)
                    is_cut_short = place > len(text) - 16 or reason.startswith("Unterminated")
                    if is_cut_short and (more := file.read(max(BLOCK, len(text) - at))):
                        text, at = text[at:] + more, 0
                        continue
                    line += text.count("\n", at, place)
                    raise UserError(f"{path}, line {line} is not JSON ({reason}); correct it there") from error
                yield f"{path}, line {line}", value
            line, at = line + text.count("\n", at, end), end
            if at == len(text):
                text, at = file.read(BLOCK), 0
    if in_array:
        raise UserError(f"{path} ends before its array is closed with ]; download or save it again")


def _cells(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line[:BLOCK]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def _places(header: list[str], names: list[str]) -> dict[str, int]:
    """The columns that have these names. Case matters only if two columns differ in nothing else."""
    folded = [cell.casefold() for cell in header]
    found = [name for name in names if name.casefold() in folded]
    return {name: header.index(name) if name in header else folded.index(name.casefold()) for name in found}


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with opened(path, encoding) as file:
        for line in iter(lambda: file.readline(MAX_CELL), ""):
            if len(line) == MAX_CELL:
                raise UserError(f"{path} has a line over {MAX_CELL:,} characters; save it as JSON Lines")
            yield line.lstrip("\ufeff").rstrip("\x1a")


def _has_no_quoting(lines: Iterator[str], width: int) -> bool:
    """Many tables with tabs have none. Then every line is a whole row, and some cell is not validly quoted."""
    has_a_stray_quote = False
    for cells in (line.rstrip("\n").split("\t") for line in lines if line.strip()):
        if len(cells) < width or "".join(cells[width:]).strip():
            return False
        has_a_stray_quote |= any(x[:1] == '"' and not re.fullmatch(r'"[^"]*(""[^"]*)*"', x) for x in cells)
    return has_a_stray_quote


def _table_rows(path: Path, encoding: str, wanted: Wanted, columns: list[str], every: bool) -> Records:
    """The header is the first of 20 lines that has the wanted columns. That line also decides the delimiter."""
    top = list(itertools.islice(_lines(path, encoding), 20))
    for names, at, delimiter in itertools.product(wanted, range(len(top)), _DELIMITERS):
        header = _cells(top[at], delimiter)
        if len(_places(header, names)) == len(names) and (len(header) > 1 or delimiter == _DELIMITERS[-1]):
            break
    else:
        if start := "".join(top[:2]).strip()[:300]:
            fix = "name a column with --text_field or --text_template, or add a header if there is none"
            raise UserError(f"{path} has no header with the columns {wanted[0]}. It begins {start!r}; {fix}")
        return
    if any(header.count(name) > 1 for name in names):
        raise UserError(f"{path} has more than one column of the same name, in {header}; rename all but one")
    places = _places(header, [*columns, *header] if every else columns)
    width = max(i for i, cell in enumerate(header) if cell) + 1
    how: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in top[at], "strict": True}
    if delimiter == "\t" and _has_no_quoting(itertools.islice(_lines(path, encoding), at + 1, None), width):
        how["quoting"] = csv.QUOTE_NONE
    limit = csv.field_size_limit(MAX_CELL)  # this limit is global, so it is restored below
    rows = csv.reader(itertools.islice(_lines(path, encoding), at + 1, None), **how)
    line, has_quoted_lines = at + 2, False
    try:
        for row in rows:
            if "".join(row).strip() and [cell.strip() for cell in row] != header:  # joined files repeat their header
                if len(row) < width or "".join(row[len(header) :]).strip():
                    raise csv.Error(f"it has {len(row)} cells, and the header has {len(header)}")
                tabs = [x.strip().count("\t") for x in "\t".join(row).split("\n") if delimiter == "\t" and x]
                if tabs[1:] and not has_quoted_lines and all(tabs) and tabs[0] == tabs[-1] == width - 1:
                    raise csv.Error("it opens a quote, and the lines inside look like rows of their own")
                has_quoted_lines |= len(tabs) > 1
                yield f"{path}, line {line}", {name: row[i] for name, i in places.items()}
            line = at + rows.line_num + 2
    except csv.Error as error:
        fix = 'Put a cell that holds the delimiter, a line break or a " in quotes, and write each " inside it as ""'
        raise UserError(f"{path}, line {line} is not a row of the table ({error}). {fix}") from error
    finally:
        csv.field_size_limit(limit)


def _batches(pyarrow: Any, raw: Any, kind: str, columns: list[str]) -> Iterator[Any]:
    """A few rows at a time, of the wanted columns. If there are none of those, a message will list the others."""
    if kind == "Parquet":
        file = pyarrow.parquet.ParquetFile(raw, buffer_size=BLOCK, pre_buffer=False)  # a page at a time
        used = [name for name in file.schema_arrow.names if name in columns] or None
        for group in range(file.num_row_groups):
            unpacked = file.metadata.row_group(group).total_byte_size
            may_have_a_huge_cell = unpacked > 100 * raw.size()  # ordinary text does not compress so well
            if may_have_a_huge_cell and unpacked > MAX_RECORD:
                raise ValueError(f"a row group unpacks to {unpacked:,} bytes, over the limit of {MAX_RECORD:,}")
            yield from file.iter_batches(1 if may_have_a_huge_cell else 32, [group], used, use_threads=False)
        return
    is_a_file = raw.read(6) == b"ARROW1"
    raw.seek(0)
    reader = pyarrow.ipc.open_file(raw) if is_a_file else pyarrow.ipc.open_stream(raw)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_a_file else reader:
        batch = batch.select([name for name in batch.schema.names if name in columns] or batch.schema.names)
        yield from (batch.slice(first, 32) for first in range(0, len(batch), 32))


def _decoded(value: Any, kind: Any, in_tool: bool = False) -> Any:
    """The datasets library stores an object whose keys vary in Arrow's JSON type, which pyarrow returns as a string.

    Other programs give each object the keys of all the others, with nulls. A template would write those of a tool.
    """
    if isinstance(value, list):
        return [_decoded(item, kind.value_type, in_tool) for item in value]
    if isinstance(value, dict):
        items = [(name, item) for name, item in value.items() if item is not None or not in_tool]
        return {name: _decoded(x, kind.field(name).type, in_tool or name in _TOOLS) for name, x in items}
    return json.loads(value) if value and getattr(kind, "extension_name", "") == "arrow.json" else value


def _columnar_rows(path: Path, kind: str, columns: list[str]) -> Records:
    refuse_lfs_pointer(path)
    pyarrow, number = _pyarrow(path), itertools.count(1)
    try:
        with pyarrow.OSFile(str(path)) as raw:
            for batch in _batches(pyarrow, raw, kind, [*columns, *(name.split(".")[0] for name in columns)]):
                yield from ((f"{path}, row {next(number)}", _decoded(row, batch.schema)) for row in batch.to_pylist())
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{path} is not a valid {kind} file ({error}); download it again, or split it") from error
