"""Which work is ours, and which PyTorch does as fast.

The rules read the device, dtypes, the gradient mode and a layer's own sizes. They never read a
clock or the batch's size, so a model takes the same kernels on every run.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from normfuse.torch import _probe, _strides
from normfuse.torch._codegen import map_nodes
from normfuse.torch._edits import example_of
from normfuse.torch._lowering import BINARY, LOSSES, POOLS, ROTATIONS
from normfuse.torch._operations import IDLE, Operation
from normfuse.torch._private import allows_tf32
from normfuse.torch._tensors import DTYPES, autocast_dtype

ALONE = "no chain can join it to its neighbours, and alone it gains nothing"

# From this length PyTorch's f32 softmax takes a block for each row, and reads it more than once.
_BLOCK_ROW = 2048
# Below this it leaves a thread too little to read.
_WARP_ROW = 32

# With a smaller or thinner weight, splitting f32 factors for the tensor cores gains too little.
_LARGE_WEIGHT, _WIDE_WEIGHT = 1 << 20, 256

# From these lengths PyTorch's sum is as fast as ours: along the innermost axis, and along another.
_LONG_SUM, _TALL_SUM = 256, 16

# Our average pooling takes one tap at a time, and falls behind with more.
_SMALL_WINDOW, _SMALL_CUBE = 4, 3

# With fewer values in a sample, a pass that gains only by its vectors seldom pays for its call.
_LARGE_SAMPLE = 4096

# With more axes a pass is a loop of launches.
_LAUNCH_AXES = 5

# From this many outputs, a Linear gains more by aligned products than their launches cost.
_VOCABULARY = 8192


class Case(NamedTuple):
    """A lone operation's arguments, with tensors or Dynamo's examples of them."""

    arguments: dict[str, Any]
    trains: bool

    @property
    def x(self) -> Tensor:
        x: Tensor = self.arguments["input"]
        return x


def _is_at_least(size: Any, limit: int) -> bool:
    """A size that is a symbol passes, and is looked at again in the call."""
    return not isinstance(size, int) or size >= limit


def _always(case: Case) -> bool:
    return True


def _in_inference(case: Case) -> bool:
    """A node of ours in autograd's graph costs the host more than one of PyTorch's."""
    return not case.trains


def _in_training(case: Case) -> bool:
    return case.trains


def _is_softmax_faster(case: Case) -> bool:
    """A `dtype` takes PyTorch a pass more in each direction. Only its last axis is fast."""
    x, dim = case.x, case.arguments["dim"]
    if case.arguments.get("dtype") not in (None, x.dtype):
        return True
    if type(dim) is not int or not -x.dim() <= dim < x.dim():
        return False
    if dim not in (-1, x.dim() - 1):
        return True
    length = x.shape[dim]
    return x.dtype != torch.float32 or _is_at_least(length, _BLOCK_ROW) or length < _WARP_ROW


def _is_short(x: Tensor, dims: Any) -> bool:
    """Whether PyTorch leaves most threads of a sum idle. A group with the batch in it is not."""
    dims = dims if isinstance(dims, Sequence) else [dims]
    if not dims or not all(type(dim) is int and 0 < abs(dim) < x.dim() for dim in dims):
        return False
    is_innermost = any(str(x.stride(dim)) == "1" for dim in dims)
    length = math.prod(x.shape[dim] for dim in dims)
    return not _is_at_least(length, _LONG_SUM if is_innermost else _TALL_SUM)


def _sums_few(case: Case) -> bool:
    return not case.trains and _is_short(case.x, case.arguments.get("dim"))


def _averages_small_planes(case: Case) -> bool:
    return not case.trains and _is_global(case) and _is_short(case.x, (-2, -1))


def _is_norm_the_same(case: Case) -> bool:
    """Of an infinite order and a NaN, its gradient would not be PyTorch's."""
    order = case.arguments.get("ord", case.arguments.get("p"))
    return not (case.trains and isinstance(order, float) and math.isinf(order))


def _is_at_most(sizes: Any, limit: int) -> bool:
    sizes = sizes if isinstance(sizes, Sequence) else [sizes]
    return not any(_is_at_least(size, limit + 1) for size in sizes)


