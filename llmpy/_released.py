"""Keeps programs written against a release working, by finding the names that have since moved or changed.

This file is loaded only when such a name is asked for. The table at the end says where each name is now. If a
function's arguments have changed, the table leads to an adapter here, which converts the old arguments.
"""

import hashlib
import importlib
import json
import math
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import train_gpt2
from dist import Device, Ranks, UserError
from llmpy import checkpoints, flags, inference, machine, memory, offload, settings, twins
from llmpy import tokenizer as tokenizers
from llmpy.architectures.edits import STOCK_KERNELS, STOCK_STEP, current_digests, functions_of
from llmpy.checkpoints import files
from llmpy.console import warn
from llmpy.data import Dataset, documents
from llmpy.flags import Settings
from llmpy.formats import llmc
from llmpy.inference import sampling, scoring
from llmpy.memory import predictor
from llmpy.report import log
from llmpy.run import job as jobs
from llmpy.run import model as models
from llmpy.run import plan
from profile_utils import Record
from train_gpt2 import Config, Layout, Model

Function = Callable[..., Any]
_LOCKS: dict[ModuleType, AbstractContextManager[object]] = {}


def _settings(args: Any) -> Any:
    """The flags used to be a Namespace, which could hold only the flags that a function read."""
    values = {name: getattr(args, name, value) for name, value in flags.DEFAULTS.items()}
    values["schedule"] = values["schedule"] or "cosine"
    values["muon_lr_factor"] = values["muon_lr_factor"] or Model.muon_lr_factor
    return Settings(**values, given=frozenset(getattr(args, "given", ())))


def _length(args: Namespace, config: Config) -> int:
    return getattr(args, "sequence_length", None) or config.maxT


def _write_back(args: Namespace, found: Settings) -> None:
    """The Namespace of flags used to be completed in place."""
    vars(args).update({name: getattr(found, name) for name in flags.DEFAULTS})


@contextmanager
def _swapped(module: ModuleType, **names: object) -> Iterator[None]:
    """Inside the `with`, a module uses the caller's objects under these names. They used to be arguments."""
    with _LOCKS.setdefault(module, threading.RLock()):
        before = {name: getattr(module, name) for name in names}
        vars(module).update(names)
        try:
            yield
        finally:
            vars(module).update(before)


def _calling(module: ModuleType, **functions: Function) -> AbstractContextManager[None]:
    return _swapped(module, train_gpt2=SimpleNamespace(**vars(train_gpt2) | functions))


# ---------------------------------------------------------------------------------------------------------------------
# Settings


def default(args: Namespace, **values: Any) -> None:
    vars(args).update({name: value for name, value in values.items() if getattr(args, name) is None})


def preset_config(args: Namespace) -> Config:
    config = settings.preset_shape(args)
    default(args, n_layer=config.L, n_head=config.NH, n_embd=config.C, tokenizer=tokenizers.tokenizer_for(config.V))
    return config


def inherit(args: Namespace, saved: dict[str, Any], source: str, world: int) -> None:
    vars(args).update(vars(settings.inherited(args, saved, source, world)))


def resolve(args: Namespace, config: Config, device: Device, world: int) -> None:
    left_for_the_data = args.val_loss_every
    _write_back(args, settings.settle(args, config, device, world))
    args.val_loss_every = left_for_the_data


def data_name(args: Namespace) -> str:
    return _settings(args).data_name


def due(args: Namespace, step: int) -> set[str]:
    periods = {"evaluate": args.val_loss_every, "sample": args.sample_every, "save": args.checkpoint_every}
    tasks = {task for task, every in periods.items() if _settings(args).for_the_loop.is_due(step, every or 0)}
    if step == args.num_iterations:
        return tasks | {"save"} if step else tasks - {"save"}
    return tasks if step else tasks & {"evaluate"}


# ---------------------------------------------------------------------------------------------------------------------
# The model


def build_model(config: Config, args: Namespace, ranks: Ranks) -> Model:
    torch.set_float32_matmul_precision(machine.precision_for(ranks.device, args.tensorcores))
    found = replace(_settings(args), sequence_length=_length(args, config))
    return models.build_model(config, found, ranks, train_gpt2.Stored(master=None))


