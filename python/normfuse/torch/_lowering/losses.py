"""The losses that compare each value with one of a target."""

import math
from numbers import Real

import normfuse as nf
from normfuse import Step, UnsupportedError
from normfuse.torch._lowering.registry import Tensor, lowering

LOSSES = (
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
    *("kl_div", "binary_cross_entropy_with_logits"),
)

# The last two numbers of kept values. A chain gives out its own from 0.
_FIRST, _SECOND = 14, 15


def _reduced(input: Tensor, target: Tensor, reduction: str, *steps: Step) -> list[Step]:
    """PyTorch warns of shapes that differ."""
    is_like = getattr(target, "shape", None) == input.shape and target.dtype.is_floating_point
    if not is_like or 0 in input.shape:
        raise UnsupportedError("its target must be floating, of the input's shape, and not empty")
    ends = {"none": [], "sum": [nf.sum()], "mean": [nf.mean()]}
    if reduction not in ends:
        raise UnsupportedError(f"its reduction is {reduction!r}")
    return [*steps, *ends[reduction]]


@lowering
def _mse_loss(input: Tensor, target: Tensor, reduction: str = "mean") -> list[Step]:
    return _reduced(input, target, reduction, nf.sub(target), nf.square())


@lowering
def _l1_loss(input: Tensor, target: Tensor, reduction: str = "mean") -> list[Step]:
    return _reduced(input, target, reduction, nf.sub(target), nf.abs())


def _huber(target: Tensor, delta: float) -> list[Step]:
    """m * (a - m / 2), where a is the distance and m is that cut off at delta."""
    if not isinstance(delta, Real) or not 0 < delta < math.inf:
        raise UnsupportedError(f"its threshold is {delta}")
    distance = [nf.sub(target), nf.abs(), nf.keep(_FIRST)]
    cut_off = [nf.clamp(max=delta), nf.keep(_SECOND)]
    return [*distance, *cut_off, nf.mul(-0.5), nf.add(nf.kept(_FIRST)), nf.mul(nf.kept(_SECOND))]


@lowering
def _huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0
) -> list[Step]:
    return _reduced(input, target, reduction, *_huber(target, delta))


@lowering
def _smooth_l1_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", beta: float = 1.0
) -> list[Step]:
    if beta == 0:
        return _l1_loss(input, target, reduction)
    return _reduced(input, target, reduction, *_huber(target, beta), nf.mul(1 / beta))


@lowering
def _kl_div(
    input: Tensor, target: Tensor, reduction: str = "mean", log_target: bool = False
) -> list[Step]:
    if reduction == "mean":
        raise UnsupportedError("PyTorch warns of its reduction")
    if log_target:
        steps = [nf.neg(), nf.add(target), nf.keep(_FIRST), nf.load(target), nf.exp()]
        steps.append(nf.mul(nf.kept(_FIRST)))
    else:  # where the target is 0, so is its product with its logarithm
        steps = [nf.mul(target), nf.keep(_FIRST), nf.load(target), nf.keep(_SECOND), nf.log()]
        own = nf.kept(_SECOND)
        steps += [nf.mul(own), nf.where(own, 0.0), nf.sub(nf.kept(_FIRST))]
    if reduction != "batchmean":
        return _reduced(input, target, reduction, *steps)
    sums = [nf.sum(range(1, len(input.shape)))] if len(input.shape) > 1 else []
    return _reduced(input, target, "mean", *steps, *sums)


@lowering
def _binary_cross_entropy_with_logits(
    input: Tensor, target: Tensor, reduction: str = "mean"
) -> list[Step]:
    """(1 - target) * x + softplus(-x), as PyTorch has it."""
    soft = [nf.keep(_FIRST), nf.neg(), nf.softplus(), nf.keep(_SECOND)]
    linear = [nf.load(target), nf.neg(), nf.add(1.0), nf.mul(nf.kept(_FIRST))]
    return _reduced(input, target, reduction, *soft, *linear, nf.add(nf.kept(_SECOND)))
