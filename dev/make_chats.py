"""Writes made-up chats to try chat tuning on: python -m dev.make_chats chats.jsonl [--count 300]

No person wrote or said any of them. This script fills a few sentence patterns with random values: a traveller asks
for train tickets, and sometimes changes the order. No two chats are the same, so held-out chats are new to a model.
"""

import argparse
import json
import random

CITIES = ["Paris", "Berlin", "Madrid", "Rome", "Vienna", "Prague", "Lisbon", "Oslo", "Dublin", "Warsaw", "Zurich"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
PEOPLE = ["two", "three", "four", "five", "six"]
REQUESTS = [
    "I need {people} tickets from {start} to {end} on {day}.",
    "Hello! There are {people} of us, and we would like to go from {start} to {end} on {day}.",
    "Could you get us to {end} on {day}? We are {people} people, and we start in {start}.",
    "On {day} we have to be in {end}. We are in {start} now. Please book {people} seats.",
]
CHANGES = {
    "day": ["Sorry, make that {day}.", "Can we go on {day} instead?"],
    "people": ["Oh, there will be {people} of us.", "Please change that to {people} seats."],
    "end": ["We would rather go to {end}.", "Change the destination to {end}, please."],
}
ANSWER = "Booked: {start} to {end}, {day}, {people} seats."


def random_order(rng: random.Random) -> dict[str, str]:
    start, end = rng.sample(CITIES, 2)
    return {"start": start, "end": end, "day": rng.choice(DAYS), "people": rng.choice(PEOPLE)}


def exchange(question: str, order: dict[str, str]) -> list[dict[str, str]]:
    user = {"role": "user", "content": question.format(**order)}
    return [user, {"role": "assistant", "content": ANSWER.format(**order)}]


def chats(count: int, seed: int = 0) -> list[list[dict[str, str]]]:
    rng, found = random.Random(seed), dict[str, list[dict[str, str]]]()
    while len(found) < count:
        order = random_order(rng)
        messages = exchange(rng.choice(REQUESTS), order)
        name = rng.choice(list(CHANGES))
        value = random_order(rng)[name]
        if rng.random() < 0.7 and value not in order.values():
            messages += exchange(rng.choice(CHANGES[name]), order | {name: value})
        found.setdefault(str(order), messages)
    return list(found.values())


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a new JSON Lines file")
    parser.add_argument("--count", type=int, default=300, choices=range(1, 3001), metavar="1..3000")
    args = parser.parse_args(argv)
    try:
        with open(args.file, "x", encoding="utf-8") as file:
            file.writelines(json.dumps({"messages": messages}) + "\n" for messages in chats(args.count))
    except OSError as error:
        raise SystemExit(f"error: cannot write {args.file}: {error.strerror}; give another name") from error
    print(f"wrote {args.count} made-up chats to {args.file}")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