class AnyModel(Model):
    __init__ = object.__init__
    ranks: Any = None


class AnyRanks(Ranks):
    __init__ = object.__init__


class _SameAsItsBase(type):
    """An adapter of a constructor: isinstance accepts every object of its base class."""

    def __instancecheck__(cls, instance: object) -> bool:
        is_adapter = cls.__module__ == __name__
        return isinstance(instance, cls.__mro__[1]) if is_adapter else super().__instancecheck__(instance)


class Store(train_gpt2.Store, metaclass=_SameAsItsBase):
    def __init__(
        self, layouts: list[Layout], device: Device, dtype: torch.dtype, sum_of_squares: Function, training: bool
    ) -> None:
        super().__init__(layouts, device, dtype, twins.KernelSet(sum_of_squares=sum_of_squares), training)


class OffloadStore(offload.OffloadedStore, metaclass=_SameAsItsBase):
    clock: Any

    def __init__(self, *store: Any, tier: str, folder: str, slots: int, aside: Function) -> None:
        layouts, device, dtype, sum_of_squares, training = store
        where = _settings(Namespace(offload=tier, offload_dir=folder, offload_slots=slots))
        super().__init__(layouts, device, dtype, twins.KernelSet(sum_of_squares=sum_of_squares), training, where)
        self.clock = SimpleNamespace(aside=aside)


def slot_count(args: Namespace, L: int) -> int:
    return _settings(args).slots(L)


def open_store(args: Namespace, layouts: list[Layout], device: Device, k: Any, aside: Function) -> train_gpt2.Store:
    common = layouts, device, getattr(torch, args.dtype), k.sum_of_squares, not args.inference_only
    if args.offload == "none":
        return Store(*common)
    return OffloadStore(*common, tier=args.offload, folder=args.offload_dir, slots=args.offload_slots, aside=aside)


def check_room(args: Namespace, offloaded: int, on_device: int, device: Device) -> None:
    offload.check_room(_settings(args), offloaded, on_device, device)


def expected(config: Config, device: Device, args: Namespace) -> dict[str, str]:
    return twins.expected(config, device, _settings(args), _length(args, config))


def choose(spec: ModuleType, config: Config, device: Device, args: Namespace) -> twins.KernelSet:
    plain = twins.KernelSet(**functions_of(spec))
    return twins.choose(config, device, _settings(args), _length(args, config), spec=plain)


def absent_gpu(capability: tuple[int, int] = (8, 0)) -> Device:
    """This device used to have a `cuda`, whose streams did nothing."""
    described = machine.DescribedGpu(capability)
    idle = SimpleNamespace(**dict.fromkeys(["wait_stream", "wait_event", "record", "synchronize"], lambda *_: None))
    cuda: Any = SimpleNamespace(stream=nullcontext, get_device_capability=lambda _: capability)
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.synchronize = cuda.set_device = lambda *_, **__: idle
    cuda.get_device_name = lambda _: described.name
    return Device(described.where, cuda)


# ---------------------------------------------------------------------------------------------------------------------
# Memory and plans


@dataclass
class _PredictorsFields:
    config: Config
    parameter_shapes: Function
    saved_activations: Function
    device: Device
    world: int


class Predictor(_PredictorsFields, memory.MemoryPredictor):
    def layouts(self, args: Any) -> tuple[Layout, Layout]:
        with _swapped(predictor, tables=self.parameter_shapes):
            return super().layouts(_settings(args))

    def __call__(self, args: Any, chosen: dict[str, str] | None = None) -> memory.Prediction:
        with _swapped(predictor, saved_activations=self.saved_activations):
            return super().__call__(_settings(args), chosen)


def memory_predictor(config: Config, device: Device, world: int) -> Predictor:
    return Predictor(config, train_gpt2.parameter_shapes, memory.saved_activations, device, world)


def candidates(args: Namespace, predict: Predictor) -> list[memory.Candidate]:
    return memory.candidates(_settings(args), predict)


