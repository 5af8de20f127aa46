"""What this package needs of objects from the four top-level files, which it does not import."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from torch import Tensor

from llmpy.chunks import Store
from llmpy.config import Config
from llmpy.device import Device
from llmpy.kernel_set import Kernels

_Result = TypeVar("_Result")


class Ranks(Protocol):
    """dist.Ranks"""

    device: Device
    connected: bool
    rank: int
    world: int
    zero: bool

    def gather(self, x: Tensor) -> Tensor: ...
    def collect(self, value: Any) -> list[Any]: ...
    def together(self, work: Callable[[], _Result]) -> _Result: ...


class Model(Protocol):
    """train_gpt2.Model"""

    config: Config
    store: Store
    k: Kernels
    t: Tensor

    @property
    def ranks(self) -> Ranks: ...
