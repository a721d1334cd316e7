"""A chain's call as a node of autograd's graph."""

import weakref
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from normfuse._native import kind_of
from normfuse.torch import _affine, _anchors, _private
from normfuse.torch._autograd import Tape
from normfuse.torch._private import saved_tensor_hooks

# Kinds of dy, each with a prepared backward.
_MAX_BACKWARDS = 16


def _picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Unlike itemgetter, it gives a sequence for one index or none too."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


class Recording:
    """What is the same for all calls of a tape on inputs of one kind. It holds none of them.

    `dtypes` are those of the outputs before the last.
    """

    def __init__(self, tape: Tape, slots: list[Any], dtypes: Sequence[torch.dtype] = ()) -> None:
        self.tape, self.dtypes = tape, dtypes
        unread = tape.find_unread(slots)
        self.copied = tape.find_volatile(slots, unread)
        self.forgotten = {slot: _affine.layout_of(slots[slot]) for slot in unread}
        self.outputs = [output.slot for output in tape.outputs]
        self.output_count = len(self.outputs)
        self.saved = [slot for slot in tape.kept if slot not in unread]
        self.results = (*self.outputs, *self.saved)
        pairs = zip(tape.sources, tape.inputs, strict=True)
        needed = {source for source, slot in pairs if slots[slot].requires_grad}
        self.constants = [i for i, output in enumerate(tape.outputs) if not needed & output.sources]
        self.has_anchor = tape.needs_anchor and self.output_count - 1 not in self.constants
        self.blank: Tensor | None = None  # for the anchor
        self.joined: dict[Recording, Any] = {}  # with each that has come before it
        self.backwards: dict[bytes | None, Callable[..., tuple[Tensor | None, ...]]] = {}

    def record(self, slots: list[Any], forward: Callable[[list[Any]], None]) -> None:
        """Calls forward(slots), which fills in the outputs, and gives those their history."""

        def launch() -> tuple[Tensor, ...]:
            forward(slots)
            return tuple(slots[slot] for slot in self.results)

        originals = {slot: slots[slot] for slot in self.copied}
        for slot, tensor in originals.items():
            slots[slot] = tensor.clone()
        apply = _apply_with_anchor if self.has_anchor else _apply
        results = apply((self, launch, ()), *(slots[slot] for slot in self.tape.inputs))
        for slot, tensor in (*zip(self.outputs, results, strict=True), *originals.items()):
            slots[slot] = tensor

    def function(
        self, launch: Callable[..., Any], outputs: Sequence[int]
    ) -> Callable[..., Sequence[Tensor]]:
        """The same more quickly, but for the copies: from the first slots to `outputs`.

        `launch` takes those slots too, and gives `results`.
        """
        pick_inputs = _picker(self.tape.inputs)
        pick_outputs = _picker([self.outputs.index(slot) for slot in outputs])
        apply = _apply_with_anchor if self.has_anchor else _apply

        def run(*inputs: Any) -> Sequence[Tensor]:
            return pick_outputs(apply((self, launch, inputs), *pick_inputs(inputs)))

        return run

    def kept(self, tensors: Sequence[Tensor]) -> list[Tensor | _affine.Layout]:
        """What the tape keeps, from a node's saved tensors."""
        saved = iter(tensors[len(tensors) - len(self.saved) :])
        return [self.forgotten.get(slot) or next(saved) for slot in self.tape.kept]

    def backward(
        self,
        tensors: Sequence[Tensor],
        needed: Sequence[bool],
        given: tuple[Tensor | None, ...],
        anchor: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        """None, and the inputs' gradients. A new kind of dy gets a prepared backward if it can."""
        kind = kind_of(given)
        if run := self.backwards.get(kind):
            return run(*tensors, *given)
        kept = self.kept(tensors)
        is_usual = kind is not None and not (
            torch.is_grad_enabled() or _private.has_function_mode()
        )
        if is_usual and (run := self.tape.prepare(kept, self.dtypes, given, needed)):
            if len(self.backwards) < _MAX_BACKWARDS:
                self.backwards[kind] = run
            return run(*tensors, *given)
        return (None, *self.tape.gradients(kept, self.dtypes, given, needed, anchor))


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Recording, Any, Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        """launch(*arguments) gives the recording's outputs, and then what it saves."""
        recording, launch, arguments = call
        made: tuple[Tensor, ...] = launch(*arguments)
        count = recording.output_count
        ctx.recording, ctx.instead = recording, None  # see _late_backward.py
        ctx.set_materialize_grads(False)
        if saved_tensor_hooks(True):
            ctx.save_for_backward(recording.tape.mark, *made[count:])
        else:
            ctx.save_for_backward(*made[count:])
        if recording.constants:
            ctx.mark_non_differentiable(*(made[index] for index in recording.constants))
        return made[:count]

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        recording: Recording = ctx.recording
        if ctx.instead and (found := ctx.instead(ctx, given)):
            return tuple(found)
        if run := recording.backwards.get(kind_of(given)):
            return run(*ctx.saved_tensors, *given)
        saved, anchor = ctx.saved_tensors, None
        if recording.has_anchor and torch.is_grad_enabled():
            anchor = ctx.find_anchor() if hasattr(ctx, "find_anchor") else None
            anchor = saved[-1 - len(recording.saved)] if anchor is None else anchor
        return recording.backward(saved, ctx.needs_input_grad[1:], given, anchor)


_apply: Callable[..., tuple[Tensor, ...]] = _private.without_wrappers(_Chain)
_private.never_compile(_Chain.backward.__code__)


def _apply_with_anchor(call: tuple[Recording, Any, Any], *inputs: Tensor) -> tuple[Tensor, ...]:
    recording, launch, arguments = call
    last, y = recording.output_count - 1, None

    def launch_for_anchor() -> tuple[Tensor, ...]:
        nonlocal y
        made = launch(*arguments)
        y = made[last]
        if recording.blank is None:
            recording.blank = _anchors.blank_like(y)
        anchor = recording.blank.data
        return (*made[:last], anchor, anchor, *made[last + 1 :])  # to return, and to save

    outputs = _apply((recording, launch_for_anchor, ()), *inputs)
    outputs[last].data = y  # type: ignore[assignment]
    return outputs


def anchored_node(result: Tensor) -> Any:
    """The node that has made the result, if that is the y for which it keeps an anchor."""
    recording = getattr(node := result.grad_fn, "recording", None)
    if recording is None or not recording.has_anchor:
        return None
    return node if result.output_nr == recording.output_count - 1 else None


def copy_back(target: Tensor, result: Tensor) -> Tensor:
    """For an operation in place. A second derivative then reads the target as its result."""
    target.copy_(result)
    if (node := anchored_node(result)) is not None:
        find, version = weakref.ref(target), _private.version_of(target)

        def find_anchor() -> Tensor | None:
            found = find()
            return found if found is not None and _private.version_of(found) == version else None

        node.find_anchor = find_anchor
    return target
