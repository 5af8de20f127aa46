"""From --model to a model: finds its files, its shape and its tokenizer, and gives it twins and a store."""

import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import train_gpt2
from dist import Ranks, UserError
from kernels import Kernels
from llmpy import architectures, checkpoints, data, hub, lora, machine, run_folder, twins
from llmpy.console import warn
from llmpy.flags import Settings
from llmpy.formats import Source, check_limits, huggingface, llmc, nanogpt
from llmpy.offload import OffloadedStore
from llmpy.settings import PRESETS, tokenizer_for
from llmpy.tokenizer import BUILT_IN, BYTE_VOCAB, MissingTokenizer, Tokenizer, load_tokenizer, tokenizer_beside
from train_gpt2 import GPT2_VOCAB, Config, Model, Store, Stored, Tensors


@dataclass
class Origin:
    """What a run starts from."""

    config: Config
    tokenizer: Tokenizer
    source: Source | None = None  # None for random weights
    window: int = 0  # how many positions have been trained, and so how far back a sample may look
    resumed: checkpoints.Checkpoint | None = None
    has_other_code: bool = False  # whether it was trained with other edits than those at hand

    def window_after(self, s: Settings) -> int:
        return max(self.window, s.sequence_length) if s.num_iterations or not self.window else self.window

    def weights(self, seed: int) -> Stored | None:
        """They may have to be downloaded. Any that the architecture has added are initialised."""
        if self.resumed or not self.source:
            return self.resumed.with_moments() if self.resumed else None
        added = architectures.find_edits(self.config).parts.keys() - self.source.stored.get("edits", {})
        read, new = self.source.open_weights(), [x.removeprefix("weight ") for x in added if x.startswith("weight ")]
        if new:
            warn(f"{self.source.location} does not have {', '.join(sorted(new))}, which start as in a new model")

        def fill(l: int, tensors: dict[str, Tensor]) -> None:
            if tensors.keys() & new:
                self.config.arch.initialize(self.config, seed, l, tensors)
            read(l, {name: tensor for name, tensor in tensors.items() if name not in new})

        return Stored(fill)


def _open_source(name: str) -> Source:
    path = Path(name)
    if path.is_file():
        hub.refuse_lfs_pointer(path)
        is_pickled = zipfile.is_zipfile(path) or path.suffix in (".pt", ".pth", ".ckpt")
        return nanogpt.Source(path) if is_pickled else llmc.Source(path)
    ours = run_folder.checkpoints(path)
    if hub.is_openais(name) or (path / "config.json").exists():
        if ours:
            warn(f"--model {name} is not the run that is saved in that folder; for that run, give {ours[-1]}")
        is_ours = (path / "state.json").exists() and not hub.is_openais(name)
        return checkpoints.Checkpoint(path) if is_ours else huggingface.Source(name)
    if ours:
        return checkpoints.model_of_run(path) if (ours[-1] / "state.json").exists() else _open_source(str(ours[-1]))
    return nanogpt.Source(path / "ckpt.pt") if (path / "ckpt.pt").is_file() else huggingface.Source(name)


def find_model(asked: Settings, resumed: checkpoints.Checkpoint | None = None) -> Origin:
    """No weight is read yet."""
    source = resumed or (None if asked.model in PRESETS else _open_source(asked.model))
    tokenizer = _choose_tokenizer(asked, source, bool(resumed))
    if not source:
        L, NH, C = PRESETS[asked.model]
        shape = {"L": asked.n_layer or L, "NH": asked.n_head or NH, "C": asked.n_embd or C, "V": tokenizer.size}
        config = architectures.scratch_config(shape, asked.architecture, asked.config)
        check_limits(config, "--config" if asked.config else "--n_embd with --n_head")
        return Origin(config, tokenizer)

    file, saved, stored = source.stored.get("architecture_file"), source.stored.get("edits", {}), source.config
    if file and not asked.architecture and (resumed or source.stored["model_type"] not in architectures.BUILT_IN):
        fix = f"give its path to --architecture. Its copy in {source.location}/source lacks the modules it imports"
        raise UserError(f"{source.location} needs {file}, and its code is never run unless you name it; {fix}")
    config = source.config = architectures.stored_config(stored, saved, asked.architecture, asked.config, bool(resumed))
    check_limits(config, "--config")
    if (reach := source.sliding_window) is not None and not (isinstance(reach, int) and reach >= config.maxT):
        fix = f"add --config maxT={reach}, as the window changes nothing in a context of that length"
        raise UserError(f"--model {asked.model} has sliding_window = {reach!r}, which llm.py does not have; {fix}")
    is_final = bool(resumed or (source.settings and (asked.inference_only or asked.export)))
    has_other_code = architectures.compare_edits(config, source.stored, source.location, is_final)
    window = min(source.stored.get("trained_positions") or stored.maxT, config.maxT)
    return Origin(config, tokenizer, source, window, resumed, has_other_code)


