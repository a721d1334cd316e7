"""The private names by which `fuse` drives Dynamo: its frame evaluation and its guards."""

import contextlib
import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from normfuse.torch._private import (
    RESUME_PREFIX,
    Action,
    Strategy,
    describe_missing,
    find,
    never_compile,
)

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


# The global by which Dynamo's code reads a size that varies, and what takes its place.
_HELPERS = "__import_torch_dot__dynamo_dot_utils"
_BARE_HELPERS = f"{_HELPERS}_bare"

# The kinds of guards on a value that compare no address.
_WITHOUT_ADDRESS = ("HASATTR", "TENSOR_MATCH")

_ROOT = re.compile(r"\b([LG])\[")  # of a guard's name

_KNOWN_SIZES = ".guards:convert_to_concrete_values"

_manager_of = operator.attrgetter("guard_manager")


@dataclass(eq=False)
class Guard:
    name: str  # an expression in the frame's locals `L` and globals `G`
    kind: str
    options: dict[str, Any]
    layout: Any  # of a tensor, its sizes and strides, of which some may be symbols
    is_idle: bool  # for `fuse`
    own: Any  # Dynamo's


class Guards:
    """Those of a frame in compilation. Dynamo's own filter would have it build them all twice."""

    def __init__(self, output: Any, tensor_guards: Any) -> None:
        self._output, self._tensor_guards = output, tensor_guards
        self.can_expire = True  # with an object whose address one of them checks
        self.locals, self.globals = output.local_scope, output.global_scope

    def _describe(self, own: Any) -> Guard:
        kind = getattr(getattr(own.create_fn, "func", own.create_fn), "__name__", "")
        options = dict(getattr(own.create_fn, "keywords", {}))
        if "source_b" in options:
            options["source_b"] = _name_of(options["source_b"])
        sizes = self._output.input_source_to_sizes_strides.get(own.originating_source)
        layout = (sizes["size"], sizes["stride"]) if kind == "TENSOR_MATCH" and sizes else None
        is_idle = kind in _FOR_OTHER_BACK_ENDS or bool(_IDLE_HOOKS.search(own.name))
        return Guard(own.name, kind, options, layout, is_idle, own)

    def all(self) -> list[Guard]:
        """A value's own come before those on its contents."""
        return sorted(map(self._describe, self._output.guards), key=lambda g: (g.name, g.kind))

    def ordered(self) -> list[str]:
        """The dicts in which the order of the keys counts."""
        return list(map(_name_of, self._output.guard_on_key_order))

    def evaluate(self, name: str) -> Any:
        with contextlib.suppress(NameError):  # one of Dynamo's helpers
            return eval(name, {"L": self.locals, "G": self.globals})

    def for_tensors(self, tensors: list[torch.Tensor], layouts: list[Any]) -> Callable[..., bool]:
        """Dynamo's test that as many distinct tensors are of the same kinds as these.

        Only when Dynamo builds its guards is it settled which symbols are constants after all.
        """
        known = find(f"torch._dynamo{_KNOWN_SIZES}")
        sizes, strides = ([known(layout[i]) for layout in layouts] for i in range(2))
        options = {"dynamic_dims_sizes": sizes, "dynamic_dims_strides": strides}
        check: Callable[..., bool] = self._tensor_guards(*tensors, **options).check
        return check

    def remove(self, guard: Guard) -> None:
        self._output.guards.inner.discard(guard.own)

    def add(self, beside: Guard, make: Callable[[], Any]) -> None:
        """Adds make(), a test of the same value, when Dynamo builds its guards."""

        def install(builder: Any, guard: Any) -> None:
            _add_test(builder.get_guard_manager(guard), make())

        self._output.guards.add(beside.own.originating_source.make_guard(install))

    def add_first(self, make: Callable[[], Any]) -> None:
        """The same for a test of the frame's locals, which precedes all that look at one."""
        nameless = next(
            each.own.originating_source for each in self.all() if each.kind == "GRAD_MODE"
        )

        def test_locals(builder: Any, guard: Any) -> None:
            _add_test(builder.guard_manager.root, make())
            others = (each for each in self.all() if each.name)
            self.can_expire = any(each.kind not in _WITHOUT_ADDRESS for each in others)

        self._output.guards.add(nameless.make_guard(test_locals))


def _add_test(manager: Any, test: Callable[[Any], bool]) -> None:
    stack = [None] if "arg2" in manager.add_lambda_guard.__doc__ else []
    manager.add_lambda_guard(test, ["the module and its inputs are as they were"], *stack)


