"""Calls a forward's first graph without Dynamo's frame evaluation.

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
    resumes: bool  # after a break, in a frame for which it switches the evaluation on


def _make_binder(function: FunctionType) -> Callable[..., dict[str, Any]]:
    """A function with the same parameters, which gives the locals that a call begins with."""
    code, cells = function.__code__, function.__closure__ or ()
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty, default=p.empty) for p in signature.parameters.values()]
    items = [f"{name!r}: {name}" for name in signature.parameters]
    items += [f"{name!r}: __cells[{i}].cell_contents" for i, name in enumerate(code.co_freevars)]
    names: dict[str, Any] = {"__cells": cells}
    exec(f"def bind{inspect.Signature(bare)}: return {{{', '.join(items)}}}", names)
    bind: FunctionType = names["bind"]
    bind.__defaults__, bind.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return bind


class Shortcuts:
    """Those of one clone of a forward."""

    def __init__(self, clone: FunctionType) -> None:
        self.clone = clone
        self.entries: list[Shortcut] = []  # replaced and never changed, since threads share it
        self.latest: dict[int, Shortcut] = {}  # by a block's id
        self.bind = _make_binder(clone)

    def add(self, compiled: Compiled, resumes: bool) -> None:
        clone = self.clone
        function = FunctionType(
            compiled.code, clone.__globals__, clone.__name__, clone.__defaults__, clone.__closure__
        )
        function.__kwdefaults__ = clone.__kwdefaults__
        others = (entry for entry in self.entries if entry.compiled.is_alive())
        self.entries = [Shortcut(compiled, function, resumes), *others]
        self.latest.clear()

    def find(self, module: Any, args: Any, kwargs: Any) -> Shortcut | None:
        """The one whose guards hold for this call. The block's own latest is asked first."""
        if not (entries := self.entries):
            return None
        try:
            scope = self.bind(module, *args, **kwargs)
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
