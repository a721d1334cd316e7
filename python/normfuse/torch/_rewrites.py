"""Puts the spellings that take several nodes, or a random state, into a form that chains can take.

Each new node means the same in PyTorch as what it replaces, since a chain may still be refused.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse.torch import _plain
from normfuse.torch._attention import free_attention
from normfuse.torch._convolutions import split_biases
from normfuse.torch._copies import constant_at, spell_copies
from normfuse.torch._dropout import draw_seed, seeded_dropout
from normfuse.torch._edits import (
    argument,
    erase_unused,
    example_of,
    has_true_examples,
    is_call,
    is_undisturbed,
    replace,
    shape_of,
)
from normfuse.torch._layouts import use_channels_last
from normfuse.torch._lowering import EXTREMES, PRODUCTS
from normfuse.torch._matmuls import spell_as_linear
from normfuse.torch._operations import (
    BOOKKEEPING,
    is_python_operator,
    is_tensor,
    name_of,
    only_counts,
    read_operation,
)
from normfuse.torch._permutations import move_permutations_down
from normfuse.torch._private import add_to_each
from normfuse.torch._products import sort_products
from normfuse.torch._rotations import rewrite_rotation
from normfuse.torch._rules import changes_nothing, device_of
from normfuse.torch._slices import move_splits_up
from normfuse.torch._spellings import read_call
from normfuse.torch._tensors import DTYPES
from normfuse.torch._views import move_views_up

_RANGES = {
    torch.int8: (-128, 127),
    torch.float8_e4m3fn: (-448, 448),
    torch.float8_e5m2: (-57344, 57344),
}
_DROPOUTS = (F.dropout, torch.dropout, torch.dropout_)
_HOST_NUMBERS = (*DTYPES, torch.float64, torch.int64)
_NO_PARTNERS = (*PRODUCTS, "dtype")
_FIELDS = {0: 0, -2: 0, "values": 0, 1: 1, -1: 1, "indices": 1}


def _seed_dropout(graph: Graph, node: Node) -> None:
    """The seed is a node of its own, so each way of running the graph draws it alike."""
    call = read_call(node) if node.target in _DROPOUTS and "is_left" not in node.meta else None
    if not call or call.arguments["training"] is not True or call.arguments["p"] == 0:
        return
    example = example_of(node)
    if example is not None and example.dtype not in DTYPES:
        return
    if example is None:  # known modules, which stay on their input's device
        first = next(iter(graph.nodes))
        with graph.inserting_after(first):
            device: Any = graph.call_function(getattr, (first, "device"))
    else:
        device = example.device
    with graph.inserting_before(node):
        seed = graph.call_function(draw_seed, (device,))
    replace(node, seeded_dropout, call.arguments["input"], call.arguments["p"], seed, call.in_place)


def _has_neighbour(node: Node, toward_input: bool) -> bool:
    """Whether a chain could join it to what gives its input, or takes its result."""
    for other in node.all_input_nodes[:1] if toward_input else node.users:
        operation = read_operation(other)
        if operation and changes_nothing(operation) and operation.name != "dtype":
            if _has_neighbour(other, toward_input):
                return True
        elif other.target is operator.getitem or (operation and operation.name not in _NO_PARTNERS):
            return True
    return False


def _leave_lone_dropouts(graph: Graph) -> None:
    """All or none, and before any rewrite, so that a checkpoint can make the same masks again."""
    dropouts = [
        node for node in graph.nodes if node.target in _DROPOUTS and not read_operation(node)
    ]
    for node in dropouts:
        device = device_of(node)
        if not device or not device.has_fast_dropout:
            return
        if _has_neighbour(node, True) or _has_neighbour(node, False):
            return
    for node in dropouts:
        node.meta["is_left"] = True


def _unpack_extreme(graph: Graph, node: Node) -> None:
    """Takes each item of max(x, dim) once, right after it. The values' node names all three."""
    call = read_call(node) if is_call(node, *EXTREMES) else None
    if not call or call.name not in EXTREMES:
        return
    items: tuple[list[Node], list[Node]] = ([], [])
    for user in node.users:
        key = user.args[1] if user.target in (operator.getitem, getattr) else None
        if type(key) not in (int, str) or key not in _FIELDS:
            return
        items[_FIELDS[key]].append(user)
    erase_unused([*items[0], *items[1]])
    taken = []
    for field, users in enumerate(items):
        if used := [user for user in users if user.users]:
            first, *others = used
            replace(first, operator.getitem, node, field)
            node.append(first)
            for other in others:
                other.replace_all_uses_with(first)
                graph.erase_node(other)
            taken.append(first)
    if taken and taken[0].args[1] == 0:
        taken[0].meta["extreme"] = [node, *reversed(taken)]
    elif taken and example_of(call.arguments["input"]).dtype in DTYPES:
        arguments = (call.arguments[key] for key in ("input", "dim", "keepdim"))
        replace(taken[0], getattr(torch, "arg" + call.name), *arguments, parts=[node])


