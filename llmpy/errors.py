"""Turns failures that are not our bugs into messages that name the cause and the fix."""

import errno
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from dist import UserError

_LESS_MEMORY = (
    "lower --batch_size (and keep --total_batch_size), raise --recompute, lower --loss_chunk, use --zero_stage 1 on "
    "several ranks, or --offload; or let --memory_budget choose. --plan 1 shows what each would save"
)


@contextmanager
def explained() -> Iterator[None]:
    """Inside the `with`, a failure of NCCL, gloo or the GPU's driver becomes a UserError."""
    try:
        yield
    except RuntimeError as error:
        text, reason = str(error).lower(), str(error).split("\n")[0]
        if "nvidia driver" in text:
            fix = "install a build that suits the driver (nvidia-smi shows its newest CUDA), or use --device cpu"
            raise UserError(f"PyTorch {torch.__version__} cannot use the GPU; {fix}. ({reason})") from error
        from_gloo = "gloo" in text or "pair closure" in text  # gloo's errors have no class of their own
        if not isinstance(error, torch.distributed.DistError) and not from_gloo:
            raise
        if "nccl" in text:  # the cause is on the last line
            raise UserError(f"NCCL failed; NCCL_DEBUG=INFO in the environment tells more.\n{error}") from error
        raise UserError(
            "lost contact with another rank: it has stopped, or was silent for longer than --timeout. "
            f"Its own output says why; then start the job again. ({reason})"
        ) from error


def exit_status(work: Callable[[], None]) -> int:
    """Runs `work`. Returns 0, or prints the failure and returns another exit status."""
    try:
        with explained():
            work()
        return 0
    except UserError as error:
        message = str(error)
    except OSError as error:
        if error.errno not in (errno.ENAMETOOLONG, errno.EACCES, errno.ELOOP):
            raise
        message = f"cannot use {error.filename}: {error.strerror}; give another path"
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


def require_finite(value: float, what: str, step: int) -> float:
    if not math.isfinite(value):
        cause = f"after step {step} is not finite: the run has blown up" if step else "of this model is not finite"
        fix = "lower --learning_rate" if step else "use weights from before it blew up"
        raise UserError(f"{what} {cause}; {fix}, or use --dtype float32")
    return value
