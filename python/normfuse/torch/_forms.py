"""An operation's steps, given its arguments as values, and what those arguments must be."""

from collections.abc import Collection
from typing import Any

import torch

import normfuse as nf
from normfuse import UnsupportedError
from normfuse.torch._lowering import (
    BINARY,
    LOWERINGS,
    ROTATIONS,
    SELECTIONS,
    NoSingleChain,
)
from normfuse.torch._operations import Operation
from normfuse.torch._schedule import Form, Value
from normfuse.torch._tensors import DTYPES, PLAIN_TYPES

# What gives t - v and t / v from v. The second is how PyTorch divides a number by a tensor.
_SWAPPED = {"sub": ([nf.neg()], "add"), "div": ([nf.reciprocal()], "mul")}

# The arguments that are not floating, with the dtype that PyTorch wants of each.
OTHER_DTYPES = {
    "mask": torch.bool,
    "condition": torch.bool,
    "target": torch.int64,
    "seed": torch.int64,
}

# Every device takes a rotation up to this width, in both directions.
_MAX_ROTATED = 1024


def is_usable(tensor: torch.Tensor, dtypes: Collection[torch.dtype] = DTYPES) -> bool:
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.dtype in dtypes
        and tensor.layout == torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not tensor.is_neg()
    )


def values_in(arguments: dict[str, Any]) -> list[Value]:
    return [value for value in arguments.values() if type(value) is Value]


def check_tensors(arguments: dict[str, Any]) -> None:
    for key, value in arguments.items():
        if key == "target" and type(value) is Value and value.dtype in DTYPES:
            continue  # probabilities, of which the lowering speaks
        if isinstance(value, torch.Tensor) and value.is_neg():
            raise UnsupportedError("a tensor is lazily negated")
        dtypes = [OTHER_DTYPES[key]] if key in OTHER_DTYPES else DTYPES
        if isinstance(value, torch.Tensor) or (type(value) is Value and value.dtype not in dtypes):
            kind = type(value).__name__ if isinstance(value, torch.Tensor) else "Tensor"
            raise UnsupportedError(
                f"normfuse can't take a {value.dtype} {kind} on {value.device.type}"
            )
    if len({value.device for value in values_in(arguments)}) > 1:
        raise UnsupportedError("its tensors are on different devices")


def _selection(arguments: dict[str, Any]) -> Form:
    """A masked_fill is a where with its value first."""
    if "mask" in arguments:
        condition, chosen, other = arguments["mask"], arguments["value"], arguments["input"]
        if type(other) is not Value or (type(chosen) is Value and chosen.shape):
            raise UnsupportedError("it must fill a tensor with one value")
    else:
        condition, chosen, other = (arguments[key] for key in ("condition", "input", "other"))
    if type(chosen) is Value:
        return Form(chosen, LOWERINGS["where"](chosen, condition, other))
    if type(other) is not Value:
        raise NoSingleChain("it chooses between two numbers")
    return Form(other, LOWERINGS["masked_fill"](other, condition, chosen))


def lower(operation: Operation, arguments: dict[str, Any]) -> list[Form]:
    name, value, other = operation.name, arguments["input"], arguments.get("other")
    if name in SELECTIONS:
        return [_selection(arguments)]
    if name in ROTATIONS and value.shape[-1] > _MAX_ROTATED:
        raise UnsupportedError(f"it rotates more than {_MAX_ROTATED} values")
    forms = []
    if type(value) is Value:
        if operation.module and operation.module.check(value.shape):
            raise NoSingleChain("its input has no batch axis")
        forms.append(Form(value, LOWERINGS[name](**arguments)))
    if name in BINARY and type(other) is Value and not (name == "div" and forms):
        first, then = _SWAPPED.get(name, ([], name))
        forms.append(Form(other, [*first, *LOWERINGS[then](other, value)]))
    if not forms:
        raise UnsupportedError(f"its input is a {type(value).__name__}")
    return forms
