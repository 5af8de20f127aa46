"""The application around the four files: flags, data, formats, checkpoints, fast twins, offload and planning.

    model = llmpy.load("gpt2")
    llmpy.generate(model, "Once upon", 20)
    llmpy.train(model="tiny", num_iterations=50)

docs/python.md describes the API, and docs/contributing.md has a map of this folder. Modules are imported on first use.
"""

import importlib.util
from typing import TYPE_CHECKING

from llmpy import imports

if TYPE_CHECKING:
    from llmpy.api import *

__all__ = ["load", "train", "generate", "chat", "save", "export", "weight", "gradient", "activations"]
__all__ += ["import_transformers", "LanguageModel", "Stopped", "UserError"]


def __getattr__(name: str) -> object:
    if name in __all__:
        return getattr(importlib.import_module("llmpy.api"), name)
    if name in imports.FOUR_FILES:
        return importlib.import_module(f"llmpy.{name}" if imports.INSTALLED else name)
    if not name.startswith("_") and importlib.util.find_spec(f"llmpy.{name}"):
        return importlib.import_module(f"llmpy.{name}")
    raise AttributeError(f"module 'llmpy' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
