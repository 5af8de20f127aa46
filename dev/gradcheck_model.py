"""For dev.gradcheck: takes a step at each of a few shapes, checks it, and works out which function is at fault."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

import train_gpt2
from dev.gradcheck_ops import Call, Miss, belongs_to, check_classifier, check_pair, guess_calls, miss
from dist import Device, UserError
from kernels import Kernels
from llmpy import _edits
from llmpy._edits import functions_of, op_of
from llmpy._probe import Probe, argument_names, as_tuple, copied, watched
from train_gpt2 import Config

# A model, B, T and the loss chunk. Odd sizes find a slip in an index, and long ones a window or a second tile.
SHAPES = [
    (Config(L=2, NH=3, C=24, V=37), 3, 7, 5),
    (Config(L=2, NH=4, C=32, V=11), 1, 1, 0),
    (Config(L=2, NH=4, C=64, V=131), 2, 131, 100),
    (Config(L=1, NH=2, C=16, V=19), 1, 1024, 512),
]
_ROUGH = "is too rough for differences; keep it in float64 when it is given that, with _wide in place of .float()"


@dataclass
class _Findings:
    """Of one shape."""

    calls: list[Call] = field(default_factory=list)
    faults: dict[str, tuple[str, Miss]] = field(default_factory=dict)  # of kernels, each by itself
    alone: set[str] = field(default_factory=set)  # the kernels that could be checked so
    weights: dict[tuple[int, str], Miss] = field(default_factory=dict)  # whose gradient is wrong
    in_blocks: set[str] = field(default_factory=set)  # the names in a block's table
    unused: list[str] = field(default_factory=list)


def first_fault() -> str | None:
    """Prints what it checks. Returns a sentence that begins with the name of the function at fault, if there is one."""
    torch.manual_seed(0)
    edits, checked = _edits.find(SHAPES[0][0]), set[str]()
    print(f"edited: {', '.join(edits.parts) or 'nothing'}")
    for config, B, T, loss_chunk in SHAPES:
        shape = f"B={B}, T={T}, C={config.C}, NH={config.NH}"
        try:
            probe = Probe(config, Kernels(), Device(torch.device("cpu")), torch.float64, B, T, loss_chunk)
            found = _Findings(_record(probe), in_blocks={*probe.model.store.layouts[0].shapes})
        except (AssertionError, UserError) as error:
            if (config, B, T, loss_chunk) == SHAPES[-1] and not checked:
                raise
            print(f"\n{shape}: passed over, as the model refuses it ({error!r})")
            continue
        print(f"\n{shape}")
        _check_kernels(found)
        _check_weights(probe, found)
        right = sorted(found.alone - set(found.faults))
        print(f"  right by themselves: {', '.join(right) or 'none'}")
        for name, (what, how) in found.faults.items():
            print(f"  {name}: {what} is {how}")
        names = list(dict.fromkeys(name for _, name in found.weights))
        verdict = f"wrong for {', '.join(names)}" if names else "right for every weight"
        print(f"  the whole model: {verdict}", flush=True)
        if found.weights:
            return f"{_blame(found, edits.parts, probe.model.config.L)}, at {shape}"
        if found.faults:
            print("  so the block makes up for that")
        if found.unused:
            print(f"  warning: {', '.join(found.unused)} makes no difference to the loss, and will not learn")
        if T > 1 and _sees_the_future(probe):
            print("  warning: a token's loss depends on later tokens, so the model can cheat")
        for level in (1, 2, 3) if T < 1000 else (3,):
            if spoilt := probe.spoilt_by(level):
                return f"restore_activations does not repeat the forward pass: --recompute {level} changes d{spoilt}"
        checked |= {call.name for call in found.calls}
    return _check_uncalled({name for name in functions_of(Kernels()) if name not in {*checked, *_edits.STOCK_KERNELS}})


def _record(probe: Probe) -> list[Call]:
    store, calls = probe.model.store, []
    chunks = [store.fetch(l, "backward") for l in range(len(store.layouts))]
    weights = {x.data_ptr(): name for chunk in chunks for name, x in vars(chunk.w).items()}
    gradients = {x.data_ptr(): name for chunk in chunks for name, x in vars(chunk.dw).items()}

    def watch(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(argument_names(function, len(args)), args)) | kwargs
        at = {key: x.data_ptr() for key, x in given.items() if isinstance(x, Tensor)}
        call = Call(name, function, {key: copied(x) for key, x in given.items()}, len(args), {}, {})
        call.weights = {key: weights[address] for key, address in at.items() if address in weights}
        call.gradients = {key: gradients[address] for key, address in at.items() if address in gradients}
        result = function(*args, **kwargs)
        call.results = tuple(map(copied, as_tuple(result)))
        calls.append(call)
        return result

    probe.forward_backward(k=watched(probe.model.k, watch))
    return calls


def _check_kernels(found: _Findings) -> None:
    waiting: list[Call] = []
    for call in found.calls:
        misses = None
        if call.name == "classifier":
            misses = check_classifier(call)
        elif call.name.endswith("_forward"):
            waiting.append(call)
        elif call.name.endswith("_backward"):
            for i in reversed(range(len(waiting))):
                if op_of(waiting[i].name) == op_of(call.name) and belongs_to(call, waiting[i]):
                    misses = check_pair(waiting.pop(i), call)
                    break
        if misses and call.name not in found.faults:
            found.alone.add(call.name)
            if fault := next(misses, None):
                found.faults[call.name] = fault


def _check_weights(probe: Probe, found: _Findings) -> None:
    """The gradient is taken twice over, so that one which is overwritten, and not added to, comes out at half."""
    store, gradient = probe.model.store, probe.gradient(times=2)

    def loss(weight: Tensor, values: Tensor) -> float:
        before = weight.clone()
        weight.copy_(values)
        with probe.same_random_numbers():
            total = train_gpt2.token_losses(probe.model, probe.batch).sum().item()
        weight.copy_(before)
        return total

    with probe.same_random_numbers():
        terms = train_gpt2.token_losses(probe.model, probe.batch).abs().sum().item()
    for (l, name), claim in gradient.items():
        weight = getattr(store.fetch(l, "forward").w, name)
        if wrong := miss(partial(loss, weight), weight.clone(), [claim / 2], 10 * terms):
            found.weights[l, name] = wrong
    if probe.batch.shape[1] > 2:
        moving = {name for (_, name), claim in gradient.items() if claim.any()}
        found.unused = list({name: None for _, name in gradient if name not in moving})


def _blame(found: _Findings, edited: dict[str, str], L: int) -> str:
    """A kernel that is wrong by itself; or else one that could not be checked so; or else the lines that call them."""
    for name, (what, how) in found.faults.items():
        forward = name.replace("_backward", "_forward")
        if how.rough:
            return f"{forward} {_ROUGH}"
        if name in edited or forward in edited:
            return f"{name} does not match its forward: {what} is {how}"

    if all(how.rough for how in found.weights.values()):
        return f"{next((name for name in edited if 'backward' not in name), 'block_forward')} {_ROUGH}"

    l, weight = _first_wrong(found, L)
    symptom = f"the gradient of {weight} is {found.weights[l, weight]}"
    for call in found.calls:
        same_op = [other for other in found.calls if op_of(other.name) == op_of(call.name)]
        its_own = {name for other in same_op for name in other.weights.values()}
        sums_anothers = weight in call.gradients.values() and weight not in its_own  # as gelu_backward does for fcb
        unchecked = call.name.endswith("_backward") and call.name not in found.alone
        if call.name in edited and (sums_anothers or (unchecked and "block_backward" not in edited)):
            return f"{call.name} is wrong: {symptom}"
    outside = "chunked_loss" if "chunked_loss" in edited else "backward"
    block_edited = any(name.startswith("block_") for name in edited) or not {"forward", "backward"} & {*edited}
    caller = "block_backward" if l < L and block_edited else outside
    return f"{caller} does not mirror the forward pass: {symptom}"


def _first_wrong(found: _Findings, L: int) -> tuple[int, str]:
    """In the order of the backward pass. A fault spoils all that comes after it, so it lies near this weight."""
    order = [name for call in found.calls for name in call.gradients.values()]
    order = [*(name for name in order if name != "wte"), "wte"]  # which the head begins, and the encoder finishes
    before_the_blocks = list(takewhile(lambda name: name not in found.in_blocks, order))

    def position(key: tuple[int, str]) -> tuple[int, int]:
        l, name = key
        stage = L - l if l < L else 0 if name in before_the_blocks else L + 1
        return stage, order.index(name) if name in order else -1

    return min(found.weights, key=position)


def _sees_the_future(probe: Probe) -> bool:
    other, half = probe.batch.clone(), probe.batch.shape[1] // 2
    other[:, half + 1 :] = (other[:, half + 1 :] + 1) % probe.model.config.V
    losses = []
    for batch in probe.batch, other:
        with probe.same_random_numbers():
            losses.append(train_gpt2.token_losses(probe.model, batch)[:, :half])
    return not torch.allclose(losses[0], losses[1], rtol=1e-9, atol=1e-9)


def _check_uncalled(names: set[str]) -> str | None:
    """New kernels that the block does not call yet."""
    k = Kernels()
    for op in sorted({op_of(name) for name in names if name.endswith("_backward")}):
        try:
            forward, backward = guess_calls(op, getattr(k, f"{op}_forward"), getattr(k, f"{op}_backward"))
            fault = next(check_pair(forward, backward), None)
        except Exception as error:  # the guess at its arguments may be what is wrong
            print(f"\nwarning: {op} is NOT checked: the step does not call it, and guessed arguments gave {error!r}")
            continue
        if fault:
            return f"{backward.name} does not match its forward: {fault[0]} is {fault[1]}, on guessed arguments"
        print(f"\n{backward.name} is right by itself, but the step does not call it")
    return None
