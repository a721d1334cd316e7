"""Steps for backward that have a chain's gradients, and need fewer of its tensors.

PyTorch keeps neither term of a sum, and takes the gradient of a ReLU from its result, which the
next layer keeps anyway. A chain that kept all its inputs would then hold more memory.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import normfuse as nf
from normfuse import Step
from normfuse._steps import arrays_of, axes_of, name_of
from normfuse.torch import _affine, _autograd
from normfuse.torch._anchors import SELU_ALPHA, SELU_SCALE
from normfuse.torch._schedule import Value

_MAX_STEPS, _MAX_KEPT = 64, 16


class _Tail(NamedTuple):
    """A last step's input is kept as `v`, and its result is the tensor `y`."""

    y: Value
    v: Any
    spare: int  # a number to keep a value under
    numbers: tuple[float, ...]
    axes: Any

    def times(self, *slope: Step) -> list[Step]:
        return [nf.load(self.y), *slope, nf.mul(self.v)]

    def times_by_sign(self, positive: float, *otherwise: Step) -> list[Step]:
        sign = [nf.relu(), nf.keep(self.spare), nf.load(self.y)]
        return self.times(*sign, *otherwise, nf.masked_fill(nf.kept(self.spare), positive))

    def less_its_sum(self, *weighted: Step) -> list[Step]:
        return [*weighted, nf.sum(self.axes, True), nf.neg(), nf.add(self.v)]


# For each step, steps that are linear in v and have its derivative.
_BY_RESULT: dict[str, Callable[[_Tail], list[Step]]] = {
    "relu": lambda t: [
        *(nf.load(t.y), nf.keep(t.spare)),
        *(nf.load(t.v), nf.where(nf.kept(t.spare), 0.0)),
    ],
    "exp": lambda t: t.times(),
    "sigmoid": lambda t: t.times(nf.neg(), nf.add(1.0), nf.mul(t.y)),
    "tanh": lambda t: t.times(nf.square(), nf.neg(), nf.add(1.0)),
    "sqrt": lambda t: t.times(nf.reciprocal(), nf.mul(0.5)),
    "rsqrt": lambda t: t.times(nf.pow(3), nf.mul(-0.5)),
    "reciprocal": lambda t: t.times(nf.square(), nf.neg()),
    "softmax": lambda t: [*t.less_its_sum(nf.mul(t.y)), nf.mul(t.y)],
    "log_softmax": lambda t: t.less_its_sum(*t.times(nf.exp())),
    "leaky_relu": lambda t: t.times_by_sign(1.0, nf.clamp(t.numbers[0], t.numbers[0])),
    "elu": lambda t: t.times_by_sign(1.0, nf.add(t.numbers[0])),
    "selu": lambda t: t.times_by_sign(SELU_SCALE, nf.add(SELU_SCALE * SELU_ALPHA)),
}
_ONLY_IN_PLACE = ("leaky_relu", "elu", "selu")  # otherwise PyTorch keeps their input


def by_result(steps: Sequence[Step], y: Value, in_place: bool) -> list[Step] | None:
    """The steps with the last one's derivative taken from y, if PyTorch keeps y for it."""
    name, _, numbers, axes, _ = steps[-1]._spec
    if name not in _BY_RESULT or min(numbers, default=0) < 0:
        return None
    if name in _ONLY_IN_PLACE and not in_place:
        return None
    number = 1 + max((s._spec[2][0] for s in steps if name_of(s) == "keep"), default=-1)
    tail = _BY_RESULT[name](_Tail(y, nf.kept(number), number + 1, numbers, axes))
    made = [*steps[:-1], nf.keep(number), *tail]
    return made if len(made) <= _MAX_STEPS // 2 and number + 2 <= _MAX_KEPT // 2 else None


class Backward(NamedTuple):
    steps: list[Step]
    unread: frozenset[int]  # the large inputs that the steps name, but whose values are idle
    addends: tuple[int, ...]  # those whose gradient is dy itself, which the steps leave out


def _shape_after(x: Value, steps: Sequence[Step], values: Sequence[Any]) -> tuple[int, ...]:
    return _autograd.shape_after(x.shape, steps, list(values))


def _with_term_after_mean(x: Value, steps: list[Step], values: Sequence[Any]) -> list[Step]:
    """mean(v + b) as mean(v) + b, if each group has one b. The pass over v then sums nothing."""
    if [name_of(step) for step in steps[-2:]] != ["add", "mean"]:
        return steps
    terms, axes = [term for _, term in arrays_of(steps[-2])], axes_of(steps[-1])
    before, after = (_shape_after(x, steps[:end], values) for end in (-2, len(steps)))
    if not (terms and axes) or before != _shape_after(x, steps[:-1], values):
        return steps
    sizes = (1,) * (len(before) - len(terms[0].shape)) + terms[0].shape
    is_same = (
        len(after) == len(before) > 0 and 0 not in before and all(sizes[axis] == 1 for axis in axes)
    )
    return [*steps[:-2], steps[-1], steps[-2]] if is_same else steps


def simplify(
    x: Value, steps: Sequence[Step], y: Value, varying: Collection[int], values: Sequence[Any]
) -> Backward:
    """Leaves out the terms that no gradient depends on. `values` are the chain's inputs."""
    read = _affine.slots_read(x.slot, steps, varying)
    named = [x, *(value for step in steps for _, value in arrays_of(step))]
    idle = {value.slot for value in named if value.slot < len(values)} - read
    remaining, addends = list(steps), list[int]()
    for index, step in reversed(list(enumerate(steps))):
        terms = [value for _, value in arrays_of(step)]
        if name_of(step) != "add" or not terms or terms[0].slot not in idle:
            continue
        (term,) = terms
        is_last = 0 < index == len(remaining) - 1 and name_of(steps[index - 1]) != "store"
        takes_dy = (
            is_last and (term.shape, term.dtype) == (y.shape, y.dtype) and named.count(term) == 1
        )
        if term.slot in varying and not takes_dy:
            continue
        if _shape_after(x, steps[:index], values) == y.shape:
            del remaining[index]
            addends += [term.slot] if term.slot in varying else []
    named = [x, *(value for step in remaining for _, value in arrays_of(step))]
    unread = frozenset(v.slot for v in named if v.slot in idle and v.shape in (x.shape, y.shape))
    remaining = _with_term_after_mean(x, remaining, values)
    return Backward(remaining, unread, tuple(addends))


def idle_first_term(x: Value, steps: Sequence[Step], unread: Collection[int]) -> Value | None:
    """A tensor like x that the first step adds to it, if it could simply share x's gradient."""
    operands = [value for step in steps for _, value in arrays_of(step)]
    if len(steps) < 2 or name_of(steps[0]) != "add" or not any(arrays_of(steps[0])):
        return None
    term: Value = operands[0]
    is_alone = term not in operands[1:] and x not in operands
    return term if is_alone and term[1:] == x[1:] and {x.slot, term.slot} <= {*unread} else None
