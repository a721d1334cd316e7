"""A chain's steps and outputs for inputs of given shapes, strides and dtypes.

Every tensor is a slot in a list: first the chain's inputs, then what it makes. Two values with one
slot are one tensor in PyTorch, as after an in-place operation or a cast that changes nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

import normfuse as nf
from normfuse import Error, InvalidArgumentError, Step, UnsupportedError, _native
from normfuse._arrays import dense_strides
from normfuse.torch import _probe
from normfuse.torch._codegen import compile_nodes, map_nodes
from normfuse.torch._lowering import BINARY, LOWERINGS, NORMS, PRODUCTS, NoSingleChain
from normfuse.torch._operations import Operation
from normfuse.torch._schedule import Form, Source, Stage, Value, schedule
from normfuse.torch._tensors import DTYPES, PLAIN_TYPES, autocast_dtype, launch

READS_WRITTEN = "it reads a tensor that it has changed in place"

_CPU = torch.device("cpu")

# What gives t - v and t / v from v. The second is how PyTorch divides a number by a tensor.
_SWAPPED = {"sub": ([nf.neg()], "add"), "div": ([nf.reciprocal()], "mul")}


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
    steps: list[Step] = field(default_factory=list)
    blanks: list[None] = field(default_factory=list)  # a slot for each value that is no input
    fresh: list[Value] = field(default_factory=list)  # to allocate
    likes: list[tuple[int, int]] = field(default_factory=list)  # to allocate as an input: quicker
    casts: list[tuple[int, Value]] = field(default_factory=list)  # of weights, under autocast
    hazards: list[tuple[int, int]] = field(default_factory=list)  # written, and read afterwards
    written: set[int] = field(default_factory=set)  # the inputs that it changes in place
    outputs: list[Any] = field(default_factory=list)
    gives_y: bool = False  # and nothing else, as most do

    def execute(self, slots: list[Any]) -> None:
        """Fills in the slots after the inputs."""
        # The library would read what was there before the call, and PyTorch what was written.
        for written, read in self.hazards:
            if slots[written].data_ptr() == slots[read].data_ptr():
                raise UnsupportedError(READS_WRITTEN)
        for slot, model in self.likes:
            slots[slot] = torch.empty_like(slots[model])
        for slot, shape, strides, dtype, device in self.fresh:
            slots[slot] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        for source, cast in self.casts:
            slots[cast.slot] = slots[source].to(cast.dtype)
        if self.y is not None:
            y, steps = slots[self.y.slot], self.steps
            launch("chain", steps, _native.run, self.x, steps, y, None, None, slots)

    def run(self, *inputs: Any) -> list[Any] | Error:
        slots: list[Any] = [*inputs, *self.blanks]
        try:
            self.execute(slots)
        except (InvalidArgumentError, UnsupportedError) as error:
            return error
        if self.gives_y and self.y is not None:
            return [slots[self.y.slot]]
        return [slots[item.slot] if type(item) is Value else item for item in self.outputs]


def is_usable(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.dtype in DTYPES
        and tensor.layout == torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
    )


def _values_in(arguments: dict[str, Any]) -> list[Value]:
    return [value for value in arguments.values() if type(value) is Value]


class _Planner:
    def __init__(self, inputs: Sequence[Node], values: Sequence[Any]) -> None:
        self.plan = Plan()
        self.input_count = len(inputs)
        self.slots = list(values)
        self.stages: list[Stage] = []
        self.latest: dict[int, Stage] = {}  # by the slot that it writes
        self.known: dict[Node, Any] = dict(zip(inputs, values, strict=True))
        for slot, (node, value) in enumerate(zip(inputs, values, strict=True)):
            if isinstance(value, torch.Tensor) and is_usable(value):
                shape = tuple(value.shape)
                self.known[node] = Value(slot, shape, value.stride(), value.dtype, value.device)

    def new_value(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Value:
        self.slots.append(torch.empty((), dtype=dtype, device=_CPU).expand(shape))  # for its shape
        return Value(len(self.slots) - 1, tuple(shape), tuple(strides), dtype, device)

    def arguments_of(self, operation: Operation) -> dict[str, Any]:
        arguments: dict[str, Any] = map_nodes(operation.arguments, self.known.__getitem__)
        for value in arguments.values():
            if isinstance(value, torch.Tensor):
                kind = f"{value.dtype} {type(value).__name__} on {value.device.type}"
                raise UnsupportedError(f"normfuse can't take a {kind}")
        if len({value.device for value in _values_in(arguments)}) > 1:
            raise UnsupportedError("its tensors are on different devices")
        return arguments

    def lower(self, operation: Operation, arguments: dict[str, Any]) -> list[Form]:
        name, value, other = operation.name, arguments["input"], arguments.get("other")
        forms = []
        if type(value) is Value:
            if operation.module and operation.module.check(value.shape):
                raise NoSingleChain("its input has no batch axis")
            forms.append(Form(value, LOWERINGS[name](**arguments)))
        if name in BINARY and type(other) is Value and not (name == "div" and forms):
            first, then = _SWAPPED.get(name, ([], name))
            forms.append(Form(other, [*first, *LOWERINGS[then](other, value)]))
        if not forms:
            raise UnsupportedError(f"its input is a {type(value).__name__}")
        return forms

    def add_cast(self, arguments: dict[str, Any]) -> Value:
        value, target = arguments["input"], arguments["dtype"]
        dtype = target.dtype if type(target) is Value else target
        if type(value) is not Value or dtype not in DTYPES:
            raise UnsupportedError(f"it converts to {dtype}")
        if dtype == value.dtype:
            return value
        strides = dense_strides(value.shape, value.strides)
        result = self.new_value(value.shape, strides, dtype, value.device)
        steps = [] if dtype == torch.float32 else [nf.round_to(dtype)]
        self.add_stage([Form(value, steps)], result, [value])
        return result

    def add_product(self, operation: Operation, arguments: dict[str, Any]) -> Value:
        value, weight = arguments["input"], arguments["weight"]
        dtype = autocast_dtype(value.device.type)
        if dtype is None and len({tensor.dtype for tensor in _values_in(arguments)}) > 1:
            raise UnsupportedError("its tensors have different dtypes")
        dtype = dtype or value.dtype
        if self.slots[weight.slot].data_ptr() % weight.dtype.itemsize:
            raise UnsupportedError("its weight is not aligned, and a copy at each call is too slow")
        steps = self.lower(operation, arguments)[0].steps
        shape = _native.output_shape(value.shape, steps, self.slots)
        self.note_reads([weight, arguments["bias"]])
        if weight.dtype != dtype:
            cast = self.new_value(weight.shape, weight.strides, dtype, weight.device)
            self.plan.casts.append((weight.slot, cast))
            steps = self.lower(operation, arguments | {"weight": cast})[0].steps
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
            if operation.name in NORMS:  # their other arguments must shrink with their tensors
                return _probe.call_tiny(operation.name, {k: tiny(v) for k, v in arguments.items()})
            function = compile_nodes(operation.inputs, operation.nodes, operation.result)
            result: torch.Tensor = function(*(tiny(self.known[n]) for n in operation.inputs))
            return result

    def new_result(
        self, operation: Operation, arguments: dict[str, Any], value: Value, shape: tuple[int, ...]
    ) -> Value:
        """With the dtype and strides that PyTorch's result would have, so that views still work."""
        casts = len(operation.nodes) > 1 or any(type(a) is torch.dtype for a in arguments.values())
        is_plain = all(
            tensor.dtype == value.dtype and _probe.is_in_order(tensor.shape, tensor.strides)
            for tensor in _values_in(arguments)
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
        strides = dense_strides(shape, value.strides if keeps else sample.stride())
        return self.new_value(shape, strides, sample.dtype, value.device)

    def add_step(self, operation: Operation, arguments: dict[str, Any]) -> Value:
        forms = self.lower(operation, arguments)
        value, steps = forms[0]
        shape = _native.output_shape(value.shape, steps, self.slots)
        result: Value
        if operation.in_place:
            result = arguments["input"]
            if type(result) is not Value or result.shape != shape:
                raise UnsupportedError("its result doesn't fit the tensor that it writes")
        else:
            result = self.new_result(operation, arguments, value, shape)
        statistics = [arguments.pop(key, None) for key in ("running_mean", "running_var")]
        self.note_reads(statistics)
        self.add_stage(forms, result, _values_in(arguments))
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

    def add(self, operation: Operation) -> None:
        arguments = self.arguments_of(operation)
        result: Any
        if operation.name == "identity":
            result = arguments["input"]
        elif operation.name == "dtype":
            result = arguments["input"].dtype
        elif operation.name == "to":
            result = self.add_cast(arguments)
        elif operation.name in PRODUCTS:
            result = self.add_product(operation, arguments)
        else:
            result = self.add_step(operation, arguments)
        self.known[operation.result] = result

    def finish(self, outputs: Sequence[Node]) -> Plan:
        """Each tensor that outlives the chain is written once, by its last stage."""
        plan = self.plan
        plan.outputs = [self.known[node] for node in outputs]
        plan.blanks = [None] * (len(self.slots) - self.input_count)
        if not self.stages:
            return plan
        kept = plan.written | {item.slot for item in plan.outputs if type(item) is Value}
        *earlier, last = self.stages
        stored = [s for s in earlier if s.result.slot in kept and self.latest[s.result.slot] is s]
        plan.x, plan.steps = schedule(self.stages, stored)
        plan.y = last.result
        for result in (stage.result for stage in (*stored, last)):
            if result.slot < self.input_count:
                continue
            if result[1:] == plan.x[1:]:
                plan.likes.append((result.slot, plan.x.slot))
            else:
                plan.fresh.append(result)
        plan.gives_y = plan.outputs == [plan.y]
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
            planner.add(operation)
        # Whatever is wrong with the arguments, PyTorch will say it in its own words.
        except (RuntimeError, ValueError, TypeError, AttributeError, IndexError) as error:
            raise Refusal(index, error) from None
    return planner.finish(outputs)
