"""Masks, dropout, extremes, rotations, cross entropy and casts to 8 bits."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch

import normfuse as nf
from normfuse import InvalidArgumentError, Step, UnsupportedError
from normfuse.torch._lowering.registry import (
    LOWERINGS,
    AxisError,
    Lowering,
    NoSingleChain,
    Tensor,
    axes_of,
    count_along,
    lowering,
)

SELECTIONS = ("where", "masked_fill")
EXTREMES = ("max", "min")  # along an axis
POSITIONS = ("argmax", "argmin")
ROTATIONS = ("rope", "rotate_half")
LAST = (*POSITIONS, "cross_entropy", "to_8_bits")  # nothing follows these in a chain


def _fill(name: str, value: Any, dtype: torch.dtype) -> float:
    if not isinstance(value, Real):
        raise InvalidArgumentError(f"{name} is given a {type(value).__name__}, not a real number")
    if dtype.is_floating_point and torch.finfo(dtype).max < abs(float(value)) < math.inf:
        raise InvalidArgumentError(f"{name}: the value is {value}; it must fit {dtype}")
    return float(value)


@lowering
def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> list[Step]:
    if hasattr(value, "shape"):
        raise NoSingleChain("its value is a tensor")
    return [nf.masked_fill(mask, _fill("masked_fill", value, input.dtype))]


@lowering
def _where(input: Tensor, condition: Tensor, other: Any) -> list[Step]:
    is_tensor = hasattr(other, "shape")
    return [nf.where(condition, other if is_tensor else _fill("where", other, input.dtype))]


@lowering
def _causal_mask(
    input: Tensor, offset: int = 0, window: int | None = None, value: float = -math.inf
) -> list[Step]:
    return [nf.causal_mask(offset, window, _fill("causal_mask", value, input.dtype))]


@lowering
def _seeded_dropout(input: Tensor, p: float, seed: Tensor, inplace: bool = False) -> list[Step]:
    if p == 0:
        raise UnsupportedError("it drops nothing")
    return [nf.dropout(p, seed)]


def _extreme(step: Callable[..., Step]) -> Lowering:
    def lower(input: Tensor, dim: int | None = None, keepdim: bool = False) -> list[Step]:
        if count_along(input, axes_of(input, dim)) == 0:
            raise AxisError(f"{step.__name__} needs a value in the reduced axis")
        if not input.shape or (dim is None and len(input.shape) > 1):
            raise NoSingleChain("it has no one axis")
        return [step(dim or 0, keepdim)]

    return lower


LOWERINGS |= {step.__name__: _extreme(step) for step in (nf.max, nf.min, nf.argmax, nf.argmin)}


@lowering
def _rope(
    input: Tensor, cos: Tensor, sin: Tensor, positions: Tensor = None, interleaved: bool = False
) -> list[Step]:
    return [nf.rope(cos, sin, positions, interleaved)]


@lowering
def _rotate_half(input: Tensor, interleaved: bool = False) -> list[Step]:
    return [nf.rotate_half(interleaved)]


@lowering
def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> list[Step]:
    if target.dtype.is_floating_point:
        raise NoSingleChain("its target has probabilities")
    step = nf.cross_entropy(
        target,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        dim=int(len(input.shape) > 1),
    )
    return [step]


@lowering
def _to_8_bits(input: Tensor, dtype: torch.dtype) -> list[Step]:
    """The write of the result rounds."""
    return []
