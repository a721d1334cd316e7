"""Functions of torch.nn.functional and torch, with their signatures, on normfuse's kernels.

Autograd follows them, and compilers and tracers see the operator normfuse::chain. What the kernels
can't do, such as float64, is an UnsupportedError.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from normfuse._steps import Dim, Pair
from normfuse.torch import _functional_pools, _functional_selections
from normfuse.torch._functional_pools import *  # noqa: F403
from normfuse.torch._functional_selections import *  # noqa: F403
from normfuse.torch._functions import apply as _apply

__all__ = [
    "amax",
    "amin",
    "batch_norm",
    "conv_transpose2d",
    "elu",
    "gelu",
    "glu",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "instance_norm",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "logsumexp",
    "mean",
    "mish",
    "normalize",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "safe_softmax",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softsign",
    "sum",
    "tanh",
]
__all__ += _functional_pools.__all__
__all__ += _functional_selections.__all__


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As torch.nn.functional.layer_norm."""
    return _apply(
        "layer_norm", input, normalized_shape=normalized_shape, weight=weight, bias=bias, eps=eps
    )


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """As torch.nn.functional.rms_norm."""
    return _apply("rms_norm", input, normalized_shape=normalized_shape, weight=weight, eps=eps)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As torch.nn.functional.group_norm."""
    return _apply("group_norm", input, num_groups=num_groups, weight=weight, bias=bias, eps=eps)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As torch.nn.functional.instance_norm."""
    return _apply(
        "instance_norm",
        input,
        running_mean=running_mean,
        running_var=running_var,
        weight=weight,
        bias=bias,
        use_input_stats=use_input_stats,
        momentum=momentum,
        eps=eps,
    )


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As torch.nn.functional.batch_norm."""
    return _apply(
        "batch_norm",
        input,
        running_mean=running_mean,
        running_var=running_var,
        weight=weight,
        bias=bias,
        training=training,
        momentum=momentum,
        eps=eps,
    )


def normalize(
    input: Tensor, p: float = 2.0, dim: Dim = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    """As torch.nn.functional.normalize."""
    return _apply("normalize", input, out, p=p, dim=dim, eps=eps)


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """As torch.nn.functional.softmax."""
    return _apply("softmax", input, dim=dim, dtype=dtype)


def safe_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A softmax that gives zeros, and no gradient, where all values along `dim` are -inf."""
    return _apply("safe_softmax", input, dim=dim, dtype=dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """As torch.nn.functional.log_softmax."""
    return _apply("log_softmax", input, dim=dim, dtype=dtype)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """As torch.nn.functional.relu."""
    return _apply("relu", input, input if inplace else None)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """As torch.nn.functional.relu6."""
    return _apply("relu6", input, input if inplace else None)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """As torch.nn.functional.selu."""
    return _apply("selu", input, input if inplace else None)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """As torch.nn.functional.silu."""
    return _apply("silu", input, input if inplace else None)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """As torch.nn.functional.mish."""
    return _apply("mish", input, input if inplace else None)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """As torch.nn.functional.hardsigmoid."""
    return _apply("hardsigmoid", input, input if inplace else None)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """As torch.nn.functional.hardswish."""
    return _apply("hardswish", input, input if inplace else None)


def sigmoid(input: Tensor) -> Tensor:
    """As torch.nn.functional.sigmoid."""
    return _apply("sigmoid", input)


def tanh(input: Tensor) -> Tensor:
    """As torch.nn.functional.tanh."""
    return _apply("tanh", input)


def softsign(input: Tensor) -> Tensor:
    """As torch.nn.functional.softsign."""
    return _apply("softsign", input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """As torch.nn.functional.leaky_relu."""
    return _apply("leaky_relu", input, input if inplace else None, negative_slope=negative_slope)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """As torch.nn.functional.prelu."""
    return _apply("prelu", input, weight=weight)


def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """As torch.nn.functional.hardtanh."""
    return _apply("hardtanh", input, input if inplace else None, min_val=min_val, max_val=max_val)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """As torch.nn.functional.elu."""
    return _apply("elu", input, input if inplace else None, alpha=alpha)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """As torch.nn.functional.gelu."""
    return _apply("gelu", input, approximate=approximate)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """As torch.nn.functional.softplus."""
    return _apply("softplus", input, beta=beta, threshold=threshold)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """As torch.nn.functional.glu."""
    return _apply("glu", input, dim=dim)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch.nn.functional.linear."""
    return _apply("linear", input, weight=weight, bias=bias)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Tensor:
    """As torch.nn.functional.conv_transpose2d."""
    return _apply(
        "conv_transpose2d",
        input,
        weight=weight,
        bias=bias,
        stride=stride,
        padding=padding,
        output_padding=output_padding,
        groups=groups,
        dilation=dilation,
    )


def sum(
    input: Tensor,
    dim: Dim = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """As torch.sum."""
    return _apply("sum", input, out, dim=dim, keepdim=keepdim, dtype=dtype)


def mean(
    input: Tensor,
    dim: Dim = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """As torch.mean."""
    return _apply("mean", input, out, dim=dim, keepdim=keepdim, dtype=dtype)


def amax(
    input: Tensor, dim: Dim = (), keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """As torch.amax."""
    return _apply("amax", input, out, dim=dim, keepdim=keepdim)


def amin(
    input: Tensor, dim: Dim = (), keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """As torch.amin."""
    return _apply("amin", input, out, dim=dim, keepdim=keepdim)


def logsumexp(
    input: Tensor, dim: Dim, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """As torch.logsumexp."""
    return _apply("logsumexp", input, out, dim=dim, keepdim=keepdim)
