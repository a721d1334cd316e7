"""Runs steps that hold tensors as PyTorch runs an operator, so that autograd and tracers follow.

Where nothing needs to see the operator, the call skips PyTorch's dispatcher.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import normfuse as nf
from normfuse import Step, UnsupportedError, _native
from normfuse._arrays import FLOATING_DTYPES, dtype_name
from normfuse._steps import with_arrays
from normfuse.torch import _affine, _anchors, _autograd, _operator, _private
from normfuse.torch._recording import Recording, copy_back
from normfuse.torch._tensors import DTYPES, allocate, label, launch, layout, why_unseen

# The calls with gradients that have been made, by their steps and the kind of their tensors.
_MAX_PREPARED = 512
prepared: dict[object, Callable[..., Sequence[Tensor]]] = {}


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


def _check_numbers(numbers: Sequence[Any]) -> None:
    for number in numbers:
        if getattr(number, "requires_grad", False):
            raise TypeError("a tensor that requires a gradient stands for a number")


def _in_slots(steps: Sequence[Step], slots: list[Any]) -> list[Step]:
    """The steps with slots for their tensors, which it appends."""

    def to_slot(name: str, position: int, operand: Any) -> tuple[int]:
        if not isinstance(operand, Tensor):
            raise TypeError(f"{name} is given a {type(operand).__name__}, not a tensor")
        slots.append(operand)
        return (len(slots) - 1,)

    for step in steps:
        _check_numbers(step._spec[2])
    return [with_arrays(step, to_slot) for step in steps]


def _describe(spec: tuple[Any, ...], tensors: list[Any]) -> tuple[Any, ...]:
    """A step without its tensors, which it appends in the order of `_in_slots`."""
    name, operands, numbers, axes, inner = spec
    _check_numbers(numbers)
    tensors += [operand for operand in operands if operand is not None]
    absent = tuple([operand is None for operand in operands])
    return name, absent, array("d", numbers).tobytes(), axes, inner and _describe(inner, tensors)


def _has_fixed_numbers(spec: tuple[Any, ...] | None) -> bool:
    """A tensor may stand for a number, and change."""
    if spec is None:
        return True
    return all(isinstance(n, int | float) for n in spec[2]) and _has_fixed_numbers(spec[4])


def _record(x: Tensor, steps: list[Step], dtype: torch.dtype | None, overwrites: bool) -> Tensor:
    slots: list[Any] = [x]
    described = [_describe(step._spec, slots) for step in steps]
    kind = _native.kind_of(tuple(slots))
    key = (kind, dtype, overwrites, *described)
    if function := prepared.get(key):
        return function(*slots)[0]

    slots = [x]
    shape = _autograd.keeps_records(steps[0]) and _autograd.records_shape(x.shape, steps[:1], None)
    steps, count = _in_slots(steps, slots), len(slots)
    if shape:
        steps[0] = nf.save_stats(steps[0], (count,))
        slots.append(x.new_empty(shape, dtype=torch.float32))
    y = len(slots)
    slots.append(None)

    def forward(slots: list[Any]) -> None:
        slots[y] = launch("chain", steps, _native.run, x, steps, None, allocate, dtype, slots)

    tape = _autograd.Tape(0, steps, y, volatile=(0,) if overwrites else ())
    tape.needs_anchor = _anchors.reads_result(steps[-1], overwrites)
    recording = Recording(tape, slots)
    recording.record(slots, forward)
    if kind and not recording.copied and all(_has_fixed_numbers(step._spec) for step in steps):
        fresh = [layout(slot, *_affine.layout_of(slots[slot])) for slot in range(count, y + 1)]
        inputs = [(slot, slot) for slot in range(count)]
        call = (label("chain", steps), (0,), steps, (y,), None, [None] * len(slots), inputs)
        if len(prepared) >= _MAX_PREPARED:
            prepared.clear()
        again = _native.Prepared(*call, fresh, [], recording.results)
        prepared[key] = recording.function(again.run, [y])
    result: Tensor = slots[y]
    return result


def _dispatch(x: Tensor, steps: list[Step], dtype: torch.dtype | None, trains: bool) -> Tensor:
    """Through the operator, which updates copies of the running statistics and the like."""
    tensors = [x]
    steps = _in_slots(steps, tensors)
    results: list[dict[str, Any]] = [{"dtype": dtype_name(dtype or x.dtype)}]

    def add_result(**result: Any) -> tuple[int]:
        results.append(result)
        return (len(tensors) + len(results) - 1,)

    def redirect(name: str, position: int, slot: tuple[int]) -> tuple[int]:
        return add_result(copy=slot[0]) if _autograd.is_updated(name, position) else slot

    steps = [with_arrays(step, redirect) for step in steps]
    for index, step in enumerate(steps):
        if trains and _autograd.keeps_records(step):
            steps[index] = nf.save_stats(step, add_result(dtype="float32"))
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
    return copy_back(out, result)
