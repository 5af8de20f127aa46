"""Writes made-up questions to try the recipes on: python -m dev.make_rooms rooms.jsonl [--count 1000]

No person wrote any of them. This script fills one pattern with random names and numbers: three people are in three
rooms, one of them moves, and the question asks where somebody is now. Each record has the "answer" for recipes.grpo,
and a "chosen" and a "rejected" sentence for recipes.dpo. The rejected sentence names another room of the story.
"""

import argparse
import json
import random

NAMES = ["Ann", "Ben", "Carla", "David", "Emma", "Frank", "Grace", "Henry", "Iris", "Jack", "Kate", "Leo"]


def record(rng: random.Random) -> dict[str, str]:
    people, rooms = rng.sample(NAMES, 3), rng.sample(range(10, 100), 4)
    mover, asked = rng.choice(people), rng.choice(people)
    story = " ".join(f"{name} is in room {room}." for name, room in zip(people, rooms))
    right = rooms[3] if asked == mover else rooms[people.index(asked)]
    wrong = rng.choice([room for room in rooms if room != right])
    return {
        "prompt": f"{story} {mover} moves to room {rooms[3]}. Where is {asked} now?",
        "answer": str(right),
        "chosen": f"{asked} is in room {right}.",
        "rejected": f"{asked} is in room {wrong}.",
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a new JSON Lines file")
    parser.add_argument("--count", type=int, default=1000, choices=range(1, 100_001), metavar="1..100000")
    args, rng = parser.parse_args(argv), random.Random(0)
    try:
        with open(args.file, "x", encoding="utf-8") as file:
            file.writelines(json.dumps(record(rng)) + "\n" for _ in range(args.count))
    except OSError as error:
        raise SystemExit(f"error: cannot write {args.file}: {error.strerror}; give another name") from error
    print(f"wrote {args.count} made-up questions to {args.file}")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
