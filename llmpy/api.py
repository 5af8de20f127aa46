"""What `import llmpy` offers a notebook: load, generate, chat, train, and a look inside a model. See docs/python.md."""

import atexit
import copy
import importlib
import os
import sys
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import dist
import kernels
import train_gpt2
from dist import Ranks, UserError
from llmpy import checkpoints, console, data, inference, machine
from llmpy.architectures import find_edits
from llmpy.checkpoints import check_savable
from llmpy.console import muted, warn
from llmpy.errors import explained
from llmpy.flags import DEFAULTS, GROUPS, Settings, from_keywords, parse, sampling
from llmpy.formats import Source, whole_buffer
from llmpy.host_work import on_every_rank
from llmpy.memory import MemoryPredictor
from llmpy.offload import one_at_a_time
from llmpy.run import (
    build_model,
    execute,
    export_named,
    find_model,
    predict_and_check,
    refuse_other_code,
    starting_weights,
    tokenizer_files,
    trained_positions,
    write_export,
)
from llmpy.settings import ANSWER_TOKENS, settle, tokenizer_for
from llmpy.tokenizer import MissingTokenizer, Tokenizer
from train_gpt2 import Model, Tensors

# The flags that apply to a model, and not only to a run
_FOR_A_MODEL = {*GROUPS["Model"], "tokenizer", "batch_size", "sequence_length", "device", "dtype", "kernels", "flash"}
_FOR_A_MODEL |= {"compile", "loss_chunk", "recompute", "offload", "offload_dir", "offload_slots", "inference_only"}
_FOR_A_MODEL |= {"optimizer", "muon_lr_factor"}


@dataclass
class LanguageModel(Model):
    """A train_gpt2.Model that also knows its tokenizer."""

    settings: Settings = field(repr=False)  # the settings that it was made with
    window: int  # how many positions have been trained, and so how far back a sample looks
    tokenizer: Tokenizer = field(repr=False)
    source: Source | None = field(default=None, repr=False, kw_only=True)  # where `load` found its weights


class Stopped(KeyboardInterrupt):
    """A signal or a closed pipe ended a run after `step` steps. The run was saved if it had an output_dir."""

    def __init__(self, model: LanguageModel, step: int) -> None:
        super().__init__(f"stopped after step {step}; the model so far is this exception's `model`")
        self.model, self.step = model, step


def _warn_of_another_copy() -> None:
    for name, ours, mark in ("train_gpt2", train_gpt2, "new_model"), ("kernels", kernels, "gelu_backward"):
        theirs = sys.modules.get(name) or ours
        if theirs is not ours and mark in vars(theirs):  # other packages have these names too
            fix = "to have it run those, put the llmpy folder of a checkout beside them"
            warn(f"llmpy runs its own four files, and not {theirs.__file__}; {fix}")
            return


@explained()
def load(model: str | os.PathLike[str] = "tiny", *, ranks: Ranks | None = None, **flags: object) -> LanguageModel:
    """Loads anything that --model takes, ready to train or sample. Other flags are keywords, such as device="cpu".

    The model belongs to this process alone, unless `ranks` from dist.join is given. Then it is on their device.
    """
    _warn_of_another_copy()
    useful = _FOR_A_MODEL - {"device"} if ranks else _FOR_A_MODEL
    if unused := from_keywords(**flags).given - useful:
        warn(f"llmpy.load ignores {', '.join(sorted(unused))}; see docs/python.md")
    asked = from_keywords(model=model, **{name: flags[name] for name in useful & set(flags)})
    ranks = ranks or Ranks(dist.choose_device(asked.device), alone=True)
    with muted(ranks.rank > 0):
        source, config, tokenizer, asked = on_every_rank(ranks, partial(find_model, asked))
        if asked.muon_lr_factor is None:  # the caller gives lr, so the factor must not depend on the model
            asked.muon_lr_factor = float(Model.muon_lr_factor)
        settings = settle(asked, config, ranks.device, ranks.world)
        predict_and_check(settings, MemoryPredictor(config, ranks.device, ranks.world))
        stored = on_every_rank(ranks, partial(starting_weights, source, asked.seed, asked.model)) if source else None
        with machine.matmul_precision("highest"):  # for checking the twins
            built = build_model(config, settings, ranks, stored)
    window = trained_positions(source) or settings.sequence_length
    return LanguageModel(**vars(built), settings=settings, window=window, tokenizer=tokenizer, source=source)


@explained()
def train(model: str | os.PathLike[str] | None = None, **flags: object) -> LanguageModel:
    """A whole run, as the command line would make it with these flags. Under torchrun, every rank must call it."""
    _warn_of_another_copy()
    if isinstance(model, Model):
        raise UserError("llmpy.train starts from a name or a path; to train a model in hand, use train_gpt2.train_step")
    asked = from_keywords(model=model, **flags)
    if asked.plan:
        raise UserError("a plan makes no model for llmpy.train to return; use --plan 1 on the command line")
    if asked.export:
        raise UserError("llmpy.train does not export; give the model that it returns to llmpy.export")
    joined = dist.join(asked.device, asked.timeout, stay=True)  # the model that is returned still needs the ranks
    with console.safe_printing(own_process=False), joined as ranks:
        if ranks.connected and not ranks.device.is_cuda:  # after an error, leaving NCCL could wait for ever
            atexit.register(dist.leave)
        job, trained, stopped_after = execute(asked, ranks, own_process=False)
    result = LanguageModel(**vars(trained), settings=job.settings, window=job.window, tokenizer=job.tokenizer)
    if stopped_after is not None:
        raise Stopped(result, stopped_after)
    return result


