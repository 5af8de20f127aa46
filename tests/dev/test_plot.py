"""python -m dev.plot"""

import pytest

from dev import plot
from tests.helpers import SAVING, cut_short, metrics, train


def test_plots_over_tokens_and_time_with_no_empty_panel(tokens, tmp_path):
    train(f"{tokens} --num_iterations 2 --val_loss_every 0", tmp_path / "a")
    assert [axes.get_title() for axes in plot.draw({"a": plot.read(tmp_path / "a")}).axes] == [
        "training loss", "gradient norm", "tokens/s",
    ]  # fmt: skip
    train(f"{tokens} --resume 1 --num_iterations 4 --total_batch_size 192 --val_loss_every 3", tmp_path / "a")
    train(f"{tokens} --num_iterations 2 --batch_size 2", tmp_path / "b")
    runs = {name: plot.read(tmp_path / name) for name in "ab"}

    def drawn(x, panel):
        return [line.get_xdata().tolist() for line in plot.draw(runs, x).axes[panel].lines if line.get_label() in runs]

    assert drawn("tokens", 0) == [[96, 192, 384, 576], [16, 32]] and drawn("tokens", 1) == [[384, 576], [0, 32]]
    assert drawn("time", 0)[0][-1] == pytest.approx(sum(metrics(tmp_path / "a", "ms")) / 1000)
    plot.main([str(tmp_path / "a"), str(tmp_path / "b"), "--x", "time", "--output", str(tmp_path / "plot.png")])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_plot(tokens, tmp_path):
    losses = train(f"{tokens} {SAVING}", tmp_path / "a")
    cut_short(f"{tokens} {SAVING} --val_loss_every 0", tmp_path / "b")
    figure = plot.draw({name: plot.read(tmp_path / name) for name in "ab"})
    assert list(figure.axes[0].lines[0].get_ydata()) == losses
    assert list(figure.axes[1].lines[0].get_xdata()) == [0, 4, 8]
    plot.main([str(tmp_path / "a"), str(tmp_path / "b"), "--output", str(tmp_path / "plot.png")])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="does not exist"):
        plot.main([str(tmp_path)])
