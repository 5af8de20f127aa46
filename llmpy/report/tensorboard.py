"""Copies metrics.jsonl into TensorBoard's format. Each start of a run adds a file, and none is ever deleted."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dist import UserError
from llmpy.console import warn
from llmpy.run_folder import read_metrics

FOLDER = "tensorboard"


def writer_class() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise UserError("--tensorboard 1 needs the package of that name; run pip install tensorboard") from error
    return SummaryWriter


class Mirror:
    """A failure to write this copy does not end the run."""

    def __init__(self, metrics: Path, copied: int = 0) -> None:
        """`copied` is the step up to which an earlier start of the run has written the copy, or 0."""
        self._folder, self._writer = metrics.parent / FOLDER, None
        first = copied + 1 if copied and any(self._folder.glob("events.out.tfevents.*")) else 0
        rows = [row for row in read_metrics(metrics).values() if row["step"] >= first]
        with self._giving_up_on_error():
            # purge_step makes TensorBoard forget the steps that a resume has undone.
            self._writer = writer_class()(self._folder, purge_step=first, flush_secs=5)
        when = time.time() - sum(row.get("ms") or 0 for row in rows) / 1000  # as if the earlier steps had just ended
        for row in rows:
            self.add(row, when := when + (row.get("ms") or 0) / 1000)

    @contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._writer = None
            fix = "to have it written again, move that folder away before a resume"
            warn(f"cannot write to {self._folder}: {error}; {fix}")

    def add(self, row: dict[str, Any], when: float | None = None) -> None:
        """A null is a number that was not finite, or an MFU that is not known."""
        with self._giving_up_on_error():
            for name, value in row.items():
                value = math.nan if value is None and name != "mfu" else value
                if self._writer and name not in ("step", "version") and isinstance(value, int | float):
                    self._writer.add_scalar(name, value, row["step"], when)

    def flush(self) -> None:
        if self._writer:
            with self._giving_up_on_error():
                self._writer.flush()

    def close(self) -> None:
        if self._writer:
            with self._giving_up_on_error():
                self._writer.close()
