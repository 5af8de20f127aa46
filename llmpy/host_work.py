"""Work on the host that all ranks wait for, such as a download or a save."""

import contextvars
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from dist import Ranks, UserError

_T = TypeVar("_T")


def on_every_rank(ranks: Ranks, work: Callable[[], _T]) -> _T:
    """Runs the work on every rank. If it fails on one rank, it fails on all.

    Meanwhile the ranks report to each other every second. So slow work never reaches the timeout, but a dead rank does.
    """
    if ranks.world == 1:
        return work()
    outcome: futures.Future[_T] = futures.Future()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # not only Exception: a library's panic must not leave us waiting
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[attempt], daemon=True).start()
    while True:
        futures.wait([outcome], timeout=1)
        finished = outcome.done()
        error = outcome.exception() if finished else None
        problem = "" if error is None else str(error) or repr(error)
        reports = ranks.collect((finished, problem))
        if error is not None:
            raise error
        for rank, (_, their_problem) in enumerate(reports):
            if their_problem:
                raise UserError(f"rank {rank}: {their_problem}")
        if all(they_finished for they_finished, _ in reports):
            return outcome.result()


def on_rank_0(ranks: Ranks, work: Callable[[], Any], failure: str, fix: str) -> Any:
    """Rank 0 does the file work. The others wait, however long it takes, and fail if it does."""

    def attempt() -> Any:
        try:
            return work() if ranks.rank == 0 else None
        except OSError as error:
            raise UserError(f"{failure}: {error.strerror or error}; {fix}") from error

    return on_every_rank(ranks, attempt)
