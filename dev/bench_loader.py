"""The loader's memory and speed as the data grows: python -m dev.bench_loader [--gigabytes 1 10] [--folder .]"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from llmpy import data, machine

SHARD_TOKENS, B, T, BATCHES = 10**8, 32, 1024, 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--folder", default=".", help="where the shards are written, and then deleted")
    args = parser.parse_args()
    header = data.header(*data.SHARD_KINDS["<u2"], SHARD_TOKENS)
    block = np.random.default_rng(0).integers(50257, size=10**5).astype("<u2").tobytes()
    print(f"{BATCHES} shuffled batches of {B} x {T}. Peak before any data: {machine.peak_resident() / 1e6:.1f} MB\n")
    print("| Data, GB | Peak resident, MB | Tokens/s |\n|---|---|---|")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for gigabytes in sorted(args.gigabytes):
            paths = [Path(folder) / f"{i}.bin" for i in range(gigabytes * 10**9 // (2 * SHARD_TOKENS))]
            for path in [path for path in paths if not path.exists()]:
                with open(path, "wb") as file:
                    file.writelines([header, *[block] * (SHARD_TOKENS // 10**5)])
            dataset, start = data.Dataset([data.open_shard(path) for path in paths], T, 50257, 0), time.perf_counter()
            for i in range(BATCHES):
                dataset.micro_batches(i * B, B, B)
            speed = BATCHES * B * T / (time.perf_counter() - start)
            print(f"| {gigabytes} | {machine.peak_resident() / 1e6:.1f} | {speed:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
