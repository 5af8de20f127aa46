"""Finds a tokenizer's files, and reads them. tokenizer.json alone decides the ids; other files name end-of-text."""

import hashlib
import json
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NoReturn

import numpy as np
import tokenizers

from dist import UserError
from llmpy import cache, hub, run_folder
from llmpy.console import warn
from llmpy.tokenizer.kinds import BUILT_IN, END_OF_TEXT, MAX_VOCAB, HFTokenizer, MissingTokenizer, Tokenizer

SETTINGS, GENERATION, CHAT_TEMPLATE = "tokenizer_config.json", "generation_config.json", "chat_template.jinja"
_AS_WRITTEN = {"tokenizer_class": "PreTrainedTokenizerFast"}  # under this class, transformers follows tokenizer.json
_CLASS_OF = {"vocab.json": "GPT2Tokenizer", "vocab.txt": "BertTokenizer", "tokenizer.model": "LlamaTokenizer"}
_USUAL_ENDS = [END_OF_TEXT, "</s>", "<eos>", "[EOS]", "<|end_of_text|>"]
_BUILT_IN = {"71cca498f566a6fc": "gpt2", "004984005559e1b3": "bytes"}  # by the digest of the vocabulary
_CONVERT = """import transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(".", trust_remote_code=False)
[open(name) for name in tokenizer.vocab_files_names.values() if name != "tokenizer.json"]  # or it would be empty
tokenizer.backend_tokenizer.save("tokenizer.json")"""
BESIDE_SHARDS = "tokenizer"  # the folder that dev.prepare_data writes
_SENTENCEPIECE = ["tokenizer.model", "spiece.model", "sentencepiece.bpe.model"]
_VOCABULARIES = ["tokenizer.json", "vocab.json", "merges.txt", "vocab.txt", *_SENTENCEPIECE]
_COMPANIONS = [SETTINGS, "special_tokens_map.json", "added_tokens.json", CHAT_TEMPLATE]
_CHOICES = "give gpt2, bytes, a tokenizer.json, nanoGPT's meta.pkl, or the folder or hub id of a model or a tokenizer"


def settings_in(files: dict[str, bytes]) -> dict[str, Any]:
    """tokenizer_config.json, with each special token as a string. Older models name those in a file of their own."""
    settings = json.loads(files.get(SETTINGS, b"{}"))
    if "added_tokens_decoder" not in settings:
        settings |= json.loads(files.get("special_tokens_map.json", b"{}"))
    return {key: x["content"] if key.endswith("_token") and isinstance(x, dict) else x for key, x in settings.items()}


def with_fields(files: dict[str, bytes], name: str, fields: dict[str, Any]) -> dict[str, bytes]:
    """The files, with these fields in the JSON file `name`. A file that has them already stays as it is."""
    before = json.loads(files.get(name, b"{}"))
    return files if before | fields == before else files | {name: json.dumps(before | fields, indent=2).encode()}


def _read_tokenizer(name: str, files: dict[str, bytes], config: dict[str, Any], V: int | None) -> Tokenizer:
    """`config` is the model's config.json."""
    try:
        return _read(name, files, config, V)
    except Exception as error:  # the library raises no narrower kind, and a file may hold any JSON
        damaged = f"cannot read the tokenizer of {name} from {', '.join(files)} ({error}); copy or download them again"
        return MissingTokenizer(str(error) if isinstance(error, UserError) else damaged, files)


