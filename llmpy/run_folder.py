"""The names of the files in a run's folder (--output_dir), and the reader of its metrics.jsonl."""

import json
import re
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
    named = [path for path in folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name) and not path.is_file()]
    return sorted(named, key=lambda path: int(path.name[5:]))


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step_{step:06}"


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
