"""Copies that PyTorch makes inside other calls, as operations of their own.

A chain can then take them. Its copy of a strided tensor moves whole vectors, and PyTorch's on a GPU
single values. This is for inference: with gradients each would cost the host a node in Python.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from normfuse.torch import _rules
from normfuse.torch._aliases import MATRIX_PRODUCTS
from normfuse.torch._edits import example_of, is_call, shape_of
from normfuse.torch._private import is_transformed


def constant_at(node: Any) -> Tensor | None:
    """Its example, if no rewrite has changed the shape and nothing needs its gradient."""
    x: Any = example_of(node) if type(node) is Node and "shape" not in node.meta else None
    is_plain = type(x).__name__ == "FakeTensor" and x.layout == torch.strided
    return x if is_plain and not x.requires_grad else None


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def is_copy(node: Node, source: Node) -> bool:
    """Whether it is known to be no view of the source."""
    made, x = constant_at(node), constant_at(source)
    return made is not None and x is not None and not _shares_memory(made, x)


def copy_of(node: Node, place: Node) -> Node:
    """A contiguous one, which a report shows in the module of `place`."""
    copy = node.graph.call_method("contiguous", (node,))
    example = torch.empty_like(example_of(node), memory_format=torch.contiguous_format)
    copy.meta |= {"example_value": example, "module": place.meta.get("module", "")}
    return copy


def detach(x: Tensor) -> Tensor:
    """By its name, the matcher knows that the two share memory."""
    return x if is_transformed() else x.detach()


def hide_view(node: Node) -> None:
    """It has become a view of a copy, and autograd forbids some in-place operations on views."""
    users = [user for user in node.users if not is_call(user, *MATRIX_PRODUCTS)]
    if users:
        with node.graph.inserting_after(node):
            hidden = node.graph.call_function(detach, (node,))
        hidden.meta["example_value"] = example_of(node)
        for user in users:
            user.replace_input_with(node, hidden)


def _copied_factors(product: Node) -> list[Node]:
    """Those whose batch axes it can't join."""
    batch = (shape_of(product) or [])[:-2] if constant_at(product) is not None else []
    if len(batch) < 2 or any((shape_of(factor) or [])[:-2] != batch for factor in product.args):
        return []
    examples = {factor: constant_at(factor) for factor in product.all_input_nodes}
    dtype = example_of(product).dtype  # under autocast, it copies them only after their casts
    known = {factor: x for factor, x in examples.items() if x is not None and x.dtype == dtype}
    return [factor for factor, x in known.items() if not _shares_memory(x.flatten(0, -3), x)]


def _copy_for(node: Node, source: Node) -> bool:
    """Whether the copy is ours."""
    if is_ours := _rules.takes_copy(example_of(source)):
        with node.graph.inserting_before(node):
            node.replace_input_with(source, copy_of(source, node))
    return is_ours


def spell_copies(node: Node) -> None:
    if is_call(node, "reshape", "flatten") and is_copy(node, source := node.all_input_nodes[0]):
        if _copy_for(node, source):
            hide_view(node)
    elif is_call(node, "matmul") and not node.kwargs:
        for factor in _copied_factors(node):
            _copy_for(node, factor)
