"""From --model to a model: finds its files, its shape and its tokenizer, and builds it with twins and a store."""

import gc
import os
import zipfile
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import train_gpt2
from dist import Ranks, UserError
from llmpy import architectures, hub, machine, offload, run_folder, twins
from llmpy.architectures import empty_model, find_edits
from llmpy.checkpoints import CheckedSource, Checkpoint
from llmpy.console import warn
from llmpy.flags import KERNEL_CHOICES, Settings
from llmpy.formats import Source, check_limits, llmc, nanogpt
from llmpy.memory import MemoryPredictor, Prediction
from llmpy.run.tokenizer_choice import choose_tokenizer
from llmpy.settings import PRESETS, preset_shape
from llmpy.tokenizer import MissingTokenizer, Tokenizer
from llmpy.twins import FirstWriteStore
from train_gpt2 import Config, Model, Store, Stored


def open_source(name: str) -> Source:
    """Chooses the format. A run's folder stands for its newest checkpoint."""
    path = Path(os.path.expanduser(name))
    if path.is_file():
        hub.refuse_lfs_pointer(path)
        pickled = zipfile.is_zipfile(path) or path.suffix in (".pt", ".pth", ".ckpt")
        return nanogpt.Source(path) if pickled else llmc.Source(path)
    hub.refuse_cache_folder(path)
    ours = run_folder.checkpoints(path)
    if hub.is_openais(name) or (path / "config.json").exists():
        if ours:
            warn(f"--model {name} is not the run that is saved in that folder; for that run, give {ours[-1]}")
        return CheckedSource(name)
    if ours:
        source = CheckedSource(str(ours[-1]))
        source.mention_the_best()
        return source
    if (path / "ckpt.pt").is_file():
        return nanogpt.Source(path / "ckpt.pt")
    theirs = [*path.glob("checkpoint-[0-9]*"), *path.glob("model_[0-9]*.pt")]  # a Trainer's, and build-nanogpt's
    if theirs and not (path / "adapter_config.json").exists():
        newest = max(theirs, key=lambda x: (len(x.name), x.name))
        raise UserError(f"--model {name} is a folder of checkpoints; give one of them, such as the newest: {newest}")
    return CheckedSource(name)


class FoundModel(NamedTuple):
    source: Source | None  # None if it starts from scratch
    config: Config
    tokenizer: Tokenizer
    asked: Namespace  # the flags, with --tokenizer filled in


def find_model(asked: Namespace, resumed: Checkpoint | None = None) -> FoundModel:
    """No weight is read yet."""
    architectures.refuse_a_reload()
    name = str(resumed.path) if resumed else asked.model
    source = None if name in PRESETS else open_source(name)
    tokenizer = choose_tokenizer(asked, source, name, resuming=bool(resumed))
    V = None if isinstance(tokenizer, MissingTokenizer) else tokenizer.size
    if source:
        config = _config_for_weights(source, asked, name, resuming=bool(resumed))
    else:
        config = architectures.scratch_config(preset_shape(asked, V), asked.architecture, asked.config, name)
    if asked.config:
        check_limits(config, "--config")
    asked = Namespace(**vars(asked) | {"tokenizer": asked.tokenizer or tokenizer.name})
    return FoundModel(source, config, tokenizer, asked)


def _config_for_weights(source: Source, asked: Namespace, name: str, resuming: bool) -> Config:
    """Applies --architecture and --config to a stored model. The source then reads its weights for that config."""
    file, copy = source.architecture_file, source.source_copy()
    if file and not asked.architecture and (resuming or architectures.forward_edits(source.edits)):
        raise UserError(
            f"{name} was made with the architecture in {file}, and a checkpoint's code is never run unless you name "
            f"it; give --architecture {file}" + (f", or read the copy in {copy} and give its path" if copy else "")
        )
    how = asked.architecture, asked.config, name, str(source.trained_with("config")), resuming
    config = architectures.stored_config(source.config, source.edits, *how)
    architectures.compare_edits(config, source.edits, name, resuming, copy)
    if config.maxT != source.config.maxT:
        source.window = min(trained_positions(source), config.maxT)
    source.config = config
    return config


