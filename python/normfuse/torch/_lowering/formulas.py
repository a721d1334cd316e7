"""Norms, reductions, arithmetic, activations and products."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import nn

import normfuse as nf
from normfuse import InvalidArgumentError, Step, UnsupportedError, _steps
from normfuse._steps import Dim, Pair
from normfuse.torch._lowering.registry import (
    LOWERINGS,
    AxisError,
    Lowering,
    NoSingleChain,
    Tensor,
    axes_of,
    count_along,
    lowering,
)
from normfuse.torch._private import allows_tf32

NORMS = ("layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm")
PRODUCTS = ("linear", "conv_transpose2d")
BINARY = ("add", "sub", "mul", "div", "minimum", "maximum")
FUNCTIONS = (
    *("neg", "abs", "square", "sqrt", "rsqrt", "reciprocal"),
    *("log", "log1p", "erf", "sin", "cos"),
)

# A step that takes no arguments is PyTorch's function of the same name.
_WITHOUT_ARGUMENTS = [
    name
    for name in _steps.__all__
    if (hasattr(torch, name) or hasattr(nn.functional, name))
    and not inspect.signature(getattr(nf, name)).parameters
]


def _last_axes(input: Tensor, normalized_shape: Sequence[int]) -> Dim:
    if isinstance(normalized_shape, int):
        raise TypeError(f"normalized_shape is {normalized_shape}; it must be a sequence of sizes")
    count = len(normalized_shape)
    if count == 0 or input.shape[-count:] != tuple(normalized_shape):
        raise InvalidArgumentError(
            f"normalized_shape is {list(normalized_shape)}; "
            f"it must be the last sizes of the input's shape, {list(input.shape)}"
        )
    return -1 if count == 1 else range(-count, 0)


def _cast_first(dtype: torch.dtype | None) -> list[Step]:
    return [] if dtype in (None, torch.float32) else [nf.round_to(dtype)]


@lowering
def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor = None,
    bias: Tensor = None,
    eps: float = 1e-5,
) -> list[Step]:
    return [nf.layer_norm(weight, bias, eps, dim=_last_axes(input, normalized_shape))]


@lowering
def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor = None, eps: float | None = None
) -> list[Step]:
    return [nf.rms_norm(weight, eps, dim=_last_axes(input, normalized_shape))]


@lowering
def _group_norm(
    input: Tensor, num_groups: int, weight: Tensor = None, bias: Tensor = None, eps: float = 1e-5
) -> list[Step]:
    if 0 in input.shape[1:]:
        raise InvalidArgumentError(
            f"group_norm: input is {list(input.shape)}; a group has no values"
        )
    return [nf.group_norm(num_groups, weight, bias, eps)]


@lowering
def _instance_norm(
    input: Tensor,
    running_mean: Tensor = None,
    running_var: Tensor = None,
    weight: Tensor = None,
    bias: Tensor = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> list[Step]:
    if not use_input_stats:
        return [nf.batch_norm(running_mean, running_var, weight, bias, eps=eps)]
    if running_mean is not None or running_var is not None:
        raise NoSingleChain("it updates running statistics")
    return [nf.instance_norm(weight, bias, eps)]


@lowering
def _batch_norm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor = None,
    bias: Tensor = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> list[Step]:
    if len(input.shape) == 1 and input.shape[0] == 0:  # PyTorch looks for no channels in it
        return [nf.mul(1.0)]
    return [nf.batch_norm(running_mean, running_var, weight, bias, training, momentum, eps)]


@lowering
def _normalize(input: Tensor, p: float = 2.0, dim: Dim = 1, eps: float = 1e-12) -> list[Step]:
    if p not in (1, 2):
        raise NoSingleChain(f"normfuse has no norm for p = {p}")
    return [nf.normalize(p, axes_of(input, dim), eps)]


def _softmax(step: Callable[[Dim], Step]) -> Lowering:
    def lower(
        input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None
    ) -> list[Step]:
        if dim is None:  # PyTorch's deprecated guess
            dim = 0 if len(input.shape) in (0, 1, 3) else 1
        return [*_cast_first(dtype), step(axes_of(input, dim))]

    return lower


def _reduction(step: Callable[[Dim, bool], Step]) -> Lowering:
    def lower(
        input: Tensor, dim: Dim = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
    ) -> list[Step]:
        axes = axes_of(input, dim)
        steps = [*_cast_first(dtype), step(axes, keepdim)]
        if step in (nf.amax, nf.amin) and 0 in input.shape and count_along(input, axes) == 0:
            raise AxisError(f"{step.__name__} needs a value in each reduced axis")
        return steps

    return lower


def _is_like(other: Any, input: Tensor) -> bool:
    """A chain's tensors are slots, and those of a direct call are tensors."""
    return (
        isinstance(other, torch.Tensor)
        if isinstance(input, torch.Tensor)
        else hasattr(other, "slot")
    )


