"""The callback that stands in front of Dynamo's, and the back end that Dynamo calls.

It lets Dynamo have a forward's clone and the frames that resume it after a graph break, and nothing
else: what is called at a break runs as Python, and the fused modules in it compile on their own. So
Dynamo leaves nothing on the user's own code.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule

from normfuse import UnsupportedError
from normfuse.torch import (
    _backend,
    _blocks,
    _caches,
    _fidelity,
    _guards,
    _private,
    _unguarded,
)
from normfuse.torch._private_dynamo import Dynamo
from normfuse.torch._private_guards import Guards
from normfuse.torch._report import running, whole_forward
from normfuse.torch._shortcuts import Shortcuts

if TYPE_CHECKING:
    from normfuse.torch._frames import Frames

CUT = "a part runs as Python"


@dataclass(slots=True)
class Call:
    frames: "Frames"
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    refusals: dict[object, str]  # they count if the call succeeds
    shown: Sequence[_caches.Shown] = ()
    gains: bool = False  # whether the latest compilation found a chain, or leads to another frame
    graph: object = None  # the function that it made
    guards: Guards | None = None  # for that
    is_cut: bool = False  # whether that ends before the frame does

    @property
    def arguments(self) -> tuple[Any, ...]:
        return (*self.args, *self.kwargs.values())

    @property
    def modes(self) -> tuple[Any, ...]:
        """With `training`. What Dynamo gives up on in some may be worth a graph in others."""
        given = (self.module.__dict__.values(), self.args, self.kwargs.values())
        return (*_blocks.flags_in(*given), torch.is_grad_enabled())


class Failed(Exception):
    """A graph has raised an error that its Python may handle, and the call has had no effect."""


class _Thread(threading.local):
    call: Call | None = None  # the innermost
    compiling: CodeType | None = None


thread = _Thread()


def is_compiling() -> bool:
    """Whether the compilation on this thread is one of `fuse`."""
    return thread.compiling is not None


def loss_around_blocks() -> nn.Module | None:
    """The module in compilation if it holds blocks, which are then fused one by one."""
    call = thread.call
    is_around = call is not None and not call.frames.strict and _blocks.holds_blocks(call.module)
    return call.module if call is not None and is_around else None


def runs_apart(kind: type) -> bool:
    return thread.call is not None and kind in thread.call.frames.apart


def _first_line(error: object) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0] if lines else type(error).__name__


def why_cut(call: Call, dynamos: str | None) -> str:
    """Why a frame is more than one graph."""
    for name in _blocks.hooked_parts(call.module):
        return f"{name} has hooks"
    if loss_around_blocks() is not None:
        return _blocks.IN_BLOCKS
    for name, part in call.module.named_modules():
        if type(part) in call.frames.apart and part.training:
            return f"the rate of {name} differs from block to block"
        if isinstance(part, nn.RNNBase):
            return f"Dynamo can't trace the {type(part).__name__} {name}"
    return f"Dynamo can't trace it: {_first_line(dynamos)}" if dynamos else "Dynamo can't trace it"


def _settle_guards(graph: GraphModule) -> set[CodeType]:
    """Of the frame in compilation, whose graph may be empty. Gives the model's code in it."""
    call, compiler = thread.call, find_compiler()
    assert call is not None and isinstance(compiler, Compiler)
    if unfaithful := _fidelity.why_unfaithful(graph, compiler.dynamo):
        raise UnsupportedError(unfaithful)
    own = _fidelity.own_code(traced := compiler.dynamo.traced_code())
    call.guards = compiler.dynamo.guards()
    _guards.lighten(
        call.guards, _unguarded.names_in(own), {c.co_name for c in traced if c not in own}
    )
    return own


def end_trace(usual: Callable[[], Any]) -> Any:
    """Dynamo calls no back end for a frame without operations."""
    call = thread.call
    assert call is not None
    call.guards = None
    result = usual()
    if call.guards is None:
        _settle_guards(GraphModule({}, Graph()))
    return result


def _compile_graph(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    call, own = thread.call, _settle_guards(graph)
    assert call is not None
    matched = _backend.match_graph(graph, call.frames.strict)
    function, left = _fidelity.restoring_modes(graph, matched.function), matched.left
    # Dynamo leaves the side effects of Python until after the graph.
    is_handled = _fidelity.runs_in_try(graph, own)
    if is_handled and (
        thread.compiling is not call.frames.code or not _fidelity.is_repeatable(graph)
    ):
        raise UnsupportedError(_fidelity.HANDLES)
    reason = _private.break_reason(graph)
    call.is_cut = reason is not None
    call.gains = matched.gains or reason is not None
    if reason is not None or thread.compiling is not call.frames.code:
        left = [*left, whole_forward(f"{CUT}, since {why_cut(call, reason)}")]

    def run(*values: Any) -> Any:
        try:
            result = function(*values)
        except Exception as error:
            if is_handled and not _private.ends_recomputation(error):
                raise Failed from error
            raise
        running.log.extend(left)
        return result

    _private.never_compile(run.__code__)
    call.graph = run
    return run


class Compiler:
    """The one link to Dynamo, made when the first forward needs it."""

    def __init__(self) -> None:
        self.dynamo = Dynamo()
        self.converters = {w: self.dynamo.converter(_compile_graph, whole=w) for w in (False, True)}
        self.callback = self._meet  # Dynamo finds a graph by this very object

    def _callback_for(self, code: CodeType) -> Any:
        call = thread.call
        if (
            call is not None
            and call.frames.misses
            and (reason := call.frames.known_miss(call, code))
        ):
            call.frames.leave(call.module, reason, is_whole=False)
            return None
        return self.callback

    def _resuming(self, frames: "Frames", function: FunctionType) -> Callable[..., Any]:
        """The result lies among the forward's globals, and so must hold none of the graphs."""
        if (code := id(function.__code__)) not in frames.shortcuts:
            frames.shortcuts[code] = Shortcuts(function)
        evaluated = self.dynamo.with_callback(function, self._callback_for)

        def resume(*args: Any) -> Any:
            call, found = thread.call, None
            if call is not None and (code, id(call.module)) not in call.frames.misses:
                shortcuts = call.frames.shortcuts.get(code)
                found = shortcuts.find(call.module, args, {}) if shortcuts else None
            return (found.function if found else evaluated)(*args)

        _private.never_compile(resume.__code__)
        return resume

    def _meet(self, frame: Any, cache: Any, state: Any) -> Any:
        """Dynamo's callback, for a frame that has no graph whose guards hold."""
        call, code = thread.call, frame.f_code
        if call is None or not (
            code is call.frames.code or code.co_name.startswith(_private.RESUME_PREFIX)
        ):
            return self.dynamo.as_python(frame)
        result = call.frames.convert(call, frame, cache is None, lambda c: c(frame, cache, state))
        guards, call.guards = call.guards, None  # they hold the frame's locals
        if not isinstance(result, str):
            resuming = functools.partial(self._resuming, call.frames)
            resumes = self.dynamo.shorten(frame, result, call.graph, resuming)
            if (shortcuts := call.frames.shortcuts.get(id(code))) and (resumes or not call.is_cut):
                can_expire = guards is None or guards.can_expire
                shortcuts.add(self.dynamo.compiled(frame, result, can_expire), resumes)
            return result
        call.frames.leave(call.module, result, is_whole=code is call.frames.code)
        return self.dynamo.as_python(frame)


@functools.cache
def find_compiler() -> Compiler | str:
    """Or why there is none."""
    try:
        return Compiler()
    except (LookupError, RuntimeError) as error:
        return str(error)
