"""Moves a transposition after the pointwise operations that follow it.

A view of a chain's value ends the chain. So gelu(norm(x).transpose(1, 2)) becomes
gelu(norm(x)).transpose(1, 2), and the other operands are transposed the opposite way.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normfuse.torch._edits import example_of, is_call, is_undisturbed, shape_of
from normfuse.torch._lowering import LAST, PRODUCTS
from normfuse.torch._operations import BOOKKEEPING, POINTWISE, name_of, read_operation
from normfuse.torch._private import is_intercepted, is_transformed


def inverse_of(axes: list[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axes: list[int]) -> Tensor:
        ctx.axes = axes
        return x.permute(axes).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy.permute(inverse_of(ctx.axes)), None


def permute(x: Tensor, axes: list[int]) -> Tensor:
    """Of a tensor that nothing else uses. By its name, the matcher knows that they share memory.

    Autograd must not take the result for a view, since it forbids some in-place operations on one.
    """
    if is_transformed() or is_intercepted():
        return x.permute(axes)
    result: Tensor = _Permute.apply(x, axes) if x.requires_grad else x.permute(axes).detach()
    return result


def axes_of_permutation(view: Node) -> list[int] | None:
    """As permute takes them, if the node only reorders axes."""
    shape = shape_of(view)
    if not shape or view.kwargs or not is_call(view, "transpose", "permute"):
        return None
    given: Any = view.args[1] if isinstance(view.args[1], list | tuple) else view.args[1:]
    if not all(type(axis) is int for axis in given):
        return None
    axes = [axis % len(shape) for axis in given]
    if name_of(view) == "transpose":
        swap = dict(zip(axes, reversed(axes), strict=True))
        axes = [swap.get(axis, axis) for axis in range(len(shape))]
    # PyTorch picks the stride of an axis of size 1 by its place, and later guesses formats from it.
    return None if any(shape[i] == "1" and axes[i] != i for i in range(len(axes))) else axes


def _has_example(node: Node) -> bool:
    """One whose layout no rewrite has changed."""
    return example_of(node) is not None and "shape" not in node.meta


def _layout(node: Node) -> tuple[list[str] | None, str]:
    return shape_of(node), str(example_of(node).stride())


def _commutes(node: Node, view: Node) -> bool:
    """Whether it gives the same elements in the same places, before the view as after it."""
    operation, sources = read_operation(node), node.all_input_nodes
    if not operation or operation.in_place or not all(map(_has_example, (node, *sources))):
        return False
    if operation.name == "to":  # which must not give the view itself
        is_new = view not in sources or example_of(node).dtype != example_of(view).dtype
        return is_new and len(sources) == 1
    if operation.name not in (*POINTWISE, "clamp") or shape_of(node) != shape_of(view):
        return False
    # The first operand with two axes or more decides the order of the result's axes.
    wide = [s for s in sources if sum(size != "1" for size in shape_of(s) or ()) > 1]
    return bool(wide) and _layout(wide[0]) == _layout(node)


def _region_after(view: Node) -> list[Node]:
    """The most operations that commute with the view, and hide it and all results but the last."""
    taken: list[Node] = []
    count, pending = 0, set(view.users)
    while pending and _commutes(node := min(pending), view):
        taken.append(node)
        pending.remove(node)
        count = count if pending else len(taken)
        pending.update(node.users)
    return taken[:count]


def _joins_two_ends(view: Node, region: list[Node]) -> bool:
    """Whether a chain can take the region, and no later one would have."""
    source: Any = view.args[0]
    before, after = read_operation(source), map(read_operation, region[-1].users)
    is_open = before is not None and before.name not in (*LAST, *PRODUCTS, *BOOKKEEPING)
    return is_open and all(operation is None or operation.in_place for operation in after)


def _view_to_match(graph: Graph, operand: Node, axes: list[int]) -> Node:
    shape = shape_of(operand) or []
    missing = len(axes) - len(shape)
    view = operand
    for _ in range(missing):
        view = graph.call_method("unsqueeze", (view, 0))
    view = graph.call_method("permute", (view, axes))
    shape = ["1"] * missing + shape
    view.meta |= {"example_value": example_of(operand), "shape": [shape[axis] for axis in axes]}
    return view


def _sink(graph: Graph, view: Node, axes: list[int], region: list[Node]) -> None:
    source: Any = view.args[0]
    last, moved = region[-1], {view: source} | {node: node for node in region}
    with graph.inserting_after(last):
        result = graph.call_function(permute)
    last.replace_all_uses_with(result)
    result.args, result.meta["example_value"] = (last, axes), example_of(last)
    for node in region:
        for operand in filter(shape_of, node.all_input_nodes):
            if operand not in moved:
                with graph.inserting_before(node):
                    moved[operand] = _view_to_match(graph, operand, inverse_of(axes))
        node.args, node.kwargs = torch.fx.map_arg(
            (node.args, node.kwargs), lambda operand: moved.get(operand, operand)
        )
        node.meta["shape"] = shape_of(source)
    graph.erase_node(view)


def move_permutations_down(graph: Graph) -> None:
    for view in list(graph.nodes):
        axes = axes_of_permutation(view) if _has_example(view) else None
        region = _region_after(view) if axes else []
        if axes and region and _joins_two_ends(view, region) and is_undisturbed(view, region[-1]):
            _sink(graph, view, axes, region)
