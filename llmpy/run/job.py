"""Gives train_gpt2.train its batches, its log, validation, samples and checkpoints."""

import atexit
import gc
import math
import signal
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import torch
from torch import Tensor

import dist
import train_gpt2
from dist import UserError
from llmpy import console, formats, inference, run_folder
from llmpy.architectures import find_edits, seeded
from llmpy.checkpoints import Folder
from llmpy.data import Conversations, Dataset, Inputs, Rows
from llmpy.flags import Settings
from llmpy.report import KernelTimes, RunLog, banner
from llmpy.run.model import Origin
from llmpy.run.setup import READING, changes
from llmpy.tokenizer import HFTokenizer, Turn
from profile_utils import Record
from train_gpt2 import Batch, Model, Schedule


@contextmanager
def process(from_python: bool) -> Iterator[ExitStack]:
    """Surrounds a run. On the command line, an error ends the program with a message."""
    if from_python and not torch.cuda.is_available():  # after an error, leaving NCCL could wait for ever
        atexit.register(dist.leave)
    if not (from_python or gc.get_freeze_count()):
        gc.freeze()  # the garbage collector would spend a third of a second searching the objects of torch's import
    exiting = nullcontext() if from_python else console.exiting()
    with console.safe_printing(), exiting, console.explained(), ExitStack() as cleanup:
        yield cleanup


class _Stop(Exception):
    """A validation or a sample was abandoned, because the run was asked to stop."""


