"""The steps that select: masks, dropout and the positions of extremes; and quantization."""

import math
from operator import index

from normfuse._arrays import QUANTIZED_DTYPES, Array, DType, dtype_code
from normfuse._errors import InvalidArgumentError
from normfuse._steps import Step, is_number

__all__ = [
    "argmax",
    "argmin",
    "causal_mask",
    "dropout",
    "masked_fill",
    "max",
    "min",
    "quantize",
    "quantize_dynamic",
    "where",
]


def _count_or_zero(name: str, count: int | None) -> int:
    if count is not None and index(count) < 1:
        raise InvalidArgumentError(f"{name} is {count}; it must be positive, or None")
    return index(count or 0)


def _extreme(name: str, dim: int, keepdim: bool, *indices: Array) -> Step:
    return Step(name, indices, (index(dim), keepdim), dim)


def masked_fill(mask: Array, value: float) -> Step:
    """`value` where the boolean mask is true, else v."""
    return Step("masked_fill", (mask,), (value,))


def where(condition: Array, other: Array | float) -> Step:
    """v where the boolean condition is true, else `other`."""
    if other is None:
        raise TypeError("where needs an array or a number, not None")
    if is_number(other):
        return Step("where", (condition, None), (float(other),))
    return Step("where", (condition, other))


def causal_mask(offset: int = 0, window: int | None = None, value: float = -math.inf) -> Step:
    """On (..., queries, keys): query i sees the keys up to i + offset, or the last `window` of
    those. All others become `value`."""
    numbers = (index(offset), _count_or_zero("causal_mask: window", window), value)
    return Step("causal_mask", (), numbers)


def dropout(p: float, seed: Array) -> Step:
    """Zeroes a share p of the values, and scales the others by 1 / (1 - p). The seed, an array of
    one int64, and a value's row-major position decide."""
    return Step("dropout", (seed,), (p,))


def argmax(dim: int, keepdim: bool = False) -> Step:
    """The position of the first maximum along `dim`. As the last step, it gives int64."""
    return _extreme("argmax", dim, keepdim)


def argmin(dim: int, keepdim: bool = False) -> Step:
    """The position of the first minimum along `dim`. As the last step, it gives int64."""
    return _extreme("argmin", dim, keepdim)


def max(dim: int, keepdim: bool = False, indices: Array = None) -> Step:
    """The value at `argmax`, which alone gets the gradient. Its position goes to `indices`."""
    return _extreme("max", dim, keepdim, indices)


def min(dim: int, keepdim: bool = False, indices: Array = None) -> Step:
    """The value at `argmin`, which alone gets the gradient. Its position goes to `indices`."""
    return _extreme("min", dim, keepdim, indices)


def quantize(dtype: DType, scale: Array) -> Step:
    """v / scale in int8, float8_e4m3fn or float8_e5m2, saturated, as the last step."""
    return Step("quantize", (scale,), (dtype_code(dtype, QUANTIZED_DTYPES),))


def quantize_dynamic(
    dtype: DType, scales: Array, group_size: int | None = None, floor: float = 1e-12
) -> Step:
    """`quantize` by max(amax(abs(v)) / qmax, floor) of each row, or of each group along it. That is
    written to `scales`, whose shape is the value's with the count of groups last."""
    group = _count_or_zero("quantize_dynamic: group_size", group_size)
    return Step("quantize_dynamic", (scales,), (dtype_code(dtype, QUANTIZED_DTYPES), group, floor))
