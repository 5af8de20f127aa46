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
from functools import cache, lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace

import torch

_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "simple", "kind", "ctx", "decorator_list"}
_PLAIN = int | float | str | bytes | range | torch.dtype | None


class Digest:
    """The digest of a function, class or value. The globals named in `apart` are left out of it."""

    def __init__(self, value: object, apart: Collection[str] = ()) -> None:
        self._apart, self._seen = apart, list[object]()
        self.codes: list[CodeType] = []  # the code of every function that was reached
        self.value = _short(self._read(value))

    def _read(self, value: object, names: Collection[str] = ()) -> object:
        """`names` are the names that the current function uses. Only those are read from a module."""
        if isinstance(value, _PLAIN):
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
            if _is_a_library(value.__name__):
                return value.__name__
            used = sorted(vars(value).keys() & names)
            return [(name, self._read(vars(value)[name], set(names) - {name})) for name in used]
        if any(value is other for other in self._seen):
            return "again"
        self._seen.append(value)
        if isinstance(value, FunctionType) and not _is_a_library(value.__globals__.get("__name__", "")):
            return self._function(value)
        if isinstance(value, type) and not _is_a_library(value.__module__):
            members = {name: item for name, item in vars(value).items() if name[:2] != "__" or _has_source(item)}
            return [(name, self._read(members[name])) for name in sorted(members)]
        return self._wrapper(value)

    def _function(self, function: FunctionType) -> object:
        code, known = function.__code__, function.__globals__
        self.codes += (codes := list(_with_inner(code)))
        used = {name for inner in codes for name in _used(inner, "LOAD_GLOBAL")}
        outside = {name: known[name] for name in used if name in known and name not in self._apart}
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with suppress(ValueError):  # the cell has no value yet
                outside[name] = cell.cell_contents
        for name in {name for inner in codes for name in _used(inner, "IMPORT_NAME")}:
            with suppress(ImportError):  # the function may handle this error itself
                outside[f"import {name}"] = importlib.import_module(name)
        names = {name for inner in codes for name in inner.co_names}
        reached = [(name, self._read(outside[name], names)) for name in sorted(outside)]
        return _text(code), self._read(function.__defaults__), self._read(function.__kwdefaults__), reached

    def _wrapper(self, value: object) -> object:
        """Describes a library's function or an object by its name, and by any of the user's code that it holds."""
        held = [inspect.getattr_static(value, name, None) for name in ("__wrapped__", "fn")]
        if isinstance(value, partial):
            held = [value.func, value.args, value.keywords]
        elif isinstance(value, property):
            held = [value.fget]
        elif isinstance(value, MethodType | staticmethod | classmethod):
            held = [value.__func__]
        elif isinstance(value, SimpleNamespace | Namespace) or not _is_a_library(type(value).__module__):
            held = [type(value), getattr(value, "__dict__", None)]
        return getattr(value, "__name__", type(value).__name__), self._read(tuple(held))


def of_files(*modules: ModuleType) -> str:
    """The digest of these files' text, without the imports, which the wheel rewrites."""
    statements = [node for module in modules for node in ast.parse(inspect.getsource(module)).body]
    return _short(_syntax([node for node in statements if not isinstance(node, ast.Import | ast.ImportFrom)]))


def _short(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def _is_a_library(module: str) -> bool:
    """A library's functions are identified by name. Their code is not read."""
    package = module.partition(".")[0]
    installed = "-packages" in (getattr(sys.modules.get(package), "__file__", None) or "")
    return package in (*sys.stdlib_module_names, "torch") or (installed and package not in ("llmpy", "__main__"))


def _has_source(value: object) -> bool:
    """False for the methods that Python and dataclasses generate, which differ between versions of Python."""
    return isinstance(value, FunctionType) and not hasattr(value, "__wrapped__") and bool(_source(value.__code__))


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
# From code in memory to its source. The file may have changed since the import, so it is compiled and compared


@cache  # the user may edit the file during a run, and the run's checkpoints must still describe the run
def _text(code: CodeType) -> str:
    node = definition(code)
    return _short(_bytecode(code) if node is None else (_syntax(node.args), _syntax(node.body)))


def definition(code: CodeType) -> ast.FunctionDef | ast.Lambda | None:
    """The syntax tree of this code, if the file on disk still defines exactly this code."""
    codes, nodes = _parsed(_source(code))
    lines = [other.co_firstlineno for other in codes if other.co_name == code.co_name and _same(other, code)]
    found = nodes.get((code.co_name, lines[0]), []) if lines else []
    return found[0] if len(found) == 1 else None


def _source(code: CodeType) -> str:
    linecache.checkcache(code.co_filename)
    return "".join(linecache.getlines(code.co_filename)) if code.co_filename != "<string>" else ""


@lru_cache(8)
def _parsed(source: str) -> tuple[list[CodeType], dict[tuple[str, int], list[ast.FunctionDef | ast.Lambda]]]:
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
