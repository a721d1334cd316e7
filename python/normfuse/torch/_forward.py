"""A fused module: the attributes that its instance gets, and what its forward does at a call.

The instance's `forward` is a bound method, as that of any module, so that the tools which wrap,
rebind or copy one treat it rightly. Its function holds no module.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from normfuse import UnsupportedError
from normfuse.torch import _blocks, _caches, _clones, _frames, _known, _private, _recomputation
from normfuse.torch._functions import is_exporting_to_onnx
from normfuse.torch._private import is_undisturbed, saved_tensor_hooks
from normfuse.torch._recomputation import checkpointed
from normfuse.torch._report import Entry, running, whole_forward
from normfuse.torch._runs import Runs
from normfuse.torch._sync_batch_norm import SyncBatchNorm
from normfuse.torch._tensors import warn_once, why_unseen
from normfuse.torch._worth import Worth, kind_of_call

STATE = "_normfuse"

# The forwards in torch.nn that are not known, but call functions that we have steps for.
_COMPOSED = (
    *(nn.TransformerEncoderLayer, nn.TransformerDecoderLayer, nn.CrossEntropyLoss, nn.MSELoss),
    *(nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.KLDivLoss, nn.BCEWithLogitsLoss),
)

_WATCHED = "a global hook or a tracer must see each module's call"

_IN_BLOCKS = [whole_forward(_blocks.IN_BLOCKS)]

_clock = itertools.count(1)


class Family:
    """What the modules of one fused model share. No graph passes to a copy, or to another model."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.forwards: dict[object, Any] = {}
        self.frames: dict[object, _frames.Frames] = {}
        self.apart: set[type] = set()  # layers that run as Python in training, between graphs

    def __reduce__(self) -> tuple[Any, ...]:
        return Family, (self.strict,)

    def frames_for(self, function: Any, module: nn.Module) -> _frames.Frames:
        key = (function, _blocks.kind_of(module))
        if key not in self.frames or not self.frames[key].is_current():
            prepare = functools.partial(attach, family=self)
            self.frames[key] = _frames.Frames(
                function, self.strict, prepare, self.apart, _caches.path_to_index(module)
            )
        return self.frames[key]


class _Route(NamedTuple):
    """What a call of a module does."""

    call: Callable[..., Any]  # takes the forward's arguments
    holds_blocks: bool = False  # the usual call then runs as Python, with nothing else to do
    with_labels: Callable[..., Any] | None = None  # for a call that is given them


class State:
    """A fused module's own. It holds neither the module nor a tensor."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.routes: dict[object, _Route] = {}  # by the module's forward
        self.latest: tuple[int, list[Entry]] | None = None  # when its call began, and what ran
        self.worth: Worth | None = None  # if it has graphs that it may do without
        self.history = _recomputation.History()

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self.family,)


def state_of(module: nn.Module) -> State | None:
    return vars(module).get(STATE)


def _make_forward(kind: type[nn.Module], own: Any) -> Any:
    """It stands for `own`, which another tool has bound to the instance, or for the class's."""
    # Dynamo can't look into a class that is marked allow_in_graph, but can into a subclass.
    readable = type(kind.__name__, (kind,), {}) if _private.is_allowed_in_graph(kind) else None

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            return _enter(self, type(self).forward if own is None else own, args, kwargs)
        from normfuse.torch import _in_dynamo

        owner: Any = readable if readable is not None and type(self) is kind else type(self)
        function = owner.forward if own is None else own
        if not _in_dynamo.is_for_fuse():
            if _in_dynamo.can_emit(self, function):
                return _in_dynamo.emit(self, *args, **kwargs)
        elif _ends_graph(self) or (_in_dynamo.is_around_blocks() and _in_dynamo.holds_blocks(kind)):
            _private.graph_break()
        return function(self, *args, **kwargs)

    # With code of its own, it has its own share of the limit on recompiles under torch.compile.
    made = _clones.clone(forward, f"fused_forward_{next(_clock)}")
    functools.update_wrapper(made, kind.forward if own is None else own)
    made.normfuse_own = own
    return made


def _ends_graph(module: nn.Module) -> bool:
    """Hooks must run as Python at each call, on real tensors. The others would end it anyway."""
    from normfuse.torch import _in_dynamo

    if _private.has_hooks(module) or _blocks.runs_alone(module):
        return True
    return _in_dynamo.runs_apart(type(module)) and module.training


def _is_ours(value: Any) -> bool:
    return type(value) is MethodType and getattr(value.__func__, "__globals__", None) is globals()


def is_plain(module: Any) -> bool:
    """Whether a call of the module does nothing but run its class's forward."""
    if (
        not isinstance(module, nn.Module)
        or _private.has_hooks(module)
        or _private.is_compiled(module)
    ):
        return False
    forward = module.forward
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        return False
    # Another tool's wrapper takes over our function's attributes, but is not that function.
    function = forward.__func__
    return function is getattr(function, "normfuse_plain", None) or function is type(module).forward


