"""For dev.gradcheck: the models and batches that it checks. Each is chosen for a kind of mistake that others hide."""

import dataclasses
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from dist import Device, UserError
from llmpy import flags
from llmpy.architectures import Edits, default_kernels, family, find_edits
from llmpy.architectures.edits import added_fields
from llmpy.architectures.loading import config_class, field_values
from llmpy.architectures.sources import edited_code
from llmpy.run import find_model, starting_weights
from llmpy.run.export import real_tokens
from llmpy.tokenizer import BYTE_VOCAB
from llmpy.twins.probe import Probe
from train_gpt2 import GPT2_VOCAB, Config, Stored

# A model, B, T and loss_chunk. Odd sizes find a slip in an index, long ones a window or a second tile, and a deep
# one a block that is unlike the first.
SHAPES = [
    (Config(L=2, NH=3, C=24, V=37), 3, 7, 5),
    (Config(L=2, NH=4, C=32, V=11), 1, 1, 0),
    (Config(L=2, NH=4, C=64, V=BYTE_VOCAB), 2, 131, 100),
    (Config(L=12, NH=4, C=32, V=19), 1, 67, 0),
    (Config(L=1, NH=2, C=16, V=19), 1, 1024, 512),
]
_GAINS = (5, 30, 1000)  # for the norms' outputs. A clamp or a threshold does nothing to small values
_TRAINED_LENGTH = 48


class Case(NamedTuple):
    build: Callable[[], Probe]  # raises Refused if the model does not take the shape
    special: str = ""  # what sets it apart, besides its shape
    large: bool = False  # its values are so large that correct code may overflow, or be too steep for differences


class Refused(Exception):
    pass


def cases(own: list[int] | None, given: dict[str, Any]) -> Iterator[Case]:
    asked = flags.from_keywords(**given)
    if "model" in asked.given:
        yield Case(partial(_trained, asked), f"the weights of {asked.model}, real text")
        return
    cls = config_class(asked.architecture or "gpt2")
    make = partial(_random, cls, field_values(cls, asked.config))
    shapes = [(Config(own[0], own[1], own[2], V=37), 2, own[3], 100)] if own else SHAPES
    for i, shape in enumerate(shapes):
        yield Case(partial(make, *shape, other_fields=i % 2 == 0 and not own))
    NH, C = own[1:3] if own else (4, 32)
    for gain in _GAINS:
        large = partial(make, Config(1, NH, C, V=37), 2, 16, 0, gain=gain)
        yield Case(large, f"activations {gain} times as large", large=True)
    yield Case(partial(make, Config(1, NH, C, GPT2_VOCAB), 1, 1, 0), "the real vocabulary")


def _probe(config: Config, B: int, T: int, loss_chunk: int, stored: Stored | None = None) -> Probe:
    device = Device(torch.device("cpu"))
    return Probe(config, default_kernels(config), device, torch.float64, B, T, loss_chunk, stored=stored)


def _random(
    cls: type[Config], fields: dict[str, Any], shape: Config, B: int, T: int, loss_chunk: int,
    other_fields: bool = False, gain: int = 1,
) -> Probe:  # fmt: skip
    """A model of the class `cls`, with random weights. `fields` are those of --config, and override `shape`."""
    try:
        config = cls(**{"L": shape.L, "NH": shape.NH, "C": shape.C, "V": shape.V, "maxT": max(T, 1024)} | fields)
        config = replace(config, **_other_fields(config) | fields) if other_fields else config
        if config.C % config.NH or config.maxT < T:
            raise UserError(f"C={config.C}, NH={config.NH} and T={T} do not suit --config")
    except UserError as error:
        raise Refused(str(error)) from error
    edits = find_edits(config)  # also explains a mistake in parameter_shapes, on which new_model would fail
    probe = _probe(config, B, T, loss_chunk)
    for chunk in probe.model.store.chunks.values():
        for weight in vars(chunk.w).values():
            if weight.dim() < 2:  # the norms' scales, and the biases
                weight *= gain
    if config.V == GPT2_VOCAB:
        probe.batch = _special_tokens(probe, edits)
    elif B * T >= config.V:  # every token is a target
        probe.batch[:, 1:] = (torch.randperm(B * T) % config.V).view(B, T)
    return probe


def _other_fields(config: Config) -> dict[str, Any]:
    """Other values for the new fields and for Llama's fields. A default such as 0, 1 or False can hide a mistake."""
    added = added_fields(config)
    floats = [x.name for x in dataclasses.fields(config) if x.type in (float, "float") or isinstance(x.default, float)]
    moved = {name: 0.75 * x + 0.125 for name, x in added.items() if name in floats and x is not None}
    moved |= {name: not x for name, x in added.items() if isinstance(x, bool)}
    grouped = {"NKV": config.NH // 2 if config.NH % 2 == 0 else 1, "tied": False, "rope_base": 77.0, "eps": 0.01}
    return moved | grouped if family(config) == "llama" else moved


def _special_tokens(probe: Probe, edits: Edits) -> torch.Tensor:
    """A row with the first and last ids, GPT-2's line break, and every id that the edited code mentions."""
    config = probe.model.config
    mentioned = {x for one in edited_code(config, probe.model.k, edits) for x in one.integers}
    mentioned |= {x for x in added_fields(config).values() if type(x) is int}
    ids = sorted(x for x in {0, 1, 2, 198, config.V - 1, *mentioned} if 0 <= x < config.V)
    return torch.tensor([[ids[-1], *ids, ids[0]]])[:, : config.maxT + 1]


def _trained(asked: Namespace) -> Probe:
    source, config, tokenizer, _ = find_model(asked)
    if source is None:
        raise UserError(f"--model {asked.model} has no trained weights; drop the flag, or give --shape")
    probe = _probe(config, 1, 1, 0, starting_weights(source, 0, asked.model))
    for chunk in probe.model.store.chunks.values():
        chunk.m = chunk.v = None  # no update is made, and in float64 they are large
    probe.batch = real_tokens(tokenizer, config.V, min(_TRAINED_LENGTH, config.maxT) + 1)
    return probe
