"""Computes a short hash of a function, its digest, which changes when the function's code changes.

A digest covers the helpers and constants that the function uses, as they are in memory now. Comments, docstrings,
annotations, formatting and the version of Python make no difference.
"""

import ast
import dis
import hashlib
import importlib
import inspect
import linecache
import sys
from argparse import Namespace
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "simple", "kind", "ctx"}
_PLAIN = int | float | str | bytes | range | torch.dtype | None


class Digest:
    """The digest of a function, class or value. The globals named in `apart` are left out of it."""

    def __init__(self, value: object, apart: Collection[str] = ()) -> None:
        self._apart, self._seen = apart, list[object]()
        self.names: set[str] = set()  # every global and attribute that the code mentions
        self.modules: list[dict[str, Any]] = []  # the globals of every module that was reached
        self.cells: list[str] = []  # the text of any code that is in no module's file, as in a notebook
        self.outdated: set[str] = set()  # the files that do not hold the code that was reached in them
        self.integers: set[int] = set()  # every whole number in the code, and in the values that it uses
        self.constants: dict[str, str] = {}  # the global numbers and strings that the code uses
        self.value = _short(self._read(value))

    def _read(self, value: object, names: Collection[str] = ()) -> object:
        """`names` are the names that the current function uses. Only those are read from a module."""
        if isinstance(value, _PLAIN):
            self.integers |= {value} if type(value) is int else set()
            return repr(value)
        if isinstance(value, torch.Tensor):
            raw = b"" if value.is_meta else value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
            return hashlib.sha256(raw).hexdigest()
        if isinstance(value, tuple):
            return [self._read(item) for item in value]
        if isinstance(value, dict | list | set | frozenset):  # tensors inside these are assumed to be a cache
            items = value.items() if isinstance(value, dict) else enumerate(value)
            kept = [(key, self._read(item)) for key, item in items if isinstance(item, _PLAIN) or callable(item)]
            return sorted(repr(item) for _, item in kept) if isinstance(value, set | frozenset) else kept
        if isinstance(value, ModuleType):
            if is_a_library(value.__name__):
                return value.__name__
            self.modules.append(vars(value))
            used = sorted(vars(value).keys() & names)
            return [(name, self._read(vars(value)[name], set(names) - {name})) for name in used]
        if any(value is other for other in self._seen):
            return "again"
        self._seen.append(value)
        if isinstance(value, FunctionType) and not _is_from_a_library(value):
            return self._function(value)
        if isinstance(value, type) and not is_a_library(value.__module__):
            members = {name: item for name, item in vars(value).items() if name[:2] != "__" or _has_source(item)}
            return [(name, self._read(members[name])) for name in sorted(members)]
        return self._wrapper(value)

    def _function(self, function: FunctionType) -> object:
        code, known = function.__code__, function.__globals__
        codes, source = list(_with_inner(code)), _source(function)
        text, is_in_source = _text(code, source)
        if code.co_filename == known.get("__file__"):
            self.modules.append(known)
            self.outdated |= set() if is_in_source else {code.co_filename}
        else:
            self.cells.append(str(source))
        used = {name for inner in codes for name in _used(inner, "LOAD_GLOBAL")}
        outside = {name: known[name] for name in used if name in known and name not in self._apart}
        self.constants |= {name: repr(x) for name, x in outside.items() if isinstance(x, _PLAIN)}
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with suppress(ValueError):  # the cell has no value yet
                outside[name] = cell.cell_contents
        for name in {name for inner in codes for name in _used(inner, "IMPORT_NAME")}:
            with suppress(ImportError):  # the function may handle this error itself
                outside[f"import {name}"] = importlib.import_module(name)
        names = {name for inner in codes for name in inner.co_names}
        self.names |= names
        literals = [x if isinstance(x, tuple | frozenset) else [x] for inner in codes for x in inner.co_consts]
        self.integers |= {x for group in literals for x in group if type(x) is int}
        reached = [(name, self._read(outside[name], names)) for name in sorted(outside)]
        return text, self._read(function.__defaults__), self._read(function.__kwdefaults__), reached

    def _wrapper(self, value: object) -> object:
        """Describes a library's function or an object by its name, and by any of the user's code that it holds."""
        held = [inspect.getattr_static(value, name, None) for name in ("__wrapped__", "fn")]
        if isinstance(value, partial):
            held = [value.func, value.args, value.keywords]
        elif isinstance(value, property):  # it has a __name__ only from Python 3.13
            return "property", self._read((value.fget,))
        elif isinstance(value, cached_property):
            held = [value.func]
        elif isinstance(value, MethodType | staticmethod | classmethod):
            held = [value.__func__]
        elif isinstance(value, SimpleNamespace | Namespace) or not is_a_library(type(value).__module__):
            held = [type(value), getattr(value, "__dict__", None)]
        return getattr(value, "__name__", type(value).__name__), self._read(tuple(held))


