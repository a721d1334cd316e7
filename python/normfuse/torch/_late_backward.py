"""Spares autograd a pass where a chain is cut at a value that the caller gets too.

The part after the cut gives one share of that value's gradient, and the caller's code another.
Autograd would add the two. Instead the value reaches the part through a *join*, and the part's
other inputs through a *gate*. Both are identities, so the graph has the paths that PyTorch's has.

If nothing looks at the value's own gradient, the part's node defers its backward. The join runs
next, has the caller's share, and adds it in the same pass. The gate then hands on the other
gradients. If the part before the cut is ours and pointwise, that pass takes in its steps too.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.torch import _private
from normfuse.torch._autograd import Tape, needs_pytorch
from normfuse.torch._joined_backward import Gradients, Joined
from normfuse.torch._recording import Recording, anchored_node


class Late(NamedTuple):
    tape: Tape  # the part's own
    recording: Recording  # the same with x as a first output


def _sum(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def _take_joined(node: Any, given: Gradients) -> Gradients | None:
    found: Gradients | None = node.waiting.pop(_private.backward_id(), None)
    return found


class _Deferred:
    """A part's backward, which whoever needs it first runs."""

    def __init__(self, node: Any, adding: Recording, given: tuple[Tensor | None, ...]) -> None:
        self.plain, self.adding, self.needed = node.recording, adding, node.needs_input_grad[1:]
        # With its history, x would keep the join alive, and the join this, if backward fails.
        self.saved, self.given = tuple(map(Tensor.detach, node.saved_tensors)), given
        self.found: list[Tensor | None] = []
        self.lock = threading.Lock()

    def _run_with(self, first: Any, dx: Tensor | None) -> bool:
        """Whether it could run together with the node that has made x, which then has no work."""
        is_ready = getattr(first, "instead", None) is _take_joined and _private.will_run(first)
        joined = is_ready and Joined.of(first.recording, self.plain)
        found = joined and joined.backward(first, self.saved, self.needed, (dx, *self.given))
        if not found:
            return False
        first.waiting[_private.backward_id()] = (None, *found[0])
        self.found = [*found[1]]
        return True

    def _run(self, dx: Tensor | None, first: Any = None) -> bool:
        """Whether this call has run it."""
        with self.lock:
            if self.found:
                return False
            if not self._run_with(first, dx):
                recording = self.plain if dx is None else self.adding
                given = self.given if dx is None else (dx, *self.given)
                self.found = [*recording.backward(self.saved, self.needed, given)[1:]]
            self.saved = self.given = ()
            return True

    def of_x(self, dx: Tensor | None, first: Any) -> Tensor | None:
        has_added = self._run(dx, first)
        own, self.found[0] = self.found[0], None
        return own if has_added else _sum(dx, own)

    def of_others(self) -> tuple[Tensor | None, ...]:
        self._run(None)
        pairs = zip(self.found[1:], self.needed[1:], strict=True)
        return tuple(gradient for gradient, is_needed in pairs if is_needed)


def _begin(ctx: Any, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    ctx.set_materialize_grads(False)
    ctx.waiting, ctx.is_hooked = {}, False
    return tuple(t.detach() for t in tensors)  # each would else be a view that can't be overwritten


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, blank: Tensor | None = None) -> Tensor:
        """With a blank for an anchor, the caller must give the result x's data."""
        if blank is None:
            return _begin(ctx, [x])[0]
        _begin(ctx, ())
        ctx.save_for_backward(anchor := blank.data)
        return anchor

    @staticmethod
    def backward(ctx: Any, dx: Tensor | None) -> tuple[Tensor | None, None]:
        deferred: _Deferred | None = ctx.waiting.pop(_private.backward_id(), None)
        return deferred.of_x(dx, ctx.next_functions[0][0]) if deferred else dx, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *others: Tensor) -> tuple[Tensor, ...]:
        return _begin(ctx, others)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        deferred: _Deferred | None = ctx.waiting.pop(_private.backward_id(), None)
        # A second derivative comes this way too, since the part has saved the gate's outputs.
        return tuple(map(_sum, given, deferred.of_others())) if deferred else given


_join, _gate = map(_private.without_wrappers, (_Join, _Gate))
_private.note_hooks(_Join, "is_hooked")
_private.never_compile(_Join.backward.__code__)
_private.never_compile(_Gate.backward.__code__)


def _saved_by(find_join: Callable[[], Any]) -> Tensor | None:
    with contextlib.suppress(AttributeError, RuntimeError):  # the join is gone, or has freed it
        anchor: Tensor = find_join().saved_tensors[0]
        return anchor
    return None


def _joined(x: Tensor) -> Tensor:
    """The caller gets this in the place of x, so the node that made x must have its anchor."""
    if (first := anchored_node(x)) is None:
        return _join(x)  # type: ignore[no-any-return]
    joined: Tensor = _join(x, first.recording.blank)
    joined.data = x
    first.find_anchor = functools.partial(_saved_by, weakref.ref(joined.grad_fn))
    return joined


def is_kept(x: Tensor) -> bool:
    """Whether the node that made x may have kept it. A second derivative would then miss a join."""
    tape = getattr(getattr(x.grad_fn, "recording", None), "tape", None)
    return tape is None or tape.outputs[-1].slot in tape.kept


class Detour:
    """One call's way through a join and a gate. `values` are then the part's inputs."""

    def __init__(self, tape: Tape, values: Sequence[Any]) -> None:
        slots = [slot for slot in tape.inputs[1:] if values[slot].requires_grad]
        others = _gate(*(values[slot] for slot in slots)) if slots else ()
        x = _joined(values[tape.x])  # the later of two nodes runs first
        new = {tape.x: x, **dict(zip(slots, others, strict=True))}
        self.values = tuple(new.get(slot, value) for slot, value in enumerate(values))
        first: Any = values[tape.x].grad_fn
        if getattr(first, "instead", False) is None and first.recording.tape.is_pointwise:
            first.instead, first.waiting = _take_joined, {}
        self.x = x
        self.leaves = [(values[slot], new[slot]) for slot in slots if values[slot].is_leaf]
        self.nodes: list[Any] = [x.grad_fn, *(other.grad_fn for other in others[:1])]

    def connect(self, late: Late, outputs: Sequence[Tensor]) -> None:
        """Lets the node that has made the outputs defer its backward, if it is the part's."""
        nodes, leaves, find_x = self.nodes, self.leaves, weakref.ref(self.x)

        def defer(part: Any, given: tuple[Tensor | None, ...]) -> Gradients | None:
            if torch.compiler.is_compiling():
                return None
            for leaf, saved in leaves:
                if saved.data_ptr() != leaf.data_ptr():  # offloading has given it other memory
                    saved.data = leaf.data
            is_seen = nodes[0].is_hooked or getattr(find_x(), "retains_grad", False)
            if is_seen or needs_pytorch(given) or _private.is_observed():
                return None
            if not (_private.asks_only_for_leaves() and _private.will_run(nodes[0])):
                return None
            deferred = _Deferred(part, late.recording, given)
            for node in filter(_private.will_run, nodes):
                node.waiting[_private.backward_id()] = deferred
            return (None,) * len(part.needs_input_grad)

        part: Any
        for part in {output.grad_fn for output in outputs}:
            if getattr(getattr(part, "recording", None), "tape", None) is late.tape:
                part.instead = defer
