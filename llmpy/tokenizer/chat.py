"""Chat templates: from the turns of a conversation to token ids, and to the mask that marks the answers."""

import json
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from dist import UserError
from llmpy.tokenizer import sandbox
from llmpy.tokenizer.kinds import BUILT_IN, Tokenizer
from llmpy.tokenizer.loading import CHAT_TEMPLATE, GENERATION, SETTINGS, settings_in, with_fields

# For a model that has no template. Each turn ends with end-of-text, which no typed text can produce.
_DEFAULT = """\
{% for message in messages %}{{ message.role + ':\\n' + message.content }}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"""
# Unicode reserves these two characters for a program's own use.
_CUT = "\ufdd0"  # the text is cut there, and each piece is tokenized by itself
_SLOT = "\ufdd1"  # stands for a turn's content, to show where a template puts it
_FIX = f"give the model another template, in a file {CHAT_TEMPLATE}"


class Turn(NamedTuple):
    role: str
    content: str
    scored: bool = False


def plain_template(tokenizer: Tokenizer, before: str, between: str, after: str) -> str:
    """The template that writes: `before`, the question, `between`, the answer, `after`, and end-of-text."""
    # The last character of `between` may be tokenized differently once the answer follows: " Paris" is one token, and
    # "\n\n" is two tokens before a word. The prompt leaves out that character, the gap, and the model writes it.
    has_gap = (between.endswith(" ") or between[-2:] == "\n\n") and tokenizer.name != "bytes"
    asks, gap = (between[:-1], between[-1]) if has_gap else (between, "")
    before, asks, after, gap = (json.dumps(x, ensure_ascii=False) for x in (before, asks, after, gap))
    user = f"{before} + message.content + {asks}"
    assistant = f"({gap} if message.content[:1] != {gap} else '') + message.content + {after}"
    return (
        "{% for message in messages %}\n"
        "{% if message.role == 'user' %}{{ " + user + " }}"
        "{% elif message.role == 'assistant' %}{{ " + assistant + " }}{{ eos_token }}"
        "{% else %}{{ message.content + '\\n\\n' }}{% endif %}\n"
        "{% endfor %}"
    )


