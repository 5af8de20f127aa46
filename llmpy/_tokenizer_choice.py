"""Which tokenizer a run uses. --tokenizer, the model and the shards may each have a word, and they must agree."""

import os
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from dist import UserError
from llmpy import _nanogpt, _tokenizer_files, checkpoints, data, hf_model, hub, llmc
from llmpy._one_checkpoint import CheckedSource
from llmpy._own_tokenizer import Own, Unusable
from llmpy._tokenizer_files import AS_WRITTEN, SETTINGS, VOCABULARIES
from llmpy.settings import PRETRAINED
from llmpy.tokenizer import BYTE_VOCAB, GPT2_FILES, Tokenizer
from train_gpt2 import GPT2_VOCAB, Config

Source = hf_model.Source | llmc.Source | _nanogpt.Source

BUILT_IN = ("gpt2", "bytes")
BESIDE_SHARDS = "tokenizer"  # the folder in which dev.prepare_data leaves any other
_CHOICES = "give gpt2, bytes, a tokenizer.json, nanoGPT's meta.pkl, or the folder or hub id of a model or a tokenizer"
_PADDED_GPT2 = Config(1, 1, 1).Vp


def _files_of(repo: str, remarks: list[str]) -> dict[str, bytes]:
    """Empty if it has no vocabulary."""
    paths, failure = hub._fetch_any(repo, VOCABULARIES + SETTINGS)
    if failure and not ("tokenizer.json" in paths or paths.keys() >= GPT2_FILES.keys()):
        raise UserError(failure)
    if failure:
        remarks.append(f"the hub does not answer, so of the tokenizer's files only {', '.join(paths)} are used")
    return _contents(paths) if paths.keys() & set(VOCABULARIES) else {}


def _contents(paths: dict[str, Path]) -> dict[str, bytes]:
    try:
        return {name: path.read_bytes() for name, path in paths.items()}
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}; copy or download it again") from error


def named(name: str, V: int | None = None, remarks: list[str] | None = None) -> Tokenizer:
    """Whatever --tokenizer takes. `V` is the model's, if there is one already."""
    remarks, path = [] if remarks is None else remarks, Path(name)
    if name in BUILT_IN or hf_model.is_openais(name):
        return Tokenizer(name if name in BUILT_IN else "gpt2")
    if path.is_dir() and not any((path / file).exists() for file in VOCABULARIES):
        path = next(reversed(checkpoints.in_folder(path)), path / "meta.pkl" if (path / "meta.pkl").exists() else path)
    if not path.exists() and (path.suffix in (".json", ".pkl", ".txt") or not hf_model._HUB_ID.fullmatch(name)):
        raise UserError(f"--tokenizer {name}: no such file or folder; {_CHOICES}")
    if path.suffix == ".pkl":
        found = _nanogpt.characters(path, V)
    else:
        try:
            files = _files_at(path, remarks) if path.exists() else _files_of(name, remarks)
        except UserError as error:
            raise UserError(f"--tokenizer {name}: {error}. For another, {_CHOICES}") from error
        if not files:
            raise UserError(f"--tokenizer {name} has no vocabulary, such as a tokenizer.json; {_CHOICES}")
        found = _tokenizer_files.read(name, files, {}, V, remarks, lenient=True)
    found._require()
    return found


def _files_at(path: Path, remarks: list[str]) -> dict[str, bytes]:
    """A file that has one of the usual names is read with those that go with it."""
    if path.is_dir():
        return _files_of(str(path), remarks)
    if path.name not in VOCABULARIES:
        return _contents({"tokenizer.json": path})
    wanted = [*(GPT2_FILES if path.name in GPT2_FILES else [path.name]), *SETTINGS]
    return _contents(hub._fetch_any(str(path.parent), wanted)[0])


def _of_shards(patterns: list[str], V: int | None, remarks: list[str]) -> Tokenizer | None:
    """Shards hold only ids. But nanoGPT and dev.prepare_data leave the tokenizer beside them."""
    found: dict[Path, Tokenizer | None] = {}
    for pattern in filter(None, patterns):
        with suppress(UserError):  # what is wrong with the flag is said when the data is opened; a plan needs none
            folders = dict.fromkeys(path.parent for path in data.find_files(pattern, ""))
            found |= {folder: _beside(folder, V, remarks) for folder in folders if folder not in found}
    first = next(filter(None, found.values()), None)
    for folder, other in found.items():
        if first and not other:
            remarks.append(f"the shards in {folder} do not say whose tokens they hold, and are taken to be of {first}")
        elif first and other and other._key != first._key:
            raise UserError(f"some shards were made with {first}, and some with {other}; make them all with one")
    return first


def _beside(folder: Path, V: int | None, remarks: list[str]) -> Tokenizer | None:
    if (folder / "meta.pkl").is_file():
        return _nanogpt.characters(folder / "meta.pkl", V)
    if (folder / BESIDE_SHARDS / "tokenizer.json").is_file():
        files = _files_of(where := str(folder / BESIDE_SHARDS), remarks)
        return _tokenizer_files.read(where, files, {"tokenizer_class": AS_WRITTEN}, V, remarks)
    return None


