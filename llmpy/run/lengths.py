"""The settings that follow the data: whether it is chats, the length of a sequence, and the length of the run."""

import math
import sysconfig
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from dist import Device, UserError
from llmpy import data
from llmpy.console import muted
from llmpy.data import Files, Reading, Rows
from llmpy.flags import Settings
from llmpy.settings import settle
from llmpy.tokenizer import ChatTemplate, Tokenizer, plain_template
from train_gpt2 import Config

_LONGEST_SCORED = 2048


def files_of(s: Settings | Namespace) -> Files:
    train = ("--input_bin", s.input_bin) if s.input_bin else ("--input_text", s.input_text)
    val = ("--input_val_bin", s.input_val_bin) if s.input_val_bin else ("--input_val_text", s.input_val_text)
    files = data.choose_files(train, val, s.output_dir, scoring=bool(s.inference_only))
    if not (files.train or s.inference_only):
        files.train = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        if not files.train:
            raise UserError("this Python came without the source of its standard library; give --input_text a file")
    return files


def with_kind_of_data(asked: Namespace) -> Namespace:
    chats = asked.loss_on == "answers"
    if not chats and (asked.input_text or asked.input_val_text):
        with suppress(UserError):  # a bad file is reported when the data is opened, and a plan needs no data
            files = files_of(asked)
            chats = data.holds_chats(files.train or files.val, Reading(asked))
    return Namespace(**vars(asked) | {"chats": chats})


def chat_template(settings: Settings, tokenizer: Tokenizer) -> ChatTemplate:
    """--text_template becomes a chat template too, so that the model is later asked in the form that it has learned."""
    if not settings.text_template:
        return ChatTemplate(tokenizer)
    literals = Reading(settings).literals
    return ChatTemplate(tokenizer, plain_template(tokenizer, literals[0] if len(literals) > 2 else "", *literals[-2:]))


def with_sequence_length(
    asked: Namespace, config: Config, tokenizer: Tokenizer, device: Device, trained: int
) -> Namespace:
    """Chats get the length of the longest conversation. A score gets the length that the model was `trained` at."""
    has_data = asked.input_text or asked.input_val_text or asked.input_bin or asked.input_val_bin
    if asked.sequence_length or not has_data:
        return asked
    if not asked.chats:
        T = min(trained, _LONGEST_SCORED) if asked.inference_only else 0
        return Namespace(**vars(asked) | {"sequence_length": T or None})
    longest_possible = Namespace(**vars(asked) | {"total_batch_size": None, "sequence_length": config.maxT})
    draft = settle(longest_possible, config, device, 1)
    with muted(True):  # the run opens the data again, and warns then
        train, val, *_ = data.open_conversations(draft, files_of(draft), chat_template(draft, tokenizer), config)
    T = max(int(rows.index[:, 1].max()) - 1 for rows in (train, val) if isinstance(rows, data.Conversations))
    if (asked.total_batch_size or T) % T:  # a batch is a whole number of sequences, and is usually a power of two
        T = min(2 ** math.ceil(math.log2(T)), config.maxT)
    return Namespace(**vars(asked) | {"sequence_length": T})


def steps_for_epochs(settings: Settings, train: Rows, step: int, position: int) -> int:
    """The run's last step, if `position` rows have been used after `step` steps."""
    rows_left = round((settings.epochs or 0) * train.rows, 6) - position  # as a float, 1.1 * 100 is above 110
    return step + max(math.ceil(rows_left * settings.sequence_length / settings.total_batch_size), 0)


def describe_passes(settings: Settings, train: Rows, step: int, position: int) -> str:
    if settings.overfit_single_batch:
        return "no passes over the training data: every step takes its first batch"
    last = max(settings.num_iterations, step)
    passes = (position + (last - step) * settings.total_batch_size // settings.sequence_length) / train.rows
    return f"{passes:{',.2f' if passes >= 0.1 else '.2g'}} passes over the training data, by step {last:,}"
