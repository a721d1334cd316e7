"""The Python state that a trace took as constant, and whether it still holds."""

import dis
import functools
import inspect
import operator
import random
from collections import deque
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules import module as global_hooks

# How far to look into an attribute: a configuration object, its lists, and theirs.
_DEPTH = 3

_END = (object(),)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_STATE = ("_parameters", "_buffers", "_modules", *_HOOKS)
_BUILT_IN = frozenset(vars(nn.Module()))
_UNSEEN_STATE = (random.Random, np.random.Generator, np.random.RandomState, Iterator)


class Untraceable(BaseException):
    """Forward must run as Python. A model's own `except Exception` must not swallow this."""

    def __init__(self, reason: str, hooks: Collection[Any] | None = None) -> None:
        super().__init__(reason)
        self.hooks = hooks  # the reason lasts only as long as these do


def forward_hooks(module: nn.Module) -> Collection[Any] | None:
    """A collection of hooks that calling the module would run, if there is any."""
    own = (getattr(module, name) for name in _HOOKS)
    shared = (global_hooks._global_forward_hooks, global_hooks._global_forward_pre_hooks)
    return next(filter(None, chain(own, shared)), None)


@functools.cache
def _acts_outside(code: CodeType) -> bool:
    return any(
        instruction.opname == "STORE_GLOBAL"
        or (instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars)
        or (instruction.opname == "LOAD_GLOBAL" and instruction.argval in ("print", "time"))
        for instruction in dis.get_instructions(code)
    )


def _still_gives(read: Callable[[], Any], value: Any) -> bool:
    return read() is value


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
        self._add(global_hooks._global_forward_hooks)
        self._add(global_hooks._global_forward_pre_hooks)
        for module in modules:
            if isinstance(module, torch.jit.ScriptModule):
                raise Untraceable("it holds TorchScript")
            self._add(vars(module))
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
        return True

    def _explore(self, value: Any, depth: int) -> None:
        if isinstance(value, nn.Module) and value not in self._modules:
            raise Untraceable(f"it holds a {type(value).__name__} that is not a submodule")
        if isinstance(value, _UNSEEN_STATE):
            raise Untraceable(f"it holds a {type(value).__name__}, whose state changes")
        if depth == 0 or callable(value) or isinstance(value, torch.Tensor | ModuleType):
            return
        if not isinstance(value, tuple | list | dict | set | deque):
            value = getattr(value, "__dict__", ())
        if isinstance(value, tuple) or self._add(value):
            for item in _items(value):
                self._explore(item, depth - 1)

    def add_fact(self, read: Callable[[], Any]) -> None:
        self._facts.append((read, read()))

    def add_function(self, function: Any) -> None:
        """Watches the globals and the closure of a forward."""
        function = inspect.unwrap(function)
        if not inspect.isfunction(function) or function.__module__.startswith("torch.nn."):
            return
        if _acts_outside(function.__code__):
            raise Untraceable("it prints, reads the clock or assigns to an outer variable")
        names = [name for name in function.__code__.co_names if name in function.__globals__]
        readers: list[Callable[[], Any]] = [
            *(functools.partial(function.__globals__.get, name) for name in names),
            *(functools.partial(getattr, c, "cell_contents") for c in function.__closure__ or ()),
        ]
        for read in readers:
            if not inspect.isroutine(read()) and not isinstance(read(), type | ModuleType):
                self.add_fact(functools.partial(_still_gives, read, read()))
                self._explore(read(), _DEPTH - 1)

    def holds(self) -> bool:
        now = chain(chain.from_iterable(self._views), _END)
        if not all(map(operator.is_, now, chain(self._items, _END))):
            return False
        return not self._facts or all(read() == value for read, value in self._facts)

    def restore(self) -> None:
        for container, copy in self._copies.values():
            if len(container) != len(copy) or not all(
                map(operator.is_, _items(container), _items(copy))
            ):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(copy)
