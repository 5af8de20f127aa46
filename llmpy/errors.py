"""The one exception that ends a run with a message instead of a traceback."""

import sys
from collections.abc import Callable

import torch

_LESS_MEMORY = (
    "lower --batch_size (and keep --total_batch_size), raise --recompute, lower --loss_chunk, use --zero_stage 1 on "
    "several ranks, or --offload; or let --memory_budget choose. --plan 1 shows what each would save"
)


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


def exit_status(work: Callable[[], None]) -> int:
    """Runs work, and puts the failures that are not our bugs into words."""
    try:
        work()
        return 0
    except UserError as error:
        message = str(error)
    except (MemoryError, RuntimeError) as error:
        reason = str(error).split("\n")[0]
        memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (memory or "can't allocate memory" in reason or "out of memory" in reason):
            raise
        message = f"out of memory; {_LESS_MEMORY}. ({reason})"
    except KeyboardInterrupt:
        return 130
    print(f"error: {message}", file=sys.stderr)
    return 1
