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
    r"\b(?:(?P<train>train(?:ing)?)|(?P<val>val|valid|validation|dev(?:el)?|h[eo]ld ?out)"
    r"|(?P<test>test(?:ing|a|b)?|eval(?:uation)?))(?:sets?|data|dataset)?\b"
)
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|(state|dataset_(infos?|dict))\.json|cache-\w+\.arrow", re.I)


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
            if not file.exists():
                self.left_out[file] = "a link to a file that is not there"
            elif in_output or written_by_a_run(file, output) or written_by_a_run(file.parent, output):
                self.left_out[file] = "the output of a run"
            elif _NOT_DATA.fullmatch(file.name):
                self.left_out[file] = "part of a data set that is not its data"
            else:
                found[file] = _split_of(file.relative_to(top))
        if not found:
            raise UserError(f"{flag} {pattern} matches no file of data; check the path, and put a glob in quotes")
        is_typed = path != top and set(found.values()) <= set(splits_in(path.name)[-1:])  # as in 'test-*.csv'
        return dict.fromkeys(found, "") if is_typed else found


def choose_files(train: tuple[str, str], val: tuple[str, str], output_dir: str = "", scoring: bool = False) -> Files:
    """`train` and `val` are each a flag and its value. With `scoring`, `val` of the result is what is scored."""

    def named(found: dict[Path, str], *splits: str) -> list[Path]:
        return [path for path in found if found[path] in splits]

    files = Files()
    given = files.find(*train, output_dir)
    other = files.find(*val, output_dir) or (given if scoring else {})
    files.val = named(other, "val") or named(other, "test") or list(other) or named(given, "val")
    if not scoring:
        held_out = {path.resolve() for path in files.val + named(given, "val", "test")}
        # Beside the splits of a data set, a file with no such word may be the whole of the data
        wanted = (named(given, "val", "test") and named(given, "train")) or named(given, "train", "")
        files.train = [path for path in wanted if path.resolve() not in held_out or path == Path(train[1])]
        if given and not files.train:
            fix = "To train on such a file, rename it or give its own path"
            raise UserError(f"every file of {' '.join(train)} is held out: {first_of(list(given))}. {fix}")
    for used in files.train, files.val:  # one path for each file. A path that is not a link is preferred
        used[:] = sorted({x.resolve(): x for x in sorted(used, key=Path.is_symlink)[::-1]}.values(), key=str)
    targets = {path.resolve() for path in files.train + files.val}
    for path in sorted((given | other).keys() - {*files.train, *files.val}):
        files.left_out[path] = "a second path to a file" if path.resolve() in targets else "not named for this split"
    return files
