"""Reads CSV, TSV, JSON and Parquet files, one record at a time. Each record comes with its location, for messages."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from dist import UserError
from llmpy.data.documents import Reading

PlacedRecord = tuple[str, Any]

MAX_RECORD = 1 << 28  # characters of JSON
MAX_CELL = 1 << 24  # characters
_BLOCK = 1 << 16
_ABOVE_HEADER = 20  # the lines in which a header is looked for
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column, whose cells may hold any of the others unquoted
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")


def no_nuls(text: str) -> str:
    if "\0" in text:  # binary data and unmarked UTF-16 both decode as UTF-8 often enough
        raise UnicodeError("it holds NUL characters")
    return text


def json_values(file: IO[str], path: Path) -> Iterator[PlacedRecord]:
    """The items of an array, or else values that follow one another, however they are spread over lines."""
    decoder, text, at, line = json.JSONDecoder(strict=False), "", 0, 1
    in_array = False

    def read_on() -> bool:
        nonlocal text, at
        if len(text) - at >= MAX_RECORD:
            raise UserError(f"{path}, line {line} begins a record over the limit of {MAX_RECORD} characters; split it")
        more = no_nuls(file.read(max(_BLOCK, min(len(text) - at, MAX_RECORD - len(text) + at))))
        text, at = text[at:] + more, 0
        return bool(more)

    while at < len(text) or read_on():
        if gap := _BETWEEN_VALUES.match(text, at).end() - at:  # type: ignore[union-attr]
            end = at + gap
        elif text[at] == ("]" if in_array else "["):
            end, in_array = at + 1, not in_array
        else:
            try:
                value, end = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                wrong = line + text.count("\n", at, error.pos)
                cut_short = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
                if cut_short and read_on():
                    continue
                raise UserError(f"{path}, line {wrong} is not JSON ({error.msg}); correct it there") from error
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}, line {line} is not JSON ({error}); correct it there") from error
            yield f"{path}, line {line}", value
        line, at = line + text.count("\n", at, end), end
    if in_array:
        raise UserError(f"{path} ends before its array is closed with ]; download or save it again")


def _cells(line: str, delimiter: str) -> list[str]:
    """The cells of a header line, stripped so that they can be compared with names."""
    row = next(csv.reader([line.lstrip("\ufeff")[:_BLOCK]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def _places(header: list[str], name: str) -> list[int]:
    exact = [i for i, cell in enumerate(header) if cell == name]
    return exact or [i for i, cell in enumerate(header) if cell.casefold() == name.casefold()]


def delimiter_of(line: str, names: list[str]) -> str | None:
    """The delimiter, if this line is a header with these columns."""
    for delimiter in _NO_DELIMITER + _DELIMITERS:
        if all(name and _places(_cells(line, delimiter), name) for name in names):
            return delimiter
    return None


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for line in iter(lambda: file.readline(MAX_CELL), ""):
        if len(line) == MAX_CELL:
            raise UserError(f"{path} has a line over the limit of {MAX_CELL} characters; save it as JSON Lines")
        yield no_nuls(line).rstrip("\x1a")


def table_rows(file: IO[str], path: Path, reading: Reading) -> Iterator[PlacedRecord]:
    """The header is the first line that has the wanted columns. That line also decides the delimiter."""
    lines, above = _lines(file, path), list[str]()
    for line in itertools.islice(lines, _ABOVE_HEADER):
        if delimiter := delimiter_of(line, reading.names):
            break
        above.append(line)
    else:
        if not "".join(above).strip():
            return
        raise UserError(_no_header(above, path, reading))
    header = _cells(line, delimiter)
    columns = f"its columns are {', '.join(filter(None, header))}"
    if twice := [name for name in reading.names if len(_places(header, name)) > 1]:
        raise UserError(f'{path} has more than one column "{twice[0]}" ({columns}); rename all but one')
    if titles := [x.strip() for x in above if x.strip(_DELIMITERS + '" \n\ufeff') and "sep=" not in x[:6]]:
        reading.notes.setdefault("title", f"{path}: the text above the header is skipped: {titles[0][:60]}")
    places = {name: _places(header, name)[0] for name in reading.names}
    width = max(i for i, cell in enumerate(header) if cell) + 1
    how: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line, "strict": True}
    if delimiter == "\t":
        if _never_quotes(lines, len(header)):
            how["quoting"] = csv.QUOTE_NONE
            reading.notes.setdefault("quotes", f'{path} has a row on each line, so a " in it is treated as text')
        file.seek(0)
        lines = itertools.islice(_lines(file, path), len(above) + 1, None)
    rows = csv.reader(lines, **how)
    fix = f'put a cell that holds a {delimiter!r} or a line break in quotes, and write each " inside it as ""'
    fix = fix.replace(f"a {_NO_DELIMITER!r} or ", "")
    while True:
        where = f"{path}, line {len(above) + rows.line_num + 2}"
        limit = csv.field_size_limit(MAX_CELL)  # this limit is global, so it is restored below
        try:
            row = next(rows, None)
        except csv.Error as error:
            raise UserError(f"{where} is not a row of a table ({error}; {columns}); {fix}") from error
        finally:
            csv.field_size_limit(limit)
        if row is None:
            return
        if not any(cell.strip() for cell in row) or [cell.strip().lstrip("\ufeff") for cell in row] == header:
            continue  # a header is repeated where files have been joined
        if len(row) < width or any(cell.strip() for cell in row[len(header) :]):
            raise UserError(
                f"{where} has {len(row)} cell{'s' * (len(row) > 1)}, and the header has {len(header)} ({columns}); "
                f"{fix}; or delete the line, if it is no record"
            )
        yield where, {name: row[place] for name, place in places.items()}


def _never_quotes(lines: Iterator[str], width: int) -> bool:
    """Many TSV files use no quoting. True if every line is a complete row, and some cell is not validly quoted."""
    stray = False
    for line in filter(str.strip, lines):
        if line.count("\t") != width - 1:
            return False
        cells = line.rstrip("\n").split("\t") if '"' in line else []
        stray |= any(x[:1] == '"' and (x[1:][-1:] != '"' or '"' in x[1:-1].replace('""', "")) for x in cells)
    return stray


def _no_header(lines: list[str], path: Path, reading: Reading) -> str:
    rows = [[cell for cell in _cells(line, d) if cell] for line in lines if "sep=" not in line[:6] for d in _DELIMITERS]
    header = next((row for row in rows if len(row) > 1), None) or next(filter(None, rows), [])
    missing = next((name for name in reading.names if not _places(header, name)), reading.names[0])
    return (
        f'{path} has no column "{missing}" (its columns are {", ".join(cell[:40] for cell in header[:40])}); '
        f"{reading.advice}. If it has no header, add a first line with the columns' names"
    )


def parquet_rows(path: Path, reading: Reading) -> Iterator[PlacedRecord]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"reading {path} needs pyarrow; run pip install pyarrow") from error
    try:
        file, number = pyarrow.parquet.ParquetFile(path), itertools.count(1)
        names = file.schema_arrow.names
        unread = dict.fromkeys(names)  # so that a message can list them
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(1024, row_groups=[group], columns=reading.columns(names) or names[:1]):
                yield from ((f"{path}, row {next(number)}", unread | row) for row in batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a valid Parquet file ({error}); download it again") from error
