"""Reads a tokenizer from Hugging Face's files, in the same way as transformers.

transformers uses tokenizer.json as it is written only under a generic class. Under GPT2Tokenizer, the default, it takes
the vocabulary from the file and the rest from the class. If the file and the class disagree, we say so.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from dist import UserError
from llmpy.console import warn
from llmpy.tokenizer.builtin import BYTE_OF, END_OF_TEXT, GPT2_FILES, MAX_VOCAB, Tokenizer
from llmpy.tokenizer.huggingface import HFTokenizer, MissingTokenizer, library_problem
from train_gpt2 import GPT2_VOCAB

GENERATION, CHAT_TEMPLATE = "generation_config.json", "chat_template.jinja"
_OUR_END = "llmpy_end_of_text"  # in tokenizer_config.json, for an id that cannot be its eos_token
SENTENCEPIECE = ["spiece.model", "tokenizer.model", "sentencepiece.bpe.model"]
VOCABULARIES = ["tokenizer.json", *GPT2_FILES, "vocab.txt", *SENTENCEPIECE]
SETTINGS = ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", CHAT_TEMPLATE, GENERATION]

AS_WRITTEN = "PreTrainedTokenizerFast"
_GENERIC = ("PreTrainedTokenizer", "TokenizersBackend")
GPT2_SPECIAL = dict.fromkeys(["bos_token", "eos_token", "unk_token"], END_OF_TEXT)
_SPECIAL = {  # the classes that we support, and the default special tokens of each
    "GPT2Tokenizer": GPT2_SPECIAL,
    "BertTokenizer": {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")},
}
_LLAMA = "LlamaTokenizer"  # supported only with a tokenizer.json
_LLAMA_SPECIAL = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_USUAL_ENDS = ["</s>", "<eos>", "[EOS]", "<|end_of_text|>"]
# Hashes of GPT-2's tokens in the order of their ids, and of its merges
_GPT2_TOKENS = "ae640db5fc48332d32101df91998abf45c421979a55c96d0df9f812b7d32d806"
_GPT2_MERGES = "980ca8f2d4b0964c87a762e901db0656ce92d3f1ecd940b25ba97463da5c68fa"


def read_tokenizer(
    name: str, files: dict[str, bytes], config: dict[str, Any], V: int | None, lenient: bool = False
) -> Tokenizer:
    """`config` is the model's. If `lenient`, a tokenizer.json that does not fit its class is taken as it is written."""
    plain = Tokenizer("bytes")
    if {file: content for file, content in files.items() if file in VOCABULARIES} == plain.checkpoint_files():
        settings = files.get("tokenizer_config.json", b"")
        ours = {*GPT2_FILES, "tokenizer_config.json", *([CHAT_TEMPLATE, GENERATION] if CHAT_TEMPLATE in files else [])}
        if b"add" not in settings and files.keys() <= ours:
            plain.files = files if CHAT_TEMPLATE in files else {}
            return plain
    if fault := library_problem(name):
        return MissingTokenizer(fault, files)
    try:
        return _read(name, files, config, V, lenient)
    except UserError as error:
        return MissingTokenizer(str(error), files)
    except Exception as error:  # the library raises no narrower kind, and a file may hold any JSON
        which = ", ".join(files)
        return MissingTokenizer(
            f"cannot read the tokenizer of {name} from {which} ({error}); copy or download them again", files
        )


def _json(files: dict[str, bytes], file: str) -> Any:
    try:
        return json.loads(files.get(file, b"{}"))
    except ValueError as error:
        raise ValueError(f"{file} is not JSON: {error}") from error


def _read(name: str, files: dict[str, bytes], config: dict[str, Any], V: int | None, lenient: bool) -> Tokenizer:
    settings = _json(files, "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # newer files have that field instead
        settings |= _json(files, "special_tokens_map.json")
    if (
        files.keys() - {GENERATION} == {"vocab.json"}
        and hashlib.sha256(files["vocab.json"]).hexdigest() == GPT2_FILES["vocab.json"]
    ):
        return Tokenizer("gpt2")
    no_class = AS_WRITTEN if config.get("model_type") == "llama" and "tokenizer.json" in files else None
    backend, kind, reshaped = _backend(name, files, settings, config.get("tokenizer_class") or no_class, lenient)
    settings = (_LLAMA_SPECIAL if kind == _LLAMA else _SPECIAL.get(kind, {})) | settings
    if (size := backend.get_vocab_size(with_added_tokens=False)) > (V or MAX_VOCAB):
        room = f"the model has {V:,}" if V else f"at most {MAX_VOCAB:,} fit in a shard"
        raise UserError(f"the tokenizer of {name} has {size:,} tokens, and {room}; give --tokenizer another")
    _add_tokens(backend, name, files, settings)
    if "tokenizer.json" not in files and kind == "GPT2Tokenizer":
        first = [spelling(settings["bos_token"])] if settings.get("add_bos_token") else []
        last = [spelling(settings["eos_token"])] if settings.get("add_eos_token") else []
        _put_around(backend, first, last)
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))

    found = HFTokenizer(name, backend, V)
    if reshaped:
        found.note = f". As in transformers, {kind} splits the text; for tokenizer.json's way, add --tokenizer {name}"
    has_marker = any(END_OF_TEXT.encode() in content for content in files.values())
    if found.size > MAX_VOCAB and not V:
        raise UserError(f"the tokenizer of {name} has ids past {MAX_VOCAB:,}, which no shard holds; give another")
    found.eot = _end_of_text(found, settings, config, has_marker)
    generation = {} if lenient else _json(files, GENERATION)  # the file may belong to another model
    if isinstance(ends := generation.get("eos_token_id"), list) and found.eot in ends:
        found.other_end_ids = ends
    chosen = Tokenizer("gpt2") if _is_gpt2(found) else found
    chosen.files = files if kind and chosen is not found else files | files_to_save(found, settings, generation)
    return chosen


