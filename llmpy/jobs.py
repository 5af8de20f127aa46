"""Everything that is found, downloaded and checked before any work: the model's source, the data, the settings."""

import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llmpy import data, evaluate, flags, hf_model, llmc, planner, run_folder, settings, text, tiers
from llmpy.checkpoint import Checkpoint
from llmpy.chunks import Fill
from llmpy.config import PRESETS, Config
from llmpy.errors import UserError
from llmpy.memory import Prediction, Predictor
from llmpy.protocols import Model, Ranks
from llmpy.tokenizer import GPT2_FILES, Tokenizer, gpt2_file, is_gpt2_vocabulary

_MAX_HELD_OUT = 1 << 24  # tokens
_SAME_ON_ALL_RANKS = [*flags.GROUPS["Step"], *flags.GROUPS["Optimizer"], "seed", "shuffle", "overfit_single_batch"]
_SAME_ON_ALL_RANKS += ["dtype", "overlap", "zero_stage", "memory_budget"]
_SAME_ON_ALL_RANKS += ["val_loss_every", "val_max_steps", "checkpoint_every"]


@dataclass
class Job:
    config: Config
    tokenizer: Tokenizer
    window: int  # how many positions have been trained, and so how far back a sample may look
    memory: Prediction
    fills: dict[str, Fill] = field(default_factory=dict)  # for Store.load; empty for a model trained from scratch
    vocabulary: dict[str, bytes] = field(default_factory=dict)  # the tokenizer's files
    train: Any = None  # a data.Dataset
    val: Any = None
    hellaswag: evaluate.HellaSwag | None = None
    step: int = 0  # steps done before this process began
    updates: int = 0  # those of them that were not skipped
    position: int = 0  # rows of the training data used so far

    def next_batches(self, args: Namespace, ranks: Ranks) -> list[Any]:
        """This rank's micro-batches for the next step."""
        rows = args.total_batch_size // args.sequence_length
        batches = self.train.micro_batches(self.position, rows, args.batch_size, ranks.rank, ranks.world)
        self.position += 0 if args.overfit_single_batch else rows
        return batches

    def save(self, model: Model, args: Namespace, step: int) -> Path:
        place = {"position": self.position, "data": self.train.fingerprint}
        return run_folder.save(model, args, step, self.window, self.vocabulary, **place)


def due(args: Namespace, step: int) -> set[str]:
    """Which of "evaluate", "sample" and "save" follow this step. Step 0 is the model before any training."""
    last = step == args.num_iterations
    periods = {"evaluate": args.val_loss_every, "sample": args.sample_every, "save": args.checkpoint_every}
    tasks = {task for task, every in periods.items() if every and (last or step % every == 0)}
    if step == 0:
        return tasks - ({"save"} if last else {"save", "sample"})
    return tasks | {"save"} if last else tasks


def prepare(args: Namespace, ranks: Ranks, predictor: Callable[..., Predictor]) -> Job:
    """Completes `args` in place."""
    found = ranks.collect(ranks.together(lambda: run_folder.starting_point(args) if ranks.rank == 0 else None))[0]
    job = ranks.together(lambda: _prepare(args, found, ranks, predictor))
    ours = {"model shape": job.config, "training data": job.train and job.train.fingerprint}
    ours |= {"validation data": job.val and job.val.fingerprint}
    ours |= {"--" + name: getattr(args, name) for name in _SAME_ON_ALL_RANKS}
    for rank, theirs in enumerate(everyone := ranks.collect(ours)):
        if different := [name for name in ours if theirs[name] != everyone[0][name]]:
            raise UserError(f"ranks 0 and {rank} differ in {different[0]}; give every node the same flags and files")
    return job


def open_source(name: str) -> hf_model.Source | llmc.Source:
    """A run's folder stands for its newest checkpoint."""
    path = Path(name).expanduser()
    if path.is_file():
        return llmc.Source(path)
    newest = [] if hf_model.is_openais(name) or (path / "config.json").exists() else run_folder.checkpoints(path)[-1:]
    return hf_model.Source(str(newest[0]) if newest else name)


def _prepare(args: Namespace, found: Checkpoint | None, ranks: Ranks, predictor: Callable[..., Predictor]) -> Job:
    if found and not found.path.exists():
        raise UserError(f"{found.path} is not on this node; to resume, put --output_dir where every node can read it")
    if found and args.inference_only:
        args.model, found = str(found.path), None
    if found:
        settings.inherit(args, found.state["settings"], str(found.path), ranks.world)
    name = str(found.path) if found else args.model
    source = None if not found and name in PRESETS else open_source(name)
    config = source.config if source else settings.preset_config(args)
    settings.resolve(args, config, ranks.device, ranks.world)
    predict = predictor(config, ranks.device, ranks.world)
    planner.fit(args, predict)
    prediction = predict(args)
    if prediction.offloaded:
        tiers.check_room(args, prediction.offloaded, prediction.peak.total, ranks.device)
    trained = (source.window or config.maxT) if source else 0
    window = trained if trained and args.num_iterations == 0 else max(trained, args.sequence_length)
    job = Job(config, Tokenizer(args.tokenizer), window, prediction)
    _open_data(args, job)
    if args.tokenizer == "gpt2":
        job.vocabulary = _vocabulary(args, source.vocabulary() if source else {})
    if args.sample_every:
        _check_sampling(args, job)
    if found:
        _resume(args, job, found)
    elif source:
        job.fills = {"master": source.open_weights()}  # last, as it may be a long download
    return job


