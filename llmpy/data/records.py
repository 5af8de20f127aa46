"""Reads CSV, TSV, JSON, Parquet and Arrow files, one record at a time. Each comes with its location, for messages."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from dist import UserError
from llmpy.data import chats
from llmpy.data.decoding import import_pyarrow, look_at, no_nuls
from llmpy.data.documents import Reading

PlacedRecord = tuple[str, Any]

MAX_RECORD = 1 << 28  # characters of JSON
MAX_CELL = 1 << 24  # characters
_BLOCK = 1 << 16
_ROWS_AT_A_TIME = 32  # of Parquet and Arrow. They are few, because a row may be a whole book
_ABOVE_HEADER = 20  # the lines in which a header is looked for
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column, whose cells may hold any of the others unquoted
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")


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
    lines = _lines(file, path)
    top = list(itertools.islice(lines, _ABOVE_HEADER))
    for names, at in itertools.product(reading.alternatives, range(len(top))):
        if delimiter := delimiter_of(top[at], names):
            break
    else:
        if not "".join(top).strip():
            return
        raise UserError(_no_header(top, path, reading))
    if delimiter == _NO_DELIMITER and "\t" in top[at]:  # pandas gives its column of row numbers no name
        delimiter = delimiter if reading.keeps_misreading(str(path), "reads whole lines as the text") else "\t"
    header = _cells(top[at], delimiter)
    columns = f"its columns are {', '.join(filter(None, header))}"
    if twice := [name for name in names if len(_places(header, name)) > 1]:
        raise UserError(f'{path} has more than one column "{twice[0]}" ({columns}); rename all but one')
    if titles := [x.strip() for x in top[:at] if x.strip(_DELIMITERS + '" \n\ufeff') and "sep=" not in x[:6]]:
        reading.notes.setdefault("title", f"{path}: the text above the header is skipped: {titles[0][:60]}")
    places = {name: found[0] for name in [*names, "system", *chats.BESIDE_TURNS] if (found := _places(header, name))}
    width = max(i for i, cell in enumerate(header) if cell) + 1
    how: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in top[at], "strict": True}
    quoting = (
        _Quoting(path, reading, at + 1, width if reading.version > 2 else len(header)) if delimiter == "\t" else None
    )
    if quoting and quoting.absent:
        how["quoting"] = csv.QUOTE_NONE
        reading.notes.setdefault("quotes", f'{path} has a row on each line, so a " in it is treated as text')
    hint = quoting.hint if quoting else ""
    rows = csv.reader(itertools.chain(top[at + 1 :], lines), **how)
    fix = f'put a cell that holds a {delimiter!r} or a line break in quotes, and write each " inside it as ""'
    fix = fix.replace(f"a {_NO_DELIMITER!r} or ", "")
    while True:
        where = f"{path}, line {at + rows.line_num + 2}"
        limit = csv.field_size_limit(MAX_CELL)  # this limit is global, so it is restored below
        try:
            row = next(rows, None)
        except csv.Error as error:
            raise UserError(f"{where} is not a row of a table ({error}; {columns}); {fix}{hint}") from error
        finally:
            csv.field_size_limit(limit)
        if row is None:
            break
        if not any(cell.strip() for cell in row) or [cell.strip().lstrip("\ufeff") for cell in row] == header:
            continue  # a header is repeated where files have been joined
        if len(row) < width or any(cell.strip() for cell in row[len(header) :]):
            raise UserError(
                f"{where} has {len(row)} cell{'s' * (len(row) > 1)}, and the header has {len(header)} ({columns}); "
                f"{fix}; or delete the line, if it is no record{hint}"
            )
        if quoting:
            quoting.count(row, where)
        yield where, {name: reading.cell(row[i], where) if name in names else row[i] for name, i in places.items()}
    if quoting:
        quoting.refuse_merged_rows()


class _Quoting:
    """Many tables with tabs use no quoting. If one is read with quoting, two quotes merge all the rows between them."""

    def __init__(self, path: Path, reading: Reading, skipped: int, width: int) -> None:
        self._reading, self._width = reading, width
        self.hint = ""  # names the first line that is not a complete row
        self._excess = 0  # inside quotes, each line that looks like a row adds 1, and each other line subtracts 1
        self._first = ""  # where the first quote with such lines opens
        self.absent = look_at(path, reading.encoding, lambda file: self._never_quotes(_lines(file, path), skipped))

    def _never_quotes(self, lines: Iterator[str], skipped: int) -> bool:
        """True if every line is a complete row, and some cell is not validly quoted."""
        stray = False
        for number, line in itertools.islice(enumerate(lines, 1), skipped, None):
            if not line.strip():
                continue
            cells = line.rstrip("\n").split("\t")
            extra = cells[self._width :]
            if len(cells) < self._width or "".join(extra).strip() or (extra and self._reading.version < 3):
                self.hint = f". If quotes are just text in this file, give line {number} exactly {self._width} cells"
                return False
            if '"' in line:
                stray |= any(x[:1] == '"' and (x[1:][-1:] != '"' or '"' in x[1:-1].replace('""', "")) for x in cells)
        return stray

    def _looks_like_a_row(self, line: str) -> bool:
        return line.count("\t") >= self._width - 1 and "\t" in line.lstrip("\t")  # but indented code does not

    def count(self, row: list[str], where: str) -> None:
        lines = list(filter(str.strip, "\t".join(row).split("\n")))
        if len(lines) > 1:
            excess = sum(1 if self._looks_like_a_row(line) else -1 for line in lines)
            self._excess += excess
            self._first = self._first or (where if excess > 0 else "")

    def refuse_merged_rows(self) -> None:
        if self._excess > 0 and not self._reading.keeps_misreading(self._first, "reads several lines as one row"):
            raise UserError(
                f"{self._first} opens a quote, and the lines inside it look like rows of their own{self.hint}. "
                "If those lines are really one cell, save the table with commas, or as JSON Lines"
            )


def _no_header(lines: list[str], path: Path, reading: Reading) -> str:
    rows = [[cell for cell in _cells(line, d) if cell] for line in lines if "sep=" not in line[:6] for d in _DELIMITERS]
    header = next((row for row in rows if len(row) > 1), None) or next(filter(None, rows), [])
    missing = next((name for name in reading.names if not _places(header, name)), reading.names[0])
    return (
        f'{path} has no column "{missing}" (its columns are {", ".join(cell[:40] for cell in header[:40])}); '
        f"{reading.advice}. If it has no header, add a first line with the columns' names"
    )


def _batches(pyarrow: Any, path: Path, reading: Reading) -> Iterator[tuple[list[str], Any]]:
    """The names of all the columns, and a few rows of the columns that are needed."""
    with pyarrow.OSFile(str(path)) as raw:
        if path.suffix.lower() == ".parquet":
            file = pyarrow.parquet.ParquetFile(raw, buffer_size=_BLOCK, pre_buffer=False)  # a page at a time
            names = file.schema_arrow.names
            for group in range(file.num_row_groups):
                how = {"columns": reading.columns(names) or names[:1], "use_threads": False}
                yield from ((names, batch) for batch in file.iter_batches(_ROWS_AT_A_TIME, [group], **how))
            return
        raw.seek(8 if raw.read(6) == b"ARROW1" else 0)  # Arrow's file format is this mark, a stream, and an index
        for batch in pyarrow.ipc.open_stream(raw):
            names = batch.schema.names
            batch = batch.select(reading.columns(names) or names[:1])
            yield from ((names, batch.slice(i, _ROWS_AT_A_TIME)) for i in range(0, len(batch), _ROWS_AT_A_TIME))


def columnar_rows(path: Path, reading: Reading) -> Iterator[PlacedRecord]:
    pyarrow, number = import_pyarrow(path), itertools.count(1)
    try:
        for names, batch in _batches(pyarrow, path, reading):
            unread = dict.fromkeys(names)  # so that a message can list them
            yield from ((f"{path}, row {next(number)}", unread | row) for row in batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a valid {path.suffix[1:].title()} file ({error}); download it again") from error
