"""What the functions of `functional` do: the steps, autocast, and those that take several calls."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import normfuse as nf
from normfuse import InvalidArgumentError, UnsupportedError
from normfuse.torch import _private, _probe, _selecting
from normfuse.torch._call import run
from normfuse.torch._linear_loss import linear_cross_entropy
from normfuse.torch._lowering import LOWERINGS, PRODUCTS, NoSingleChain
from normfuse.torch._reference import counterpart
from normfuse.torch._tensors import DTYPES, autocast_dtype


def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def _product(name: str, input: Tensor, weight: Tensor, **arguments: Any) -> Tensor:
    dtype = autocast_dtype(input.device.type) if _private.any_autocast() else None
    if dtype is None and input.dtype != weight.dtype:
        raise InvalidArgumentError(f"{name}: input is {input.dtype}, but weight is {weight.dtype}")
    if dtype is None or weight.dtype not in DTYPES:
        return run(input, LOWERINGS[name](input, weight, **arguments))
    steps = LOWERINGS[name](input, weight.to(dtype), **arguments)
    return run(input, steps if input.dtype == dtype else [nf.round_to(dtype), *steps], None, dtype)


def _instance_norm(
    input: Tensor,
    out: None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    **arguments: Any,
) -> Tensor:
    """Moves the running statistics to the mean over the batch of each plane's."""
    if running_mean is None or running_var is None:
        raise InvalidArgumentError("instance_norm: give both running statistics, or neither")
    if not running_mean.shape == running_var.shape == input.shape[1:2]:
        raise InvalidArgumentError("instance_norm: the running statistics must have shape (C)")
    result: Tensor = call_by_name("instance_norm", input, None, arguments)
    if input.numel() > 0:
        with torch.no_grad():
            # Each plane is a channel of a BatchNorm, whose statistics start at those of its own.
            planes = input.flatten(2).flatten(0, 1)[None]
            moved = [r.float().repeat(input.shape[0]) for r in (running_mean, running_var)]
            run(planes, [nf.batch_norm(moved[0], moved[1], None, None, True, momentum), nf.sum()])
            for running, new in zip((running_mean, running_var), moved, strict=True):
                run(new.view(input.shape[:2]), [nf.mean(0)], running)
    return result


def _normalize(input: Tensor, out: Tensor | None, p: float, dim: Any, eps: float) -> Tensor:
    """The norm is PyTorch's, and the division ours."""
    if input.dtype not in DTYPES:
        raise UnsupportedError(f"dtype is {input.dtype}; it must be float32, float16 or bfloat16")
    norm = torch.norm(input.float(), p, dim, keepdim=True).clamp_min(eps)
    arguments = {"input": input, "p": p, "dim": dim}
    return run(input, [nf.div(norm)], out, _result_dtype("normalize", out, arguments))


def _cross_entropy(input: Tensor, out: None, **arguments: Any) -> Tensor:
    dtype = _result_dtype("cross_entropy", None, {"input": input, **arguments})
    return _selecting.cross_entropy_of_probabilities(input, dtype, **arguments)


_IN_SEVERAL_CALLS: dict[str, Callable[..., Tensor]] = {
    "instance_norm": _instance_norm,
    "normalize": _normalize,
    "cross_entropy": _cross_entropy,
}

# Those that make tensors of their own, or decide their result's dtype.
_OWN_CALLS: dict[str, Callable[..., Any]] = {
    **_selecting.CALLS,
    "linear_cross_entropy": linear_cross_entropy,
}


def _result_dtype(name: str, out: Tensor | None, arguments: dict[str, Any]) -> Any:
    """None for the input's."""
    dtype = arguments.pop("dtype", None)
    if out is None and dtype is None and _private.any_autocast():
        return _probe.autocast_result(name, arguments)
    return dtype


def call_by_name(name: str, input: Tensor, out: Tensor | None, arguments: dict[str, Any]) -> Any:
    """One of PyTorch's functions on our kernels. Dynamo takes this call whole."""
    if not isinstance(input, Tensor):
        raise TypeError(f"input is a {type(input).__name__}, not a tensor")
    if _private.is_observed() and is_exporting_to_onnx():
        result = counterpart(name)(input, **arguments)
        return result if out is None else out.copy_(result)
    if name in _OWN_CALLS:
        return _OWN_CALLS[name](input, out, **arguments)
    if name == "cross_entropy":
        _selecting.check_loss(input, arguments["target"], arguments["weight"])
    if name in PRODUCTS:
        return _product(name, input, **arguments)
    try:
        steps = LOWERINGS[name](input, **arguments)
    except NoSingleChain:
        return _IN_SEVERAL_CALLS[name](input, out, **arguments)
    return run(input, steps, out, _result_dtype(name, out, {"input": input, **arguments}))


def apply_any(name: str, input: Tensor, out: Tensor | None = None, /, **arguments: object) -> Any:
    if is_dynamo_compiling():
        from normfuse.torch import _in_dynamo  # noqa: F401
    return call_by_name(name, input, out, arguments)


apply: Callable[..., Tensor] = apply_any


def call_in_turn(
    x: Tensor, calls: list[tuple[str, dict[str, Any]]], dtype: torch.dtype | None = None
) -> Tensor:
    """Operations by name and arguments, as one chain. By default the first gives the dtype."""
    steps = [step for name, arguments in calls for step in LOWERINGS[name](x, **arguments)]
    return run(
        x, steps, None, dtype or _result_dtype(calls[0][0], None, {"input": x, **calls[0][1]})
    )
