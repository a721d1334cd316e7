"""Spares autograd a pass where a chain is cut at a value that the caller gets too.

The part after the cut gives one share of that value's gradient, and the caller's code another.
Autograd would add the two. Instead the value goes through a *join*, a node that is right before the
part's and has the same inputs. The part leaves its backward to the join, which has the other share
and adds it in the same pass. It does so only if nothing looks at the value's own gradient.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.torch import _private
from normfuse.torch._autograd import Tape, needs_pytorch
from normfuse.torch._recording import Recording


class Late(NamedTuple):
    tape: Tape  # the part's own
    recording: Recording  # the same with x as a first output


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, x: Tensor, *others: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.recording, ctx.waiting, ctx.is_hooked = recording, {}, False
        return x.detach()  # x itself would become a view that can't be changed in place

    @staticmethod
    def backward(ctx: Any, dx: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[1:]
        if (waiting := ctx.waiting.pop(_private.backward_id(), None)) is None:
            return None, dx, *[None] * (len(needed) - 1)
        plain, saved, given = waiting
        recording: Recording = plain if dx is None else ctx.recording
        return recording.backward(saved, needed, given if dx is None else (dx, *given))


_join: Callable[..., Tensor] = _private.without_wrappers(_Join)
_private.note_hooks(_Join, "is_hooked")


def _leaves_to(join: Any, x: Tensor) -> Callable[..., bool]:
    """What the part's node asks before its backward."""
    find_x = weakref.ref(x)

    def takes_over(node: Any, given: tuple[Tensor | None, ...]) -> bool:
        if join.is_hooked or getattr(find_x(), "retains_grad", False) or needs_pytorch(given):
            return False
        if _private.is_observed() or not _private.asks_only_for_leaves():
            return False
        join.waiting[_private.backward_id()] = (node.recording, node.saved_tensors, given)
        return True

    return takes_over


def run(
    part: Callable[..., Sequence[Tensor]], late: Late, values: Sequence[Any]
) -> tuple[Tensor, ...]:
    """Gives the part's x, for the caller, and then its outputs.

    The join runs whenever x has a gradient. So that it then wakes nothing that PyTorch would not,
    the other inputs must have neither a history nor hooks.
    """
    tape, recording = late
    others = [values[slot] for slot in tape.inputs[1:]]
    if not all(map(_private.is_plain_leaf, others)):
        return values[tape.x], *part(*values)
    x = _join(recording, values[tape.x], *others)
    outputs = part(*values[: tape.x], x, *values[tape.x + 1 :])
    node: Any
    for node in {output.grad_fn for output in outputs}:
        if getattr(getattr(node, "recording", None), "tape", None) is tape:
            node.leaves_backward = _leaves_to(x.grad_fn, x)
    return x, *outputs
