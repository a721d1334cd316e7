"""Decides, before chains are formed, which of a graph's products may be in one."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normfuse.torch import _rules
from normfuse.torch._convolutions import reader_of, traits_at
from normfuse.torch._edits import argument, example_of, is_call, shape_of
from normfuse.torch._lowering import PRODUCTS
from normfuse.torch._operations import name_of
from normfuse.torch._tensors import autocast_dtype


def _is_only_pooled(node: Node) -> bool:
    """Whether a sum over whole planes follows, with which the library never convolves."""
    padding = argument(node, 4, "padding", 0)
    reader = reader_of(next(iter(node.users))) if len(node.users) == 1 else None
    if not reader or any(padding if isinstance(padding, Sequence) else [padding]):
        return False
    if reader.name == "adaptive_avg_pool2d":
        return reader.arguments["output_size"] in (1, (1, 1), [1, 1])
    if reader.name not in ("sum", "mean"):
        return False
    dim, rank = reader.arguments["dim"], len(shape_of(node) or ())
    axes = dim if isinstance(dim, Sequence) else [dim]
    listed = {axis % rank for axis in axes if rank and type(axis) is int}
    return dim is None or {rank - 2, rank - 1} <= listed


def _trains(node: Node) -> bool:
    if isinstance(example := example_of(node), Tensor):
        return example.requires_grad
    inputs = (traits_at(each) for each in node.graph.find_nodes(op="placeholder"))
    return torch.is_grad_enabled() and any(traits and traits.requires_grad for traits in inputs)


def _is_pytorchs(node: Node) -> bool:
    name, weight = name_of(node), traits_at(argument(node, 1, "weight"))
    if weight is None or (name != "linear" and _is_only_pooled(node) and not _trains(node)):
        return False
    example = example_of(node)
    dtype = (autocast_dtype(weight.device) or weight.dtype) if example is None else example.dtype
    return _rules.leaves_product(name, weight.device, dtype)


def _is_ours_alone(node: Node) -> bool:
    weight = traits_at(argument(node, 1, "weight")) if name_of(node) == "linear" else None
    return weight is not None and _rules.takes_linear(weight.device, weight.shape)


def sort_products(graph: Graph, strict: bool) -> None:
    """With gradients one stands alone, so that the operations around it find each other.

    A product's input is written to memory in any case. So a large one begins a chain, and the
    tensors of the chain before it can be freed.
    """
    for node in graph.nodes:
        if not is_call(node, *PRODUCTS):
            continue
        if not strict and _is_pytorchs(node):
            node.meta["is_left"] = True
        elif getattr(example_of(node), "requires_grad", False):
            node.meta["stands_alone"] = True
        elif _is_ours_alone(node):
            node.meta["begins_chain"] = True
