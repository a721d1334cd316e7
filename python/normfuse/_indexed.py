"""The steps that take indices: rotary embeddings and cross entropy."""

from operator import index

from normfuse._arrays import Array
from normfuse._errors import InvalidArgumentError
from normfuse._steps import Step

__all__ = ["cross_entropy", "rope", "rotate_half"]

REDUCTIONS = ("none", "mean", "sum")  # in nf_reduction's order


def rope(cos: Array, sin: Array, positions: Array = None, interleaved: bool = False) -> Step:
    """Turns pairs along the last axis: its halves, or neighbours. The tables' last axis is half the
    rotated width. They broadcast, or else are (rows, half) and `positions` chooses the rows."""
    return Step("rope", (cos, sin, positions), (bool(interleaved),), -1)


def rotate_half(interleaved: bool = False) -> Step:
    """Each pair (a, b) along the last axis becomes (-b, a)."""
    return Step("rotate_half", (), (bool(interleaved),), -1)


def cross_entropy(
    target: Array,
    weight: Array = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int = 1,
) -> Step:
    """The loss of logits with their classes along `dim`, for class indices, as the last step."""
    if reduction not in REDUCTIONS:
        raise InvalidArgumentError(
            f"cross_entropy: reduction is {reduction!r}; it must be 'none', 'mean' or 'sum'"
        )
    numbers = (index(dim), REDUCTIONS.index(reduction) + 1, index(ignore_index), label_smoothing)
    return Step("cross_entropy", (target, weight), numbers)
