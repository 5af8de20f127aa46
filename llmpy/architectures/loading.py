"""From --architecture and --config to a Config: runs the user's file, and sets the fields."""

import ast
import dataclasses
import re
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from dist import UserError
from llmpy.architectures import definitions, llama, llama_variants
from llmpy.architectures.definitions import LLAMA_FIELDS, VARIANT_FIELDS, FunctionsIn, Module, files_of, users_file
from llmpy.architectures.edits import FILES, Found, digest, follow, functions_in_use, record, statements, stock_fields
from llmpy.console import warn
from train_gpt2 import Config

BUILT_IN = ("gpt2", *llama_variants.MODEL_TYPES)  # any other value of --architecture is a file
_AS_IMPORTED = {file: module.__source__ for file, module in FILES.items()}
_COPIED_AT_IMPORT = ("WEIGHT_DECAY", "GRAD_CLIP", "BETA2", "GPT2_VOCAB", "join", "stop_requests", "fixed_order")
_READERS: dict[str, Any] = {"int": int, "float": float, "str": lambda text: text.strip("'\"")}
_READERS["bool"] = lambda text: {"0": False, "1": True, "false": False, "true": True}[text.lower()]


def config_class(architecture: str, fields: Iterable[str] = ()) -> type[Config]:
    """An architecture's file is read anew at each call. Python reads our own files once, so they must not change.

    `fields` are the names that will be set. A Llama that needs one of llama_variants.py gets the Config of that file.
    """
    for file, ours in FILES.items():
        if Path(str(ours.__file__)).read_bytes() != _AS_IMPORTED[file]:
            raise UserError(f"{file} has changed since it was imported, so its old text would run; start Python again")
        for name, x in ours.__defined__.items():
            if vars(ours).get(name) is not x and (isinstance(x, type) or name in _COPIED_AT_IMPORT):
                raise UserError(f"{name} has been assigned, but the run would use the original; edit {file} instead")
    if architecture == "gpt2" or (architecture == "llama" and not set(fields) & set(VARIANT_FIELDS)):
        return Config if architecture == "gpt2" else llama.Config
    if architecture in BUILT_IN:
        default = [("model_type", str, dataclasses.field(default=architecture))]
        return dataclasses.make_dataclass("Config", default, bases=(llama_variants.Config,), frozen=True)
    module = _run(Path(architecture).absolute())
    theirs = module.get("Config", Config)
    if not (isinstance(theirs, type) and issubclass(theirs, Config) and "__dataclass_fields__" in vars(theirs)):
        fix = "make it a subclass of train_gpt2.Config or llama.Config, with @dataclass(frozen=True) above it"
        raise UserError(f"Config in {architecture} is not a model's Config; {fix}")
    untyped = theirs.__dataclass_fields__.keys() - theirs.__annotations__.keys()
    if ignored := vars(theirs).keys() & {*untyped, "L", "NH", "C"}:
        fix = "give each field a type, and set L, NH and C by --model or by flags"
        raise UserError(f"the default of {min(ignored)} in the Config of {architecture} would be ignored; {fix}")
    return type("Config", (theirs,), {"arch": FunctionsIn(module), "__module__": module["__name__"]})


def _run(path: Path) -> Module:
    """Its imports find our four files, and the user's modules and packages in its folder, which are read anew too."""
    module = ModuleType(f"llmpy_architecture_{digest(path.read_bytes())}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    four = {Path(file).stem: x for file, x in FILES.items() if not file.startswith("llama")}
    beside = {x.stem for x in path.parent.glob("*.py")} | {x.parent.name for x in path.parent.glob("*/__init__.py")}
    beside = (beside | four.keys()) - {"llmpy", *sys.stdlib_module_names}
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in beside}
    sys.modules.update(four)
    usual = sys.path, sys.dont_write_bytecode  # Python's cache of bytecode can miss a quick edit
    sys.path, sys.dont_write_bytecode = [str(path.parent), *sys.path], True
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except Exception as error:  # anything that their code can raise
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        problem = f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")
        raise UserError(f"--architecture {path} does not load: {problem}; correct it") from error
    finally:
        sys.path, sys.dont_write_bytecode = usual
        imported = [sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in beside]
        sys.modules.update(hidden)
    record(vars(module), *map(vars, imported))
    return vars(module)


