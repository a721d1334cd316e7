"""The dtype and memory layout of a result, found by letting PyTorch compute a tiny one.

They depend on promotion, autocast, the device and PyTorch's version, so no table would stay right.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from normfuse._arrays import dense_strides

# Sizes are cut to this, which keeps what broadcasts, what can be halved, and the order of axes.
_TINY = 2


def shrink(shape: Sequence[int]) -> list[int]:
    return [min(size, _TINY) for size in shape]


def _same_strides(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


def strides_in_order(shape: Sequence[int], *, channels_last: bool = False) -> list[int]:
    order = list(range(len(shape), 0, -1))
    if channels_last:
        order[1] = 0
    return dense_strides(shape, order)


def is_in_order(
    shape: Sequence[int], strides: Sequence[int], *, channels_last: bool = False
) -> bool:
    return _same_strides(shape, strides, strides_in_order(shape, channels_last=channels_last))


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return (
        len(shape) in (4, 5)
        and is_in_order(shape, strides, channels_last=True)
        and not is_in_order(shape, strides)
    )


def tiny(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    sizes = shrink(shape)
    dense = dense_strides(sizes, strides)
    # A gap after the innermost axis, or none, decides whether PyTorch calls it contiguous.
    gaps = 1 if _same_strides(shape, strides, dense_strides(shape, strides)) else 2
    steps = [0 if old == 0 else new * gaps for old, new in zip(strides, dense, strict=True)]
    memory = torch.ones(gaps * _TINY ** len(sizes), dtype=dtype, device=device)
    return memory.as_strided(sizes, steps)


def call_tiny(name: str, arguments: dict[str, Any]) -> torch.Tensor:
    """Calls PyTorch's `name` on tiny tensors, with the arguments that give sizes cut to match."""
    fitted = dict(arguments)
    if "normalized_shape" in fitted:
        fitted["normalized_shape"] = shrink(fitted["normalized_shape"])
    elif name == "group_norm":
        fitted["num_groups"] = 1
    result: torch.Tensor = (getattr(F, name, None) or getattr(torch, name))(**fitted)
    return result
