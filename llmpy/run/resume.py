"""Resuming: the data must be the same as before, and the user is told what else has changed."""

import math
import os
import re
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from dist import Device, UserError
from llmpy import flags
from llmpy.architectures import edited_defaults
from llmpy.checkpoints import Checkpoint
from llmpy.console import warn
from llmpy.data import PLAIN_TEXT, Conversations, Files, Rows, kind_of
from llmpy.flags import Settings
from llmpy.run.lengths import with_kind_of_data, with_sequence_length
from llmpy.settings import IF_NOT_SAVED, inherited
from llmpy.tokenizer import HFTokenizer, Tokenizer
from train_gpt2 import Config

READING = 4  # the version of the rules that turn files into tokens. Raise it if an accepted file gets other tokens

# The flags that can change a loss, a speed, a peak of memory, or which checkpoints are kept
_REPORTED = [name for group in ("Data", "Step", "Optimizer", "Speed", "Memory") for name in flags.GROUPS[group]]
_REPORTED += ["checkpoint_every", "keep_checkpoints", "keep_best", "val_loss_every", "val_max_steps", "hellaswag"]
_NOT_REPORTED = {"device", "timeout", "offload_dir", "plan_ranks", "plan_measure"}  # "machine" says more than --device
_NOT_REPORTED |= {"tokenizer"}  # a resume cannot change it
_HOW_TEXT_IS_READ = ["encoding", "text_field", "text_template", "separator", "end_of_text"]
_SCHEDULE = ["learning_rate", "warmup_iters", "num_iterations", "learning_rate_decay_frac", "schedule", "cooldown_frac"]


def changes(state: dict[str, Any], settings: Settings, machine: str, validation_changed: bool) -> list[str]:
    """`state` is the checkpoint's state.json."""
    if_not_saved = IF_NOT_SAVED | {"muon_lr_factor": settings.muon_lr_factor}
    step, before, now = state["step"], flags.DEFAULTS | if_not_saved | state["settings"], vars(settings).copy()
    now |= {name: os.path.abspath(now[name]) for name in flags.PATHS if now[name]}
    found = [
        f"--{name} was {_shown(before[name])}, and is now {_shown(now[name])}"
        for name in _REPORTED
        if before[name] != now[name] and name not in _NOT_REPORTED
    ]
    for name in sorted(edited_defaults().keys() - settings.given):
        if (edit := getattr(flags.parse([]), name)) != (kept := getattr(settings, name)):
            found.append(f"the default of {name} is now {edit}, but this run keeps {kept} unless you give --{name}")
    if state.get("machine", machine) != machine:
        found.append(f"it ran on {state['machine']}, and now runs on {machine}")
    if validation_changed:
        best = "; --keep_best starts again, and keeps the best so far" if settings.keep_best else ""
        found.append(f"validation scores other tokens, so its losses cannot be compared with the earlier ones{best}")
    if step >= settings.num_iterations:
        fix = "--epochs" if settings.epochs else f"--num_iterations above {step}"
        found.append(f"no step is left to take; to train on, raise {fix}")
    elif 0 < step <= before["num_iterations"] and any(before[name] != now[name] for name in _SCHEDULE):
        last = replace(settings, **{name: before[name] for name in _SCHEDULE}).for_the_loop.lr(step)
        coming = settings.for_the_loop.lr(step + 1)
        if coming != last:
            found.append(f"the learning rate goes from {last:.2e} to {coming:.2e}, because its schedule has changed")
    return found


def _shown(value: object) -> object:
    return "not set" if value in (None, "") else value


def resumed_flags(asked: Namespace, found: Checkpoint, world: int) -> Namespace:
    """The flags, with the checkpoint's values for those that were not given."""
    if (reading := found.state.get("reading", 1)) > READING:
        raise UserError(f"{found.path} reads data in version {reading}, and {READING} is the newest known; upgrade")
    saved, length = found.state["settings"], asked.sequence_length
    free = Namespace(**vars(asked) | {"given": asked.given - {"sequence_length"}})
    free = with_kind_of_data(inherited(free, saved, str(found.path), world))
    if _read_chats_as_text(free, found.state):  # its rows change anyway, so the user may choose their length
        asked = Namespace(**vars(free) | {"new_length": None if length == saved["sequence_length"] else length})
    else:
        asked = Namespace(**vars(inherited(asked, saved, str(found.path), world)) | {"chats": free.chats})
    asked.spread &= found.state.get("spread", False)
    return asked


def _read_chats_as_text(asked: Namespace | Settings, state: dict[str, Any]) -> bool:
    """Whether an earlier release cut this run's chats into rows of any length, with no template."""
    return asked.chats and asked.loss_on == "all" and state.get("reading", 1) < READING


