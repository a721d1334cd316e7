"""How a tensor lies in memory. Sizes are compared as text, so that symbols among them stay free."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by rank


class Axis(NamedTuple):
    size: Any
    stride: Any


def _axes(x: Tensor) -> list[Axis]:
    return [Axis(*pair) for pair in zip(x.shape, x.stride(), strict=True) if str(pair[0]) != "1"]


def runs_of(x: Tensor) -> list[Axis]:
    """Its axes, with neighbours joined wherever a view could join them."""
    runs: list[Axis] = []
    for size, stride in _axes(x):
        joins = bool(runs) and str(runs[-1].stride) == str(size * stride)
        runs.append(Axis(runs.pop().size * size if joins else size, stride))
    return runs


def is_contiguous(x: Tensor) -> bool:
    return [str(run.stride) for run in runs_of(x)] in ([], ["1"])


def is_dense(x: Tensor) -> bool:
    """In any order of axes."""
    axes = _axes(x)
    sizes, step = {str(axis.stride): axis.size for axis in axes}, 1
    for _ in axes:
        if (size := sizes.pop(str(step), None)) is None:
            return False
        step *= size
    return True


def lie_alike(a: Tensor, b: Tensor) -> bool:
    return str(_axes(a)) == str(_axes(b))
