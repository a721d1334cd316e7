"""Traces a module's forward into an FX graph, or finds that the graph would not be the same model.

torch.fx's own tracer turns `x += y` into `x + y`, drops autocast blocks and side effects, freezes
attributes and random factories, and patches nn.Module for all threads. This one runs on copies of
the modules, records every torch call, and gives up wherever Python would do more than the graph.
"""

import functools
import inspect
import pickle
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Number
from types import EllipsisType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from normfuse.torch import _norm_modules, _operations
from normfuse.torch._report import join_names
from normfuse.torch._symbol import MAY_BE_NONE, Symbol
from normfuse.torch._sync_batch_norm import SyncBatchNorm
from normfuse.torch._tensors import allows_tf32, autocast_state
from normfuse.torch._watch import Untraceable, Watch, hooks_of

TENSOR = torch.Tensor  # stands for a tensor among the arguments to trace with

_CONSTANTS = (
    Number,
    str,
    EllipsisType,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    torch.Size,
    torch.Generator,
)
# What forward may read of a parameter. The trace holds while the answer does.
_FACTS = ("dtype", "shape", "device", "ndim", "is_cuda", "size", "dim", "numel", "__len__")
_CONVERSIONS = (
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__iter__",
    "__contains__",
    "__set__",
    "__array__",
    "__repr__",
    "__format__",
    "tolist",
    "numpy",
)
# What decides how an operation runs, and is in no graph.
_SETTINGS: tuple[Callable[[], object], ...] = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    autocast_state,
    lambda: torch._C._autograd._top_saved_tensors_default_hooks(True),  # set by a checkpoint, too
    torch.get_default_dtype,
    torch.are_deterministic_algorithms_enabled,
    lambda: (allows_tf32("linear"), allows_tf32("conv_transpose2d")),
    lambda: (torch.backends.cudnn.enabled, torch.backends.cudnn.deterministic),
    torch.backends.cuda.flash_sdp_enabled,
    torch.backends.cuda.mem_efficient_sdp_enabled,
    torch.backends.cuda.cudnn_sdp_enabled,
    torch.backends.cuda.math_sdp_enabled,
)


@dataclass
class Trace:
    graph: Graph
    watch: Watch
    called: dict[str, nn.Module]  # submodules that it calls as a whole


def _mode() -> object:
    return [read() for read in _SETTINGS]


def _is_opaque_leaf(module: nn.Module) -> bool:
    """Whether it is PyTorch's own, and is known to give a tensor and to leave its parent alone."""
    forward = type(module).forward
    returns = getattr(forward, "__annotations__", {}).get("return")
    is_own = forward.__module__.startswith("torch.nn.") and not module._modules
    return is_own and returns in (torch.Tensor, "Tensor")


