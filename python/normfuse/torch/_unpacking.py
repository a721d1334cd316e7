"""`q, k, v = x` is one unbind in PyTorch, which Dynamo records as an index for each part.

The backward of an index fills a tensor of x's size, and autograd then adds them all. That of an
unbind is one stack.
"""

import torch
from torch.fx import Graph, Node

from normfuse.torch import _aliases
from normfuse.torch._edits import example_of, item_of


def _parts_of(node: Node) -> list[Node]:
    """Its items, if the graph takes every one of a tensor that needs a gradient."""
    x = example_of(node)
    if not isinstance(x, torch.Tensor) or not x.requires_grad or x.dim() == 0:
        return []
    parts = [user for user in node.users if type(item_of(user)[1]) is int]
    indices = {item_of(part)[1] for part in parts}
    is_whole = type(x.shape[0]) is int and x.shape[0] == len(indices) > 1
    is_recorded = all(example_of(part).requires_grad for part in parts)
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
        if _aliases.is_seen_outside(twin) or _aliases.is_written_after(twin, twin):
            continue
        with graph.inserting_before(min(parts)):
            whole = graph.call_method("unbind", (node, 0))
        in_order = sorted({part.args[1]: part for part in parts}.items())
        whole.meta["example_value"] = tuple(example_of(part) for _, part in in_order)
        for part in parts:
            part.replace_input_with(node, whole)
