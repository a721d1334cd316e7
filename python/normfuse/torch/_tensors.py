"""What the C extension needs from PyTorch, and the global state that a call depends on."""

from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad

from normfuse import _native
from normfuse._arrays import DType, dense_strides, dtype_name
from normfuse._errors import UnsupportedError

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
TRANSFORMED = "forward-mode AD, torch.func, torch.jit.trace and dispatch modes can't see a chain"

any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled

# The public way builds a Stream object, which takes longer than a launch.
_current_stream: Callable[[int], int] = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda device: torch.cuda.current_stream(device).cuda_stream,
)

# Since PyTorch 2.9, where reading allow_tf32 fails for a program that uses the newer settings.
_precision: Callable[[str, str], str] | None = getattr(torch._C, "_get_fp32_precision_getter", None)


def is_transformed() -> bool:
    """Whether forward-mode AD, torch.func, a tracer or a dispatch mode must see every operation."""
    return (
        forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
    )


def hide_from_dynamo(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """torch.compiler.disable would import Dynamo at once, which takes seconds."""
    return _disable_dynamo(function)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    enabled = torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None


def autocast_state() -> tuple[torch.dtype | None, ...] | None:
    return (autocast_dtype("cpu"), autocast_dtype("cuda")) if any_autocast() else None


def allows_tf32(product: str) -> bool:
    """PyTorch's own setting on CUDA for "linear" or "conv_transpose2d"."""
    if _precision is not None:
        return _precision("cuda", "matmul" if product == "linear" else "conv") == "tf32"
    settings = torch.backends.cuda.matmul if product == "linear" else torch.backends.cudnn
    return bool(settings.allow_tf32)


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


def _begin(device: int, requires_grad: bool) -> int:
    if requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(
            "a tensor requires a gradient, but autograd can't see this call; "
            "use torch.no_grad(), or normfuse.torch.functional or fuse"
        )
    if is_transformed():
        raise UnsupportedError(TRANSFORMED)
    return torch.get_num_threads() if device < 0 else _current_stream(device)


def _scratch(device: int, size: int) -> torch.Tensor:
    return torch.empty((size + 3) // 4, dtype=torch.float32, device=device)


_native.use_torch(
    *PLAIN_TYPES,
    *DTYPES,
    _begin,
    _scratch,
    torch.autograd.graph.increment_version,
    getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
)