class _Tracer(TorchFunctionMode):
    def __init__(self, model: nn.Module, twin_of: Callable[[nn.Module], nn.Module]) -> None:
        self.trace = Trace(Graph(), Watch(model), {})
        self.model = model
        self.twin_of = twin_of
        self.mode = _mode()
        self.path = ""
        self.depth = 0
        self.doubts: list[str] = []
        self.copies: dict[nn.Module, nn.Module] = {}
        self.constants: dict[int, Node] = {}
        self.unknown: dict[int, object] = {}  # tensors and generators outside the watched state

    def doubt(self, reason: str) -> None:
        self.doubts.append(reason)

    def argument(self, value: Any) -> Any:
        if type(value) is Symbol:
            if value._recorder is not self:
                raise Untraceable("it kept a value from an earlier trace")
            return value._node
        if isinstance(value, torch.Tensor):
            return self.constant(value)
        if isinstance(value, torch.Generator):
            self.note_origin(value)
        if value is None or isinstance(value, _CONSTANTS):
            return value
        if type(value) in (tuple, list):
            return type(value)(map(self.argument, value))
        if type(value) is dict:
            return {key: self.argument(item) for key, item in value.items()}
        if type(value) is slice:
            return slice(*self.argument((value.start, value.stop, value.step)))
        raise Untraceable(f"it passes on a {type(value).__name__}")

    def note_origin(self, value: object) -> None:
        if not self.trace.watch.knows(value):
            self.unknown[id(value)] = value

    def constant(self, tensor: torch.Tensor) -> Node:
        if id(tensor) not in self.constants:
            self.note_origin(tensor)
            with self.trace.graph.inserting_before(None):
                node = self.trace.graph.create_node("get_attr", "tensor")
            node.meta["object"] = tensor
            self.constants[id(tensor)] = node
        return self.constants[id(tensor)]

    def node(self, op: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Symbol:
        if _mode() != self.mode:
            raise Untraceable("it switches autocast, gradients, checkpointing or another setting")
        node = self.trace.graph.create_node(op, target, args, kwargs, name="value")
        node.meta["module"] = self.path
        _operations.is_tensor(node)
        return Symbol(self, node)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Symbol:
        return self.node("call_function", function, self.argument(args), self.argument(kwargs))

    def call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Symbol:
        if name in ("register_hook", "apply_", "tolist", "numpy"):
            raise Untraceable(f"it calls {name}")
        return self.node("call_method", name, self.argument(args), self.argument(kwargs))

    def call_on_module(self, function: Callable[..., Any], module: nn.Module, *args: Any) -> Symbol:
        return self.node("call_function", function, (module, *self.argument(args)), {})

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.device, torch._C._set_grad_enabled):
            return func(*args, **kwargs)
        is_property = func.__name__ == "__get__"
        name = getattr(func.__self__, "__name__", "") if is_property else func.__name__
        if name in _CONVERSIONS or name in MAY_BE_NONE:
            raise Untraceable("its Python code depends on a tensor's values")
        if name in _FACTS and args and not any(type(item) is Symbol for item in args):
            read = functools.partial(func, *args, **kwargs)
            self.trace.watch.add_fact(read)
            return read()
        if is_property:
            return self.call(getattr, args[0], name)
        if getattr(torch.Tensor, name, None) is func:
            return self.call_method(name, *args, **kwargs)
        return self.call(func, *args, **kwargs)

    def copy_of(self, module: nn.Module, path: str) -> nn.Module:
        """A shallow copy whose calls come to `call_submodule`."""
        if module not in self.copies:
            copy = self.copies[module] = object.__new__(module.__class__)
            vars(copy).update(
                vars(module),
                _call_impl=functools.partial(self.call_submodule, module, path),
                _compiled_call_impl=None,
                _parameters=module._parameters.copy(),
                _buffers=module._buffers.copy(),
                _modules={
                    name: child if child is None else self.copy_of(child, join_names(path, name))
                    for name, child in module._modules.items()
                },
            )
        return self.copies[module]

    def inline(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        forward = module.__class__.forward
        if "forward" in vars(module):
            raise Untraceable(f"{self.path or 'it'} has a forward that is not its class's")
        if forward in _norm_modules.TRACERS:
            (input,) = *args, *kwargs.values()
            return _norm_modules.TRACERS[forward](self.call_on_module, module, input)
        self.trace.watch.add_forward(module)
        result = forward(self.copies[module], *args, **kwargs)
        if self.doubts:
            raise Untraceable(self.doubts.pop())
        return result

    def call_submodule(self, module: nn.Module, path: str, /, *args: Any, **kwargs: Any) -> Any:
        # Only nn.Sequential is sure to do nothing with what a call returns, or leaves behind.
        in_sequence = self.depth == 0 and self.model.__class__.forward is nn.Sequential.forward
        hooks = hooks_of(module)
        if hooks and not in_sequence:
            raise Untraceable(f"{path} has hooks", hooks)
        if self.doubts:
            raise Untraceable(self.doubts.pop())

        outer, self.path = self.path, path
        self.depth += 1
        before = len(self.trace.graph.nodes) - len(self.constants)
        try:
            if not hooks and path not in self.trace.called and type(module) is not SyncBatchNorm:
                try:
                    return self.inline(module, args, kwargs)
                except (Untraceable, Exception):
                    if not in_sequence and not _is_opaque_leaf(module):
                        raise
                    self.roll_back(before)
            self.trace.called[path] = module
            result = self.node("call_module", path, self.argument(args), self.argument(kwargs))
            result._node.meta["object"] = self.twin_of(module)
            return result
        finally:
            self.path = outer
            self.depth -= 1

    def roll_back(self, count: int) -> None:
        self.doubts.clear()
        graph = self.trace.graph
        for node in reversed(list(graph.nodes)[len(self.constants) + count :]):
            graph.erase_node(node)

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        def given(value: Any) -> Any:
            return self.node("placeholder", "input", (), {}) if value is TENSOR else value

        args, kwargs = [*map(given, args)], {key: given(value) for key, value in kwargs.items()}
        with self:
            result = self.inline(self.model, args, kwargs)
        self.trace.graph.output(self.argument(result))


def _random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


def _run_without_effects(tracer: _Tracer, args: Sequence[Any], kwargs: dict[str, Any]) -> _Tracer:
    watches = [Watch(tracer.copy_of(tracer.model, ""), strangers=tracer.copies), tracer.trace.watch]
    random_state = _random_state()
    try:
        tracer.run(args, kwargs)
        has_effects = not all(watch.holds() for watch in watches)
    except Exception as error:
        raise Untraceable(f"tracing raised {type(error).__name__}: {error}") from None
    finally:
        for watch in watches:
            watch.restore()
        draws = _random_state() != random_state
        if draws:
            python_state, numpy_state = pickle.loads(random_state)
            random.setstate(python_state)
            np.random.set_state(numpy_state)
    if has_effects or draws or _mode() != tracer.mode:
        raise Untraceable("it changes Python state")
    return tracer


def trace(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    twin_of: Callable[[nn.Module], nn.Module],
) -> Trace:
    """Traces a call whose tensors are given as TENSOR. Raises Untraceable, and changes nothing."""
    tracer = _run_without_effects(_Tracer(model, twin_of), args, kwargs)
    # What forward makes unseen, as by torch.from_numpy, is no constant. A second run shows it.
    if tracer.unknown:
        again = _run_without_effects(_Tracer(model, twin_of), args, kwargs)
        if again.unknown.keys() != tracer.unknown.keys():
            raise Untraceable("it makes a tensor or a generator where tracing can't see it")
    return tracer.trace


def required_tensors(model: nn.Module) -> list[Any]:
    """Arguments to trace with before any call: a tensor for each parameter without a default."""
    parameters = list(inspect.signature(model.__class__.forward).parameters.values())[1:]
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [TENSOR for p in parameters if p.kind in positional and p.default is p.empty] or [TENSOR]
