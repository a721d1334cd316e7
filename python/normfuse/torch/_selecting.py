"""What the masks, dropout, extremes, rotation and quantization of `functional` do.

Each function in CALLS takes the input, `out` and the other arguments by name.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import normfuse as nf
from normfuse import InvalidArgumentError, UnsupportedError
from normfuse._arrays import FLOATING_DTYPES, dtype_name
from normfuse.torch import _plain
from normfuse.torch._call import run
from normfuse.torch._dropout import new_seed
from normfuse.torch._lowering import LOWERINGS, NoSingleChain


def _needs_gradient(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in tensors)


def _dropout(input: Tensor, out: Tensor | None, p: float, training: bool) -> Tensor:
    if not 0 <= p <= 1:
        raise InvalidArgumentError(f"dropout: p is {p}; it must be 0 to 1")
    if not training or p == 0:
        return input
    return run(input, [nf.dropout(p, new_seed(input.device))], out)


def _promoted(input: Tensor, other: Any, device: torch.device) -> tuple[Tensor, Any, torch.dtype]:
    """The two on the device, where PyTorch takes a CPU scalar; and their result's dtype."""
    dtype = torch.result_type(input, other)
    dtype_name(dtype, FLOATING_DTYPES)
    input, other = (
        t.to(
            t.device if t.dim() else device,
            t.dtype if t.dtype.itemsize < 8 and t.is_floating_point() else dtype,
        )
        if isinstance(t, Tensor)
        else t
        for t in (input, other)
    )
    return input, other, dtype


def _where(input: Tensor, out: Tensor | None, condition: Tensor, other: Any) -> Tensor:
    input, other, dtype = _promoted(input, other, condition.device)
    return run(input, LOWERINGS["where"](input, condition, other), out, dtype)


