"""Turns files into documents: a plain text is one, and any other file has one in each record."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dist import UserError
from llmpy.data.records import BLOCK, PLAIN_TEXT, Wanted, kind_of, opened, read_records

Piece = tuple[bool, str]  # whether it begins a document, and some text
PAIR = ["prompt", "completion"]
_CHAT_IN_A_STRING = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.DOTALL)


def _unescaped(text: str) -> str:
    """Turns \\n and \\t into a line break and a tab, since a shell passes each as two characters."""
    return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t", "\\": "\\"}[match[1]], text)


def _template_parts(template: str) -> tuple[list[str], list[str]]:
    """The names of the fields, and the literal text around them. Field i lies between texts i and i + 1."""
    marked = re.sub(r"\{\{|\}\}|\{([^{}]+)\}", lambda x: f"\0{x[1]}\0" if x[1] else x[0][0], _unescaped(template))
    names, literals = marked.split("\0")[1::2], marked.split("\0")[::2]
    if template and not names:
        raise UserError(f"--text_template {template} names no field; put each in braces, as in 'Q: {{question}}'")
    return names, literals


def value_at(record: Any, path: str) -> Any:
    """The field of this name, or else the value at this dotted path, such as answers.text.0. Else Ellipsis."""
    for key in [path] if path in record else path.split("."):
        items = {str(i): item for i, item in enumerate(record)} if isinstance(record, list) else record
        record = items.get(key, ...) if isinstance(items, dict) else ...
    return record


class Reading:
    """How the flags say that files are read. It also counts what has been read, and collects warnings."""

    def __init__(self, flags: Any, for_validation: bool = False) -> None:
        """Validation files may be plain text, or lack a field, even if training has a template."""
        if flags.text_template and flags.text_field != "text":
            raise UserError("--text_field and --text_template both say where a record's text is; give one of them")
        self.encoding, self.separator, self.end_of_text = flags.encoding, _unescaped(flags.separator), flags.end_of_text
        self.scores_all, self.for_validation = flags.loss_on != "answers", for_validation
        self.names, self.literals = _template_parts(flags.text_template)
        self.wanted: Wanted = [list(dict.fromkeys(self.names)) or [flags.text_field]]
        if flags.text_field == "text" and not self.names:
            chats = [["messages"], ["conversations"], PAIR]
            self.wanted = [["text"], *chats] if self.scores_all else [*chats, ["text"]]
        self.key = repr(vars(self))
        self.notes: dict[str, str] = {}
        self.count, self._lacking = 0, Counter[str]()

    def warnings(self) -> list[str]:
        """After the last record. A field of the template that no record has is a mistake."""
        for name, count in self._lacking.items():
            if count == self.count and not self.for_validation:
                raise UserError(f'none of {count:,} records has the field "{name}"; correct it in --text_template')
            self.notes[name] = f'{count:,} of the {self.count:,} records lack "{name}", so that place is left empty'
        return list(self.notes.values())

    def records(self, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
        """A bare text or a bare list of turns stands for a record that has only that field."""
        if kind_of(path, self.encoding, self.wanted) == PLAIN_TEXT:
            raise UserError(
                f"{path} is plain text, but chats, --text_template and --loss_on answers need records; name only files "
                "that end in .csv, .tsv, .json, .jsonl, .parquet or .arrow"
            )
        for where, record in read_records(path, self.encoding, self.wanted):
            record = {self.wanted[0][0]: record} if isinstance(record, str | list) and not self.names else record
            record = record if isinstance(record, dict) else {}
            if all(value_at(record, name) is ... for names in self.wanted for name in names):
                fix = "name the text with --text_field, or join several fields with --text_template '{one}\\n{another}'"
                raise UserError(f'{where} has no field "{self.wanted[0][0]}" (its fields are {list(record)}); {fix}')
            self.count += 1
            self._lacking.update({name for name in self.names if value_at(record, name) is ...})
            yield where, record

    def fields_in(self, record: dict[str, Any]) -> list[str]:
        """The names of the fields that hold this record's text or chat. None of them, if the record is empty."""
        filled = (x for x in self.wanted if any(value_at(record, name) not in (..., None, "", []) for name in x))
        return next(filled, [])

    def text_of(self, record: dict[str, Any], name: str, where: str) -> str:
        value = value_at(record, name)
        if value is ... or value is None or isinstance(value, str):
            return value if isinstance(value, str) else ""
        if self.names and isinstance(value, int | float):
            return json.dumps(value)
        raise UserError(
            f'{where} has a {type(value).__name__} in "{name}", and not text. To read one item, write {name}.0 or '
            f'{name}.KEY. To read a chat, give only chats, and no --text_template. In pandas, use orient="records"'
        )


def is_turns(value: Any) -> bool:
    return bool(_CHAT_IN_A_STRING.match(value)) if isinstance(value, str) else isinstance(value, list)


def holds_chats(files: list[Path], reading: Reading) -> bool:
    """Whether the first record that has any text is a chat."""
    if not files or reading.names or kind_of(files[0], reading.encoding, reading.wanted) == PLAIN_TEXT:
        return False
    found = ((names, record) for _, record in reading.records(files[0]) if (names := reading.fields_in(record)))
    return next((names == PAIR or is_turns(value_at(record, names[0])) for names, record in found), False)


def _split(blocks: Iterable[str], separator: str) -> Iterator[Piece]:
    """The documents between the separators. A long document comes in pieces."""
    begins, text = True, ""
    for block in blocks:
        *ended, text = (text + block).split(separator) if separator else [text + block]
        for document in ended:
            if document.strip() or not begins:
                yield begins, document
            begins = True
        if (sure := len(text) - len(separator)) > BLOCK:  # the rest may be the start of a separator
            yield begins, text[:sure]
            begins, text = False, text[sure:]
    if text.strip() or (text and not (begins and separator)):
        yield begins, text


def read_pieces(path: Path, reading: Reading) -> Iterator[Piece]:
    if kind_of(path, reading.encoding, reading.wanted) == PLAIN_TEXT and (reading.for_validation or not reading.names):
        with opened(path, reading.encoding) as file:
            if re.match(rb'[\s[]*\{\s*"[^"]*"\s*:', file.buffer.peek(99)):  # type: ignore[attr-defined]
                reading.notes["json"] = f"{path} is read as plain text; if it holds records, let its name end in .json"
            yield from _split(iter(lambda: file.read(BLOCK), ""), reading.separator)
        return
    for where, record in reading.records(path):
        names = reading.names or reading.fields_in(record)
        if names == PAIR and not reading.names:
            raise UserError(f"{where} is a chat, and the first record is a text; give one kind of data at a time")
        values = [reading.text_of(record, name, where) for name in names]
        if any(values):
            yield from _split(["".join(x + y for x, y in zip(reading.literals, [*values, ""]))], reading.separator)
