"""The forwards of torch.nn's own modules and of nn.Sequential, which need no tracing.

Each is one call of a function, with arguments that are read from the module at every call. So
nothing of the model is remembered: a run of such calls finds its chains by what it has just read.
"""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, Node

from normfuse.torch import _checked, _private, _rules
from normfuse.torch._matcher import Matched
from normfuse.torch._variants import match_known

# A function, and its arguments after the input; None where this call must run the forward itself.
Call: TypeAlias = tuple[Any, ...] | None
Reader: TypeAlias = Callable[[Any], Call]

# The function in torch.nn.functional, and the attributes that are its arguments.
_FUNCTIONS: dict[type[nn.Module], str] = {
    nn.LayerNorm: "layer_norm normalized_shape weight bias eps",
    nn.RMSNorm: "rms_norm normalized_shape weight eps",
    nn.GroupNorm: "group_norm num_groups weight bias eps",
    nn.Softmax: "softmax dim",
    nn.LogSoftmax: "log_softmax dim",
    nn.ReLU: "relu inplace",
    nn.LeakyReLU: "leaky_relu negative_slope inplace",
    nn.PReLU: "prelu weight",
    nn.Hardtanh: "hardtanh min_val max_val inplace",
    nn.ELU: "elu alpha inplace",
    nn.SELU: "selu inplace",
    nn.Sigmoid: "sigmoid",
    nn.Tanh: "tanh",
    nn.SiLU: "silu inplace",
    nn.Mish: "mish inplace",
    nn.Softplus: "softplus beta threshold",
    nn.Softsign: "softsign",
    nn.Hardsigmoid: "hardsigmoid inplace",
    nn.Hardswish: "hardswish inplace",
    nn.GLU: "glu dim",
    nn.Linear: "linear weight bias",
    nn.Dropout: "dropout p training inplace",
    nn.Dropout2d: "dropout2d p training inplace",
}
_POOLS = {
    "MaxPool": "max_pool{}d kernel_size stride padding dilation ceil_mode return_indices",
    "AvgPool": "avg_pool{}d kernel_size stride padding ceil_mode count_include_pad",
    "AdaptiveMaxPool": "adaptive_max_pool{}d output_size return_indices",
    "AdaptiveAvgPool": "adaptive_avg_pool{}d output_size",
}
_FUNCTIONS |= {getattr(nn, f"{k}{d}d"): row.format(d) for k, row in _POOLS.items() for d in "123"}
_FUNCTIONS |= {
    kind: _FUNCTIONS[kind] + " divisor_override" for kind in (nn.AvgPool2d, nn.AvgPool3d)
}
_CONVOLUTIONS: dict[type[nn.Module], str] = {
    nn.Conv1d: "conv1d weight bias stride padding dilation groups",
    nn.Conv2d: "conv2d weight bias stride padding dilation groups",
    nn.Conv3d: "conv3d weight bias stride padding dilation groups",
}
_TRANSPOSED = "conv_transpose{}d weight bias stride padding output_padding groups dilation"
_CONVOLUTIONS |= {getattr(nn, f"ConvTranspose{d}d"): _TRANSPOSED.format(d) for d in "123"}
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def _function_reader(row: str) -> Reader:
    name, *attributes = row.split()
    if len(attributes) > 1:
        read = attrgetter(*attributes)
        return lambda module: (getattr(F, name), *read(module))
    return lambda module: (getattr(F, name), *[getattr(module, a) for a in attributes])


def _convolution_reader(row: str) -> Reader:
    read = _function_reader(row)
    return lambda module: read(module) if module.padding_mode == "zeros" else None


def _read_batch_norm(kind: _checked.Module, norm: Any) -> Call:
    statistics = (norm.running_mean, norm.running_var)
    training = norm.training or (statistics[0] is None and statistics[1] is None)
    counter = None
    if norm.training and norm.track_running_stats:
        counter = norm.num_batches_tracked
    elif norm.training:
        statistics = (None, None)
    arguments = (*statistics, norm.weight, norm.bias, training, norm.momentum, norm.eps)
    return (_checked.batch_norm, kind, *arguments, counter)


