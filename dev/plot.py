"""Draws the metrics of runs side by side: python -m dev.plot RUN... [--x tokens] [--output plot.png]"""

import argparse
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from dist import UserError
from llmpy.console import safe_printing
from llmpy.run_folder import read_metrics

PANELS = {"loss": "training loss", "val_loss": "validation loss", "grad_norm": "gradient norm"}
PANELS |= {"tokens_per_s": "tokens/s", "hellaswag": "HellaSwag accuracy"}
_AXES = {"step": "step", "tokens": "tokens trained on", "time": "seconds in training steps"}


def new_figure(width: float, height: float) -> Any:
    """A figure from matplotlib, which is optional. It needs no screen."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UserError("drawing needs matplotlib; run pip install matplotlib") from error
    return Figure(figsize=(width, height), dpi=100, layout="constrained")


def read(run: Path) -> list[dict[str, Any]]:
    """A run that is going on may have half a line at its end."""
    path = run / "metrics.jsonl" if run.is_dir() else run
    if not path.is_file():
        raise UserError(f"{path} does not exist; give the --output_dir of a run")
    if not (rows := list(read_metrics(path).values())):
        raise UserError(f"{path} holds no steps; give the --output_dir of a run that has begun")
    return rows


def _positions(rows: list[dict[str, Any]], x: str) -> list[float]:
    """Where each row lies. Tokens and seconds add up over the steps, whatever a resume has changed."""
    if x == "step":
        return [row["step"] for row in rows]
    found, total, done = [], 0.0, 0
    for row in rows:
        if row.get("ms") and row.get("tokens_per_s"):
            each = row["ms"] / 1000 if x == "time" else round(row["tokens_per_s"] * row["ms"] / 1000)
            total, done = total + each * (row["step"] - done), row["step"]  # a lost step counts as this one does
        found.append(total)
    return found


def draw(runs: dict[str, list[dict[str, Any]]], x: str = "step") -> Any:
    rows_of_all = [row for rows in runs.values() for row in rows]
    panels = {key: title for key, title in PANELS.items() if any(row.get(key) is not None for row in rows_of_all)}
    if not panels:
        raise UserError("these runs hold no finite number to draw; give the --output_dir of one that has trained")
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    lines = math.ceil(len(panels) / columns)
    figure, places = new_figure(5 * columns, 3 * lines), {name: _positions(rows, x) for name, rows in runs.items()}
    for n, (key, title) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, columns, n, sharex=figure.axes[0] if figure.axes else None)
        for i, (name, rows) in enumerate(runs.items()):
            points = [(place, row[key]) for place, row in zip(places[name], rows) if key in row]
            at, values = np.array(points, float).reshape(-1, 2).T
            width = max(1, len(at) // 50)  # a running mean, over the faint raw values
            axes.plot(at, values, color=f"C{i}", alpha=0.25, linewidth=0.7)
            if len(at):
                means = [np.convolve(line, np.ones(width) / width, "valid") for line in (at, values)]
                axes.plot(*means, color=f"C{i}", label=name, marker="o" if len(at) < 30 else None, markersize=3)
        axes.set(title=title, yscale="log" if key == "grad_norm" else "linear")
        axes.set_ylim(bottom=0 if key == "tokens_per_s" else None)
        axes.grid(alpha=0.3)
    figure.supxlabel(_AXES[x])
    drawn = {line.get_label(): line for axes in figure.axes for line in axes.lines if line.get_label() in runs}
    figure.axes[0].legend(drawn.values(), drawn)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="an output folder, or its metrics.jsonl")
    parser.add_argument("--x", choices=_AXES, default="step", help="the horizontal axis (default: step)")
    parser.add_argument("--output", type=os.path.expanduser, default="plot.png")
    args = parser.parse_args(argv)
    try:
        draw({run: read(Path(run)) for run in args.runs}, args.x).savefig(args.output)
    except (UserError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    with safe_printing():
        print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
