"""Reads the defaults of the four files, so that an edit to one of them reaches a run."""

import inspect
from dataclasses import replace
from typing import Any

import torch

import train_gpt2
from dist import Device, Ranks, UserError
from train_gpt2 import Config, Model, Stored

# As shipped. A test compares this record with the four files.
STOCK_DEFAULTS: dict[str, Any] = {"seed": 0, "dtype": torch.float32, "loss_chunk": 512, "recompute": 0}
STOCK_DEFAULTS |= {"optimizer": "adamw", "muon_lr_factor": 8, "weight_decay": 0, "grad_clip": 1, "beta2": 0.95}
STOCK_DEFAULTS |= {"warmup_iters": 0, "learning_rate_decay_frac": 1, "schedule": "cosine", "cooldown_frac": 0.6}
STOCK_DEFAULTS |= {"val_loss_every": 0, "checkpoint_every": 0, "sample_every": 0, "profile_steps": None}
STOCK_DEFAULTS |= {"output_dir": "", "overlap": True, "zero_stage": 0}


def edited_defaults() -> dict[str, Any]:
    """The default values that a reader has changed. Each becomes the default of the flag with the same name."""
    edited: dict[str, Any] = {}
    for owner in train_gpt2.new_model, train_gpt2.train_step, train_gpt2.Model, train_gpt2.Schedule, Ranks:
        for name, parameter in inspect.signature(owner).parameters.items():
            value = getattr(owner, name, parameter.default)
            is_edited = name in STOCK_DEFAULTS and value not in (parameter.empty, STOCK_DEFAULTS[name])
            if is_edited and edited.setdefault(name, value) != value:
                raise UserError(f"train_gpt2.py gives {name} two defaults, {edited[name]} and {value}; keep one")
    return edited


def empty_model(config: Config) -> Model:
    """A model of one block that takes no memory. It shows which kernels and which store new_model chooses."""
    ranks = Ranks(Device(torch.device("meta")), alone=True)
    return train_gpt2.new_model(replace(config, L=1), 0, ranks, stored=Stored(None))
