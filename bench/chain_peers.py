"""The real chains as Liger, cuDNN, ONNX Runtime and oneDNN run them, where they have the operator.

Liger runs both directions, by its own functions. The others run forward, from a list of steps.
"""

import importlib
from collections.abc import Callable
from typing import Any

import chain_spellings as spelled
import torch.nn.functional as F
from command import Step
from peers import Model
from torch import Tensor

Link = tuple[Step, list[Tensor]]


def _step(operation: str, *operands: Tensor, **settings: Any) -> Link:
    defaults = {"axes": [], "groups": 0, "eps": 1e-5, "momentum": 0.1, "scalar": 0.0}
    views = [{"shape": [*t.shape], "strides": [*t.stride()]} for t in operands]
    step: Any = {"operation": operation, "operands": views, **defaults, **settings}
    return step, [*operands]


def _last(operation: str, x: Tensor, *operands: Tensor) -> Link:
    eps = 1e-6 if operation == "rms_norm" else 1e-5
    return _step(operation, *operands, axes=[x.dim() - 1], eps=eps)


def _add(x: Tensor, other: Tensor) -> Link:
    return _step("add", other[(None,) * (x.dim() - other.dim())])


def _batch_norm(operation: str, norm: tuple[Tensor, ...]) -> Link:
    mean, variance, weight, bias = norm
    return _step(operation, weight, bias, mean, variance)


_SILU, _GELU, _RELU = _step("silu"), _step("gelu"), _step("relu")

# From a row's function, one of the same arguments.
# fmt: off
_STEPS: dict[object, Callable[..., list[Link]]] = {
    spelled.llama_rms_norm: lambda x, w: [_last("rms_norm", x, w)],
    spelled.add_rms_norm: lambda x, r, w: [_add(x, r), _step("store"), _last("rms_norm", x, w)],
    spelled.olmo_rms_norm_add: lambda x, r, w: [_last("rms_norm", x, w), _add(x, r)],
    spelled.layer_norm: lambda x, *affine: [_last("layer_norm", x, *affine)],
    spelled.add_layer_norm: lambda x, r, *affine: [_add(x, r), _last("layer_norm", x, *affine)],
    spelled.half_step_layer_norm: lambda x, r, *affine: [
        _step("mul", scalar=0.5), _add(x, r), _last("layer_norm", x, *affine)],
    spelled.swiglu: lambda x, up: [_SILU, _step("mul", up)],
    spelled.bias_gelu: lambda x, bias: [_add(x, bias), _GELU],
    spelled.masked_softmax: lambda x, mask: [
        _step("mul", scalar=0.125), _add(x, mask), _last("softmax", x)],
    spelled.biased_softmax: lambda x, bias: [_add(x, bias), _last("softmax", x)],
    spelled.group_norm_silu: lambda x, *affine: [_step("group_norm", *affine, groups=32), _SILU],
    spelled.time_group_norm_silu: lambda x, time, *affine: [
        _add(x, time[:, :, None, None]), _step("group_norm", *affine, groups=32), _SILU],
    spelled.channel_norm_gelu: lambda x, *affine: [
        _step("group_norm", *affine, groups=x.shape[1]), _GELU],
    spelled.batch_norm_add_relu: lambda x, r, *norm: [
        _batch_norm("batch_norm_training", norm), _add(x, r), _RELU],
    spelled.batch_norm_silu: lambda x, *norm: [_batch_norm("batch_norm_training", norm), _SILU],
    spelled.frozen_batch_norm_relu: lambda x, *norm: [_batch_norm("batch_norm", norm), _RELU],
}
# fmt: on


def model_of(function: object, inputs: list[Tensor]) -> Model | None:
    if function not in _STEPS:
        return None
    x, *others = (tensor.detach() for tensor in inputs)
    links = _STEPS[function](x, *others)
    return Model(x, [step for step, _ in links], [operands for _, operands in links])


def in_liger(function: object) -> Callable[..., Tensor | tuple[Tensor, ...]] | None:
    """Some of these overwrite their inputs in backward. Its cross entropy can't be captured."""
    liger = importlib.import_module("liger_kernel.transformers.functional")

    def rms_norm(x: Tensor, weight: Tensor, offset: float = 0.0, casts: str = "llama") -> Any:
        return liger.liger_rms_norm(x, weight, 1e-6, offset, casts, in_place=False)

    def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
        return liger.liger_layer_norm(x, weight, bias, 1e-5)

    known: dict[object, Callable[..., Any]] = {
        spelled.llama_rms_norm: rms_norm,
        spelled.gemma_rms_norm: lambda x, w: rms_norm(x, w, 1.0, "gemma"),
        spelled.olmo_rms_norm_add: lambda x, r, w: r + rms_norm(x, w, 0.0, "gemma"),
        spelled.add_rms_norm: lambda x, r, w: liger.liger_fused_add_rms_norm(
            x, r, w, 1e-6, in_place=False
        ),
        spelled.layer_norm: layer_norm,
        spelled.add_layer_norm: lambda x, r, *affine: layer_norm(x + r, *affine),
        spelled.swiglu: liger.liger_swiglu,
        spelled.tanh_geglu: liger.liger_geglu,
        spelled.squared_relu: liger.liger_relu_squared,
        spelled.group_norm_silu: lambda x, *affine: F.silu(
            liger.liger_group_norm(x, *affine, x.shape[1], 32, 1e-5)
        ),
    }
    return known.get(function)
