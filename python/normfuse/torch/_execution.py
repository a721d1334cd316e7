"""A chain's plan as a function of its inputs. What is the same at each call is worked out here.

Each function gives the chain's outputs, or raises the library's refusal and has written nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from normfuse import UnsupportedError, _native
from normfuse.torch._autograd import Tape
from normfuse.torch._late_backward import Late
from normfuse.torch._plan import Plan
from normfuse.torch._recording import Recording, copy_back
from normfuse.torch._schedule import Value
from normfuse.torch._tensors import label, layout
from normfuse.torch._training import TrainingPlan

_READS_WRITTEN = "it reads a tensor that it has changed in place"

_Function = Callable[..., Sequence[Any]]


def _launcher(
    plan: Plan, slots: list[Any], given: Sequence[int], results: Sequence[int]
) -> _Function:
    """A function of the values for the slots `given`. `slots` has what is constant."""
    steps, fresh = plan.steps, [layout(*value) for value in plan.fresh]
    inputs = [(slot, position) for position, slot in enumerate(given)]
    run = _native.Prepared(
        label("chain", steps), plan.x, steps, plan.y, None, slots, inputs, fresh, [], tuple(results)
    ).run
    hazards = list(dict.fromkeys(plan.hazards))

    def checked(*values: Any) -> Sequence[Any]:
        # The library would read what was there before the call, and PyTorch what was written.
        for written, read in hazards:
            if values[written].data_ptr() == values[read].data_ptr():
                raise UnsupportedError(_READS_WRITTEN)
        return run(*values)

    return checked if hazards else run


def _outputs(items: Sequence[Any], slots: Sequence[Any]) -> list[Any]:
    return [slots[item.slot] if type(item) is Value else item for item in items]


def inference(plan: Plan, input_count: int) -> _Function:
    if plan.y is None:
        return lambda *inputs: _outputs(plan.outputs, inputs)
    slots, results = [None] * (input_count + len(plan.blanks)), []
    for item in plan.outputs:
        results.append(item.slot if type(item) is Value else len(slots))
        slots += [] if type(item) is Value else [item]
    given = [*range(input_count), *(cast.slot for _, cast in plan.casts)]
    run, casts = _launcher(plan, slots, given, results), plan.casts

    def with_casts(*inputs: Any) -> Sequence[Any]:
        return run(*inputs, *[inputs[source].to(cast.dtype) for source, cast in casts])

    return with_casts if casts else run


def _shares_memory(inputs: Sequence[Any], written: set[int]) -> bool:
    """The library can't see such an overlap any more, so it would not refuse it."""
    return any(
        slot != target
        and isinstance(other, torch.Tensor)
        and other.untyped_storage() is inputs[target].untyped_storage()
        for target in written
        for slot, other in enumerate(inputs)
    )


def _slots_of(plan: TrainingPlan, inputs: Sequence[Any]) -> list[Any]:
    slots: list[Any] = [*inputs, *plan.plan.blanks]
    for source, cast in plan.casts:
        slots[cast.slot] = slots[source].to(cast.dtype)
    return slots


def _any_training(plan: TrainingPlan, recording: Recording, count: int) -> _Function:
    launch = _launcher(plan.plan, [None] * count, range(count), range(count))

    def forward(slots: list[Any]) -> None:
        slots[:] = launch(*slots)

    def run(*inputs: Any) -> Sequence[Any]:
        if plan.seen and _shares_memory(inputs, plan.seen):
            raise UnsupportedError(_READS_WRITTEN)
        slots = _slots_of(plan, inputs)
        recording.record(slots, forward)
        for old, new in plan.moves.items():
            slots[old] = copy_back(slots[old], slots[new]) if old in plan.seen else slots[new]
        return _outputs(plan.outputs, slots)

    return run


def _recording(plan: TrainingPlan, tape: Tape, slots: list[Any]) -> Recording:
    dtypes = {value.slot: value.dtype for value in (*plan.plan.fresh, plan.plan.x) if value}
    return Recording(tape, slots, [dtypes[output.slot] for output in tape.outputs])


def late_backward(plan: TrainingPlan, values: Sequence[Any], slot: int) -> Late | None:
    """A backward that also adds a given gradient to that of an input, if the plan can have one."""
    tape = plan.tape
    if tape is None or plan.casts or plan.moves:
        return None
    if tape.is_convolution or tape.transposes or tape.wholes:
        return None
    is_x = tape.x == tape.inputs[0] == slot and tape.sources.count(slot) == 1
    if not is_x or tape.outputs[0].slot == slot or not values[slot].requires_grad:
        return None
    assert plan.plan.x is not None
    return Late(tape, _recording(plan, tape.passing_on(plan.plan.x), _slots_of(plan, values)))


def training(plan: TrainingPlan, values: Sequence[Any]) -> _Function:
    """For inputs of the same kind as `values`."""
    if plan.tape is None:
        return lambda *inputs: _outputs(plan.outputs, inputs)
    slots = _slots_of(plan, values)
    recording = _recording(plan, plan.tape, slots)
    outputs = [plan.moves.get(v.slot, v.slot) if type(v) is Value else -1 for v in plan.outputs]
    if plan.seen or not set(outputs) <= set(recording.outputs):
        return _any_training(plan, recording, len(slots))

    is_direct, copied = not (plan.casts or recording.copied), recording.copied
    given = range(len(values if is_direct else slots))
    launch = _launcher(plan.plan, [None] * len(slots), given, recording.results)
    run = recording.function(launch, outputs)

    def with_copies(*inputs: Any) -> Sequence[Any]:
        slots = _slots_of(plan, inputs)
        for slot in copied:
            slots[slot] = slots[slot].clone()
        return run(*slots)

    return run if is_direct else with_copies
