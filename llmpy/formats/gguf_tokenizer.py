"""A tokenizer, its chat template and its stop tokens, as fields of a GGUF file."""

import json
from typing import Any

from dist import UserError
from llmpy.tokenizer import ChatTemplate, HFTokenizer, Tokenizer

# llama.cpp has a fixed set of rules that split a text before BPE. Here are their names, by the steps that a
# tokenizer.json has, and by whether a whole word in the vocabulary skips the merges
_START, _SIGNS, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"| ?[^\s\p{L}\p{N}]+", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_QWEN = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_START}\p{{L}}+|\p{{N}}{_SIGNS}[\r\n]*{_SPACES}"
_LLAMA_3 = _QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_MISTRAL = rf"{_START}{_UPPER}*{_LOWER}+|{_START}{_UPPER}+{_LOWER}*|\p{{N}}{_SIGNS}[\r\n/]*{_SPACES}"
_SPLITTERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_QWEN, "bytes"), False): "qwen2",
    ((_LLAMA_3, "bytes"), True): "llama-bpe",
    ((_MISTRAL, "bytes"), True): "tekken",
}


def _steps(part: dict[str, Any] | None) -> list[str]:
    """A word for each step of a normalizer or a pre-tokenizer. A step that splits by a pattern gives that pattern."""
    match part:
        case None | {"type": "NFC"}:  # llama.cpp leaves NFC to the user, and most text has that form already
            return []
        case {"pretokenizers": parts} | {"normalizers": parts}:
            return [step for part in parts for step in _steps(part)]
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return ["words" if splits else "bytes"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
        case {"type": "Prepend", "prepend": "▁"}:
            return ["first space"]
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return ["spaces"]
        case {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}:
            return ["spaces"] if scheme == "never" else ["first space", "spaces"]
    return [part["type"]]


def _describe_bpe(out: Any, tokenizer: Tokenizer, tokens: list[str]) -> bool:
    """Adds how a text becomes these tokens. Returns whether that is SentencePiece's way, as in Llama 2."""
    files = tokenizer.checkpoint_files()
    if "tokenizer.json" in files:
        described = json.loads(HFTokenizer(tokenizer.name, files, None).backend.to_str())  # with every default
        bpe, steps = described["model"], (*_steps(described["normalizer"]), *_steps(described["pre_tokenizer"]))
    else:
        lines = files["merges.txt"].decode().splitlines()
        bpe, steps = {"type": "BPE", "merges": [x.split(" ") for x in lines if x[:8] != "#version"]}, ("words",)

    if bpe["type"] == "BPE" and bpe.get("byte_fallback") and steps in (("spaces",), ("first space", "spaces")):
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(bpe["merges"])))}
        out.add_tokenizer_model("llama")
        out.add_token_scores([-float(ranks.get(token, len(bpe["merges"]))) for token in tokens])  # highest merges first
        out.add_add_space_prefix("first space" in steps)
        out.add_unk_token_id(tokenizer.vocab.get(bpe["unk_token"], 0))
        return True
    if bpe["type"] != "BPE" or not (splitter := _SPLITTERS.get((steps, bpe.get("ignore_merges", False)))):
        problem = f"llama.cpp would give other ids than {tokenizer}, a {bpe['type']} with the steps {list(steps)}"
        raise UserError(f"{problem}; export to a folder, or train with a tokenizer from python -m dev.train_tokenizer")
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre(splitter)
    out.add_token_merges([" ".join(pair) for pair in bpe["merges"]] or ["no merges"])  # one that can never apply
    return False


def add_tokenizer(out: Any, tokenizer: Tokenizer, V: int, kinds: Any) -> None:
    """`out` is a GGUFWriter, and `kinds` is its package's TokenType."""
    tokenizer.require_fit(V)
    spelling = {i: token for token, i in tokenizer.vocab.items()}
    tokens = [spelling.get(i, f"[PAD{i}]") for i in range(V)]
    is_sentencepiece = _describe_bpe(out, tokenizer, tokens)
    kind_of = dict.fromkeys(tokenizer.vocab, kinds.NORMAL) | dict.fromkeys(tokenizer.added_tokens, kinds.USER_DEFINED)
    kind_of |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256) if is_sentencepiece}
    kind_of |= dict.fromkeys(tokenizer.special_tokens, kinds.CONTROL)
    out.add_token_list(tokens)
    out.add_token_types([kind_of.get(token, kinds.UNUSED) for token in tokens])

    ends = tokenizer.end_ids
    if ends and (template := ChatTemplate(tokenizer)).is_own:
        out.add_chat_template(template.source)
        ends = [*ends[:1], *template.end_ids] if template.reads("eos_token") else template.end_ids  # eos comes first
    ends = [token for token in dict.fromkeys(ends) if token not in tokenizer.prefix_ids or token == tokenizer.eot]
    for add, token in zip((out.add_eos_token_id, out.add_eot_token_id, out.add_eom_token_id), ends):
        add(token)
    out.add_bos_token_id(tokenizer.encode_prompt("")[0])
    out.add_add_bos_token(bool(tokenizer.prefix_ids))
