"""Which files the flags name, and which of them are for training, for validation, or left out."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dist import UserError
from llmpy.console import warn
from llmpy.data.documents import READING_VERSION
from llmpy.hub import refuse_cache_folder
from llmpy.run_folder import written_by_a_run

# The words that name a split. They are the ones that Hugging Face's datasets library knows.
_SPLITS = dict.fromkeys(["train", "training"], "train") | dict.fromkeys(["val", "valid", "validation", "dev"], "val")
_SPLITS |= dict.fromkeys(["test", "testing", "eval", "evaluation"], "test")
# llm.c's fineweb_val_000000.bin and nanoGPT's val.bin, without the suffix. These count even if no shard is named train.
_HELD_OUT_SHARD = re.compile(r"(?:.*[_.-])?(val|valid|validation|test)(?:[_.-]?\d+)?")
_SPLIT_IN_VERSION_2 = re.compile(
    r"(?:.*[_.-])?(train|val|test)(?:id|idation)?(?:[_.-]?\d+(?:-of-\d+)?)?\.(?:txt|raw|[ct]sv|jsonl?|parquet)(?:\.gz)?"
)


def _folders_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The folders that ** matches. A link is followed, unless it leads back to a folder that the path has passed."""
    if (real := folder.resolve()) not in above:
        yield folder
        for name in glob.glob(os.path.join(glob.escape(str(folder)), "*", "")):
            yield from _folders_below(Path(name), (*above, real))


def _glob(pattern: Path) -> Iterator[str]:
    """As glob.glob, which would go round a loop of links 40 times, and would never finish with two loops."""
    if "**" not in pattern.parts:
        yield from glob.glob(str(pattern))
        return
    at = pattern.parts.index("**")
    for top in glob.glob(os.path.join(Path(*pattern.parts[:at]), "")):
        for folder in _folders_below(Path(top)):
            yield from _glob(Path(glob.escape(str(folder)), *pattern.parts[at + 1 :] or "*"))


def _matches(pattern: str, flag: str, inside: str, version: int = READING_VERSION) -> tuple[list[Path], list[Path]]:
    """The files, and the links that lead to nothing."""
    path = Path(os.path.expanduser(pattern))
    if path.is_file():
        return [path], []
    wanted = Path(glob.escape(str(path))) / inside if path.is_dir() else path
    if version > 2:
        refuse_cache_folder(path)
    names = sorted(_glob(wanted) if version > 2 else glob.glob(str(wanted), recursive=True))
    files, broken = [], []
    for name in names:
        if os.path.isfile(name):
            files.append(Path(name))
        elif not os.path.exists(name):
            broken.append(Path(name))
    if not files:
        raise UserError(f"{flag} {pattern} matches no file; check the path, and put a glob in quotes")
    return files, broken


def _identity(path: Path) -> tuple[int, int]:
    """Equal for all paths that lead to one file."""
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _distinct(files: list[Path]) -> list[Path]:
    """One path for each file. A path that is not a link is preferred."""
    return sorted({_identity(path): path for path in sorted(files, key=Path.is_symlink)[::-1]}.values(), key=str)


def find_files(pattern: str, flag: str, inside: str = "*") -> list[Path]:
    """The files that a path, a folder or a glob names, sorted. In a folder, only files that match `inside`."""
    return _distinct(_matches(pattern, flag, inside)[0])


def first_of(files: list[Path]) -> str:
    return f"{files[0]} and {len(files) - 1} more" if len(files) > 1 else str(files[0])


def _is_bookkeeping(path: Path) -> bool:
    """The datasets library keeps these beside its data. A cache-*.arrow is a changed copy of the data."""
    if re.fullmatch(r"state\.json|cache-.*\.arrow", path.name):
        return (path.parent / "dataset_info.json").exists()
    return path.name in ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")


class Given(NamedTuple):
    """A flag that names data, and its value."""

    flag: str
    pattern: str

    @property
    def shards(self) -> bool:
        return self.flag.endswith("_bin")


