"""Finds a reader's edits to the model and the step, by comparing digests with those of the shipped code.

The twins, the KV cache, the memory formulas and the name GPT-2 are valid only for the shipped code.
"""

import ast
import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import kernels
import train_gpt2
from dist import UserError
from kernels import Kernels
from llmpy.architectures.defaults import default_kernels
from llmpy.architectures.digests import Digest, definition, of_files
from llmpy.console import warn
from train_gpt2 import Config, Shapes

SHIPPED = Path(__file__).with_name("shipped.json")  # written by python -m dev.figures digests: see docs/contributing.md
_STOCK = json.loads(SHIPPED.read_bytes())
STOCK_KERNELS, STOCK_STEP = _STOCK["kernels"], _STOCK["step"]
_NOT_DIGESTED = {"Tensors", "Chunk", "UserError", "fixed_order"}
_OUR_TWINS = ("llmpy.twins.fused", "llmpy.twins.triton_kernels", "llmpy.twins.compiled")
_FORWARD = {"embedding_forward", "block_forward", "final_norm_forward", "forward", "chunked_loss"}
_TRAINING_ONLY = {*STOCK_STEP, "sum_of_squares", "adamw", "muon"} - _FORWARD
_BACKWARD = {name for name in STOCK_STEP if "backward" in name} - {"forward_backward"}
_WIRING = _FORWARD | _BACKWARD | {"drop_activations", "restore_activations"}  # these call the kernels
_GPT2_FIELDS = ("L", "NH", "C", "V", "maxT")
_WEIGHT = "weight "  # the prefix of an edit to the shape table
_FIELD = "Config."  # the prefix of a field that has been added to Config


def gpt2_shapes(config: Config) -> tuple[Shapes, Shapes]:
    """GPT-2's block table and outer table, in llm.c's order. Other projects' files hold these, whatever we edit."""
    C, block = config.C, Shapes()
    layers = {"ln1": (C,), "qkv": (3 * C, C), "attproj": (C, C), "ln2": (C,), "fc": (4 * C, C), "fcproj": (C, 4 * C)}
    for name, shape in layers.items():
        block |= {f"{name}w": shape, f"{name}b": shape[:1]}
    return block, {"wte": (config.Vp, C), "wpe": (config.maxT, C), "lnfw": (C,), "lnfb": (C,)}


@dataclass(frozen=True)
class Edits:
    parts: dict[str, str]  # each edit: a function's digest, a weight's shape or a new field's value
    called: tuple[str, ...]  # the names of the kernels that the step calls

    @property
    def to_forward_pass(self) -> dict[str, str]:
        return _to_forward_pass(self.parts)

    @property
    def ops(self) -> set[str]:
        """The ops that have an edited or new function."""
        return {op_of(name) for name in self.called if name in self.parts}

    @property
    def may_split(self) -> bool:
        """Whether the embedding split is safe. An edited backward pass may add to the outer gradient at any time."""
        return not self.parts.keys() & {"backward", "backward_and_reduce_block", "embedding_backward"}

    @property
    def changes_calls(self) -> bool:
        """Whether the step may call a kernel in a way that its twin has not been tested for."""
        return any(name in _WIRING or name.startswith(_WEIGHT) for name in self.parts)


def _to_forward_pass(parts: dict[str, str]) -> dict[str, str]:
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
    if getattr(function, "__globals__", {}).get("__name__") in _OUR_TWINS and name in STOCK_KERNELS:
        return STOCK_KERNELS[name]
    return Digest(function).value


def _step() -> dict[str, Digest]:
    return {name: Digest(x, {*STOCK_STEP, *_NOT_DIGESTED}) for name in STOCK_STEP if (x := vars(train_gpt2).get(name))}


def find_edits(config: Config, k: Kernels | None = None) -> Edits:
    """Looks in train_gpt2.py and in `k`, which by default holds the kernels that new_model chooses."""
    weights = _changed_weights(config)  # first, since it refuses a table that new_model would fail on
    k, step = k or default_kernels(config), _step()
    names = {caller: {name for code in one.codes for name in code.co_names} for caller, one in step.items()}
    if not any("update_with_muon" in found for found in names.values()):
        names.pop("update_with_muon", None)
    mentioned = set[str]().union(*names.values())
    called = [
        name for name in functions_of(k) if name in mentioned or (name in STOCK_KERNELS and "getattr" in mentioned)
    ]
    digests = {name: kernel_digest(k, name) for name in called} | {name: one.value for name, one in step.items()}
    parts = {name: x for name, x in digests.items() if x != (STOCK_KERNELS | STOCK_STEP).get(name)}
    for name, value in added_fields(config).items():
        parts[_FIELD + name] = repr(value) if _literal(repr(value)) == [value] else f"<{Digest(value).value}>"
    return Edits(parts | weights, tuple(called))


def added_fields(config: Config) -> dict[str, Any]:
    return {x.name: getattr(config, x.name) for x in dataclasses.fields(config) if x.name not in _GPT2_FIELDS}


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
    block, outer = gpt2_shapes(config)
    ours, stock = train_gpt2.parameter_shapes(config), [block] * config.L + [outer]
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
    return {name: kernel_digest(k, name) for name in functions_of(k)}, {name: x.value for name, x in _step().items()}


def files_digest() -> str:
    """For ranks to compare. It covers the files and not memory, since a script may patch one rank on purpose."""
    return of_files(kernels, train_gpt2)


def warn_if_stale() -> None:
    """Python reads a file once. So after an edit on disk, a notebook still runs the old code."""
    digests = [*map(Digest, functions_of(kernels).values()), *_step().values()]
    for module in kernels, train_gpt2:
        codes = [code for one in digests for code in one.codes if code.co_filename == module.__file__]
        if stale := [code.co_name for code in codes if code.co_name[0] != "<" and not definition(code)]:
            was = f"{stale[0]} in {Path(module.__file__ or '').name} has changed on the disk since it was imported"
            warn(f"{was}, and the old one will run; start Python again")


def compare_edits(config: Config, saved: dict[str, str], source: str, resuming: bool) -> None:
    """Compares our edits with a stored model's. Different weight shapes are refused; different code gets a warning."""
    now = find_edits(config).parts
    if not resuming:
        now, saved = _to_forward_pass(now), _to_forward_pass(saved)
    differing = [name for name in saved | now if saved.get(name) != now.get(name) and name != "initialize"]
    fix = "use the kernels.py and train_gpt2.py that made it"
    if weights := [name for name in differing if name.startswith(_WEIGHT)]:
        block, outer = gpt2_shapes(config)
        stock = {_WEIGHT + name: str(shape) for name, shape in (block | outer).items()}
        there, here = stock | saved, stock | now
        each = [f"{x} is {there.get(x, 'absent')} there and {here.get(x, 'absent')} here" for x in weights]
        raise UserError(
            f"{source} does not fit parameter_shapes: {'; '.join(each)}. To load it, {fix}; or start from scratch"
        )
    for name, default in added_fields(Config(config.L, config.NH, config.C)).items():
        if (value := getattr(config, name)) != default:
            warn(f"{source} has Config.{name} = {value!r}, which is used, not {default!r}")
    if differing:
        was = f"{source} was made with different code in {', '.join(differing)}"
        warn(f"{was}; unless that is the experiment, {fix}")
