"""nanoGPT's meta.pkl, which gives a token to each character. It is a pickle, but nothing in it is executed."""

import pickle
from pathlib import Path
from typing import Any, NoReturn

from llmpy.hub import refuse_lfs_pointer
from llmpy.tokenizer.builtin import MAX_VOCAB, Tokenizer
from llmpy.tokenizer.files import files_to_save
from llmpy.tokenizer.huggingface import HFTokenizer, MissingTokenizer, library_problem
from train_gpt2 import GPT2_VOCAB

_MAX_META = 1 << 24  # bytes


class _OnlyData(pickle.Unpickler):
    """A pickle runs code only through a class or a function that it names."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def read_meta_pkl(path: Path, V: int | None) -> Tokenizer:
    """From meta.pkl: a token for each character, and none for end-of-text."""
    if fault := library_problem(str(path)):
        return MissingTokenizer(fault)
    try:
        refuse_lfs_pointer(path)
        if path.stat().st_size > _MAX_META:
            raise ValueError(f"it is over the limit of {_MAX_META} bytes")
        with open(path, "rb") as file:
            meta: Any = _OnlyData(file).load()
        if "itos" not in meta and meta.get("vocab_size", 0) >= GPT2_VOCAB:
            return Tokenizer("gpt2")
        vocab = {meta["itos"][i]: i for i in range(len(meta["itos"]))}
        if not (0 < len(vocab) == len(meta["itos"]) <= MAX_VOCAB and all(len(c) == 1 for c in vocab)):
            raise ValueError("its tokens are not single characters")
        from tokenizers import Tokenizer as Backend
        from tokenizers import decoders, models

        backend = Backend(models.BPE(vocab, []))
    except Exception as error:  # a damaged pickle can raise any kind
        why = f"it has no {error}" if isinstance(error, KeyError) else error
        return MissingTokenizer(
            f"{path} does not give the characters of the tokens ({why}); give --tokenizer their vocabulary"
        )
    if len(vocab) > (V or len(vocab)):
        return MissingTokenizer(
            f"{path} has {len(vocab)} characters, and the model has {V} tokens; give the model's own data"
        )
    backend.decoder = decoders.Fuse()
    found = HFTokenizer(str(path), backend, V)
    found.files = files_to_save(found, {}, {})
    return found