def _split_of(words: list[str]) -> str:
    """The split that a path's words name, or "". A held-out split wins, so that it is never trained on."""
    parts = " ".join(words).split("/")
    *folders, name = ({_SPLITS[word] for word in part.split() if word in _SPLITS} for part in parts)
    if len(name) > 1:  # train_val.csv is not safe to train on, nor to validate on
        return "test"
    named = name.union(*(x for x in folders if len(x) == 1 or "train" not in x))  # train_test_split/ says nothing
    return next((split for split in ("test", "val", "train") if split in named), "")


def _splits_by_words(files: list[Path], given: Given) -> dict[Path, str]:
    """A split is a whole word in a file's path below the folder given."""
    path = Path(os.path.expanduser(given.pattern))
    depth = next(len(folder.parts) for folder in [path, *path.parents] if folder.is_dir())
    words = {file: re.findall(r"[^\W\d_]+|/", "/".join(file.parts[depth:]).lower()) for file in files}
    words = {file: found for file, found in words.items() if _SPLITS.keys() & found}
    for_training = {file for file in words if "train" in map(_SPLITS.get, words[file])}
    # Words at the start of every path say nothing, such as "test" in my_test.train.txt and my_test.valid.txt.
    shared = len(os.path.commonprefix(list(words.values())))
    splits = {
        file: _split_of(found[shared:]) or ("train" if file in for_training else _split_of(found))
        for file, found in words.items()
    }
    if for_training and all(splits[file] != "train" for file in for_training):
        raise UserError(
            f"{min(for_training)} is named for training, and also for validation or testing; rename it, or give "
            f"{given.flag} only the files that you mean, with a glob in quotes"
        )
    return splits


def _splits_before_version_3(files: list[Path], given: Given, version: int) -> dict[Path, str]:
    if given.shards:
        return {path: "train" for path in files if "train" in path.name.lower()}
    matches = {path: _SPLIT_IN_VERSION_2.fullmatch(path.name.lower()) for path in files if version == 2}
    return {path: match[1] for path, match in matches.items() if match}


def _splits(files: list[Path], given: Given, version: int) -> dict[Path, str]:
    """Gives "train", "val" or "test" for each file that is named for a split, if one is named for training."""
    splits = _splits_by_words(files, given) if version > 2 else _splits_before_version_3(files, given, version)
    splits = splits if "train" in splits.values() else {}
    if given.shards:
        splits |= {path: _SPLITS[x[1]] for path in files if (x := _HELD_OUT_SHARD.fullmatch(path.stem.lower()))}
    return splits


