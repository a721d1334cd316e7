"""Lets PyTorch's attention take its fused kernels on CUDA, in inference.

One input whose last axis is strided, such as T5's position bias, makes it compute all scores in f32
and in memory, which takes some twenty times as long. So that input is copied first.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normfuse.torch import _rules
from normfuse.torch._copies import constant_at, copy_of, hide_view, is_copy
from normfuse.torch._edits import argument, example_of, is_call
from normfuse.torch._tensors import DTYPES

_INPUTS = ("query", "key", "value", "attn_mask")

# The fused kernels take heads whose size is a multiple of this.
_HEAD_VECTOR = 8

# Added to a number of this magnitude in f32, any score is lost.
_SWAMPING = 2.0**40


def _is_strided(x: Tensor) -> bool:
    return str(x.stride(-1)) != "1" and str(x.shape[-1]) != "1"


def _can_be_fused(node: Node, inputs: list[Node]) -> bool:
    """Those kernels have no second derivative, and no zeros for a row that booleans hide."""
    examples: list[Any] = [*map(constant_at, (node, *inputs))]
    if any(x is None or x.dim() == 0 for x in examples) or argument(node, 4, "dropout_p", 0) != 0:
        return False
    result, *factors = examples[:4]
    return (
        _rules.has_cudnn(result.device.type)
        and result.dtype in DTYPES
        and result.is_contiguous()
        and all(str(x.numel()) != "0" for x in examples)
        and all(x.dtype == result.dtype for x in examples)
        and all(x.dim() == 4 and type(x.shape[3]) is int for x in factors)
        and all(x.shape[3] % _HEAD_VECTOR == 0 for x in factors)
    )


def _without_swamped_rows(graph: Graph, query: Node, mask: Node) -> tuple[Node, Node]:
    """A row that is all hidden by the least finite number has equal weights, or if fused none.

    So such a row's query becomes zero, and its mask is raised to zero. Others stay as they are.
    """

    def call(function: Any, *arguments: Any) -> Node:
        made = graph.call_function(function, arguments)
        made.meta["example_value"] = function(*map(example_of, arguments))
        made.meta["module"] = mask.meta.get("module", "")
        return made

    top = call(torch.amax, mask, -1, True)
    excess = call(operator.sub, call(operator.mul, top, -1 / _SWAMPING), 1)
    is_swamped = call(torch.clamp, excess, 0, 1)
    finite_top = call(torch.clamp_min, top, torch.finfo(example_of(mask).dtype).min)
    mask = call(operator.sub, mask, call(operator.mul, finite_top, is_swamped))
    stays = call(operator.sub, 1, is_swamped)
    return call(operator.mul, query, call(torch.detach, stays)), mask  # a view parts the chains


def _first_dense_use(node: Node) -> Node:
    """The node; or the copy or reshape by which alone its transposed result is seen."""
    last = node
    while len(last.users) == 1 and is_call(user := next(iter(last.users)), "transpose", "permute"):
        last = user
    user = next(iter(last.users)) if len(last.users) == 1 else node
    is_dense = is_call(user, "contiguous", "reshape") and not user.kwargs and is_copy(user, last)
    return user if is_dense else node


def _restore_order(node: Node) -> None:
    """A fused kernel's result lies in an order of its own, which no other code may see."""
    seen = _first_dense_use(node)
    users = list(seen.users)
    with node.graph.inserting_before(seen.next):
        dense = copy_of(seen, node)
    for user in users:
        user.replace_input_with(seen, dense)
    hide_view(dense)


def free_attention(graph: Graph, node: Node) -> None:
    if not is_call(node, "scaled_dot_product_attention"):
        return
    given = (argument(node, index, name) for index, name in enumerate(_INPUTS))
    inputs: list[Node] = [each for each in given if each is not None]
    if not _can_be_fused(node, inputs) or not any(_is_strided(example_of(x)) for x in inputs):
        return
    with graph.inserting_before(node):
        inputs = [copy_of(x, node) if _is_strided(example_of(x)) else x for x in inputs]
        if inputs[3:] and example_of(inputs[3]).dtype in (torch.float32, torch.bfloat16):
            inputs[0], inputs[3] = _without_swamped_rows(graph, inputs[0], inputs[3])
    for index, each in enumerate(inputs):
        if index < len(node.args):
            node.update_arg(index, each)
        else:
            node.update_kwarg(_INPUTS[index], each)
    _restore_order(node)