def fit(args: Namespace, predict: Predictor) -> list[memory.Candidate]:
    best, ranked = memory.fit(_settings(args), predict)
    _write_back(args, best)
    return ranked


def show(args: Namespace, predictor: Function, build: Function, step: Function) -> None:
    def build_theirs(config: Config, found: Settings, ranks: Ranks, _: object) -> Model:
        _write_back(args, found)
        return build(config, ranks.device)

    with _swapped(plan, MemoryPredictor=predictor, build_model=build_theirs), _calling(plan, train_step=step):
        if found := plan.explain(args):
            _write_back(args, found)


def peak(device: Device, args: Namespace) -> float | None:
    return machine.peak_flops(device, _settings(args), args.peak_tflops)


# ---------------------------------------------------------------------------------------------------------------------
# Using a model


def _scorer(ranks: Ranks) -> Any:
    return SimpleNamespace(ranks=ranks)  # enough of a model, since the caller supplies token_losses


def validation_loss(token_losses: Function, val: Dataset, args: Namespace, ranks: Ranks) -> float:
    with _calling(scoring, token_losses=lambda _, batch: token_losses(batch)):
        return inference.validation_loss(
            _scorer(ranks), val, args.val_max_steps * args.total_batch_size, args.batch_size
        )


@dataclass
class HellaSwag:
    rows: list[tuple[Tensor, int]]
    labels: list[int]

    def scores(self, token_losses: Function, B: int, ranks: Ranks) -> Tensor:
        with _calling(scoring, token_losses=lambda _, batch: token_losses(batch)):
            return inference.HellaSwag(self.rows, self.labels).scores(_scorer(ranks), B)

    def accuracy(self, token_losses: Function, B: int, ranks: Ranks) -> float:
        scored: Any = SimpleNamespace(labels=self.labels, scores=lambda *_: self.scores(token_losses, B, ranks))
        return inference.HellaSwag.accuracy(scored, _scorer(ranks), B)


def is_gpt2_vocabulary(vocab_json: bytes) -> bool:
    """Whether it gives each of GPT-2's tokens the same id. It may be formatted differently, or have more."""
    if hashlib.sha256(vocab_json).hexdigest() == tokenizers.GPT2_FILES["vocab.json"]:
        return True
    try:
        return json.loads(tokenizers.gpt2_file("vocab.json").read_bytes()).items() <= json.loads(vocab_json).items()
    except (ValueError, AttributeError):
        return False


def read_hellaswag(path: Path, encoding: str, tokenizer: tokenizers.Tokenizer, config: Config) -> HellaSwag:
    return HellaSwag(**vars(inference.read_hellaswag(path, encoding, tokenizer, config)))


def generate(
    model: Model,
    forward: Function,
    prompt: list[int],
    count: int,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
    window: int | None = None,
    vocab: int | None = None,
) -> list[int]:
    with _calling(sampling, forward=forward):
        return inference.next_tokens(
            model, prompt, count, temperature=temperature, top_k=top_k, seed=seed, window=window, vocab=vocab
        )


def continue_prompt(model: Model, forward: Function, job: "Job", args: Namespace) -> str:
    with _calling(sampling, forward=forward):
        return inference.continue_text(
            model, job.tokenizer, args.prompt, args.sample_tokens, args.temperature, args.top_k, args.seed, job.window
        )


def write_tensors(model: Model, batch: Tensor, args: Namespace, forward: Function, forward_backward: Function) -> None:
    with _calling(llmc, forward=forward, forward_backward=forward_backward):
        llmc.export(model, batch, args.model, tokenizers.load_tokenizer(args.tokenizer), Path(args.output_dir))


# ---------------------------------------------------------------------------------------------------------------------
# A run


def starting_point(args: Namespace) -> checkpoints.Checkpoint | None:
    return checkpoints.starting_point(args.output_dir, args.resume, args.inference_only)


def claim(args: Namespace, step: int, ranks: Ranks) -> AbstractContextManager[None]:
    return checkpoints.claim(_settings(args), step, ranks)


