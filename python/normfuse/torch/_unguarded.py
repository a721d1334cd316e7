"""What Dynamo takes for a constant without a guard. Where a forward's code names it, we add one."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import torch.distributed as dist
from torch import Tensor

from normfuse.torch import _private

Reading: TypeAlias = Callable[[Any], object]


def _is_leaf(tensor: Tensor) -> bool:
    return tensor.is_leaf


def _count_attributes(owner: object) -> int:
    return len(vars(owner))


def _environment(_: None) -> object:
    """Its table, which is far quicker to copy than `os.environ`."""
    return vars(os.environ)["_data"].copy()


def _process_group(_: None) -> int:
    return id(dist.is_available() and dist.group.WORLD)


_OF_TENSORS: dict[str, Reading] = {
    "is_leaf": _is_leaf,
    "grad_fn": _is_leaf,
    "_base": _private.is_view,
}
_OF_OBJECTS: dict[str, Reading] = dict.fromkeys(("__dict__", "vars"), _count_attributes)
_OF_PROCESS: dict[str, Reading] = {"getenv": _environment, "is_initialized": _process_group}

_NO_INSTANCES = (type, ModuleType, FunctionType, MethodType, dict)


def names_in(codes: Iterable[CodeType]) -> set[str]:
    """But for the standard library's: `inspect` reads the `__dict__` only of functions."""
    library = Path(os.__file__).parent
    own = (code for code in codes if Path(code.co_filename).parent != library)
    return {name for code in own for name in code.co_names}


def _named(table: dict[str, Reading], names: Collection[str]) -> Iterator[Reading]:
    return (reading for name, reading in table.items() if name in names)


def readings_of(value: object, names: Collection[str]) -> Iterator[Reading]:
    """Those that must stay the same, of an object that a forward with these names has met."""
    if isinstance(value, Tensor):
        return _named(_OF_TENSORS, names)
    has_attributes = type(value).__dictoffset__ != 0 and not isinstance(value, _NO_INSTANCES)
    return _named(_OF_OBJECTS if has_attributes else {}, names)


def readings_of_process(names: Collection[str]) -> Iterator[tuple[object, Reading]]:
    """Each with what it is given. To replace a method of tensors adds an attribute to the class."""
    yield vars(Tensor), len
    yield from ((None, reading) for reading in _named(_OF_PROCESS, names))
