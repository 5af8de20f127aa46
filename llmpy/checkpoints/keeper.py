"""Chooses the checkpoints that pruning must keep, besides the newest: the last good one, and the best.

A step's loss cannot tell whether a checkpoint is good: it comes from before the update, and it varies with the batch.
So at each save and validation, the weights are scored on a few fixed rows of the training data.

An unshuffled run learns one part of its data at a time, so its loss on the other parts can rise while it is healthy.
Such a run keeps the same checkpoints, but does not call the rise a blow-up. It gives no warning while its validation
loss is near the lowest so far.
"""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import train_gpt2
from llmpy import run_folder
from llmpy.checkpoints.files import RISE_WITHOUT_SHUFFLE, examine
from llmpy.checkpoints.folder import in_output_dir, save
from llmpy.console import warn
from llmpy.data import Conversations, Rows
from llmpy.errors import require_finite
from llmpy.flags import Settings
from llmpy.twins import without_cudnn
from train_gpt2 import Model

_ROWS, _LENGTH = 16, 64  # how many fixed rows are scored, and their length
# Limits on the rise of that loss above its lowest value: up to the first is good, and past the second is a blow-up
_GOOD, _BLOWN_UP = 0.2, 0.5


@dataclass(frozen=True)
class _Health:
    """The history of the loss on the fixed rows. Each checkpoint stores it. A step of 0 means none."""

    lowest: float  # the lowest loss at the start, or at any validation or checkpoint
    last_good: int
    blown_up: bool = False  # stays true until the weights are good again
    before_blow_up: int = 0  # last_good, as it was at the latest blow-up

    def after(self, loss: float, saved_as: int = 0) -> "_Health":
        if loss <= self.lowest + _GOOD:
            return replace(self, lowest=min(self.lowest, loss), last_good=saved_as or self.last_good, blown_up=False)
        if loss > self.lowest + _BLOWN_UP:
            return replace(self, blown_up=True, before_blow_up=self.last_good)
        return self


