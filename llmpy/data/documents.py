"""Turns a record (a JSON object, or a row of a table) into a document: some text, or the turns of a conversation."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from string import Formatter
from typing import Any

from dist import UserError
from llmpy.data import chats
from llmpy.tokenizer import Turn

# A checkpoint stores only a position in the tokens, so a resumed run must read its files as before. If a change gives
# other tokens for a file that used to be accepted, raise this version, and keep the old behaviour for the old version.
#   1: a table is plain text, and a .json file is JSON Lines
#   2: a table gives a document for each row, and a folder's validation and test splits are not trained on
#   3: a split is any whole word of a path, and a file counts once. A chat in a string is read as a chat, and so is a
#      system prompt in blocks. A Git LFS pointer is not text. In a table with tabs, a stray tab merges no rows,
#      and a column without a name is still a column
READING_VERSION = 3

_RECORDS_TO_FIND_A_FIELD = 100_000  # a field of a template that none of these has is a mistake
_AS_TEXT = "reads a chat with its brackets and quotes"
_MISSING = object()
_PAIR = {"prompt": "user", "completion": "assistant"}  # the two fields of such a record, and their roles


def unescaped(text: str) -> str:
    """Turns \\n and \\t into a line break and a tab, since a shell passes each as two characters."""
    return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t", "\\": "\\"}[match[1]], text)


def template_parts(template: str) -> tuple[list[str], list[str]]:
    """The names of the fields, and the literal text around them. Field i lies between texts i and i + 1."""
    fix = "put each field's name in braces, as in 'Q: {question}\\nA: {answer}', and write {{ or }} for a brace"
    try:
        parts = list(Formatter().parse(unescaped(template)))
    except ValueError as error:
        raise UserError(f"--text_template: {error}; {fix}") from error
    names, literals = [name for _, name, _, _ in parts if name is not None], [""]
    if not names or not all(names) or any(spec or conversion for _, _, spec, conversion in parts):
        raise UserError(f"--text_template {template} does not name fields; {fix}")
    for literal, name, _, _ in parts:
        literals[-1] += literal
        literals += [""] if name else []
    return names, literals


@dataclass
class Reading:
    """The flags that say how files are read. It also collects notes for the user, one of each kind."""

    encoding: str = "utf-8"
    field: str = "text"
    template: str = ""
    separator: str = ""
    version: int = READING_VERSION
    end_of_text: bool = True
    requires_fields: bool = True  # whether some record must have each field of the template

    def __post_init__(self) -> None:
        self._fields, self._literals = template_parts(self.template) if self.template else ([], [])
        if self.template and self.field != "text":
            raise UserError("--text_field and --text_template both say where a record's text is; give one of them")
        # The fields that hold a record's text
        self.names = list(dict.fromkeys(self._fields)) or [self.field]
        # The sets of fields that may hold the text, best first. By default, a chat stands in for "text"
        self.alternatives = [self.names] + [[x] for x in chats.FIELDS if self.field == "text" and not self.template]
        self.notes: dict[str, str] = {}
        self.records = self.empty_records = 0
        self.plain_text = ""  # the first file that was read as plain text
        self._unread: set[str] = set()  # the fields of chats that hold something, and are not read
        self._lacking: Counter[str] = Counter()  # for each field of the template, the records that lack it
        self._first_lacking: dict[str, str] = {}  # the message about the first of those records

    @property
    def advice(self) -> str:
        if self.template:
            return "use those names in --text_template"
        return "name the field with --text_field, or join several with --text_template '{one}\\n{another}'"

    def columns(self, offered: list[str]) -> list[str]:
        """The offered columns that `document` may read."""
        outermost = [name.split(".")[0] for name in self.names]
        wanted = {"system", *chats.FIELDS, *chats.BESIDE_TURNS, *chain(*self.alternatives), *outermost}
        return [name for name in offered if name in wanted]

    def keeps_misreading(self, where: str, how: str) -> bool:
        """Call this where version 3 corrects an earlier one. For an earlier version, adds a note and returns True."""
        if self.version < 3:
            self.notes.setdefault("old", f"{where}: this run {how}, as it has from its start; a new run would not")
        return self.version < 3

    def cell(self, text: str, where: str) -> Any:
        """A table cannot hold a list. Returns the turns if the cell is a chat and nothing more, and else the text."""
        turns = chats.parse(text)
        is_chat = turns and all(map(chats.is_plain, turns))
        return turns if is_chat and not self.keeps_misreading(where, _AS_TEXT) else text

    def document(self, record: Any, where: str) -> str:
        """The record's text. It is empty if the record should be skipped."""
        text = self._document(record, where)
        self._count(empty=not text)
        return text

    def _count(self, empty: bool) -> None:
        self.records, self.empty_records = self.records + 1, self.empty_records + empty
        if self.records == _RECORDS_TO_FIND_A_FIELD:
            self._require_fields()

    def _require_fields(self) -> None:
        for name, count in self._lacking.items():
            if count == self.records and self.requires_fields:
                more = f'. None of the first {count:,} records has "{name}", so correct or remove it in the template'
                raise UserError(self._first_lacking[name] + more * (count > 1))

    def finish(self) -> None:
        """After the last record, adds the notes that are about all the records."""
        self._require_fields()
        if self._lacking:
            counts = ", and ".join(f'{count:,} lack "{name}"' for name, count in self._lacking.items())
            self.notes["lacking"] = (
                f"of the {self.records:,} records, {counts}; --text_template leaves that place empty"
            )
        if self._unread:
            self.notes["unread"] = chats.unread_warning(self._unread)
        if self.empty_records:
            self.notes["empty"] = (
                f"{self.empty_records:,} of the {self.records:,} records have no text, and are skipped"
            )
        if self.records and self.plain_text:
            self.notes["mixed"] = f"beside the records, {self.plain_text} is read as text; if it is no data, move it"

    def _document(self, record: Any, where: str) -> str:
        if isinstance(record, str) and not self.template:
            return record
        if isinstance(record, list) and not self.template:
            return self._text({chats.FIELDS[0]: record}, chats.FIELDS[0], where)
        if not isinstance(record, dict):
            raise UserError(f'{where} is not an object with fields; save each record as one, such as {{"text": "..."}}')
        if not self.template:
            for (name,) in self.alternatives:
                if name in record:
                    return self._text(record, name, where)
            return self._text(record, self.field, where)
        values = self._template_values(record, where)
        filled = "".join(literal + value for literal, value in zip(self._literals, [*values, ""]))
        return filled if any(values) else ""

    def _template_values(self, record: dict[str, Any], where: str) -> list[str]:
        """The text of each field of the template, in order."""
        lacking = [name for name in self.names if _value(record, name) is _MISSING]
        if lacking == self.names:
            raise UserError(self._no_field(record, lacking[0], where))
        for name in lacking:
            self._lacking[name] += 1
            if name not in self._first_lacking:
                self._first_lacking[name] = self._no_field(record, name, where)
        return ["" if name in lacking else self._text(record, name, where) for name in self._fields]

    def _no_field(self, record: dict[str, Any], name: str, where: str) -> str:
        wrapped = [key for key, x in record.items() if isinstance(x, list) and x and isinstance(x[0], dict)]
        inside = f'. If the records are those inside "{wrapped[0]}", save that list alone' if wrapped else ""
        inside += ". To learn only the completions, add --loss_on answers" * (record.keys() >= _PAIR.keys())
        has = f"its fields are {', '.join(record)}" if record else "it has no fields"
        return f'{where} has no text in "{name}" ({has}); {self.advice}{inside}'

    def _system(self, record: dict[str, Any], where: str) -> str:
        """The system prompt that stands beside a record's turns, or ""."""
        beside = chats.filled(record) - set(self.names)
        self._unread.update(beside.intersection(chats.BESIDE_TURNS))
        if "system" not in beside:
            return ""
        system = record["system"]
        if isinstance(system, str) and self.version > 2:
            system = chats.text_of(chats.parse(system), self._unread) or system  # a cell may hold text blocks
        if (system := chats.text_of(system, self._unread)) is None:
            self._unread.add("system")
        elif system and (isinstance(record["system"], str) or not self.keeps_misreading(where, 'drops "system"')):
            return system
        return ""

    def _chat(self, record: dict[str, Any], name: str, turns: list[dict[str, Any]], where: str) -> str:
        self.notes["chat"] = "each turn of a chat is a line, `role: content`"
        read = [chats.role_and_text(x, f'{where}: turn {i} of "{name}"', self._unread) for i, x in enumerate(turns, 1)]
        if turns and (system := self._system(record, where)):
            read.insert(0, ("system", system))
        return "\n".join(f"{role}: {text}" for role, text in read)

    def _field(self, record: dict[str, Any], name: str, where: str) -> Any:
        """A field's value. A chat that is stored as a string becomes a list."""
        if (value := _value(record, name)) is _MISSING:
            raise UserError(self._no_field(record, name, where))
        in_a_string = name in chats.FIELDS and isinstance(value, str) and chats.is_inside(value)
        if in_a_string and not self.keeps_misreading(where, _AS_TEXT) and (value := chats.parse(value)) is None:
            fix = "correct it there, or save the chats as JSON Lines"
            raise UserError(f"{where} holds a chat that is cut short, or is neither JSON nor a Python list; {fix}")
        return value

    def _text(self, record: dict[str, Any], name: str, where: str) -> str:
        value = self._field(record, name, where)
        if value is None or isinstance(value, str):
            if value and chats.is_inside(value) and self.version > 2:
                fix = 'to have it read as a chat, save it as a list, or call the field "messages"'
                self.notes.setdefault("quoted", f"{where} has a chat inside a text, brackets and all; {fix}")
            return value or ""
        if name == "system" and (system := chats.text_of(value, self._unread)) is not None:
            return system
        if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
            return self._chat(record, name, value, where)
        if self.template and isinstance(value, int | float):
            return json.dumps(value)
        kind = "a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else "a number"
        inner = f"{name}.{next(iter(value), '') if isinstance(value, dict) else 0}"
        by_row = 'if that is a whole column, save a record for each row, as orient="records" does in pandas'
        fix = f"{by_row}; or else name one item of it, as in {inner}" if isinstance(value, list | dict) else self.advice
        raise UserError(f'{where} has {kind} in "{name}", and not text (its fields are {", ".join(record)}); {fix}')


