"""Messages: warnings, errors that name the cause and the fix, and printing that cannot end a run."""

import io
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from dist import UserError

_LESS_MEMORY = "lower --batch_size (and keep --total_batch_size), raise --recompute, or let --memory_budget choose"


def warn(text: str, every_rank: bool = False) -> None:
    """The one way to warn. Only rank 0 speaks, so give `every_rank` for a problem that one rank may have."""
    if every_rank or not (torch.distributed.is_initialized() and torch.distributed.get_rank() > 0):
        print(f"warning: {text}", file=sys.stderr, flush=True)


def first_of(files: list[Path]) -> str:
    return f"{files[0]} and {len(files) - 1} more" if len(files) > 1 else str(files[0])


def printable(text: str) -> str:
    """A model's text, without the control characters that a terminal would take as commands."""
    return "".join(c if c >= " " or c in "\n\t" else "\ufffd" for c in text)


class _SafeStream:
    """Sends each text at once, and records an error instead of raising it. A terminal may close, or a disk fill up."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream or io.StringIO()  # it is None if it was closed from the start
        self.failure: OSError | None = None

    def write(self, text: str) -> None:
        try:
            encoding = self.stream.encoding or "utf-8"
            print(text.encode(encoding, "replace").decode(encoding), end="", file=self.stream, flush=True)
        except OSError as error:
            self.failure = error
            with suppress(OSError):  # otherwise every later flush would fail too
                os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def safe_printing() -> Iterator[None]:
    """Inside the `with`, no print raises an error: not ours, a progress bar's, or a reader's print in a kernel."""
    before, sys.stdout, sys.stderr = (sys.stdout, sys.stderr), _SafeStream(sys.stdout), _SafeStream(sys.stderr)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = before


def stdout_pipe_is_closed() -> bool:
    """Whether stdout is a pipe that has been closed. Like any command, a run takes that as a request to stop."""
    return isinstance(getattr(sys.stdout, "failure", None), BrokenPipeError)


def require_printed() -> None:
    """For a command whose only result is what it prints."""
    if (failure := getattr(sys.stdout, "failure", None)) and not stdout_pipe_is_closed():
        raise UserError(f"cannot print the result: {failure.strerror}; send the output somewhere else")


@contextmanager
def explained() -> Iterator[None]:
    """Inside the `with`, a failure of a path, of NCCL or gloo, or of the GPU's driver becomes a UserError."""
    try:
        yield
    except OSError as error:
        if not error.filename:
            raise
        raise UserError(f"cannot use {error.filename}: {error.strerror}; give another path") from error
    except RuntimeError as error:
        text, reason = str(error).lower(), str(error).split("\n")[0]
        if "nvidia driver" in text:
            fix = "install a build that suits the driver (nvidia-smi shows its newest CUDA), or use --device cpu"
            raise UserError(f"PyTorch {torch.__version__} cannot use the GPU; {fix}. ({reason})") from error
        if not (isinstance(error, torch.distributed.DistError) or "gloo" in text or "pair closure" in text):
            raise
        if "nccl" in text:  # the cause is on the last line
            raise UserError(f"NCCL failed; NCCL_DEBUG=INFO in the environment tells more.\n{error}") from error
        cause = "it has stopped, or was silent for longer than --timeout. Its own output says why"
        raise UserError(f"lost contact with another rank: {cause}; then start the job again. ({reason})") from error


@contextmanager
def exiting() -> Iterator[None]:
    """Inside the `with`, a problem that the user can fix ends the program with a message, and with no traceback."""
    try:
        yield
    except (UserError, MemoryError, RuntimeError) as error:
        message, reason = str(error), str(error).split("\n")[0]
        if isinstance(error, MemoryError) or "can't allocate memory" in reason or "out of memory" in reason:
            message = f"out of memory; {_LESS_MEMORY}. --plan 1 shows what takes the memory. ({reason})"
        elif not isinstance(error, UserError):
            raise
        print(f"error: {message}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def require_finite(value: float, what: str, step: int) -> float:
    if not math.isfinite(value):
        cause = f"after step {step} is not finite: the run has blown up" if step else "of this model is not finite"
        fix = "lower --learning_rate" if step else "use weights from before it blew up"
        raise UserError(f"{what} {cause}; {fix}, or use --dtype float32")
    return value
