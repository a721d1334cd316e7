"""A chain's gradients, for `functional` and fused models alike.

A step's tensors are slots here: tuples whose first item is an index into a list.
"""

import functools
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import normfuse as nf
from normfuse import Step, _native
from normfuse._arrays import Kept
from normfuse._backward import GIVEN, WRITE
from normfuse._steps import arrays_of, axes_of, name_of, operands_of, with_arrays, without_saving
from normfuse.torch import _affine, _anchors, _equal_gradients, _private, _probe, _reference
from normfuse.torch._spreads import Spread
from normfuse.torch._tensors import label, layout
from normfuse.torch._wholes import Whole, with_gradients_of

_KEEP_RECORDS: tuple[str, ...] = (
    "layer_norm",
    "rms_norm",
    "group_norm",
    "instance_norm",
    "batch_norm_training",
)
_KEEP_RECORDS += ("cross_entropy",)
SOFTMAXES = ("softmax", "log_softmax")  # which can keep them too
REDUCTIONS = ("amax", "amin", "logsumexp", "var", "std", "vector_norm")  # and so can these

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


def shape_after(
    shape: tuple[int, ...], steps: Sequence[Step], slots: list[Any] | None
) -> tuple[int, ...]:
    """`slots` need not have what the steps write."""
    plain = [
        with_arrays(without_saving(step), lambda name, i, s: None if name in ("max", "min") else s)
        for step in steps
        if step._spec[0] != "store"
    ]
    return _native.output_shape(shape, plain, slots)


def records_shape(
    shape: tuple[int, ...], steps: Sequence[Step], slots: list[Any] | None
) -> tuple[int, ...]:
    """Of the last step's records."""
    *before, last = steps
    if name_of(last) == "cross_entropy":
        return (*last._spec[1][0].shape, 4)
    if name_of(last) in (*SOFTMAXES, *REDUCTIONS):
        return (*shape_after(shape, [*before, nf.sum(axes_of(last))], slots), 4)
    return shape_after(shape, [*before, nf.compute_stats(last)], slots)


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


class _Cut(NamedTuple):
    """A chain up to the last output that has a gradient."""

    steps: list[Step]
    arrivals: dict[int, int]  # by the number of steps before each such output, its index
    wanted: list[int]  # the slots whose gradients the steps give
    passed: list[int]  # those whose gradient is dy


