"""Finds a reader's edits to the model and the step, by comparing digests with those of the shipped code.

The twins, the KV cache, the memory formulas and the name GPT-2 are valid only for the shipped code.
A model that has Llama's fields is compared with the shipped Llama, and any other model with GPT-2.
"""

import ast
import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import train_gpt2
from dist import UserError
from kernels import Kernels
from llmpy.architectures import llama
from llmpy.architectures.defaults import default_kernels
from llmpy.architectures.definitions import GivenConfig, as_written, family, head_name, stock_fields, tables
from llmpy.architectures.digests import Digest
from llmpy.console import warn
from train_gpt2 import Config, Shapes

SHIPPED = Path(__file__).with_name("shipped.json")  # written by python -m dev.figures digests: see docs/contributing.md
_STOCK = json.loads(SHIPPED.read_bytes())
STOCK_KERNELS, STOCK_STEP = _STOCK["kernels"], _STOCK["step"]
STOCK_LLAMA, STOCK_STATEMENTS = _STOCK["llama"], _STOCK["statements"]
_NOT_DIGESTED = {"Tensors", "UserError", "fixed_order"}
_OUR_TWINS = ("llmpy.twins.fused", "llmpy.twins.fused_llama", "llmpy.twins.triton_kernels", "llmpy.twins.compiled")
_FORWARD = {"embedding_forward", "block_forward", "final_norm_forward", "head_matrix", "forward", "chunked_loss"}
_TRAINING_ONLY = {*STOCK_STEP, "sum_of_squares", "adamw", "muon"} - _FORWARD
_BACKWARD = {name for name in STOCK_STEP if "backward" in name} - {"forward_backward"}
_GIVEN_K = {"grouped_attention_forward", "grouped_attention_backward"}  # kernels that call other kernels
_WIRING = _FORWARD | _BACKWARD | _GIVEN_K | {"drop_activations", "restore_activations"}  # these call the kernels
# Llama's block pair, and Layout, in the source that a checkpoint of a338ae4 stores. They give today's results
_NOT_EDITS = {"1a5710553a15", "ef5d4816bf49", "78a02c8f0285"}
_WEIGHT = "weight "  # the prefix of an edit to the shape table
_FIELD = "Config."  # the prefix of a field that has been added to Config


def gpt2_shapes(config: Config) -> tuple[Shapes, Shapes]:
    """GPT-2's block table and outer table, in llm.c's order. Other projects' files hold these, whatever we edit."""
    C, block = config.C, Shapes()
    layers = {"ln1": (C,), "qkv": (3 * C, C), "attproj": (C, C), "ln2": (C,), "fc": (4 * C, C), "fcproj": (C, 4 * C)}
    for name, shape in layers.items():
        block |= {f"{name}w": shape, f"{name}b": shape[:1]}
    return block, {"wte": (config.Vp, C), "wpe": (config.maxT, C), "lnfw": (C,), "lnfb": (C,)}


def stock_shapes(config: Config) -> tuple[Shapes, Shapes]:
    """The same two tables for the model's family, GPT-2 or Llama."""
    if family(config) == "gpt2":
        return gpt2_shapes(config)
    C, F, shared = config.C, vars(config)["F"], vars(config)["NKV"] * config.C // config.NH
    rows = {"qw": C, "kw": shared, "vw": shared, "attprojw": C, "gatew": F, "upw": F}
    block = {name: (n, C) for name, n in rows.items()} | {"fcprojw": (C, F), "ln1w": (C,), "ln2w": (C,)}
    return block, {"wte": (config.Vp, C), "lnfw": (C,), head_name(config): (config.Vp, C)}


