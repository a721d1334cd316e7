"""Keeps a fused model's guards under the user's torch.compile as cheap as the plain model's.

A module with a forward in its instance loses Dynamo's short way through `nn.Module.__call__`, and
gets a dozen more guards. One takes their place: that it still has our forward. Its hooks are then
guarded as a plain module's are.
"""

import contextlib
import functools
import re
from collections.abc import Callable
from types import MethodType
from typing import Any

from normfuse import _native
from normfuse.torch._guards import is_on_our_code, is_plain_forward
from normfuse.torch._private_guards import Guard, Guards

_FORWARD = re.compile(r"(.+?)\.forward(\.__func__.*|\.__self__|\.__closure__.*)?")
_CLASS = re.compile(r"type\((.+)\)")
_IN_CLASS = re.compile(r"(?:dict\()?type\((.+?)\)(\.forward|\..*\['_compiled_call_impl'\])")
_IN_BASES = re.compile(r"dict\(type\((.+?)\)(\.__mro__\[\d+\])?\.__dict__\)")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_WAY_IN = ("__call__", "_call_impl", "_compiled_call_impl")


def _owner(pattern: re.Pattern[str], guard: Guard) -> str:
    match = pattern.fullmatch(guard.name)
    return match[1] if match else ""


def _our_forward(name: str, guards: Guards) -> Any:
    """The function, if that is a module whose forward does only what its class's does."""
    with contextlib.suppress(Exception):  # the name may be of any object
        module = guards.evaluate(name)
        forward = vars(module)["forward"]
        if is_plain_forward(forward) and forward.__self__ is module:
            return forward.__func__
    return None


def _test_for(function: Any) -> Callable[[Any], bool]:
    return functools.partial(_native.has_forward, MethodType, function)


def _is_extra(guard: Guard, fused: dict[str, bool], typed: dict[str, Guard]) -> bool:
    """`fused` has each module's name, and whether an earlier one has the guards on its class."""
    if guard.kind == "NOT_PRESENT_IN_GENERIC_DICT":
        return guard.name in fused and guard.options["attr"] in _WAY_IN
    if guard.options.get("key") in _WAY_IN:
        return fused.get(_owner(_IN_BASES, guard), False)
    if is_on_our_code(guard):
        return True
    if _owner(_CLASS, guard) in typed:
        return guard.kind in ("DUPLICATE_INPUT", "CLASS_MATCH")
    return _owner(_FORWARD, guard) in fused or fused.get(_owner(_IN_CLASS, guard), False)


def merge(guards: Guards) -> None:
    every = guards.all()
    typed = {guard.name: guard for guard in every if guard.kind in ("TYPE_MATCH", "TENSOR_MATCH")}
    # Dynamo guards a class's forward through one module, and ties the others to that.
    direct = {_owner(_IN_CLASS, g) for g in every if g.kind == "CLOSURE_MATCH"}
    without_hooks = {guard.name for guard in every if guard.kind == "EMPTY_NN_MODULE_HOOKS_DICT"}
    keys = {guard.name: guard for guard in every if guard.kind == "DICT_KEYS_MATCH"}
    fused, covered = {}, set()
    for name, guard in typed.items():
        if guard.kind == "TYPE_MATCH" and (function := _our_forward(name, guards)):
            fused[name] = function in covered
            covered |= {function} if name in direct else set()
            guards.add(guard, functools.partial(_test_for, function))
            tables = {f"{name}.{table}" for table in _HOOKS}
            if tables <= without_hooks and not any(map(guards.evaluate, tables)):
                for table in tables & keys.keys():
                    guards.remove(keys[table])
    for guard in every:
        if _is_extra(guard, fused, typed):
            guards.remove(guard)