class Files:
    """Divides the files that the flags name into `train`, `val` and `left_out`.

    With `scoring`, nothing is held out of `train`, and `val` replaces it. Without `filtering`, every file that
    a flag matches is used, as it was in the first release.
    """

    def __init__(
        self,
        train: Given,
        val: Given,
        output_dir: str = "",
        scoring: bool = False,
        version: int = READING_VERSION,
        filtering: bool = True,
    ) -> None:
        self._output = Path(output_dir).resolve() if output_dir else None
        self._version, self._filtering, self._matched = version, filtering, list[Path]()
        self.warnings: list[str] = []  # one for each reason to leave files out
        self.train, self.val = self._find(train), self._for_validation(self._find(val), val)
        splits = _splits(self.train, train, version)
        held_out = [path for path in self.train if splits.get(path) in ("val", "test")]
        if not scoring:
            self._hold_out(held_out, train.flag)
            kept = set(self.train)
            self.val = self.val or [path for path in held_out if splits[path] == "val" and path not in kept]
        elif self.val:
            self.train = []
        elif 0 < len(held_out) < len(self.train):
            kind = "shards" if train.shards else "files"
            warn(f"all {len(self.train)} {kind} are scored as one; to score only {held_out[0]}, name that")
        if version > 2:
            self.train, self.val = self._once_each(self.train), self._once_each(self.val)
        if version > 2 and not scoring and len(self.train) > 1:
            self._warn_of_doubtful_names(train, splits)

    @property
    def left_out(self) -> list[Path]:
        """Data comes first, so that the banner's example is a file that matters."""
        return sorted(set(self._matched) - {*self.train, *self.val}, key=lambda x: (_is_bookkeeping(x), str(x)))

    def _without(self, files: list[Path], unwanted: Iterable[Path], why: str) -> list[Path]:
        """Removes the unwanted files. If no file would be left, the user meant them, so all are kept."""
        unwanted = sorted(set(unwanted), key=str)
        if not (self._filtering and unwanted and (kept := sorted(set(files) - set(unwanted), key=str))):
            return files
        self.warnings.append(f"left out {why}: {first_of(unwanted)}")
        return kept

    def _find(self, given: Given) -> list[Path]:
        """The files that a flag names, except those that are not data."""
        (flag, pattern), output, inside = given, self._output, "**/*"
        if not pattern:
            return []
        if given.shards:  # a folder with both .bin and .npy files may hold the same tokens twice, so take one kind
            inside, *others = [kind for kind in ("*.bin", "*.npy") if any(Path(pattern).glob(kind))] or ["*.bin"]
            if others:
                warn(f"{flag} takes only the .bin files of {pattern}; for the others, give '{Path(pattern)}/*.npy'")
        files, broken = _matches(pattern, flag, inside, self._version)
        self._matched += files + broken
        if broken:
            warn(f"left out of {flag}, as a link to a file that is not there: {first_of(broken)}")
        ours = [path for path in files if written_by_a_run(path, output) or written_by_a_run(path.parent, output)]
        files = self._without(files, ours, f"of {flag}, as the output of a run")
        folders = {path.parent for path in files}
        in_output = {folder for folder in folders if output and folder.resolve().is_relative_to(output)}
        below = [path for path in files if path.parent in in_output]
        files = self._without(files, below, f"of {flag}, for being in --output_dir")
        bookkeeping = filter(_is_bookkeeping, files) if self._version > 2 else []
        return self._without(files, bookkeeping, f"of {flag}, as the datasets library's own files")

    def _for_validation(self, files: list[Path], given: Given) -> list[Path]:
        """If the flag for validation names a whole data set, only its held-out split is meant."""
        splits = _splits(files, given, self._version)
        present = set(splits.values())
        if self._version > 2:
            unwanted = {"train", "test"} if {"train", "val"} <= present else {"train"} if len(present) > 1 else set()
        else:
            unwanted = {"train"} if given.shards and "val" in present else set()
        others = [path for path in splits if splits[path] in unwanted]
        return self._without(files, others, f"of {given.flag}, as training or test data")

    def _hold_out(self, named: list[Path], flag: str) -> None:
        """Removes from training the validation files and the files `named` for a held-out split, by any path."""
        if not (self.val or named):
            return
        validated = set(map(_identity, self.val))
        held = validated | set(map(_identity, named)) if self._version > 2 else validated
        unwanted = named + [path for path in self.train if _identity(path) in held]
        self.train = self._without(self.train, unwanted, f"of {flag}, as validation or test data")
        if both := [path for path in self.train if _identity(path) in validated]:
            warn(f"{both[0]} is trained on, so its validation loss says nothing about new text")

    def _warn_of_doubtful_names(self, given: Given, splits: dict[Path, str]) -> None:
        if "train" in splits.values():
            doubtful, why = [path for path in self.train if path not in splits], "it is not named for training"
        else:
            doubtful, why = list(_splits_by_words(self.train, given)), "it is named for validation or testing"
        if doubtful:
            fix = "If that is wrong, name only the training files, with a glob in quotes"
            warn(f"{first_of(doubtful)}: trained on, although {why}. {fix}")

    def _once_each(self, files: list[Path]) -> list[Path]:
        return self._without(files, set(files) - set(_distinct(files)), "because another path leads to the same file")
