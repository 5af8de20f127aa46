"""The output folder: which checkpoints are in it, who may write to it, and how one is added without risk to the rest.

A checkpoint is written under a hidden name and renamed when it is whole and on the disk; an old one is renamed to a
hidden name before it is deleted. So whenever the process dies, every step_* folder is whole.
"""

import json
import os
import re
import shutil
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from llmpy import checkpoint
from llmpy.checkpoint import Checkpoint
from llmpy.errors import UserError
from llmpy.protocols import Model, Ranks


def checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name) and path.is_dir()]
    return sorted(found, key=_step)


def _step(path: Path) -> int:
    return int(path.name.removeprefix("step_"))


def holds_a_run(folder: Path) -> bool:
    return bool(checkpoints(folder)) or (folder / "metrics.jsonl").exists()


def starting_point(args: Namespace) -> Checkpoint | None:
    """With --resume 1, the newest whole checkpoint. Changes nothing on the disk."""
    folder = Path(args.output_dir)
    if args.output_dir and not (args.resume or args.inference_only) and holds_a_run(folder):
        raise UserError(f"{folder} already holds a run; continue it with --resume 1, or give another --output_dir")
    for path in reversed(checkpoints(folder)) if args.resume else []:
        found = checkpoint.examine(path)
        if isinstance(found, Checkpoint):
            return found
        print(f"warning: {path} is not whole ({found}), and is passed over", file=sys.stderr)
    return None


@contextmanager
def claim(args: Namespace, step: int, ranks: Ranks) -> Iterator[None]:
    """Keeps other runs out of the folder, and puts it back as it was at `step`."""
    folder = Path(args.output_dir)
    lock = FileLock(folder / ".lock", thread_local=False)

    def enter() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise UserError(f"another run is writing to {folder}; stop it, or give another --output_dir") from None
        except NotImplementedError:
            pass  # some cluster file systems have no locks
        if not args.inference_only:
            _rewind(folder, step)

    try:
        if args.output_dir:
            on_rank_0(ranks, enter, f"cannot use --output_dir {folder}", "give a folder that you may write to")
        yield
    finally:
        lock.release()


def _rewind(folder: Path, step: int) -> None:
    for path in folder.glob(".step_*"):
        shutil.rmtree(path, ignore_errors=True)
    metrics = folder / "metrics.jsonl"
    for path in checkpoints(folder):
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


def save(model: Model, args: Namespace, step: int, window: int, vocabulary: dict[str, bytes], **state: Any) -> Path:
    """Every rank must call it."""
    folder = Path(args.output_dir)
    final, hidden = folder / f"step_{step:06}", folder / f".step_{step:06}.partial"
    fix = "earlier checkpoints are untouched, so make room and use --resume 1"
    do = partial(on_rank_0, model.ranks, failure=f"cannot write {final}", fix=fix)
    updates = int(model.t.item())

    def commit() -> None:
        writer.finish(args, window, vocabulary, step=step, updates=updates, **state)
        open_files.close()
        with suppress(FileNotFoundError), open(folder / "metrics.jsonl", "r+b") as metrics:
            os.fsync(metrics.fileno())
        hidden.rename(final)
        checkpoint.sync_folder(folder)
        for old in checkpoints(folder)[: -args.keep_checkpoints]:
            shutil.rmtree(old.rename(folder / f".{old.name}.pruned"))

    open_files = ExitStack()
    try:
        writer = do(lambda: checkpoint.Writer(hidden, model, open_files))
        for l in range(model.config.L + 1):
            chunk = checkpoint.whole_chunk(model, l, "master", "m", "v")
            do(partial(checkpoint.Writer.add, writer, chunk))
        do(commit)
    finally:
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            open_files.close()
        if model.ranks.rank == 0:
            shutil.rmtree(hidden, ignore_errors=True)
    return final