def _vocabulary(args: Namespace, own: dict[str, bytes]) -> dict[str, bytes]:
    """The tokenizer files for checkpoints. A GPT-2 of another language has the same shape, but other ids for words."""
    uses_text = args.sample_every or args.hellaswag or args.input_text or not (args.input_bin or args.inference_only)
    if own and uses_text and not is_gpt2_vocabulary(own["vocab.json"]):
        raise UserError(
            f"{args.model} has a vocabulary of its own, and only GPT-2's is built in; tokenize with its tokenizer, "
            "and use --input_bin with --sample_every 0"
        )
    if own.keys() == GPT2_FILES.keys() or not args.output_dir:
        return own
    try:
        return {name: gpt2_file(name).read_bytes() for name in GPT2_FILES}
    except UserError as error:  # a run on shards needs no network
        print(f"warning: checkpoints will have no tokenizer files: {error}", file=sys.stderr)
        return {}


def _resume(args: Namespace, job: Job, found: Checkpoint) -> None:
    state = found.state
    if job.train.fingerprint != state["data"]:
        was = state["settings"]["input_bin"] or state["settings"]["input_text"] or "the standard library"
        raise UserError(
            f"the training data ({data_name(args)}) is not what {found.path} was trained on ({was}, as it was then); "
            f"restore it, or start a new run from these weights with --model {found.path} and another --output_dir"
        )
    job.fills = found.fills(job.config.V)
    job.step, job.updates, job.position = state["step"], state["updates"], state["position"]


def data_name(args: Namespace) -> str:
    if args.input_bin or args.input_text:
        return f"--input_bin {args.input_bin}" if args.input_bin else f"--input_text {args.input_text}"
    return "the source of Python's standard library"


def _shards(args: Namespace, tokenizer: Tokenizer) -> tuple[list[data.Shard], list[data.Shard]]:
    """For training, and for validation."""

    def named_by(name: str) -> list[data.Shard]:
        files = data.find_files(getattr(args, name), "--" + name, "*.bin") if getattr(args, name) else []
        return [data.open_shard(path) for path in files]

    train, val = named_by("input_bin"), named_by("input_val_bin")
    if args.input_text or not (train or args.inference_only):
        files = data.find_files(args.input_text, "--input_text", "**/*") if args.input_text else text.stdlib_files()
        whole = text.tokenize_once(files, tokenizer, args.encoding, args.text_field)
        held = min(whole.count // 10, _MAX_HELD_OUT)  # the last tenth, if that is enough for one sequence
        held = held if held > args.sequence_length and not val else 0
        train = [data.Shard(whole.path, 0, whole.count - held)]
        val = [data.Shard(whole.path, 2 * (whole.count - held), held)] if held else val
    return ([], val or train) if args.inference_only else (train, val)


def _open_data(args: Namespace, job: Job) -> None:
    T, V = args.sequence_length, job.config.V
    train, val = _shards(args, job.tokenizer)
    if train:
        job.train = data.Dataset(train, T, V, args.seed if args.shuffle and not args.overfit_single_batch else None)
        if job.train.rows * T < args.total_batch_size:
            raise UserError(
                f"{data_name(args)} is too short: its {job.train.tokens} training tokens make {job.train.rows} "
                f"sequences of {T}, and one batch takes {args.total_batch_size // T}; give more data, or lower "
                "--batch_size, --sequence_length or --total_batch_size"
            )
    if val:
        job.val = data.Dataset(val, T, V)
        if job.val.rows == 0:
            name = args.input_val_bin or data_name(args)
            raise UserError(f"{name} is too short for one sequence of {T} tokens; lower --sequence_length")
    if args.hellaswag:
        job.hellaswag = evaluate.read_hellaswag(Path(args.hellaswag), args.encoding, job.tokenizer, job.config)
    if job.val or job.hellaswag:
        settings.default(args, val_loss_every=250)
    else:
        if args.val_loss_every:
            print("warning: no validation; give --input_val_bin, or a longer --input_text", file=sys.stderr)
        args.val_loss_every = 0


def _check_sampling(args: Namespace, job: Job) -> None:
    try:
        prompt = job.tokenizer.encode(args.prompt)
    except UserError as error:
        if args.given & {"sample_every", "prompt", "inference_only"}:
            raise
        print(f"warning: no sample will be written: {error}", file=sys.stderr)  # training on shards needs no network
        args.sample_every = 0
        return
    if (highest := prompt.max(initial=0)) >= job.config.V:
        raise UserError(f"--prompt holds token id {highest}, beyond the vocabulary of {job.config.V}; see --tokenizer")
    if len(prompt) > job.window:
        print(f"warning: the model sees the last {job.window} of the prompt's {len(prompt)} tokens", file=sys.stderr)
