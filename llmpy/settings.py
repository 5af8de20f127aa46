"""Fills in the flags whose defaults follow the model or the device, and checks that the flags fit together."""

from argparse import Namespace
from typing import Any

from llmpy import flags
from llmpy.config import PRESETS, Config
from llmpy.device import Device
from llmpy.errors import UserError
from llmpy.tokenizer import Tokenizer

# d12's to d48's are those of the GPT-3 paper's models of about the same sizes.
_LEARNING_RATES = {"tiny": 2e-3, "d6": 6e-4, "d12": 6e-4, "d24": 3e-4, "d36": 2.5e-4, "d48": 2e-4}

_FIXED_FOR_A_RUN = [*flags.GROUPS["Model"], "tokenizer", "sequence_length", "shuffle", "overfit_single_batch"]
_INHERITED = {name for group in ("Model", "Data", "Step", "Optimizer") for name in flags.GROUPS[group]}
_INHERITED |= {"checkpoint_every", "keep_checkpoints", "val_loss_every", "val_max_steps", "hellaswag", "sample_every"}


def default(args: Namespace, **values: Any) -> None:
    for name, value in values.items():
        if getattr(args, name) is None:
            setattr(args, name, value)


def preset_config(args: Namespace) -> Config:
    """The shape of a from-scratch model."""
    L, NH, C = PRESETS[args.model]
    default(args, n_layer=L, n_head=NH, n_embd=C, tokenizer="bytes" if args.model == "tiny" else "gpt2")
    if args.n_embd % args.n_head:
        heads = [n for n in range(1, 65) if args.n_embd % n == 0]
        nearest = min(heads, key=lambda n: abs(n - args.n_head))
        raise UserError(f"--n_embd {args.n_embd} does not divide among --n_head {args.n_head}; use --n_head {nearest}")
    return Config(args.n_layer, args.n_head, args.n_embd, Tokenizer(args.tokenizer).size)


def inherit(args: Namespace, saved: dict[str, Any], source: str, world: int) -> None:
    """On resuming, what was not given is as it was, apart from the flags for speed and memory."""
    for name in _FIXED_FOR_A_RUN:
        if name in args.given and getattr(args, name) != saved[name]:
            raise UserError(
                f"--{name} is {getattr(args, name)}, and {source} was trained with {saved[name]}; "
                "drop the flag to resume, or give another --output_dir"
            )
    new_data = {"input_bin", "input_text"} if args.given & {"input_bin", "input_text"} else set()
    for name in (_INHERITED & set(saved)) - args.given - new_data:
        setattr(args, name, saved[name])
    if "batch_size" not in args.given:  # the global batch stays, whatever the number of ranks
        rows = args.total_batch_size // (args.sequence_length * world)
        args.batch_size = max(B for B in range(1, args.batch_size + 1) if rows % B == 0)


def resolve(args: Namespace, config: Config, device: Device, world: int) -> None:
    tiny = args.model == "tiny"
    if args.inference_only:
        args.num_iterations = 0
        scoring = args.hellaswag or args.input_val_bin or args.input_bin or args.input_text
        default(args, sample_every=int(bool(args.prompt) or not scoring))
    default(args, n_layer=config.L, n_head=config.NH, n_embd=config.C)
    default(args, tokenizer="gpt2" if Tokenizer("gpt2").size <= config.V else "bytes")
    default(args, batch_size=24 if tiny else 4, sequence_length=min(32 if tiny else 64, config.maxT))
    default(args, total_batch_size=args.batch_size * args.sequence_length * world, num_iterations=400 if tiny else 100)
    if args.model in PRESETS:
        default(args, learning_rate=_LEARNING_RATES[args.model], warmup_iters=min(args.num_iterations // 10, 700))
        default(args, learning_rate_decay_frac=0.1, weight_decay=0.1)
    else:
        default(args, learning_rate=1e-4, warmup_iters=0, learning_rate_decay_frac=1.0, weight_decay=0.0)
    default(args, dtype="bfloat16" if device.capability >= (8, 0) else "float32")
    default(args, loss_chunk=8192 if device.cuda else 512)
    saved_bytes = 4 * 16 * config.C * config.L * args.batch_size * args.sequence_length
    default(args, recompute=2 if saved_bytes > 1e9 and not device.cuda else 0)  # beside a CPU's matmuls it is cheap
    default(args, log_every=min(max(args.num_iterations // 25, 1), 20), sample_every=max(args.num_iterations, 1))
    default(args, sample_tokens=256 if args.tokenizer == "bytes" else 64)
    default(args, offload_dir=args.output_dir or ".")
    if args.memory_budget and "batch_size" not in args.given:
        args.batch_size = 1  # divides any batch, until the planner has chosen
    _check(args, config, device, world)


def _check(args: Namespace, config: Config, device: Device, world: int) -> None:
    B, T, total = args.batch_size, args.sequence_length, args.total_batch_size
    if config.maxT < T:
        raise UserError(f"--sequence_length {T} is longer than the model's context; use {config.maxT} or less")
    if total % (unit := B * T * world):
        below = total // unit * unit
        raise UserError(
            f"--total_batch_size {total} is not a multiple of {B} x {T} x {world} rank{'s' * (world > 1)} = {unit} "
            f"tokens; use {f'{below} or ' if below else ''}{below + unit}, or change --batch_size"
        )
    for name, actual in ("n_layer", config.L), ("n_head", config.NH), ("n_embd", config.C):
        if getattr(args, name) != actual:
            raise UserError(f"--{name} cannot change {args.model}, which has {config}; drop it, or use --model d12")
    if args.input_text and args.input_bin:
        raise UserError("--input_text and --input_bin both name the training data; give one of them")
    for name in "resume", "write_tensors", "checkpoint_every":
        if name in args.given and getattr(args, name) and not args.output_dir:
            raise UserError(f"--{name} needs a folder; give --output_dir")
    if args.write_tensors and args.inference_only:
        raise UserError("--write_tensors needs gradients; replace --inference_only 1 with --num_iterations 0")
    if args.profile_steps and args.profile_steps[0] > args.num_iterations:
        raise UserError(f"--profile_steps begins after the last of {args.num_iterations} steps; raise --num_iterations")
    if args.offload != "none" and device.where.type == "mps":
        raise UserError("--offload does not work on mps; add --device cpu")
    if args.dtype == "bfloat16" and device.cuda and device.capability < (8, 0):
        raise UserError(f"{device.name} has no bfloat16 arithmetic; use --dtype float32")
