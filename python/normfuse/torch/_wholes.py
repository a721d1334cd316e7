"""A tensor whose pieces are a chain's inputs. Backward writes their gradients into one tensor."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from normfuse._arrays import dense_strides
from normfuse.torch._affine import Layout


class Whole(NamedTuple):
    slot: int
    pieces: list[int]  # their slots
    sizes: list[int]
    axis: int
    layout: Layout


def with_gradients_of(wholes: Sequence[Whole], run: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `run` with a new tensor for each whole, and then its pieces, before its arguments."""
    orders = [
        [1] * len(w.layout.shape) if 0 in w.layout.strides else w.layout.strides for w in wholes
    ]
    strides = [
        dense_strides(w.layout.shape, order) for w, order in zip(wholes, orders, strict=True)
    ]

    def call(*arguments: Any) -> Any:
        made: list[torch.Tensor] = []
        for whole, steps in zip(wholes, strides, strict=True):
            shape, _, dtype, device = whole.layout
            gradient = torch.empty_strided(shape, steps, dtype=dtype, device=device)
            made += (gradient, *gradient.split_with_sizes(whole.sizes, whole.axis))
        return run(*made, *arguments)

    return call if wholes else run
