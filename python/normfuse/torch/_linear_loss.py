"""A Linear and its cross entropy, a chunk of tokens at a time, so that the logits are never whole.

A mean or sum gives every token the same dy, so forward computes the gradients too, while it has a
chunk's logits, and backward only scales them. That takes three products, as PyTorch does. With a dy
for each token, backward makes the logits again.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

import normfuse as nf
from normfuse import InvalidArgumentError, UnsupportedError, _native
from normfuse._arrays import FLOATING_DTYPES, dtype_name
from normfuse._backward import WRITE
from normfuse.torch import _autograd, _plain, _private, _selecting
from normfuse.torch._class_blocks import BLOCKS, TILE, VECTOR, add_product, aligned, blocks, widens
from normfuse.torch._tensors import autocast_dtype, launch, why_unseen

# Each chunk reads and writes the weight's f32 gradient. With this many tokens, a GPU's product
# takes as long as that does. Few classes allow more, up to so many logits.
_CHUNK_TOKENS, _CHUNK_LOGITS = 1024, 1 << 26
_LEAST_CHUNKS = 4

# The largest logit's gradient in f16 while dy is unknown, so that the small ones don't underflow.
_F16_GRADIENT = 1024.0


class _Options(NamedTuple):
    ignore_index: int
    label_smoothing: float
    chunk_size: int  # or 0


def _share(count: int, parts: int) -> int:
    share = max((count + parts - 1) // parts, 1)
    return (share + TILE - 1) // TILE * TILE if share > TILE else share


def _allocate(x: Tensor, weight: Tensor, needed: list[bool]) -> list[Tensor]:
    """The losses, and the f32 gradients of x, the bias and the weight's blocks; or empty ones.

    Each block is freed once it is rounded, so the f32 sums and the result are never both whole.
    """
    classes, width = weight.shape
    shapes: list[Any] = [
        (x.shape[0],),
        x.shape if needed[0] else (0,),
        (classes if needed[2] else 0,),
    ]
    shapes += [(b.stop - b.start, width) if needed[1] else (0,) for b in blocks(classes)]
    return [x.new_empty(shape, dtype=torch.float32) for shape in shapes]


def _in_chunks(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    dy: Tensor | None,
    needed: list[bool],
    ignore_index: int,
    label_smoothing: float,
    chunk_size: int,
) -> list[Tensor]:
    """Fills in what _allocate gives. dy has a value for each token, if any gradient is needed."""
    losses, dx, dbias, *dweight = results = _allocate(x, weight, needed)
    tokens, classes = x.shape[0], weight.shape[0]
    most = max(_CHUNK_TOKENS, _CHUNK_LOGITS // max(classes, 1) // TILE * TILE)
    size = min(chunk_size or min(most, _share(tokens, _LEAST_CHUNKS)), max(tokens, 1))
    pitch = -(-classes // VECTOR) * VECTOR
    room, records = x.new_empty(size, pitch)[:, :classes], losses.new_empty(size, 4)
    parts = aligned(slice(0, classes))
    dbias.zero_()
    for start in range(0, max(tokens, 1), size):
        rows = slice(start, start + size)
        chunk = x[rows]
        logits = room[: len(chunk)]
        for part in parts:
            if bias is None:
                torch.mm(chunk, weight[part].T, out=logits[:, part])
            else:
                torch.addmm(bias[part], chunk, weight[part].T, out=logits[:, part])
        loss = nf.cross_entropy(
            target[rows],
            class_weight,
            ignore_index=ignore_index,
            reduction="none",
            label_smoothing=label_smoothing,
        )
        steps = [nf.save_stats(loss, records[: len(chunk)])]
        launch("chain", steps, _native.run, logits, steps, losses[rows], None, None, None)
        if dy is None:
            continue
        in_place = [(WRITE, logits, logits)]
        launch("chain_backward", steps, _native.backward, logits, steps, dy[rows], in_place, None)
        if needed[0] and (x.dtype == torch.float32 or widens(x.device, x.dtype)):
            for part in parts:
                add_product(dx[rows], logits[:, part], weight[part], int(part.start > 0))
        elif needed[0]:  # one product holds the whole sum, so the weight needs no f32 copy
            dx[rows] = logits @ weight
        for block, total in zip(blocks(classes), dweight, strict=True):
            for part in aligned(block) if total.numel() else ():
                share = total[part.start - block.start : part.stop - block.start]
                add_product(share, logits[:, part].T, chunk, int(start > 0))
        if needed[2]:
            dbias += logits.sum(0, dtype=torch.float32)
    return results


_operator = torch.library.custom_op("normfuse::linear_cross_entropy", mutates_args=())(_in_chunks)


@_operator.register_fake
def _fake(x: Tensor, weight: Tensor, *others: Any) -> list[Tensor]:
    return _allocate(x, weight, others[4])


def _compute(tensors: Any, dy: Tensor | None, needed: list[bool], options: _Options) -> list[Any]:
    function: Any = _operator if _private.is_observed() or tensors[0].is_meta else _in_chunks
    with torch.autocast("cuda" if tensors[0].is_cuda else "cpu", enabled=False):
        results: list[Any] = function(*tensors, dy, needed, *options)
    return results


def _rounded(sums: list[Tensor], scale: Tensor, tensors: Any, needed: list[bool]) -> list[Any]:
    """The gradients of x, the weight and the bias. It empties `sums`, and so frees them."""

    def take(like: Tensor) -> Tensor:
        total = sums.pop(0)
        if _private.is_observed():
            return (total * scale).to(like.dtype)
        return torch.mul(total, scale, out=torch.empty_like(total, dtype=like.dtype))

    x, weight, bias = tensors[:3]
    dx, dbias = take(x), take(weight if bias is None else bias)
    dweight = torch.cat([take(weight) for _ in range(BLOCKS)])
    return [
        found if flag else None for found, flag in zip((dx, dweight, dbias), needed, strict=True)
    ]


def _keep_inputs(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = _Options(*inputs[7:])


def _operator_backward(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    """Of the losses, for an exported graph, which holds the operator without _LinearLoss."""
    tensors, dy, needed = ctx.saved_tensors, gradients[0], list(ctx.needs_input_grad[:3])
    if _autograd.needs_pytorch([dy]):
        plain = functools.partial(_in_pytorch, tensors[0].dtype, "none", ctx.options)
        found = _autograd.differentiate(plain, tensors, [dy], [*needed, False, False])[:3]
    else:
        sums = _compute(tensors, _autograd.readable(dy), needed, ctx.options)[1:]
        found = _rounded(sums, dy.new_ones(()), tensors, needed)
    return (*found, *[None] * 7)


_operator.register_autograd(_operator_backward, setup_context=_keep_inputs)


def _total_weight(target: Tensor, class_weight: Tensor | None, ignore_index: int) -> Tensor:
    counts = target != ignore_index
    if class_weight is None:
        return counts.sum(dtype=torch.float32)
    weights = class_weight[target.clamp(0, class_weight.shape[0] - 1)]
    return torch.where(counts, weights, 0).sum(dtype=torch.float32)


def _stand_in_for_dy(x: Tensor, class_weight: Tensor | None) -> Tensor:
    if x.dtype != torch.float16:
        return x.new_ones((), dtype=torch.float32)
    if class_weight is None:
        return x.new_full((), _F16_GRADIENT, dtype=torch.float32)
    return _F16_GRADIENT / class_weight.float().abs().amax().clamp_min(1e-30)


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, dtype: torch.dtype, reduction: str, options: _Options, trains: bool, *tensors: Any
    ) -> Tensor:
        """The tensors are x, the weight, the bias, the target and the classes' weights."""
        x, _, _, target, class_weight = tensors
        ctx.save_for_backward(*tensors)
        ctx.dtype, ctx.reduction, ctx.options, ctx.sums = dtype, reduction, options, []
        factors = _cast(tensors, dtype)
        if trains and reduction != "none":
            ctx.unit = _stand_in_for_dy(factors[0], class_weight)
            needed = list(ctx.needs_input_grad[4:7])
            losses, *ctx.sums = _compute(factors, ctx.unit.expand(x.shape[0]), needed, options)
        else:
            losses = _compute(factors, None, [False] * 3, options)[0]
        result: Tensor = losses if reduction == "none" else losses.sum()
        if reduction == "mean":
            ctx.total = _total_weight(target, class_weight, options.ignore_index)
            result = result / ctx.total
        return result

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needed = ctx.saved_tensors, list(ctx.needs_input_grad[4:7])
        if _autograd.needs_pytorch([dy]):
            plain = functools.partial(_in_pytorch, ctx.dtype, ctx.reduction, ctx.options)
            return (
                *[None] * 4,
                *_autograd.differentiate(plain, tensors, [dy], [*needed, False, False]),
            )
        dy = _autograd.readable(dy)
        is_ignored = None
        if ctx.reduction == "mean" and tensors[4] is None:
            dy = torch.where(ctx.total == 0, 0, dy / ctx.total)  # with every token ignored
        elif ctx.reduction == "mean":  # weights that sum to 0 make NaN, but not of ignored tokens
            is_ignored = tensors[3] == ctx.options.ignore_index
            dy = torch.where(is_ignored.all(), 0, dy / ctx.total)
        if ctx.sums:
            scale = dy / ctx.unit
        else:  # each token has its own dy, or an earlier backward has used the sums up
            factors = _cast(tensors, ctx.dtype)
            ctx.sums = _compute(factors, dy.expand(tensors[0].shape[0]), needed, ctx.options)[1:]
            scale = dy.new_ones(())
        dx, *others = _rounded(ctx.sums, scale, tensors, needed)
        if dx is not None and is_ignored is not None:
            dx.masked_fill_(is_ignored[:, None], 0)
        return (*[None] * 4, dx, *others, None, None)