def _binary(step: Callable[[Tensor], Step]) -> Lowering:
    def lower(
        input: Tensor, other: Tensor, *, alpha: float = 1, rounding_mode: str | None = None
    ) -> list[Step]:
        if alpha != 1 or rounding_mode is not None:
            raise UnsupportedError("it has an alpha or a rounding_mode")
        if not isinstance(other, Real) and not _is_like(other, input):
            raise UnsupportedError(f"an operand is a {type(other).__name__}")
        if step is nf.div and input.is_cuda and isinstance(other, Real) and other != 0:
            return [nf.mul(1 / other)]  # as PyTorch does there
        return [step(other)]

    return lower


def _plain(step: Callable[[], Step]) -> Lowering:
    def lower(input: Tensor, inplace: bool = False) -> list[Step]:
        return [step()]

    return lower


LOWERINGS |= {
    step.__name__: _softmax(step) for step in (nf.softmax, nf.safe_softmax, nf.log_softmax)
}
LOWERINGS |= {
    step.__name__: _reduction(step) for step in (nf.sum, nf.mean, nf.amax, nf.amin, nf.logsumexp)
}
LOWERINGS |= {name: _binary(getattr(nf, name)) for name in BINARY}
LOWERINGS |= {name: _plain(getattr(nf, name)) for name in _WITHOUT_ARGUMENTS}


@lowering
def _pow(input: Tensor, exponent: float) -> list[Step]:
    if not isinstance(exponent, Real) or not math.isfinite(exponent):
        raise UnsupportedError("its exponent is no finite number")
    return [nf.pow(exponent)]


def _spread(step: Callable[..., Step]) -> Lowering:
    def lower(
        input: Tensor,
        dim: Dim = None,
        unbiased: bool = True,
        keepdim: bool = False,
        correction: float | None = None,
    ) -> list[Step]:
        axes, correction = axes_of(input, dim), unbiased if correction is None else correction
        if count_along(input, axes) <= max(correction, 0) or 0 in input.shape:
            raise UnsupportedError("it has no degrees of freedom, of which PyTorch warns")
        return [step(axes, keepdim, correction=correction)]

    return lower


LOWERINGS |= {step.__name__: _spread(step) for step in (nf.var, nf.std)}


@lowering
def _vector_norm(
    input: Tensor, ord: float = 2, dim: Dim = None, keepdim: bool = False
) -> list[Step]:
    if not isinstance(ord, Real) or ord == 0 or 0 in input.shape:
        raise UnsupportedError(f"normfuse has no norm of order {ord!r} for this input")
    return [nf.vector_norm(ord, axes_of(input, dim), keepdim)]


def _is_at_most_a_matrix(dim: Dim) -> bool:
    return not isinstance(dim, Sequence) or len(dim) in (1, 2)


@lowering
def _norm(input: Tensor, p: Any = "fro", dim: Dim = None, keepdim: bool = False) -> list[Step]:
    is_euclidean = p is None or (p == "fro" and _is_at_most_a_matrix(dim))
    return _vector_norm(input, 2 if is_euclidean else p, dim, keepdim)


@lowering
def _linalg_norm(
    input: Tensor, ord: Any = None, dim: Dim = None, keepdim: bool = False
) -> list[Step]:
    axes = len(input.shape) if dim is None else len(dim) if isinstance(dim, Sequence) else 1
    if axes != 1 and not (ord is None and _is_at_most_a_matrix(dim)):
        raise UnsupportedError("it is the norm of a matrix")
    return _vector_norm(input, 2 if ord is None else ord, dim, keepdim)


@lowering
def _leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> list[Step]:
    return [nf.leaky_relu(negative_slope)]


@lowering
def _prelu(input: Tensor, weight: Tensor) -> list[Step]:
    if len(weight.shape) > 1:
        raise InvalidArgumentError(f"prelu's weight has {len(weight.shape)} axes; the limit is 1")
    return [nf.prelu(weight)]


