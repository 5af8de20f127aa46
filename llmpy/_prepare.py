"""From flags to a model and its data. All that can be found, downloaded and checked is, before any work."""

import gc
import sys
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import train_gpt2
from dist import Ranks, UserError
from llmpy import _edits, _probe, checkpoints, data, flags, hf_model, inference, llmc, memory, offload, text, twins
from llmpy.checkpoints import Checkpoint
from llmpy.data import Dataset, Shard
from llmpy.flags import DataFlags
from llmpy.memory import MemoryPredictor, Prediction
from llmpy.settings import PRESETS, Settings, inherited, preset_shape, settle
from llmpy.tokenizer import GPT2_FILES, Tokenizer, gpt2_file, is_gpt2_vocabulary
from train_gpt2 import Config, Model, Store, Stored

Source = hf_model.Source | llmc.Source

_MAX_HELD_OUT = 1 << 24  # tokens
_SAME_ON_ALL_RANKS = [*flags.GROUPS["Step"], *flags.GROUPS["Optimizer"], "seed", "shuffle", "overfit_single_batch"]
_SAME_ON_ALL_RANKS += ["dtype", "overlap", "zero_stage", "memory_budget"]
_SAME_ON_ALL_RANKS += ["val_loss_every", "val_max_steps", "checkpoint_every"]


# ---------------------------------------------------------------------------------------------------------------------
# The model


def open_source(name: str) -> Source:
    """A run's folder stands for its newest checkpoint."""
    path = Path(name).expanduser()
    if path.is_file():
        return llmc.Source(path)
    newest = [] if hf_model.is_openais(name) or (path / "config.json").exists() else checkpoints.in_folder(path)[-1:]
    return hf_model.Source(str(newest[0]) if newest else name)


def find_model(asked: Namespace) -> tuple[Source | None, Config]:
    """Where the weights of --model are, or None if it starts from scratch; and its shape."""
    if asked.model in PRESETS:
        return None, preset_shape(asked)
    source = open_source(asked.model)
    return source, source.config


def trained_positions(source: Source | None) -> int:
    return (source.window or source.config.maxT) if source else 0


def check_room(settings: Settings, predict: MemoryPredictor) -> Prediction:
    prediction = predict(settings)
    if prediction.offloaded:
        offload.check_room(settings, prediction.offloaded, prediction.peak.total, predict.device)
    return prediction


def check_vocabulary(model: str, own: dict[str, bytes]) -> None:
    """`own` is its tokenizer's files. A GPT-2 of another language has the same shape, but other ids for words."""
    if own and not is_gpt2_vocabulary(own["vocab.json"]):
        raise UserError(
            f"{model} has a vocabulary of its own, and only GPT-2's is built in; tokenize with its tokenizer, "
            "and use --input_bin with --sample_every 0"
        )


def build_model(config: Config, settings: Settings, ranks: Ranks, stored: Stored | None = None) -> Model:
    """train_gpt2.new_model, with the kernels and the store that the settings ask for."""
    device, dtype, training = ranks.device, getattr(torch, settings.dtype), not settings.inference_only
    _edits.warn_if_stale()
    k = twins.choose(config, device, settings, settings.sequence_length, settings.batch_size or 2, settings.loss_chunk)
    edits = _edits.find(config, k)
    if "backward" in edits.parts:  # it may add to the outer chunk's gradient at any time
        ranks.may_split = False
    if edits.rewired and training and device.where.type != "meta":
        _probe.check_wiring(config, edits, k, ranks, dtype, settings.sequence_length, settings.recompute)
    if edits.rewired or settings.kernels not in ("auto", "fused", "plain"):
        gc.collect()  # the model that they were tried on must not take the room of the real one
    layouts = train_gpt2.chunk_layouts(config, ranks)
    if settings.offload == "none":
        store = Store(layouts, device, dtype, k, training)
    else:
        store = offload.OffloadedStore(layouts, device, dtype, k, training, settings)
    model = train_gpt2.new_model(
        config,
        settings.seed,
        ranks,
        loss_chunk=settings.loss_chunk,
        recompute=settings.recompute,
        k=k,
        store=store,
        stored=stored,
    )
    if isinstance(store, offload.OffloadedStore):
        store.clock = model.clock
    return model


# ---------------------------------------------------------------------------------------------------------------------
# A whole job


@dataclass(frozen=True)
class Job:
    settings: Settings
    config: Config
    window: int  # how many positions have been trained, and so how far back a sample may look
    memory: Prediction
    stored: Stored | None  # None for a model that is trained from scratch
    vocabulary: dict[str, bytes]  # the tokenizer's files
    train: Dataset | None
    val: Dataset | None
    hellaswag: inference.HellaSwag | None
    step: int = 0  # steps done before this process began
    position: int = 0  # the rows of the training data that they used


