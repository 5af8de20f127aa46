"""A model as Hugging Face stores it: config.json and the weights. GPT-2's names are here; Llama's are in llama.py."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dist import UserError
from llmpy import hub
from llmpy.architectures import Edits, family, head_name, tables, users_file, with_saved_fields
from llmpy.console import warn
from llmpy.formats import llama, source
from llmpy.formats.source import check_limits
from llmpy.formats.weights import Weights
from llmpy.hub import is_openais
from llmpy.settings import PRESETS, PRETRAINED
from llmpy.tokenizer import BUILT_IN, Tokenizer, tokenizer_of_model
from train_gpt2 import GPT2_VOCAB, Config, Fill

PREFIX = "transformer."  # of the weights' names in model.safetensors
_MODULES = {
    "ln1": "ln_1", "qkv": "attn.c_attn", "attproj": "attn.c_proj", "ln2": "ln_2", "fc": "mlp.c_fc",
    "fcproj": "mlp.c_proj",
}  # fmt: skip
_BLOCK = {
    ours + end: f"{theirs}.{word}"
    for ours, theirs in _MODULES.items()
    for end, word in (("w", "weight"), ("b", "bias"))
}
_OUTER = {"wte": "wte.weight", "wpe": "wpe.weight", "lnfw": "ln_f.weight", "lnfb": "ln_f.bias"}
_EDITED = "llmpy-edited"  # the model_type of a model that is no longer GPT-2 or Llama
_FIELDS = {"L": "n_layer", "NH": "n_head", "C": "n_embd", "V": "vocab_size", "maxT": "n_positions"}
_HOW_TO_OVERRIDE = (
    ". To start from these weights anyway, with different maths and so a different loss, copy the "
    "model's folder and give that field GPT-2's value in its config.json"
)
_ALIASES = {"num_hidden_layers": "n_layer", "num_attention_heads": "n_head", "hidden_size": "n_embd"}
_ALIASES |= {"max_position_embeddings": "n_positions"}  # in transformers, these override GPT-2's own names
_WEIGHT_FILES = [name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")]
# Options of transformers' GPT-2 that change the maths, and the values that mean ours. The first is the default.
_FIXED: dict[str, tuple[Any, ...]] = {
    "model_type": ("gpt2",),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
}


def stored_name(l: int, name: str) -> str:
    """A tensor that GPT-2 does not have keeps our name, under the number of its table."""
    return _OUTER.get(name) or f"h.{l}.{_BLOCK.get(name, name)}"


def as_stored(name: str, tensor: Tensor, V: int) -> Tensor:
    """A view of our tensor in their shape: wte has no padding, and a block's matrices are (in, out)."""
    return tensor[:V] if name == "wte" else tensor.T if tensor.dim() == 2 and name != "wpe" else tensor


def stored_shape(name: str, shape: tuple[int, ...], V: int, names: Any) -> list[int]:
    return list(names.as_stored(name, torch.empty(shape, device="meta"), V).shape)


def stored_fields(config: Config) -> dict[str, Any]:
    """The part of config.json that describes the model. llama.cpp's converter needs n_ctx."""
    stored = {key: values[0] for key, values in _FIXED.items()} | {"architectures": ["GPT2LMHeadModel"]}
    stored |= {key: getattr(config, ours) for ours, key in _FIELDS.items()} | {"n_ctx": config.maxT}
    return stored | dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)


def naming(config: Config) -> Any:
    """The module that has this model's PREFIX, stored_name, as_stored and stored_fields."""
    return llama if family(config) == "llama" else sys.modules[__name__]


def config_json(config: Config, window: int, edits: Edits | None = None) -> dict[str, Any]:
    """docs/formats.md lists our own fields, which transformers ignores. It refuses an edited model_type."""
    stored = naming(config).stored_fields(config)
    if edits and edits.to_forward_pass:
        del stored["architectures"]
        stored |= {"model_type": _EDITED} | ({"edited_from": "llama"} if family(config) == "llama" else {})
    if edits and edits.parts:
        stored["edits"] = edits.parts
        stored |= {"architecture_file": os.path.basename(path)} if (path := users_file(config)) else {}
    stored |= dict.fromkeys(["bos_token_id", "eos_token_id"], min(config.V, GPT2_VOCAB) - 1)
    return stored | {"trained_positions": window}


def read_json(path: Path) -> dict[str, Any]:
    hub.refuse_lfs_pointer(path)
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path} as JSON ({error}); copy or download it again") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object; copy or download it again")
    return value


def reader(paths: list[Path], config: Config, prefix: str = "") -> Fill:
    """Fills chunks from the tensors whose names begin with `prefix`."""
    return _filler(_weights(paths, config), config.V, prefix, naming(config))


def _weights(paths: list[Path], config: Config) -> Weights:
    untied = head_name(config) != "wte"
    return Weights(paths, tied_to="" if untied else naming(config).stored_name(0, "wte"))


