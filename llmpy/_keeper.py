"""Which checkpoints are worth keeping, beside the newest: the last good one, and the best.

A step's loss cannot judge a checkpoint. It is that of the weights before the update, and it moves with the batch. So
at each save and validation the weights are scored themselves, on a few rows of the training data that never change.
"""

import json
import math
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import train_gpt2
from dist import UserError
from llmpy import checkpoints
from llmpy._prepare import Job
from llmpy.fused import without_cudnn
from llmpy.log import RunLog
from train_gpt2 import Model

_ROWS, _LENGTH = 16, 64  # of the rows that judge the weights
# How far above its lowest that loss may be. Weights within the first are good; past the second, they have blown up
_GOOD, _BLOWN_UP = 0.2, 0.5


@dataclass(frozen=True)
class _Health:
    """What the run has shown so far. Each checkpoint stores it. A step of 0 stands for none."""

    lowest: float  # loss, at the start or at any validation or checkpoint
    last_good: int
    blown_up: bool = False  # it stays so until the weights are good again
    before_blow_up: int = 0  # last_good, as it was at the latest blow-up

    def after(self, loss: float, saved_as: int = 0) -> "_Health":
        if loss <= self.lowest + _GOOD:
            return replace(self, lowest=min(self.lowest, loss), last_good=saved_as or self.last_good, blown_up=False)
        if loss > self.lowest + _BLOWN_UP:
            return replace(self, blown_up=True, before_blow_up=self.last_good)
        return self


def finite(value: float, what: str, step: int) -> float:
    if not math.isfinite(value):
        cause = f"after step {step} is not finite: the run has blown up" if step else "of this model is not finite"
        fix = "lower --learning_rate" if step else "use weights from before it blew up"
        raise UserError(f"{what} {cause}; {fix}, or use --dtype float32")
    return value


