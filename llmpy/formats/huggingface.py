"""A GPT-2 or a Llama as Hugging Face stores it: the fields of config.json, and the names of the weights."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dist import Ranks, UserError
from llmpy import hub, tokenizer
from llmpy.architectures import Edits, family, head_name, llama, tables, users_file
from llmpy.formats import source
from llmpy.settings import PRESETS
from train_gpt2 import GPT2_VOCAB, Config, Fill, Layout, Model, MuonLayout

_EDITED = "llmpy-edited"  # the model_type of a model that is no longer GPT-2 or Llama
_WEIGHT_FILES = [name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")]

# Their names for our weights in a block, without the last letter, and for those outside the blocks
_GPT2 = {"ln1": "ln_1", "qkv": "attn.c_attn", "attproj": "attn.c_proj", "ln2": "ln_2", "fc": "mlp.c_fc"}
_GPT2 |= {"fcproj": "mlp.c_proj"}
_GPT2_OUTER = {"wte": "wte.weight", "wpe": "wpe.weight", "lnfw": "ln_f.weight", "lnfb": "ln_f.bias"}
_LLAMA = {"qw": "self_attn.q_proj", "kw": "self_attn.k_proj", "vw": "self_attn.v_proj", "attprojw": "self_attn.o_proj"}
_LLAMA |= {"gatew": "mlp.gate_proj", "upw": "mlp.up_proj", "fcprojw": "mlp.down_proj"}
_LLAMA |= {"ln1w": "input_layernorm", "ln2w": "post_attention_layernorm"}
_LLAMA_OUTER = {"wte": "model.embed_tokens.weight", "lnfw": "model.norm.weight", "headw": "lm_head.weight"}

# Their names for the fields of our Config, and the values that they leave out of config.json
_FIELDS = {"gpt2": {"L": "n_layer", "NH": "n_head", "C": "n_embd", "V": "vocab_size", "maxT": "n_positions"}}
_FIELDS["llama"] = {"L": "num_hidden_layers", "NH": "num_attention_heads", "C": "hidden_size", "V": "vocab_size"}
_FIELDS["llama"] |= {"maxT": "max_position_embeddings", "NKV": "num_key_value_heads", "F": "intermediate_size"}
_FIELDS["llama"] |= {"tied": "tie_word_embeddings", "rope_base": "rope_theta", "eps": "rms_norm_eps"}
_DEFAULTS = {"gpt2": Config(12, 12, 768, GPT2_VOCAB, 1024)}
_DEFAULTS["llama"] = llama.Config(32, 32, 4096, 32000, 2048, F=11008, tied=False, rope_base=1e4, eps=1e-6)

# Options that change the maths, and the values that mean ours. An option that is absent or null is ours too
_FIXED: dict[str, dict[str, list[Any]]] = {
    "gpt2": {"activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"], "layer_norm_epsilon": [1e-5]},
    "llama": {"hidden_act": ["silu", "swish"], "attention_bias": [False], "mlp_bias": [False], "is_causal": [True]},
}
_FIXED["gpt2"] |= {"scale_attn_weights": [True], "scale_attn_by_inverse_layer_idx": [False]}
_FIXED["gpt2"] |= {"add_cross_attention": [False], "tie_word_embeddings": [True]}
_FIXED["llama"] |= {"rope_interleaved": [False], "partial_rotary_factor": [1], "sliding_window": [None]}


def stored_name(config: Config, l: int, name: str) -> str:
    """A tensor that they do not have keeps our name, under the number of its table."""
    if family(config) == "llama":
        return _LLAMA_OUTER.get(name) or f"model.layers.{l}." + (f"{_LLAMA[name]}.weight" if name in _LLAMA else name)
    module, ending = _GPT2.get(name[:-1]), {"w": "weight", "b": "bias"}.get(name[-1])
    return _GPT2_OUTER.get(name) or f"h.{l}." + (f"{module}.{ending}" if module and ending else name)


def as_stored(config: Config, name: str, tensor: Tensor) -> Tensor:
    """A view of our tensor in their shape. The vocabulary has no padding, and a GPT-2's matrices are (in, out)."""
    if name in ("wte", head_name(config)):
        return tensor[: config.V]
    return tensor.T if family(config) == "gpt2" and tensor.dim() == 2 and name != "wpe" else tensor


