"""Group relative policy optimization (GRPO) of a real model. Chapter 42 derives the weights.

    python -m recipes.grpo --model HuggingFaceTB/SmolLM2-135M-Instruct --input_text rooms.jsonl --lora 16

Each record has a "prompt" or a "question", and an "answer". The model answers each prompt several times, and learns
from the answers' rewards. For your own task, replace `reward`.
"""

import argparse
import os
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
PROMPT = ["prompt", "question", "instruction", "input", "context", "history"]  # a record fills just one of these


def reward(text: str, expected: str) -> float:
    """1 or 0. If the record's answer is a number, it must be the text's last number. If not, it must be the text."""
    number = r"(?<!\w)-?\d+(?:,\d{3})*(?:\.\d+)?"
    expected = expected.rpartition("####")[2].strip()  # GSM8K writes its result after this mark
    if re.fullmatch(number, expected) and (said := re.findall(number, text)):
        return float(float(said[-1].replace(",", "")) == float(expected.replace(",", "")))
    return float(text.strip().rstrip(".").lower() == expected.rstrip(".").lower())


class Task(NamedTuple):
    messages: list[Any]
    expected: str
    prompt: list[int]  # the ids of the messages


def read_tasks(model: LanguageModel, path: str, sample_tokens: int) -> list[Task]:
    """A prompt is a text, or a list of messages."""
    tasks, records = dict[str, Task](), llmpy.read_records(path, ["answer", *PROMPT])
    for where, record in records:
        asked, expected = [record[x] for x in PROMPT if record.get(x)], record.get("answer")
        if len(asked) != 1 or record.get("tools") or not isinstance(expected, str | int | float) or expected == "":
            fix = 'give the whole prompt in "prompt", one text or number in "answer", and no "tools"'
            raise UserError(f"{where} has values for {[x for x in record if record[x] not in (None, '')]}; {fix}")
        messages = asked[0] if isinstance(asked[0], list) else [{"role": "user", "content": asked[0]}]
        if system := record.get("system") or record.get("system_prompt"):
            messages = [{"role": "system", "content": system}, *messages]
        try:
            empty = llmpy.encode_answer(model, [*messages, {"role": "assistant", "content": ""}])
        except UserError as error:
            raise UserError(f"{where}: {error}") from error
        if empty and len(empty.prompt) + sample_tokens <= model.config.maxT:
            tasks.setdefault(str(messages), Task(messages, str(expected), empty.prompt))
    if left_out := len(records) - len(tasks):
        print(f"{left_out} records are left out: they repeat a prompt, or leave no room for --sample_tokens")
    if not tasks:
        raise UserError(f'{path} has no prompt to use; give records that have a short "prompt" and an "answer"')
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
    """Scores the greedy answers. The accuracy is the share of them whose reward is at least 1."""
    if not tasks:
        return print(f"{when}: nothing is scored, as fewer than ten prompts leave none to hold out")
    parts = [attempt(model, tasks[i : i + 32], count, temperature=0) for i in range(0, len(tasks), 32)]
    answers, rewards = [x for found, _ in parts for x in found], torch.cat([found for _, found in parts])
    accuracy = f"held-out accuracy {(rewards >= 1).double().mean():.1%} on {len(tasks)} prompts"
    print(f"{when}: {accuracy} | reward {rewards.mean():.3f} | {sum(x.is_cut_off for x in answers)} answers cut off")
    print(f"    the first answer, where {tasks[0].expected[-40:]!r} is right: {answers[0].text!r}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="anything that train_gpt2.py's --model takes")
    parser.add_argument("--input_text", required=True, help="a JSON, JSON Lines, CSV or Parquet file of records")
    parser.add_argument("--output_dir", type=Path, default=time.strftime("runs/grpo-%Y-%m-%d-%H%M%S"))
    parser.add_argument("--num_iterations", type=int, default=40, help="default: 40. 0 scores the held-out prompts")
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
    if any((folder := args.output_dir.expanduser()).glob("[!.]*")) or str(folder) == "none":
        raise UserError(f"--output_dir {folder} is not a new or empty folder; give one, as a recipe always saves")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("a recipe runs in one process; start it with python, and not with torchrun")

    # Read the tasks, and hold out some. Every seed holds out the same ones
    model, rng = llmpy.load(args.model, lora=args.lora, seed=args.seed, recompute=2), random.Random(args.seed)
    tasks = read_tasks(model, args.input_text, args.sample_tokens)
    tasks, n = random.Random(0).sample(tasks, len(tasks)), min(len(tasks) // 10, HELD_OUT)
    held_out, train = tasks[:n], rng.sample(tasks[n:], len(tasks) - n)
    model.template.store()  # so that the saved model is asked in the form that it has learned
    model.window = max(model.window, *(len(task.prompt) + args.sample_tokens for task in tasks))
    used = min(args.num_iterations * args.batch_size, len(train))
    print(f"the run uses {used} of {len(train)} training prompts, and holds out {len(held_out)}. The first:")
    print(repr(model.tokenizer.decode(train[0].prompt)))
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
            mean, length = rewards.mean(), sum(len(x.tokens) for x in answers) / len(answers)
            print(f"step {step + 1} | loss {1 - mean:.6f} | reward {mean:.3f} | {length:.1f} tokens", flush=True)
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
