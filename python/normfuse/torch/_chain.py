"""A chain at run time: one plan for each kind of inputs, and PyTorch where there can be none."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from normfuse import InvalidArgumentError, UnsupportedError, _native
from normfuse.torch import _execution, _keeping, _late_backward, _parts, _training, functional
from normfuse.torch._codegen import Block, compile_nodes, map_nodes
from normfuse.torch._families import Families
from normfuse.torch._forms import is_usable
from normfuse.torch._lowering import POSITIONS, PRODUCTS, NoSingleChain
from normfuse.torch._operations import IDLE, Operation
from normfuse.torch._plan import MustBegin, Refusal, make_plan
from normfuse.torch._private import allows_tf32, any_autocast, is_intercepted, is_transformed
from normfuse.torch._report import Entry, place_of, running
from normfuse.torch._rules import ALONE, changes_nothing, has_cudnn, is_left, is_worth_fusing
from normfuse.torch._tensors import (
    PLAIN_TYPES,
    autocast_state,
    warn_once,
    why_unavailable,
    why_unseen,
)

# A model that sees ever new shapes must not grow without bound.
_MAX_PLANS = 128

_NO_GAIN = "with gradients it has nothing to gain"

_SHOWN_AS = {"rms_over": "rms_norm", "standardize": "layer_norm", "linalg_norm": "norm"}
_SHOWN_AS |= {"seeded_dropout": "dropout", "to_8_bits": "to"}


class _Way(NamedTuple):
    run: Callable[..., Any]  # gives the outputs
    entries: tuple[Entry, ...] = ()  # for the report, once it has run
    may_refuse: bool = False  # and has then written nothing
    late: _late_backward.Late | None = None  # for a shared input


def _kind(value: Any) -> object:
    if type(value) in PLAIN_TYPES:
        return value.shape, value.stride(), value.dtype, value.device, value.is_inference()
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple(map(_kind, value))
    return type(value), repr(value) if type(value) is float else value  # -0.0 equals 0.0


def _has_tf32(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and has_cudnn(value.device.type)


def _entry(operations: Sequence[Operation], reason: str = "") -> Entry:
    idle = [op for op in operations if op.name in (*IDLE, "copy") and changes_nothing(op)]
    work = [op for op in operations if op not in idle]
    shown = tuple(_SHOWN_AS.get(op.name, op.name) for op in work)
    return Entry(place_of((work or operations)[0].result), shown, reason)


class Chain:
    def __init__(
        self,
        operations: list[Operation],
        strict: bool,
        shared: Node | None = None,
        is_joined: bool = False,
    ) -> None:
        """`shared` is an input that the part before this one makes, and the caller gets too.

        If it `is_joined` to a neighbour by such a value, even a lone operation saves a pass.
        """
        self.shared, self.is_joined = shared, is_joined
        self.operations = operations
        self.strict = strict
        self.entry = _entry(operations)
        self.nodes = sorted(node for operation in operations for node in operation.nodes)
        own = set(self.nodes)
        used = dict.fromkeys(source for node in self.nodes for source in node.all_input_nodes)
        self.inputs = [node for node in used if node not in own]
        self.outputs = [node for node in self.nodes if not own.issuperset(node.users)]
        self._products = {op.name for op in operations if op.name in PRODUCTS}
        self._may_use_tf32 = False  # until a product has met a device that has it
        self._ways: dict[object, _Way] = {}
        self._families = Families(operations)
        self._partitions: dict[object, _Way] = {}

    @functools.cached_property
    def _in_pytorch(self) -> Callable[..., Any]:
        return compile_nodes(self.inputs, self.nodes, self.outputs)

    def _left(self, reason: str, operations: Sequence[Operation]) -> Entry:
        entry = _entry(operations, reason)
        if self.strict:
            raise UnsupportedError(f"can't fuse {entry}")
        return entry

    def _leave(self, reason: str) -> _Way:
        return _Way(self._in_pytorch, (self._left(reason, self.operations),))

    def _in_parts(self, parts: Sequence[list[Operation]], *entries: Entry) -> _Way:
        """Runs each part as a chain of its own, and the other operations in PyTorch."""
        if (way := self._partitions.get(key := (*map(tuple, parts), *entries))) is None:
            if len(self._partitions) >= _MAX_PLANS:  # a reason may name sizes
                self._partitions.clear()
            way = self._partitions[key] = self._partition(parts, entries)
        return way

    def _partition(self, parts: Sequence[list[Operation]], entries: tuple[Entry, ...]) -> _Way:
        # A chain runs at its last node, and a `.dtype` may come after the next pattern's first.
        for part in parts[:-1]:
            while part and part[-1].name == "dtype":
                part.pop()
        blocks: list[Block] = []
        links = [_parts.shared_result(*pair) for pair in itertools.pairwise([[], *parts, []])]
        for part, (shared, passed_on) in zip(parts, itertools.pairwise(links), strict=True):
            is_joined = bool(shared or (passed_on and _parts.is_pointwise(part)))
            if is_worth_fusing(part, self.strict or is_joined):
                chain = Chain(part, self.strict, shared, is_joined)
                blocks.append(_Sharing(chain) if shared else chain)
            elif is_worth_fusing(part, True):
                entries += (_entry(part, ALONE),)
        return _Way(compile_nodes(self.inputs, self.nodes, self.outputs, blocks), entries)

    def _by_functional(self, *values: Any) -> list[Any]:
        """Runs its only operation, which takes several calls of the library."""
        (operation,) = self.operations
        known = dict(zip(self.inputs, values, strict=True))
        arguments = map_nodes(operation.arguments, known.__getitem__)
        function, x = getattr(functional, operation.name), arguments.pop("input")
        if operation.extreme_of_all:
            return [getattr(functional, operation.extreme_of_all)(x)] * len(self.outputs)
        if operation.module and operation.module.check(x.shape):
            return [function(x.unsqueeze(0), **arguments).squeeze(0)] * len(self.outputs)
        result = function(input=x, **arguments)
        if isinstance(result, tuple):
            return [result[node is operation.indices] for node in self.outputs]
        return [result] * len(self.outputs)

    def _around(self, refusal: Refusal) -> _Way:
        """Takes out the operation that was refused."""
        index, operations = refusal.index, self.operations
        before, refused, after = operations[:index], [operations[index]], operations[index + 1 :]
        if isinstance(refusal.cause, MustBegin):
            return self._in_parts([before, [*refused, *after]])
        if not self.strict or not isinstance(refusal.cause, NoSingleChain):
            return self._in_parts([before, after], self._left(str(refusal), refused))
        if before or after:
            return self._in_parts([before, refused, after])
        return _Way(self._by_functional, (self.entry,))

    def _plan_inference(self, values: Sequence[Any]) -> _Way:
        make = functools.partial(make_plan, self.operations, self.inputs, self.outputs, values)
        plan = self._families.plan(values, (torch.is_grad_enabled(), self._settings()), make)
        return _Way(_execution.inference(plan, len(values)), (self.entry,) if plan.y else (), True)

    def _plan_training(self, values: Sequence[Any]) -> _Way:
        parts = _parts.cut(self.operations, self.outputs)
        if len(parts) > 1:
            return self._in_parts(parts)
        if self.operations[-1].name in POSITIONS:  # which have no gradient
            way = self._plan_inference(values)
            return way._replace(run=torch.no_grad()(way.run))
        is_ours = is_worth_fusing(parts[0], self.is_joined)
        if not self.strict and not (is_ours and _parts.pays(parts[0], self.shared is not None)):
            return self._leave(_NO_GAIN)
        is_first = self.is_joined and self.shared is None
        graph = (self.operations, self.inputs, self.outputs)
        make = functools.partial(_training.TrainingPlan, *graph, values, self.shared, is_first)
        plan = self._families.plan(values, self._settings(), make)
        if plan.has_weak_anchor and not self.strict:
            return self._leave(_NO_GAIN)
        way = _Way(_execution.training(plan, values), (self.entry,) if plan.tape else (), True)
        if self.shared is None:
            return way
        slot = self.inputs.index(self.shared)
        return way._replace(late=_execution.late_backward(plan, values, slot))

    def _plan(self, values: Sequence[Any], trains: bool) -> _Way:
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        if not tensors:  # arithmetic on sizes
            return _Way(self._in_pytorch)
        given = dict(zip(self.inputs, values, strict=True))
        if not (self.strict or (trains and self.is_joined)) and is_left(
            self.operations, given, trains
        ):
            return self._leave(ALONE)
        usable = list(filter(is_usable, tensors))
        for reason in filter(None, (why_unavailable(tensor.device) for tensor in usable)):
            way = self._leave(reason)
            warn_once(reason)
            return way
        try:
            if trains and usable:
                return self._plan_training(values)
            return self._plan_inference(values)
        except Refusal as refusal:
            return self._around(refusal) if usable else self._leave(str(refusal))

    def _find_way(self, values: tuple[Any, ...], key: object) -> _Way:
        """`key` is None where the extension has none for the values."""
        if is_transformed() or is_intercepted():
            return self._leave(why_unseen())
        if self._products and not self._may_use_tf32 and any(map(_has_tf32, values)):
            self._may_use_tf32 = True
            return self.way_for(values)
        trains = torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values)
        try:
            if key is None:
                roles = trains and tuple(map(_keeping.gradient_role, values))
                key = (*map(_kind, values), roles, self._settings())
            way = self._ways.get(key)
        except (RuntimeError, TypeError):
            return self._leave("an input is sparse or nested, or is no tensor or number")
        if way is None:
            if len(self._ways) >= _MAX_PLANS:
                self._ways.clear()
            way = self._ways[key] = self._plan(values, trains)
        return way

    def _settings(self) -> tuple[Any, ...]:
        return (autocast_state(), *map(allows_tf32, self._products))

    def way_for(self, values: tuple[Any, ...]) -> _Way:
        key: object = _native.kind_of(values)
        if key and any_autocast():
            key = (key, self._settings())
        elif key and self._may_use_tf32:
            key = (key, *map(allows_tf32, self._products))
        return self._ways.get(key) or self._find_way(values, key)

    def run(self, *values: Any, way: _Way | None = None) -> Any:
        """`way` is that for the values, if the caller has it."""
        run, entries, may_refuse, _ = way or self.way_for(values)
        try:
            result = run(*values)
        except (InvalidArgumentError, UnsupportedError) as error:
            if not may_refuse:
                raise
            refusal = str(error)
        else:
            running.log.extend(entries)
            return result
        # If the call is wrong, PyTorch raises its own error.
        way = self._leave(refusal)
        result = way.run(*values)
        running.log.extend(way.entries)
        return result


class _Sharing:
    """A chain with a shared input, which it hands back for the caller."""

    def __init__(self, chain: Chain) -> None:
        assert chain.shared is not None
        self.chain, self.slot = chain, chain.inputs.index(chain.shared)
        self.nodes, self.inputs = chain.nodes, chain.inputs
        self.outputs = [chain.shared, *chain.outputs]
        self.may_be_kept = _keeping.may_be_kept(chain.shared)

    def run(self, *values: Any) -> Sequence[Any]:
        chain = self.chain
        late = (way := chain.way_for(values)).late
        if late is None or (self.may_be_kept and _late_backward.is_kept(values[self.slot])):
            return values[self.slot], *chain.run(*values, way=way)
        detour = _late_backward.Detour(late.tape, values)
        way = chain.way_for(detour.values)  # a leaf has another plan
        outputs = chain.run(*detour.values, way=way)
        if way.late:
            detour.connect(way.late, outputs)
        return detour.x, *outputs
