"""--export: writes a model for other people, as a folder with the weights, config.json and the tokenizer."""

import argparse
import inspect
import os
import shutil
from argparse import Namespace
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import train_gpt2
from dist import Device, Ranks, UserError
from llmpy import architectures
from llmpy.architectures import Edits, find_edits
from llmpy.checkpoints import Writer, check_savable, model_files
from llmpy.console import warn
from llmpy.formats import Source, huggingface, reference_losses, whole_chunk
from llmpy.host_work import on_rank_0
from llmpy.offload import one_at_a_time
from llmpy.run.job import tokenizer_files
from llmpy.run.model import find_model, starting_weights, trained_positions
from llmpy.tokenizer import Tokenizer
from train_gpt2 import Config, Model, Store, Stored

_USED = {"export", "model", "architecture", "config", "seed", "tokenizer"}
_OF_A_RUN = ["input_text", "input_bin", "num_iterations", "epochs", "output_dir", "resume", "plan", "chat"]
_COMPARED_LENGTH = 1024  # an edited model is compared at this length, or at its run's if that is longer
_TOLERANCE = 1e-5  # for one token's loss, in float64


def export_command(asked: Namespace) -> None:
    """Under torchrun, ranks other than 0 do nothing."""
    if "model" not in asked.given:
        raise UserError("--export writes the model that --model names; add that flag, as in --model runs/mine")
    if of_a_run := [name for name in _OF_A_RUN if name in asked.given and getattr(asked, name)]:
        raise UserError(
            f"--export does not make a run, so it cannot take --{of_a_run[0]}; train first, and then give the run's "
            "folder to --model"
        )
    if int(os.environ.get("RANK", 0)) == 0:
        if unused := sorted(asked.given - _USED - {"device", "inference_only"}):
            warn(f"--export ignores {', '.join(f'--{name}' for name in unused)}")
        source = export_named(asked)
        print(f"exported {source} to {asked.export}")


def export_named(asked: Namespace) -> str:
    """Exports the stored model that --model names, and returns its location."""
    _require_empty(Path(asked.export))
    source, config, tokenizer, asked = find_model(asked)
    if source is None:
        raise UserError(f"--model {asked.model} has not been trained; give --model the folder of a run")
    refuse_other_code(source, find_edits(config))
    weights = starting_weights(source, asked.seed, asked.model)
    model = _for_inference(config, architectures.default_kernels(config), torch.float32, weights)
    length = source.trained_with("sequence_length") or 0
    write_export(model, tokenizer, trained_positions(source), int(length), Path(asked.export))
    return source.location


def refuse_other_code(source: Source, edits: Edits) -> None:
    """Stored weights can be compared with the shipped model only under the code that trained them."""
    then = architectures.forward_edits(source.edits)
    if lost := [name for name in then if edits.parts.get(name) != then[name]]:
        copy = f"; {source.source_copy()} has a copy" if source.source_copy() else ""
        raise UserError(
            f"{source.location} was trained with edits to {', '.join(lost)}, which may change its results. Export it "
            f"with the code that made it{copy}"
        )


def _for_inference(config: Config, k: train_gpt2.Kernels, dtype: torch.dtype, stored: Stored) -> Model:
    ranks = Ranks(Device(torch.device("cpu")), alone=True)
    store = Store(train_gpt2.chunk_layouts(config, ranks), ranks.device, dtype, k, training=False)
    return train_gpt2.new_model(config, 0, ranks, dtype=dtype, k=k, store=store, stored=stored)


def _require_empty(folder: Path) -> None:
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder; give another, so that nothing is overwritten")