def after_tracing(change: Callable[[Guards], None]) -> None:
    """Has it called once, before the guards of the frame in compilation are built.

    Not where they are to be saved, since Dynamo can save only its own kinds.
    """
    translator = find("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
    output = translator().output if translator else None
    hooks = getattr(output, "cleanup_hooks", None)
    if hooks is None or getattr(output, "package", None) is not None:
        return
    if not any(getattr(hook, "func", None) is change for hook in hooks):
        hooks.append(functools.partial(change, Guards(output, None)))


class Compiled(NamedTuple):
    """What Dynamo has made of a frame."""

    code: CodeType
    check: Callable[[dict[str, Any]], bool]  # its guards, on the frame's locals
    # False after torch.compiler.reset(), or the end of an object whose address they check.
    is_alive: Callable[[], bool]


def _name_of(source: Any) -> str:
    return str(source.name() if callable(source.name) else source.name)


def _is_resuming(value: object) -> bool:
    return type(value) is FunctionType and value.__code__.co_name.startswith(RESUME_PREFIX)


@contextlib.contextmanager
def _logging_once(loggers: Any, constant: Callable[[Any], Any]) -> Iterator[None]:
    """A logger's memoized method, such as Transformers' `warning_once`, is called while tracing.

    Later calls would do nothing, so it need not end the graph.
    """
    usual = loggers.call_method

    def call_method(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        method: Any = getattr(self.value, name, None)
        is_memoized = hasattr(method, "cache_info") and method.cache_info().maxsize is None
        if is_memoized and not kwargs and all(each.is_python_constant() for each in args):
            return constant(method(*(each.as_python_constant() for each in args)))
        return usual(self, tx, name, args, kwargs)

    loggers.call_method = call_method
    try:
        yield
    finally:
        loggers.call_method = usual


@contextlib.contextmanager
def _guarding_globals(builders: Any, same_object: Any) -> Iterator[None]:
    """An object that is met as a global and through a local too gets a guard that it is both.

    Dynamo reads it by the first of the two names, and would take any other object under the second.
    """
    usual = builders.make_dupe_guard

    def make_dupe_guard(source: Any, other: Any) -> Any:
        if (guard := usual(source, other)) or source is None or other is None:
            return guard
        roots = [_ROOT.search(_name_of(each)) for each in (source, other)]
        is_mixed = {root and root[1] for root in roots} == {"L", "G"}
        return functools.partial(same_object, source_b=other) if is_mixed else None

    builders.make_dupe_guard = make_dupe_guard
    try:
        yield
    finally:
        builders.make_dupe_guard = usual


@contextlib.contextmanager
def _guarding_methods() -> Iterator[None]:
    """Older Dynamos miss a method that is replaced in its class, or hidden by an attribute."""
    objects = find("torch._dynamo.variables.user_defined:UserDefinedObjectVariable")
    guards, sources = find("torch._dynamo:guards"), find("torch._dynamo:source")
    if (usual := getattr(objects, "var_getattr", None)) is None:  # those without it miss neither
        yield
        return

    def lacks(source: Any, name: str) -> Any:
        kinds = guards.GuardBuilder
        if torch.__version__ >= "2.11":  # an older one may take only modules
            return source.make_guard(
                functools.partial(kinds.NOT_PRESENT_IN_GENERIC_DICT, attr=name)
            )
        test = functools.partial(kinds.DICT_CONTAINS, key=name, invert=True)
        return sources.AttrSource(source, "__dict__").make_guard(test)

    def var_getattr(self: Any, tx: Any, name: str) -> Any:
        own = getattr(self.value, "__dict__", None)
        is_method = type(inspect.getattr_static(type(self.value), name, None)) is FunctionType
        if self.source and is_method and name not in (own or ()):
            method = sources.AttrSource(sources.TypeSource(self.source), name)
            guards.install_guard(method.make_guard(guards.GuardBuilder.CLOSURE_MATCH))
            if own is not None:
                guards.install_guard(lacks(self.source, name))
        return usual(self, tx, name)

    objects.var_getattr = var_getattr
    try:
        yield
    finally:
        objects.var_getattr = usual


class Dynamo:
    """Dynamo's frame evaluation. Raises LookupError where this PyTorch's is not as we need it.

    While a callback is set, callback(frame, cache, state) answers for each frame that begins and
    has no graph whose guards hold.
    """

    def __init__(self) -> None:
        def need(path: str) -> Any:
            if (found := find(f"torch._dynamo{path}")) is None:
                raise LookupError(describe_missing([f"torch._dynamo{path}".replace(":", ".")]))
            return found

        self._optimize = need(":optimize")
        self._set_callback: Callable[[Any], Any] = need(".eval_frame:set_eval_frame")
        self._entries = need(".eval_frame:torch._C._dynamo.eval_frame._debug_get_cache_entry_list")
        self._config = need(":config")
        self._lock = need(".convert_frame:compile_lock")
        self._translator = need(".symbolic_convert:InstructionTranslator.current_tx")
        self._tensor_guards = need(".guards:torch._C._dynamo.guards.TensorGuards")
        self._generator = need(".variables.misc:RandomVariable")
        self._loggers = need(".variables.misc:LoggingLoggerVariable")
        self._constant = need(".variables:ConstantVariable.create")
        self._builders = need(".variables.builder")
        self._same_object = need(".guards:GuardBuilder.DUPLICATE_INPUT")
        need(".variables.builder:make_dupe_guard")
        need(_KNOWN_SIZES)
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
    def compiling(self, varying: Sequence[str]) -> Iterator[None]:
        """Our settings, for one compilation. Dynamo's lock keeps all others from meeting them.

        The numbers and sizes whose names match one of `varying` are variables from the start.
        """
        public: Any = torch.compiler.config
        sources = ",".join(filter(None, (public.dynamic_sources, *varying)))
        with (
            self._lock,
            self._config.patch(self._settings),
            public.patch(dynamic_sources=sources),
            _logging_once(self._loggers, self._constant),
            _guarding_globals(self._builders, self._same_object),
            _guarding_methods(),
        ):
            yield
