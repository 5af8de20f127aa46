"""Turns files into documents. A plain text is one. Any other file has a text or a conversation in each record."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from dist import UserError
from llmpy.data.records import BLOCK, PLAIN_TEXT, Wanted, kind_of, opened, read_records
from llmpy.tokenizer import Turn

Piece = tuple[bool, str]  # whether it begins a document, and some text
_PAIR = ["prompt", "completion"]
_CHATS = [["messages"], ["conversations"], _PAIR]  # the fields that may hold a chat
_CHAT_IN_A_STRING = re.compile(r"""\s*\[\s*'?\{.*?["'](role|from)["']\s*:""", re.DOTALL)
_ROLES = {name: name for name in ("system", "user", "assistant", "developer", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant"}  # ShareGPT's
_READ_HERE = ("role", "content", "from", "value", "weight")  # a turn's other fields go to the chat template
# A string, with any gap before another string; or the end of an object before another. numpy prints no comma there
_NO_COMMA = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")(\s+(?='))?|(\})(?=\s+\{)""")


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


def _value_at(record: Any, path: str) -> Any:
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
            self.wanted = [["text"], *_CHATS] if self.scores_all else [*_CHATS, ["text"]]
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
            fix = "name only files that end in .csv, .tsv, .json, .jsonl, .parquet or .arrow"
            raise UserError(f"{path} is plain text, but chats and --text_template need records; {fix}")
        for where, record in read_records(path, self.encoding, self.wanted):
            record = {self.wanted[0][0]: record} if isinstance(record, str | list) and not self.names else record
            record = record if isinstance(record, dict) else {}
            needs = any if self.names else all  # some field of a template, or both fields of a pair
            if not any(needs(_value_at(record, name) is not ... for name in names) for names in self.wanted):
                fix = "name the text with --text_field, or join several fields with --text_template '{one}\\n{another}'"
                raise UserError(f'{where} has no field "{self.wanted[0][0]}" (its fields are {list(record)}); {fix}')
            self.count += 1
            self._lacking.update({name for name in self.names if _value_at(record, name) is ...})
            yield where, record

    def fields_in(self, record: dict[str, Any]) -> list[str]:
        """The names of the fields that hold this record's text or chat. None of them, if the record is empty."""
        filled = (x for x in self.wanted if any(_value_at(record, name) not in (..., None, "", []) for name in x))
        return next(filled, [])

    def text_of(self, record: dict[str, Any], name: str, where: str) -> str:
        value = _value_at(record, name)
        if value is ... or value is None or isinstance(value, str):
            return value if isinstance(value, str) else ""
        if self.names and isinstance(value, int | float):
            return json.dumps(value)
        fix = f'To read one item, write {name}.0 or {name}.KEY. Save the records as a list, as orient="records" does'
        raise UserError(f'{where} has a {type(value).__name__} in "{name}", and not text. {fix}')


def is_turns(value: Any) -> bool:
    return bool(_CHAT_IN_A_STRING.match(value)) if isinstance(value, str) else isinstance(value, list)


def holds_chats(files: list[Path], reading: Reading) -> bool:
    """Whether the first record that has any text is a chat."""
    if not files or reading.names or kind_of(files[0], reading.encoding, reading.wanted) == PLAIN_TEXT:
        return False
    found = ((names, record) for _, record in reading.records(files[0]) if (names := reading.fields_in(record)))
    return next((names == _PAIR or is_turns(_value_at(record, names[0])) for names, record in found), False)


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
        if names in _CHATS and not reading.names and (names == _PAIR or is_turns(record[names[0]])):
            raise UserError(f"{where} is a chat, and the first record is a text; give one kind of data at a time")
        values = [reading.text_of(record, name, where) for name in names]
        if any(values):
            yield from _split(["".join(x + y for x, y in zip(reading.literals, [*values, ""]))], reading.separator)


def parsed(value: Any) -> Any:
    """A table's cell holds a list as JSON, or as Python or numpy print it. Each item may be JSON too. No code runs."""
    if isinstance(value, str) and re.match(r"\s*\[\s*'?\{", value):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            source = _NO_COMMA.sub(lambda x: (x[1] or x[0]) + ("," if x[2] or x[3] else ""), value.strip())
            return [json.loads(item) if isinstance(item, str) else item for item in ast.literal_eval(source)]
    return value


def _text_of(content: Any) -> Any:
    """A turn's content is a string, or a list of blocks that each have a "text"."""
    if isinstance(content, list) and all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in content):
        return "".join(block["text"] for block in content)
    return content


