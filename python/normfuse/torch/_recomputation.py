"""Gives the two runs of a reentrant checkpoint the same dropout masks.

A graph's dropout is ours, and that of a forward which runs as Python is PyTorch's. One run may be a
graph and the other not: a mode watches only one, or Dynamo takes the forward only without
gradients. So a module remembers how its first runs went, and the recomputation follows.
"""

import inspect
import itertools
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from normfuse import UnsupportedError
from normfuse.torch import _private
from normfuse.torch._blocks import flags_in
from normfuse.torch._dropout import draw_seed, draws, seeded_dropout
from normfuse.torch._tensors import DTYPES

_REMEMBERED = 1024  # first runs of one module

_OTHER_MASKS = (
    "a reentrant checkpoint can't recompute this forward with the same dropout masks, since other "
    "parts of it run as Python than at first; use use_reentrant=False"
)


@dataclass(slots=True)
class _Run:
    began: int  # the number of autograd's next node, and so greater than the checkpoint's
    flags: list[object]  # the module's mode, and the call's booleans
    first: "_Run | None"  # the one that it recomputes
    thread: int = field(default_factory=threading.get_ident)  # each numbers its own nodes
    is_python: bool = False
    seeds: int = 0  # with those of the modules that it calls

    @property
    def needs_our_masks(self) -> bool:
        return self.first is not None and not self.first.is_python and self.first.seeds > 0


class _Thread(threading.local):
    run: _Run | None = None  # the innermost
    seeds_python = False


checkpointed = _Thread()


class _NoGraph(Exception):
    """The forward, which has not begun, must run as Python with our masks."""


def note_python() -> None:
    """Called before a whole forward runs as Python."""
    if (run := checkpointed.run) is not None:
        if run.needs_our_masks:
            raise _NoGraph
        run.is_python = True


def _dropout(input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    if training and p != 0 and input.dtype in DTYPES:
        return seeded_dropout(input, p, draw_seed(input.device), inplace)
    return F.dropout(input, p, training, inplace)


_DROPOUTS: dict[object, Callable[..., Tensor]] = {
    F.dropout: _dropout,
    torch.dropout: lambda input, p, train: _dropout(input, p, train, False),
    torch.dropout_: lambda input, p, train: _dropout(input, p, train, True),
}


class _OurMasks(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = _DROPOUTS.get(func, func) if checkpointed.seeds_python else func
        return function(*args, **(kwargs or {}))


def _follow(run: _Run, usual: Callable[..., Any], python: Callable[..., Any], call: Any) -> Any:
    if run.first is not None:
        checkpointed.seeds_python = False
        if run.first.is_python:
            run.is_python = True
            return python(*call)
    try:
        return usual(*call)
    except _NoGraph:
        pass
    checkpointed.seeds_python = True
    with _OurMasks():
        return python(*call)


class History:
    """One module's first runs."""

    def __init__(self) -> None:
        self.runs: deque[_Run] = deque(maxlen=_REMEMBERED)
        self.recomputing: tuple[int, int] | None = None
        self.pending: list[_Run] = []  # that checkpoint's calls and all later ones, the next last
        # Those repeated inside a checkpoint that is not reentrant, by its hook. It runs them again.
        self.repeated = WeakKeyDictionary[object, list[_Run]]()

    def _first(self, flags: list[object]) -> _Run | None:
        if _private.is_unpacking_checkpoint():
            repeated = itertools.chain(*self.repeated.values())
            return next((run for run in repeated if run.flags == flags), None)
        place = _private.function_in_backward()
        if place is None:
            return None
        if place != self.recomputing:
            self.recomputing = place
            later = [run for run in reversed(self.runs) if run.began > place[1]]
            nearest = min(later, key=lambda run: run.began, default=None)
            self.pending = [run for run in later if nearest and run.thread == nearest.thread]
        if not self.pending:
            return None
        # A reversible network recomputes its last call first.
        alike = (i for i in reversed(range(len(self.pending))) if self.pending[i].flags == flags)
        first = self.pending.pop(next(alike, -1))
        hooks: Any = _private.saved_tensor_hooks(True)
        if hooks and inspect.isfunction(hooks[1]):
            self.repeated.setdefault(hooks[1], []).append(first)
        return first

    def call(self, usual: Callable[..., Any], python: Callable[..., Any], call: Any) -> Any:
        """Makes a call in its usual way, or else as its first run requires."""
        module, args, kwargs = call
        flags = flags_in([module.training], args, kwargs.values())
        run = _Run(_private.next_node_number(), flags, self._first(flags))
        if _private.is_in_function_forward():
            self.runs.append(run)
        outer, before = (checkpointed.run, checkpointed.seeds_python), draws.count
        checkpointed.run = run
        try:
            result = _follow(run, usual, python, call)
        finally:
            checkpointed.run, checkpointed.seeds_python = outer
        first, run.first, run.seeds = run.first, None, draws.count - before
        if first is not None and first.flags == flags and first.seeds != run.seeds:
            raise UnsupportedError(_OTHER_MASKS)
        return result


def may_be_checkpointed() -> bool:
    return (
        checkpointed.run is not None
        or _private.is_in_function_forward()
        or _private.function_in_backward() is not None
        or _private.is_unpacking_checkpoint()
    )
