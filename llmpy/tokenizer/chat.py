"""Chat templates: from the turns of a conversation to token ids, and to the mask that marks the answers."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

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
Row = tuple[list[int], list[bool], list[int]]  # one sequence: its ids, which are scored, and where each answer ends


class Turn(NamedTuple):
    role: str
    content: str
    scored: bool = False
    fields: dict[str, Any] = {}  # the others that the template gets, such as tool_calls and reasoning_content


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


def _any_of(tokens: dict[str, int]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class ChatTemplate:
    """Uses `source` if it is given, else the tokenizer's own template, and else the default. `today` is its date."""

    def __init__(self, tokenizer: Tokenizer, source: str = "", today: str = "") -> None:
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
        self.named_tokens["llmpy_today"] = today if self.reads("strftime_now") else ""

        added, special = tokenizer.added_tokens.items(), tokenizer.special_tokens
        known = {token: i for token, i in added if token.strip() and (token in special or token in self.source)}
        self._marker = _any_of(known)
        example = self._render([Turn("user", _SLOT), Turn("assistant", _SLOT)], "a question and its answer")
        after_answer = example.rpartition(_SLOT)[2]
        stop = self._marker.search(after_answer)
        if not stop or known[stop[0]] not in self._ids("A" + after_answer):
            fix = _FIX if self.is_own else "give --tokenizer one that has an end-of-text token"
            raise UserError(f"with {tokenizer}, no special token ends an answer, so it would never stop; {fix}")
        self.stop, self.stop_id, self._kept_roles = stop[0], known[stop[0]], set[tuple[str, ...]]()
        self.markers = {token: i for token, i in known.items() if token in special or token == self.stop}
        self._marker = _any_of(self.markers)  # typed text cannot become these. Any other added token is one token
        self.end_ids = list(dict.fromkeys([self.stop_id, *tokenizer.end_ids]))  # the tokens at which an answer stops

    def reads(self, field: str) -> bool:
        """Whether the template mentions this field of a turn or of a record."""
        return bool(re.search(rf"\b{re.escape(field)}\b", self.source))

    def _as_text(self, value: Any) -> Any:
        """Each marker that is spelt in this JSON value is cut after its first character, to make it ordinary text."""
        if isinstance(value, dict):
            return {self._as_text(name): self._as_text(x) for name, x in value.items()}
        if isinstance(value, list):
            return [self._as_text(x) for x in value]
        if isinstance(value, str) and self._marker.search(value):
            return re.sub(f"(?={self._marker.pattern})(.)", rf"\1{_CUT}", value, flags=re.S)
        return value

    def _render(self, turns: Sequence[Turn], where: str, tools: Any = None, asks: bool = False) -> str:
        messages = [{"role": x.role, "content": x.content, **x.fields} for x in turns]
        given = {"messages": messages, "tools": tools or None, "documents": None, "add_generation_prompt": asks}
        if any("tool_calls" in x.fields for x in turns) and not self.reads("tool_calls"):
            raise UserError(f'{where}: the chat template cannot write tool_calls; put them in "content", or {_FIX}')
        try:
            return sandbox.render(self.source, self.named_tokens | self._as_text(given))
        except (ValueError, RecursionError) as error:
            raise UserError(f"the chat template fails on {where}: {error}; correct that, or {_FIX}") from error

    def _ids(self, text: str) -> list[int]:
        first, *others = text.split(_CUT)
        ids = (encode := self.tokenizer.encode_with_markers)(first)
        for piece in others:  # after a line break, because some tokenizers add a space at the start of a text
            ids += encode("\n" + piece)[len(encode("\n")) :]
        return ids

    def _prompt(self, turns: Sequence[Turn], where: str, tools: Any) -> str:
        """The text after which the model writes the next answer. It must have every turn."""
        if not turns:  # before a greeting. Few templates can write a prompt for that
            return self._render([Turn("assistant", _SLOT)], where, tools).partition(_SLOT)[0]
        text, roles = self._render(turns, where, tools, asks=True), tuple(x.role for x in turns if x.content.strip())
        if roles not in self._kept_roles or not all(x.content.strip() in text for x in turns):
            numbered = [x._replace(content=f"{x.content}{_SLOT}{i}{_SLOT}") for i, x in enumerate(turns)]
            marked = self._render(numbered, where, tools, asks=True)
            for i, turn in enumerate(turns):
                if turn.content.strip() and f"{_SLOT}{i}{_SLOT}" not in marked:
                    problem = f'the chat template drops turn {i + 1}, whose role is "{turn.role}"'
                    raise UserError(f"{where}: {problem}; change its role, move its text to another turn, or {_FIX}")
            self._kept_roles.add(roles)
        return text

    def _answer(self, turns: Sequence[Turn], prompt: str, where: str, tools: Any) -> str:
        """What the model should write after `prompt` for the last of these turns, up to the stop token."""
        *earlier, last = turns
        text = self._render(turns, where, tools)
        if earlier and not text.startswith(prompt):  # an earlier turn is rewritten, so compare only what follows it
            earlier[-1] = earlier[-1]._replace(content=earlier[-1].content + _SLOT)
            prompt = self._render(earlier, where, tools, asks=True).rpartition(_SLOT)[2]
            text = self._render([*earlier, last], where, tools).rpartition(_SLOT)[2]
        answer, stop, _ = text.removeprefix(prompt).partition(self.stop)
        if not (text.startswith(prompt) and stop):
            problem = f"the chat template does not write its own prompt, then the answer, and then {self.stop}"
            raise UserError(f"{where}: {problem}. So the answer in turn {len(turns)} cannot be marked; {_FIX}")
        written, given = answer.replace(_CUT, "").strip(), last.content.strip()
        has_its_words = given in written or all(word in written for word in {*re.findall(r"\w+", given)})
        if not has_its_words or ("tool_calls" in last.fields and written == given):
            problem = f"the chat template drops text or a tool call from the answer in turn {len(turns)}"
            raise UserError(f"{where}: {problem}; take that part out, or {_FIX}")
        return answer + stop

    def prompt(self, turns: Sequence[Turn], tools: Any = None) -> list[int]:
        """The ids after which the model writes the next answer."""
        return self._ids(self._prompt(turns, "these messages", tools)) or [self.stop_id]

    def encode(self, turns: Sequence[Turn], limit: int, where: str, tools: Any = None) -> list[Row]:
        """Each answer that fits in `limit` ids, after the prompt that the model would get for it.

        An answer lengthens the row before it if its prompt begins with that row. Otherwise it gets a new row.
        """
        rows, done = list[Row]([([], [], [])]), 0
        for i, turn in enumerate(turns):
            question_is_scored = i > done and all(x.scored for x in turns[done:i])
            if turn.role != "assistant" or not (turn.scored or question_is_scored):
                continue
            if sum(len(f"{x.content}{x.fields}") for x in turns[: i + 1]) > min(100 * limit, sandbox.MAX_TEXT // 2):
                break
            prompt = self._prompt(turns[:i], where, tools)
            if len(asked := self._ids(prompt)) > limit:
                break
            if len(ids := self._ids(prompt + self._answer(turns[: i + 1], prompt, where, tools))) > limit:
                continue  # a later prompt may have a shorter form of this answer
            if ids[-1] != self.stop_id:
                raise UserError(f"{where}: {self.stop} is not one token after turn {i + 1}; leave the record out")
            before = rows[-1][0]
            if ids[: len(before)] == before:
                _, scored, ends = rows.pop()
            else:  # the earlier turns have been scored already. They end with as many stop tokens as they did before
                stops = [at for at, token in enumerate(asked) if token == self.stop_id][: before.count(self.stop_id)]
                scored, ends = [False] * (max(stops, default=-1) + 1), []
            start = max(len(os.path.commonprefix([asked, ids])), len(scored), 1)  # type: ignore[type-var]
            scored += [question_is_scored] * (start - len(scored)) + [turn.scored] * (len(ids) - start)
            scored[0], done = False, i + 1  # nothing predicts the first token
            rows.append((ids, scored, [*ends, len(ids)] if turn.scored else ends))
        return [(ids[: ends[-1]], scored[: ends[-1]], ends) for ids, scored, ends in rows if ends]

    def store(self) -> None:
        """Adds the template and its stop token to the tokenizer's files, and so to every checkpoint and export."""
        files = self.tokenizer.checkpoint_files() | {CHAT_TEMPLATE: self.source.encode()}
        if not self.is_own and "chat_template" in settings_in(files):  # llama.cpp would prefer it to the file
            files = with_fields(files, SETTINGS, {"chat_template": self.source})
        # Of transformers' settings for sampling, only the token ids are kept, so that its answer is the greedy one
        generation = {name: x for name, x in json.loads(files.pop(GENERATION, b"{}")).items() if "token_id" in name}
        generation |= {"eos_token_id": self.end_ids if len(self.end_ids) > 1 else self.stop_id, "do_sample": False}
        self.tokenizer.files = with_fields(files, GENERATION, generation)
