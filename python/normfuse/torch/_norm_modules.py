"""BatchNorm and InstanceNorm modules, whose forward looks at the input and so can't be traced.

Each becomes a call of a function here, which takes the module and then the functional's arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from normfuse import UnsupportedError

Record = Callable[..., Any]  # (function, *arguments) -> the symbol of the call's result


def count_batch(module: Any) -> float:
    """Counts a training batch, and gives its weight in the running statistics."""
    module.num_batches_tracked.add_(1)
    momentum: float | None = module.momentum
    return 1.0 / float(module.num_batches_tracked) if momentum is None else momentum


def batch_norm(module: Any, input: torch.Tensor, *arguments: Any) -> torch.Tensor:
    module._check_input_dim(input)
    return F.batch_norm(input, *arguments)


def instance_norm(module: Any, input: torch.Tensor, *arguments: Any) -> torch.Tensor:
    return _InstanceNorm.forward(module, input)


FUNCTIONS: dict[object, str] = {batch_norm: "batch_norm", instance_norm: "instance_norm"}


def check_input(module: Any, shape: Sequence[int]) -> None:
    """Raises unless the module would hand an input of this shape straight to the functional."""
    module._check_input_dim(torch.empty(shape, device="meta"))
    if hasattr(module, "_get_no_batch_dim") and (
        len(shape) == module._get_no_batch_dim() or shape[1] != module.num_features
    ):
        raise UnsupportedError("its input has no batch axis, or another number of channels")


def _trace_batch_norm(record: Record, module: Any, input: Any) -> Any:
    momentum = module.momentum or 0.0
    tracks = module.training and module.track_running_stats
    if tracks and module.num_batches_tracked is not None:
        momentum = record(count_batch, module)
    running = (module.running_mean, module.running_var)
    training = module.training or (running[0] is None and running[1] is None)
    if module.training and not tracks:
        running = (None, None)
    affine = (module.weight, module.bias)
    return record(batch_norm, module, input, *running, *affine, training, momentum, module.eps)


def _trace_instance_norm(record: Record, module: Any, input: Any) -> Any:
    tensors = (module.running_mean, module.running_var, module.weight, module.bias)
    own = module.training or not module.track_running_stats
    return record(instance_norm, module, input, *tensors, own, module.momentum or 0.0, module.eps)


# By the forward that each stands for.
TRACERS: dict[object, Callable[[Record, Any, Any], Any]] = {
    _BatchNorm.forward: _trace_batch_norm,
    _InstanceNorm.forward: _trace_instance_norm,
}
