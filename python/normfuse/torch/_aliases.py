"""What else in an FX graph may see or change a value's memory."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from normfuse.torch import _operations, _plain
from normfuse.torch._operations import BOOKKEEPING

CONVOLUTIONS = [f"{name}{rank}d" for name in ("conv", "conv_transpose") for rank in (1, 2, 3)]
MATRIX_PRODUCTS = ["matmul", "mm", "bmm", "addmm", "baddbmm", "linear"]

# Functions that no chain takes, and whose result is always a new tensor.
_ALLOCATING = frozenset([*CONVOLUTIONS, *MATRIX_PRODUCTS, "embedding", "cat", "stack", "clone"])
_ALLOCATING |= {"max", "min"}  # the pair, whose items are the operation's results
_FACTORIES = ("empty", "zeros", "ones", "full")
_ALLOCATING |= {form.format(name) for name in _FACTORIES for form in ("{}", "{}_like", "new_{}")}
_ALLOCATING |= {"rand", "rand_like", "randn", "randn_like", "bernoulli"}

# Methods that give their tensor new values, as the mask of a stochastic depth gets them.
_FILLING = ("bernoulli_", "uniform_", "normal_", "fill_", "zero_", "floor_")

# Methods that look at a tensor's own gradient.
_ASKING = ("retain_grad", "register_hook", "backward")


def _written_by(node: Node) -> list[Node]:
    if operation := _operations.recognize(node):
        written = operation.arguments["input"] if operation.in_place else None
    elif node.op == "output" or not _operations.may_have_effects(node):
        written = None
    elif node.op == "call_method" or _operations.is_python_operator(node):
        written = node.args[0]
    else:
        return node.all_input_nodes
    return [written] if isinstance(written, Node) else []


def _shared_by(node: Node) -> list[Node]:
    """The inputs whose memory the node's result is known to be able to share."""
    operation = _operations.recognize(node)
    is_cast = operation is not None and operation.name in ("to", "copy", "identity")
    if is_cast or _operations.may_be_view(node):
        return node.all_input_nodes[:1]
    return _written_by(node)


def allocates(node: Node) -> bool:
    """Whether the result is known to have memory of its own."""
    if operation := _operations.recognize(node):
        return not operation.in_place and operation.name not in BOOKKEEPING
    return (
        _operations.name_of(node) in _ALLOCATING
        and _operations.is_pytorchs(node)
        and "out" not in node.kwargs
    )


def _may_pass_on(node: Node) -> bool:
    """Whether the result may be an input's very object, as that of contiguous() or cpu() may."""
    return not allocates(node) and not _operations.ignores_contents(node)


@dataclass(eq=False)
class _Memory:
    """Nodes that may share memory."""

    aliases: list[Node]
    last_write: Node | None = None
    is_given: bool = False  # to the graph
    is_asked: bool = False


def analyze(nodes: list[Node]) -> None:
    """Notes in each node what the functions below ask, so that none of them walks the graph."""
    for node in nodes:
        memory = node.meta["memory"] = _Memory([node])
        for source in _shared_by(node):
            small, large = sorted((memory, source.meta["memory"]), key=lambda m: len(m.aliases))
            for alias in small.aliases if small is not large else ():
                alias.meta["memory"] = memory = large
                large.aliases.append(alias)
    for node in nodes:
        for written in _written_by(node):
            written.meta["memory"].last_write = node
    for node in reversed(nodes):
        node.meta["is_asked"] = any(
            user.target in _ASKING or not _operations.is_pytorchs(user) or user.meta["is_asked"]
            for user in filter(_may_pass_on, node.users)
        )
        node.meta["memory"].is_asked |= node.meta["is_asked"]
        node.meta["memory"].is_given |= node.op in ("placeholder", "get_attr")


def _memory_of(node: Node) -> _Memory:
    memory: _Memory = node.meta["memory"]
    return memory


def _reached(nodes: Collection[Node], following: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, pending = set(nodes), list(nodes)
    while pending:
        new = set(filter(_operations.is_tensor, following(pending.pop()))) - found
        found |= new
        pending += new
    return found


def possible_aliases(node: Node) -> set[Node]:
    """Also by way of calls that are not known to give a view, as einsum may."""
    sources = _reached([node], lambda each: () if allocates(each) else each.all_input_nodes)
    return _reached(sources, lambda each: (user for user in each.users if not allocates(user)))


def is_written_after(node: Node, place: Node) -> bool:
    """A write that this misses is caught by autograd, which then raises."""
    write = _memory_of(node).last_write
    return write is not None and write > place


def may_write_input(node: Node) -> bool:
    """Whether it may write memory that the graph was given."""
    return any(_memory_of(written).is_given for written in _written_by(node))


def may_be_asked_for_gradient(node: Node) -> bool:
    """Whether the very tensor may leave the graph, or reach a hook or other unknown code."""
    return bool(node.meta["is_asked"])


def is_seen_outside(node: Node) -> bool:
    """Whether code outside the graph may hold the memory, and so read it or write it later."""
    return _memory_of(node).is_given or _memory_of(node).is_asked


def is_spent(node: Node, readers: Collection[Node]) -> bool:
    """Whether it is a product's result, which the readers may overwrite with one of their own."""
    is_product = _operations.name_of(node) in (*CONVOLUTIONS, *MATRIX_PRODUCTS)
    return is_product and is_private(node, readers)


def is_private(node: Node, readers: Collection[Node]) -> bool:
    """Whether nothing but `readers` can ever see its memory. In doubt, something can."""
    source: Any = node.args[0] if node.target in (_plain.identity, *_FILLING) else None
    is_new = allocates(node) if source is None else is_private(source, [node])
    return is_new and all(user in readers for user in node.users)
