"""A product with a large weight that is spelled with `@`, `mm` or `addmm`, as a Linear."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, Node

from normfuse.torch import _rules
from normfuse.torch._edits import RESHAPES, example_of, is_call, is_undisturbed, replace, shape_of
from normfuse.torch._operations import name_of
from normfuse.torch._strides import is_contiguous

_TURNS = ("t", "transpose", "permute", "numpy_T", "T", "mT")


def _factors(node: Node) -> tuple[Any, Any, Any] | None:
    """x, the matrix on its right, and the bias."""
    if is_call(node, "matmul", "mm") and len(node.args) == 2 and not node.kwargs:
        return node.args[0], node.args[1], None
    if is_call(node, "addmm") and len(node.args) == 3 and not node.kwargs:
        bias, x, matrix = node.args
        return (x, matrix, bias) if shape_of(bias) == (shape_of(node) or [])[1:] else None
    return None


def _is_weight(node: Any) -> bool:
    is_turned = isinstance(node, Node) and node.args and name_of(node) in _TURNS
    return isinstance(example_of(node.args[0] if is_turned else node), nn.Parameter)


def _can_be_ours(result: Tensor, shape: Any) -> bool:
    """With gradients a Linear stands alone."""
    device = result.device.type
    if result.dtype.itemsize == 2 and _rules.aligns_linear(device, shape[::-1]):
        return True
    if _rules.leaves_product("linear", device, result.dtype) or not _rules.is_large_matrix(shape):
        return False
    return not result.requires_grad or _rules.takes_linear(device, shape)


def _without_views(x: Node, product: Node) -> tuple[Node, Node]:
    """The input and the result, outside views that only join its leading axes for the product."""
    user = next(iter(product.users)) if len(product.users) == 1 else None
    if user is None or len(x.users) > 1 or not all(is_call(n, *RESHAPES) for n in (x, user)):
        return x, product
    source: Any = x.args[0]
    before, inside, after = (shape_of(node) for node in (source, product, user))
    is_around = before and inside and after == [*before[:-1], inside[-1]]
    is_plain = all(example_of(n).dtype == torch.float32 for n in (source, user))
    if is_around and is_plain and is_contiguous(example_of(source)) and is_undisturbed(x, user):
        return source, user
    return x, product


def spell_as_linear(graph: Graph, node: Node) -> None:
    factors, result = _factors(node), example_of(node)
    if factors is None or not isinstance(result, Tensor):
        return
    x, matrix, bias = factors
    if not _is_weight(matrix) or not _can_be_ours(result, example_of(matrix).shape):
        return
    first, last = _without_views(x, node)
    with graph.inserting_before(last):
        weight = graph.call_function(torch.t, (matrix,))
    weight.meta = {"example_value": example_of(matrix).t(), "module": node.meta.get("module", "")}
    replace(last, F.linear, first, weight, bias, parts=[node, x])
