"""From what the user asked for to Settings: fills in the defaults that follow the model or the device, and checks."""

import os
from argparse import Namespace
from typing import Any

from dist import Device, UserError
from llmpy import flags
from llmpy.architectures import STOCK_DEFAULTS, family, users_file
from llmpy.data import Reading
from llmpy.flags import Settings
from llmpy.hub import OPENAI_MODELS
from llmpy.tokenizer import BYTE_VOCAB, Tokenizer
from train_gpt2 import GPT2_VOCAB, Config, Model

# (L, NH, C) of the models that start from random weights
PRESETS = {
    "tiny": (4, 4, 128),
    "d6": (6, 6, 384),
    "d12": (12, 12, 768),
    "d24": (24, 16, 1024),
    "d36": (36, 20, 1280),
    "d48": (48, 25, 1600),
}

ANSWER_TOKENS = 256  # the default limit on an answer in a chat, as in transformers' pipeline

# OpenAI's models, and the preset with the same shape
PRETRAINED = dict(zip(OPENAI_MODELS, ["d12", "d24", "d36", "d48"]))

# From d12 to d48, these are the rates of the GPT-3 paper's models of about the same sizes.
_LEARNING_RATES = {"tiny": 2e-3, "d6": 6e-4, "d12": 6e-4, "d24": 3e-4, "d36": 2.5e-4, "d48": 2e-4}
# With Muon. docs/23-muon.md has the runs behind the first three. The others fall in the same proportion as above.
_RATES_WITH_MUON = {"tiny": 4e-3, "d6": 2e-3, "d12": 1e-3, "d24": 5e-4, "d36": 4e-4, "d48": 3e-4}

# --architecture is never inherited, because a checkpoint must not be able to choose code to run.
_MODEL_FLAGS = [name for name in flags.GROUPS["Model"] if name != "architecture"]
_FIXED_FOR_A_RUN = [name for name in _MODEL_FLAGS if name != "config"]  # --config is compared field by field, later
_FIXED_FOR_A_RUN += ["tokenizer", "sequence_length", "shuffle", "overfit_single_batch", "loss_on"]
_INHERITED = {*_MODEL_FLAGS, *(name for group in ("Data", "Step", "Optimizer") for name in flags.GROUPS[group])}
_INHERITED |= {"checkpoint_every", "keep_checkpoints", "keep_best", "tensorboard"}
_INHERITED |= {"val_loss_every", "val_max_steps", "hellaswag", "sample_every"}
_NEWER_THAN_SOME_CHECKPOINTS = {"keep_best", "tensorboard", "input_val_text", "text_template", "separator"}
_NEWER_THAN_SOME_CHECKPOINTS |= {"optimizer", "schedule", "cooldown_frac", "muon_lr_factor", "end_of_text", "config"}
_NEWER_THAN_SOME_CHECKPOINTS |= {"loss_on", "epochs"}
# The first release had no other choices
IF_NOT_SAVED = {"optimizer": "adamw", "schedule": "cosine", "config": "", "loss_on": "all"}
# On resuming, giving one flag of such a pair replaces the other
_ALTERNATIVES = [{"input_bin", "input_text"}, {"input_val_bin", "input_val_text"}, {"text_field", "text_template"}]
_ALTERNATIVES += [{"num_iterations", "epochs"}]
_UNKNOWN_LENGTH = 2**62  # stands for the steps that --epochs takes, until the data has been counted
_NOT_FOR_ANSWERS = ["input_bin", "input_val_bin", "separator", "end_of_text", "write_tensors"]
_NOT_FOR_A_CHAT = ["input_text", "input_val_text", "input_bin", "input_val_bin", "hellaswag", "text_template"]
_NOT_FOR_A_CHAT += ["num_iterations", "epochs", "num_samples", "sample_every"]


def preset_shape(asked: Namespace, V: int | None = None) -> Config:
    """The shape of a from-scratch model. `V` is needed only for a tokenizer that is not built in."""
    L, NH, C = PRESETS[asked.model]
    L, NH, C = asked.n_layer or L, asked.n_head or NH, asked.n_embd or C
    if C % NH:
        heads = [n for n in range(1, 65) if C % n == 0]
        nearest = min(heads, key=lambda n: abs(n - NH))
        raise UserError(f"--n_embd {C} does not divide among --n_head {NH}; use --n_head {nearest}")
    return Config(L, NH, C, V or Tokenizer(asked.tokenizer or ("bytes" if asked.model == "tiny" else "gpt2")).size)


def check_saved(saved: dict[str, Any]) -> None:
    """Checks the settings stored in a checkpoint, in the same way as flags."""
    names = sorted(_INHERITED - (_NEWER_THAN_SOME_CHECKPOINTS - set(saved)))
    read = flags.from_keywords(**{name: saved.get(name) for name in names if name not in flags.PATHS})
    for name in names:
        value = saved.get(name)
        good = isinstance(value, str) if name in flags.PATHS else value == getattr(read, name)
        if not good or (value is None and name not in ("val_loss_every", "epochs")):
            raise UserError(f"{name} is {value!r}")


