"""The operations of ours that PyTorch has no function for, in PyTorch's own operations.

A graph calls these where no chain takes them, and so do higher derivatives and exports to ONNX.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.torch._dropout import seeded_dropout
from normfuse.torch._private import is_intercepted, is_transformed


def _pairs_of(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    return (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])


def _joined(a: Tensor, b: Tensor, interleaved: bool) -> Tensor:
    return torch.stack((a, b), -1).flatten(-2) if interleaved else torch.cat((a, b), -1)


def rotate_half(input: Tensor, interleaved: bool = False) -> Tensor:
    a, b = _pairs_of(input, interleaved)
    return _joined(-b, a, interleaved)


def rope(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    if positions is not None:
        cos, sin = (_rows_at(table, positions) for table in (cos, sin))
    width = 2 * cos.shape[-1]
    a, b = _pairs_of(input[..., :width], interleaved)
    turned = _joined(a * cos - b * sin, b * cos + a * sin, interleaved)
    return turned if width == input.shape[-1] else torch.cat((turned, input[..., width:]), -1)


def _rows_at(table: Tensor, positions: Tensor) -> Tensor:
    """NaN for a position out of range, where indexing would wrap around or stop the device."""
    inside = positions.clamp(0, table.shape[0] - 1)
    rows = F.embedding(inside, table)
    return rows.masked_fill((inside != positions)[..., None], math.nan)


def full_table(table: Tensor, positions: Tensor | None, interleaved: bool) -> Tensor:
    """One of RoPE's tables, with a value for each member of a pair."""
    rows = table if positions is None else _rows_at(table, positions)
    return _joined(rows, rows, interleaved)


def causal_mask(
    input: Tensor, offset: int = 0, window: int | None = None, value: float = -math.inf
) -> Tensor:
    queries, keys = (torch.arange(size, device=input.device) for size in input.shape[-2:])
    age = queries[:, None] + offset - keys
    return input.masked_fill((age < 0) | (age >= window) if window else age < 0, value)


def safe_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    is_masked = (input == -math.inf).all(dim, keepdim=True)
    return F.softmax(input.masked_fill(is_masked, 0), dim, dtype=dtype).masked_fill(is_masked, 0)


def to_8_bits(input: Tensor, dtype: torch.dtype) -> Tensor:
    """Of values that are in the dtype's range."""
    return (input if dtype.is_floating_point else input.round()).to(dtype)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    chunk_size: int | None = None,
    **options: Any,
) -> Tensor:
    logits = F.linear(input, linear_weight, linear_bias).float()
    if options["weight"] is not None:
        options["weight"] = options["weight"].float()
    loss = F.cross_entropy(
        logits.reshape(-1, logits.shape[-1]), target.reshape(-1).long(), **options
    )
    return loss.view(target.shape) if options["reduction"] == "none" else loss


def where(input: Any, condition: Tensor, other: Any) -> Tensor:
    """With the input first, as every other function has it."""
    return torch.where(condition, input, other)


def identity(input: Tensor) -> Tensor:
    return input


def add_bias(input: Tensor, other: Tensor) -> Tensor:
    """To a convolution's result that nothing else uses: so in place, as PyTorch does."""
    if is_transformed() or is_intercepted():
        return input + other.to(input.dtype)
    return input.add_(other)


_ALL: list[Callable[..., Tensor]] = [
    add_bias,
    rotate_half,
    rope,
    causal_mask,
    safe_softmax,
    to_8_bits,
    where,
    seeded_dropout,
]
FUNCTIONS = {function.__name__: function for function in _ALL}
