"""Pooling in one, two and three dimensions."""

from collections.abc import Sequence
from typing import Any

import normfuse as nf
from normfuse import InvalidArgumentError, Step, UnsupportedError
from normfuse._pooling import adaptive_pool, sliding_pool
from normfuse._steps import Pair, per_axis
from normfuse.torch._lowering.registry import LOWERINGS, Lowering, Tensor


def _check(name: str, dimensions: int, input: Tensor, return_indices: bool = False) -> None:
    """PyTorch's rules, which are stricter than the library's."""
    name, shape = f"{name}{dimensions}d", input.shape
    if return_indices:
        raise UnsupportedError(f"{name}: normfuse has no return_indices")
    if len(shape) - dimensions not in (1, 2):
        raise InvalidArgumentError(
            f"{name}: input is {list(shape)}; it needs rank {dimensions + 1} or {dimensions + 2}"
        )
    if 0 in shape[-dimensions - (not name.startswith("adaptive_avg")) :]:
        raise InvalidArgumentError(f"{name}: input is {list(shape)}; only its batch may be empty")


def _max_pool(name: str, dimensions: int) -> Lowering:
    def lower(
        input: Tensor,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Pair = 0,
        dilation: Pair = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> list[Step]:
        _check(name, dimensions, input, return_indices)
        return [sliding_pool(name, dimensions, kernel_size, stride, padding, dilation, ceil_mode)]

    return lower


def _avg_pool(name: str, dimensions: int) -> Lowering:
    def lower(
        input: Tensor,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Pair = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> list[Step]:
        _check(name, dimensions, input)
        kernel = per_axis(f"{name}: kernel_size", kernel_size, 1, dimensions)
        if dimensions == 3 and any(k > n for k, n in zip(kernel, input.shape[-3:], strict=True)):
            raise InvalidArgumentError(
                f"avg_pool3d: input is {list(input.shape)}; it must hold the kernel, {list(kernel)}"
            )
        options = (ceil_mode, count_include_pad, divisor_override)
        return [sliding_pool(name, dimensions, kernel, stride, padding, 1, *options)]

    return lower


def _adaptive_pool(name: str, dimensions: int) -> Lowering:
    def lower(input: Tensor, output_size: Any, return_indices: bool = False) -> list[Step]:
        _check(name, dimensions, input, return_indices)
        sizes = output_size if isinstance(output_size, Sequence) else [output_size] * dimensions
        if len(sizes) != dimensions:
            raise InvalidArgumentError(
                f"{name}{dimensions}d: output_size is {output_size}; it needs {dimensions} sizes"
            )
        pairs = zip(sizes, input.shape[-dimensions:], strict=True)
        sizes = [length if size is None else size for size, length in pairs]
        if name == "adaptive_avg_pool" and all(size == 1 for size in sizes):
            return [nf.mean(range(-dimensions, 0), keepdim=True)]
        return [adaptive_pool(name, dimensions, sizes)]

    return lower


_KINDS = {
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "adaptive_max_pool": _adaptive_pool,
    "adaptive_avg_pool": _adaptive_pool,
}
POOLS = {f"{name}{d}d": make(name, d) for name, make in _KINDS.items() for d in (1, 2, 3)}
LOWERINGS.update(POOLS)