def _masked_fill(input: Tensor, out: None, mask: Tensor, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return run(input, LOWERINGS["masked_fill"](input, mask, value))
    if value.dim() or value.is_complex():
        raise InvalidArgumentError(
            "masked_fill: the value must be a real number, or one with no axes"
        )
    if mask.dtype != torch.bool:
        raise InvalidArgumentError(f"masked_fill: mask is {mask.dtype}; it must be torch.bool")
    return run(input, [nf.where(~mask, value.to(input))])


def _causal_mask(input: Tensor, out: None, **arguments: Any) -> Tensor:
    return run(input, LOWERINGS["causal_mask"](input, **arguments))


def _extremum(name: str, input: Tensor, out: Tensor | None, other: Tensor) -> Tensor:
    input, other, dtype = _promoted(input, other, (input if input.dim() else other).device)
    return run(input, [getattr(nf, name)(other)], out, dtype)


def _position(name: str, input: Tensor, out: None, dim: int | None, keepdim: bool) -> Tensor:
    try:
        steps = LOWERINGS[name](input, dim, keepdim)
    except NoSingleChain:
        return _position(name, input.reshape(-1), None, 0, False).view([1] * input.dim() * keepdim)
    return run(input.detach(), steps, None, torch.int64)


def _extreme(name: str, input: Tensor, out: None, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    try:
        LOWERINGS[name](input, dim, keepdim)  # checks the axis
    except NoSingleChain:
        return _extreme(name, input[None], None, 0, False)
    shape = list(input.shape)
    shape[dim % len(shape) : dim % len(shape) + 1] = [1] * keepdim
    indices = input.new_empty(shape, dtype=torch.int64)
    return run(input, [getattr(nf, name)(dim, keepdim, indices)]), indices


def _extreme_of_all(name: str, input: Tensor, out: Tensor | None, keepdim: bool) -> Tensor:
    """Unlike that of amax, its gradient is shared among the NaNs if there are any."""
    steps = LOWERINGS["a" + name](input, (), keepdim)
    if not _needs_gradient(input) or out is not None:
        return run(input, steps, out)
    is_nan, least = input.isnan(), -math.inf if name == "max" else math.inf
    count = is_nan.sum(dtype=torch.float32)
    of_numbers = run(input, [nf.masked_fill(is_nan, least), *steps])
    of_nans = run(input, [nf.where(is_nan, 0.0), nf.div(count.clamp_min(1)), nf.sum(None, keepdim)])
    return torch.where(count > 0, of_nans, of_numbers)


def _rope(
    input: Tensor, out: None, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool
) -> Tensor:
    if not _needs_gradient(cos, sin):
        return run(input, [nf.rope(cos, sin, positions, interleaved)])
    # The step gives its tables no gradient, but a product does.
    with torch.no_grad():  # checks the arguments as ever
        run(input, [nf.rope(cos, sin, positions, interleaved)])
    cos, sin = (_plain.full_table(table, positions, interleaved) for table in (cos, sin))
    rotated, rest = input[..., : cos.shape[-1]], input[..., cos.shape[-1] :]
    across = run(rotated, [nf.rotate_half(interleaved), nf.mul(sin)], None, torch.float32)
    turned = run(rotated, [nf.mul(cos), nf.add(across)])
    return torch.cat((turned, rest), -1) if rest.shape[-1] else turned


def _quantize(
    input: Tensor,
    out: None,
    dtype: torch.dtype,
    scale: Tensor | None,
    group_size: int | None,
    floor: float,
) -> tuple[Tensor, Tensor]:
    if _needs_gradient(input, scale):
        raise UnsupportedError("quantize has no backward; detach its input, or use torch.no_grad()")
    if scale is not None and group_size is not None:
        raise InvalidArgumentError("quantize: give a scale or a group_size, not both")
    if scale is None:
        groups = (
            input.shape[-1] // group_size if input.dim() and group_size and group_size > 0 else 1
        )
        rows = input.shape[:-1]
        scale = (
            input.new_empty((groups, *rows), dtype=torch.float32).movedim(0, -1)
            if group_size
            else input.new_empty((*rows, 1), dtype=torch.float32)
        )
        step = nf.quantize_dynamic(dtype, scale, group_size, floor)
    else:
        step = nf.quantize(dtype, scale)
    result = None if input.is_contiguous() else input.new_empty(input.shape, dtype=dtype)
    return run(input, [step], result, dtype), scale


def check_loss(input: Tensor, target: Any, weight: Tensor | None) -> None:
    if not isinstance(target, Tensor):
        raise TypeError(f"target is a {type(target).__name__}, not a tensor")
    if _needs_gradient(weight) and not target.is_floating_point():
        raise UnsupportedError("cross_entropy: the classes' weight gets no gradient; detach it")


def cross_entropy_of_probabilities(
    input: Tensor,
    dtype: torch.dtype | None,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Tensor:
    nf.cross_entropy(target, reduction=reduction)  # checks the reduction
    if (
        target.shape != input.shape
        or not input.dim()
        or ignore_index >= 0
        or not 0 <= label_smoothing <= 1
    ):
        raise InvalidArgumentError(
            "cross_entropy: probabilities need the input's shape, no ignore_index, and a "
            "label_smoothing of 0 to 1"
        )
    dim = int(input.dim() > 1)
    classes = input.shape[dim]
    if label_smoothing:
        target = target.float() * (1 - label_smoothing) + label_smoothing / classes
    steps = [nf.log_softmax(dim), nf.mul(target), nf.neg()]
    if weight is not None:
        steps.append(nf.mul(weight.view(classes, *[1] * (input.dim() - dim - 1))))
    steps.append(nf.sum(dim))
    if reduction != "none":
        steps.append(nf.mean() if reduction == "mean" else nf.sum())
    return run(input, steps, None, dtype)


CALLS: dict[str, Callable[..., Any]] = {
    "dropout": _dropout,
    "where": _where,
    "masked_fill": _masked_fill,
    "causal_mask": _causal_mask,
    "rope": _rope,
    "quantize": _quantize,
    **{name: functools.partial(_extremum, name) for name in ("maximum", "minimum")},
    **{name: functools.partial(_position, name) for name in ("argmax", "argmin")},
    **{name: functools.partial(_extreme, name) for name in ("max", "min")},
    **{f"{name}_of_all": functools.partial(_extreme_of_all, name) for name in ("max", "min")},
}
