"""A chain's steps and outputs for inputs of given shapes, strides and dtypes.

Every tensor is a slot in a list: first the chain's inputs, then what it makes. Two values with one
slot are one tensor in PyTorch, as after an in-place operation or a cast that changes nothing.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

import normfuse as nf
from normfuse import Step, UnsupportedError, _native
from normfuse._arrays import dense_strides
from normfuse._steps import name_of
from normfuse.torch import _aliases, _probe
from normfuse.torch._codegen import compile_nodes, map_nodes
from normfuse.torch._forms import OTHER_DTYPES, check_tensors, is_usable, lower, values_in
from normfuse.torch._lowering import (
    NORMS,
    POOLS,
    POSITIONS,
    PRODUCTS,
    ROTATIONS,
    SELECTIONS,
)
from normfuse.torch._operations import Operation
from normfuse.torch._schedule import Form, Source, Stage, Value, schedule
from normfuse.torch._tensors import DTYPES, autocast_dtype

_CPU = torch.device("cpu")

# These take a result's value from other places in their input.
_MOVING_STEPS = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool", *ROTATIONS)


class MustBegin(UnsupportedError):
    """The operation can be fused, but not with those before it."""


class Refusal(Exception):
    """The operation at `index` must be left to PyTorch."""

    def __init__(self, index: int, cause: Exception) -> None:
        super().__init__(str(cause))
        self.index = index
        self.cause = cause


@dataclass
class Plan:
    x: Value | None = None
    y: Value | None = None
    maker: Operation | None = None  # of y
    steps: list[Step] = field(default_factory=list)
    blanks: list[None] = field(default_factory=list)  # a slot for each value that is no input
    fresh: list[Value] = field(default_factory=list)  # to allocate
    casts: list[tuple[int, Value]] = field(default_factory=list)  # of weights, under autocast
    hazards: list[tuple[int, int]] = field(default_factory=list)  # written, and read afterwards
    written: set[int] = field(default_factory=set)  # the inputs that it changes in place
    outputs: list[Any] = field(default_factory=list)

    def resized(self, sizes: Mapping[int, int]) -> "Plan | None":
        """Only what it allocates changes: of its other values a call reads no sizes."""
        fresh = []
        for value in self.fresh:
            if not all(size in sizes for size in value.shape):
                return None
            shape = tuple(sizes[size] for size in value.shape)
            strides = dense_strides(shape, _probe.order_of(value.shape, value.strides))
            fresh.append(value._replace(shape=shape, strides=tuple(strides)))
        return replace(self, fresh=fresh)


def _transposes(source: Value, result: Value) -> bool:
    """Whether a source at least as large as the result runs along another of the result's axes."""
    if len(source.shape) != len(result.shape) or math.prod(source.shape) < math.prod(result.shape):
        return False
    before, after = (_probe.innermost_axis(v.shape, v.strides) for v in (source, result))
    return before is not None and before != after and result.shape[before] > 1


