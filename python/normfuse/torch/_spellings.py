"""The name and the arguments of a node that calls one of PyTorch's functions or methods.

Arguments get their names and defaults from PyTorch's own signature or schema, never from their
position in ours. A call with an argument that we don't know, set to anything but its default, is
not recognized.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from normfuse.torch import _checked, _plain, _private
from normfuse.torch._lowering import EXTREMES, LOWERINGS

_REQUIRED = inspect.Parameter.empty

# What we know of each operation. Those without a lowering are followed by the planner itself.
_SIGNATURES: dict[str, Callable[..., object]] = {
    **LOWERINGS,
    "to": lambda input, dtype: None,
    "type_as": lambda input, other: None,
    "dropout": lambda input, p, training, inplace=False: None,
}

_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
_ALIASES = {
    "add_bias": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "truediv": "div",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "expit": "sigmoid",
    "dropout1d": "dropout",
    "dropout2d": "dropout",
    "dropout3d": "dropout",
}
_KEYWORDS = {"self": "input", "axis": "dim", "keepdims": "keepdim", "train": "training"}
_WITHOUT_MEANING = ("_stacklevel", "cudnn_enable", "cudnn_enabled", "module")
_OPERATORS = ("add", "sub", "mul", "truediv", "pow")


def _function_names() -> dict[object, str]:
    """Each function by the name of the method that does the same."""
    names: dict[object, str] = dict(_checked.FUNCTIONS)
    for name in (*_SIGNATURES, *_ALIASES):
        for spelling in (name, name + "_"):
            homes = (home for home in (F, torch, torch.special) if spelling in vars(home))
            names |= {vars(home)[spelling]: spelling for home in homes}
    del names[torch.adaptive_max_pool1d]  # which gives the indices too
    names |= {function: name for name, function in _plain.FUNCTIONS.items()}
    return names | {torch.linalg.vector_norm: "vector_norm", torch.linalg.norm: "linalg_norm"}


_FUNCTIONS = _function_names()
_SYMBOLS: dict[object, str] = {
    operator.neg: "neg",
    operator.abs: "abs",
    abs: "abs",
    **{key: name for name in _OPERATORS for key in (getattr(operator, name), f"__{name}__")},
    **{
        key: name + "_"
        for name in _OPERATORS
        for key in (getattr(operator, "i" + name), f"__i{name}__")
    },
}
_REFLECTED = {f"__r{name}__": name for name in _OPERATORS} | {"__rdiv__": "div"}


class _Parameter(NamedTuple):
    name: str
    default: Any
    is_positional: bool


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]  # by the lowering's names, in its order
    in_place: bool


@functools.cache
def _python_parameters(function: Callable[..., object]) -> list[_Parameter]:
    return [
        _Parameter(p.name, p.default, p.kind != p.KEYWORD_ONLY)
        for p in inspect.signature(function).parameters.values()
    ]


@functools.cache
def _overloads(target: Any) -> list[list[_Parameter]]:
    """Of a function, or of the method with this name."""
    if target == "norm":  # a method that is written in Python
        return _overloads(torch.norm)
    if target == "where":  # the method's tensor is the schema's second argument
        return [_python_parameters(_plain.where)]
    if inspect.isfunction(target) and "max_pool" in target.__name__:  # takes *args, and dispatches
        return [_python_parameters(getattr(F, f"{_FUNCTIONS[target]}_with_indices"))]
    if inspect.isfunction(target):
        return [_python_parameters(target)]
    return [
        [
            _Parameter(
                _KEYWORDS.get(a.name, a.name),
                a.default_value if a.has_default_value() else _REQUIRED,
                not a.kwarg_only,
            )
            for a in schema.arguments
        ]
        for schema in _private.schemas(target if isinstance(target, str) else target.__name__)
    ]


def _bind(
    parameters: list[_Parameter], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    """Every parameter's value, or None if the call doesn't fit."""
    positional = [p.name for p in parameters if p.is_positional]
    given = dict(zip(positional, args, strict=False))
    bound = {p.name: p.default for p in parameters} | given | kwargs
    fits = len(given) == len(args) and len(bound) == len(parameters) and not given.keys() & kwargs
    return bound if fits and all(value is not _REQUIRED for value in bound.values()) else None


def python_arguments(node: Node) -> dict[str, Any]:
    """Those of a node that calls a Python function."""
    assert callable(node.target)
    names = (p.name for p in _python_parameters(node.target))
    return dict(zip(names, node.args, strict=False)) | node.kwargs


def keywords_of(node: Node) -> dict[str, Any]:
    """Under their usual names: PyTorch takes NumPy's `axis` for any `dim`."""
    return {_KEYWORDS.get(key, key): value for key, value in node.kwargs.items()}


