"""From --architecture and --config to a Config: runs the user's file, and sets the fields."""

import ast
import dataclasses
import hashlib
import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import dist
import kernels
import profile_utils
import train_gpt2
from dist import UserError
from llmpy.architectures import llama
from llmpy.architectures.defaults import default_kernels
from llmpy.architectures.definitions import (
    DEFINITIONS,
    GPT2_FIELDS,
    LLAMA_FIELDS,
    FunctionsIn,
    family,
    module_of,
    stock_fields,
    tables,
    users_file,
)
from llmpy.architectures.digests import defined_by, imported_text, is_a_library, of_statements
from llmpy.architectures.edits import added_fields, find_edits, with_saved_fields
from llmpy.architectures.sources import source_copy
from llmpy.console import warn
from llmpy.imports import FOUR_FILES
from train_gpt2 import Config

SHIPPED_ARCHITECTURES = ("gpt2", "llama")  # any other value of --architecture is a file
_TITLES = {"gpt2": "GPT-2", "llama": "Llama"}
_FOUR = dict(zip(FOUR_FILES, (train_gpt2, kernels, dist, profile_utils)))
_TRUTH = {"0": False, "1": True, "false": False, "true": True}
_READERS: dict[str, Any] = {"bool": lambda text: _TRUTH[text.lower()], "int": int, "float": float}
_READERS["str"] = lambda text: text if re.fullmatch(r"[\w./+-]+", text) else str(ast.literal_eval(text))
_WANTED = {"bool": "0 or 1", "int": "a whole number", "float": "a number", "str": "one word, or text in quotes"}


def config_class(architecture: str) -> type[Config]:
    """A file is read anew at each call, so the latest edit runs."""
    if architecture == "gpt2":
        return train_gpt2.Config
    if architecture == "llama":
        return llama.Config
    module = _run(Path(os.path.abspath(architecture)))
    theirs = module.get("Config", Config)
    if not (isinstance(theirs, type) and set(GPT2_FIELDS) <= getattr(theirs, "__dataclass_fields__", {}).keys()):
        raise UserError(f"Config in {architecture} lacks GPT-2's fields; make it a subclass of train_gpt2.Config")
    if "__dataclass_fields__" not in vars(theirs):
        raise UserError(f"Config in {architecture} is not a dataclass; put @dataclass(frozen=True) above it")
    untyped = vars(theirs).keys() - inspect.get_annotations(theirs).keys()
    if bare := sorted(untyped & vars(theirs)["__dataclass_fields__"].keys()):
        fix = f"give it a type, as in {bare[0]}: {type(vars(theirs)[bare[0]]).__name__} = {vars(theirs)[bare[0]]!r}"
        raise UserError(f"a dataclass would ignore {bare[0]} in the Config of {architecture}; {fix}")
    bases = (theirs,) if issubclass(theirs, Config) else (theirs, Config)
    module["Config"] = type("Config", bases, {"arch": FunctionsIn(module), "__module__": module["__name__"]})
    return module["Config"]


def _run(path: Path) -> dict[str, Any]:
    """Runs a file as a module, and returns its globals."""
    source = path.read_bytes()
    module = ModuleType(f"llmpy_architecture_{hashlib.sha256(source).hexdigest()[:12]}")
    sys.modules[module.__name__] = module
    try:
        with _importing_from(path.parent) as helpers:
            vars(module).update(__file__=str(path), __source__=source, __helpers__=helpers)
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:  # anything that their code can raise
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        problem = f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")
        raise UserError(f"--architecture {path} does not load: {problem}; correct it") from error
    return vars(module)


@contextmanager
def _importing_from(folder: Path) -> Iterator[list[dict[str, Any]]]:
    """Inside the `with`, imports find our four files, and then the files in this folder before any others.

    Afterwards Python forgets the files that it imported from the folder, so the next architecture gets its own. The
    list that is yielded then holds their globals.
    """

    def is_the_users(name: str) -> bool:
        return name.partition(".")[0] not in (*FOUR_FILES, "llmpy", "__main__") and not is_a_library(name)

    def file_of(name: str) -> Path:
        return Path(getattr(sys.modules[name], "__file__", None) or "").absolute()

    beside = {name: folder / f"{name}.py" for name in list(sys.modules) if is_the_users(name)}
    elsewhere = [name for name, path in beside.items() if path.exists() and path.resolve() != file_of(name).resolve()]
    hidden = {name: sys.modules.pop(name) for name in elsewhere}
    hidden |= {name: sys.modules[name] for name in FOUR_FILES if name in sys.modules}  # installed, they are not ours
    before, helpers = set(sys.modules), list[dict[str, Any]]()
    sys.modules.update(_FOUR)
    sys.modules.update({f"llmpy.{name}": module for name, module in _FOUR.items()})  # as the wheel's llama.py has them
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    caching, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # that cache can miss a quick edit
    try:
        yield helpers
    finally:
        sys.dont_write_bytecode = caching
        sys.path.remove(str(folder))
        new = [name for name in sys.modules.keys() - before if is_the_users(name)]
        helpers += [vars(sys.modules.pop(name)) for name in sorted(new) if file_of(name).is_relative_to(folder)]
        for name in _FOUR.keys() - hidden.keys():
            del sys.modules[name]
        sys.modules.update(hidden)
        for helper in helpers:
            imported_text(helper)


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
            fix = f"its fields are {', '.join(kinds)}"
            fix += ". For Llama's, add --architecture llama" if name in LLAMA_FIELDS else ""
            fix += f". To make {name} a field, give it a type, as in {name}: float = 1" if hasattr(cls, name) else ""
            raise UserError(f"--config sets {name}, which this architecture's Config does not have; {fix}")
        try:
            found[name] = _READERS.get(kinds[name], ast.literal_eval)(value)
        except (ValueError, KeyError, SyntaxError) as error:
            fix = f"give {_WANTED.get(kinds[name], 'a Python value')}, and put a comma between fields"
            raise UserError(f"--config sets {name} to {value!r}; {fix}") from error
        if name in GPT2_FIELDS and found[name] < 1:
            raise UserError(f"--config sets {name} to {value}; give a whole number, 1 or more")
    return found


