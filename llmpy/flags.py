"""The command line. llm.c's flags keep their names (docs/flags.md lists what differs); switches take 0 or 1."""

import argparse
import difflib
import math
import os
import re
import reprlib
import textwrap
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from functools import partial
from numbers import Real
from typing import Any, Literal, NoReturn

import torch

from dist import UserError
from llmpy.architectures import SHIPPED_ARCHITECTURES, edited_defaults, fields_in
from llmpy.tokenizer import MAX_VOCAB
from train_gpt2 import Model, Schedule

LIMITS = {"L": 1024, "NH": 1024, "C": 32768, "V": MAX_VOCAB, "maxT": 1 << 20}  # the largest shape of a model


def _checked(kind: Callable[[str], Any], good: Callable[[Any], object], wanted: str) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if good(value := kind(text)):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"{reprlib.repr(text)} is not valid; give {wanted}")

    return convert


def _bytes(text: str) -> int:
    match = re.fullmatch(r"([\d.]+) *([KMGT]?)(I?)B?", text.strip().upper())
    if not match or not (match[2] or float(match[1]) >= 1e6):  # a bare 8 was not meant as bytes
        raise ValueError
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def _window(text: str) -> range:
    first, last = map(int, text.split(":"))
    return range(first, last + 1)


def _path(text: str) -> str:
    """Expands ~ to the home folder, as a shell does not in --flag=~/x. An existing path in a folder called ~ wins."""
    path = os.path.expanduser(text)
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return os.path.abspath(text) if os.path.exists(text) else path
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise argparse.ArgumentTypeError(f"cannot use {reprlib.repr(path)} ({reason}); give another path") from error
    return path


def _whole(least: int, most: int) -> Callable[[str], Any]:
    return _checked(int, lambda n: least <= n <= most, f"a whole number, {least} or more and at most {most:,}")


_POSITIVE = _checked(int, lambda n: n > 0, "a whole number, 1 or more")
_COUNT = _checked(int, lambda n: n >= 0, "a whole number, 0 or more")
_SIZE, _STEPS = _whole(1, 2**40), _whole(0, 2**63 - 1)
_SEED = _checked(int, lambda n: 0 <= n < 2**32, "a whole number from 0 to 4294967295")
_AMOUNT = _checked(float, lambda x: 0 <= x < math.inf, "a number, 0 or more")
_ABOVE_ZERO = _checked(float, lambda x: 0 < x < math.inf, "a number above 0")
_SECONDS = _checked(float, lambda x: 0 < x <= 1e9, "a number above 0, and at most 1e9")
_FRACTION = _checked(float, lambda x: 0 <= x <= 1, "a number from 0 to 1")
_SHARE = _checked(float, lambda x: 0 < x <= 1, "a number above 0, and at most 1")
_BETA = _checked(float, lambda x: 0 <= x < 1, "a number from 0 to just below 1")
_DEVICE = _checked(str, re.compile(r"(cpu|mps|cuda(:[1-9]?[0-9])?)?").fullmatch, "cpu, cuda, cuda:N or mps")
KERNEL_CHOICES = ("auto", "fused", "plain")  # any other value of --kernels is a file
_KERNELS = _checked(_path, lambda s: s in KERNEL_CHOICES or os.path.isfile(s), "auto, fused, plain or a file")
_A_FILE = "gpt2, llama or a file that exists. A checkpoint has a copy of its file, in its folder source"
_ARCHITECTURE = _checked(_path, lambda s: s in SHIPPED_ARCHITECTURES or os.path.isfile(s), _A_FILE)
_FIELDS = _checked(str, lambda s: not s or fields_in(s), "NAME=VALUE,NAME=VALUE, with each name once")
_SLOTS = _checked(int, lambda n: n >= 2, "a whole number, 2 or more")
_BYTES = _checked(_bytes, lambda n: n > 0, "a size with its unit, such as 8GB, 7.5GiB or 900MB")
_WINDOW = _checked(_window, lambda steps: len(steps) > 0 and steps[0] > 0, "A:B with 1 <= A <= B, such as 10:12")
_SWITCH = [0, 1]