def _is_window_faster(case: Case) -> bool:
    return not case.trains and _is_at_most(case.arguments["kernel_size"], _SMALL_WINDOW)


def _is_dense_inference(case: Case) -> bool:
    return not case.trains and _strides.is_contiguous(case.x) and _has_large_samples(case.x)


def _has_short_stride(case: Case) -> bool:
    """Along one axis, a long window is faster too if neighbouring ones share their values."""
    stride = case.arguments["stride"] or case.arguments["kernel_size"]
    return _is_dense_inference(case) and _is_at_most(stride, _SMALL_WINDOW)


def _is_cube_faster(case: Case) -> bool:
    is_small = _is_at_most(case.arguments["kernel_size"], _SMALL_CUBE)
    is_small &= _is_at_most(case.arguments.get("dilation", 1), 1)
    return _is_dense_inference(case) and is_small


def _has_planes(case: Case) -> bool:
    """PyTorch's CPU kernels take vectors of channels, and single values of a plane."""
    shape, strides = case.x.shape, case.x.stride()
    is_known = all(isinstance(number, int) for number in (*shape, *strides))
    return not (is_known and _probe.is_channels_last(shape, strides))


def _measures_planes(case: Case) -> bool:
    """Or anything in 16 bits."""
    is_fast = case.x.dtype == torch.float32 and case.x.dim() > 2 and not _has_planes(case)
    return bool(case.arguments["training"]) and not is_fast


def _is_global(case: Case) -> bool:
    sizes = case.arguments.get("output_size")
    return set(sizes if isinstance(sizes, Sequence) else [sizes]) == {1}


def _pools_planes(case: Case) -> bool:
    """PyTorch takes a global average for a mean, which it does well."""
    return _has_planes(case) and not _is_global(case)


def _transposes(case: Case) -> bool:
    """Our copy goes by tiles, and PyTorch's gathers single values."""
    axes = {torch.contiguous_format: -1, torch.channels_last: 1, torch.channels_last_3d: 1}
    axis = axes.get(case.arguments["memory_format"])
    if axis is None or case.x.dim() < 2:
        return False
    pairs = zip(case.x.shape, case.x.stride(), strict=True)
    is_innermost = [str(stride) == "1" and str(size) != "1" for size, stride in pairs]
    return any(is_innermost) and not is_innermost[axis] and str(case.x.shape[axis]) != "1"


def _has_large_samples(x: Tensor) -> bool:
    return _is_at_least(math.prod(x.shape[1:]), _LARGE_SAMPLE)


def _spares_losses(case: Case) -> bool:
    """PyTorch writes each value's loss, and then sums those."""
    return not case.trains and case.arguments["reduction"] != "none" and _has_large_samples(case.x)


def _is_16_bit_inference(case: Case) -> bool:
    """At twice the values for each byte, PyTorch's longer formulas and its casts fall behind."""
    is_narrow = case.x.dtype in DTYPES and case.x.dtype != torch.float32
    return not case.trains and is_narrow and _has_large_samples(case.x)


def _widens(case: Case) -> bool:
    target = case.arguments["dtype"]
    return _is_16_bit_inference(case) and getattr(target, "dtype", target) == torch.float32


def _is_strided(case: Case) -> bool:
    """PyTorch's CUDA kernels move vectors only where all tensors are dense and lie alike."""
    x, tensors = case.x, [each for each in case.arguments.values() if isinstance(each, Tensor)]
    if case.trains or not any(map(_has_large_samples, tensors)):
        return False
    if any(each.dtype not in DTYPES or each.device != x.device for each in tensors):
        return False
    if any(each.dim() > _LAUNCH_AXES for each in tensors):
        return False
    return not (_strides.is_dense(x) and all(_strides.lie_alike(each, x) for each in tensors))


def _copies_faster(case: Case) -> bool:
    """Not where it interleaves pairs, as a pixel shuffle does: we would write single values."""
    x, runs = case.x, _strides.runs_of(case.x)
    if case.trains or len(runs) > _LAUNCH_AXES:
        return False
    if case.arguments["memory_format"] is not torch.contiguous_format:
        return _transposes(case)
    if _strides.is_contiguous(x) or (len(runs) > 3 and not _is_at_least(runs[-1].size, 3)):
        return False
    return _transposes(case) or _has_large_samples(x)


