"""Keeps a fused model's guards under the user's torch.compile as cheap as the plain model's.

A module with a forward in its instance loses Dynamo's short way through `nn.Module.__call__`, and
gets a dozen more guards. One takes their place: that the instance still has our forward.
"""

import contextlib
import functools
import re
from collections.abc import Callable
from types import MethodType
from typing import Any

from normfuse.torch._private_dynamo import Guard, Guards

_FORWARD = re.compile(r"(.+?)\.forward(\.__func__.*|\.__self__|\.__closure__.*)?")
_CLASS = re.compile(r"type\((.+)\)")
_IN_CLASS = re.compile(r"(?:dict\()?type\((.+?)\)(\.forward|\..*\['_compiled_call_impl'\])")
_HOOKS = re.compile(r"(.+)\._(forward|backward)(_pre)?_hooks")
_WAY_IN = ("__call__", "_call_impl", "_compiled_call_impl")


def _owner(pattern: re.Pattern[str], guard: Guard) -> str:
    match = pattern.fullmatch(guard.name)
    return match[1] if match else ""


def _our_forward(name: str, guards: Guards) -> Any:
    """The function, if that is a module whose forward does only what its class's does."""
    with contextlib.suppress(Exception):  # the name may be of any object
        module = guards.evaluate(name)
        function = vars(module)["forward"].__func__
        if function.normfuse_plain is function and module.forward.__self__ is module:
            return function
    return None


def _test_for(function: Any) -> Callable[[Any], bool]:
    def has_forward(module: Any) -> bool:
        found = module.__dict__.get("forward")
        return type(found) is MethodType and found.__func__ is function and found.__self__ is module

    return has_forward


def _is_extra(guard: Guard, fused: dict[str, bool], typed: dict[str, Guard]) -> bool:
    """`fused` has each module's name, and whether an earlier one has the guards on its class."""
    if guard.kind == "NOT_PRESENT_IN_GENERIC_DICT":
        return guard.name in fused and guard.options["attr"] in _WAY_IN
    if _owner(_CLASS, guard) in typed:
        return guard.kind in ("DUPLICATE_INPUT", "CLASS_MATCH")
    return _owner(_FORWARD, guard) in fused or fused.get(_owner(_IN_CLASS, guard), False)


def merge(guards: Guards) -> None:
    every = guards.all()
    typed = {guard.name: guard for guard in every if guard.kind in ("TYPE_MATCH", "TENSOR_MATCH")}
    # Dynamo guards a class's forward through one module, and ties the others to that.
    direct = {_owner(_IN_CLASS, g) for g in every if g.kind == "CLOSURE_MATCH"}
    fused, covered = {}, set()
    for name in sorted(typed.keys() & {_owner(_FORWARD, guard) for guard in every}):
        if function := _our_forward(name, guards):
            fused[name] = function in covered
            covered |= {function} if name in direct else set()
            guards.add(typed[name], functools.partial(_test_for, function))
    for guard in every:
        # Empty hooks have another guard, which obeys the user's setting.
        is_on_hooks = guard.kind == "DICT_KEYS_MATCH" and _owner(_HOOKS, guard) in fused
        if _is_extra(guard, fused, typed) or (is_on_hooks and not guards.evaluate(guard.name)):
            guards.remove(guard)
