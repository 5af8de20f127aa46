"""The lines that open a run: what it trains, where, and with which settings."""

import itertools
import re
import shlex
import textwrap
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

import train_gpt2
from dist import Device
from llmpy import flags, machine
from llmpy.architectures import changed_statements, describe_fields, edited_defaults, find_edits
from llmpy.console import first_of, printable, warn
from llmpy.data import Conversations, Files, Inputs, Rows
from llmpy.flags import Settings
from llmpy.tokenizer import ChatTemplate, HFTokenizer, Tokenizer
from train_gpt2 import Config, Model

_FREE_TEXT = ("text_template", "separator", "prompt")
_ONLY_FOR_TRAINING = ("num_iterations", "total_batch_size", "recompute", "log_every", "val_loss_every", "sample_every")


def _peak_source(settings: Settings, device: Device) -> str:
    if settings.peak_tflops:
        return "given for each device by --peak_tflops"
    if machine.published_peak(device, settings):
        return "this card's published dense peak"
    if device.is_cuda:
        return "measured here by a matmul, as this card is not in our table; its published peak would give less MFU"
    return "measured here"


def describe_model(settings: Settings, config: Config) -> str:
    architecture = "" if settings.architecture == "gpt2" else f" ({settings.architecture})"
    return f"{settings.model}{architecture}: {config}{describe_fields(config)}"


def _edits(settings: Settings, config: Config, edited: Collection[str]) -> str:
    """Names the edits to the model and the step, and then every other change to a shipped file."""
    changed = changed_statements(config)
    trainer = Path(train_gpt2.__file__).name
    if "Run" in changed.get(trainer, []):
        warn("the command line uses only `step` of the edited Run; its other methods are in llmpy/run/loop.py")
    others = {file: [name for name in names if name not in edited] for file, names in changed.items()}
    files = "; ".join(f"{', '.join(names)} in {file}" for file, names in others.items() if names)
    if not edited:
        return files
    check = ["python", "-m", "dev.gradcheck"] + (["--trainer", trainer] if trainer != "train_gpt2.py" else [])
    check += ["--architecture", settings.architecture] if settings.architecture != "gpt2" else []
    check += ["--config", settings.config] if settings.config else []
    also = f" Also changed: {files}." if files else ""
    return f"{', '.join(edited)}: run as written.{also} To check the gradients: {shlex.join(check)}"


def _data_and_batch(settings: Settings, train: Rows, val: Rows | None, world: int) -> dict[str, str]:
    T, n = settings.sequence_length, settings.micro_steps(world)
    val_rows = len(settings.validation_rows(val.rows if val else 0))
    if isinstance(train, Conversations):
        size, held_out, taken = f"{train.rows:,} conversations", val.rows if val else 0, val_rows
        shape = f"conversations of up to {T}"
    else:
        size, held_out, taken = f"{train.tokens:,} tokens", val.tokens if val else 0, val_rows * T
        shape = f"x {T}"
    data = f"{settings.data_name}: {size}, {held_out:,} for validation"
    if val and val_rows < val.rows:
        data += (
            f", of which a validation takes {taken:,}, evenly spread"
            if settings.spread
            else f", of which --val_max_steps takes the first {taken:,}"
        )
    batch = f"{settings.batch_size} {shape} tokens x {n} micro-batch{'es' * (n > 1)} on each rank"
    return {"data": data, "batch": batch}


def describe_files(files: Files, scoring: bool = False) -> str:
    groups = {"scored": files.val} if scoring else {"for training": files.train, "for validation": files.val}
    groups["left out"] = sorted(files.left_out, key=lambda path: files.left_out[path], reverse=True)
    return "; ".join(f"{len(x):,} {name}" + (f" ({first_of(x)})" if x else "") for name, x in groups.items())


def describe_data(
    s: Settings, files: Files, inputs: Inputs, tokenizer: Tokenizer, template: ChatTemplate | None
) -> dict[str, str]:
    """What was understood of the files, as lines by their titles."""
    lines, rows = {}, inputs.train or inputs.val
    if rows:
        lines["files"] = describe_files(files, bool(s.inference_only))
    if inputs.train and inputs.val and not files.val:
        lines["files"] += ". The end of the training data is held out for validation"
    if inputs.copies:
        lines["copies"] = f"{inputs.copies:,} records are left out of validation, as they also occur in training"
    if inputs.text and inputs.text.documents > 1 and (s.input_text or s.inference_only):
        joined = "" if s.end_of_text else ", with no token between them"
        lines["text"] = f"{inputs.text.documents:,} documents{joined}"
    if inputs.text and s.text_template:
        lines["template"] = "the loss covers every token; to learn only the last field, add --loss_on answers"
    if isinstance(rows, Conversations) and template:
        origin = "from --text_template" if s.text_template else "the model's own" if template.is_own else "the default"
        share = f"{rows.n_targets:,} of {rows.tokens:,} tokens are scored"
        lines["chats"] = f"{share}, shown below in [[ ]]; the template is {origin}"
        lines["example"] = _example(rows, tokenizer)
    if isinstance(tokenizer, HFTokenizer):
        lines["tokens"] = f"{tokenizer.usable_size:,}, from {tokenizer}"
        if inputs.text and s.end_of_text:
            before, after = (tokenizer.decode(ids) or "nothing" for ids in tokenizer.around_a_document())
            lines["tokens"] += f"; {before} before each document, and {after} after it"
    return lines