def _leave(module: nn.Module, strict: bool, reason: str) -> None:
    if strict:
        raise UnsupportedError(f"can't fuse the forward of {type(module).__name__}: {reason}")
    _recomputation.note_python()
    running.log.append(whole_forward(reason))


def _logged(
    state: State, function: Any, run: Callable[..., Any], skips_calls: bool = False
) -> Callable[..., Any]:
    """The function of a module's call: run(module, args, kwargs) wherever our kernels may run.

    `skips_calls` says that `run` does the work of the module's children without calling them.
    """

    def usual(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _private.is_observed() or _private.is_transformed():
            is_export = torch.compiler.is_exporting() or is_exporting_to_onnx()
            _leave(module, state.family.strict and not is_export, why_unseen())
            if _private.missing:
                warn_once(why_unseen())
            return function(module, *args, **kwargs)
        if skips_calls and _private.are_calls_watched():
            _leave(module, state.family.strict, _WATCHED)
            return function(module, *args, **kwargs)
        return run(module, args, kwargs)

    def python(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        running.log.append(whole_forward("a checkpoint's two runs must have the same masks"))
        return function(module, *args, **kwargs)

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outer = running.log
        log = running.log = []
        before, state.latest = state.latest, (next(_clock), log)
        try:
            if is_undisturbed() and checkpointed.run is None:
                return run(module, args, kwargs)
            if _recomputation.may_be_checkpointed():
                return state.history.call(usual, python, (module, args, kwargs))
            return usual(module, args, kwargs)
        except BaseException:  # a checkpoint ends its recomputation so, in mid-call
            state.latest = before
            raise
        finally:
            running.log, running.ended = outer, (id(state), log)

    return call


def _as_python(function: Any, strict: bool, reason: str) -> Callable[..., Any]:
    def run(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _leave(module, strict, reason)
        return function(module, *args, **kwargs)

    return run


def _as_known(function: Any, runs: Runs, kind: type[nn.Module]) -> Callable[..., Any]:
    otherwise = _as_python(function, runs.strict, "it is given more than an input")
    call = runs.call_sequence if kind is nn.Sequential else functools.partial(runs.call_alone, kind)

    def run(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) == 1 and not kwargs:
            return call(module, args[0])
        if not args and kwargs.keys() == {"input"}:
            return call(module, kwargs["input"])
        return otherwise(module, args, kwargs)

    return run


def _why_python(module: nn.Module, function: Any) -> str:
    """Why a forward that is not known should not go through Dynamo, if it shouldn't."""
    if _private.is_for_dynamo(function):
        return "it is wrapped by torch.compile or torch.compiler.disable"
    if _known.is_pytorchs(function) and not isinstance(module, _COMPOSED):
        return "it is PyTorch's own, and normfuse has no such step"
    return ""


def _make_route(module: nn.Module, state: State, function: Any) -> _Route:
    family, strict = state.family, state.family.strict
    attach_all(module, family)  # the children that it has got since

    def through_dynamo(inner: Any) -> Callable[..., Any]:
        frames: _frames.Frames | None = None

        def run(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            nonlocal frames
            if frames is None or not frames.is_current():
                frames = family.frames_for(inner, block)
            return frames.call(block, args, kwargs)

        return _logged(state, inner, run, skips_calls=True)

    if type(module) in family.apart:
        return _Route(_logged(state, function, _as_python(function, strict, _frames.DIFFERS)))
    if function is SyncBatchNorm.forward:
        return _Route(
            _logged(state, function, lambda m, args, kwargs: function(m, *args, **kwargs))
        )
    if kind := _known.known_class(type(module), function):
        run = _as_known(function, Runs(module, strict, is_plain), kind)
        return _Route(_logged(state, function, run, skips_calls=kind is nn.Sequential))
    reason = _why_python(module, function)
    if reason:
        return _Route(_logged(state, function, _as_python(function, strict, reason)))
    traced: Callable[..., Any] = _clones.inside_decorators(function, through_dynamo)
    if strict:
        return _Route(traced)
    if not _blocks.holds_blocks(module):
        state.worth = state.worth or Worth()
        return _Route(traced)
    python = _logged(state, function, _as_python(function, strict, _blocks.IN_BLOCKS))
    return _Route(
        python, True, traced if _blocks.has_loss_around_blocks(module, function) else None
    )


def _enter(module: nn.Module, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    state = module.__dict__.get(STATE)
    if state is None:  # another tool still holds the forward of a module that is fused no more
        return function(module, *args, **kwargs)
    if (found := state.routes.get(function)) is None:
        found = state.routes[function] = _make_route(module, state, function)
    route, holds_blocks, with_labels = found
    if with_labels is not None and kwargs.get("labels") is not None:
        return with_labels(module, *args, **kwargs)
    if holds_blocks and is_undisturbed() and checkpointed.run is None:
        latest, state.latest = state.latest, (next(_clock), _IN_BLOCKS)
        try:
            return function(module, *args, **kwargs)
        except BaseException:
            state.latest = latest
            raise
    if (worth := state.worth) is None or torch.is_grad_enabled():
        return route(module, *args, **kwargs)

    kind = (function, kind_of_call(module, args, kwargs))
    log = worth.verdicts.get(kind)
    if log == [] or not is_undisturbed() or checkpointed.run or saved_tensor_hooks(True):
        return route(module, *args, **kwargs)
    if log is not None:
        state.latest = (next(_clock), log)
        return function(module, *args, **kwargs)
    before, result = running.ended, route(module, *args, **kwargs)
    owner, log = running.ended
    has_run = running.ended is not before and owner == id(state)  # or a decorator has answered
    if has_run and worth.judge(kind, log) and _private.children(module):
        state.worth = None  # a block's frames know their idle calls too, if more slowly
    return result


_private.never_compile(_enter.__code__)


def _is_class_forward(module: nn.Module, value: Any) -> bool:
    return (
        type(value) is MethodType
        and value.__self__ is module
        and value.__func__ is type(module).forward
    )


def _reduce(module: nn.Module, protocol: int) -> Any:
    """For pickle and copy: the plain module's own recipe, with a new instance that is fused."""
    plain: Any = object.__new__(type(module))
    vars(plain).update(vars(module))
    for name in (STATE, "__reduce_ex__", _private.REPLICATE):
        del vars(plain)[name]
    forward = vars(plain).get("forward")
    if _is_ours(forward) and forward.__func__.normfuse_own is None:
        del vars(plain)["forward"]
    make, arguments, *rest = plain.__reduce_ex__(protocol)
    if hasattr(plain, "__del__"):  # it would release what the module still holds
        plain.__class__ = nn.Module
    return (revive, (vars(module)[STATE].family, make, arguments), *rest)


def revive(family: Family, make: Callable[..., nn.Module], arguments: Any) -> nn.Module:
    module = make(*arguments)
    attach(module, family)
    return module


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel copies an instance's attributes, and would leave ours bound to the original."""
    replica: nn.Module = getattr(type(module), _private.REPLICATE)(module)
    for name, value in vars(module).items():
        if _is_ours(value):
            vars(replica)[name] = MethodType(value.__func__, replica)
    return replica


def _bound(module: nn.Module, family: Family, own: Any) -> MethodType:
    key = (type(module), own)
    if key not in family.forwards:
        made = family.forwards[key] = _make_forward(type(module), own)
        made.normfuse_plain = made if own is None else None
    return MethodType(family.forwards[key], module)


def attach(module: nn.Module, family: Family) -> None:
    """Fuses the module's own forward, unless it is fused already."""
    attributes = vars(module)
    # A static method, or any other object in the place of a forward, is called in its own way.
    if STATE in attributes or not inspect.isfunction(
        inspect.getattr_static(type(module), "forward")
    ):
        return
    # A tool that wraps the forward, as accelerate's hooks do, keeps the original in an attribute.
    for name, value in attributes.items():
        if _is_class_forward(module, value):
            attributes[name] = _bound(module, family, None)
    forward = attributes.get("forward")
    if forward is None:
        attributes["forward"] = _bound(module, family, None)
    elif type(forward) is MethodType and forward.__self__ is module and not _is_ours(forward):
        attributes["forward"] = _bound(module, family, forward.__func__)
    attributes[STATE] = State(family)
    attributes["__reduce_ex__"] = MethodType(_reduce, module)
    attributes[_private.REPLICATE] = MethodType(_replicate, module)


def detach(module: nn.Module) -> None:
    attributes = vars(module)
    if attributes.pop(STATE, None) is None:
        return
    del attributes["__reduce_ex__"], attributes[_private.REPLICATE]
    for name, value in list(attributes.items()):
        if not _is_ours(value):
            continue
        own = value.__func__.normfuse_own
        if name == "forward" and own is None:
            del attributes[name]
        else:
            attributes[name] = MethodType(own or type(module).forward, module)


def _has_work(module: nn.Module, strict: bool) -> bool:
    forward = type(module).forward
    if forward is nn.Module.forward:
        return False
    kind = _known.known_class(type(module), forward)
    if kind is nn.Sequential and not strict:
        return _known.has_layers(module)
    if strict or not kind:
        return strict or not _why_python(module, forward)
    return _known.has_work_alone(module, kind)


def attach_all(model: nn.Module, family: Family) -> None:
    """Fuses each module in the model that has work for us. TorchScript is left alone."""
    if not family.strict:
        family.apart |= _blocks.layers_that_differ(model)
    pending, seen = [model], {model}
    while pending:
        module = pending.pop()
        if isinstance(module, torch.jit.ScriptModule):
            continue
        if _has_work(module, family.strict):
            attach(module, family)
        children = [child for child in module.children() if child not in seen]
        seen.update(children)
        pending += children
