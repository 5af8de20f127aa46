"""For dev.gradcheck: takes a step at each of a few shapes, checks it, and works out which function is at fault."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

import train_gpt2
from dev.gradcheck_cases import GPT2_FIELDS, Refused, added_fields, cases
from dev.gradcheck_ops import Call, Miss, belongs_to, check_classifier, check_pair, guess_calls, miss
from dev.probe import Probe, argument_names, as_tuple, copied, watched
from kernels import Kernels
from llmpy.architectures import family, find_edits, functions_of, llama, op_of
from llmpy.architectures.loading import check_definitions
from llmpy.twins.cases import OPS

_ROUGH = "is too rough for differences; keep it in float64 when it is given that, with _wide in place of .float()"


@dataclass
class _Findings:
    """Of one shape."""

    calls: list[Call] = field(default_factory=list)
    faults: dict[str, tuple[str, Miss]] = field(default_factory=dict)  # of kernels, each by itself
    alone: set[str] = field(default_factory=set)  # the kernels that could be checked so
    weights: dict[tuple[int, str], Miss] = field(default_factory=dict)  # whose gradient is wrong
    in_blocks: set[str] = field(default_factory=set)  # the names in a block's table
    warnings: list[str] = field(default_factory=list)


def first_fault(own: list[int] | None = None, **flags: str | None) -> str | None:
    """Prints what it checks. Returns a sentence that begins with the name of the function at fault, if there is one.

    `own` is the L, NH, C and T of a shape to check in place of ours. `flags` are the trainer's.
    """
    torch.manual_seed(0)
    edited, checked, told, tried = None, set[str](), set[str](), dict[str, set[str]]()
    for build, special, large in cases(own, flags):
        try:
            probe = build()
            config, (B, T) = probe.model.config, probe.batch[:, 1:].shape
            if edited is None:
                check_definitions(config)
                edited = find_edits(config).parts
                print(f"edited: {', '.join(edited) or 'nothing'}")
                edited = edited | dict.fromkeys(_new_kernels(probe), "new")
            shape = f"L={config.L}, NH={config.NH}, C={config.C}, B={B}, T={T}"
            shape += "".join(
                f", {x.name}={getattr(config, x.name)!r}" for x in fields(config) if x.name not in GPT2_FIELDS
            )
            shape += f", {special}" if special else ""
            print(f"\n{shape}", flush=True)
            calls = _record(probe)
        except (AssertionError, Refused) as error:
            print(f"  passed over, as the model refuses this shape ({error!r})")
            continue
        found = _Findings(calls, in_blocks={name for table in probe.model.store.layouts[:-1] for name in table.shapes})
        fault = _check_shape(probe, found, edited)
        if large:
            found.warnings.clear()  # at these values, some weights make no difference
            misses = [*found.weights.values(), *(how for _, how in found.faults.values())]
            if fault and all(how.rough or not math.isfinite(how.error) for how in misses):
                print("  not checked: at these values, the forward pass overflows or is too steep for differences")
                continue
        for warning in [warning for warning in found.warnings if warning not in told]:
            print(f"  warning: {warning}")
        if fault:
            return f"{fault}, at {shape}"
        checked |= {call.name for call in calls}
        told |= {*found.warnings}
        tried = {name: tried.get(name, set()) | {repr(value)} for name, value in added_fields(config).items()}
    if not checked:
        return "the model refuses every shape that was tried; give one that it takes, with --shape L NH C T"
    if constant := [name for name, values in tried.items() if len(values) == 1]:
        print(f"\nnote: only one value of {', '.join(constant)} was checked; to check another, give --config")
    return _check_uncalled(probe.model.k, {*_new_kernels(probe)} - checked)


def _new_kernels(probe: Probe) -> list[str]:
    is_llama = family(probe.model.config) == "llama"
    shipped = [op for op in OPS if is_llama or not hasattr(llama, f"{op}_forward")]
    return [name for name in functions_of(probe.model.k) if op_of(name) not in shipped]


def _check_shape(probe: Probe, found: _Findings, edited: dict[str, str]) -> str | None:
    L, T = probe.model.config.L, probe.batch.shape[1] - 1
    loss = probe.forward_backward()
    if not loss.isfinite():
        for call in found.calls:
            if any(isinstance(x, Tensor) and not x.isfinite().all() for x in call.results):
                given = all(x.isfinite().all() for x in call.arguments.values() if isinstance(x, Tensor))
                return f"{call.name} {'returns' if given else 'is given'} NaN or infinity, so there is no loss to check"
    _check_kernels(found)
    _check_weights(probe, found, loss.item())
    print(f"  right by themselves: {', '.join(sorted(found.alone - set(found.faults))) or 'none'}")
    for name, (what, how) in found.faults.items():
        print(f"  {name}: {what} is {how}")
    if found.weights:
        wrong = _in_backward_order(found, L)
        print(f"  the whole model: wrong for {', '.join(dict.fromkeys(name for _, name in wrong))}")
        return _blame(found, edited, L, *wrong[0])
    print("  the whole model: right for every weight" + ", so the block makes up for that" * bool(found.faults))
    if T > 1 and _sees_the_future(probe):
        found.warnings.append("a token's loss depends on later tokens, so the model can cheat")
    for level in (1, 2, 3) if T < 1000 else (3,):
        if corrupted := probe.corrupted_by(level):
            if not (level == 3 and probe.uses_random_numbers()):
                return f"restore_activations does not repeat the forward pass: --recompute {level} {corrupted}"
            found.warnings.append("--recompute 3 would draw other random numbers, so a run will refuse it")
    if T < 1000 and (early := probe.sent_too_early()):
        return (
            f"backward adds to the gradient of {early} after ranks.reduce has sent its chunk, or never sends it, so "
            "with --overlap 1 the ranks would drift apart; move that call after the last addition"
        )
    return None


def _record(probe: Probe) -> list[Call]:
    store, calls = probe.model.store, []
    chunks = [store.fetch(l, "backward") for l in range(len(store.layouts))]
    weights = {x.data_ptr(): name for chunk in chunks for name, x in vars(chunk.w).items()}
    gradients = {x.data_ptr(): name for chunk in chunks for name, x in vars(chunk.dw).items()}

    def watch(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(argument_names(function, len(args)), args)) | kwargs
        at = {key: x.data_ptr() for key, x in given.items() if isinstance(x, Tensor)}
        before = {key: x if at.get(key) in weights else copied(x) for key, x in given.items()}  # weights do not change
        before |= {key: probe.model.k for key, x in given.items() if isinstance(x, Kernels)}  # no longer watched
        call = Call(name, function, before, len(args), {}, {})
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


def _check_weights(probe: Probe, found: _Findings, training_loss: float) -> None:
    """The gradient is taken twice over, so that one which is overwritten, and not added to, comes out at half."""
    store, L, gradient = probe.model.store, probe.model.config.L, probe.gradient(times=2)

    def validation_loss() -> Tensor:
        with probe.same_random_numbers():
            return train_gpt2.token_losses(probe.model, probe.batch).sum()

    alike = math.isclose(validation_loss().item(), training_loss, rel_tol=1e-12)  # and then it is the quicker
    if not alike:
        found.warnings.append("the loss in training is not that in validation, which is right only for such as dropout")

    def wrong(weight: Tensor, claim: Tensor) -> Miss | None:
        def loss(values: Tensor) -> float:
            weight.copy_(values)
            return (validation_loss() if alike else probe.forward_backward()).item()

        before = weight.clone()
        how = miss(loss, before, [claim], 10 * abs(training_loss))
        weight.copy_(before)
        return how

    halves = {l: chunk.grad / 2 for l, chunk in store.chunks.items() if chunk.grad is not None}
    for l in reversed(range(L + 1)):
        chunk = store.fetch(l, "backward")
        assert chunk.weights is not None
        if (L > 2 or probe.batch.shape[1] > 1000) and not wrong(chunk.weights, halves[l]):  # all of a table at once
            continue
        for name, weight in vars(chunk.w).items():
            if how := wrong(weight, gradient[l, name] / 2):
                found.weights[l, name] = how
        if any(table < L for table, _ in found.weights):  # the earlier blocks would only inherit the fault
            break
    moving = {name for (_, name), claim in gradient.items() if claim.any()}
    if probe.batch.shape[1] > 2 and not found.weights:
        idle = [name for name in dict.fromkeys(name for _, name in gradient) if name not in moving]
        found.warnings += [f"{name} makes no difference to the loss, and will not learn" for name in idle]


def _blame(found: _Findings, edited: dict[str, str], L: int, l: int, weight: str) -> str:
    """A kernel that is wrong by itself; or else one that could not be checked so; or else the lines that call them.

    `weight`, of table l, is the first whose gradient is wrong.
    """
    for name, (what, how) in found.faults.items():
        forward = name.replace("_backward", "_forward")
        if how.rough:
            return f"{forward} {_ROUGH}"
        if name in edited or forward in edited:
            return f"{name} does not match its forward: {what} is {how}"

    if all(how.rough for how in found.weights.values()):
        return f"{next((name for name in edited if 'backward' not in name), 'block_forward')} {_ROUGH}"

    symptom = f"the gradient of {weight}{f' in block {l}' * (l < L)} is {found.weights[l, weight]}"
    for call in found.calls:
        same_op = [other for other in found.calls if op_of(other.name) == op_of(call.name)]
        its_own = {name for other in same_op for name in other.weights.values()}
        sums_anothers = weight in call.gradients.values() and weight not in its_own  # as gelu_backward does for fcb
        unchecked = call.name.endswith("_backward") and call.name not in found.alone
        if call.name in edited and (sums_anothers or (unchecked and "block_backward" not in edited)):
            return f"{call.name} is wrong: {symptom}"

    # backward counts as edited whenever backward_and_reduce_block is. If that is all, their digests are the same
    outside = "forward" in edited or edited.get("backward") not in (None, edited.get("backward_and_reduce_block"))
    pairs = set(map(op_of, edited))
    if l < L:
        suspects = {"final_norm_backward": "final_norm" in pairs, "backward": outside}
        suspects["backward_and_reduce_block"] = "backward_and_reduce_block" in edited
        suspects = {"block_backward": "block" in pairs or not any(suspects.values())} | suspects
    else:
        early = weight in _before_the_blocks(found)
        suspects = {"chunked_loss": "chunked_loss" in edited and (early or weight == "wte" or not outside)}
        if "head" in edited and not suspects["chunked_loss"]:
            return f"head is edited, and chunked_loss still does a plain matmul's backward for it: {symptom}"
        suspects["final_norm_backward"] = early and "final_norm" in pairs
        suspects["embedding_backward"] = not early and "embedding" in pairs
        suspects["backward"] = outside or not any(suspects.values())
    callers = " or ".join(name for name in suspects if suspects[name])
    return f"{callers} does not mirror the forward pass: {symptom}"


def _order(found: _Findings) -> list[str]:
    """The weights, as the backward pass finishes their gradients. The head begins wte's, and the encoder ends it."""
    return [*(name for call in found.calls for name in call.gradients.values() if name != "wte"), "wte"]


def _before_the_blocks(found: _Findings) -> list[str]:
    return list(takewhile(lambda name: name not in found.in_blocks, _order(found)))


def _in_backward_order(found: _Findings, L: int) -> list[tuple[int, str]]:
    """The wrong gradients. A fault spoils all that comes after it, so it lies near the first."""
    order, early = _order(found), _before_the_blocks(found)

    def position(key: tuple[int, str]) -> tuple[int, int]:
        l, name = key
        stage = L - l if l < L else 0 if name in early else L + 1
        return stage, order.index(name) if name in order else -1

    return sorted(found.weights, key=position)


def _sees_the_future(probe: Probe) -> bool:
    other, half = probe.batch.clone(), probe.batch.shape[1] // 2
    other[:, half + 1 :] = (other[:, half + 1 :] + 1) % probe.model.config.V
    losses = []
    for batch in probe.batch, other:
        with probe.same_random_numbers():
            losses.append(train_gpt2.token_losses(probe.model, batch)[:, :half])
    return not torch.allclose(losses[0], losses[1], rtol=1e-9, atol=1e-9)


def _check_uncalled(k: Kernels, names: set[str]) -> str | None:
    """New kernels that the block does not call yet."""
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
