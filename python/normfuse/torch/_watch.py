"""The Python state that a trace took as constant, and whether it still holds."""

import dis
import functools
import inspect
import operator
import random
from collections import deque
from collections.abc import Callable, Collection, Iterator
from itertools import chain, pairwise
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules import module as global_hooks

# How far to look into an attribute: a configuration object, its lists, and theirs.
_DEPTH = 3

# An array's contents are compared at every call.
_MAX_ARRAY_BYTES = 1 << 16

_NOT_EXPLORED = (torch.Tensor, nn.Module, ModuleType, type)
_CACHED = type(functools.cache(len))
_LOADS = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
_SEEDING = ("manual_seed", "manual_seed_all", "set_rng_state", "set_state", "fork_rng")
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


@functools.cache
def _acts_outside(code: CodeType) -> bool:
    return any(
        instruction.opname == "STORE_GLOBAL"
        or (instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars)
        or (instruction.opname == "LOAD_GLOBAL" and instruction.argval in ("print", "time"))
        or (instruction.opname in _LOADS and instruction.argval in _SEEDING)
        for instruction in dis.get_instructions(code)
    )


@functools.cache
def _asks_for_type(code: CodeType) -> bool:
    """Whether it has `type(...)` of anything but self. No stand-in can answer that."""
    return any(
        first.opname == "LOAD_GLOBAL" and first.argval == "type" and second.argval != "self"
        for first, second in pairwise(dis.get_instructions(code))
    )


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
        self._views.append(_items(container))
        self._items += _items(container)
        self._known.update(map(id, _items(container)))
        return True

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
        if depth == 0 or inspect.isroutine(value) or isinstance(value, _NOT_EXPLORED):
            return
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

    def add_function(self, function: Any, owner: type) -> None:
        """Watches the globals and the closure of a forward, and of the helpers that it names."""
        function = inspect.unwrap(function)
        if not inspect.isfunction(function) or function.__module__.startswith("torch.nn."):
            return
        if (function, owner) in self._functions:
            return
        code, outer = function.__code__, function.__globals__
        if _acts_outside(code):
            raise Untraceable("it prints, seeds, reads the clock or assigns to an outer variable")
        if _asks_for_type(code):
            raise Untraceable("it asks for the type of a value")
        readers: list[Callable[[], Any]] = [
            *(functools.partial(outer.get, name) for name in code.co_names if name in outer),
            *(functools.partial(getattr, c, "cell_contents") for c in function.__closure__ or ()),
        ]
        named = [*(read() for read in readers), *(getattr(owner, n, None) for n in code.co_names)]
        if any(type(value) is _CACHED for value in named):
            raise Untraceable("it calls a cached function, which would keep a traced value")
        for read in readers:
            if not inspect.isroutine(read()) and not isinstance(read(), type | ModuleType):
                self._add_reader(read, _DEPTH - 1)
        self._functions.add((function, owner))
        try:
            for value in named:
                if inspect.isfunction(value) and value.__globals__ is outer:
                    self.add_function(value, owner)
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
            if len(container) != len(copy) or not all(
                map(operator.is_, _items(container), _items(copy))
            ):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(copy)