def _causal_offset(mask: Any, parts: list[Node]) -> int | None:
    """If it is a triangle of ones that hides the keys past an offset. Appends its nodes."""
    is_inverted = False
    while is_call(mask, "bool", "invert", "logical_not") or (
        is_call(mask, "eq", "__eq__") and mask.args[1:] == (0,)
    ):
        is_inverted ^= not is_call(mask, "bool")
        parts.append(mask)
        if is_call(mask, "invert") and getattr(example_of(mask), "dtype", None) != torch.bool:
            return None
        mask = mask.args[0]
    if not is_call(mask, "tril" if is_inverted else "triu"):
        return None
    ones, diagonal = mask.args[0], argument(mask, 1, "diagonal", 0)
    parts.append(mask)
    while is_call(ones, "bool"):
        parts.append(ones)
        ones = ones.args[0]
    if not is_call(ones, "ones", "new_ones") or type(diagonal) is not int:
        return None
    parts.append(ones)
    return diagonal if is_inverted else diagonal - 1


def _find_causal_mask(node: Node) -> None:
    operation = read_operation(node) if is_call(node, "masked_fill") else None
    if not operation or not isinstance(operation.arguments["value"], int | float):
        return
    x, mask, value = operation.arguments.values()
    parts: list[Node] = []
    offset, shape = _causal_offset(mask, parts), shape_of(mask)
    if offset is None or not shape or len(shape) != 2 or shape != (shape_of(x) or [])[-2:]:
        return
    if is_undisturbed(min(parts), node):
        replace(node, _plain.causal_mask, x, offset, None, value, parts=parts)


def _is_round(node: Any) -> bool:
    return (
        is_call(node, "round") and len(node.args) == 1 and not node.kwargs and len(node.users) == 1
    )


def _find_cast_to_8_bits(node: Node) -> None:
    """After a clamp, so that it makes no difference whether it saturates. An integer is rounded."""
    operation = read_operation(node) if is_call(node, "to", "type") else None
    if not operation or (dtype := operation.arguments.get("dtype")) not in _RANGES:
        return
    source = operation.arguments["input"]
    clamped = source.args[0] if _is_round(source) else source
    clamp = read_operation(clamped) if isinstance(clamped, Node) else None
    if not clamp or clamp.name != "clamp" or clamp.in_place:
        return
    x, low, high = clamp.arguments.values()
    if not all(
        isinstance(n, int | float) and _RANGES[dtype][0] <= n <= _RANGES[dtype][1]
        for n in (low, high)
    ):
        return
    if dtype.is_floating_point:
        replace(node, _plain.to_8_bits, source, dtype)
    elif clamped is not source and is_undisturbed(source, node):
        replace(node, _plain.to_8_bits, clamped, dtype, parts=[source])
    elif (
        _is_round(x)
        and len(clamped.users) == 1
        and low % 1 == high % 1 == 0
        and is_undisturbed(x, node)
    ):
        clamped.replace_input_with(x, x.args[0])
        replace(node, _plain.to_8_bits, clamped, dtype, parts=[x])


def _skip_copy(graph: Graph, node: Node) -> None:
    """A clone that is only read, while its source stays as it is. A backward would read later."""
    if not is_call(node, "clone") or len(node.args) > 1 or node.kwargs:
        return
    views = [user for user in node.users if is_call(user, "detach")]
    readers = [user for each in (node, *views) for user in each.users if user not in views]
    operations = map(read_operation, readers)
    if not all(
        o and not o.has_effects and o.name not in (*BOOKKEEPING, *PRODUCTS, "clone")
        for o in operations
    ):
        return
    source: Any = node.args[0]
    if any(getattr(example_of(each), "requires_grad", True) for each in (node, *readers)):
        return
    strides = [str(example_of(n).stride()) for n in (source, node) if example_of(n) is not None]
    is_dense = strides == [strides[-1]] * 2
    if readers and is_dense and is_undisturbed(node, max(readers)):
        for copy in (*views, node):
            copy.replace_all_uses_with(source)
            graph.erase_node(copy)


