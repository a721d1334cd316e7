"""Runs steps that hold tensors as PyTorch runs an operator, so that autograd and tracers follow.

Where nothing needs to see the operator, the call skips PyTorch's dispatcher.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import normfuse as nf
from normfuse import Step, UnsupportedError, _native
from normfuse._arrays import FLOATING_DTYPES, dtype_name
from normfuse._steps import with_arrays
from normfuse.torch import _autograd, _operator, _private
from normfuse.torch._recording import Recording
from normfuse.torch._tensors import DTYPES, allocate, launch, why_unseen


def _needs_gradient(x: Tensor, steps: Sequence[Step]) -> bool:
    if x.requires_grad:
        return True
    for step in steps:
        spec = step._spec
        while spec is not None:
            for operand in spec[1]:
                if getattr(operand, "requires_grad", False):
                    return True
            spec = spec[4]
    return False


def _in_slots(steps: Sequence[Step], slots: list[Any]) -> list[Step]:
    """The steps with slots for their tensors, which it appends."""

    def to_slot(name: str, position: int, operand: Any) -> tuple[int]:
        if not isinstance(operand, Tensor):
            raise TypeError(f"{name} is given a {type(operand).__name__}, not a tensor")
        slots.append(operand)
        return (len(slots) - 1,)

    for step in steps:
        if any(getattr(number, "requires_grad", False) for number in step._spec[2]):
            raise TypeError("a tensor that requires a gradient stands for a number")
    return [with_arrays(step, to_slot) for step in steps]


def _record(x: Tensor, steps: list[Step], dtype: torch.dtype | None, overwrites: bool) -> Tensor:
    slots: list[Any] = [x, None]
    if _autograd.keeps_records(steps[0]):
        records = x.new_empty(
            _autograd.records_shape(x.shape, steps[:1], None), dtype=torch.float32
        )
        steps = [nf.save_stats(steps[0], records), *steps[1:]]
    steps = _in_slots(steps, slots)

    def forward(slots: list[Any]) -> None:
        slots[1] = launch("chain", steps, _native.run, x, steps, None, allocate, dtype, slots)

    tape = _autograd.Tape(0, steps, 1, volatile=(0,) if overwrites else ())
    Recording(tape, slots).record(slots, forward)
    result: Tensor = slots[1]
    return result


def _dispatch(x: Tensor, steps: list[Step], dtype: torch.dtype | None, trains: bool) -> Tensor:
    """Through the operator, which updates copies of the running statistics and the like."""
    tensors = [x]
    steps = _in_slots(steps, tensors)
    results: list[dict[str, Any]] = [
        {"dtype": dtype_name(dtype or x.dtype), "order": list(x.dim_order())}
    ]

    def add_result(**result: Any) -> tuple[int]:
        results.append(result)
        return (len(tensors) + len(results) - 1,)

    def redirect(name: str, position: int, slot: tuple[int]) -> tuple[int]:
        return add_result(copy=slot[0]) if _autograd.is_updated(name, position) else slot

    steps = [with_arrays(step, redirect) for step in steps]
    for index, step in enumerate(steps):
        if trains and _autograd.keeps_records(step):
            steps[index] = nf.save_stats(step, add_result(dtype="float32", order=[]))
    made = _operator.chain(_operator.encode(steps, results), tensors)
    for result, tensor in zip(results, made, strict=True):
        if "copy" in result:
            tensors[result["copy"]].detach().copy_(tensor)
    return made[0]


def run(
    input: Tensor, steps: list[Step], out: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """As normfuse.run, for steps without a store."""
    if not isinstance(input, Tensor):
        raise TypeError(f"input is a {type(input).__name__}, not a tensor")
    if input.dtype not in DTYPES:  # PyTorch has rules of its own for the others
        dtype_name(input.dtype, FLOATING_DTYPES)
    if out is not None and out.dtype not in DTYPES and out.dtype != dtype:
        dtype_name(out.dtype, FLOATING_DTYPES)
    trains = torch.is_grad_enabled() and _needs_gradient(input, steps)
    is_observed = _private.is_observed() or input.is_meta
    if not trains and not is_observed:
        if out is not None and out.numel() == 0:  # as in PyTorch, an empty `out` takes the shape
            out.resize_(_native.output_shape(input.shape, steps, None))
        result: Tensor = launch(
            "chain", steps, _native.run, input, steps, out, allocate, dtype, None
        )
        return result

    if _private.is_transformed():
        raise UnsupportedError(why_unseen())
    if trains and out is not None and out is not input:
        raise UnsupportedError("autograd can't follow out=, and a tensor requires a gradient")
    if is_observed:
        x = input.clone() if out is input else input  # an exported graph may be trained later
        result = _dispatch(x, steps, dtype if out is None else out.dtype, trains)
    else:
        result = _record(input, steps, dtype, out is input)
    if out is None:
        return result
    if out is not input and out.numel() == 0:
        out.resize_(result.shape)
    return out.copy_(result)
