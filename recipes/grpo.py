"""Group relative policy optimization (GRPO) of a real model. Chapter 42 derives the weights.

    python -m recipes.grpo --model HuggingFaceTB/SmolLM2-135M-Instruct --input_text rooms.jsonl --lora 16

Each record has a "prompt" or a "question", and an "answer". The model answers each prompt several times, and learns
from the answers' rewards. For your own task, replace `reward`.
"""

import argparse
import random
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import llmpy
from llmpy import Answer, LanguageModel, UserError, dist, train_gpt2

MICRO_BATCH = 2048  # tokens that pass through the model at a time. Lower it to save memory
HELD_OUT = 200  # prompts, at most. Otherwise a tenth of them is held out


def reward(text: str, expected: str) -> float:
    """1 if the model's text has the same last number as the record's answer. An answer with no number must end it."""
    said, wanted = (re.findall(r"(?<!\w)-?\d+(?:,\d{3})*(?:\.\d+)?", x) for x in (text, expected))
    if wanted:
        return float(bool(said) and float(said[-1].replace(",", "")) == float(wanted[-1].replace(",", "")))
    return float(bool(re.search(rf"(?<!\w){re.escape(expected.strip().rstrip('.'))}\W*$", text, re.IGNORECASE)))


class Task(NamedTuple):
    messages: list[Any]
    expected: str
    length: int  # of the prompt, in tokens


def read_tasks(model: LanguageModel, path: str, sample_tokens: int) -> list[Task]:
    """A prompt is a text, or a list of messages. A prompt that is repeated counts once."""
    tasks: dict[str, Task] = {}
    for where, record in llmpy.read_records(path, ["answer", "prompt", "question"]):
        asked, expected = record.get("prompt") or record.get("question"), record.get("answer")
        if not (asked and isinstance(expected, str | int | float) and str(expected).strip()):
            raise UserError(
                f'{where} has the fields {list(record)}; give a "prompt", and one text or number as "answer"'
            )
        if record.get("tools"):
            raise UserError(f'{where} has "tools", and this recipe runs none; describe them in the prompt')
        messages = asked if isinstance(asked, list) else [{"role": "user", "content": asked}]
        messages = [{"role": "system", "content": record["system"]}, *messages] if record.get("system") else messages
        try:
            empty = llmpy.encode_answer(model, [*messages, {"role": "assistant", "content": ""}])
        except UserError as error:
            raise UserError(f"{where}: {error}") from error
        if not empty or len(empty.prompt) + sample_tokens > model.config.maxT:
            fix = "shorten the prompt, or lower --sample_tokens"
            raise UserError(f"{where} and its answer would exceed the context of {model.config.maxT} tokens; {fix}")
        tasks.setdefault(str(messages), Task(messages, str(expected), len(empty.prompt)))
    if not tasks:
        raise UserError(f'{path} is empty; give records that have a "prompt" and an "answer"')
    return list(tasks.values())


def attempt(model: LanguageModel, tasks: list[Task], count: int, **how: Any) -> tuple[list[Answer], Tensor]:
    """An answer to each task, of at most `count` tokens, and its reward."""
    answers = llmpy.sample_answers(model, [task.messages for task in tasks], count, **how)
    return answers, torch.tensor([float(reward(x.text, task.expected)) for x, task in zip(answers, tasks)]).double()