def save(model: Model, args: Namespace, step: int, window: int, vocabulary: dict[str, bytes], **state: Any) -> Path:
    return checkpoints.save(model, _settings(args), step, window, vocabulary, **state)


class Writer(files.Writer):
    def finish(self, args: Any, window: int, vocabulary: dict[str, bytes], **state: Any) -> None:  # type: ignore[override]
        super().finish(_settings(args), window, vocabulary, **state)


@dataclass
class Job:
    config: Config
    tokenizer: tokenizers.Tokenizer
    window: int
    memory: Any
    fills: dict[str, train_gpt2.Fill] = field(default_factory=dict)
    vocabulary: dict[str, bytes] = field(default_factory=dict)
    train: Any = None
    val: Any = None
    hellaswag: HellaSwag | None = None
    step: int = 0
    updates: int = 0
    position: int = 0
    reading = documents.READING_VERSION

    def next_batches(self, args: Namespace, ranks: Ranks) -> list[Tensor]:
        rows, position = args.total_batch_size // args.sequence_length, self.position
        self.position += 0 if args.overfit_single_batch else rows
        return self.train.micro_batches(position, rows, args.batch_size, ranks.rank, ranks.world)

    def save(self, model: Model, args: Namespace, step: int) -> Path:
        state = {"position": self.position, "data": self.train.fingerprint, "reading": self.reading}
        return save(model, args, step, self.window, self.vocabulary, **state)


def prepare(args: Namespace, ranks: Ranks, predictor: Function) -> Job:
    with _swapped(jobs, MemoryPredictor=predictor):
        new = jobs.prepare(args, ranks)
    _write_back(args, new.settings)
    job = Job(new.config, new.tokenizer, new.window, new.memory, {}, new.vocabulary)
    job.train, job.val, job.step, job.position = new.train, new.val, new.step, new.position
    job.reading = new.inputs.reading
    job.hellaswag = HellaSwag(**vars(new.hellaswag)) if new.hellaswag else None
    if new.stored:
        job.fills = {name: fill for name in ("master", "m", "v") if (fill := getattr(new.stored, name))}
        job.updates = new.stored.updates
    return job


class Log(log.RunLog):
    """The old log also counted skipped updates, as Metrics does now, and decided when to stop or save."""

    def __init__(self, args: Namespace, config: Config, ranks: Ranks) -> None:
        super().__init__(_settings(args), config, ranks, peak(ranks.device, args) if args.num_iterations else None)
        self._args, self.skipped, self.stop = args, 0, False

    settings: Any = property(lambda self: _settings(self._args), lambda *_: None)  # follows later changes to args

    def prediction(self, prediction: memory.Prediction) -> None:
        self._prediction = prediction
        super().prediction(prediction)

    def measured_peak(self) -> None:
        self.peak_memory(self._prediction)

    def banner(self, job: Job, model: Model) -> None:
        self.introduce(model, job.train, job.val, job.step)

    def steps(self, records: Iterable[Record]) -> None:
        for record in records:
            self.step_done(record)
            self.stop |= record.stop
            self.skipped = 0 if math.isfinite(record.grad_norm) else self.skipped + 1
            last = record.step == self.settings.num_iterations
            if self.skipped >= (min(len(self.recent_ms), 2) if last else train_gpt2.MAX_SKIPPED):
                first = record.step - self.skipped + 1
                raise UserError(f"the gradient has been non-finite since step {first}; lower --learning_rate")

    def worth_saving(self, step: int) -> bool:
        return self.skipped == 0 or (self.skipped == 1 and (self.stop or step == self.settings.num_iterations))


# ---------------------------------------------------------------------------------------------------------------------
# A reader's copy of e86acbd's files

