"""`llmpy` and `python -m llmpy`: the same as `python train_gpt2.py`."""

import sys

import train_gpt2


def main() -> int:
    return train_gpt2.main()


if __name__ == "__main__":
    sys.exit(main())
