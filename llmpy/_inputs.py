"""Which tokens a run trains on, and which it validates on or scores."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dist import UserError
from llmpy import _records, checkpoints, data, flags, text
from llmpy._one_checkpoint import Checkpoint
from llmpy.data import Dataset, Shard
from llmpy.settings import Settings
from llmpy.tokenizer import Tokenizer

_MAX_HELD_OUT = 1 << 24  # tokens
_HOW_TEXT_IS_READ = ["encoding", "text_field", "text_template", "separator"]
# Without their endings: llm.c's fineweb_val_000000.bin and nanoGPT's val.bin
_VALIDATION, _TEST = (re.compile(rf"(.*[_.-])?({word})([_.-]?\d+)?", re.I) for word in ("val|valid|validation", "test"))
# The text of a data set: wiki.valid.raw, test.csv.gz, train-00000-of-00002.parquet
_SPLIT = re.compile(
    r"(?:.*[_.-])?(train|val|test)(?:id|idation)?(?:[_.-]?\d+(?:-of-\d+)?)?\.(?:txt|raw|[ct]sv|jsonl?|parquet)(?:\.gz)?"
)
_WRITTEN_BY_A_RUN = re.compile(
    r"step_\d{6,}(\.damaged\d*)?|metrics\.jsonl(\.old\d*)?|plan\.json|memory\.png|(trace|memory)_rank\d+\.\w+"
    r"|gpt2_.*\.bin|tensorboard"
)


@dataclass(frozen=True)
class Inputs:
    train: Dataset | None
    val: Dataset | None
    files: list[Path]  # those that `train` comes from
    left_out: list[str]  # a line for each kind of file that a flag matched, and that is not used
    remarks: list[str]  # other things to warn of
    note: str  # how many documents there are, if several, and how chats or several fields have been read
    val_bytes: int  # the size of the text that `val` is all of, or 0
    reading: int  # the version of the way that files were read


class _Finder:
    """Finds the files that the flags name, less those that a folder or a glob takes in by accident."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer, V: int, reading: int, sifting: bool) -> None:
        self._settings, self._tokenizer, self._V = settings, tokenizer, V
        self._reading, self._sifting = reading, sifting
        self.notes, self.text_bytes, self.documents = dict[str, str](), 0, 0
        self.used, self.left_out, self.remarks = list[Path](), list[str](), list[str]()

    def _without(self, files: list[Path], unwanted: list[Path], why: str) -> list[Path]:
        """If nothing would be left, they were meant."""
        if not (self._sifting and unwanted and (kept := sorted(set(files) - set(unwanted), key=str))):
            return files
        more = f" and {len(unwanted) - 1} more" if len(unwanted) > 1 else ""
        self.left_out.append(f"left out of {why}: {unwanted[0]}{more}")
        return kept

    def files(self, flag: str, inside: str) -> list[Path]:
        pattern, output_dir = getattr(self._settings, flag), self._settings.output_dir
        files = data.find_files(pattern, f"--{flag}", inside) if pattern else []
        output = Path(output_dir).resolve() if output_dir else None

        def written_by_a_run(path: Path) -> bool:
            folder = path.parent
            return bool(_WRITTEN_BY_A_RUN.fullmatch(path.name)) and (
                folder.resolve() == output or checkpoints.holds_a_run(folder)
            )

        ours = [path for path in files if written_by_a_run(path) or written_by_a_run(path.parent)]
        files = self._without(files, ours, f"--{flag}, as the output of a run")
        folders = {path.parent for path in files}
        in_output = {folder for folder in folders if output and folder.resolve().is_relative_to(output)}
        below = [path for path in files if path.parent in in_output]
        return self._without(files, below, f"--{flag}, for being in --output_dir")

    def _for_training(self, flag: str, files: list[Path], val: list[Path], named: list[Path]) -> list[Path]:
        """Less those that are in `val`, and those `named` for validation or testing."""
        identities = set(map(_identity, val))
        held = [path for path in files if _identity(path) in identities] + named
        kept = self._without(files, list(dict.fromkeys(held)), f"--{flag}, as validation or test data")
        if both := [path for path in kept if _identity(path) in identities]:
            self.remarks.append(f"{both[0]} is trained on, so its validation loss says nothing about new text")
        return kept

    def _shards_of(self, flag: str) -> list[Path]:
        """A folder that has both kinds may hold the same tokens twice."""
        folder = Path(getattr(self._settings, flag))
        if not (getattr(self._settings, flag) and any(folder.glob("*.npy"))):
            return self.files(flag, "*.bin")
        if not any(folder.glob("*.bin")):
            return self.files(flag, "*.npy")
        self.remarks.append(f"--{flag} takes only the .bin files of {folder}; for the others, give '{folder}/*.npy'")
        return self.files(flag, "*.bin")

    def _text_files(self) -> tuple[list[Path], list[Path]]:
        """For training, and for validation."""
        s, train, val = self._settings, self.files("input_text", "**/*"), self.files("input_val_text", "**/*")
        if s.inference_only:
            if not val and (held := splits(train)[0]):
                self.remarks.append(f"all {len(train)} files are scored as one; to score only {held[0]}, name that")
            return train, val
        for_validation, for_testing = splits(train) if self._reading > 1 else ([], [])
        kept = self._for_training("input_text", train, val, for_validation + for_testing)
        return kept, val or [path for path in for_validation if path not in kept and not s.input_val_bin]

    def _tokens_of(self, files: list[Path], template: str, version: int) -> Shard:
        s, tokenizer = self._settings, self._tokenizer
        tokenizer._require()
        if tokenizer._V > self._V:
            raise UserError(f"{tokenizer} has {tokenizer._V:,} tokens, and the model has {self._V:,}; drop --tokenizer")
        how = s.encoding, s.text_field, template, s.separator, version
        shard = text.tokenize_once(files, tokenizer, *how)
        self.notes, self.text_bytes, self.documents = shard.notes | self.notes, shard.text_bytes, shard.documents
        return shard

    def shard_files(self) -> tuple[list[Path], list[Path]]:
        """For training, and for validation."""
        train, val = self._shards_of("input_bin"), self._shards_of("input_val_bin")
        if for_validation := _named(val, _VALIDATION):
            for_training = [path for path in val if path not in for_validation and "train" in path.name.lower()]
            val = self._without(val, for_training, "--input_val_bin, as training data")
        if self._settings.inference_only:
            if not val and 0 < len(held := _named(train, _VALIDATION, _TEST)) < len(train):
                self.remarks.append(f"all {len(train)} shards are scored as one; to score only {held[0]}, name that")
            return train, val
        kept = self._for_training("input_bin", train, val, _named(train, _VALIDATION, _TEST))
        if not (val or self._settings.input_val_text):
            val = [path for path in _named(train, _VALIDATION) if path not in kept]
        self.used = kept
        return kept, val

    def shards(self) -> tuple[list[Shard], list[Shard]]:
        s = self._settings
        train, val = ([data.open_shard(path) for path in files] for files in self.shard_files())
        text_files, val_files = self._text_files()
        if val_files:
            template = template_for(val_files, s.text_template) if s.input_text else s.text_template
            val = [self._tokens_of(val_files, template, _records.VERSION)]
        if s.inference_only and val:
            if s.input_bin or s.input_text:
                flag = "--input_val_text" if val_files else "--input_val_bin"
                self.remarks.append(f"only {flag} is scored; drop it to score {s.data_name}")
            return [], val
        if s.input_text or not (train or s.inference_only):
            self.used = text_files
            train = [whole := self._tokens_of(self.used or text.stdlib_files(), s.text_template, self._reading)]
            held = min(whole.count // 10, _MAX_HELD_OUT)  # the last tenth, if that is enough for one sequence
            if held > s.sequence_length and not (val or s.inference_only):
                rest = whole.count - held
                train, val = [Shard(whole.path, 0, rest)], [Shard(whole.path, 2 * rest, held)]
        return ([], train) if s.inference_only else (train, val)


def splits(files: list[Path]) -> tuple[list[Path], list[Path]]:
    """The text files that are named for validation, and for testing, if others are named for training."""
    named = {path: match[1] for path in files if (match := _SPLIT.fullmatch(path.name.lower()))}
    named = named if "train" in named.values() else {}
    return [path for path in named if named[path] == "val"], [path for path in named if named[path] == "test"]


def template_for(validation: list[Path], template: str) -> str:
    """Plain text may be validated on, though the training records need a template."""
    return template if any(text._kind(path) in (*text._TABLES, *text._JSON, ".parquet") for path in validation) else ""


def _named(files: list[Path], *patterns: re.Pattern[str]) -> list[Path]:
    return [path for path in files if any(pattern.fullmatch(path.stem) for pattern in patterns)]


def _identity(path: Path) -> tuple[int, int]:
    """The same for every name of a file."""
    status = os.stat(path)
    return status.st_dev, status.st_ino


def open_inputs(
    settings: Settings, tokenizer: Tokenizer, V: int, reading: int = _records.VERSION, sifting: bool = True
) -> Inputs:
    """Without `sifting`, every file that a flag matches is used, as it was in the first release."""
    T, total = settings.sequence_length, settings.total_batch_size
    finder = _Finder(settings, tokenizer, V, reading, sifting)
    train_shards, val_shards = finder.shards()
    seed = settings.seed if settings.shuffle and not settings.overfit_single_batch else None
    train = Dataset(train_shards, T, V, seed) if train_shards else None
    if train and train.rows * T < total:
        raise UserError(
            f"{settings.data_name} is too short: its {train.tokens} training tokens make {train.rows} sequences of "
            f"{T}, and one batch takes {total // T}; give more data, or lower --batch_size, --sequence_length or "
            "--total_batch_size"
        )
    val = Dataset(val_shards, T, V) if val_shards else None
    if val and val.rows == 0 and not (settings.inference_only and val._targets):
        name = settings.input_val_bin or settings.input_val_text or val.shards[0].path
        raise UserError(f"{name} is too short for one sequence of {T} tokens; lower --sequence_length")
    chat, remarks = finder.notes.pop("chat", ""), finder.remarks + list(finder.notes.values())
    if chat and any(b"chat_template" in name.encode() + content for name, content in tokenizer._files.items()):
        remarks.append("the tokenizer's chat template is not applied; to train with it, write the text with it")
    note = f"{finder.documents:,} documents" if finder.documents > 1 and settings.input_text else ""
    if chat or settings.text_template:
        how = f"{chat or 'joined by --text_template'}; the loss covers every token, not just the answers"
        note = f"{note}: {how}" if note else how
    val_bytes = finder.text_bytes if settings.inference_only else 0
    return Inputs(train, val, finder.used, finder.left_out, remarks, note, val_bytes, reading)


def inputs_as_before(settings: Settings, tokenizer: Tokenizer, V: int, found: Checkpoint) -> Inputs:
    """The data of a run that is resumed, read as it was when the run began.

    One from the first release also goes on with files that would now be left out.
    """
    state = found.state
    if (reading := state.get("reading", 1)) > _records.VERSION:
        raise UserError(
            f"{found.path} read its data in way {reading}, and {_records.VERSION} is the newest known; upgrade"
        )
    inputs = open_inputs(settings, tokenizer, V, reading)
    if inputs.train and inputs.train.fingerprint == state["data"]:
        return inputs
    if inputs.left_out:
        with suppress(UserError):
            whole = open_inputs(settings, tokenizer, V, reading, sifting=False)
            if whole.train and whole.train.fingerprint == state["data"]:
                kept = f"this run goes on with all the files that it began with; in a new one, {inputs.left_out[0]}"
                return replace(whole, remarks=[kept, *whole.remarks])
    before = flags.DEFAULTS | state["settings"]
    was = before["input_bin"] or before["input_text"] or "the standard library"
    latest = max(inputs.files, key=os.path.getmtime) if len(inputs.files) > 1 else None
    hint = f" (the file that changed last is {latest}: if it is not data, move it away)" if latest else ""
    changed = [name for name in _HOW_TEXT_IS_READ if getattr(settings, name) != before[name]]
    if not (before["input_bin"] or before["input_val_bin"] or before["input_val_text"]):  # its last tenth was held out
        changed += [name for name in ("input_val_bin", "input_val_text") if getattr(settings, name)]
    raise UserError(
        f"the training data ({settings.data_name}) is not what {found.path} was trained on ({was}, as it was "
        f"then); {f'drop --{changed[0]}, which changes it' if changed else f'restore it{hint}'}, or start a new run "
        f"from these weights with --model {found.path} and another --output_dir"
    )
