"""Everything between the flags and the model: opens the data, and refuses a run that would mislead its user."""

import math
import os
import sysconfig
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dist import Ranks, UserError
from llmpy import data, flags, inference
from llmpy.architectures import find_edits
from llmpy.checkpoints import OWN_BATCHES, Checkpoint
from llmpy.console import first_of, warn
from llmpy.data import PLAIN_TEXT, Conversations, Files, Inputs, Reading, kind_of
from llmpy.flags import Settings, flags_from
from llmpy.formats import check_savable
from llmpy.run.model import Origin
from llmpy.settings import check_flags, sequence_length
from llmpy.tokenizer import ChatTemplate, HFTokenizer, Tokenizer, plain_template

_MAY_DIFFER = ["model", "architecture", "tokenizer", "kernels", "device", "offload_dir", "output_dir"]  # as paths may


def _files(s: Settings) -> Files:
    train = ("--input_bin", s.input_bin) if s.input_bin else ("--input_text", s.input_text)
    val = ("--input_val_bin", s.input_val_bin) if s.input_val_bin else ("--input_val_text", s.input_val_text)
    files = data.choose_files(train, val, s.output_dir, scoring=bool(s.inference_only))
    if not (files.train or s.inference_only):
        files.train = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        if not files.train:
            raise UserError("this Python came without the source of its standard library; give --input_text a file")
    return files


def complete(asked: Settings, resumed: Checkpoint | None = None, world: int = 1) -> Settings:
    """The flags, with those that a resumed run keeps, and with whether the data is chats."""
    s = inherited(asked, resumed, world) if resumed else asked
    chats, reading = s.loss_on == "answers", Reading(s)
    if not chats and (s.input_text or s.input_val_text):
        with suppress(UserError):  # a bad file is reported when the data is opened, and a plan needs no data
            files = _files(s)
            chats = data.holds_chats(files.train or files.val, reading)
    if resumed and chats and s.loss_on == "all" and resumed.state["reading"] < 4:  # its rows were not chats
        s = replace(s, **dict.fromkeys(["sequence_length", "total_batch_size", "epochs"]))  # type: ignore[arg-type]
    s = replace(s, chats=chats, loss_on=s.loss_on or ("answers" if chats else "all"))
    check_flags(s)
    return s


def open_data(s: Settings, origin: Origin) -> tuple[Settings, Inputs]:
    """Also returns the flags, with the tokenizer and the sequence length that suit this data."""
    config, tokenizer, files = origin.config, origin.tokenizer, _files(s)
    for reason in dict.fromkeys(files.left_out.values()):
        paths = [path for path in files.left_out if files.left_out[path] == reason]
        warn(f"left out, because it is {reason}: {first_of(paths)}")
    template, T = None, sequence_length(s, config)
    if s.chats and not s.chat:
        # --text_template becomes a chat template too, so that the model is later asked in the form that it has learned
        *before, between, after = Reading(s).literals if s.text_template else ["", ""]
        source = plain_template(tokenizer, "".join(before[:1]), between, after) if s.text_template else ""
        inputs = data.open_conversations(s, files, template := ChatTemplate(tokenizer, source, s.today), config)
        lengths = [int(x.index[:, 1].max()) - 1 for x in (inputs.train, inputs.val) if isinstance(x, Conversations)]
        T = s.sequence_length or max(lengths, default=T)
        if not s.sequence_length and (s.total_batch_size or T) % T:  # a batch is usually a power of two
            T = min(2 ** math.ceil(math.log2(T)), config.maxT)
        if not s.inference_only:
            template.store()
    else:
        if s.inference_only and files.val and origin.window and not s.sequence_length:
            T = min(origin.window, 2048)
        inputs = data.open_tokens(replace(s, sequence_length=T), files, tokenizer, config.V)
        template = inference.template_for_chat(tokenizer, config.V) if s.chat else None
    if inputs.train and s.shuffle and not s.overfit_single_batch:
        inputs.train.seed = s.seed
    if inputs.text and inputs.text.documents > 1 and s.end_of_text and not any(tokenizer.around_a_document()):
        warn(f"{tokenizer} has no end-of-text token, so each document runs straight into the next")
    hellaswag = s.hellaswag and inference.read_hellaswag(Path(s.hellaswag), s.encoding, tokenizer, config)
    s = replace(s, sequence_length=T, tokenizer=s.tokenizer or tokenizer.name)
    return s, inputs._replace(template=template, hellaswag=hellaswag or None)


