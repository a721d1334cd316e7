"""One backward pass for two parts of a chain, which were cut at a value that the caller gets.

That value's gradient then never goes through memory, nor is the value itself read.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

import normfuse as nf
from normfuse._native import kind_of
from normfuse._steps import arrays_of, name_of, with_arrays
from normfuse.torch import _private
from normfuse.torch._autograd import Tape
from normfuse.torch._recording import Recording

# Half of a chain's, which leaves room for the steps that the library expands.
_MAX_STEPS = 32
# A first part has a new recording for each value of a scalar that it is given.
_MAX_JOINED = 16

Gradients = Sequence[Tensor | None]


class Joined:
    """`first` must be pointwise: a statistic there would make the library pass on its result."""

    def __init__(self, first: Recording, second: Recording) -> None:
        before, after = first.tape, second.tape
        self.first, self.second = first, second
        shift = 1 + max(*before.kept, before.outputs[-1].slot)
        moved = [with_arrays(s, lambda name, i, slot: (slot[0] + shift,)) for s in after.steps]
        self.tape = Tape(
            before.x,
            [*before.steps, nf.store((before.outputs[-1].slot,)), *moved],
            after.outputs[-1].slot + shift,
            unread=(),
            addends=[slot + shift for slot in after.addends],
        )
        slots = [*before.kept, *(slot + shift for slot in after.kept)]
        self.places = {slot: place for place, slot in enumerate(slots)}  # among what the two keep
        self.others = [slot + shift for slot in after.inputs[1:]]
        self.runs: dict[bytes, Callable[..., Gradients]] = {}

    @staticmethod
    def of(first: Recording, second: Recording) -> "Joined | None":
        joined: Joined | None = second.joined.get(first)
        if first not in second.joined:
            before, after = first.tape, second.tape
            can = before.is_pointwise and first.output_count == 1
            can &= not first.forgotten or after.x in second.forgotten  # or it needs the value
            can &= "linear" not in map(name_of, after.steps)
            can &= len(before.steps) + len(after.steps) < _MAX_STEPS
            can &= all(slot[0] != after.x for step in after.steps for _, slot in arrays_of(step))
            if len(second.joined) >= _MAX_JOINED:
                second.joined.clear()
            joined = second.joined[first] = Joined(first, second) if can else None
        return joined

    def backward(
        self, node: Any, saved: Sequence[Tensor], needed: Sequence[bool], given: Gradients
    ) -> tuple[Gradients, Gradients] | None:
        """The gradients of each part's inputs, if the library can give them.

        `node` is the first part's, and `saved` and `needed` are the second's. `given` begins with
        the caller's share of the value's gradient.
        """
        kind, first, second, tape = kind_of(tuple(given)), self.first, self.second, self.tape
        if kind is None or _private.has_function_mode() or all(dy is None for dy in given[1:]):
            return None
        items = [*first.kept(node.saved_tensors), *second.kept(saved)]
        kept, others = [items[self.places[slot]] for slot in tape.kept], self.others
        if kind not in self.runs:
            flags = [*node.needs_input_grad[1:], *needed[1:]]
            wanted = dict(zip([*first.tape.inputs, *others], flags, strict=True))
            dtypes = [*first.dtypes, *second.dtypes]
            run = tape.prepare(kept, dtypes, given, [wanted[slot] for slot in tape.inputs])
            if run is None:
                return None
            self.runs[kind] = run
        results = self.runs[kind](*(item for item in kept if isinstance(item, Tensor)), *given)
        found = dict(zip(tape.inputs, results[1:], strict=True))
        return [found[slot] for slot in first.tape.inputs], [None, *(found[s] for s in others)]