def _choose_tokenizer(asked: Settings, source: Source | None, resuming: bool) -> Tokenizer:
    """--tokenizer, the model and the shards may each name one, and they must agree."""
    name, V = source.location if resuming and source else asked.model, source.config.V if source else None
    own = source and (source.tokenizer(name) or _of_shards([source.settings.get("input_bin", "")], V))
    shards = _of_shards([asked.input_bin, asked.input_val_bin], V)
    if asked.tokenizer and not (resuming and asked.tokenizer not in BUILT_IN):
        given = load_tokenizer(asked.tokenizer, V)
        if own and own.files and own.key != given.key and not resuming:
            if given.key == "gpt2" and own.key != "unknown" and not given.vocab.items() <= own.vocab.items():
                raise UserError(f"{name} has a vocabulary of its own, and not GPT-2's; drop --tokenizer")
            warn(f"{name} has a tokenizer of its own, and --tokenizer {given.name} takes its place")
        chosen = own if own and own.key == given.key else given
    elif source:
        chosen = own or _assumed_tokenizer(source, name, shards)
    else:
        chosen = shards or Tokenizer("bytes" if name == "tiny" else "gpt2")

    is_unnamed = (asked.input_bin or asked.input_val_bin) and not (shards or asked.tokenizer)
    if is_unnamed and chosen.key not in (*BUILT_IN, "unknown"):
        warn(f"the shards do not say whose tokens they hold, and are assumed to be from {chosen}")
    if isinstance(shards, MissingTokenizer) and chosen.key != "unknown":
        shards = _of_shards([asked.input_bin, asked.input_val_bin], None)  # it may only be too large for the model
        if isinstance(shards, MissingTokenizer):
            warn(f"{shards.reason}. The shards are assumed to be from {chosen}")
    if not shards or "unknown" in (chosen.key, shards.key) or chosen.key == shards.key:
        return chosen
    if chosen.key not in BUILT_IN and shards.vocab.items() <= chosen.vocab.items():  # it has only added tokens
        return chosen
    problem = f"the shards were made with {shards}, and this run has {chosen}"
    if resuming:
        return MissingTokenizer(problem)
    fix = f"make them again with python -m dev.prepare_data --tokenizer {chosen.name}"
    raise UserError(f"{problem}; {fix}" + ("" if source else ", or drop --tokenizer"))


def _assumed_tokenizer(source: Source, name: str, shards: Tokenizer | None) -> Tokenizer:
    if source.settings.get("tokenizer") in BUILT_IN:
        return Tokenizer(source.settings["tokenizer"])
    if (V := source.config.V) != BYTE_VOCAB and not GPT2_VOCAB <= V <= Config(1, 1, 1).Vp:
        fix = "give --tokenizer a tokenizer.json, or nanoGPT's meta.pkl"
        return shards or MissingTokenizer(f"{name} has {V:,} tokens, and no tokenizer files; {fix}")
    if source.stored:  # the other formats never have such files
        warn(f"{name} has no tokenizer files, so by its size it is assumed to use --tokenizer {tokenizer_for(V)}")
    return Tokenizer(tokenizer_for(V))


def _of_shards(patterns: list[str], V: int | None) -> Tokenizer | None:
    """The tokenizer that was left beside the shards that these patterns match, if any."""
    folders: dict[Path, None] = {}
    for pattern in patterns:
        with suppress(UserError):  # a wrong pattern is reported when the data is opened; a plan needs no data
            folders |= dict.fromkeys(path.parent for path in data.Files().find("--input_bin", pattern))
    found = list({x.key: x for folder in folders if (x := tokenizer_beside(folder, V))}.values())
    if len(found) > 1:
        raise UserError(f"some shards were made with {found[0]}, and some with {found[1]}; make them all with one")
    return found[0] if found else None


