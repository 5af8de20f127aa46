"""Is the backward pass the gradient of the forward pass? python -m dev.gradcheck

It checks whatever kernels.py and train_gpt2.py say now, in float64, against differences: nudge an input a little each
way, and the output must move as the backward pass has promised. First each backward by itself, on the calls that a
real step makes; then every weight of the whole model; then each level of --recompute.
"""

import argparse
import traceback
from pathlib import Path

import torch

import llmpy


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trainer", type=Path, help="your copy of train_gpt2.py, if it has another name")
    args = parser.parse_args(argv)
    if args.trainer and not args.trainer.is_file():
        parser.error(f"--trainer {args.trainer} is not a file")
    try:
        if args.trainer:
            llmpy._adopt(str(args.trainer))
        from dev import gradcheck_model  # only now, as it imports the trainer

        fault = gradcheck_model.first_fault()
    except Exception as error:  # whatever edited code raises
        traceback.print_exc()
        fault = _where_it_arose(error, args.trainer)
    print(f"\nWRONG: {fault}" if fault else "\nright: every gradient matches the forward pass", flush=True)
    return 1 if fault else 0


def _where_it_arose(error: Exception, trainer: Path | None) -> str:
    theirs = {"kernels.py", trainer.name if trainer else "train_gpt2.py"}
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).name in theirs]
    public = [frame for frame in frames if frame.name[0] not in "_<"]
    problem = f"{type(error).__name__}: {error}".splitlines()[0]
    if not public:
        return problem
    return f"{public[-1].name} raises {problem} ({Path(public[-1].filename).name}, line {public[-1].lineno})"


if __name__ == "__main__":
    torch.set_num_threads(1)  # its tensors are small
    raise SystemExit(main())
