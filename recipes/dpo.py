"""Direct preference optimization (DPO) of a real model. Chapter 41 derives the weights.

    python -m recipes.dpo --model HuggingFaceTB/SmolLM2-135M-Instruct --input_text rooms.jsonl --lora 16

Each record has a "chosen" and a "rejected" answer to one prompt. The model learns to prefer the chosen one.
"""

import argparse
import itertools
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
Pair = tuple[Answer, Answer]  # the chosen answer, and the rejected one


def as_messages(value: Any, role: str) -> list[Any]:
    """A field holds a list of messages, or the text of one, or a dialogue of Human: and Assistant: turns."""
    if isinstance(value, str) and re.match(r"\s*Human:", value):
        parts = re.split(r"(?:^|\n\n)(Human|Assistant):", value.strip().removesuffix("\n\nAssistant:"))
        return [{"role": who.lower(), "content": text.strip()} for who, text in zip(parts[1::2], parts[2::2])]
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def chat_in(record: dict[str, Any], name: str, where: str) -> list[Any]:
    """The messages that end with this answer. The prompt has a field of its own, or each answer repeats it."""
    asked, messages = record.get("prompt") or record.get("question"), as_messages(record.get(name), "assistant")
    if record.get(name) is None or not (asked or len(messages) > 1):
        raise UserError(f'{where} has the fields {list(record)}; give "prompt", "chosen" and "rejected"')
    prompt = as_messages(asked, "user") if asked and (isinstance(asked, list) or len(messages) == 1) else []
    system = as_messages(record["system"], "system") if record.get("system") else []
    for start in prompt, system:
        messages = messages if messages[: len(start)] == start else start + messages
    return messages


def encode(model: LanguageModel, records: list[Any], limit: int) -> list[Pair]:
    """The first `limit` pairs that can be used."""
    pairs, left_out = list[Pair](), []
    for where, chats, tools in itertools.takewhile(lambda _: len(pairs) < limit, records):
        try:
            chosen, rejected = (llmpy.encode_answer(model, messages, tools=tools) for messages in chats)
        except UserError as error:
            raise UserError(f"{where}: {error}") from error
        if chosen and rejected and chats[0][:-1] == chats[1][:-1] and chosen != rejected:
            pairs.append((chosen, rejected))
        else:
            left_out.append(where)
    if left_out:
        reason = "they exceed the model's context, or do not differ in just their last message"
        print(f"{len(left_out)} records are left out, such as {left_out[0]}: {reason}")
    return pairs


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
    if any((folder := args.output_dir.expanduser()).glob("[!.]*")):
        raise UserError(f"{folder} is not empty; give another --output_dir")

    # Read the records, and hold out some prompts with all their pairs. Every seed holds out the same ones
    by_prompt: dict[str, list[Any]] = {}
    for where, record in llmpy.read_records(args.input_text, ["chosen", "rejected", "prompt", "question"]):
        chats = [chat_in(record, name, where) for name in ("chosen", "rejected")]
        by_prompt.setdefault(str(chats[0][:-1]), []).append((where, chats, record.get("tools")))
    groups, n = random.Random(0).sample(list(by_prompt.values()), len(by_prompt)), min(len(by_prompt) // 10, HELD_OUT)
    held_out, train = ([record for group in part for record in group] for part in (groups[:n], groups[n:]))
    random.Random(args.seed).shuffle(train)

    model = llmpy.load(args.model, lora=args.lora, seed=args.seed, recompute=2)
    held_out = encode(model, held_out, len(held_out))
    train = encode(model, train, args.num_iterations * args.batch_size)
    if not train:
        raise UserError(f"{args.input_text} has no pair to train on; give records with two different answers")
    model.template.store()  # so that the saved model is asked in the form that it has learned
    model.window = max(model.window, *(len(x.prompt + x.tokens) - 1 for pair in train for x in pair))
    folder.mkdir(parents=True, exist_ok=True)
    print(f"{len(train)} pairs to train on, and {len(held_out)} held out. The first prompt and chosen answer:")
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
