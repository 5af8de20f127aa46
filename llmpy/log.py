"""What a run prints, and metrics.jsonl. Every rank sees the same numbers; only rank 0 shows them."""

import json
import math
import sys
import textwrap
from collections import deque
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import TextIO

import train_gpt2
from dist import Ranks, UserError
from llmpy import _console, _edits, _moved_from, _tensorboard, checkpoints, flags, machine
from llmpy.data import Dataset
from llmpy.memory import Prediction, size
from llmpy.settings import Settings
from profile_utils import Record
from train_gpt2 import Config, Model

METRICS_VERSION = 1
_FREE_TEXT = ("text_template", "separator")


class RunLog:
    def __init__(self, settings: Settings, config: Config, ranks: Ranks, peak_flops: float | None) -> None:
        self._settings, self._peak_flops = settings, peak_flops
        self._speaks, self._device = ranks.rank == 0, ranks.device
        tokens = settings.total_batch_size / ranks.world
        self._step_flops = tokens * machine.flops_per_token(config, settings.sequence_length)
        folder = Path(settings.output_dir)
        only_visiting = settings.inference_only and settings.output_dir and checkpoints.holds_a_run(folder)
        self._file = folder / "metrics.jsonl" if settings.output_dir and self._speaks and not only_visiting else None
        if only_visiting and not settings.resume:
            self.warn(f"{folder} already holds metrics, so nothing is written to it; for that, give a new --output_dir")
        self._recent_ms: deque[float] = deque(maxlen=20)
        self._mirror = _tensorboard.Mirror(self._file) if self._file and settings.tensorboard else None

    def _close(self) -> None:
        if self._mirror:
            self._mirror.close()

    def say(self, text: str) -> None:
        """With --inference_only 1, stdout is kept for the results."""
        self._print(text, sys.stderr if self._settings.inference_only else sys.stdout)

    def _result(self, text: str) -> None:
        if self._settings.inference_only:
            self._print(text, sys.stdout)
        else:
            self.say(text)

    def _print(self, text: str, stream: TextIO) -> None:
        if self._speaks and text:
            # A sample may hold what the terminal cannot show.
            encoding = getattr(stream, "encoding", None) or "utf-8"
            print(text.encode(encoding, "replace").decode(encoding), file=stream, flush=True)

    def warn(self, text: str) -> None:
        if self._speaks:
            print(f"warning: {text}", file=sys.stderr, flush=True)

    def _append(self, **row: float | None) -> None:
        if not self._file:
            return
        row = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}
        try:
            with open(self._file, "a", encoding="utf-8") as file:
                file.write(json.dumps(row | {"version": METRICS_VERSION}) + "\n")
        except OSError as error:
            raise UserError(f"cannot write {self._file}: {error.strerror}; put that right, then resume") from error
        if self._mirror:
            self._mirror.add(row)

    def prediction(self, prediction: Prediction) -> None:
        line = f"predicted peak {size(prediction.peak.total)} of tensors, during {prediction.peak.name}"
        self.say(f"{'memory':9}{line}; {size(prediction.needed)} with the allowance for the rest")
        self.say(prediction.remark and f"{'':9}{prediction.remark}")
        if not self._device.is_cuda and prediction.peak.total > machine.free_memory():
            self.warn(f"only {size(machine.free_memory())} is free; try --memory_budget")

    def peak_memory(self, predicted: Prediction) -> None:
        if (cuda := self._device.cuda) is not None:
            peak = cuda.max_memory_allocated()
            measured = f"{size(peak)} of tensors (predicted {size(predicted.peak.total)})"
        else:
            peak = machine.peak_resident()
            measured = f"{size(peak)} resident (predicted {size(predicted.needed)} with the allowance)"
        if (budget := self._settings.memory_budget) and peak > budget:
            self.warn(f"this process has held {size(peak)}, which is more than --memory_budget {size(budget)}")
        self.say(f"{'memory':9}measured peak {measured}")

    def _peak_source(self) -> str:
        if self._settings.peak_tflops:
            return "given for each device by --peak_tflops"
        if machine.published_peak(self._device, self._settings):
            return "this card's published dense peak"
        if self._device.is_cuda:
            return "measured here by a matmul, as this card is not in our table; its published peak would give less MFU"
        return "measured here"

    def introduce(self, model: Model, train: Dataset | None, val: Dataset | None, start: int) -> None:
        settings, ranks, config = self._settings, model.ranks, model.config
        parameters = machine.count_parameters(config)
        link = f" over {'NCCL' if ranks.device.is_cuda else 'gloo'}" if ranks.connected else ""
        if settings.dtype != "float32":
            precision = f"{settings.dtype} with float32 master weights"
        elif ranks.device.capability >= (8, 0) and settings.tensorcores:
            precision = "float32, TF32"
        else:
            precision = "float32"
        lines = {
            "model": f"{settings.model}: {config}; {parameters:,} parameters",
            "device": f"{ranks.device.name}, {precision}, {ranks.world} rank{'s' * (ranks.world > 1)}{link}",
            "kernels": str(model.k),
        }
        if train and ranks.device.name == "cpu" and settings.dtype == "float32" and machine._cpu_is_fast_in("bfloat16"):
            lines["speed"] = (
                "this CPU has bf16 instructions, so --dtype bfloat16 should train a large model much faster"
            )
        if edited := _edits.find(config, model.k).parts:
            trainer = Path(train_gpt2.__file__).name
            check = "python -m dev.gradcheck" + ("" if trainer == "train_gpt2.py" else f" --trainer {trainer}")
            lines["edited"] = f"{', '.join(edited)}: run as written. To check the gradients: {check}"
        if "classifier" in edited:
            fix = "to compare with another run, score the checkpoint with --inference_only 1 under that run's"
            self.warn(f"every loss, in validation too, is the edited classifier's; {fix}")
        if train:
            B, T, held_out = settings.batch_size, settings.sequence_length, val.tokens if val else 0
            lines["data"] = f"{settings.data_name}: {train.tokens:,} tokens, {held_out:,} for validation"
            if val and (scored := settings.val_max_steps * settings.total_batch_size) < val.rows * T:
                lines["data"] += f", of which --val_max_steps takes the first {scored:,}"
            lines["batch"] = f"{B} x {T} tokens x {settings.micro_steps(ranks.world)} micro-steps a rank"
        if train and settings.optimizer == "muon":
            lr, iteration = settings.learning_rate, sum(machine._muon_flops(config, x) for x in model.store.layouts)
            passes = settings.total_batch_size // ranks.world * machine.flops_per_token(config, T)
            lines["muon"] = (
                f"takes the blocks' matrices, at a peak rate of {settings.muon_lr_factor * lr:.3g}; "
                f"AdamW takes the rest at {lr:.3g}, which is the lr that each step shows"
            )
            if "muon" not in edited:
                lines["muon"] += f". Its iteration adds {iteration / passes:,.0%} to a step's arithmetic"
                if iteration > 2 * passes:
                    fix = "raise --total_batch_size, which does not add to that, or use AdamW"
                    self.warn(f"at so small a batch, Muon's iteration is most of a step's time; {fix}")
        if self._peak_flops:
            lines["mfu"] = f"is a share of {self._peak_flops / 1e12:.4g} TFLOP/s, {self._peak_source()}"
        if steps := settings.profile_steps:
            lines["profile"] = f"steps {steps[0]} to {steps[-1]}, into {Path(settings.output_dir) / 'trace_rank0.json'}"
        if settings.resume and not settings.inference_only:
            lines["resume"] = f"from step {start}" if start else "no checkpoint, so from the start"
        shown = {name: value for name in flags.DEFAULTS if (value := getattr(settings, name)) not in (None, "")}
        lines["settings"] = " ".join(
            f"{name}={value!r}" if name in _FREE_TEXT else f"{name}={value}"
            for name, value in shown.items()
            if name not in ("prompt", "profile_steps")
        )
        for title, line in lines.items():
            wrapped = textwrap.fill(f"{title:9}{line}", 120, subsequent_indent=" " * 9, break_long_words=False)
            self.say(f"{title:9}{line}" if title in ("kernels", "edited") else wrapped)  # people search and copy these

    def step_done(self, r: Record) -> None:
        steps, first, skipped = self._settings.num_iterations, not self._recent_ms, not math.isfinite(r.grad_norm)
        speed = 1000 * self._settings.total_batch_size / r.ms
        numbers = {"loss": r.loss, "accuracy": r.accuracy, "grad_norm": r.grad_norm, "lr": r.lr, "ms": r.ms}
        mfu = self._peak_flops and 1000 * self._step_flops / r.ms / self._peak_flops
        self._append(step=r.step, **numbers, tokens_per_s=speed, mfu=mfu)
        self._recent_ms.append(r.ms)
        if first or r.step % self._settings.log_every == 0 or r.step == steps or skipped:
            seconds = round(median(self._recent_ms) * (steps - r.step) / 1000)
            left = timedelta(seconds=seconds) if seconds < timedelta.max.total_seconds() else "for ever"
            note = " | update skipped" if skipped else ""
            self.say(
                f"step {r.step:{len(str(steps))}}/{steps} | loss {r.loss:.6f} | "
                f"acc {r.accuracy:.3f} | norm {r.grad_norm:.4f} | lr {r.lr:.2e} | {r.ms:.1f} ms | "
                f"{speed:,.0f} tok/s | mfu {f'{mfu:.1%}' if mfu else 'n/a'} | {left} left{note}"
            )

    def stopped(self, step: int) -> None:
        advice = "continue with --resume 1" if self._settings.output_dir else "with no --output_dir, nothing was saved"
        self.say(f"stopped after step {step}; {advice}")
        if _console.reader_has_left():
            self.warn(f"stopped after step {step}, as nothing reads the output any more; {advice}")

    def validation(self, step: int, loss: float) -> None:
        self._append(step=step, val_loss=loss)
        self._result(f"val loss {loss:.6f} at step {step}")

    def score(self, found: dict[str, float], available: int) -> None:
        """Of --inference_only 1."""
        self._append(step=0, **found)
        self._result(f"val loss {found['val_loss']:.6f} at step 0")
        share = f" of {available:,}" if found["tokens"] < available else ""
        line = f"scored {found['tokens']:,}{share} tokens, in sequences of {self._settings.sequence_length}"
        line += f" | loss {found['val_loss']:.6f} | perplexity {found['perplexity']:.6g}"
        self._result(line + (f" | bits per byte {found['bits_per_byte']:.4f}" if "bits_per_byte" in found else ""))

    def hellaswag(self, step: int, accuracy: float) -> None:
        self._append(step=step, hellaswag=accuracy)
        self._result(f"HellaSwag accuracy {accuracy:.4f} at step {step}")

    def sample(self, text: str) -> None:
        printable = "".join(c if c >= " " or c in "\n\t" else "\ufffd" for c in text)  # no escape codes
        self._result(f"--- sample ---\n{printable}\n--------------")


__getattr__ = _moved_from(__name__)
