"""Which checkpoints are worth keeping, beside the newest: the last good one, and the best.

A step's loss cannot judge a checkpoint. It is that of the weights before the update, and it moves with the batch. So
the weights that are about to be saved are scored themselves, on a few rows of the training data that never change.
"""

import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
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
    """What the checkpoints so far have shown. Each one stores it. A step of 0 stands for none."""

    lowest: float  # loss, at the start or at any checkpoint
    last_good: int
    blown_up: bool = False  # it stays so until the weights are good again
    before_blow_up: int = 0  # last_good, as it was at the latest blow-up

    def after(self, step: int, loss: float) -> "_Health":
        if loss <= self.lowest + _GOOD:
            return replace(self, lowest=min(self.lowest, loss), last_good=step, blown_up=False)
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
        state = job.resumed.state if job.resumed else {}
        if "health" in state:
            self._health = _Health(**state["health"])
        elif math.isfinite(loss := self._loss(model)):
            self._health = _Health(loss, job.step)
        else:
            self._health = _Health(math.inf, 0)

        self.results = ranks.collect(_results(self._settings.output_dir) if ranks.rank == 0 else {})[0]
        self._comparable_after = job.step if job.validation_changed else state.get("comparable_after", 0)
        kept = [(loss, step) for (key, step), loss in self.results.items() if key == "val_loss" and loss is not None]
        kept = [(loss, step) for loss, step in kept if step > self._comparable_after and self._path(step).is_dir()]
        self._best_loss, self._best_step = ranks.collect(min(kept, default=(math.inf, 0)))[0]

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

    def is_best(self, step: int, val_loss: float) -> bool:
        """Takes note of a validation. If this says yes, save."""
        best = self._settings.keep_best == 1 and step > self._comparable_after and val_loss < self._best_loss
        if best:
            self._best_loss, self._best_step = val_loss, step
        return best

    def save(self, model: Model, step: int, position: int) -> None:
        job, was_blown_up = self._job, self._health.blown_up
        if step == self._saved:
            return
        loss = finite(self._loss(model), "the loss", step)
        health = self._health.after(step, loss)
        assert job.train
        state = {"position": position, "data": job.train.fingerprint, "health": asdict(health)}
        state |= {"validation": job.validation(vars(job.settings)), "comparable_after": self._comparable_after}
        state |= {"machine": job.machine}
        spared = {health.last_good, health.before_blow_up, self._best_step if self._settings.keep_best else 0}
        path = checkpoints.save(model, job.settings, step, job.window, job.vocabulary, spared, **state)
        self._saved, self._health = step, health
        self._log.say(f"saved {path}")
        if health.blown_up and not was_blown_up:
            rise = f"on fixed rows of the data its loss has gone from {health.lowest:.4g} to {loss:.4g}"
            self._log.warn(f"the run has blown up by step {step}: {rise}. {self.last_good()}")

    def last_good(self) -> str:
        if not (path := self._path(self._health.last_good)).is_dir():
            return "There is no good checkpoint"
        if self._saved == self._health.last_good:
            return f"The last good checkpoint is {path}"
        way_back = "move the later step_* folders away, and use --resume 1 with a lower --learning_rate"
        return f"The last good checkpoint is {path}, which is kept; to go on from there, {way_back}"

    def sum_up(self) -> None:
        health = self._health
        if self._settings.keep_best and self._best_step:
            self._log.say(f"{'best':9}{self._path(self._best_step)}, with val loss {self._best_loss:.6f}")
        if health.blown_up:
            self._log.warn(f"the run has not recovered from blowing up. {self.last_good()}")
        else:
            newest = checkpoints.in_folder(Path(self._settings.output_dir))[-self._settings.keep_checkpoints :]
            for step in sorted({health.before_blow_up, health.last_good}):
                if (path := self._path(step)).is_dir() and path not in newest:
                    self._log.say(f"{'kept':9}{path}, the last good checkpoint before the loss rose")