def _read(name: str, files: dict[str, bytes], config: dict[str, Any], V: int | None) -> Tokenizer:
    settings = settings_in(files)
    listed = [token["content"] for token in settings.get("added_tokens_decoder", {}).values()]
    listed += json.loads(files.get("added_tokens.json", b"{}"))
    if "tokenizer.json" not in files:
        is_plain = set(listed) <= {END_OF_TEXT} and not any(x is True for k, x in settings.items() if "add_" in k)
        if is_plain and (built_in := _built_in(json.loads(files.get("vocab.json", b"{}")))):
            return Tokenizer(built_in, files)
        described = settings if config is _AS_WRITTEN else config | settings
        files = files | {"tokenizer.json": _converted(name, files, described)}

    found = HFTokenizer(name, files, V)
    if (size := found.backend.get_vocab_size(with_added_tokens=V is None)) > (V or MAX_VOCAB):
        room = f"the model has {V:,}" if V else f"the limit is {MAX_VOCAB:,}"
        raise UserError(f"{found} has {size:,} tokens, and {room}; give --tokenizer another")
    if absent := [token for token in listed if token not in found.vocab]:
        raise UserError(f"the tokenizer.json of {name} lacks its added token {absent[0]}; save it with transformers")
    found.eot = _end_of_text(found, settings, config)
    ends = json.loads(files.get(GENERATION, b"{}")).get("eos_token_id")
    ends = ends if isinstance(ends, list) and found.eot in ends else found.eot
    stops = [found.eot, *found.suffix_ids[:1], *found.prefix_ids[:1], *(ends if isinstance(ends, list) else [])]
    found.end_ids = [token for token in dict.fromkeys(stops) if token is not None]

    # The files stay as they are, unless transformers could not find the class or the stop token in them
    named_by_config = config.get("tokenizer_class") and "tokenizer_class" not in settings
    from_an_earlier_release = settings.items() >= (_AS_WRITTEN | {"added_tokens_decoder": {}}).items()
    if SETTINGS not in files or named_by_config or from_an_earlier_release:
        special = {"eos_token": end} if (end := found.decode(found.end_ids[:1])) in found.added_tokens else {}
        inputs = {"model_input_names": ["input_ids", "attention_mask"]}  # a GPT-2 would add token_type_ids to its input
        files = with_fields(files, SETTINGS, _AS_WRITTEN | inputs | special)
    start = found.prefix_ids[0] if found.prefix_ids else found.vocab.get(settings.get("bos_token", ""), found.eot)
    found.files = with_fields(files, GENERATION, {"bos_token_id": start, "eos_token_id": ends})

    splitter = found.backend.pre_tokenizer
    is_plain = isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel) and not splitter.add_prefix_space
    is_plain &= not (found.backend.normalizer or found.prefix_ids or found.suffix_ids)
    return Tokenizer("gpt2", found.files) if is_plain and _built_in(found.vocab) == "gpt2" else found


def _built_in(vocab: dict[str, int]) -> str | None:
    return _BUILT_IN.get(hashlib.sha256(json.dumps(sorted(vocab.items())).encode()).hexdigest()[:16])


def _end_of_text(tokenizer: HFTokenizer, settings: dict[str, Any], config: dict[str, Any]) -> int | None:
    """Many config.json files have the wrong id, so the tokenizer's files come first."""
    ids = [settings.get("llmpy_end_of_text"), tokenizer.vocab.get(settings.get("eos_token", ""))]
    ids += [*tokenizer.suffix_ids[-1:], *sorted(tokenizer.vocab[x] for x in _USUAL_ENDS if x in tokenizer.vocab)]
    ids += np.ravel(config.get("eos_token_id", [])).tolist()
    return next((i for i in ids if isinstance(i, int) and 0 <= i < tokenizer.usable_size), None)


