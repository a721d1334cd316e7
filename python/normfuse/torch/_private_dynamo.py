"""The private names by which `fuse` drives Dynamo: its frame evaluation and its settings."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch

from normfuse.torch._corrections import Corrections
from normfuse.torch._private import (
    RESUME_PREFIX,
    Action,
    Strategy,
    find,
    never_compile,
)
from normfuse.torch._private_guards import KNOWN_SIZES, Guards, need

# Dynamo takes these shortcuts by default, and then misses a change to the model.
_SHORTCUTS = (
    "skip_nnmodule_hook_guards",
    "skip_fsdp_guards",
    "skip_tensor_guards_with_matching_dict_tags",
    "skip_guards_on_constant_func_defaults",
    "use_recursive_dict_tags_for_guards",
)


# The global by which Dynamo's code reads a size that varies, and what takes its place.
_HELPERS = "__import_torch_dot__dynamo_dot_utils"
_BARE_HELPERS = f"{_HELPERS}_bare"


_manager_of = operator.attrgetter("guard_manager")


class Compiled(NamedTuple):
    """What Dynamo has made of a frame."""

    code: CodeType
    check: Callable[[dict[str, Any]], bool]  # its guards, on the frame's locals
    # False after torch.compiler.reset(), or the end of an object whose address they check.
    is_alive: Callable[[], bool]


def _is_resuming(value: object) -> bool:
    return type(value) is FunctionType and value.__code__.co_name.startswith(RESUME_PREFIX)


class Dynamo:
    """Dynamo's frame evaluation. Raises LookupError where this PyTorch's is not as we need it.

    While a callback is set, callback(frame, cache, state) answers for each frame that begins and
    has no graph whose guards hold.
    """

    def __init__(self) -> None:
        self._optimize = need(":optimize")
        self._set_callback: Callable[[Any], Any] = need(".eval_frame:set_eval_frame")
        self._entries = need(".eval_frame:torch._C._dynamo.eval_frame._debug_get_cache_entry_list")
        self._config = need(":config")
        self._lock = need(".convert_frame:compile_lock")
        self._translator = need(".symbolic_convert:InstructionTranslator.current_tx")
        self._tensor_guards = need(".guards:torch._C._dynamo.guards.TensorGuards")
        self._generator = need(".variables.misc:RandomVariable")
        self._output = need(".output_graph:OutputGraph")
        self._compile_subgraph = need(".output_graph:OutputGraph.compile_subgraph")
        self._corrections = Corrections()
        need(KNOWN_SIZES)
        self._made_code = find("torch._dynamo.convert_frame:output_codes.seen_ids")  # until a reset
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
        self._once = answer(Strategy(Action.SKIP, Action.SKIP), apply_to_code=False)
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

    def shorten(
        self, frame: Any, result: Any, graph: object, resuming: Callable[[FunctionType], Any]
    ) -> bool:
        """Spares the code that Dynamo has made of a frame two costs of each call.

        Dynamo's wrapper around `graph`, which must be `never_compile`, goes. And what is called at
        a break runs without the callback, since to ask it takes longer than a module's call. A
        function that resumes after the break becomes resuming(function), and must set the callback
        itself. Gives whether there is such a function.
        """
        resumes = False
        code, names = frame.f_code, frame.f_globals
        # The functions that resume a closure are made at each call, and can't be given a wrapper.
        resumes_by_name = not code.co_freevars and not code.co_cellvars
        for name in result.guarded_code.code.co_names:
            value = names.get(name)
            if graph is not None and name.startswith("__compiled_fn"):
                is_ours = getattr(value, "_torchdynamo_orig_callable", None) is graph
                names[name] = graph if is_ours else value
            elif resumes_by_name and _is_resuming(value):
                names[name] = resuming(value)
                result.frame_exec_strategy = Strategy(Action.DEFAULT, Action.SKIP)
                resumes = True
        return resumes

    def with_callback(self, function: Any, callback_for: Any) -> Callable[..., Any]:
        """The function, under callback_for(its code)."""
        set_callback, code = self._set_callback, function.__code__

        def run(*args: Any, **kwargs: Any) -> Any:
            previous = set_callback(callback_for(code))
            try:
                return function(*args, **kwargs)
            finally:
                set_callback(previous)

        never_compile(run.__code__)
        return run

    def compiled(self, frame: Any, result: Any, can_expire: bool) -> Compiled:
        """Its code is for a call without a callback, where Dynamo's helpers need no wrappers."""
        code, names = result.guarded_code.code, frame.f_globals
        if _HELPERS in code.co_names:
            bare = vars(names.setdefault(_BARE_HELPERS, SimpleNamespace()))
            helpers = vars(names[_HELPERS])
            bare |= {n: inspect.unwrap(helpers[n]) for n in code.co_names if n in helpers}
            renamed = (_BARE_HELPERS if name == _HELPERS else name for name in code.co_names)
            code = code.replace(co_names=tuple(renamed))
        made, manager = result.guarded_code.code, result.guarded_code.guard_manager
        entries, ids = functools.partial(self._entries, frame.f_code), self._made_code
        check = manager.root.check
        if can_expire or id(made) not in (ids or ()):
            return Compiled(code, check, lambda: manager in map(_manager_of, entries()))
        return Compiled(code, check, lambda: id(made) in ids)

    def guards(self) -> Guards:
        return Guards(self._translator().output, self._tensor_guards)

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
    def compiling(self, varying: Sequence[str], end_trace: Callable[..., Any]) -> Iterator[None]:
        """Our settings, for one compilation. Dynamo's lock keeps all others from meeting them.

        The numbers and sizes whose names match one of `varying` are variables from the start.
        When a frame has been traced, end_trace(usual) must call the function that compiles it.
        """

        def compile_subgraph(*args: Any, **kwargs: Any) -> Any:
            return end_trace(functools.partial(self._compile_subgraph, *args, **kwargs))

        public: Any = torch.compiler.config
        sources = ",".join(filter(None, (public.dynamic_sources, *varying)))
        with (
            self._lock,
            self._config.patch(self._settings),
            public.patch(dynamic_sources=sources),
            self._corrections.applied(),
            mock.patch.object(self._output, "compile_subgraph", compile_subgraph),
        ):
            yield
