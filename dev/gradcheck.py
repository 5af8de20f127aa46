"""Is the backward pass the gradient of the forward pass? python -m dev.gradcheck

It checks whatever kernels.py, train_gpt2.py and the architecture's file say now, in float64, against differences: nudge
an input a little each way, and the output must move as the backward pass has promised. It first checks each backward
by itself, on the calls that a real step makes. Then it checks every weight, each level of --recompute, and that no
gradient is sent to other ranks before it is complete.
"""

import argparse
import importlib.util
import sys
import traceback
from pathlib import Path

import torch

import llmpy


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trainer", type=Path, help="your copy of train_gpt2.py, if it has another name")
    mine = "check this shape alone, for a model that refuses ours or an edit that only shows beyond them"
    parser.add_argument("--shape", type=int, nargs=4, metavar=("L", "NH", "C", "T"), help=mine)
    parser.add_argument("--architecture", help="gpt2, llama or your file, as for the trainer")
    parser.add_argument("--config", help="NAME=VALUE,..., as for the trainer")
    parser.add_argument("--model", help="check at this model's trained weights, on real text, in place of our shapes")
    args = parser.parse_args(argv)
    if args.shape and args.model:
        parser.error("--model has a shape of its own; drop --shape")
    if args.shape and (min(args.shape) < 1 or args.shape[2] % args.shape[1]):
        parser.error("--shape takes four numbers above 0, and C must be a multiple of NH")
    if args.trainer and not args.trainer.is_file():
        parser.error(f"--trainer {args.trainer} is not a file")
    try:
        if args.trainer:
            _use_trainer(args.trainer)
        from dev import gradcheck_model  # only now, as it imports the trainer

        flags = {"architecture": args.architecture, "config": args.config, "model": args.model}
        fault = gradcheck_model.first_fault(args.shape, **flags)
    except Exception as error:  # whatever edited code raises
        ours = type(error).__name__ == "UserError"  # which cannot be imported while the files do not load
        if not ours:
            traceback.print_exc()
            print("\nIf the model is not meant for this shape, say so with an assert, and it is passed over.")
        fault = str(error) if ours else _where_it_arose(error, args.trainer, args.architecture)
    print(f"\nWRONG: {fault}" if fault else "\nright: every gradient matches the forward pass", flush=True)
    return 1 if fault else 0


def _use_trainer(path: Path) -> None:
    spec = importlib.util.spec_from_file_location("the_trainer", path)
    if not (spec and spec.loader):
        raise SystemExit(f"error: --trainer {path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    llmpy.use_trainer(vars(module))


def _where_it_arose(error: Exception, trainer: Path | None, architecture: str | None) -> str:
    theirs = {"kernels.py", "llama.py", trainer.name if trainer else "train_gpt2.py", Path(architecture or "").name}
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).name in theirs]
    public = [frame for frame in frames if frame.name[0] not in "_<"]
    problem = f"{type(error).__name__}: {error}".splitlines()[0]
    if not public:
        return problem
    place = f"{Path(public[-1].filename).name}, line {public[-1].lineno}"
    caller = f", called by {public[-2].name} in: {public[-2].line}" if len(public) > 1 else ""
    return f"{public[-1].name} raises {problem} ({place}){caller}"


if __name__ == "__main__":
    torch.set_num_threads(1)  # its tensors are small
    raise SystemExit(main())