def _layout_of_gradient(value: Tensor | _affine.Layout, is_contiguous: bool) -> tuple[Any, ...]:
    """Its shape, strides, dtype and device: as `torch.empty_like` would choose them."""
    shape, strides, dtype, device = _affine.layout_of(value) if isinstance(value, Tensor) else value
    if is_contiguous or (0 in strides and not isinstance(value, Tensor)):
        strides = tuple(_probe.strides_in_order(shape))
    elif not _probe.is_in_order(shape, strides):
        strides = torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()
    return shape, strides, dtype, device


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
        self.wholes: list[Whole] = []
        self.spread: Spread | None = None
        self.whole_terms: Collection[int] = ()  # that have the shape and dtype of their sum
        self.transposes = False  # dx is contiguous, as y is, though x is not
        self.is_pointwise = False  # and its steps are the forward ones
        self.needs_anchor = False  # PyTorch's backward reads y, and the steps don't
        self._may_forget = _affine.may_be_affine(self.steps) if unread is None else bool(unread)
        self.is_convolution = any(name_of(step) == "conv_transpose2d" for step in steps)

    def add_wholes(self, wholes: Iterable[Whole]) -> None:
        """Each is an input too, which takes its pieces' gradients where the library runs."""
        self.wholes = [whole for whole in wholes if whole.slot not in self.inputs]
        self.inputs += [whole.slot for whole in self.wholes]
        self.sources += [whole.slot for whole in self.wholes]

    def passing_on(self, x: Any) -> "Tape":
        """The same with x as a first output, whose gradient backward adds to its own share."""
        steps, y = [nf.store(x), *self.steps], self.outputs[-1].slot
        return Tape(self.x, steps, y, (), self.volatile, self.unread, self.addends)

    @functools.cached_property
    def mark(self) -> Tensor:
        """An empty tensor whose shape stands for the steps.

        A checkpoint hands each node the tensors that its recomputation saved at the same places,
        and compares only their shapes. With this one first, it notices a run cut otherwise.
        """
        names = " ".join(map(name_of, self.steps))
        return torch.empty(0, zlib.crc32(names.encode()), dtype=torch.uint8, device="cpu")

    def find_unread(self, slots: list[Any]) -> Collection[int]:
        """The large inputs on whose values no gradient depends."""
        if not self._may_forget or self.unread:
            return self.unread or ()
        varying = {slot for slot in self.inputs if slots[slot].requires_grad}
        idle = varying - _affine.slots_read(self.x, self.steps, varying)
        return [slot for slot in idle if slots[slot].shape == slots[self.x].shape]

    def find_volatile(self, slots: list[Any], unread: Collection[int] = ()) -> list[int]:
        """The slots of which backward needs a copy.

        Autograd must follow the copies, for a double backward. It would refuse to keep a tensor
        from inference mode, which PyTorch's own add would not keep.
        """
        return [
            slot
            for slot in self._kept_inputs
            if slot not in unread and (slot in self.volatile or slots[slot].is_inference())
        ]

    def _cut(
        self, dtypes: Sequence[torch.dtype], given: Sequence[Tensor | None], needed: Sequence[bool]
    ) -> _Cut:
        present = [index for index, dy in enumerate(given) if dy is not None]
        reached = {slot for index in present for slot in self.outputs[index].sources}
        sources = zip(self.sources, needed, strict=True)
        wanted = dict.fromkeys(slot for slot, flag in sources if flag and slot in reached)
        last = max(present, default=0)
        steps = self.steps[: self.outputs[last].steps]
        for output, dtype in zip(self.outputs[:last], dtypes, strict=False):
            steps[output.steps] = nf.round_to(dtype)
        return _Cut(
            steps,
            {self.outputs[index].steps: index for index in present},
            [slot for slot in wanted if slot not in self.addends],
            [slot for slot in wanted if slot in self.addends],
        )

    def gradients(
        self,
        kept: Sequence[Tensor | _affine.Layout],
        dtypes: Sequence[torch.dtype],
        given: Sequence[Tensor | None],
        needed: Sequence[bool],
        anchor: Tensor | None = None,
    ) -> list[Tensor | None]:
        """The inputs' gradients, from the outputs' own. `anchor` has y's place in the graph."""
        is_ours = not (needs_pytorch(given) or _private.is_observed())
        if is_ours or self._may_forget or self.is_convolution:
            given = [dy if dy is None else readable(dy) for dy in given]
        if is_ours and (run := self.prepare(kept, dtypes, given, needed)):
            return list(run(*(item for item in kept if isinstance(item, Tensor)), *given)[1:])

        steps, places, wanted, passed = self._cut(dtypes, given, needed)
        found: dict[int, Any] = dict.fromkeys(passed, given[-1])
        if wanted:
            arrivals: dict[int, Any] = {place: given[index] for place, index in places.items()}
            slots: list[Any] = [None] * (max(self.kept) + 1)
            for slot, item in zip(self.kept, kept, strict=True):
                slots[slot] = item
            _affine.stand_in(slots, dy := arrivals[len(steps)])
            if self.is_convolution:
                found |= _convolution_gradients(steps[-1], slots, self.x, dy, wanted)
            else:
                anchor = anchor if torch.is_grad_enabled() and given[-1] is not None else None
                found = self._by_pytorch(steps, slots, arrivals, wanted, anchor) | found
        return [
            found.get(s) if flag else None for s, flag in zip(self.sources, needed, strict=True)
        ]

    def _by_pytorch(
        self,
        steps: list[Step],
        slots: list[Any],
        arrivals: dict[int, Tensor],
        wanted: Collection[int],
        anchor: Tensor | None,
    ) -> dict[int, Tensor | None]:
        """`arrivals` has each gradient by the number of steps before its value."""

        def outputs(*tensors: Any) -> list[Tensor]:
            values = _reference.evaluate(tensors[self.x], steps, tensors)
            if anchor is not None:
                values[-1] = _anchors.surrogate(steps[-1], values[-2], values[-1], anchor)
            return [values[place + (place < len(steps))].to(dy.dtype) for place, dy in items]

        items = arrivals.items()
        needed = [slot in wanted for slot in range(len(slots))]
        return dict(enumerate(differentiate(outputs, slots, list(arrivals.values()), needed)))

    def prepare(
        self,
        kept: Sequence[Tensor | _affine.Layout],
        dtypes: Sequence[torch.dtype],
        given: Sequence[Any],
        needed: Sequence[bool],
    ) -> Callable[..., tuple[Tensor | None, ...]] | None:
        """The library's backward for arguments of this kind, if it has work.

        The function's last arguments are the tensors among `kept`, and then `given`. It gives None,
        and then the inputs' gradients.
        """
        steps, arrivals, wanted, passed = self._cut(dtypes, given, needed)
        if self.is_convolution or not wanted:
            return None
        values = dict(zip(self.kept, kept, strict=True))
        slots: list[Any] = [None] * (max(self.kept) + 1)

        def new_slot() -> int:
            slots.append(None)
            return len(slots) - 1

        tensors = [slot for slot, value in values.items() if isinstance(value, Tensor)]
        arrived = [new_slot() for _ in given]
        positions = {slot: i for i, slot in enumerate(tensors + arrived, -len(tensors + arrived))}
        last = arrivals.pop(len(steps))
        for slot in values.keys() - tensors:
            # The library takes the order of its work from x, so one that lies alike is best.
            alike = (
                i for i in arrivals.values() if _affine.layout_of(given[i])[:2] == values[slot][:2]
            )
            if values[slot].shape == given[index := next(alike, last)].shape:
                positions[slot] = positions[arrived[index]]
            else:
                slots[slot] = given[last].new_zeros(()).expand(values[slot].shape)

        requests, targets, fresh = [], [], []
        for place, index in arrivals.items():  # backward reads only a target's shape and dtype
            steps[place] = nf.store(target := (new_slot(),))
            targets.append(layout(target[0], *_affine.layout_of(given[index])))
            requests.append((GIVEN, target, (arrived[index],)))
        found = dict.fromkeys(passed, arrived[-1])
        wholes = [whole for whole in self.wholes if set(whole.pieces) <= set(wanted)]
        leading = {slot: new_slot() for whole in wholes for slot in (whole.slot, *whole.pieces)}
        positions |= {slot: position for position, slot in enumerate(leading.values())}
        found |= {whole.slot: leading[whole.slot] for whole in wholes}
        requests += [(WRITE, (slot,), (leading[slot],)) for slot in wanted if slot in leading]
        spread, total = self.spread, new_slot()
        if spread and spread.position <= len(steps) and (terms := spread.slots & {*wanted}):
            # A term that changes nothing has the gradient of the sum that it is added to.
            zero = given[last].new_full((), -0.0, dtype=spread.dtype)
            slots[term := new_slot()] = zero.expand(spread.result)
            steps.insert(spread.position, nf.add((term,)))
            fresh.append(layout(total, *_layout_of_gradient(slots[term], True)))
            requests.append((WRITE, (term,), (total,)))
            found |= dict.fromkeys(terms, total)
        rest = [slot for slot in wanted if slot not in leading and slot not in found]
        layouts = {
            slot: _layout_of_gradient(values[slot], self.transposes and slot == self.x)
            for slot in rest
        }
        leaders = _equal_gradients.leaders(self.x, steps, self.whole_terms, layouts, given[last])
        for slot in rest:
            if slot not in leaders:
                found[slot] = new_slot()
                fresh.append(layout(found[slot], *layouts[slot]))
                requests.append((WRITE, (slot,), (found[slot],)))
        found |= {slot: arrived[last] if s is None else found[s] for slot, s in leaders.items()}
        none, sources = new_slot(), zip(self.sources, needed, strict=True)
        results = (none, *(found.get(slot, none) if flag else none for slot, flag in sources))
        call = (label("chain_backward", steps), (self.x,), steps, (arrived[last],), requests)
        prepared = _native.Prepared(*call, slots, [*positions.items()], fresh, targets, results)
        run = with_gradients_of(wholes, prepared.run)
        places = [place for place, slot in enumerate(results) if slot == total]
        return spread.around(run, places) if spread and places else run