def is_large_matrix(shape: Sequence[int]) -> bool:
    is_wide = len(shape) == 2 and all(_is_at_least(size, _WIDE_WEIGHT) for size in shape)
    return is_wide and _is_at_least(math.prod(shape), _LARGE_WEIGHT)


def _has_f32_matrix(case: Case) -> bool:
    weight = case.arguments["weight"]
    return weight.dtype == torch.float32 and takes_linear(weight.device.type, weight.shape)


def _each(rule: Callable[[Case], bool], names: Any) -> dict[str, Callable[[Case], bool]]:
    return dict.fromkeys(names.split() if isinstance(names, str) else names, rule)


# PyTorch takes several passes for each of these.
_COMPOSITE = _each(_always, "normalize logsumexp softsign cross_entropy causal_mask safe_softmax")
_COMPOSITE |= _each(_always, (*ROTATIONS, "seeded_dropout"))
_COMPOSITE |= _each(_spares_losses, LOSSES)
# And three or more for the gradient of these.
_COMPOSITE |= _each(_in_training, "clamp clamp_min clamp_max maximum minimum erf")


@dataclass(frozen=True)
class Device:
    lone: Mapping[str, Callable[[Case], bool]]  # when an operation by itself is ours
    has_cudnn: bool  # then a bias is a pass of its own, and tensor cores want channels-last
    has_fast_dropout: bool  # in PyTorch, which needs no launch for a seed either
    records_reductions: bool  # which spares their backward a read


DEVICES = {
    "cpu": Device(
        {
            **_COMPOSITE,
            **_each(_always, "layer_norm rms_norm group_norm instance_norm"),
            **_each(_always, "elu selu gelu silu mish softplus var std"),
            **_each(_in_inference, "tanh softmax log_softmax argmax argmin"),
            **_each(_pools_planes, POOLS),
            "batch_norm": _measures_planes,
        },
        has_cudnn=False,
        has_fast_dropout=False,
        records_reductions=False,
    ),
    "cuda": Device(
        {
            **_COMPOSITE,
            **_each(_always, "layer_norm rms_norm group_norm instance_norm glu"),
            # PyTorch multiplies dy by a softmax's result in a pass of its own.
            "softmax": lambda case: case.trains or _is_softmax_faster(case),
            "log_softmax": _is_softmax_faster,
            **_each(_always, "batch_norm max_pool1d max_pool2d"),
            **_each(_always, "amax amin var std"),
            **_each(_is_norm_the_same, "norm vector_norm linalg_norm"),
            **_each(_sums_few, "sum mean"),
            "adaptive_avg_pool2d": _averages_small_planes,
            "avg_pool1d": _has_short_stride,
            "avg_pool2d": _is_window_faster,
            **_each(_is_cube_faster, "avg_pool3d max_pool3d"),
            **_each(_copies_faster, "copy clone"),
            **_each(_is_strided, "add sub mul div"),
            **_each(_is_16_bit_inference, "gelu mish"),
            "to": _widens,
            "linear": _has_f32_matrix,
        },
        has_cudnn=True,
        has_fast_dropout=True,
        records_reductions=True,
    ),
}


def has_cudnn(device_type: str) -> bool:
    return device_type in DEVICES and DEVICES[device_type].has_cudnn


def may_take_alone(name: str) -> bool:
    return any(name in device.lone for device in DEVICES.values())


def leaves_product(name: str, device_type: str, dtype: torch.dtype) -> bool:
    """Whether PyTorch's has tensor cores or their like, which no fusion with ours makes up for."""
    if dtype != torch.float32:
        return True
    return has_cudnn(device_type) and (name != "linear" or allows_tf32("linear"))


def takes_linear(device_type: str, shape: Sequence[int]) -> bool:
    """A lone one, by the shape of its f32 weight."""
    if device_type not in DEVICES or "linear" not in DEVICES[device_type].lone:
        return False
    dtype = autocast_dtype(device_type) or torch.float32
    return is_large_matrix(shape) and not leaves_product("linear", device_type, dtype)


