"""Llama as Hugging Face stores it: the fields of config.json, and the names of the weights."""

from typing import Any

from torch import Tensor

from dist import UserError
from llmpy.architectures import llama
from llmpy.formats.source import check_limits
from train_gpt2 import Config

PREFIX = ""  # of the weights' names in model.safetensors
_BLOCK = {
    "qw": "self_attn.q_proj", "kw": "self_attn.k_proj", "vw": "self_attn.v_proj", "attprojw": "self_attn.o_proj",
    "gatew": "mlp.gate_proj", "upw": "mlp.up_proj", "fcprojw": "mlp.down_proj",
    "ln1w": "input_layernorm", "ln2w": "post_attention_layernorm",
}  # fmt: skip
_OUTER = {"wte": "model.embed_tokens.weight", "lnfw": "model.norm.weight", "headw": "lm_head.weight"}
# For each of our fields, transformers' name and default
_FIELDS: dict[str, tuple[str, Any]] = {
    "L": ("num_hidden_layers", 32),
    "NH": ("num_attention_heads", 32),
    "C": ("hidden_size", 4096),
    "V": ("vocab_size", 32000),
    "maxT": ("max_position_embeddings", 2048),
    "NKV": ("num_key_value_heads", 0),
    "F": ("intermediate_size", 11008),
    "tied": ("tie_word_embeddings", False),
    "rope_base": ("rope_theta", 10000.0),
    "eps": ("rms_norm_eps", 1e-6),
}
# Options that change the maths, and the values that mean ours. An option that is absent or null is ours too.
_FIXED: dict[str, tuple[Any, ...]] = {"hidden_act": ("silu", "swish"), "attention_bias": (False,), "mlp_bias": (False,)}
_FIXED |= {"rope_interleaved": (False,), "partial_rotary_factor": (1,), "is_causal": (True,), "sliding_window": ()}
_FIXED |= {"auto_map": ({},), "quantization_config": ({},)}


def stored_name(l: int, name: str) -> str:
    """A tensor that Llama does not have keeps our name, under the number of its table."""
    return _OUTER.get(name) or f"model.layers.{l}." + (f"{_BLOCK[name]}.weight" if name in _BLOCK else name)


def as_stored(name: str, tensor: Tensor, V: int) -> Tensor:
    """A view of our tensor in their shape, which differs only in having no padding."""
    return tensor[:V] if name in ("wte", "headw") else tensor


def stored_fields(config: Config) -> dict[str, Any]:
    """The part of config.json that describes the model."""
    stored = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_act": "silu"}
    return stored | {key: getattr(config, ours) for ours, (key, _) in _FIELDS.items()}


def read_config(stored: dict[str, Any], name: str) -> Config:
    """`stored` is the config.json of the model `name`."""

    def refuse(key: str, value: object) -> UserError:
        fix = "give a Llama without it, such as HuggingFaceTB/SmolLM2-135M-Instruct"
        return UserError(f"--model {name} has {key} = {value!r}, which llama.py does not implement; {fix}")

    stored = {key: value for key, value in stored.items() if value is not None}
    for key in "rope_parameters", "rope_scaling":  # two names for one thing, in different versions of transformers
        rope = stored.get(key, {})
        if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type", "default")) != "default":
            raise refuse(key, rope)
        stored |= {part: rope[part] for part in ("rope_theta", "partial_rotary_factor") if part in rope}
    for key, ours in _FIXED.items():
        if key in stored and stored[key] not in ours:
            raise refuse(key, stored[key])

    values: dict[str, Any] = {}
    for field, (key, default) in _FIELDS.items():
        value = stored.get(key, default)
        values[field] = float(value) if type(value) is int and type(default) is float else value
        if type(values[field]) is not type(default):
            raise UserError(f"--model {name} has {key} = {value!r} in its config.json; give a value like {default!r}")
    check_limits(Config(*[values[field] for field in ("L", "NH", "C", "V", "maxT")]), f"--model {name}")
    if stored.get("head_dim", values["C"] // values["NH"]) != values["C"] // values["NH"]:
        raise refuse("head_dim", stored["head_dim"])
    config = llama.Config(**values)
    check_limits(config, f"--model {name}")
    return config