class Job(train_gpt2.Run):
    def __init__(self, s: Settings, origin: Origin, data: Inputs, folder: Folder, log: RunLog, model: Model) -> None:
        self.settings, self.model, self.tokenizer, self.window = s, model, origin.tokenizer, origin.window_after(s)
        self._origin, self._data, self._folder, self._log, self._ranks = origin, data, folder, log, model.ranks
        self.latest = s.step  # the latest step whose batches were handed out
        self._rows = s.total_batch_size // s.sequence_length  # in one step
        self._is_edited, self._kernel_times = bool(find_edits(model.config).parts), KernelTimes(model, log.limits)
        self._sampling: dict = s.sampling() | {"window": self.window}
        self._saves = bool(s.output_dir and data.train)
        self._vocabulary = self.tokenizer.files_to_store(model.config.V) if self._saves else {}
        self._machine = f"{model.ranks.device.name} with {model.ranks.world} rank{'s' * (model.ranks.world > 1)}"
        count = len(s.validation_rows(data.val.rows)) if data.val else 0
        spread = ":spread" if data.val and s.spread and count < data.val.rows else ""
        self._validation = f"{data.val.fingerprint}:{count}{spread}" if data.val else ""  # identifies what it scores

    def _notes(self) -> dict[str, str]:
        s, source, train, (flops, whence) = self.settings, self._origin.source, self._data.train, self._log.peak_flops
        notes = {"mfu": f"model FLOPs utilization, against {flops / 1e12:.4g} TFLOP/s, {whence}" if flops else ""}
        notes["weights"] = source.location if source and source.settings else ""
        if source and source.dropout and train:
            notes["dropout"] = f"none, where the model's files ask for {source.dropout}"
        if train and not s.overfit_single_batch:
            passes = self._position(last := max(s.num_iterations, s.step)) / train.rows
            notes["epochs"] = f"{passes:,.{2 if passes > 0.1 else 4}f} passes over the training data, by step {last:,}"
        if steps := s.profile_steps:
            notes["profile"] = f"steps {steps[0]} to {steps[-1]}, into {Path(s.output_dir) / 'trace_rank0.json'}"
        if self._saves:
            notes["output"] = f"checkpoints and metrics go to {s.output_dir}; --output_dir none would save nothing"
        if s.resume and train:
            notes["resume"] = f"from step {s.step}" if s.step else "no checkpoint, so from the start"
        return notes

    def introduce(self) -> None:
        """Prints the banner, and what has changed since the checkpoint that the run resumes from."""
        s, folder, train, resumed = self.settings, self._folder, self._data.train, self._origin.resumed
        self._log.say(banner(s, self.model, self._data, self.tokenizer, self._notes()))
        changed = changes(resumed.state, s, self._machine) if resumed else []
        if resumed and resumed.state["validation"] not in ("", self._validation):
            changed.append("validation scores other tokens, so its losses cannot be compared with the earlier ones")
            folder.start_comparing_again()
        if self._origin.has_other_code and resumed:
            changed.append(f"the code differs from that of {resumed.path}, so that checkpoint is kept")
            folder.keep(s.step)
        self._log.say("\n".join(f"{'changed':9}{line}" for line in changed))
        if self._saves and folder.kept["health"]["lowest"] == math.inf:
            folder.note_health(s.step, self._loss_on_fixed_rows())
        if s.write_tensors and isinstance(train, Dataset) and s.step == 0:
            batch = Dataset(train.shards, train.T, train.V).batch(range(s.batch_size))  # unshuffled
            formats.llmc.export(self.model, batch, s.model, self.tokenizer, folder.path)
        if s.step and s.step not in self._log.validated and s.for_the_loop.is_due(s.step, s.val_loss_every):
            with suppress(_Stop):  # the loop then stops too
                self.validate(self.model, s.step)  # a stop cut this one short

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the loop."""
        try:
            yield
            self.was_stopped = self.latest < self.settings.num_iterations
        except _Stop:
            self.was_stopped = True
        except UserError as error:
            raise UserError(f"{error}. {self._folder.last_good()}" if self._saves else str(error)) from error

    def finish(self) -> None:
        s, log, kept = self.settings, self._log, self._folder.kept
        loss, step = kept["best"]
        if s.keep_best and step and not kept["comparable_after"] and loss > (log.validated.get(0) or math.inf):
            console.warn("the val loss was lowest at step 0; use a lower --learning_rate, fewer steps or more data")
        elif s.keep_best and step:
            log.say(f"{'best':9}{run_folder.path_of(self._folder.path, step)}, with val loss {loss:.6f}")
        if kept["health"]["blown_up"]:
            console.warn(f"the run has not recovered from blowing up. {self._folder.last_good()}")
        if self.was_stopped and not s.inference_only:
            advice = f"continue with --resume 1 --output_dir {s.output_dir}" if s.output_dir else "nothing was saved"
            say = console.warn if console.stdout_pipe_is_closed() else log.say
            say(f"stopped after step {self.latest}; {advice}")
        self.was_stopped |= any(self._ranks.collect(bool(self.signals)))  # a signal may come during the last save
        if s.chat and self._data.template:
            inference.converse(self.model, self._data.template, s.prompt, s.sample_tokens, **self._sampling)
        log.peak_memory()
        if not self._saves:
            console.require_printed()

    def _pause(self) -> None:
        """Called between the batches of a validation and between the tokens of a sample, so that a stop is quick."""
        if any(self._ranks.collect(bool(self.signals) or console.stdout_pipe_is_closed())):
            self.save(self.model, self.latest)
            raise _Stop

    def _seeded(self, *seeds: int) -> AbstractContextManager[None]:
        """Makes an edited step that uses random numbers obey --seed, and resume exactly."""
        return seeded(self._ranks.device.where, self.settings.seed, *seeds) if self._is_edited else nullcontext()

    def _position(self, step: int) -> int:
        """How many rows of the training data have been used after this step."""
        s = self.settings
        return s.position if s.overfit_single_batch else s.position + (step - s.step) * self._rows

    def batches(self, step: int) -> Sequence[Batch]:
        assert self._data.train
        self.latest = step
        if console.stdout_pipe_is_closed():
            self.signals = [signal.SIGTERM]  # a closed pipe stops the run, as it stops other programs
        B, rank, world = self.settings.batch_size, self._ranks.rank, self._ranks.world
        return self._data.train.micro_batches(self._position(step - 1), self._rows, B, rank, world)

    def step(self, model: Model, batches: Sequence[Batch], lr: float, schedule: Schedule) -> Tensor:
        timing = self._kernel_times.timing(model) if model.clock.naming else nullcontext(model)
        with self._seeded(self.latest, self._ranks.rank), timing as model:
            return super().step(model, batches, lr, schedule)

    def log(self, record: Record) -> None:
        tokens = scored = self.settings.total_batch_size
        if isinstance(train := self._data.train, Conversations):
            entries = train.entries(range(first := self._position(record.step - 1), first + self._rows))
            tokens, scored = int((entries[:, 1] - 1).sum()), int(entries[:, 2].sum())
        self._log.step_done(record, tokens, scored)
        if record.step in (window := self.settings.profile_steps or range(0)):
            self._kernel_times.step_ms.append(record.ms)
            if record.step in (window[-1], self.settings.num_iterations):
                self._log.say(str(self._kernel_times))

    def validate(self, model: Model, step: int) -> None:
        """Both results are logged together, so that a stop leaves a validation whole or not begun."""
        s, val, hellaswag = self.settings, self._data.val, self._data.hellaswag
        with self._seeded():
            accuracy = hellaswag and hellaswag.accuracy(model, s.batch_size * s.sequence_length, self._pause)
            if val and s.inference_only:
                self._score(val)
            elif val:
                loss, *_ = inference.score(model, val, s.validation_rows(val.rows), s.batch_size, self._pause)
                self._log.append(step=step, val_loss=loss)
                self._log.validated[step] = loss
                self._log.say(f"val loss {loss:.6f} at step {step}")
                console.require_finite(loss, "the validation loss", step)
        if hellaswag:
            self._log.append(step=step, hellaswag=console.require_finite(accuracy, "the loss on HellaSwag", step))
            self._log.say(f"HellaSwag accuracy {accuracy:.4f} at step {step}", is_result=True)
        if val and self._saves and self._folder.is_best(step, loss) and s.keep_best:
            self.save(model, step)

    def _score(self, val: Rows) -> None:
        """For --inference_only 1. Of validation shards it takes whole rows only, as a run's validation does."""
        s, tokenizer, text = self.settings, self.tokenizer, self._data.text
        rows = s.validation_rows(val.rows) if "val_max_steps" in s.given else range(val.rows if s.input_val_bin else 0)
        sizes = None
        if text and not isinstance(tokenizer, HFTokenizer):  # only a built-in one keeps every byte
            sizes = torch.tensor([len(tokenizer.token_bytes(i)) for i in range(tokenizer.size - 1)] + [0])
        loss, count, size = inference.score(self.model, val, rows or None, s.batch_size, self._pause, sizes)
        perplexity = torch.tensor(console.require_finite(loss, "the loss", 0), dtype=torch.float64).exp().item()
        found = {"val_loss": loss, "tokens": count, "perplexity": perplexity, "sequence_length": s.sequence_length}
        share = f" of {val.n_targets:,}" if count < val.n_targets else ""
        line = f"scored {count:,}{share} tokens, in sequences of {s.sequence_length} | loss {loss:.6f} | "
        line += f"perplexity {perplexity:.6g}" + (" | answers only" if s.loss_on == "answers" else "")
        if text and (size := size or (0 if share else text.size)):
            found |= {"bytes": size, "bits_per_byte": loss * count / math.log(2) / size}
            line += f" | bits per byte {found['bits_per_byte']:.4f}"
        self._log.say(f"val loss {loss:.6f} at step 0\n{line}", is_result=True)
        if text:
            found["tokens_per_document"] = length = text.shard.count / text.documents
            advice = ". Each follows an end-of-text token; if they are parts of one text, add --end_of_text 0"
            advice = advice if s.end_of_text and text.documents > 1 else ""
            self._log.say(f"the documents have {length:,.0f} tokens on average{advice}")
        self._log.append(step=0, **found)

    def sample(self, model: Model) -> None:
        s, template, tokenizer = self.settings, self._data.template, self.tokenizer
        end_ids = template.end_ids if template else tokenizer.end_ids if s.stop_at_end else []
        question = template.prompt([Turn("user", s.prompt)]) if template else []
        if isinstance(chats := self._data.val or self._data.train, Conversations) and not s.prompt:
            ids, mask = chats.batch([0])
            question = ids[0, : int(mask[0].int().argmax()) + 1].tolist()
        how: dict = self._sampling | {"pause": self._pause}
        how["ends_it"] = lambda token: end_ids and self._ranks.collect(token in end_ids)[0]  # all stop together
        with self._seeded():
            for i in range(s.num_samples):
                how["seed"] = inference.row_seed(s.seed, i)
                [text] = inference.continue_texts(model, tokenizer, [question or s.prompt], s.sample_tokens, **how)
                self._log.say(f"--- sample ---\n{console.printable(text)}\n--------------", is_result=True)

    def _loss_on_fixed_rows(self) -> float:
        """An unshuffled run learns one part of its data at a time, so it is judged by its validation data, if any."""
        s, data = self.settings, self._data.train
        data = data if s.shuffle or s.overfit_single_batch else self._data.val or data
        assert data
        rows = self._rows if s.overfit_single_batch else data.rows
        with self._seeded():
            return inference.score(self.model, data, range(0, rows, math.ceil(rows / 16)), s.batch_size)[0]

    def save(self, model: Model, step: int) -> None:
        if self._saves and self._data.train and step != self._folder.saved:
            self._folder.note_health(step, console.require_finite(self._loss_on_fixed_rows(), "the loss", step))
            state = {"position": self._position(step), "data": self._data.train.fingerprint, "machine": self._machine}
            state |= {"validation": self._validation, "spread": self.settings.spread, "reading": READING}
            state["today"] = self.settings.today  # the date in a chat template, as in Llama 3.2's
            path = self._folder.save(model, self.settings, step, self.window, self._vocabulary, **state)
            self._log.say(f"saved {path}")