class ChatReading(Reading):
    """For --loss_on answers. Each record is a conversation: a chat, a prompt and its completion, or a template."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.field == "text" and not self.template:
            self.names = chats.FIELDS[:1]
            self.alternatives = [*([name] for name in chats.FIELDS), list(_PAIR)]

    @property
    def advice(self) -> str:
        return super().advice if self.template else (
            '--loss_on answers needs a list of turns in "messages", or a "prompt" and a "completion". For other '
            "fields, give --text_template '{question}\\n{answer}', whose last field is the answer"
        )  # fmt: skip

    def finish(self) -> None:
        super().finish()
        if "unread" in self.notes:  # a field such as "train": false may have been meant to leave an answer out
            self.notes["unread"] += '. Every answer is learned, unless it has "weight": 0'

    def turns(self, record: Any, where: str) -> list[Turn]:
        if isinstance(record, list) and not self.template:
            record = {self.names[0]: record}
        if not isinstance(record, dict):
            raise UserError(f"{where} is not an object with fields; {self.advice}")
        if self.template:  # the chat template adds the text before the first field, and around the last
            *values, answer = self._template_values(record, where)
            question = "".join(literal + value for literal, value in zip(["", *self._literals[1:]], values))
            turns = [Turn("user", question), Turn("assistant", answer, scored=bool(answer.strip()))]
        else:
            present = [names for names in self.alternatives if record.keys() >= set(names)] or [self.names]
            names = next((names for names in present if record.get(names[0])), present[0])
            turns = [turn for name in names for turn in self._turns_in(record, name, where)]
            turns = [Turn("system", system), *turns] if (system := self._system(record, where)) else turns
        self._count(empty=False)
        return turns

    def _turns_in(self, record: dict[str, Any], name: str, where: str) -> list[Turn]:
        value = self._field(record, name, where)
        if name in _PAIR and isinstance(value, str):
            return [Turn(_PAIR[name], value, scored=name == "completion" and bool(value.strip()))]
        if value not in (None, "") and not (isinstance(value, list) and all(isinstance(x, dict) for x in value)):
            fix = "put its value in quotes" if name in _PAIR else self.advice
            raise UserError(f'{where} has no {"text or " * (name in _PAIR)}list of turns in "{name}"; {fix}')
        turns = enumerate(value or [], 1)
        read = [chats.read_turn(turn, f'{where}: turn {i} of "{name}"', self._unread) for i, turn in turns]
        return [turn._replace(scored=False) for turn in read] if name == "prompt" else read


def _value(record: dict[str, Any], path: str) -> Any:
    """The field of this name, or else the value at this dotted path, such as answers.text.0."""
    if path in record:
        return record[path]
    value: Any = record
    for key in path.split("."):
        if isinstance(value, dict) and key in value:
            value = value[key]
        elif isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            return _MISSING
    return value
