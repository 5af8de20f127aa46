"""Chat templates: from the turns of a conversation to token ids, and to the mask that marks the answers.

A template is a Jinja program that comes with a model. We run it as transformers does, in jinja2's sandbox.
"""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from dist import UserError
from llmpy.tokenizer.builtin import Tokenizer
from llmpy.tokenizer.files import CHAT_TEMPLATE, GENERATION, GPT2_SPECIAL, spelling

# For a model that has no template. Each turn ends with end-of-text, which no typed text can produce.
_DEFAULT = """\
{% for message in messages %}{{ message.role + ':\\n' + message.content }}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"""
_SETTINGS = "tokenizer_config.json"
# Unicode reserves these two characters for a program's own use.
_CUT = "\ufdd0"  # the text is cut there, and each piece is tokenized by itself
_SLOT = "\ufdd1"  # stands for a turn's content, to show where a template puts it
_FIX = f"give the model another template, in a file {CHAT_TEMPLATE}, or use --text_template"


class Turn(NamedTuple):
    role: str
    content: str
    scored: bool = False


def _shared_length(a: list[int], b: list[int]) -> int:
    """How many ids the two lists have in common at their start."""
    return next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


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


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


class ChatTemplate:
    """Uses `source` if it is given, else the tokenizer's own template, and else the default."""

    def __init__(self, tokenizer: Tokenizer, source: str = "") -> None:
        tokenizer.require_usable()
        self.tokenizer = tokenizer
        try:
            self._load(source)
        except Exception as error:  # a model's files may hold anything
            raise UserError(f"cannot read the chat template of {tokenizer} ({error}); {_FIX}") from error
        self.markers = tokenizer.markers(self.source)
        self._marker = re.compile("|".join(map(re.escape, sorted(self.markers, key=len, reverse=True))) or "(?!)")
        example = self._render([Turn("user", _SLOT), Turn("assistant", _SLOT)], "a question and its answer")
        before_answer, _, after_answer = example.rpartition(_SLOT)
        stop = self._marker.search(after_answer)
        if not stop or self.markers[stop[0]] not in self._ids("A" + after_answer):
            fix = _FIX if self.is_own else "give --tokenizer one that has an end-of-text token"
            raise UserError(f"with {tokenizer}, no special token ends an answer, so it would never stop; {fix}")
        self.stop, self.stop_id = stop[0], self.markers[stop[0]]
        between = before_answer.rpartition(_SLOT)[2]
        self._text_marker = between if between.strip() and not self._marker.search(between) else ""

    def _load(self, source: str) -> None:
        files = self.tokenizer.files
        self._settings: dict[str, Any] = json.loads(files.get(_SETTINGS, b"{}"))
        own = files.get(CHAT_TEMPLATE, b"").decode("utf-8-sig") or self._settings.get("chat_template")
        if isinstance(own, list):
            own = {entry["name"]: entry["template"] for entry in own}["default"]
        self.is_own = bool(own and not source)
        self.source = own if self.is_own else "{{ bos_token }}" * bool(self.tokenizer.prefix_ids) + (source or _DEFAULT)
        built_in = type(self.tokenizer) is Tokenizer
        self.named_tokens = dict(GPT2_SPECIAL) if built_in else {}
        self.named_tokens |= {
            name: spelling(x)
            for name, x in self._settings.items()
            if name.endswith("_token") and type(x) in (str, dict)
        }
        sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        sandbox.add_extension("jinja2.ext.loopcontrols")
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        sandbox.globals |= {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
        # {% generation %} is a tag of transformers' own. It marks an answer, and does not change the text.
        text = re.sub(r"({%[-+]?\s*)generation\b", r"\1if true", self.source)
        self._compiled = sandbox.from_string(re.sub(r"({%[-+]?\s*)endgeneration\b", r"\1endif", text))

    def problem_in(self, turns: Sequence[Turn]) -> str:
        """Says what is odd about the text of these turns, or returns ""."""
        for turn in turns:
            if found := self._marker.search(turn.content):
                return f"holds {found[0]}, which is read as ordinary text"
            if self._text_marker and self._text_marker in turn.content:
                return f"holds {self._text_marker!r}, which this template also writes before an answer"
            if turn.scored and not turn.content.strip():
                return 'has an empty answer, which teaches the model to say nothing; remove it, or give it "weight": 0'
        return ""

    def _render(self, turns: Sequence[Turn], where: str, asks: bool = False) -> str:
        """A special token that a turn spells is cut after its first character, so that it becomes ordinary text."""
        starts = f"(?={self._marker.pattern})(.)"
        messages = [{"role": x.role, "content": re.sub(starts, rf"\1{_CUT}", x.content, flags=re.S)} for x in turns]
        given = {"messages": messages, "add_generation_prompt": asks, "tools": None, "documents": None}
        try:
            return self._compiled.render(self.named_tokens | given)
        except Exception as error:  # whatever a template can raise
            raise UserError(f"the chat template fails on {where}: {error}; correct that, or {_FIX}") from error

    def _ids(self, text: str) -> list[int]:
        first, *others = text.split(_CUT)
        ids = (encode := self.tokenizer.encode_with_markers)(first)
        for piece in others:  # after a line break, because some tokenizers add a space at the start of a text
            ids += encode("\n" + piece)[len(encode("\n")) :]
        return ids

    def prompt(self, turns: Sequence[Turn]) -> list[int]:
        """The ids after which the model writes the next answer."""
        return self._ids(self._render(turns, "these messages", asks=True)) or [self.stop_id]

    def _exchange(self, turns: Sequence[Turn], where: str) -> tuple[str, str]:
        """The last turn is an answer. Returns the text before that answer, and the text up to its stop token."""
        text = self._render(turns, where)
        if len(turns) > 1:
            prompt = self._render(turns[:-1], where, asks=True)
        else:  # a greeting. Few templates can write a prompt without any turn
            prompt = self._render([Turn("assistant", _SLOT)], where).partition(_SLOT)[0]
        end = text.find(self.stop, len(prompt))
        return prompt, text[: end + len(self.stop)] if end >= 0 else ""

    def encode(self, turns: Sequence[Turn], limit: int, where: str) -> tuple[list[int], np.ndarray] | None:
        """The ids up to the end of the last scored answer, and which are scored. None if there are over `limit` ids."""
        answers = [i for i, turn in enumerate(turns) if turn.scored]
        ids, scored = list[int](), np.zeros(0, bool)
        for i in reversed(answers):
            prompt, text = self._exchange(turns[: i + 1], where)
            so_far = self._ids(text)
            if i == answers[-1]:
                ids, scored = so_far, np.zeros(len(so_far), bool)
            if len(ids) > limit:
                return None
            if not (text.startswith(prompt) and so_far[-1:] == [self.stop_id] and ids[: len(so_far)] == so_far):
                raise UserError(
                    f"{where}: the chat template changes a turn when another turn follows, so the answers cannot be "
                    f"marked; leave the record out, or {_FIX}"
                )
            scored[_shared_length(self._ids(prompt), so_far) : len(so_far)] = True  # what the prompt does not have
        scored[0] = False  # nothing predicts the first token
        return ids, scored

    @property
    def end_ids(self) -> list[int]:
        """The tokens at which an answer stops."""
        return list(dict.fromkeys([self.stop_id, *self.tokenizer.end_ids]))

    def store(self) -> None:
        """Adds the template and its stop token to the tokenizer's files, and so to every checkpoint and export."""
        files = self.tokenizer.checkpoint_files() | {CHAT_TEMPLATE: self.source.encode()}
        # Of transformers' settings for sampling, only the token ids are kept, so that its answer is the greedy one
        generation = {name: x for name, x in json.loads(files.get(GENERATION, b"{}")).items() if "token_id" in name}
        ends = self.end_ids if len(self.end_ids) > 1 else self.stop_id
        documents = {GENERATION: generation | {"eos_token_id": ends, "do_sample": False}}
        if "chat_template" in self._settings:  # llama.cpp would prefer it to the file
            documents[_SETTINGS] = {name: x for name, x in self._settings.items() if name != "chat_template"}
        self.tokenizer.files = files | {name: json.dumps(x, indent=2).encode() for name, x in documents.items()}
