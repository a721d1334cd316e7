"""What else in an FX graph may see or change a value's memory."""

from collections.abc import Callable, Collection, Iterable

from torch.fx import Node

from normfuse.torch import _operations
from normfuse.torch._operations import BOOKKEEPING

# Functions that normfuse has no step for, and whose result is always a new tensor.
_ALLOCATING = frozenset(
    [f"{name}{rank}d" for name in ("conv", "conv_transpose") for rank in (1, 2, 3)]
    + ["matmul", "mm", "bmm", "addmm", "baddbmm", "embedding", "cat", "stack", "clone"]
)


def _written_by(node: Node) -> list[Node]:
    if operation := _operations.recognize(node):
        written = operation.arguments["input"] if operation.in_place else None
    elif not _operations.may_have_effects(node):
        written = None
    elif node.op == "call_method" or _operations.is_python_operator(node):
        written = node.args[0]
    else:
        return node.all_input_nodes
    return [written] if isinstance(written, Node) else []


def _shared_by(node: Node) -> list[Node]:
    """The inputs whose memory the node's result is known to be able to share."""
    operation = _operations.recognize(node)
    is_cast = operation is not None and operation.name in ("to", "identity")
    if is_cast or _operations.may_be_view(node):
        return node.all_input_nodes[:1]
    return _written_by(node)


def _reach(node: Node, neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, pending = {node}, [node]
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


def _later_aliases(node: Node) -> list[Node]:
    return [user for user in node.users if user.op != "output" and node in _shared_by(user)]


def is_written_after(node: Node, place: Node) -> bool:
    """A write that this misses is caught by autograd, which then raises."""
    aliases = _reach(node, lambda alias: _shared_by(alias) + _later_aliases(alias))
    return any(
        user.op != "output" and user > place and alias in _written_by(user)
        for alias in aliases
        for user in alias.users
    )


def may_be_asked_for_gradient(node: Node) -> bool:
    """Whether the very tensor leaves the graph, or has retain_grad called on it."""
    same = _reach(node, lambda a: (u for u in _later_aliases(a) if not _operations.may_be_view(u)))
    return any(
        user.op == "output" or user.target == "retain_grad"
        for alias in same
        for user in alias.users
    )


def is_private(node: Node, readers: Collection[Node]) -> bool:
    """Whether nothing but `readers` can ever see its memory. In doubt, something can."""
    operation = _operations.recognize(node)
    if operation and operation.name == "identity":
        is_new = is_private(operation.arguments["input"], [node])
    elif operation:
        is_new = not operation.in_place and operation.name not in BOOKKEEPING
    else:
        is_new = _operations.name_of(node) in _ALLOCATING and _operations.is_pytorchs(node)
    return is_new and all(user in readers for user in node.users)