def save(model: Model, folder: str | os.PathLike[str]) -> Path:
    """Writes a checkpoint into a new folder, for `load` and --model, and returns its path. Every rank must call it."""
    if not model.store.training:
        raise UserError("this model was made for inference only, and is still what it was loaded from; use that")
    if isinstance(model, LanguageModel):
        settings, window = model.settings, model.window
        vocabulary = tokenizer_files(model.tokenizer, model.config.V)
    else:
        settings, window, vocabulary = settle(parse([]), model.config, model.ranks.device, 1), model.config.maxT, {}
    path = Path(from_keywords(output_dir=folder).output_dir)
    if any(model.ranks.collect(any(path.glob("*")))):  # an existing checkpoint could be loaded in place of this one
        raise UserError(f"{path} is not empty; give another folder")
    check_savable(model.config)
    settings = replace(settings, output_dir=str(path))
    with one_at_a_time(model.store):
        if not all(model.ranks.collect(all(_is_finite(model, l) for l in range(model.config.L + 1)))):
            raise UserError("the weights are not finite, so they are not saved; train again with a lower learning rate")
        with checkpoints.claim(settings, 0, model.ranks):
            step = int(model.t)
            return checkpoints.save(model, settings, step, window, vocabulary, position=0, data="your own batches")


def export(model: Model | str | os.PathLike[str], folder: str | os.PathLike[str], **flags: object) -> Path:
    """Writes a model, or whatever --model takes, into a new folder that transformers opens. Returns that folder.

    With a name or a path, `flags` may give its architecture, config or tokenizer. For a model on several ranks, every
    rank must call this.
    """
    if unused := flags.keys() - (set() if isinstance(model, Model) else {"architecture", "config", "tokenizer"}):
        raise UserError(f"llmpy.export cannot use {', '.join(sorted(unused))} here; give that to llmpy.load")
    asked = from_keywords(model=None if isinstance(model, Model) else model, export=folder, **flags)
    path = Path(asked.export)
    if isinstance(model, LanguageModel):
        if model.source and model.t == 0:  # it has not been trained since it was loaded
            refuse_other_code(model.source, find_edits(model.config, model.k))
        write_export(model, model.tokenizer, model.window, model.settings.sequence_length, path)
    elif isinstance(model, Model):
        write_export(model, MissingTokenizer("this model has no tokenizer"), model.config.maxT, 0, path)
    else:
        export_named(asked)
    return path


def _is_finite(model: Model, l: int) -> bool:
    master = model.store.fetch(l, "save").master
    finite = master is None or bool(master.isfinite().all())
    model.store.release(l)
    return finite


def _tokenizer_and_window(model: Model, count: int, window: int | None) -> tuple[Tokenizer, int]:
    """For writing `count` tokens. The window defaults to the length that the model was trained at."""
    if isinstance(model, LanguageModel):
        tokenizer, trained = model.tokenizer, model.window
    else:
        tokenizer, trained = Tokenizer(tokenizer_for(model.config.V)), model.config.maxT
    window = trained if window is None else window
    if count < 0:
        raise UserError(f"cannot write {count} tokens; give a count of 0 or more")
    if not 1 <= window <= model.config.maxT:
        raise UserError(f"a window of {window} is outside the model's context; give 1 to {model.config.maxT}")
    return tokenizer, window


def generate(
    model: Model,
    prompt: str = "",
    count: int = 64,
    *,
    temperature: float = DEFAULTS["temperature"],
    top_k: int = DEFAULTS["top_k"],
    top_p: float = DEFAULTS["top_p"],
    repetition_penalty: float = DEFAULTS["repetition_penalty"],
    seed: int = DEFAULTS["seed"],
    window: int | None = None,
    stop_at_end: bool = False,
) -> str:
    """The prompt and `count` more tokens, as text. Each is chosen from at most `window` tokens before it."""
    if not isinstance(prompt, str):
        raise UserError(f"the prompt is a {type(prompt).__name__}; give text")
    tokenizer, window = _tokenizer_and_window(model, count, window)
    asked = from_keywords(
        temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty, seed=seed
    )
    inference.check_sampling(tokenizer, prompt, model.config.V, window, stop_at_end)
    ends_it = tokenizer.end_ids.__contains__ if stop_at_end else None
    return inference.continue_text(model, tokenizer, prompt, count, window=window, ends_it=ends_it, **sampling(asked))


