"""A whole run: builds the model, and gives train_gpt2.train its batches, its log, validation and checkpoints."""

import gc
import signal
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import dist
import train_gpt2
from dist import Ranks, UserError
from llmpy import checkpoints, console, flags, inference, machine
from llmpy.architectures import find_edits, seeded
from llmpy.checkpoints import Keeper
from llmpy.console import muted, warn
from llmpy.data import Conversations, Dataset, Rows
from llmpy.errors import exit_status, require_finite
from llmpy.formats import llmc
from llmpy.memory import hellaswag_tokens
from llmpy.report import KernelTimes, Limits, RunLog, measure_limits
from llmpy.run import plan
from llmpy.run.export import export_command
from llmpy.run.job import Job, prepare
from llmpy.run.model import build_model
from llmpy.run.resume import READING, changes
from llmpy.tokenizer import HFTokenizer, Turn
from llmpy.twins import writing_first
from profile_utils import Record
from train_gpt2 import Model, Schedule

_SEED_STRIDE = 0x9E3779B1  # between samples. It is large, so that nearby values of --seed share no sample


class _Interrupted(Exception):
    """A validation or a sample was abandoned, because the run was asked to stop."""


class _Run(train_gpt2.Run):
    def __init__(self, job: Job, model: Model, log: RunLog, limits: Limits | None) -> None:
        self._job, self._settings, self._ranks, self._log = job, job.settings, model.ranks, log
        self._rows = job.settings.total_batch_size // job.settings.sequence_length  # in one step
        self._step = job.step  # the latest step whose batches were handed out
        edits = find_edits(job.config)
        self._edited, self._checked_randomness = bool(edits.parts), False
        self._kernel_times, self._profiled_ms = KernelTimes(model.ranks.device, limits, edits), list[float]()
        with self._seeded():
            self._keeper = None
            if job.settings.output_dir and job.train:
                saved = job.resumed.state if job.resumed else {}
                self._keeper = Keeper(job.settings, model, job.train, saved, job.validation_changed)

    def train(self, model: Model) -> int | None:
        """Returns the step after which it was asked to stop, if it was."""
        schedule, start, keeper = self._settings.for_the_loop, self._job.step, self._keeper
        try:
            if keeper and start and schedule.is_due(start, schedule.val_loss_every):
                self.validate(model, start)  # finishes any validation that a stop cut short
            metrics = train_gpt2.train(model, self, schedule, start)
            self._log.say("\n".join(metrics.report()))
            cut_short = metrics.stop and metrics.step < schedule.num_iterations
        except _Interrupted:
            cut_short = True
        except UserError as error:
            if keeper:
                raise UserError(f"{error}. {keeper.last_good()}") from error
            raise
        if keeper:
            self._log.say("\n".join(keeper.summary()))
        if cut_short and not self._settings.inference_only:
            self._log.stopped(self._step)
        asked = cut_short or any(self._ranks.collect(bool(self.signals)))  # a signal may come during the last save
        return self._step if asked else None

    def _pause(self, model: Model) -> None:
        """Called between the batches of a validation and between the tokens of a sample, so that a stop is quick."""
        if any(self._ranks.collect(bool(self.signals) or console.stdout_pipe_is_closed())):
            self.save(model, self._step)
            raise _Interrupted

    def _seeded(self, *seeds: int) -> AbstractContextManager[object]:
        """Makes an edited step that uses random numbers obey --seed, and resume exactly."""
        where, seed = self._ranks.device.where, self._settings.seed
        return seeded(where, seed, *seeds) if self._edited else nullcontext()

    @contextmanager
    def _evaluating(self, model: Model) -> Iterator[None]:
        with self._seeded():
            yield
            if self._edited and not self._checked_randomness:
                self._checked_randomness = True
                row = torch.arange(min(9, model.config.maxT + 1))[None] % model.config.V
                first, second = (train_gpt2.token_losses(model, row) for _ in range(2))
                if not first.allclose(second, equal_nan=True):
                    warn(
                        "the forward pass is random in validation and sampling too; to keep that to "
                        "training, have `forward` test `saved is not None`"
                    )

    def _position(self, step: int) -> int:
        """How many rows of the training data have been used after this step."""
        if self._settings.overfit_single_batch:
            return self._job.position
        return self._job.position + (step - self._job.step) * self._rows

    def batches(self, step: int) -> Sequence[train_gpt2.Batch]:
        assert self._job.train
        self._step = step
        if console.stdout_pipe_is_closed():
            self.signals = [signal.SIGTERM]  # a closed pipe stops the run, as it stops other programs
        B, rank, world = self._settings.batch_size, self._ranks.rank, self._ranks.world
        return self._job.train.micro_batches(self._position(step - 1), self._rows, B, rank, world)

    def step(self, model: Model, batches: Sequence[train_gpt2.Batch], lr: float, schedule: Schedule) -> Tensor:
        profiled = model.clock.naming
        with (
            self._seeded(self._step, self._ranks.rank),
            writing_first(model, batches),
            self._kernel_times.timing(model) if profiled else nullcontext(model) as stepping,
        ):
            return super().step(stepping, batches, lr, schedule)

    def log(self, record: Record) -> None:
        sizes = None
        if isinstance(train := self._job.train, Conversations):
            entries = train.entries(range(first := self._position(record.step - 1), first + self._rows))
            sizes = int((entries[:, 1] - 1).sum()), int(entries[:, 2].sum())
        self._log.step_done(record, sizes)
        window = self._settings.profile_steps or range(0)
        if record.step in window:
            self._profiled_ms.append(record.ms)
            if record.step in (window[-1], self._settings.num_iterations):
                self._log.say("\n".join(self._kernel_times.lines(self._profiled_ms)))

    def validate(self, model: Model, step: int) -> None:
        s, val, hellaswag, keeper = self._settings, self._job.val, self._job.hellaswag, self._keeper
        B, tokens, pause = s.batch_size, s.val_max_steps * s.total_batch_size, partial(self._pause, model)
        done = keeper.results if keeper else {}
        with self._evaluating(model):
            if val and s.inference_only:
                self._score(model, val, tokens if "val_max_steps" in s.given else None)
            elif val and ("val_loss", step) not in done:
                loss = inference.validation_loss(model, val, s.validation_rows(val.rows), B, pause)
                self._log.validation(step, loss)
                require_finite(loss, "the validation loss", step)
                if keeper and keeper.validated(model, step, loss):
                    self.save(model, step)
            if hellaswag and ("hellaswag", step) not in done:
                accuracy = hellaswag.accuracy(model, B, hellaswag_tokens(s, model.config), pause)
                self._log.hellaswag(step, require_finite(accuracy, "the loss on HellaSwag", step))

    def _score(self, model: Model, dataset: Rows, limit: int | None) -> None:
        s = self._settings
        tokenizer, text = self._job.tokenizer, self._job.inputs.text
        text_bytes = text.size if text else 0
        by_token = text_bytes and not isinstance(tokenizer, HFTokenizer)  # only a built-in one keeps every byte
        if s.input_val_bin:  # whole rows only, so that the loss is the one that a run's validation gives
            limit = limit or dataset.tokens
        found = inference.score(
            model, dataset, limit, s.batch_size, tokenizer if by_token else None, partial(self._pause, model)
        )
        if text_bytes and not by_token and found["tokens"] == dataset.n_targets:
            found |= inference.per_byte(found["val_loss"] * found["tokens"], text_bytes)
        require_finite(found["val_loss"], "the loss", 0)
        if text:
            found["tokens_per_document"] = text.shard.count / text.documents
        elif tokenizer.eot is not None and isinstance(dataset, Dataset):
            # In shards, only the end-of-text tokens show where the documents are
            left, documents = int(found["tokens"]) + 1, 0
            for shard in dataset.shards:
                documents += sum(int((x == tokenizer.eot).sum()) for x in shard.blocks(range(min(left, shard.count))))
                left -= shard.count
            if documents:
                found["tokens_per_document"] = (found["tokens"] + 1) / documents
        self._log.score(found, dataset.n_targets)

    def sample(self, model: Model) -> None:
        s, job, tokenizer = self._settings, self._job, self._job.tokenizer
        end_ids = job.template.end_ids if job.template else tokenizer.end_ids if s.stop_at_end else []

        def ends_it(token: int) -> bool:
            return bool(end_ids) and self._ranks.collect(token in end_ids)[0]  # all stop together

        how: dict[str, Any] = {"window": job.window, "pause": partial(self._pause, model), "ends_it": ends_it}
        with self._evaluating(model):
            for i in range(s.num_samples):
                how |= flags.sampling(s) | {"seed": (s.seed + i * _SEED_STRIDE) % 2**32}
                if prompt := self._question():
                    vocab = min(model.config.V, tokenizer.size)
                    new = inference.next_tokens(model, prompt, s.sample_tokens, vocab=vocab, **how)
                    self._log.sample(inference.whole_characters(tokenizer, prompt + new))
                else:
                    self._log.sample(inference.continue_text(model, tokenizer, s.prompt, s.sample_tokens, **how))

    def _question(self) -> list[int]:
        """In a run on chats, a sample answers --prompt, or else the first conversation that is held out."""
        data, template = self._job.val or self._job.train, self._job.template
        if isinstance(data, Conversations) and not self._settings.prompt:
            ids, mask = data.batch([0])
            return ids[0, : int(mask[0].int().argmax()) + 1].tolist()
        return template.prompt([Turn("user", self._settings.prompt)]) if template else []

    def save(self, model: Model, step: int) -> None:
        job = self._job
        if self._keeper and job.train:
            state = {"position": self._position(step), "data": job.train.fingerprint, "machine": job.machine}
            state |= {"validation": job.validation(job.settings), "spread": job.settings.spread, "reading": READING}
            self._log.flush()  # a resume counts on TensorBoard's files holding every step up to the checkpoint
            with self._seeded():
                if path := self._keeper.save(model, step, job.window, job.vocabulary, **state):
                    self._log.say(f"saved {path}")


