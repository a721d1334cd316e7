"""Gradients through a chain."""

from collections.abc import Sequence
from typing import Any

from normfuse import _native
from normfuse._arrays import Array
from normfuse._errors import InvalidArgumentError
from normfuse._run import allocator
from normfuse._steps import Step, arrays_of

# What a call does with a gradient; extension/backward.c has the same numbers.
WRITE, ACCUMULATE, GIVEN = range(3)


def _check_list(name: str, value: object, items: str) -> None:
    """An array can be iterated too, but its rows are not what is meant."""
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a list of {items}")


def _new_gradient(of: Array, steps: Sequence[Step]) -> Array:
    arrays = (pair for step in steps if isinstance(step, Step) for pair in arrays_of(step))
    is_records = any(name == "use_stats" and array is of for name, array in arrays)
    return allocator(of, None, None)(of, (*of.shape[:-1], 2) if is_records else None, None)


def _requests(
    steps: Sequence[Step],
    wrt: Sequence[Array],
    given: Sequence[tuple[Array, Array]],
    out: Sequence[Array] | None,
    accumulate: bool,
) -> list[tuple[int, Any, Any]]:
    _check_list("steps", steps, "steps")
    _check_list("wrt", wrt, "arrays")
    _check_list("given", given, "pairs")
    for pair in given:
        _check_list("an item of given", pair, "an array and its gradient")
    if out is None:
        out = [None] * len(wrt)
    _check_list("out", out, "arrays")
    if len(out) != len(wrt):
        raise InvalidArgumentError(f"out has {len(out)} arrays, but wrt has {len(wrt)}")
    if accumulate and all(array is None for array in out):
        raise InvalidArgumentError("accumulate needs an array in out to add to")
    mode = ACCUMULATE if accumulate else WRITE
    return [
        (WRITE, of, _new_gradient(of, steps)) if array is None else (mode, of, array)
        for of, array in zip(wrt, out, strict=True)
    ] + [(GIVEN, of, gradient) for of, gradient in given]


def backward(
    x: Array,
    steps: Sequence[Step],
    dy: Array,
    wrt: Sequence[Array],
    *,
    given: Sequence[tuple[Array, Array]] = (),
    out: Sequence[Array] | None = None,
    accumulate: bool = False,
) -> tuple[Array, ...]:
    """The gradient of each array in `wrt`, from dy, the gradient of `run(x, steps)`.

    `wrt` holds x or arrays of the steps: the very objects, with the contents that they had before
    `run`. `given` pairs a store's target with the gradient that reaches it from elsewhere.

    Each gradient goes into its array in `out`, or with `accumulate` is added to it. Where that is
    None, it is a new array with the dtype and order of axes of the one in `wrt`.
    """
    requests = _requests(steps, wrt, given, out, accumulate)
    _native.backward(x, steps, dy, requests, None)
    return tuple(gradient for _, _, gradient in requests[: len(wrt)])


def explain_backward(
    x: Array,
    steps: Sequence[Step],
    dy: Array,
    wrt: Sequence[Array],
    *,
    given: Sequence[tuple[Array, Array]] = (),
    out: Sequence[Array] | None = None,
    accumulate: bool = False,
) -> str:
    """Describes the passes and kernels that the same `backward` would use, and runs nothing."""
    requests = _requests(steps, wrt, given, out, accumulate)
    return str(_native.backward(x, steps, dy, requests, None, True))
