"""Every private name of PyTorch that normfuse relies on, but for those of Dynamo.

Where a public name does the same more slowly, it takes the place of one that is absent. Any other
absence is listed in `missing`: a fused model then runs in PyTorch, and a direct call is an error.
"""

import functools
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node
from torch.nn.modules.batchnorm import _BatchNorm

BatchNormBase = _BatchNorm

missing: list[str] = []


def find(path: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return otherwise


def _need(path: str) -> Any:
    found = find(path)
    if found is None:
        missing.append(path.replace(":", "."))
    return found


def describe_missing(names: list[str]) -> str:
    return f"normfuse needs {', '.join(names)}, which PyTorch {torch.__version__} lacks"


# Quick ways to global state

any_autocast: Callable[[], bool] = find("torch._C:_is_any_autocast_enabled", lambda: True)
is_profiling: Callable[[], bool] = find("torch._C:_autograd._profiler_enabled", lambda: True)
current_stream: Callable[[int], int] = find(
    "torch._C:_cuda_getCurrentRawStream",
    lambda device: torch.cuda.current_stream(device).cuda_stream,
)
current_device: Callable[[], int] = find("torch._C:_cuda_getDevice", torch.cuda.current_device)
saved_tensor_hooks: Callable[[bool], object] = find(
    "torch._C:_autograd._top_saved_tensors_default_hooks", lambda ignore_tracing: True
)
dlpack_exchange: object = find("torch:Tensor.__dlpack_c_exchange_api__")


def allocator(device_type: str) -> Callable[..., torch.Tensor]:
    """A function of shape, strides and dtype, for the current device. It skips the dispatcher."""

    def allocate(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device_type)

    found: Any = find(f"torch._C:_dynamo.guards._empty_strided_{device_type}", allocate)
    return found  # type: ignore[no-any-return]


# Its result is no view to autograd, so a write in place keeps its hooks.
reshape_own: Callable[..., torch.Tensor] = find(
    "torch:ops.aten._unsafe_view.default", torch.reshape
)

# Since PyTorch 2.9, where reading allow_tf32 fails for a program that uses the newer settings.
_precision = find("torch._C:_get_fp32_precision_getter")


def allows_tf32(product: str) -> bool:
    """PyTorch's own setting on CUDA for "linear" or "conv_transpose2d"."""
    if _precision is not None:
        return bool(_precision("cuda", "matmul" if product == "linear" else "conv") == "tf32")
    settings = torch.backends.cuda.matmul if product == "linear" else torch.backends.cudnn
    return bool(settings.allow_tf32)


# What must see every operation

_need("torch.autograd.forward_ad:_current_level")
_in_functorch = _need("torch._C:_are_functorch_transforms_active")
_in_jit_trace = _need("torch._C:_is_tracing")
_dispatch_modes = _need("torch._C:_len_torch_dispatch_stack")
_function_modes = _need("torch._C:_len_torch_function_stack")
_function_mode_at = _need("torch._C:_get_function_stack_at")
_DeviceContext = _need("torch.utils._device:DeviceContext")
_is_batched = _need("torch._C:_functorch.is_legacy_batchedtensor")
outside_tracing = _need("torch.utils._python_dispatch:_disable_current_modes")
_is_zero = _need("torch:Tensor._is_zerotensor")


def is_transformed() -> bool:
    """Whether forward-mode AD or torch.func is at work."""
    return bool(missing or forward_ad._current_level >= 0 or _in_functorch())


def is_intercepted() -> bool:
    """Whether torch.jit.trace or a dispatch mode must see every write."""
    return bool(missing or _dispatch_modes() or _in_jit_trace())


def is_observed() -> bool:
    """The same, or a function mode other than the one behind `with torch.device(...)`."""
    if missing or _dispatch_modes() or _in_jit_trace():
        return True
    count = _function_modes()
    return count > 0 and (count > 1 or type(_function_mode_at(0)) is not _DeviceContext)


def watchers() -> dict[str, Any]:
    """The questions of `is_transformed` and `is_intercepted`, for the extension to ask."""
    asked = (_dispatch_modes, _in_jit_trace, _in_functorch)
    return {
        "watchers": (lambda: True,) if missing else asked,
        "dual_level": functools.partial(getattr, forward_ad, "_current_level"),
        "function_modes": _function_modes,
    }


def has_function_mode() -> bool:
    return bool(missing or _function_modes())


def is_batched(gradient: torch.Tensor) -> bool:
    return bool(_is_batched(gradient))


def version_of(tensor: torch.Tensor) -> int:
    """It grows at each write."""
    return getattr(tensor, "_version", 1)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def is_written(tensor: torch.Tensor) -> bool:
    """Whether it may have changed since it was made."""
    return tensor.is_inference() or version_of(tensor) > 0


def is_lazily_zero(gradient: torch.Tensor) -> bool:
    return bool(_is_zero(gradient))


# Where in autograd a call is

_has_forward_grad = _need("torch._C:_is_fwd_grad_enabled")
_running_node = _need("torch._C:_current_autograd_node")
backward_id: Callable[[], int] = _need("torch._C:_current_graph_task_id")
next_node_number: Callable[[], int] = _need("torch._C:_autograd._get_sequence_nr")
_CHECKPOINTS = "torch.utils.checkpoint"


def ends_recomputation(error: Exception) -> bool:
    """Whether it is how a checkpoint leaves its second run, once that has saved all it needs."""
    return type(error).__module__ == _CHECKPOINTS and "Stop" in type(error).__name__


def is_in_function_forward() -> bool:
    """Whether this is the forward of an autograd.Function, as a reentrant checkpoint is."""
    return not (missing or _has_forward_grad() or torch.is_inference_mode_enabled())


def function_in_backward() -> tuple[int, int] | None:
    """In the backward of an autograd.Function, the numbers of the backward pass and of the node."""
    node = None if missing else _running_node()
    if node is None or not isinstance(node, torch.autograd.function.BackwardCFunction):
        return None
    return backward_id(), node_number()


def node_number() -> int:
    """That of the node whose backward is running."""
    return int(_running_node()._sequence_nr())


will_run: Callable[[Any], bool] = _need("torch._C:_will_engine_execute_node")
_has_no_inputs = find("torch.autograd:_is_checkpoint_valid", lambda: False)
_RUNS_ENGINE = getattr(find("torch.autograd.graph:_engine_run_backward"), "__code__", None)


def running_checkpoint() -> object:
    """What stands for the outermost call of one that is not reentrant; None outside any."""
    found, frame = None, sys._getframe() if saved_tensor_hooks(True) else None
    while frame:
        if frame.f_globals.get("__name__") == _CHECKPOINTS:
            found = frame.f_locals.get("gen", found)
        frame = frame.f_back
    return found


def is_unpacking_checkpoint() -> bool:
    """Whether this is the second run of a checkpoint that is not reentrant."""
    frame = None if missing or _running_node() is None else sys._getframe()
    while frame and (code := frame.f_code) is not _RUNS_ENGINE:
        if code.co_name == "unpack_hook" and frame.f_globals.get("__name__") == _CHECKPOINTS:
            return True
        frame = frame.f_back
    return False


def _frames() -> Iterator[FrameType]:
    """Of all threads, since a GPU's backward has one of its own."""
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame:
            yield frame
            frame = frame.f_back


@functools.lru_cache(maxsize=1)
def _are_inputs_leaves(backward: int) -> bool:
    """Only the arguments of the call tell, and those of all that are running must do."""
    calls = [f.f_locals.get("args", ()) for f in _frames() if f.f_code is _RUNS_ENGINE]
    inputs = [call[3] if len(call) > 3 and type(call[3]) is tuple else [None] for call in calls]
    return bool(calls) and all(getattr(t, "is_leaf", False) for each in inputs for t in each)


def asks_only_for_leaves() -> bool:
    """Whether the running backward is known to hand out no gradient of a computed tensor."""
    return _has_no_inputs() or _are_inputs_leaves(backward_id())


def note_hooks(function: Any, attribute: str) -> None:
    """Has an autograd.Function's node set the attribute when it or its result gets a hook."""

    def noting(register: Any) -> Any:
        def method(node: Any, hook: Any) -> Any:
            setattr(node, attribute, True)
            return register(node, hook)

        return method

    for name in ("_register_hook_dict", "register_hook", "register_prehook"):
        if register := _need(f"torch._C:_FunctionBase.{name}"):
            setattr(function._backward_cls, name, noting(register))


def without_wrappers(function: Any) -> Any:
    """The `apply` of an autograd.Function that never runs under torch.func.

    Neither that nor the engine's call of its backward then passes through PyTorch's Python.
    """
    if hasattr(function, "_backward_cls"):
        function._backward_cls.apply = function.backward
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


# Modules

REPLICATE = "_replicate_for_data_parallel"

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
TENSOR_TABLES = ("_parameters", "_buffers")
COMPILED_CALL = "_compiled_call_impl"
ATTRIBUTE_TABLES = (*TENSOR_TABLES, "_modules")
find_attribute = nn.Module.__getattr__  # which looks in those
_STATE = (*HOOKS, *ATTRIBUTE_TABLES)
_global_hooks = [_need(f"torch.nn.modules.module:_global{name}") for name in HOOKS]
missing += [f"torch.nn.Module.{n}" for n in _STATE if n not in vars(nn.Module())]
_need(f"torch.nn:Module.{REPLICATE}")
_usual_call = _need("torch.nn:Module._wrapped_call_impl")
_need("torch.nn:Module._call_impl")
_need("torch.nn:BatchNorm1d._check_input_dim")
_need("torch.nn:Conv2d._conv_forward")
_need("torch.nn:ConvTranspose2d._output_padding")

# What leads to a forward, and what a known one calls. A class that overrides one is not known.
CALLERS = ("__call__", "_call_impl")
HELPERS = ("_check_input_dim", "_conv_forward", "_output_padding")


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """With those that occur twice, unlike named_children()."""
    return module._modules


def tables_of(module: nn.Module) -> list[Any]:
    """The dicts of its hooks, tensors and children."""
    return [vars(module).get(name) for name in _STATE]


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def are_calls_watched() -> bool:
    """Whether all modules have hooks, or their __call__ is replaced, as by torch.fx's tracer."""
    return any(_global_hooks) or nn.Module.__call__ is not _usual_call


def is_undisturbed() -> bool:
    """The usual case, in one question: nothing watches a call, and no checkpoint can be running."""
    return not (
        missing
        or _function_modes()
        or _dispatch_modes()
        or _in_jit_trace()
        or _in_functorch()
        or forward_ad._current_level >= 0
        or not (_has_forward_grad() or torch.is_inference_mode_enabled())
        or _running_node() is not None
        or any(_global_hooks)
        or nn.Module.__call__ is not _usual_call
    )


def is_compiled(module: nn.Module) -> bool:
    """By Module.compile()."""
    return getattr(module, COMPILED_CALL, None) is not None


def check_rank(norm: Any, input: torch.Tensor) -> None:
    """Raises the error of a BatchNorm's or InstanceNorm's class."""
    norm._check_input_dim(None, input)


add_to_each: Callable[[list[torch.Tensor], int], None] = _need("torch:_foreach_add_")

# What torch.nn.functional calls, and Dynamo records in its place.
NATIVE_FUNCTIONS: dict[str, Any] = getattr(find("torch._C:_nn"), "__dict__", {})


def schemas(name: str) -> list[Any]:
    """Those of the overloads of an ATen operator."""
    packet = getattr(torch.ops.aten, name, None)
    # A name such as __eq__ finds no operator.
    names: list[str] = getattr(packet, "overloads", list)()
    overloads = [getattr(packet, overload) for overload in names]
    return [overload._schema for overload in overloads if hasattr(overload, "_schema")]


def is_pure_operator(target: Any) -> bool:
    """Whether it is one of torch.ops, and says that it writes none of its arguments."""
    is_packet = isinstance(target, torch._ops.OpOverloadPacket)
    overloads = [getattr(target, name) for name in target.overloads()] if is_packet else [target]
    return all(isinstance(o, torch._ops.OpOverload) and not o._schema.is_mutable for o in overloads)


@functools.cache
def may_give_view(name: str) -> bool:
    results = (result.alias_info for schema in schemas(name) for result in schema.returns)
    return any(alias is not None and not alias.is_write for alias in results)


@functools.cache
def reshapes_in_place(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    names: list[str] = getattr(packet, "overloads", list)()
    return any(torch.Tag.inplace_view in getattr(packet, each).tags for each in names)


# Dynamo. Importing it takes seconds, so nothing here does.

_set_strategy = _need("torch._C:_dynamo.eval_frame.set_code_exec_strategy")
Strategy = _need("torch._C:_dynamo.eval_frame._FrameExecStrategy")
Action = _need("torch._C:_dynamo.eval_frame._FrameAction")

RESUME_PREFIX = "torch_dynamo_resume_in_"


def never_compile(code: CodeType) -> None:
    """Keeps Dynamo from taking a frame of this code, or of anything that it calls."""
    if not missing:
        _set_strategy(code, Strategy(Action.SKIP, Action.SKIP))


def is_for_dynamo(function: object) -> bool:
    """Whether torch.compile or torch.compiler.disable has wrapped it."""
    return hasattr(function, "_torchdynamo_orig_callable")


def is_allowed_in_graph(kind: type) -> bool:
    """Whether it is marked by torch.compiler.allow_in_graph, which has then imported Dynamo."""
    is_allowed = getattr(sys.modules.get("torch._dynamo.trace_rules"), "is_callable_allowed", None)
    return is_allowed is not None and bool(is_allowed(kind))


def is_higher_order(target: object) -> bool:
    """Whether a node runs other graphs, as a checkpoint or an autograd.Function does."""
    return getattr(target, "namespace", None) == "higher_order"


def checkpoint_contexts(body: GraphModule, otherwise: Any) -> Any:
    return body.meta.get("_checkpoint_context_fn", otherwise)


def changes_mode(target: object) -> bool:
    """Whether a node stands for the start or end of `with torch.autocast` or `torch.no_grad`."""
    return getattr(target, "__name__", "") in ("_enter_autocast", "_set_grad_enabled")


def gradient_switches(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """The nodes that turn gradients on or off, in order. The first argument says which."""
    return list(graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled))


def changes_other_setting(target: object) -> bool:
    """The same for any other context manager or switch that Dynamo puts in a graph."""
    name = getattr(target, "__name__", "")
    is_switch = re.search(r"^_?(set|enter|sdpa)_|increment_nesting|saved_tensors_hooks", name)
    return bool(is_switch) and not changes_mode(target)


def replays_draws(result: Any) -> bool:
    """Whether the code that Dynamo made draws from `random` ahead of time, or rewinds it."""
    names = result.guarded_code.code.co_names
    return any(name.startswith("__gen_rand_values") or name == "setstate" for name in names)


def break_reason(graph: GraphModule) -> str | None:
    """Why the graph ends before its frame does, if it does."""
    reason = getattr(graph, "compile_subgraph_reason", None)
    return str(reason.reason) if reason is not None and reason.graph_break else None


def add_inductor_pattern(function: Callable[..., Any], rewrite: Callable[[Node], None]) -> None:
    """Has Inductor call rewrite(node) for each call of the function in a graph of Dynamo's.

    Only this pass runs on such a graph whatever the settings. Without it the calls just stay.
    """
    patterns = find("torch._inductor.pattern_matcher")
    always = find("torch._inductor.fx_passes.pre_grad:efficient_conv_bn_eval_pass")
    if always is not None:
        register = patterns.register_graph_pattern(
            patterns.CallFunctionVarArgs(function), pass_dict=always
        )
        register(lambda match, *args, **kwargs: rewrite(match.nodes[0]))


def graph_break() -> None:
    torch._dynamo.graph_break()