def _read_instance_norm(kind: type[nn.Module], norm: Any) -> Call:
    checked = _checked.Module(kind, norm.num_features if norm.affine else None)
    tensors = (norm.running_mean, norm.running_var, norm.weight, norm.bias)
    own = norm.training or not norm.track_running_stats
    return (_checked.instance_norm, checked, *tensors, own, norm.momentum or 0.0, norm.eps)


_READERS: dict[type[nn.Module], Reader] = {
    **{kind: _function_reader(row) for kind, row in _FUNCTIONS.items()},
    **{kind: _convolution_reader(row) for kind, row in _CONVOLUTIONS.items()},
    **{k: functools.partial(_read_batch_norm, _checked.Module(k)) for k in _BATCH_NORMS},
    **{k: functools.partial(_read_instance_norm, k) for k in _checked.UNBATCHED_RANKS},
    nn.GELU: lambda module: (F.gelu, module.approximate),
    nn.Softmax2d: lambda _: (_checked.softmax, _checked.Module(nn.Softmax2d), -3),
    nn.Flatten: lambda module: (torch.flatten, module.start_dim, module.end_dim),
    nn.Identity: lambda _: (),
    nn.Sequential: lambda _: None,
}


def read(kind: type[nn.Module], module: Any) -> Call:
    """It must depend only on the module's attributes, and name no tensor that it has computed."""
    return _READERS[kind](module)


def is_pytorchs(function: object) -> bool:
    """Unlike `__module__`, a function's globals don't pass to a wrapper."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("torch.")


@functools.lru_cache(1024)
def _known_class(kind: Any, forward: object) -> type[nn.Module] | None:
    """The class of torch.nn that a module of this class and forward behaves as, if we know it."""
    base = next((base for base in kind.__mro__ if base in _READERS), None)
    if base is None or forward is not base.forward or not is_pytorchs(forward):
        return None
    names = (*_private.CALLERS, *_private.HELPERS)
    is_same = all(getattr(kind, name, None) is getattr(base, name, None) for name in names)
    return base if is_same else None


known_class: Callable[[Any, object], Any] = _known_class


def has_work_alone(module: nn.Module, kind: type[nn.Module]) -> bool:
    """If not, a forward of ours would only slow its calls. A fused parent still reads it."""
    if kind is nn.Linear:
        w: Any = dict(module.named_parameters(recurse=False)).get("weight")
        # It may yet move to a GPU, and torch.compile sees only the forwards that it has by then.
        return type(w) is nn.Parameter and (
            (w.dtype == torch.float32 and _rules.is_large_matrix(w.shape))
            or _rules.is_odd_vocabulary(w.shape)
        )
    if kind in _FUNCTIONS and kind is not nn.Dropout:
        return _rules.may_take_alone(_FUNCTIONS[kind].split()[0])
    return kind not in (*_CONVOLUTIONS, nn.Dropout, nn.Flatten, nn.Identity)


def has_layers(sequence: nn.Module) -> bool:
    """Whether a Sequential has known calls. One that only lists blocks is quicker as it is."""
    parts = [part for part in sequence.children() if not isinstance(part, torch.jit.ScriptModule)]
    kinds = {part: known_class(type(part), type(part).forward) for part in parts}
    return not kinds or any(
        has_layers(part) if kind is nn.Sequential else kind not in (None, nn.Identity)
        for part, kind in kinds.items()
    )


def _add_node(graph: Graph, x: Node, function: Any, arguments: list[Any]) -> Node:
    if function is F.gelu:
        return graph.call_function(function, (x,), {"approximate": arguments[0]})
    if function is _checked.batch_norm:
        *arguments, momentum, eps, counter = arguments
        if counter is not None:
            counted = graph.call_function(_checked.count_batch, (counter, momentum))
            momentum = counted if momentum is None else momentum
        arguments += [0.0 if momentum is None else momentum, eps]
    if function in _checked.FUNCTIONS:
        return graph.call_function(function, (arguments[0], x, *arguments[1:]))
    return graph.call_function(function, (x, *arguments))


def match_run(key: tuple[tuple[Any, ...], ...], strict: bool) -> Matched:
    graph = Graph()
    x = graph.placeholder("x")
    for path, function, *arguments in key:
        given = [graph.placeholder("tensor") if a is Tensor else a for a in arguments]
        x = _add_node(graph, x, function, given)
        x.meta["module"] = path
    graph.output(x)
    return match_known(graph, strict)
