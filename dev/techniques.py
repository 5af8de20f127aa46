"""The before and after of each technique: python -m dev.techniques [NAME...] [--case tiny:4x256x2]"""

import argparse
import subprocess
import sys

import torch

from dev import bench, contenders

# name -> the trainer without it, the trainer with it, and what a CPU cannot show
TECHNIQUES = {
    "chunked-loss": ("llm.py --loss_chunk 0", "llm.py", ""),
    "deferred-metrics": ("llm.py item", "llm.py", "The gain can only show on a GPU: a CPU has no queue to drain."),
    "recompute": ("llm.py --recompute 0", "llm.py --recompute 3", ""),
    "fast-kernels": ("llm.py --kernels plain", "llm.py", "The Triton kernels' gain can only show on a GPU."),
}


def main(argv: list[str] | None = None) -> int:
    known = [*TECHNIQUES, "overlap"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)} (default: all)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--case", help="MODEL:BxTxMICRO_STEPS (default: tiny:2x1024x2, or d12:8x1024x4 on a GPU)")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args(argv)
    if unknown := set(args.names) - set(known):
        parser.error(f"{unknown.pop()} is not one of {', '.join(known)}")
    cpu, names, status = args.device == "cpu", args.names or known, 0
    case = args.case or ("tiny:2x1024x2" if cpu else "d12:8x1024x4")
    print(f"{case} on {args.device}: the median (and range) of {args.rounds} alternating rounds, without warm-up")
    for name in [name for name in names if name in TECHNIQUES]:
        before, after, limit = TECHNIQUES[name]
        results = contenders.race([before, after], bench.workload(case, args.device), args.rounds)
        print(f"\n| {name} | Steps/s | Peak, GB |\n|---|---|---|")
        for trainer, result in results.items():
            print(f"| {trainer} | {bench.spread([1 / s for s in result.seconds], 3)} | {result.peak_bytes / 1e9:.2f} |")
        if len(results) == 2:
            print(
                f"\nspeed after over before: {bench.spread(bench.ratios(*results.values()))}. {limit * cpu}", flush=True
            )
        else:
            status = 1
    if "overlap" in names:
        print("\noverlap (on a CPU, gloo's copying takes time from the cores that compute)\n", flush=True)
        small = [] if torch.cuda.device_count() > 1 else ["--case", "d6:4x64"]
        command = [sys.executable, "-m", "dev.bench_overlap", "--rounds", str(args.rounds), *small]
        status |= subprocess.call(command, cwd=contenders.ROOT)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
