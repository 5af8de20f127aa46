"""For dev.gradcheck: holds one call of a backward kernel to the call of its forward.

Nothing here knows any kernel's arguments. They are told apart by their values: what the forward took or returned, a
weight's gradient to add to, or else a gradient that arrives.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dev.probe import as_tuple, copied

TOLERANCE = 1e-6  # of a gradient's norm. Right ones are off by 1e-8 or less, and a slip of 1% by 1e-4 or more
_NUDGES = (1e-5, 1e-7, 1e-3, 1e-9)  # a smaller one steps over fewer kinks, such as ReLU's; a larger one drowns rounding


@dataclass
class Miss:
    error: float  # as a share of the gradient's norm
    rough: bool = False  # the differences disagree among themselves, so it is the forward that is at fault

    def __str__(self) -> str:
        return f"off by {100 * self.error:.3g}%"


def miss(total: Callable[[Tensor], float], x: Tensor, claims: list[Tensor], terms: float) -> Miss | None:
    """Whether none of `claims` is the gradient of total(x), along a random direction. `terms` sizes its sum."""
    direction = torch.randn(x.shape, dtype=x.dtype)
    promised = [((claim * direction).sum().item(), claim.norm().item()) for claim in claims]
    slopes = []
    for nudge in _NUDGES:
        slopes.append(slope := (total(x + nudge * direction) - total(x - nudge * direction)) / (2 * nudge))
        rounding = 1e-16 * terms / max(nudge, 1e-7)
        if any(abs(slope - theirs) <= TOLERANCE * length + rounding for theirs, length in promised):
            return None
    errors = [abs(slopes[0] - theirs) / max(length, abs(slopes[0]), 1e-300) for theirs, length in promised]
    scatter = min(abs(slopes[0] - slope) for slope in slopes[1:])
    rough = scatter > 0.1 * min(abs(slopes[0] - theirs) for theirs, _ in promised)
    return Miss(min(errors), rough) if math.isfinite(sum(errors)) else Miss(math.inf)


@dataclass
class Call:
    name: str
    function: Callable[..., Any]
    arguments: dict[str, Any]  # as they were before the call
    positional: int  # how many of them were given without their names
    weights: dict[str, str]  # for those that are a weight, its name in the shape table
    gradients: dict[str, str]  # and for those that are a weight's gradient
    results: tuple[Any, ...] = ()
    dice: Tensor = field(default_factory=torch.get_rng_state)  # so that it draws the same random numbers again

    def again(self, **changes: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Its results, and its arguments afterwards. It works on copies, as it may overwrite them."""
        given = {key: copied(x) for key, x in (self.arguments | changes).items()}
        named = dict(list(given.items())[self.positional :])
        with torch.random.fork_rng([]):
            torch.set_rng_state(self.dice)
            return as_tuple(self.function(*list(given.values())[: self.positional], **named)), given


def _floats(values: dict[str, Any]) -> dict[str, Tensor]:
    return {key: x for key, x in values.items() if isinstance(x, Tensor) and x.is_floating_point()}


def _arriving(backward: Call) -> dict[str, Tensor]:
    """The gradients of the forward's results: dout, and any other whose name begins with d."""
    first, floats = next(iter(backward.arguments), ""), _floats(backward.arguments)
    return {key: x for key, x in floats.items() if (key == first or key[0] == "d") and key not in backward.gradients}


def belongs_to(backward: Call, forward: Call) -> bool:
    """Whether all else that it was given is what this forward took or returned."""
    known = [x for x in (*forward.arguments.values(), *forward.results) if isinstance(x, Tensor)]
    for key, x in backward.arguments.items():
        if not isinstance(x, Tensor):
            if isinstance(x, int | float) and forward.arguments.get(key, x) != x:
                return False
        elif key not in backward.gradients and key not in _arriving(backward) and not any(map(x.equal, known)):
            return False
    return len(_outputs_for(_arriving(backward), forward.results)) == len(_arriving(backward)) > 0


