from dataclasses import dataclass

import torch

from llmpy.architectures import llama


@dataclass(frozen=True)
class Config(llama.Config):
    leak: float = 0.0


def swiglu_forward(gate, up, config):
    return torch.where(gate > 0, gate, config.leak * gate) * up


def swiglu_backward(dout, gate, up, config):
    dgate = torch.where(gate > 0, dout, config.leak * dout) * up
    dup = torch.where(gate > 0, gate, config.leak * gate) * dout
    return dgate, dup
