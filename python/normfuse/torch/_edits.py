"""What the rewrites of an FX graph share. Sizes come from Dynamo's example values."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from normfuse.torch._operations import is_pytorchs, may_have_effects, name_of
from normfuse.torch._private import gradient_switches, reshapes_in_place
from normfuse.torch._spellings import keywords_of

RESHAPES = ("view", "reshape", "flatten", "unflatten")


def example_of(value: Any) -> Any:
    return value.meta.get("example_value") if isinstance(value, Node) else value


def has_true_examples(graph: Graph) -> bool:
    """A call such as `t_()` changes the example too, which the nodes before it share."""
    return not any(reshapes_in_place(name_of(node)) for node in graph.nodes)


def needs_gradient(node: Any) -> bool:
    """Whether it is known to. A view that is made without gradients says so too, but gets none."""
    example = example_of(node)
    if type(node) is not Node or not isinstance(example, torch.Tensor) or not example.requires_grad:
        return False
    earlier = [switch for switch in gradient_switches(node.graph) if switch < node]
    return not earlier or earlier[-1].args[0] is True


def shape_of(node: Any) -> list[str] | None:
    """As text, since to compare sizes that are symbols would tie them to their present values."""
    if isinstance(node, Node) and "shape" in node.meta:  # a rewrite has changed it
        return list(node.meta["shape"])
    value = example_of(node)
    return list(map(str, value.shape)) if isinstance(value, torch.Tensor) else None


def is_call(node: Any, *names: str) -> bool:
    """Whether it calls a function, method or operator of PyTorch with one of these names."""
    return (
        isinstance(node, Node)
        and name_of(node) in names
        and is_pytorchs(node)
        and bool(node.args)
        and "out" not in node.kwargs
    )


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return (
        node.args[position] if position < len(node.args) else keywords_of(node).get(name, default)
    )


def item_of(node: Any) -> tuple[Any, Any]:
    """The container and the index of container[index]; or two Nones."""
    if isinstance(node, Node) and node.target is operator.getitem:
        return node.args[0], node.args[1]
    return None, None


def is_undisturbed(first: Node, last: Node) -> bool:
    """Whether nothing between the two may write a tensor or change state."""
    node = first.next
    while node < last and not may_have_effects(node):
        node = node.next
    return not node < last


def keeps_gradient_mode(first: Node, last: Node) -> bool:
    return not any(first < switch < last for switch in gradient_switches(first.graph))


def erase_unused(nodes: Iterable[Node]) -> None:
    for node in sorted(set(nodes), reverse=True):
        if not node.users:
            node.graph.erase_node(node)


def replace(
    node: Node, function: Callable[..., Any], *arguments: Any, parts: Iterable[Node] = ()
) -> None:
    """Makes the node a call of `function`, and erases those of its former parts that are unused."""
    node.op, node.target, node.args, node.kwargs = "call_function", function, arguments, {}
    erase_unused(parts)