def model_files(config: Config, window: int, vocabulary: dict[str, bytes], edits: Edits | None) -> dict[str, bytes]:
    """The files beside the weights: config.json, the tokenizer's, and the code of these edits. See docs/formats.md."""
    kind, files = family(config), dict(vocabulary)
    their_class = "GPT2LMHeadModel" if kind == "gpt2" else "LlamaForCausalLM"
    stored: dict[str, Any] = {"model_type": kind, "architectures": [their_class]}
    stored |= {key: getattr(config, ours) for ours, key in _FIELDS[kind].items()}
    if kind == "gpt2":  # llama.cpp's converter needs n_ctx
        stored |= {key: values[0] for key, values in _FIXED[kind].items()} | {"n_ctx": config.maxT}
        stored |= dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    if edits and edits.to_forward_pass:  # so that transformers refuses it
        del stored["architectures"]
        stored |= {"model_type": _EDITED, "edited_from": kind}
    if edits and (edits.parts or edits.files):
        stored |= {"edits": edits.parts, "shipped": edits.shipped, "architecture_file": Path(users_file(config)).name}
        files |= {f"source/{name}": text for name, text in edits.files.items()}
    stored |= dict.fromkeys(["bos_token_id", "eos_token_id"], min(config.V, GPT2_VOCAB) - 1)
    generation = json.loads(files.get(tokenizer.GENERATION, b"{}"))
    stored |= {key: generation[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in generation}
    if "merges.txt" in files:
        settings = {"tokenizer_class": "GPT2Tokenizer", "model_max_length": config.maxT}
        files.setdefault("tokenizer_config.json", json.dumps(settings, indent=2).encode())
    return files | {"config.json": json.dumps(stored | {"trained_positions": window}, indent=2).encode()}


def read_json(path: Path) -> dict[str, Any]:
    hub.refuse_lfs_pointer(path)
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"cannot read {path} as a JSON object ({error}); copy or download it again") from error


