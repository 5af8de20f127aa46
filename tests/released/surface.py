"""Lists what a checkout offers to programs: python tests/released/surface.py CHECKOUT > tests/released/COMMIT.txt

One line for each promised name, with the parameters of those that are called, and one for each flag. A release promises
the public names of the four files, llmpy.__all__ and the flags. 4f80e46 and e86acbd also promised the public names of
every module in llmpy/ and dev/ whose own name had no underscore, so their lists are longer.
"""

import ast
import dataclasses
import importlib
import inspect
import sys
from pathlib import Path


def parameters(function):
    """The signature without its annotations, and with `...` for a default that is not a literal."""

    def bare(p):
        literal = p.default is p.empty or isinstance(p.default, int | float | str | tuple | None)
        return p.replace(annotation=p.empty, default=p.default if literal else ...)

    return inspect.Signature([bare(p) for p in inspect.signature(function).parameters.values()])


def _defined(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                yield from ((name.id, node) for name in ast.walk(target) if isinstance(name, ast.Name))


def _lines(prefix, owner, body):
    for name, node in _defined(body):
        if name.startswith("_") and name != "__call__":
            continue
        value = getattr(owner, name, None)
        built = isinstance(node, ast.ClassDef) and (dataclasses.is_dataclass(value) or "__init__" in vars(value))
        called = isinstance(node, ast.FunctionDef) and callable(value)
        protocol = getattr(value, "_is_protocol", False)
        yield f"{prefix}{name}{parameters(value) if called or (built and not protocol) else ''}"
        if isinstance(node, ast.ClassDef):
            methods = [member for member in node.body if isinstance(member, ast.FunctionDef)]
            yield from _lines(f"{prefix}{name}.", value, methods)


def main(root):
    sys.path.insert(0, str(root))
    for path in sorted(root.glob("*.py")):
        print(*_lines(f"{path.stem}:", importlib.import_module(path.stem), ast.parse(path.read_bytes()).body), sep="\n")
    package = importlib.import_module("llmpy")
    for name in getattr(package, "__all__", []):
        value = getattr(package, name)
        print(f"llmpy:{name}{parameters(value) if name != 'UserError' else ''}")
    flags = importlib.import_module("llmpy.flags")
    for usage, _ in (row for rows in flags.described().values() for row in rows):
        print(f"{usage} = {flags.DEFAULTS[usage.split()[0][2:]]!r}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
