"""The names of the files in a run's folder (--output_dir), and the reader of its metrics.jsonl."""

import json
import math
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

METRICS, SETTINGS = "metrics.jsonl", "run_settings.json"
_WRITTEN_BY_A_RUN = re.compile(
    r"step_\d{6,}(\.damaged\d*)?|metrics\.jsonl(\.old\d*)?|plan\.json|memory\.png|(trace|memory)_rank\d+\.\w+"
    r"|gpt2_.*\.bin|tensorboard|run_settings\.json"
)


def checkpoints(folder: Path) -> list[Path]:
    """Oldest first. A broken link counts too, since it may lead to a disk that is not mounted."""
    named = [path for path in folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted((path for path in named if path.is_dir() or path.is_symlink()), key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))


def checkpoint_path(output_dir: str, step: int) -> Path:
    return Path(output_dir) / f"step_{step:06}"


def holds_a_run(folder: Path) -> bool:
    return bool(checkpoints(folder)) or (folder / METRICS).exists()


def written_by_a_run(path: Path, output_dir: Path | None) -> bool:
    named_so = bool(_WRITTEN_BY_A_RUN.fullmatch(path.name))
    return named_so and (path.parent.resolve() == output_dir or holds_a_run(path.parent))


def read_metrics(path: Path) -> dict[int, dict[str, Any]]:
    """The rows of a metrics.jsonl, by their offsets in the file. A line that is cut short or not ours is skipped."""
    rows, offset = {}, 0
    for line in path.read_bytes().splitlines(keepends=True) if path.exists() else []:
        with suppress(ValueError):
            if isinstance(row := json.loads(line), dict) and isinstance(row.get("step"), int):
                rows[offset] = row
        offset += len(line)
    return rows


def best_checkpoint(folder: Path, rows: Iterable[dict[str, Any]], state: dict[str, Any]) -> tuple[float, int]:
    """The lowest validation loss of a checkpoint that exists, and its step or 0.

    `rows` are those of the folder's metrics.jsonl, and `state` is its newest state.json.
    """
    scores = [(row["val_loss"], row["step"]) for row in rows if row.get("val_loss") is not None]
    scores += [tuple(state["best"])] if state.get("best") else []
    comparable = [(loss, step) for loss, step in scores if step > state.get("comparable_after", 0)]
    return min((x for x in comparable if os.path.lexists(checkpoint_path(str(folder), x[1]))), default=(math.inf, 0))