@functools.cache
def _slope_at_limit(name: str) -> float:
    """That of a clamp in this PyTorch, where versions differ."""
    # The hooks of a checkpoint around this call must not count what is saved here.
    unhooked = torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t)
    with torch.inference_mode(False), torch.enable_grad(), unhooked:
        x = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        slopes = getattr(torch, name)(x, 0.0).grad_fn(torch.ones_like(x))
    return float(slopes)


def _limits(name: str, min: Any, max: Any) -> list[Step]:
    if all(limit is None or isinstance(limit, Real) for limit in (min, max)):
        clamp, slope = nf.clamp(min, max), _slope_at_limit(name)
        low, high = -math.inf if min is None else min, math.inf if max is None else max
        if slope == 1 or not low <= high:
            return [clamp]
        if slope == 0:
            return [nf.hardtanh(low, high)]
    limits = ((nf.maximum, min), (nf.minimum, max))
    return [step(limit) for step, limit in limits if limit is not None]


@lowering
def _clamp(input: Tensor, min: float | None = None, max: float | None = None) -> list[Step]:
    return _limits("clamp", min, max)


@lowering
def _clamp_min(input: Tensor, min: float) -> list[Step]:
    return _limits("clamp_min", min, None)


@lowering
def _clamp_max(input: Tensor, max: float) -> list[Step]:
    return _limits("clamp_max", None, max)


@lowering
def _hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> list[Step]:
    return [nf.hardtanh(min_val, max_val)]


@lowering
def _relu6(input: Tensor, inplace: bool = False) -> list[Step]:
    return [nf.hardtanh(0.0, 6.0)]


@lowering
def _elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> list[Step]:
    return [nf.elu(alpha)]


@lowering
def _gelu(input: Tensor, approximate: str = "none") -> list[Step]:
    return [nf.gelu(approximate)]


@lowering
def _softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> list[Step]:
    return [nf.softplus(beta, threshold)]


@lowering
def _glu(input: Tensor, dim: int = -1) -> list[Step]:
    return [nf.glu(dim)]


@lowering
def _linear(input: Tensor, weight: Tensor, bias: Tensor = None) -> list[Step]:
    if len(weight.shape) == 1:
        if input.shape[-1:] != weight.shape:
            raise InvalidArgumentError(f"linear: input is {input.shape}, but weight {weight.shape}")
        return [nf.mul(weight), nf.sum(-1), *([] if bias is None else [nf.add(bias)])]
    return [nf.linear(weight, bias, allow_tf32=input.is_cuda and allows_tf32("linear"))]


@lowering
def _conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> list[Step]:
    tf32 = input.is_cuda and allows_tf32("conv_transpose2d")
    options = (stride, padding, output_padding, groups, dilation)
    return [nf.conv_transpose2d(weight, bias, *options, allow_tf32=tf32)]


# What the patterns find, which PyTorch has no function for.


@lowering
def _rms_over(input: Tensor, dim: Dim, eps: float, weight: Tensor = None) -> list[Step]:
    scaling = [] if weight is None else [nf.mul(weight)]
    return [nf.rms_norm(None, eps, dim=axes_of(input, dim)), *scaling]


@lowering
def _standardize(input: Tensor, dim: Dim, eps: float) -> list[Step]:
    return [nf.layer_norm(None, None, eps, dim=axes_of(input, dim))]


# The modules that keep a value's shape and have no tensor, by their lowering. Each one's attributes
# are named as that lowering's arguments.
ACTIVATIONS: dict[type[nn.Module], str] = {
    nn.LeakyReLU: "leaky_relu",
    **{
        kind: kind.__name__.lower()
        for kind in (
            *(nn.ReLU, nn.ReLU6, nn.Hardtanh, nn.ELU, nn.SELU, nn.Sigmoid, nn.Tanh, nn.GELU),
            *(nn.SiLU, nn.Mish, nn.Softplus, nn.Softsign, nn.Hardsigmoid, nn.Hardswish),
        )
    },
}
_ATTRIBUTES = {
    name: [
        k for k in inspect.signature(LOWERINGS[name]).parameters if k not in ("input", "inplace")
    ]
    for name in ACTIVATIONS.values()
}


def activation_call(module: nn.Module) -> tuple[str, dict[str, Any]]:
    """The name of its function and lowering, and the arguments after the input."""
    name = ACTIVATIONS[type(module)]
    return name, {key: getattr(module, key) for key in _ATTRIBUTES[name]}
