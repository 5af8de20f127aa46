"""One checkpoint: its files, how they are written, and how they are checked for damage.

A checkpoint is a folder that transformers can load, plus what resuming needs. Tensors are stored complete and by name,
so nothing in the folder depends on the ranks, ZeRO or offload that wrote it.
"""

import json
import math
import os
import re
import zlib
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from torch import Tensor

from dist import UserError
from llmpy import flags, hub, run_folder
from llmpy.architectures import Edits, find_edits, head_name, source_copy, tables
from llmpy.console import warn
from llmpy.flags import Settings
from llmpy.formats import check_limits, huggingface, names_in
from llmpy.settings import check_saved
from llmpy.tokenizer import BUILT_IN, GENERATION, Tokenizer
from train_gpt2 import Config, Fill, Model, MuonLayout

VERSION = 1
_WITH_MUON_OR_LINEAR = 2  # only such runs get version 2, since a reader of version 1 would resume them wrongly
_NEWEST = 3  # likewise, for a run with --config, with any architecture but gpt2, or with --loss_on answers
_SOURCE = "source"  # the folder for a copy of edited code
_STATE, _WEIGHTS, _OPTIMIZER = "state.json", "model.safetensors", "optimizer.safetensors"
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_TENSOR_FILES = {_WEIGHTS: ["master"], _OPTIMIZER: ["m", "v"]}  # the buffers that each file holds
_FIELDS = {"version": int, "step": int, "updates": int, "position": int, "data": str, "settings": dict, "crc32": dict}
RISE_WITHOUT_SHUFFLE = "With --shuffle 0, the cause may be a change in the data, or a learning rate that is too high"


@dataclass
class Checkpoint:
    path: Path
    state: dict[str, Any]

    def fills(self, config: Config) -> dict[str, Fill]:
        """The functions that read its weights and moments, for Store.load."""
        model, optimizer = ([self.path / name] for name in _TENSOR_FILES)
        m, v = (huggingface.reader(optimizer, config, f"{x}.") for x in "mv")

        def v_beside_muon(l: int, tensors: dict[str, Tensor]) -> None:
            outer = l == self.state["settings"]["n_layer"]
            v(l, {name: x for name, x in tensors.items() if outer or x.dim() < 2})

        muon = self.state["settings"].get("optimizer") == "muon"
        return {"master": huggingface.reader(model, config), "m": m, "v": v_beside_muon if muon else v}


def _version(settings: dict[str, Any]) -> int:
    on_answers = settings.get("loss_on") == "answers"
    if settings.get("architecture") not in (None, "gpt2") or settings.get("config") or on_answers:
        return _NEWEST
    needs_more = settings.get("optimizer") == "muon" or settings.get("schedule") == "linear"
    return _WITH_MUON_OR_LINEAR if needs_more else VERSION


def examine(path: Path) -> Checkpoint | str:
    """The checkpoint in this folder, or a description of its damage."""
    try:
        state = json.loads((path / _STATE).read_bytes())
        if state["version"] > _NEWEST or state["version"] > _version(dict(state["settings"])):
            raise UserError(f"{path} has format version {state['version']}, from a newer llm.py; upgrade")
        fault = _damage_in_state(path, state) or _damage_in_config(path, state) or _changed(path, state["crc32"])
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        return f"there is no file {Path(error.filename).name}"
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        return f"{_STATE} is not as it was written: {error!r}"
    except OSError as error:  # a problem of the disk or of permissions, not of the checkpoint
        raise UserError(f"cannot read the checkpoint {path}: {error}; fix that and resume again") from error
    return fault or Checkpoint(path, state)


def _damage_in_state(path: Path, state: dict[str, Any]) -> str | None:
    """The first release wrote no checksum, so the values are checked too."""
    if state.get("checksum", _checksum(state)) != _checksum(state):
        return f"{_STATE} has changed since it was written"
    for name, kind in _FIELDS.items():
        if type(state.get(name)) is not kind or (kind is int and state[name] < 0):
            return f"{name} in {_STATE} is {state.get(name)!r}"
    if state["updates"] > state["step"] or not state["crc32"].keys() >= _TENSOR_FILES.keys():
        return f"{_STATE} contradicts itself"
    if (named := re.fullmatch(r"step_(\d+)", path.name)) and int(named[1]) != state["step"]:
        return f"{_STATE} is that of step {state['step']}"
    try:
        check_saved(state["settings"])
    except UserError as error:
        return f"the settings in {_STATE}: {error}"
    return None


