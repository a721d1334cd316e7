"""Dynamo would trace through `functools.cache`, and so run the function at every call."""

import contextlib
from typing import Any, NoReturn

from torch.overrides import TorchFunctionMode

from normfuse.torch._corrections.registry import (
    constant,
    graph_break,
    guard_by,
    is_literal,
    replaces,
)

# The packages whose caches only save time, and that are written to be traced.
_PURE = ("torch", "normfuse", "einops")


class _UsesTensors(BaseException):
    """It must pass the handlers of the function, which then caches nothing."""


class _WithoutTensors(TorchFunctionMode):
    def __torch_function__(self, *_: Any, **__: Any) -> NoReturn:
        raise _UsesTensors


def _literal_result(function: Any, args: Any, kwargs: Any) -> tuple[Any] | None:
    """Unless the call needs tensors, which it may make only in its turn."""
    with contextlib.suppress(Exception, _UsesTensors), _WithoutTensors():
        result = function(*args, **kwargs)
        return (result,) if is_literal(result) else None
    return None


def _constants(args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]] | None:
    """The values of Dynamo's variables, if all are known."""
    if not all(each.is_python_constant() for each in (*args, *kwargs.values())):
        return None
    named = {name: each.as_python_constant() for name, each in kwargs.items()}
    return [each.as_python_constant() for each in args], named


@replaces(".variables.functions:WrapperUserFunctionVariable.call_function")
def _use_cache(usual: Any, wrapper: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """A literal result is a constant with a guard. Any other call runs between two graphs."""
    function = wrapper.wrapper_obj
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    if not hasattr(function, "cache_info") or package in _PURE:
        return usual(wrapper, tx, args, kwargs)
    given = _constants([*wrapper.self_args(), *args], kwargs) if wrapper.source else None
    if given is None or (result := _literal_result(function, *given)) is None:
        raise graph_break("it calls a function that has a cache of its results")
    text = repr(*result)  # which tells 1 from 1.0, and a NaN from nothing
    guard_by(wrapper.source, lambda f: f is function and repr(f(*given[0], **given[1])) == text)
    return constant(*result)


@replaces(".variables.misc:LoggingLoggerVariable.call_method")
def _log_once(usual: Any, logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """As Transformers' `warning_once`. Later calls would do nothing, so it ends no graph."""
    method: Any = getattr(logger.value, name, None)
    is_memoized = hasattr(method, "cache_info") and method.cache_info().maxsize is None
    if is_memoized and (given := _constants(args, kwargs)):
        return constant(method(*given[0], **given[1]))
    return usual(logger, tx, name, args, kwargs)
