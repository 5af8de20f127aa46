"""Which tokenizer a run uses. --tokenizer, the model and the shards may each name one, and they must agree."""

from argparse import Namespace

from dist import UserError
from llmpy.console import muted, warn
from llmpy.data import tokenizer_of_shards
from llmpy.formats import Source
from llmpy.tokenizer import BUILT_IN, HFTokenizer, MissingTokenizer, Tokenizer, begins_as_gpt2, load_tokenizer


def choose_tokenizer(asked: Namespace, source: Source | None, name: str, resuming: bool) -> Tokenizer:
    """`name` is the model's. When resuming, `source` is the checkpoint, and `asked` has its saved settings."""
    V, given = source.config.V if source else None, asked.tokenizer
    with muted(bool(given) and not resuming):  # warnings about the model's tokenizer matter only if it is used
        own = source.tokenizer(name) if source else None
    shards = tokenizer_of_shards([asked.input_bin, asked.input_val_bin], V)
    if resuming and given not in BUILT_IN:
        chosen = own or MissingTokenizer(
            f"{name} has no tokenizer files; to give it some, use --model with --tokenizer"
        )
    elif given:
        with muted(resuming):
            chosen = _given_or_own(own, load_tokenizer(given, V), name)
        if not resuming and asked.sample_every != 0:
            chosen.require_usable()
    elif source:
        chosen = own or shards or source.assumed_tokenizer(name)
        if isinstance(own, HFTokenizer) and own.note and isinstance(shards, HFTokenizer):  # it has two readings
            chosen = shards if shards.backend.get_vocab() == own.backend.get_vocab() else own
        if not own and isinstance(shards, HFTokenizer) and shards.size != V:
            warn(f"{name} has {V:,} tokens and no tokenizer files, and is given the {shards.size:,} of {shards}")
    else:
        chosen = shards or Tokenizer("bytes" if name == "tiny" else "gpt2")
    unmarked = (asked.input_bin or asked.input_val_bin) and not (shards or given)
    if unmarked and isinstance(chosen, HFTokenizer) and not begins_as_gpt2(chosen):
        remake = f"if they are not, make them again with python -m dev.prepare_data --tokenizer {chosen.name}"
        warn(f"the shards do not say whose tokens they hold, and are assumed to be from {chosen}; {remake}")
    if not shards or shards.key == chosen.key or isinstance(chosen, MissingTokenizer):
        return chosen

    made = shards.reason if isinstance(shards, MissingTokenizer) else f"the shards were made with {shards}"
    if given in BUILT_IN:  # the first release accepted this. The model can train, but not sample
        return MissingTokenizer(f"{made}, and --tokenizer {given} would garble them; in a new run, drop that flag")
    if not (given or isinstance(shards, MissingTokenizer)):
        raise UserError(
            f"{made}, and {name} has another; make them again with python -m dev.prepare_data --tokenizer {name}, or "
            f"give the text to --input_text. To retrain the model on their tokens, add --tokenizer {shards.name}"
        )
    warn(f"{made}. They are assumed to be from {chosen}")
    return chosen


def _given_or_own(own: Tokenizer | None, given: Tokenizer, model: str) -> Tokenizer:
    """Which to use, when --tokenizer is given for a model that may have its own."""
    if own is None or (isinstance(own, MissingTokenizer) and not own.files):
        return given
    if own.key == given.key:
        return own
    if given.key == "gpt2" and isinstance(own, HFTokenizer) and not begins_as_gpt2(own):
        fix = f"drop --tokenizer, and make any shards with python -m dev.prepare_data --tokenizer {model}"
        return MissingTokenizer(f"{model} has a vocabulary of its own, and not GPT-2's; {fix}", own.files)
    if given.name != model:  # --tokenizer MODEL only asks for its files to be used as written
        warn(f"{model} has a tokenizer of its own, and --tokenizer {given.name} takes its place")
    return given
