"""Talking to a model: one answer, and a conversation in the terminal."""

import sys
from collections.abc import Callable
from typing import Any

from dist import UserError
from llmpy import console
from llmpy.console import warn
from llmpy.inference.sampling import next_tokens, whole_characters
from llmpy.tokenizer import ChatTemplate, Tokenizer, Turn
from train_gpt2 import Model


def template_for_chat(tokenizer: Tokenizer, V: int) -> ChatTemplate:
    tokenizer.require_fit(V)
    if not (template := ChatTemplate(tokenizer)).is_own:
        warn("this model has no chat template, so it may not answer well; train it on chats first")
    return template


def _prompts(template: ChatTemplate, turns: list[Turn], window: int) -> list[list[int]]:
    """The ids of the last question, with less and less of the history before it. The system message always stays."""
    system = turns[:1] if turns[0].role == "system" else []
    starts = [len(system)] + [i for i, turn in enumerate(turns) if turn.role == "user" and i > len(system)]
    prompts = [template.prompt(system + turns[starts.pop() :])]
    while starts and len(longer := template.prompt(system + turns[starts.pop() :])) <= window:
        prompts.insert(0, longer)
    return prompts


def answer(
    model: Model,
    template: ChatTemplate,
    turns: list[Turn],
    count: int,
    window: int,
    sampling: dict[str, Any],
    show: Callable[[str], None] = lambda text: None,
) -> str:
    """The next answer, of at most `count` tokens. `show` receives each new piece of its text, and then a line break.

    Whenever the history and the answer so far fill the window, the oldest question is dropped with its answer.
    """
    tokenizer, prompts = template.tokenizer, _prompts(template, turns, window)
    if len(prompts[0]) > window:
        warn(f"the model sees only the last {window} of the {len(prompts[0])} tokens of this question")
    tokens: list[int] = []
    text, ended = "", False

    def take(token: int) -> bool:
        nonlocal text, ended
        if not (ended := token in template.end_ids or console.stdout_pipe_is_closed()):
            tokens.append(token)
            longer = whole_characters(tokenizer, [x for x in tokens if x not in template.markers.values()])
            show(longer[len(text) :])
            text = longer
        return ended

    sampling = sampling | {"seed": (sampling["seed"] + len(turns) - 1) % 2**32}  # new random numbers for each turn
    vocab = min(model.config.V, tokenizer.size)
    for prompt in prompts:
        room = count if prompt is prompts[-1] else min(count, window + 1 - len(prompt))
        next_tokens(model, prompt + tokens, room - len(tokens), window=window, vocab=vocab, ends_it=take, **sampling)
        if ended or len(tokens) == count:
            break
    show("\n")
    if not ended:
        warn(f"the answer is cut off after {count} tokens; for more, raise --sample_tokens, or `count` in Python")
    return text


def converse(
    model: Model, template: ChatTemplate, system: str, count: int, window: int, sampling: dict[str, Any]
) -> None:
    """Answers each line of the standard input. Only the answers go to the standard output."""
    turns = [Turn("system", system)] if system else []

    def show(text: str) -> None:
        print(console.printable(text), end="", flush=True)

    while not console.stdout_pipe_is_closed():
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError as error:
            raise UserError(f"the input is not {error.encoding} text; convert it, or set PYTHONIOENCODING") from error
        if not line:
            break
        if question := line.lstrip("\ufeff").strip():
            turns.append(Turn("user", question))
            turns.append(Turn("assistant", answer(model, template, turns, count, window, sampling, show)))
    if sys.stdin.isatty():
        print(file=sys.stderr)  # ends the line of the last "> "
