"""Interrupts runs at random, and holds each to the run that was left alone: python -m dev.interrupt [--rounds 200]

A round starts or resumes a run, and cuts it short with a kill, a hang-up, a closed pipe or a restart that overlaps it.
Rounds go on in the same folder until that run has finished. Then its metrics, its checkpoints and the bytes of its
tensors must be those of the uninterrupted run. The exit status is 1 if they are not, if a stop has lost a step, or
if any round has lost the checkpoint with the lowest validation loss.
"""

import argparse
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from llmpy import data, run_folder

ROOT = Path(__file__).resolve().parent.parent
KINDS = ["kill", "hang-up", "closed pipe", "Ctrl-C on a pipe", "overlap"]
_STEPS = 120
_FLAGS = (
    f"--device cpu --n_layer 2 --n_head 2 --n_embd 16 --batch_size 4 --sequence_length 8 --num_iterations {_STEPS} "
    "--learning_rate 0.01 --checkpoint_every 4 --val_loss_every 6 --sample_every 10 --sample_tokens 20 "
    "--zero_stage 1 --log_every 1 --peak_tflops 1 --timeout 60 --resume 1"
)


class Failure(Exception):
    pass


class _Job:
    """Its ranks have no torchrun above them, as on separate nodes, so that any one can be signalled."""

    def __init__(self, folder: Path, world: int, cleanup: ExitStack) -> None:
        shards = [f"--input_bin={folder.parent / 'train.bin'}", f"--input_val_bin={folder.parent / 'val.bin'}"]
        command = [sys.executable, str(ROOT / "train_gpt2.py"), *_FLAGS.split(), *shards, f"--output_dir={folder}"]
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(world)}
        self._errors = cleanup.enter_context(tempfile.TemporaryFile("a+"))  # noqa: SIM115
        self.ranks: list[subprocess.Popen[str]] = []
        for rank in range(world):
            env = os.environ | {"OMP_NUM_THREADS": "1"} | (job | {"RANK": str(rank)} if world > 1 else {})
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self._errors, env=env, text=True)
            self.ranks.append(cleanup.enter_context(process))
            cleanup.callback(process.kill)
        assert self.ranks[0].stdout
        self.output = self.ranks[0].stdout

    def wait_for_steps(self, count: int) -> None:
        """Or for its end."""
        steps = (line for line in self.output if "| loss" in line)
        for _ in range(count):
            next(steps, None)

    def send(self, number: int, to: list[int]) -> None:
        for rank in to:
            self.ranks[rank].send_signal(number)

    def end(self) -> tuple[list[int], str]:
        """Every rank's exit status, and all that they wrote to stderr."""
        try:
            self.ranks[0].communicate(timeout=120)
            statuses = [rank.wait(120) for rank in self.ranks]
        except subprocess.TimeoutExpired:
            raise Failure("the job hangs") from None
        self._errors.seek(0)
        return statuses, self._errors.read()

    def end_well(self, also: int = 0) -> None:
        statuses, errors = self.end()
        if set(statuses) - {0, also}:
            raise Failure(f"the job ended with {statuses}:\n{errors}")


def _rows(folder: Path) -> list[dict[str, float]]:
    """Without the timings."""
    rows = map(json.loads, (folder / "metrics.jsonl").read_bytes().splitlines())
    return [{key: x for key, x in row.items() if key not in ("ms", "tokens_per_s", "mfu")} for row in rows]


def _saved(folder: Path) -> int:
    return max((int(path.name.removeprefix("step_")) for path in run_folder.checkpoints(folder)), default=0)


def _best(folder: Path) -> int:
    """The step with the lowest validation loss, up to the newest checkpoint. 0 if there is none."""
    rows, saved = run_folder.read_metrics(folder / run_folder.METRICS).values(), _saved(folder)
    scores = [(row["val_loss"], row["step"]) for row in rows if "val_loss" in row and 0 < row["step"] <= saved]
    return min(scores, default=(0, 0))[1]


