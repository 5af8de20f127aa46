"""Turns a record into the turns of a conversation."""

import ast
import json
import re
from typing import Any

from dist import UserError
from llmpy.data.documents import PAIR, Reading, is_turns, value_at
from llmpy.tokenizer import Turn

_ROLES = {name: name for name in ("system", "user", "assistant", "developer", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant"}  # ShareGPT's
# The datasets library writes a list into a table as numpy prints it, with no comma between two objects
_STRING_OR_GAP = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|\}\s+\{""")


def _parsed(value: Any) -> Any:
    """A table's cell holds a list as JSON, or as the Python source that pandas writes. This runs no code."""
    if not (isinstance(value, str) and re.match(r"\s*\[\s*\{", value)):
        return value
    for parse in json.loads, lambda text: ast.literal_eval(_STRING_OR_GAP.sub(lambda x: x[1] or "}, {", text.strip())):
        try:
            return parse(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            pass
    return value


def _text_of(content: Any) -> Any:
    """A turn's content is a string, or a list of blocks that each have a "text"."""
    if isinstance(content, list) and all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in content):
        return "".join(block["text"] for block in content)
    return content


def read_turn(turn: Any, where: str) -> Turn:
    """It is marked as scored, unless it is empty or its weight is 0."""
    turn = turn if isinstance(turn, dict) else {}
    role, content = turn.get("role") or turn.get("from"), _text_of(turn.get("content" if turn.get("role") else "value"))
    if not (isinstance(role, str) and isinstance(content, str)) or turn.get("tool_calls") or turn.get("function_call"):
        raise UserError(
            f'{where} is not just a "role" and its text in "content" (its fields are {list(turn)}); '
            'write tool calls and the like into "content", or leave the record out'
        )
    if role.lower() not in _ROLES:
        raise UserError(f'{where} has the role "{role}"; use one of {", ".join(_ROLES)}')
    if (weight := turn.get("weight")) not in (None, 0, 1):
        raise UserError(f'{where} has the "weight" {weight!r}; use the number 1 to learn an answer, or 0 not to')
    return Turn(_ROLES[role.lower()], content, weight != 0 and bool(content.strip()))


def read_conversation(record: dict[str, Any], where: str, reading: Reading) -> list[Turn]:
    if reading.names:  # the chat template adds the text before the first field, and around the last
        *values, answer = (reading.text_of(record, name, where) for name in reading.names)
        question = "".join(literal + value for literal, value in zip(["", *reading.literals[1:]], values))
        return [Turn("user", question), Turn("assistant", answer, bool(answer.strip()))]
    turns, unread = [], {name for name in ("tools", "functions") if record.get(name)}
    for system in filter(None, map(record.get, ("system", "system_prompt"))):
        text = _text_of(_parsed(system))
        turn = read_turn({"role": "system", "content": text if isinstance(text, str) else system}, f"{where}: system")
        turns = [turn._replace(scored=reading.scores_all)]
    for name in reading.fields_in(record):
        value = value_at(record, name)
        if name in PAIR and isinstance(value, str) and not is_turns(value):
            value = [{"role": "user" if name == "prompt" else "assistant", "content": value}]
        if not isinstance(value := _parsed(value), list | None):
            fix = "if it is cut short, correct it there. Give chats and other records to separate runs"
            raise UserError(f'{where} has no list of turns in "{name}"; {fix}')
        for i, given in enumerate(value or [], 1):
            turn = read_turn(given, f'{where}: turn {i} of "{name}"')
            is_answer = turn.role == "assistant" and name != "prompt"
            turns.append(turn._replace(scored=turn.scored and (is_answer or reading.scores_all)))
            unread |= {key for key, x in given.items() if x not in (None, "", [], {})}
    for name in unread - {"role", "content", "from", "value", "weight"}:
        reading.notes.setdefault(name, f'the field "{name}" of a chat is not read, as in {where}')
    return turns[1:] if len(turns) > 1 and turns[0] == turns[1] else turns  # some give the system turn in both ways
