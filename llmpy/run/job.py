"""Turns the flags into a Job. Everything is found, downloaded and checked here, before training starts."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from dist import Ranks, UserError
from llmpy import checkpoints, flags, inference, memory
from llmpy.architectures import files_digest
from llmpy.checkpoints import Checkpoint, check_savable
from llmpy.console import first_of, warn
from llmpy.data import Files, Inputs, Rows, choose_files, open_conversations, open_tokens
from llmpy.flags import Settings
from llmpy.formats import Source, llmc
from llmpy.host_work import on_every_rank
from llmpy.memory import Examples, MemoryPredictor, Prediction
from llmpy.report import describe_data, tensorboard
from llmpy.run.lengths import (
    chat_template,
    describe_passes,
    files_of,
    steps_for_epochs,
    with_kind_of_data,
    with_sequence_length,
)
from llmpy.run.model import find_model, predict_and_check, starting_weights, trained_positions
from llmpy.run.resume import checked_data, resumed_flags, with_whole_conversations
from llmpy.settings import settle
from llmpy.tokenizer import ChatTemplate, Tokenizer
from train_gpt2 import Config, Stored

_SAME_ON_ALL_RANKS = [*flags.GROUPS["Step"], *flags.GROUPS["Optimizer"], "seed", "shuffle", "overfit_single_batch"]
_SAME_ON_ALL_RANKS += ["dtype", "overlap", "zero_stage", "memory_budget"]
_SAME_ON_ALL_RANKS += ["val_loss_every", "val_max_steps", "checkpoint_every", "keep_best", "inference_only"]
_SAME_ON_ALL_RANKS += ["sample_every", "sample_tokens", "num_samples", "stop_at_end", "loss_on"]


@dataclass(frozen=True)
class Job:
    settings: Settings
    config: Config
    window: int  # how many positions have been trained, and so how far back a sample may look
    memory: Prediction
    stored: Stored | None  # None for a model that is trained from scratch
    tokenizer: Tokenizer
    vocabulary: dict[str, bytes]  # the tokenizer's files, if there will be checkpoints
    inputs: Inputs
    hellaswag: inference.HellaSwag | None
    machine: str  # the device and the ranks, in words
    notes: dict[str, str]  # more lines for the banner, by their titles
    resumed: Checkpoint | None = None
    step: int = 0  # steps done before this process began
    position: int = 0  # the rows of the training data that they used
    template: ChatTemplate | None = None  # for a run on chats, and for --chat 1

    @property
    def train(self) -> Rows | None:
        return self.inputs.train

    @property
    def val(self) -> Rows | None:
        return self.inputs.val

    def validation(self, settings: Settings) -> str:
        """Identifies the tokens that a validation scores under these settings."""
        if not self.val:
            return ""
        rows = len(settings.validation_rows(self.val.rows))
        return f"{self.val.fingerprint}:{rows}" + (":spread" if settings.spread and rows < self.val.rows else "")

    @property
    def validation_changed(self) -> bool:
        """Whether validation now scores other tokens than it did before the resume."""
        if not self.resumed:
            return False
        state = self.resumed.state
        before = replace(self.settings, **{x: state["settings"][x] for x in ("val_max_steps", "total_batch_size")})
        return state.get("validation", self.validation(before)) not in ("", self.validation(self.settings))


def prepare(asked: Namespace, ranks: Ranks) -> Job:
    """Every rank must call it."""
    look = partial(checkpoints.starting_point, asked.output_dir, asked.resume, asked.inference_only)
    found = checkpoints.in_output_dir(Path(asked.output_dir), ranks, look)
    job = on_every_rank(ranks, lambda: _prepare(asked, found, ranks))
    if not all(ranks.collect(job.settings.sample_every)):  # a node may lack the tokenizer; sampling needs all ranks
        job = replace(job, settings=replace(job.settings, sample_every=0))
    ours: dict[str, object] = {"model shape": repr(job.config), "training data": job.train and job.train.fingerprint}
    ours |= {"having an --output_dir": bool(asked.output_dir), "--hellaswag": job.hellaswag and job.hellaswag.labels}
    ours |= {"validation data": job.val and job.val.fingerprint}
    ours |= files_digest(job.config) if ranks.world > 1 else {}
    ours |= {"--" + name: getattr(job.settings, name) for name in _SAME_ON_ALL_RANKS}
    for rank, theirs in enumerate(everyone := ranks.collect(ours)):
        if different := [name for name in ours if theirs[name] != everyone[0][name]]:
            raise UserError(f"ranks 0 and {rank} differ in {different[0]}; give every node the same flags and files")
    return job


def _prepare(asked: Namespace, found: Checkpoint | None, ranks: Ranks) -> Job:
    if found and not found.path.exists():
        raise UserError(f"{found.path} is not on this node; to resume, put --output_dir where every node can read it")
    if found and asked.inference_only:
        asked, found = Namespace(**vars(asked) | {"model": str(found.path)}), None
    asked = resumed_flags(asked, found, ranks.world) if found else with_kind_of_data(asked)
    step, position = (found.state["step"], found.state["position"]) if found else (0, 0)
    source, config, tokenizer, asked = find_model(asked, found)
    if found:
        asked = with_whole_conversations(asked, found, config, tokenizer, ranks.device)
    asked = with_sequence_length(asked, config, tokenizer, ranks.device, trained_positions(source))
    settings = settle(asked, config, ranks.device, ranks.world)
    hellaswag = read_hellaswag(settings, tokenizer, config)
    predict = MemoryPredictor(config, ranks.device, ranks.world)
    predict.examples = Examples.of(hellaswag)
    settings, _ = memory.fit(settings, predict)
    prediction = predict_and_check(settings, predict)
    if settings.output_dir and not settings.inference_only:
        check_savable(config)
    if settings.write_tensors:
        llmc.check_exportable(config)
        tokenizer.require_fit()
    if settings.tensorboard:
        tensorboard.writer_class()

    template = _template(settings, tokenizer, config.V)
    files = files_of(settings)
    inputs = _open(settings, files, tokenizer, template, config)
    if found and inputs.train:
        found = checked_data(settings, files, inputs.train, tokenizer, found)
    if settings.epochs and inputs.train:  # other defaults, such as the warm-up, follow the number of steps
        asked = Namespace(**vars(asked) | {"num_iterations": steps_for_epochs(settings, inputs.train, step, position)})
        fitted = {name: getattr(settings, name) for name in memory.KNOBS}
        settings = replace(settle(asked, config, ranks.device, ranks.world), **fitted)
    window = trained_positions(source)
    if window == 0 or settings.num_iterations > 0:
        window = max(window, settings.sequence_length)
    val = inputs.val
    if settings.inference_only:
        _warn_of_a_misleading_score(settings, source, files)
    vocabulary = tokenizer_files(tokenizer, config.V) if settings.output_dir and not settings.inference_only else {}
    if inputs.copies and not val:
        warn("no validation: the held-out records all occur in training; remove the repeats, or give --input_val_text")
    lost_its_validation = found and found.state["settings"].get("keep_best") and inputs.copies
    if settings.keep_best and not (settings.inference_only or lost_its_validation or (val and settings.val_loss_every)):
        raise UserError(
            "--keep_best 1 needs a validation loss; give --input_val_bin, --input_val_text or a longer --input_text, "
            "with --val_loss_every above 0. Or use --keep_best 0"
        )
    if not (val or hellaswag):
        if (asked.val_loss_every or files.val) and not inputs.copies:
            warn("no validation; give a longer --input_text, or at least one sequence to validate on")
        settings = replace(settings, val_loss_every=0)
    required = not found and bool(settings.given & {"sample_every", "prompt", "inference_only", "num_samples"})
    if settings.sample_every and not _can_sample(settings, tokenizer, config.V, window, required):
        settings = replace(settings, sample_every=0)

    hardware = f"{ranks.device.name} with {ranks.world} rank{'s' * (ranks.world > 1)}"
    notes = describe_data(settings, files, inputs, tokenizer, template) | _notes(settings, source, bool(found))
    notes |= {"epochs": describe_passes(settings, inputs.train, step, position)} if inputs.train else {}
    job = Job(settings, config, window, prediction, None, tokenizer, vocabulary, inputs, hellaswag, hardware, notes)
    job = replace(job, step=step, position=position, template=template)
    if found:
        stored = Stored(**found.fills(config), updates=found.state["updates"])
        return replace(job, stored=stored, resumed=found)
    if source:
        return replace(job, stored=starting_weights(source, settings.seed, settings.model))  # last: it may download
    return job


def _template(settings: Settings, tokenizer: Tokenizer, V: int) -> ChatTemplate | None:
    """A model that is trained with a template keeps that template."""
    if settings.chat:
        return inference.template_for_chat(tokenizer, V)
    template = chat_template(settings, tokenizer) if settings.chats else None
    if template and not settings.inference_only:
        template.store()
    return template


def _open(s: Settings, files: Files, tokenizer: Tokenizer, template: ChatTemplate | None, config: Config) -> Inputs:
    for reason in dict.fromkeys(files.left_out.values()):
        paths = [path for path in files.left_out if files.left_out[path] == reason]
        warn(f"left out, because it is {reason}: {first_of(paths)}")
    if both := [x for x in files.val if len(files.train) == 1 and s.input_bin and x.samefile(files.train[0])]:
        warn(f"{both[0]} is trained on, so its validation loss says nothing about new text")
    if s.inference_only and (s.input_val_bin or s.input_val_text) and (s.input_bin or s.input_text):
        warn(f"only --input_val_{'bin' if s.input_val_bin else 'text'} is scored; drop it to score {s.data_name}")
    inputs = open_conversations(s, files, template, config) if template else open_tokens(s, files, tokenizer, config.V)
    if inputs.text and inputs.text.documents > 1 and s.end_of_text and not any(tokenizer.around_a_document()):
        warn(f"{tokenizer} has no end-of-text token, so each document runs straight into the next")
    if inputs.train and inputs.train.rows < (wanted := s.total_batch_size // s.sequence_length):
        rows = "conversations" if s.chats else f"sequences of {s.sequence_length}"
        raise UserError(
            f"{s.data_name} is too short: it has {inputs.train.rows} {rows} to train on, and one batch takes {wanted}; "
            "give more data, or lower --batch_size, --sequence_length or --total_batch_size"
        )
    return inputs


def _notes(settings: Settings, source: Source | None, resuming: bool) -> dict[str, str]:
    notes = {}
    if source and Path(source.location).parent == Path(settings.model) and not resuming:
        notes["weights"] = f"{source.location}, the newest checkpoint of that run"
    if source and source.dropout and settings.num_iterations:
        notes["dropout"] = f"none, where the model's files ask for {source.dropout}"
    return notes


def read_hellaswag(settings: Settings, tokenizer: Tokenizer, config: Config) -> inference.HellaSwag | None:
    if not settings.hellaswag:
        return None
    return inference.read_hellaswag(Path(settings.hellaswag), settings.encoding, tokenizer, config)


def _warn_of_a_misleading_score(settings: Settings, source: Source | None, files: Files) -> None:
    if not source:
        return warn(f"{settings.model} is an untrained model; to use a run's, give its folder to --model")
    if source.trained_with("loss_on") == "answers" and not (settings.chats or settings.chat):
        warn("this model has learned a chat template, which is not applied; use --chat 1, or add --loss_on answers")
    if not files.val:  # nothing is scored
        return
    if (trained := trained_positions(source)) < (T := settings.sequence_length):
        warn(f"the model was trained on sequences of {trained}, so --sequence_length {T} will score it worse")
    with suppress(UserError):  # the run's files may be gone
        flag = "input_bin" if source.trained_with("input_bin") else "input_text"
        seen = choose_files((flag, source.trained_with(flag) or ""), ("", "")).train
        if both := sorted({path.resolve() for path in seen} & {path.resolve() for path in files.val}):
            warn(f"the model was trained on {first_of(both)}, so this score is not a validation loss")


def tokenizer_files(tokenizer: Tokenizer, V: int) -> dict[str, bytes]:
    """The tokenizer's files, to store in checkpoints."""
    try:
        return tokenizer.checkpoint_files() if tokenizer.files or tokenizer.size <= V else {}
    except UserError as error:  # a run on shards needs no network
        warn(f"checkpoints will have no tokenizer files: {error}")
        return {}


def _can_sample(settings: Settings, tokenizer: Tokenizer, V: int, window: int, required: bool) -> bool:
    """Without a tokenizer, the run skips its samples, unless a flag has `required` them. A resume never does."""
    try:
        tokenizer.encode(settings.prompt)
    except UserError as error:
        if required:
            raise
        warn(f"no sample will be written: {error}", every_rank=True)  # training on shards needs no network
        return False
    inference.check_sampling(tokenizer, settings.prompt, V, window, bool(settings.stop_at_end))
    if "\\n" in settings.prompt and "\n" not in settings.prompt:
        warn("the \\n in --prompt is a backslash and an n; for a line break, write $'one\\ntwo' in the shell")
    return True