@dataclass(frozen=True)
class Edits:
    parts: dict[str, str]  # each edit: a function's digest, a weight's shape or a new field's value
    called: tuple[str, ...]  # the names of the kernels that the step calls

    @property
    def to_forward_pass(self) -> dict[str, str]:
        return forward_edits(self.parts)

    @property
    def ops(self) -> set[str]:
        """The ops that have an edited or new function."""
        return {op_of(name) for name in self.called if name in self.parts}

    @property
    def may_split(self) -> bool:
        """Whether the embedding split is safe. An edited backward pass may add to the outer gradient at any time."""
        return not self.parts.keys() & {"backward", "backward_and_reduce_block", "embedding_backward"}

    @property
    def weights(self) -> list[str]:
        """The names of the weights that are new, absent or of another shape."""
        return [name.removeprefix(_WEIGHT) for name in self.parts if name.startswith(_WEIGHT)]

    @property
    def changes_calls(self) -> bool:
        """Whether the step may call a kernel in a way that its twin has not been tested for."""
        return bool(self.weights or self.parts.keys() & _WIRING)


def forward_edits(parts: dict[str, str]) -> dict[str, str]:
    """The edits that change the forward pass, as opposed to edits that only change training."""
    return {name: x for name, x in parts.items() if name not in _TRAINING_ONLY and not name.endswith("_backward")}


def op_of(kernel: str) -> str:
    return "norm" if kernel == "sum_of_squares" else kernel.removesuffix("_forward").removesuffix("_backward")


def functions_of(k: object) -> dict[str, Callable[..., Any]]:
    """The kernels of a Kernels, or of a module such as kernels.py."""
    return {name: x for name, x in vars(k).items() if name[0] != "_" and callable(x) and not isinstance(x, type)}


def kernel_digest(k: object, name: str) -> str:
    """The digest of one of k's functions. For a twin, it is the digest of the function that the twin replaces."""
    function = getattr(k, name)
    chosen, noted = getattr(k, "stands_for", {}).get(name, (None, ""))
    if function is chosen:
        return noted
    if getattr(function, "__globals__", {}).get("__name__") in _OUR_TWINS and name in STOCK_KERNELS | STOCK_LLAMA:
        return (STOCK_KERNELS | STOCK_LLAMA)[name]
    return Digest(function.__wrapped__ if isinstance(function, GivenConfig) else function).value


def step_digests(config: Config | None = None) -> dict[str, Digest]:
    """A digest for each function and class that this model's step uses, apart from the kernels."""
    found = vars(train_gpt2) | (as_written(config) if config else {})
    return {name: Digest(x, {*STOCK_STEP, *_NOT_DIGESTED}) for name in STOCK_STEP if (x := found.get(name))}


def find_edits(config: Config, k: Kernels | None = None) -> Edits:
    """Looks in train_gpt2.py, the architecture's file and `k`. By default, k has the kernels that new_model chooses."""
    weights = _changed_weights(config)  # first, since it refuses a table that new_model would fail on
    k, step = k or default_kernels(config), step_digests(config)
    names = {caller: one.names for caller, one in step.items()}
    if not any("update_with_muon" in found for found in names.values()):
        names.pop("update_with_muon", None)
    mentioned = set[str]().union(*names.values())
    for name in mentioned & _GIVEN_K:
        mentioned |= Digest(config.arch.new_kernels.get(name)).names
    called = [
        name for name in functions_of(k) if name in mentioned or (name in STOCK_KERNELS and "getattr" in mentioned)
    ]
    digests = {name: kernel_digest(k, name) for name in called} | {name: one.value for name, one in step.items()}
    stock = STOCK_KERNELS | STOCK_STEP | (STOCK_LLAMA if family(config) == "llama" else {})
    parts = {name: x for name, x in digests.items() if x != stock.get(name) and x not in _NOT_EDITS}
    for name, value in (added_members(config) | added_fields(config)).items():
        parts[_FIELD + name] = repr(value) if _literal(repr(value)) == [value] else f"<{Digest(value).value}>"
    return Edits(parts | weights, tuple(called))


def added_fields(config: Config) -> dict[str, Any]:
    stock = stock_fields(config)
    return {x.name: getattr(config, x.name) for x in dataclasses.fields(config) if x.name not in stock}