def execute(asked: Namespace, ranks: Ranks, *, own_process: bool) -> tuple[Job, Model, int | None]:
    """Does a whole run. Returns the job, the model, and the step after which it was asked to stop, if it was.

    With `own_process`, the run changes the process's allocator permanently, and closes the model's store at the end.
    """
    with ExitStack() as cleanup:
        cleanup.enter_context(muted(ranks.rank > 0))
        reserved = cleanup.enter_context(checkpoints.reserve(asked.output_dir, ranks))
        job = prepare(asked, ranks)
        settings, device = job.settings, ranks.device
        ranks.configure(settings.overlap == 1, settings.zero_stage)
        cleanup.enter_context(checkpoints.claim(settings, job.step, ranks, reserved=reserved))
        cleanup.enter_context(machine.matmul_precision(machine.precision_for(device, settings.tensorcores)))
        peak = machine.peak_flops(device, settings, settings.peak_tflops) if settings.num_iterations else None
        limits = None  # measured before the model takes the memory. MPS has no true times to compare with them
        if settings.profile_steps and device.where.type != "mps":
            limits = measure_limits(device.where, getattr(torch, settings.dtype))
        had_tensorboard = job.resumed and job.resumed.state["settings"].get("tensorboard")
        log = RunLog(settings, job.config, ranks, peak, job.step if had_tensorboard else 0)
        cleanup.callback(log.close)
        log.prediction(job.memory)
        model = build_model(job.config, settings, ranks, job.stored)
        if own_process:
            cleanup.enter_context(device.cleanup(model.store.close))
            machine.reuse_freed_memory()  # only now, so that what loading needed has been given back
        log.introduce(model, job.train, job.val, job.step)
        for title, note in job.notes.items():
            log.say(f"{title:9}{note}")
        for change in changes(job.resumed.state, settings, job.machine, job.validation_changed) if job.resumed else []:
            log.say(f"{'changed':9}{change}")
        if settings.write_tensors and isinstance(job.train, Dataset) and job.step == 0:
            batch = Dataset(job.train.shards, job.train.T, job.train.V).batch(range(settings.batch_size))  # unshuffled
            llmc.export(model, batch, settings.model, job.tokenizer, Path(settings.output_dir))

        stopped_after = _Run(job, model, log, limits).train(model)
        if settings.chat and job.template:
            lengths = settings.sample_tokens, job.window
            inference.converse(model, job.template, settings.prompt, *lengths, flags.sampling(settings))

        log.peak_memory(job.memory)
    return job, model, stopped_after


def command(argv: list[str] | None) -> int:
    if argv is None:  # the process is ours
        gc.freeze()  # the garbage collector would spend a third of a second searching the objects of torch's import

    def work() -> None:
        asked = flags.parse(argv)
        if asked.export:
            export_command(asked)
        elif asked.plan:
            plan.explain(asked)
        else:
            with dist.join(asked.device, asked.timeout) as ranks:
                execute(asked, ranks, own_process=True)
        if asked.inference_only or not asked.output_dir:
            console.require_printed()

    with console.safe_printing(own_process=argv is None):
        return exit_status(work)
