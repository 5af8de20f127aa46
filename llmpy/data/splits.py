"""Which tokens a run trains on, and which it validates on or scores."""

from dataclasses import astuple, dataclass, replace
from pathlib import Path

from dist import UserError
from llmpy.console import warn
from llmpy.data import text
from llmpy.data.conversations import Conversations
from llmpy.data.decoding import holds_records
from llmpy.data.documents import READING_VERSION, Reading
from llmpy.data.files import Files, Given
from llmpy.data.shards import Dataset, Shard, open_shard
from llmpy.flags import Settings
from llmpy.tokenizer import Tokenizer

Rows = Dataset | Conversations

_MAX_HELD_OUT = 1 << 24  # tokens


@dataclass(frozen=True)
class Inputs:
    train: Rows | None
    val: Rows | None
    files: Files
    notes: dict[str, str]  # lines for the banner, by their titles: which files are used, and how text has been read
    scored_text: text.CachedTokens | None  # if `val` is a whole text that is to be scored
    reading: int  # the version of the way that files were read


def choose_files(s: Settings, version: int = READING_VERSION, filtering: bool = True) -> Files:
    train = Given("--input_bin", s.input_bin) if s.input_bin else Given("--input_text", s.input_text)
    val = Given("--input_val_bin", s.input_val_bin) if s.input_val_bin else Given("--input_val_text", s.input_val_text)
    return Files(train, val, s.output_dir, bool(s.inference_only), version, filtering)


def validation_reading(files: list[Path], reading: Reading) -> Reading:
    """The validation files may be plain text even if training needs a template, and may lack an optional field."""
    return replace(reading, template=reading.template if any(map(holds_records, files)) else "", requires_fields=False)


def require_fit(tokenizer: Tokenizer, V: int) -> None:
    tokenizer.require_usable()
    if tokenizer.usable_size > V:
        raise UserError(f"{tokenizer} has {tokenizer.usable_size:,} tokens, and the model has {V:,}; drop --tokenizer")


def _tokens_of(files: list[Path], tokenizer: Tokenizer, V: int, reading: Reading) -> text.CachedTokens:
    require_fit(tokenizer, V)
    return text.tokenize_once(files, tokenizer, *astuple(reading))


def _shards(s: Settings, files: Files, tokenizer: Tokenizer, V: int, version: int) -> tuple[list[Shard], list[Shard]]:
    """The tokens to train on, and the tokens to validate on or to score."""
    reading = Reading(s.encoding, s.text_field, s.text_template, s.separator, version, bool(s.end_of_text))
    train = [open_shard(path) for path in files.train] if s.input_bin else []
    val: list[Shard] = []
    if s.input_val_bin or (s.input_bin and not s.input_val_text):
        val = [open_shard(path) for path in files.val]
    elif files.val:
        how = replace(reading, version=max(version, 2))  # version 1 had no validation text
        val = [_tokens_of(files.val, tokenizer, V, validation_reading(files.val, how) if s.input_text else how)]
    if files.train and not s.input_bin:
        train = [_tokens_of(files.train, tokenizer, V, reading)]
    return ([], val or train) if s.inference_only else (train, val)


def describe_files(**groups: list[Path]) -> str:
    """How many files each group has, with an example."""
    examples = [f" ({files[0]}{', ...' * (len(files) > 1)})" if files else "" for files in groups.values()]
    counts = [f"{len(files):,} {name.replace('_', ' ')}" for name, files in groups.items()]
    return "; ".join(count + example for count, example in zip(counts, examples))


def describe_use(s: Settings, files: Files) -> str:
    """The banner's line on the files. Also warns if some of them will not be scored."""
    if not s.inference_only:
        return describe_files(for_training=files.train, for_validation=files.val, left_out=files.left_out)
    if files.val and (s.input_bin or s.input_text):
        flag = "--input_val_text" if s.input_val_text else "--input_val_bin"
        warn(f"only {flag} is scored; drop it to score {s.data_name}")
    return describe_files(scored=files.val or files.train, left_out=files.left_out) if files.val or files.train else ""


def _describe_text(s: Settings, tokenizer: Tokenizer, texts: list[text.CachedTokens]) -> str:
    """Warns of the problems that reading found, and returns a line for the banner. The main text comes first."""
    chat = next((shard.notes["chat"] for shard in texts if "chat" in shard.notes), "")
    for warning in dict.fromkeys(note for shard in texts for kind, note in shard.notes.items() if kind != "chat"):
        warn(warning)
    if chat and any(b"chat_template" in name.encode() + content for name, content in tokenizer.files.items()):
        warn("the tokenizer's chat template is not applied when the loss covers every token")
    note = f"{texts[0].documents:,} documents" if s.input_text and texts[0].documents > 1 else ""
    if note and not s.end_of_text:
        note += ", with no token between them"
    if chat or s.text_template:
        how = f"{chat or 'joined by --text_template'}; the loss covers every token, unless you add --loss_on answers"
        note = f"{note}: {how}" if note else how
    return note


def open_inputs(
    settings: Settings, tokenizer: Tokenizer, V: int, reading: int = READING_VERSION, filtering: bool = True
) -> Inputs:
    """Without `filtering`, every file that a flag matches is used, as it was in the first release."""
    T, total, scoring = settings.sequence_length, settings.total_batch_size, settings.inference_only
    files = choose_files(settings, reading, filtering)
    if not (files.train or scoring):
        files.train = text.stdlib_files()
    train_shards, val_shards = _shards(settings, files, tokenizer, V, reading)
    texts = [shard for shard in train_shards + val_shards if isinstance(shard, text.CachedTokens)]
    used = describe_use(settings, files)
    if not scoring:
        whole = train_shards[0]
        held = min(whole.count // 10, _MAX_HELD_OUT)  # the last tenth, if that is enough for one sequence
        if held > T and not (val_shards or settings.input_bin):
            rest = whole.count - held
            train_shards, val_shards = [Shard(whole.path, 0, rest)], [Shard(whole.path, 2 * rest, held)]
            used += ". The end of the training text is held out for validation"

    train = Dataset(train_shards, T, V, settings.shuffle_seed) if train_shards else None
    if train and train.rows * T < total:
        raise UserError(
            f"{settings.data_name} is too short: its {train.tokens} training tokens make {train.rows} sequences of "
            f"{T}, and one batch takes {total // T}; give more data, or lower --batch_size, --sequence_length or "
            "--total_batch_size"
        )
    val = Dataset(val_shards, T, V) if val_shards else None
    if val and val.rows == 0 and not (scoring and val.n_targets):
        name = settings.input_val_bin or settings.input_val_text or (files.val or files.train)[0]
        raise UserError(f"{name} is too short for one sequence of {T} tokens; lower --sequence_length")
    notes = {"files": used, "text": _describe_text(settings, tokenizer, texts)}
    scored_text = texts[0] if scoring and texts else None
    return Inputs(train, val, files, {title: note for title, note in notes.items() if note}, scored_text, reading)
