"""What --model names: where its weights are, its shape and its tokenizer. No weight is read yet."""

import os
import zipfile
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from llmpy import _nanogpt, _tokenizer_choice, checkpoints, hf_model, llmc
from llmpy._one_checkpoint import CheckedSource, Checkpoint
from llmpy._own_tokenizer import Unusable
from llmpy._tokenizer_choice import Source
from llmpy.settings import PRESETS, preset_shape
from llmpy.tokenizer import Tokenizer
from train_gpt2 import Config


def open_source(name: str) -> Source:
    """A run's folder stands for its newest checkpoint."""
    path = Path(os.path.expanduser(name))
    if path.is_file():
        pickled = zipfile.is_zipfile(path) or path.suffix in (".pt", ".pth", ".ckpt")
        return _nanogpt.Source(path) if pickled else llmc.Source(path)
    if hf_model.is_openais(name) or (path / "config.json").exists():
        return CheckedSource(name)
    newest = checkpoints.in_folder(path)[-1:]
    if not newest and (path / "ckpt.pt").is_file():
        return _nanogpt.Source(path / "ckpt.pt")
    return CheckedSource(str(newest[0]) if newest else name)


@dataclass(frozen=True)
class FoundModel:
    source: Source | None  # None if it starts from scratch
    config: Config
    tokenizer: Tokenizer
    asked: Namespace  # the flags, with --tokenizer filled in
    remarks: list[str]


def find_model(asked: Namespace, resumed: Checkpoint | None = None) -> FoundModel:
    name, remarks = str(resumed.path) if resumed else asked.model, list[str]()
    source = None if name in PRESETS else open_source(name)
    tokenizer = _tokenizer_choice.choose(asked, source, bool(resumed), remarks)
    V = None if isinstance(tokenizer, Unusable) else tokenizer.size
    config = source.config if source else preset_shape(asked, V)
    asked = Namespace(**vars(asked) | {"tokenizer": asked.tokenizer or tokenizer.name})
    return FoundModel(source, config, tokenizer, asked, remarks)
