"""How much communication the backward pass hides: python -m dev.bench_overlap [--case d12:4x128] [--rate 4gbit]

With two or more GPUs it uses them all, over NCCL. Otherwise two CPU ranks talk over a throttled loopback in a private
network namespace (Linux; needs unshare, ip and tc). Plain loopback would show nothing, as the same cores do the copy.
"""

import argparse
import copy
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch.nn.parallel import DistributedDataParallel

import dist
import train_gpt2
from dev import bench, contenders
from dev.oracle import GPT2

SILENT, AFTER, OURS, DDP = "no communication", "--overlap 0", "overlapped (the default)", "PyTorch DDP"


def _steps(work: contenders.Workload, ranks: dist.Ranks) -> dict[str, Callable[[], object]]:
    """Our variants share one model, and differ only in their Ranks."""
    model, batches = contenders.build(work, [], ranks), work.batches(ranks.rank)

    def variant(**changes: object) -> Callable[[], object]:
        changed = copy.copy(model)
        changed.ranks = copy.copy(ranks)
        vars(changed.ranks).update(changes)
        return partial(train_gpt2.train_step, changed, batches, 1e-4, 0.1)

    reference = GPT2(work.L, work.NH, work.C, work.config.Vp).to(ranks.device.where)
    ddp = DistributedDataParallel(reference, gradient_as_bucket_view=True)
    return {
        SILENT: variant(connected=False),
        AFTER: variant(overlap=False),
        "overlapped, embedding not split": variant(splits_embedding=lambda *_: False),
        OURS: variant(),
        DDP: contenders.autograd_step(ddp, ddp, work, ranks.device.where),
    }


def _measure(args: argparse.Namespace) -> None:
    with dist.join(args.device, timeout=600) as ranks:
        steps = _steps(bench.workload(args.case, args.device), ranks)
        results = {name: contenders.Result([], 0) for name in steps}
        for round_ in range(-contenders.WARMUP, args.rounds):
            for name in list(steps)[:: 1 if round_ % 2 else -1]:
                ranks.collect(None)  # start together
                start = time.perf_counter()
                steps[name]()
                ranks.device.event().synchronize()
                slowest = max(ranks.collect(time.perf_counter() - start))
                if round_ >= 0:
                    results[name].seconds.append(slowest)
    if ranks.rank > 0:
        return
    link = "NCCL" if ranks.device.is_cuda else f"gloo at {args.rate}"
    print(f"{args.case} on {ranks.world} x {ranks.device.name} over {link}; {args.rounds} alternating rounds\n")
    print(f"| | Step, ms | Time over ours | Communication hidden |\n{'|---' * 4}|")
    alone, after = results[SILENT].seconds, results[AFTER].seconds
    for name, result in results.items():
        hidden = median((a - t) / (a - s) for t, s, a in zip(result.seconds, alone, after))
        shown = "" if name in (SILENT, DDP) else f"{hidden:.0%}"  # DDP's computation is not ours, so it has no share
        ratio = bench.spread(bench.ratios(result, results[OURS]))
        print(f"| {name} | {1000 * median(result.seconds):,.1f} | {ratio} | {shown} |")


def launch(script: list[str], ranks: int, rate: str) -> int:
    """torchrun, behind a link of this rate that only these ranks use."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    if rate == "unlimited":
        return subprocess.call([*command, "--standalone", *script], cwd=contenders.ROOT)
    if missing := [tool for tool in ("unshare", "ip", "tc") if not shutil.which(tool)]:
        raise SystemExit(f"error: {missing[0]} is missing; install util-linux and iproute2, or use --rate unlimited")
    throttle = f"ip link set lo up && tc qdisc add dev lo root tbf rate {shlex.quote(rate)} burst 2mb latency 200ms"
    command += ["--master-addr=127.0.0.1", "--master-port=29500", *script]
    inside = f"{throttle} && GLOO_SOCKET_IFNAME=lo {shlex.join(command)}"
    as_root = ["--map-root-user"] if os.geteuid() else []
    return subprocess.call(["unshare", "--net", *as_root, "sh", "-c", inside], cwd=contenders.ROOT)


def main() -> int:
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", default="d12:16x1024" if gpus > 1 else "d12:4x128", help="MODEL:BxT, for each rank")
    parser.add_argument("--rate", default="4gbit", help="of the CPU ranks' link, in tc's units; or 'unlimited'")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cuda" if gpus > 1 else "cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    if bench.workload(args.case, args.device).micro_steps > 1:
        parser.error("give a case with one micro-batch, MODEL:BxT")
    if "RANK" in os.environ:
        _measure(args)
        return 0
    script = ["-m", "dev.bench_overlap", "--", *sys.argv[1:]]
    return launch(script, gpus, "unlimited") if args.device == "cuda" else launch(script, 2, args.rate)


if __name__ == "__main__":
    raise SystemExit(main())