def scratch_config(shape: Config, architecture: str, fields: str, name: str) -> Config:
    """The config of a model that starts from random weights. `shape` is the preset's, and `name` its name."""
    cls = config_class(architecture or "gpt2")
    given = field_values(cls, fields)
    config = cls(**{"L": shape.L, "NH": shape.NH, "C": shape.C, "V": shape.V} | given)
    _report_what_is_not_used(config, given.keys(), name)
    return config


def stored_config(
    stored: Config, saved: dict[str, str], architecture: str, fields: str, name: str, earlier: str, resuming: bool
) -> Config:
    """The config for the weights of the model `name`, whose files give the shape `stored` and the edits `saved`.

    `fields` is this run's --config, and `earlier` is that of the run that made the model.
    """
    cls, theirs = config_class(architecture or family(stored)), family(stored)
    has_llamas = cls is not train_gpt2.Config and set(LLAMA_FIELDS) <= cls.__dataclass_fields__.keys()
    if has_llamas != (theirs == "llama"):
        raise UserError(
            f"{name} holds the weights of a {_TITLES[theirs]}, and --architecture {architecture} is not one; "
            "drop that flag, or start from random weights with a preset such as --model d12"
        )
    before = with_saved_fields(cls(**{field: getattr(stored, field) for field in stock_fields(stored)}), saved)
    given = field_values(cls, fields)
    for field, value in given.items():
        if resuming and value != getattr(before, field):
            raise UserError(
                f"--config sets {field} to {value!r}, and {name} was trained with {getattr(before, field)!r}; "
                "drop the flag to resume, or give another --output_dir"
            )
        fixed = field in ("L", "NH", "C", "V", "tied") and value != getattr(before, field)
        if fixed or _reshapes(before, dataclasses.replace(before, **{field: value})):
            raise UserError(
                f"--config {field}={value} would change the shape of the weights in {name}, which has "
                f"{field}={getattr(before, field)}; drop it, or start from random weights with a preset"
            )
    config = dataclasses.replace(before, **given)
    _report_what_is_not_used(config, {*given, *re.findall(r"(\w+)=", earlier)}, name)
    return config


def _reshapes(before: Config, after: Config) -> bool:
    pairs = zip(tables(before), tables(after))
    return any(tuple(old[name]) != tuple(new[name]) for old, new in pairs for name in old.keys() & new.keys())


def _report_what_is_not_used(config: Config, given: Collection[str], name: str) -> None:
    """No default and no definition of the user's may be ignored in silence."""
    shipped = llama.Config if family(config) == "llama" else Config
    stock = stock_fields(config)
    for field in dataclasses.fields(config):
        value, default = getattr(config, field.name), field.default
        is_theirs = field.name not in stock or default != shipped.__dataclass_fields__[field.name].default
        if is_theirs and default not in (dataclasses.MISSING, value) and field.name not in given:
            warn(f"{name} has Config.{field.name} = {value!r}, which is used, not {default!r}")
    if new := [name for name in added_fields(config) if name in given]:
        k = default_kernels(config)
        code = b"".join(source_copy(config, k, find_edits(config, k)).values()).decode(errors="replace")
        for name in [name for name in new if len(re.findall(rf"\b{name}\b", code)) == 1]:  # just its definition
            warn(f"--config sets {name}, but no code reads that field")
    check_definitions(config)


def check_definitions(config: Config) -> None:
    """Follows the names in the file from those that the trainer uses. What that does not reach has no effect."""
    if not (path := users_file(config)):
        return
    module, called = module_of(config), find_edits(config).called
    source = imported_text(module)
    if module["Config"].__mro__[1] is Config and not module.keys() & {*DEFINITIONS, *called}:
        fix = f"define a kernel of kernels.py, a Config, or any of {', '.join(DEFINITIONS)}"
        raise UserError(f"--architecture {path} defines nothing that the trainer uses; {fix}")
    mentions: dict[str, set[str]] = {}
    for statement in ast.parse(source).body:
        for name in defined_by(statement).split(", "):
            mentions.setdefault(name, set()).update(x.id for x in ast.walk(statement) if isinstance(x, ast.Name))
    used = {*DEFINITIONS, *called, "Config", "other statements"}
    while more := {name for one in used for name in mentions.get(one, ())} - used:
        used |= more
    shipped = {Path(file.__file__ or "").name: file for file in (train_gpt2, kernels, llama)}
    texts = {home: of_statements(imported_text(vars(file))) for home, file in shipped.items()}
    for defined, digest in of_statements(source).items():
        if any(ours.get(defined) == digest for ours in texts.values()):
            continue
        for name in [name for name in defined.split(", ") if name in module and name not in used]:
            if name in config.arch.new_kernels:
                warn(f"{path} defines {name}, which the step never calls; check its spelling, or call it in the block")
            elif homes := [home for home in texts if any(name in key.split(", ") for key in texts[home])]:
                fix = f"also define the functions that use it, or edit it in {homes[0]}"
                raise UserError(f"{path} defines {name}, but an architecture cannot replace that; {fix}")
