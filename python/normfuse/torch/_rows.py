"""Keeps the values between PyTorch's Linears as matrices of rows, in training.

PyTorch views a Linear's input as a matrix, and its result as a batch again. Each view is a node of
autograd's graph, and costs the host as much as a small kernel. Those that undo each other go here.
"""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse.torch import _plain, _strides
from normfuse.torch._convolutions import traits_at
from normfuse.torch._edits import (
    example_of,
    has_true_examples,
    is_call,
    needs_gradient,
    replace,
    shape_of,
)
from normfuse.torch._operations import POINTWISE, is_tensor, read_operation
from normfuse.torch._private import changes_mode, reshape_own

_ELEMENTWISE = POINTWISE | {"to", "seeded_dropout"}


def _is_batch(node: Any) -> bool:
    """Whether it is a contiguous tensor with several leading axes, whose example is still right."""
    traits = traits_at(node)
    if traits is None or "shape" in node.meta or "moves" in node.meta or len(traits.shape) < 3:
        return False
    is_known = type(traits.shape[-1]) is int and "0" not in map(str, traits.shape)
    return is_known and _strides.is_contiguous(example_of(node))


def _is_linear(node: Node) -> bool:
    if node.target is not F.linear or node.kwargs or not needs_gradient(node):
        return False
    x, *factors = node.args
    ranks = [len(shape_of(f) or ()) if traits_at(f) else 0 for f in factors if f is not None]
    return _is_batch(x) and _is_batch(node) and ranks in ([2], [2, 1])


def _is_reshape(node: Node) -> bool:
    """One that names all its sizes, and so takes an input of any shape."""
    if not is_call(node, "view", "reshape") or "shape" in node.meta:
        return False
    has_dtype = any(isinstance(each, torch.dtype) for each in (*node.args, *node.kwargs.values()))
    return bool(not has_dtype and traits_at(node.args[0]) and traits_at(node))


def _large_operands(node: Node) -> list[Node] | None:
    """Those of an elementwise operation, unless one is broadcast over only some leading axes."""
    operation = read_operation(node)
    if node.target is not F.dropout and not (operation and operation.name in _ELEMENTWISE):
        return None
    tensors = [source for source in node.all_input_nodes if is_tensor(source)]
    if any(shape_of(source) is None for source in tensors):
        return None
    large = [source for source in tensors if len(shape_of(source) or ()) > 1]
    return large if large and all(shape_of(each) == shape_of(node) for each in large) else None


def _sizes_of(node: Node) -> list[int] | None:
    """For a view. One of them may vary."""
    sizes = [size if type(size) is int else -1 for size in example_of(node).shape]
    return sizes if sizes.count(-1) <= 1 else None


def _find_matrices(graph: Graph, linears: Collection[Node], written: Collection[Node]) -> set[Node]:
    """The values that can be made as matrices, and that all their users can take so."""
    batches = [node for node in graph.nodes if _is_batch(node) and needs_gradient(node)]
    operands = {node: large for node in batches if (large := _large_operands(node))}
    found = {node for node in batches if node in linears or node in operands}
    found |= {node for node in batches if _is_reshape(node) and node not in written}  # or a copy

    def takes(user: Node) -> bool:
        if user in linears:
            return user in found or _sizes_of(user) is not None
        return _is_reshape(user) or user in found

    pending = sorted(found)
    while pending:
        node = pending.pop()
        can_be_made = found.issuperset(operands.get(node, ()))
        if node in found and not (can_be_made and all(map(takes, node.users))):
            found.remove(node)
            pending += [*node.users, *node.all_input_nodes]
    return found


def keep_as_rows(graph: Graph, in_chains: Collection[Node], written: Collection[Node]) -> None:
    """A chain keeps its inputs and outputs, and some of them get another shape."""
    # A view that is made without gradients still says that it needs one.
    if not has_true_examples(graph) or any(changes_mode(node.target) for node in graph.nodes):
        return
    linears = {node for node in graph.nodes if node not in in_chains and _is_linear(node)}
    matrices = _find_matrices(graph, linears, written) if linears else set()
    flattened: dict[Node, Node] = {}
    for node in sorted(matrices | linears):
        x: Any = node.args[0]
        if node in matrices and _is_reshape(node):
            width, source = example_of(node).shape[-1], example_of(x)
            is_matrix = x in matrices or (source.dim() == 2 and "shape" not in x.meta)
            if is_matrix and (shape_of(x) or [])[-1] == str(width):
                replace(node, _plain.identity, x)
            else:
                replace(node, torch.reshape, x, (-1, width))
        elif node in linears and node in matrices and x not in matrices:
            if x not in flattened or x in written:
                with graph.inserting_before(node):
                    flattened[x] = graph.call_function(torch.flatten, (x, 0, -2))
            node.update_arg(0, flattened[x])
        elif node in linears and node not in matrices and x in matrices:
            with graph.inserting_before(node):
                product = graph.call_function(F.linear, node.args)
            replace(node, reshape_own, product, _sizes_of(node))
