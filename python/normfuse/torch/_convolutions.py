"""Convolutions that cuDNN runs. PyTorch adds their bias in a pass, which a chain can spare."""

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from normfuse.torch import _plain, _rules
from normfuse.torch._aliases import CONVOLUTIONS
from normfuse.torch._edits import argument, example_of, is_call, is_undisturbed, shape_of
from normfuse.torch._lowering import PRODUCTS
from normfuse.torch._operations import Operation, name_of, read_operation
from normfuse.torch._permutations import axes_of_permutation
from normfuse.torch._tensors import DTYPES


class Traits(NamedTuple):
    """What the rewrites need of a tensor. Those of known modules' inputs are in meta["traits"]."""

    device: str
    dtype: torch.dtype
    shape: tuple[Any, ...]
    is_in_order: bool  # contiguous, with the usual strides for axes of size 1 too
    requires_grad: bool


def traits_of(tensor: Any) -> Traits | None:
    """None for what no chain could take."""
    if type(tensor).__name__ not in ("Tensor", "Parameter", "FakeTensor"):
        return None
    if tensor.dtype not in DTYPES or tensor.layout != torch.strided or tensor.is_nested:
        return None
    shape, strides = tuple(tensor.shape), tensor.stride()
    is_in_order = tensor.is_contiguous() and all(
        str(strides[i]) == str(strides[i + 1] * shape[i + 1] if i + 1 < len(shape) else 1)
        for i, size in enumerate(shape)
        if type(size) is int and size == 1
    )
    return Traits(tensor.device.type, tensor.dtype, shape, is_in_order, tensor.requires_grad)


def traits_at(node: Any) -> Traits | None:
    return node.meta.get("traits") or traits_of(example_of(node)) if type(node) is Node else None


def weight_of(node: Node) -> Traits | None:
    """If the node is a convolution, on a device where cuDNN runs it."""
    weight = traits_at(argument(node, 1, "weight")) if is_call(node, *CONVOLUTIONS) else None
    return weight if weight and _rules.has_cudnn(weight.device) else None


def is_transposed(convolution: Node) -> bool:
    return "transpose" in name_of(convolution)


def channels_of(convolution: Node, weight: Traits) -> tuple[Any, Any]:
    """Those of its input and of its result."""
    groups = example_of(argument(convolution, 6, "groups", 1))
    pair = (weight.shape[1] * groups, weight.shape[0])
    return (pair[1], pair[0]) if is_transposed(convolution) else pair


def reader_of(user: Node) -> Operation | None:
    """The operation that the node is, or begins: that of max(x, dim) belongs to an item of it."""
    items = [item for item in user.users if user in item.meta.get("extreme", ())[:1]]
    return read_operation(items[0] if items else user)


def _after_views(node: Node, axis: int) -> tuple[Node, int]:
    """Follows a result through the views that only move its channels, at `axis` from the end."""
    while len(node.users) == 1 and shape_of(node) and is_undisturbed(node, max(node.users)):
        (view,) = node.users
        rank = len(shape_of(node) or ())
        if axes := axes_of_permutation(view):
            axis = axes.index(rank + axis) - rank
        elif is_call(view, "flatten") and view.args[1:] == (rank + axis + 1,) and not view.kwargs:
            axis = -2
        else:
            break
        node = view
    return node, axis


def _leads_into_chain(node: Node) -> bool:
    for user in sorted(node.users):
        reader = reader_of(user)
        if not reader or reader.name != "dtype":
            return reader is not None and reader.name not in ("copy", *PRODUCTS)
    return False


def split_bias(node: Node, weight: Traits, result: Node, axis: int) -> None:
    """Adds the convolution's bias to `result`, a view whose channels are at `axis` from the end."""
    graph, bias = node.graph, argument(node, 2, "bias")
    traits = traits_at(bias)
    if not traits or traits[:2] != weight[:2]:
        return
    if str(traits.shape) != str(channels_of(node, weight)[1:]):
        return
    if len(node.args) > 2:
        node.update_arg(2, None)
    else:
        node.update_kwarg("bias", None)
    shape = [-1, *[1] * (-1 - axis)]
    if len(shape) > 1:
        with graph.inserting_before(node):
            source, bias = bias, graph.call_method("view", (bias, shape))
        if "example_value" in source.meta:
            bias.meta["example_value"] = example_of(source).view(shape)
    with graph.inserting_after(result):
        total = graph.call_function(_plain.add_bias)
    result.replace_all_uses_with(total)
    total.args = (result, bias)
    total.meta |= {k: result.meta[k] for k in ("example_value", "module") if k in result.meta}


def split_biases(graph: Graph) -> None:
    """Those of the convolutions that PyTorch runs, wherever a chain follows."""
    for node in list(graph.nodes):
        if (weight := weight_of(node)) and not read_operation(node):
            result, axis = _after_views(node, 1 - len(weight.shape))
            if _leads_into_chain(result):
                split_bias(node, weight, result, axis)
