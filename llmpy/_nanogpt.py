"""nanoGPT's ckpt.pt and meta.pkl. Both are pickles, and nothing in either is executed."""

import pickle
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor

from dist import UserError
from llmpy import _tokenizer_files, hf_model
from llmpy._own_tokenizer import Own, Unusable, library_fault
from llmpy._weights import Weights, unpickle
from llmpy.tokenizer import Tokenizer
from train_gpt2 import GPT2_VOCAB, LIMITS, Config, Fill

_MAX_META = 1 << 24  # bytes
_SHAPE = {"L": "n_layer", "NH": "n_head", "C": "n_embd", "V": "vocab_size", "maxT": "block_size"}


class Source:
    """A ckpt.pt, with all of hf_model.Source that a run uses."""

    window = None

    def __init__(self, path: Path) -> None:
        self.path, self.edits, saved = path, dict[str, str](), unpickle(path)
        args, run = saved.get("model_args"), saved.get("config")
        if not (isinstance(args, dict) and isinstance(saved.get("model"), dict) and set(_SHAPE.values()) <= set(args)):
            raise UserError(
                f"{path} is a PyTorch file, but not nanoGPT's ckpt.pt, which has the model's shape in model_args; "
                "for a Hugging Face model, give its folder"
            )
        if others := sorted(set(args) - {*_SHAPE.values(), "bias", "dropout"}):
            raise UserError(f"{path} is from a changed nanoGPT, with {others[0]} in model_args; give a plain GPT-2")
        self.config = Config(**{ours: args[theirs] for ours, theirs in _SHAPE.items()})
        self.config.check(str(path))
        self._has_biases = args.get("bias", True)
        self._dataset = str(run.get("dataset", "")) if isinstance(run, dict) else ""
        self._dropout = args.get("dropout", 0)
        self._remarks = [
            f"{path} is nanoGPT's, whose GELU is exact where GPT-2's is a tanh, so its loss here differs a little. "
            + ("" if self._has_biases else "Its missing biases start at zero, and are trained. ")
            + "Its optimizer is not taken"
        ]

    def metas(self) -> list[Path]:
        """Where its characters may be: beside it, or where nanoGPT keeps them if the run is in out*/ of a checkout."""
        folder = self.path.absolute().parent
        return [folder / "meta.pkl", folder.parent / "data" / self._dataset / "meta.pkl"]

    def open_weights(self) -> Fill:
        weights = Weights([self.path], inside="model")
        self._remarks += weights.left_over(hf_model._stored_names(self.config))

        def fill(l: int, tensors: dict[str, Tensor]) -> None:
            for name, tensor in tensors.items():
                stored, ours = hf_model.stored_name(l, name), tensor[: self.config.V] if name == "wte" else tensor
                if stored.endswith(".bias") and not self._has_biases:
                    ours.zero_()
                else:
                    ours.copy_(weights.get(stored, ours.shape))  # its matrices are (out, in), like ours
            weights.let_go(for_good=l == self.config.outer)

        return fill


class _OnlyData(pickle.Unpickler):
    """A pickle runs code only through a class or a function that it names."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def characters(path: Path, V: int | None) -> Tokenizer:
    """From meta.pkl: a token for each character, and none for end-of-text."""
    if fault := library_fault(str(path)):
        return Unusable(fault)
    try:
        if path.stat().st_size > _MAX_META:
            raise ValueError(f"it is over the limit of {_MAX_META} bytes")
        with open(path, "rb") as file:
            meta: Any = _OnlyData(file).load()
        if "itos" not in meta and meta.get("vocab_size", 0) >= GPT2_VOCAB:
            return Tokenizer("gpt2")
        vocab = {meta["itos"][i]: i for i in range(len(meta["itos"]))}
        if not (0 < len(vocab) == len(meta["itos"]) <= LIMITS["V"] and all(len(c) == 1 for c in vocab)):
            raise ValueError("its tokens are not single characters")
        from tokenizers import Tokenizer as Backend
        from tokenizers import decoders, models

        backend = Backend(models.BPE(vocab, []))
    except Exception as error:  # a damaged pickle can raise any kind
        why = f"it has no {error}" if isinstance(error, KeyError) else error
        return Unusable(f"{path} does not give the characters of the tokens ({why}); give --tokenizer their vocabulary")
    if len(vocab) > (V or len(vocab)):
        return Unusable(f"{path} has {len(vocab)} characters, and the model has {V} tokens; give the model's own data")
    backend.decoder = decoders.Fuse()
    found = Own(str(path), backend, V)
    found._files = _tokenizer_files.written(found, {}, {})
    return found
