"""The dtype and memory layout of a result, found by letting PyTorch compute a tiny one.

They depend on promotion, autocast, the device and PyTorch's version, so no table would stay right.
"""

from collections.abc import Sequence
from typing import Any

import torch

from normfuse._arrays import dense_strides
from normfuse.torch._lowering import POOLS
from normfuse.torch._reference import counterpart
from normfuse.torch._tensors import autocast_state

# Sizes are cut to this, which keeps what broadcasts, what can be halved, and the order of axes.
_TINY = 2

_autocast_results: dict[object, torch.dtype] = {}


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


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return _same_strides(shape, strides, dense_strides(shape, strides))


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return (
        len(shape) in (4, 5)
        and is_in_order(shape, strides, channels_last=True)
        and not is_in_order(shape, strides)
    )


def innermost_axis(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    walked = (axis for axis, size in enumerate(shape) if size > 1 and strides[axis])
    return min(walked, key=strides.__getitem__, default=None)


def order_of(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """An axis of size 1 stays inside one with the same stride: PyTorch guesses formats by it."""
    return [2 * stride + (size > 1) for size, stride in zip(shape, strides, strict=True)]


def tiny(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    sizes = shrink(shape)
    dense = dense_strides(sizes, order_of(shape, strides))
    # A gap after the innermost axis, or none, decides whether PyTorch calls it contiguous.
    gaps = 1 if is_dense(shape, strides) else 2
    steps = [0 if old == 0 else new * gaps for old, new in zip(strides, dense, strict=True)]
    fill = int(dtype.is_floating_point)  # a label must be in range
    memory = torch.full((gaps * _TINY ** len(sizes),), fill, dtype=dtype, device=device)
    return memory.as_strided(sizes, steps)


def strides_like(shape: Sequence[int], strides: Sequence[int]) -> Sequence[int]:
    """As `torch.empty_like` chooses them. An axis that is broadcast stays in its place."""
    if is_dense(shape, strides):
        return strides
    sample = torch.empty_like(tiny(shape, strides, torch.float32, torch.device("cpu")))
    return dense_strides(shape, order_of(sample.shape, sample.stride()))


def call_tiny(name: str, arguments: dict[str, Any]) -> torch.Tensor:
    """Calls PyTorch's `name` on tiny tensors, with the arguments that give sizes cut to match."""
    fitted = dict(arguments)
    if "normalized_shape" in fitted:
        fitted["normalized_shape"] = shrink(fitted["normalized_shape"])
    elif name == "group_norm":
        fitted["num_groups"] = 1
    elif name == "rope":
        fitted |= {key: fitted[key][..., :1] for key in ("cos", "sin")}
    elif name in POOLS:
        return counterpart(name)(fitted["input"], _TINY if "output_size" in fitted else 1)
    return counterpart(name)(**fitted)


def autocast_result(name: str, arguments: dict[str, Any]) -> torch.dtype:
    """The dtype that PyTorch's `name` gives. It is kept, because asking launches kernels."""
    tensors = {key: value for key, value in arguments.items() if isinstance(value, torch.Tensor)}
    kinds = ((key, t.dtype, t.device, t.dim()) for key, t in tensors.items())
    call = (name, autocast_state(), *kinds)
    if call not in _autocast_results:
        # The true sizes may be symbols, which a look would tie to their present values.
        small: dict[str, Any] = {
            key: torch.ones([_TINY] * t.dim(), dtype=t.dtype, device=t.device)
            for key, t in tensors.items()
        }
        if "normalized_shape" in arguments:
            small["normalized_shape"] = [_TINY] * len(arguments["normalized_shape"])
        _autocast_results[call] = call_tiny(name, arguments | small).dtype
    return _autocast_results[call]
