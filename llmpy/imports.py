"""Makes llmpy use the trainer that was started, which may be a reader's copy of train_gpt2.py."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

FOUR_FILES = ("train_gpt2", "kernels", "dist", "profile_utils")
INSTALLED = Path(__file__).with_name("kernels.py").exists()  # the wheel has them in here; a checkout, one folder up
_TRAINER = "llmpy.train_gpt2" if INSTALLED else "train_gpt2"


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
    return importlib.import_module("llmpy.run").command(argv)
