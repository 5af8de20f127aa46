"""`llmpy` and `python -m llmpy`: the same as `python train_gpt2.py`."""

import importlib
import sys
from pathlib import Path


def main() -> int:
    installed = Path(__file__).with_name("train_gpt2.py").exists()  # in a checkout it is one folder up
    return importlib.import_module("llmpy.train_gpt2" if installed else "train_gpt2").main()


if __name__ == "__main__":
    sys.exit(main())
