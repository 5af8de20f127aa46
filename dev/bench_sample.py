"""The time that sampling takes, without start-up: python -m dev.bench_sample [--case smollm2:16x64]

A case is MODEL:BxT, for B texts of T new tokens each. With B above 1, the batch takes turns with one of its texts
alone, and with the same batch in transformers. The texts are greedy, and their prompts have 20 to 50 tokens.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

import llmpy
from dev import bench, contenders
from dist import UserError
from llmpy import inference
from llmpy.formats import huggingface
from train_gpt2 import Model


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_transformers(model: Model, prompts: list[list[int]], count: int) -> Callable[[], object]:
    """A model of the same shape and dtype. The prompts are padded on the left, as `generate` needs."""
    library, where = llmpy.import_transformers(), model.store.device.where
    fields = json.loads(huggingface.model_files(model.config, model.config.maxT, {}, None)["config.json"])
    config = library.AutoConfig.for_model(**fields | {"eos_token_id": None})
    theirs = library.AutoModelForCausalLM.from_config(config).to(where, model.store.dtype).eval()
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(x) for x in prompts], True, -1, "left").to(where)
    how = {"attention_mask": (ids >= 0).long(), "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    return lambda: theirs.generate(ids.clamp(min=0), **how).tolist()


def compare(model: Model, B: int, count: int, rounds: int) -> None:
    prompts = [contenders.text_like(20 + 30 * i // (B - 1), V=model.config.V, seed=i).tolist() for i in range(B)]
    requests = [inference.Request(prompt, count) for prompt in prompts]
    ways: dict[str, Callable[[], object]] = {
        "one text": partial(inference.sample, model, [requests[B // 2]], temperature=0),
        f"{B} texts": partial(inference.sample, model, requests, temperature=0),
        f"{B} texts, in transformers": in_transformers(model, prompts, count),
    }
    _, *counted = [[seconds(way) for way in ways.values()] for _ in range(1 + rounds)]  # the first is a warm-up
    for name, times in zip(ways, zip(*counted)):
        print(f"{name}: {median(times):.2f} s")
    print(f"the batch's time over one text's: {bench.spread([ours / one for one, ours, _ in counted])}")
    print(f"transformers' time over the batch's: {bench.spread([theirs / ours for _, ours, theirs in counted])}")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--case", default="d12:1x256", help="default: d12:1x256")
    parser.add_argument("--rounds", type=int, default=7, help="for a batch. Default: 7")
    args = parser.parse_args(argv)
    work = bench.workload(args.case, args.device)
    try:
        model = contenders.build(work, ["--inference_only", "1"])
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
    if work.B > 1:
        compare(model, work.B, work.T, args.rounds)
        return 0
    # The warm-up is short, and there is one round: whatever is paid for each new length has to show.
    inference.next_tokens(model, [0], 2)
    ms = 1000 * seconds(partial(inference.next_tokens, model, [0], work.T)) / work.T
    print(f"{work.T} tokens from {args.case.split(':')[0]} on {model.store.device.name}: {ms:.2f} ms a token")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
