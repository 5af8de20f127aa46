"""Locks the output folder, finds the checkpoint to resume from, and saves and prunes checkpoints safely.

A checkpoint is written under a hidden name, and renamed when it is complete and on the disk. An old checkpoint gets a
hidden name before it is deleted. So whenever the process dies, every step_* folder is complete.
"""

import itertools
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from dist import Ranks, UserError
from llmpy import run_folder
from llmpy.checkpoints.files import Checkpoint, Writer, examine, sync_folder
from llmpy.console import warn
from llmpy.flags import OutputFlags, Settings
from llmpy.formats import whole_chunk
from llmpy.host_work import on_rank_0
from llmpy.run_folder import holds_a_run
from train_gpt2 import Model

_T = TypeVar("_T")
_LOCK_TIMEOUT = 5  # seconds to wait for the folder: a restart may overlap the last save of the job that it replaces
_LONGEST_NAME = ".step_000000.partial/tokenizer_config.json"


def _refuse_a_checkpoint(folder: Path, resume: int) -> None:
    """Refuses a checkpoint as --output_dir. A run there would start from scratch, and be pruned with it."""
    parent, name = os.path.split(os.path.abspath(folder))
    named = re.fullmatch(r"step_\d+(\.damaged\d*)?", name)
    in_a_run = named and Path(parent, run_folder.METRICS).exists()
    has_weights = (named or resume) and (folder / "model.safetensors").exists()
    if (in_a_run or has_weights) and not run_folder.checkpoints(folder):
        resuming = f"to continue the run, give --output_dir {parent} --resume 1; " if in_a_run else ""
        raise UserError(
            f"--output_dir {folder} names one checkpoint, not the folder of a run; {resuming}to start a new run from "
            f"its weights, give --model {folder} and another --output_dir"
        )


def starting_point(output_dir: str, resume: int, inference_only: int) -> Checkpoint | None:
    """With --resume 1, the newest undamaged checkpoint. Changes nothing on the disk."""
    folder, faults = Path(output_dir), list[str]()
    if not output_dir or (inference_only and not resume):
        return None
    _refuse_a_checkpoint(folder, resume)
    if not resume and holds_a_run(folder):
        raise UserError(f"{folder} already holds a run; continue it with --resume 1, or give another --output_dir")
    for path in reversed(run_folder.checkpoints(folder)):
        found = examine(path)
        if isinstance(found, Checkpoint):
            for fault in faults:
                warn(f"{fault}, and is skipped")
            return found
        faults.append(f"{path} is damaged ({found})")
    if faults:
        raise UserError(
            f"every checkpoint in {folder} is damaged: {'; '.join(faults)}. Restore one from a copy; or, with another "
            "--output_dir, start again, from the weights of one (--model) if they are undamaged"
        )
    if inference_only:
        raise UserError(f"{folder} holds no checkpoint to use; give the --output_dir of a run, or --model")
    return None


@contextmanager
def _locked(folder: Path, ranks: Ranks) -> Iterator[None]:
    """Makes the folder, and keeps other runs out of it."""
    with ExitStack() as held:

        def enter() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                (folder / _LONGEST_NAME).stat()  # a path that is too long fails now, and not at the first save
            try:
                held.enter_context(FileLock(folder / ".lock", timeout=_LOCK_TIMEOUT, thread_local=False))
            except Timeout:
                fix = "wait for it to end, stop it, or give another --output_dir"
                raise UserError(f"another run is writing to {folder}; {fix}") from None
            except NotImplementedError:
                pass  # some cluster file systems have no locks

        in_output_dir(folder, ranks, enter)
        yield


def in_output_dir(folder: Path, ranks: Ranks, work: Callable[[], _T]) -> _T:
    """Rank 0 does the work, and every rank gets its result."""
    fix = "give a folder that you may write to"
    return ranks.collect(on_rank_0(ranks, work, f"cannot use --output_dir {folder}", fix))[0]


