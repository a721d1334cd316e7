"""Chains whose gradients don't depend on the tensors that they are of, which so need not be kept.

PyTorch keeps no input for a dropout, a mask or a rotation. The library's backward still takes one,
and is given dy in its place, which it reads anyway.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse import Step
from normfuse._arrays import Kept, dense_strides
from normfuse._steps import name_of, operands_of
from normfuse.torch import _private

_KEEPING_NO_INPUT = frozenset(
    ("dropout", "masked_fill", "where", "causal_mask", "rope", "rotate_half")
)
_LINEAR = _KEEPING_NO_INPUT | {"add", "sub", "neg", "round_to", "store"}
_KNOWN = _LINEAR | {"mul", "div", "keep", "load"}


def may_be_affine(steps: Sequence[Step]) -> bool:
    names = set(map(name_of, steps))
    return names <= _KNOWN and not names.isdisjoint(_KEEPING_NO_INPUT)


def is_affine(x: int, steps: Sequence[Step], varying: Collection[int]) -> bool:
    """Whether steps that `may_be_affine` are so in the slots `varying`."""
    varies, held = x in varying, dict[int, bool]()
    for step in steps:
        name = name_of(step)
        operand_varies = any(
            held[operand.number] if type(operand) is Kept else operand[0] in varying
            for _, operand in operands_of(step)
        )
        if name == "keep":
            held[step._spec[2][0]] = varies
        elif operand_varies and (name == "div" or (name == "mul" and varies)):
            return False
        varies = operand_varies or (varies and name != "load")
    return True


class Layout(NamedTuple):
    """What remains of a tensor that is not kept."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def allocate(self, is_contiguous: bool) -> Tensor:
        if is_contiguous or 0 in self.strides:
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        strides = dense_strides(self.shape, self.strides)
        return torch.empty_strided(self.shape, strides, dtype=self.dtype, device=self.device)


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def stand_in(slots: list[Any], dy: Tensor) -> dict[int, Layout]:
    """Puts a tensor in the place of each layout, and gives the layouts by their slots."""
    layouts = {slot: item for slot, item in enumerate(slots) if type(item) is Layout}
    for slot, (shape, _, dtype, device) in layouts.items():
        if dy.shape == shape and not (_private.is_transformed() or _private.is_batched(dy)):
            slots[slot] = dy.detach()
        else:
            slots[slot] = torch.zeros((), dtype=dtype, device=device).expand(shape)
    return layouts
