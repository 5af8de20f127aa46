"""Finds a tokenizer: from what --tokenizer names, from a model's files, or beside token shards."""

from pathlib import Path
from typing import Any

from dist import UserError
from llmpy import hub, run_folder
from llmpy.console import warn
from llmpy.tokenizer.builtin import BYTE_VOCAB, GPT2_FILES, Tokenizer, tokenizer_for
from llmpy.tokenizer.characters import read_meta_pkl
from llmpy.tokenizer.files import AS_WRITTEN, SENTENCEPIECE, SETTINGS, VOCABULARIES, read_tokenizer
from llmpy.tokenizer.huggingface import MissingTokenizer
from train_gpt2 import GPT2_VOCAB, Config

BUILT_IN = ("gpt2", "bytes")
BESIDE_SHARDS = "tokenizer"  # the folder in which dev.prepare_data leaves any other
_CHOICES = "give gpt2, bytes, a tokenizer.json, nanoGPT's meta.pkl, or the folder or hub id of a model or a tokenizer"
_PADDED_GPT2 = Config(1, 1, 1).Vp


def _files_of(repo: str) -> dict[str, bytes]:
    """The tokenizer's files in a folder or on the hub. Empty if there is no vocabulary."""
    paths, failure = hub.fetch_existing(repo, VOCABULARIES + SETTINGS)
    if failure and not ("tokenizer.json" in paths or paths.keys() >= GPT2_FILES.keys()):
        raise UserError(failure)
    if failure:
        warn(f"the hub does not answer, so of the tokenizer's files only {', '.join(paths)} are used: {failure}")
    return _contents(paths) if paths.keys() & set(VOCABULARIES) else {}


def _contents(paths: dict[str, Path]) -> dict[str, bytes]:
    for name in paths.keys() - (SENTENCEPIECE if "tokenizer.json" in paths else ()):
        hub.refuse_lfs_pointer(paths[name])
    try:
        return {name: path.read_bytes() for name, path in paths.items()}
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}; copy or download it again") from error


def load_tokenizer(name: str, V: int | None = None) -> Tokenizer:
    """Whatever --tokenizer takes. `V` is the model's, if there is one already."""
    path = Path(name)
    if name in BUILT_IN or hub.is_openais(name):
        return Tokenizer(name if name in BUILT_IN else "gpt2")
    if path.is_dir() and not any((path / file).exists() for file in VOCABULARIES):
        path = next(reversed(run_folder.checkpoints(path)), path / "meta.pkl" if (path / "meta.pkl").exists() else path)
    if not path.exists() and (path.suffix in (".json", ".pkl", ".txt") or not hub.HUB_ID.fullmatch(name)):
        raise UserError(f"--tokenizer {name}: no such file or folder; {_CHOICES}")
    if path.suffix == ".pkl":
        found = read_meta_pkl(path, V)
    else:
        if not path.exists():
            hub.refresh(name, VOCABULARIES)
        try:
            files = _files_at(path) if path.exists() else _files_of(name)
        except UserError as error:
            raise UserError(f"--tokenizer {name}: {error}. For another, {_CHOICES}") from error
        if not files:
            raise UserError(f"--tokenizer {name} has no vocabulary, such as a tokenizer.json; {_CHOICES}")
        found = read_tokenizer(name, files, {}, V, lenient=True)
    found.require_usable()
    return found


def _files_at(path: Path) -> dict[str, bytes]:
    """A file with one of the usual names is read together with its companion files."""
    if path.is_dir():
        return _files_of(str(path))
    if path.name not in VOCABULARIES:
        return _contents({"tokenizer.json": path})
    wanted = [*(GPT2_FILES if path.name in GPT2_FILES else [path.name]), *SETTINGS]
    return _contents(hub.fetch_existing(str(path.parent), wanted)[0])


def tokenizer_beside(shards: Path, V: int | None) -> Tokenizer | None:
    """Shards hold only ids. But nanoGPT and dev.prepare_data leave the tokenizer in the shards' folder."""
    if (shards / "meta.pkl").is_file():
        return read_meta_pkl(shards / "meta.pkl", V)
    if (shards / BESIDE_SHARDS / "tokenizer.json").is_file():
        folder = str(shards / BESIDE_SHARDS)
        return read_tokenizer(folder, _files_of(folder), {"tokenizer_class": AS_WRITTEN}, V)
    return None


def tokenizer_of_model(repo: str, name: str, config: dict[str, Any], V: int) -> Tokenizer | None:
    """From a folder or a hub id, which messages call `name`. None if it has no tokenizer files."""
    try:
        files = _files_of(repo)
    except UserError as error:
        return MissingTokenizer(str(error))
    return read_tokenizer(f"./{name}" if name in BUILT_IN else name, files, config, V) if files else None


def tokenizer_by_size(name: str, V: int) -> Tokenizer:
    """For a model that has no tokenizer files."""
    if V == BYTE_VOCAB or GPT2_VOCAB <= V <= _PADDED_GPT2:
        return Tokenizer(tokenizer_for(V))
    return MissingTokenizer(
        f"{name} has {V:,} tokens, and no tokenizer files to say what they are; with --tokenizer, {_CHOICES}"
    )
