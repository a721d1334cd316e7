"""Moves slices before the pointwise operations whose result they cut up.

A view of a chain's value ends the chain, and a view of its input costs nothing. So
tanh((a + b)[:n]) * (a + b)[n:] becomes tanh(a[:n] + b[:n]) * (a[n:] + b[n:]), which is one chain.
With gradients each operand is split once, so that its gradient is one concatenation.
"""

import itertools
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from normfuse.torch._edits import (
    argument,
    example_of,
    is_call,
    is_undisturbed,
    item_of,
    keeps_gradient_mode,
    shape_of,
)
from normfuse.torch._lowering import PRODUCTS
from normfuse.torch._operations import BOOKKEEPING, POINTWISE, is_pytorchs, name_of, read_operation


def _is_slice(node: Node) -> bool:
    index: Any = node.args[1] if node.target is operator.getitem else []
    items = index if isinstance(index, tuple) else (index,)
    return all(item is ... or type(item) in (slice, int) for item in items)


def _can_be_made_early(piece: Node, whole: Node) -> bool:
    """Gradients may be off by its time. And tensors without axes promote dtypes by other rules."""
    return _is_slice(piece) and shape_of(piece) != [] and keeps_gradient_mode(whole, piece)


def _is_only_read(piece: Node) -> bool:
    """Whether nothing can tell that it has become a tensor of its own."""
    readers = map(read_operation, piece.users)
    return all(r and not r.has_effects and r.name not in (*BOOKKEEPING, *PRODUCTS) for r in readers)


def _pieces_of(node: Node) -> list[list[Node]]:
    """The views that lead to each piece; or none, if anything else uses the result."""
    paths: list[list[Node]] = []
    for user in node.users:
        splits = name_of(user) in ("chunk", "split") and is_pytorchs(user)
        paths += [[user, item] for item in user.users] if splits else [[user]]
    is_plain = all(len(view.all_input_nodes) == 1 for path in paths for view in path)
    can_move = (_can_be_made_early(p[-1], node) and _is_only_read(p[-1]) for p in paths)
    return paths if is_plain and all(can_move) else []


def _is_pointwise(node: Node) -> bool:
    operation = read_operation(node)
    if operation is None or operation.in_place:
        return False
    return operation.name in POINTWISE or (
        operation.name == "to" and len(node.all_input_nodes) == 1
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
        if not paths or not _is_pointwise(node):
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


class Span(NamedTuple):
    axis: int  # from the end, as operands broadcast
    start: int
    stop: int


def _span_of_slice(index: Any, shape: list[str]) -> Span | None:
    items = list(index) if isinstance(index, tuple) else [index]
    if ... in items:
        place = items.index(...)
        items[place : place + 1] = [slice(None)] * (len(shape) - len(items) + 1)
    cuts = [(axis - len(shape), item) for axis, item in enumerate(items) if item != slice(None)]
    if len(cuts) != 1:
        return None
    axis, item = cuts[0]
    if type(item) is not slice or not shape[axis].isdigit():
        return None
    start, stop, step = item.indices(int(shape[axis]))
    return Span(axis, start, stop) if step == 1 else None


def _span_of_item(split: Node, index: Any, shape: list[str]) -> Span | None:
    axis = argument(split, 2, "dim", 0) % len(shape) - len(shape)
    if len(split.args) < 2 or type(index) is not int or not shape[axis].isdigit():
        return None
    sizes: Any = split.args[1]
    total = int(shape[axis])
    if type(sizes) is int:
        size = -(-total // sizes) if name_of(split) == "chunk" else sizes
        sizes = [min(size, total - start) for start in range(0, total, size)]
    return Span(axis, sum(sizes[:index]), sum(sizes[:index]) + sizes[index])


def span_of(piece: Node) -> tuple[Node, Span] | None:
    """The tensor that it is a range of, by a slice or a split, and which range."""
    source, index = item_of(piece)
    is_item = is_call(source, "chunk", "split")
    whole = source.args[0] if is_item else source
    shape = shape_of(whole) if isinstance(whole, Node) else None
    views = (piece, source) if is_item else (piece,)
    if not shape or "0" in shape or any(len(view.all_input_nodes) != 1 for view in views):
        return None
    if is_item:
        span = _span_of_item(source, index, shape)
    else:
        span = _span_of_slice(index, shape) if _is_slice(piece) else None
    return (whole, span) if span else None


def _spans_of(paths: list[list[Node]]) -> list[Span]:
    """Empty, unless the pieces lie along one axis of a fixed size, and are equal or disjoint."""
    found = [place[1] for path in paths if (place := span_of(path[-1]))]
    spans = [span for span in found if span.start < span.stop]
    pairs = itertools.pairwise(sorted(set(spans)))
    are_apart = all(a.axis == b.axis and a.stop <= b.start for a, b in pairs)
    return spans if are_apart and len(spans) == len(paths) else []


def _as_piece(piece: Node, whole: Node, span: Span) -> Node:
    """The whole's example still tells the dtype, and whether it needs a gradient."""
    shape = shape_of(whole) or []
    shape[span.axis] = str(span.stop - span.start)
    piece.meta |= {"example_value": example_of(whole), "shape": shape}
    return piece


def _split_before(node: Node, operand: Node, sizes: list[int], axis: int) -> Node:
    """A later operation's split serves too: a second would have a gradient of its own."""
    arguments = (operand, sizes, axis)
    for user in operand.users:
        is_same = user.target == "split" and user.args == arguments and "is_ours" in user.meta
        if is_same and is_undisturbed(node, user):
            node.prepend(user)
            return user
    split = node.graph.call_method("split", arguments)
    split.meta["is_ours"] = True
    return split


def _split_operands(graph: Graph, node: Node, spans: list[Span]) -> dict[Span, Node]:
    """The node's operation on each span of its operands. One that broadcasts there stays whole."""
    axis = spans[0].axis
    total = (shape_of(node) or [])[axis]
    edges = sorted({0, int(total), *(edge for span in spans for edge in span[1:])})
    sizes = [stop - start for start, stop in itertools.pairwise(edges)]
    pieces: dict[Span, dict[Node, Node]] = {span: {} for span in spans}
    for operand in node.all_input_nodes:
        shape = shape_of(operand) or []
        if len(shape) < -axis or shape[axis] == "1":
            continue
        split = _split_before(node, operand, sizes, axis)
        for span, replaced in pieces.items():
            item = graph.call_function(operator.getitem, (split, edges.index(span.start)))
            replaced[operand] = _as_piece(item, operand, span)
    return {span: _as_piece(_copy(graph, node, pieces[span]), node, span) for span in pieces}


def move_splits_up(graph: Graph) -> None:
    """With gradients, where the slices are parts of one split."""
    if not torch.is_grad_enabled():
        return
    for node in list(reversed(graph.nodes)):
        paths = _pieces_of(node)
        if not paths or not _is_pointwise(node):
            continue
        spans = _spans_of(paths)
        if not spans or any(example_of(operand) is None for operand in node.all_input_nodes):
            continue
        with graph.inserting_before(node):
            pieces = _split_operands(graph, node, spans)
        for path, span in zip(paths, spans, strict=True):
            path[-1].replace_all_uses_with(pieces[span])
            graph.erase_node(path[-1])
        for dead in [*node.users, node]:
            graph.erase_node(dead)
