"""A 16-bit Linear onto a vocabulary whose size is no multiple of 8, such as GPT-2's 50,257.

Its result's rows then start at odd addresses, and cuBLAS takes three to seven times as long. Here
PyTorch gets products whose rows are all aligned. The result stays dense, and needs no padded twin.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from normfuse.torch import _rules
from normfuse.torch._autograd import needs_pytorch, readable
from normfuse.torch._class_blocks import VECTOR, add_product, aligned, blocks
from normfuse.torch._convolutions import traits_at
from normfuse.torch._edits import argument, example_of, is_call
from normfuse.torch._private import is_intercepted, is_transformed
from normfuse.torch._tensors import PLAIN_TYPES, autocast_dtype

ALIGNED = "PyTorch runs it as aligned products"

# Each phase reads the weight, so it needs some rows to pay for that. They come in tiles of these.
_TILE_ROWS = 256

_HALVES = (torch.bfloat16, torch.float16)


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        (torch.mm if x.dim() == 2 else torch.bmm)(x, weight.mT, out=out)
    else:
        (torch.addmm if x.dim() == 2 else torch.baddbmm)(bias, x, weight.mT, out=out)


def _in_phases(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> None:
    """Every eighth row of y starts at the same place in a vector, or more of them do: a *phase*.

    Phase p is aligned from column p * shift on, so one batched product has them all. Two narrow
    ones fill in the columns at either end.
    """
    (rows, width), classes = x.shape, len(weight)
    phases, shift = VECTOR // math.gcd(classes, VECTOR), -classes % VECTOR
    head = (phases - 1) * shift
    count = (classes - head) // VECTOR * VECTOR
    _multiply(
        x.view(-1, phases, width).transpose(0, 1),
        weight.as_strided((phases, count, width), (shift * width, width, 1)),
        None if bias is None else bias.as_strided((phases, 1, count), (shift, 0, 1)),
        y.as_strided((phases, rows // phases, count), (classes + shift, phases * classes, 1)),
    )
    for end in (slice(head), slice(count, None)):
        _multiply(x, weight[end], None if bias is None else bias[end], y[:, end])


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    result = x.new_empty(*shape, len(weight))
    y, tiled = result.view(-1, len(weight)), len(x) // _TILE_ROWS * _TILE_ROWS
    if tiled:
        _in_phases(x[:tiled].contiguous(), weight, bias, y[:tiled])
    if tiled < len(x):
        _multiply(x[tiled:], weight, bias, y[tiled:])
    return result


def _gradients(dy: Tensor, x: Tensor | None, weight: Tensor | None) -> list[Tensor | None]:
    """Those of x, given the weight, and of the weight, given x. A block's copy of dy is aligned."""
    rows, classes = dy.shape
    dx = None if weight is None else dy.new_empty(rows, weight.shape[1], dtype=torch.float32)
    dweight = None if x is None else dy.new_empty(classes, x.shape[1])
    for part in (part for block in blocks(classes) for part in aligned(block)):
        share = dy[:, part].contiguous()
        if dx is not None and weight is not None:
            add_product(dx, share, weight[part], int(part.start > 0))
        if dweight is not None and x is not None:
            torch.mm(share.T, x, out=dweight[part])
        del share  # before the next is made
    return [dx, dweight]


class _OddLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, shape: Sequence[int]
    ) -> Tensor:
        needs_dx, needs_dweight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if needs_dweight else None, weight if needs_dx else None)
        return _product(x, weight, bias, shape)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), dy = ctx.saved_tensors, readable(dy).reshape(-1, dy.shape[-1])
        if needs_pytorch([dy]):
            found = [None if weight is None else dy @ weight, None if x is None else dy.T @ x]
        else:
            found = _gradients(dy, x, weight)
        return (*found, dy.sum(0) if ctx.needs_input_grad[2] else None, None)


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """If not, PyTorch has the call, and says what is wrong with it."""
    given = (x, weight) if bias is None else (x, weight, bias)
    return (
        all(type(t) in PLAIN_TYPES and t.device == x.device and not t.is_nested for t in given)
        and all(t.layout == torch.strided and t.is_contiguous() for t in given[1:])
        and x.layout == torch.strided
        and x.shape[-1:] == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
        and _rules.is_odd_vocabulary(weight.shape)
    )


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    trains = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (input, weight, bias)
    )
    has_tile = input.numel() >= _TILE_ROWS * weight.shape[-1]
    if not (trains or has_tile) or is_transformed() or is_intercepted():
        return F.linear(input, weight, bias)
    given = [t for t in (input, weight, bias) if t is not None]
    dtypes, cast = {t.dtype for t in given}, autocast_dtype(input.device.type)
    if cast and dtypes <= {torch.float32, *_HALVES}:
        dtypes = {cast}
    if len(dtypes) > 1 or (dtype := dtypes.pop()) not in _HALVES or not _fits(input, weight, bias):
        return F.linear(input, weight, bias)
    if weight.dtype != dtype:  # autocast lends its cast, which all calls share, only to an operator
        weight = torch.einsum("ij->ij", weight)
    x, weight = input.to(dtype).reshape(-1, input.shape[-1]), weight.to(dtype)
    function: Any = _OddLinear.apply if trains else _product
    result: Tensor = function(x, weight, bias if bias is None else bias.to(dtype), input.shape[:-1])
    return result


def is_odd(node: Node) -> bool:
    """Whether it is a Linear for which `linear` can stand."""
    weight = traits_at(argument(node, 1, "weight")) if is_call(node, "linear") else None
    if not (weight and weight.is_in_order and _rules.aligns_linear(weight.device, weight.shape)):
        return False
    dtype = autocast_dtype(weight.device) or weight.dtype
    return getattr(example_of(node), "dtype", dtype) in _HALVES