def grpo_step(model: LanguageModel, answers: list[Answer], rewards: Tensor, lr: float) -> None:
    """One update. rewards: (prompts, G), with a row for each group of answers."""
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, correction=0, keepdim=True) + 1e-6)
    differ = (rewards != rewards[:, :1]).any(1, keepdim=True)  # a group of equal rewards teaches nothing
    useful = [(x, advantage) for x, advantage in zip(answers, (advantages * differ).flatten()) if advantage != 0]
    if not useful:
        return
    # Each token of an answer gets the answer's advantage as its weight. The prompt and the padding get 0
    rows = [torch.tensor(x.prompt + x.tokens) for x, _ in useful]
    masks = [weight * (torch.arange(1, len(row)) >= len(x.prompt)) for (x, weight), row in zip(useful, rows)]
    B = max(MICRO_BATCH // max(map(len, rows)), 1)
    parts = [slice(first, first + B) for first in range(0, len(rows), B)]
    batches = [(pad_sequence(rows[part], True), pad_sequence(masks[part], True)) for part in parts]
    *_, norm = train_gpt2.train_step(model, batches, lr)  # it divides by the number of tokens that have a weight
    if not norm.isfinite():
        raise UserError("the gradient is not finite; check that every reward is, or lower --learning_rate")


def report(when: str, model: LanguageModel, tasks: list[Task], count: int) -> None:
    """The mean reward of the greedy answers, which is their accuracy if a reward is 0 or 1."""
    if tasks:
        parts = [attempt(model, tasks[i : i + 32], count, temperature=0) for i in range(0, len(tasks), 32)]
        answers, rewards = [x for found, _ in parts for x in found], torch.cat([found for _, found in parts])
        cut_off = f"{sum(x.is_cut_off for x in answers)} answers are cut off at {count} tokens"
        print(f"{when}: held-out accuracy {rewards.mean():.1%} on {len(tasks)} prompts | {cut_off}")
        print(f"    the first answer, where {tasks[0].expected[-40:]!r} is right: {answers[0].text!r}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="anything that train_gpt2.py's --model takes")
    parser.add_argument("--input_text", required=True, help="a JSON, JSON Lines, CSV or Parquet file of records")
    parser.add_argument("--output_dir", type=Path, default=time.strftime("runs/grpo-%Y-%m-%d-%H%M%S"))
    parser.add_argument("--num_iterations", type=int, default=20, help="default: 20. With 0, it only reports")
    parser.add_argument("--batch_size", type=int, default=4, help="prompts in a step. Default: 4")
    parser.add_argument("--group", type=int, default=8, help="G, the answers to each prompt. Default: 8")
    parser.add_argument("--sample_tokens", type=int, default=32, help="the longest answer. Default: 32")
    parser.add_argument("--learning_rate", type=float, help="default: 2e-5, or 5e-4 with --lora")
    parser.add_argument("--lora", type=int, default=0, help="the adapters' rank. Default: 0, to train every weight")
    parser.add_argument("--seed", type=int, default=0, help="of the prompts' order, samples and adapters. Default: 0")
    args = parser.parse_args(argv)
    lr = (5e-4 if args.lora else 2e-5) if args.learning_rate is None else args.learning_rate
    if not (args.group > 1 and args.batch_size > 0 and args.sample_tokens > 0 and args.num_iterations >= 0 and lr >= 0):
        raise UserError("give --group 2 or more, --batch_size and --sample_tokens 1 or more, and no negative number")
    if any((folder := args.output_dir.expanduser()).glob("[!.]*")):
        raise UserError(f"{folder} is not empty; give another --output_dir")

    # Read the tasks, and hold out some. Every seed holds out the same ones
    model, rng = llmpy.load(args.model, lora=args.lora, seed=args.seed, recompute=2), random.Random(args.seed)
    tasks = read_tasks(model, args.input_text, args.sample_tokens)
    tasks, n = random.Random(0).sample(tasks, len(tasks)), min(len(tasks) // 10, HELD_OUT)
    held_out, train = tasks[:n], rng.sample(tasks[n:], len(tasks) - n)
    model.template.store()  # so that the saved model is asked in the form that it has learned
    model.window = max(model.window, *(task.length + args.sample_tokens for task in tasks))
    print(f"{len(train)} prompts to train on, and {len(held_out)} held out")
    if args.num_iterations == 0:
        return report("the model", model, held_out, args.sample_tokens)
    folder.mkdir(parents=True, exist_ok=True)
    report("before", model, held_out, args.sample_tokens)

    with dist.stop_requests() as stop:  # after Ctrl-C, the step ends and the model is saved
        for step in range(args.num_iterations):
            chosen = [train[(step * args.batch_size + i) % len(train)] for i in range(args.batch_size)]
            # The gradient is right only for samples from the model's own probabilities: no temperature, and no top_k
            how = {"temperature": 1, "top_k": 0, "seed": rng.getrandbits(32)}
            answers, rewards = attempt(model, [x for x in chosen for _ in range(args.group)], args.sample_tokens, **how)
            grpo_step(model, answers, rewards.view(-1, args.group), lr)
            length = sum(len(x.tokens) for x in answers) / len(answers)
            print(f"step {step + 1} | loss {1 - rewards.mean():.6f} | {length:.1f} tokens an answer", flush=True)
            if stop:
                break
    if model.t == 0:
        print("no weight has changed, as the rewards of every group were equal; see `reward`, and --sample_tokens")
    print(f"saved {llmpy.save(model, folder)}")
    report("after", model, held_out, args.sample_tokens)


if __name__ == "__main__":
    try:
        main()
    except (UserError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