class Keeper:
    """Saves a run that has an --output_dir. Every rank has a Keeper, and all make the same decisions."""

    def __init__(
        self, settings: Settings, model: Model, train: Rows, state: dict[str, Any], validation_changed: bool
    ) -> None:
        """`state` is the state.json of the checkpoint that the run resumes from, or empty."""
        self._settings, self._train, ranks = settings, train, model.ranks
        self._saved = start = state.get("step", 0)
        self._scored = (-1, math.nan)  # the latest step whose weights were scored, and their loss
        if "health" in state:
            self._health = _Health(**state["health"])
        elif math.isfinite(loss := self._loss(model)):
            self._health = _Health(loss, start)
        else:
            self._health = _Health(math.inf, 0)
        self._warned = self._health.blown_up and not state.get("validation_is_fine")
        self._in_order = not (settings.shuffle or settings.overfit_single_batch)

        folder = Path(settings.output_dir)
        rows = run_folder.read_metrics(folder / run_folder.METRICS).values() if ranks.rank == 0 else ()
        results = {(key, row["step"]): row[key] for row in rows for key in ("val_loss", "hellaswag") if key in row}
        self.results = ranks.collect(results)[0]  # the validations so far, by their field and step
        self._comparable_after: int = state.get("comparable_after", 0)
        self._former_best: list[int] = state.get("former_best", [])  # best by an earlier validation set; also kept
        self._best_loss, self._best_step = ranks.collect(run_folder.best_checkpoint(folder, rows, state))[0]

        older = sorted(step for step in self._spared(self._health) if step < start)
        self._damaged = in_output_dir(folder, ranks, partial(self._check, older))
        if validation_changed or self._best_step in self._damaged:
            if self._settings.keep_best:
                self._former_best = [*self._former_best, self._best_step]
            self._best_loss, self._best_step = math.inf, 0
            self._comparable_after = start

    def _spared(self, health: _Health) -> set[int]:
        best = [self._best_step, *self._former_best] if self._settings.keep_best else []
        return {health.last_good, health.before_blow_up, *best}

    def _check(self, steps: list[int]) -> set[int]:
        """Which of these checkpoints are damaged, and so must not be recommended."""
        found = {step: examine(self._path(step)) for step in steps if self._exists(step)}
        faults = {step: fault for step, fault in found.items() if isinstance(fault, str)}
        for step, fault in faults.items():
            warn(f"{self._path(step)}, kept as the best or the last good checkpoint, is damaged ({fault})")
        return set(faults)

    def _exists(self, step: int) -> bool:
        return os.path.lexists(self._path(step))

    def _path(self, step: int) -> Path:
        return run_folder.checkpoint_path(self._settings.output_dir, step)

    def _loss(self, model: Model) -> float:
        s, train = self._settings, self._train
        in_use = s.total_batch_size // s.sequence_length if s.overfit_single_batch else train.rows
        positions = range(0, in_use, math.ceil(in_use / _ROWS))
        batches: Sequence[train_gpt2.Batch]
        if isinstance(train, Conversations):  # whole rows, since the answers come last
            batches, count = [train.batch([i]) for i in positions], int(train.entries(positions)[:, 2].sum())
        else:
            rows = train.batch(positions)[:, : _LENGTH + 1]
            at_a_time = s.batch_size * s.sequence_length // (rows.shape[1] - 1)  # no more tokens than a micro-batch has
            batches, count = rows.split(at_a_time), rows[:, 1:].numel()
        with without_cudnn():
            total = sum(train_gpt2.token_losses(model, batch).sum().item() for batch in batches)
        return model.ranks.collect(total / count)[0]

    def _score_weights(self, model: Model, step: int) -> float:
        """The loss on the fixed rows. It is computed once for a step that both validates and saves."""
        if self._scored[0] != step:
            self._scored = step, require_finite(self._loss(model), "the loss", step)
        return self._scored[1]

    def _validation_is_fine(self) -> bool:
        """Whether this is an unshuffled run whose latest validation loss is near its lowest."""
        if not (self._in_order and self._settings.val_loss_every):
            return False
        since = self._comparable_after + 1 if self._comparable_after else 0
        losses = [x for (key, step), x in self.results.items() if key == "val_loss" and step >= since and x is not None]
        return bool(losses) and losses[-1] <= min(losses) + _GOOD

    def validated(self, model: Model, step: int, val_loss: float) -> bool:
        """Records a validation, and returns whether these weights should be saved as the best."""
        self.results["val_loss", step] = val_loss
        if step > self._saved:
            loss = self._score_weights(model, step)
            self._health = self._health.after(loss)
            self._warn_of_a_rise(step, loss)
        best = self._settings.keep_best == 1 and step > self._comparable_after and val_loss < self._best_loss
        if best:
            self._best_loss, self._best_step = val_loss, step
        return best

    def save(self, model: Model, step: int, window: int, vocabulary: dict[str, bytes], **state: Any) -> Path | None:
        """Returns the new checkpoint, or None if this step has been saved already."""
        if step == self._saved:
            return None
        loss = self._score_weights(model, step)
        health = self._health.after(loss, saved_as=step)
        state |= {"health": asdict(health), "comparable_after": self._comparable_after}
        state |= {"best": self._best_step and [self._best_loss, self._best_step], "former_best": self._former_best}
        state["validation_is_fine"] = self._validation_is_fine()
        path = save(model, self._settings, step, window, vocabulary, self._spared(health), **state)
        self._saved, self._health = step, health
        self._warn_of_a_rise(step, loss)
        return path

    def _warn_of_a_rise(self, step: int, loss: float) -> None:
        warned_already = self._warned
        self._warned = self._health.blown_up and not self._validation_is_fine()
        if self._warned and not warned_already:
            rise = f"on fixed rows of the data the loss has gone from {self._health.lowest:.4g} to {loss:.4g}"
            if self._in_order:
                warn(f"by step {step}, {rise}. {RISE_WITHOUT_SHUFFLE}. {self.last_good()}")
            else:
                warn(f"the run has blown up by step {step}: {rise}. {self.last_good()}")

    def last_good(self) -> str:
        step, path = self._health.last_good, self._path(self._health.last_good)
        if not self._exists(step) or step in self._damaged:
            return "There is no good checkpoint"
        if step == self._saved and not self._health.blown_up:
            return f"The last good checkpoint is {path}"
        way_back = "move any later step_* folders away, and use --resume 1 with a lower --learning_rate"
        return f"The last good checkpoint is {path}, which is kept; to go on from there, {way_back}"

    def summary(self) -> Iterator[str]:
        """The closing lines on the checkpoints that were kept."""
        s, health, named = self._settings, self._health, set[int]()
        if s.keep_best and self._best_step:
            first = self.results.get(("val_loss", 0)) if self._comparable_after == 0 else None
            worse = f"; but the run began at {first:.6f}" if first is not None and first < self._best_loss else ""
            yield f"{'best':9}{self._path(self._best_step)}, with val loss {self._best_loss:.6f}{worse}"
            named.add(self._best_step)
        if self._warned:
            problem = "the rise in its loss on the fixed rows" if self._in_order else "blowing up"
            warn(f"the run has not recovered from {problem}. {self.last_good()}")
            named.add(health.last_good)
        newest = run_folder.checkpoints(Path(s.output_dir))[-s.keep_checkpoints :]
        for step in sorted(self._spared(health) - named - self._damaged):
            if self._exists(step) and self._path(step) not in newest:
                why = "the best by an earlier validation" if step in self._former_best else "good until the loss rose"
                yield f"{'kept':9}{self._path(step)}, {why}"