def check(s: Settings, origin: Origin, inputs: Inputs, ranks: Ranks) -> Settings:
    """Returns the settings, without any validation or samples that the run cannot have. Every rank must call it."""
    train, val, files = inputs.train, inputs.val, inputs.files
    if train and train.rows < (wanted := s.total_batch_size // s.sequence_length):
        rows = train.unit if isinstance(train, Conversations) else f"sequences of {s.sequence_length}"
        fix = "give more data, or lower --batch_size, --sequence_length or --total_batch_size"
        raise UserError(f"{s.data_name} is too short: it has {train.rows} {rows}, and one batch takes {wanted}; {fix}")
    if train and s.output_dir:
        check_savable(origin.config)
    if train and "keep_best" in s.given and s.keep_best and not (val and s.val_loss_every):
        fix = "give --input_val_bin, --input_val_text or a longer --input_text, with --val_loss_every above 0"
        raise UserError(f"--keep_best 1 needs a validation loss; {fix}")
    if inputs.copies and not val:
        warn("no validation: the held-out records all occur in training; remove the repeats, or give --input_val_text")
    elif not (val or inputs.hellaswag) and (files.val or ("val_loss_every" in s.given and s.val_loss_every)):
        warn("no validation; give a longer --input_text, or at least one sequence to validate on")
    if s.input_bin and (both := [x for x in files.val if len(files.train) == 1 and x.samefile(files.train[0])]):
        warn(f"{both[0]} is trained on, so its validation loss says nothing about new text")
    if s.inference_only:
        _warn_of_a_misleading_score(s, origin, files)
    can_sample = all(ranks.collect(s.sample_every and _can_sample(s, origin)))  # a node may lack the tokenizer
    s = replace(s, sample_every=s.sample_every if can_sample else 0)
    s = replace(s, val_loss_every=s.val_loss_every if val or inputs.hellaswag else 0)

    ours = {f"--{name}": getattr(s, name) for name in flags.DEFAULTS if name not in _MAY_DIFFER + flags.DATA_PATHS}
    ours |= {"model shape": repr(origin.config), "having an --output_dir": bool(s.output_dir)}
    ours |= {"training data": train and train.fingerprint, "validation data": val and val.fingerprint}
    ours |= {"--hellaswag": inputs.hellaswag and inputs.hellaswag.labels, "code": find_edits(origin.config).parts}
    for rank, theirs in enumerate(everyone := ranks.collect(ours)):
        if different := [name for name in ours if theirs[name] != everyone[0][name]]:
            raise UserError(f"ranks 0 and {rank} differ in {different[0]}; give every node the same flags and files")
    return s


def _warn_of_a_misleading_score(s: Settings, origin: Origin, files: Files) -> None:
    if not origin.source:
        return warn(f"{s.model} is an untrained model; to use a run's, give its folder to --model")
    before = flags.DEFAULTS | origin.source.settings
    if before["loss_on"] == "answers" and not (s.chats or s.chat):
        warn("this model has learned a chat template, which is not applied; use --chat 1, or add --loss_on answers")
    if (s.input_val_bin or s.input_val_text) and (s.input_bin or s.input_text):
        warn(f"only --input_val_{'bin' if s.input_val_bin else 'text'} is scored; drop it to score {s.data_name}")
    if files.val and origin.window < s.sequence_length:
        warn(f"the model was trained on sequences of {origin.window}, so longer ones will score it worse")
    with suppress(UserError):  # the run's files may be gone
        flag = "input_bin" if before["input_bin"] else "input_text"
        seen = data.choose_files((flag, before[flag] if files.val else ""), ("", "")).train
        if both := sorted({path.resolve() for path in seen} & {path.resolve() for path in files.val}):
            warn(f"the model was trained on {first_of(both)}, so this score is not a validation loss")


def _can_sample(s: Settings, origin: Origin) -> bool:
    """Without a tokenizer, the run skips its samples, unless a flag asks for them. Shards need no network."""
    try:
        origin.tokenizer.encode(s.prompt)
    except UserError as error:
        if s.given & {"sample_every", "prompt", "inference_only", "num_samples"} and not origin.resumed:
            raise
        warn(f"no sample will be written: {error}", every_rank=True)
        return False
    inference.check_sampling(origin.tokenizer, s.prompt, origin.config.V, origin.window_after(s), bool(s.stop_at_end))
    if "\\n" in s.prompt and "\n" not in s.prompt:
        warn("the \\n in --prompt is a backslash and an n; for a line break, write $'one\\ntwo' in the shell")
    return True


# ---------------------------------------------------------------------------------------------------------------------
# Resuming: the flags that are kept, the check that the data is the same, and what else has changed

READING = 5  # the version of the rules that turn files into tokens. Raise it if an accepted file gets other tokens

# --architecture is never inherited, because a checkpoint must not be able to choose code to run
_INHERITED = {*flags_from("model", "beta2"), *flags_from("checkpoint_every", "tensorboard")} - {"architecture"}
_INHERITED |= {"val_loss_every", "val_max_steps", "hellaswag", "sample_every"}
_FIXED = ["model", *flags_from("n_layer", "seed"), *flags_from("tokenizer", "overfit_single_batch")]
_FIXED += ["sequence_length", "loss_on", "optimizer", "lora"]
# Giving one flag of such a pair replaces the other
_PAIRS = [{"input_bin", "input_text"}, {"input_val_bin", "input_val_text"}, {"text_field", "text_template"}]
_PAIRS += [{"num_iterations", "epochs"}]


def inherited(asked: Settings, found: Checkpoint, world: int) -> Settings:
    """A flag that was not given keeps its saved value, except the flags for speed and memory."""
    saved, state = found.settings, found.state
    if state["reading"] > READING:
        raise UserError(f"{found.path} reads its data by the rules of a newer llm.py; upgrade")
    for name in [name for name in _FIXED if name in asked.given and getattr(asked, name) != saved[name]]:
        fix = f"drop the flag to resume, or start from its weights, with --model {found.path} and another --output_dir"
        raise UserError(f"--{name} is {getattr(asked, name)}, and {found.path} was trained with {saved[name]}; {fix}")
    kept = _INHERITED - asked.given.union(*(pair for pair in _PAIRS if pair & asked.given))
    kept -= {"learning_rate_decay_frac"} if asked.schedule not in (None, saved["schedule"]) else set()
    s = replace(asked, **{name: saved[name] for name in kept}, step=state["step"], position=state["position"])
    rows = s.total_batch_size // (s.sequence_length * world)  # the global batch stays, whatever the number of ranks
    B = asked.batch_size or max(B for B in range(1, s.batch_size + 1) if rows % B == 0)
    return replace(s, batch_size=B, spread=s.spread and state["spread"], today=state.get("today", s.today))


def has_same_data(s: Settings, inputs: Inputs, tokenizer: Tokenizer, found: Checkpoint) -> bool:
    """Refuses other data than the run had. But if an earlier release misread the files, the run goes on."""
    if not inputs.train or inputs.train.fingerprint == found.state["data"]:
        return True
    if found.state["data"] == OWN_BATCHES:
        raise UserError(f"{found.path} is from llmpy.save, and has no record of its data; give it to --model instead")
    before, reading, files, path = found.settings, found.state["reading"], inputs.files, s.input_bin or s.input_text
    was = before["input_bin"] or before["input_text"] or "the standard library"
    changed = [x for x in flags_from("encoding", "end_of_text") if getattr(s, x) != before[x]]
    changed += [x for x in ("input_val_bin", "input_val_text") if getattr(s, x) and not before[x]]
    latest = max([*files.train, *([Path(path)] if os.path.isdir(path) else [])], key=os.path.getmtime)
    # A checkpoint has only a fingerprint of its tokens. So unless the new rules surely differ, no file may be newer
    has_records = any(kind_of(x, s.encoding, [[s.text_field]]) != PLAIN_TEXT for x in files.train if s.input_text)
    may_differ = has_records or files.left_out or files.val or (s.input_text and isinstance(tokenizer, HFTokenizer))
    is_unchanged = os.path.getmtime(latest) <= os.path.getmtime(found.path / "state.json")
    is_misread = not changed and ((has_records and reading < 3) or (may_differ and is_unchanged))
    has_the_same_name = Path(was).name == Path(path).absolute().name
    were_not_chats = s.chats and s.loss_on == "all" and reading < 4
    if reading < (READING if s.chats else 4) and has_the_same_name and (is_misread or were_not_chats):
        result = "The run goes on with the right reading, so its losses cannot be compared with the earlier ones"
        warn(f"the release that saved {found.path} read these files by other rules. {result}")
        return False
    fix = f"drop --{changed[0]}, which changes it" if changed else f"restore it ({latest} changed last)"
    raise UserError(
        f"the training data ({s.data_name}) is not what {found.path} was trained on ({was}, as it was then); {fix}, "
        f"or start a new run from these weights with --model {found.path} and another --output_dir"
    )


def changes(state: dict[str, Any], s: Settings, machine: str) -> list[str]:
    """What differs from the checkpoint that has this state.json, and can change a loss, a speed or what is kept."""
    before = state["settings"]
    now = s.to_store() | {name: os.path.abspath(getattr(s, name)) for name in flags.DATA_PATHS if getattr(s, name)}
    names = {*_INHERITED, *flags_from("dtype", "overlap"), *flags_from("loss_chunk", "offload")} - {"sample_every"}
    differing = [name for name in flags.DEFAULTS if name in names and before[name] not in (now[name], None)]
    found = [f"--{x} was {before[x]}, and is now {now[x]}" for x in differing if x not in _FIXED]
    if state.get("machine", machine) != machine:
        found.append(f"it ran on {state['machine']}, and now runs on {machine}")
    if s.step >= s.num_iterations:
        found.append(f"no step is left to take; to train on, raise {'--epochs' if s.epochs else '--num_iterations'}")
    return found
