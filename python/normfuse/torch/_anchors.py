"""Second derivatives with respect to a result that PyTorch's backward reads, as a sigmoid's does.

A gradient that is computed again from the chain's inputs doesn't depend on that result, whose own
gradient, and its hooks, would so lack a share. Only a tensor can lead to the result's place in
autograd's graph. So the node saves an *anchor*: a tensor that has that place, and no memory.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse import Step
from normfuse._steps import axes_of, name_of, without_saving

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


class _Last(NamedTuple):
    """A chain's last step."""

    v: Tensor  # its input
    y: Tensor  # its result, with the anchor's history
    again: Tensor  # the same values, with v's history
    axes: tuple[int, ...] | None
    numbers: tuple[float, ...]

    def less_its_sum(self, weights: Tensor) -> Tensor:
        return self.v - (self.v * weights).sum(self.axes, keepdim=True)

    def elu(self, scale: float, alpha: float) -> Tensor:
        below = torch.where(self.y < 0, self.y, 0) + scale * alpha
        return self.v * torch.where(self.y > 0, scale, below)

    def root(self, order: float) -> Tensor:
        """For the root of a sum of powers."""
        is_zero = self.y == 0
        y, again = (t.masked_fill(is_zero, 1) for t in (self.y, self.again))
        return torch.where(is_zero, self.again, (again / y) ** order * y / order)


# For each step, a function whose gradient is PyTorch's formula while the step's result is fixed.
_SURROGATES: dict[str, Callable[[_Last], Tensor]] = {
    "exp": lambda s: s.v * s.y,
    "sigmoid": lambda s: s.v * ((1 - s.y) * s.y),
    "tanh": lambda s: s.v * (1 - s.y * s.y),
    "sqrt": lambda s: s.v / (2 * s.y),
    "rsqrt": lambda s: s.v * (-0.5 * s.y**3),
    "reciprocal": lambda s: s.v * -(s.y * s.y),
    "softmax": lambda s: s.less_its_sum(s.y) * s.y,
    "log_softmax": lambda s: s.less_its_sum(s.y.exp()),
    "logsumexp": lambda s: (s.again - s.y).exp(),
    "std": lambda s: s.root(2),
    "vector_norm": lambda s: s.root(s.numbers[0]),
    "elu": lambda s: s.elu(1, s.numbers[0]),
    "selu": lambda s: s.elu(SELU_SCALE, SELU_ALPHA),
}


def reads_result(step: Step, in_place: bool) -> bool:
    """Whether PyTorch's gradient of the step varies with its result. A ReLU's has no slope."""
    name = name_of(step)
    if name == "vector_norm":
        return without_saving(step)._spec[2][0] not in (1, torch.inf, -torch.inf)
    return in_place if name in ("elu", "selu") else name in _SURROGATES


def surrogate(step: Step, v: Tensor, result: Tensor, anchor: Tensor) -> Tensor:
    """What to differentiate for `result`, which the step has made of v. It leads to the anchor."""
    y = anchor.to(result.dtype, copy=True)
    y.detach().copy_(result.detach())
    last = _Last(v, y, result, axes_of(step), without_saving(step)._spec[2])
    return _SURROGATES[name_of(step)](last)


def blank_like(y: Tensor) -> Tensor:
    """A node returns and saves this one's `data`, and its caller then gives that y's own.

    What autograd has saved stays without memory.
    """
    return y.new_empty(()).expand(y.shape)
