"""--memory_budget: of the configurations that fit and keep the global batch, the one expected to be fastest."""

import itertools
import math
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from llmpy import flops, host, offload
from llmpy.errors import UserError
from llmpy.memory import Prediction, Predictor, size

KNOBS = ["batch_size", "loss_chunk", "recompute", "zero_stage", "offload", "offload_slots"]

# A nominal machine of each kind, in FLOP/s, bytes/s and seconds. They only have to put candidates in the right order.
_GPU = {"flops": 400e12, "memory": 2e12, "network": 100e9, "cpu": 20e9, "disk": 1e9, "call": 10e-6}
_CPU = {"flops": 130e9, "memory": 10e9, "network": 1e9, "cpu": 10e9, "disk": 1e9, "call": 20e-6}


@dataclass
class Candidate:
    flags: dict[str, Any]
    prediction: Prediction
    seconds: float  # for a step on the nominal machine


def _seconds(args: Namespace, predict: Predictor, prediction: Prediction) -> float:
    config, world, machine = predict.config, predict.world, _GPU if predict.device.cuda else _CPU
    L, C, T, e = config.L, config.C, args.sequence_length, 4 if args.dtype == "float32" else 2
    block, outer = predict.layouts(args)
    tokens, N = args.total_batch_size // world, args.batch_size * T
    micro_steps, chunks = tokens // N, math.ceil(N / (args.loss_chunk or N))
    arithmetic = tokens * (flops.per_token(config, T) + (args.recompute == 3) * L * (24 * C * C + 2 * C * T))
    traffic = micro_steps * (L * block.size + chunks * outer.size) * (2 * e + 8)  # weights twice, gradient in and out
    traffic += tokens * L * C * e * [0, 8, 12, 30][args.recompute] + 28 * (L * block.shard_size + outer.shard_size)
    seconds = arithmetic / machine["flops"] + traffic / machine["memory"]
    calls = micro_steps * (30 * L + 5 * chunks) * machine["call"]
    seconds = max(seconds, calls) if predict.device.cuda else seconds + calls  # a GPU computes while the host calls
    seconds += args.zero_stage * (L * block.size + outer.size) * e / machine["network"]  # not hidden, as reducing is
    return seconds + (sum(prediction.moved) / machine[args.offload] if args.offload != "none" else 0)


def candidates(args: Namespace, predict: Predictor) -> list[Candidate]:
    """Those that fit, fastest first. What the user set is left alone."""
    rows = args.total_batch_size // (args.sequence_length * predict.world)
    options: dict[str, Any] = {
        "batch_size": [B for B in range(min(rows, 1024), 0, -1) if rows % B == 0],
        "loss_chunk": [args.loss_chunk // n for n in (1, 4, 16)],
        "recompute": [0, 1, 2, 3],
        "zero_stage": [0, 1] if predict.world > 1 else [0],
        "offload": ["none", "cpu", "disk"] if predict.device.cuda else ["none", "disk"],
        "offload_slots": [2],
    }
    if predict.device.where.type == "mps":
        options["offload"] = ["none"]
    options |= {name: [getattr(args, name)] for name in KNOBS if name in args.given}
    fitting, smallest = [], None
    for values in itertools.product(*options.values()):
        trial = Namespace(**vars(args) | dict(zip(options, values)))
        prediction = predict(trial)
        if smallest is None or prediction.needed < smallest[0]:
            smallest = prediction.needed, describe(vars(trial))
        here = trial.offload == "cpu" and "offload" not in args.given and not args.plan
        if prediction.needed > args.memory_budget or (here and host.share(prediction.offloaded) > host.free_memory()):
            continue
        if offload.slot_count(trial, predict.config.L) and "offload_slots" not in args.given:
            prediction = _add_slots(trial, predict, prediction)
        fitting.append(
            Candidate({k: getattr(trial, k) for k in KNOBS}, prediction, _seconds(trial, predict, prediction))
        )
    if not fitting and smallest:
        raise UserError(
            f"nothing fits in --memory_budget {size(args.memory_budget)}; the least that would is "
            f"{math.ceil(smallest[0] / 1e6)}MB, with {smallest[1]}. A shorter --sequence_length needs less"
        )
    return sorted(fitting, key=lambda candidate: (candidate.seconds, candidate.prediction.needed))


def _add_slots(trial: Namespace, predict: Predictor, prediction: Prediction) -> Prediction:
    """Spends what is left of the budget on slots, which all cost the same."""
    one_more = predict(Namespace(**vars(trial) | {"offload_slots": 3})).needed - prediction.needed
    if one_more > 0:
        trial.offload_slots = min(2 + (trial.memory_budget - prediction.needed) // (one_more + 1), predict.config.L)
    return predict(trial)


def describe(flags: dict[str, Any]) -> str:
    return " ".join(f"--{name} {flags[name]}" for name in KNOBS[: 5 if flags["offload"] == "none" else 6])


def fit(args: Namespace, predict: Predictor) -> list[Candidate]:
    """If there is a budget, sets the flags to the best candidate's."""
    ranked = candidates(args, predict) if args.memory_budget else []
    if ranked:
        vars(args).update(ranked[0].flags)
    return ranked
