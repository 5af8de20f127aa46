"""A tokenizer.json, run by the `tokenizers` library; and a placeholder for a tokenizer that cannot be had."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import tokenizers

from dist import UserError
from llmpy.tokenizer.builtin import BYTE_OF, MAX_VOCAB, Tokenizer

_SURROGATES = re.compile("[\ud800-\udfff]")  # JSON can spell half of a pair. tiktoken replaces it too


class HFTokenizer(Tokenizer):
    """`V` is the model's vocabulary size. A tokenizer may have a few added tokens for which the model has no row."""

    def __init__(self, name: str, files: dict[str, bytes], V: int | None) -> None:
        super().__init__(name, files)
        self.backend = backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode("utf-8-sig"))
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None  # so that a text always has the same tokens
        self.key, self.vocab = hashlib.sha256(backend.to_str().encode()).hexdigest(), backend.get_vocab()
        self.size = max(self.vocab.values()) + 1
        self.usable_size = min(V or self.size, self.size)
        self.eot, self.end_ids = None, []  # these come from the tokenizer's other files
        added = backend.get_added_tokens_decoder()
        self.added_tokens = {token.content: i for i, token in added.items()}
        self.special_tokens = {token.content for token in added.values() if token.special}
        model = json.loads(backend.to_str())["model"]
        self._unknown = self.vocab.get(model.get("unk_token"), model.get("unk_id"))
        self._characters = set[str]()  # those that are known to have a token

        probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
        probe.post_processor = backend.post_processor
        around = probe.encode("a")
        place = around.special_tokens_mask.index(0)
        self.prefix_ids, self.suffix_ids = around.ids[:place], around.ids[place + 1 :]

    def __str__(self) -> str:
        return f"the tokenizer of {self.name}"

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        """A literal special token is that token."""
        texts = [text if text.isascii() else _SURROGATES.sub("\ufffd", text) for text in texts]
        try:
            found = [x.ids for x in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # the only kind that the library raises
            raise UserError(f"{self} cannot spell this text ({error}); give it an unknown token") from error
        if (highest := max((max(ids) for ids in found if ids), default=0)) >= self.usable_size:
            raise UserError(
                f"{self} gives {self.backend.id_to_token(highest)} the id {highest}, and the model has only "
                f"{self.usable_size} tokens; take it out of the text, or resize the model's embeddings"
            )
        return found

    def encode_with_markers(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def token_bytes(self, token: int) -> bytes:
        spelling = self.backend.id_to_token(token) or ""
        if isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel) and set(spelling) <= BYTE_OF.keys():
            return bytes(BYTE_OF[c] for c in spelling)
        if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        return self.decode([token, token])[len(self.decode([token])) :].encode()  # as it looks inside a text

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode([int(token) for token in tokens], skip_special_tokens=False)

    def lost_in(self, text: str, ids: list[int]) -> str:
        if self._unknown is not None and self._unknown not in self.end_ids and self._unknown in ids:
            return f"has words that {self} does not know, which become {self.backend.id_to_token(self._unknown)}"
        if self._unknown is None and (new := sorted(set(text) - self._characters)):
            *found, alone = self.encode_all([*(f"a{c}" for c in new), "a"])
            if lacking := [c for c, longer in zip(new, found) if longer == alone and not c.isspace()]:
                return f"has characters that are left out, as {self} has no token for them: {str(lacking[:10])[1:-1]}"
            self._characters.update(new)
        return ""


class MissingTokenizer(Tokenizer):
    """Training on shards needs no tokenizer. So only work that needs text is refused, with this reason."""

    def __init__(self, reason: str, files: dict[str, bytes] | None = None) -> None:
        super().__init__("unknown", files)
        self.reason, self.eot, self.end_ids = reason, None, []

    def require_fit(self, V: int = MAX_VOCAB) -> NoReturn:
        raise UserError(self.reason)

    def encode_all(self, texts: Any) -> NoReturn:
        raise UserError(self.reason)