def _converted(name: str, files: dict[str, bytes], settings: dict[str, Any]) -> bytes:
    """A tokenizer.json from transformers. That runs in another folder, where our kernels.py hides nothing from it."""
    kind = settings.get("tokenizer_class") or next(filter(None, map(_CLASS_OF.get, files)), None)
    fix = 'run pip install ".[convert]" if that is missing, or give --tokenizer a tokenizer.json'
    if "auto_map" in settings:
        raise UserError(f"the tokenizer of {name} has code of its own (auto_map); give --tokenizer a tokenizer.json")

    def write(out: IO[bytes]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for file, content in with_fields(files, SETTINGS, {"tokenizer_class": kind}).items():
                Path(folder, file).write_bytes(content)
            done = subprocess.run([sys.executable, "-c", _CONVERT], cwd=folder, input=b"", capture_output=True)
            if done.returncode:
                reason = done.stderr.decode(errors="replace").strip().split("\n")[-1]
                raise UserError(f"{name} has no tokenizer.json, and transformers could not make one ({reason}); {fix}")
            out.write(Path(folder, "tokenizer.json").read_bytes())

    return cache.write_once(["tokenizer", kind, files], write)[0].read_bytes()


class _OnlyData(pickle.Unpickler):
    """A pickle runs code only through a class or a function that it names."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def read_meta_pkl(path: Path, V: int | None) -> Tokenizer:
    """nanoGPT's file. It has a token for each character, and none for end-of-text."""
    try:
        hub.refuse_lfs_pointer(path)
        with open(path, "rb") as file:
            meta = _OnlyData(file).load()
        vocab = {meta["itos"][i]: i for i in range(len(meta["itos"]))}
        if len(vocab) != len(meta["itos"]) or {len(c) for c in vocab} != {1}:
            raise ValueError("its tokens are not single characters")
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    except Exception as error:  # a damaged pickle can raise any kind
        return MissingTokenizer(f"{path} does not list the characters ({error!r}); give --tokenizer their vocabulary")
    backend.decoder = tokenizers.decoders.Fuse()
    return _read_tokenizer(str(path), {"tokenizer.json": backend.to_str().encode()}, _AS_WRITTEN, V)


def _files_of(repo: str, *more: str) -> dict[str, bytes]:
    """The tokenizer's files in a folder or on the hub. Empty if there is no vocabulary."""
    paths, failure = hub.fetch_existing(repo, [*_VOCABULARIES, *_COMPANIONS, *more])
    if failure and not ("tokenizer.json" in paths or "merges.txt" in paths):
        raise UserError(failure)
    if failure:
        warn(f"the hub does not answer, so of the tokenizer's files only {', '.join(paths)} are used: {failure}")
    for name in paths.keys() - (_SENTENCEPIECE if "tokenizer.json" in paths else []):
        hub.refuse_lfs_pointer(paths[name])
    return {name: path.read_bytes() for name, path in paths.items()} if paths.keys() & _VOCABULARIES else {}


def load_tokenizer(name: str, V: int | None = None) -> Tokenizer:
    """Whatever --tokenizer takes. `V` is the model's, if there is one already."""
    if name in BUILT_IN or hub.is_openais(name):
        return Tokenizer(name if name in BUILT_IN else "gpt2")
    path = Path(name)
    if path.is_dir() and not any((path / file).exists() for file in _VOCABULARIES):
        path = next(reversed(run_folder.checkpoints(path)), path / "meta.pkl")
    hub.refuse_lfs_pointer(path)
    files: dict[str, bytes] = {}
    if path.is_file() and path.name not in _VOCABULARIES:
        files = {"tokenizer.json": path.read_bytes()}
    elif path.exists():  # a file with one of the usual names is read with its companions
        files = _files_of(str(path.parent if path.is_file() else path))
    elif hub.HUB_ID.fullmatch(name) and path.suffix not in (".json", ".pkl", ".txt"):
        with suppress(UserError):  # whatever its answer, the hub moves the cache to its newest revision
            hub.fetch(name, SETTINGS)
        files = _files_of(name)
    if not files:
        raise UserError(f"--tokenizer {name}: there is no tokenizer there; {_CHOICES}")
    found = read_meta_pkl(path, V) if path.suffix == ".pkl" else _read_tokenizer(name, files, _AS_WRITTEN, V)
    found.require_fit()
    return found


def tokenizer_beside(shards: Path, V: int | None) -> Tokenizer | None:
    """Shards hold only ids. But nanoGPT and dev.prepare_data leave the tokenizer in the shards' folder."""
    if (shards / "meta.pkl").is_file():
        return read_meta_pkl(shards / "meta.pkl", V)
    folder = shards / BESIDE_SHARDS
    files = _files_of(str(folder)) if folder.is_dir() else {}
    return _read_tokenizer(str(folder), files, _AS_WRITTEN, V) if files else None


def tokenizer_of_model(repo: str, name: str, config: dict[str, Any], V: int) -> Tokenizer | None:
    """From a folder or a hub id, which messages call `name`. None if it has no tokenizer files."""
    try:
        files = _files_of(repo, GENERATION)
    except UserError as error:
        return MissingTokenizer(str(error))
    return _read_tokenizer(f"./{name}" if name in BUILT_IN else name, files, config, V) if files else None
