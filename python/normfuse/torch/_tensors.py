"""What the C extension needs from PyTorch, and the global state that a call depends on."""

import functools
import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from normfuse import _native
from normfuse._arrays import ALL_DTYPES, DType, dense_strides, dtype_name
from normfuse._errors import Error, UnsupportedError
from normfuse._steps import Step, name_of
from normfuse.torch import _private
from normfuse.torch._private import any_autocast, is_profiling

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def why_unseen() -> str:
    """Why a kernel of ours may not run where PyTorch must see every operation."""
    if _private.missing:
        return _private.describe_missing(_private.missing)
    if _private.is_transformed():
        return "forward-mode AD and torch.func can't see a chain"
    return "a tracer, a dispatch mode or a function mode must see each of PyTorch's operations"


@functools.cache
def warn_once(reason: str) -> None:
    warnings.warn(f"PyTorch runs what normfuse would have: {reason}", RuntimeWarning, stacklevel=2)


@functools.cache
def why_unavailable(device: torch.device) -> str:
    """Why our back end for the device can't open; empty if it can."""
    if device.type == "cuda" and torch.version.hip:
        return "normfuse has no back end for ROCm"
    x = torch.empty(1, dtype=torch.float32, device=device)
    try:
        _native.explain(x, [], x, None, None, None)
    except Error as error:
        return f"normfuse can't open its back end for {device.type} tensors: {error}"
    return ""


def label(name: str, steps: Sequence[Step]) -> str:
    """What the profiler shows for a call: the operator that it skips, and the steps."""
    return f"normfuse::{name}({', '.join(map(name_of, steps))})"


def launch(name: str, steps: Sequence[Step], call: Callable[..., Any], *arguments: Any) -> Any:
    """call(*arguments), under its label."""
    if not is_profiling():
        return call(*arguments)
    with torch.profiler.record_function(label(name, steps)):
        return call(*arguments)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None


def autocast_state() -> tuple[torch.dtype | None, ...] | None:
    """Each call of a chain under autocast asks, so this spells out `autocast_dtype`."""
    if not any_autocast():
        return None
    return (
        torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None,
        torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None,
    )


def allocate(x: torch.Tensor, shape: Any, dtype: DType, is_records: bool = False) -> torch.Tensor:
    """A tensor for the result, with x's order of axes in memory."""
    if dtype is None and shape is None:
        return torch.empty_like(x)
    default = torch.float32 if is_records else x.dtype
    dtype = default if dtype is None else getattr(torch, dtype_name(dtype))
    if shape is None:
        return torch.empty_like(x, dtype=dtype)
    if is_records or len(shape) != x.dim() or x.is_contiguous() or 0 in x.stride():
        return x.new_empty(shape, dtype=dtype)
    return x.new_empty_strided(shape, dense_strides(shape, x.stride()), dtype=dtype)


def layout(
    slot: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Any, ...]:
    """A slot's tensor, as `_native.Prepared` is told of it."""
    return slot, tuple(shape), tuple(strides), dtype, device.index if device.type == "cuda" else -1


def _refuse(needs_autograd: bool) -> NoReturn:
    if needs_autograd:
        raise UnsupportedError(
            "a tensor requires a gradient, but autograd can't see this call; "
            "use torch.no_grad(), or normfuse.torch.functional or fuse"
        )
    raise UnsupportedError(why_unseen())


def _profile(name: str, prepared: _native.Prepared, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    with torch.profiler.record_function(name):
        return prepared.run_unseen(*inputs)


def _empty_on(device: int, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


_native.use_torch(
    SimpleNamespace(
        tensor_type=torch.Tensor,
        parameter_type=torch.nn.Parameter,
        dtype_tuple=tuple(getattr(torch, name) for name in ALL_DTYPES),
        exchange_capsule=_private.dlpack_exchange,
        is_grad_enabled=torch.is_grad_enabled,
        **_private.watchers(),
        refuse=_refuse,
        is_profiling=is_profiling,
        profile=_profile,
        thread_count=torch.get_num_threads,
        current_stream=_private.current_stream,
        current_device=_private.current_device,
        empty_on_cpu=_private.allocator("cpu"),
        empty_on_cuda=_private.allocator("cuda"),
        empty_on=_empty_on,
        written=torch.autograd.graph.increment_version,
    )
)
