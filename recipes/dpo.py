"""Direct preference optimization (DPO) of a real model. Chapter 41 derives the weights.

    python -m recipes.dpo --model HuggingFaceTB/SmolLM2-135M-Instruct --input_text rooms.jsonl --lora 16

Each record has a "chosen" and a "rejected" answer to one prompt. The model learns to prefer the chosen one.
"""

import argparse
import os
import random
import re
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import llmpy
from llmpy import Answer, LanguageModel, UserError, dist, train_gpt2

MICRO_BATCH = 2048  # tokens that pass through the model at a time. Lower it to save memory
HELD_OUT = 200  # prompts, at most. Otherwise a tenth of them is held out
PROMPT = ["prompt", "question", "instruction", "input", "context", "history"]  # a record may fill only one of these
Pair = tuple[Answer, Answer]  # the chosen answer, and the rejected one


def micro_batches(pairs: list[Pair], weights: Tensor) -> list[tuple[Tensor, Tensor]]:
    """weights: (pairs, 2). A row for each answer, whose tokens get its weight. The prompt and the padding get 0."""
    answers = [answer for pair in pairs for answer in pair]
    rows = [torch.tensor(x.prompt + x.tokens) for x in answers]
    masks = [w * (torch.arange(1, len(row)) >= len(x.prompt)) for x, row, w in zip(answers, rows, weights.flatten())]
    B = max(MICRO_BATCH // max(map(len, rows)), 1)
    return [(pad_sequence(rows[i : i + B], True), pad_sequence(masks[i : i + B], True)) for i in range(0, len(rows), B)]


def logprobs(model: LanguageModel, pairs: list[Pair]) -> Tensor:
    """(pairs, 2): the log of each answer's probability, which is minus the sum of its tokens' losses."""
    losses = [train_gpt2.token_losses(model, batch) for batch in micro_batches(pairs, torch.ones(len(pairs), 2))]
    return -torch.cat([x.cpu().double().sum(1) for x in losses]).view(-1, 2)


def dpo_step(model: LanguageModel, pairs: list[Pair], reference: Tensor, beta: float, lr: float) -> Tensor:
    """One update. `reference` has the starting model's logprobs. Returns the loss."""
    chosen_gain, rejected_gain = (logprobs(model, pairs) - reference).T
    margin = beta * (chosen_gain - rejected_gain)
    weight = beta * torch.sigmoid(-margin) / len(pairs)
    scored = sum(len(answer.tokens) for pair in pairs for answer in pair)  # train_step divides by this number
    *_, norm = train_gpt2.train_step(model, micro_batches(pairs, scored * torch.stack([weight, -weight], 1)), lr)
    if not norm.isfinite():
        raise UserError("the gradient is not finite; lower --learning_rate")
    return -torch.nn.functional.logsigmoid(margin).mean()


def report(when: str, model: LanguageModel, pairs: list[Pair]) -> None:
    """DPO may lower both answers' probabilities, and the accuracy would not show that. So this prints them too."""
    if pairs:
        chosen, rejected = logprobs(model, pairs).T
        accuracy = f"held-out accuracy {(chosen > rejected).double().mean():.1%} on {len(pairs)} pairs"
        print(f"{when}: {accuracy} | log p of chosen {chosen.mean():.2f}, of rejected {rejected.mean():.2f}")


def as_messages(value: Any, role: str) -> list[Any]:
    """A field holds messages, or the text of one message, or a dialogue of Human: and Assistant: turns."""
    if isinstance(value, str) and re.match(r"\s*Human:", value):
        dialogue = value.strip().removesuffix("\n\nAssistant:") if role == "user" else value.strip()
        parts = re.split(r"(?:^|\n\n)(Human|Assistant):", dialogue)
        return [{"role": who.lower(), "content": text.strip()} for who, text in zip(parts[1::2], parts[2::2])]
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def chat_in(record: dict[str, Any], name: str, where: str) -> list[Any]:
    """The messages that end with this answer. The prompt has a field of its own, or each answer repeats it."""
    asked, answer = [record[x] for x in PROMPT if record.get(x)], record.get(name)
    messages, system = as_messages(answer, "assistant"), record.get("system") or record.get("system_prompt")
    if not isinstance(answer, str | list) or len(asked) > 1 or not (asked or len(messages) > 1):
        fix = 'give the whole prompt in "prompt", and a text or a list of messages in "chosen" and in "rejected"'
        raise UserError(f"{where} has values for {[x for x in record if record[x]]}; {fix}")
    prompt = as_messages(asked[0], "user") if asked and (isinstance(asked[0], list) or len(messages) == 1) else []
    for start in prompt, as_messages(system or [], "system"):  # each goes in front, unless it is there already
        messages = messages if messages[: len(start)] == start else start + messages
    return messages


def encode(model: LanguageModel, records: list[Any]) -> list[Pair]:
    pairs = []
    for where, chats, tools in records:
        try:
            chosen, rejected = (llmpy.encode_answer(model, messages, tools=tools) for messages in chats)
        except UserError as error:
            raise UserError(f"{where}: {error}") from error
        if not (chosen and rejected):
            print(f"{where} is left out: it exceeds the model's context")
        elif chats[0][:-1] != chats[1][:-1] or chosen == rejected or len(chosen.tokens) == 1:
            print(f"{where} is left out: its prompts differ, or its answers are equal, or the chosen one is empty")
        else:
            pairs.append((chosen, rejected))
    return pairs


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="anything that train_gpt2.py's --model takes")
    parser.add_argument("--input_text", required=True, help="a JSON, JSON Lines, CSV or Parquet file of records")
    parser.add_argument("--output_dir", type=Path, default=time.strftime("runs/dpo-%Y-%m-%d-%H%M%S"))
    parser.add_argument("--num_iterations", type=int, default=20, help="default: 20")
    parser.add_argument("--batch_size", type=int, default=8, help="pairs in a step. Default: 8")
    parser.add_argument("--learning_rate", type=float, help="default: 1e-5, or 2e-4 with --lora")
    parser.add_argument("--beta", type=float, default=0.1, help="larger keeps closer to the reference. Default: 0.1")
    parser.add_argument("--lora", type=int, default=0, help="the adapters' rank. Default: 0, to train every weight")
    parser.add_argument("--seed", type=int, default=0, help="of the order of the pairs, and the adapters. Default: 0")
    args = parser.parse_args(argv)
    lr = (2e-4 if args.lora else 1e-5) if args.learning_rate is None else args.learning_rate
    if not (args.num_iterations > 0 and args.batch_size > 0 and args.beta > 0 and lr >= 0):
        raise UserError("give --num_iterations, --batch_size, --beta and --learning_rate as numbers above 0")
    if any((folder := args.output_dir.expanduser()).glob("[!.]*")) or str(folder) == "none":
        raise UserError(f"--output_dir {folder} is not a new or empty folder; give one, as a recipe always saves")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("a recipe runs in one process; start it with python, and not with torchrun")

    # Read the records, and hold out some prompts with all their pairs. Every seed holds out the same ones
    by_prompt: dict[str, list[Any]] = {}
    for where, record in llmpy.read_records(args.input_text, ["chosen", "rejected", *PROMPT]):
        chats = [chat_in(record, name, where) for name in ("chosen", "rejected")]
        by_prompt.setdefault(str(chats[0][:-1]), []).append((where, chats, record.get("tools")))
    groups = random.Random(0).sample(list(by_prompt.values()), len(by_prompt))
    n = min(len(groups) // 10, HELD_OUT)
    records = [record for group in groups[n:] for record in group]
    random.Random(args.seed).shuffle(records)

    model = llmpy.load(args.model, lora=args.lora, seed=args.seed, recompute=2)
    held_out = encode(model, [record for group in groups[:n] for record in group])
    train = encode(model, records[: args.num_iterations * args.batch_size])
    if not train:
        raise UserError(f"{args.input_text} has no pair to train on; give records with two different answers")
    model.template.store()  # so that the saved model is asked in the form that it has learned
    model.window = max(model.window, *(len(x.prompt + x.tokens) - 1 for pair in train for x in pair))
    folder.mkdir(parents=True, exist_ok=True)
    print(f"the run uses {len(train)} of {len(records)} training pairs, and holds out {len(held_out)}. The first:")
    print(*(repr(model.tokenizer.decode(ids)) for ids in (train[0][0].prompt, train[0][0].tokens)))
    report("before", model, held_out)

    # The reference is the model as it is now. Each batch is scored once, so no copy of the model is needed
    batches = [train[i : i + args.batch_size] for i in range(0, len(train), args.batch_size)]
    references = [logprobs(model, pairs) for pairs in batches]
    with dist.stop_requests() as stop:  # after Ctrl-C, the step ends and the model is saved
        for step in range(args.num_iterations):
            loss = dpo_step(model, batches[step % len(batches)], references[step % len(batches)], args.beta, lr)
            print(f"step {step + 1} | loss {loss:.6f}", flush=True)
            if stop:
                break
    print(f"saved {llmpy.save(model, folder)}")
    report("after", model, held_out)


if __name__ == "__main__":
    try:
        main()
    except (UserError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
