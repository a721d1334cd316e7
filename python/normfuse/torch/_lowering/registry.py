"""The table of lowerings, and what they share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from normfuse import InvalidArgumentError, Step, UnsupportedError
from normfuse._steps import Dim

Tensor: TypeAlias = Any
Lowering: TypeAlias = Callable[..., list[Step]]

LOWERINGS: dict[str, Lowering] = {}


class NoSingleChain(UnsupportedError):
    """The operation takes several calls, which `functional` makes."""


class AxisError(InvalidArgumentError, IndexError):
    """An axis that is empty or doesn't exist, for which PyTorch raises IndexError."""


def lowering(function: Lowering) -> Lowering:
    LOWERINGS[function.__name__.lstrip("_")] = function
    return function


def axes_of(input: Tensor, dim: Dim) -> Dim:
    """To PyTorch no axes mean all, and a scalar has an axis 0."""
    axes = tuple(dim) if isinstance(dim, Sequence) else (dim,)
    rank = max(len(input.shape), 1)
    if any(type(axis) is int and not -rank <= axis < rank for axis in axes):
        raise AxisError(f"dim is {dim}; it must be from {-rank} to {rank - 1}")
    return None if axes == () or (not input.shape and axes in ((0,), (-1,))) else dim


def count_along(input: Tensor, axes: Dim) -> int:
    listed = [axes] if isinstance(axes, int) else axes
    return math.prod(input.shape if listed is None else (input.shape[i] for i in listed))