def _of_model(source: Source, name: str, remarks: list[str]) -> Tokenizer | None:
    """None if it has no files that say."""
    V = source.config.V
    if isinstance(source, _nanogpt.Source):
        return next((_nanogpt.characters(path, V) for path in source.metas() if path.is_file()), None)
    if isinstance(source, llmc.Source):
        return None
    if source.repo in [f"openai-community/{size}" for size in PRETRAINED] and not os.path.exists(source.repo):
        return Tokenizer("gpt2")
    try:
        files = _files_of(source.repo, remarks)
    except UserError as error:
        return Unusable(str(error))
    if not files and isinstance(source, CheckedSource):  # the first release kept nothing of nanoGPT's characters
        return _of_shards([source.trained_on("input_bin") or ""], V, remarks)
    name = f"./{name}" if name in BUILT_IN else name
    return _tokenizer_files.read(name, files, source._stored, V, remarks) if files else None


def _assumed(source: Source, name: str, remarks: list[str]) -> Tokenizer:
    """For a model that has no tokenizer files."""
    V = source.config.V
    if isinstance(source, CheckedSource) and (recorded := source.trained_on("tokenizer")) in BUILT_IN:
        return Tokenizer(recorded)
    if V == BYTE_VOCAB or GPT2_VOCAB <= V <= _PADDED_GPT2:
        found = Tokenizer("bytes" if V == BYTE_VOCAB else "gpt2")
        if isinstance(source, hf_model.Source):
            remarks.append(f"{name} has no tokenizer files, so by its size it is taken to use --tokenizer {found.name}")
        return found
    return Unusable(
        f"{name} has {V:,} tokens, and no tokenizer files to say what they are; with --tokenizer, {_CHOICES}"
    )


def choose(asked: Namespace, source: Source | None, resuming: bool, remarks: list[str]) -> Tokenizer:
    """On resuming, `source` is the checkpoint, and `asked` has the settings that it was saved with."""
    V, given, said = source.config.V if source else None, asked.tokenizer, list[str]()
    name = str(source.repo) if resuming and isinstance(source, hf_model.Source) else asked.model
    own = _of_model(source, name, said) if source else None
    if not given or resuming:
        remarks += said
    shards = _of_shards([asked.input_bin, asked.input_val_bin], V, remarks)
    if resuming and given not in BUILT_IN:
        chosen = own or Unusable(f"{name} has no tokenizer files; to give it some, use --model with --tokenizer")
    elif given:
        chosen = _despite(own, named(given, V, remarks), name, [] if resuming else remarks)
        if isinstance(chosen, Unusable) and not resuming and asked.sample_every != 0:
            chosen._require()
    elif source:
        chosen = own or shards or _assumed(source, name, remarks)
        if not own and isinstance(shards, Own) and shards.size != V:
            remarks.append(
                f"{name} has {V:,} tokens and no tokenizer files, and is given the {shards.size:,} of {shards}"
            )
    else:
        chosen = shards or Tokenizer("bytes" if asked.model == "tiny" else "gpt2")
    unmarked = (asked.input_bin or asked.input_val_bin) and not (shards or given)
    if unmarked and isinstance(chosen, Own) and not _tokenizer_files.begins_as_gpt2(chosen):
        remake = f"if they are not, make them again with python -m dev.prepare_data --tokenizer {chosen.name}"
        remarks.append(f"the shards do not say whose tokens they hold, and are taken to be of {chosen}; {remake}")
    if not shards or shards._key == chosen._key or isinstance(chosen, Unusable):
        return chosen

    made = shards.reason if isinstance(shards, Unusable) else f"the shards were made with {shards}"
    if given in BUILT_IN:  # as the first release took them. They can be learnt, but not read
        return Unusable(f"{made}, and --tokenizer {given} would garble them; in a new run, drop that flag")
    if not (given or isinstance(shards, Unusable)):
        raise UserError(
            f"{made}, and {name} has another; make them again with python -m dev.prepare_data --tokenizer {name}, or "
            f"give the text to --input_text. To retrain the model on their tokens, add --tokenizer {shards.name}"
        )
    remarks.append(f"{made}. They are taken to be of {chosen}")
    return chosen


def _despite(own: Tokenizer | None, given: Tokenizer, model: str, remarks: list[str]) -> Tokenizer:
    """--tokenizer beside a model's own."""
    if own is None or (isinstance(own, Unusable) and not own._files):
        return given
    if own._key == given._key:
        return own
    if given._key == "gpt2" and isinstance(own, Own) and not _tokenizer_files.begins_as_gpt2(own):
        fix = f"drop --tokenizer, and make any shards with python -m dev.prepare_data --tokenizer {model}"
        return Unusable(f"{model} has a vocabulary of its own, and not GPT-2's; {fix}", own._files)
    if given.name != model:  # which is how to have its own taken as it is written
        remarks.append(f"{model} has a tokenizer of its own, and --tokenizer {given.name} takes its place")
    return given
