"""Everything that is found, downloaded and checked before any work: the model's source, the data, the settings."""

import sys
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from llmpy import data, flags, hf_model, settings, text
from llmpy.chunks import Fill
from llmpy.config import PRESETS, Config
from llmpy.errors import UserError
from llmpy.protocols import Ranks
from llmpy.tokenizer import Tokenizer

_MAX_HELD_OUT = 1 << 24  # tokens
_SAME_ON_ALL_RANKS = [*flags.GROUPS["Step"], *flags.GROUPS["Optimizer"], "seed", "shuffle", "overfit_single_batch"]
_SAME_ON_ALL_RANKS += ["dtype", "overlap", "zero_stage", "val_loss_every", "val_max_steps"]


@dataclass
class Job:
    config: Config
    tokenizer: Tokenizer
    window: int  # how many positions have been trained, and so how far back a sample may look
    weights: Fill | None = None  # None: start from random ones
    train: Any = None  # a data.Dataset
    val: Any = None


def prepare(args: Namespace, ranks: Ranks) -> Job:
    """Completes `args` in place."""
    job = ranks.together(lambda: _prepare(args, ranks))
    ours = {"model shape": job.config, "training data": job.train and job.train.fingerprint}
    ours |= {"validation data": job.val and job.val.fingerprint}
    ours |= {"--" + name: getattr(args, name) for name in _SAME_ON_ALL_RANKS}
    for rank, theirs in enumerate(everyone := ranks.collect(ours)):
        if different := [name for name in ours if theirs[name] != everyone[0][name]]:
            raise UserError(f"ranks 0 and {rank} differ in {different[0]}; give every node the same flags and files")
    return job


def _prepare(args: Namespace, ranks: Ranks) -> Job:
    source = None if args.model in PRESETS else hf_model.Source(args.model)
    config = source.config if source else settings.preset_config(args)
    settings.resolve(args, config, ranks.device, ranks.world)
    job = Job(config, Tokenizer(args.tokenizer), config.maxT if source else args.sequence_length)
    _open_data(args, job)
    if source and (args.sample_every or not args.input_bin):
        source.check_tokenizer(job.tokenizer)
    if args.sample_every:
        _check_sampling(args, job)
    job.weights = source.open_weights() if source else None  # last, as it may be a long download
    return job


def _open_data(args: Namespace, job: Job) -> None:
    T, V = args.sequence_length, job.config.V

    def shards(name: str) -> list[data.Shard]:
        return [data.open_shard(path) for path in data.find_files(getattr(args, name), "--" + name, "*.bin")]

    val = shards("input_val_bin") if args.input_val_bin else []
    if args.input_bin:
        train = shards("input_bin")
    else:
        files = data.find_files(args.input_text, "--input_text", "**/*") if args.input_text else text.stdlib_files()
        whole = text.tokenize_once(files, job.tokenizer, args.encoding, args.text_field)
        held = min(whole.count // 10, _MAX_HELD_OUT)  # the last tenth, if that is enough for one sequence
        held = held if held > T and not val else 0
        train = [data.Shard(whole.path, 0, whole.count - held)]
        if held:
            val = [data.Shard(whole.path, 2 * (whole.count - held), held)]

    job.train = data.Dataset(train, T, V, args.seed if args.shuffle and not args.overfit_single_batch else None)
    if job.train.rows * T < args.total_batch_size:
        raise UserError(
            f"{args.input_bin or args.input_text or 'the built-in text'} is too short: its {job.train.tokens} training "
            f"tokens make {job.train.rows} sequences of {T}, and one batch takes {args.total_batch_size // T}; give "
            "more data, or lower --batch_size, --sequence_length or --total_batch_size"
        )
    job.val = data.Dataset(val, T, V) if val else None
    if job.val and job.val.rows == 0:
        raise UserError(f"{args.input_val_bin} is too short for one sequence of {T} tokens; lower --sequence_length")
    if args.val_loss_every and not job.val:
        print("warning: no validation; give --input_val_bin, or a longer --input_text", file=sys.stderr)
    args.val_loss_every = 0 if not job.val else 250 if args.val_loss_every is None else args.val_loss_every


def _check_sampling(args: Namespace, job: Job) -> None:
    try:
        highest = job.tokenizer.encode(args.prompt).max(initial=0)
    except UserError as error:
        if args.given & {"sample_every", "prompt"}:
            raise
        print(f"warning: no sample will be written: {error}", file=sys.stderr)  # training on shards needs no network
        args.sample_every = 0
        return
    if highest >= job.config.V:
        raise UserError(f"--prompt holds token id {highest}, beyond the vocabulary of {job.config.V}; see --tokenizer")
