"""`q, k, v = x` is one unbind in PyTorch, which Dynamo records as an index for each part.

The backward of an index fills a tensor of x's size, and autograd then adds them all. That of an
unbind is one stack. Where x is a permutation, as of attention's packed q, k and v, autograd would
then copy that stack back into order. So the parts are taken before the permutation.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from normfuse.torch import _aliases
from normfuse.torch._edits import (
    argument,
    example_of,
    is_call,
    is_undisturbed,
    item_of,
    needs_gradient,
    replace,
)
from normfuse.torch._permutations import axes_of_permutation, inverse_of


def _parts_of(node: Node) -> list[Node]:
    """Its items, if the graph takes every one of a tensor that needs a gradient."""
    x = example_of(node)
    if not needs_gradient(node) or x.dim() == 0:
        return []
    parts = [user for user in node.users if type(item_of(user)[1]) is int]
    indices = {item_of(part)[1] for part in parts}
    is_whole = type(x.shape[0]) is int and x.shape[0] == len(indices) > 1
    is_recorded = all(map(needs_gradient, parts))
    return parts if is_whole and is_recorded and indices == set(range(len(indices))) else []


def restore_unbinds(graph: Graph) -> None:
    """Autograd refuses a write to the memory of an unbind's parts, so nothing may write it."""
    unpacked = {node: parts for node in graph.nodes if (parts := _parts_of(node))}
    if not unpacked:
        return
    copies: dict[Node, Node] = {}  # the analysis stays in the nodes, and is too early for ours
    copy = Graph()
    copy.output(copy.graph_copy(graph, copies))
    _aliases.analyze(list(copy.nodes))
    for node, parts in unpacked.items():
        twin = copies[node]
        aliases = _aliases.possible_aliases(twin)
        if any(_aliases.is_seen_outside(a) or _aliases.is_written_after(a, twin) for a in aliases):
            continue
        with graph.inserting_before(min(parts)):
            whole = graph.call_method("unbind", (node, 0))
        in_order = sorted({part.args[1]: part for part in parts}.items())
        whole.meta["example_value"] = tuple(example_of(part) for _, part in in_order)
        for part in parts:
            part.replace_input_with(node, whole)


def unbind_before_permutations(graph: Graph) -> None:
    """Each part keeps its strides. Like an unbind's, a view of one can't be written."""
    for node in [node for node in graph.nodes if is_call(node, "unbind")]:
        view: Any = node.args[0]
        axis, parts = argument(node, 1, "dim", 0), list(node.users)
        axes = axes_of_permutation(view) if needs_gradient(view) and len(view.users) == 1 else None
        if not axes or type(axis) is not int or any(item_of(part)[0] is not node for part in parts):
            continue
        are_plain = all(type(part.args[1]) is int and needs_gradient(part) for part in parts)
        if not are_plain or not is_undisturbed(view, node):
            continue
        source, taken = view.args[0], axes.pop(axis)
        order = [each - (each > taken) for each in axes]
        replace(node, torch.unbind, source, taken, parts=[view])
        inverse = inverse_of(order)
        node.meta["example_value"] = tuple(x.permute(inverse) for x in example_of(node))
        for part in parts:
            with graph.inserting_before(part):
                item = graph.node_copy(part)
            item.meta["example_value"] = example_of(part).permute(inverse)
            replace(part, torch.permute, item, order)
