"""What a reader has changed of the model and the step, found by comparing digests with those of the shipped text.

A twin, the sampler's cache, the memory formulas and the name GPT-2 each hold only for that text.
"""

import ast
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import kernels
import train_gpt2
from dist import UserError
from kernels import Kernels
from llmpy.architectures.defaults import empty_model
from llmpy.architectures.digests import Digest, definition, of_files
from llmpy.console import warn
from train_gpt2 import Config, Shapes

# To ship a change to one of these, first bring all that stands in for it into line: see docs/contributing.md.
STOCK_KERNELS = {
    "encoder_forward": "044e0f16fb69",
    "encoder_backward": "6899b56dd620",
    "layernorm_forward": "b0b10eab56c4",
    "layernorm_backward": "0ca2917a6ee3",
    "matmul_forward": "3dbd49911b4c",
    "matmul_backward": "2abd7a43bb50",
    "head": "5a26a821d951",
    "attention_forward": "e8c9b7074789",
    "attention_backward": "89503725ed86",
    "gelu_forward": "b4fb4dd48290",
    "gelu_backward": "3ab12351c6b3",
    "classifier": "7bfc8a438a8e",
    "sum_of_squares": "b4b64c353987",
    "adamw": "a9ab14e3e7a4",
    "muon": "49a7644fff91",
}
STOCK_STEP = {
    "initialize": "2964afa5383a",
    "learning_rate": "ce6455ec0670",
    "embedding_forward": "b011532edddd",
    "embedding_backward": "bb3381bf44f2",
    "final_norm_forward": "3e60c79b174f",
    "final_norm_backward": "a22a7cf60784",
    "backward_and_reduce_block": "87af7fb25761",
    "backward_with_split_embedding": "21e7259f08f1",
    "block_forward": "d0793f27bcfe",
    "block_backward": "a87ab4bd2151",
    "drop_activations": "4b6a27f73f39",
    "restore_activations": "bf892e721851",
    "Layout": "78a02c8f0285",
    "Store": "18ed7e03890b",
    "forward": "f0c6548b227b",
    "chunked_loss": "06d94443725f",
    "backward": "66943e0887eb",
    "forward_backward": "0bcca962f26c",
    "finish_reducing": "5bc99f1cdc65",
    "MuonLayout": "21035f73f68a",
    "update_with_muon": "bae0f6034270",
    "linear_learning_rate": "be7c372bb6d1",
    "update": "26a33d0906ee",
    "train_step": "6cf3f35055f2",
}
_NO_MATHS = {"Tensors", "Chunk", "UserError", "fixed_order"}
_OUR_TWINS = ("llmpy.twins.fused", "llmpy.twins.triton_kernels", "llmpy.twins.compiled")
_FORWARD = {"embedding_forward", "block_forward", "final_norm_forward", "forward", "chunked_loss"}
_TRAINING_ONLY = {*STOCK_STEP, "sum_of_squares", "adamw", "muon"} - _FORWARD
_BACKWARD = {name for name in STOCK_STEP if "backward" in name} - {"forward_backward"}
_WIRING = _FORWARD | _BACKWARD | {"drop_activations", "restore_activations"}  # these call the kernels
_GPT2_FIELDS = ("L", "NH", "C", "V", "maxT")
_WEIGHT = "weight "  # begins the name of an edit to the shape table
_FIELD = "Config."  # and of a field that has been added to the shape


def gpt2_shapes(config: Config) -> tuple[Shapes, Shapes]:
    """Of a block and of the rest, in llm.c's order. This is what other people's files hold, whatever our table says."""
    C, block = config.C, Shapes()
    layers = {"ln1": (C,), "qkv": (3 * C, C), "attproj": (C, C), "ln2": (C,), "fc": (4 * C, C), "fcproj": (C, 4 * C)}
    for name, shape in layers.items():
        block |= {f"{name}w": shape, f"{name}b": shape[:1]}
    return block, {"wte": (config.Vp, C), "wpe": (config.maxT, C), "lnfw": (C,), "lnfb": (C,)}