def _damage_in_config(path: Path, state: dict[str, Any]) -> str | None:
    """config.json has no checksum, as people have reasons to edit it."""
    (path / "config.json").open("rb").close()
    try:
        config = huggingface.Source(str(path.absolute())).config
    except UserError:
        return "config.json is not that of a model"
    trained = [state["settings"][name] for name in ("n_layer", "n_head", "n_embd")]
    return None if trained == [config.L, config.NH, config.C] else "config.json is that of another model"


def _changed(path: Path, crc32: dict[str, int]) -> str | None:
    wrong = (name for name, expected in crc32.items() if _crc32(path / name) != expected)
    return next((f"{name} has changed since it was written" for name in wrong), None)


def _checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state | {"checksum": 0}, sort_keys=True).encode())


class CheckedSource(huggingface.Source):
    """A model that --model names. If it is a checkpoint of ours, it is checked against its state.json."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        if self._recorded("health", "blown_up") and not self._recorded("validation_is_fine"):
            step = self._recorded("health", "before_blow_up")
            before = f"; the last from before that is step_{step:06}" if step else ""
            if self.trained_with("shuffle") == 0 and not self.trained_with("overfit_single_batch"):
                warn(f"{self.repo} is a checkpoint from after its run's loss rose{before}. {RISE_WITHOUT_SHUFFLE}")
            else:
                warn(f"{self.repo} is a checkpoint from after its run blew up{before}")

    def mention_the_best(self) -> None:
        """For the newest checkpoint of a run, when the user has named only the run."""
        path = Path(self.repo)
        with suppress(OSError, ValueError, TypeError, AttributeError):  # a damaged state.json is reported elsewhere
            rows = run_folder.read_metrics(path.parent / run_folder.METRICS).values()
            loss, step = run_folder.best_checkpoint(path.parent, rows, self._recorded())
            if step and (best := run_folder.checkpoint_path(str(path.parent), step)) != path:
                warn(
                    f"{path} is used, as the newest checkpoint of its run. The checkpoint with the lowest validation "
                    f"loss ({loss:.6f}) is {best}; to use that, give it to --model"
                )

    def _recorded(self, *keys: str) -> Any:
        """A value of state.json, or None."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return reduce(getitem, keys, json.loads((Path(self.repo) / _STATE).read_bytes()))
        return None

    def source_copy(self) -> str:
        return str(folder) if (folder := Path(self.repo) / _SOURCE).is_dir() else ""

    def trained_with(self, flag: str) -> str | None:
        return self._recorded("settings", flag)

    def assumed_tokenizer(self, name: str) -> Tokenizer:
        recorded = self.trained_with("tokenizer") or ""
        return Tokenizer(recorded) if recorded in BUILT_IN else super().assumed_tokenizer(name)

    def open_weights(self) -> Fill:
        path, crc32 = Path(self.repo), self._recorded("crc32", _WEIGHTS)
        if crc32 is None and (path / _OPTIMIZER).exists():
            warn(f"{path} has no valid {_STATE}, so its weights cannot be checked")
        if crc32 is not None and (path / _WEIGHTS).exists():
            hub.refuse_lfs_pointer(path / _WEIGHTS)
            fault = _changed(path, {_WEIGHTS: crc32})
            if self._recorded("settings", "n_head") not in (None, self.config.NH):  # no tensor's shape would show it
                fault = "config.json is that of another model"
            if fault:
                raise UserError(
                    f"{path} is damaged: {fault}. Copy it again, or give --model an earlier step_* folder; "
                    f"if you changed it yourself, delete its {_STATE}"
                )
        return super().open_weights()


def _crc32(path: Path) -> int:
    crc = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return crc


def check_savable(config: Config) -> None:
    """Refuses, before training, a shape or a table that a checkpoint could not save and load again."""
    check_limits(config, "the model")
    stored: set[str] = set()
    for l, table in enumerate(tables(config)):
        for name, shape in table.items():
            if (key := huggingface.naming(config).stored_name(l, name)) in stored:
                raise UserError(f"a checkpoint would have two tensors called {key}; rename {name} in parameter_shapes")
            if name in ("wte", head_name(config)) and tuple(shape[:1]) not in [(config.V,), (config.Vp,)]:
                raise UserError(f"a checkpoint keeps V rows of {name}, which is {shape}; give other rows another name")
            stored.add(key)


