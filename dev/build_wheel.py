"""What hatchling runs to build the wheel: it puts the four files inside the package, and has imports find them there.

Installed at the top level, `kernels` would hide the package of that name that transformers imports. So in the wheel's
copy of each file, `import kernels` reads `from llmpy import kernels`, and `from dist import` reads `from llmpy.dist
import`. Nothing else changes, line numbers included.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_FOUR_FILES = ("train_gpt2", "kernels", "dist", "profile_utils")


def _relocated(code: str) -> str:
    names = "|".join(_FOUR_FILES)
    code = re.sub(rf"^( *)from ({names}) import", r"\1from llmpy.\2 import", code, flags=re.M)
    return re.sub(rf"^( *)import ({names})\b", r"\1from llmpy import \2", code, flags=re.M)


class _Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder, root = tempfile.TemporaryDirectory(), Path(self.root)
        if version == "editable":  # it runs the checkout's own files
            return
        for path in [*root.glob("llmpy/**/*.py"), *(root / f"{name}.py" for name in _FOUR_FILES)]:
            inside = "llmpy/" + path.relative_to(root).as_posix().removeprefix("llmpy/")
            copy = Path(self._folder.name) / inside
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(_relocated(path.read_text(encoding="utf-8")), encoding="utf-8")
            build_data["force_include"][str(copy)] = inside

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
