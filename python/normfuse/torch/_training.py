"""The plan of a chain that needs gradients, and what it keeps for backward."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

import normfuse as nf
from normfuse import Step, UnsupportedError
from normfuse._arrays import dense_strides
from normfuse._steps import arrays_of, axes_of, name_of, with_arrays
from normfuse.torch import (
    _aliases,
    _anchors,
    _autograd,
    _linearized,
    _probe,
    _small_functions,
    _spreads,
)
from normfuse.torch._affine import layout_of
from normfuse.torch._keeping import gradient_role, is_kept_by_pytorch, may_be_kept, may_change
from normfuse.torch._lowering import PRODUCTS, NoSingleChain
from normfuse.torch._operations import Operation
from normfuse.torch._parts import ALL_NORMS, converts, is_pointwise, last_computed
from normfuse.torch._plan import Plan, Refusal, make_plan
from normfuse.torch._records import Records
from normfuse.torch._schedule import Value
from normfuse.torch._wholes import Whole

_STEP_NAMES = {"norm": "vector_norm", "linalg_norm": "vector_norm"}  # of operations


def _check_derivatives(operations: Sequence[Operation], known: dict[Node, Any]) -> None:
    for index, operation in enumerate(operations):
        limits = (operation.arguments.get(key) for key in ("min", "max"))
        if any(isinstance(n, Node) and isinstance(known.get(n), torch.Tensor) for n in limits):
            reason = "at a limit that is a tensor, its gradient would not be PyTorch's"
            raise Refusal(index, UnsupportedError(reason))
        keys = ("weight",) if operation.name == "cross_entropy" else ("cos", "sin")
        constants = (known.get(operation.arguments.get(key)) for key in keys)  # type: ignore[arg-type]
        if any(getattr(constant, "requires_grad", False) for constant in constants):
            raise Refusal(index, UnsupportedError("normfuse has no gradient for its table"))
        target = known.get(operation.arguments.get("target"))  # type: ignore[arg-type]
        if operation.name == "kl_div" and getattr(target, "requires_grad", False):
            reason = "at a target of 0, its gradient would not be PyTorch's"
            raise Refusal(index, UnsupportedError(reason))
        if operation.extreme_of_all:
            raise Refusal(index, NoSingleChain("of a NaN, its gradient would not be PyTorch's"))
        if operation.name == "to_8_bits":
            raise Refusal(index, UnsupportedError("a cast to 8 bits has no backward"))


def _terms_of_first_sum(operations: Sequence[Operation], known: dict[Node, Any]) -> list[Node]:
    """If the chain begins by adding two like tensors, which could then share one gradient."""
    if any("pieces" in operation.result.meta for operation in operations):
        return []  # each term's gradient has its place in another tensor's
    first = operations[0]
    terms = [n for n in first.arguments.values() if isinstance(n, Node) and first.name == "add"]
    tensors = [known[n] for n in terms if isinstance(known.get(n), torch.Tensor)]
    layouts = [(tensor.shape, tensor.stride()) for tensor in tensors]
    return terms if len(layouts) == 2 and layouts[0] == layouts[1] else []


def _first_stores_sum(plan: Plan) -> bool:
    """Whether its first steps add an input to x, and store that as the last output."""
    names = [(name_of(step), len(list(arrays_of(step)))) for step in plan.steps[:2]]
    return names == [("add", 1), ("store", 1)] and plan.steps[1]._spec[1][0] == plan.outputs[-1]


def _wholes(
    operations: Sequence[Operation],
    inputs: Sequence[Node],
    values: Sequence[Any],
    varying: set[int],
) -> Iterator[Whole]:
    """The tensors of which all pieces are inputs that need a gradient, and have no other reader."""
    nodes = {node for operation in operations for node in operation.nodes}
    for operation in operations:
        pieces, axis = operation.result.meta.get("pieces", ((), 0))
        slots = [
            inputs.index(piece)
            for piece in pieces
            if piece in inputs and nodes.issuperset(piece.users)
        ]
        if slots and len(slots) == len(pieces) and varying.issuperset(slots):
            slot = inputs.index(operation.inputs[0])
            sizes = [values[piece].shape[axis] for piece in slots]
            yield Whole(slot, slots, sizes, axis, layout_of(values[slot]))


def _transposes(x: Value, steps: Sequence[Step], y: Value, unread: Collection[int]) -> bool:
    """Whether dx should be contiguous, as y is, though x is not."""
    is_in_order = [_probe.is_in_order(value.shape, value.strides) for value in (x, y)]
    # A GPU would take a pass more for it, unless y's rows are the groups.
    has_rows = any(axes_of(step) in ((-1,), (len(x.shape) - 1,)) for step in steps)
    is_free = not x.is_cuda or has_rows or x.slot in unread
    return x.shape == y.shape and is_in_order == [False, True] and is_free


class TrainingPlan:
    """A plan that writes no input, because backward reads them, and that saves its records.

    What the model writes in place is computed into a new tensor, and copied back if anything else
    could see it. The copy is PyTorch's, so views and leaves behave as they do there.
    """

    def __init__(
        self,
        operations: Sequence[Operation],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        values: Sequence[Any],
        shared: Node | None,
        is_first: bool,
    ) -> None:
        """`shared` is an input that the part before this one makes, and the caller gets too.

        The part that `is_first` makes such a value.
        """
        self.is_first = is_first
        known = dict(zip(inputs, values, strict=True))
        _check_derivatives(operations, known)
        self.operations, self.inputs, self.input_count = operations, inputs, len(inputs)
        terms, total = _terms_of_first_sum(operations, known), operations[0].result
        self._build(make_plan(operations, inputs, outputs, values), len(outputs), values, False)
        if not terms or self.tape is None or may_change(total, total):
            return
        if shared is not None and shared in terms and may_be_kept(shared):
            return  # PyTorch keeps that term and the sum, so both terms take no more
        # Writing the sum pays with a tensor less to keep, or for a norm's backward to read.
        kept = [
            n for n in terms if inputs.index(n) in {*self.tape.kept} - {*(self.tape.unread or ())}
        ]
        has_norm = any(operation.name in ALL_NORMS for operation in operations)
        if has_norm or (len(kept) == 2 and not all(map(is_kept_by_pytorch, kept))):
            plan = make_plan(operations, inputs, [*outputs, total], values)
            if _first_stores_sum(plan):
                self._build(plan, len(outputs), values, True)

    def resized(self, sizes: Mapping[int, int]) -> "TrainingPlan | None":
        """The tape is shared. With pieces or a reduction, it depends on the very sizes."""
        tape = self.tape
        reduces = any(name_of(step) in _autograd.REDUCTIONS for step in self.plan.steps)
        has_sizes = reduces or (tape is not None and (tape.wholes or tape.spread))
        if has_sizes or (plan := self.plan.resized(sizes)) is None:
            return None
        other = copy.copy(self)
        other.plan = plan
        return other

    def _build(self, plan: Plan, output_count: int, values: Sequence[Any], keeps_sum: bool) -> None:
        self.plan = plan
        self.outputs = plan.outputs[:output_count]
        self.casts, plan.casts = plan.casts, []  # autograd must see them
        self.moves = self._redirect_writes(values)
        self._add_records(values)
        inputs, nodes = self.inputs, sorted(n for o in self.operations for n in o.nodes)
        self.seen = {slot for slot in self.moves if not _aliases.is_private(inputs[slot], nodes)}
        later = (i for i, node in enumerate(inputs) if may_change(node, nodes[-1], values[i]))
        volatile = {*self.seen, *(slot for slot in later if slot not in self.moves)}
        self.tape = self._tape(values, keeps_sum, volatile) if plan.y is not None else None

    def _tape(self, values: Sequence[Any], keeps_sum: bool, volatile: set[int]) -> _autograd.Tape:
        x, steps, y, terms = self.plan.x, self.plan.steps, self.plan.y, tuple[int, ...]()
        assert x is not None and y is not None
        varying = {slot for slot, value in enumerate(values) if gradient_role(value)[0]}
        if keeps_sum:
            other, total = (step._spec[1][0] for step in steps[:2])
            x, steps, terms = total, steps[1:], (x.slot, other.slot)
            varying |= {total.slot} if varying.intersection(terms) else set()
        steps, unread, addends = self._backward(values, x, steps, varying)
        if self.is_first and not terms and self._may_keep(unread, volatile, values):
            steps, unread, addends = self.plan.steps, frozenset(), ()
        wholes = list(_wholes(self.operations, self.inputs, values, varying))
        if not (terms or wholes) and (other := _linearized.idle_first_term(x, steps, unread)):
            steps, terms, unread = steps[1:], (x.slot, other.slot), unread - {other.slot}
        passed_on = (o.inputs[0] for o in self.operations if "is_passed_on" in o.result.meta)
        slots = (self.inputs.index(node) for node in passed_on if node in self.inputs)
        if x.slot in slots and not terms:
            steps = [nf.store(x), *steps]
        is_alone = x.slot >= self.input_count or self._is_sole_reader(self.inputs[x.slot])
        has_groups = any(map(axes_of, steps)) or not is_pointwise(self.operations)
        is_whole = steps == self.plan.steps and not wholes
        transposes = not terms and is_alone and _transposes(x, steps, y, unread)
        first = x
        # A GPU hides the repeated work, unless a statistic leaves it no registers for that.
        if (
            is_whole
            and not unread
            and is_alone
            and not transposes
            and (has_groups or not x.is_cuda)
        ):
            first, steps = _small_functions.put_first(x, steps)
        tape = _autograd.Tape(first.slot, steps, y.slot, terms, volatile, unread, addends)
        tape.add_wholes(wholes)
        if not wholes:
            tape.spread = _spreads.find(
                first, steps, lambda part: _autograd.shape_after(first.shape, part, list(values))
            )
        tape.transposes = transposes
        tape.whole_terms = self._whole_terms(first, steps, y, values)
        tape.needs_anchor = y.slot not in tape.kept and self._shows_read_result()
        tape.is_pointwise = is_whole and x.shape == y.shape and not has_groups
        return tape

    def _may_keep(self, idle: Collection[int], volatile: set[int], values: Sequence[Any]) -> bool:
        """Whether x and its idle terms take no more than the widened x that PyTorch keeps.

        With them, the next part's backward can compute y again, and one pass serves both parts.
        """
        (cast, *others), x, y = self.operations, self.plan.x, self.plan.y
        assert x is not None and y is not None
        if not idle or x.slot in idle or not volatile.isdisjoint(idle):
            return False
        node = self.inputs[x.slot]
        is_widened = cast.name == "to" and converts(cast) and node in cast.inputs
        is_widened &= not any(each.name == "to" or node in each.inputs for each in others)
        large = [v for v in values if isinstance(v, torch.Tensor) and v.shape == y.shape]
        fits = sum(v.itemsize for v in large) <= y.dtype.itemsize
        return is_widened and fits and not any(map(torch.is_inference, large))

    def _shows_read_result(self) -> bool:
        """Whether the caller may get y, and PyTorch's backward reads it."""
        maker, step = self.plan.maker, self.plan.steps[-1]
        if maker is None or _STEP_NAMES.get(maker.name, maker.name) != name_of(step):
            return False
        is_shown = _aliases.may_be_asked_for_gradient(maker.result)
        is_shown |= self._is_copied_back() and _aliases.is_seen_outside(maker.result)
        return is_shown and _anchors.reads_result(step, maker.in_place)

    def _is_copied_back(self) -> bool:
        y = self.plan.y
        return y is not None and any(self.moves[slot] == y.slot for slot in self.seen)

    @property
    def has_weak_anchor(self) -> bool:
        """Whether a second derivative finds y's place only while the caller holds the tensor."""
        return self.tape is not None and self.tape.needs_anchor and self._is_copied_back()

    def _whole_terms(
        self, x: Value, steps: Sequence[Step], y: Value, values: Sequence[Any]
    ) -> set[int]:
        """The slots of the terms whose gradient PyTorch would neither sum nor cast."""
        if any(operation.in_place for operation in self.operations):
            return set()
        casts = any(operation.name == "to" for operation in self.operations)
        terms = [x] + [
            term
            for end, step in enumerate(steps, 1)
            for name, term in arrays_of(step)
            if name == "add"
            and term.shape == _autograd.shape_after(x.shape, steps[:end], [*values])
        ]
        dtypes = (torch.float32,) if casts else (torch.float32, y.dtype)
        return {term.slot for term in terms if term.dtype in dtypes}

    def _is_sole_reader(self, node: Node) -> bool:
        """Otherwise autograd adds up its gradients, which is slow unless they have one layout."""
        return {n for operation in self.operations for n in operation.nodes}.issuperset(node.users)

    def _stays(self, node: Node) -> bool:
        """Whether an input lives until backward anyway: also a result that is kept and returned."""
        return is_kept_by_pytorch(node) or (may_be_kept(node) and not self._is_sole_reader(node))

    def _backward(
        self,
        values: Sequence[Any],
        x: Value,
        steps: list[Step],
        varying: set[int],
    ) -> _linearized.Backward:
        """It reads y only where that frees as much memory as y takes."""
        y, operations, inputs = self.plan.y, self.operations, self.inputs
        assert y is not None
        if any(operation.name in PRODUCTS for operation in operations):
            weights = (o.arguments["weight"] for o in operations if o.name == "linear")
            is_frozen = any(w in inputs and inputs.index(w) not in varying for w in weights)
            return _linearized.Backward(steps, frozenset([x.slot][:is_frozen]), ())
        plain = _linearized.simplify(x, steps, y, varying, values)
        last = last_computed(operations)
        if last is None or last.name != name_of(steps[-1]) or self._is_copied_back():
            return plain
        if (from_y := _linearized.by_result(steps, y, last.in_place)) is None:
            return plain
        other = _linearized.simplify(x, from_y, y, varying, values)
        freed = [slot for slot in other.unread - plain.unread if not self._stays(inputs[slot])]
        gains = sum(values[slot].itemsize for slot in freed) >= y.dtype.itemsize
        return other if gains else plain

    def _new_value(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Value:
        slot = self.input_count + len(self.plan.blanks)
        self.plan.blanks.append(None)
        self.plan.fresh.append(Value(slot, tuple(shape), tuple(strides), dtype, device))
        return self.plan.fresh[-1]

    def _redirect_writes(self, values: Sequence[Any]) -> dict[int, int]:
        """Gives the slot that takes the place of each written input."""
        plan, new = self.plan, {}
        for slot in plan.written:
            old = values[slot]
            strides = dense_strides(old.shape, old.stride())
            new[slot] = self._new_value(old.shape, strides, old.dtype, old.device)

        def redirect(name: str, position: int, value: Value) -> Value:
            return new.get(value.slot, value) if name == "store" else value

        plan.steps = [with_arrays(step, redirect) for step in plan.steps]
        plan.y = plan.y and new.get(plan.y.slot, plan.y)
        return {slot: value.slot for slot, value in new.items()}

    def _add_records(self, values: Sequence[Any]) -> None:
        plan, last = self.plan, last_computed(self.operations)
        assert plan.x is not None
        name, mixes = last.name if last else None, not is_pointwise(self.operations)
        Records(plan.x, plan.steps, plan.y, [*values], name, mixes, self._new_value).add()