def write_export(model: Model, tokenizer: Tokenizer, window: int, length: int, folder: Path) -> None:
    """Every rank must call it. `length` is the sequence length that the model was trained at.

    The files are written in a hidden folder, and are moved up once they are complete and checked.
    """
    config, hidden = model.config, folder / ".partial"
    do = partial(on_rank_0, model.ranks, failure=f"cannot write {folder}", fix="give another folder, or make room")
    edits = find_edits(config, model.k)
    if edits.weights:
        raise _refusal(config, f"its weights differ ({', '.join(edits.weights)})")
    check_savable(config)
    do(partial(_require_empty, folder))
    if not (vocabulary := tokenizer_files(tokenizer, config.V)):
        warn(f"{folder} will have no tokenizer files; to add some, give --tokenizer")
    is_new = not folder.exists()

    def add(writer: Writer, weights: dict[str, Tensor]) -> None:
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise UserError("the weights are not finite, so they are not exported; use weights from before that")
        writer.add({"master": weights})

    def finish(writer: Writer) -> None:
        writer.finish_with(model_files(config, window, vocabulary, edits=None))
        if edits.parts or architectures.changed_statements(config):
            _compare_with_the_shipped_model(model, edits, tokenizer, length, hidden / "model.safetensors")
        for path in sorted(hidden.iterdir(), key=lambda path: path.name == "config.json"):  # config.json comes last
            path.rename(folder / path.name)

    open_files = ExitStack()
    try:
        do(partial(folder.mkdir, parents=True, exist_ok=True))
        writer = do(lambda: Writer(hidden, model, open_files, weights_only=True))
        with one_at_a_time(model.store):
            for l in range(config.L + 1):
                do(partial(add, writer, _weights(model, l)))
        do(partial(finish, writer))
    finally:
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            open_files.close()
        if model.ranks.rank == 0:
            shutil.rmtree(hidden, ignore_errors=True)
            with suppress(OSError):
                if is_new:
                    folder.rmdir()  # this works only if the export failed, and left it empty


def _weights(model: Model, l: int) -> dict[str, Tensor]:
    if model.store.training:
        return whole_chunk(model, l, "master")["master"]
    found = {name: x.to("cpu", copy=True) for name, x in vars(model.store.fetch(l, "forward").w).items()}
    model.store.release(l)
    return found


def real_tokens(tokenizer: Tokenizer, V: int, count: int) -> Tensor:
    """A batch of one row: English and code from the standard library. Random ids, if there is no tokenizer."""
    ids = torch.randint(V, (count,), generator=torch.Generator().manual_seed(0))
    with suppress(UserError):
        text = [i for i in tokenizer.encode(inspect.getsource(argparse)).tolist() if i < V][:count]
        ids[: len(text)] = torch.tensor(text, dtype=torch.int64)
    if tokenizer.eot is not None and tokenizer.eot < V:
        ids[count // 4] = tokenizer.eot  # an edit may treat the start of a document specially
    return ids[None]


def _compare_with_the_shipped_model(model: Model, edits: Edits, tokenizer: Tokenizer, length: int, file: Path) -> None:
    """Runs the edited code and the reference on the weights as they were written."""
    config = model.config
    batch = real_tokens(tokenizer, config.V, min(max(length, _COMPARED_LENGTH), config.maxT) + 1)
    any_tokens = torch.randint(config.V, batch.shape, generator=torch.Generator().manual_seed(1))
    batch = torch.cat([batch, any_tokens])  # that text uses only a small part of the vocabulary
    fill = huggingface.reader([file], config)
    k = architectures.default_kernels(config)
    vars(k).update({name: function for name, function in vars(model.k).items() if name in edits.parts})
    ours = train_gpt2.token_losses(_for_inference(config, k, torch.float64, Stored(fill)), batch)
    difference = (ours - reference_losses(config, fill, batch)).abs().max().item()
    if not difference <= _TOLERANCE:
        edited = ", ".join(edits.parts or architectures.changed_statements(config))
        raise _refusal(config, f"with the edits to {edited}, a token's loss on real text differs by {difference:.2g}")


def _refusal(config: Config, reason: str) -> UserError:
    return UserError(
        f"this model is not exported: other programs would run it as the shipped {architectures.family(config)}, but "
        f"{reason}. To share it, give people a checkpoint, which has a copy of its source"
    )
