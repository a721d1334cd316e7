"""Carries out a chain's plan at each call."""

from collections.abc import Sequence
from typing import Any

import torch

from normfuse import Error, InvalidArgumentError, UnsupportedError, _native
from normfuse.torch._plan import Plan
from normfuse.torch._schedule import Value
from normfuse.torch._tensors import launch
from normfuse.torch._training import TrainingPlan

READS_WRITTEN = "it reads a tensor that it has changed in place"


class Inference:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def execute(self, slots: list[Any]) -> None:
        """Fills in the slots after the inputs."""
        plan = self.plan
        # The library would read what was there before the call, and PyTorch what was written.
        for written, read in plan.hazards:
            if slots[written].data_ptr() == slots[read].data_ptr():
                raise UnsupportedError(READS_WRITTEN)
        for slot, model in plan.likes:
            slots[slot] = torch.empty_like(slots[model])
        for slot, shape, strides, dtype, device in plan.fresh:
            slots[slot] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        for source, cast in plan.casts:
            slots[cast.slot] = slots[source].to(cast.dtype)
        if plan.y is not None:
            y, steps = slots[plan.y.slot], plan.steps
            launch("chain", steps, _native.run, plan.x, steps, y, None, None, slots)

    def run(self, *inputs: Any) -> list[Any] | Error:
        slots: list[Any] = [*inputs, *self.plan.blanks]
        try:
            self.execute(slots)
        except (InvalidArgumentError, UnsupportedError) as error:
            return error
        return [slots[item.slot] if type(item) is Value else item for item in self.plan.outputs]


class Training:
    def __init__(self, plan: TrainingPlan) -> None:
        self.plan = plan
        self.execute = Inference(plan.plan).execute

    def _shares_written_memory(self, inputs: Sequence[Any]) -> bool:
        """The library can't see such an overlap any more, so it would not refuse it."""
        return any(
            slot != written
            and isinstance(other, torch.Tensor)
            and other.untyped_storage() is inputs[written].untyped_storage()
            for written in self.plan.seen
            for slot, other in enumerate(inputs)
        )

    def run(self, *inputs: Any) -> list[Any] | Error:
        plan = self.plan
        if plan.seen and self._shares_written_memory(inputs):
            return UnsupportedError(READS_WRITTEN)
        slots: list[Any] = [*inputs, *plan.plan.blanks]
        for source, cast in plan.casts:
            slots[cast.slot] = slots[source].to(cast.dtype)
        try:
            if plan.tape is not None:
                plan.tape.record(slots, self.execute)
        except (InvalidArgumentError, UnsupportedError) as error:
            return error
        for old, new in plan.moves.items():
            slots[old] = slots[old].copy_(slots[new]) if old in plan.seen else slots[new]
        return [slots[item.slot] if type(item) is Value else item for item in plan.outputs]
