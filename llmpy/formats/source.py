"""A stored model, whatever its format; and named tensors, read a few at a time from safetensors files and pickles."""

import re
import textwrap
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dist import UserError
from llmpy import flags, hub, tokenizer
from llmpy.architectures import is_variant
from llmpy.console import warn
from train_gpt2 import Config, Fill

# The causal mask and RoPE's speeds, which older code saved among the weights
_CONSTANTS = re.compile(r"h\.\d+\.attn\.(masked_)?bias|.*rotary_emb\.inv_freq")


def unreadable(location: object, found: str, names: Iterable[object] = ()) -> UserError:
    """The one message for a file or a folder that is not a model of a format that we read."""
    found = textwrap.shorten(f"{found} {', '.join(map(str, names))}", 300)
    return UserError(
        f"--model {location} {found}, and llm.py cannot read that as a model. It reads:\n"
        "  a Hugging Face folder or id that has config.json, and model.safetensors or pytorch_model.bin\n"
        "  a run's folder, or one of its step_* folders\n"
        "  a GPT-2 in one file, given by its own path: llm.c's .bin, nanoGPT's ckpt.pt, build-nanogpt's model_*.pt\n"
        "Convert any other model to a Hugging Face folder, with its own project's exporter or with transformers"
    )


class PickledConfig:
    """Takes the place of the class GPTConfig, which build-nanogpt saves beside its weights. It only holds fields."""


def unpickle(path: Path) -> dict[str, Any]:
    """With weights_only, nothing in the file is executed. Only the format from before PyTorch 1.6 is read whole."""
    hub.refuse_lfs_pointer(path)
    mapped = zipfile.is_zipfile(path)
    try:
        classes = torch.serialization.get_unsafe_globals_in_checkpoint(path) if mapped else []
        with torch.serialization.safe_globals([(PickledConfig, x) for x in classes if x.endswith(".GPTConfig")]):
            found = torch.load(path, "cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # a damaged pickle can raise any kind
        if code := re.search(r"GLOBAL ([\w.]+)", str(error)):
            fix = "if you trust the file, open it with torch.load(..., weights_only=False), and save it without that"
            raise UserError(f"{path} holds more than weights ({code[1]}), and would run code; {fix}") from error
        raise UserError(f"{path} is not a valid PyTorch file ({type(error).__name__}); download it again") from error
    if not isinstance(found, dict):
        raise UserError(f"{path} holds a {type(found).__name__}, and not named tensors; save a model's state_dict")
    return found


def _open(path: Path) -> Any:
    hub.refuse_lfs_pointer(path)
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is not a valid safetensors file ({error}); copy or download it again") from error


def _usual_name(key: str) -> str:
    """torch.compile adds _orig_mod. A model that was saved without its head lacks "transformer." or "model."."""
    key = re.sub(r"^(_orig_mod\.)?(transformer\.)?", "", key)
    return f"model.{key}" if key.startswith(("embed_tokens.", "layers.", "norm.")) else key


class Weights:
    """`inside` is the key of the weights in a pickle. `tied_to` names the embedding, if the head is that matrix too."""

    def __init__(self, paths: list[Path], inside: str = "", tied_to: str = "wte.weight") -> None:
        self._tied_to = tied_to
        self.paths, self._inside, self._pickles = paths, inside, dict[Path, dict[str, Any]]()
        self.places = {
            _usual_name(str(key)): (path, key)
            for path in paths
            for key in (self._pickle(path) if self._is_pickle(path) else _open(path).keys())
        }
        if tied_to and tied_to not in self.places and "lm_head.weight" in self.places:  # either may be left out
            self.places[tied_to] = self.places.pop("lm_head.weight")

    def _is_pickle(self, path: Path) -> bool:
        """A safetensors file may have any other name, or none, as in the hub's cache."""
        return bool(self._inside) or str(path).endswith((".bin", ".pt", ".pth"))

    def _pickle(self, path: Path) -> dict[str, Any]:
        if path not in self._pickles:
            self._pickles[path] = unpickle(path)[self._inside] if self._inside else unpickle(path)
        return self._pickles[path]

    def get(self, name: str, shape: torch.Size | None = None) -> Tensor:
        if name not in self.places:
            raise UserError(f"{self.paths[0]} has no tensor {name}; give a model that matches its config.json")
        path, key = self.places[name]
        found = self._pickle(path)[key] if self._is_pickle(path) else _open(path).get_tensor(key)
        if not (isinstance(found, Tensor) and found.is_floating_point() and found.itemsize > 1):
            kind = found.dtype if isinstance(found, Tensor) else type(found).__name__
            raise UserError(f"{key} in {path} is {kind}; give a model that is not quantized")
        if shape is not None and found.shape != shape:
            fix = "use the config.json that was saved with it"
            raise UserError(f"{key} in {path} is {tuple(found.shape)}, and config.json implies {tuple(shape)}; {fix}")
        return found

    def release(self, last: bool) -> None:
        """Closes mapped pickles, so that their pages do not pile up. After the `last` read, closes all pickles."""
        self._pickles = {path: x for path, x in self._pickles.items() if not (last or zipfile.is_zipfile(path))}

    def check_unused(self, used: set[str]) -> None:
        """Warns of the tensors that are not in `used`. Refuses an unused head, which would change the loss."""
        tied = self._tied_to
        if tied and "lm_head.weight" in self.places and not self.get("lm_head.weight").equal(self.get(tied)):
            fix = "give a model with tied embeddings, or for a Llama, set tie_word_embeddings to false in config.json"
            raise UserError(f"lm_head.weight in {self.paths[0]} differs from {tied}, which is also our head; {fix}")
        self.release(last=False)
        if extra := [x for x in self.places if x not in used and x != "lm_head.weight" and not _CONSTANTS.fullmatch(x)]:
            warn(f"{self.paths[0]} has {len(extra)} tensors that this model does not use: {', '.join(extra[:4])}")


class Source:
    """A stored model. Opening one reads only its shape."""

    location: str  # a file, a folder or a hub id
    config: Config
    stored: dict[str, Any] = {}  # its config.json, which names the edits that it was trained with
    settings: dict[str, Any] = {}  # the flags of the run that made it, if it is a checkpoint of ours
    dropout: float = 0  # the rate that its files ask for
    sliding_window: Any = None  # how far back its files let a token attend

    def open_weights(self) -> Fill:
        raise NotImplementedError

    def tokenizer(self, name: str) -> tokenizer.Tokenizer | None:
        """Its own tokenizer, if it has the files of one. Messages call the model `name`."""
        return None


def check_limits(config: Config, source: str) -> None:
    """Refuses a shape from a file that is impossible or too large, before anything is allocated for it."""
    for name, limit in flags.LIMITS.items():
        value = getattr(config, name, 1) if name != "hs" or is_variant(config) else 1
        if not isinstance(value, int) or not 1 <= value <= limit:
            raise UserError(f"{source} gives {name} = {value!r}, outside 1 to {limit}; use a model of that range")
    if config.C % config.NH != 0:
        raise UserError(f"{source} gives {config.C} channels, which do not divide among {config.NH} heads; correct it")
