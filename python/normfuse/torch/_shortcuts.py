"""Calls a forward's graphs without Dynamo's frame evaluation.

That takes as long as a few launches, and while it is on it slows every call of Python. The guards
are still Dynamo's, and so is the code that gathers a graph's inputs and replays its side effects.
"""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from normfuse.torch._private_dynamo import Compiled

# Blocks may come and go.
_MAX_BLOCKS = 1024


class Shortcut(NamedTuple):
    compiled: Compiled
    function: Callable[..., Any]
    resumes: bool  # after a break, in a function that may have to switch the evaluation on


def _make_binder(function: FunctionType) -> Callable[..., dict[str, Any]]:
    """A function with the same parameters, which gives the locals that a call begins with."""
    code, cells = function.__code__, function.__closure__ or ()
    stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    given = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars.bit_count()]
    # Generated code may have names that source can't spell, so they are put in afterwards.
    spelled = [f"v{i}" for i in range(len(given))]
    items = [f"{name!r}: {variable}" for name, variable in zip(given, spelled, strict=True)]
    items += [f"{name!r}: cells[{i}].cell_contents" for i, name in enumerate(code.co_freevars)]
    names: dict[str, Any] = {"cells": cells}
    bind: FunctionType = eval(f"lambda {', '.join(spelled)}: {{{', '.join(items)}}}", names)
    bind.__code__ = bind.__code__.replace(
        co_varnames=given,
        co_argcount=code.co_argcount,
        co_posonlyargcount=code.co_posonlyargcount,
        co_kwonlyargcount=code.co_kwonlyargcount,
        co_flags=bind.__code__.co_flags | stars,
    )
    bind.__defaults__, bind.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return bind


class Shortcuts:
    """Those of one clone of a forward, or of one function that resumes it after a break."""

    def __init__(self, clone: FunctionType) -> None:
        self.clone = clone
        self.entries: list[Shortcut] = []  # replaced and never changed, since threads share it
        self.latest: dict[int, Shortcut | None] = {}  # by the id of each block that has run one
        self.bind = _make_binder(clone)

    def add(self, compiled: Compiled, resumes: bool) -> None:
        clone = self.clone
        function = FunctionType(
            compiled.code, clone.__globals__, clone.__name__, clone.__defaults__, clone.__closure__
        )
        function.__kwdefaults__ = clone.__kwdefaults__
        others = (entry for entry in self.entries if entry.compiled.is_alive())
        self.entries = [Shortcut(compiled, function, resumes), *others]
        self.latest = dict.fromkeys(self.latest)

    def find(self, module: Any, args: Any, kwargs: Any) -> Shortcut | None:
        """The one whose guards hold for these arguments. The block's own latest is asked first."""
        if not (entries := self.entries):
            return None
        try:
            scope = self.bind(*args, **kwargs)
        except (TypeError, ValueError):  # the forward itself will say what is wrong
            return None
        latest = self.latest.get(id(module))
        if latest and latest.compiled.check(scope) and latest.compiled.is_alive():
            return latest
        for entry in entries:
            if entry is not latest and entry.compiled.check(scope) and entry.compiled.is_alive():
                if len(self.latest) >= _MAX_BLOCKS:
                    self.latest.clear()
                self.latest[id(module)] = entry
                return entry
        return None
