"""Copies of Python functions, with another name or another function inside their decorators."""

from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any


def clone(function: Any, name: str, closure: tuple[CellType, ...] | None = None) -> Any:
    """The same function with a code object of its own."""
    code = function.__code__.replace(co_name=name)
    cells = closure or function.__closure__
    made = FunctionType(code, function.__globals__, name, function.__defaults__, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


class _StandIn:
    """Calls `run`, and is otherwise the function, whose name or code a decorator may read."""

    __slots__ = ("__call__", "__wrapped__")

    def __init__(self, function: Any, run: Callable[..., Any]) -> None:
        self.__wrapped__, self.__call__ = function, run

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattribute__(self, name: str) -> Any:
        own = name in ("__wrapped__", "__call__", "__get__")
        return object.__getattribute__(self, name) if own else getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _StandIn.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def inside_decorators(function: Any, replace: Callable[[Any], Any]) -> Any:
    """The function with replace(f) in place of the innermost f that its decorators wrap.

    The decorators, such as the one that checkpoints a layer of Transformers, stay plain Python.
    """
    inner = getattr(function, "__wrapped__", None)
    cells = function.__closure__ if type(function) is FunctionType and inner is not None else None
    if not any(_contents(cell) is inner for cell in cells or ()):
        return replace(function)
    new = CellType(_StandIn(inner, inside_decorators(inner, replace)))
    closure = tuple(new if _contents(cell) is inner else cell for cell in cells or ())
    return clone(function, function.__code__.co_name, closure)
