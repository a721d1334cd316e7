"""Moves views before the operations whose result they rearrange.

A view of a chain's value ends the chain. Models put one between a cast or a soft cap and the loss,
between a norm of heads and the rotation, and before a quantization by groups. Moved to the inputs
of those earlier operations, it costs nothing: f(x).view(-1, n) becomes f(x.reshape(-1, n)).
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from normfuse.torch._edits import RESHAPES, example_of, is_call, is_undisturbed, shape_of
from normfuse.torch._lowering import ROTATIONS
from normfuse.torch._operations import POINTWISE, name_of, read_operation

_GOALS = ("cross_entropy", "to_8_bits", *ROTATIONS)


def _is_view(node: Node) -> bool:
    if not is_call(node, *RESHAPES, "transpose", "permute"):
        return False
    if node.target == "view" and (node.kwargs or isinstance(node.args[1], torch.dtype)):
        return False  # a reshape takes no such arguments
    before, after = example_of(node.args[0]), example_of(node)
    return (
        isinstance(before, torch.Tensor)
        and isinstance(after, torch.Tensor)
        and before.dtype == after.dtype
    )


def _keeps_rows(view: Node) -> bool:
    """Whether the last axis stays as it is."""
    before, after = shape_of(view.args[0]) or [], shape_of(view) or []
    if name_of(view) in RESHAPES:
        return bool(before) and before[-1:] == after[-1:]
    axes = view.args[1:]
    is_plain = len(axes) == 2 and all(type(axis) is int for axis in axes)
    return name_of(view) == "transpose" and is_plain and {-1, len(before) - 1}.isdisjoint(axes)


class _Region:
    """The operations that only the view uses, and that don't mind it."""

    def __init__(self, view: Node) -> None:
        result: Any = view.args[0]
        self.full = shape_of(result) or []
        self.keeps_rows = _keeps_rows(view)
        self.nodes: list[Node] = []
        for_us = {view}
        pending = {result}
        while pending:
            pending.remove(node := max(pending))
            if all(user in for_us or is_call(user, "size") for user in node.users) and self.takes(
                node
            ):
                self.nodes.insert(0, node)
                for_us.add(node)
                pending |= set(node.all_input_nodes)
        self.inputs = {s for node in self.nodes for s in node.all_input_nodes if s not in for_us}

    def is_of_rows(self, node: Node) -> bool:
        """Whether it has one value for each row."""
        return shape_of(node) == [*self.full[:-1], "1"] != self.full

    def is_unmoved(self, node: Node) -> bool:
        shape = shape_of(node)
        return shape != self.full and (not shape or (self.keeps_rows and len(shape) == 1))

    def takes(self, node: Node) -> bool:
        operation = read_operation(node)
        if not operation or operation.in_place or len(operation.nodes) > 1:
            return False
        if not (shape_of(node) == self.full or (self.keeps_rows and self.is_of_rows(node))):
            return False
        arguments = operation.arguments
        if operation.name == "mean":
            return (
                self.keeps_rows
                and arguments["dim"] in (-1, (-1,), [-1])
                and arguments["keepdim"] is True
            )
        # The first operand that has them decides the order of the result's axes.
        sources = [source for source in node.all_input_nodes if not self.is_unmoved(source)]
        return (
            (operation.name in POINTWISE or operation.name == "to")
            and all("example_value" in source.meta for source in node.all_input_nodes)
            and all(shape_of(source) == self.full or self.is_of_rows(source) for source in sources)
            and bool(sources)
            and shape_of(sources[0]) == shape_of(node)
        )


def _lift(graph: Graph, view: Node) -> None:
    region = _Region(view)
    wholes = sorted(node for node in region.inputs if not region.is_unmoved(node))
    sizes = [user for node in region.nodes for user in node.users if is_call(user, "size")]
    if not wholes or any(shape_of(node) != region.full for node in wholes):
        return
    if any(shape_of(size.args[0]) != region.full or size < wholes[0] for size in sizes):
        return
    if not is_undisturbed(region.nodes[0], view):
        return
    for size in sizes:
        size.update_arg(0, wholes[0])
    shape, viewed = shape_of(view) or [], {}
    with graph.inserting_before(view):
        for whole in wholes:
            copy = viewed[whole] = graph.node_copy(view)
            copy.update_arg(0, whole)
            copy.target = "reshape" if view.target == "view" else view.target
            copy.meta |= {"example_value": example_of(whole), "shape": shape}
    for node in region.nodes:
        node.meta["shape"] = [*shape[:-1], "1"] if region.is_of_rows(node) else shape
        view.prepend(node)
        for whole, copy in viewed.items():
            node.replace_input_with(whole, copy)
    view.replace_all_uses_with(region.nodes[-1])
    graph.erase_node(view)


def move_views_up(graph: Graph) -> None:
    """Those that lead to one of the goals by operations that we know."""
    leading: set[Node] = set()
    views = []
    for node in reversed(graph.nodes):
        operation = read_operation(node)
        if node in leading and _is_view(node):
            views.append(node)
            leading.update(node.all_input_nodes[:1])
        elif operation and operation.name in _GOALS:
            leading.add(operation.arguments["input"])
        elif operation and node in leading and operation.name in (*POINTWISE, "to", "clamp"):
            leading.update(node.all_input_nodes)
    for view in reversed(views):
        _lift(graph, view)
