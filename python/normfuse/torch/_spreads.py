"""The terms of a sum over axes. As in PyTorch, their gradient is a view that repeats the sum's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from normfuse._steps import Step, arrays_of, axes_of, name_of
from normfuse.torch._schedule import Value

# Half of a chain's, which leaves room for the steps that the library expands.
_MAX_STEPS = 32


class Spread(NamedTuple):
    position: int  # of the step after the sum
    slots: frozenset[int]
    shape: tuple[int, ...]  # the terms'
    dtype: torch.dtype
    summed: tuple[int, ...]  # the shape with 1 for each axis of the sum
    result: tuple[int, ...]  # the sum's own

    def around(self, run: Callable[..., Any], places: Sequence[int]) -> Callable[..., Any]:
        """`run` gives the sum's gradient at these places among its results."""

        def call(*arguments: Any) -> Any:
            results = list(run(*arguments))
            view = results[places[0]].view(self.summed).expand(self.shape)
            for place in places:
                results[place] = view
            return tuple(results)

        return call


def find(
    x: Value, steps: Sequence[Step], shape_after: Callable[[Sequence[Step]], tuple[int, ...]]
) -> Spread | None:
    """The tensors that reach the chain's first sum by nothing but additions, and have its shape."""
    names = [name_of(step) for step in steps]
    if "sum" not in names or len(steps) > _MAX_STEPS:
        return None
    end, terms = names.index("sum"), list[Value]()
    for name, step in zip(reversed(names[:end]), reversed(steps[:end]), strict=True):
        if name not in ("add", "sub", "round_to"):
            break
        terms += [value for _, value in arrays_of(step) if name == "add"]
    else:
        terms.append(x)
    named = [x.slot, *(value.slot for step in steps for _, value in arrays_of(step))]
    shape = shape_after(steps[:end]) if terms else ()
    terms = [term for term in terms if term.shape == shape and named.count(term.slot) == 1]
    if not terms or not shape:
        return None
    axes = {axis % len(shape) for axis in axes_of(steps[end]) or range(len(shape))}
    summed = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    slots = frozenset(term.slot for term in terms if term.dtype == terms[0].dtype)
    return Spread(end + 1, slots, shape, terms[0].dtype, summed, shape_after(steps[: end + 1]))
