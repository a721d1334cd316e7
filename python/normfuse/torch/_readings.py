"""What a known module would call, and a quick test that it still would.

A reader sees the module through a recorder. The attributes that it has asked for become one
generated function, which compares them with what they were, and fetches the module's tensors.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse.torch import _checked, _private
from normfuse.torch._known import is_pytorchs

# Gives the tensors of the module's call, or None if the module must be read again.
Recall: TypeAlias = Callable[[Any], tuple[Tensor, ...] | None]


def never(module: Any) -> None:
    """The recall of a module that must be read at every call."""


class Recorder:
    def __init__(self, module: nn.Module) -> None:
        self.__module, self.recorded = module, dict[str, Any]()

    def __getattr__(self, name: str) -> Any:
        value = self.recorded[name] = getattr(self.__module, name)
        return value


def _is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return value is None or type(value) in (float, int, bool, str)


@functools.cache
def _maker(conditions: str, results: str, count: int) -> Callable[..., Recall]:
    source = f"""
def make({", ".join(f"c{i}" for i in range(count))}):
    def recall(m):
        try:
            d = m.__dict__
            if {conditions}:
                return ({results})
        except (KeyError, AttributeError):
            pass
    return recall
"""
    names: dict[str, Any] = {"F": F, "torch": torch, "Tensor": Tensor, "MethodType": MethodType}
    exec(compile(source, "<normfuse>", "exec"), names)
    maker: Callable[..., Recall] = names["make"]
    return maker


class Conditions:
    """On a module `m` with the attributes `d`. They hold neither a module nor a tensor."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.constants: list[Any] = []
        self.texts: list[str] = []
        self.tensors: dict[int, str] = {}  # the variable for each, by its id
        self.are_complete = isinstance(module, nn.Module)
        self._require("type(m)", type(module))
        self._require("c0.forward", getattr(type(module), "forward", None))

    def _require(self, text: str, value: object) -> None:
        self.texts.append(f"{text} is c{len(self.constants)}")
        self.constants.append(value)

    def add_methods(self, names: tuple[str, ...]) -> bool:
        """That those which the module has stay as they are. True if they are PyTorch's own."""
        methods = {name: getattr(type(self.module), name, None) for name in names}
        present = [name for name in names if methods[name] is not None]
        for name in present:
            self._require(f"c0.{name}", methods[name])
            self.texts.append(f"{name!r} not in d")
        is_hidden = any(name in vars(self.module) for name in present)
        self.are_complete &= not is_hidden
        return not is_hidden and all(is_pytorchs(methods[name]) for name in present)

    def add_plainness(self) -> None:
        """That a call of the module, which is plain now, still runs only its class's forward."""
        self.texts += [f"not d[{name!r}]" for name in _private.HOOKS]
        self.texts.append(f"d.get({_private.COMPILED_CALL!r}) is None")
        if "forward" in vars(self.module):
            self.texts.append("type(f := d['forward']) is MethodType and f.__self__ is m")
            self._require("f.__func__", self.module.forward.__func__)
        else:
            self.texts.append("'forward' not in d")

    def _text_of(self, name: str) -> str:
        """Looking in a module's tables takes a tenth of the time of its `__getattr__`."""
        kind, attributes = type(self.module), vars(self.module)
        lookups = ("__getattr__", "__getattribute__")
        is_usual = all(getattr(kind, lookup) is getattr(nn.Module, lookup) for lookup in lookups)
        self.are_complete &= is_usual and not hasattr(kind, name)
        for table in _private.TENSOR_TABLES:
            if name not in attributes and name in attributes[table]:
                self.texts.append(f"{name!r} not in d and {name!r} not in c0.__dict__")
                return f"d[{table!r}][{name!r}]"
        return f"m.{name}"

    def add_attributes(self, recorded: dict[str, Any]) -> None:
        for name, value in recorded.items():
            text = self._text_of(name)
            if isinstance(value, Tensor):
                self.are_complete &= id(value) not in self.tensors
                variable = self.tensors[id(value)] = f"t{len(self.tensors)}"
                is_registered = name not in vars(self.module)
                test = "({}) is not None" if is_registered else "isinstance({}, Tensor)"
                self.texts.append(test.format(f"{variable} := {text}"))
            else:
                self.are_complete &= _is_immutable(value)
                self._require(text, value)

    def add_function(self, function: Any) -> bool:
        """A program may replace a function of PyTorch's, and put it back.

        False if the function is one of ours that stands for one which is replaced.
        """
        if own := _checked.FUNCTIONS.get(function):
            return self.add_function(getattr(F, own)) and is_pytorchs(getattr(F, own))
        names = [f"F.{name}" for name, value in vars(F).items() if value is function]
        name = getattr(function, "__name__", "")
        if not names and vars(torch).get(name) is function:
            names = [f"torch.{name}"]
        self.are_complete &= bool(names)
        for name in names:
            self._require(name, function)
        return True

    def recall(self, tensors: tuple[Tensor, ...] = ()) -> Recall:
        if not self.are_complete or any(id(tensor) not in self.tensors for tensor in tensors):
            return never
        results = "".join(f"{self.tensors[id(tensor)]}, " for tensor in tensors)
        return _maker(" and ".join(self.texts), results, len(self.constants))(*self.constants)