def with_whole_conversations(
    asked: Namespace, found: Checkpoint, config: Config, tokenizer: Tokenizer, device: Device
) -> Namespace:
    """A run that read its chats as text gets a conversation in each row. It keeps its rows in a step, and its steps."""
    if not _read_chats_as_text(asked, found.state):
        return asked
    rows = asked.total_batch_size // asked.sequence_length
    asked = Namespace(**vars(asked) | {"sequence_length": asked.new_length, "total_batch_size": None})
    asked = with_sequence_length(asked, config, tokenizer, device, 0)
    asked.total_batch_size = rows * asked.sequence_length
    asked.epochs = asked.epochs if "epochs" in asked.given else None
    return asked


def _has_word(path: Path, *words: str) -> bool:
    return not set(re.findall("[a-z]+", path.name.lower())).isdisjoint(words)


def _newly_held_out(s: Settings, files: Files, reading: int) -> list[Path]:
    """The files that an earlier release may have trained on, and that this one does not."""
    held_out = [*files.left_out, *files.val]
    if s.input_val_bin or s.input_val_text:  # only the first release trained on a file that these flags name
        folders = {path.parent for path in files.train}
        held_out = [*files.left_out, *(path for path in files.val if reading == 1 and path.parent in folders)]
    if reading == 3 and any(_has_word(path, "train") for path in files.train):
        return [path for path in held_out if not _has_word(path, "val", "valid", "validation", "dev", "test")]
    return held_out


def _misreading(s: Settings, files: Files, train: Rows, tokenizer: Tokenizer, found: Checkpoint) -> str:
    """Why an earlier release may have got other tokens from the same files, or "".

    A checkpoint has only a fingerprint of the tokens. So without a known cause, no file may be newer than it.
    """
    reading = found.state.get("reading", 1)
    if reading == READING or not (s.input_text or s.input_bin):
        return ""
    if held_out := _newly_held_out(s, files, reading):
        return f"may have trained on files that are now held out or left out, such as {held_out[0]}"
    if _read_chats_as_text(s, found.state):
        return "read chats as plain text, with no template"
    if isinstance(train, Conversations) and train.is_shortened:
        return "left out the conversations that are too long"
    if s.input_text and not s.chats and tokenizer.around_a_document()[1] != tokenizer.suffix_ids:
        return "put no end-of-text token after a document"
    has_records = any(kind_of(path, s.encoding, [[s.text_field]]) != PLAIN_TEXT for path in files.train if s.input_text)
    folder = [Path(s.input_text)] if os.path.isdir(s.input_text) else []  # it changes when a file is taken out
    is_unchanged = max(path.stat().st_mtime for path in files.train + folder) <= _saved_at(found)
    has_new_rules = has_records or files.left_out or (s.input_text and isinstance(tokenizer, HFTokenizer))
    return "misread some of the data" if (has_records and reading < 3) or (is_unchanged and has_new_rules) else ""


def _saved_at(found: Checkpoint) -> float:
    return os.path.getmtime(found.path / "state.json")


def checked_data(s: Settings, files: Files, train: Rows, tokenizer: Tokenizer, found: Checkpoint) -> Checkpoint:
    """Refuses other data than the run had. But a run goes on if an earlier release misread its files."""
    if train.fingerprint == found.state["data"]:
        return found
    before = flags.DEFAULTS | found.state["settings"]
    was = before["input_bin"] or before["input_text"] or "the standard library"
    latest = max(files.train, key=os.path.getmtime)
    changed = [name for name in _HOW_TEXT_IS_READ if getattr(s, name) != before[name]]
    if not (before["input_bin"] or before["input_val_bin"] or before["input_val_text"]):  # its last tenth was held out
        changed += [name for name in ("input_val_bin", "input_val_text") if getattr(s, name)]
    has_the_same_name = Path(was).name == Path(os.path.abspath(s.input_bin or s.input_text)).name
    is_the_same = has_the_same_name and (not changed or _read_chats_as_text(s, found.state))
    if is_the_same and (fault := _misreading(s, files, train, tokenizer, found)):
        is_newer = latest.stat().st_mtime > _saved_at(found)
        doubt = f". {latest} is newer than the checkpoint, so the run also takes any change to it" if is_newer else ""
        warn(
            f"the release that saved {found.path} {fault}. The run goes on with the right reading, so its losses "
            f"cannot be compared with the earlier ones{doubt}"
        )
        health = {"health": found.state["health"] | {"lowest": math.inf}} if "health" in found.state else {}
        return Checkpoint(found.path, found.state | health)  # the rows on which a blow-up is noticed are others now
    hint = f" (the file that changed last is {latest}: if it is not data, move it away)" if files.train[1:] else ""
    raise UserError(
        f"the training data ({s.data_name}) is not what {found.path} was trained on ({was}, as it was "
        f"then); {f'drop --{changed[0]}, which changes it' if changed else f'restore it{hint}'}, or start a new run "
        f"from these weights with --model {found.path} and another --output_dir"
    )