def _flag(kind: object, default: object, text: str) -> Any:
    """`kind` reads the value, or lists the choices. A default of None follows the model or the device."""
    return field(metadata={"flag": (kind, default, text)})


# Each flag is a field of one of these classes, with the type that it has once settings.py has filled in the defaults.
# fmt: off
@dataclass(frozen=True)
class ModelFlags:
    model: str = _flag(_path, "tiny", "tiny, d6, d12, d24, d36, d48 (from scratch); gpt2, gpt2-medium, gpt2-large, "
        "gpt2-xl; a Hugging Face id or folder; a checkpoint or a run's folder; an llm.c .bin; nanoGPT's ckpt.pt")
    architecture: str = _flag(_ARCHITECTURE, None, "gpt2, llama, or a Python file that defines another "
        "(default: that of --model; gpt2 for a preset)")
    config: str = _flag(_FIELDS, "", "sets fields of the architecture's Config, as in NKV=2,tied=0")
    n_layer: int = _flag(_whole(1, LIMITS["L"]), None, "blocks of a from-scratch model (default: the preset's)")
    n_head: int = _flag(_whole(1, LIMITS["NH"]), None, "heads of a from-scratch model (default: the preset's)")
    n_embd: int = _flag(_whole(1, LIMITS["C"]), None, "channels of a from-scratch model (default: the preset's)")
    seed: int = _flag(_SEED, 42, "decides the first weights, the order of the data and the samples")


@dataclass(frozen=True)
class DataFlags:
    input_bin: str = _flag(_path, "", "token shards (.bin or .npy) to train on: a file, a folder or a glob")
    input_val_bin: str = _flag(_path, "", "token shards to validate on")
    input_text: str = _flag(_path, "", "text, tables, JSON, Parquet or Arrow to train on: a file, a folder or a glob. "
        "With no input at all, the source of Python's standard library")
    input_val_text: str = _flag(_path, "", "the same, to validate on, in place of the last tenth of --input_text")
    encoding: str = _flag(str, "utf-8", "the encoding of text files that have no byte-order mark")
    text_field: str = _flag(str, "text", "the field or column that holds a record's text, or its chat")
    text_template: str = _flag(str, "", "joins several fields, as in 'Q: {question}\\nA: {answer}'. For --loss_on "
        "answers, the last field is the answer")
    loss_on: str = _flag(["all", "answers"], None, "answers: only the assistant's turns of a chat are scored, or the "
        "last field of --text_template (default: answers for chats, else all)")
    separator: str = _flag(str, "", "the text between two documents of one file, which becomes the end-of-text token")
    end_of_text: int = _flag(_SWITCH, 1, "mark each document with the end-of-text token. 0 joins the "
        "documents as they are, for a data set that has a record for each line")
    tokenizer: str = _flag(_path, None, "gpt2, bytes, a tokenizer.json, nanoGPT's meta.pkl, or a folder or a Hugging "
        "Face id that has one (default: the model's own, or the shards'; else bytes for tiny, and gpt2)")
    shuffle: int = _flag(_SWITCH, 1, "a new order of sequences in each epoch")
    overfit_single_batch: int = _flag(_SWITCH, 0, "train on the first batch, unshuffled, at every step")

    @property
    def data_name(self) -> str:
        if self.input_bin or self.input_text:
            return f"--input_bin {self.input_bin}" if self.input_bin else f"--input_text {self.input_text}"
        return "the source of Python's standard library"


