"""Draws loss, validation loss, gradient norm and throughput: python -m dev.plot RUN... [--output plot.png]"""

import argparse
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dist import UserError
from llmpy.plan import new_figure

PANELS = {"loss": "training loss", "val_loss": "validation loss", "grad_norm": "gradient norm"}
PANELS |= {"tokens_per_s": "tokens/s"}


def read(run: Path) -> list[dict[str, Any]]:
    """A run that is going on may have half a line at its end."""
    path = run / "metrics.jsonl" if run.is_dir() else run
    if not path.is_file():
        raise UserError(f"{path} does not exist; give the --output_dir of a run")
    rows = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            rows.append(json.loads(line))
    if not (rows := [row for row in rows if isinstance(row, dict) and "step" in row]):
        raise UserError(f"{path} holds no steps; give the --output_dir of a run that has begun")
    return rows


def draw(runs: dict[str, list[dict[str, Any]]]) -> Any:
    figure = new_figure(10, 6)
    for axes, (key, title) in zip(figure.subplots(2, 2, sharex=True).flat, PANELS.items()):
        for i, (name, rows) in enumerate(runs.items()):
            steps, values = np.array([(row["step"], row[key]) for row in rows if key in row], float).reshape(-1, 2).T
            width = max(1, len(steps) // 50)  # a running mean, over the faint raw values
            axes.plot(steps, values, color=f"C{i}", alpha=0.25, linewidth=0.7)
            if len(steps):
                means = [np.convolve(x, np.ones(width) / width, "valid") for x in (steps, values)]
                axes.plot(*means, color=f"C{i}", label=name, marker="o" if len(steps) < 30 else None, markersize=3)
        axes.set(title=title, yscale="log" if key == "grad_norm" else "linear")
        axes.set_ylim(bottom=0 if key == "tokens_per_s" else None)
        axes.grid(alpha=0.3)
    figure.supxlabel("step")
    figure.axes[0].legend()
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="an output folder, or its metrics.jsonl")
    parser.add_argument("--output", type=os.path.expanduser, default="plot.png")
    args = parser.parse_args(argv)
    try:
        draw({run: read(Path(run)) for run in args.runs}).savefig(args.output)
    except (UserError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