def takes_copy(x: Tensor) -> bool:
    """A lone contiguous one, in inference."""
    rule = DEVICES[x.device.type].lone.get("copy") if x.device.type in DEVICES else None
    case = Case({"input": x, "memory_format": torch.contiguous_format}, trains=False)
    return rule is not None and x.dtype in DTYPES and rule(case)


def is_odd_vocabulary(shape: Sequence[int]) -> bool:
    """Whether a large weight leaves a 16-bit Linear's result unaligned, but not its input."""
    is_known = len(shape) == 2 and all(type(size) is int for size in shape)
    return is_known and shape[0] >= _VOCABULARY and shape[0] % 8 != 0 and shape[1] % 8 == 0


def aligns_linear(device_type: str, shape: Sequence[int]) -> bool:
    return has_cudnn(device_type) and is_odd_vocabulary(shape)


def device_of(node: Node) -> Device | None:
    """A graph of known modules tells it only if it is matched for one."""
    if isinstance(example := example_of(node), Tensor):
        return DEVICES.get(example.device.type)
    traits = next(iter(node.graph.nodes)).meta.get("traits")
    return DEVICES.get(traits.device) if traits else None


def _is_faster(operation: Operation, value_of: Callable[[Node], Any], trains: bool) -> bool:
    """True also where that can't be told yet."""
    case = Case(map_nodes(operation.arguments, value_of), trains)
    if operation.name in BINARY and not isinstance(case.x, Tensor):  # as in 2 - x
        case.arguments["input"] = case.arguments["other"]
    tensors = [case.arguments[key] for key in ("input", "weight") if key in case.arguments]
    needed = tensors if operation.name == "linear" else tensors[:1]
    if not all(isinstance(tensor, Tensor) for tensor in needed):
        device = device_of(operation.result)
        return operation.name in device.lone if device else may_take_alone(operation.name)
    device = DEVICES.get(case.x.device.type)
    if device is None:  # the planner says why not
        return may_take_alone(operation.name)
    return operation.name in device.lone and device.lone[operation.name](case)


def changes_nothing(operation: Operation) -> bool:
    """Whether it is known to give its very input. It keeps the answer, which is slow to find."""
    if operation.is_idle is None:
        operation.is_idle = _gives_input(operation)
    return operation.is_idle


def _gives_input(operation: Operation) -> bool:
    if operation.name not in ("to", "copy"):
        return operation.name in IDLE
    before, after = (example_of(node) for node in (operation.arguments["input"], operation.result))
    if "moves" in operation.result.meta:  # a rewrite has made it, or has changed its input
        return False
    if not (isinstance(before, Tensor) and isinstance(after, Tensor)):
        return False
    is_in_place = operation.name == "to" or str(before.stride()) == str(after.stride())
    return before.dtype == after.dtype and is_in_place


def _lone(operations: Sequence[Operation]) -> Operation | None:
    """The one operation that PyTorch would launch for these. A pattern stands for several."""
    work = [operation for operation in operations if not changes_nothing(operation)]
    return work[0] if len(work) == 1 and not work[0].is_pattern else None


def is_worth_fusing(operations: Sequence[Operation], strict: bool) -> bool:
    """As far as the graph tells."""
    if strict:
        return any(operation.name not in (*IDLE, "copy") for operation in operations)
    if lone := _lone(operations):
        if "moves" in lone.result.meta:  # its input's layout is not that of the example
            return True
        return _is_faster(
            lone, example_of, getattr(example_of(lone.result), "requires_grad", False)
        )
    return not all(map(changes_nothing, operations))


def is_left(operations: Sequence[Operation], given: Mapping[Node, Any], trains: bool) -> bool:
    """Whether the inputs of a call show that it is not worth fusing after all."""
    values = dict(given)
    for operation in filter(changes_nothing, operations):
        values[operation.result] = values.get(operation.arguments["input"])
    lone = _lone(operations)
    return lone is not None and not _is_faster(lone, values.get, trains)
