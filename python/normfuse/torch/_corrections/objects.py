"""What Dynamo reads from Python's objects without a guard, or changes otherwise than Python."""

import enum
import functools
import inspect
import re
from collections import deque
from types import FunctionType, GeneratorType
from typing import Any

import numpy as np
import torch

from normfuse.torch._corrections.registry import (
    attribute,
    graph_break,
    guard,
    guard_by,
    replaces,
    replaces_comparisons,
)
from normfuse.torch._private_guards import name_of, need, note_compared

_ROOT = re.compile(r"\b([LG])\[")  # of a guard's name


@replaces(".variables.builder:VariableBuilder._wrap")
def _refuse_opaque_value(usual: Any, builder: Any, value: object) -> Any:
    """Dynamo would work on an array while it traces, restart a generator, and let a deque grow."""
    is_ring = isinstance(value, deque) and value.maxlen is not None
    if is_ring or isinstance(value, np.ndarray | GeneratorType):
        raise graph_break(f"it uses a {type(value).__name__}")
    return usual(builder, value)


@replaces(".variables.builder:make_dupe_guard")
def _guard_global(usual: Any, source: Any, other: Any) -> Any:
    """An object that is met as a global and through a local too gets a guard that it is both.

    Dynamo reads it by the first of the two names, and would take any other object under the second.
    """
    if (found := usual(source, other)) or source is None or other is None:
        return found
    roots = [_ROOT.search(name_of(each)) for each in (source, other)]
    if {root and root[1] for root in roots} != {"L", "G"}:
        return None
    return functools.partial(need(".guards:GuardBuilder.DUPLICATE_INPUT"), source_b=other)


@replaces_comparisons("is", "is not")
def _note_identities(usual: Any, tx: Any, pair: Any, kwargs: Any) -> Any:
    """Two objects that are told apart now may be one at a later call."""
    result = usual(tx, pair, kwargs)
    if all(each.source for each in pair):
        note_compared(tx.output, pair[0].source)
    return result


@replaces_comparisons("==", "!=")
def _note_plain_equality(usual: Any, tx: Any, pair: Any, kwargs: Any) -> Any:
    """That of an object without an `__eq__` is its identity."""
    if isinstance(pair[0], need(".variables:UserDefinedObjectVariable")):
        return _note_identities(usual, tx, pair, kwargs)
    return usual(tx, pair, kwargs)


def _guard_presence(owner: Any, value: object, name: str) -> None:
    if owner.source and not getattr(owner, "is_torch", False):
        is_present = hasattr(value, name)
        guard_by(owner.source, lambda found: hasattr(found, name) is is_present)


@replaces(".variables:UserFunctionVariable.call_obj_hasattr")
def _ask_function(usual: Any, owner: Any, tx: Any, name: str) -> Any:
    _guard_presence(owner, owner.fn, name)
    return usual(owner, tx, name)


@replaces(".variables:PythonModuleVariable.call_obj_hasattr")
def _ask_module(usual: Any, owner: Any, tx: Any, name: str) -> Any:
    _guard_presence(owner, owner.value, name)
    return usual(owner, tx, name)


@replaces(".symbolic_convert:InstructionTranslatorBase._load_attr")
def _guard_absence(usual: Any, tx: Any, named: Any) -> None:
    """Of an attribute whose AttributeError the forward may handle."""
    owner = tx.stack[-1]
    try:
        usual(tx, named)
    except need(".exc:ObservedAttributeError"):
        if hasattr(owner := owner.realize(), "value"):
            _guard_presence(owner, owner.value, getattr(named, "argval", named))
        raise


@replaces(".variables:UserDefinedClassVariable.var_getattr", if_present=True)
def _read_from_class(usual: Any, owner: Any, tx: Any, name: str) -> Any:
    """Older Dynamos take a class's literals and class methods for fixed."""
    if owner.source and not name.startswith("__"):
        value = inspect.getattr_static(owner.value, name, owner)
        source = attribute(owner.source, name)
        if need(".variables:ConstantVariable.is_literal")(value) or isinstance(value, enum.Enum):
            return need(".variables:VariableTracker.build")(tx, value, source)
        if type(value) is classmethod and type(value.__func__) is FunctionType:
            guard(attribute(source, "__func__"), "CLOSURE_MATCH")
    return usual(owner, tx, name)


@replaces(".variables:UserDefinedObjectVariable.var_getattr", if_present=True)
def _read_from_instance(usual: Any, owner: Any, tx: Any, name: str) -> Any:
    """Older Dynamos miss a method that is replaced in its class, or hidden by an attribute."""
    own, is_oldest = getattr(owner.value, "__dict__", None), torch.__version__ < "2.11"
    found = None if name in (own or ()) else inspect.getattr_static(type(owner.value), name, None)
    if is_oldest and type(found) is functools.cached_property:
        raise graph_break("it fills in a cached property")
    if owner.source and type(found) in (FunctionType, property):
        in_class = attribute(need(".source:TypeSource")(owner.source), name)
        if type(found) is FunctionType:
            guard(in_class, "CLOSURE_MATCH")
        elif is_oldest:
            guard(in_class, "ID_MATCH")
    if owner.source and own is not None and type(found) is FunctionType:
        if is_oldest:  # whose other guard takes only modules
            guard(attribute(owner.source, "__dict__"), "DICT_CONTAINS", key=name, invert=True)
        else:
            guard(owner.source, "NOT_PRESENT_IN_GENERIC_DICT", attr=name)
    return usual(owner, tx, name)
