"""For dev.gradcheck: the models and batches that it checks. Each is chosen for a kind of mistake that others hide."""

import argparse
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Integral
from types import CodeType
from typing import Any, NamedTuple

import torch

import train_gpt2
from dev.probe import Probe
from dist import UserError
from llmpy import flags
from llmpy.architectures import BUILT_IN, family, fields_in, find_edits, is_variant, tables
from llmpy.architectures.definitions import VARIANT_FIELDS
from llmpy.architectures.edits import stock_fields
from llmpy.architectures.loading import config_class, field_values
from llmpy.run import find_model
from llmpy.tokenizer import BYTE_VOCAB, Tokenizer
from train_gpt2 import GPT2_VOCAB, Config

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
GPT2_FIELDS = ("L", "NH", "C", "V", "maxT")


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
    cls = config_class(asked.architecture or "gpt2", fields_in(asked.config))
    fields, is_a_file = field_values(cls, asked.config), asked.architecture not in BUILT_IN
    make = partial(_random, cls, fields)
    shapes = [(Config(own[0], own[1], own[2], V=37), 2, own[3], 100)] if own else SHAPES
    if cls.__dataclass_fields__.keys() >= {*VARIANT_FIELDS} and is_a_file and "model_type" not in fields:
        for kind in "qwen2", "qwen3":  # a copy of llama_variants.py has lines that only these run
            yield Case(partial(_random, cls, fields | {"model_type": kind}, *shapes[0]))
    for i, shape in enumerate(shapes):
        yield Case(partial(make, *shape, other_fields=i % 2 == 0 and not own))
    NH, C = own[1:3] if own else (4, 32)
    for gain in _GAINS:
        large = partial(make, Config(1, NH, C, V=37), 2, 16, 0, gain=gain)
        yield Case(large, f"activations {gain} times as large", large=True)
    yield Case(partial(make, Config(1, NH, C, GPT2_VOCAB), 1, 1, 0), "the real vocabulary")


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
    for name, sizes in [entry for table in tables(config) for entry in table.items()]:
        if not isinstance(sizes, tuple | list) or not all(isinstance(n, Integral) and int(n) > 0 for n in sizes):
            fix = "give a tuple of whole numbers above 0, such as (C,) or (8 * C // 3, C)"
            raise UserError(f"parameter_shapes gives {name} the shape {sizes}; {fix}")
    probe = Probe(config, B, T, loss_chunk)
    for chunk in probe.model.store.chunks.values():
        for weight in vars(chunk.w).values():
            if weight.dim() < 2:  # the norms' scales, and the biases
                weight *= gain
    if config.V == GPT2_VOCAB:
        probe.batch = _special_tokens(probe)
    elif B * T >= config.V:  # every token is a target
        probe.batch[:, 1:] = (torch.randperm(B * T) % config.V).view(B, T)
    return probe


def added_fields(config: Config) -> dict[str, Any]:
    """The fields that the shipped Config of this family does not have."""
    stock = stock_fields(config)
    return {x.name: getattr(config, x.name) for x in dataclasses.fields(config) if x.name not in stock}


def _other_fields(config: Config) -> dict[str, Any]:
    """Other values for the new fields and for Llama's fields. A default such as 0, 1 or False can hide a mistake."""
    added = added_fields(config)
    floats = [x.name for x in dataclasses.fields(config) if x.type in (float, "float") or isinstance(x.default, float)]
    moved = {name: 0.75 * x + 0.125 for name, x in added.items() if name in floats and x is not None}
    moved |= {name: not x for name, x in added.items() if isinstance(x, bool)}
    NKV = config.NH // 2 if config.NH % 2 == 0 else 1
    grouped: dict[str, Any] = {"NKV": NKV, "tied": False, "rope_base": 77.0, "eps": 0.01}
    grouped |= {"hs": 6, "rope_scaling": (8, 1, 4, 20)} if is_variant(config) else {}
    return moved | grouped if family(config) == "llama" else moved


def _integers_in(value: object, module: dict[str, Any], seen: set[int]) -> Iterator[int]:
    """The whole numbers in a value. For a function, also those in the globals and the helpers that it uses."""
    if id(value) in seen:
        return
    seen.add(id(value))
    inside: list[object] = []
    if type(value) is int:
        yield value
    elif isinstance(value, tuple | list | set | frozenset):
        inside = list(value)
    elif isinstance(value, CodeType):
        inside = [value.co_consts, *map(module.get, value.co_names)]
    elif inspect.isfunction(value):
        function = inspect.unwrap(value)
        module, inside = function.__globals__, [function.__code__, function.__defaults__]
        inside += (function.__kwdefaults__ or {}).values()
    for item in inside:
        yield from _integers_in(item, module, seen)


def _special_tokens(probe: Probe) -> torch.Tensor:
    """A row with the first and last ids, GPT-2's line break, and every id that the edited code mentions."""
    config = probe.model.config
    functions = vars(train_gpt2) | vars(config.arch) | vars(probe.model.k)
    mentioned = set(
        _integers_in([functions.get(name.split(" in ")[0]) for name in find_edits(config).parts], {}, set())
    )
    mentioned |= {x for x in added_fields(config).values() if type(x) is int}
    ids = sorted(x for x in {0, 1, 2, 198, config.V - 1, *mentioned} if 0 <= x < config.V)
    return torch.tensor([[ids[-1], *ids, ids[0]]])[:, : config.maxT + 1]


def _real_tokens(tokenizer: Tokenizer, V: int, count: int) -> torch.Tensor:
    """A batch of one row: English and code from the standard library. Random ids, if there is no tokenizer."""
    ids = torch.randint(V, (count,), generator=torch.Generator().manual_seed(0))
    with suppress(UserError):
        text = [i for i in tokenizer.encode(inspect.getsource(argparse)).tolist() if i < V][:count]
        ids[: len(text)] = torch.tensor(text, dtype=torch.int64)
    if tokenizer.eot is not None and tokenizer.eot < V:
        ids[count // 4] = tokenizer.eot  # an edit may treat the start of a document specially
    return ids[None]


def _trained(asked: flags.Settings) -> Probe:
    origin = find_model(asked)
    if origin.source is None:
        raise UserError(f"--model {asked.model} has no trained weights; drop the flag, or give --shape")
    probe = Probe(config := origin.config, 1, 1, 0, origin.weights(0))
    for chunk in probe.model.store.chunks.values():
        chunk.m = chunk.v = None  # no update is made, and in float64 they are large
    probe.batch = _real_tokens(origin.tokenizer, config.V, min(_TRAINED_LENGTH, config.maxT) + 1)
    return probe