class _Planner:
    def __init__(self, inputs: Sequence[Node], values: Sequence[Any]) -> None:
        self.plan = Plan()
        self.input_count = len(inputs)
        self.slots = list(values)
        self.varying = [i for i, v in enumerate(values) if getattr(v, "requires_grad", False)]
        self.trains = torch.is_grad_enabled() and bool(self.varying)
        self.stages: list[Stage] = []
        self.transposing: list[Stage] = []  # copies into another innermost axis
        self.places: dict[Stage, int] = {}  # the index of each one's operation
        self.latest: dict[int, Stage] = {}  # by the slot that it writes
        self.known: dict[Node, Any] = dict(zip(inputs, values, strict=True))
        for slot, (node, value) in enumerate(zip(inputs, values, strict=True)):
            if isinstance(value, torch.Tensor) and is_usable(
                value, (*DTYPES, *OTHER_DTYPES.values())
            ):
                shape = tuple(value.shape)
                self.known[node] = Value(slot, shape, value.stride(), value.dtype, value.device)

    def new_value(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Value:
        self.slots.append(torch.empty((), dtype=dtype, device=_CPU).expand(shape))  # for its shape
        return Value(len(self.slots) - 1, tuple(shape), tuple(strides), dtype, device)

    def arguments_of(self, operation: Operation) -> dict[str, Any]:
        arguments: dict[str, Any] = map_nodes(operation.arguments, self.known.__getitem__)
        check_tensors(arguments)
        return arguments

    def add_cast(self, arguments: dict[str, Any], is_clamped: bool) -> Value:
        value, target = arguments["input"], arguments["dtype"]
        dtype = target.dtype if type(target) is Value else target
        if type(value) is not Value or not (dtype in DTYPES or is_clamped):
            raise UnsupportedError(f"it converts to {dtype}")
        if dtype == value.dtype:
            return value
        strides = _probe.strides_like(value.shape, value.strides)
        result = self.new_value(value.shape, strides, dtype, value.device)
        steps = [] if dtype == torch.float32 or is_clamped else [nf.round_to(dtype)]
        self.add_stage([Form(value, steps)], result, [value])
        return result

    def add_copy(self, operation: Operation, value: Any) -> Value:
        if type(value) is not Value:
            raise UnsupportedError(f"its input is a {type(value).__name__}")
        source = _probe.tiny(value.shape, value.strides, value.dtype, _CPU)
        sample = compile_nodes(operation.inputs, operation.nodes, operation.result)(source)
        if sample is source:
            return value
        strides = dense_strides(value.shape, _probe.order_of(sample.shape, sample.stride()))
        result = self.new_value(value.shape, strides, value.dtype, value.device)
        self.add_stage([Form(value, [])], result, [value])
        given = (s for stage in self.stages for s in stage.sources.values() if type(s) is Value)
        if any(_transposes(source, result) for source in given):
            self.transposing.append(self.stages[-1])
        return result

    def add_product(self, operation: Operation, arguments: dict[str, Any]) -> Value:
        value, weight = arguments["input"], arguments["weight"]
        dtype = autocast_dtype(value.device.type)
        if dtype is None and len({tensor.dtype for tensor in values_in(arguments)}) > 1:
            raise UnsupportedError("its tensors have different dtypes")
        dtype = dtype or value.dtype
        if self.slots[weight.slot].data_ptr() % weight.dtype.itemsize:
            raise UnsupportedError("its weight is not aligned, and a copy at each call is too slow")
        steps = lower(operation, arguments)[0].steps
        shape = _native.output_shape(value.shape, steps, self.slots)
        self.note_reads([weight, arguments["bias"]])
        if weight.dtype != dtype:
            cast = self.new_value(weight.shape, weight.strides, dtype, weight.device)
            self.plan.casts.append((weight.slot, cast))
            steps = lower(operation, arguments | {"weight": cast})[0].steps
        if dtype != torch.float32 and (value.slot in self.latest or value.dtype != dtype):
            steps.insert(0, nf.round_to(dtype))
        channels_last = (
            len(shape) == 4
            and operation.name != "linear"
            and any(
                _probe.is_channels_last(factor.shape, factor.strides) for factor in (value, weight)
            )
        )
        strides = _probe.strides_in_order(shape, channels_last=channels_last)
        result = self.new_value(shape, strides, dtype, value.device)
        self.add_stage([Form(value, steps)], result, [value], is_product=True)
        return result

    def probe(self, operation: Operation, arguments: dict[str, Any], value: Value) -> torch.Tensor:
        device = value.device if autocast_dtype(value.device.type) else _CPU

        def tiny(item: Any) -> Any:
            if type(item) is not Value:
                return item
            return _probe.tiny(item.shape, item.strides, item.dtype, device)

        # A CUDA tensor's stand-in on the CPU must not feel the CPU's autocast.
        with torch.autocast(
            "cpu",
            torch.get_autocast_dtype("cpu"),
            enabled=not value.is_cuda and autocast_dtype("cpu") is not None,
        ):
            # Only without gradients has the CPU a kernel of its own for it, with other strides.
            if operation.name == "max_pool1d" and (value.is_cuda or self.trains):
                return F.max_pool1d(tiny(value), 1, return_indices=True)[0]
            # Their other arguments must shrink with their tensors.
            if operation.name in (*NORMS, *POOLS, "rope"):
                return _probe.call_tiny(operation.name, {k: tiny(v) for k, v in arguments.items()})
            if operation.nodes[0].target is torch.tensor:  # its own would be on another device
                other = torch.tensor(arguments["other"], device=device)
                return _probe.call_tiny(operation.name, {"input": tiny(value), "other": other})
            function = compile_nodes(operation.inputs, operation.nodes, operation.result)
            result: torch.Tensor = function(*(tiny(self.known[n]) for n in operation.inputs))
            return result

    def new_result(
        self, operation: Operation, arguments: dict[str, Any], value: Value, shape: tuple[int, ...]
    ) -> Value:
        """With the dtype and strides that PyTorch's result would have, so that views still work."""
        if operation.name == "seeded_dropout":
            like = _probe.strides_like(shape, value.strides)
            return self.new_value(shape, like, value.dtype, value.device)
        if operation.name in POSITIONS:
            return self.new_value(shape, _probe.strides_in_order(shape), torch.int64, value.device)
        casts = len(operation.nodes) > 1 or any(type(a) is torch.dtype for a in arguments.values())
        is_plain = all(
            tensor.dtype == value.dtype and _probe.is_in_order(tensor.shape, tensor.strides)
            for tensor in values_in(arguments)
        )
        if (
            is_plain
            and not autocast_dtype(value.device.type)
            and not (casts and (value.dtype != torch.float32 or len(operation.nodes) == 1))
        ):
            return self.new_value(shape, _probe.strides_in_order(shape), value.dtype, value.device)

        sample = self.probe(operation, arguments, value)
        if sample.dtype not in DTYPES:
            raise UnsupportedError(f"its result is {sample.dtype}")
        # PyTorch's GroupNorm keeps channels-last on the CPU, but transposes on CUDA.
        transposes = operation.name == "group_norm" and value.is_cuda
        keeps = transposes and _probe.is_channels_last(shape, value.strides)
        order = value.strides if keeps else _probe.order_of(sample.shape, sample.stride())
        return self.new_value(shape, dense_strides(shape, order), sample.dtype, value.device)

    def add_step(self, operation: Operation, arguments: dict[str, Any]) -> Value:
        forms = lower(operation, arguments)
        value, steps = forms[0]
        shape = _native.output_shape(value.shape, steps, self.slots)
        result: Value
        if operation.in_place:
            result = arguments["input"]
            if type(result) is not Value or result.shape != shape:
                raise UnsupportedError("its result doesn't fit the tensor that it writes")
        else:
            result = self.new_result(operation, arguments, value, shape)
        if operation.indices:
            indices = self.new_value(shape, result.strides, torch.int64, result.device)
            self.plan.fresh.append(indices)
            self.known[operation.indices] = indices
            step = getattr(nf, operation.name)(arguments["dim"], arguments["keepdim"], indices)
            forms = [Form(value, [step])]
        statistics = [arguments.pop(key, None) for key in ("running_mean", "running_var")]
        self.note_reads(statistics)
        self.add_stage(forms, result, values_in(arguments))
        if operation.name in SELECTIONS:
            self.stages[-1].starts = [v for v in values_in(arguments) if v.dtype in DTYPES]
        if result.slot < self.input_count:
            self.plan.written.add(result.slot)
        return result

    def note_reads(self, operands: Sequence[Value | None]) -> None:
        self.plan.hazards += [(slot, v.slot) for slot in self.plan.written for v in operands if v]

    def add_stage(
        self, forms: list[Form], result: Value, values: list[Value], is_product: bool = False
    ) -> None:
        self.note_reads([value for value in values if value.slot not in self.latest])
        sources: dict[int, Source] = {v.slot: self.latest.get(v.slot, v) for v in values}
        self.latest[result.slot] = Stage(forms, result, sources, is_product)
        self.stages.append(self.latest[result.slot])

    def add(self, index: int, operation: Operation) -> None:
        arguments = self.arguments_of(operation)
        result: Any
        if operation.name == "identity":
            result = arguments["input"]
        elif operation.name == "dtype":
            result = arguments["input"].dtype
        elif operation.name in ("to", "to_8_bits"):
            result = self.add_cast(arguments, operation.name == "to_8_bits")
        elif operation.name in ("copy", "clone"):
            result = self.add_copy(operation, arguments["input"])
        elif operation.name in PRODUCTS:
            result = self.add_product(operation, arguments)
        else:
            result = self.add_step(operation, arguments)
        self.known[operation.result] = result
        if self.stages:
            self.places.setdefault(self.stages[-1], index)

    def check_stores(self, operations: Sequence[Operation], stored: Sequence[Stage]) -> None:
        """A pooling's input may not be overwritten. A loss after a store would copy its logits."""
        overwrites = [self.places[s] for s in stored if s.result.slot in self.plan.written]
        for index, operation in enumerate(operations):
            if operation.name in POOLS and any(place < index for place in overwrites):
                raise Refusal(index, MustBegin())
        if stored and operations[-1].name == "cross_entropy":
            raise Refusal(self.places[stored[-1]] + 1, MustBegin())

    def check_copies(self, operations: Sequence[Operation]) -> None:
        """Only a forward pass of pointwise steps changes the layout at a copy's speed."""
        others = [index for index, operation in enumerate(operations) if not operation.is_pointwise]
        for place in map(self.places.__getitem__, self.transposing):
            if self.trains and len(operations) > 1:
                raise Refusal(max(place, 1), MustBegin())
            if others:
                raise Refusal(place if others[0] < place else others[0], MustBegin())

    def reuse(self, spent: Sequence[Any]) -> None:
        """Writes y over an input like it that nothing needs any more, where the library can."""
        plan, y = self.plan, self.plan.y
        if y is None or y.slot < self.input_count or plan.written:
            return
        if any(stage.is_product or stage.result.shape != y.shape for stage in self.stages):
            return
        if not {name_of(step) for step in plan.steps}.isdisjoint(_MOVING_STEPS):
            return
        for value in spent:
            if type(value) is Value and value[1:] == y[1:] and value not in plan.outputs:
                plan.outputs = [value if item is y else item for item in plan.outputs]
                plan.fresh = [item for item in plan.fresh if item is not y]
                plan.y = value
                return

    def finish(
        self,
        operations: Sequence[Operation],
        outputs: Sequence[Node],
        unseen: set[int],
    ) -> Plan:
        """Each tensor that outlives the chain is written once, by its last stage.

        Only this chain can see the inputs `unseen`, so they outlive it only as outputs.
        """
        plan = self.plan
        plan.outputs = [self.known[node] for node in outputs]
        plan.blanks = [None] * (len(self.slots) - self.input_count)
        if not self.stages:
            return plan
        kept = (plan.written - unseen) | {item.slot for item in plan.outputs if type(item) is Value}
        *earlier, last = self.stages
        plan.written &= kept | {last.result.slot}
        stored = [s for s in earlier if s.result.slot in kept and self.latest[s.result.slot] is s]
        self.check_stores(operations, stored)
        plan.x, plan.steps = schedule(self.stages, stored, self.varying if self.trains else ())
        plan.y, plan.maker = last.result, operations[self.places[last]]
        rounds = plan.y.dtype in DTYPES and nf.round_to(plan.y.dtype)._spec
        if plan.steps[1:] and plan.steps[-1]._spec == rounds:
            plan.steps.pop()  # writing y rounds, and a pooling is faster as the last step
        results = (stage.result for stage in (*stored, last))
        plan.fresh += [result for result in results if result.slot >= self.input_count]
        return plan


def make_plan(
    operations: Sequence[Operation],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    values: Sequence[Any],
) -> Plan:
    planner = _Planner(inputs, values)
    for index, operation in enumerate(operations):
        try:
            planner.add(index, operation)
        # Whatever is wrong with the arguments, PyTorch will say it in its own words.
        except (RuntimeError, ValueError, TypeError, AttributeError, IndexError) as error:
            raise Refusal(index, error) from None
    nodes = {node for operation in operations for node in operation.nodes}
    unseen = {slot for slot in planner.plan.written if _aliases.is_private(inputs[slot], nodes)}
    planner.check_copies(operations)
    plan = planner.finish(operations, outputs, unseen)
    if not planner.trains:
        pairs = zip(inputs, values, strict=True)
        free = (node for node, value in pairs if not getattr(value, "requires_grad", True))
        planner.reuse([planner.known[node] for node in free if _aliases.is_spent(node, nodes)])
    return plan
