"""Token shards, cut into rows of T + 1 tokens that start T apart. Their order depends only on the seed."""

import bisect
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dist import UserError
from llmpy.hub import refuse_lfs_pointer
from llmpy.tokenizer import MAX_VOCAB

HEADER_BYTES = 1024  # llm.c's files begin with 256 little-endian int32
SHARD_MAGIC = 20240520
_OTHER_MAGICS = {20240801: "a Llama-3 shard of uint32 tokens", 20240326: "an llm.c model (which goes to --model)"}
_BLOCK, _READ_WHOLE = 1 << 16, 1 << 25  # tokens


def header(*fields: int) -> bytes:
    return np.array([*fields] + [0] * (256 - len(fields)), "<i4").tobytes()


@dataclass(frozen=True)
class Shard:
    """`count` numbers, from byte `offset` of a file."""

    path: Path
    offset: int
    count: int
    dtype: str = "<u2"

    def read(self, start: int, count: int, V: int = MAX_VOCAB) -> np.ndarray:
        """Each number must be below V."""
        width = np.dtype(self.dtype).itemsize
        try:
            with open(self.path, "rb", buffering=0) as file:
                file.seek(self.offset + width * start)
                tokens = np.frombuffer(file.read(width * count), self.dtype, count)
        except (OSError, ValueError) as error:
            raise UserError(f"{self.path} is gone or cut short ({error}); put the file back, and resume") from error
        if len(wrong := tokens[(tokens < 0) | (tokens >= V)]):
            fix = "give --tokenizer the one that made the file, as in --tokenizer gpt2, and a model that large"
            raise UserError(f"{self.path} holds token id {wrong[0]}, beyond the vocabulary of {V}; {fix}")
        return tokens

    def blocks(self, part: range) -> Iterator[np.ndarray]:
        return (self.read(start, min(_BLOCK, part.stop - start)) for start in part[::_BLOCK])


def open_shard(path: Path) -> Shard:
    """An llm.c shard, a .npy file, or nanoGPT's bare uint16. No GPT-2 token id can be mistaken for a magic number."""
    refuse_lfs_pointer(path)
    try:
        with open(path, "rb") as file:
            start, size = file.read(4096), path.stat().st_size
        array = np.load(path, mmap_mode="r") if start.startswith(b"\x93NUMPY") else None  # never loads a pickle
    except Exception as error:  # numpy raises many kinds
        raise UserError(f"cannot read {path} as numbers ({error}); download or make it again") from error
    magic, version, count = np.frombuffer(start[:12].ljust(12, b"\0"), "<i4").tolist()
    if array is not None:
        if array.dtype.kind in "iu" and array.ndim == 1:
            return Shard(path, array.offset, len(array), array.dtype.str)
        what = f"an array of {array.dtype}, of shape {array.shape}"
    elif magic == SHARD_MAGIC:
        if version == 1 and size == HEADER_BYTES + 2 * count >= HEADER_BYTES:
            return Shard(path, HEADER_BYTES, count)
        what = f"truncated or damaged (it has {size} bytes, and promises {count} tokens in version {version})"
    elif magic in _OTHER_MAGICS or size == 0:
        what = _OTHER_MAGICS.get(magic, "empty")
    elif start.startswith((b"PK\x03\x04", b"\x1f\x8b\x08", b"PAR1", b"\xff\xfe", b"\xfe\xff")) or min(start) >= 9:
        what = "text or an archive"  # in real tokens, the high byte of any id below 2304 is a control character
    elif size % 2 or (size >= 64 and not np.frombuffer(start, "<u2")[1::2].any()):
        what = "cut short, or made of zeros or of 32- or 64-bit integers"
    else:
        return Shard(path, 0, size // 2)
    fix = "make shards with python -m dev.prepare_data, or give text to --input_text"
    raise UserError(f"{path} is {what}, and not one row of uint16 token ids; {fix}")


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
                digest.update(shard.read(start, min(_BLOCK, shard.count - start), V).astype("<u2").tobytes())
        self.fingerprint = digest.hexdigest()[:16]

    def batch(self, positions: Iterable[int]) -> Tensor:
        """(B, T + 1) tokens: the rows that come at these positions, counted from the start of the first epoch."""
        rows = []
        for position in positions:
            row = row_at(position, self.rows, self.seed)
            i = bisect.bisect_right(self._first_row, row) - 1
            rows.append(self.shards[i].read((row - self._first_row[i]) * self.T, self.T + 1, self.V).astype(np.int64))
        return torch.from_numpy(np.stack(rows))

    def tails(self) -> list[Tensor]:
        """The ends of the shards, too short to be rows. Each is a batch of one."""
        lengths = [(shard, (shard.count - 1) % self.T + 1) for shard in self.shards if shard.count]
        return [torch.tensor([shard.read(shard.count - n, n, self.V).tolist()]) for shard, n in lengths if n > 1]

    def micro_batches(self, position: int, count: int, B: int, rank: int = 0, world: int = 1) -> list[Tensor]:
        """This rank's share of `count` rows from `position` on. Ranks take turns, B rows at a time."""
        end = position + count
        return [self.batch(range(i, min(i + B, end))) for i in range(position + rank * B, end, world * B)]


def row_at(position: int, rows: int, seed: int | None) -> int:
    """The row that comes at a position, counted from the start of the first epoch. Without a seed, in file order.

    The shuffle needs no table: it is a Feistel cipher, applied until it lands on a row. It must never change.
    """
    epoch, row = divmod(position, rows)
    bits = max(1, ((rows - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while seed is not None:
        left, right = row >> bits, row & mask
        for round_ in range(4):
            noise = hashlib.blake2b(f"{seed}:{epoch}:{round_}:{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "little") & mask)
        if (row := left << bits | right) < rows:
            break
    return row