def starting_weights(source: Source, seed: int, name: str) -> Stored:
    """The weights of the stored model `name`. Any that the architecture has added are initialised."""
    config, read = source.config, source.open_weights()
    new = architectures.new_weights(config, source.edits)
    if new:
        warn(f"{name} does not have the weights {', '.join(new)}, so they start as they would in a new model")

    def fill(l: int, tensors: dict[str, Tensor]) -> None:
        if tensors.keys() & new:
            config.arch.initialize(config, seed, l, tensors)
        read(l, {name: tensor for name, tensor in tensors.items() if name not in new})

    return Stored(fill)


def trained_positions(source: Source | None) -> int:
    return (source.window or source.config.maxT) if source else 0


def predict_and_check(settings: Settings, predict: MemoryPredictor) -> Prediction:
    """Predicts the memory, and refuses an --offload for which the host or the disk has no room."""
    prediction = predict(settings)
    if prediction.offloaded:
        offload.check_room(settings, prediction.offloaded, prediction.peak.total, predict.device)
    return prediction


def build_model(config: Config, settings: Settings, ranks: Ranks, stored: Stored | None = None) -> Model:
    """train_gpt2.new_model, with the kernels and the store that the settings ask for."""
    device, dtype, training = ranks.device, getattr(torch, settings.dtype), not settings.inference_only
    if slow := machine.slow_dtype_warning(device, settings.dtype):
        warn(slow)
    B, T, optimizer = settings.batch_size or 2, settings.sequence_length, settings.optimizer
    k = twins.choose(config, device, settings, T, B, settings.loss_chunk, optimizer)
    edits = find_edits(config, k)
    architectures.warn_if_stale(config, k, edits)
    if optimizer == "muon" and training and "muon" not in edits.called:
        raise UserError("the edited step never calls k.muon; call update_with_muon in it, or use --optimizer adamw")
    ranks.may_split &= edits.may_split
    if edits.changes_calls and training and device.where.type != "meta":
        twins.check_wiring(config, edits, k, ranks, dtype, T, settings.recompute)
    if edits.changes_calls or settings.kernels not in KERNEL_CHOICES:
        gc.collect()  # the small test model must be freed before the real one is built
    layouts = train_gpt2.chunk_layouts(config, ranks, optimizer)
    asked_for = replace(config, L=1), dtype, type(layouts[0])
    if (empty := empty_model(config, dtype=dtype, optimizer=optimizer)) is None:
        warn("new_model has been replaced or needs real weights, so the run ignores its default kernels and store")
    elif (empty.config, empty.store.dtype, type(empty.store.layouts[0])) != asked_for:
        warn("new_model sets the shape, dtype or optimizer, but a run's store follows the flags; give a flag instead")
    store_class = type(empty.store) if empty else Store
    if settings.offload == "none":
        on_a_cpu = device.where.type == "cpu" and not device.is_cuda  # the tests' stand-in GPU has CPU tensors
        if on_a_cpu and store_class is Store and not edits.parts:
            store_class = FirstWriteStore
        store = store_class(layouts, device, dtype, k, training)
    elif store_class is not Store or "Store" in edits.parts:
        raise UserError("--offload has a store of its own, which would ignore your edit to Store; drop --offload")
    else:
        store = offload.OffloadedStore(layouts, device, dtype, k, training, settings)
    model = train_gpt2.new_model(
        config,
        settings.seed,
        ranks,
        dtype=dtype,
        optimizer=optimizer,
        loss_chunk=settings.loss_chunk,
        recompute=settings.recompute,
        k=k,
        store=store,
        stored=stored,
    )
    if empty:
        model.k = k  # k already has any change that new_model makes to it
    if model.muon_lr_factor == Model.muon_lr_factor:
        model.muon_lr_factor = settings.muon_lr_factor
    for name in "loss_chunk", "recompute", "muon_lr_factor":
        if (used := getattr(model, name)) != (reported := getattr(settings, name)):
            warn(f"new_model sets {name} to {used}, but the run reports {reported}; use --{name} instead of that edit")
    if isinstance(store, offload.OffloadedStore):
        store.clock = model.clock
    return model
