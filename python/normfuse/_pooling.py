"""The pooling steps, over the last one, two or three axes.

A step's numbers are its dimensions, then three for each option that has one for each axis, and then
the other options, in the order of nf_pool_options.
"""

from collections.abc import Sequence
from operator import index

from normfuse._errors import InvalidArgumentError
from normfuse._steps import Pair, Step, per_axis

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


def _three(name: str, value: Pair, least: int, dimensions: int) -> tuple[int, ...]:
    return (*per_axis(name, value, least, dimensions), 0, 0)[:3]


def sliding_pool(
    name: str,
    dimensions: int,
    kernel_size: Pair,
    stride: Pair | None,
    padding: Pair,
    dilation: Pair,
    ceil_mode: bool,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Step:
    """The step "max_pool" or "avg_pool"."""
    if divisor_override == 0:
        raise InvalidArgumentError(f"{name}: divisor_override is 0; it must be another, or None")
    if stride is None or (isinstance(stride, Sequence) and not stride):
        stride = kernel_size
    numbers = (
        *_three(f"{name}: kernel_size", kernel_size, 1, dimensions),
        *_three(f"{name}: stride", stride, 1, dimensions),
        *_three(f"{name}: padding", padding, 0, dimensions),
        *_three(f"{name}: dilation", dilation, 1, dimensions),
        *(bool(ceil_mode), not count_include_pad, index(divisor_override or 0)),
    )
    return Step(name, (), (dimensions, *numbers))


def adaptive_pool(name: str, dimensions: int, output_size: Pair) -> Step:
    """The step "adaptive_max_pool" or "adaptive_avg_pool"."""
    return Step(name, (), (dimensions, *_three(f"{name}: output_size", output_size, 0, dimensions)))


def max_pool1d(
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> Step:
    """The maximum of each window over the last axis."""
    return sliding_pool("max_pool", 1, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool2d(
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> Step:
    """The maximum of each window over the last two axes."""
    return sliding_pool("max_pool", 2, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool3d(
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> Step:
    """The maximum of each window over the last three axes."""
    return sliding_pool("max_pool", 3, kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool1d(
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Step:
    """The mean of each window over the last axis."""
    options = (ceil_mode, count_include_pad, divisor_override)
    return sliding_pool("avg_pool", 1, kernel_size, stride, padding, 1, *options)


def avg_pool2d(
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Step:
    """The mean of each window over the last two axes."""
    options = (ceil_mode, count_include_pad, divisor_override)
    return sliding_pool("avg_pool", 2, kernel_size, stride, padding, 1, *options)


def avg_pool3d(
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Step:
    """The mean of each window over the last three axes."""
    options = (ceil_mode, count_include_pad, divisor_override)
    return sliding_pool("avg_pool", 3, kernel_size, stride, padding, 1, *options)


def adaptive_max_pool1d(output_size: Pair) -> Step:
    """The maximum of each of so many windows over the last axis."""
    return adaptive_pool("adaptive_max_pool", 1, output_size)


def adaptive_max_pool2d(output_size: Pair) -> Step:
    """The maximum of each of so many windows over the last two axes."""
    return adaptive_pool("adaptive_max_pool", 2, output_size)


def adaptive_max_pool3d(output_size: Pair) -> Step:
    """The maximum of each of so many windows over the last three axes."""
    return adaptive_pool("adaptive_max_pool", 3, output_size)


def adaptive_avg_pool1d(output_size: Pair) -> Step:
    """The mean of each of so many windows over the last axis."""
    return adaptive_pool("adaptive_avg_pool", 1, output_size)


def adaptive_avg_pool2d(output_size: Pair) -> Step:
    """The mean of each of so many windows over the last two axes."""
    return adaptive_pool("adaptive_avg_pool", 2, output_size)


def adaptive_avg_pool3d(output_size: Pair) -> Step:
    """The mean of each of so many windows over the last three axes."""
    return adaptive_pool("adaptive_avg_pool", 3, output_size)
