"""The time that sampling takes for each token, without start-up: python -m dev.bench_sample [--case d12:1x256]"""

import argparse
import time

import torch

from dev import bench, contenders
from dist import UserError
from llmpy import inference


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--case", default="d12:1x256", help="MODEL:BxT; it writes one sequence, of T tokens")
    args = parser.parse_args(argv)
    work = bench.workload(args.case, args.device)
    try:
        model = contenders.build(work, ["--inference_only", "1"])
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
    # The warm-up is short, and there is one round: whatever is paid for each new length has to show.
    inference.next_tokens(model, [0], 2)
    start = time.perf_counter()
    inference.next_tokens(model, [0], work.T)
    ms = 1000 * (time.perf_counter() - start) / work.T
    print(f"{work.T} tokens from {args.case.split(':')[0]} on {model.store.device.name}: {ms:.2f} ms a token")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
