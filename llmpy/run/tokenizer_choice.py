"""Which tokenizer a run uses. --tokenizer, the model and the shards may each name one, and they must agree."""

from argparse import Namespace
from contextlib import suppress

from dist import UserError
from llmpy.console import muted, warn
from llmpy.data import Files
from llmpy.formats import Source
from llmpy.tokenizer import (
    BUILT_IN,
    END_OF_TEXT,
    HFTokenizer,
    MissingTokenizer,
    Tokenizer,
    load_tokenizer,
    tokenizer_beside,
)
from train_gpt2 import GPT2_VOCAB

_SOME_OF_GPT2 = {"a": 64, "Ġthe": 262, END_OF_TEXT: GPT2_VOCAB - 1}  # all of it would need a download


def choose_tokenizer(asked: Namespace, source: Source | None, name: str, resuming: bool) -> Tokenizer:
    """`name` is the model's. When resuming, `source` is the checkpoint, and `asked` has its saved settings."""
    V, given, own = source.config.V if source else None, asked.tokenizer, None
    if source:  # the first release did not save nanoGPT's characters, but they may still be beside the shards
        own = source.tokenizer(name) or _of_shards([source.trained_with("input_bin") or ""], V)
    shards = _of_shards([asked.input_bin, asked.input_val_bin], V)
    if resuming and given not in BUILT_IN:
        return own or MissingTokenizer(f"{name} has no tokenizer files; to give it some, use --model with --tokenizer")
    if given:
        with muted(resuming):
            chosen = _given_or_own(own, load_tokenizer(given, V), name)
        if not resuming and asked.sample_every != 0:
            chosen.require_fit()
    elif source:
        chosen = own or source.assumed_tokenizer(name)
        if shards and not own and isinstance(chosen, MissingTokenizer):
            chosen = shards
            if isinstance(shards, HFTokenizer) and shards.size != V:
                warn(f"{name} has {V:,} tokens and no tokenizer files, and is given the {shards.size:,} of {shards}")
    else:
        chosen = shards or Tokenizer("bytes" if name == "tiny" else "gpt2")
    if (asked.input_bin or asked.input_val_bin) and not (shards or given) and _is_unlike_gpt2(chosen):
        remake = f"if they are not, make them again with python -m dev.prepare_data --tokenizer {chosen.name}"
        warn(f"the shards do not say whose tokens they hold, and are assumed to be from {chosen}; {remake}")
    if not shards or isinstance(chosen, MissingTokenizer) or _can_read(chosen, shards):
        return chosen

    made = shards.reason if isinstance(shards, MissingTokenizer) else f"the shards were made with {shards}"
    if resuming:
        return MissingTokenizer(f"{made}, and {chosen} would garble them")
    if isinstance(shards, MissingTokenizer) and given:
        warn(f"{made}. They are assumed to be from {chosen}")
        return chosen
    raise UserError(
        f"{made}, and this run has {chosen}; make them again with python -m dev.prepare_data --tokenizer "
        f"{chosen.name}, or give the text to --input_text. To train on their tokens, give --tokenizer {shards.name}"
    )


def _of_shards(patterns: list[str], V: int | None) -> Tokenizer | None:
    """The tokenizer that was left beside the shards that these patterns match, if any."""
    found: dict[object, Tokenizer | None] = {}
    for pattern in patterns:
        with suppress(UserError):  # a wrong pattern is reported when the data is opened; a plan needs no data
            folders = dict.fromkeys(path.parent for path in Files().find("--input_bin", pattern))
            found |= {folder: tokenizer_beside(folder, V) for folder in folders if folder not in found}
    first = next(filter(None, found.values()), None)
    for folder, other in found.items():
        if first and not other:
            warn(f"the shards in {folder} do not say whose tokens they hold, and are assumed to be from {first}")
        elif first and other and other.key != first.key:
            raise UserError(f"some shards were made with {first}, and some with {other}; make them all with one")
    return first


def _can_read(tokenizer: Tokenizer, maker: Tokenizer) -> bool:
    """Whether each id of `maker` stands for the same token. The tokenizer may have more."""
    if tokenizer.key == maker.key or isinstance(maker, MissingTokenizer):
        return tokenizer.key == maker.key
    return isinstance(tokenizer, HFTokenizer) and maker.vocab.items() <= tokenizer.vocab.items()


def _is_unlike_gpt2(tokenizer: Tokenizer) -> bool:
    return isinstance(tokenizer, HFTokenizer) and not tokenizer.vocab.items() >= _SOME_OF_GPT2.items()


def _given_or_own(own: Tokenizer | None, given: Tokenizer, model: str) -> Tokenizer:
    """Which to use, when --tokenizer is given for a model that may have its own."""
    if own is None or (isinstance(own, MissingTokenizer) and not own.files):
        return given
    if own.key == given.key:
        return own
    if given.key == "gpt2" and _is_unlike_gpt2(own):
        fix = f"drop --tokenizer, and make any shards with python -m dev.prepare_data --tokenizer {model}"
        return MissingTokenizer(f"{model} has a vocabulary of its own, and not GPT-2's; {fix}", own.files)
    warn(f"{model} has a tokenizer of its own, and --tokenizer {given.name} takes its place")
    return given
