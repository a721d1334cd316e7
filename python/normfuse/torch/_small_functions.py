"""Functions of a small operand, such as the sigmoid of a gate for each channel, in backward.

Amid the large steps, a function and its derivative are computed again for every value. Before them,
the library gives it a small pass of its own.
"""

import itertools
from collections.abc import Sequence

import normfuse as nf
from normfuse import Step
from normfuse._steps import axes_of, name_of, operands_of
from normfuse.torch._schedule import Value

_MAX_STEPS, _MAX_KEPT = 32, 8  # half of a chain's

_COSTLY = frozenset(("sigmoid", "tanh", "silu", "gelu", "mish", "softplus", "elu", "selu", "erf"))
_COSTLY |= {"exp", "log", "log1p", "sin", "cos"}
_UNARY = _COSTLY | {"add", "sub", "mul", "div", "neg", "round_to"}


def _is_small(value: object, x: Value) -> bool:
    """In any batch, so that results don't depend on that."""
    if type(value) is not Value or len(value.shape) > len(x.shape):
        return False
    pairs = zip(value.shape[1:], x.shape[1:], strict=False)
    return len(value.shape) < len(x.shape) or any(own < size for own, size in pairs)


def _is_unary(step: Step) -> bool:
    return name_of(step) in _UNARY and not axes_of(step) and not list(operands_of(step))


def put_first(x: Value, steps: Sequence[Step]) -> tuple[Value, list[Step]]:
    """A first value and steps that have the same result."""
    number = 1 + max((s._spec[2][0] for s in steps if name_of(s) == "keep"), default=-1)
    small: list[Step] = []
    large, index = [nf.load(x)], 0
    while index < len(steps):
        step, index = steps[index], index + 1
        function = list(itertools.takewhile(_is_unary, steps[index:]))
        is_moved = name_of(step) == "load" and _is_small(step._spec[1][0], x)
        if is_moved and number < _MAX_KEPT and not _COSTLY.isdisjoint(map(name_of, function)):
            small += [step, *function, nf.keep(number)]
            step, index, number = nf.load(nf.kept(number)), index + len(function), number + 1
        large.append(step)
    if not small or len(small) + len(large) > _MAX_STEPS:
        return x, list(steps)
    return small[0]._spec[1][0], [*small[1:], *large]
