"""A stand-in for a value while forward is traced. What is done to it becomes a node."""

import dis
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import CodeType
from typing import Any, NoReturn, Protocol

import torch
from torch.fx import Node

from normfuse.torch._watch import Untraceable

_FIELDS = ("values", "indices")  # of what torch.max and its like return
_BINARY = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]
_OTHERS = ["neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem"]

# Where PyTorch first looks at their arguments. Going on would only raise misleading warnings.
_GRADIENT_RULES = ("torch.utils.checkpoint", "torch._functorch.utils")

# `is` can't be recorded, and these are what it is asked of.
MAY_BE_NONE = ("grad", "grad_fn", "_base")


@functools.cache
def _compares_identity(code: CodeType) -> bool:
    """Whether it has an `is` with anything but a constant, such as None."""
    return any(
        second.opname == "IS_OP" and first.opname != "LOAD_CONST"
        for first, second in pairwise(dis.get_instructions(code))
    )


class Recorder(Protocol):
    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Symbol": ...
    def call_method(self, name: str, /, *args: Any, **kwargs: Any) -> "Symbol": ...
    def doubt(self, reason: str) -> None: ...


class Symbol:
    __slots__ = ("_node", "_recorder")
    _node: Node
    _recorder: Recorder

    def __init__(self, recorder: Recorder, node: Node) -> None:
        object.__setattr__(self, "_recorder", recorder)
        object.__setattr__(self, "_node", node)

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        """This makes PyTorch accept a symbol. The tracer's mode is asked first."""
        raise Untraceable("it hides an operation from tracing")

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":  # as isinstance() asks, which would get the wrong answer
            caller = sys._getframe(1)
            module = caller.f_globals.get("__name__", "")
            if module in _GRADIENT_RULES:
                raise Untraceable("it uses a checkpoint or an autograd.Function")
            if "isinstance" in caller.f_code.co_names and not module.startswith("normfuse."):
                self._recorder.doubt("it asks for the type of a value")
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if not hasattr(torch.Tensor, name):
            raise Untraceable(f"it asks a value for {name!r}")
        if name in MAY_BE_NONE:
            raise Untraceable(f"it asks a value for {name!r}")
        if name in ("dtype", "layout") and _compares_identity(sys._getframe(1).f_code):
            raise Untraceable("its Python code may depend on a tensor's type")
        if callable(getattr(torch.Tensor, name)) and name not in _FIELDS:
            return functools.partial(self._recorder.call_method, name, self)
        return self._recorder.call(getattr, self, name)

    def __iter__(self) -> Iterator["Symbol"]:
        """`a, b = value` says how many items there are; no other loop does."""
        caller = sys._getframe(1)
        opcode, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if dis.opname[opcode] != "UNPACK_SEQUENCE":
            raise Untraceable("it loops over a tensor or a shape")
        items = self._recorder.call(unpack, self, count)
        items._node.meta["is_tensor"] = self._node.meta["is_tensor"]
        return iter([self._recorder.call(operator.getitem, items, i) for i in range(count)])

    def _refuse(self, *args: Any) -> NoReturn:
        raise Untraceable("its Python code depends on a tensor's shape, type or values")

    __bool__ = __index__ = __int__ = __float__ = __len__ = __contains__ = _refuse
    __setattr__ = __call__ = __str__ = __format__ = _refuse
    __hash__ = _refuse


def unpack(value: Any, count: int) -> tuple[Any, ...]:
    items = tuple(value)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items


def _add_operator(method: str, name: str, reflected: bool = False) -> None:
    function = getattr(operator, f"__{name}__")

    def record(self: Symbol, *others: Any) -> Symbol:
        return self._recorder.call(function, *((*others, self) if reflected else (self, *others)))

    setattr(Symbol, f"__{method}__", record)


for _name in _BINARY:
    _add_operator(_name, _name)
    _add_operator("i" + _name, "i" + _name)
    _add_operator("r" + _name, _name, reflected=True)
for _name in _OTHERS:
    _add_operator(_name, _name)