def files_to_save(tokenizer: HFTokenizer, settings: dict[str, Any], generation: dict[str, Any]) -> dict[str, bytes]:
    """The files to save, so that transformers gives the same ids as we do."""
    backend = tokenizer.backend
    settings = {key: x for key, x in settings.items() if key not in ("auto_map", "add_bos_token", "add_eos_token")}
    settings |= {"tokenizer_class": AS_WRITTEN, "added_tokens_decoder": {}}  # tokenizer.json has them all
    settings["add_prefix_space"] = getattr(backend.pre_tokenizer, "add_prefix_space", False)
    if tokenizer.eot is not None:  # naming it eos_token would make it a special token, and so change the ids
        end = backend.id_to_token(tokenizer.eot)
        settings |= {"eos_token": end} if end in tokenizer.added_tokens else {_OUR_END: tokenizer.eot}
    starts = [*tokenizer.prefix_ids, backend.token_to_id(spelling(settings.get("bos_token") or ""))]
    starts += [generation.get("bos_token_id")]
    start = next((i for i in starts if isinstance(i, int) and i < tokenizer.usable_size), tokenizer.eot)
    ends = {"bos_token_id": start, "eos_token_id": tokenizer.other_end_ids or tokenizer.eot}
    documents = {"tokenizer_config.json": settings, GENERATION: generation | ends}
    files = {file: json.dumps(content, indent=2).encode() for file, content in documents.items()}
    return files | {"tokenizer.json": backend.to_str().encode()}


def _backend(
    name: str, files: dict[str, bytes], settings: dict[str, Any], kind: str | None, lenient: bool
) -> tuple[Any, str, bool]:
    """The library's tokenizer, without added tokens, and the name of the class that shaped it, or "".

    The third result says whether that class splits text in another way than tokenizer.json does.
    """
    import tokenizers

    named = (settings.get("tokenizer_class") or kind or "").removesuffix("Fast")
    kind = named or "GPT2Tokenizer"
    if lenient and not named:  # it may be of any kind of model
        kind = _GENERIC[0] if "tokenizer.json" in files else "BertTokenizer" if "vocab.txt" in files else kind
    if "tokenizer.json" not in files:
        return _of_class(kind, *_vocabulary(name, files, kind, settings), settings), kind, False
    whole = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode("utf-8-sig"))
    whole.no_truncation()
    whole.no_padding()
    theirs = json.loads(whole.to_str())
    fix = f"to use its tokenizer.json as it is written, add --tokenizer {name}"
    if kind == _LLAMA and theirs["model"]["type"] == "BPE" and "auto_map" not in settings and not lenient:
        if "ByteLevel" in json.dumps(theirs["pre_tokenizer"]):  # transformers then sees that the class is a mistake
            return whole, "", False
        return _as_llamas(whole, theirs["model"], settings), kind, _splitting(theirs) != [None, "Metaspace"]
    if kind in _SPECIAL and "auto_map" not in settings:
        same_sort = theirs["model"]["type"] == ("BPE" if kind == "GPT2Tokenizer" else "WordPiece")
        same_sort &= kind != "GPT2Tokenizer" or "ByteLevel" in json.dumps(theirs["pre_tokenizer"])
        merges = [tuple(pair) for pair in theirs["model"].get("merges", [])]
        built = _of_class(kind, theirs["model"]["vocab"], merges, settings) if same_sort else None
        parts = list(_differences(theirs, json.loads(built.to_str()))) if built else ["vocabulary"]
        splits_digits = parts == ["pre_tokenizer"] and _splitting(theirs) == [None, "Digits", "ByteLevel"]  # SmolLM's
        if built and (not parts or ((parts == ["add_prefix_space"] or splits_digits) and not lenient)):
            if parts == ["add_prefix_space"]:
                warn(f"as in transformers, add_prefix_space is that of tokenizer_config.json, and off if "
                               f"that has none; {fix}")  # fmt: skip
            if kind == "GPT2Tokenizer":
                built.post_processor = whole.post_processor
            return built, kind, splits_digits
        if not lenient and (named or built):
            raise UserError(
                f"the {' and '.join(parts)} in the tokenizer.json of {name} is not that of {kind}, the class that "
                f"transformers would read it with, so the model's own ids are uncertain; {fix}"
            )
        if not lenient:
            warn(f"the tokenizer.json of {name} is used as it is written. No class is named for it, so "
                           f"AutoTokenizer would misread it as GPT-2's: compare with {AS_WRITTEN}")  # fmt: skip
    elif not lenient and ("auto_map" in settings or kind not in _GENERIC):
        what = "code of its own (auto_map)" if "auto_map" in settings else f"the class {kind}"
        raise UserError(f"the tokenizer of {name} has {what}, which is not supported; {fix}")
    if getattr(whole.model, "dropout", None):
        whole.model.dropout = None
        warn(f"the dropout in the tokenizer.json of {name} is off, so that a text always has the same tokens")
    return whole, "", False


