"""A chain as one node of autograd's graph, for `functional` and fused models alike.

A step's tensors are slots here: tuples whose first item is an index into a list.
"""

import functools
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import normfuse as nf
from normfuse import Step, _native
from normfuse._arrays import Kept
from normfuse._backward import GIVEN, WRITE
from normfuse._steps import arrays_of, name_of, operands_of, with_arrays
from normfuse.torch import _affine, _private, _reference
from normfuse.torch._tensors import launch

_KEEP_RECORDS: tuple[str, ...] = (
    "layer_norm",
    "rms_norm",
    "group_norm",
    "instance_norm",
    "batch_norm_training",
)
_KEEP_RECORDS += ("cross_entropy",)

# These write their array on the side, and backward may read it.
_WITH_SIDE_OUTPUT = ("max", "min", "quantize_dynamic")


def readable(gradient: Tensor) -> Tensor:
    """Some of PyTorch's derivatives give a gradient that is sparse, or lazily zero or negated."""
    if gradient.layout != torch.strided:
        return gradient.to_dense()
    return gradient.clone() if _private.is_lazily_zero(gradient) else gradient.resolve_neg()


def needs_pytorch(gradients: Sequence[Tensor | None]) -> bool:
    """Whether this backward is itself differentiated, or has a batch of gradients."""
    return (
        torch.is_grad_enabled()
        or _private.is_transformed()
        or any(dy is not None and _private.is_batched(dy) for dy in gradients)
    )


