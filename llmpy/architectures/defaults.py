"""Reads the defaults of the four files, so that an edit to one of them reaches a run."""

import inspect
from dataclasses import replace
from typing import Any

import torch

import train_gpt2
from dist import Device, Ranks, UserError
from kernels import Kernels
from train_gpt2 import Config, Model, Stored

# As shipped. A test compares this record with the four files.
STOCK_DEFAULTS: dict[str, Any] = {"seed": 0, "dtype": torch.float32, "loss_chunk": 512, "recompute": 0}
STOCK_DEFAULTS |= {"optimizer": "adamw", "muon_lr_factor": 8, "weight_decay": 0, "grad_clip": 1, "beta2": 0.95}
STOCK_DEFAULTS |= {"warmup_iters": 0, "learning_rate_decay_frac": 1, "schedule": "cosine", "cooldown_frac": 0.6}
STOCK_DEFAULTS |= {"val_loss_every": 0, "checkpoint_every": 0, "sample_every": 0, "profile_steps": None}
STOCK_DEFAULTS |= {"output_dir": "", "overlap": True, "zero_stage": 0}
_WITHOUT_A_DEFAULT = {"lr": "learning_rate", "learning_rate": "learning_rate", "num_iterations": "num_iterations"}


def _is_replaced(function: object) -> bool:
    """Whether a program has put a function of its own in the trainer. That is not an edit to the file."""
    return not isinstance(function, type) and getattr(function, "__globals__", None) is not vars(train_gpt2)


def edited_defaults() -> dict[str, Any]:
    """The default values that a reader has changed or added. Each becomes the default of the flag with that name."""
    edited: dict[str, Any] = {}
    for owner in train_gpt2.new_model, train_gpt2.train_step, train_gpt2.Model, train_gpt2.Schedule, Ranks:
        if _is_replaced(owner):
            continue
        for name, parameter in inspect.signature(owner).parameters.items():
            if name not in STOCK_DEFAULTS and name not in _WITHOUT_A_DEFAULT:
                continue
            value, flag = getattr(owner, name, parameter.default), _WITHOUT_A_DEFAULT.get(name, name)
            is_edited = value not in (parameter.empty, STOCK_DEFAULTS.get(name))
            if is_edited and edited.setdefault(flag, value) != value:
                raise UserError(f"train_gpt2.py gives {flag} two defaults, {edited[flag]} and {value}; keep one")
    return edited


def empty_model(config: Config, **keywords: Any) -> Model | None:
    """A model of one block that takes no memory. It shows which kernels and which store new_model chooses.

    Returns None if new_model has been replaced, or if an edit to it needs real values or more blocks.
    """
    if _is_replaced(train_gpt2.new_model):
        return None
    ranks = Ranks(Device(torch.device("meta")), alone=True)
    try:
        return train_gpt2.new_model(replace(config, L=1), 0, ranks, stored=Stored(None), **keywords)
    except (RuntimeError, LookupError, AttributeError):
        return None


def default_kernels(config: Config) -> Kernels:
    return model.k if (model := empty_model(config)) else Kernels(**vars(config.arch).get("new_kernels", {}))
