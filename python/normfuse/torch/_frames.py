"""A forward that is not PyTorch's own, as frames that Dynamo compiles, and the limits on that.

Dynamo keeps its graphs with a code object, so each kind of block runs a clone of that code.
"""

import itertools
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from normfuse import UnsupportedError
from normfuse.torch import (
    _blocks,
    _caches,
    _fidelity,
    _private,
    _recomputation,
)
from normfuse.torch._clones import clone
from normfuse.torch._compiler import (
    Call,
    Compiler,
    Failed,
    end_trace,
    find_compiler,
    thread,
    why_cut,
)
from normfuse.torch._known import is_pytorchs
from normfuse.torch._misses import Misses
from normfuse.torch._report import running, whole_forward
from normfuse.torch._shortcuts import Shortcuts
from normfuse.torch._tensors import PLAIN_TYPES, autocast_state, warn_once

# For one frame in one mode. Beyond these, compiling costs more than it gains: something changes at
# every call.
_MAX_GRAPHS = 8

DIFFERS = "its rate differs from block to block"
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


class _Hooked(Exception):
    """The frame, which has not begun, belongs with the graphs for blocks that have hooks."""


def _kind_of_call(call: Call) -> object:
    return (call.modes, *call.kwargs, *map(type, call.arguments))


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

    def known_miss(self, call: Call, code: CodeType) -> str | None:
        has_missed = (id(code), id(call.module)) in self.misses
        return self.misses.reason(code, call.module, _kind_of_call(call)) if has_missed else None

    def _has_own_graphs(self, module: nn.Module, code: CodeType) -> bool:
        return any(id(module) in blocks for blocks in self.graphs.get(id(code), {}).values())

    def _missed(self, call: Call, code: CodeType, reason: str) -> str:
        is_final = reason in (NOTHING, UNSHARED) and not self.is_for_hooks
        # Only with gradients may a call have to be recomputed in the graph that it ran in.
        can_drop_graphs = reason == NOTHING and not torch.is_grad_enabled()
        is_final &= can_drop_graphs or not self._has_own_graphs(call.module, code)
        # A checkpoint's recomputation must not get a graph that its first run lacked.
        if is_final or (reason in (UNSHARED, _RESTLESS) and _private.saved_tensor_hooks(True)):
            self.misses.note(code, call.module, _kind_of_call(call), reason)
        return reason

    def _must_go_on(self, call: Call, code: CodeType, reason: str) -> bool:
        """Whether a checkpoint needs a graph beyond the limits: all a block's calls go one way."""
        if _private.is_unpacking_checkpoint():  # as it is no known miss, its first run had one
            return True
        if (checkpoint := _private.running_checkpoint()) is None:
            return False
        shortcuts = self.shortcuts.get(id(code))
        may_have_run = not (shortcuts and shortcuts.entries) or id(call.module) in shortcuts.latest
        if may_have_run or self._has_own_graphs(call.module, code):
            self.misses.note(code, call.module, _kind_of_call(call), reason, after=checkpoint)
            return True
        return False

    def leave(self, module: nn.Module, reason: str, is_whole: bool = True) -> None:
        if self.strict:
            raise UnsupportedError(f"can't fuse the forward of {type(module).__name__}: {reason}")
        if is_whole:
            _recomputation.note_python()
        running.log.append(whole_forward(reason))

    def convert(self, call: Call, frame: Any, is_empty: bool, run: Callable[[Any], Any]) -> Any:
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
        is_unshared = len({*blocks, id(module)}) > _blocks.MAX_BLOCKS
        if not self.strict and (is_unshared or len(blocks) >= _MAX_GRAPHS):
            reason = UNSHARED if is_unshared else _RESTLESS
            if not self._must_go_on(call, code, reason):
                return self._missed(call, code, reason)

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

    def _compile(self, call: Call, code: CodeType, run: Callable[[Any], Any]) -> Any:
        compiler = find_compiler()
        assert isinstance(compiler, Compiler)
        is_whole = self.strict and not any(map(_blocks.runs_alone, call.module.modules()))
        outer, thread.compiling = thread.compiling, code
        try:
            varying = _caches.VARYING if self.path_to_index is not None else ()
            with compiler.dynamo.compiling(varying, end_trace):
                result = run(compiler.converters[is_whole])
            if result is None:
                return why_cut(call, None)
            return _fidelity.RANDOM if _private.replays_draws(result) else result
        except Exception as error:  # where the call is wrong, Python will raise the true error
            cause = getattr(error, "inner_exception", error)
            return str(cause) if isinstance(cause, UnsupportedError) else why_cut(call, str(cause))
        finally:
            thread.compiling = outer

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
            call = Call(self, module, args, kwargs, {}, shown)
            return self._attend(call, found.function) if found else self._evaluate(call)
        except Failed:
            pass
        finally:
            if shown:
                _caches.restore(shown)
        _recomputation.note_python()
        running.log.append(whole_forward(_fidelity.HANDLES))
        return self.function(module, *args, **kwargs)

    def _evaluate(self, call: Call) -> Any:
        """Runs the clone under Dynamo's frame evaluation, unless that is known to be no use."""
        compiler, module, args, kwargs = find_compiler(), call.module, call.args, call.kwargs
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
            return with_hooks._evaluate(Call(with_hooks, module, args, kwargs, {}, call.shown))

    def _attend(self, call: Call, function: Callable[..., Any]) -> Any:
        """Makes the call, in which Dynamo's callback may meet frames."""
        outer, thread.call = thread.call, call
        try:
            result = function(call.module, *call.args, **call.kwargs)
        finally:
            thread.call = outer
        if call.refusals:
            self.refusals |= call.refusals
        return result
