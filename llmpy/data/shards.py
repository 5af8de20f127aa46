"""Token shards, and the order in which a run reads them.

The data is cut into rows of T + 1 tokens that start T apart. Which row comes at a given position depends on the
seed alone, so any number of ranks with any micro-batch size see the same global batches, and the position is all
that a checkpoint must keep. Rows are read when needed: memory does not grow with the data.
"""

import bisect
import copy
import hashlib
import itertools
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np
import torch
from torch import Tensor

from dist import UserError
from llmpy.console import warn
from llmpy.data.files import find_files
from llmpy.hub import refuse_lfs_pointer
from llmpy.tokenizer import Tokenizer, tokenizer_beside
from train_gpt2 import GPT2_VOCAB

HEADER_BYTES = 1024  # llm.c's files begin with 256 little-endian int32
MAX_SHARD_TOKENS = 2**31 - 1  # the header's count is an int32
_TOKENS_MAGIC = 20240520
_OTHER_MAGICS = {
    20240801: "a Llama-3 shard of uint32 tokens",
    20240326: "an llm.c model (which goes to --model)",
    20240327: "an llm.c debug state",
    20240328: "an llm.c tokenizer",
}
_SIGNATURES = {b"PK\x03\x04": "a zip", b"\x1f\x8b\x08": "a gzip", b"PAR1": "a Parquet"}
_MAKE_SHARDS = "make GPT-2 shards with python -m dev.prepare_data, or give text to --input_text"
_BLOCK, _READ_WHOLE = 1 << 16, 1 << 25  # tokens


def header(*fields: int) -> bytes:
    return np.array([*fields] + [0] * (256 - len(fields)), "<i4").tobytes()


def shard_header(count: int) -> bytes:
    return header(_TOKENS_MAGIC, 1, count)


@dataclass(frozen=True)
class Shard:
    """`count` tokens, from byte `offset` of a file."""

    path: Path
    offset: int
    count: int
    dtype: str = "<u2"

    def read(self, start: int, count: int, V: int) -> np.ndarray:
        """Returns uint16, whatever dtype the file has."""
        width = np.dtype(self.dtype).itemsize
        try:
            with open(self.path, "rb", buffering=0) as file:
                file.seek(self.offset + width * start)
                raw = file.read(width * count)
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}; put the file back and resume") from error
        if len(raw) < width * count:
            raise UserError(f"{self.path} has been cut short since the run began; put the whole file back and resume")
        tokens = np.frombuffer(raw, self.dtype)
        if count and tokens.dtype.kind == "i" and tokens.min() < 0:
            raise UserError(f"{self.path} holds {tokens.min()}, which is no token id; give tokens without padding")
        if count and tokens.max() >= V:
            fix = (
                "for GPT-2 tokens use --tokenizer gpt2, and a model that large"
                if V < GPT2_VOCAB and tokens.max() < GPT2_VOCAB
                else _MAKE_SHARDS
            )
            fix += "; for another vocabulary, give --tokenizer the one that made them"
            raise UserError(f"{self.path} holds token id {tokens.max()}, beyond the vocabulary of {V}; {fix}")
        return tokens.astype("<u2", copy=False)