def _example(conversations: Conversations, tokenizer: Tokenizer) -> str:
    """The first conversation on one line, with the middle of each long part left out."""
    shown, (ids, mask) = [], replace(conversations, seed=None).batch([0])
    for scored, part in itertools.groupby(zip([False, *mask[0].tolist()], ids[0].tolist()), lambda pair: pair[0]):
        text = b"".join(tokenizer.token_bytes(token) for _, token in part).decode(errors="replace")
        text = re.sub(r"^(.{150}).{50,}(.{150})$", r"\1 ... \2", text, flags=re.S).replace("\n", "\\n")
        shown.append(f"[[{text}]]" if scored else text)
    return printable("".join(shown[:8]) + (" ..." if len(shown) > 8 else ""))


def banner(
    settings: Settings, model: Model, train: Rows | None, val: Rows | None, start: int, peak_flops: float | None
) -> str:
    ranks, config = model.ranks, model.config
    parameters = machine.count_parameters(config)
    link = f" over {'NCCL' if ranks.device.is_cuda else 'gloo'}" if ranks.connected else ""
    if settings.dtype != "float32":
        precision = f"{settings.dtype} with float32 master weights"
    elif ranks.device.capability >= (8, 0) and settings.tensorcores:
        precision = "float32, TF32"
    else:
        precision = "float32"
    lines = {
        "model": f"{describe_model(settings, config)}; {parameters:,} parameters",
        "device": f"{ranks.device.name}, {precision}, {ranks.world} rank{'s' * (ranks.world > 1)}{link}",
        "kernels": str(model.k),
    }
    if train and ranks.device.name == "cpu" and settings.dtype == "float32" and machine.cpu_is_fast_in("bfloat16"):
        lines["speed"] = "this CPU has bf16 instructions, so --dtype bfloat16 should train a large model much faster"
    edited = find_edits(config, model.k).parts
    lines["edited"] = _edits(settings, config, edited)
    if "classifier" in edited:
        fix = "to compare with another run, score the checkpoint with --inference_only 1 under that run's"
        warn(f"every loss, in validation too, is the edited classifier's; {fix}")
    if train:
        lines |= _data_and_batch(settings, train, val, ranks.world)
    if train and settings.optimizer == "muon":
        lr, iteration = settings.learning_rate, sum(machine.muon_flops(config, x) for x in model.store.layouts)
        passes = settings.total_batch_size // ranks.world * machine.flops_per_token(config, settings.sequence_length)
        lines["muon"] = (
            f"updates the blocks' matrices, at a peak rate of {settings.muon_lr_factor * lr:.3g}; "
            f"AdamW updates the rest at {lr:.3g}, which is the lr that each step shows"
        )
        if "muon" not in edited:
            lines["muon"] += f". Orthogonalizing adds {iteration / passes:,.0%} to a step's arithmetic"
            if iteration > 2 * passes:
                fix = "raise --total_batch_size, which does not add to that, or use AdamW"
                warn(f"at so small a batch, Muon's iteration is most of a step's time; {fix}")
    if peak_flops:
        source = _peak_source(settings, ranks.device)
        lines["mfu"] = f"model FLOPs utilization, against {peak_flops / 1e12:.4g} TFLOP/s, {source}"
    if steps := settings.profile_steps:
        lines["profile"] = f"steps {steps[0]} to {steps[-1]}, into {Path(settings.output_dir) / 'trace_rank0.json'}"
    if settings.resume and not settings.inference_only:
        lines["resume"] = f"from step {start}" if start else "no checkpoint, so from the start"
    lines["given"] = _listed(settings, settings.given)
    lines["chosen"] = _listed(settings, _chosen(settings, training=train is not None))
    wrap = partial(textwrap.fill, width=120, subsequent_indent=" " * 9, break_long_words=False, break_on_hyphens=False)
    whole = "kernels", "edited"  # people search and copy these lines
    return "\n".join((str if title in whole else wrap)(f"{title:9}{line}") for title, line in lines.items() if line)


def _chosen(settings: Settings, training: bool) -> set[str]:
    """The settings that apply to this run, and that come from the model, the device, a checkpoint or an edit."""
    names = {name for name, default in flags.DEFAULTS.items() if getattr(settings, name) != default}
    names = (names | edited_defaults().keys()) - settings.given
    names -= {"architecture", "n_layer", "n_head", "n_embd"}  # in "model" already
    applies = {"muon_lr_factor": settings.optimizer == "muon", "offload_dir": settings.offload == "disk"}
    applies |= {"sample_tokens": settings.sample_every + settings.chat > 0}
    applies |= {"cooldown_frac": settings.schedule == "linear"}
    applies |= dict.fromkeys(["batch_size", "sequence_length"], not settings.chat)
    if not training:
        applies |= dict.fromkeys([*flags.GROUPS["Optimizer"], *_ONLY_FOR_TRAINING], False)
    return {name for name in names if applies.get(name, True)}


def _listed(settings: Settings, names: Collection[str]) -> str:
    values = {name: getattr(settings, name) for name in flags.DEFAULTS if name in names}
    return " ".join(f"{name}={repr(x) if name in _FREE_TEXT else flags.spelt(x)}" for name, x in values.items())