def _readings(node: Node, name: str) -> Iterator[dict[str, Any]]:
    """The arguments by name, for each of PyTorch's overloads that fits the call."""
    kwargs = keywords_of(node)
    known = {p.name for p in _python_parameters(_SIGNATURES[name])} | {"inplace"}
    for parameters in _overloads(node.target):
        bound = _bind(parameters, node.args, kwargs)
        if bound is None or type(bound.get("unbiased", True)) is not bool:  # x.var(1) gives an axis
            continue
        others = (p for p in parameters if p.name not in known and p.name not in _WITHOUT_MEANING)
        if all(_is_same(bound[p.name], p.default) for p in others):
            yield {key: value for key, value in bound.items() if key in known}


def _is_same(value: Any, default: Any) -> bool:
    return value is default or (type(value) in (int, float) and value == default)


def _by_position(node: Node) -> tuple[str, tuple[Any, ...]] | None:
    """The spelling and arguments of Python's operators and of casts, which have no schema."""
    target, args = node.target, node.args
    if node.kwargs:
        return None
    if target in _SYMBOLS:
        return _SYMBOLS[target], args
    if target in _REFLECTED:
        return _REFLECTED[str(target)], args[::-1]
    if target in _CASTS:
        return "to", (*args, _CASTS[str(target)])
    return ("to", args) if target == "type" else None


def _read_extreme(node: Node, name: str) -> Call | None:
    """max and min are three functions each, which only the types of the arguments tell apart."""
    given = dict(zip(("input", "dim", "keepdim"), node.args, strict=False)) | keywords_of(node)
    other = given.get("other", given.get("dim"))
    if given.keys() == {"input"}:
        return Call("a" + name, {**given, "dim": None, "keepdim": False, "dtype": None}, False)
    if type(given.get("dim")) is int and given.keys() <= {"input", "dim", "keepdim"}:
        return Call(name, {"keepdim": False, **given}, False)
    is_tensor = isinstance(other, Node) and isinstance(
        other.meta.get("example_value"), torch.Tensor
    )
    if is_tensor and len(given) == 2:
        options = {"alpha": 1, "rounding_mode": None}
        return Call(name + "imum", {"input": given["input"], "other": other, **options}, False)
    return None


def read_call(node: Node) -> Call | None:
    if node.op not in ("call_function", "call_method"):
        return None
    positional = _by_position(node)
    if positional:
        spelling = positional[0]
    else:
        spelling = node.target if isinstance(node.target, str) else _FUNCTIONS.get(node.target, "")
    name = _ALIASES.get(spelling.removesuffix("_"), spelling.removesuffix("_"))
    if name not in _SIGNATURES:
        return None
    if name in EXTREMES:
        return _read_extreme(node, name)

    ours = _python_parameters(_SIGNATURES[name])
    for reading in [{}] if positional else _readings(node, name):
        inplace = reading.pop("inplace", False)
        arguments = _bind(ours, positional[1] if positional else (), reading)
        if arguments is not None and not isinstance(inplace, Node):
            arguments.pop("inplace", None)
            return Call(name, arguments, bool(inplace) or spelling.endswith("_"))
    return None