def _filler(weights: Weights, V: int, prefix: str, names: Any) -> Fill:
    def fill(l: int, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            ours = names.as_stored(name, tensor, V)
            ours.copy_(weights.get(prefix + names.stored_name(l, name), ours.shape))
        weights.release(last="wte" in tensors)  # wte's chunk is read last

    return fill


def stored_names(config: Config) -> set[str]:
    return {naming(config).stored_name(l, name) for l, table in enumerate(tables(config)) for name in table}


def _read_gpt2_config(stored: dict[str, Any], name: str, path: Path) -> Config:
    stored = stored | {ours: stored[alias] for alias, ours in _ALIASES.items() if alias in stored}
    C = stored.get("n_embd", 768)
    fixed = _FIXED | {"n_inner": (None, 4 * C if isinstance(C, int) else None)}
    fixed |= dict.fromkeys(["auto_map", "quantization_config"], (None, {}))  # custom code; quantized weights
    for key, ours in fixed.items():
        if stored.get(key, ours[0]) not in ours:
            fix = "give a GPT-2 or a Llama" if key == "model_type" else "give a plain GPT-2"
            fix += _HOW_TO_OVERRIDE if key.startswith(("activ", "layer_norm", "scale")) else ""
            raise UserError(f"--model {name} has {key} = {stored[key]!r}, and GPT-2 has {ours[0]!r}; {fix}")
    gpt2 = Config(*PRESETS["d12"])  # transformers leaves out what equals its defaults
    config = Config(**{ours: stored.get(key, getattr(gpt2, ours)) for ours, key in _FIELDS.items()})
    check_limits(config, str(path))
    return config


class Source(source.Source):
    """A hub id or a folder. Only config.json is fetched until the weights are asked for."""

    def __init__(self, name: str) -> None:
        folder = Path(os.path.expanduser(name))
        self.repo = f"openai-community/{name}" if is_openais(name) else str(folder) if folder.is_dir() else name
        choices = f"use {', '.join([*PRESETS, *PRETRAINED])}, a hub id such as distilbert/distilgpt2, or a path"
        if not folder.is_dir() and (folder.is_symlink() or not hub.HUB_ID.fullmatch(name)):
            raise UserError(f"--model {name}: no such file or folder; {choices}")
        if (folder / "adapter_config.json").exists():
            fix = "merge it into its model with peft's merge_and_unload, and save that in a folder of its own"
            raise UserError(f"--model {name} holds an adapter, such as LoRA (adapter_config.json); {fix}")
        try:
            path = hub.fetch(self.repo, "config.json")
        except UserError as error:
            nothing_here = "" if folder.is_dir() or name in PRETRAINED else "no such file or folder here, and "
            raise UserError(f"--model {name}: {nothing_here}{error}. For another model, {choices}") from error
        stored = self._stored = read_json(path)
        self.edits, self.location = stored.get("edits", {}), self.repo
        if not isinstance(self.edits, dict) or not all(isinstance(x, str) for x in self.edits.values()):
            raise UserError(f'"edits" in {path} is not as we write it; use the config.json that was saved with it')
        self.architecture_file = str(stored.get("architecture_file", ""))
        if self.edits and stored.get("model_type") == _EDITED:
            stored = stored | {"model_type": stored.get("edited_from", "gpt2")}
        if stored.get("model_type") == "llama":
            config, rates = llama.read_config(stored, name), [stored.get("attention_dropout")]
        else:
            config = _read_gpt2_config(stored, name, path)
            rates = [stored.get(f"{part}_pdrop", 0.1) for part in ("resid", "embd", "attn")]
        self.config, self.dropout = with_saved_fields(config, self.edits), next(filter(None, rates), 0)
        self.window = stored.get("trained_positions")
        if self.window is not None and not (isinstance(self.window, int) and 0 <= self.window <= self.config.maxT):
            raise UserError(f'"trained_positions" in {path} is {self.window!r}; make it 1 to {self.config.maxT}')

    def tokenizer(self, name: str) -> Tokenizer | None:
        if self.repo in [f"openai-community/{size}" for size in PRETRAINED] and not os.path.exists(self.repo):
            return Tokenizer("gpt2")
        return tokenizer_of_model(self.repo, name, self._stored, self.config.V)

    def assumed_tokenizer(self, name: str) -> Tokenizer:
        if (found := super().assumed_tokenizer(name)).name in BUILT_IN:
            warn(f"{name} has no tokenizer files, so by its size it is assumed to use --tokenizer {found.name}")
        return found

    def _weight_files(self) -> list[Path]:
        found, failure = hub.fetch_existing(self.repo, _WEIGHT_FILES, first_only=True)
        for name, path in found.items():
            if not name.endswith(".json"):
                return [path]
            parts = read_json(path).get("weight_map", {}).values()
            return [hub.fetch(self.repo, part, prefer_cache=True) for part in sorted(set(parts))]
        raise UserError(
            failure
            or f"{self.repo} has no model.safetensors and no pytorch_model.bin; if its weights are in another form, "
            "such as TensorFlow's, Flax's or GGUF, write them out with transformers' save_pretrained"
        )

    def open_weights(self) -> Fill:
        weights = _weights(self._weight_files(), self.config)
        weights.check_unused(stored_names(self.config))
        return _filler(weights, self.config.V, "", naming(self.config))
