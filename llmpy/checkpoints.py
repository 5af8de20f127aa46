"""Checkpoints, and the output folder that holds them.

A checkpoint is a folder that transformers loads as it is, plus what resuming needs. Tensors are stored whole and by
name, so nothing in it depends on the ranks, ZeRO or offload that wrote it.

It is written under a hidden name and renamed when it is whole and on the disk; an old one is renamed to a hidden
name before it is deleted. So whenever the process dies, every step_* folder is whole.
"""

import json
import math
import os
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

import train_gpt2
from dist import Ranks, UserError
from llmpy import _edits, flags, hf_model
from llmpy.flags import OutputFlags
from llmpy.settings import Settings
from train_gpt2 import Config, Fill, Model

VERSION = 1
_STATE = "state.json"
# For each file, the buffers that it holds and the prefix of their tensors' names
_TENSOR_FILES = {"model.safetensors": {"master": "transformer."}, "optimizer.safetensors": {"m": "m.", "v": "v."}}


# ---------------------------------------------------------------------------------------------------------------------
# One checkpoint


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


def check_savable(config: Config) -> None:
    """Refuses now a shape table that a checkpoint could not hold, or not give back."""
    stored: set[str] = set()
    for l, table in enumerate(train_gpt2.parameter_shapes(config)):
        for name, shape in table.items():
            if (key := hf_model.stored_name(l, name)) in stored:
                raise UserError(f"a checkpoint would have two tensors called {key}; rename {name} in parameter_shapes")
            if name == "wte" and tuple(shape[:1]) not in [(config.V,), (config.Vp,)]:
                raise UserError(f"a checkpoint keeps V rows of wte, which is {shape}; give other rows another name")
            stored.add(key)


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

    def finish(self, settings: Settings, window: int, vocabulary: dict[str, bytes], **state: Any) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        values = {name: getattr(settings, name) for name in flags.DEFAULTS if name != "profile_steps"}
        for name in "input_bin", "input_val_bin", "input_text", "hellaswag":  # resuming may start from another folder
            values[name] = values[name] and os.path.abspath(os.path.expanduser(values[name]))
        config = self._model.config
        documents = {"config.json": hf_model.config_json(config, window, _edits.find(config, self._model.k))}
        documents[_STATE] = {"version": VERSION, **state, "settings": values, "crc32": self._crc}
        if vocabulary:
            documents["tokenizer_config.json"] = {"tokenizer_class": "GPT2Tokenizer", "model_max_length": config.maxT}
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


# ---------------------------------------------------------------------------------------------------------------------
# The output folder: what is in it, who may write to it, and how a checkpoint is added without risk to the rest


def in_folder(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name) and path.is_dir()]
    return sorted(found, key=_step)


def _step(path: Path) -> int:
    return int(path.name.removeprefix("step_"))


def holds_a_run(folder: Path) -> bool:
    return bool(in_folder(folder)) or (folder / "metrics.jsonl").exists()


def starting_point(output_dir: str, resume: int, inference_only: int) -> Checkpoint | None:
    """With --resume 1, the newest whole checkpoint. Changes nothing on the disk."""
    folder = Path(output_dir)
    if output_dir and not (resume or inference_only) and holds_a_run(folder):
        raise UserError(f"{folder} already holds a run; continue it with --resume 1, or give another --output_dir")
    for path in reversed(in_folder(folder)) if resume else []:
        found = examine(path)
        if isinstance(found, Checkpoint):
            return found
        print(f"warning: {path} is not whole ({found}), and is passed over", file=sys.stderr)
    return None


@contextmanager
def claim(output: OutputFlags, step: int, ranks: Ranks) -> Iterator[None]:
    """Keeps other runs out of the folder, and puts it back as it was at `step`."""
    folder = Path(output.output_dir)
    lock = FileLock(folder / ".lock", thread_local=False)

    def enter() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise UserError(f"another run is writing to {folder}; stop it, or give another --output_dir") from None
        except NotImplementedError:
            pass  # some cluster file systems have no locks
        if not output.inference_only:
            _rewind(folder, step)

    try:
        if output.output_dir:
            on_rank_0(ranks, enter, f"cannot use --output_dir {folder}", "give a folder that you may write to")
        yield
    finally:
        lock.release()


def _rewind(folder: Path, step: int) -> None:
    for path in folder.glob(".step_*"):
        shutil.rmtree(path, ignore_errors=True)
    metrics = folder / "metrics.jsonl"
    for path in in_folder(folder):
        if _step(path) > step:  # found damaged; it may still be of use, so it is only moved aside, with its history
            if metrics.exists():
                shutil.copy(metrics, path)
            path.rename(f"{path}.damaged{len(list(folder.glob('*.damaged*'))) or ''}")
    if metrics.exists():
        with open(metrics, "r+b") as file:
            size = 0
            for line in file:
                with suppress(ValueError, KeyError, TypeError):  # a line that is not ours stays
                    if step == 0 or not line.endswith(b"\n") or json.loads(line)["step"] > step:
                        break
                size += len(line)
            file.truncate(size)


def on_rank_0(ranks: Ranks, work: Callable[[], Any], failure: str, fix: str) -> Any:
    """Rank 0 does the file work. The others wait, however long it takes, and fail if it does."""

    def attempt() -> Any:
        try:
            return work() if ranks.rank == 0 else None
        except OSError as error:
            raise UserError(f"{failure}: {error.strerror or error}; {fix}") from error

    return ranks.together(attempt)


def save(model: Model, settings: Settings, step: int, window: int, vocabulary: dict[str, bytes], **state: Any) -> Path:
    """Every rank must call it."""
    folder = Path(settings.output_dir)
    final, hidden = folder / f"step_{step:06}", folder / f".step_{step:06}.partial"
    fix = "earlier checkpoints are untouched, so make room and use --resume 1"
    do = partial(on_rank_0, model.ranks, failure=f"cannot write {final}", fix=fix)
    updates = int(model.t.item())

    def commit() -> None:
        writer.finish(settings, window, vocabulary, step=step, updates=updates, **state)
        open_files.close()
        with suppress(FileNotFoundError), open(folder / "metrics.jsonl", "r+b") as metrics:
            os.fsync(metrics.fileno())
        hidden.rename(final)
        sync_folder(folder)
        for old in in_folder(folder)[: -settings.keep_checkpoints]:
            shutil.rmtree(old.rename(folder / f".{old.name}.pruned"))

    open_files = ExitStack()
    try:
        writer = do(lambda: Writer(hidden, model, open_files))
        for l in range(model.config.L + 1):
            chunk = whole_chunk(model, l, "master", "m", "v")
            do(partial(Writer.add, writer, chunk))
        do(commit)
    finally:
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            open_files.close()
        if model.ranks.rank == 0:
            shutil.rmtree(hidden, ignore_errors=True)
    return final
