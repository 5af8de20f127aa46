"""Offload to disk, on the CPU under Linux: python -m dev.bench_offload [--models d24 d48] [--folder .]

First the resident memory of real runs, step by step; then the speed of offload beside the resident store.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from dev import bench, contenders


def watch(options: list[str]) -> None:
    """Runs the trainer, and after each step prints what /proc says of it."""
    command = [sys.executable, "train_gpt2.py", "--device", "cpu", "--sample_every", "0", "--log_every", "1", *options]
    print(f"| Step | Seconds | Resident, GB | Read, GB | From the page cache |\n{'|---' * 5}|")
    before: np.ndarray = np.zeros(2)
    with subprocess.Popen(command, cwd=contenders.ROOT, stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout or []:
            if step := re.match(r"step +(\d+)/.* ([\d.]+) ms", line):
                proc = "".join(Path(f"/proc/{run.pid}/{name}").read_text() for name in ("status", "io"))
                field = {name: int(value) for name, value in re.findall(r"(\w+):\s+(\d+)", proc)}
                now = np.array([field["rchar"], field["read_bytes"]])
                (asked, from_disk), before = now - before, now
                print(
                    f"| {step[1]} | {float(step[2]) / 1000:.1f} | {field['VmRSS'] * 1024 / 1e9:.2f} "
                    f"| {asked / 1e9:.1f} | {max(0, 1 - from_disk / asked):.0%} |",
                    flush=True,
                )
            elif line.startswith(("memory", "offload:")):
                print(line, end="", flush=True)
    if run.returncode:
        raise SystemExit(run.returncode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="*", default=["d24", "d48"], help="for the memory runs, each at 1 x 64")
    parser.add_argument("--steps", default="4")
    parser.add_argument("--case", default="d12:2x1024", help="for the speed comparison")
    parser.add_argument("--rounds", type=int, default=5, help="0 leaves the speed comparison out")
    parser.add_argument("--folder", default=".", help="on the disk to measure; d48 needs 24 GB")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=Path(args.folder).resolve()) as folder:
        shard, offload = Path(folder) / "tokens.bin", ["--offload", "disk", "--offload_dir", folder]
        contenders.write_shard(shard, 10_000)
        for model in args.models:
            print(f"\n{model}\n")
            sizes = ["--batch_size", "1", "--sequence_length", "64", "--num_iterations", args.steps]
            watch(["--model", model, "--input_bin", str(shard), "--output_dir", "none", *sizes, *offload])
    if args.rounds:
        print(f"\n{args.case}, {args.rounds} alternating rounds\n")
        work, offloaded = bench.workload(args.case, "cpu"), f"llm.py --offload disk --offload_dir {args.folder}"
        results = contenders.race([offloaded, "llm.py"], work, args.rounds)
        print(f"speed from disk over resident: {bench.spread(bench.ratios(results['llm.py'], results[offloaded]))}")
        print(", ".join(f"{name}: peak {result.peak_bytes / 1e9:.2f} GB" for name, result in results.items()))
        print(f"the page cache served {results[offloaded].cached:.0%} of the reads")


if __name__ == "__main__":
    main()
