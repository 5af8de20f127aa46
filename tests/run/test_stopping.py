"""Signals, closed pipes and closed terminals: each saves, and none waits for a validation or a sample."""

import errno
import io
import os
import pty
import shlex
import signal
import subprocess
import sys

import pytest

import dist
import llmpy
import train_gpt2
from llmpy import checkpoints, inference
from tests.helpers import ROOT, SAVING, assert_identical, bare_ranks, checkpoint_names, finish, job, metrics, run, train


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.slow
def test_kills_hang_ups_closed_pipes_and_overlaps_resume_onto_the_curve(world, tmp_path):
    from dev import interrupt

    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        counts = interrupt.interrupt(tmp_path, world, rounds=5, seed=0)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert set(counts) == {*interrupt.KINDS, "runs"}


def test_a_closed_terminal(tokens, tmp_path):
    """The system sends the hang-up, and every print after it fails."""
    ours, theirs = pty.openpty()
    adopt = "import fcntl, signal, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); signal.signal(1, signal.SIG_DFL)"
    flags = shlex.split(f"{tokens} --num_iterations 1000000 --log_every 1 --output_dir {tmp_path / 'run'}")
    command = [sys.executable, "-c", f"{adopt}; import train_gpt2; raise SystemExit(train_gpt2.main())", *flags]
    process = subprocess.Popen(command, cwd=ROOT, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True)
    os.close(theirs)
    with open(ours, "rb") as terminal:
        next(line for line in terminal if b"| loss" in line)
    finish(process, timeout=60)
    assert checkpoint_names(tmp_path / "run")[-1] == f"step_{len(metrics(tmp_path / 'run')):06}"


def test_nohup_is_respected():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with dist.stop_requests() as signals:
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert signals == []


class Failing(io.StringIO):
    def __init__(self, number, after):
        super().__init__()
        self.number, self.after = number, after

    def write(self, text):
        if self.after in self.getvalue():
            raise OSError(self.number, os.strerror(self.number))
        return super().write(text)


def test_a_closed_pipe_stops_a_run_and_a_full_disk_does_not(tokens, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdout", Failing(errno.EPIPE, "step 2/"))
    assert (
        len(train(f"{tokens} {SAVING}", tmp_path / "pipe")) == 3
        and checkpoint_names(tmp_path / "pipe")[-1] == "step_000003"
    )
    assert "warning: stopped after step 3" in capsys.readouterr().err

    monkeypatch.setattr(sys, "stdout", Failing(errno.ENOSPC, ""))
    train(f"{tokens} {SAVING}", tmp_path / "full")
    assert checkpoint_names(tmp_path / "full")[-1] == "step_000008"
    for only_prints in "--inference_only 1", "--plan 1":
        assert run(f"{tokens} {only_prints}") == 1 and "cannot print the result" in capsys.readouterr().err

    monkeypatch.setattr(sys, "stdout", None)
    monkeypatch.setattr(sys, "stderr", Failing(errno.EIO, ""))
    assert len(train(f"{tokens} {SAVING} --input_val_bin ''", tmp_path / "none")) == 8  # which warns


def signal_in(monkeypatch, owner, name, when=lambda *_: True):
    """Returns the calls that there have been since the first one that `when` accepts, which gets a SIGTERM."""
    real, calls = getattr(owner, name), []

    def signalling(*args, **kwargs):
        if calls or when(*args):
            calls.append(signal.raise_signal(signal.SIGTERM))
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, signalling)
    return calls


def test_a_stop_does_not_wait_for_a_sample(tokens, tmp_path, monkeypatch, capsys):
    picks = signal_in(monkeypatch, inference.Sampling, "pick")
    train(f"{tokens} {SAVING} --sample_every 3 --sample_tokens 500", tmp_path / "run")
    assert len(picks) == 1 and checkpoint_names(tmp_path / "run")[-1] == "step_000003"
    assert "stopped after step 3" in capsys.readouterr().out


def test_nor_on_two_ranks_when_one_is_asked(tokens, tmp_path):
    options = (
        f"{tokens} {SAVING} --batch_size 6 --sample_every 3 --sample_tokens 1000000 --output_dir {tmp_path / 'run'}"
    )
    assert "stopped after step 3" in job(2, "late", options) and checkpoint_names(tmp_path / "run")[-1] == "step_000003"


@pytest.mark.parametrize("step", [4, 8])
def test_a_validation_that_a_stop_cuts_short_is_made_up_on_resuming(step, tokens, tmp_path, monkeypatch):
    train(f"{tokens} {SAVING}", tmp_path / "whole")
    with monkeypatch.context() as patch:
        signal_in(patch, train_gpt2, "token_losses", lambda model, _: model.t == step)
        train(f"{tokens} {SAVING}", tmp_path / "run")
    assert (
        checkpoint_names(tmp_path / "run")[-1] == f"step_{step:06}"
        and len(metrics(tmp_path / "run", "val_loss")) == step // 4
    )
    train("--resume 1 --device cpu", tmp_path / "run")
    assert_identical(tmp_path / "run", tmp_path / "whole")
    assert metrics(tmp_path / "run", "val_loss") == metrics(tmp_path / "whole", "val_loss")


@pytest.mark.parametrize("owner, name", [(inference.Sampling, "pick"), (checkpoints.Folder, "save")])
def test_train_raises_a_stop_that_comes_after_the_last_step(owner, name, tokens, tmp_path, monkeypatch):
    words = tokens.split()
    flags = dict(zip((word[2:] for word in words[::2]), words[1::2])) | {"sample_every": int(name == "pick")}
    signal_in(monkeypatch, owner, name)
    with pytest.raises(llmpy.Stopped) as stopped:
        llmpy.train(**flags | {"output_dir": tmp_path / "run"}, num_iterations=1)
    assert stopped.value.step == 1 and checkpoint_names(tmp_path / "run") == ["step_000001"]


def test_a_panic_on_one_rank_ends_both(tmp_path):
    (tmp_path / "a.txt").write_text("words " * 1000)
    first, second = bare_ranks("panic", f"--device cpu --input_text {tmp_path / 'a.txt'}")
    try:
        assert "rank 1: stack overflow" in finish(first, 1, timeout=60) and "PanicException" in finish(second, 1)
    finally:
        second.kill()
