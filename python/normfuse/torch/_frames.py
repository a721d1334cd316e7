"""A forward that is not PyTorch's own, as a frame that Dynamo compiles with our back end.

Dynamo keeps its graphs with a code object, so each kind of block runs a clone of its forward's
code. A callback of ours stands in front of Dynamo's. It lets Dynamo have that clone and the frames
that resume it after a graph break, and nothing else: what is called at a break runs as Python, and
the fused modules in it compile on their own. So Dynamo leaves nothing on the user's own code.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from normfuse import UnsupportedError
from normfuse.torch import (
    _backend,
    _blocks,
    _caches,
    _fidelity,
    _guards,
    _private,
    _recomputation,
    _unguarded,
)
from normfuse.torch._clones import clone
from normfuse.torch._known import is_pytorchs
from normfuse.torch._misses import Misses
from normfuse.torch._private_dynamo import Dynamo
from normfuse.torch._private_guards import Guards
from normfuse.torch._report import running, whole_forward
from normfuse.torch._shortcuts import Shortcuts
from normfuse.torch._tensors import PLAIN_TYPES, autocast_state, warn_once

# For one frame in one mode. Beyond these, compiling costs more than it gains: something changes at
# every call.
_MAX_GRAPHS = 8

DIFFERS = "its rate differs from block to block"
CUT = "a part runs as Python"
NOTHING = "it has nothing to fuse"
UNSHARED = "each block of its kind would need graphs of its own"
_RESTLESS = "its arguments or attributes change too often for compiling to pay"

_serial = itertools.count(1)


def _in_own_frame(function: Any) -> Any:
    """Dynamo inlines PyTorch's code and callable objects, but takes no frame of theirs."""
    if type(function) is FunctionType and not is_pytorchs(function):
        return function

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    return forward


@dataclass(slots=True)
class _Call:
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


class _Hooked(Exception):
    """The frame, which has not begun, belongs with the graphs for blocks that have hooks."""


class _Failed(Exception):
    """A graph has raised an error that its Python may handle, and the call has had no effect."""


class _Thread(threading.local):
    call: _Call | None = None  # the innermost
    compiling: CodeType | None = None


_thread = _Thread()


def is_compiling() -> bool:
    """Whether the compilation on this thread is one of `fuse`."""
    return _thread.compiling is not None


def loss_around_blocks() -> nn.Module | None:
    """The module in compilation if it holds blocks, which are then fused one by one."""
    call = _thread.call
    is_around = call is not None and not call.frames.strict and _blocks.holds_blocks(call.module)
    return call.module if call is not None and is_around else None


def runs_apart(kind: type) -> bool:
    return _thread.call is not None and kind in _thread.call.frames.apart


def _kind_of_call(call: _Call) -> object:
    return (call.modes, *call.kwargs, *map(type, call.arguments))


def _first_line(error: object) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0] if lines else type(error).__name__


def _why_cut(call: _Call, dynamos: str | None) -> str:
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