def differentiate(
    function: Callable[..., Sequence[Tensor]],
    tensors: Sequence[Any],
    gradients: Sequence[Tensor],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of the tensors through function(*tensors), by PyTorch's autograd."""
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # One tensor may come from another. Autograd stops at these views, and so counts no path
        # twice, while what it builds on them still leads back to the tensors.
        views = [
            (t.view_as(t) if t.requires_grad else t.detach().requires_grad_()) if wanted else t
            for t, wanted in zip(tensors, needed, strict=True)
        ]
        pairs = [p for p in zip(function(*views), gradients, strict=True) if p[0].requires_grad]
        results = torch.autograd.grad(
            [y for y, _ in pairs],
            [view for view, wanted in zip(views, needed, strict=True) if wanted],
            [dy for _, dy in pairs],
            create_graph=creates_graph,
            allow_unused=True,
        )
    found = iter(results)
    return [next(found) if wanted else None for wanted in needed]


def keeps_records(step: Step) -> bool:
    """Whether records would spare backward the step's statistics."""
    return step._spec[0] in _KEEP_RECORDS


def records_shape(
    shape: tuple[int, ...], steps: Sequence[Step], slots: list[Any] | None
) -> tuple[int, ...]:
    """Of the last step's records."""
    if name_of(steps[-1]) == "cross_entropy":
        return (*steps[-1]._spec[1][0].shape, 4)
    before = [
        with_arrays(step, lambda name, i, slot: None if name in ("max", "min") else slot)
        for step in steps[:-1]
        if step._spec[0] not in ("store", "save_stats")
    ]
    return _native.output_shape(shape, [*before, nf.compute_stats(steps[-1])], slots)


def is_running_statistic(name: str, position: int) -> bool:
    """Whether a step's array is one that it updates."""
    return name == "batch_norm_training" and position < 2


def is_updated(name: str, position: int) -> bool:
    """The same, or one that it fills in."""
    return name in _WITH_SIDE_OUTPUT or is_running_statistic(name, position)


def without_running_statistics(step: Step) -> Step:
    return with_arrays(step, lambda name, i, slot: None if is_running_statistic(name, i) else slot)


def _read_statistics(step: Step) -> list[int]:
    """A later call in training mode would move these, and PyTorch does not tell autograd."""
    return [slot[0] for name, slot in arrays_of(step) if name == "batch_norm"][:2]


def _convolution_gradients(
    step: Step, slots: list[Any], x_slot: int, dy: Tensor, wanted: Collection[int]
) -> dict[int, Tensor]:
    """By slot, from PyTorch's own backward. Autograd converts their dtypes."""
    numbers = (step._spec[4] or step._spec)[2]  # inside allow_tf32, or bare
    stride, padding, output_padding, dilation = (numbers[i : i + 2] for i in range(0, 8, 2))
    factors = [x_slot, *(slot[0] for _, slot in arrays_of(step))]
    x, weight, *bias = (slots[slot] for slot in factors)
    gradients = torch.ops.aten.convolution_backward(
        *((t if t.dim() == 4 else t[None]).to(weight.dtype) for t in (dy, x, weight)),
        bias[0].shape if bias else None,
        *(stride, padding, dilation, True, output_padding, numbers[8]),
        [*(slot in wanted for slot in factors), False][:3],
    )
    found: dict[int, Tensor] = {}
    for slot, gradient in zip(factors, gradients, strict=False):
        if slot in wanted:
            gradient = gradient.view(slots[slot].shape)
            found[slot] = found[slot] + gradient if slot in found else gradient
    return found


class _Output(NamedTuple):
    slot: int
    steps: int  # how many come before it
    sources: frozenset[int]  # the slots that it depends on


class Tape:
    """What backward needs of a chain. A convolution must be alone in it, but for a rounding.

    x may be the sum of the tensors in the slots `summands`, which then take its gradient and are
    not kept. The slots in `volatile` may be overwritten, so copies of them are kept. Those in
    `unread` are not kept either. The gradient of each of `addends` is dy. A step may read y.
    """

    def __init__(
        self,
        x: int,
        steps: Sequence[Step],
        y: int,
        summands: Sequence[int] = (),
        volatile: Collection[int] = (),
        unread: Collection[int] | None = None,
        addends: Sequence[int] = (),
    ) -> None:
        self.x, self.unread, self.addends = x, unread, addends
        self.steps = [without_running_statistics(step) for step in steps]
        self.volatile = {*volatile, *(slot for step in steps for slot in _read_statistics(step))}
        self.outputs: list[_Output] = []
        operands, records = {x: None}, []
        sources, held = frozenset([x]), dict[int, frozenset[int]]()
        for position, step in enumerate(self.steps):
            if name_of(step) == "keep":
                held[step._spec[2][0]] = sources
            elif name_of(step) == "load":
                sources = frozenset()
            for name, slot in operands_of(step):
                if type(slot) is Kept:
                    sources |= held[slot.number]
                elif name == "store":
                    self.outputs.append(_Output(slot[0], position, sources))
                elif name == "save_stats" or name in _WITH_SIDE_OUTPUT:
                    records.append(slot[0])
                elif slot[0] == y:
                    records += [] if y in records else [y]
                else:
                    operands[slot[0]] = None
                    sources |= {slot[0]}
        self.outputs.append(_Output(y, len(steps), sources.union(addends)))
        extra = max(len(summands) - 1, 0)
        self.inputs = [*summands, *list(operands)[1:]] if summands else list(operands)
        self.sources = [x] * extra + list(operands)  # whose gradient each input takes
        self.inputs += addends
        self.sources += addends
        self._kept_inputs = list(operands)[bool(summands) :]
        self.kept = [*operands, *records]
        self.has_partial_outputs = any(o.sources != set(self.sources) for o in self.outputs)
        self.transposes = False  # y is contiguous and x is not; then so is PyTorch's dx
        self._may_forget = _affine.may_be_affine(self.steps) if unread is None else bool(unread)
        self.is_convolution = any(name_of(step) == "conv_transpose2d" for step in steps)

    @functools.cached_property
    def mark(self) -> Tensor:
        """An empty tensor whose shape stands for the steps.

        A checkpoint hands each node the tensors that its recomputation saved at the same places,
        and compares only their shapes. With this one first, it notices a run cut otherwise.
        """
        names = " ".join(map(name_of, self.steps))
        return torch.empty(0, zlib.crc32(names.encode()), dtype=torch.uint8, device="cpu")

    def _unread(self, slots: list[Any]) -> Collection[int]:
        """The large inputs on whose values no gradient depends."""
        if not self._may_forget or self.unread:
            return self.unread or ()
        varying = {slot for slot in self.inputs if slots[slot].requires_grad}
        idle = varying - _affine.slots_read(self.x, self.steps, varying)
        return [slot for slot in idle if slots[slot].shape == slots[self.x].shape]

    def copy_volatile(self, slots: list[Any], unread: Collection[int] = ()) -> dict[int, Tensor]:
        """Puts copies in the slots that need one, and gives the originals.

        Autograd follows the copies, as a double backward needs. It would refuse to keep a tensor
        from inference mode, which PyTorch's own add would not keep.
        """
        originals = {
            slot: slots[slot]
            for slot in self._kept_inputs
            if slot not in unread and (slot in self.volatile or slots[slot].is_inference())
        }
        for slot, tensor in originals.items():
            slots[slot] = tensor.clone()
        return originals

    def record(self, slots: list[Any], forward: Callable[[list[Any]], None]) -> None:
        """Calls forward(slots), which fills in the outputs, and gives those their history."""
        unread = self._unread(slots)
        originals = self.copy_volatile(slots, unread)
        inputs = [slots[slot] for slot in self.inputs]
        results = _Chain.apply(self, slots, forward, unread, *inputs)
        for output, result in zip(self.outputs, results, strict=True):
            slots[output.slot] = result
        for slot, tensor in originals.items():
            slots[slot] = tensor

    def gradients(
        self,
        kept: Sequence[Tensor | _affine.Layout],
        dtypes: Sequence[torch.dtype],
        given: Sequence[Tensor | None],
        needed: Sequence[bool],
    ) -> list[Tensor | None]:
        """The inputs' gradients. The chain is cut after the last output that has one of its own."""
        count = len(given)
        while count and given[count - 1] is None:
            count -= 1
        pairs = zip(self.outputs, given, strict=True)
        reached = {slot for output, dy in pairs if dy is not None for slot in output.sources}
        wanted = dict.fromkeys(
            s for s, flag in zip(self.sources, needed, strict=True) if flag and s in reached
        )
        passed = {slot: given[-1] for slot in self.addends if wanted.pop(slot, 0) is None}
        if not wanted:
            return [passed.get(slot) for slot in self.sources]
        slots: list[Any] = [None] * (max(self.kept) + 1)
        for slot, tensor in zip(self.kept, kept, strict=True):
            slots[slot] = tensor
        steps = self.steps[: self.outputs[count - 1].steps]
        for output, dtype in zip(self.outputs[: count - 1], dtypes, strict=False):
            steps[output.steps] = nf.round_to(dtype)
        arrivals = {
            output.steps: gradient
            for output, gradient in zip(self.outputs, given, strict=True)
            if gradient is not None
        }
        forgotten = {}
        if self._may_forget:
            arrivals[len(steps)] = readable(arrivals[len(steps)])
            forgotten = _affine.stand_in(slots, arrivals[len(steps)])
        found: dict[int, Any]
        if self.is_convolution:
            dy = readable(arrivals[len(steps)])
            found = _convolution_gradients(steps[-1], slots, self.x, dy, wanted)
        elif needs_pytorch(given) or _private.is_observed():
            found = self._by_pytorch(steps, slots, arrivals, wanted)
        else:
            found = self._by_kernels(steps, slots, arrivals, wanted, forgotten)
        found |= passed
        return [
            found.get(s) if flag else None for s, flag in zip(self.sources, needed, strict=True)
        ]

    def _by_pytorch(
        self,
        steps: list[Step],
        slots: list[Any],
        arrivals: dict[int, Tensor],
        wanted: Collection[int],
    ) -> dict[int, Tensor | None]:
        """`arrivals` has each gradient by the number of steps before its value."""

        def outputs(*tensors: Any) -> list[Tensor]:
            values = _reference.evaluate(tensors[self.x], steps, tensors)
            return [values[place + (place < len(steps))].to(dy.dtype) for place, dy in items]

        items = arrivals.items()
        needed = [slot in wanted for slot in range(len(slots))]
        return dict(enumerate(differentiate(outputs, slots, list(arrivals.values()), needed)))

    def _by_kernels(
        self,
        steps: list[Step],
        slots: list[Any],
        arrivals: dict[int, Tensor],
        wanted: Collection[int],
        forgotten: dict[int, _affine.Layout],
    ) -> dict[int, Tensor]:
        dy, requests = readable(arrivals.pop(len(steps))), []
        for place, gradient in arrivals.items():  # backward reads only a target's shape and dtype
            gradient = readable(gradient)
            steps[place] = nf.store(target := (len(slots),))
            slots.append(gradient.new_empty_strided(gradient.shape, (0,) * gradient.dim()))
            requests.append((GIVEN, target, gradient))
        layouts = {self.x: torch.contiguous_format} if self.transposes else {}
        made = {
            s: forgotten[s].allocate(s in layouts)
            if s in forgotten
            else torch.empty_like(slots[s], memory_format=layouts.get(s))
            for s in wanted
        }
        requests += [(WRITE, (slot,), gradient) for slot, gradient in made.items()]
        launch("chain_backward", steps, _native.backward, (self.x,), steps, dy, requests, slots)
        return made


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tape: Tape,
        slots: list[Any],
        forward: Callable[[list[Any]], None],
        unread: Collection[int],
        *inputs: Any,
    ) -> tuple[Tensor, ...]:
        forward(slots)
        marks = [tape.mark] if _private.saved_tensor_hooks(True) else []
        outputs = tuple(slots[output.slot] for output in tape.outputs)
        ctx.forgotten = {s: _affine.layout_of(slots[s]) for s in unread}
        ctx.save_for_backward(*marks, *(slots[s] for s in tape.kept if s not in unread))
        ctx.marks = len(marks)
        ctx.tape, ctx.dtypes = tape, [y.dtype for y in outputs]
        ctx.set_materialize_grads(False)
        if tape.has_partial_outputs:
            needed = {s for s, t in zip(tape.sources, inputs, strict=True) if t.requires_grad}
            ctx.mark_non_differentiable(
                *(slots[output.slot] for output in tape.outputs if not needed & output.sources)
            )
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        needed, kept = ctx.needs_input_grad[4:], ctx.saved_tensors[ctx.marks :]
        if ctx.forgotten:
            saved = iter(kept)
            kept = [ctx.forgotten.get(slot) or next(saved) for slot in ctx.tape.kept]
        return (None, None, None, None, *ctx.tape.gradients(kept, ctx.dtypes, given, needed))
