"""llm.c's model, tokenizer and debug-state files."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import train_gpt2
from dist import UserError
from llmpy.architectures import family, find_edits, stock_shapes
from llmpy.data import HEADER_BYTES, header
from llmpy.formats import huggingface, source
from llmpy.host_work import on_rank_0
from llmpy.tokenizer import Tokenizer
from train_gpt2 import Config, Fill, Model

_MODEL, _DEBUG_STATE, _TOKENIZER = 20240326, 20240327, 20240328
_VERSIONS = {3: torch.float32, 5: torch.bfloat16}
_SIZES = {"gpt2": "124M", "gpt2-medium": "355M", "gpt2-large": "774M", "gpt2-xl": "1558M"}


def _offsets(config: Config, Vp: int) -> tuple[dict[tuple[int, str], int], int]:
    """Where each (chunk, tensor) starts, and the total, in values. All layers of a tensor come before the next."""
    L, C, (block, _) = config.L, config.C, stock_shapes(config)
    sizes = {(L, "wte"): Vp * C, (L, "wpe"): config.maxT * C}
    sizes |= {(l, name): math.prod(shape) for name, shape in block.items() for l in range(L)}
    sizes |= {(L, "lnfw"): C, (L, "lnfb"): C}
    starts = np.cumsum([0, *sizes.values()]).tolist()
    return dict(zip(sizes, starts)), starts[-1]


class Source(source.Source):
    """A model file."""

    def __init__(self, path: Path) -> None:
        self.location = str(path)
        with open(path, "rb") as file:
            magic, version, maxT, V, L, NH, C, Vp = np.frombuffer(file.read(32).ljust(32, b"\0"), "<i4").tolist()
        if magic != _MODEL:
            raise source.unreadable(path, "is a single file")
        if version not in _VERSIONS:
            raise UserError(f"{path} has version {version}; export it again as version 3 (fp32) or 5 (bf16)")
        self.config, self._dtype = Config(L, NH, C, V, maxT), _VERSIONS[version]
        source.check_limits(self.config, str(path))
        self._starts, total = _offsets(self.config, Vp)
        expected, size = HEADER_BYTES + total * self._dtype.itemsize, path.stat().st_size
        if Vp < V or size != expected:
            raise UserError(f"{path} is truncated or damaged: it has {size} bytes, and not {expected}; get it again")

    def open_weights(self) -> Fill:
        def fill(l: int, tensors: dict[str, Tensor]) -> None:
            for name, tensor in tensors.items():
                tensor = tensor[: self.config.V] if name == "wte" else tensor
                width = self._dtype.itemsize
                offset = HEADER_BYTES + self._starts[l, name] * width
                raw = np.fromfile(self.location, np.uint8, tensor.numel() * width, offset=offset)
                tensor.copy_(torch.from_numpy(raw).view(self._dtype).view(tensor.shape))

        return fill


def _raw(x: Tensor, dtype: torch.dtype) -> memoryview:
    return x.to("cpu", dtype).contiguous().view(-1).view(torch.uint8).numpy().data


def _put(path: Path, at: int, config: Config, l: int, tensors: dict[str, Tensor], dtype: torch.dtype) -> None:
    starts = _offsets(config, config.Vp)[0]
    with open(path, "r+b") as file:
        for name, tensor in tensors.items():
            file.seek(at + starts[l, name] * dtype.itemsize)
            file.write(_raw(tensor, dtype))


def export(model: Model, batch: Tensor, name: str, tokenizer: Tokenizer, folder: Path) -> None:
    """Writes what llm.c's test reads: the model `name`, and its results on `batch`. Every rank must call this."""
    config, store = model.config, model.store
    stem = "gpt2_" + _SIZES.get(name, Path(name).stem.removeprefix("gpt2_").removesuffix("_bf16"))
    models, state = {3: folder / f"{stem}.bin", 5: folder / f"{stem}_bf16.bin"}, folder / f"{stem}_debug_state.bin"
    do = partial(on_rank_0, model.ranks, f"cannot write llm.c's files to {folder}: {{}}; make room")
    tokenizer.require_fit()
    if family(config) != "gpt2" or find_edits(config).to_forward_pass:
        raise UserError("llm.c's files hold GPT-2, and this model is a Llama or has edits; drop --write_tensors")
    if any(path.resolve() == Path(name).resolve() for path in models.values()):
        raise UserError(f"--write_tensors would overwrite {name}; give another --output_dir")

    spellings = (tokenizer.token_bytes(token)[:255] for token in range(tokenizer.size))  # a length is one byte
    words, start = b"".join(bytes([len(word)]) + word for word in spellings), tokenizer.encode_prompt("")[0]
    do((folder / "gpt2_tokenizer.bin").write_bytes, header(_TOKENIZER, 2, tokenizer.size, start) + words)
    for version, path in models.items():
        do(path.write_bytes, header(_MODEL, version, config.maxT, config.V, config.L, config.NH, config.C, config.Vp))
        for l in range(config.L + 1):
            do(_put, path, HEADER_BYTES, config, l, huggingface.whole_chunk(model, l, "master"), _VERSIONS[version])

    x, y = batch[:, :-1], batch[:, 1:]
    logits = train_gpt2.forward(model, store.device.upload(x)) @ store.fetch(config.outer, "forward").w.wte.T
    store.zero_gradients()
    loss, _ = train_gpt2.forward_backward(model, batch)
    results = _raw(logits[:, : config.V], torch.float32), _raw(loss / x.numel(), torch.float32)
    tokens = _raw(torch.stack([x, y]), torch.int32)
    at = do(state.write_bytes, b"".join([header(_DEBUG_STATE, 2, *x.shape), tokens, *results]))
    for l, layout in enumerate(store.layouts):
        mean = vars(store.fetch(l, "reduce"))["grad"].cpu() / x.numel()
        store.release(l)
        do(_put, state, at, config, l, layout.views(mean), torch.float32)