def _results(output_dir: str) -> dict[tuple[str, int], float | None]:
    """The validations in metrics.jsonl, by their field and step."""
    found: dict[tuple[str, int], float | None] = {}
    with suppress(FileNotFoundError), open(Path(output_dir) / "metrics.jsonl", "rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError):  # a line that is not ours
                row = json.loads(line)
                found |= {(key, row["step"]): row[key] for key in ("val_loss", "hellaswag") if key in row}
    return found


class Keeper:
    """Saves a run that has an --output_dir. Every rank has one, and all decide alike."""

    def __init__(self, job: Job, model: Model, log: RunLog) -> None:
        self._job, self._settings, self._log, ranks = job, job.settings, log, model.ranks
        self._saved = job.step
        self._judged = (-1, math.nan)  # the latest step whose weights were scored, and their loss
        state = job.resumed.state if job.resumed else {}
        if "health" in state:
            self._health = _Health(**state["health"])
        elif math.isfinite(loss := self._loss(model)):
            self._health = _Health(loss, job.step)
        else:
            self._health = _Health(math.inf, 0)

        self.results = ranks.collect(_results(self._settings.output_dir) if ranks.rank == 0 else {})[0]
        self._comparable_after: int = state.get("comparable_after", 0)
        self._former_best: list[int] = state.get("former_best", [])  # by another validation; they are kept too
        scores = [(loss, step) for (key, step), loss in self.results.items() if key == "val_loss" and loss is not None]
        scores += [tuple(state["best"])] if state.get("best") else []
        scores = [(loss, step) for loss, step in scores if step > self._comparable_after and self._is_there(step)]
        self._best_loss, self._best_step = ranks.collect(min(scores, default=(math.inf, 0)))[0]

        older = sorted(step for step in self._spared(self._health) if step < job.step)
        self._damaged = checkpoints._in_output_dir(Path(self._settings.output_dir), ranks, partial(self._check, older))
        if job.validation_changed or self._best_step in self._damaged:
            if self._settings.keep_best:
                self._former_best = [*self._former_best, self._best_step]
            self._best_loss, self._best_step = math.inf, 0
            self._comparable_after = job.step

    def _spared(self, health: _Health) -> set[int]:
        best = [self._best_step, *self._former_best] if self._settings.keep_best else []
        return {health.last_good, health.before_blow_up, *best}

    def _check(self, steps: list[int]) -> set[int]:
        """Which of these checkpoints are damaged, and so must not be recommended."""
        found = {step: checkpoints.examine(self._path(step)) for step in steps if self._is_there(step)}
        faults = {step: fault for step, fault in found.items() if isinstance(fault, str)}
        for step, fault in faults.items():
            self._log.warn(f"{self._path(step)}, kept as the best or the last good checkpoint, is not whole ({fault})")
        return set(faults)

    def _is_there(self, step: int) -> bool:
        return os.path.lexists(self._path(step))

    def _path(self, step: int) -> Path:
        return checkpoints._path_of(self._settings.output_dir, step)

    def _loss(self, model: Model) -> float:
        s, train = self._settings, self._job.train
        assert train
        in_use = s.total_batch_size // s.sequence_length if s.overfit_single_batch else train.rows
        rows = train.batch(range(0, in_use, math.ceil(in_use / _ROWS)))[:, : _LENGTH + 1]
        at_a_time = s.batch_size * s.sequence_length // (rows.shape[1] - 1)  # no more tokens than a micro-batch has
        with without_cudnn():
            total = sum(train_gpt2.token_losses(model, batch).sum().item() for batch in rows.split(at_a_time))
        return model.ranks.collect(total / rows[:, 1:].numel())[0]

    def _judge(self, model: Model, step: int) -> float:
        """Once for a step, though it both validates and saves."""
        if self._judged[0] != step:
            self._judged = step, finite(self._loss(model), "the loss", step)
        return self._judged[1]

    def validated(self, model: Model, step: int, val_loss: float) -> bool:
        """Takes note of a validation, and returns whether these weights should be saved as the best."""
        self.results["val_loss", step] = val_loss
        if step > self._saved:
            loss = self._judge(model, step)
            self._become(self._health.after(loss), step, loss)
        best = self._settings.keep_best == 1 and step > self._comparable_after and val_loss < self._best_loss
        if best:
            self._best_loss, self._best_step = val_loss, step
        return best

    def save(self, model: Model, step: int, position: int) -> None:
        if step == self._saved:
            return
        job, loss = self._job, self._judge(model, step)
        health = self._health.after(loss, saved_as=step)
        assert job.train
        state = {"position": position, "data": job.train.fingerprint, "health": asdict(health), "machine": job.machine}
        state |= {"validation": job.validation(vars(job.settings)), "comparable_after": self._comparable_after}
        state |= {"best": self._best_step and [self._best_loss, self._best_step], "former_best": self._former_best}
        state |= {"reading": job.inputs.reading}
        path = checkpoints.save(model, job.settings, step, job.window, job.vocabulary, self._spared(health), **state)
        self._log.say(f"saved {path}")
        self._saved = step
        self._become(health, step, loss)

    def _become(self, health: _Health, step: int, loss: float) -> None:
        was_blown_up, self._health = self._health.blown_up, health
        if health.blown_up and not was_blown_up:
            rise = f"on fixed rows of the data its loss has gone from {health.lowest:.4g} to {loss:.4g}"
            self._log.warn(f"the run has blown up by step {step}: {rise}. {self.last_good()}")

    def last_good(self) -> str:
        step, path = self._health.last_good, self._path(self._health.last_good)
        if not self._is_there(step) or step in self._damaged:
            return "There is no good checkpoint"
        if step == self._saved and not self._health.blown_up:
            return f"The last good checkpoint is {path}"
        way_back = "move any later step_* folders away, and use --resume 1 with a lower --learning_rate"
        return f"The last good checkpoint is {path}, which is kept; to go on from there, {way_back}"

    def sum_up(self) -> None:
        s, health, named = self._settings, self._health, set[int]()
        if s.keep_best and self._best_step:
            first = self.results.get(("val_loss", 0)) if self._comparable_after == 0 else None
            worse = f"; but the run began at {first:.6f}" if first is not None and first < self._best_loss else ""
            self._log.say(f"{'best':9}{self._path(self._best_step)}, with val loss {self._best_loss:.6f}{worse}")
            named.add(self._best_step)
        if health.blown_up:
            self._log.warn(f"the run has not recovered from blowing up. {self.last_good()}")
            named.add(health.last_good)
        newest = checkpoints.in_folder(Path(s.output_dir))[-s.keep_checkpoints :]
        for step in sorted(self._spared(health) - named - self._damaged):
            if self._is_there(step) and self._path(step) not in newest:
                why = "the best by an earlier validation" if step in self._former_best else "good until the loss rose"
                self._log.say(f"{'kept':9}{self._path(step)}, {why}")