def reader(paths: list[Path], config: Config, prefix: str = "") -> Fill:
    """Fills chunks from the tensors whose names begin with `prefix`."""
    weights = source.Weights(paths, tied_to=stored_name(config, 0, "wte") if head_name(config) == "wte" else "")
    if not prefix:
        weights.check_unused(stored_names(config))

    def fill(l: int, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            ours = as_stored(config, name, tensor)
            ours.copy_(weights.get(prefix + stored_name(config, l, name), ours.shape))
        weights.release(last=l == config.outer)

    return fill


def stored_names(config: Config) -> set[str]:
    return {stored_name(config, l, name) for l, table in enumerate(tables(config)) for name in table}


def _read_config(stored: dict[str, Any], name: str) -> Config:
    """`stored` is the config.json of the model `name`."""
    stored = {key: value for key, value in stored.items() if value is not None}
    kind = stored.get("edited_from", "gpt2") if stored.get("model_type", _EDITED) == _EDITED else stored["model_type"]
    if kind not in ("gpt2", "llama"):
        raise UserError(f"--model {name} has model_type = {kind!r}; give a GPT-2 or a Llama")
    allowed: dict[str, Any] = _FIXED[kind] | {"auto_map": [{}], "quantization_config": [{}]}
    for key in "rope_parameters", "rope_scaling":  # two names for one thing, in different versions of transformers
        rope = stored.get(key, {})
        is_plain = isinstance(rope, dict) and rope.get("rope_type", rope.get("type", "default")) == "default"
        stored, allowed = (stored | rope, allowed) if is_plain else (stored, allowed | {key: []})

    values: dict[str, Any] = {}
    for ours, key in _FIELDS[kind].items():  # in a GPT-2, Llama's name for a field overrules its own
        default = 0 if ours == "NKV" else getattr(_DEFAULTS[kind], ours)
        value = stored.get(_FIELDS["llama"][ours], stored.get(key, default))
        values[ours] = float(value) if type(value) is int and type(default) is float else value
        if type(values[ours]) is not type(default):
            raise UserError(f"--model {name} has {key} = {value!r} in its config.json; give a value like {default!r}")
    source.check_limits(shape := Config(*list(values.values())[:5]), f"--model {name}")
    for key, good in (allowed | {"n_inner": [4 * shape.C], "head_dim": [shape.C // shape.NH]}).items():
        if key in stored and stored[key] not in good:
            raise UserError(f"--model {name} has {key} = {stored[key]!r}, unlike our {kind}; give another model")
    return type(_DEFAULTS[kind])(**values)


class Source(source.Source):
    """A hub id or a folder. Only config.json is fetched until the weights are asked for."""

    def __init__(self, name: str) -> None:
        folder = Path(name)
        self.location = f"openai-community/{name}" if hub.is_openais(name) else name
        choices = f"use {', '.join([*PRESETS, *hub.OPENAI_MODELS])}, a hub id such as distilbert/distilgpt2, or a path"
        if not folder.is_dir() and (folder.is_symlink() or not hub.HUB_ID.fullmatch(name)):
            raise UserError(f"--model {name}: no such file or folder; {choices}")
        if (folder / "adapter_config.json").exists():
            fix = "merge it into its model with peft's merge_and_unload, and save that in a folder of its own"
            raise UserError(f"--model {name} holds an adapter, such as LoRA (adapter_config.json); {fix}")
        try:
            path = hub.fetch(self.location, "config.json")
        except UserError as error:
            nothing_here = "" if folder.is_dir() or name in hub.OPENAI_MODELS else "no such file or folder here, and "
            raise UserError(f"--model {name}: {nothing_here}{error}. For another model, {choices}") from error
        stored = self.stored = read_json(path)
        if not isinstance(stored.get("edits", {}), dict) or not isinstance(stored.get("trained_positions", 0), int):
            raise UserError(f'"edits" or "trained_positions" in {path} is not as we write it; undo the change to it')
        self.config, usual = _read_config(stored, name), 0 if "hidden_size" in stored else 0.1
        rates = [stored.get(f"{part}_pdrop", usual) for part in ("resid", "embd", "attn")]
        self.dropout = next(filter(None, [*rates, stored.get("attention_dropout")]), 0)

    def tokenizer(self, name: str) -> tokenizer.Tokenizer | None:
        if self.location.removeprefix("openai-community/") in hub.OPENAI_MODELS and not os.path.exists(self.location):
            return tokenizer.Tokenizer("gpt2")
        return tokenizer.tokenizer_of_model(self.location, name, self.stored, self.config.V)

    def open_weights(self) -> Fill:
        found, failure = hub.fetch_existing(self.location, _WEIGHT_FILES, first_only=True)
        if not found:
            fix = "if its weights are in another form, such as GGUF, write them out with transformers' save_pretrained"
            raise UserError(failure or f"{self.location} has no model.safetensors and no pytorch_model.bin; {fix}")
        name, path = found.popitem()
        parts = sorted(set(read_json(path).get("weight_map", {}).values())) if name.endswith(".json") else [name]
        return reader([hub.fetch(self.location, part, prefer_cache=True) for part in parts], self.config)


# ---------------------------------------------------------------------------------------------------------------------
# Writing a folder, for a checkpoint or an export. Tensors are gathered from the ranks, a chunk at a time


def whole_buffer(ranks: Ranks, layout: Layout, shard: Tensor) -> Tensor:
    """One flat buffer, from each rank's shard of it."""
    if not isinstance(layout, MuonLayout):
        return ranks.gather(shard) if ranks.zero else shard
    whole = torch.cat([shard.new_zeros(layout.size - len(shard)), shard])  # v lacks the matrices, which come first
    ranks.share_block(whole, layout.owner)
    ranks.wait()
    return whole


def whole_chunk(model: Model, l: int, kind: str) -> dict[str, Tensor]:
    """Chunk l's "master", "m" or "v" by name, on the CPU, and valid until the next fetch. Every rank must call this."""
    chunk = model.store.fetch(l, "save" if model.store.training else "forward")
    flat = whole_buffer(model.ranks, chunk.layout, getattr(chunk, kind)) if model.store.training else chunk.weights
    assert flat is not None
    found = chunk.layout.views(flat.cpu())
    model.store.release(l)
    return found


def check_savable(config: Config) -> None:
    """Refuses, before training, a shape or a table that could not be saved and loaded again."""
    source.check_limits(config, "the model")
    if len(stored_names(config)) < sum(map(len, tables(config))):
        raise UserError("a checkpoint would have two tensors of one name; rename the new one in parameter_shapes")
    for name in "wte", head_name(config):
        if (shape := tables(config)[-1].get(name, [config.V]))[0] not in (config.V, config.Vp):
            raise UserError(f"a checkpoint keeps V rows of {name}, which is {shape}; give other rows another name")


def _append(path: Path, pieces: Iterable[Any]) -> None:
    with open(path, "ab") as file:
        file.writelines(pieces)


def write_tensors(path: Path, model: Model, kinds: list[str], do: Callable[..., Any]) -> None:
    """A safetensors file: an index, and then bytes. Its library would need all tensors at once.

    Every rank must call this. `do` runs the work on files, on rank 0.
    """
    config, layouts = model.config, model.store.layouts
    prefixes = {"master": "transformer." if family(config) == "gpt2" else "", "m": "m.", "v": "v."}

    def held(l: int, kind: str) -> dict[str, tuple[int, ...]]:
        has_no_matrices = kind == "v" and isinstance(layouts[l], MuonLayout)
        return {name: shape for name, shape in layouts[l].shapes.items() if len(shape) < 2 or not has_no_matrices}

    def as_bytes(name: str, tensor: Tensor) -> memoryview:
        if kinds == ["master"] and not tensor.isfinite().all():
            raise UserError("the weights are not finite, so they are not written; train with a lower learning rate")
        return as_stored(config, name, tensor).float().contiguous().numpy().data

    index: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end, buffers = 0, [(l, kind) for l in range(len(layouts)) for kind in kinds]
    for l, kind in buffers:
        for name, shape in held(l, kind).items():
            stored = as_stored(config, name, torch.empty(shape, device="meta"))
            key = prefixes[kind] + stored_name(config, l, name)
            index[key] = {"dtype": "F32", "shape": stored.shape, "data_offsets": [end, end + stored.nbytes]}
            end += stored.nbytes
    text = json.dumps(index).encode()
    text += b" " * (-len(text) % 8)
    do(_append, path, [len(text).to_bytes(8, "little"), text])
    for l, kind in buffers:
        tensors = whole_chunk(model, l, kind)
        do(_append, path, (as_bytes(name, tensors[name]) for name in held(l, kind)))


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    """Adds these files to a folder. Afterwards everything in the folder would survive a power cut."""
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    for path in [*folder.rglob("*"), folder]:
        sync(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
