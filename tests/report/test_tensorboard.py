"""TensorBoard's files hold what metrics.jsonl holds."""

import json
import shutil
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from tests.helpers import metrics, refusal, train


def assert_mirrored(events, folder):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert set(events.Reload().Tags()["scalars"]) == {key for row in rows for key in row} - {"step", "version"}
    for key in events.Tags()["scalars"]:
        ours = [x for row in rows if key in row for x in (row["step"], row[key])]
        assert [x for event in events.Scalars(key) for x in (event.step, event.value)] == pytest.approx(ours, rel=1e-6)


def test_tensorboard_holds_what_the_metrics_hold_across_resumes(tokens, tmp_path, capsys, monkeypatch):
    folder = tmp_path / "run"
    train(f"{tokens} --num_iterations 6 --checkpoint_every 3 --val_loss_every 2 --keep_checkpoints 0", folder)
    (folder / "tensorboard").mkdir()
    SummaryWriter(folder / "tensorboard").close()  # the user's own
    left_open = EventAccumulator(str(folder / "tensorboard"))
    for options in "--tensorboard 1 --learning_rate 0.1", "--tensorboard 1 --num_iterations 5", "--num_iterations 8":
        if "8" not in options:
            shutil.rmtree(folder / "step_000006")  # so steps are taken back, and taken again with other losses
        before = {path: path.read_bytes() for path in folder.glob("tensorboard/*")}
        train(f"--device cpu --resume 1 {options}", folder)
        assert before and before == {path: path.read_bytes() for path in before}
        assert_mirrored(left_open, folder)
        assert_mirrored(EventAccumulator(str(folder / "tensorboard")), folder)
    shutil.rmtree(folder / "tensorboard")
    train("--device cpu --resume 1", folder)
    assert_mirrored(EventAccumulator(str(folder / "tensorboard")), folder)
    assert len(metrics(folder)) == 8
    assert "needs a folder" in refusal(f"{tokens} --tensorboard 1", capsys)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "pip install tensorboard" in refusal(f"{tokens} --tensorboard 1 --output_dir {tmp_path / 'b'}", capsys)


def test_a_folder_that_cannot_be_written_is_refused_before_training(tokens, tmp_path, capsys):
    (tmp_path / "tensorboard").touch()
    assert "cannot use" in refusal(f"{tokens} --tensorboard 1 --output_dir {tmp_path}", capsys)