# The digests of that release which differ from today's
_E86ACBD = {"deac86ebdc1c", "c8ac4506479a", "2f5255166342", "a94db2610fd6", "dd7b87754af2", "b0c5dcd8c192"}
_E86ACBD |= {"dff61e52ef98", "b1ad556d8fb1", "eec286e7477d", "15fe8213a149", "7dee2efe4b93", "894e51f94d63"}
_E86ACBD |= {"3dbd49911b4c", "06d94443725f", "1a5689efa5ac", "0bcca962f26c", "a7cefd5a8fc1"}
_SINCE_RENAMED = {Device: "transfer=move cleanup=tidying", Layout: "norm_slice=share"}
_SINCE_RENAMED |= {train_gpt2.Store: "chunks=_chunks L=_L zeros=_zeros new_chunk=_new_chunk"}


def adopt_old_files() -> None:
    """Gives the old classes today's names, and declares the code that the reader has not edited to be shipped code."""
    unedited = {name for digests in current_digests() for name, digest in digests.items() if digest in _E86ACBD}
    for owner, pairs in _SINCE_RENAMED.items():
        for new, old in (pair.split("=") for pair in pairs.split()):
            if owner is not Device or not hasattr(Device, new):  # an old trainer may be beside today's dist.py
                setattr(owner, new, property(attrgetter(old)))
    offloaded: Any = offload.OffloadedStore
    offloaded._allocate = lambda self: {l: self.new_chunk(self.layouts[l]) for l in self.resident()}
    for stock, now in zip((STOCK_KERNELS, STOCK_STEP), current_digests()):
        stock |= {name: now[name] for name in now.keys() & unedited}


# ---------------------------------------------------------------------------------------------------------------------
# The table: for each released module, where its names are now. OLD=NEW is a name that has changed

_HERE = "_released"
_RENAMED = {"llmpy.fused": "twins.fused", "llmpy.triton_kernels": "twins.triton_kernels", "llmpy.text": "data.text"}
_RENAMED |= {"llmpy.hf_model": "formats.huggingface", "llmpy.llmc": "formats.llmc"}
_RENAMED |= {"llmpy.log": "report.log", "llmpy.plan": "run.plan"}
MOVED: dict[str, dict[str, str]] = {
    "train_gpt2": {
        _HERE: "build_model memory_predictor Log",
        "errors": "exit_status",
        "flags": "LIMITS",
        "formats.source": "check_limits",  # for Config.check
        "memory.predictor": "saved_activations",
        "": "dist kernels profile_utils evaluate flags host jobs kernel_set llmc memory offload plan run_folder sample",
    },
    "llmpy.checkpoint": {
        "checkpoints.files": "VERSION Checkpoint examine sync_folder",
        "formats": "whole_chunk",
        _HERE: "Writer",
    },
    "llmpy.checkpoints": {"run_folder": "in_folder=checkpoints holds_a_run", "host_work": "on_rank_0"},
    "llmpy.chunks": {"train_gpt2": "Shapes Use Fill Layout Chunk", _HERE: "Store"},
    "llmpy.config": {
        "train_gpt2": "GPT2_VOCAB Config",
        "flags": "LIMITS",
        "tokenizer": "BYTE_VOCAB",
        "settings": "PRESETS PRETRAINED",
    },
    "llmpy.device": {"dist": "Move Device fixed_order choose=choose_device", _HERE: "absent_gpu"},
    "llmpy.evaluate": {_HERE: "TokenLosses=Function validation_loss HellaSwag read_hellaswag"},
    "llmpy.flops": {"machine": "per_token=flops_per_token matmul_ceiling published_peak", _HERE: "peak"},
    "llmpy.host": {"machine": "free_memory peak_resident cached_share share=for_the_node reuse_freed_memory"},
    "llmpy.jobs": {"run.model": "open_source", _HERE: "Job due prepare data_name"},
    "llmpy.kernel_check": {"twins.cases": "TOLERANCE OPS Results Case disagreement check"},
    "llmpy.kernel_set": {
        "twins": "Functions TRITON_OPS Kernels=KernelSet attention_operators functions read_file",
        _HERE: "expected choose",
    },
    "llmpy.lanes": {"offload": "wait_for Lane"},
    "llmpy.llmc": {_HERE: "write_tensors"},
    "llmpy.log": {"train_gpt2": "MAX_SKIPPED", _HERE: "Log"},
    "llmpy.memory": {_HERE: "Predictor"},
    "llmpy.memory_tracker": {"memory": "Tracker"},
    "llmpy.offload": {"memory.predictor": "bytes_per_step", _HERE: "slot_count open_store OffloadStore"},
    "llmpy.pictures": {"run.plan": "new_figure"},
    "llmpy.plan": {_HERE: "show"},
    "llmpy.planner": {"memory": "KNOBS Candidate describe", _HERE: "candidates fit"},
    "llmpy.protocols": {_HERE: "Ranks=AnyRanks Model=AnyModel"},
    "llmpy.run_folder": {"host_work": "on_rank_0", _HERE: "starting_point claim save"},
    "llmpy.sample": {_HERE: "Forward=Function generate continue_prompt"},
    "llmpy.settings": {_HERE: "default preset_config inherit resolve"},
    "llmpy.signals": {"dist": "stop_requests"},
    "llmpy.tokenizer": {_HERE: "is_gpt2_vocabulary"},
    "llmpy.tiers": {"offload": "Pinned Files", _HERE: "check_room"},
}


