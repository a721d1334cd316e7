"""Copies that PyTorch makes inside other calls, as operations of their own.

A chain can then take them. Its copy of a strided tensor moves whole vectors, and PyTorch's on a GPU
single values. This is for inference: with gradients each would cost the host a node in Python.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normfuse.torch import _rules
from normfuse.torch._edits import example_of, is_call, shape_of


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


def _copied_factors(product: Node) -> list[Node]:
    """Those whose batch axes it can't join."""
    batch = (shape_of(product) or [])[:-2] if constant_at(product) is not None else []
    if len(batch) < 2 or any((shape_of(factor) or [])[:-2] != batch for factor in product.args):
        return []
    examples = {factor: constant_at(factor) for factor in product.all_input_nodes}
    known = {factor: x for factor, x in examples.items() if x is not None}
    return [factor for factor, x in known.items() if not _shares_memory(x.flatten(0, -3), x)]


def spell_copies(graph: Graph, node: Node) -> None:
    copied: list[Any] = []
    if is_call(node, "reshape", "flatten") and is_copy(node, node.all_input_nodes[0]):
        copied = node.all_input_nodes[:1]
    elif is_call(node, "matmul") and not node.kwargs:
        copied = _copied_factors(node)
    for source in copied:
        if _rules.takes_copy(example_of(source)):
            with graph.inserting_before(node):
                node.replace_input_with(source, copy_of(source, node))
