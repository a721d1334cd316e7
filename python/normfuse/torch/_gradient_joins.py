"""Lets a chain's backward do what autograd would do in passes of its own.

Autograd adds up the gradients of a value that is used twice, and concatenates those of a tensor's
pieces. For either, the chain gets one more operation, an identity, by which it has the tensor.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from normfuse.torch import _aliases, _operations, _plain
from normfuse.torch._edits import example_of, needs_gradient, shape_of
from normfuse.torch._lowering import LAST, PRODUCTS
from normfuse.torch._operations import BOOKKEEPING, Operation
from normfuse.torch._parts import cut
from normfuse.torch._rules import is_worth_fusing
from normfuse.torch._slices import Span, span_of


class Pieces(NamedTuple):
    """Those that make up a tensor, in their order along an axis."""

    nodes: list[Node]
    axis: int


def _add_identity(group: list[Operation], reader: Operation, source: Node) -> Node:
    """Right after the reader, so that no cut of the chain parts the two."""
    with source.graph.inserting_after(reader.result):
        node = source.graph.call_function(_plain.identity, (source,))
    node.meta |= {key: source.meta[key] for key in ("example_value", "shape") if key in source.meta}
    node.meta |= {"memory": source.meta["memory"], "is_asked": False, "is_tensor": True}
    node.meta["operation"] = Operation("identity", {"input": source}, [node])
    group.insert(group.index(reader) + 1, node.meta["operation"])
    return node


def _only_reads(user: Node, x: Node) -> bool:
    """Whether it neither writes x nor hands it on."""
    if operation := _operations.recognize(user):
        is_written = operation.in_place and operation.arguments["input"] is x
        return not is_written and operation.name not in BOOKKEEPING
    return _aliases.allocates(user)


def _depend_on(users: Sequence[Node], nodes: Sequence[Node]) -> bool:
    """Whether each user's gradient reaches the nodes too, so that their backward runs anyway."""
    reached, node = set(nodes), nodes[-1]
    while node < users[-1]:
        node = node.next
        if needs_gradient(node) or "example_value" not in node.meta or _is_several(node):
            reached |= {node} if not reached.isdisjoint(node.all_input_nodes) else set()
    return reached.issuperset(users)


def _is_several(node: Node) -> bool:
    return isinstance(example_of(node), tuple | list)


def _pass_on_input(group: list[Operation], operations: dict[Node, Operation]) -> None:
    """Later operations take the chain's input from the chain, which so gets their gradient."""
    first, nodes = group[0], sorted(node for operation in group for node in operation.nodes)
    x = first.arguments["input"]
    if not needs_gradient(x) or first.name in (*PRODUCTS, *LAST, "glu") or x in nodes:
        return
    later = sorted(user for user in x.users if user > nodes[-1] and needs_gradient(user))
    inputs = {source for operation in group for source in operation.inputs} - {x, *nodes}
    if not later or any(shape_of(source) == shape_of(x) for source in inputs):
        return
    if _aliases.is_written_after(x, x) or not all(_only_reads(user, x) for user in later):
        return
    # A pattern's nodes must go on sharing their input.
    readers = [o for o in operations.values() if not set(later).isdisjoint(o.nodes)]
    if any(o.is_pattern for o in readers) or not _depend_on(later, nodes):
        return
    alias = _add_identity(group, first, x)
    alias.meta["is_passed_on"] = True
    for user in later:
        user.replace_input_with(x, alias)
    for operation in readers:
        operation.arguments = {k: alias if v is x else v for k, v in operation.arguments.items()}


def _fill(spans: Sequence[Span], whole: Node) -> bool:
    size = (shape_of(whole) or [])[spans[0].axis]
    is_joined = all(a.axis == b.axis and a.stop == b.start for a, b in itertools.pairwise(spans))
    return is_joined and spans[0].start == 0 and str(spans[-1].stop) == size


def _take_wholes(group: list[Operation]) -> None:
    """Where only the chain reads a tensor's pieces, it writes their gradients side by side."""
    nodes = {node for operation in group for node in operation.nodes}
    found: dict[Node, dict[Node, Span]] = {}
    for piece in (source for operation in group for source in operation.inputs):
        is_own = piece not in nodes and nodes.issuperset(piece.users) and needs_gradient(piece)
        if is_own and (place := span_of(piece)):
            found.setdefault(place[0], {})[piece] = place[1]
    for whole, spans in found.items():
        pieces = sorted(spans, key=spans.__getitem__)
        reader = next(o for o in group if not spans.keys().isdisjoint(o.inputs))
        if reader.name in (*PRODUCTS, *LAST) or _aliases.is_written_after(whole, whole):
            continue
        if len(pieces) > 1 and _fill([spans[piece] for piece in pieces], whole):
            _add_identity(group, reader, whole).meta["pieces"] = Pieces(
                pieces, spans[pieces[0]].axis
            )


def join_gradients(groups: Sequence[list[Operation]], operations: dict[Node, Operation]) -> None:
    """In each part of a group that becomes a node of autograd's graph."""
    for group in groups if torch.is_grad_enabled() else ():
        nodes = {node for operation in group for node in operation.nodes}
        parts = cut(group, [node for node in nodes if not nodes.issuperset(node.users)])
        for part in parts:
            if is_worth_fusing(part, strict=False):
                _pass_on_input(part, operations)
                _take_wholes(part)
        group[:] = itertools.chain(*parts)
