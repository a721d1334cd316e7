"""The tensors on whose values no gradient of a chain depends, which so need not be kept.

PyTorch keeps no input for a sum, a dropout, a mask or a rotation. The library's backward still
takes one, and is given dy in its place, which it reads anyway.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse import Step
from normfuse._arrays import Kept
from normfuse._steps import name_of, operands_of
from normfuse.torch import _private

_KEEPING_NO_INPUT = frozenset(
    ("dropout", "masked_fill", "where", "causal_mask", "rope", "rotate_half")
)
_LINEAR = frozenset(("add", "sub", "neg", "round_to", "store", "load", "sum", "mean"))
_KNOWN = _KEEPING_NO_INPUT | _LINEAR | {"mul", "div", "keep"}


def may_be_affine(steps: Sequence[Step]) -> bool:
    names = set(map(name_of, steps))
    return names <= _KNOWN and not names.isdisjoint(_KEEPING_NO_INPUT)


class _Flow(NamedTuple):
    varies: bool  # whether a gradient passes through the value
    slots: frozenset[int]  # which it is computed from


def slots_read(x: int, steps: Sequence[Step], varying: Collection[int]) -> set[int]:
    """Those on whose values the gradients of the slots `varying` depend."""

    def flow_of(operand: Any) -> _Flow:
        if type(operand) is Kept:
            return held[operand.number]
        return _Flow(operand[0] in varying, frozenset(operand[:1]))

    held, read = dict[int, _Flow](), set[int]()
    value = flow_of((x,))
    for step in steps:
        name = name_of(step)
        flows = [flow_of(operand) for kind, operand in operands_of(step) if kind != "store"]
        others = _Flow(any(f.varies for f in flows), frozenset().union(*(f.slots for f in flows)))
        if name == "keep":
            held[step._spec[2][0]] = value
        elif name in ("mul", "div"):
            read |= others.slots if value.varies or name == "div" else set()
            read |= value.slots if others.varies else set()
        elif name in _KEEPING_NO_INPUT:
            read.update(*(f.slots for f in flows[: 1 if name == "where" else None]))
        elif name not in _LINEAR and (value.varies or others.varies):
            read |= others.slots | value.slots
        joined = _Flow(value.varies or others.varies, value.slots | others.slots)
        value = others if name == "load" else joined
    return read


class Layout(NamedTuple):
    """What remains of a tensor that is not kept."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def stand_in(slots: list[Any], dy: Tensor) -> None:
    """Puts a tensor in the place of each layout."""
    layouts = {slot: item for slot, item in enumerate(slots) if type(item) is Layout}
    for slot, (shape, _, dtype, device) in layouts.items():
        if dy.shape == shape and not (_private.is_transformed() or _private.is_batched(dy)):
            slots[slot] = dy.detach()
        else:
            slots[slot] = torch.zeros((), dtype=dtype, device=device).expand(shape)
