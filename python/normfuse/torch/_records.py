"""The steps of a training chain that save records, which spare backward a read of their input."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import normfuse as nf
from normfuse import Step
from normfuse._arrays import dense_strides
from normfuse._steps import axes_of, name_of
from normfuse.torch import _autograd, _probe
from normfuse.torch._rules import DEVICES
from normfuse.torch._schedule import Value

# A record is twice what PyTorch keeps of a row. Backward measures rows this short again, on chip.
_SHORT_ROW = 128
# It can do so with groups up to these lengths.
_HELD_ROW, _HELD_COLUMN = 8192, 512
# The records of a shorter reduction could take over a sixth of the room of its input.
_SHORT_REDUCTION = 48
# The records of a max pooling can be bf16 for windows up to this size.
_BF16_TAPS = 256

# As a first step, these have gradients that read no records.
_WITH_OWN_GRADIENT = ("amax", "amin", "logsumexp")


class Records(NamedTuple):
    x: Value
    steps: list[Step]
    y: Value | None
    values: list[Any]  # the chain's inputs
    last: str | None  # the name of the operation whose very result y is
    mixes: bool  # it has a norm, a product, a pooling or a rotation
    new_value: Callable[[Sequence[int], Sequence[int], torch.dtype, torch.device], Value]

    def add(self) -> None:
        """Changes the steps. Records would keep two statistics of the same rows out of one pass."""
        x, steps, rank = self.x, self.steps, len(self.x.shape)
        axes = [tuple(a - rank * (a >= 0) for a in step._spec[3] or ()) for step in steps]
        for index, step in enumerate(steps):
            if name_of(step) == "max_pool":
                self._add_winners(index)
            if axes[index] == (-1,) and x.strides[-1:] == (1,) and x.shape[-1] < _SHORT_ROW:
                continue
            is_long = self._is_long_softmax(index) or self._is_long_reduction(index)
            keeps = _autograd.keeps_records(step) or is_long
            if keeps and (not axes[index] or axes.count(axes[index]) == 1):
                shape = self._shape(index)
                strides = _probe.strides_in_order(shape)
                steps[index] = nf.save_stats(
                    step, self.new_value(shape, strides, torch.float32, x.device)
                )

    def _shape(self, index: int) -> tuple[int, ...]:
        return _autograd.records_shape(self.x.shape, self.steps[: index + 1], self.values)

    def _is_long_softmax(self, index: int) -> bool:
        """Whether backward would read a step's input once more to measure it, and not use y."""
        x, name, axes = self.x, name_of(self.steps[index]), axes_of(self.steps[index])
        if name not in _autograd.SOFTMAXES or not axes:
            return False
        if index + 1 == len(self.steps) and self.last == name:
            return False
        if not -len(x.shape) <= axes[0] < len(x.shape):
            return False
        return x.shape[axes[0]] > (_HELD_ROW if x.strides[axes[0]] == 1 else _HELD_COLUMN)

    def _is_long_reduction(self, index: int) -> bool:
        """The same for a chain's first statistic, if its result is not spread out again."""
        x, y, steps, name = self.x, self.y, self.steps, name_of(self.steps[index])
        if name not in _autograd.REDUCTIONS or (index == 0 and name in _WITH_OWN_GRADIENT):
            return False
        device = DEVICES.get(x.device.type)
        if not (device and device.records_reductions) or y is None:
            return False
        if self.mixes or any(map(axes_of, steps[:index])):
            return False
        before = _autograd.shape_after(x.shape, steps[:index], self.values)
        groups = math.prod(self._shape(index)[:-1])
        if before != x.shape or groups == 0 or groups != math.prod(y.shape):
            return False
        axes = axes_of(steps[index]) or range(len(before))
        is_row = any(x.strides[axis] == 1 and before[axis] > 1 for axis in axes)
        return math.prod(before) // groups > (_HELD_ROW if is_row else _SHORT_REDUCTION)

    def _add_winners(self, index: int) -> None:
        """They take a quarter of the room of PyTorch's indices. A global pooling is a reduction."""
        x, steps = self.x, self.steps
        dimensions, *sizes = steps[index]._spec[2][:4]
        shape = _autograd.shape_after(x.shape, steps[: index + 1], self.values)
        if math.prod(sizes[:dimensions]) <= _BF16_TAPS and math.prod(shape[-dimensions:]) > 1:
            like = x.strides if len(x.shape) == len(shape) else _probe.strides_in_order(shape)
            winners = self.new_value(shape, dense_strides(shape, like), torch.bfloat16, x.device)
            steps[index] = nf.save_stats(steps[index], winners)