class ChatTemplate:
    """Uses `source` if it is given, else the tokenizer's own template, and else the default."""

    def __init__(self, tokenizer: Tokenizer, source: str = "") -> None:
        tokenizer.require_fit()
        self.tokenizer, settings = tokenizer, settings_in(tokenizer.files)
        spelling = {i: token for token, i in tokenizer.added_tokens.items()} | {None: ""}
        bos = "".join(spelling.get(i, "") for i in tokenizer.prefix_ids)
        eos = spelling.get(tokenizer.eot, "")
        self.named_tokens = {"bos_token": eos if tokenizer.name in BUILT_IN else bos, "eos_token": eos}
        self.named_tokens |= {name: x for name, x in settings.items() if name.endswith("_token") and type(x) is str}
        own = tokenizer.files.get(CHAT_TEMPLATE, b"").decode("utf-8-sig", "replace") or settings.get("chat_template")
        if isinstance(own, list):
            own = next((entry.get("template") for entry in own if entry.get("name") == "default"), None)
        self.is_own = bool(own and not source)
        ours = "{{ " + json.dumps(bos) + " }}" + (source or _DEFAULT)  # spelt out, as other programs may not know them
        self.source = str(own) if self.is_own else ours.replace("{{ eos_token }}", "{{ " + json.dumps(eos) + " }}")

        added, special = tokenizer.added_tokens.items(), tokenizer.special_tokens
        self.markers = {token: i for token, i in added if token.strip() and (token in special or token in self.source)}
        self._marker = re.compile("|".join(map(re.escape, sorted(self.markers, key=len, reverse=True))) or "(?!)")
        example = self._render([Turn("user", _SLOT), Turn("assistant", _SLOT)], "a question and its answer")
        after_answer = example.rpartition(_SLOT)[2]
        stop = self._marker.search(after_answer)
        if not stop or self.markers[stop[0]] not in self._ids("A" + after_answer):
            fix = _FIX if self.is_own else "give --tokenizer one that has an end-of-text token"
            raise UserError(f"with {tokenizer}, no special token ends an answer, so it would never stop; {fix}")
        self.stop, self.stop_id, self._kept_roles = stop[0], self.markers[stop[0]], set[tuple[str, ...]]()
        self.end_ids = list(dict.fromkeys([self.stop_id, *tokenizer.end_ids]))  # the tokens at which an answer stops

    def _render(self, turns: Sequence[Turn], where: str, asks: bool = False) -> str:
        """A special token that a turn spells is cut after its first character, so that it becomes ordinary text."""
        starts = f"(?={self._marker.pattern})(.)"
        messages = [{"role": x.role, "content": re.sub(starts, rf"\1{_CUT}", x.content, flags=re.S)} for x in turns]
        given = {"messages": messages, "add_generation_prompt": asks, "tools": None, "documents": None}
        try:
            return sandbox.render(self.source, self.named_tokens | given)
        except ValueError as error:
            raise UserError(f"the chat template fails on {where}: {error}; correct that, or {_FIX}") from error

    def _ids(self, text: str) -> list[int]:
        first, *others = text.split(_CUT)
        ids = (encode := self.tokenizer.encode_with_markers)(first)
        for piece in others:  # after a line break, because some tokenizers add a space at the start of a text
            ids += encode("\n" + piece)[len(encode("\n")) :]
        return ids

    def _refuse_a_dropped_turn(self, turns: Sequence[Turn], where: str) -> None:
        text = self._render([Turn(x.role, f"{x.content}{_SLOT}{i}{_SLOT}") for i, x in enumerate(turns)], where)
        for i, turn in enumerate(turns):
            if turn.content.strip() and f"{_SLOT}{i}{_SLOT}" not in text:
                fix = f"move its text into another turn, or {_FIX}"
                raise UserError(f'{where}: the chat template drops turn {i + 1}, whose role is "{turn.role}"; {fix}')

    def prompt(self, turns: Sequence[Turn]) -> list[int]:
        """The ids after which the model writes the next answer."""
        self._refuse_a_dropped_turn([*turns, Turn("assistant", "")], "these messages")
        return self._ids(self._render(turns, "these messages", asks=True)) or [self.stop_id]

    def encode(self, turns: Sequence[Turn], limit: int, where: str) -> tuple[list[int], list[bool], list[int]]:
        """The exchanges that fit in `limit` ids: their ids, which are scored, and where each scored answer ends."""
        ids, scored, ends, done = list[int](), list[bool](), list[int](), 0
        for i, turn in enumerate(turns):
            question_is_scored = i > done and all(x.scored for x in turns[done:i])
            if turn.role != "assistant" or not (turn.scored or question_is_scored):
                continue
            if sum(len(x.content) for x in turns[: i + 1]) > min(100 * limit, sandbox.MAX_TEXT // 2):
                break
            text = self._render(turns[: i + 1], where)
            # Before a greeting there is no turn, and few templates can write a prompt for that
            prompt = self._render(turns[:i] or [Turn("assistant", _SLOT)], where, asks=i > 0).partition(_SLOT)[0]
            text = text[: text.find(self.stop, len(prompt)) + len(self.stop)]
            if len(longer := self._ids(text)) > limit:
                break
            roles = tuple(x.role for x in turns[: i + 1] if x.content.strip())
            if roles not in self._kept_roles or not all(x.content.strip() in text for x in turns[: i + 1]):
                self._refuse_a_dropped_turn(turns[: i + 1], where)
                self._kept_roles.add(roles)
            if not (text.startswith(prompt) and longer[-1:] == [self.stop_id] and longer[: len(ids)] == ids):
                fix = f"so the answers cannot be marked; leave the record out, or {_FIX}"
                raise UserError(f"{where}: the chat template changes a turn when another turn follows, {fix}")
            start = max(len(os.path.commonprefix([self._ids(prompt), longer])), len(ids), 1)  # type: ignore[type-var]
            scored += [question_is_scored] * (start - len(ids)) + [turn.scored] * (len(longer) - start)
            ids, done = longer, i + 1
            ends += [len(ids)] if turn.scored else []
        end = max(ends, default=0)
        return ids[:end], [False, *scored[1:]][:end], ends  # nothing predicts the first token

    def store(self) -> None:
        """Adds the template and its stop token to the tokenizer's files, and so to every checkpoint and export."""
        files = self.tokenizer.checkpoint_files() | {CHAT_TEMPLATE: self.source.encode()}
        if not self.is_own and "chat_template" in settings_in(files):  # llama.cpp would prefer it to the file
            files = with_fields(files, SETTINGS, {"chat_template": self.source})
        # Of transformers' settings for sampling, only the token ids are kept, so that its answer is the greedy one
        generation = {name: x for name, x in json.loads(files.pop(GENERATION, b"{}")).items() if "token_id" in name}
        generation |= {"eos_token_id": self.end_ids if len(self.end_ids) > 1 else self.stop_id, "do_sample": False}
        self.tokenizer.files = with_fields(files, GENERATION, generation)
