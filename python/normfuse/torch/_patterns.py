"""Norms and activations that are written out by hand.

A pattern is a tuple of an operation's name and patterns for its arguments; a list of alternatives;
a number; or a name, which matches the same thing wherever it appears.
"""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from normfuse.torch._operations import Operation

Pattern: TypeAlias = Any
Match: TypeAlias = tuple[dict[str, Any], frozenset[Node]]  # the names' values, and the nodes used

# Constants are commonly written with 7 digits or more.
_TOLERANCE = 1e-7


def _square(x: Pattern) -> Pattern:
    return [("pow", x, 2), ("square", x), ("mul", x, x)]


def _mean(x: Pattern) -> Pattern:
    return ("mean", x, "dim", True, None)


def _over_root(x: Pattern, variance: Pattern) -> Pattern:
    padded = ("add", variance, "eps")
    return [
        ("mul", x, [("rsqrt", padded), ("pow", padded, -0.5)]),
        ("div", x, [("sqrt", padded), ("pow", padded, 0.5)]),
    ]


def _gelu(curve: Pattern) -> Pattern:
    step = ("add", curve, 1)
    return [
        ("mul", ("mul", "input", 0.5), step),
        ("mul", "input", ("mul", step, 0.5)),
        ("mul", ("mul", "input", step), 0.5),
    ]


_WIDE = ["input", ("to", "input", torch.float32)]
_CENTRED = ("sub", "input", _mean("input"))
_VARIANCE = [
    _mean(_square(_CENTRED)),
    ("var", "input", "dim", False, True, None),
    ("var", "input", "dim", True, True, 0),
]
_CUBE = [("pow", "input", 3), ("mul", _square("input"), "input")]
_CUBIC = ("mul", ("add", "input", ("mul", _CUBE, 0.044715)), math.sqrt(2 / math.pi))
_SCALED = [("div", "input", math.sqrt(2)), ("mul", "input", math.sqrt(0.5))]

# The lowering, its fixed arguments, and the pattern whose names are its other arguments.
_PATTERNS: list[tuple[str, dict[str, Any], Pattern]] = [
    ("standardize", {}, _over_root(_CENTRED, _VARIANCE)),
    ("rms_over", {}, _over_root(_WIDE, _mean(_square(_WIDE)))),
    ("rms_over", {}, _over_root(("mul", "input", "weight"), _mean(_square("input")))),
    ("silu", {}, ("mul", "input", ("sigmoid", "input"))),
    ("mish", {}, ("mul", "input", ("tanh", ("softplus", "input", 1, 20)))),
    ("hardswish", {}, ("mul", "input", ("hardsigmoid", "input"))),
    ("gelu", {"approximate": "tanh"}, _gelu(("tanh", _CUBIC))),
    ("gelu", {"approximate": "none"}, _gelu(("erf", _SCALED))),
]


def _matches(
    pattern: Pattern, value: Any, known: Mapping[Node, Operation], match: Match
) -> Iterator[Match]:
    names, nodes = match
    if isinstance(pattern, list):
        for alternative in pattern:
            yield from _matches(alternative, value, known, match)
    elif isinstance(pattern, str):
        if names.get(pattern, value) == value:
            yield {**names, pattern: value}, nodes
    elif isinstance(pattern, tuple):
        operation = known.get(value) if isinstance(value, Node) else None
        if operation and operation.name == pattern[0] and not operation.in_place:
            arguments = list(operation.arguments.values())
            commutes = operation.name in ("add", "mul")
            for order in (arguments, arguments[1::-1]) if commutes else (arguments,):
                yield from _all_match(pattern[1:], order, known, (names, nodes | {value}))
    elif value is pattern or (
        isinstance(pattern, Real)
        and isinstance(value, Real)
        and math.isclose(value, pattern, rel_tol=_TOLERANCE)
    ):
        yield match


def _all_match(
    patterns: tuple[Pattern, ...], values: list[Any], known: Mapping[Node, Operation], match: Match
) -> Iterator[Match]:
    if not patterns:
        yield match
        return
    for partial in _matches(patterns[0], values[0], known, match):
        yield from _all_match(patterns[1:], values[1:], known, partial)


def find_pattern(
    root: Node, known: Mapping[Node, Operation], position: Mapping[Node, int], barrier: int
) -> Operation | None:
    """The pattern that ends in `root` and begins after the position `barrier`, as one operation."""
    for name, fixed, pattern in _PATTERNS:
        for names, nodes in _matches(pattern, root, known, ({}, frozenset())):
            ordered = sorted(nodes, key=position.__getitem__)
            is_closed = all(nodes.issuperset(node.users) for node in ordered[:-1])
            takes_own = any(isinstance(value, Node) and value in nodes for value in names.values())
            if is_closed and not takes_own and position[ordered[0]] > barrier:
                return Operation(name, names | fixed, ordered, is_pattern=True)
    return None
