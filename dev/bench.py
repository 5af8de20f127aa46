"""Times llm.py beside autograd and transformers: python -m dev.bench [--dtype bfloat16] [--cases d12:4x64 ...]"""

import argparse
import re
from statistics import median
from typing import Any

import torch

import dist
from dev.contenders import WARMUP, Result, Workload, default_dtype, is_emulated, race
from llmpy import machine
from llmpy.settings import PRESETS

# On a CPU each rival is timed with our allocator setting, "reuse". PyTorch's own is slower, but leaner.
RIVALS = ["autograd", "autograd compiled", "transformers"]
_CPU_TARGETS = {  # the usual cases, and the lead that we aim at in each
    "float32": {
        "tiny:8x128": "1.4x the speed",
        "d12:4x64": "1.2x the speed",
        "d12:2x1024": "1.08x the speed, in 0.78x the memory",
        "smollm2:2x512": "1.1x transformers' speed, in 0.75x its memory",
        "smollm2:2x512:lora16": "1.1x the speed of transformers with peft, in 0.7x its memory",
        "qwen2.5:1x1024": "transformers' speed, in 0.85x its memory",
        "distilgpt2:8x128:answers": "1.3x transformers' speed",
    },
    "bfloat16": {
        "d12:4x64": "1.4x the speed, in 0.85x the memory",
        "d12:2x1024": "1.2x the speed, in 0.85x the memory",
    },
}
_ONLY_BY_NAME = ["qwen2.5:1x1024", "smollm2:2x512:lora16"]  # one needs 24 GB of memory, and the other needs peft
_GPU_CASES = ["d12:16x1024", "smollm2:16x1024"]
# The shapes of SmolLM2-135M, Qwen2.5-0.5B and distilgpt2. As in the other cases, the weights are random.
_QWEN = {"model_type": "qwen2", "V": 151936, "maxT": 32768, "NKV": 2, "F": 4864, "rope_base": 1e6, "eps": 1e-6}
_PUBLISHED: dict[str, tuple[tuple[int, int, int], dict[str, Any]]] = {
    "qwen2.5": ((24, 14, 896), _QWEN),
    "smollm2": ((30, 9, 576), {"V": 49152, "maxT": 8192, "NKV": 3, "F": 1536, "rope_base": 100000.0}),
    "distilgpt2": ((6, 12, 768), {}),
}


def workload(case: str, device: str, dtype: str = "") -> Workload:
    """From MODEL:BxT or MODEL:BxTxMICRO_STEPS, then :answers for a mask, and :loraRANK. Presets have GPT-2's tokens."""
    models = {name: (shape, dict[str, Any]()) for name, shape in PRESETS.items()} | _PUBLISHED
    names = "|".join(map(re.escape, models))
    match = re.fullmatch(rf"({names}):(\d+)x(\d+)(?:x(\d+))?(:answers)?(?::lora(\d+))?", case)
    if not match:
        fix = f"write MODEL:BxT, such as d12:4x64 or distilgpt2:8x128:answers. MODEL is one of {', '.join(models)}"
        raise SystemExit(f"error: {case} is not a case; {fix}")
    shape, as_llama = models[match[1]]
    B, T, micro_steps, lora = int(match[2]), int(match[3]), int(match[4] or 1), int(match[6] or 0)
    return Workload(*shape, B, T, device, micro_steps, dtype, as_llama, bool(match[5]), lora)


def spread(values: list[float], digits: int = 2) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def ratios(slow: Result, fast: Result) -> list[float]:
    """Round by round, so that a slow minute on the machine cancels out."""
    return [a / b for a, b in zip(slow.seconds, fast.seconds)]


def report(
    results: dict[str, Result], work: Workload, ceiling: float, untimed: dict[str, Result] | None = None
) -> None:
    """`untimed` are more rivals, which have run only for their memory."""
    first, ours = next(iter(results.items()))
    print(f"| Trainer | Step, ms | Tokens/s | Time over {first}'s | Share of ceiling | Peak, GB |\n{'|---' * 6}|")
    for name, result in results.items():
        speed = work.tokens / median(result.seconds)
        share = speed * machine.flops_per_token(work.config, work.T, 1 / 4 if work.answers else 1, work.lora) / ceiling
        print(
            f"| {name} | {1000 * median(result.seconds):,.1f} | {speed:,.0f} | {spread(ratios(result, ours))} "
            f"| {share:.0%} | {result.peak_bytes / 1e9:.2f} |"
        )
    for name, result in (untimed := untimed or {}).items():
        print(f"| {name} | | | | | {result.peak_bytes / 1e9:.2f} |")
    rivals = {name: result for name, result in results.items() if not name.startswith("llm.py")}
    if rivals and first not in rivals:
        speedup = min(median(ratios(rival, ours)) for rival in rivals.values())
        memory = ours.peak_bytes / min(rival.peak_bytes for rival in (rivals | untimed).values())
        print(f"\n{first}: {speedup:.2f}x the speed of the fastest rival, in {memory:.2f}x the memory of the leanest")
        if work.device == "cpu" and not any("reuse" in name.split() for name in rivals):
            print(f'No rival had our allocator setting, which is much of that lead; try "{next(iter(rivals))} reuse"')
    if any("--dtype" in name for name in results):
        print(f"A --dtype in a name sets only that trainer. The other trainers and the ceiling ran in {work.dtype}.")
        print("To set them all, give --dtype to dev.bench itself")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", help="MODEL:BxT (default: the usual ones for this device)")
    parser.add_argument("--only", nargs="+", help='such as llm.py "llm.py --loss_chunk 0" "autograd reuse"')
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=list(_CPU_TARGETS), help="every trainer's dtype; rivals use autocast")
    args = parser.parse_args(argv)
    device = dist.choose_device(args.device)
    dtype = args.dtype or default_dtype(device)
    targets, emulated = _CPU_TARGETS[dtype], is_emulated(device, dtype)
    cases = args.cases or (_GPU_CASES if device.is_cuda else [case for case in targets if case not in _ONLY_BY_NAME])
    with machine.tensor_cores(device, 1):
        ceiling = machine.matmul_ceiling(device.where, getattr(torch, dtype), 2)
    print(f"{device.name}, {dtype}, {torch.get_num_threads()} threads, torch {torch.__version__}", end="; ")
    print(f"matmul ceiling {ceiling / 1e9:,.0f} GFLOP/s. {args.rounds} alternating rounds after {WARMUP} of warm-up.")
    complete = True
    for case, work in [(case, workload(case, args.device, dtype)) for case in cases]:
        print(f"\n{case}\n", flush=True)
        rivals = ["transformers"] if work.as_llama or work.answers or work.lora else RIVALS
        if work.as_llama and device.is_cuda:
            rivals = [*rivals, "transformers compiled"]
        names = args.only or ["llm.py", *(name if device.is_cuda else f"{name} reuse" for name in rivals)]
        for_memory = [] if args.only or device.is_cuda else rivals
        results, untimed = race(names, work, args.rounds), race(for_memory, work, 0)
        if results:
            report(results, work, ceiling, untimed)
            if for_memory and case in targets:
                print(f"the target: {targets[case]}")
            if emulated:
                print(f"This CPU emulates {dtype}, so these speeds do not apply to a CPU with {dtype} instructions")
        complete &= len(results) + len(untimed) == len(names) + len(for_memory)
    return 0 if complete else 1


if __name__ == "__main__":
    raise SystemExit(main())
