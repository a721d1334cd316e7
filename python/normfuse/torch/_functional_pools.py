"""The pooling functions of `functional`. None of them takes return_indices=True."""

from collections.abc import Sequence

from torch import Tensor

from normfuse._steps import Pair
from normfuse.torch._functions import apply

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
]

_Sizes = int | Sequence[int | None]
_MAX = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
_AVG = ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override")


def _stride(stride: Pair | None) -> Pair:
    return () if stride is None else stride


def _pool(name: str, input: Tensor, keys: tuple[str, ...], *values: object) -> Tensor:
    return apply(name, input, **{keys[i]: value for i, value in enumerate(values)})


def max_pool1d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """As torch.nn.functional.max_pool1d."""
    options = (kernel_size, _stride(stride), padding, dilation, ceil_mode, return_indices)
    return _pool("max_pool1d", input, _MAX, *options)


def max_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """As torch.nn.functional.max_pool2d."""
    options = (kernel_size, _stride(stride), padding, dilation, ceil_mode, return_indices)
    return _pool("max_pool2d", input, _MAX, *options)


def max_pool3d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """As torch.nn.functional.max_pool3d."""
    options = (kernel_size, _stride(stride), padding, dilation, ceil_mode, return_indices)
    return _pool("max_pool3d", input, _MAX, *options)


def avg_pool1d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """As torch.nn.functional.avg_pool1d."""
    options = (kernel_size, _stride(stride), padding, ceil_mode, count_include_pad)
    return _pool("avg_pool1d", input, _AVG, *options)


def avg_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """As torch.nn.functional.avg_pool2d."""
    options = (
        kernel_size,
        _stride(stride),
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
    )
    return _pool("avg_pool2d", input, _AVG, *options)


def avg_pool3d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """As torch.nn.functional.avg_pool3d."""
    options = (
        kernel_size,
        _stride(stride),
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
    )
    return _pool("avg_pool3d", input, _AVG, *options)


def adaptive_max_pool1d(input: Tensor, output_size: _Sizes, return_indices: bool = False) -> Tensor:
    """As torch.nn.functional.adaptive_max_pool1d."""
    return apply(
        "adaptive_max_pool1d", input, output_size=output_size, return_indices=return_indices
    )


def adaptive_max_pool2d(input: Tensor, output_size: _Sizes, return_indices: bool = False) -> Tensor:
    """As torch.nn.functional.adaptive_max_pool2d."""
    return apply(
        "adaptive_max_pool2d", input, output_size=output_size, return_indices=return_indices
    )


def adaptive_max_pool3d(input: Tensor, output_size: _Sizes, return_indices: bool = False) -> Tensor:
    """As torch.nn.functional.adaptive_max_pool3d."""
    return apply(
        "adaptive_max_pool3d", input, output_size=output_size, return_indices=return_indices
    )


def adaptive_avg_pool1d(input: Tensor, output_size: _Sizes) -> Tensor:
    """As torch.nn.functional.adaptive_avg_pool1d."""
    return apply("adaptive_avg_pool1d", input, output_size=output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: _Sizes) -> Tensor:
    """As torch.nn.functional.adaptive_avg_pool2d."""
    return apply("adaptive_avg_pool2d", input, output_size=output_size)


def adaptive_avg_pool3d(input: Tensor, output_size: _Sizes) -> Tensor:
    """As torch.nn.functional.adaptive_avg_pool3d."""
    return apply("adaptive_avg_pool3d", input, output_size=output_size)