def _round(kind: str, folder: Path, world: int, dice: random.Random) -> None:
    everyone, before = list(range(world)), _saved(folder)
    some, steps, delay = dice.sample(everyone, dice.randint(1, world)), dice.randint(1, 12), dice.uniform(0, 0.05)
    with ExitStack() as cleanup:
        job = _Job(folder, world, cleanup)
        job.wait_for_steps(steps)
        time.sleep(delay)
        if kind == "overlap":  # the old job is held in the middle of whatever it is doing, until the new one is up
            job.send(signal.SIGSTOP, everyone)
            old, job = job, _Job(folder, world, cleanup)
            time.sleep(dice.uniform(1, 6))
            old.send(signal.SIGTERM, some)
            old.send(signal.SIGCONT, everyone)
            old.end_well(-signal.SIGTERM)
            job.wait_for_steps(steps)
        if kind in ("closed pipe", "Ctrl-C on a pipe"):
            job.output.close()
        number = {"kill": signal.SIGKILL, "hang-up": signal.SIGHUP, "overlap": signal.SIGTERM}.get(kind, signal.SIGINT)
        if kind != "closed pipe":
            job.send(number, some)
        statuses, errors = job.end()
    refused = kind == "overlap" and "another run is writing" in errors
    finished = _saved(folder) == _STEPS  # a signal may then have met a process that was already on its way out
    if kind != "kill":
        if not finished and ("Traceback" in errors or (any(statuses) and not refused)):
            raise Failure(f"the job ended with {statuses}:\n{errors}")
        if (reached := _rows(folder)[-1]["step"]) != _saved(folder):
            raise Failure(f"step {reached} was reached, and step {_saved(folder)} was saved")
    lost_the_best = (best := _best(folder)) and not run_folder.path_of(folder, best).exists()
    if _saved(folder) < before or lost_the_best or list(folder.glob("*.damaged*")):
        raise Failure(f"a checkpoint was lost, leaving {sorted(path.name for path in folder.iterdir())}")


def _finish(folder: Path, world: int) -> dict[str, object]:
    """Lets the run end, and returns what must not depend on how it got there."""
    with ExitStack() as cleanup:
        _Job(folder, world, cleanup).end_well()
    best = _best(folder)
    found: dict[str, object] = {"metrics": _rows(folder)}
    for step in best, _STEPS:
        found |= {f"{path.name} of step {step}": path.read_bytes() for path in folder.glob(f"step_{step:06}/*.safe*")}
    if len(found) != 1 + 2 * len({best, _STEPS}):
        raise Failure(f"step {best}, the best, or step {_STEPS} is not in {sorted(os.listdir(folder))}")
    return found


def interrupt(scratch: Path, world: int, rounds: int, seed: int) -> Counter[str]:
    """Every kind comes once before any comes again. Returns how many of each there were, and how many runs."""
    dice, counts = random.Random(f"{seed}:{world}"), Counter[str]()
    for name, count in ("train", 900), ("val", 300):  # so little that the best checkpoint is not the last
        tokens = np.cumsum(np.random.default_rng(count).integers(1, 6, count)) % 200
        header = data.header(*data.SHARD_KINDS["<u2"], count)
        (scratch / f"{name}.bin").write_bytes(header + tokens.astype("<u2").tobytes())
    expected = _finish(scratch / f"alone_{world}", world)
    kinds = [kind for _ in range(0, rounds, len(KINDS)) for kind in dice.sample(KINDS, len(KINDS))][:rounds]
    for i, kind in enumerate(kinds, 1):
        folder = scratch / f"run_{world}_{counts['runs']}"
        print(f"{world} rank(s), round {i}: {kind}, after step {_saved(folder)}", flush=True)
        _round(kind, folder, world, dice)
        counts[kind] += 1
        if _saved(folder) == _STEPS or i == rounds:
            found = _finish(folder, world)
            if different := [name for name in expected if found.get(name) != expected[name]]:
                raise Failure(f"the run differs from the uninterrupted one in its {different[0]}")
            counts["runs"] += 1
    return counts


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=200, help="in all, shared among --ranks (default: %(default)s)")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], help="(default: 1 2)")
    parser.add_argument("--seed", type=int, default=0, help="decides the kinds, steps and delays (default: 0)")
    args = parser.parse_args(argv)
    if min(args.ranks) < 1 or args.rounds < len(args.ranks):
        parser.error("give --ranks of 1 or more, and at least one round for each")
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the jobs would inherit ignoring it
    with tempfile.TemporaryDirectory() as scratch:
        for world in args.ranks:
            try:
                counts = interrupt(Path(scratch), world, args.rounds // len(args.ranks), args.seed)
            except Failure as failure:
                print(f"FAILED: {failure}")
                return 1
            each = ", ".join(f"{kind} {counts[kind]}" for kind in KINDS)
            print(f"{world} rank(s): {counts['runs']} run(s) equal to the uninterrupted one, bit for bit ({each})")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
