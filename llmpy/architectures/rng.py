"""Seeds an edited step that uses random numbers, as dropout does. The shipped step uses none."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def _states(where: torch.device) -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(where)] if where.type == "cuda" else [])]
    return [state.numpy().tobytes() for state in states]


class RngUse:
    rng_was_used = False  # set at the end of the `with`


@contextmanager
def seeded(where: torch.device, *seeds: int) -> Iterator[RngUse]:
    """Inside the `with`, PyTorch's generators depend only on these seeds. Afterwards their states are restored."""
    use, seed = RngUse(), hash(seeds) % 2**63
    with torch.random.fork_rng([where] if where.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if where.type == "cuda":
            torch.cuda.manual_seed(seed)
        before = _states(where)
        yield use
        use.rng_was_used = _states(where) != before
