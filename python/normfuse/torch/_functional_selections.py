"""The masks, dropout, extremes, rotation, losses and quantization of `functional`."""

import math
from typing import Any

import torch
from torch import Tensor

from normfuse.torch._functions import apply, apply_any

__all__ = [
    "argmax",
    "argmin",
    "causal_mask",
    "cross_entropy",
    "dropout",
    "linear_cross_entropy",
    "masked_fill",
    "max",
    "min",
    "quantize",
    "rope",
    "where",
]


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """As torch.nn.functional.dropout. The mask follows torch.manual_seed, but is not PyTorch's."""
    return apply("dropout", input, input if inplace else None, p=p, training=training)


def masked_fill(input: Tensor, mask: Tensor, value: float | Tensor) -> Tensor:
    """As torch.masked_fill."""
    return apply("masked_fill", input, mask=mask, value=value)


def where(
    condition: Tensor, input: Tensor | float, other: Tensor | float, *, out: Tensor | None = None
) -> Tensor:
    """As torch.where."""
    if isinstance(input, Tensor):
        return apply("where", input, out, condition=condition, other=other)
    if not isinstance(other, Tensor):
        other = torch.full(
            (), other, dtype=torch.result_type(input, other), device=condition.device
        )
    if out is None and other.is_floating_point() and other.device == condition.device:
        return apply("masked_fill", other, mask=condition, value=input)
    chosen = torch.full((), input, dtype=torch.result_type(input, other), device=condition.device)
    return apply("where", chosen, out, condition=condition, other=other)


def causal_mask(
    input: Tensor, offset: int = 0, window: int | None = None, value: float = -math.inf
) -> Tensor:
    """On (..., queries, keys): query i sees the keys up to i + offset, or the last `window` of
    those. All others become `value`."""
    return apply("causal_mask", input, offset=offset, window=window, value=value)


def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """As torch.argmax."""
    return apply("argmax", input, dim=dim, keepdim=keepdim)


def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """As torch.argmin."""
    return apply("argmin", input, dim=dim, keepdim=keepdim)


def _extreme(name: str, input: Tensor, dim: Any, keepdim: bool, other: Any, out: Any) -> Any:
    if isinstance(dim, Tensor) or other is not None:
        return apply(name + "imum", input, out, other=dim if other is None else other)
    if dim is None:
        return apply(name + "_of_all", input, out, keepdim=keepdim)
    pair = apply_any(name, input, dim=dim, keepdim=keepdim)
    if out is not None:
        pair = [out[i].resize_(pair[i].shape).copy_(pair[i]) for i in range(2)]
    return (torch.return_types.max if name == "max" else torch.return_types.min)(tuple(pair))


def max(
    input: Tensor,
    dim: int | Tensor | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
    out: Any = None,
) -> Any:
    """As torch.max: of all values, of two tensors, or along `dim` with the indices."""
    return _extreme("max", input, dim, keepdim, other, out)


def min(
    input: Tensor,
    dim: int | Tensor | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
    out: Any = None,
) -> Any:
    """As torch.min: of all values, of two tensors, or along `dim` with the indices."""
    return _extreme("min", input, dim, keepdim, other, out)


def rope(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, interleaved: bool = False
) -> Tensor:
    """Each pair (a, b) along the last axis becomes (a * cos - b * sin, b * cos + a * sin).

    The pairs are the halves of the rotated width, or neighbours. The tables' last axis is half of
    that width, and values past it stay. The tables broadcast to x; or they are (rows, half), and
    `positions`, which broadcasts to x without its last axis, chooses the rows.
    """
    return apply("rope", x, cos=cos, sin=sin, positions=positions, interleaved=interleaved)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """As torch.nn.functional.cross_entropy."""
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    options = {
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
    }
    return apply("cross_entropy", input, target=target, weight=weight, **options)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    chunk_size: int | None = None,
) -> Tensor:
    """cross_entropy(linear(input, linear_weight, linear_bias).float(), target), which holds the
    logits of only `chunk_size` tokens at a time. input is (..., width), and target (...).

    Of PyTorch's `options`, which say how it computes the same, only batch_chunk_size is read.
    """
    if chunk_size is None and options is not None:
        chunk_size = options.batch_chunk_size
    return apply(
        "linear_cross_entropy",
        input,
        linear_weight=linear_weight,
        target=target,
        linear_bias=linear_bias,
        weight=weight,
        reduction=reduction,
        ignore_index=-100 if ignore_index is None else ignore_index,
        label_smoothing=label_smoothing,
        chunk_size=chunk_size,
    )


def quantize(
    input: Tensor,
    dtype: torch.dtype,
    scale: Tensor | None = None,
    *,
    group_size: int | None = None,
    floor: float = 1e-12,
) -> tuple[Tensor, Tensor]:
    """input / scale in int8, float8_e4m3fn or float8_e5m2, saturated; and the scale.

    Without one, each row or each group along it gets max(amax(abs(v)) / qmax, floor), in f32 and
    with the count of groups as the last axis. Both are laid out as torch._scaled_mm wants them.
    """
    pair = apply_any(
        "quantize", input, dtype=dtype, scale=scale, group_size=group_size, floor=floor
    )
    return pair[0], pair[1]
