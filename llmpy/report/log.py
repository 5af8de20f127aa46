"""What a run prints, and metrics.jsonl. Every rank sees the same numbers; only rank 0 shows them."""

import json
import math
import sys
from collections import deque
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import TextIO

from dist import Ranks, UserError
from llmpy import console, flags, machine, run_folder
from llmpy.console import muted, warn
from llmpy.data import Rows
from llmpy.flags import Settings
from llmpy.memory import Prediction, size
from llmpy.report import tensorboard
from llmpy.report.banner import banner
from profile_utils import Record
from train_gpt2 import Config, Model

METRICS_VERSION = 1
SETTINGS_VERSION = 1


def _write(path: Path, mode: str, line: str) -> None:
    try:
        with open(path, mode, encoding="utf-8") as file:
            file.write(line + "\n")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; fix that, then resume") from error


class RunLog:
    def __init__(
        self, settings: Settings, config: Config, ranks: Ranks, peak_flops: float | None, in_tensorboard: int = 0
    ) -> None:
        """`in_tensorboard` is the step up to which TensorBoard's files already hold the metrics."""
        self.settings, self._peak_flops = settings, peak_flops
        self._speaks, self._device = ranks.rank == 0, ranks.device
        T = settings.sequence_length
        self._scored_flops = machine.flops_per_token(config, T) / ranks.world  # for each token of the global batch
        self._unscored_flops = machine.flops_per_token(config, T, scored=0) / ranks.world
        folder = Path(settings.output_dir)
        only_visiting = settings.inference_only and settings.output_dir and run_folder.holds_a_run(folder)
        self._file = folder / run_folder.METRICS if settings.output_dir and self._speaks and not only_visiting else None
        if only_visiting and not settings.resume:
            self.warn(f"{folder} already holds metrics, so nothing is written to it; for that, give a new --output_dir")
        self.recent_ms: deque[float] = deque(maxlen=20)
        self._mirror = None
        if self._file and settings.tensorboard:
            self._mirror = tensorboard.Mirror(self._file, in_tensorboard)

    def flush(self) -> None:
        if self._mirror:
            self._mirror.flush()

    def close(self) -> None:
        if self._mirror:
            self._mirror.close()

    def say(self, text: str) -> None:
        """With --inference_only 1, stdout is kept for the results."""
        self._print(text, sys.stderr if self.settings.inference_only else sys.stdout)

    def _result(self, text: str) -> None:
        if self.settings.inference_only:
            self._print(text, sys.stdout)
        else:
            self.say(text)

    def _print(self, text: str, stream: TextIO) -> None:
        if self._speaks and text:
            print(console.encodable(text, stream), file=stream, flush=True)

    def warn(self, text: str) -> None:
        if self._speaks:
            warn(text)

    def _append(self, **row: float | None) -> None:
        if not self._file:
            return
        row = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}
        _write(self._file, "a", json.dumps(row | {"version": METRICS_VERSION}))
        if self._mirror:
            self._mirror.add(row)

    def prediction(self, prediction: Prediction) -> None:
        line = f"predicted peak {size(prediction.peak.total)} of tensors, during {prediction.peak.name}"
        self.say(f"{'memory':9}{line}; {size(prediction.needed)} with Python, PyTorch and their buffers")
        self.say(prediction.remark and f"{'':9}{prediction.remark}")
        if not self._device.is_cuda and prediction.peak.total > machine.free_memory():
            self.warn(f"only {size(machine.free_memory())} is free; try --memory_budget")

    def peak_memory(self, predicted: Prediction) -> None:
        if (cuda := self._device.cuda) is not None:
            peak = cuda.max_memory_allocated()
            measured = f"{size(peak)} of tensors (predicted {size(predicted.peak.total)})"
        else:
            peak = machine.peak_resident()
            measured = f"{size(peak)} resident (predicted {size(predicted.needed)})"
        if (budget := self.settings.memory_budget) and peak > budget:
            self.warn(f"this process has held {size(peak)}, which is more than --memory_budget {size(budget)}")
        self.say(f"{'memory':9}measured peak {measured}")

    def introduce(self, model: Model, train: Rows | None, val: Rows | None, start: int) -> None:
        """Prints the banner, and writes every setting to the output folder."""
        with muted(not self._speaks):
            self.say(banner(self.settings, model, train, val, start, self._peak_flops))
        if self._file:
            values = {name: getattr(self.settings, name) for name in flags.DEFAULTS}
            document = {"version": SETTINGS_VERSION, "given": sorted(self.settings.given), "settings": values}
            _write(self._file.with_name(run_folder.SETTINGS), "w", json.dumps(document, indent=2, default=flags.spelt))

    def step_done(self, r: Record, counts: tuple[int, int] | None = None) -> None:
        """For a step on conversations, `counts` has the tokens without the padding, and the scored tokens."""
        tokens, scored = counts or (self.settings.total_batch_size, self.settings.total_batch_size)
        flops = (tokens - scored) * self._unscored_flops + scored * self._scored_flops
        steps, first, skipped = self.settings.num_iterations, not self.recent_ms, not math.isfinite(r.grad_norm)
        speed = 1000 * tokens / r.ms
        numbers = {"loss": r.loss, "accuracy": r.accuracy, "grad_norm": r.grad_norm, "lr": r.lr, "ms": r.ms}
        mfu = self._peak_flops and 1000 * flops / r.ms / self._peak_flops
        self._append(step=r.step, **numbers, tokens_per_s=speed, mfu=mfu)
        self.recent_ms.append(r.ms)
        if first or r.step % self.settings.log_every == 0 or r.step == steps or skipped:
            seconds = round(median(self.recent_ms) * (steps - r.step) / 1000)
            left = timedelta(seconds=seconds) if seconds < timedelta.max.total_seconds() else "for ever"
            note = " | update skipped" if skipped else ""
            self.say(
                f"step {r.step:{len(str(steps))}}/{steps} | loss {r.loss:.6f} | "
                f"acc {r.accuracy:.3f} | norm {r.grad_norm:.4f} | lr {r.lr:.2e} | {r.ms:.1f} ms | "
                f"{speed:,.0f} tok/s | mfu {f'{mfu:.1%}' if mfu else 'n/a'} | {left} left{note}"
            )

    def stopped(self, step: int) -> None:
        advice = "continue with --resume 1" if self.settings.output_dir else "with no --output_dir, nothing was saved"
        self.say(f"stopped after step {step}; {advice}")
        if console.stdout_pipe_is_closed():
            self.warn(f"stopped after step {step}, as nothing reads the output any more; {advice}")

    def validation(self, step: int, loss: float) -> None:
        self._append(step=step, val_loss=loss)
        self._result(f"val loss {loss:.6f} at step {step}")

    def score(self, found: dict[str, float], available: int) -> None:
        """Reports the result of --inference_only 1."""
        self._append(step=0, **found, sequence_length=self.settings.sequence_length)
        self._result(f"val loss {found['val_loss']:.6f} at step 0")
        share = f" of {available:,}" if found["tokens"] < available else ""
        line = f"scored {found['tokens']:,}{share} tokens, in sequences of {self.settings.sequence_length}"
        line += f" | loss {found['val_loss']:.6f} | perplexity {found['perplexity']:.6g}"
        line += " | answers only" * (self.settings.loss_on == "answers")
        self._result(line + (f" | bits per byte {found['bits_per_byte']:.4f}" if "bits_per_byte" in found else ""))
        if length := found.get("tokens_per_document"):
            s, line = self.settings, f"the documents have {length:,.0f} tokens on average"
            if not s.end_of_text:
                line += ", and were joined with no token between them"
            elif 2 * length <= available and not (s.input_bin or s.input_val_bin):
                line += ". Each follows an end-of-text token; if they are parts of one text, add --end_of_text 0"
            self.say(line)

    def hellaswag(self, step: int, accuracy: float) -> None:
        self._append(step=step, hellaswag=accuracy)
        self._result(f"HellaSwag accuracy {accuracy:.4f} at step {step}")

    def sample(self, text: str) -> None:
        self._result(f"--- sample ---\n{console.printable(text)}\n--------------")
