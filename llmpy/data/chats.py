"""Turns a chat into text, with a line for each turn. The names of the fields that are not read go into `unread`."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from dist import UserError

FIELDS = ["messages", "conversations"]
TOOLS = ["tools", "functions"]  # parts of a chat that are stored beside its turns
_TURNS = [("role", "content"), ("from", "value")]  # OpenAI's names, and ShareGPT's
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")


def is_inside(text: str) -> bool:
    """Whether a string is a list of turns that has been written out, as it must be in a table's cell."""
    return bool(_LIST_OF_OBJECTS.match(text)) and any(
        all(re.search(rf"['\"]{name}['\"]\s*:", text) for name in names) for names in _TURNS
    )


def parse(text: str, where: str) -> Any:
    """pandas writes a list as Python source. The datasets library does too, with line breaks in place of commas."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    try:
        return ast.literal_eval(text.strip().replace("}\n {", "}, {"))  # this runs no code
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        fix = "correct it there, or save the chats as JSON Lines"
        raise UserError(
            f"{where} holds a chat that is cut short, or is neither JSON nor a Python list; {fix}"
        ) from error


def filled(record: dict[str, Any]) -> set[str]:
    """The fields that hold something. In Parquet, every turn has the fields of every other, as nulls."""
    return {str(name) for name, value in record.items() if value not in (None, "", [], {})}


def text_of(content: Any, unread: set[str]) -> str | None:
    """A turn's content is a string, or a list of blocks that each have a "text". None if it is anything else."""
    if isinstance(content, list) and all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in content):
        unread.update(*(filled(block) - {"type", "text"} for block in content))
        return "".join(block["text"] for block in content)
    return content if isinstance(content, str) else None


def line_of(turn: dict[str, Any], where: str, unread: set[str]) -> str:
    names = next(((a, b) for a, b in _TURNS if a in turn and b in turn), _TURNS[0])
    role, content = turn.get(names[0]), text_of(turn.get(names[1]), unread)
    if not isinstance(role, str) or content is None or turn.get("tool_calls") or turn.get("function_call"):
        raise UserError(
            f'{where} is not just a "role" and its text in "content" (its fields are {", ".join(map(str, turn))}); '
            'write tool calls and the like into "content", or leave the record out'
        )
    unread.update(filled(turn) - set(names) - ({"weight"} if turn.get("weight") == 1 else set()))
    return f"{role}: {content}"


def unread_warning(unread: set[str]) -> str:
    warning = "these fields of the chats are not read: " + ", ".join(f'"{name}"' for name in sorted(unread))
    if unread - {"weight"}:
        warning += '. To train on the text of a field, write it into "content"'
    if "weight" in unread:
        warning += '. A turn with "weight": 0 is learned like any other, so remove it if it must not be learned'
    return warning
