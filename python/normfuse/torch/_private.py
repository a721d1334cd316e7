"""Every private name of PyTorch that normfuse relies on.

Where a public name does the same more slowly, it takes the place of one that is absent. Any other
absence is listed in `missing`: a fused model then runs in PyTorch, and a direct call is an error.
"""

import contextlib
import functools
import pkgutil
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node
from torch.nn.modules.batchnorm import _BatchNorm

BatchNormBase = _BatchNorm

missing: list[str] = []


def _find(path: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return otherwise


def _need(path: str) -> Any:
    found = _find(path)
    if found is None:
        missing.append(path.replace(":", "."))
    return found


def describe_missing(names: list[str]) -> str:
    return f"normfuse needs {', '.join(names)}, which PyTorch {torch.__version__} lacks"


# Quick ways to global state

any_autocast: Callable[[], bool] = _find("torch._C:_is_any_autocast_enabled", lambda: True)
is_profiling: Callable[[], bool] = _find("torch._C:_autograd._profiler_enabled", lambda: True)
current_stream: Callable[[int], int] = _find(
    "torch._C:_cuda_getCurrentRawStream",
    lambda device: torch.cuda.current_stream(device).cuda_stream,
)
current_device: Callable[[], int] = _find("torch._C:_cuda_getDevice", torch.cuda.current_device)
saved_tensor_hooks: Callable[[bool], object] = _find(
    "torch._C:_autograd._top_saved_tensors_default_hooks", lambda ignore_tracing: True
)
dlpack_exchange: object = _find("torch:Tensor.__dlpack_c_exchange_api__")


def allocator(device_type: str) -> Callable[..., torch.Tensor]:
    """A function of shape, strides and dtype, for the current device. It skips the dispatcher."""

    def allocate(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device_type)

    found: Any = _find(f"torch._C:_dynamo.guards._empty_strided_{device_type}", allocate)
    return found  # type: ignore[no-any-return]


# Since PyTorch 2.9, where reading allow_tf32 fails for a program that uses the newer settings.
_precision = _find("torch._C:_get_fp32_precision_getter")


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


def is_lazily_zero(gradient: torch.Tensor) -> bool:
    return bool(_is_zero(gradient))


# Where in autograd a call is

_has_forward_grad = _need("torch._C:_is_fwd_grad_enabled")
_running_node = _need("torch._C:_current_autograd_node")
_backward_id = _need("torch._C:_current_graph_task_id")
next_node_number: Callable[[], int] = _need("torch._C:_autograd._get_sequence_nr")


def is_in_function_forward() -> bool:
    """Whether this is the forward of an autograd.Function, as a reentrant checkpoint is."""
    return not (missing or _has_forward_grad() or torch.is_inference_mode_enabled())


def function_in_backward() -> tuple[int, int] | None:
    """In the backward of an autograd.Function, the numbers of the backward pass and of the node."""
    node = None if missing else _running_node()
    if node is None or not isinstance(node, torch.autograd.function.BackwardCFunction):
        return None
    return _backward_id(), node._sequence_nr()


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
_STATE = (*HOOKS, *TENSOR_TABLES, "_modules")
_global_hooks = [_need(f"torch.nn.modules.module:_global{name}") for name in HOOKS]
missing += [f"torch.nn.Module.{n}" for n in _STATE if n not in vars(nn.Module())]
_need(f"torch.nn:Module.{REPLICATE}")
_usual_call = _need("torch.nn:Module._wrapped_call_impl")
_need("torch.nn:Module._call_impl")
_need("torch.nn:BatchNorm1d._check_input_dim")
_need("torch.nn:Conv2d._conv_forward")
_need("torch.nn:ConvTranspose2d._output_padding")

# What a known forward calls. A class that overrides one of these is not known.
HELPERS = ("__call__", "_call_impl", "_check_input_dim", "_conv_forward", "_output_padding")


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """With those that occur twice, unlike named_children()."""
    return module._modules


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


def schemas(name: str) -> list[Any]:
    """Those of the overloads of an ATen operator."""
    packet = getattr(torch.ops.aten, name, None)
    # A name such as __eq__ finds no operator.
    names: list[str] = getattr(packet, "overloads", list)()
    overloads = [getattr(packet, overload) for overload in names]
    return [overload._schema for overload in overloads if hasattr(overload, "_schema")]


@functools.cache
def may_give_view(name: str) -> bool:
    results = (result.alias_info for schema in schemas(name) for result in schema.returns)
    return any(alias is not None and not alias.is_write for alias in results)


# Dynamo. Importing it takes seconds, so only `Dynamo` does.

_set_strategy = _need("torch._C:_dynamo.eval_frame.set_code_exec_strategy")
_Strategy = _need("torch._C:_dynamo.eval_frame._FrameExecStrategy")
_Action = _need("torch._C:_dynamo.eval_frame._FrameAction")
_TensorGuards = _need("torch._C:_dynamo.guards.TensorGuards")

RESUME_PREFIX = "torch_dynamo_resume_in_"


def never_compile(code: CodeType) -> None:
    """Keeps Dynamo from taking a frame of this code, or of anything that it calls."""
    if not missing:
        _set_strategy(code, _Strategy(_Action.SKIP, _Action.SKIP))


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


# Dynamo takes these shortcuts by default, and then misses a change to the model.
_SHORTCUTS = (
    "skip_nnmodule_hook_guards",
    "skip_fsdp_guards",
    "skip_tensor_guards_with_matching_dict_tags",
    "skip_guards_on_constant_func_defaults",
    "use_recursive_dict_tags_for_guards",
)


# Guards that run as Python, for the sake of AOTAutograd.
_FOR_OTHER_BACK_ENDS = ("AUTOGRAD_SAVED_TENSORS_HOOKS", "FX_ANNOTATION")

# `fuse` looks for global hooks before a graph, and a hook with keywords is in a second table too.
_IDLE_HOOKS = re.compile(r"\._global_(forward|backward)(_pre)?_hooks$|_hooks_with_kwargs$")


@dataclass(eq=False)
class Guard:
    name: str  # an expression in the frame's locals `L` and globals `G`
    kind: str
    options: dict[str, Any]
    is_static: bool  # on a tensor, none of whose sizes and strides may vary
    is_idle: bool  # for `fuse`
    own: Any  # Dynamo's


class Guards:
    """Those of a frame in compilation. Dynamo's own filter would have it build them all twice."""

    def __init__(self, output: Any) -> None:
        self._output = output
        self.locals, self.globals = output.local_scope, output.global_scope

    def _describe(self, own: Any) -> Guard:
        kind = getattr(getattr(own.create_fn, "func", own.create_fn), "__name__", "")
        options = dict(getattr(own.create_fn, "keywords", {}))
        if "source_b" in options:
            options["source_b"] = _name_of(options["source_b"])
        sizes = self._output.input_source_to_sizes_strides.get(own.originating_source)
        is_static = kind == "TENSOR_MATCH" and sizes is not None
        is_static = is_static and all(type(n) is int for part in sizes.values() for n in part)
        is_idle = kind in _FOR_OTHER_BACK_ENDS or bool(_IDLE_HOOKS.search(own.name))
        return Guard(own.name, kind, options, is_static, is_idle, own)

    def all(self) -> list[Guard]:
        """A value's own come before those on its contents."""
        return sorted(map(self._describe, self._output.guards), key=lambda g: (g.name, g.kind))

    def ordered(self) -> list[str]:
        """The dicts in which the order of the keys counts."""
        return list(map(_name_of, self._output.guard_on_key_order))

    def evaluate(self, name: str) -> Any:
        with contextlib.suppress(NameError):  # one of Dynamo's helpers
            return eval(name, {"L": self.locals, "G": self.globals})

    def remove(self, guard: Guard) -> None:
        self._output.guards.inner.discard(guard.own)

    def add(self, beside: Guard, make: Callable[[], Any], owner: list[Any]) -> None:
        """Adds make(), a test of the same value, when Dynamo builds its guards.

        The garbage collector can't see into those, so they hold it weakly, and `owner` strongly.
        """

        def install(builder: Any, guard: Any) -> None:
            owner.append(make())
            add = builder.get_guard_manager(guard).add_lambda_guard
            stack = [None] if "arg2" in add.__doc__ else []
            add(weakref.proxy(owner[-1]), ["the module and the globals are as they were"], *stack)

        self._output.guards.add(beside.own.originating_source.make_guard(install))


def _name_of(source: Any) -> str:
    return str(source.name() if callable(source.name) else source.name)


def tensor_guard(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """Dynamo's test that as many distinct tensors are of the same kinds as these."""
    options = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
    check: Callable[..., bool] = _TensorGuards(*tensors, **options).check
    return check


def _is_resuming(value: object) -> bool:
    return type(value) is FunctionType and value.__code__.co_name.startswith(RESUME_PREFIX)


class Dynamo:
    """Dynamo's frame evaluation. Raises LookupError where this PyTorch's is not as we need it.

    While a callback is set, callback(frame, cache, state) answers for each frame that begins and
    has no graph whose guards hold.
    """

    def __init__(self) -> None:
        def need(path: str) -> Any:
            if (found := _find(f"torch._dynamo{path}")) is None:
                raise LookupError(describe_missing([f"torch._dynamo{path}".replace(":", ".")]))
            return found

        self._optimize = need(":optimize")
        self.set_callback: Callable[[Any], Any] = need(".eval_frame:set_eval_frame")
        self._config = need(":config")
        self._lock = need(".convert_frame:compile_lock")
        self._translator = need(".symbolic_convert:InstructionTranslator.current_tx")
        self._generator = need(".variables.misc:RandomVariable")
        for name in ("graph_break", "config.skip_nnmodule_hook_guards"):
            need(f":{name}")
        settings = {
            **dict.fromkeys(_SHORTCUTS, False),
            "trace_numpy": False,  # it would take NumPy's random numbers from PyTorch's generator
            "optimize_ddp": False,  # each chain is a node of autograd's already
            "nested_graph_breaks": False,
            "rewrite_assert_with_torch_assert": False,  # it would raise another class of error
            "allow_unspec_int_on_nn_module": True,  # a layer's index, or a count of calls
            "suppress_errors": False,
            "record_runtime_overhead": False,  # two more calls before each graph
            "recompile_limit": 1 << 30,  # the callback keeps its own count
            "accumulated_recompile_limit": 1 << 30,
        }
        self._settings = {key: v for key, v in settings.items() if hasattr(self._config, key)}
        answer = need(".types:ConvertFrameReturn")
        self._once = answer(_Strategy(_Action.SKIP, _Action.SKIP), apply_to_code=False)
        self._always = answer()

    def as_python(self, frame: Any) -> Any:
        """The answer for a frame that runs as Python, this time and with all that it calls.

        Dynamo's own wrappers around a graph are passed over for good, as Dynamo itself does.
        """
        is_dynamos = frame.f_globals.get("__name__") in (
            "torch._dynamo.eval_frame",
            "torch._compile",
        )
        return self._always if is_dynamos else self._once

    def shorten(self, frame: Any, result: Any, callback: Any, graph: object) -> None:
        """Spares the code that Dynamo has made of a frame two costs of each call.

        Dynamo's wrapper around `graph`, which must be `never_compile`, goes. And what is called at
        a break runs without the callback, since to ask it takes longer than a module's call.
        """
        code, names = frame.f_code, frame.f_globals
        # The functions that resume a closure are made at each call, and can't be given a wrapper.
        resumes_by_name = not code.co_freevars and not code.co_cellvars
        for name in result.guarded_code.code.co_names:
            value = names.get(name)
            if graph is not None and name.startswith("__compiled_fn"):
                is_ours = getattr(value, "_torchdynamo_orig_callable", None) is graph
                names[name] = graph if is_ours else value
            elif resumes_by_name and _is_resuming(value):
                names[name] = self._with_callback(value, callback)
                result.frame_exec_strategy = _Strategy(_Action.DEFAULT, _Action.SKIP)

    def _with_callback(self, function: Any, callback: Any) -> Callable[..., Any]:
        set_callback = self.set_callback

        def resume(*arguments: Any) -> Any:
            previous = set_callback(callback)
            try:
                return function(*arguments)
            finally:
                set_callback(previous)

        never_compile(resume.__code__)
        return resume

    def guards(self) -> Guards:
        return Guards(self._translator().output)

    def has_drawn(self) -> bool:
        """Whether the frame in compilation has used Python's `random`."""
        output = self._translator().output
        tracked = output.side_effects.id_to_variable.values()
        return bool(output.random_calls) or any(type(v) is self._generator for v in tracked)

    def traced_code(self) -> list[CodeType]:
        """That of the frame in compilation, and of all that it has inlined."""
        return list(self._translator().output.tracing_context.traced_code)

    def converter(self, backend: Callable[..., Any], *, whole: bool) -> Callable[..., Any]:
        """Dynamo's own callback. Its result is None where it gives up on the frame."""
        callback = getattr(self._optimize(backend, nopython=whole), "callback", None)
        if callback is None:
            raise LookupError("Dynamo is switched off")

        def convert(*arguments: Any) -> Any:
            result = callback(*arguments)
            return result if result.guarded_code is not None else None

        return convert

    @contextlib.contextmanager
    def compiling(self, methods: list[Any]) -> Iterator[None]:
        """Our settings, and a graph break at each of a cache's methods, for one compilation.

        The layer's index, which those take, is a variable from the start. Dynamo's lock keeps every
        other compilation from meeting any of this.
        """
        index = {"dynamic_sources": "L['self'].layer_idx"} if methods else {}
        public: Any = torch.compiler.config
        with self._lock, self._config.patch(self._settings), public.patch(index):
            marked = [f for f in methods if not hasattr(f, "_torchdynamo_disable")]
            for function in marked:
                function._torchdynamo_disable = True
            try:
                yield
            finally:
                for function in marked:
                    del function._torchdynamo_disable


def add_inductor_pattern(function: Callable[..., Any], rewrite: Callable[[Node], None]) -> None:
    """Has Inductor call rewrite(node) for each call of the function in a graph of Dynamo's.

    Only this pass runs on such a graph whatever the settings. Without it the calls just stay.
    """
    patterns = _find("torch._inductor.pattern_matcher")
    always = _find("torch._inductor.fx_passes.pre_grad:efficient_conv_bn_eval_pass")
    if always is not None:
        register = patterns.register_graph_pattern(
            patterns.CallFunctionVarArgs(function), pass_dict=always
        )
        register(lambda match, *args, **kwargs: rewrite(match.nodes[0]))


def graph_break() -> None:
    torch._dynamo.graph_break()
