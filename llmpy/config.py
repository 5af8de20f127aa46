"""The five numbers that give a GPT-2 its shape."""

from dataclasses import dataclass

from llmpy.errors import UserError

GPT2_VOCAB = 50257
BYTE_VOCAB = 257  # the 256 bytes, and end-of-text

# (L, NH, C) of the models that start from random weights
PRESETS = {
    "tiny": (4, 4, 128),
    "d6": (6, 6, 384),
    "d12": (12, 12, 768),
    "d24": (24, 16, 1024),
    "d36": (36, 20, 1280),
    "d48": (48, 25, 1600),
}

# OpenAI's models, and the preset with the same shape
PRETRAINED = {"gpt2": "d12", "gpt2-medium": "d24", "gpt2-large": "d36", "gpt2-xl": "d48"}

# The largest shape that a file may claim. Token ids are stored as uint16.
LIMITS = {"L": 1024, "NH": 1024, "C": 32768, "V": 65536, "maxT": 1 << 20}


@dataclass(frozen=True)
class Config:
    L: int  # blocks
    NH: int  # heads
    C: int  # channels
    V: int = GPT2_VOCAB  # tokens in the vocabulary
    maxT: int = 1024  # the context: the longest sequence

    @property
    def Vp(self) -> int:
        """V rounded up to a multiple of 128, which matmuls run faster on."""
        return -(-self.V // 128) * 128

    def check(self, source: str) -> None:
        """Refuses a shape that is impossible or absurd, before anything is allocated for it."""
        for name, limit in LIMITS.items():
            if not isinstance(value := getattr(self, name), int) or not 1 <= value <= limit:
                raise UserError(f"{source} gives {name} = {value!r}, outside 1 to {limit}; use a GPT-2 of that range")
        if self.C % self.NH:
            raise UserError(f"{source} gives {self.C} channels, which do not divide among {self.NH} heads; correct it")

    def __str__(self) -> str:
        return f"{self.L} layers, {self.NH} heads, {self.C} channels, vocabulary {self.V}, context {self.maxT}"
