"""Reads the turns of a chat. The names of the fields that are not read go into `unread`."""

import ast
import json
import re
from typing import Any

from dist import UserError
from llmpy.tokenizer import Turn

FIELDS = ["messages", "conversations"]
BESIDE_TURNS = ["tools", "functions", "system_prompt"]  # parts of a chat that a warning names, as they are not read
_TURNS = [("role", "content"), ("from", "value")]  # OpenAI's names, and ShareGPT's
_ROLES = {name: name for name in ("system", "user", "assistant", "developer", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant"}  # ShareGPT's
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
# The datasets library writes a list as numpy prints it, with no comma between two objects
_STRING_OR_GAP = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|\}\s+\{""")


def is_inside(text: str) -> bool:
    """Whether a string is a list of turns that has been written out, as it must be in a table's cell."""
    return bool(_LIST_OF_OBJECTS.match(text)) and any(
        all(re.search(rf"['\"]{name}['\"]\s*:", text) for name in names) for names in _TURNS
    )


def parse(text: str) -> list[dict[str, Any]] | None:
    """The list of objects that a string holds, as JSON or as the Python source that pandas writes. Else None."""
    if not _LIST_OF_OBJECTS.match(text):
        return None
    try:
        found = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        try:
            found = ast.literal_eval(_STRING_OR_GAP.sub(lambda x: x[1] or "}, {", text.strip()))  # this runs no code
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return None
    return found if isinstance(found, list) and all(isinstance(x, dict) for x in found) else None


def is_plain(turn: dict[str, Any]) -> bool:
    return any(turn.keys() == set(names) for names in _TURNS) and all(isinstance(x, str) for x in turn.values())


def filled(record: dict[str, Any]) -> set[str]:
    """The fields that hold something. In Parquet, every turn has the fields of every other, as nulls."""
    return {str(name) for name, value in record.items() if value not in (None, "", [], {})}


def text_of(content: Any, unread: set[str]) -> str | None:
    """A turn's content is a string, or a list of blocks that each have a "text". None if it is anything else."""
    if isinstance(content, list) and all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in content):
        unread.update(*(filled(block) - {"type", "text"} for block in content))
        return "".join(block["text"] for block in content)
    return content if isinstance(content, str) else None


def role_and_text(turn: dict[str, Any], where: str, unread: set[str]) -> tuple[str, str]:
    names = next(((a, b) for a, b in _TURNS if a in turn and b in turn), _TURNS[0])
    role, content = turn.get(names[0]), text_of(turn.get(names[1]), unread)
    if not isinstance(role, str) or content is None or turn.get("tool_calls") or turn.get("function_call"):
        raise UserError(
            f'{where} is not just a "role" and its text in "content" (its fields are {", ".join(map(str, turn))}); '
            'write tool calls and the like into "content", or leave the record out'
        )
    unread.update(filled(turn) - set(names) - ({"weight"} if turn.get("weight") == 1 else set()))
    return role, content


def read_turn(turn: dict[str, Any], where: str, unread: set[str]) -> Turn:
    """For a chat template. An assistant's turn is scored, unless its weight is 0."""
    role, content = role_and_text({name: x for name, x in turn.items() if name != "weight"}, where, unread)
    if role not in _ROLES:
        raise UserError(f'{where} has the role "{role}"; use one of {", ".join(_ROLES)}')
    if (weight := turn.get("weight")) not in (None, 0, 1):
        raise UserError(f'{where} has the "weight" {weight!r}; use the number 1 to learn an answer, or 0 not to')
    return Turn(_ROLES[role], content, _ROLES[role] == "assistant" and weight != 0)


def unread_warning(unread: set[str]) -> str:
    warning = "these fields of the chats are not read: " + ", ".join(f'"{name}"' for name in sorted(unread))
    if unread - {"weight"}:
        warning += '. To train on the text of a field, write it into "content"'
    if "weight" in unread:
        warning += '. A turn with "weight": 0 is learned like any other, unless you add --loss_on answers'
    return warning
