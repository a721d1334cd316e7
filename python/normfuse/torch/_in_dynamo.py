"""What Dynamo meets when it traces our code. Importing this imports Dynamo, so traced code does.

Under `fuse`, Dynamo traces a fused child as its plain forward. Under the user's torch.compile it
does too, except that the norms which we run clearly faster than Inductor become our operator.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from normfuse.torch import _frames, _private
from normfuse.torch._functions import call_by_name, call_in_turn, is_exporting_to_onnx
from normfuse.torch._lowering import ACTIVATIONS, activation_call
from normfuse.torch._tensors import DTYPES, PLAIN_TYPES, why_unavailable

# Inductor reads rows twice from about this length, and we read them once.
_LONG_ROW = 32768

_NORMS: dict[type[nn.Module], tuple[str, ...]] = {
    nn.GroupNorm: ("group_norm", "num_groups", "weight", "bias", "eps"),
    nn.LayerNorm: ("layer_norm", "normalized_shape", "weight", "bias", "eps"),
    nn.RMSNorm: ("rms_norm", "normalized_shape", "weight", "eps"),
}

_compiler: Any = torch.compiler  # whose decorators have no types
_constant: Callable[[Callable[..., bool]], Callable[..., bool]] = _compiler.assume_constant_result

_compiler.allow_in_graph([call_by_name, call_in_turn])

call_unseen = _compiler.disable(lambda function, *arguments: function(*arguments))


@_constant
def is_for_fuse() -> bool:
    return _frames.is_compiling()


@_constant
def _may_emit(device: torch.device) -> bool:
    """An exported model should run without normfuse."""
    if torch.compiler.is_exporting() or is_exporting_to_onnx() or _private.is_transformed():
        return False
    with _private.outside_tracing():
        return device.type in ("cpu", "cuda") and not why_unavailable(device)


def _is_ours(norm: Any, x: Any) -> bool:
    if type(norm) not in _NORMS or type(x) not in PLAIN_TYPES or x.dtype not in DTYPES:
        return False
    if norm.weight is not None and type(norm.weight) not in PLAIN_TYPES:
        return False
    is_faster = type(norm) is nn.GroupNorm or math.prod(norm.normalized_shape) >= _LONG_ROW
    return is_faster and x.dim() <= 8 and _may_emit(x.device)


def _emit_norm(norm: nn.Module, x: Tensor, activations: list[nn.Module]) -> Tensor:
    name, *keys = _NORMS[type(norm)]
    arguments = {key: getattr(norm, key) for key in keys}
    return call_in_turn(x, [(name, arguments), *[activation_call(a) for a in activations]])


def can_emit(module: nn.Module, function: object) -> bool:
    if function is nn.Sequential.forward:
        return any(type(child) in _NORMS for child in module)  # type: ignore[attr-defined]
    return type(module) in _NORMS and function is type(module).forward


def emit(module: Any, is_plain: Callable[[nn.Module], bool], input: Any) -> Any:
    """The forward of a module that `can_emit`. In a Sequential, a norm takes its activations."""
    if type(module) in _NORMS:
        is_ours = _is_ours(module, input)
        return _emit_norm(module, input, []) if is_ours else type(module).forward(module, input)
    children = list(module)
    while children:
        child = children.pop(0)
        if _is_ours(child, input) and is_plain(child):
            activations = []
            while children and type(children[0]) in ACTIVATIONS and is_plain(children[0]):
                activations.append(children.pop(0))
            input = _emit_norm(child, input, activations)
        else:
            input = child(input)
    return input
