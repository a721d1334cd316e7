"""What Dynamo meets when it traces our code. Importing this imports Dynamo, so traced code does.

Under `fuse`, Dynamo traces a fused child as its plain forward. Under the user's torch.compile it
does too, except that the layers which we run clearly faster than Inductor become our operator.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from normfuse.torch import _blocks, _compiler, _inductor, _known, _private, _rules, _wrapper_guards
from normfuse.torch._functions import call_by_name, call_in_turn, is_exporting_to_onnx
from normfuse.torch._private_guards import after_tracing
from normfuse.torch._strides import CHANNELS_LAST
from normfuse.torch._tensors import DTYPES, PLAIN_TYPES, why_unavailable

# Inductor reads rows twice from about this length, and we read them once.
_LONG_ROW = 32768

# The function, and the attributes that are its arguments.
_LAYERS: dict[type[nn.Module], tuple[str, ...]] = {
    nn.GroupNorm: ("group_norm", "num_groups", "weight", "bias", "eps"),
    nn.LayerNorm: ("layer_norm", "normalized_shape", "weight", "bias", "eps"),
    nn.RMSNorm: ("rms_norm", "normalized_shape", "weight", "eps"),
    nn.Softmax: ("softmax", "dim"),
    nn.LogSoftmax: ("log_softmax", "dim"),
    nn.Linear: ("linear", "weight", "bias"),
}

_untyped: Any = torch.compiler  # whose decorators have no types
_constant: Callable[[Callable[..., bool]], Callable[..., bool]] = _untyped.assume_constant_result

_untyped.allow_in_graph([call_by_name, call_in_turn])

call_unseen = _untyped.disable(lambda function, *arguments: function(*arguments))


@_constant
def runs_apart(kind: type) -> bool:
    return _compiler.runs_apart(kind)


@_constant
def is_for_fuse() -> bool:
    """Every fused forward asks, so under the user's torch.compile this also merges the guards."""
    if _compiler.is_compiling():
        return True
    if not torch.compiler.is_exporting():
        after_tracing(_wrapper_guards.merge)
    return False


@_constant
def is_around_blocks() -> bool:
    return _compiler.loss_around_blocks() is not None


@_constant
def holds_blocks(kind: type[nn.Module]) -> bool:
    """Whether a part of this class does, in the module whose loss is being compiled."""
    module = _compiler.loss_around_blocks()
    assert module is not None
    return any(type(part) is kind and _blocks.holds_blocks(part) for part in module.modules())


@functools.cache
def _add_pattern() -> None:
    _private.add_inductor_pattern(call_in_turn, _inductor.fit)


@_constant
def _may_emit(device: torch.device) -> bool:
    """An exported model should run without normfuse."""
    if torch.compiler.is_exporting() or is_exporting_to_onnx() or _private.is_transformed():
        return False
    with _private.outside_tracing():
        _add_pattern()
        return device.type in ("cpu", "cuda") and not why_unavailable(device)


@_constant
def _takes_linear(device: torch.device, rows: int, columns: int) -> bool:
    """Dynamo's own guards cover the TF32 setting and autocast."""
    return _rules.takes_linear(device.type, (rows, columns))


def _is_faster(layer: Any, x: Any) -> bool:
    if type(layer) is nn.GroupNorm:  # without planes its groups are short rows
        return bool(x.dim() > 2)
    if type(layer) is nn.Linear:
        is_f32 = x.dtype == layer.weight.dtype == torch.float32
        return bool(
            is_f32 and layer.weight.dim() == 2 and _takes_linear(x.device, *layer.weight.shape)
        )
    if type(layer) in (nn.Softmax, nn.LogSoftmax):
        return x.dim() > 0 and layer.dim in (-1, x.dim() - 1) and x.shape[-1] >= _LONG_ROW
    return math.prod(layer.normalized_shape) >= _LONG_ROW


def _has_usual_layout(layer: Any, x: Any) -> bool:
    """The operator's result lies as x does, and PyTorch's in one of its memory formats."""
    if type(layer) is nn.GroupNorm and x.dim() in CHANNELS_LAST:
        return bool(x.is_contiguous() or x.is_contiguous(memory_format=CHANNELS_LAST[x.dim()]))
    return type(layer) is nn.Linear or bool(x.is_contiguous())


def _is_ours(layer: Any, x: Any) -> bool:
    if type(x) not in PLAIN_TYPES or x.dtype not in DTYPES or x.dim() > 8:
        return False
    weight = layer.weight if "weight" in _LAYERS[type(layer)] else None
    if weight is not None and type(weight) not in PLAIN_TYPES:
        return False
    return _is_faster(layer, x) and _has_usual_layout(layer, x) and _may_emit(x.device)


@_constant
def _is_known(kind: type[nn.Module]) -> bool:
    return _known.known_class(kind, kind.forward) is kind


def can_emit(module: nn.Module, function: object) -> bool:
    kind = type(module)
    return kind in _LAYERS and function is kind.forward and _is_known(kind)


def emit(layer: Any, input: Any) -> Any:
    """The forward of a module that `can_emit`."""
    if not _is_ours(layer, input):
        return type(layer).forward(layer, input)
    name, *keys = _LAYERS[type(layer)]
    arguments = {key: getattr(layer, key) for key in keys}
    if name == "linear":  # a backward would compute the product again for steps after it
        return call_by_name(name, input, None, arguments)
    return call_in_turn(input, [(name, arguments)])
