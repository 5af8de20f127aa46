"""Checks for the book's exercises. Each has the name of the function that it checks, and is handed the reader's."""

from collections.abc import Callable
from typing import Any

import torch

Yours = Callable[..., Any]


class Wrong(Exception):
    """What is wrong with an answer, and for which input."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Wrong(otherwise)


def same(what: str, got: Any, expected: Any, within: float = 1e-9) -> None:
    """Of numbers, lists of them or tensors."""
    require(got is not None, f"{what} is None; return it")
    got, expected = (torch.as_tensor(x, dtype=torch.float64) for x in (got, expected))
    require(got.shape == expected.shape, f"{what} has the shape {tuple(got.shape)}, not {tuple(expected.shape)}")
    if not torch.allclose(got, expected, rtol=within, atol=within):
        if got.numel() > 12:
            raise Wrong(f"{what} is off by as much as {(got - expected).abs().max():.3g}")
        shown = [", ".join(f"{value:.7g}" for value in x.flatten()) for x in (got, expected)]
        raise Wrong(f"{what} is {shown[0]}, and should be {shown[1]}")


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float64)
