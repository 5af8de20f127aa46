"""Decides which file a module name leads to: one of the four files, a reader's copy, or a module that has moved."""

import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

FOUR_FILES = ("train_gpt2", "kernels", "dist", "profile_utils")
INSTALLED = Path(__file__).with_name("kernels.py").exists()  # the wheel has them in here; a checkout, one folder up
_TRAINER = "llmpy.train_gpt2" if INSTALLED else "train_gpt2"


def _released() -> ModuleType:
    return importlib.import_module("llmpy._released")


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Finds the modules that have no file in llmpy: the four files of a checkout, and those of an earlier release."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package == "llmpy" and (module in FOUR_FILES or ("." not in module and _released().had_module(name))):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        name, short = module.__name__, module.__name__.removeprefix("llmpy.")
        sys.modules[name] = importlib.import_module(short) if short in FOUR_FILES else _released().old_module(name)


def install() -> None:
    sys.meta_path.append(_Aliases())  # last, so it is asked only for what is not a file


class _Reorganised(ModuleType):
    """A module of an earlier release, some of whose names are now defined in other files."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") and name != "__all__":  # Python asks for these, even in the middle of an import
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return _released().find(self.__name__, name)

    def __setattr__(self, name: str, value: object) -> None:
        """In a package that used to be one file, a patched name must also change in the package's files."""
        if name in vars(self):
            for file in vars(self).values():
                is_our_file = isinstance(file, ModuleType) and file.__name__.startswith(f"{self.__name__}.")
                if is_our_file and vars(file).get(name) is vars(self)[name]:
                    setattr(file, name, value)
        super().__setattr__(name, value)


def keep_released_names(module: str) -> None:
    sys.modules[module].__class__ = _Reorganised


def use_trainer(trainer: str) -> None:
    """Makes llmpy use this file as train_gpt2. It may be a renamed copy, or a copy beside an installed llmpy."""

    def is_this_file(module: ModuleType | None) -> bool:
        return Path(getattr(module, "__file__", None) or "").resolve() == Path(trainer).resolve()

    if _TRAINER in sys.modules:
        if not is_this_file(sys.modules[_TRAINER]):
            raise ImportError(f"llmpy is already using {sys.modules[_TRAINER].__file__}; run {trainer} in a new Python")
        return
    if INSTALLED and Path(trainer).resolve().parent != Path(__file__).resolve().parent:
        sys.modules.update({f"llmpy.{name}": sys.modules[name] for name in FOUR_FILES[1:]})  # the copy's imports
    for name in "__main__", Path(trainer).stem:
        if is_this_file(sys.modules.get(name)):
            sys.modules[_TRAINER] = sys.modules[name]
            return
    spec = importlib.util.spec_from_file_location(_TRAINER, trainer)  # a profiler runs a file without making a module
    assert spec and spec.loader
    sys.modules[_TRAINER] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_TRAINER])


def main(argv: list[str] | None, trainer: str) -> int:
    use_trainer(trainer)
    if "llmpy._released" in sys.modules:
        _released().warn_of_patches()
    return importlib.import_module("llmpy.run").command(argv)


def main_of_an_old_copy(argv: list[str] | None, trainer: str) -> int:
    use_trainer(trainer)
    _released().adopt_old_files()
    return main(argv, trainer)


def moved_from_trainer(trainer: str, name: str) -> object:
    try:
        use_trainer(trainer)
    except ImportError as error:
        raise AttributeError(f"{trainer} has no attribute {name!r}") from error
    return _released().find("train_gpt2", name)
