"""Warnings, and printing that cannot end a run: a terminal may close or lack a character, or a disk may fill up."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TextIO

from dist import UserError

_muted = ContextVar("muted", default=False)


def warn(text: str, every_rank: bool = False) -> None:
    """The one way to warn. All ranks but 0 are muted, so give `every_rank` for a problem that one rank may have."""
    if every_rank or not _muted.get():
        print(f"warning: {text}", file=sys.stderr, flush=True)


@contextmanager
def muted(condition: bool) -> Iterator[None]:
    before = _muted.set(_muted.get() or condition)
    try:
        yield
    finally:
        _muted.reset(before)


def first_of(files: list[Path]) -> str:
    return f"{files[0]} and {len(files) - 1} more" if len(files) > 1 else str(files[0])


def encodable(text: str, stream: TextIO | None) -> str:
    """The text, with a ? for each character that the stream's encoding does not have."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)


def printable(text: str) -> str:
    """A model's text, without the control characters that a terminal would take as commands."""
    return "".join(c if c >= " " or c in "\n\t" else "\ufffd" for c in text)


class _SafeStream:
    """A stream that records an error instead of raising it. `stream` is None if it was closed from the start."""

    def __init__(self, stream: TextIO | None) -> None:
        self.stream = stream
        self.failure: OSError | None = None

    def _attempt(self, method: str, *arguments: str) -> None:
        try:
            if self.stream is not None:
                getattr(self.stream, method)(*arguments)
        except OSError as error:
            self.failure = error

    def write(self, text: str) -> int:
        try:
            self._attempt("write", text)
        except UnicodeEncodeError:
            self._attempt("write", encodable(text, self.stream))
        return len(text)

    def flush(self) -> None:
        self._attempt("flush")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def safe_printing(own_process: bool) -> Iterator[None]:
    """Inside the `with`, no print raises an error: not ours, a progress bar's, or a reader's print in a kernel."""
    streams = _SafeStream(sys.stdout), _SafeStream(sys.stderr)
    sys.stdout, sys.stderr = streams
    try:
        yield
    finally:
        sys.stdout, sys.stderr = (wrapper.stream for wrapper in streams)
        for wrapper in streams:
            wrapper.flush()
            if wrapper.failure and own_process:  # or Python would try again as it exits, and change the status to 120
                with suppress(OSError), open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), wrapper.fileno())


def stdout_pipe_is_closed() -> bool:
    """Whether stdout is a pipe that has been closed. Like any command, a run takes that as a request to stop."""
    return isinstance(getattr(sys.stdout, "failure", None), BrokenPipeError)


def require_printed() -> None:
    """For a command whose only result is what it prints."""
    sys.stdout.flush()
    if (failure := getattr(sys.stdout, "failure", None)) and not stdout_pipe_is_closed():
        raise UserError(f"cannot print the result: {failure.strerror}; send the output somewhere else")
