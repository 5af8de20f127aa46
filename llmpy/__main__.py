"""`llmpy` and `python -m llmpy`: the same as `python train_gpt2.py`."""

from train_gpt2 import main

if __name__ == "__main__":
    main()