def fields_in(text: str) -> dict[str, str]:
    """Splits NAME=VALUE,NAME=VALUE. A value may hold commas, as a tuple does. Raises ValueError if it cannot."""
    pairs = [item.partition("=") for item in re.split(r",(?=\s*\w+\s*=)", text)] if text else []
    found = {name.strip(): value.strip() for name, _, value in pairs}
    if len(found) < len(pairs) or not all(name.isidentifier() and value for name, value in found.items()):
        raise ValueError(text)
    return found


def field_values(cls: type[Config], text: str) -> dict[str, Any]:
    """The values of --config, each read as its field's type."""
    kinds, found = {x.name: getattr(x.type, "__name__", str(x.type)) for x in dataclasses.fields(cls)}, {}
    for name, value in fields_in(text).items():
        try:
            found[name] = _READERS.get(kinds[name], ast.literal_eval)(value)
        except (ValueError, KeyError, SyntaxError) as error:
            fix = f"give one {kinds[name]}" if name in kinds else f"this architecture's fields are {', '.join(kinds)}"
            raise UserError(f"--config cannot set {name} to {value!r}; {fix}") from error
    return found


def scratch_config(shape: dict[str, int], architecture: str, fields: str) -> Config:
    """The config of a model that starts from random weights. `shape` has the preset's fields."""
    cls = config_class(architecture or "gpt2", fields_in(fields))
    return check_definitions(cls(**shape | field_values(cls, fields)))


def stored_config(stored: Config, saved: dict[str, str], architecture: str, fields: str, resuming: bool) -> Config:
    """The config for a stored model, whose files give the shape `stored` and the edits `saved`."""
    kind = definitions.model_type(stored)
    cls = config_class(architecture or kind, [*stock_fields(stored), *fields_in(fields)])
    names, values = cls.__dataclass_fields__.keys(), {name: vars(stored)[name] for name in stock_fields(stored)}
    if (names >= set(LLAMA_FIELDS)) != (kind != "gpt2") or (architecture in BUILT_IN and architecture != kind):
        fix = "drop that flag, or start from random weights with a preset such as --model d12"
        raise UserError(f"--model holds the weights of a {kind}, and {architecture} is not one; {fix}")
    if values.keys() - names:
        fix = "start from a copy of that file, or make your Config a subclass of its Config"
        raise UserError(f"--model is a {kind} that needs llama_variants.py, and {architecture} is a plain Llama; {fix}")
    if names >= {*LLAMA_FIELDS, *VARIANT_FIELDS}:  # a plain Llama is a variant too
        values = dataclasses.asdict(llama_variants.Config(**values))
    given = field_values(cls, fields)  # it may not change a field that gives the weights their shapes
    fixed = values.keys() - ([] if kind == "gpt2" else ["rope_base", "rope_scaling", "eps", "maxT"])
    for name in cls.__dataclass_fields__:
        with suppress(KeyError, ValueError, SyntaxError):  # a field that the stored model lacks keeps its default
            values[name] = ast.literal_eval(saved[f"Config.{name}"])
        default = getattr(cls, name, None)
        value = values.get(name, default)
        if given.get(name, value) != value and (resuming or name in fixed):
            fix = "drop it, or start from random weights with a preset and another --output_dir"
            raise UserError(f"--config sets {name} to {given[name]!r}, and the model has {value!r}; {fix}")
        if name not in given and default not in (value, getattr(llama_variants.Config, name, None)):
            warn(f"the stored model has Config.{name} = {value!r}, which is used, not {default!r}")
    return check_definitions(cls(**values | given))


def check_definitions(config: Config) -> Config:
    """Nothing in the architecture's file may be ignored in silence. Returns the config."""
    for name, shape in [entry for table in config.arch.parameter_shapes(config) for entry in table.items()]:
        if not isinstance(shape, tuple | list) or not all(hasattr(n, "__index__") and n > 0 for n in shape):
            raise UserError(f"parameter_shapes gives {name} the shape {shape}; give a tuple of whole numbers above 0")
    if path := users_file(config):
        follow(module := files_of(config)[-1], "Config", of_config := Found())
        used = set(of_config).union(*functions_in_use(config).values())
        for name, statement in statements(module["__source__"]).items():
            shipped = {file: x for file in FILES if (x := statements(_AS_IMPORTED[file]).get(name))}
            if (path, name) in used or not statement.names or statement in shipped.values():
                continue  # it runs, or it is an import, or it is an unchanged copy
            if name in config.arch.new_kernels:
                warn(f"{path} defines {name}, which the step never calls; check its spelling, or call it in the block")
            elif shipped:
                fix = f"also define the functions that use it, or edit it in {next(iter(shipped))}"
                raise UserError(f"{path} defines {name}, but an architecture cannot replace that; {fix}")
    return config