@dataclass(frozen=True)
class StepFlags:
    batch_size: int = _flag(_SIZE, None, "B: sequences in one rank's micro-batch (default: 24 for tiny, else 4)")
    sequence_length: int = _flag(_SIZE, None, "T: tokens in a sequence (default: 32 for tiny, else 64; for chats, "
        "enough for the longest conversation; for a score, the trained length, up to 2,048)")
    total_batch_size: int = _flag(_SIZE, None, "tokens in one update, where a conversation counts as T (default: one "
        "micro-batch for each rank)")
    num_iterations: int = _flag(_STEPS, None, "updates in the run (default: 400 for tiny, else 100)")
    epochs: float | None = _flag(_ABOVE_ZERO, None, "passes over the training data, in place of "
        "--num_iterations. It is rounded up to a whole step (default: none)")

    def micro_steps(self, world: int) -> int:
        return self.total_batch_size // (self.batch_size * self.sequence_length * world)


@dataclass(frozen=True)
class OptimizerFlags:
    optimizer: str = _flag(["adamw", "muon"], "adamw", "Muon updates the blocks' matrices, and AdamW the rest")
    schedule: Literal["cosine", "linear"] = _flag(["cosine", "linear"], None, "how the learning rate falls after the "
        "warm-up. linear is flat, then a straight line down (default: cosine; linear with Muon)")
    cooldown_frac: float = _flag(_SHARE, Schedule.cooldown_frac, "the fraction of the steps after the warm-up in "
        "which --schedule linear falls")
    muon_lr_factor: float = _flag(_AMOUNT, None, "Muon's learning rate, as a multiple of --learning_rate "
        f"(default: {Model.muon_lr_factor:g}; 50 for trained weights)")
    learning_rate: float = _flag(_AMOUNT, None, "the peak learning rate (default: 2e-3 for tiny, 6e-4 to 2e-4 from d6 "
        "to d48, 1e-4 for trained weights; with Muon, 4e-3 for tiny and 2e-3 to 3e-4 from d6 to d48)")
    warmup_iters: int = _flag(_STEPS, None, "steps up to the peak (default: a tenth of the run, at most 700; "
        "0 for trained weights)")
    learning_rate_decay_frac: float = _flag(_FRACTION, None, "the rate that the schedule falls towards, as a fraction "
        "of the peak (default: 0.1; 1 for trained weights; 0 with --schedule linear)")
    weight_decay: float = _flag(_AMOUNT, None, "weight decay on the matrices and embeddings (default: 0.1; 0 for "
        "trained weights)")
    grad_clip: float = _flag(_AMOUNT, float(Schedule.grad_clip), "largest gradient norm; 0 for no clipping")
    beta2: float = _flag(_BETA, Schedule.beta2, "how slowly Adam forgets squared gradients")


@dataclass(frozen=True)
class SpeedFlags:
    device: str = _flag(_DEVICE, "", "cpu, cuda, cuda:N or mps (default: the best present)")
    dtype: str = _flag(["float32", "bfloat16", "float16"], None, "the dtype of weights and activations "
        "(default: bfloat16 on a GPU that has it, else float32)")
    kernels: str = _flag(_KERNELS, "auto", "auto: the fastest twins that the device has; fused: the same without "
        "Triton; plain: kernels.py alone; FILE.py: auto, with the functions that the file defines")
    flash: int = _flag(_SWITCH, 1, "fused attention; 0 for the one in kernels.py")
    tensorcores: int = _flag(_SWITCH, 1, "TF32 for float32 matmuls on CUDA")
    compile: int = _flag(_SWITCH, 0, "have torch.compile fuse the work between the matmuls. On a GPU it replaces our "
        "Triton kernels; on a CPU it needs a C++ compiler")
    overlap: int = _flag(_SWITCH, 1, "reduce each block's gradient while the next computes; 0 for after the backward "
        "pass")
    timeout: float = _flag(_SECONDS, 300.0, "seconds that a rank waits for another rank before it ends the job")


