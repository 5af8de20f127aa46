"""An architecture's definitions: the functions that its file gives, and GPT-2's for the rest.

A Config decides the architecture, through its attribute `arch`. So whatever has a config can find its functions.
"""

import dataclasses
import inspect
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import kernels
import train_gpt2
from llmpy.architectures.digests import imported_text
from train_gpt2 import Config, Shapes, Tensors

# The functions of train_gpt2.py that a file may replace
DEFINITIONS = ["parameter_shapes", "initialize", "embedding_forward", "embedding_backward", "block_forward"]
DEFINITIONS += ["block_backward", "final_norm_forward", "final_norm_backward", "head_matrix", "drop_activations"]
DEFINITIONS += ["restore_activations"]

GPT2_FIELDS = ("L", "NH", "C", "V", "maxT")
LLAMA_FIELDS = (*GPT2_FIELDS, "NKV", "F", "tied", "rope_base", "eps")


class GivenConfig:
    """A function that has a parameter called `config`. It receives the model's, unless its caller gives one."""

    def __init__(self, function: Callable[..., Any], config: Config) -> None:
        self.__wrapped__, self._config = function, config
        self._position = list(inspect.signature(function).parameters).index("config")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = {} if len(args) > self._position else {"config": self._config}
        return self.__wrapped__(*args, **given | kwargs)


def with_config(function: Callable[..., Any], config: Config) -> Callable[..., Any]:
    wants_it = inspect.isfunction(function) and "config" in inspect.signature(function).parameters
    return GivenConfig(function, config) if wants_it else function


class FunctionsIn:
    """The `arch` of a Config whose functions are in another file. `module` is the globals of that file.

    A function that the file leaves out comes from the file of the class that its Config subclasses.
    """

    def __init__(self, module: dict[str, Any]) -> None:
        self.module = module
        imported_text(module)

    def __get__(self, config: Config | None, owner: type) -> Any:
        if config is None:
            return self
        written, new_kernels = vars(train_gpt2.Architecture()), dict[str, Any]()
        for cls in reversed(owner.__mro__):
            if isinstance(file := vars(cls).get("arch"), FunctionsIn):
                written |= {name: file.module[name] for name in DEFINITIONS if name in file.module}
                new_kernels |= file.kernels()
        arch = SimpleNamespace(**{name: with_config(written[name], config) for name in DEFINITIONS})
        arch.new_kernels = {name: with_config(function, config) for name, function in new_kernels.items()}
        arch.as_written = written
        its_block = getattr(written["restore_activations"], "__globals__", {}).get("block_forward")
        if its_block not in (None, written["block_forward"]):
            arch.restore_activations = partial(_restore, arch.block_forward, arch.restore_activations)
        vars(config)["arch"] = arch  # from now on Python finds it there
        return arch

    def kernels(self) -> dict[str, Any]:
        """The public functions that the file defines, and any kernels that it imports."""
        found = {}
        for name, x in self.module.items():
            if callable(x) and not isinstance(x, type) and name[0] != "_" and name not in vars(train_gpt2):
                is_its_own = getattr(x, "__module__", None) == self.module.get("__name__")
                if is_its_own or name.endswith(("_forward", "_backward")) or hasattr(kernels, name):
                    found[name] = x
        return found


def _restore(block: Any, inherited: Any, k: Any, s: Tensors, w: Tensors, B: int, NH: int, recompute: int) -> Tensors:
    """An inherited restore_activations would repeat the block of its own file, and not this architecture's."""
    return block(k, s.x1, None, w, B, NH)[1] if recompute == 3 else inherited(k, s, w, B, NH, recompute)


def module_of(config: Config) -> dict[str, Any]:
    """The globals of the file that defines this model. Empty if that is train_gpt2.py."""
    return getattr(getattr(type(config), "arch", None), "module", {})


def as_written(config: Config) -> dict[str, Any]:
    """The model's functions by name, before any has been given the config."""
    found = vars(config.arch)
    return found.get("as_written", found)


def tables(config: Config) -> list[Shapes]:
    return config.arch.parameter_shapes(config)


def family(config: Config) -> str:
    """The shipped architecture that this model is compared with and is stored as: llama if it has Llama's fields."""
    return "llama" if module_of(config) and all(hasattr(config, name) for name in LLAMA_FIELDS) else "gpt2"


def stock_fields(config: Config) -> tuple[str, ...]:
    """The names of the fields that the shipped Config of this family has."""
    return LLAMA_FIELDS if family(config) == "llama" else GPT2_FIELDS


def describe_fields(config: Config) -> str:
    """The fields that GPT-2 does not have, each as ", NAME=VALUE"."""
    names = [x.name for x in dataclasses.fields(config) if x.name not in GPT2_FIELDS]
    return "".join(f", {name}={getattr(config, name)!r}" for name in names)


def users_file(config: Config) -> str:
    """The path of the architecture's file. Empty for the two that are shipped."""
    module = module_of(config)
    return "" if module.get("__name__") == "llmpy.architectures.llama" else module.get("__file__", "")


def head_name(config: Config) -> str:
    """The name of the head's matrix, in the shipped architectures."""
    return "headw" if family(config) == "llama" and not vars(config)["tied"] else "wte"


def key_value_heads(config: Config) -> int:
    return vars(config)["NKV"] if family(config) == "llama" else config.NH