def inherited(asked: Namespace, saved: dict[str, Any], source: str, world: int) -> Namespace:
    """On resuming, a flag that was not given keeps its saved value, except the flags for speed and memory."""
    saved = IF_NOT_SAVED | saved
    for name in _FIXED_FOR_A_RUN:
        if name in asked.given and getattr(asked, name) not in (saved[name], os.path.expanduser(str(saved[name]))):
            raise UserError(
                f"--{name} is {getattr(asked, name)}, and {source} was trained with {saved[name]}; "
                "drop the flag to resume, or give another --output_dir"
            )
    if "optimizer" in asked.given and asked.optimizer != (before := saved["optimizer"]):
        raise UserError(
            f"--optimizer is {asked.optimizer}, and {source} holds the moments of {before}; drop the flag to resume, "
            f"or start a new run from its weights, with --model {source} and another --output_dir. "
            "That takes only the weights, so give the data, the batch and the rates again"
        )
    new_data = {name for pair in _ALTERNATIVES if asked.given & pair for name in pair}
    kept = (_INHERITED & set(saved)) - asked.given - new_data
    if asked.schedule not in (None, saved["schedule"]):
        kept.discard("learning_rate_decay_frac")  # each schedule has its own end
    both = Namespace(**vars(asked) | {name: saved[name] for name in kept})
    if "batch_size" not in asked.given:  # the global batch stays, whatever the number of ranks
        rows = both.total_batch_size // (both.sequence_length * world)
        both.batch_size = max(B for B in range(1, both.batch_size + 1) if rows % B == 0)
    return both


def tokenizer_for(V: int) -> str:
    """The name of the tokenizer that a model with a vocabulary of V is taken to use."""
    return "gpt2" if V >= GPT2_VOCAB else "bytes"


def default_dtype(device: Device) -> str:
    return "bfloat16" if device.capability >= (8, 0) else "float32"


