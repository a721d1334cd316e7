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

# Methods that look at a tensor's own gradient.
_ASKING = ("retain_grad", "register_hook", "backward")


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


def _aliases(node: Node) -> set[Node]:
    def neighbours(alias: Node) -> list[Node]:
        later = [user for user in alias.users if user.op != "output" and alias in _shared_by(user)]
        return _shared_by(alias) + later

    return _reach(node, neighbours)


def is_written_after(node: Node, place: Node) -> bool:
    """A write that this misses is caught by autograd, which then raises."""
    return any(
        user.op != "output" and user > place and alias in _written_by(user)
        for alias in _aliases(node)
        for user in alias.users
    )


def _allocates(node: Node) -> bool:
    """Whether the result is known to have memory of its own."""
    if operation := _operations.recognize(node):
        return not operation.in_place and operation.name not in BOOKKEEPING
    return _operations.name_of(node) in _ALLOCATING and _operations.is_pytorchs(node)


def _may_pass_on(node: Node) -> bool:
    """Whether the result may be an input's very object, as that of contiguous() or cpu() may."""
    return not _allocates(node) and not _operations.ignores_contents(node)


def may_be_asked_for_gradient(node: Node) -> bool:
    """Whether the very tensor may leave the graph, or reach a hook or other unknown code."""
    return any(
        user.target in _ASKING or not _operations.is_pytorchs(user)
        for same in _reach(node, lambda alias: filter(_may_pass_on, alias.users))
        for user in filter(_may_pass_on, same.users)
    )


def may_be_asked_after_write(node: Node) -> bool:
    """The same for a write in place, which also gives each alias a new gradient."""
    return any(
        alias.op in ("placeholder", "get_attr") or may_be_asked_for_gradient(alias)
        for alias in _aliases(node)
    )


def is_private(node: Node, readers: Collection[Node]) -> bool:
    """Whether nothing but `readers` can ever see its memory. In doubt, something can."""
    operation = _operations.recognize(node)
    if operation and operation.name == "identity":
        is_new = is_private(operation.arguments["input"], [node])
    else:
        is_new = _allocates(node)
    return is_new and all(user in readers for user in node.users)
