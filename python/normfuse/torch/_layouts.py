"""Keeps the values between convolutions channels-last, where tensor cores want them so.

Given contiguous tensors, cuDNN transposes each convolution's input and result. Here a *region*, of
convolutions and the operations between them, takes a channels-last copy of each input, and hands
contiguous copies to all other code. These copies join the chains beside them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from normfuse.torch._convolutions import (
    Traits,
    channels_of,
    is_transposed,
    reader_of,
    traits_at,
    weight_of,
)
from normfuse.torch._edits import argument, example_of, is_call, shape_of
from normfuse.torch._lowering import EXTREMES, LAST, POOLS, PRODUCTS, ROTATIONS
from normfuse.torch._operations import read_operation
from normfuse.torch._private import allows_tf32
from normfuse.torch._strides import CHANNELS_LAST
from normfuse.torch._tensors import autocast_dtype

# The time of a change of layout: as a pass of its own, and what it adds to a pointwise chain.
_PASS_COST, _JOINED_COST = 1.0, 0.25

# The share of its input that each leaves, roughly.
_SHARES = dict.fromkeys(POOLS, 1 / 4)
_SHARES |= dict.fromkeys(("sum", "mean", "amax", "amin", "logsumexp", *EXTREMES), 1 / 16)
_SHARES |= {name: 1 / 16 for name in POOLS if "adaptive" in name}


def _is_in_order(node: Node) -> bool:
    """Whether PyTorch makes it contiguous. Known modules do, of inputs that all are."""
    traits = traits_at(node)
    return traits.is_in_order if traits else "example_value" not in node.meta


def _prefers_channels_last(node: Node) -> bool:
    """Some groups of several channels run many times slower in it."""
    weight = weight_of(node)
    if not weight or len(weight.shape) not in CHANNELS_LAST or read_operation(node):
        return False
    if not all(type(size) is int for size in weight.shape):
        return False
    if argument(node, 6, "groups", 1) != 1 and not _is_depthwise(node, weight):
        return False
    is_f32 = (autocast_dtype(weight.device) or weight.dtype) == torch.float32
    if (is_f32 and not allows_tf32("convolution")) or not torch.backends.cudnn.enabled:
        return False
    return _rank_of_input(node) == len(weight.shape) and _is_in_order(node)


def _rank_of_input(convolution: Node) -> int | None:
    """Among known modules, only a Flatten changes that of the first input."""
    graph, x = convolution.graph, traits_at(convolution.args[0])
    flattenings = graph.find_nodes(op="call_function", target=torch.flatten)
    if x is None and not any(node < convolution for node in flattenings):
        x = traits_at(next(iter(graph.nodes)))
    return len(x.shape) if x else None


def _is_depthwise(convolution: Node, weight: Traits) -> bool:
    groups = argument(convolution, 6, "groups", 1)
    is_plain = len(weight.shape) == 4 and not is_transposed(convolution)
    return is_plain and groups != 1 and weight.shape[:2] == (groups, 1)


def _saving(convolution: Node, weight: Traits) -> float:
    """What channels-last saves, in changes of layout of its input and result; from an H200."""
    inputs = channels_of(convolution, weight)[0]
    if math.prod(weight.shape[2:]) == 1 or inputs == 1:  # the same product in either layout
        return 0
    if _is_depthwise(convolution, weight) or inputs <= 4:
        return 1.4
    has_own_kernel = inputs < 16 and len(weight.shape) == 4 and not is_transposed(convolution)
    return -0.3 if has_own_kernel else 0.95


def _carrier(user: Node, value: Node, rank: int | None) -> Node | None:
    """The node with the user's result, if the value's layout changes nothing else but that.

    `rank` is that of the convolutions. A pooling in 3-D refuses the channels-last format of 2-D.
    """
    if _prefers_channels_last(user):
        return user if user.args[0] is value else None
    operation = reader_of(user)
    if not operation or operation.name in (*LAST, *PRODUCTS, *ROTATIONS, "copy", "clone"):
        return None
    if operation.name in POOLS and operation.name.endswith("3d") and rank != 5:
        return None
    if (
        operation.indices
        or operation.name == "seeded_dropout"
        or not _is_in_order(operation.result)
    ):
        return None
    may_share = operation.in_place or operation.name == "to"
    is_alone = operation.arguments["input"] is value and len(value.users) == 1
    return operation.result if is_alone or not may_share else None


def _reads_values(user: Node) -> bool:
    is_attribute = user.target is getattr and user.args[1] in ("shape", "dtype", "device", "ndim")
    return not (is_attribute or is_call(user, "size", "dim"))


@dataclass(eq=False)
class _Region:
    convolutions: list[Node] = field(default_factory=list)
    exits: dict[Node, bool] = field(default_factory=dict)  # whether each follows a statistic
    gain: float = 0  # in changes of layout of one channel of its first input


def _measure(convolution: Node, weight: Traits, given: float | None) -> tuple[float, float]:
    """The sizes of its input and of its result, given the first if that lies in a region."""
    inputs, outputs = channels_of(convolution, weight)
    stride: Any = argument(convolution, 3, "stride", 1)
    steps = stride if isinstance(stride, Sequence) else [stride] * (len(weight.shape) - 2)
    area = math.prod(step for step in steps if type(step) is int)
    size = given or inputs
    return size, size * outputs / inputs * (area if is_transposed(convolution) else 1 / area)


def _is_outside(operand: Node, result: Node, regions: dict[Node, _Region]) -> bool:
    """Whether it is a contiguous tensor as large as the result, such as a block's residual."""
    is_inside = operand in regions and operand not in regions[operand].exits
    return not is_inside and shape_of(operand) == shape_of(result) is not None


