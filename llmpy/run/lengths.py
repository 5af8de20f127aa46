"""The two lengths that may follow the data: that of a sequence, and that of the run."""

import math
from argparse import Namespace

from dist import Device
from llmpy import data
from llmpy.data import Rows
from llmpy.flags import Settings
from llmpy.settings import settle
from llmpy.tokenizer import Tokenizer
from train_gpt2 import Config


def with_sequence_length(asked: Namespace, config: Config, tokenizer: Tokenizer, device: Device) -> Namespace:
    """For --loss_on answers, the default is enough for the longest conversation. That does not depend on the ranks."""
    if asked.loss_on != "answers" or asked.sequence_length or not (asked.input_text or asked.input_val_text):
        return asked
    draft = settle(Namespace(**vars(asked) | {"total_batch_size": None}), config, device, 1)
    T = data.longest_conversation(draft, data.chat_template(draft, tokenizer), config)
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
