"""A chain at run time: one plan for each kind of inputs, and PyTorch where there can be none."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from normfuse import UnsupportedError, _native
from normfuse.torch import _training
from normfuse.torch._lowering import BINARY, PRODUCTS
from normfuse.torch._operations import BOOKKEEPING, Operation
from normfuse.torch._plan import Refusal, is_usable, make_plan
from normfuse.torch._program import compile_nodes
from normfuse.torch._report import Entry, place_of
from normfuse.torch._tensors import (
    PLAIN_TYPES,
    TRANSFORMED,
    allows_tf32,
    any_autocast,
    autocast_state,
    is_transformed,
)

# Gives the outputs, or the refusal of the library.
Runner = Callable[..., Any]

# A model that sees ever new shapes must not grow without bound.
_MAX_PLANS = 128

_SHOWN_AS = {"rms_over": "rms_norm", "standardize": "layer_norm"}


def is_worth_fusing(operations: Sequence[Operation], strict: bool) -> bool:
    """PyTorch does a lone sum, cast or matrix product in one pass too, and reaches it sooner."""
    work = [op.name for op in operations if op.name not in ("identity", "dtype")]
    if strict or len(work) != 1:
        return bool(work)
    return work[0] not in (*BINARY, *PRODUCTS, *BOOKKEEPING, "neg")


def _kind(value: Any) -> object:
    if type(value) in PLAIN_TYPES:
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, torch.Tensor):
        return type(value)
    if isinstance(value, list | tuple):
        return tuple(map(_kind, value))
    return type(value), value


class Chain:
    def __init__(
        self, operations: list[Operation], strict: bool, left: dict[Entry, None] | None = None
    ) -> None:
        self.operations = operations
        self.strict = strict
        self.left = {} if left is None else left  # what calls have handed back to PyTorch
        self.nodes = sorted(node for operation in operations for node in operation.nodes)
        own = set(self.nodes)
        used = dict.fromkeys(source for node in self.nodes for source in node.all_input_nodes)
        self.inputs = [node for node in used if node not in own]
        self.outputs = [node for node in self.nodes if not own.issuperset(node.users)]
        self._products = {op.name for op in operations if op.name in PRODUCTS}
        self._plans: dict[object, Runner] = {}
        self._trained_as: list[Chain] | None = None  # if not as itself

    def entries(self) -> list[Entry]:
        """The chains that it runs as."""
        if self._trained_as is None:
            return [self.entry()]
        return [entry for part in self._trained_as for entry in part.entries()]

    def entry(self, reason: str = "", operations: Sequence[Operation] = ()) -> Entry:
        operations = operations or self.operations
        names = (op.name for op in operations if op.name not in ("identity", "dtype"))
        shown = tuple(_SHOWN_AS.get(name, name) for name in names)
        return Entry(place_of(operations[0].result), shown, reason)

    @functools.cached_property
    def _in_pytorch(self) -> Runner:
        return compile_nodes(self.inputs, self.nodes, self.outputs)

    def _leave(self, reason: str, operations: Sequence[Operation] = ()) -> None:
        entry = self.entry(reason, operations)
        if self.strict:
            raise UnsupportedError(f"can't fuse {entry}")
        if len(self.left) < _MAX_PLANS:
            self.left[entry] = None

    def _chains_of(
        self, parts: Sequence[list[Operation]], strict: bool, *, all_work: bool
    ) -> list["Chain"]:
        # A chain runs at its last node, and a `.dtype` may come after the next pattern's first.
        for part in parts[:-1]:
            while part and part[-1].name == "dtype":
                part.pop()
        return [Chain(part, strict, self.left) for part in parts if is_worth_fusing(part, all_work)]

    def _in_parts(self, chains: Sequence["Chain"]) -> Runner:
        """Runs the chains, and the other operations in PyTorch."""
        return compile_nodes(self.inputs, self.nodes, self.outputs, chains)

    def _plan_training(self, values: Sequence[Any]) -> Runner:
        parts = _training.cut(self.operations, self.outputs)
        if len(parts) > 1:
            self._trained_as = self._chains_of(parts, self.strict, all_work=True)
            return self._in_parts(self._trained_as)
        if self.strict or (is_worth_fusing(parts[0], False) and _training.pays(parts[0])):
            return _training.TrainingPlan(self.operations, self.inputs, self.outputs, values).run
        self._leave("with gradients it has nothing to gain")
        self._trained_as = []
        return self._in_pytorch

    def _plan(self, values: Sequence[Any], trains: bool) -> Runner:
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        if not tensors:  # arithmetic on sizes
            return self._in_pytorch
        try:
            if trains:
                return self._plan_training(values)
            return make_plan(self.operations, self.inputs, self.outputs, values).run
        except Refusal as refusal:
            index, reason = refusal.index, str(refusal)
        if not any(map(is_usable, tensors)):
            self._leave(reason)
            return self._in_pytorch
        self._leave(reason, self.operations[index : index + 1])
        parts = (self.operations[:index], self.operations[index + 1 :])
        return self._in_parts(self._chains_of(parts, False, all_work=False))

    def _find_plan(self, values: tuple[Any, ...], trains: bool) -> Runner:
        try:
            key: object = _native.layouts(values) or tuple(map(_kind, values))
            if trains or self._products or any_autocast():
                key = (key, trains, autocast_state(), *map(allows_tf32, self._products))
            plan = self._plans.get(key)
        except (RuntimeError, TypeError):
            self._leave("an input is sparse or nested, or is no tensor or number")
            return self._in_pytorch
        if plan is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(values, trains)
        return plan

    def run(self, *values: Any) -> Any:
        trains = torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values)
        if trains and is_transformed():
            self._leave(TRANSFORMED)
            return self._in_pytorch(*values)
        result = self._find_plan(values, trains)(*values)
        if isinstance(result, list):
            return result
        # The library has written nothing. Where the call is wrong, PyTorch raises its own error.
        self._leave(str(result))
        return self._in_pytorch(*values)
