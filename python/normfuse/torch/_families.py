"""A chain's plans for inputs that differ only in their sizes, as the lengths of prompts do.

To plan a chain takes as long as a hundred calls of it. But a plan depends on little more of the
sizes than which are equal, which tensor is larger, and how long an axis is to a factor of two.
Inputs that agree in these form a *family*, whose first plan gives the others theirs.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import NoneType
from typing import Any, Protocol, Self, TypeVar

import torch
from torch import Tensor

from normfuse.torch import _probe
from normfuse.torch._keeping import gradient_role
from normfuse.torch._lowering import POOLS
from normfuse.torch._operations import Operation
from normfuse.torch._tensors import PLAIN_TYPES

# A model that sees ever new shapes must not grow without bound.
_MAX_FAMILIES = 256

# Sizes up to this mean something by themselves: an empty or broadcast axis, a pair, a record.
_SMALL = 4

# The results of these have sizes that no input has.
_RESHAPING = frozenset((*POOLS, "glu", "conv_transpose2d"))

_USUAL_TYPES = frozenset((*PLAIN_TYPES, NoneType, bool, int, float, torch.dtype, torch.Size))


class Resizable(Protocol):
    def resized(self, sizes: Mapping[int, int]) -> Self | None:
        """With each size replaced. None if it has a size that is not listed."""


_Plan = TypeVar("_Plan", bound=Resizable)


def _numbers_in(value: Any) -> Iterator[int]:
    if type(value) is int:
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _numbers_in(item)


@functools.lru_cache(1024)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> object:
    order = _probe.order_of(shape, strides)
    ranks = map(sorted(order).index, order)
    return (*ranks, *(min(stride, 2) for stride in strides), _probe.is_dense(shape, strides))


class Families:
    """Those of one chain. They hold no tensor."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self._can_resize = _RESHAPING.isdisjoint(operation.name for operation in operations)
        named = [[*o.arguments.values(), o.module and o.module.channels] for o in operations]
        self._fixed = {*range(_SMALL + 1), *_numbers_in(named)}
        self._firsts: dict[object, tuple[list[int], Any]] = {}

    def _describe(self, values: Sequence[Any], fixed: set[int]) -> tuple[list[Any], list[int]]:
        """What a family has in common, and the sizes in which its members differ."""
        common: list[Any] = []
        places: dict[int, int] = {}
        counts = []
        for value in values:
            if not isinstance(value, Tensor):
                common += type(value), repr(value)
                continue
            shape = value.shape
            counts.append(math.prod(shape))
            sizes = (n if n in fixed else ~places.setdefault(n, len(places)) for n in shape)
            common += tuple(sizes), _layout(shape, value.stride()), value.dtype, value.device
            common += gradient_role(value), value.is_inference()
        common += map(sorted(counts).index, counts)
        common += ((size.bit_length(), size.bit_count() == 1) for size in places)
        return common, list(places)

    def plan(self, values: Sequence[Any], settings: object, make: Callable[[], _Plan]) -> _Plan:
        """`settings` are whatever else make() depends on."""
        if not (self._can_resize and all(type(value) in _USUAL_TYPES for value in values)):
            return make()
        fixed = self._fixed.union(_numbers_in(values))
        common, sizes = self._describe(values, fixed)
        if first := self._firsts.get(key := (settings, *common)):
            renamed = {size: size for size in fixed} | dict(zip(first[0], sizes, strict=True))
            found: _Plan | None = first[1].resized(renamed)
            return found or make()
        if len(self._firsts) >= _MAX_FAMILIES:
            self._firsts.clear()
        self._firsts[key] = (sizes, plan := make())
        return plan
