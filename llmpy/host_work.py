"""Work on the host that all ranks wait for, such as a download or a save."""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from dist import Ranks, UserError

_T = TypeVar("_T")


def on_every_rank(ranks: Ranks, work: Callable[..., _T], *args: object) -> _T:
    """Calls work(*args) on every rank. If it fails on one rank, it fails on all.

    Meanwhile the ranks report to each other every second. So slow work never reaches the timeout, but a dead rank does.
    """
    if ranks.world == 1:
        return work(*args)
    outcome: futures.Future[_T] = futures.Future()

    def attempt() -> None:
        try:
            outcome.set_result(work(*args))
        except BaseException as error:  # not only Exception: a library's panic must not leave us waiting
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    while True:
        finished = bool(futures.wait([outcome], timeout=1).done)
        error = outcome.exception() if finished else None
        reports = ranks.collect((finished, error and (str(error) or repr(error))))
        if error:
            raise error
        for rank, (_, their_problem) in enumerate(reports):
            if their_problem:
                raise UserError(f"rank {rank}: {their_problem}")
        if all(they_finished for they_finished, _ in reports):
            return outcome.result()


def on_rank_0(ranks: Ranks, failure: str, work: Callable[..., Any], *args: object) -> Any:
    """Rank 0 does some work on files, and every rank gets its result. `failure` is a message, with {} for the cause."""

    def attempt() -> Any:
        try:
            return work(*args) if ranks.rank == 0 else None
        except OSError as error:
            raise UserError(failure.replace("{}", error.strerror or str(error))) from error

    return ranks.collect(on_every_rank(ranks, attempt))[0]