def _places(module: str) -> dict[str, tuple[ModuleType, str]]:
    words = [(home, word.split("=")) for home, names in MOVED.get(module, {}).items() for word in names.split()]
    return {word[0]: (importlib.import_module(f"llmpy.{home}".rstrip(".")), word[-1]) for home, word in words}


def _place(module: str, name: str) -> tuple[ModuleType, str]:
    if name not in _places(module):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return _places(module)[name]


def _adapters(members: Callable[[type], Iterable[str]]) -> dict[str, object]:
    """The current value of each released name that has an adapter, and of these members of the adapter classes."""
    found: dict[str, object] = {}
    for module in MOVED:
        assigned = vars(train_gpt2) if module == "train_gpt2" else getattr(sys.modules.get(module), "__dict__", {})
        for name, (home, now) in _places(module).items():
            if home.__name__ == __name__:
                value = found[f"{module}.{name}"] = assigned.get(name, getattr(home, now))
                if isinstance(value, type):
                    found |= {f"{module}.{name}.{key}": getattr(value, key) for key in members(value) if key[0] != "_"}
    return found


_UNPATCHED = _adapters(dir)


def warn_of_patches() -> None:
    """A run calls the new code, so a patch of an adapter changes nothing in it."""
    for name, value in _adapters(vars).items():
        if _UNPATCHED.get(name, value) is not value:
            fix = "subclass train_gpt2.Run, or see llmpy/_released.py for what it calls now"
            warn(f"{name} has been replaced, but a run no longer calls it; {fix}")


def find(module: str, name: str) -> object:
    if name == "__all__":  # for import *
        still_there = vars(train_gpt2 if module == "train_gpt2" else sys.modules[module])
        its_files = {name for name in still_there if f"{module}.{name}" in sys.modules}  # of a package
        return [name for name in (*still_there, *_places(module)) if name[0] != "_" and name not in its_files]
    return getattr(*_place(module, name))


def had_module(name: str) -> bool:
    return name in MOVED or name in _RENAMED


def old_module(name: str) -> ModuleType:
    if name not in _RENAMED:
        return _Module(name)
    module = importlib.import_module(f"llmpy.{_RENAMED[name]}")
    if name in MOVED:
        vars(module)["__getattr__"] = partial(find, name)
    return module


class _Module(ModuleType):
    """A module whose names are now in several files. A patch to one of its names is made where the table leads."""

    def __getattr__(self, name: str) -> Any:
        return find(self.__name__, name)

    def __dir__(self) -> list[str]:
        return list(_places(self.__name__))

    def __setattr__(self, name: str, value: object) -> None:
        if name in _places(self.__name__):
            vars(self).setdefault(f"_unpatched_{name}", []).append(getattr(self, name))
            setattr(*_place(self.__name__, name), value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        """This is how pytest and unittest undo a patch of a name that was not in the module's own dictionary."""
        if earlier := vars(self).get(f"_unpatched_{name}"):
            setattr(*_place(self.__name__, name), earlier.pop())
        else:
            super().__delattr__(name)