def _find_regions(graph: Graph) -> list[_Region]:
    regions: dict[Node, _Region] = {}  # of each node that has a channels-last input, or makes one
    arriving: dict[Node, float] = {}  # the size of the largest of those inputs
    measured: set[Node] = set()  # those whose chain has more than pointwise steps
    for node in graph.nodes:
        is_mixed = False
        if _prefers_channels_last(node) and (weight := weight_of(node)):
            region = regions.setdefault(node, _Region())
            given, size = _measure(node, weight, arriving.get(node))
            region.convolutions.append(node)
            region.gain += _saving(node, weight) * (given + size)
            region.gain -= 0 if node in arriving else _PASS_COST * given
        elif node in arriving and (operation := read_operation(node)):
            size = arriving[node] * _SHARES.get(operation.name, 1)
            if not operation.is_pointwise or not measured.isdisjoint(operation.inputs):
                measured.add(node)
            is_mixed = any(_is_outside(each, node, regions) for each in operation.inputs)
        else:
            continue
        region = regions[node]
        rank = _rank_of_input(region.convolutions[0])
        carriers = [_carrier(user, node, rank) for user in node.users if _reads_values(user)]
        if node in measured:  # its chain is slow on a second layout
            operands = {
                each for carrier in filter(None, carriers) for each in carrier.all_input_nodes
            }
            is_mixed |= any(_is_outside(each, node, regions) for each in operands)
        if is_mixed or None in carriers:
            region.exits[node] = node in measured
            region.gain -= size * (_PASS_COST if node in measured else _JOINED_COST)
            continue
        for carrier in filter(None, carriers):
            arriving[carrier] = max(size, arriving.get(carrier, 0))
            if (other := regions.setdefault(carrier, region)) is not region:
                region.convolutions += other.convolutions
                region.exits |= other.exits
                region.gain += other.gain
                regions |= {each: region for each, old in regions.items() if old is other}
    return list(dict.fromkeys(regions.values()))


def _copy_of(graph: Graph, node: Node, method: str, memory_format: torch.memory_format) -> Node:
    copy = graph.call_method(method, (node,), {"memory_format": memory_format})
    copy.meta |= {key: node.meta[key] for key in ("example_value", "module") if key in node.meta}
    copy.meta["moves"] = True
    return copy


def _convert(graph: Graph, region: _Region) -> None:
    """PyTorch makes some statistics' results contiguous, which their chains must not."""
    rank = _rank_of_input(region.convolutions[0]) or 0
    for node, is_measured in region.exits.items():
        users, last = list(node.users), node
        with graph.inserting_before(node.next):
            if is_measured and (example_of(node) is None or example_of(node).dim() == rank):
                last = _copy_of(graph, node, "contiguous", CHANNELS_LAST[rank])
            last = _copy_of(graph, last, "clone", torch.contiguous_format)
        for user in users:
            user.replace_input_with(node, last)
    for node in region.convolutions:
        x: Any = node.args[0]
        layout = CHANNELS_LAST[_rank_of_input(node) or 0]
        with graph.inserting_before(node):
            node.update_arg(0, _copy_of(graph, x, "contiguous", layout))


def _may_be_channels_last(node: Node) -> bool:
    traits = traits_at(node)
    if traits is None or traits.is_in_order:
        return False
    example = example_of(node)
    return example is None or (example.dim() in CHANNELS_LAST and str(example.stride(1)) == "1")


def use_channels_last(graph: Graph) -> None:
    """Not with gradients: a convolution would keep the copy, and the layer before the original."""
    if torch.is_grad_enabled() or not any(map(weight_of, graph.nodes)):
        return
    if any(map(_may_be_channels_last, graph.find_nodes(op="placeholder"))):
        return
    for region in _find_regions(graph):
        if region.gain > 0:
            _convert(graph, region)
