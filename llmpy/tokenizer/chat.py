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
from llmpy.tokenizer.builtin import END_OF_TEXT, Tokenizer
from llmpy.tokenizer.files import CHAT_TEMPLATE, GENERATION, spelling

# For a model that has no template. Each turn ends with end-of-text, which no typed text can produce.
_DEFAULT = """\
{% for message in messages %}{{ message.role + ':\\n' + message.content }}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"""
_SETTINGS = "tokenizer_config.json"
_CUT = "\ufdd0"  # Unicode reserves this character for a program's own use. The text is cut there, and then tokenized
_FIX = f"give the model another template, in a file {CHAT_TEMPLATE}, or use --text_template"


class Turn(NamedTuple):
    role: str
    content: str
    scored: bool = False


def plain_template(tokenizer: Tokenizer, before: str, between: str, after: str) -> str:
    """The template that writes: `before`, the question, `between`, the answer, `after`, and end-of-text."""
    # Most tokenizers join a space to the word that follows it. So a prompt must stop before that space.
    gap = " " if between.endswith(" ") and tokenizer.name != "bytes" else ""
    before, between, after = (json.dumps(x, ensure_ascii=False) for x in (before, between.removesuffix(gap), after))
    return (
        "{% for message in messages %}\n"
        f"{{% if message.role == 'user' %}}{{{{ {before} + message.content + {between} }}}}"
        f"{{% elif message.role == 'assistant' %}}{{{{ '{gap}' if message.content[:1] != ' ' else '' }}}}"
        f"{{{{ message.content + {after} }}}}{{{{ eos_token }}}}"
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
        example = self._render([Turn("user", "Hello"), Turn("assistant", _CUT)], "a question and its answer")
        if not (stop := self._marker.search(example.partition(_CUT)[2])):
            fix = _FIX if self.is_own else "give --tokenizer one that has an end-of-text token"
            raise UserError(f"with {tokenizer}, no special token ends an answer, so it would never stop; {fix}")
        self.stop, self.stop_id = stop[0], self.markers[stop[0]]

    def _load(self, source: str) -> None:
        files = self.tokenizer.files
        self._settings: dict[str, Any] = json.loads(files.get(_SETTINGS, b"{}"))
        own = files.get(CHAT_TEMPLATE, b"").decode("utf-8-sig") or self._settings.get("chat_template")
        if isinstance(own, list):
            own = {entry["name"]: entry["template"] for entry in own}["default"]
        self.is_own = bool(own and not source)
        self.source = own if self.is_own else "{{ bos_token }}" * bool(self.tokenizer.prefix_ids) + (source or _DEFAULT)
        built_in = type(self.tokenizer) is Tokenizer
        self.named_tokens = dict.fromkeys(["bos_token", "eos_token", "unk_token"], END_OF_TEXT) if built_in else {}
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

    def typed_marker(self, turns: Sequence[Turn]) -> str:
        """The first special token that the text of a turn spells, or ""."""
        return next((found[0] for turn in turns if (found := self._marker.search(turn.content))), "")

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
        return [token for piece in text.split(_CUT) for token in self.tokenizer.encode_with_markers(piece)]

    def prompt(self, turns: Sequence[Turn]) -> list[int]:
        """The ids after which the model writes the next answer."""
        return self._ids(self._render(turns, "these messages", asks=True)) or [self.stop_id]

    def _exchange(self, turns: Sequence[Turn], where: str) -> tuple[str, str]:
        """The last turn is an answer. Returns the text before that answer, and the text up to its stop token."""
        text = self._render(turns, where)
        if len(turns) > 1:
            prompt = self._render(turns[:-1], where, asks=True)
        else:  # a greeting. Few templates can write a prompt without any turn
            prompt = self._render([Turn("assistant", _CUT)], where).partition(_CUT)[0]
        end = text.find(self.stop, len(prompt))
        return prompt, text[: end + len(self.stop)] if end >= 0 else ""

    def encode(self, turns: Sequence[Turn], limit: int, where: str) -> tuple[list[int], np.ndarray] | None:
        """The ids up to the end of the last scored answer, and which are scored. None if there are over `limit` ids."""
        *earlier, last = [i for i, turn in enumerate(turns) if turn.scored]
        last_prompt, whole = self._exchange(turns[: last + 1], where)
        if len(ids := self._ids(whole)) > limit:
            return None
        scored = np.zeros(len(ids), bool)
        for prompt, text in [*(self._exchange(turns[: i + 1], where) for i in earlier), (last_prompt, whole)]:
            # An answer starts at the first token that its prompt does not have.
            before = self._ids(prompt)
            first = next((i for i, (a, b) in enumerate(zip(before, ids)) if a != b), len(before))
            if not (text.startswith(prompt) and whole.startswith(text) and text and self.stop_id in ids[first:]):
                raise UserError(
                    f"{where}: the chat template changes the text of a turn when another turn follows, so the answers "
                    f"cannot be marked; leave the record out, or {_FIX}"
                )
            scored[first : ids.index(self.stop_id, first) + 1] = True
        scored[0] = False  # nothing predicts the first token
        return ids, scored

    @property
    def end_ids(self) -> list[int]:
        """The tokens at which an answer stops."""
        return list(dict.fromkeys([self.stop_id, *self.tokenizer.end_ids]))

    def store(self) -> None:
        """Adds the template and its stop token to the tokenizer's files, and so to every checkpoint and export."""
        files = self.tokenizer.checkpoint_files() | {CHAT_TEMPLATE: self.source.encode()}
        ends = {"eos_token_id": self.end_ids if len(self.end_ids) > 1 else self.stop_id}
        documents = {GENERATION: {"do_sample": False} | json.loads(files.get(GENERATION, b"{}")) | ends}
        if "chat_template" in self._settings:  # llama.cpp would prefer it to the file
            documents[_SETTINGS] = {name: x for name, x in self._settings.items() if name != "chat_template"}
        self.tokenizer.files = files | {name: json.dumps(x, indent=2).encode() for name, x in documents.items()}
