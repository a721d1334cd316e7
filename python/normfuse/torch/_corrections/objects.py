"""What Dynamo reads from Python's objects without a guard, or changes otherwise than Python."""

import contextlib
import enum
import functools
import inspect
import re
from collections import deque
from collections.abc import Iterator
from types import FunctionType, GeneratorType
from typing import Any

import numpy as np
import torch

from normfuse.torch._corrections.registry import (
    attribute,
    constant,
    graph_break,
    guard,
    guard_by,
    replaces,
)
from normfuse.torch._private_guards import name_of, need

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


def _guard_presence(owner: Any, value: object, name: str) -> None:
    if owner.source and not getattr(owner, "is_torch", False):
        is_present = hasattr(value, name)
        guard_by(owner.source, lambda found: hasattr(found, name) is is_present)


@replaces(".variables:UserFunctionVariable.call_obj_hasattr")
def _ask_function(usual: Any, owner: Any, tx: Any, name: str) -> Any:
    if name in ("__func__", "__self__") and isinstance(
        owner, need(".variables:UserMethodVariable")
    ):
        return constant(True)
    if tx.f_globals.get("__name__") != "inspect":  # which asks each for several rare ones
        _guard_presence(owner, owner.fn, name)
    return usual(owner, tx, name)


@replaces(".variables:PythonModuleVariable.call_obj_hasattr")
def _ask_module(usual: Any, owner: Any, tx: Any, name: str) -> Any:
    _guard_presence(owner, owner.value, name)
    return usual(owner, tx, name)


@contextlib.contextmanager
def _guarding_absence(owner: Any, name: object) -> Iterator[None]:
    """Of an attribute whose AttributeError the forward may handle."""
    try:
        yield
    except need(".exc:ObservedAttributeError"):
        if hasattr(owner := owner.realize(), "value") and isinstance(name, str):
            _guard_presence(owner, owner.value, name)
        raise


@replaces(".symbolic_convert:InstructionTranslatorBase._load_attr")
def _load_attribute(usual: Any, tx: Any, named: Any) -> None:
    """Older Dynamos also take a class method for fixed."""
    owner, name = tx.stack[-1], getattr(named, "argval", named)
    with _guarding_absence(owner, name):
        usual(tx, named)
    if isinstance(owner, need(".variables:UserDefinedClassVariable")) and owner.source:
        method = inspect.getattr_static(owner.value, name, None)
        if type(method) is classmethod and type(method.__func__) is FunctionType:
            guard(attribute(attribute(owner.source, name), "__func__"), "CLOSURE_MATCH")


@replaces(".variables:BuiltinVariable.call_function")
@replaces(".variables.builtin:GetAttrBuiltinVariable.call_function", if_present=True)
def _call_builtin(usual: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Older Dynamos take an object's text for fixed."""
    function, plain = builtin.as_python_constant(), need(".variables:UserDefinedObjectVariable")
    if function is str and args and isinstance(args[0], plain):
        raise graph_break("it makes a text of an object")
    if function is not getattr or len(args) != 2:
        return usual(builtin, tx, args, kwargs)
    with _guarding_absence(args[0], args[1].is_python_constant() and args[1].as_python_constant()):
        return usual(builtin, tx, args, kwargs)


@replaces(".variables:ConstDictVariable.getitem_const_raise_exception_if_absent", if_present=True)
def _get_item(usual: Any, table: Any, tx: Any, key: Any) -> Any:
    """The forward may handle the KeyError."""
    if key not in table:
        table.call_method(tx, "__contains__", [key], {})  # which adds the guard
    return usual(table, tx, key)


@replaces(".side_effects:SideEffects.store_attr")
def _refuse_deletion(
    usual: Any, effects: Any, owner: Any, name: str, value: Any, *a: Any, **k: Any
) -> Any:
    """Dynamo would delete an attribute that the graph has set, without ever setting it."""
    is_deletion = type(value) is need(".variables:DeletedVariable")
    if is_deletion and owner.source and effects.has_pending_mutation_of_attr(owner, name):
        raise graph_break("it deletes an attribute that it has set")
    return usual(effects, owner, name, value, *a, **k)


@replaces(".variables:UserDefinedClassVariable.var_getattr", if_present=True)
def _read_from_class(usual: Any, owner: Any, tx: Any, name: str) -> Any:
    """Older Dynamos take a class's literals for fixed."""
    if owner.source and not name.startswith("__"):
        value = inspect.getattr_static(owner.value, name, owner)
        source = attribute(owner.source, name)
        if need(".variables:ConstantVariable.is_literal")(value) or isinstance(value, enum.Enum):
            return need(".variables:VariableTracker.build")(tx, value, source)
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
