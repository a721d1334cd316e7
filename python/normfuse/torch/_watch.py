"""The Python state that a trace took as constant, and whether it still holds."""

import functools
import inspect
import operator
import random
from collections import deque
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules import module as global_hooks

from normfuse.torch._code import names_in, obstacle_in

# How far to look into an attribute: a configuration object, its lists, and theirs.
_DEPTH = 3

# An array's contents are compared at every call.
_MAX_ARRAY_BYTES = 1 << 16

_NOT_EXPLORED = (torch.Tensor, nn.Module, ModuleType, type)
_CACHED = type(functools.cache(len))
_END = (object(),)
_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
_STATE = ("_parameters", "_buffers", "_modules")
_BUILT_IN = frozenset(vars(nn.Module()))
_UNSEEN_STATE = (random.Random, np.random.Generator, np.random.RandomState, Iterator)


class Untraceable(BaseException):
    """Forward must run as Python. A model's own `except Exception` must not swallow this."""

    def __init__(self, reason: str, hooks: Collection[Any] | None = None) -> None:
        super().__init__(reason)
        self.hooks = hooks  # the reason lasts only as long as these do


def _hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    names = _FORWARD_HOOKS + _BACKWARD_HOOKS if torch.is_grad_enabled() else _FORWARD_HOOKS
    shared = [getattr(global_hooks, "_global" + name) for name in names]
    return [getattr(module, name) for name in names] + shared


def hooks_of(module: nn.Module) -> Collection[Any] | None:
    """A collection of hooks that calling the module would run or set up, if there is any."""
    return next(filter(None, _hook_tables(module)), None)


def _is_cached(value: Any) -> bool:
    return type(value.__func__ if type(value) is staticmethod else value) is _CACHED


def _function_in(value: Any) -> FunctionType | None:
    """The Python function of a function, method or property that is not torch.nn's."""
    if isinstance(value, property):
        value = value.fget
    if isinstance(value, MethodType | staticmethod | classmethod):
        value = value.__func__
    function = inspect.unwrap(value) if isinstance(value, FunctionType) else None
    if not isinstance(function, FunctionType):
        return None
    return None if str(function.__module__).startswith("torch.nn.") else function


def _still_gives(read: Callable[[], Any], value: Any) -> bool:
    return read() is value


def _slots(value: Any) -> list[str]:
    """The attributes that are in no __dict__."""
    return [
        name
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if inspect.ismemberdescriptor(member)
    ]


def _items(container: Any) -> Collection[Any]:
    view: Collection[Any] = container.values() if isinstance(container, dict) else container
    return view


class Watch:
    """Remembers what the modules' attributes, and the containers in them, hold by identity."""

    def __init__(self, model: nn.Module, strangers: Collection[nn.Module] = ()) -> None:
        modules = list(model.modules())
        self._modules = {*modules, *strangers}
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._views: list[Collection[Any]] = []
        self._items: list[Any] = []
        self._facts: list[tuple[Callable[[], Any], Any]] = []
        self._arrays: list[tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]] = []
        self._slots: list[tuple[object, str, Any]] = []
        self._known: set[int] = set()
        self._functions: set[tuple[object, type]] = set()
        for module in modules:
            if isinstance(module, torch.jit.ScriptModule):
                raise Untraceable("it holds TorchScript")
            for container in (vars(module), *_hook_tables(module)):
                self._add(container)
            for name, value in vars(module).items():
                if name in _STATE:
                    self._add(value)
                elif name not in _BUILT_IN:
                    self._explore(value, _DEPTH)

    def _add(self, container: Any) -> bool:
        if id(container) in self._copies:
            return False
        self._copies[id(container)] = (container, container.copy())
        self._add_view(_items(container))
        return True

    def _add_view(self, view: Collection[Any]) -> None:
        self._views.append(view)
        self._items += view
        self._known.update(map(id, view))

    def _add_array(self, array: np.ndarray[Any, Any]) -> None:
        if array.nbytes > _MAX_ARRAY_BYTES:
            raise Untraceable("it holds a NumPy array that is too large to watch")
        self._arrays.append((array, array.copy()))
        self.add_fact(array.tobytes)

    def _add_reader(self, read: Callable[[], Any], depth: int) -> None:
        self.add_fact(functools.partial(_still_gives, read, read()))
        self._explore(read(), depth)

    def _explore(self, value: Any, depth: int) -> None:
        self._known.add(id(value))
        if isinstance(value, nn.Module) and value not in self._modules:
            raise Untraceable(f"it holds a {type(value).__name__} that is not a submodule")
        if isinstance(value, _UNSEEN_STATE):
            raise Untraceable(f"it holds a {type(value).__name__}, whose state changes")
        if isinstance(value, np.ndarray):
            self._add_array(value)
        if isinstance(value, MethodType):
            self._explore(value.__self__, depth)
        if depth == 0 or inspect.isroutine(value) or isinstance(value, _NOT_EXPLORED):
            return
        if isinstance(value, dict) and id(value) not in self._copies:
            self._add_view(value.keys())
        if not isinstance(value, tuple | list | dict | set | deque):
            for name in _slots(value):
                self._slots.append((value, name, getattr(value, name, None)))
                self._add_reader(functools.partial(getattr, value, name, None), depth - 1)
            value = getattr(value, "__dict__", ())
        if isinstance(value, tuple) or self._add(value):
            for item in _items(value):
                self._explore(item, depth - 1)

    def add_fact(self, read: Callable[[], Any]) -> None:
        self._facts.append((read, read()))

    def add_forward(self, module: nn.Module) -> None:
        """Watches the globals and closures of its forward and of the functions that it holds."""
        for function in (module.__class__.forward, *vars(module).values()):
            self._add_function(function, module.__class__)

    def _add_function(self, value: Any, owner: type) -> None:
        function = _function_in(value)
        if function is None or (function, owner) in self._functions:
            return
        if obstacle := obstacle_in(function.__code__):
            raise Untraceable(obstacle)
        names, outer = names_in(function.__code__), function.__globals__
        readers: list[Callable[[], Any]] = [
            *(functools.partial(outer.get, name) for name in names if name in outer),
            *(functools.partial(getattr, c, "cell_contents") for c in function.__closure__ or ()),
        ]
        variables = [read() for read in readers]
        members = [vars(kind).get(name) for kind in owner.__mro__ for name in names]
        if any(map(_is_cached, (*variables, *members))):
            raise Untraceable("it calls a cached function, which would keep a traced value")
        for read in readers:
            if not inspect.isroutine(read()) and not isinstance(read(), type | ModuleType):
                self._add_reader(read, _DEPTH - 1)
        helpers = [v for v in variables if inspect.isfunction(v) and v.__globals__ is outer]
        self._functions.add((function, owner))
        try:
            for helper in (*helpers, *members):
                self._add_function(helper, owner)
        except Untraceable:
            self._functions.remove((function, owner))
            raise

    def knows(self, value: object) -> bool:
        """Whether the value is among the state."""
        return id(value) in self._known

    def holds(self) -> bool:
        now = chain(chain.from_iterable(self._views), _END)
        if not all(map(operator.is_, now, chain(self._items, _END))):
            return False
        return not self._facts or all(read() == value for read, value in self._facts)

    def restore(self) -> None:
        for owner, name, value in self._slots:
            if getattr(owner, name, None) is not value:
                setattr(owner, name, value)
        for array, contents in self._arrays:
            if array.tobytes() != contents.tobytes():
                array[...] = contents
        for container, copy in self._copies.values():
            now, before = (chain(c, _items(c), _END) for c in (container, copy))
            if not all(map(operator.is_, now, before)):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(copy)
