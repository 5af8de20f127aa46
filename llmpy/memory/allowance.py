"""The allowance: the memory that a rank holds beyond the tensors of a step, in round figures on the safe side.

The CPU's figures are from docs/18-memory.md. CUDA's have not been measured.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from llmpy.architectures import key_value_heads
from llmpy.flags import Settings
from llmpy.inference import HellaSwag
from train_gpt2 import Config


@dataclass(frozen=True)
class Examples:
    """The size of the --hellaswag examples. The defaults are for a file that has not been read."""

    longest: float = math.inf  # the longest row, in tokens
    nbytes: int = int(0.1e9)

    @staticmethod
    def of(hellaswag: HellaSwag | None) -> "Examples":
        if not hellaswag:
            return Examples()
        rows = [ids for ids, _ in hellaswag.rows]
        return Examples(max(map(len, rows)) - 1, sum(ids.nbytes + 1000 for ids in rows))  # 1000 for each row's objects


def hellaswag_tokens(settings: Settings, config: Config) -> int:
    """The most tokens in one HellaSwag batch: a micro-batch's, or one full context if that is more."""
    return max(settings.batch_size * settings.sequence_length, config.maxT)


def other_passes(settings: Settings, config: Config, examples: Examples) -> Iterator[tuple[int, int, int, int]]:
    """HellaSwag and a sample may have longer rows than a step. For each: B, T, rows of logits, and values cached."""
    if settings.hellaswag:
        T = int(min(examples.longest, config.maxT))
        B = min(settings.batch_size, math.ceil(hellaswag_tokens(settings, config) / T))
        yield B, T, min(settings.loss_chunk or B * T, B * T), 0
    if settings.sample_every or settings.chat:
        prompt = len(settings.prompt.encode(errors="replace")) + settings.sequence_length * settings.chats
        T = config.maxT if settings.chat else min(prompt + settings.sample_tokens, config.maxT)
        yield 1, T, 1, 2 * config.L * T * key_value_heads(config) * config.C // config.NH


def gpu_allowance(tensors: int, world: int) -> int:
    """The context and library workspaces, NCCL's buffers, and the allocator's rounding."""
    return int(1.0e9 + 0.5e9 * (world > 1) + 0.05 * tensors)


def cpu_allowance(tensors: int, logits: int, outer_size: int) -> int:
    """Python and PyTorch, heap fragmentation, and one chunk that is being loaded or saved.

    The logits count twice: once a small tensor has taken part of their freed buffer, the next logits do not fit there.
    """
    return int(0.7e9 + 0.15 * tensors + logits + 4 * outer_size)


def flags_allowance(settings: Settings, L: int, world: int, examples: Examples, traced: bool) -> int:
    """What some flags add in host memory. Tracing, profiling and compiling each load PyTorch's compiler."""
    total = examples.nbytes if settings.hellaswag else 0
    if window := settings.profile_steps:
        micro_steps = (min(window[-1], settings.num_iterations) - window[0] + 1) * settings.micro_steps(world)
        total += int(1e6 * micro_steps * (L + 1))  # the trace
    return total + int(0.3e9 if settings.compile else 0.2e9 if traced or window else 0)