def prepare(asked: Namespace, ranks: Ranks) -> Job:
    """Every rank must call it."""

    def look() -> Checkpoint | None:
        if ranks.rank > 0:
            return None
        return checkpoints.starting_point(asked.output_dir, asked.resume, asked.inference_only)

    found = ranks.collect(ranks.together(look))[0]
    job = ranks.together(lambda: _prepare(asked, found, ranks))
    ours: dict[str, object] = {"model shape": job.config, "training data": job.train and job.train.fingerprint}
    ours |= {"validation data": job.val and job.val.fingerprint}
    ours |= {"the text of kernels.py or train_gpt2.py": _edits.files_digest() if ranks.world > 1 else ""}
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
    if found:
        asked = inherited(asked, found.state["settings"], str(found.path), ranks.world)
    source, config = find_model(Namespace(model=str(found.path)) if found else asked)
    if source:
        _edits.compare(config, source.edits, str(found.path) if found else asked.model, bool(found), ranks.rank == 0)
    predict = MemoryPredictor(config, ranks.device, ranks.world)
    settings, _ = memory.fit(settle(asked, config, ranks.device, ranks.world), predict)
    prediction = check_room(settings, predict)
    if settings.output_dir and not settings.inference_only:
        checkpoints.check_savable(config)
    if settings.write_tensors:
        llmc.check_exportable(config)
    window = trained_positions(source)
    if window == 0 or settings.num_iterations > 0:
        window = max(window, settings.sequence_length)

    train, val = _open_data(settings, config.V)
    hellaswag, tokenizer = None, Tokenizer(settings.tokenizer)
    if settings.hellaswag:
        hellaswag = inference.read_hellaswag(Path(settings.hellaswag), settings.encoding, tokenizer, config)
    vocabulary = _vocabulary(settings, source) if settings.tokenizer == "gpt2" else {}
    if not (val or hellaswag):
        if asked.val_loss_every:
            print("warning: no validation; give --input_val_bin, or a longer --input_text", file=sys.stderr)
        settings = replace(settings, val_loss_every=0)
    if settings.sample_every and not _can_sample(settings, config.V, window):
        settings = replace(settings, sample_every=0)

    job = Job(settings, config, window, prediction, None, vocabulary, train, val, hellaswag)
    if found:
        return _resumed(job, found)
    if source:
        return replace(job, stored=Stored(source.open_weights()))  # last, as it may be a long download
    return job


def _vocabulary(settings: Settings, source: Source | None) -> dict[str, bytes]:
    """The tokenizer files for checkpoints."""
    own = source.vocabulary() if source else {}
    default_text = not (settings.input_bin or settings.inference_only)
    if settings.sample_every or settings.hellaswag or settings.input_text or default_text:
        check_vocabulary(settings.model, own)
    if own.keys() == GPT2_FILES.keys() or not settings.output_dir:
        return own
    try:
        return {name: gpt2_file(name).read_bytes() for name in GPT2_FILES}
    except UserError as error:  # a run on shards needs no network
        print(f"warning: checkpoints will have no tokenizer files: {error}", file=sys.stderr)
        return {}


def _resumed(job: Job, found: Checkpoint) -> Job:
    state = found.state
    if job.train is None or job.train.fingerprint != state["data"]:
        was = state["settings"]["input_bin"] or state["settings"]["input_text"] or "the standard library"
        raise UserError(
            f"the training data ({job.settings.data_name}) is not what {found.path} was trained on ({was}, as it was "
            f"then); restore it, or start a new run from these weights with --model {found.path} and another "
            "--output_dir"
        )
    stored = Stored(**found.fills(job.config.V), updates=state["updates"])
    return replace(job, stored=stored, step=state["step"], position=state["position"])


def _shards(inputs: DataFlags, T: int, inference_only: int) -> tuple[list[Shard], list[Shard]]:
    """For training, and for validation."""

    def named_by(flag: str, pattern: str) -> list[Shard]:
        return [data.open_shard(path) for path in data.find_files(pattern, flag, "*.bin")] if pattern else []

    train, val = named_by("--input_bin", inputs.input_bin), named_by("--input_val_bin", inputs.input_val_bin)
    if inputs.input_text or not (train or inference_only):
        files = data.find_files(inputs.input_text, "--input_text", "**/*") if inputs.input_text else text.stdlib_files()
        whole = text.tokenize_once(files, Tokenizer(inputs.tokenizer), inputs.encoding, inputs.text_field)
        held = min(whole.count // 10, _MAX_HELD_OUT)  # the last tenth, if that is enough for one sequence
        held = held if held > T and not val else 0
        train = [Shard(whole.path, 0, whole.count - held)]
        val = [Shard(whole.path, 2 * (whole.count - held), held)] if held else val
    return ([], val or train) if inference_only else (train, val)


def _open_data(settings: Settings, V: int) -> tuple[Dataset | None, Dataset | None]:
    T, total = settings.sequence_length, settings.total_batch_size
    train_shards, val_shards = _shards(settings, T, settings.inference_only)
    seed = settings.seed if settings.shuffle and not settings.overfit_single_batch else None
    train = Dataset(train_shards, T, V, seed) if train_shards else None
    if train and train.rows * T < total:
        raise UserError(
            f"{settings.data_name} is too short: its {train.tokens} training tokens make {train.rows} sequences of "
            f"{T}, and one batch takes {total // T}; give more data, or lower --batch_size, --sequence_length or "
            "--total_batch_size"
        )
    val = Dataset(val_shards, T, V) if val_shards else None
    if val and val.rows == 0:
        name = settings.input_val_bin or settings.data_name
        raise UserError(f"{name} is too short for one sequence of {T} tokens; lower --sequence_length")
    return train, val


def _can_sample(settings: Settings, V: int, window: int) -> bool:
    try:
        prompt = Tokenizer(settings.tokenizer).encode(settings.prompt)
    except UserError as error:
        if settings.given & {"sample_every", "prompt", "inference_only"}:
            raise
        print(f"warning: no sample will be written: {error}", file=sys.stderr)  # training on shards needs no network
        return False
    inference.check_prompt(prompt.tolist(), V, window)
    return True
