"""Which files the flags name, and which of them are for training, for validation, or left out."""

import glob
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dist import UserError
from llmpy.console import first_of
from llmpy.hub import refuse_cache_folder
from llmpy.run_folder import written_by_a_run

_SPLIT = re.compile(
    r"\b(?:(?P<train>train(?:ing)?)|(?P<val>val|valid|validation|dev|h[eo]ld ?out)"
    r"|(?P<test>test(?:ing)?|eval(?:uation)?))(?:sets?|data|dataset)?\b"
)
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|dataset_(infos?|dict)\.json|cache-\w+\.arrow", re.IGNORECASE)


def splits_in(name: str) -> list[str]:
    """The splits that the words of a name stand for. The words of myTest_2.csv are my, test and csv."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return [str(match.lastgroup) for match in _SPLIT.finditer(" ".join(words))]


def _split_of(below: Path) -> str:
    """In a file's name the last such word counts. A folder that is also named for training holds nothing out."""
    named = splits_in(below.name)[-1:]
    for words in map(splits_in, below.parent.parts):
        named += ["train"] if "train" in words else words
    return next((split for split in ("test", "val", "train") if split in named), "")


def _matches(pattern: str, top: Path) -> Iterator[Path]:
    for path in map(Path, glob.iglob(pattern, recursive=True)):
        if len(path.parts) > len(top.parts) + 30:
            raise UserError(f"{path} is over 30 folders deep; remove the link that leads round in a loop")
        if not path.is_dir():
            yield path


def _identity(path: Path) -> tuple[int, int]:
    """Equal for all paths that lead to one file."""
    return path.stat().st_dev, path.stat().st_ino


@dataclass
class Files:
    train: list[Path] = field(default_factory=list)
    val: list[Path] = field(default_factory=list)
    left_out: dict[Path, str] = field(default_factory=dict)  # each with the reason

    def find(self, flag: str, pattern: str, output_dir: str = "") -> dict[Path, str]:
        """The data that a path, a folder or a glob names, in order. Each file has its split, or ""."""
        path, output = Path(pattern), Path(output_dir).resolve() if output_dir else None
        if not pattern or path.is_file():
            return {path: ""} if pattern else {}
        refuse_cache_folder(path)
        top = next(folder for folder in [path, *path.parents] if folder.is_dir())
        inside = "**/*" if not flag.endswith("_bin") else "*.bin" if any(top.glob("*.bin")) else "*.npy"
        names = _matches(f"{glob.escape(pattern)}/{inside}" if path == top else pattern, top)
        found: dict[Path, str] = {}
        for file in sorted(names, key=str):
            in_output = output and top.resolve() in output.parents and file.parent.resolve().is_relative_to(output)
            is_bookkeeping = file.name == "state.json" and file.with_name("dataset_info.json").exists()
            if not file.exists():
                self.left_out[file] = "a link to a file that is not there"
            elif in_output or written_by_a_run(file, output) or written_by_a_run(file.parent, output):
                self.left_out[file] = "the output of a run"
            elif is_bookkeeping or _NOT_DATA.fullmatch(file.name):
                self.left_out[file] = "part of a data set that is not its data"
            else:
                found[file] = _split_of(file.relative_to(top))
        if not found:
            raise UserError(f"{flag} {pattern} matches no file of data; check the path, and put a glob in quotes")
        is_typed = path != top and set(found.values()) <= set(splits_in(path.name)[-1:])  # as in 'test-*.csv'
        return dict.fromkeys(found, "") if is_typed else found


def choose_files(train: tuple[str, str], val: tuple[str, str], output_dir: str = "", scoring: bool = False) -> Files:
    """`train` and `val` are each a flag and its value. With `scoring`, `val` of the result is what is scored."""
    files = Files()
    given = files.find(*train, output_dir)
    for_validation = files.find(*val, output_dir) or (given if scoring else {})
    named = {split: [x for x in for_validation if for_validation[x] == split] for split in ("train", "val", "test")}
    files.val = (named["train"] and (named["val"] or named["test"])) or list(for_validation)  # of a whole data set
    if not scoring:
        files.val = files.val or [path for path in given if given[path] == "val"]
        held_out = {_identity(path) for path in files.val + [x for x in given if given[x] in ("val", "test")]}
        files.train = [path for path in given if _identity(path) not in held_out or path == Path(train[1])]
        if given and not files.train:
            raise UserError(
                f"every file of {' '.join(train)} is for validation or testing: {first_of(list(given))}. To train on "
                "such a file, give its own path"
            )
    for used in files.train, files.val:  # one path for each file. A path that is not a link is preferred
        used[:] = sorted({_identity(x): x for x in sorted(used, key=Path.is_symlink)[::-1]}.values(), key=str)
    for path in sorted((given | for_validation).keys() - {*files.train, *files.val}):
        files.left_out[path] = "the data of another split, or a second path to a file"
    return files