def _outputs_for(arriving: dict[str, Tensor], results: tuple[Any, ...]) -> dict[str, int]:
    """In order, and by shape."""
    found: dict[str, int] = {}
    for key, gradient in arriving.items():
        fitting = [i for i, x in enumerate(results) if isinstance(x, Tensor) and x.shape == gradient.shape]
        if free := [i for i in fitting if i not in found.values()]:
            found[key] = free[0]
    return found


def check_pair(forward: Call, backward: Call) -> Iterator[tuple[str, Miss]]:
    """What the backward gets wrong. A weight's gradient starts from random numbers, which it must add to."""
    arriving = {key: torch.randn_like(x) for key, x in _arriving(backward).items()}
    outputs = _outputs_for(arriving, forward.results)
    before = {key: torch.randn_like(backward.arguments[key]) for key in backward.gradients}
    results, after = backward.again(**arriving, **before)
    terms = sum((forward.results[i] * arriving[key]).abs().sum().item() for key, i in outputs.items())

    def total(key: str, x: Tensor) -> float:
        found, _ = forward.again(**{key: x})
        return sum((found[i] * arriving[name]).sum().item() for name, i in outputs.items())

    inputs = _floats(forward.arguments)
    for result in _floats(dict(zip(map(str, range(len(results))), results))).values():
        fitting = [key for key, x in inputs.items() if x.shape == result.shape and key not in forward.weights]
        misses = [miss(partial(total, key), inputs[key], [result], terms) for key in fitting]
        if misses and all(misses):
            yield f"the gradient of {' or '.join(fitting)}", min(filter(None, misses), key=lambda found: found.error)
    for dkey, weight in backward.gradients.items():
        for key in [key for key, name in forward.weights.items() if name == weight]:
            size = terms + before[dkey].abs().sum().item() * 1e-7
            added = _padded(after[dkey] - before[dkey], inputs[key])
            if found := miss(partial(total, key), inputs[key], [added], size):
                yield f"what it adds to {dkey}", found


def _padded(gradient: Tensor, like: Tensor) -> Tensor:
    """The forward may have been given the first rows alone."""
    return gradient[: len(like)] if gradient.dim() else gradient


def check_classifier(call: Call) -> Iterator[tuple[str, Miss]]:
    """It is its own backward: it leaves the gradient of the summed loss in its first argument."""
    key, logits = next(iter(call.arguments.items()))
    (losses, *_), after = call.again()
    total = lambda x: call.again(**{key: x})[0][0].sum().item()  # noqa: E731
    if found := miss(total, logits, [after[key]], losses.abs().sum().item()):
        yield f"the gradient that it leaves in {key}", found


def guess_calls(op: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> tuple[Call, Call]:
    """For a pair that the block does not call yet, from the names in kernels.py's notation. Raises if it cannot."""
    sizes = {"B": 2, "T": 5, "NH": 2, "C": 24, "N": 10}
    arguments: dict[str, Any] = {}
    for key, parameter in inspect.signature(forward).parameters.items():
        if parameter.default is not parameter.empty or key in sizes:
            arguments[key] = sizes.get(key, parameter.default)
        elif "None" in str(parameter.annotation):
            arguments[key] = None
        else:
            arguments[key] = torch.randn((24,) if key in ("w", "b") else (10, 24), dtype=torch.float64)
    first = Call(f"{op}_forward", forward, arguments, 0, {key: key for key in ("w", "b") if key in arguments}, {})
    first.results, _ = first.again()
    inputs = _floats(arguments).values()
    extras = [x for x in first.results[1:] if not any(map(x.equal, inputs))]
    second = Call(f"{op}_backward", backward, {}, 0, {}, {})
    for i, (key, parameter) in enumerate(inspect.signature(backward).parameters.items()):
        if i == 0 or key == "out":
            second.arguments[key] = first.results[0]
        elif key in arguments or key in sizes:
            second.arguments[key] = (sizes | arguments)[key]
        elif key in ("dw", "db"):
            second.arguments[key], second.gradients[key] = torch.zeros(24, dtype=torch.float64), key[1:]
        else:
            second.arguments[key] = None if "None" in str(parameter.annotation) else extras.pop(0)
    return first, second