def _vocabulary(name: str, files: dict[str, bytes], kind: str, settings: dict[str, Any]) -> tuple[Any, Any]:
    """From the older files: the ids, and any merges."""

    def lines(file: str) -> list[str]:
        return files[file].decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n").split("\n")

    if "auto_map" not in settings:
        if kind == "GPT2Tokenizer" and files.keys() >= GPT2_FILES.keys():
            merges = [tuple(x.split(" ")) for x in lines("merges.txt") if x and not x.startswith("#version")]
            return _json(files, "vocab.json"), merges
        if kind == "BertTokenizer" and "vocab.txt" in files:
            return {token: i for i, token in enumerate(lines("vocab.txt"))}, []
    there = ", ".join(file for file in files if file in VOCABULARIES)
    under = "code of its own (auto_map)" if "auto_map" in settings else f"the class {kind}"
    raise UserError(
        f"{name} has a vocabulary of its own, in {there} under {under}. We read tokenizer.json, vocab.json with "
        "merges.txt, or BertTokenizer's vocab.txt; have transformers' save_pretrained write a tokenizer.json for it"
    )


def _of_class(kind: str, vocab: dict[str, int], merges: list[tuple[str, str]], settings: dict[str, Any]) -> Any:
    from tokenizers import Tokenizer as Backend
    from tokenizers import decoders, models, normalizers, pre_tokenizers

    if kind == "GPT2Tokenizer":
        backend = Backend(models.BPE(vocab, merges))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
        backend.decoder = decoders.ByteLevel()
        return backend
    settings = _SPECIAL[kind] | settings
    backend = Backend(models.WordPiece(vocab, unk_token=spelling(settings["unk_token"])))
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    _put_around(backend, [spelling(settings["cls_token"])], [spelling(settings["sep_token"])])
    return backend


def _as_llamas(whole: Any, model: dict[str, Any], settings: dict[str, Any]) -> Any:
    """LlamaTokenizer takes only the vocabulary, the merges and the post-processor from tokenizer.json."""
    from tokenizers import Tokenizer as Backend
    from tokenizers import decoders, models, pre_tokenizers

    adds_a_space = settings.get("add_prefix_space") is not False
    backend = Backend(models.BPE(model["vocab"], [*map(tuple, model["merges"])], fuse_unk=True, byte_fallback=True))
    scheme = "never" if not adds_a_space else "always" if settings.get("legacy") else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * adds_a_space)
    backend.post_processor = whole.post_processor
    return backend


def _splitting(whole: dict[str, Any]) -> list[str | None]:
    """The kinds of a tokenizer.json's normalizer and pre-tokenizers."""
    splitter = whole.get("pre_tokenizer") or {}
    return [(step or {}).get("type") for step in [whole.get("normalizer"), *splitter.get("pretokenizers", [splitter])]]


def _put_around(backend: Any, first: list[str], last: list[str]) -> None:
    from tokenizers.processors import TemplateProcessing

    if first or last:
        ids = [(token, backend.token_to_id(token)) for token in dict.fromkeys(first + last)]
        backend.post_processor = TemplateProcessing(single=[*first, "$A", *last], special_tokens=ids)