def open_shard(path: Path) -> Shard:
    """An llm.c shard, a .npy file, or nanoGPT's bare uint16. No GPT-2 token id can be mistaken for a magic number."""
    refuse_lfs_pointer(path)
    try:
        size = path.stat().st_size
        with open(path, "rb") as file:
            start = file.read(4096)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; give a token file that you may read") from error
    if start.startswith(b"\x93NUMPY"):
        return _open_npy(path)
    magic, version, count = np.frombuffer(start[:12].ljust(12, b"\0"), "<i4").tolist()
    if magic == _TOKENS_MAGIC:
        if size >= HEADER_BYTES and version != 1:
            raise UserError(f"{path} is a token shard of version {version}, and only 1 is known; {_MAKE_SHARDS}")
        if count < 0 or size != HEADER_BYTES + 2 * count:
            raise UserError(
                f"{path} is truncated or damaged: its header promises {count} tokens ({HEADER_BYTES + 2 * count} "
                f"bytes) and the file has {size} bytes; download or make it again"
            )
        return Shard(path, HEADER_BYTES, count)
    if what := _OTHER_MAGICS.get(magic) or _not_tokens(start, size):
        raise UserError(f"{path} is {what}, not a file of uint16 tokens; {_MAKE_SHARDS}")
    return Shard(path, 0, size // 2)


def _open_npy(path: Path) -> Shard:
    try:
        array = np.load(path, mmap_mode="r")  # reads only the header, and never a pickle
    except (ValueError, OSError, EOFError, OverflowError, SyntaxError, TokenError) as error:
        raise UserError(f"{path} is not a valid .npy file of numbers ({error}); download or make it again") from error
    if array.dtype.kind not in "iu" or array.ndim != 1:
        raise UserError(
            f"{path} holds {array.dtype} of shape {array.shape}, and not one row of token ids; save them with "
            "np.save(path, tokens.reshape(-1).astype(np.uint16))"
        )
    return Shard(path, array.offset, len(array), array.dtype.str)


def _not_tokens(start: bytes, size: int) -> str | None:
    """A bare file has no header to check, so look for signs that it is something else."""
    if size == 0:
        return "empty"
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            return f"{kind} file"
    # The high byte of any id below 2304 is a control character, and such ids are everywhere in real tokens.
    if start.startswith((b"\xff\xfe", b"\xfe\xff")) or min(start) >= 9:
        return "text"
    if size % 2:
        return "truncated (an odd number of bytes)"
    if len(start) >= 64 and not np.frombuffer(start, "<u2")[1::2].any():
        return "made of zeros or of 32- or 64-bit integers"
    return None


def tokenizer_of_shards(patterns: list[str], V: int | None) -> Tokenizer | None:
    """The tokenizer that was left beside the shards that these patterns match, if any."""
    found: dict[Path, Tokenizer | None] = {}
    for pattern in filter(None, patterns):
        with suppress(UserError):  # a wrong pattern is reported when the data is opened; a plan needs no data
            folders = dict.fromkeys(path.parent for path in find_files(pattern, ""))
            found |= {folder: tokenizer_beside(folder, V) for folder in folders if folder not in found}
    first = next(filter(None, found.values()), None)
    for folder, other in found.items():
        if first and not other:
            warn(f"the shards in {folder} do not say whose tokens they hold, and are assumed to be from {first}")
        elif first and other and other.key != first.key:
            raise UserError(f"some shards were made with {first}, and some with {other}; make them all with one")
    return first


class Dataset:
    def __init__(self, shards: list[Shard], T: int, V: int, seed: int | None = None) -> None:
        """Without a seed the rows come in file order. A row never spans two shards."""
        self.shards, self.T, self.V, self.seed = shards, T, V, seed
        self._first_row = [0, *itertools.accumulate(max(shard.count - 1, 0) // T for shard in shards)]
        self.rows = self._first_row[-1]
        self.tokens = sum(shard.count for shard in shards)
        self.n_targets = sum(max(shard.count - 1, 0) for shard in shards)  # nothing predicts a shard's first token
        # The fingerprint identifies the data wherever it is kept, and reading it finds a bad file early. For a large
        # data set, only the ends of each shard are read. Checkpoints store the result, so this must never change.
        digest = hashlib.sha256()
        for shard in shards:
            digest.update(b"%d:" % shard.count)
            starts = range(0, shard.count, _BLOCK)
            for start in starts if self.tokens <= _READ_WHOLE else [*starts[:1], *starts[-1:]]:
                digest.update(shard.read(start, min(_BLOCK, shard.count - start), V).tobytes())
        self.fingerprint = digest.hexdigest()[:16]

    def batch(self, positions: Iterable[int]) -> Tensor:
        """(B, T + 1) tokens: the rows that come at these positions, counted from the start of the first epoch."""
        rows = []
        for position in positions:
            row = row_at(position, self.rows, self.seed)
            i = bisect.bisect_right(self._first_row, row) - 1
            rows.append(self.shards[i].read((row - self._first_row[i]) * self.T, self.T + 1, self.V))
        return torch.from_numpy(np.stack(rows).astype(np.int64))

    def tails(self) -> list[Tensor]:
        """The ends of the shards, too short to be rows. Each is a batch of one."""
        starts = [(end - first) * self.T for first, end in itertools.pairwise(self._first_row)]
        tails = [shard.read(start, shard.count - start, self.V) for shard, start in zip(self.shards, starts)]
        return [torch.from_numpy(tail.astype(np.int64))[None] for tail in tails if len(tail) > 1]

    def occurrences(self, token: int, limit: int) -> int:
        """How often a token comes in the first `limit` tokens."""
        found = 0
        for shard in self.shards:
            end, limit = min(shard.count, limit), limit - shard.count
            blocks = (shard.read(start, min(_BLOCK, end - start), self.V) for start in range(0, end, _BLOCK))
            found += sum(int((block == token).sum()) for block in blocks)
        return found

    def first_batch(self, B: int) -> Tensor:
        """The start of the data, unshuffled."""
        unshuffled = copy.copy(self)
        unshuffled.seed = None
        return unshuffled.batch(range(B))

    def micro_batches(self, position: int, count: int, B: int, rank: int = 0, world: int = 1) -> list[Tensor]:
        """This rank's share of `count` rows from `position` on. Ranks take turns, B rows at a time."""
        end = position + count
        return [self.batch(range(i, min(i + B, end))) for i in range(position + rank * B, end, world * B)]


def row_at(position: int, rows: int, seed: int | None) -> int:
    """The row that comes at a position, counted from the start of the first epoch. Without a seed, in file order."""
    epoch, row = divmod(position, rows)
    return row if seed is None else _permute(row, rows, f"{seed}:{epoch}")


def _permute(i: int, n: int, key: str) -> int:
    """Element i of a shuffle of range(n), with no table: a Feistel cipher, applied until it lands below n.

    Checkpoints store only a position in this order, so it must never change.
    """
    bits = max(1, ((n - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = i >> bits, i & mask
        for round_ in range(4):
            noise = hashlib.blake2b(f"{key}:{round_}:{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "little") & mask)
        i = left << bits | right
        if i < n:
            return i