def settle(asked: Namespace, config: Config, device: Device, world: int) -> Settings:
    """Resolves what flags.parse returned into Settings. `asked` is not changed."""
    draft = Namespace(**vars(asked))

    def default(**values: object) -> None:
        vars(draft).update({name: value for name, value in values.items() if getattr(draft, name) is None})

    tiny = draft.model == "tiny"
    if draft.epochs:
        default(num_iterations=_UNKNOWN_LENGTH)
    if draft.chat:
        default(sample_every=0, sample_tokens=ANSWER_TOKENS)
    if draft.inference_only:
        draft.num_iterations = 0
        scoring = draft.hellaswag or draft.input_val_bin or draft.input_val_text or draft.input_bin or draft.input_text
        default(sample_every=int(bool(draft.prompt) or draft.num_samples > 1 or not scoring))
    default(n_layer=config.L, n_head=config.NH, n_embd=config.C)
    default(architecture=users_file(config) or family(config))
    default(tokenizer=tokenizer_for(config.V), loss_on="answers" if draft.chats else "all")
    default(batch_size=24 if tiny else 4, sequence_length=min(32 if tiny else 64, config.maxT))
    default(total_batch_size=draft.batch_size * draft.sequence_length * world, num_iterations=400 if tiny else 100)
    default(schedule="linear" if draft.optimizer == "muon" else "cosine")
    if draft.schedule == "linear":
        default(learning_rate_decay_frac=0.0)
    if draft.model in PRESETS:
        rates = _RATES_WITH_MUON if draft.optimizer == "muon" else _LEARNING_RATES
        default(learning_rate=rates[draft.model], warmup_iters=min(draft.num_iterations // 10, 700))
        default(learning_rate_decay_frac=0.1, weight_decay=0.1, muon_lr_factor=float(Model.muon_lr_factor))
    else:
        default(learning_rate=1e-4, warmup_iters=0, learning_rate_decay_frac=1.0, weight_decay=0.0)
        default(muon_lr_factor=50.0)  # trained embeddings want AdamW's rate low, but Muon's need not be
    if draft.optimizer == "muon" and world > 1 and "zero_stage" not in draft.given:
        draft.zero_stage = 1  # divides Muon's work among the ranks
    default(dtype=default_dtype(device))
    default(loss_chunk=8192 if device.is_cuda else STOCK_DEFAULTS["loss_chunk"])
    saved_bytes = 4 * 16 * config.C * config.L * draft.batch_size * draft.sequence_length
    default(recompute=2 if saved_bytes > 1e9 and not device.is_cuda else 0)  # cheap, next to a CPU's matmuls
    default(log_every=min(max(draft.num_iterations // 25, 1), 20), sample_every=max(draft.num_iterations, 1))
    default(sample_tokens=256 if draft.tokenizer == "bytes" or config.V <= BYTE_VOCAB else 64)
    default(offload_dir=draft.output_dir or ".", val_loss_every=250)
    if draft.memory_budget and "batch_size" not in draft.given:
        draft.batch_size = 1  # divides any batch, until the planner has chosen
    values = {name: getattr(draft, name) for name in flags.DEFAULTS}
    chats = draft.chats or draft.loss_on == "answers"
    settings = Settings(**values, given=frozenset(asked.given), chats=chats, spread=draft.spread)
    _check_chat_flags(settings, world)
    _check(settings, config, device, world)
    return settings


def _in_use(settings: Settings, names: list[str]) -> list[str]:
    """Those of these flags that the user has set to something other than their defaults."""
    return [name for name in names if name in settings.given and getattr(settings, name) != flags.DEFAULTS[name]]


def _check_chat_flags(settings: Settings, world: int) -> None:
    if settings.chat and (wrong := _in_use(settings, _NOT_FOR_A_CHAT)):
        raise UserError(f"--chat 1 only talks to --model, so it cannot take --{wrong[0]}; use two commands")
    if settings.chat and settings.output_dir and not settings.given & {"model", "resume"}:
        raise UserError(f"--chat 1 talks to --model; replace --output_dir with --model {settings.output_dir}")
    if settings.chat and world > 1:
        raise UserError("--chat 1 runs in one process; start it with python, and not with torchrun")
    if settings.chats and (wrong := _in_use(settings, _NOT_FOR_ANSWERS)):
        raise UserError(f"--{wrong[0]} is for a stream of tokens, and this run reads conversations; drop it")
    if settings.loss_on == "answers" and not (settings.input_text or settings.inference_only or settings.plan):
        raise UserError("--loss_on answers needs conversations; give a file of them to --input_text")


def _check(settings: Settings, config: Config, device: Device, world: int) -> None:
    B, T, total = settings.batch_size, settings.sequence_length, settings.total_batch_size
    if config.maxT < T:
        raise UserError(f"--sequence_length {T} is longer than the model's context; use {config.maxT} or less")
    if total % (unit := B * T * world):
        below = total // unit * unit
        raise UserError(
            f"--total_batch_size {total} is not a multiple of {B} x {T} x {world} rank{'s' * (world > 1)} = {unit} "
            f"tokens; use {f'{below} or ' if below else ''}{below + unit}, or change --batch_size"
        )
    for name, actual in ("n_layer", config.L), ("n_head", config.NH), ("n_embd", config.C):
        if getattr(settings, name) != actual:
            raise UserError(f"--{name} cannot change {settings.model}, which has {config}; drop it, or use --model d12")
    for name, flag, needed in ("muon_lr_factor", "optimizer", "muon"), ("cooldown_frac", "schedule", "linear"):
        if name in settings.given and getattr(settings, flag) != needed:
            raise UserError(f"--{name} does nothing without --{flag} {needed}; add that, or drop the flag")
    if settings.given >= {"epochs", "num_iterations"}:
        raise UserError("--epochs and --num_iterations both set the length of the run; give one of them")
    if settings.epochs and settings.overfit_single_batch:
        raise UserError("--overfit_single_batch 1 never passes over the data; replace --epochs with --num_iterations")
    if settings.input_text and settings.input_bin:
        raise UserError("--input_text and --input_bin both name the training data; give one of them")
    if settings.input_val_text and settings.input_val_bin:
        raise UserError("--input_val_text and --input_val_bin both name the validation data; give one of them")
    Reading(settings)  # raises if --text_template is wrong, or conflicts with --text_field
    for name in _in_use(settings, ["text_template", "separator", "end_of_text"]):
        if not (settings.input_text or settings.input_val_text):
            raise UserError(f"--{name} says how to read a file of text; give one to --input_text, or drop the flag")
    if settings.num_samples > 1 and (settings.temperature == 0 or settings.top_k == 1 or settings.top_p == 0):
        fix = "raise --temperature, --top_k or --top_p"
        raise UserError(f"--num_samples would all be the same, each token the likeliest; {fix}")
    for name in "resume", "write_tensors", "checkpoint_every", "keep_best", "tensorboard":
        if name in settings.given and getattr(settings, name) and not settings.output_dir:
            raise UserError(f"--{name} needs a folder; give --output_dir")
    if settings.write_tensors and settings.inference_only:
        raise UserError("--write_tensors needs gradients; replace --inference_only 1 with --num_iterations 0")
    if settings.profile_steps and settings.profile_steps[0] > settings.num_iterations:
        raise UserError(
            f"--profile_steps begins after the last of {settings.num_iterations} steps; raise --num_iterations"
        )
    if settings.offload != "none" and device.where.type == "mps":
        raise UserError("--offload does not work on mps; add --device cpu")
    if settings.dtype == "bfloat16" and device.is_cuda and device.capability < (8, 0):
        raise UserError(f"{device.name} has no bfloat16 arithmetic; use --dtype float32 or float16")