def _with_arguments(calls: Any, key: str = "") -> Any:
    """OpenAI writes a call's arguments as a string of JSON. Templates expect the object, as a server gives it."""
    if key == "arguments":
        with suppress(ValueError, TypeError, RecursionError):
            return json.loads(calls)
    elif isinstance(calls, dict):
        return {name: _with_arguments(x, name) for name, x in calls.items()}
    return [*map(_with_arguments, calls)] if isinstance(calls, list) else calls


def read_turn(turn: Any, where: str) -> Turn:
    """It is marked as scored, unless it is empty or its weight is 0. Its other fields stay as they are."""
    turn = turn if isinstance(turn, dict) else {}
    role, content = turn.get("role") or turn.get("from"), _text_of(turn.get("content" if turn.get("role") else "value"))
    fields = {name: x for name, x in turn.items() if name not in _READ_HERE and x not in (None, "", [], {})}
    if "tool_calls" in fields:
        fields["tool_calls"], content = _with_arguments(parsed(fields["tool_calls"])), content or ""
    if role == "tool" and isinstance(content, dict | list):
        fields["content"], content = content, ""  # the template gets this result as it is
    if not (isinstance(role, str) and isinstance(content, str)):
        raise UserError(f'{where} has no "role", or no text in "content" (its fields are {list(turn)}); correct it')
    if "function_call" in fields or not isinstance(fields.get("tool_calls", []), list):
        raise UserError(f'{where} has a call in a form that templates do not read; give a list in "tool_calls"')
    if role.lower() not in _ROLES:
        raise UserError(f'{where} has the role "{role}"; use one of {", ".join(_ROLES)}')
    if (weight := turn.get("weight")) not in (None, 0, 1):
        raise UserError(f'{where} has the "weight" {weight!r}; use the number 1 to learn an answer, or 0 not to')
    return Turn(_ROLES[role.lower()], content, weight != 0 and bool(content.strip() or "tool_calls" in fields), fields)


def read_tools(tools: Any, where: str) -> list[Any]:
    """The descriptions of the functions that an answer may call."""
    tools = [] if tools in (None, "", "[]") else parsed(tools)
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise UserError(f'{where} has {str(tools)[:40]!r} in "tools"; give a list with a JSON schema for each function')
    return tools


def read_conversation(record: dict[str, Any], where: str, reading: Reading) -> list[Turn]:
    if reading.names:  # the chat template adds the text before the first field, and around the last
        *values, answer = (reading.text_of(record, name, where) for name in reading.names)
        question = "".join(literal + value for literal, value in zip(["", *reading.literals[1:]], values))
        return [Turn("user", question), Turn("assistant", answer, bool(answer.strip()))]
    turns = []
    for system in filter(None, map(record.get, ("system", "system_prompt"))):
        text = _text_of(parsed(system))
        turn = read_turn({"role": "system", "content": text if isinstance(text, str) else system}, f"{where}: system")
        turns = [turn._replace(scored=reading.scores_all)]
    for name in reading.fields_in(record):
        value = _value_at(record, name)
        if name in _PAIR and isinstance(value, str) and not is_turns(value):
            value = [{"role": "user" if name == "prompt" else "assistant", "content": value}]
        if not isinstance(value := parsed(value), list | None):
            fix = "in a run on chats, each record needs a whole list of turns, or a prompt and a completion in quotes"
            raise UserError(f'{where} has no list of turns in "{name}", but {str(value)[:40]!r}; {fix}')
        for i, given in enumerate(value or [], 1):
            turn = read_turn(given, f'{where}: turn {i} of "{name}"')
            is_answer = turn.role == "assistant" and name != "prompt"
            turns.append(turn._replace(scored=turn.scored and (is_answer or reading.scores_all)))
    return turns[1:] if len(turns) > 1 and turns[0] == turns[1] else turns  # some give the system turn in both ways
