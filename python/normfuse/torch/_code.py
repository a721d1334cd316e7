"""What a function's bytecode says, with that of its comprehensions and inner functions."""

import dis
import functools
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType

_LOADS = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
_SEEDING = ("manual_seed", "manual_seed_all", "set_rng_state", "set_state", "fork_rng")
_SETTINGS = (
    "backends",
    "cudnn",
    "sdpa_kernel",
    "set_default_device",
    "set_default_dtype",
    "set_float32_matmul_precision",
    "use_deterministic_algorithms",
)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


@functools.cache
def names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that it mentions."""
    return tuple(dict.fromkeys(name for part in _with_inner(code) for name in part.co_names))


def _obstacle_at(code: CodeType, first: dis.Instruction, second: dis.Instruction) -> str | None:
    opname, name = first.opname, first.argval
    if opname == "STORE_GLOBAL" or (opname == "STORE_DEREF" and name in code.co_freevars):
        return "it assigns to an outer variable"
    if opname == "LOAD_GLOBAL" and name in ("print", "time"):
        return "it prints or reads the clock"
    if opname in _LOADS and name in _SEEDING:
        return "it seeds a generator"
    if opname in _LOADS and name in _SETTINGS:
        return "it uses one of PyTorch's global settings"
    is_type_call = opname == "LOAD_GLOBAL" and name == "type" and second.argval != "self"
    if is_type_call or opname == "MATCH_CLASS":
        return "it asks for the type of a value"
    has_handler = opname == "PUSH_EXC_INFO" and second.opname != "WITH_EXCEPT_START"
    if has_handler or (opname in _LOADS and name == "suppress"):
        return "it handles exceptions"
    return None


@functools.cache
def obstacle_in(code: CodeType) -> str | None:
    """Why a graph would not do what the code does, if the code alone shows it."""
    pairs = (pair for part in _with_inner(code) for pair in pairwise(dis.get_instructions(part)))
    return next(filter(None, (_obstacle_at(code, *pair) for pair in pairs)), None)
