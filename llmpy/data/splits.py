"""Which tokens a run trains on, and which it validates on or scores."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from dist import UserError
from llmpy.console import warn
from llmpy.data import text
from llmpy.data.documents import READING_VERSION
from llmpy.data.shards import Dataset, Shard, find_files, open_shard
from llmpy.flags import Settings
from llmpy.run_folder import written_by_a_run
from llmpy.tokenizer import Tokenizer

_MAX_HELD_OUT = 1 << 24  # tokens
# Names without their suffix: llm.c's fineweb_val_000000.bin and nanoGPT's val.bin
_VALIDATION, _TEST = (re.compile(rf"(.*[_.-])?({word})([_.-]?\d+)?", re.I) for word in ("val|valid|validation", "test"))
# Text files of a data set: wiki.valid.raw, test.csv.gz, train-00000-of-00002.parquet
_SPLIT = re.compile(
    r"(?:.*[_.-])?(train|val|test)(?:id|idation)?(?:[_.-]?\d+(?:-of-\d+)?)?\.(?:txt|raw|[ct]sv|jsonl?|parquet)(?:\.gz)?"
)


@dataclass(frozen=True)
class Inputs:
    train: Dataset | None
    val: Dataset | None
    files: list[Path]  # the files that `train` comes from
    left_out: list[str]  # a warning for each kind of file that a flag matched, and that is not used
    note: str  # how many documents there are, if several, and how chats or several fields have been read
    val_bytes: int  # the size of the text, if `val` is a whole text; else 0
    reading: int  # the version of the way that files were read


class _Finder:
    """Finds the files that the flags name, except those that a folder or a glob includes by accident."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer, V: int, reading: int, filtering: bool) -> None:
        self._settings, self._tokenizer, self._V = settings, tokenizer, V
        self._reading, self._sifting = reading, filtering
        self.notes, self.text_bytes, self.documents = dict[str, str](), 0, 0
        self.used, self.left_out = list[Path](), list[str]()

    def _without(self, files: list[Path], unwanted: list[Path], why: str) -> list[Path]:
        """Removes the unwanted files. If no file would be left, the user meant them, so all are kept."""
        if not (self._sifting and unwanted and (kept := sorted(set(files) - set(unwanted), key=str))):
            return files
        more = f" and {len(unwanted) - 1} more" if len(unwanted) > 1 else ""
        self.left_out.append(f"left out of {why}: {unwanted[0]}{more}")
        return kept

    def files(self, flag: str, inside: str) -> list[Path]:
        pattern, output_dir = getattr(self._settings, flag), self._settings.output_dir
        files = find_files(pattern, f"--{flag}", inside) if pattern else []
        output = Path(output_dir).resolve() if output_dir else None
        ours = [path for path in files if written_by_a_run(path, output) or written_by_a_run(path.parent, output)]
        files = self._without(files, ours, f"--{flag}, as the output of a run")
        folders = {path.parent for path in files}
        in_output = {folder for folder in folders if output and folder.resolve().is_relative_to(output)}
        below = [path for path in files if path.parent in in_output]
        return self._without(files, below, f"--{flag}, for being in --output_dir")

    def _for_training(self, flag: str, files: list[Path], val: list[Path], named: list[Path]) -> list[Path]:
        """Removes the files that are in `val`, and the files `named` for validation or testing."""
        identities = set(map(_identity, val))
        held = [path for path in files if _identity(path) in identities] + named
        kept = self._without(files, list(dict.fromkeys(held)), f"--{flag}, as validation or test data")
        if both := [path for path in kept if _identity(path) in identities]:
            warn(f"{both[0]} is trained on, so its validation loss says nothing about new text")
        return kept

    def _shards_of(self, flag: str) -> list[Path]:
        """A folder with both .bin and .npy files may hold the same tokens twice, so only one kind is taken."""
        folder = Path(getattr(self._settings, flag))
        if not (getattr(self._settings, flag) and any(folder.glob("*.npy"))):
            return self.files(flag, "*.bin")
        if not any(folder.glob("*.bin")):
            return self.files(flag, "*.npy")
        warn(f"--{flag} takes only the .bin files of {folder}; for the others, give '{folder}/*.npy'")
        return self.files(flag, "*.bin")

    def _text_files(self) -> tuple[list[Path], list[Path]]:
        """The files for training, and the files for validation."""
        s, train, val = self._settings, self.files("input_text", "**/*"), self.files("input_val_text", "**/*")
        if s.inference_only:
            if not val and (held := held_out_files(train)[0]):
                warn(f"all {len(train)} files are scored as one; to score only {held[0]}, name that")
            return train, val
        for_validation, for_testing = held_out_files(train) if self._reading > 1 else ([], [])
        kept = self._for_training("input_text", train, val, for_validation + for_testing)
        return kept, val or [path for path in for_validation if path not in kept and not s.input_val_bin]

    def _tokens_of(self, files: list[Path], template: str, version: int) -> Shard:
        s, tokenizer = self._settings, self._tokenizer
        tokenizer.require_usable()
        if tokenizer.usable_size > self._V:
            raise UserError(
                f"{tokenizer} has {tokenizer.usable_size:,} tokens, and the model has {self._V:,}; drop --tokenizer"
            )
        how = s.encoding, s.text_field, template, s.separator, version
        shard = text.tokenize_once(files, tokenizer, *how)
        self.notes, self.text_bytes, self.documents = shard.notes | self.notes, shard.text_bytes, shard.documents
        return shard

    def shard_files(self) -> tuple[list[Path], list[Path]]:
        """The files for training, and the files for validation."""
        train, val = self._shards_of("input_bin"), self._shards_of("input_val_bin")
        if for_validation := _named(val, _VALIDATION):
            for_training = [path for path in val if path not in for_validation and "train" in path.name.lower()]
            val = self._without(val, for_training, "--input_val_bin, as training data")
        if self._settings.inference_only:
            if not val and 0 < len(held := _named(train, _VALIDATION, _TEST)) < len(train):
                warn(f"all {len(train)} shards are scored as one; to score only {held[0]}, name that")
            return train, val
        kept = self._for_training("input_bin", train, val, _named(train, _VALIDATION, _TEST))
        if not (val or self._settings.input_val_text):
            val = [path for path in _named(train, _VALIDATION) if path not in kept]
        self.used = kept
        return kept, val

    def shards(self) -> tuple[list[Shard], list[Shard]]:
        s = self._settings
        train, val = ([open_shard(path) for path in files] for files in self.shard_files())
        text_files, val_files = self._text_files()
        if val_files:
            template = template_for(val_files, s.text_template) if s.input_text else s.text_template
            val = [self._tokens_of(val_files, template, READING_VERSION)]
        if s.inference_only and val:
            if s.input_bin or s.input_text:
                flag = "--input_val_text" if val_files else "--input_val_bin"
                warn(f"only {flag} is scored; drop it to score {s.data_name}")
            return [], val
        if s.input_text or not (train or s.inference_only):
            self.used = text_files
            train = [whole := self._tokens_of(self.used or text.stdlib_files(), s.text_template, self._reading)]
            held = min(whole.count // 10, _MAX_HELD_OUT)  # the last tenth, if that is enough for one sequence
            if held > s.sequence_length and not (val or s.inference_only):
                rest = whole.count - held
                train, val = [Shard(whole.path, 0, rest)], [Shard(whole.path, 2 * rest, held)]
        return ([], train) if s.inference_only else (train, val)


def held_out_files(files: list[Path]) -> tuple[list[Path], list[Path]]:
    """The text files that are named for validation, and for testing, if others are named for training."""
    named = {path: match[1] for path in files if (match := _SPLIT.fullmatch(path.name.lower()))}
    named = named if "train" in named.values() else {}
    return [path for path in named if named[path] == "val"], [path for path in named if named[path] == "test"]


def template_for(validation: list[Path], template: str) -> str:
    """The template for the validation files. They may be plain text even if the training records need a template."""
    return template if any(text.holds_records(path) for path in validation) else ""


def _named(files: list[Path], *patterns: re.Pattern[str]) -> list[Path]:
    return [path for path in files if any(pattern.fullmatch(path.stem) for pattern in patterns)]


def _identity(path: Path) -> tuple[int, int]:
    """Equal for all paths that lead to one file."""
    status = os.stat(path)
    return status.st_dev, status.st_ino


def open_inputs(
    settings: Settings, tokenizer: Tokenizer, V: int, reading: int = READING_VERSION, filtering: bool = True
) -> Inputs:
    """Without `filtering`, every file that a flag matches is used, as it was in the first release."""
    T, total = settings.sequence_length, settings.total_batch_size
    finder = _Finder(settings, tokenizer, V, reading, filtering)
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
    if val and val.rows == 0 and not (settings.inference_only and val.n_targets):
        name = settings.input_val_bin or settings.input_val_text or val.shards[0].path
        raise UserError(f"{name} is too short for one sequence of {T} tokens; lower --sequence_length")
    chat = finder.notes.pop("chat", "")
    for warning in finder.notes.values():
        warn(warning)
    if chat and any(b"chat_template" in name.encode() + content for name, content in tokenizer.files.items()):
        warn("the tokenizer's chat template is not applied; to train with it, write the text with it")
    note = f"{finder.documents:,} documents" if finder.documents > 1 and settings.input_text else ""
    if chat or settings.text_template:
        how = f"{chat or 'joined by --text_template'}; the loss covers every token, not just the answers"
        note = f"{note}: {how}" if note else how
    val_bytes = finder.text_bytes if settings.inference_only else 0
    return Inputs(train, val, finder.used, finder.left_out, note, val_bytes, reading)