def _skip_idle_dropout(graph: Graph, node: Node) -> None:
    """One that is off gives its very input."""
    operation = read_operation(node) if "dropout" in name_of(node) else None
    if operation and operation.name == "identity":
        node.replace_all_uses_with(operation.arguments["input"])
        graph.erase_node(node)


def _skip_idle_reshape(graph: Graph, node: Node) -> None:
    """One that keeps the sizes and strides, and that no code can see: it is only transposed."""
    source: Any = node.args[0] if is_call(node, "view", "reshape") and node.users else None
    examples = [example_of(source), example_of(node)]
    if not all(isinstance(e, torch.Tensor) for e in examples):
        return
    is_same = len({str((e.shape, e.stride(), e.dtype)) for e in examples}) == 1
    is_hidden = all(is_call(user, "transpose", "permute") for user in node.users)
    if is_same and is_hidden and is_undisturbed(node, max(node.users)):
        node.replace_all_uses_with(source)
        graph.erase_node(node)


def _read_host_number(graph: Graph, node: Node) -> None:
    """PyTorch takes a tensor without axes on the CPU as a number, beside one on another device."""
    operation = read_operation(node)
    if not operation or operation.name not in ("add", "sub", "mul", "div"):
        return
    other = operation.arguments["other"]
    x, number = example_of(operation.arguments["input"]), constant_at(other)
    if number is None or number.dim() or not number.is_cpu or number.dtype not in _HOST_NUMBERS:
        return
    if isinstance(x, torch.Tensor) and x.is_cuda and x.dim() and x.dtype in DTYPES:
        with graph.inserting_before(node):
            node.replace_input_with(other, graph.call_method("item", (other,)))


def _erase_unused_sizes(graph: Graph) -> None:
    """To ask for a value's size ends its chain."""
    for node in reversed(graph.nodes):
        is_size = is_call(node, "size", "sym_sum") or (
            is_python_operator(node) and isinstance(example_of(node), int | torch.SymInt)
        )
        if is_size and not node.users:
            graph.erase_node(node)


def _count_together(graph: Graph) -> None:
    """BatchNorms count their batches in one launch, and not in one each."""
    counts = [n for n in graph.nodes if only_counts(n) and n.args[1:] == (1,) and not n.kwargs]
    counters = [node.args[0] for node in counts]
    if len(set(counters)) == len(counters) > 1 and all(example_of(c).is_cuda for c in counters):
        with graph.inserting_before(next(iter(reversed(graph.nodes)))):
            graph.call_function(add_to_each, (counters, 1)).meta["is_fused"] = True
        erase_unused(counts)


def rewrite(graph: Graph, strict: bool) -> None:
    def for_each_node(*rewrites: Callable[[Graph, Node], None]) -> None:
        for node, change in itertools.product(list(graph.nodes), rewrites):
            change(graph, node)

    knows_sizes = has_true_examples(graph)
    for_each_node(_skip_idle_dropout)
    if knows_sizes:
        for_each_node(_skip_idle_reshape)
    if knows_sizes and not strict:
        for_each_node(spell_as_linear)
    for node in list(graph.nodes):
        is_tensor(node)  # which must be asked in order
    if not strict:
        _leave_lone_dropouts(graph)
    sort_products(graph, strict)
    if not knows_sizes:
        for_each_node(_seed_dropout, _unpack_extreme)
        return
    for node in list(graph.nodes):
        rewrite_rotation(node)
        _find_causal_mask(node)
        _find_cast_to_8_bits(node)
        _skip_copy(graph, node)
        _read_host_number(graph, node)
    _erase_unused_sizes(graph)
    _count_together(graph)
    move_views_up(graph)
    move_splits_up(graph)
    for_each_node(_seed_dropout, _unpack_extreme)
    move_permutations_down(graph)
    if not strict:
        split_biases(graph)
        use_channels_last(graph)
        for node in list(graph.nodes):
            free_attention(graph, node)
            spell_copies(node)
