"""Dynamo would trace through `functools.cache`, and so run the function at every call."""

from typing import Any

from normfuse.torch._corrections.registry import (
    constant,
    graph_break,
    guard_by,
    is_literal,
    replaces,
)
from normfuse.torch._private_guards import Guards

# The packages whose caches only save time, and that are written to be traced.
_PURE = ("torch", "normfuse", "einops")


def _constants(args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]] | None:
    """The values of Dynamo's variables, if all are known."""
    if not all(each.is_python_constant() for each in (*args, *kwargs.values())):
        return None
    named = {name: each.as_python_constant() for name, each in kwargs.items()}
    return [each.as_python_constant() for each in args], named


def _count_operations(tx: Any) -> int:
    return sum(node.op != "placeholder" for node in tx.output.graph.nodes)


def _has_changed_state(tx: Any) -> bool:
    """But for the keywords that the frame was given, in a dict of its own."""
    return any(name != "L['kwargs']" for name in Guards(tx.output, None).changed())


@replaces(".variables.functions:WrapperUserFunctionVariable.call_function")
def _use_cache(usual: Any, wrapper: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """A call runs between two graphs, unless its trace shows that it can just as well run now."""
    function = wrapper.wrapper_obj
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    if not hasattr(function, "cache_info") or package in _PURE:
        return usual(wrapper, tx, args, kwargs)
    if wrapper.source and (given := _constants([*wrapper.self_args(), *args], kwargs)):
        count, traced = _count_operations(tx), usual(wrapper, tx, args, kwargs)
        is_pure = count == _count_operations(tx) and not _has_changed_state(tx)
        if is_pure and traced.is_python_constant() and is_literal(traced.as_python_constant()):
            text = repr(result := function(*given[0], **given[1]))  # which tells 1 from 1.0
            guard_by(
                wrapper.source, lambda f: f is function and repr(f(*given[0], **given[1])) == text
            )
            return constant(result)
    raise graph_break("it calls a function that has a cache of its results")


@replaces(".variables.misc:LoggingLoggerVariable.call_method")
def _log_once(usual: Any, logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """As Transformers' `warning_once`. Later calls would do nothing, so it ends no graph."""
    method: Any = getattr(logger.value, name, None)
    is_memoized = hasattr(method, "cache_info") and method.cache_info().maxsize is None
    if is_memoized and (given := _constants(args, kwargs)):
        return constant(method(*given[0], **given[1]))
    return usual(logger, tx, name, args, kwargs)
