"""Turns a record (a JSON object, or a row of a table) into a document: the text that gets tokenized."""

import json
import re
from dataclasses import dataclass
from string import Formatter
from typing import Any

from dist import UserError

# A checkpoint stores only a position in the tokens, so a resumed run must read its files as before. If a change gives
# other tokens for a file that used to be accepted, raise this version, and keep the old behaviour for the old version.
#   1: a table is plain text, and a .json file is JSON Lines
#   2: a table gives a document for each row, and a folder's validation and test splits are not trained on
READING_VERSION = 2

_CHATS = ["messages", "conversations"]
_TURNS = [("role", "content"), ("from", "value")]  # OpenAI's names, and ShareGPT's
_MISSING = object()


def unescaped(text: str) -> str:
    """Turns \\n and \\t into a line break and a tab, since a shell passes each as two characters."""
    return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t", "\\": "\\"}[match[1]], text)


def template_parts(template: str) -> list[tuple[str, str | None]]:
    """Each run of literal text, with the name of the field that follows it."""
    fix = "put each field's name in braces, as in 'Q: {question}\\nA: {answer}', and write {{ or }} for a brace"
    try:
        parts = list(Formatter().parse(unescaped(template)))
    except ValueError as error:
        raise UserError(f"--text_template: {error}; {fix}") from error
    names = [name for _, name, _, _ in parts if name is not None]
    if not names or not all(names) or any(spec or conversion for _, _, spec, conversion in parts):
        raise UserError(f"--text_template {template} does not name fields; {fix}")
    return [(literal, name) for literal, name, _, _ in parts]


@dataclass
class Reading:
    """The flags that say how files are read. It also collects notes for the user, one of each kind."""

    encoding: str = "utf-8"
    field: str = "text"
    template: str = ""
    separator: str = ""
    version: int = READING_VERSION

    def __post_init__(self) -> None:
        self._parts = template_parts(self.template) if self.template else []
        if self.template and self.field != "text":
            raise UserError("--text_field and --text_template both say where a record's text is; give one of them")
        # The fields that a record must have
        self.names = list(dict.fromkeys(name for _, name in self._parts if name)) or [self.field]
        self.notes: dict[str, str] = {}
        self.records = self.empty_records = 0
        self.plain_text = ""  # the first file that was read as plain text

    @property
    def advice(self) -> str:
        if self.template:
            return "use those names in --text_template"
        return "name the field with --text_field, or join several with --text_template '{one}\\n{another}'"

    def columns(self, offered: list[str]) -> list[str]:
        """The offered columns that `document` may read."""
        return [
            name for name in offered if name in ["system", *_CHATS, *self.names, *(x.split(".")[0] for x in self.names)]
        ]

    def document(self, record: Any, where: str) -> str:
        """The record's text. It is empty if the record should be skipped."""
        if isinstance(record, str) and not self.template:
            return record
        if isinstance(record, list) and not self.template:
            return self._text({_CHATS[0]: record}, _CHATS[0], where)
        if not isinstance(record, dict):
            raise UserError(f'{where} is not an object with fields; save each record as one, such as {{"text": "..."}}')
        if self.template:
            values = {name: self._text(record, name, where) for name in self.names}
            filled = "".join(literal + (values[name] if name else "") for literal, name in self._parts)
            return filled if any(values.values()) else ""
        chats = [name for name in _CHATS if name in record] if self.field == "text" and "text" not in record else []
        return self._text(record, chats[0] if chats else self.field, where)

    def _text(self, record: dict[str, Any], name: str, where: str) -> str:
        value = record[name] if name in record else _nested(record, name)
        if value is _MISSING:
            wrapped = [key for key, x in record.items() if isinstance(x, list) and x and isinstance(x[0], dict)]
            inside = f'. If the records are those inside "{wrapped[0]}", save that list alone' if wrapped else ""
            has = f"its fields are {', '.join(record)}" if record else "it has no fields"
            raise UserError(f'{where} has no text in "{name}" ({has}); {self.advice}{inside}')
        if value is None or isinstance(value, str):
            if value and value.startswith(("[{'role'", '[{"role"')):
                self.notes.setdefault("quoted", f"{where} has a chat inside a text, brackets and all; save it as JSON")
            return value or ""
        if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
            self.notes["chat"] = "each turn of a chat is a line, `role: content`"
            turns = [_turn(turn, f'{where}: turn {i} of "{name}"') for i, turn in enumerate(value, 1)]
            apart = record.get("system") if turns and "system" not in self.names else None
            return "\n".join([f"system: {apart}", *turns] if apart and isinstance(apart, str) else turns)
        if self.template and isinstance(value, int | float):
            return json.dumps(value)
        kind = "a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else "a number"
        inner = f"{name}.{next(iter(value), '') if isinstance(value, dict) else 0}"
        by_row = 'if that is a whole column, save a record for each row, as orient="records" does in pandas'
        fix = f"{by_row}; or else name one item of it, as in {inner}" if isinstance(value, list | dict) else self.advice
        raise UserError(f'{where} has {kind} in "{name}", and not text (its fields are {", ".join(record)}); {fix}')


def _nested(value: Any, path: str) -> Any:
    """The value at a dotted path, such as answers.text.0."""
    for key in path.split("."):
        if isinstance(value, dict) and key in value:
            value = value[key]
        elif isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            return _MISSING
    return value


def _turn(turn: dict[str, Any], where: str) -> str:
    role, content = next(((turn[a], turn[b]) for a, b in _TURNS if a in turn and b in turn), (None, None))
    if isinstance(content, list) and all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in content):
        content = "".join(part["text"] for part in content)
    if not (isinstance(role, str) and isinstance(content, str)) or turn.get("tool_calls") or turn.get("function_call"):
        raise UserError(
            f'{where} is not just a "role" and its text in "content" (its fields are {", ".join(turn)}); '
            'write tool calls and the like into "content", or leave the record out'
        )
    return f"{role}: {content}"
