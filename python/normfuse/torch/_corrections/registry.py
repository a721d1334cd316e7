"""The functions of Dynamo's that are replaced, and the private names that the replacements use."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import NoneType
from typing import Any, TypeVar
from unittest import mock

import torch

from normfuse.torch._private import find
from normfuse.torch._private_guards import add_test, need

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A path, what takes its function and then that's arguments, and whether the path may be absent.
_replacements: list[tuple[str, Callable[..., Any], bool]] = []
_comparisons: list[tuple[str, Callable[..., Any]]] = []

# Dynamo's advice on code that it can't take is for those who call it. `report` has the reason.
_ADVICE = (".utils:warn_once", ".variables:TensorVariable._warn_capture_scalar_outputs")


def replaces(path: str, *, if_present: bool = False) -> Callable[[_Function], _Function]:
    """The path goes on from torch._dynamo. If one may be absent, Dynamo is right without it."""

    def register(function: _Function) -> _Function:
        _replacements.append((path, function, if_present))
        return function

    return register


def replaces_comparisons(*operators: str) -> Callable[[_Function], _Function]:
    """The same for the handlers of operators such as `is not`."""

    def register(function: _Function) -> _Function:
        _comparisons.extend((operator, function) for operator in operators)
        return function

    return register


def constant(value: object) -> Any:
    return need(".variables:ConstantVariable.create")(value)


def graph_break(reason: str) -> Exception:
    error: Exception = need(".exc:Unsupported")(reason)
    return error


def is_literal(value: object) -> bool:
    if type(value) is tuple:
        return all(map(is_literal, value))
    return type(value) in (NoneType, bool, int, float, str, torch.dtype)


def attribute(source: Any, name: str) -> Any:
    return need(".source:AttrSource")(source, name)


def guard(source: Any, kind: str, **options: object) -> None:
    """One of Dynamo's own kinds."""
    test = need(f".guards:GuardBuilder.{kind}")
    need(".guards:install_guard")(
        source.make_guard(functools.partial(test, **options) if options else test)
    )


def guard_by(source: Any, test: Callable[[Any], bool]) -> None:
    def install(builder: Any, own: Any) -> None:
        add_test(builder.get_guard_manager(own), test)

    need(".guards:install_guard")(source.make_guard(install))


def _around(function: Callable[..., Any], usual: Any) -> Callable[..., Any]:
    """Unlike a partial, it can be a method."""
    return lambda *args, **kwargs: function(usual, *args, **kwargs)


class Corrections:
    def __init__(self) -> None:
        self.functions: dict[str, Callable[..., Any]] = {
            path: lambda *_, **__: None for path in _ADVICE if find(f"torch._dynamo{path}")
        }
        for path, function, if_present in _replacements:
            if not if_present or find(f"torch._dynamo{path}"):
                self.functions[path] = _around(function, need(path))
        self.handlers = need(".symbolic_convert:compare_op_handlers")
        self.comparisons = dict(self.handlers)
        for operator, function in _comparisons:
            self.comparisons[operator] = _around(function, self.comparisons[operator])

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with mock.patch.dict(self.handlers, self.comparisons), contextlib.ExitStack() as stack:
            for path, function in self.functions.items():
                stack.enter_context(mock.patch(f"torch._dynamo{path}".replace(":", "."), function))
            yield