def _differences(theirs: dict[str, Any], built: dict[str, Any]) -> Iterator[str]:
    """The parts of two tokenizer.json that can give other ids."""
    if theirs["normalizer"] != built["normalizer"]:
        yield "normalizer"
    a, b = ((x["pre_tokenizer"] or {}) | {"trim_offsets": None} for x in (theirs, built))
    if a != b:
        yield "add_prefix_space" if a | {"add_prefix_space": b.get("add_prefix_space")} == b else "pre_tokenizer"
    idle = {"vocab", "merges"}
    if theirs["model"]["vocab"].keys() >= BYTE_OF.keys():  # so nothing is ever unknown
        idle |= {"unk_token", "fuse_unk", "byte_fallback"}
    yield from (
        key for key, x in theirs["model"].items() if key not in idle and (x or None) != (built["model"][key] or None)
    )


def spelling(token: Any) -> str:
    """tokenizer_config.json gives a token as a string, or as an object with its options."""
    return token["content"] if isinstance(token, dict) else token


def _add_tokens(backend: Any, name: str, files: dict[str, bytes], settings: dict[str, Any]) -> None:
    """Adds the tokens that have an id in some file, and then the special tokens that have none."""
    from tokenizers import AddedToken

    def token(spelt: Any, **more: bool) -> Any:
        options = ("single_word", "lstrip", "rstrip", "normalized", "special")
        given = {key: spelt[key] for key in options if key in spelt} if isinstance(spelt, dict) else {}
        return AddedToken(spelling(spelt), **given | more)

    special = [x for key, x in settings.items() if key.endswith("_token") and isinstance(x, str | dict)]
    for more in map(settings.get, ("additional_special_tokens", "extra_special_tokens")):
        special += more.values() if isinstance(more, dict) else more or []
    older = {} if "added_tokens_decoder" in settings else _json(files, "added_tokens.json")
    numbered = {i: token(x, special=x in map(spelling, special)) for x, i in older.items()}
    numbered |= {x["id"]: token(x) for x in _json(files, "tokenizer.json").get("added_tokens", [])}
    numbered |= {int(i): token(x) for i, x in settings.get("added_tokens_decoder", {}).items()}
    backend.add_tokens([numbered[i] for i in sorted(numbered)])
    if wrong := [(i, x.content) for i, x in numbered.items() if backend.token_to_id(x.content) != i]:
        (i, content), fix = wrong[0], "restore the tokenizer's files, or save them again from transformers"
        raise UserError(f"{name} gives its added token {content} the id {i}, which does not fit its vocabulary; {fix}")
    added = {x.content for x in numbered.values()}
    backend.add_tokens([token(x, special=True) for x in special if spelling(x) not in added])


def _end_of_text(
    tokenizer: HFTokenizer, settings: dict[str, Any], config: dict[str, Any], has_marker: bool
) -> int | None:
    """The id of end-of-text. Many config.json files still have GPT-2's 50256, so the tokenizer's files come first."""
    backend, stated = tokenizer.backend, config.get("eos_token_id")
    stated = stated[0] if isinstance(stated, list) and stated else stated
    named = [spelling(settings["eos_token"])] if settings.get("eos_token") else []
    if named == [END_OF_TEXT] and not has_marker:  # only its class has added it, so no model has been trained on it
        named = []
    ids = [settings.get(_OUR_END)] if named in ([], [END_OF_TEXT]) else []
    ids += [*map(backend.token_to_id, named), *tokenizer.suffix_ids[-1:]]
    ids += [stated] if stated != GPT2_VOCAB - 1 else []
    ids += map(backend.token_to_id, [END_OF_TEXT, *_USUAL_ENDS] if has_marker else [*_USUAL_ENDS, END_OF_TEXT])
    eot = next(
        (i for i in ids if isinstance(i, int) and 0 <= i < tokenizer.usable_size and backend.id_to_token(i)), None
    )
    if eot is not None and isinstance(stated, int) and stated != eot and stated < tokenizer.usable_size:
        token = f"{backend.id_to_token(eot)} ({eot})"
        warn(f"end-of-text is the tokenizer's {token}, and not the eos_token_id of config.json ({stated})")
    return eot


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def begins_as_gpt2(tokenizer: HFTokenizer) -> bool:
    """Whether each of GPT-2's tokens has the same id. It may have more."""
    return _digest([tokenizer.backend.id_to_token(i) for i in range(GPT2_VOCAB)]) == _GPT2_TOKENS


def _is_gpt2(tokenizer: HFTokenizer) -> bool:
    plain = (
        tokenizer.size == GPT2_VOCAB
        and tokenizer.eot == GPT2_VOCAB - 1
        and not tokenizer.prefix_ids + tokenizer.suffix_ids
    )
    if not (plain and begins_as_gpt2(tokenizer)):
        return False
    whole, stock = (json.loads(x.to_str()) for x in (tokenizer.backend, _of_class("GPT2Tokenizer", {}, [], {})))
    one_added = [token["content"] for token in whole["added_tokens"]] in ([], [END_OF_TEXT])
    return one_added and _digest(whole["model"].get("merges")) == _GPT2_MERGES and not any(_differences(whole, stock))