def new_store(config: Config, ranks: Ranks, s: Settings, k: Kernels | None) -> Store | None:
    """None, like `k`, if new_model has been edited. Then it makes its own store."""
    if s.offload != "none" and (k is None or "Store in train_gpt2.py" in architectures.find_edits(config).parts):
        raise UserError("--offload has a store of its own, which would ignore your edit to Store or new_model; drop it")
    if s.lora and (k is None or vars(k)["chosen"].get("matmul") not in ("plain", "fused", "tiled", "Triton")):
        raise UserError("--lora has its own store and matmul, so it would skip your new_model or matmul; drop it")
    if k is None:
        return None
    if s.lora:
        if s.model in PRESETS:
            warn(f"--lora freezes the random weights of {s.model}; give --model a trained model")
        return lora.LoraStore(config, ranks, getattr(torch, s.dtype), k, s.lora, s.seed)
    how = train_gpt2.chunk_layouts(config, ranks, s.optimizer), ranks.device, getattr(torch, s.dtype), k
    return Store(*how, not s.inference_only) if s.offload == "none" else OffloadedStore(*how, not s.inference_only, s)


def apply_settings(model: Model, s: Settings) -> None:
    """Sets what new_model does not take. Refuses an edit that works by itself, but not with these settings."""
    edits, model.muon_lr_factor = architectures.find_edits(model.config, model.k), s.muon_lr_factor
    model.ranks.may_split &= not edits.to_backward_pass
    if isinstance(model.store, OffloadedStore):
        model.store.clock = model.clock
    if model.ranks.device.name == "cpu" and model.store.dtype.itemsize == 2 and not machine.cpu_is_fast_in(s.dtype):
        warn(f"{s.dtype} matmuls are emulated on this CPU, so they are slow; for speed, use --dtype float32")
    for name, used in ("loss_chunk", model.loss_chunk), ("recompute", model.recompute), ("dtype", model.store.dtype):
        if used != s.for_the_model[name]:
            raise UserError(f"new_model sets {name} to {used}, and the run would report another; use --{name} instead")
    if s.optimizer == "muon" and not s.inference_only and "muon" not in edits.called:
        raise UserError("the edited step never calls k.muon; call update_with_muon in it, or use --optimizer adamw")
    if s.recompute and edits.to_block and not s.inference_only and not _recomputes_rightly(model):
        fix = "make restore_activations repeat the calls of block_forward, or use --recompute 0"
        raise UserError(f"with your edits, --recompute {s.recompute} changes the gradient; {fix}")
    if s.lora:
        model.k = lora.with_adapters(model.k)
    if s.lora and edits.parts:  # any other use of an adapted matrix fails, so try one token now
        try:
            with architectures.seeded(model.t.device):
                train_gpt2.forward_backward(model, torch.zeros(1, 2, dtype=torch.int64))
        except (AttributeError, TypeError) as error:
            fix = "give each matrix whole to k.matmul_forward, and its gradient to k.matmul_backward; or drop --lora"
            raise UserError(f"--lora cannot follow how your edits use a matrix ({error}); {fix}") from error
        model.store.zero_gradients()


def _recomputes_rightly(model: Model) -> bool:
    """Whether block 0 gets back the activations that it drops, with random weights, so that none is 0 or 1."""
    arch, k, NH = model.config.arch, model.k, model.config.NH
    with architectures.seeded(model.t.device), suppress(AttributeError):  # the block lacks one that is dropped
        table = architectures.tables(model.config)[0]
        w = Tensors(**{name: torch.randn(x).to(model.t.device, model.store.dtype) / 4 for name, x in table.items()})
        x, branch = torch.randn(2, min(8, model.config.maxT), model.config.C).to(model.t.device, model.store.dtype)
        _, s = arch.block_forward(k, x, branch, w, 1, NH)
        saved = {name: x for name, x in vars(s).items() if isinstance(x, Tensor)}
        s = arch.restore_activations(k, arch.drop_activations(s, model.recompute), w, 1, NH, model.recompute)
        return not twins.disagreement(vars(s), {x: saved[x] for x in saved.keys() & vars(s)}, twins.TOLERANCE[x.dtype])
    return False


def build_model(config: Config, s: Settings, ranks: Ranks, stored: Stored | None = None) -> Model:
    """As train_gpt2.main builds it."""
    k = twins.choose(config, ranks.device, s)
    store = new_store(config, ranks, s, k)
    model = train_gpt2.new_model(config, s.seed, ranks, k=k, store=store, stored=stored, **s.for_the_model)
    apply_settings(model, s)
    return model