@dataclass(frozen=True)
class Edits:
    parts: dict[str, str]  # each that is not as shipped: a function's digest, a weight's shape or a new field's value
    called: tuple[str, ...]  # the names of the kernels that the step calls

    @property
    def of_the_model(self) -> dict[str, str]:
        return _of_the_model(self.parts)

    @property
    def ops(self) -> set[str]:
        """Those of which a function is edited, or new."""
        return {op_of(name) for name in self.called if name in self.parts}

    @property
    def may_split(self) -> bool:
        """Whether the embedding split is safe. An edited backward pass may add to the outer gradient at any time."""
        return not self.parts.keys() & {"backward", "backward_and_reduce_block", "embedding_backward"}

    @property
    def rewired(self) -> bool:
        """Whether a kernel may be called in other ways than those that its twin has been tested in."""
        return any(name in _WIRING or name.startswith(_WEIGHT) for name in self.parts)


def _of_the_model(parts: dict[str, str]) -> dict[str, str]:
    """Those that change what given weights compute, and not only how they are trained."""
    return {name: x for name, x in parts.items() if name not in _TRAINING_ONLY and not name.endswith("_backward")}


def op_of(kernel: str) -> str:
    return "norm" if kernel == "sum_of_squares" else kernel.removesuffix("_forward").removesuffix("_backward")


def functions_of(k: object) -> dict[str, Callable[..., Any]]:
    """The kernels of a Kernels, or of a module such as kernels.py."""
    return {name: x for name, x in vars(k).items() if name[0] != "_" and callable(x) and not isinstance(x, type)}


def kernel_digest(k: object, name: str) -> str:
    """Of the text that one of k's functions is, or that it stands in for."""
    function = getattr(k, name)
    chosen, noted = getattr(k, "stands_for", {}).get(name, (None, ""))
    if function is chosen:
        return noted
    if getattr(function, "__globals__", {}).get("__name__") in _OUR_TWINS and name in STOCK_KERNELS:
        return STOCK_KERNELS[name]
    return Digest(function).value


def _step() -> dict[str, Digest]:
    return {name: Digest(x, {*STOCK_STEP, *_NO_MATHS}) for name in STOCK_STEP if (x := vars(train_gpt2).get(name))}


def find_edits(config: Config, k: Kernels | None = None) -> Edits:
    """In train_gpt2.py and in `k`, which by default holds the kernels that new_model chooses."""
    weights = _changed_weights(config)  # first, since it refuses a table that new_model would fail on
    k, step = k or empty_model(config).k, _step()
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
    """Its value, if it spells one."""
    try:
        return [ast.literal_eval(text)]
    except (ValueError, SyntaxError):
        return []


def with_saved_fields(config: Config, saved: dict[str, str]) -> Config:
    """Like the number of blocks, a field that has been added to Config is the stored model's own."""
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
    """For ranks to compare. What is in memory may rightly differ among them, as a script may log on one alone."""
    return of_files(kernels, train_gpt2)


def warn_if_stale() -> None:
    """Python reads a file once, so a notebook goes on running the old text of one that has been edited since."""
    digests = [*map(Digest, functions_of(kernels).values()), *_step().values()]
    for module in kernels, train_gpt2:
        codes = [code for one in digests for code in one.codes if code.co_filename == module.__file__]
        if stale := [code.co_name for code in codes if code.co_name[0] != "<" and not definition(code)]:
            was = f"{stale[0]} in {Path(module.__file__ or '').name} has changed on the disk since it was imported"
            warn(f"{was}, and the old one will run; start Python again")


def compare_edits(config: Config, saved: dict[str, str], source: str, resuming: bool) -> None:
    """With the edits that a stored model was made under. Other weights are refused, and other maths draw a warning."""
    now = find_edits(config).parts
    if not resuming:
        now, saved = _of_the_model(now), _of_the_model(saved)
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
        was = f"{source} was made with other maths in {', '.join(differing)}"
        warn(f"{was}; unless that is the experiment, {fix}")