@contextmanager
def reserve(output_dir: str, ranks: Ranks) -> Iterator[bool]:
    """Locks a run's folder before it is read. A new folder is not made yet, so a refused run leaves none behind."""
    folder = Path(output_dir)
    in_use = bool(output_dir) and in_output_dir(folder, ranks, partial(holds_a_run, folder))
    with _locked(folder, ranks) if in_use else nullcontext():
        yield in_use


@contextmanager
def claim(output: OutputFlags, step: int, ranks: Ranks, *, reserved: bool = False) -> Iterator[None]:
    """Keeps other runs out of the folder, and restores the folder to its state at `step`."""
    folder = Path(output.output_dir)
    with _locked(folder, ranks) if output.output_dir and not reserved else nullcontext():
        if output.output_dir and not output.inference_only:
            in_output_dir(folder, ranks, partial(_rewind, folder, step))
        yield


def _delete(path: Path) -> None:
    """Of a symbolic link, only the link is deleted."""
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path)


def _set_aside(path: Path, ending: str) -> Path:
    names = (f"{path}.{ending}{n or ''}" for n in itertools.count())
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def _rewind(folder: Path, step: int) -> None:
    later = [path for path in run_folder.checkpoints(folder) if run_folder.step_of(path) > step]
    metrics = folder / run_folder.METRICS
    if whole := [path for path in later if isinstance(examine(path), Checkpoint)]:
        raise UserError(f"another run has written {whole[-1]} since this one began; start again, with --resume 1")
    for path in folder.glob(".step_*"):
        with suppress(OSError):
            _delete(path)
    for path in later:  # these are damaged, but may still be useful. So they are renamed, with a copy of the metrics
        if metrics.exists() and not path.is_symlink():
            shutil.copy(metrics, path)
        _set_aside(path, "damaged")
    if step == 0 and metrics.exists():  # the run died before its first save, or its checkpoints were removed
        kept = _set_aside(metrics, "old")
        warn(f"the run in {folder} has no checkpoint, and starts again; its metrics are in {kept}")
    if metrics.exists():
        later_rows = (offset for offset, row in run_folder.read_metrics(metrics).items() if row["step"] > step)
        end_of_last_line = metrics.read_bytes().rfind(b"\n") + 1
        os.truncate(metrics, next(later_rows, end_of_last_line))


def _prune(folder: Path, newest: int, spared: Collection[int]) -> None:
    """Deletes all checkpoints but the `newest` few, and those of the steps in `spared`, which keeper.py chooses."""
    for old in run_folder.checkpoints(folder)[:-newest]:
        try:
            if run_folder.step_of(old) not in spared:
                _delete(old.rename(folder / f".{old.name}.pruned"))
        except OSError as error:  # this is no reason to end the run
            warn(f"cannot delete the old checkpoint {old}: {error}")


def save(
    model: Model,
    settings: Settings,
    step: int,
    window: int,
    vocabulary: dict[str, bytes],
    spared: Collection[int] = (),
    **state: Any,
) -> Path:
    """Every rank must call it. The checkpoints of the steps in `spared` are kept, however old they are."""
    folder, final = Path(settings.output_dir), run_folder.checkpoint_path(settings.output_dir, step)
    hidden = folder / f".{final.name}.partial"
    fix = "earlier checkpoints are untouched, so make room and use --resume 1"
    do = partial(on_rank_0, model.ranks, failure=f"cannot write {final}", fix=fix)
    updates = int(model.t.item())

    def commit() -> None:
        writer.finish(settings, window, vocabulary, step=step, updates=updates, **state)
        open_files.close()
        with suppress(FileNotFoundError), open(folder / run_folder.METRICS, "r+b") as metrics:
            os.fsync(metrics.fileno())
        hidden.rename(final)
        sync_folder(folder)
        _prune(folder, settings.keep_checkpoints, spared)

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
