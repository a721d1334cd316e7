"""Changes to Dynamo's tracing, by its private names, that hold for one compilation of `fuse`."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from types import FunctionType, NoneType
from typing import Any, NoReturn
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from normfuse.torch._private import find
from normfuse.torch._private_guards import add_test, name_of

_ROOT = re.compile(r"\b([LG])\[")  # of a guard's name

_IMMUTABLE = (NoneType, bool, int, float, str, torch.dtype)

# The packages whose caches only save time, and that are written to be traced.
_PURE = ("torch", "normfuse", "einops")

# Dynamo's advice on code that it can't take is for those who call it. `report` has the reason.
_ADVICE = ("utils:warn_once", "variables.tensor:TensorVariable._warn_capture_scalar_outputs")


class _UsesTensors(BaseException):
    """It must pass the handlers of the function, which then caches nothing."""


class _WithoutTensors(TorchFunctionMode):
    def __torch_function__(self, *_: Any, **__: Any) -> NoReturn:
        raise _UsesTensors


def _is_immutable(value: object) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else type(value) in _IMMUTABLE


def _literal_result(function: Any, args: Any, kwargs: Any) -> tuple[Any] | None:
    """A call's result, if that is immutable and needs no tensors, which only its turn may make."""
    with contextlib.suppress(Exception, _UsesTensors), _WithoutTensors():
        result = function(*args, **kwargs)
        return (result,) if _is_immutable(result) else None
    return None


def _constants(args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]] | None:
    """The values of Dynamo's variables, if all are known."""
    if not all(each.is_python_constant() for each in (*args, *kwargs.values())):
        return None
    named = {name: each.as_python_constant() for name, each in kwargs.items()}
    return [each.as_python_constant() for each in args], named


class Corrections:
    """need(path) gives a name in torch._dynamo. Each method takes the function that it replaces."""

    def __init__(self, need: Callable[[str], Any]) -> None:
        self._constant = need(".variables:ConstantVariable.create")
        self._graph_break = need(".exc:Unsupported")
        self._install = need(".guards:install_guard")
        self._kinds = need(".guards:GuardBuilder")
        self._sources = need(":source")
        changes = {
            ".variables.misc:LoggingLoggerVariable.call_method": self._logging_once,
            ".variables.functions:WrapperUserFunctionVariable.call_function": self._using_caches,
            ".variables.builder:make_dupe_guard": self._guarding_globals,
        }
        methods = ".variables.user_defined:UserDefinedObjectVariable.var_getattr"
        if find(f"torch._dynamo{methods}"):  # those without it miss no method
            changes[methods] = self._guarding_methods
        self._replacements = {path: change(need(path)) for path, change in changes.items()}
        advice = (f".{path}" for path in _ADVICE if find(f"torch._dynamo.{path}"))
        self._replacements |= dict.fromkeys(advice, lambda *_, **__: None)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for path, function in self._replacements.items():
                stack.enter_context(mock.patch(f"torch._dynamo{path}".replace(":", "."), function))
            yield

    def _logging_once(self, usual: Any) -> Any:
        """A logger's memoized method, as Transformers' `warning_once`, is called while tracing.

        Later calls would do nothing, so it need not end the graph.
        """

        def call_method(logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
            method: Any = getattr(logger.value, name, None)
            is_memoized = hasattr(method, "cache_info") and method.cache_info().maxsize is None
            if is_memoized and (given := _constants(args, kwargs)):
                return self._constant(method(*given[0], **given[1]))
            return usual(logger, tx, name, args, kwargs)

        return call_method

    def _using_caches(self, usual: Any) -> Any:
        """Dynamo would trace through `functools.cache`, and so run the function at every call.

        A literal result is a constant with a guard. Any other call runs between two graphs.
        """

        def call_function(wrapper: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            function = wrapper.wrapper_obj
            package = str(getattr(function, "__module__", "")).partition(".")[0]
            if not hasattr(function, "cache_info") or package in _PURE:
                return usual(wrapper, tx, args, kwargs)
            given = _constants([*wrapper.self_args(), *args], kwargs) if wrapper.source else None
            if given is None or (result := _literal_result(function, *given)) is None:
                raise self._graph_break("it calls a function that has a cache of its results")

            def is_same(found: Any) -> bool:
                return found is function and repr(found(*given[0], **given[1])) == repr(*result)

            def guard_result(builder: Any, guard: Any) -> None:
                add_test(builder.get_guard_manager(guard), is_same)

            self._install(wrapper.source.make_guard(guard_result))
            return self._constant(*result)

        return call_function

    def _guarding_globals(self, usual: Any) -> Any:
        """An object that is met as a global and through a local too gets a guard that it is both.

        Dynamo reads it by the first of the two names, and would take any other under the second.
        """

        def make_dupe_guard(source: Any, other: Any) -> Any:
            if (guard := usual(source, other)) or source is None or other is None:
                return guard
            roots = [_ROOT.search(name_of(each)) for each in (source, other)]
            if {root and root[1] for root in roots} != {"L", "G"}:
                return None
            return functools.partial(self._kinds.DUPLICATE_INPUT, source_b=other)

        return make_dupe_guard

    def _lacks(self, source: Any, name: str) -> Any:
        if torch.__version__ >= "2.11":  # an older one may take only modules
            test = functools.partial(self._kinds.NOT_PRESENT_IN_GENERIC_DICT, attr=name)
            return source.make_guard(test)
        test = functools.partial(self._kinds.DICT_CONTAINS, key=name, invert=True)
        return self._sources.AttrSource(source, "__dict__").make_guard(test)

    def _guarding_methods(self, usual: Any) -> Any:
        """Older Dynamos miss a method that is replaced in its class, or hidden by an attribute."""

        def var_getattr(owner: Any, tx: Any, name: str) -> Any:
            own = getattr(owner.value, "__dict__", None)
            is_method = type(inspect.getattr_static(type(owner.value), name, None)) is FunctionType
            if owner.source and is_method and name not in (own or ()):
                method = self._sources.AttrSource(self._sources.TypeSource(owner.source), name)
                self._install(method.make_guard(self._kinds.CLOSURE_MATCH))
                if own is not None:
                    self._install(self._lacks(owner.source, name))
            return usual(owner, tx, name)

        return var_getattr
