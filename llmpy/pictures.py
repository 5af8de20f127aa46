"""matplotlib, which is optional, without a screen."""

from typing import Any

from llmpy.errors import UserError


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UserError("drawing needs matplotlib; run pip install matplotlib") from error
    return Figure(figsize=(width, height), dpi=100, layout="constrained")
