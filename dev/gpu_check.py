"""Everything that needs a GPU, in under ten minutes and with no network: make gpu-check

Each check is a process of its own, with a time limit. A failure is noted and the rest go on; the report is rewritten
after each. --toy 1 runs the same checks at a small size, on the CPU if there is no GPU.
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dev.contenders import ROOT
from llmpy import data

TOTAL_SECONDS = 570


@dataclass
class Check:
    title: str
    command: str  # what follows `python`
    seconds: float
    expect: str = ""  # a pattern that its output must hold
    writes: Path | None = None


def checks(folder: Path, toy: bool, gpus: int) -> list[Check]:
    """Most valuable first, since the time may run out."""
    device = "cuda" if gpus else "cpu"
    model, B, T = ("tiny", 2, 16) if toy else ("d12", 8, 1024)
    (folder / "tokens.bin").write_bytes(data.shard_header(10**6) + (np.arange(10**6) % 250).astype("<u2").tobytes())
    train = f"train_gpt2.py --model {model} --batch_size {B} --sequence_length {T} --device {device} --sample_every 0"
    train += f" --input_bin {shlex.quote(str(folder / 'tokens.bin'))} --num_iterations 8 --log_every 4"
    inside, tests = shlex.quote(str(folder)), "-m pytest -q -p no:cacheprovider --tb=short tests/test_gpu.py -k"
    case = f"--device {device} --case{{}} {model}:{{}}x{T} --rounds {1 if toy else 3}"
    rivals = "llm.py autograd" + " 'autograd compiled' 'llm.py --kernels fused'" * (not toy)
    ranks = f"-m torch.distributed.run --standalone --nproc-per-node {gpus or 2}"
    found = [
        Check("Predicted and measured memory", train, 60, "measured peak"),
        Check("GPU tests", f"{tests} 'not never_syncs and not nccl'", 90),
        Check("A step with syncs forbidden", f"{tests} never_syncs", 40),
        Check("Beside autograd", f"-m dev.bench {case.format('s', 2 * B)} --only {rivals}", 180, "x the speed"),
        Check("Collectives, with ZeRO", f"{ranks} {train} --zero_stage 1", 45, "communication: "),
        Check("Offload to host memory", f"{train} --offload cpu --offload_slots 3", 40, "ms stalled"),
        Check("Offload to disk", f"{train} --offload disk --offload_dir {inside}", 45, "ms stalled"),
        Check(
            "Profiler window", f"{train} --profile_steps 4:5 --output_dir {inside}", 45, "", folder / "trace_rank0.json"
        ),
        Check("Kernel timings", f"-m dev.lab {case.format('', B)}", 90, r"\| update \|"),
        Check("NCCL against the CPU's losses", f"{tests} nccl", 90),
    ]
    return found + [Check("Overlap", f"-m dev.bench_overlap {case.format('', B)}", 90, "PyTorch DDP")] * (gpus > 1)


def perform(check: Check, seconds: float) -> tuple[str, str]:
    """The verdict, and the output."""
    if seconds < 1:
        return "NOT RUN: no time left", ""
    with tempfile.TemporaryFile() as log:
        command, env = [sys.executable, "-u", *shlex.split(check.command)], os.environ | {"HF_HUB_OFFLINE": "1"}
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True)
        try:
            verdict = f"FAILED: exit status {process.returncode}" if process.wait(seconds) else ""
        except subprocess.TimeoutExpired:
            verdict = f"FAILED: still running after {seconds:.0f} s"
        finally:
            _end(process)
        log.seek(0)
        output = log.read().decode(errors="replace")
    if not verdict and "warning: not using" in output:
        verdict = "FAILED: a kernel was replaced"
    if not verdict and not (re.search(check.expect, output) and (check.writes is None or check.writes.exists())):
        verdict = "FAILED: its result is missing"
    skipped = "-m pytest" in check.command and not re.search(r"\d+ passed", output)
    return verdict or ("skipped" if skipped else "passed"), output


def _end(process: subprocess.Popen[bytes]) -> None:
    """SIGTERM first, so that torchrun takes its workers with it."""
    for number in signal.SIGTERM, signal.SIGKILL:
        if process.poll() is None:
            os.killpg(process.pid, number)
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)


def report(todo: list[Check], path: Path, title: str, patience: float = 1) -> int:
    deadline, table, sections = time.monotonic() + patience * TOTAL_SECONDS, [], []
    for check in todo:
        start = time.monotonic()
        verdict, output = perform(check, min(patience * check.seconds, deadline - start))
        table.append(f"| {check.title} | {verdict} | {time.monotonic() - start:.0f} |")
        sections.append(f"## {check.title}\n\n`python {check.command}`\n\n```\n{output[-8000:].strip()}\n```\n")
        print(table[-1], flush=True)
        head = [f"# {title}\n", "| Check | Result | Seconds |", "|---|---|---|"]
        path.write_text("\n".join([*head, *table, "", *sections]), encoding="utf-8")
    print(f"wrote {path}")
    return int(any("FAILED" in row or "NOT RUN" in row for row in table))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--toy", type=int, choices=[0, 1], default=0)
    args = parser.parse_args(argv)
    gpus = torch.cuda.device_count()
    if not gpus and not args.toy:
        parser.error('PyTorch sees no GPU; to try the checks on the CPU, use --toy 1 (make gpu-check ARGS="--toy 1")')
    title = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "No GPU: a rehearsal on the CPU"
    with tempfile.TemporaryDirectory() as folder:
        todo = checks(Path(folder), args.toy, gpus)
        return report(todo, args.output, f"{title}, torch {torch.__version__}", patience=1 if gpus else 4)


if __name__ == "__main__":
    raise SystemExit(main())
