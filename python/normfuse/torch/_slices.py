"""Moves slices before the pointwise operations whose result they cut up.

A view of a chain's value ends the chain, and a view of its input costs nothing. So
tanh((a + b)[:n]) * (a + b)[n:] becomes tanh(a[:n] + b[:n]) * (a[n:] + b[n:]), which is one chain.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from normfuse.torch._edits import shape_of
from normfuse.torch._lowering import PRODUCTS
from normfuse.torch._operations import BOOKKEEPING, is_pytorchs, name_of, read_operation
from normfuse.torch._views import POINTWISE


def _is_slice(node: Node) -> bool:
    index: Any = node.args[1] if node.target is operator.getitem else []
    items = index if isinstance(index, tuple) else (index,)
    return all(item is ... or type(item) in (slice, int) for item in items)


def _is_only_read(piece: Node) -> bool:
    """Whether nothing can tell that it has become a tensor of its own."""
    readers = map(read_operation, piece.users)
    return all(r and not r.in_place and r.name not in (*BOOKKEEPING, *PRODUCTS) for r in readers)


def _pieces_of(node: Node) -> list[list[Node]]:
    """The views that lead to each piece; or none, if anything else uses the result."""
    paths: list[list[Node]] = []
    for user in node.users:
        splits = name_of(user) in ("chunk", "split") and is_pytorchs(user)
        paths += [[user, item] for item in user.users] if splits else [[user]]
    is_plain = all(len(view.all_input_nodes) == 1 for path in paths for view in path)
    return (
        paths if is_plain and all(_is_slice(p[-1]) and _is_only_read(p[-1]) for p in paths) else []
    )


def _copy(graph: Graph, node: Node, replaced: dict[Node, Node]) -> Node:
    copy = graph.node_copy(node, lambda source: replaced.get(source, source))
    copy.meta.pop("example_value", None)
    return copy


def _cut_operands(graph: Graph, node: Node, whole: Node, path: list[Node]) -> Node:
    """The node's operation on one piece of each operand."""
    pieces = {}
    for operand in filter(shape_of, node.all_input_nodes):
        view = operand
        if shape_of(operand) != shape_of(whole):
            view = graph.call_method("expand_as", (operand, whole))
        for step in path:
            view = _copy(graph, step, {step.all_input_nodes[0]: view})
        pieces[operand] = view
    return _copy(graph, node, pieces)


def move_slices_up(graph: Graph) -> None:
    """Only without gradients: PyTorch's backward of each slice fills a whole tensor."""
    if torch.is_grad_enabled():
        return
    for node in list(reversed(graph.nodes)):
        paths = _pieces_of(node)
        operation = read_operation(node) if paths else None
        if not operation or operation.in_place or operation.name not in POINTWISE:
            continue
        wholes = [n for n in node.all_input_nodes if shape_of(n) == shape_of(node)]
        if not wholes or not shape_of(node):
            continue
        for path in paths:
            with graph.inserting_before(node):
                path[-1].replace_all_uses_with(_cut_operands(graph, node, wholes[0], path))
            graph.erase_node(path[-1])
        for dead in [*node.users, node]:
            graph.erase_node(dead)
