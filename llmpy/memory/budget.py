"""--memory_budget: among the settings that fit and keep the global batch, those that should be fastest."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

from dist import UserError
from llmpy import machine
from llmpy.flags import Settings
from llmpy.memory.predictor import MemoryPredictor, Prediction, size

KNOBS = ["batch_size", "loss_chunk", "recompute", "zero_stage", "offload", "offload_slots"]

# A nominal machine of each kind, in FLOP/s, bytes/s and seconds. They only have to put candidates in the right order.
_GPU = {"flops": 400e12, "memory": 2e12, "network": 100e9, "cpu": 20e9, "disk": 1e9, "call": 10e-6}
_CPU = {"flops": 130e9, "memory": 10e9, "network": 1e9, "cpu": 10e9, "disk": 1e9, "call": 20e-6}


@dataclass
class Candidate:
    flags: dict[str, Any]
    prediction: Prediction
    seconds: float  # for a step on the nominal machine


def _seconds(settings: Settings, predict: MemoryPredictor, prediction: Prediction) -> float:
    config, world, rate = predict.config, predict.world, _GPU if predict.device.is_cuda else _CPU
    L, C, T, e = config.L, config.C, settings.sequence_length, 4 if settings.dtype == "float32" else 2
    block, outer = predict.layouts(settings)
    tokens, N = settings.total_batch_size // world, settings.batch_size * T
    micro_steps, chunks = tokens // N, math.ceil(N / (settings.loss_chunk or N))
    second_forward = L * (2 * block.used + 2 * C * T) if settings.recompute == 3 else 0
    arithmetic = tokens * (machine.flops_per_token(config, T) + second_forward)
    updated = len(predict.updated_blocks(settings))
    arithmetic += updated * machine.muon_flops(config, block)
    traffic = micro_steps * (L * block.size + chunks * outer.size) * (2 * e + 8)  # weights twice, gradient in and out
    traffic += tokens * L * C * e * [0, 8, 12, 30][settings.recompute]
    traffic += 28 * (updated * block.shard_size + outer.shard_size)
    seconds = arithmetic / rate["flops"] + traffic / rate["memory"]
    calls = micro_steps * (30 * L + 5 * chunks) * rate["call"]
    seconds = max(seconds, calls) if predict.device.is_cuda else seconds + calls  # a GPU computes while the host calls
    seconds += settings.zero_stage * (L * block.size + outer.size) * e / rate["network"]  # cannot be overlapped
    return seconds + (sum(prediction.moved) / rate[settings.offload] if settings.offload != "none" else 0)


def candidates(settings: Settings, predict: MemoryPredictor) -> list[Candidate]:
    """The settings that fit, fastest first. A flag that the user gave is not changed."""
    rows = settings.total_batch_size // (settings.sequence_length * predict.world)
    options: dict[str, Any] = {
        "batch_size": [B for B in range(min(rows, 1024), 0, -1) if rows % B == 0],
        "loss_chunk": [settings.loss_chunk // n for n in (1, 4, 16)],
        "recompute": [0, 1, 2, 3],
        "zero_stage": [0, 1] if predict.world > 1 else [0],
        "offload": ["none", "cpu", "disk"] if predict.device.is_cuda else ["none", "disk"],
        "offload_slots": [2],
    }
    if predict.device.where.type == "mps":
        options["offload"] = ["none"]
    options |= {name: [getattr(settings, name)] for name in KNOBS if name in settings.given}
    fitting, smallest, budget = [], None, settings.memory_budget or 0
    for values in itertools.product(*options.values()):
        trial = replace(settings, **dict(zip(options, values)))
        prediction = predict(trial)
        if smallest is None or prediction.needed < smallest[0]:
            smallest = prediction.needed, describe(vars(trial))
        here = trial.offload == "cpu" and "offload" not in settings.given and not settings.plan
        if prediction.needed > budget or (here and machine.for_the_node(prediction.offloaded) > machine.free_memory()):
            continue
        if trial.offload != "none" and "offload_slots" not in settings.given:
            trial = _with_more_slots(trial, predict, budget)
            prediction = predict(trial)
        fitting.append(
            Candidate({k: getattr(trial, k) for k in KNOBS}, prediction, _seconds(trial, predict, prediction))
        )
    if not fitting and smallest:
        raise UserError(
            f"nothing fits in --memory_budget {size(budget)}; the least that would is "
            f"{math.ceil(smallest[0] / 1e6)}MB, with {smallest[1]}. A shorter --sequence_length needs less"
        )
    return sorted(fitting, key=lambda candidate: (candidate.seconds, candidate.prediction.needed))


def _with_more_slots(trial: Settings, predict: MemoryPredictor, budget: int) -> Settings:
    """Spends what is left of the budget on slots, which all cost the same."""
    needed = predict(trial).needed
    one_more = predict(replace(trial, offload_slots=3)).needed - needed
    if one_more <= 0:
        return trial
    return replace(trial, offload_slots=min(2 + (budget - needed) // (one_more + 1), predict.config.L))


def describe(flags: dict[str, Any]) -> str:
    return " ".join(f"--{name} {flags[name]}" for name in KNOBS[: 5 if flags["offload"] == "none" else 6])


def fit(settings: Settings, predict: MemoryPredictor) -> tuple[Settings, list[Candidate]]:
    """If there is a budget, the best candidate's settings, and the ranking."""
    if not settings.memory_budget:
        return settings, []
    ranked = candidates(settings, predict)
    return replace(settings, **ranked[0].flags), ranked