@dataclass(frozen=True)
class MemoryFlags:
    loss_chunk: int = _flag(_COUNT, None, "rows of logits at a time; 0 for all (default: 512, or 8192 on CUDA)")
    recompute: int = _flag([0, 1, 2, 3], None, "compute again instead of keeping: 1 GELU, 2 the LayerNorms too, 3 the "
        "block (default: 0; without CUDA, 2 once activations pass 1 GB)")
    zero_stage: int = _flag(_SWITCH, 0, "1: each rank keeps and updates one shard of the optimizer's state "
        "(default: 0; 1 with Muon on several ranks)")
    offload: str = _flag(["none", "cpu", "disk"], "none", "keep blocks in host memory or on disk, fetching each in "
        "turn")
    offload_dir: str = _flag(_path, None, "folder for the scratch files of --offload disk (default: --output_dir, else "
        "here)")
    offload_slots: int = _flag(_SLOTS, 2, "blocks on the device at a time, under --offload")
    memory_budget: int | None = _flag(_BYTES, None, "such as 8GB, for each rank: sets --batch_size and the flags "
        "above, where you have not, to the fastest that fit (default: none)")
    plan: int = _flag(_SWITCH, 0, "print the memory that the run would need, and stop")
    plan_ranks: int | None = _flag(_SIZE, None, "plan for this many ranks (default: those of this launch)")
    plan_measure: int = _flag(_SWITCH, 0, "with --plan 1, also run two steps and draw what they really held")

    def slots(self, L: int) -> int:
        """How many of L blocks --offload keeps on the device; 0 without it."""
        return 0 if self.offload == "none" else min(self.offload_slots, L)


@dataclass(frozen=True)
class OutputFlags:
    output_dir: str = _flag(_path, "", "folder for metrics.jsonl and checkpoints; without one, nothing is saved")
    checkpoint_every: int = _flag(_COUNT, 1000, "steps between checkpoints; 0 for only the one at the end")
    keep_checkpoints: int = _flag(_COUNT, 2, "how many of the newest to keep; 0 for all")
    keep_best: int = _flag(_SWITCH, 0, "also save at each new lowest validation loss, and keep that checkpoint")
    tensorboard: int = _flag(_SWITCH, 0, "also write the metrics for TensorBoard, in --output_dir")
    resume: int = _flag(_SWITCH, 0, "continue from the newest undamaged checkpoint in --output_dir, if there is one")
    write_tensors: int = _flag(_SWITCH, 0, "before training, write llm.c's model, tokenizer and debug-state files")
    export: str = _flag(_path, "", "do not train: write --model into this new folder, for transformers and "
        "llama.cpp")
    inference_only: int = _flag(_SWITCH, 0, "do not train: sample, or score the data or --hellaswag that is given")
    chat: int = _flag(_SWITCH, 0, "do not train: answer each line of the standard input, until the input ends")
    hellaswag: str = _flag(_path, "", "HellaSwag's JSON Lines or Parquet file, to score at each validation")
    profile_steps: range | None = _flag(_WINDOW, None, "A:B, to profile steps A to B, both included (default: none)")
    peak_tflops: float | None = _flag(_ABOVE_ZERO, None, "one device's peak TFLOP/s, for the model FLOPs utilization, "
        "MFU (default: from a table, else measured)")
    log_every: int = _flag(_POSITIVE, None, "steps between printed lines (default: a 25th of the run, at most 20)")
    val_loss_every: int = _flag(_COUNT, None, "steps between validations, also run first and last; 0 for none "
        "(default: 250 if there is validation data)")
    val_max_steps: int = _flag(_POSITIVE, 20, "validate or score on the first batches of the data, of "
        "--total_batch_size tokens each (default: 20 batches of rows from all over the data; for a score, all of it)")
    sample_every: int = _flag(_COUNT, None, "steps between samples; 0 for none (default: one at the end)")
    prompt: str = _flag(str, "", "the text that a sample continues; in a run on chats, the question that it "
        "answers; with --chat 1, the system message. For a line break, write $'one\\ntwo' in the shell")
    sample_tokens: int = _flag(_whole(1, 10**9), None, "length of a sample, or the limit on an answer's (default: 256 "
        "bytes or characters, or for --chat 1; else 64 tokens)")
    num_samples: int = _flag(_whole(1, 10**6), 1, "samples at a time, each from a seed of its own")
    stop_at_end: int = _flag(_SWITCH, 0, "end a sample early, at the end-of-text token")
    temperature: float = _flag(_AMOUNT, 0.8, "the sampling temperature; 0 always takes the likeliest token")
    top_k: int = _flag(_COUNT, 40, "sample among this many likeliest tokens; 0 for all")
    top_p: float = _flag(_FRACTION, 1.0, "after --top_k, sample among the fewest likeliest tokens whose "
        "probabilities add up to this; 1 for all")
    repetition_penalty: float = _flag(_ABOVE_ZERO, 1.0, "divides the logit of each token that is already in the "
        "text, or multiplies it if it is negative; 1 for no penalty")
