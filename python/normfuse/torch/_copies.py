"""Copies that PyTorch makes inside other calls, or should make, as operations of their own.

A chain can then take them. Its copy of a strided tensor moves whole vectors, and PyTorch's on a GPU
single values. This is for inference: with gradients each would cost the host a node in Python.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normfuse.torch import _rules
from normfuse.torch._edits import argument, example_of, is_call, shape_of
from normfuse.torch._tensors import DTYPES

_ATTENTION_INPUTS = ("query", "key", "value", "attn_mask")

# PyTorch's fused attention takes heads whose size is a multiple of this.
_HEAD_VECTOR = 8


def _tensor_at(node: Any) -> Tensor | None:
    """Its example, if no rewrite has changed the shape and nothing needs its gradient."""
    example = example_of(node) if type(node) is Node and "shape" not in node.meta else None
    is_plain = type(example).__name__ == "FakeTensor" and example.layout == torch.strided
    return example if is_plain and not (example.requires_grad and torch.is_grad_enabled()) else None


def _copy_of(graph: Graph, node: Node, place: Node) -> Node:
    copy = graph.call_method("contiguous", (node,))
    example = torch.empty_like(example_of(node), memory_format=torch.contiguous_format)
    copy.meta |= {"example_value": example, "module": place.meta.get("module", "")}
    return copy


def _copy_before(node: Node, operand: Node) -> None:
    with node.graph.inserting_before(node):
        node.replace_input_with(operand, _copy_of(node.graph, operand, node))


def _is_copy(made: Tensor, source: Tensor) -> bool:
    return made.untyped_storage() is not source.untyped_storage()


def _spell_reshape(node: Node) -> None:
    source: Any = node.args[0]
    before, after = _tensor_at(source), _tensor_at(node)
    if before is None or after is None or not _rules.takes_copy(before):
        return
    if _is_copy(after, before):
        _copy_before(node, source)


def _spell_matmul(node: Node) -> None:
    """It copies a factor whose batch axes it can't join."""
    batch = (shape_of(node) or [])[:-2]
    factors: list[Any] = [*dict.fromkeys(node.args)]
    if len(batch) < 2 or any((shape_of(factor) or [])[:-2] != batch for factor in factors):
        return
    for factor in factors if _tensor_at(node) is not None else ():
        x = _tensor_at(factor)
        if x is not None and _rules.takes_copy(x) and _is_copy(x.flatten(0, -3), x):
            _copy_before(node, factor)


def _first_dense_use(node: Node) -> Node:
    """The node; or the copy or reshape by which alone its transposed result is seen."""
    last = node
    while len(last.users) == 1 and is_call(user := next(iter(last.users)), "transpose", "permute"):
        last = user
    user = next(iter(last.users)) if len(last.users) == 1 and last is not node else node
    made, source = _tensor_at(user), _tensor_at(last)
    is_copy = made is not None and source is not None and _is_copy(made, source)
    return user if is_copy and is_call(user, "contiguous", "reshape") and not user.kwargs else node


def _spell_attention(node: Node) -> None:
    """One input with a strided last axis, such as T5's bias, keeps PyTorch from its fused kernels.

    Their result may lie in another order, so it is put back before other code can see it.
    """
    result, device = _tensor_at(node), _rules.device_of(node)
    if result is None or not (device and device.has_cudnn) or result.dtype not in DTYPES:
        return
    given = [argument(node, index, name) for index, name in enumerate(_ATTENTION_INPUTS)]
    inputs = {each: example_of(each) for each in given if each is not None}
    heads = [example_of(each).shape[-1] for each in given[:3]]
    if result.dim() != 4 or any(type(size) is not int or size % _HEAD_VECTOR for size in heads):
        return
    if argument(node, 4, "dropout_p", 0) != 0 or any(_tensor_at(each) is None for each in inputs):
        return
    strided = [
        each
        for each, x in inputs.items()
        if x.dim() and str(x.stride(-1)) != "1" and str(x.shape[-1]) != "1"
    ]
    if not strided or not result.is_contiguous():
        return
    for each in strided:
        _copy_before(node, each)
    seen = _first_dense_use(node)
    users = list(seen.users)
    with node.graph.inserting_before(seen.next):
        dense = _copy_of(node.graph, seen, node)
    for user in users:
        user.replace_input_with(seen, dense)


def spell_copies(graph: Graph) -> None:
    for node in list(graph.nodes):
        if is_call(node, "scaled_dot_product_attention"):
            _spell_attention(node)
        elif is_call(node, "reshape", "flatten"):
            _spell_reshape(node)
        elif is_call(node, "matmul") and not node.kwargs:
            _spell_matmul(node)
