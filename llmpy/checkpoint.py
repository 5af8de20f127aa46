"""One checkpoint: a folder that transformers loads as it is, plus what resuming needs.

Tensors are stored whole and by name, so nothing in a checkpoint depends on the ranks, ZeRO or offload that wrote it.
"""

import json
import math
import os
import zlib
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from llmpy import flags, hf_model
from llmpy.chunks import Fill
from llmpy.errors import UserError
from llmpy.protocols import Model

VERSION = 1
_STATE = "state.json"
# For each file, the buffers that it holds and the prefix of their tensors' names
_TENSOR_FILES = {"model.safetensors": {"master": "transformer."}, "optimizer.safetensors": {"m": "m.", "v": "v."}}


@dataclass
class Checkpoint:
    path: Path
    state: dict[str, Any]

    def fills(self, V: int) -> dict[str, Fill]:
        """For Store.load."""
        model, optimizer = ([self.path / name] for name in _TENSOR_FILES)
        return {"master": hf_model.reader(model, V)} | {x: hf_model.reader(optimizer, V, f"{x}.") for x in "mv"}


def examine(path: Path) -> Checkpoint | str:
    """The checkpoint in this folder if it is whole, or else what is wrong with it."""
    try:
        state = json.loads((path / _STATE).read_bytes())
        if state["version"] > VERSION:
            raise UserError(f"{path} has format version {state['version']}, and {VERSION} is the newest known; upgrade")
        for name, expected in state["crc32"].items():
            if _crc32(path / name) != expected:
                return f"{name} has changed since it was written"
        if missing := {"step", "position", "updates", "data", "settings"} - set(state):
            return f"{_STATE} lacks {missing.pop()}"
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        return f"{type(error).__name__}: {error}"
    except OSError as error:  # the disk's fault or the permissions', which says nothing about the checkpoint
        raise UserError(f"cannot read the checkpoint {path}: {error}; put that right and resume again") from error
    return Checkpoint(path, state)


def _crc32(path: Path) -> int:
    crc = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return crc


def whole_chunk(model: Model, l: int, *kinds: str) -> dict[str, dict[str, Tensor]]:
    """Of chunk l, the named tensors of "master", "m" or "v", gathered on the CPU. Every rank must call it.

    They may be views of the store's memory, good until the next fetch.
    """
    chunk = model.store.fetch(l, "save")
    gather = model.ranks.gather if model.ranks.zero else lambda shard: shard
    found = {kind: chunk.layout.views(gather(getattr(chunk, kind)).cpu()) for kind in kinds}
    model.store.release(l)
    return found


def _safetensors_header(model: Model, prefixes: dict[str, str]) -> bytes:
    """The library wants every tensor at once. The format is only this index and then the bytes, so we stream it."""
    index: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for l, layout in enumerate(model.store.layouts):
        for prefix in prefixes.values():
            for name, ours in layout.shapes.items():
                shape = hf_model.stored_shape(name, ours, model.config.V)
                start, end = end, end + 4 * math.prod(shape)
                entry = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
                index[prefix + hf_model.stored_name(l, name)] = entry
    text = json.dumps(index).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class Writer:
    """Writes a checkpoint's files into a new folder, a chunk at a time, and makes them durable."""

    def __init__(self, folder: Path, model: Model, open_files: ExitStack) -> None:
        folder.mkdir()
        self._folder, self._model = folder, model
        self._files = {name: open_files.enter_context(open(folder / name, "wb")) for name in _TENSOR_FILES}  # noqa: SIM115
        self._crc = dict.fromkeys(_TENSOR_FILES, 0)
        for name, prefixes in _TENSOR_FILES.items():
            self._append(name, _safetensors_header(model, prefixes))

    def _append(self, name: str, data: Any) -> None:
        self._files[name].write(data)
        self._crc[name] = zlib.crc32(data, self._crc[name])

    def add(self, chunk: dict[str, dict[str, Tensor]]) -> None:
        for file, prefixes in _TENSOR_FILES.items():
            for kind in prefixes:
                for name, tensor in chunk[kind].items():
                    stored = hf_model.as_stored(name, tensor, self._model.config.V)
                    self._append(file, stored.float().contiguous().numpy().data)

    def finish(self, args: Namespace, window: int, vocabulary: dict[str, bytes], **state: Any) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        settings = {name: getattr(args, name) for name in flags.DEFAULTS if name != "profile_steps"}
        for name in "input_bin", "input_val_bin", "input_text", "hellaswag":  # resuming may start from another folder
            settings[name] = settings[name] and os.path.abspath(os.path.expanduser(settings[name]))
        documents = {"config.json": hf_model.config_json(self._model.config, window)}
        documents[_STATE] = {"version": VERSION, **state, "settings": settings, "crc32": self._crc}
        if vocabulary:
            context = self._model.config.maxT
            documents["tokenizer_config.json"] = {"tokenizer_class": "GPT2Tokenizer", "model_max_length": context}
        for name, content in (vocabulary | {k: json.dumps(x, indent=2).encode() for k, x in documents.items()}).items():
            _write_durably(self._folder / name, content)
        sync_folder(self._folder)


def _write_durably(path: Path, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """A new name is only safe from a power cut once its folder has been synced too."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