# fmt: on


@dataclass(frozen=True)
class Settings(ModelFlags, DataFlags, StepFlags, OptimizerFlags, SpeedFlags, MemoryFlags, OutputFlags):
    """Every flag, with its value. A function that needs only one group of them takes that group's class."""

    given: frozenset[str] = field(kw_only=True)  # the names of those that the user set
    chats: bool = field(kw_only=True)  # whether each row is a conversation
    spread: bool = field(kw_only=True)  # whether a validation takes rows from all over its data, or the first rows

    def validation_rows(self, available: int) -> list[int]:
        count = min(self.val_max_steps * self.total_batch_size // self.sequence_length, available)
        return [(2 * i + 1) * available // (2 * count) if self.spread else i for i in range(count)]

    @property
    def shuffle_seed(self) -> int | None:
        """The seed for the order of the training data, or None for the order of the files."""
        return self.seed if self.shuffle and not self.overfit_single_batch else None

    @property
    def for_the_loop(self) -> Schedule:
        return Schedule(**{flag.name: getattr(self, flag.name) for flag in fields(Schedule)})


_FLAGS: dict[str, list[tuple[Any, ...]]] = {
    part.__name__.removesuffix("Flags"): [(flag.name, *flag.metadata["flag"]) for flag in fields(part)]
    for part in (ModelFlags, DataFlags, StepFlags, OptimizerFlags, SpeedFlags, MemoryFlags, OutputFlags)
}
DEFAULTS = {name: default for rows in _FLAGS.values() for name, _, default, _ in rows}
PATHS = [name for rows in _FLAGS.values() for name, kind, _, _ in rows if kind is _path]
GROUPS = {group: [name for name, *_ in rows] for group, rows in _FLAGS.items()}


_MOST_USED = ["model", "input_text", "input_bin", "output_dir", "resume", "num_iterations", "batch_size"]
_MOST_USED += ["sequence_length", "learning_rate", "device", "inference_only", "prompt"]
_EXAMPLES = """Train GPT-2, with no autograd. With no flags, it trains a tiny model on Python's own source.

examples:
  torchrun train_gpt2.py --input_text my.txt --output_dir runs/tiny                train a tiny model on your text
  torchrun train_gpt2.py --model gpt2 --input_text my.txt --output_dir runs/mine   fine-tune OpenAI's GPT-2
  python train_gpt2.py --model runs/mine --inference_only 1 --prompt "Once upon"   sample from the result"""


def _help(default: Any, text: str) -> str:
    return text if default in (None, "") or "(default" in text else f"{text} (default: {default})"


def described() -> dict[str, list[tuple[str, str]]]:
    """For each group, its flags with their choices, and their help."""

    def usage(name: str, kind: Any) -> str:
        return f"--{name} {', '.join(map(str, kind))}" if isinstance(kind, list) else f"--{name}"

    return {group: [(usage(*row[:2]), _help(*row[2:])) for row in rows] for group, rows in _FLAGS.items()}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (--help all lists the flags)")


def _parser(explained: Collection[str]) -> _Parser:
    """It takes every flag. Its help explains some, and only names the others."""
    others = [f"{group}: " + " ".join(f"--{x}" for x in GROUPS[group] if x not in explained) for group in GROUPS]
    names = "\n".join(textwrap.fill(line, 116, initial_indent="  ", subsequent_indent="    ") for line in others)
    parser = _Parser(usage="%(prog)s [flags]", description=_EXAMPLES, allow_abbrev=False, add_help=False)
    parser.formatter_class = partial(argparse.RawDescriptionHelpFormatter, max_help_position=28, width=120)
    parser.epilog = f"other flags, which --help all explains:\n{names}" if explained != DEFAULTS else None
    most_used = parser.add_argument_group("most used")
    most_used.add_argument("-h", "--help", nargs="?", choices=["all"], default=argparse.SUPPRESS, help="show this help")
    for title, rows in _FLAGS.items():
        group = parser.add_argument_group(title)
        for name, kind, default, text in rows:
            how: dict[str, Any] = {"help": _help(default, text) if name in explained else argparse.SUPPRESS}
            if isinstance(kind, list):
                how |= {"type": type(kind[0]), "choices": kind}
            else:
                how |= {"type": kind, "metavar": "X", "action": "append" if name == "config" else "store"}
            (most_used if name in _MOST_USED else group).add_argument("--" + name, default=argparse.SUPPRESS, **how)
    return parser


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    """What the user has asked for: every flag as an attribute, and `given`, the names of those that were set."""
    parser = _parser(_MOST_USED)
    given, unknown = parser.parse_known_args(argv)
    if "help" in given:
        (_parser(DEFAULTS) if given.help else parser).print_help()
        parser.exit()
    if unknown:
        close = difflib.get_close_matches(unknown[0].lstrip("-").split("=")[0], DEFAULTS, n=1)
        hint = f"; did you mean --{close[0]}?" if close else ""
        parser.error(f"unknown flag {unknown[0]}{hint}" if unknown[0][:1] == "-" else
                     f"{unknown[0]} does not belong to a flag; put a glob or a prompt in quotes")  # fmt: skip
    if "config" in given:  # it may be given several times
        merged = {name: value for text in given.config for name, value in fields_in(text).items()}
        given.config = ",".join(f"{name}={value}" for name, value in merged.items())
    as_flags = [f"--{name}={spelt(value)}" for name, value in edited_defaults().items()]
    try:
        edited = parser.parse_args(as_flags)
    except UserError as error:
        raise UserError(
            f"a default that was edited in train_gpt2.py or dist.py does not suit its flag: {error}"
        ) from error
    asked = argparse.Namespace(**DEFAULTS | vars(edited) | vars(given), given=set(vars(given)), chats=False)
    asked.spread = "val_max_steps" not in given
    asked.inference_only |= asked.chat
    return asked


def from_keywords(**flags: object) -> argparse.Namespace:
    """As `parse`, and with the same checks, for flags that are given in Python. None leaves a flag at its default."""
    given = {name: value for name, value in flags.items() if value is not None}
    for name, value in given.items():
        kinds = str | Real | os.PathLike | range | torch.dtype | torch.device
        if not isinstance(value, kinds | dict if name == "config" else kinds):
            raise UserError(f"{name} is a {type(value).__name__}; give one number, text or path, as for --{name}")
    return parse([f"--{name}={spelt(value)}" for name, value in given.items()])


def sampling(values: Settings | argparse.Namespace) -> dict[str, Any]:
    """The keywords that say how each token of a sample is chosen."""
    return {name: getattr(values, name) for name in ("temperature", "top_k", "top_p", "repetition_penalty", "seed")}


def spelt(value: object) -> str:
    """A flag's value, as it is written on the command line."""
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, range):
        return f"{value.start}:{value.stop - 1}" if value.step == 1 else str(value)
    if isinstance(value, dict):
        return ",".join(f"{name}={x!r}" if isinstance(x, str) else f"{name}={x}" for name, x in value.items())
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return str(value)
