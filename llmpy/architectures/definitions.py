"""An architecture's definitions, its Config's `arch`: the functions of its file, and GPT-2's for the rest."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

import kernels
import train_gpt2
from train_gpt2 import Config, Shapes, Tensors

# The functions of train_gpt2.py that a file may replace
DEFINITIONS = [name for name in vars(train_gpt2.Architecture()) if name != "new_kernels"]
LLAMA_FIELDS = ("L", "NH", "C", "V", "maxT", "NKV", "F", "tied", "rope_base", "eps")
VARIANT_FIELDS = ("model_type", "hs", "rope_scaling")  # those that llama_variants.py adds
_KERNEL_ENDINGS = ("_forward", "_backward", "head", "classifier", "sum_of_squares", "adamw", "muon")
Module = dict[str, Any]  # its globals


def with_config(function: Callable[..., Any], config: Config) -> Callable[..., Any]:
    """A function that has a parameter called `config` receives the model's, unless its caller gives one."""
    names = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []

    def call(*args: Any, **kwargs: Any) -> Any:
        given = {} if len(args) > names.index("config") else {"config": config}
        return function(*args, **given | kwargs)

    return wraps(function)(call) if "config" in names else function


class FunctionsIn:
    """The `arch` of a Config whose functions are in another file."""

    def __init__(self, module: Module) -> None:
        self.module = module

    def __get__(self, config: Config, owner: type) -> Any:
        where = homes(config)
        given = {name: with_config(module[name], config) for name, module in where.items()}
        arch = SimpleNamespace(**{name: given.pop(name) for name in DEFINITIONS})
        arch.new_kernels = {name: f for name, f in given.items() if f is not vars(kernels).get(name)}
        if (home := where["restore_activations"]) is not where["block_forward"]:
            restore = partial(_restore, arch.block_forward, arch.restore_activations)
            arch.restore_activations = wraps(home["restore_activations"])(restore)
        vars(config)["arch"] = arch  # from now on Python finds it there
        return arch


def _restore(block: Any, inherited: Any, k: Any, s: Tensors, w: Tensors, B: int, NH: int, recompute: int) -> Tensors:
    """An inherited restore_activations would repeat the block of its own file, and not this architecture's."""
    return block(k, s.x1, None, w, B, NH)[1] if recompute == 3 else inherited(k, s, w, B, NH, recompute)


def files_of(config: Config) -> list[Module]:
    """The files of the config's class and of its base classes, the most basic first. Empty for GPT-2."""
    found = [vars(cls).get("arch") for cls in reversed(type(config).__mro__)]
    return [arch.module for arch in found if isinstance(arch, FunctionsIn)]


def homes(config: Config) -> dict[str, Module]:
    """For each definition and each kernel of this model, the file that has it."""
    found = dict.fromkeys(DEFINITIONS, vars(train_gpt2))
    for module in vars(kernels), *files_of(config):
        for name, x in module.items():
            is_its_own = getattr(x, "__module__", None) == module["__name__"]
            is_a_kernel = name not in vars(train_gpt2) and (is_its_own or name.endswith(_KERNEL_ENDINGS))
            if callable(x) and not isinstance(x, type) and name[0] != "_" and (name in found or is_a_kernel):
                found[name] = module
    return found


def tables(config: Config) -> list[Shapes]:
    return config.arch.parameter_shapes(config)


def family(config: Config) -> str:
    """Returns "llama" if the model has Llama's fields, as its variants do too, and otherwise "gpt2"."""
    return "llama" if files_of(config) and all(hasattr(config, name) for name in LLAMA_FIELDS) else "gpt2"


def is_variant(config: Config) -> bool:
    return family(config) == "llama" and all(hasattr(config, name) for name in VARIANT_FIELDS)


def model_type(config: Config) -> str:
    """The shipped architecture that this model is compared with and is stored as, by transformers' name for it."""
    return vars(config)["model_type"] if is_variant(config) else family(config)


def users_file(config: Config) -> str:
    """The path of the architecture's file. Empty for those that are shipped."""
    module = (files_of(config) or [{}])[-1]
    return "" if module.get("__name__", "").startswith("llmpy.architectures.") else module.get("__file__", "")


def head_name(config: Config) -> str:
    """The name of the head's matrix, in the shipped architectures."""
    return "headw" if family(config) == "llama" and not vars(config)["tied"] else "wte"


def head_size(config: Config) -> int:
    return vars(config)["hs"] if is_variant(config) else config.C // config.NH


def key_value_heads(config: Config) -> int:
    return vars(config)["NKV"] if family(config) == "llama" else config.NH
