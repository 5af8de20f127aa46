"""What a run needs from a stored model, whatever its format."""

from typing import Protocol

from dist import UserError
from llmpy.architectures import family
from llmpy.flags import LIMITS
from llmpy.settings import tokenizer_for
from llmpy.tokenizer import BYTE_VOCAB, MissingTokenizer, Tokenizer
from train_gpt2 import GPT2_VOCAB, Config, Fill


class Source(Protocol):
    """A stored model. Opening one reads only its shape. A format that subclasses this inherits the defaults."""

    location: str  # a file, a folder or a hub id
    config: Config
    edits: dict[str, str] = {}  # the edits to the four files that it was trained with
    architecture_file: str = ""  # the name of the file that defined it, if --architecture gave one
    window: int | None = None  # how many positions have been trained, if that is known
    dropout: float = 0  # the rate that its files ask for

    def open_weights(self) -> Fill: ...

    def tokenizer(self, name: str) -> Tokenizer | None:
        """Its own tokenizer, if it has the files of one. Messages call the model `name`."""
        return None

    def assumed_tokenizer(self, name: str) -> Tokenizer:
        """For a model that has no tokenizer files."""
        if (V := self.config.V) == BYTE_VOCAB or GPT2_VOCAB <= V <= Config(1, 1, 1).Vp:
            return Tokenizer(tokenizer_for(V))
        return MissingTokenizer(
            f"{name} has {V:,} tokens, and no tokenizer files to say what they are; "
            "give --tokenizer a tokenizer.json, or nanoGPT's meta.pkl"
        )

    def source_copy(self) -> str:
        """The folder with a copy of the edited code that made it, or ""."""
        return ""

    def trained_with(self, flag: str) -> str | None:
        """The value of a flag in the run that made it, if that is known."""
        return None


def check_limits(config: Config, source: str) -> None:
    """Refuses a shape from a file that is impossible or too large, before anything is allocated for it."""
    for name, limit in (LIMITS | {"F": 16 * LIMITS["C"]} if family(config) == "llama" else LIMITS).items():
        value = getattr(config, name)
        if not isinstance(value, int) or not 1 <= value <= limit:
            raise UserError(f"{source} gives {name} = {value!r}, outside 1 to {limit}; use a model of that range")
    if config.C % config.NH != 0:
        raise UserError(f"{source} gives {config.C} channels, which do not divide among {config.NH} heads; correct it")