def added_members(config: Config) -> dict[str, Any]:
    """The properties, methods and constants that a reader has given Config."""
    known = {"Vp", "outer", "arch", *(x.name for x in dataclasses.fields(config))}
    known.add("check")  # the train_gpt2.py in the checkpoints of a338ae4 has it, and they do not list it as an edit
    return {name: getattr(type(config), name) for name in dir(type(config)) if name[:2] != "__" and name not in known}


def _literal(text: str) -> list[object]:
    """A list of the value that this text spells, or an empty list."""
    try:
        return [ast.literal_eval(text)]
    except (ValueError, SyntaxError):
        return []


def with_saved_fields(config: Config, saved: dict[str, str]) -> Config:
    """A field that has been added to Config takes the stored model's value, as the number of blocks does."""
    values: dict[str, Any] = {name: x for name in added_fields(config) for x in _literal(saved.get(_FIELD + name, ""))}
    return dataclasses.replace(config, **values)


def _changed_weights(config: Config) -> dict[str, str]:
    block, outer = stock_shapes(config)
    ours, stock = tables(config), [block] * config.L + [outer]
    for name, shape in {name: shape for table in ours for name, shape in table.items()}.items():
        if not isinstance(shape, tuple | list) or not all(isinstance(n, Integral) and int(n) > 0 for n in shape):
            fix = "give a tuple of whole numbers above 0, such as (C,) or (8 * C // 3, C)"
            raise UserError(f"parameter_shapes gives {name} the shape {shape}; {fix}")
    changed = {}
    for name in {name: None for table in ours + stock for name in table}:
        shapes = [tuple(table[name]) if name in table else None for table in ours]
        if shapes != [table.get(name) for table in stock]:
            changed[_WEIGHT + name] = ", ".join(dict.fromkeys(str(x) for x in shapes if x is not None)) or "absent"
    return changed


def current_digests() -> tuple[dict[str, str], dict[str, str]]:
    """What STOCK_KERNELS and STOCK_STEP would be, were the files shipped as they are now."""
    k = Kernels()
    step = {name: x.value for name, x in step_digests().items()}
    return {name: kernel_digest(k, name) for name in functions_of(k)}, step


def current_llama_digests() -> dict[str, str]:
    """What STOCK_LLAMA would be."""
    config = llama.Config(L=1, NH=1, C=2)
    found = {name: x.value for name, x in step_digests(config).items() if name in vars(llama)}
    return found | {name: Digest(x).value for name, x in config.arch.new_kernels.items()}


def new_weights(config: Config, saved: dict[str, str]) -> list[str]:
    """The names of our weights that neither the shipped model has, nor a stored model with these edits."""
    stock = {name for table in stock_shapes(config) for name in table}
    added = [name.removeprefix(_WEIGHT) for name in _changed_weights(config) if name not in saved]
    return [name for name in added if name not in stock]


def compare_edits(config: Config, saved: dict[str, str], source: str, resuming: bool, copy: str = "") -> None:
    """Compares our edits with a stored model's. Different weight shapes are refused; different code gets a warning.

    A new run may add weights. `copy` is the folder with the stored model's source, if it has one.
    """
    now = find_edits(config).parts
    allowed = ["initialize"]
    if not resuming:
        now, saved = forward_edits(now), forward_edits(saved)
        allowed += [_WEIGHT + name for name in new_weights(config, saved)]
    differing = [name for name in saved | now if saved.get(name) != now.get(name) and name not in allowed]
    fix = "use the code that made it" + (f", of which {copy} has a copy" if copy else "")
    if weights := [name for name in differing if name.startswith(_WEIGHT)]:
        block, outer = stock_shapes(config)
        stock = {_WEIGHT + name: str(shape) for name, shape in (block | outer).items()}
        there, here = stock | saved, stock | now
        each = [f"{x} is {there.get(x, 'absent')} there and {here.get(x, 'absent')} here" for x in weights]
        raise UserError(
            f"{source} does not fit parameter_shapes: {'; '.join(each)}. To load it, {fix}; or start from scratch"
        )
    if differing:
        was = f"{source} was made with different code in {', '.join(differing)}"
        warn(f"{was}; unless that is the experiment, {fix}")
