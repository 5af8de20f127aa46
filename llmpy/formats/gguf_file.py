"""Writes a GGUF file, which llama.cpp runs. It holds the shape, the tokenizer and the fp32 weights."""

import secrets
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist import UserError
from llmpy.architectures import find_edits, head_size, key_value_heads, model_type, tables
from llmpy.formats.gguf_tokenizer import add_tokenizer
from llmpy.formats.huggingface import stored_name, sync, whole_chunk
from llmpy.host_work import on_rank_0
from llmpy.tokenizer import Tokenizer
from llmpy.twins import fused
from train_gpt2 import Config, Model


def _add_shape(out: Any, config: Config) -> None:
    fields, hs = vars(config), head_size(config)
    out.add_file_type(0)  # all fp32
    out.add_block_count(config.L)
    out.add_context_length(config.maxT)
    out.add_embedding_length(config.C)
    out.add_head_count(config.NH)
    if out.arch == "gpt2":
        out.add_feed_forward_length(4 * config.C)
        return out.add_layer_norm_eps(1e-5)
    if (out.arch != "llama" and fields["rope_scaling"]) or (out.arch == "qwen2" and config.NH * hs != config.C):
        raise UserError(f"llama.cpp cannot run a {out.arch} with this hs or rope_scaling; export to a folder")
    out.add_feed_forward_length(fields["F"])
    out.add_layer_norm_rms_eps(fields["eps"])
    out.add_head_count_kv(key_value_heads(config))
    out.add_rope_freq_base(fields["rope_base"])
    for add in out.add_key_length, out.add_value_length, out.add_rope_dimension_count:
        add(hs)


def _as_stored(config: Config, name: str, tensor: Tensor) -> Tensor:
    """A matrix is (out, in), like ours. But llama.cpp's Llama pairs each channel of a head with its neighbour."""
    if name in ("qw", "kw") and model_type(config) in ("llama", "mistral"):
        return tensor.view(-1, 2, head_size(config) // 2, config.C).transpose(1, 2).reshape(tensor.shape)
    return tensor[: config.V] if name in ("wte", "headw") else tensor


def _write_header(gguf: Any, out: Any, config: Config, tokenizer: Tokenizer) -> None:
    """The fields, and the name and shape of each tensor, in the order in which their values will follow."""
    _add_shape(out, config)
    add_tokenizer(out, tokenizer, config.V, gguf.TokenType)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[out.arch.upper()], config.L)
    if scaling := vars(config).get("rope_scaling"):
        speed = 1 / vars(config)["rope_base"] ** (torch.arange(0, head_size(config), 2) / head_size(config))
        out.add_tensor_info("rope_freqs.weight", speed.shape, np.float32, speed.nbytes)
    for l, table in enumerate(tables(config)):
        for name, shape in table.items():
            x = _as_stored(config, name, torch.empty(shape, device="meta"))
            theirs = names.get_name(stored_name(config, l, name), try_suffixes=(".weight", ".bias"))
            out.add_tensor_info(theirs, x.shape, np.float32, x.nbytes)
    out.path.parent.mkdir(parents=True, exist_ok=True)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    if scaling:
        out.write_tensor_data(fused.slowdown(speed, scaling).numpy())


def export(model: Model, tokenizer: Tokenizer, path: Path) -> None:
    """Every rank must call it. The file has a hidden name until it is complete."""
    try:
        import gguf
    except ImportError as error:
        raise UserError(f"writing {path} needs the package gguf; run pip install gguf") from error
    config, hidden = model.config, path.with_name(f".{path.name}.partial{secrets.token_hex(4)}")
    if edited := find_edits(config, model.k).to_forward_pass:
        raise UserError(f"llama.cpp cannot run your edits to {', '.join(edited)}; export to a folder")
    if any(model.ranks.collect(path.exists())):
        raise UserError(f"{path} exists; give another name, so that nothing is overwritten")
    out = gguf.GGUFWriter(hidden, model_type(config).replace("mistral", "llama"))
    out.add_name(path.stem)

    def write(l: int, tensors: dict[str, Tensor]) -> None:
        for name in tables(config)[l]:
            out.write_tensor_data(_as_stored(config, name, tensors[name]).float().numpy())

    def finish() -> None:
        out.close()
        sync(hidden)
        hidden.rename(path)

    do = partial(on_rank_0, model.ranks, f"cannot write {path}: {{}}; give another name, or make room")
    try:
        do(_write_header, gguf, out, config, tokenizer)
        for l in range(config.L + 1):
            do(write, l, whole_chunk(model, l, "master"))
        do(finish)
    finally:
        with suppress(OSError):  # after an error, the file is of no use
            hidden.unlink()
            out.close()
