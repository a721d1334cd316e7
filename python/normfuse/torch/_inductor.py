"""Fits the norms that a fused model emits under torch.compile to the operations around them.

Inductor can't fuse anything into our operator. So the operator takes the pointwise operations
before and after it, and a norm whose result is only reduced goes back to Inductor. The pattern
matches only our own call, and so leaves every other model as it is.
"""

from typing import Any

from torch import Tensor
from torch.fx import Node

from normfuse.torch._convolutions import reader_of, split_bias, weight_of
from normfuse.torch._edits import example_of, is_undisturbed, shape_of
from normfuse.torch._lowering import PRODUCTS
from normfuse.torch._operations import POINTWISE, Operation, read_operation
from normfuse.torch._patterns import find_pattern
from normfuse.torch._reference import counterpart
from normfuse.torch._tensors import DTYPES

_Call = tuple[str, dict[str, Any]]

# More would not fit in the norm's pass.
_MAX_CALLS = 8

# The longest activation that is written out by hand has fewer nodes.
_PATTERN_NODES = 12


def spell_out(node: Node) -> None:
    """Puts PyTorch's own functions in the place of a `call_in_turn`."""
    x: Any = node.args[0]
    calls: Any = node.args[1]
    for name, arguments in calls:
        with node.graph.inserting_before(node):
            x = node.graph.call_function(counterpart(name), (x,), dict(arguments))
        x.meta |= node.meta
    node.replace_all_uses_with(x)
    node.graph.erase_node(node)


def _is_operand(value: Any) -> bool:
    if not isinstance(value, Node):
        return isinstance(value, int | float | str)
    example = example_of(value)
    return isinstance(example, Tensor) and example.dtype in DTYPES and example.dim() > 0


def _call_on(operation: Operation | None, value: Node) -> _Call | None:
    """The operation as a step on the value, if it is pointwise and keeps its shape and layout."""
    if operation is None or operation.name not in (*POINTWISE, "identity"):
        return None
    arguments = {k: v for k, v in operation.arguments.items() if v is not None}
    if operation.name in ("add", "mul") and arguments["other"] is value and not operation.in_place:
        arguments["other"], arguments["input"] = arguments["input"], value
    if arguments.pop("input") is not value or value in arguments.values():
        return None
    before, after = example_of(value), example_of(operation.result)
    if shape_of(value) != shape_of(operation.result) or before.dtype != after.dtype:
        return None
    is_alike = str(before.stride()) == str(after.stride())
    return (
        (operation.name, arguments)
        if is_alike and all(map(_is_operand, arguments.values()))
        else None
    )


def _reader_of(node: Node) -> Operation | None:
    """The one operation that uses the node, which may be a pattern of several."""
    known: dict[Node, Operation] = {}
    each = node
    while len(known) < _PATTERN_NODES and (operation := read_operation(each := each.next)):
        known[each] = operation
        pattern = find_pattern(each, known, {n: i for i, n in enumerate(known)}, -1)
        if pattern and set(node.users) <= set(pattern.nodes):
            return pattern
    return reader_of(next(iter(node.users))) if len(node.users) == 1 else None


def _take_after(node: Node, calls: list[_Call]) -> bool:
    operation = _reader_of(node) if node.users else None
    call = _call_on(operation, node)
    if operation is None or call is None or not is_undisturbed(node, operation.result):
        return False
    calls += [call] if call[0] != "identity" else []
    operation.result.prepend(node)
    operation.result.replace_all_uses_with(node)
    for part in reversed(operation.nodes):
        node.graph.erase_node(part)
    return True


def _take_before(node: Node, calls: list[_Call]) -> bool:
    x: Any = node.args[0]
    if len(x.users) != 1 or not is_undisturbed(x, node):
        return False
    if weight := weight_of(x):  # Inductor would add a bias in a pass of its own too
        split_bias(x, weight, x, 1 - len(weight.shape))
        x = node.args[0]
    operation = read_operation(x)
    source = operation.arguments["input"] if operation and not operation.in_place else None
    call = _call_on(operation, source) if isinstance(source, Node) else None
    # The gradient would keep both terms of a residual sum, whose result Inductor writes anyway.
    if call is None or shape_of(call[1].get("other")) == shape_of(x):
        return False
    calls[:0] = [call] if call[0] != "identity" else []
    node.update_arg(0, source)
    node.graph.erase_node(x)
    return True


def _is_reduced(node: Node) -> bool:
    """Whether pointwise operations lead only to a smaller result: Inductor then writes no y."""
    while operation := (_reader_of(node) if node.users else None):
        if not operation.is_pointwise:
            return operation.name not in PRODUCTS and shape_of(operation.result) != shape_of(node)
        node = operation.result
    return False


def fit(node: Node) -> None:
    """Of a node that calls `call_in_turn` with one norm."""
    if _is_reduced(node):
        spell_out(node)
        return
    given: Any = node.args[1]
    calls = list(given)
    while len(calls) < _MAX_CALLS and (_take_before(node, calls) or _take_after(node, calls)):
        node.update_arg(1, calls)
    node.update_kwarg("dtype", example_of(node).dtype)