@lru_cache(16)
def of_statements(source: bytes) -> dict[str, str]:
    """A digest for each top-level statement of a file, by the name that it defines. It covers the text alone."""
    found: dict[str, list[object]] = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):  # the wheel takes the four files from llmpy
            module = (getattr(node, "module", None) or "").removeprefix("llmpy").lstrip(".")
            found.setdefault("the imports", []).extend((module, _syntax(alias)) for alias in node.names)
        elif syntax := _syntax([node]):
            found.setdefault(defined_by(node), []).append(syntax)
    return {name: _short(syntax) for name, syntax in found.items()}


@lru_cache(16)
def imported_names(source: bytes) -> set[str]:
    """The modules that a file's import statements name."""
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return plain | {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)}


def defined_by(statement: ast.stmt) -> str:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return statement.name
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
        return ", ".join(map(ast.unparse, getattr(target, "elts", [target])))
    return "other statements"


def _short(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def is_a_library(module: str) -> bool:
    """A library's functions are identified by name. Their code is not read."""
    package = module.partition(".")[0]
    installed = "-packages" in (getattr(sys.modules.get(package), "__file__", None) or "")
    return package in (*sys.stdlib_module_names, "torch") or (
        installed and not package.startswith(("llmpy", "__main__"))
    )


def _is_from_a_library(function: FunctionType) -> bool:
    return is_a_library(function.__globals__.get("__name__", ""))


def _has_source(value: object) -> bool:
    """False for the methods that Python and dataclasses generate, which differ between versions of Python."""
    if not isinstance(value, FunctionType) or _is_from_a_library(value) or value.__name__ == "__annotate__":
        return False
    return not hasattr(value, "__wrapped__") and bool(_source(value))


@cache
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _used(code: CodeType, instruction: str) -> set[str]:
    return {op.argval for op in _instructions(code) if op.opname == instruction and op.argval}


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


# ---------------------------------------------------------------------------------------------------------------------
# From code in memory to its source


def imported_text(module: dict[str, Any]) -> bytes:
    """A module's file as it was imported. If the file does not record that itself, it is read at the first call."""
    if "__source__" in module:
        return module["__source__"]
    record = vars(module["__spec__"]) if module.get("__spec__") else module  # a reload makes a new __spec__
    return record.get("__first_seen__") or record.setdefault("__first_seen__", text_on_disk(module))


def text_on_disk(module: dict[str, Any]) -> bytes:
    try:
        return Path(module.get("__file__") or "").read_bytes()
    except OSError:
        return b""


def _source(function: FunctionType) -> str | bytes:
    file = function.__code__.co_filename
    if file == function.__globals__.get("__file__"):
        return imported_text(function.__globals__)
    return "".join(linecache.getlines(file)) if file != "<string>" else ""


@cache
def _text(code: CodeType, source: str | bytes) -> tuple[str, bool]:
    """The digest of the function's syntax, and whether `source` compiles to this code. If not, the bytecode is used."""
    codes, nodes = _parsed(source)
    lines = [other.co_firstlineno for other in codes if other.co_name == code.co_name and _same(other, code)]
    found = nodes.get((code.co_name, lines[0]), []) if lines else []
    return _short((_syntax(found[0].args), _syntax(found[0].body)) if len(found) == 1 else _bytecode(code)), bool(lines)


@lru_cache(8)
def _parsed(source: str | bytes) -> tuple[list[CodeType], dict[tuple[str, int], list[ast.FunctionDef | ast.Lambda]]]:
    """A file's functions, compiled, and their syntax trees, keyed by name and first line."""
    try:
        tree = ast.parse(source)
        codes = list(_with_inner(compile(tree, "<digest>", "exec", dont_inherit=True)))
    except SyntaxError:  # a file that is half edited
        return [], {}
    nodes: dict[tuple[str, int], list[ast.FunctionDef | ast.Lambda]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            nodes.setdefault((node.name, (node.decorator_list or [node])[0].lineno), []).append(node)  # type: ignore[list-item]
        elif isinstance(node, ast.Lambda):
            nodes.setdefault(("<lambda>", node.lineno), []).append(node)
    return codes, nodes


def _same(a: CodeType, b: CodeType) -> bool:
    return _bytecode(a) == _bytecode(b)


def _bytecode(code: CodeType) -> object:
    constants = [_bytecode(x) if isinstance(x, CodeType) else repr(x) for x in code.co_consts]
    return code.co_code, constants, code.co_names, code.co_varnames


def _syntax(node: object) -> object:
    """Like ast.dump, but without docstrings, annotations, and the empty fields that versions of Python add."""
    if isinstance(node, list):
        return [
            _syntax(item) for item in node if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant))
        ]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.AnnAssign):
        return _syntax(ast.Assign([node.target], node.value)) if node.value else None
    if isinstance(node, ast.AST):
        fields = [(name, x) for name, x in ast.iter_fields(node) if name not in _IGNORED_FIELDS and x not in (None, [])]
        return type(node).__name__, [(name, _syntax(x)) for name, x in fields]
    return node
