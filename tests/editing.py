"""Ways for a test to edit kernels.py and train_gpt2.py: in this process, as a notebook does, or in a copy."""

import inspect
import itertools
import linecache
import shutil
import subprocess

import kernels
import train_gpt2
from tests.helpers import ROOT

_cells = itertools.count(1)

WINDOW = "    return (q @", "    future |= torch.ones_like(future).tril_(-32)\n    return (q @"  # for kernels._scores
MULT = "the longest sequence\n", "\n    mult: float = 1.0\n"  # for train_gpt2.py, with no backward
MULT += "    return lnf\n", "    return lnf * config.mult\n"

LLAMA = (ROOT / "llmpy/architectures/llama.py").read_text(encoding="utf-8")
SMALL = {"n_layer": 1, "n_embd": 16, "n_head": 2, "device": "cpu"}
RELU = """
def gelu_forward(x):
    return x.relu()

def gelu_backward(dout, x, db):
    db += (dout * (x > 0)).sum(0)
    return dout * (x > 0)
"""
DROPOUT = """
def dropout_forward(x, p):
    mask = (torch.rand(x.shape) >= p).to(x.dtype) / (1 - p)
    return x * mask, mask

def dropout_backward(dout, mask):
    return dout * mask
"""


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


def add_dropout(monkeypatch, rate):
    """After each block's MLP. `rate` is an expression of train_gpt2.forward's."""
    define(monkeypatch, kernels, DROPOUT)
    drawn = f"        branch, s.mask = k.dropout_forward(branch, {rate})\n        x = s.x2\n"
    edit(monkeypatch, train_gpt2, "forward", "        x = s.x2\n", drawn)
    edit(monkeypatch, train_gpt2, "block_backward", "(dout, s.gelu", "(k.dropout_backward(dout, s.mask), s.gelu")
    edit(monkeypatch, train_gpt2, "drop_activations", "x1=s.x1", "x1=s.x1, mask=s.mask")
    edit(monkeypatch, train_gpt2, "restore_activations", "_, s = ", "mask = s.mask\n        _, s = ")
    edit(monkeypatch, train_gpt2, "restore_activations", "        return s", "        s.mask = mask\n        return s")


def checkout(folder):
    """A copy of all that runs."""
    for name in "llmpy", "dev":
        shutil.copytree(ROOT / name, folder / name)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, folder)
    return folder


def clone(folder):
    """A copy of all that installs."""
    checkout(folder)
    for name in "pyproject.toml", "README.md", "LICENSE", "Makefile", ".gitignore":
        shutil.copy(ROOT / name, folder)
    return folder


def patched(folder, name):
    subprocess.run(["git", "apply", ROOT / f"dev/patches/{name}.patch"], cwd=checkout(folder), check=True)
    return folder


def written(folder, text, name="mine.py"):
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


def edit_file(path, *changes):
    path.write_text(replaced(path.read_text(encoding="utf-8"), *changes), encoding="utf-8")
