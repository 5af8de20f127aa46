"""The application around the four files: flags, data, formats, checkpoints, fast twins, offload and planning.

    model = llmpy.load("gpt2")
    llmpy.generate(model, "Once upon", 20)
    llmpy.train(model="tiny", num_iterations=50)

docs/python.md has the rest. This file only decides which module a name leads to, and imports none before it is asked.
"""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llmpy._api import (
        LanguageModel,
        Stopped,
        UserError,
        activations,
        generate,
        gradient,
        import_transformers,
        load,
        save,
        train,
        weight,
    )

__all__ = ["load", "train", "generate", "save", "weight", "gradient", "activations", "import_transformers"]
__all__ += ["LanguageModel", "Stopped", "UserError"]

_FOUR_FILES = ("train_gpt2", "kernels", "dist", "profile_utils")
_INSTALLED = Path(__file__).with_name("kernels.py").exists()  # the wheel has them in here; a checkout, one folder up
_TRAINER = "llmpy.train_gpt2" if _INSTALLED else "train_gpt2"


def __getattr__(name: str) -> object:
    if name in __all__:
        return getattr(importlib.import_module("llmpy._api"), name)
    if name in _FOUR_FILES or (not name.startswith("_") and importlib.util.find_spec(f"llmpy.{name}")):
        return importlib.import_module(f"llmpy.{name}")
    raise AttributeError(f"module 'llmpy' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Finds the modules that have no file here: in a checkout the four files, and those of an earlier release."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package == "llmpy" and (module in _FOUR_FILES or name in _released_names().MOVED):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        name, short = module.__name__, module.__name__.removeprefix("llmpy.")
        sys.modules[name] = importlib.import_module(short) if short in _FOUR_FILES else _released_names().Module(name)


sys.meta_path.append(_Aliases())  # last, so it is asked only for what is not a file


def _released_names() -> ModuleType:
    return importlib.import_module("llmpy._released")


def _moved_from(module: str) -> Callable[[str], object]:
    """A module's __getattr__, which finds the names that it had in an earlier release."""

    def find(name: str) -> object:
        if name.startswith("_") and name != "__all__":  # Python asks for these, in the middle of importing too
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return _released_names().find(module, name)

    return find


def _adopt(trainer: str) -> None:
    """Makes this file our train_gpt2. It may be an edited copy, under another name or beside an installed llmpy."""

    def is_it(module: ModuleType | None) -> bool:
        return Path(getattr(module, "__file__", None) or "").resolve() == Path(trainer).resolve()

    if _TRAINER in sys.modules:
        if not is_it(sys.modules[_TRAINER]):
            raise ImportError(f"llmpy is already using {sys.modules[_TRAINER].__file__}; run {trainer} in a new Python")
        return
    if _INSTALLED and Path(trainer).resolve().parent != Path(__file__).resolve().parent:
        sys.modules.update({f"llmpy.{name}": sys.modules[name] for name in _FOUR_FILES[1:]})  # those that it imported
    for name in "__main__", Path(trainer).stem:
        if is_it(sys.modules.get(name)):
            sys.modules[_TRAINER] = sys.modules[name]
            return
    spec = importlib.util.spec_from_file_location(_TRAINER, trainer)  # a profiler runs a file without making a module
    assert spec and spec.loader
    sys.modules[_TRAINER] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_TRAINER])


def _main(argv: list[str] | None, trainer: str) -> int:
    _adopt(trainer)
    if "llmpy._released" in sys.modules:
        _released_names().warn_of_patches()
    return importlib.import_module("llmpy._run").command(argv)


def _moved_out_of(trainer: str, name: str) -> object:
    try:
        _adopt(trainer)
    except ImportError as error:
        raise AttributeError(f"{trainer} has no attribute {name!r}") from error
    return _released_names().find("train_gpt2", name)
