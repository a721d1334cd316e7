"""The steps in PyTorch's own operations: for higher derivatives, and for the shapes of results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse import Step
from normfuse._arrays import Kept
from normfuse._indexed import REDUCTIONS
from normfuse.torch import _dropout, _plain
from normfuse.torch._tensors import DTYPES

Axes: TypeAlias = tuple[int, ...] | None

# Each takes the value, the axes, the step's arrays and then its numbers.
_Formula: TypeAlias = Callable[..., Tensor]


def _listed(v: Tensor, axes: Axes) -> list[int]:
    return list(range(v.dim())) if axes is None else sorted(axis % v.dim() for axis in axes)


def _scaled(v: Tensor, axes: Axes, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    """Weight and bias have the sizes of the axes."""
    listed = _listed(v, axes)
    shape = [size if axis in listed else 1 for axis, size in enumerate(v.shape)]
    v = v if weight is None else v * weight.reshape(shape)
    return v if bias is None else v + bias.reshape(shape)


def _rms_norm(v: Tensor, axes: Axes, weight: Tensor | None, eps: float) -> Tensor:
    return _scaled(v * torch.rsqrt(v.square().mean(axes, keepdim=True) + eps), axes, weight)


def _layer_norm(v: Tensor, axes: Axes, weight: Any, bias: Any, eps: float) -> Tensor:
    return _scaled(_rms_norm(v - v.mean(axes, keepdim=True), axes, None, eps), axes, weight, bias)


def _batch_norm(v: Tensor, _: Axes, mean: Any, var: Any, w: Any, b: Any, eps: float) -> Tensor:
    return _scaled(_scaled(_scaled(v, (1,), None, -mean), (1,), (var + eps).rsqrt()), (1,), w, b)


def _batch_norm_training(v: Tensor, _: Axes, *arguments: Any) -> Tensor:
    weight, bias, eps = arguments[2], arguments[3], arguments[5]
    return _scaled(_layer_norm(v, (0, *range(2, v.dim())), None, None, eps), (1,), weight, bias)


def _conv_transpose2d(v: Tensor, _: Axes, weight: Tensor, bias: Any, *n: int) -> Tensor:
    return F.conv_transpose2d(v, weight, bias, n[0:2], n[2:4], n[4:6], n[8], n[6:8])


def _normalize(p: int) -> _Formula:
    return lambda v, axes, eps: v / torch.linalg.vector_norm(v, p, axes, True).clamp_min(eps)


def _reduction(function: Callable[..., Tensor]) -> _Formula:
    return lambda v, axes, keepdim: function(v, _listed(v, axes), bool(keepdim)) if v.dim() else v


def _spread(function: Callable[..., Tensor]) -> _Formula:
    return lambda v, axes, c, keepdim: function(v, axes, correction=c, keepdim=bool(keepdim))


def _softmax(function: Callable[..., Tensor]) -> _Formula:
    return lambda v, axes: function(v, axes[0] if axes else 0)


def _extremum(function: Callable[..., Tensor]) -> _Formula:
    return lambda v, _, t: function(v, t if isinstance(t, Tensor) else v.new_full((), t))


def _sliding_pool(name: str) -> _Formula:
    def pool(v: Tensor, _: Axes, d: int, *n: int) -> Tensor:
        kernel, stride, padding, dilation = (n[i : i + d] for i in range(0, 12, 3))
        options: list[Any] = (
            [dilation, bool(n[12])] if name == "max_pool" else [bool(n[12]), not n[13]]
        )
        divisor = [n[14]] if n[14] else []
        return counterpart(f"{name}{d}d")(v, kernel, stride, padding, *options, *divisor)

    return pool


def _adaptive_pool(name: str) -> _Formula:
    return lambda v, _, d, *sizes: counterpart(f"{name}{d}d")(v, sizes[:d])


def _extreme(function: Callable[..., Any]) -> _Formula:
    return lambda v, _, indices, dim, keepdim: function(v, dim, bool(keepdim))[0]


def _position(function: Callable[..., Tensor]) -> _Formula:
    return lambda v, _, dim, keepdim: function(v, dim, bool(keepdim)).float()


def _cross_entropy(v: Tensor, _: Axes, target: Tensor, weight: Any, *n: Any) -> Tensor:
    """Its classes are where PyTorch has them."""
    return F.cross_entropy(v, target.long(), weight, None, n[2], None, REDUCTIONS[n[1] - 1], n[3])


# Any other step is the function of its name in torch.nn.functional or torch.
_FORMULAS: dict[str, _Formula] = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": lambda v, _, w, b, groups, eps: torch.group_norm(v, groups, w, b, eps),
    "instance_norm": lambda v, _, w, b, eps: F.instance_norm(v, weight=w, bias=b, eps=eps),
    "batch_norm": _batch_norm,
    "batch_norm_training": _batch_norm_training,
    "l1_normalize": _normalize(1),
    "l2_normalize": _normalize(2),
    "vector_norm": lambda v, axes, p, keep: torch.linalg.vector_norm(v, p, axes, bool(keep)),
    "load": lambda v, _, source: source,
    **{f.__name__: _spread(f) for f in (torch.var, torch.std)},
    "round_to": lambda v, _, code: v.to(DTYPES[code - 1]).float(),
    "gelu_tanh": lambda v, _: F.gelu(v, approximate="tanh"),
    "conv_transpose2d": _conv_transpose2d,
    **{f.__name__: _softmax(f) for f in (torch.softmax, torch.log_softmax, _plain.safe_softmax)},
    **{name: _sliding_pool(name) for name in ("max_pool", "avg_pool")},
    **{name: _adaptive_pool(name) for name in ("adaptive_max_pool", "adaptive_avg_pool")},
    **{f.__name__: _extreme(f) for f in (torch.max, torch.min)},
    **{f.__name__: _position(f) for f in (torch.argmax, torch.argmin)},
    "where": lambda v, _, condition, other, *n: torch.where(
        condition.bool(), v, n[0] if n else other
    ),
    "masked_fill": lambda v, _, mask, value: v.masked_fill(mask.bool(), value),
    "dropout": lambda v, _, seed, p: v * _dropout.factors(v.shape, p, seed),
    "cross_entropy": _cross_entropy,
    **{f.__name__: _extremum(f) for f in (torch.minimum, torch.maximum)},
    **{
        f.__name__: _reduction(f)
        for f in (torch.sum, torch.mean, torch.amax, torch.amin, torch.logsumexp)
    },
}


def counterpart(name: str) -> Callable[..., Tensor]:
    """PyTorch's function of this name, or ours in PyTorch's operations."""
    if name.endswith("_of_all"):
        return functools.partial(getattr(torch, "a" + name[:3]), dim=())
    home = next((home for home in (_plain, F) if hasattr(home, name)), torch)
    function: Callable[..., Tensor] = getattr(home, name)
    return function


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _apply(
    spec: tuple[Any, ...], v: Tensor, slots: Sequence[Any], kept: dict[int, Tensor]
) -> Tensor:
    name, arrays, numbers, axes, inner = spec
    if name == "gate":
        halves = torch.unflatten(v, numbers[0], (2, v.shape[numbers[0]] // 2))
        first, second = halves.unbind(numbers[0] % v.dim())
        activated, other = (first, second) if numbers[1] == 1 else (second, first)
        return torch.mul(_apply(inner, activated, slots, kept), other)
    if name in ("save_stats", "allow_tf32"):
        return _apply(inner, v, slots, kept)
    if name == "keep":
        kept[numbers[0]] = v
        return v
    tensors = [kept[a.number] if type(a) is Kept else a and _widened(slots[a[0]]) for a in arrays]
    if name in _FORMULAS:
        return _FORMULAS[name](v, axes, *tensors, *numbers)
    return counterpart(name)(v, *tensors, *numbers)


def evaluate(x: Tensor, steps: Sequence[Step], slots: Sequence[Any]) -> list[Tensor]:
    """x and the value after each step, in f32. No step may be a store, and none writes anything."""
    values, kept = [x.float()], dict[int, Tensor]()
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        for step in steps:
            values.append(_apply(step._spec, values[-1], slots, kept))
    return values