def _compile_graph(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    call = _thread.call
    assert call is not None
    compiler = _compiler()
    assert isinstance(compiler, _Compiler)
    if unfaithful := _fidelity.why_unfaithful(graph, compiler.dynamo):
        raise UnsupportedError(unfaithful)
    own = _fidelity.own_code(compiler.dynamo.traced_code())
    _guards.lighten(guards := compiler.dynamo.guards(), _unguarded.names_in(own))
    matched = _backend.match_graph(graph, call.frames.strict)
    function, left = _fidelity.restoring_modes(graph, matched.function), matched.left
    # Dynamo leaves the side effects of Python until after the graph.
    is_handled = _fidelity.runs_in_try(graph, own)
    if is_handled and (
        _thread.compiling is not call.frames.code or not _fidelity.is_repeatable(graph)
    ):
        raise UnsupportedError(_fidelity.HANDLES)
    reason = _private.break_reason(graph)
    call.is_cut = reason is not None
    call.gains = matched.gains or reason is not None
    if reason is not None or _thread.compiling is not call.frames.code:
        left = [*left, whole_forward(f"{CUT}, since {_why_cut(call, reason)}")]

    def run(*values: Any) -> Any:
        try:
            result = function(*values)
        except Exception as error:
            if is_handled and not _private.ends_recomputation(error):
                raise _Failed from error
            raise
        running.log.extend(left)
        return result

    _private.never_compile(run.__code__)
    call.graph, call.guards = run, guards
    return run


class _Compiler:
    """The one link to Dynamo, made when the first forward needs it."""

    def __init__(self) -> None:
        self.dynamo = Dynamo()
        self.converters = {w: self.dynamo.converter(_compile_graph, whole=w) for w in (False, True)}
        self.callback = self._meet  # Dynamo finds a graph by this very object

    def _callback_for(self, code: CodeType) -> Any:
        call = _thread.call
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
            call, found = _thread.call, None
            if call is not None and (code, id(call.module)) not in call.frames.misses:
                shortcuts = call.frames.shortcuts.get(code)
                found = shortcuts.find(call.module, args, {}) if shortcuts else None
            return (found.function if found else evaluated)(*args)

        _private.never_compile(resume.__code__)
        return resume

    def _meet(self, frame: Any, cache: Any, state: Any) -> Any:
        """Dynamo's callback, for a frame that has no graph whose guards hold."""
        call, code = _thread.call, frame.f_code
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
def _compiler() -> _Compiler | str:
    """Or why there is none."""
    try:
        return _Compiler()
    except (LookupError, RuntimeError) as error:
        return str(error)


class Frames:
    """The graphs of one forward, for the blocks of one kind."""

    def __init__(
        self,
        function: Any,
        strict: bool,
        prepare: Callable[[nn.Module], None],
        apart: set[type],
        path_to_index: list[str] | None,
    ) -> None:
        self.function = function
        self.strict = strict
        self.prepare = prepare  # makes a module with hooks end the graph that calls it
        self.apart = apart  # the classes of the layers that end a graph in training
        self.path_to_index = path_to_index  # None unless the blocks are layers of a KV cache
        own = _in_own_frame(function)
        # Dynamo remembers by name which sizes vary, and those of another kind say nothing of ours.
        self.clone = clone(own, f"{own.__code__.co_name}_{next(_serial)}")
        self.code = self.clone.__code__
        self.first = Shortcuts(self.clone)
        self.shortcuts = {id(self.code): self.first}  # with those that resume it, by their code
        self._cloned = (own, own.__code__, own.__defaults__, own.__kwdefaults__)
        self.graphs: dict[int, dict[object, list[int]]] = {}  # by code and mode, the blocks' ids
        self.refusals: dict[object, str] = {}
        self.gaining: set[object] = set()  # as the keys of refusals
        self.misses = Misses()
        # A graph that ends at a hook holds without it too, so blocks with hooks have their own.
        self.with_hooks: Frames | None = None
        self.is_for_hooks = False
        self.hooked: dict[int, weakref.ref[nn.Module]] = {}  # by a block's id, a part that had some

    def is_current(self) -> bool:
        """False once the function has other code or defaults, as after a notebook's reload."""
        own, code, defaults, keywords = self._cloned
        return (
            own.__code__ is code and own.__defaults__ is defaults and own.__kwdefaults__ is keywords
        )

    def known_miss(self, call: _Call, code: CodeType) -> str | None:
        has_missed = (id(code), id(call.module)) in self.misses
        return self.misses.reason(code, call.module, _kind_of_call(call)) if has_missed else None

    def _missed(self, call: _Call, code: CodeType, reason: str) -> str:
        block, modes = id(call.module), self.graphs.get(id(code), {}).values()
        is_final = reason in (NOTHING, UNSHARED) and not self.is_for_hooks
        # Only with gradients may a call have to be recomputed in the graph that it ran in.
        can_drop_graphs = reason == NOTHING and not torch.is_grad_enabled()
        is_final &= can_drop_graphs or not any(block in blocks for blocks in modes)
        # A checkpoint's recomputation must not find a graph that its first run lacked.
        if is_final or (reason == UNSHARED and _private.running_checkpoint()):
            self.misses.note(code, call.module, _kind_of_call(call), reason)
        return reason

    def leave(self, module: nn.Module, reason: str, is_whole: bool = True) -> None:
        if self.strict:
            raise UnsupportedError(f"can't fuse the forward of {type(module).__name__}: {reason}")
        if is_whole:
            _recomputation.note_python()
        running.log.append(whole_forward(reason))

    def convert(self, call: _Call, frame: Any, is_empty: bool, run: Callable[[Any], Any]) -> Any:
        """Dynamo's result, or the reason to run the frame as Python."""
        module, code = call.module, frame.f_code
        tensors = [value for value in frame.f_locals.values() if isinstance(value, torch.Tensor)]
        for tensor in tensors:
            if type(tensor) not in PLAIN_TYPES or tensor.is_nested:
                kind = "nested tensor" if tensor.is_nested else type(tensor).__name__
                return f"normfuse can't take a {kind}"
        if _blocks.is_lazy(module):  # Dynamo would initialize it, and then rewind the generator
            return "its parameters are not initialized yet"
        hooked = _blocks.hooked_parts(module)
        if hooked and code is self.code and not self.is_for_hooks:
            raise _Hooked
        refusal = (id(code), call.modes, *hooked)
        if refusal in self.refusals:
            return self._missed(call, code, self.refusals[refusal])

        if is_empty:  # also after torch.compiler.reset()
            self.graphs.pop(id(code), None)
        first = [(x.dtype, x.device, x.requires_grad) for x in tensors[:1]]
        cached = _caches.states_of(call.shown)
        mode = (refusal, torch.is_inference_mode_enabled(), autocast_state(), *first, cached)
        blocks = self.graphs.get(id(code), {}).get(mode, [])
        # A recomputation that is no known miss had a graph in its first run, and needs one now.
        has_limits = not self.strict and not _private.is_unpacking_checkpoint()
        if has_limits and len({*blocks, id(module)}) > _blocks.MAX_BLOCKS:
            return self._missed(call, code, UNSHARED)
        if has_limits and len(blocks) >= _MAX_GRAPHS:
            if (checkpoint := _private.running_checkpoint()) is None:
                return _RESTLESS
            # The block may have run in it already, and all its calls there must go one way.
            self.misses.note(code, module, _kind_of_call(call), _RESTLESS, after=checkpoint)

        for part in hooked.values():
            self.prepare(part)
        call.gains = call.is_cut = True
        result = self._compile(call, code, run)
        if isinstance(result, str):
            call.refusals[refusal] = result
        else:
            self.graphs.setdefault(id(code), {})[mode] = [*blocks, id(module)]
            if call.gains:
                self.gaining.add(refusal)
            # A forward's first call may have returned early, so it takes two to give up on it.
            is_settled = bool(blocks) or code is not self.code
            if is_settled and refusal not in self.gaining and not self.strict:
                call.refusals[refusal] = NOTHING
        return result

    def _compile(self, call: _Call, code: CodeType, run: Callable[[Any], Any]) -> Any:
        compiler = _compiler()
        assert isinstance(compiler, _Compiler)
        is_whole = self.strict and not any(map(_blocks.runs_alone, call.module.modules()))
        outer, _thread.compiling = _thread.compiling, code
        try:
            with compiler.dynamo.compiling(
                _caches.VARYING if self.path_to_index is not None else ()
            ):
                result = run(compiler.converters[is_whole])
            if result is None:
                return _why_cut(call, None)
            return _fidelity.RANDOM if _private.replays_draws(result) else result
        except Exception as error:  # where the call is wrong, Python will raise the true error
            cause = getattr(error, "inner_exception", error)
            return str(cause) if isinstance(cause, UnsupportedError) else _why_cut(call, str(cause))
        finally:
            _thread.compiling = outer

    def _has_hooked_part(self, module: nn.Module) -> bool:
        """To look through all parts would take longer than a small block's work."""
        part = find() if (find := self.hooked.get(id(module))) else None
        if part is not None and _private.has_hooks(part):
            return True
        self.hooked.pop(id(module), None)
        for part in _blocks.hooked_parts(module).values():
            self.hooked[id(module)] = weakref.ref(part)
        return id(module) in self.hooked

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.with_hooks is not None and self._has_hooked_part(module):
            return self.with_hooks.call(module, args, kwargs)
        path = self.path_to_index
        shown = () if path is None else _caches.show_own_layer(module, path, args, kwargs)
        try:
            has_missed = self.misses and (id(self.code), id(module)) in self.misses
            found = None if has_missed else self.first.find(module, (module, *args), kwargs)
            if found and not found.resumes:
                return found.function(module, *args, **kwargs)
            call = _Call(self, module, args, kwargs, {}, shown)
            return self._attend(call, found.function) if found else self._evaluate(call)
        except _Failed:
            pass
        finally:
            if shown:
                _caches.restore(shown)
        _recomputation.note_python()
        running.log.append(whole_forward(_fidelity.HANDLES))
        return self.function(module, *args, **kwargs)

    def _evaluate(self, call: _Call) -> Any:
        """Runs the clone under Dynamo's frame evaluation, unless that is known to be no use."""
        compiler, module, args, kwargs = _compiler(), call.module, call.args, call.kwargs
        if isinstance(compiler, str):
            self.leave(module, compiler)
            warn_once(compiler)
            return self.function(module, *args, **kwargs)
        # With nothing to look up, Dynamo can be passed by.
        reason = None if self.graphs else self.refusals.get((id(self.code), call.modes))
        if reason or (self.misses and (reason := self.known_miss(call, self.code))):
            self.leave(module, reason)
            return self.function(module, *args, **kwargs)

        try:
            return self._attend(
                call, compiler.dynamo.with_callback(self.clone, lambda _: compiler.callback)
            )
        except _Hooked:
            with_hooks = Frames(
                self.function, self.strict, self.prepare, self.apart, self.path_to_index
            )
            with_hooks.is_for_hooks, self.with_hooks = True, with_hooks
            return with_hooks._evaluate(_Call(with_hooks, module, args, kwargs, {}, call.shown))

    def _attend(self, call: _Call, function: Callable[..., Any]) -> Any:
        """Makes the call, in which Dynamo's callback may meet frames."""
        outer, _thread.call = _thread.call, call
        try:
            result = function(call.module, *call.args, **call.kwargs)
        finally:
            _thread.call = outer
        if call.refusals:
            self.refusals |= call.refusals
        return result