def chat(
    model: Model,
    messages: list[dict[str, Any]],
    count: int = ANSWER_TOKENS,
    *,
    temperature: float = DEFAULTS["temperature"],
    top_k: int = DEFAULTS["top_k"],
    top_p: float = DEFAULTS["top_p"],
    repetition_penalty: float = DEFAULTS["repetition_penalty"],
    seed: int = DEFAULTS["seed"],
    window: int | None = None,
) -> str:
    """The next answer, of at most `count` tokens, to messages such as [{"role": "user", "content": "Hello"}]."""
    if not isinstance(model, Model):
        raise UserError(f"the model is a {type(model).__name__}; give a model from llmpy.load or llmpy.train")
    if not (messages and isinstance(messages, list | tuple) and all(isinstance(x, dict) for x in messages)):
        raise UserError('give the messages as a list, such as [{"role": "user", "content": "Hello"}]')
    turns = [data.read_turn(message, f"message {i}") for i, message in enumerate(messages, 1)]
    if turns[-1].role == "assistant":
        raise UserError("the last message is the assistant's, so there is nothing to answer; add a user's message")
    tokenizer, window = _tokenizer_and_window(model, count, window)
    asked = from_keywords(
        temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty, seed=seed
    )
    template = inference.template_for_chat(tokenizer, model.config.V)
    return inference.answer(model, template, turns, count, window, sampling(asked))


def import_transformers() -> ModuleType:
    """`import transformers` in a checkout, where our kernels.py hides the `kernels` package that it needs."""
    path, ours = sys.path[:], sys.modules.get("kernels")
    sys.path[:] = [entry for entry in path if not Path(entry, "kernels.py").is_file()]
    if hidden := sys.path != path:
        sys.modules.pop("kernels", None)
        os.environ["USE_HUB_KERNELS"] = "0"  # or transformers would import that package again for each model
    try:
        importlib.import_module("transformers.models.gpt2.modeling_gpt2")
    finally:
        sys.path[:] = path
        if hidden:
            sys.modules.pop("kernels", None)
            sys.modules.update({"kernels": ours} if ours else {})
    return importlib.import_module("transformers")


# ---------------------------------------------------------------------------------------------------------------------
# Looking inside a model. Each function returns a copy, and works with any kernels and any store


def _check_block(model: Model, block: int | None) -> int:
    if block is None or not 0 <= block < model.config.L:
        raise UserError(f"the model's blocks are 0 to {model.config.L - 1}; give one of them, not block={block}")
    return block


def _chunk_of(model: Model, name: str, block: int | None) -> int:
    in_a_block, outer = model.store.layouts[0].shapes, model.store.layouts[-1].shapes
    if name in in_a_block:
        return _check_block(model, block)
    if name not in outer:
        raise UserError(
            f"there is no {name!r}; a block has {', '.join(in_a_block)}, and the rest are {', '.join(outer)}"
        )
    if block is not None:
        raise UserError(f"{name} is not in a block; leave out block={block}")
    return model.config.outer


def weight(model: Model, name: str, block: int | None = None) -> Tensor:
    """A parameter as the forward pass uses it, by its name in train_gpt2.parameter_shapes."""
    l = _chunk_of(model, name, block)
    with one_at_a_time(model.store):
        found = getattr(model.store.fetch(l, "forward").w, name).clone()
        model.store.release(l)
    return found


def gradient(model: Model, name: str, block: int | None = None) -> Tensor:
    """A parameter's gradient in the last step, before clipping. The loss is summed over every token of the batch.

    For the gradient of the mean loss, divide by the number of tokens. Under ZeRO, every rank must call this.
    """
    l = _chunk_of(model, name, block)
    with one_at_a_time(model.store):
        never_trained = model.store.fetch(model.config.outer, "reduce").grad is None
        if never_trained or (chunk := model.store.fetch(l, "reduce")).grad is None:
            raise UserError("there is no gradient yet; call train_gpt2.train_step first")
        whole = whole_buffer(model.ranks, chunk.layout, chunk.grad[chunk.layout.shard])
        found = chunk.layout.views(whole)[name].clone()
        model.store.release(l)
    return found


def activations(model: Model, tokens: Tensor, block: int) -> Tensors:
    """The activations that train_gpt2.block_forward names, in one block, from a new forward pass on tokens (B, T)."""
    config = model.config
    _check_block(model, block)
    if not isinstance(tokens, Tensor) or tokens.dtype not in (torch.int64, torch.int32) or tokens.dim() != 2:
        raise UserError("tokens must be a tensor of whole numbers, (B, T); for one sequence, use torch.tensor([ids])")
    if tokens.shape[1] > config.maxT or tokens.numel() == 0 or tokens.min() < 0 or tokens.max() >= config.V:
        raise UserError(f"these tokens do not fit the model; give 1 to {config.maxT} in a row, each below {config.V}")
    keeps_all, saved = copy.copy(model), list[Tensors]()
    keeps_all.recompute = 0
    with one_at_a_time(model.store):
        train_gpt2.forward(keeps_all, model.store.device.upload(tokens), saved)
    return saved[block]
