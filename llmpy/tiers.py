"""Where offloaded blocks are kept: pinned host memory, or files. All of it is set aside at start-up.

`sizes` gives the bytes of each kind of buffer. read and write move `tensor` from or to element `start` of block l's.
"""

import errno
import os
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from llmpy import host
from llmpy.device import Device
from llmpy.errors import UserError


def _slabs(count: int, nbytes: int) -> Iterator[int]:
    """How many buffers to put in each allocation. Pinned ones round up to a power of two, so fill powers of two."""
    while count:
        yield (n := max(1, (1 << (count * nbytes).bit_length() - 1) // nbytes))
        count -= n


def check_room(args: Namespace, offloaded: int, on_device: int, device: Device) -> None:
    """Refuses now what would fail later. The ranks of a node share its memory and its disk."""
    memory = host.share((0 if device.cuda else on_device) + (int(1.1 * offloaded) if args.offload == "cpu" else 0))
    if memory > (free := host.free_memory()):
        fix = "use --offload disk" if args.offload == "cpu" else "use --memory_budget, or a shorter --sequence_length"
        raise UserError(f"this needs {memory / 1e9:.2f} GB of host memory, and {free / 1e9:.2f} GB is free; {fix}")
    if args.offload == "disk":
        with _explained(args.offload_dir):
            Path(args.offload_dir).mkdir(parents=True, exist_ok=True)
            disk, free = host.share(offloaded), shutil.disk_usage(args.offload_dir).free
        if disk > free:
            raise UserError(
                f"--offload disk needs {disk / 1e9:.2f} GB in {args.offload_dir}, and {free / 1e9:.2f} GB is free; "
                "make room, or give another --offload_dir"
            )


@contextmanager
def _explained(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot use the scratch files in {folder}: {error.strerror}; make room or give another --offload_dir, "
            "then use --resume 1 if there is a checkpoint"
        ) from error


class Pinned:
    def __init__(self, sizes: dict[str, int], L: int, device: Device) -> None:
        self._buffers = {
            kind: [row for n in _slabs(L, size) for row in device.pinned((n, size), torch.uint8).zero_()]
            for kind, size in sizes.items()
        }

    def _part(self, kind: str, l: int, start: int, tensor: Tensor) -> Tensor:
        return self._buffers[kind][l].view(tensor.dtype)[start : start + len(tensor)]

    def read(self, kind: str, l: int, start: int, tensor: Tensor) -> None:
        tensor.copy_(self._part(kind, l, start, tensor), non_blocking=True)

    def write(self, kind: str, l: int, start: int, tensor: Tensor) -> None:
        self._part(kind, l, start, tensor).copy_(tensor, non_blocking=True)

    def close(self) -> None:
        self._buffers.clear()


class Files:
    """One file for each kind. They have no names, so runs cannot collide, and even kill -9 leaves nothing behind."""

    def __init__(self, folder: str, sizes: dict[str, int], L: int, device: Device) -> None:
        self._folder, self._sizes, self._device = folder, sizes, device
        with _explained(folder):
            Path(folder).mkdir(parents=True, exist_ok=True)
            self._files = {kind: tempfile.TemporaryFile(dir=folder) for kind in sizes}  # noqa: SIM115
            for kind, file in self._files.items():
                file.truncate(L * sizes[kind])
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, L * sizes[kind])
        if device.cuda:  # a GPU cannot read a file, so each direction goes through a pinned buffer
            self._incoming, self._outgoing = (device.pinned((max(sizes.values()),), torch.uint8) for _ in range(2))
            self._uploaded = device.event()

    def _transfer(self, write: bool, kind: str, l: int, start: int, data: Tensor) -> None:
        left, at = data.view(torch.uint8).numpy().data, l * self._sizes[kind] + start * data.itemsize
        with _explained(self._folder):
            while left:
                if not (done := (os.pwritev if write else os.preadv)(self._files[kind].fileno(), [left], at)):
                    raise OSError(errno.EIO, "a file was cut short")
                left, at = left[done:], at + done

    def read(self, kind: str, l: int, start: int, tensor: Tensor) -> None:
        if not self._device.cuda:
            return self._transfer(False, kind, l, start, tensor)
        staged = self._incoming[: tensor.nbytes].view(tensor.dtype)
        self._uploaded.synchronize()  # the last upload must have finished with the buffer
        self._transfer(False, kind, l, start, staged)
        tensor.copy_(staged, non_blocking=True)
        self._uploaded = self._device.event()

    def write(self, kind: str, l: int, start: int, tensor: Tensor) -> None:
        if self._device.cuda:
            tensor = self._outgoing[: tensor.nbytes].view(tensor.dtype).copy_(tensor, non_blocking=True)
            self._device.event().synchronize()  # the download must have landed before the file is written from it
        self._transfer(True, kind, l, start, tensor)

    def close(self) -> None:
        for file in self._files.values():
            file.close()
