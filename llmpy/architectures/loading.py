"""From --architecture and --config to a Config: runs the user's file, and sets the fields."""

import ast
import dataclasses
import importlib
import inspect
import re
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from dist import UserError
from llmpy.architectures import llama
from llmpy.architectures.definitions import LLAMA_FIELDS, FunctionsIn, Module, family, files_of, tables, users_file
from llmpy.architectures.edits import FILES, Found, digest, find_edits, follow, record, statements
from llmpy.console import warn
from train_gpt2 import Config

_AS_IMPORTED = {str(module.__file__): module.__source__ for module in FILES.values()}
_TRUTH = {"0": False, "1": True, "false": False, "true": True}
_READERS: dict[str, Any] = {"bool": lambda text: _TRUTH[text.lower()], "int": int, "float": float}
_READERS["str"] = lambda text: text if re.fullmatch(r"[\w./+-]+", text) else str(ast.literal_eval(text))


def config_class(architecture: str) -> type[Config]:
    """An architecture's file is read anew at each call. Python reads any other file once, so that must not change."""
    for path, text in _AS_IMPORTED.items():
        if Path(path).read_bytes() != text:
            raise UserError(f"{path} has changed since it was imported, so its old text would run; start Python again")
    if architecture in ("gpt2", "llama"):
        return Config if architecture == "gpt2" else llama.Config
    names = _run(Path(architecture).absolute())
    theirs = names.get("Config", Config)
    if not (isinstance(theirs, type) and issubclass(theirs, Config) and "__dataclass_fields__" in vars(theirs)):
        fix = "make it a subclass of train_gpt2.Config or llama.Config, with @dataclass(frozen=True) above it"
        raise UserError(f"Config in {architecture} is not a model's Config; {fix}")
    if bare := (vars(theirs).keys() - inspect.get_annotations(theirs).keys()) & theirs.__dataclass_fields__.keys():
        raise UserError(f"a dataclass would ignore {min(bare)} in the Config of {architecture}; give it a type")
    return type("Config", (theirs,), {"arch": FunctionsIn(names), "__module__": names["__name__"]})


def _run(path: Path) -> Module:
    """Its imports find our four files, and the user's files in its folder, which are read anew too."""
    module, source = ModuleType(f"llmpy_architecture_{digest(path.read_bytes())}"), path.read_bytes()
    module.__file__, sys.modules[module.__name__] = str(path), module
    four = {Path(file).stem: x for file, x in FILES.items() if x is not llama}
    theirs = {x.stem for x in path.parent.glob("*.py")} - {*four, *sys.stdlib_module_names}
    before = {name: sys.modules.pop(name) for name in [*four, *theirs] if name in sys.modules}
    sys.modules.update(four)
    importlib.invalidate_caches()
    usual = sys.path, sys.dont_write_bytecode  # Python's cache of bytecode can miss a quick edit
    sys.path, sys.dont_write_bytecode = [str(path.parent), *sys.path], True
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:  # anything that their code can raise
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        problem = f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")
        raise UserError(f"--architecture {path} does not load: {problem}; correct it") from error
    finally:
        sys.path, sys.dont_write_bytecode = usual
        imported = {name: sys.modules.pop(name) for name in [*four, *theirs] if name in sys.modules}
        sys.modules.update(before)
    for found in module, *(imported[name] for name in imported.keys() & theirs):
        record(vars(found))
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
        if name not in kinds:
            fix = "add --architecture llama" if name in LLAMA_FIELDS else f"its fields are {', '.join(kinds)}"
            raise UserError(f"--config sets {name}, which this architecture's Config does not have; {fix}")
        try:
            found[name] = _READERS.get(kinds[name], ast.literal_eval)(value)
        except (ValueError, KeyError, SyntaxError) as error:
            fix = f"give a value of type {kinds[name]}, and put a comma between fields"
            raise UserError(f"--config sets {name} to {value!r}; {fix}") from error
    return found


def scratch_config(shape: dict[str, int], architecture: str, fields: str) -> Config:
    """The config of a model that starts from random weights. `shape` has the preset's fields."""
    cls = config_class(architecture or "gpt2")
    return check_definitions(cls(**shape | field_values(cls, fields)))


def stored_config(stored: Config, saved: dict[str, str], architecture: str, fields: str, resuming: bool) -> Config:
    """The config for a stored model, whose files give the shape `stored` and the edits `saved`."""
    cls = config_class(architecture or family(stored))
    values = {name: value for name, value in vars(stored).items() if name in LLAMA_FIELDS}
    if (cls.__dataclass_fields__.keys() >= set(LLAMA_FIELDS)) != (family(stored) == "llama"):
        fix = "drop that flag, or start from random weights with a preset such as --model d12"
        raise UserError(f"--model holds the weights of a {family(stored)}, and {architecture} is not one; {fix}")
    for name, field in cls.__dataclass_fields__.items():
        with suppress(KeyError, ValueError, SyntaxError):
            values[name] = ast.literal_eval(saved[f"Config.{name}"])
            if values[name] != field.default and name not in fields_in(fields):
                warn(f"the stored model has Config.{name} = {values[name]!r}, which is used, not {field.default!r}")
    before, given = cls(**values), field_values(cls, fields)
    for name, value in given.items():
        pairs = zip(tables(before), tables(dataclasses.replace(before, **{name: value})))
        reshapes = any(old[x] != new[x] for old, new in pairs for x in old.keys() & new.keys())
        if value != getattr(before, name) and (resuming or reshapes or name in ("L", "NH", "C", "V", "tied")):
            fix = "drop it, or start from random weights with a preset and another --output_dir"
            raise UserError(f"--config sets {name} to {value!r}, and the model has {getattr(before, name)!r}; {fix}")
    return check_definitions(dataclasses.replace(before, **given))


def check_definitions(config: Config) -> Config:
    """Nothing in the architecture's file may be ignored in silence. Returns the config."""
    if path := users_file(config):
        module, of_config = files_of(config)[-1], Found()
        follow(module, "Config", of_config)
        used = {name for file, name in find_edits(config).used | of_config.keys() if file == path}
        shipped = {file: statements(x.__source__) for file, x in FILES.items()}
        for name, statement in statements(module["__source__"]).items():
            if name in used or not statement.names or any(x.get(name) == statement for x in shipped.values()):
                continue
            if name in config.arch.new_kernels:
                warn(f"{path} defines {name}, which the step never calls; check its spelling, or call it in the block")
            elif files := [file for file in shipped if name in shipped[file]]:
                fix = f"also define the functions that use it, or edit it in {files[0]}"
                raise UserError(f"{path} defines {name}, but an architecture cannot replace that; {fix}")
        if not used:
            raise UserError(f"--architecture {path} defines nothing that the trainer uses; see docs/24-llama.md")
    return config