def _safetensors_header(model: Model, kinds: list[str]) -> bytes:
    """The safetensors library needs all tensors at once. Its format is an index and then bytes, so we stream it."""
    index: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end, names = 0, huggingface.naming(model.config)
    for l, layout in enumerate(model.store.layouts):
        for kind in kinds:
            prefix = names.PREFIX if kind == "master" else f"{kind}."
            for name in names_in(layout, kind):
                shape = huggingface.stored_shape(name, layout.shapes[name], model.config.V, names)
                start, end = end, end + 4 * math.prod(shape)
                entry = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
                index[prefix + names.stored_name(l, name)] = entry
    text = json.dumps(index).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def model_files(config: Config, window: int, vocabulary: dict[str, bytes], edits: Edits | None) -> dict[str, bytes]:
    """What transformers needs beside the weights: config.json and the tokenizer's files."""
    documents = {"config.json": huggingface.config_json(config, window, edits)}
    generation = json.loads(vocabulary.get(GENERATION, b"{}"))
    documents["config.json"] |= {key: x for key, x in generation.items() if key in _TOKEN_IDS}
    if "merges.txt" in vocabulary and "tokenizer_config.json" not in vocabulary:
        documents["tokenizer_config.json"] = {"tokenizer_class": "GPT2Tokenizer", "model_max_length": config.maxT}
    return vocabulary | {name: json.dumps(x, indent=2).encode() for name, x in documents.items()}


class Writer:
    """Writes a checkpoint's files into a new folder, a chunk at a time, and makes them durable."""

    def __init__(self, folder: Path, model: Model, open_files: ExitStack, weights_only: bool = False) -> None:
        folder.mkdir()
        self._folder, self._model = folder, model
        names = [_WEIGHTS] if weights_only else list(_TENSOR_FILES)
        self._files = {name: open_files.enter_context(open(folder / name, "wb")) for name in names}  # noqa: SIM115
        self._crc = dict.fromkeys(names, 0)
        for name in names:
            self._append(name, _safetensors_header(model, _TENSOR_FILES[name]))

    def _append(self, name: str, data: Any) -> None:
        self._files[name].write(data)
        self._crc[name] = zlib.crc32(data, self._crc[name])

    def add(self, chunk: dict[str, dict[str, Tensor]]) -> None:
        config = self._model.config
        for file in self._files:
            for kind in _TENSOR_FILES[file]:
                for name, tensor in chunk[kind].items():
                    stored = huggingface.naming(config).as_stored(name, tensor, config.V)
                    self._append(file, stored.float().contiguous().numpy().data)

    def finish_with(self, files: dict[str, bytes]) -> None:
        """Writes these files beside the tensors."""
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        for name, content in files.items():
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            _write_durably(self._folder / name, content)
        for folder in {self._folder, *((self._folder / name).parent for name in files)}:
            sync_folder(folder)

    def finish(self, settings: Settings, window: int, vocabulary: dict[str, bytes], **state: Any) -> None:
        values = {name: getattr(settings, name) for name in flags.DEFAULTS if name != "profile_steps"}
        values["optimizer"] = "muon" if isinstance(self._model.store.layouts[0], MuonLayout) else "adamw"
        for name in "input_bin", "input_val_bin", "input_text", "input_val_text", "hellaswag":
            values[name] = values[name] and os.path.abspath(values[name])  # resuming may start from another folder
        # GENERATION has transformers' defaults for sampling, which people have reasons to edit
        crc32 = self._crc | {name: zlib.crc32(content) for name, content in vocabulary.items() if name != GENERATION}
        state = {"version": _version(values), **state, "settings": values, "crc32": crc32}
        state = json.loads(json.dumps(state))  # so that the checksum sees what a reader will see
        config, k = self._model.config, self._model.k
        edits = find_edits(config, k)
        files = model_files(config, window, vocabulary, edits)
        files |= {f"{_SOURCE}/{name}": text for name, text in source_copy(config, k, edits).items()}
        self.finish_with(files | {_STATE: json.dumps(state | {"checksum": _checksum(state)}, indent=2).encode()})


def _write_durably(path: Path, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """A new file name survives a power cut only after its folder has been synced too."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
