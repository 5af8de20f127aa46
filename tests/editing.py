"""Ways for a test to edit kernels.py and train_gpt2.py: in this process, as a notebook does, or in a copy."""

import inspect
import itertools
import linecache
import shutil

from tests.helpers import ROOT

_cells = itertools.count(1)

WINDOW = ".triu_(1)\n", ".triu_(1)\n    future |= torch.ones_like(future).tril_(-32)\n"  # for kernels._scores


def replaced(text, *changes):
    """`changes` are old text, new text, old text, and so on."""
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


def define(monkeypatch, module, text):
    """Runs definitions as a cell of a notebook does, and puts them into the module."""
    cell, found = f"cell {next(_cells)}", {}
    linecache.cache[cell] = len(text), None, text.splitlines(keepends=True), cell
    exec(compile(text, cell, "exec"), vars(module), found)
    for name, value in found.items():
        monkeypatch.setattr(module, name, value, raising=False)


def edit(monkeypatch, module, name, *changes):
    define(monkeypatch, module, replaced(inspect.getsource(getattr(module, name)), *changes))


def checkout(folder):
    """A copy of all that runs."""
    for name in "llmpy", "dev":
        shutil.copytree(ROOT / name, folder / name)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, folder)
    return folder


def edit_file(path, *changes):
    path.write_text(replaced(path.read_text(encoding="utf-8"), *changes), encoding="utf-8")
