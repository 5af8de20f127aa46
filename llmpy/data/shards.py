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
SHARD_KINDS = {"<u2": (20240520, 1), "<u4": (20240801, 7)}  # the magic number and version for GPT-2, and for Llama 3
_BLOCK, _READ_WHOLE = 1 << 16, 1 << 25  # tokens


def id_dtype(V: int) -> str:
    return "<u2" if V <= 65536 else "<u4"


def header(*fields: int) -> bytes:
    return np.array([*fields] + [0] * (256 - len(fields)), "<i4").tobytes()


@dataclass(frozen=True)
class Shard:
    """`count` numbers, from byte `offset` of a file."""

    path: Path
    offset: int
    count: int
    dtype: str = "<u2"

    @staticmethod
    def bare(path: Path, dtype: str) -> "Shard":
        """A file that has no header."""
        return Shard(path, 0, path.stat().st_size // np.dtype(dtype).itemsize, dtype)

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


def _are_wider(halves: np.ndarray) -> bool:
    """Whether these uint16 values are the halves of wider ids. The upper half of an id is at most 3."""
    return not halves[1::2].any() or halves[1::2].max() <= 3 < 256 <= halves.max()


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
    elif dtype := next((x for x in SHARD_KINDS if SHARD_KINDS[x][0] == magic), None):
        if version == SHARD_KINDS[dtype][1] and size - HEADER_BYTES == np.dtype(dtype).itemsize * count >= 0:
            return Shard(path, HEADER_BYTES, count, dtype)
        what = f"truncated or damaged (it has {size} bytes, and promises {count} tokens in version {version})"
    elif magic == 20240326 or size == 0:
        what = "an llm.c model (which goes to --model)" if size else "empty"
    elif start.startswith((b"PK\x03\x04", b"\x1f\x8b\x08", b"PAR1", b"\xff\xfe", b"\xfe\xff")) or min(start) >= 9:
        what = "text or an archive"  # in real tokens, the high byte of any id below 2304 is a control character
    elif size % 2 or (size >= 64 and _are_wider(np.frombuffer(start, "<u2"))):
        what = "cut short, or made of zeros or of 32- or 64-bit integers"
    else:
        return Shard.bare(path, "<u2")
    fix = "make shards with python -m dev.prepare_data, or give text to --input_text"
    raise UserError(f"{path} is {what}, and not a shard of token ids; {fix}")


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
                digest.update(shard.read(start, min(_BLOCK, shard.count - start), V).astype(id_dtype(V)).tobytes())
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
