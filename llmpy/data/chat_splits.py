"""For --loss_on answers: which conversations a run trains on, and which it validates on or scores."""

import re
from dataclasses import replace

from dist import UserError
from llmpy.console import printable, warn
from llmpy.data.conversations import Conversations, Tokenized, tokenize_conversations
from llmpy.data.documents import READING_VERSION, ChatReading, template_parts
from llmpy.data.files import Files
from llmpy.data.splits import Inputs, choose_files, describe_use, require_fit
from llmpy.flags import Settings
from llmpy.tokenizer import ChatTemplate, Tokenizer, plain_template
from train_gpt2 import Config

_MAX_HELD_OUT = 1 << 14  # conversations


def chat_template(settings: Settings, tokenizer: Tokenizer) -> ChatTemplate:
    """--text_template becomes a chat template too, so that the model is later asked in the form that it has learned."""
    if not settings.text_template:
        return ChatTemplate(tokenizer)
    fields, literals = template_parts(settings.text_template)
    before_question = literals[0] if len(fields) > 1 else ""
    return ChatTemplate(tokenizer, plain_template(tokenizer, before_question, *literals[-2:]))


def _tokenized(s: Settings, files: Files, template: ChatTemplate, config: Config, version: int) -> dict[str, Tokenized]:
    """By the name of the data: first the data to train on, if any, and then the data to validate on or to score."""
    require_fit(template.tokenizer, config.V)
    reading = ChatReading(s.encoding, s.text_field, s.text_template, version=version)
    found = {}
    if files.train and not (s.inference_only and files.val):
        found[s.data_name] = tokenize_conversations(files.train, reading, template, config.maxT)
    if files.val:
        name = f"--input_val_text {s.input_val_text}" if s.input_val_text else f"the validation split of {s.input_text}"
        found[name] = tokenize_conversations(files.val, replace(reading, requires_fields=False), template, config.maxT)
    return found


def longest_conversation(settings: Settings, template: ChatTemplate, config: Config) -> int:
    """The sequence length that every conversation fits, apart from those that are too long for the model."""
    found = _tokenized(settings, choose_files(settings), template, config, READING_VERSION)
    return max([1, *(source.longest for source in found.values())])


def _fitting(name: str, source: Tokenized, T: int) -> Conversations:
    """The conversations that fit sequences of T tokens. Warns of those that are left out."""
    found = Conversations.fitting(source, T)
    for note in source.notes.values():
        warn(note)
    of_all, problems = f"of the {source.records:,} conversations in {name}", []
    if source.without_answer:
        problems.append(f"left out, with no answer to score: {source.without_answer:,} {of_all}")
    if too_long := source.records - source.without_answer - found.rows:
        limit, fix = f"the model's context of {source.context}", "split them to keep them"
        if source.longest > T:
            limit, fix = f"sequences of {T}", f"raise --sequence_length to {source.longest} to keep more"
        problems.append(f"left out, as too long for {limit}: {too_long:,} {of_all}; {fix}")
    if not found.rows:
        raise UserError(". ".join(problems) or f"{name} is empty; give a file with conversations in it")
    for problem in problems:
        warn(problem)
    return found


def _example(conversations: Conversations, tokenizer: Tokenizer) -> str:
    """The first conversation on one line, with the middle of each long part left out."""
    shown = []
    for scored, ids in conversations.runs(0):
        text = b"".join(map(tokenizer.token_bytes, ids)).decode(errors="replace")
        text = re.sub(r"^(.{150}).{50,}(.{150})$", r"\1 ... \2", text, flags=re.S).replace("\n", "\\n")
        shown.append(f"[[{text}]]" if scored else text)
    return printable("".join(shown[:8]) + " ..." * (len(shown) > 8))


def open_conversations(
    s: Settings, template: ChatTemplate, config: Config, reading: int = READING_VERSION, filtering: bool = True
) -> Inputs:
    files = choose_files(s, reading, filtering)
    sources = _tokenized(s, files, template, config, reading)
    if not sources:
        return Inputs(None, None, files, {}, None, reading)
    first, *others = (_fitting(name, source, s.sequence_length) for name, source in sources.items())
    origin = "from --text_template" if s.text_template else "the model's own" if template.is_own else "the default"
    if s.text_template and len(asked := template_parts(s.text_template)[0][:-1]) > 1:
        origin += f". In a chat, the user's text replaces everything from {{{asked[0]}}} to {{{asked[-1]}}}"
    share = f"{first.n_targets:,} of {first.tokens:,} tokens are scored"
    notes = {"files": describe_use(s, files), "chats": f"{share}, shown below in [[ ]]; the template is {origin}"}
    notes["example"] = _example(first, template.tokenizer)
    if s.inference_only:
        return Inputs(None, first, files, notes, None, reading)

    val = others[0] if others else None
    train = replace(first, seed=s.shuffle_seed)
    if not val and (held := min(first.rows // 10, _MAX_HELD_OUT)):
        train, val = replace(train, rows=first.rows - held), replace(first, first=first.rows - held, rows=held)
        notes["files"] += ". The last conversations are held out for validation"
    if train.rows < (wanted := s.total_batch_size // s.sequence_length):
        raise UserError(
            f"{s.data_name} is too short: it has {train.rows} conversations to train on, and one batch takes {wanted}; "
            "give more data, or lower --batch_size or --total_batch_size"
        )
    return Inputs(train, val, files, notes, None, reading)