def _cast(tensors: Any, dtype: torch.dtype) -> list[Any]:
    return [*(t if t is None else t.to(dtype) for t in tensors[:3]), *tensors[3:]]


def _in_pytorch(
    dtype: torch.dtype, reduction: str, options: _Options, *tensors: Any
) -> list[Tensor]:
    x, weight, bias, target, class_weight = _cast(tensors, dtype)
    keywords: dict[str, Any] = options._asdict() | {"weight": class_weight, "reduction": reduction}
    return [_plain.linear_cross_entropy(x, weight, target, bias, **keywords)]


def _check(
    input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, chunk_size: int | None
) -> None:
    if target.is_floating_point() or weight.dim() > 2:
        raise UnsupportedError(
            "linear_cross_entropy takes class indices, and a weight of (classes, width)"
        )
    if (
        weight.dim() != 2
        or input.shape[-1:] != weight.shape[1:]
        or target.shape != input.shape[:-1]
    ):
        raise InvalidArgumentError(
            f"linear_cross_entropy: input is {list(input.shape)}, linear_weight "
            f"{list(weight.shape)} and target {list(target.shape)}; they must be (..., width), "
            "(classes, width) and (...)"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise InvalidArgumentError(
            f"linear_cross_entropy: linear_bias is {list(bias.shape)}; it must be (classes)"
        )
    if chunk_size is not None and chunk_size < 1:
        raise InvalidArgumentError(
            f"linear_cross_entropy: chunk_size is {chunk_size}; it must be positive"
        )


def linear_cross_entropy(
    input: Tensor,
    out: None,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    chunk_size: int | None,
) -> Tensor:
    _selecting.check_loss(input, target, weight)
    _check(input, linear_weight, linear_bias, target, chunk_size)
    nf.cross_entropy(target, reduction=reduction)  # checks the reduction
    if _private.is_transformed():
        raise UnsupportedError(why_unseen())
    factors = [t for t in (input, linear_weight, linear_bias) if t is not None]
    dtypes = {dtype_name(factor.dtype, FLOATING_DTYPES) for factor in factors}
    dtype = autocast_dtype(input.device.type)
    if dtype is None and len(dtypes) > 1:
        raise InvalidArgumentError(
            f"linear_cross_entropy: its tensors are {sorted(dtypes)}; they must be alike"
        )
    trains = torch.is_grad_enabled() and any(factor.requires_grad for factor in factors)
    trains &= not torch.compiler.is_exporting()  # that graph would drop the gradients
    options = _Options(ignore_index, float(label_smoothing), chunk_size or 0)
    tensors = (
        input.reshape(target.numel(), input.shape[-1]),
        linear_weight,
        linear_bias,
        target.reshape(-1),
        weight,
    )
    loss: Tensor = _LinearLoss.apply(dtype or input.dtype, reduction, options, trains, *tensors)
    return loss.view(target.shape) if reduction == "none" else loss
