"""Writes in place under autograd."""

import copy
from collections.abc import Callable
from typing import Any

import models
import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import fuse
from support import (
    ROUTES,
    Model,
    assert_close,
    assert_same_tensors,
    assert_trains_the_same,
    fused_copy,
    leaves,
    parameter,
    randomized,
    train_step,
)
from torch import Tensor, nn

pytestmark = pytest.mark.usefixtures("training")


def written_later(m: Model, x: Tensor, r: Tensor) -> Tensor:
    h = (x * 2).tanh().cumsum(0)
    x.view(-1)[:3] = 5
    return h * x


def residual_in_place(m: Model, x: Tensor, r: Tensor) -> Tensor:
    x += r
    return F.layer_norm(x, (6,), m.w)


def stream_in_place(m: Model, x: Tensor, r: Tensor) -> Tensor:
    h = x + r
    for _ in range(2):
        h += (h * 2).sigmoid().cumsum(0)
    return h


def after_a_linear(m: Model, x: Tensor, r: Tensor) -> Tensor:
    h = F.linear(x, r)
    h += m.w
    return F.hardswish(h, inplace=True)


def on_a_view(m: Model, x: Tensor, r: Tensor) -> Tensor:
    h = x * r
    h[1:].mul_(m.w).tanh_()
    return h.cumsum(0) * r


def kept_by_the_model(m: Model, x: Tensor, r: Tensor) -> Tensor:
    h = x @ r
    row = h[0]
    return h.add_(m.w).sigmoid_().cumsum(0) * row


def reads_its_own_write(m: Model, x: Tensor, r: Tensor) -> Tensor:
    row = x[1]
    return x.mul_(2).add(row).tanh()


@ROUTES
@pytest.mark.parametrize(
    "forward",
    [
        written_later,
        residual_in_place,
        stream_in_place,
        after_a_linear,
        on_a_view,
        kept_by_the_model,
        reads_its_own_write,
    ],
)
def test_in_place_forms(forward: Any, route: Any, backward_calls: list[Any]) -> None:
    model, inputs = Model(forward, w=parameter(6)), leaves(2, 6, 6)
    other = copy.deepcopy(model)
    assert_same_tensors(train_step(route(other), other, inputs), train_step(model, model, inputs))
    assert backward_calls or forward is reads_its_own_write


def test_a_written_input_has_its_whole_gradient() -> None:
    model, (leaf, r), found = Model(residual_in_place, w=parameter(6)), leaves(2), []
    for module in (fused_copy(model), model):
        x = leaf * 1
        found += torch.autograd.grad((module(x, r) * r).sum(), x)
    assert_close(*found)


def test_a_resnets_tail_is_one_chain(backward_calls: list[Any]) -> None:
    assert_trains_the_same(randomized(models.Cnn(8)), torch.randn(3, 1, 5, 5))
    assert backward_calls[0].steps == "batch_norm_training add relu adaptive_avg_pool"


def test_a_write_that_nothing_can_see_costs_no_copy() -> None:
    fused = fuse(Model(after_a_linear, w=parameter(6)))
    assert "Chain" in fused(*leaves(2, 6, 6)).grad_fn.name()


@pytest.mark.parametrize("changed", [0, 2])
def test_a_change_to_what_pytorch_keeps_too_raises(changed: int) -> None:
    tensors = [*(leaf * 1 for leaf in leaves(2)), parameter(6)]
    y = fuse(Model(lambda m, x, r, w: F.rms_norm(x, (6,), w) + r))(*tensors)
    tensors[changed].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    "model", [Model(lambda m, x: (x * 2).tanh()), nn.Sequential(nn.ReLU(), nn.Mish())]
)
def test_the_caller_may_overwrite_what_pytorch_does_not_keep(
    model: nn.Module, backward_calls: list[Any]
) -> None:
    def residual(module: nn.Module) -> Callable[[Tensor], Tensor]:
        return lambda x: x.add_(module(x))

    inputs = leaves(1)
    assert_same_tensors(*(train_step(residual(m), m, inputs) for m in (fused_copy(model), model)))
    assert backward_calls


def test_outputs_may_be_changed_afterwards() -> None:
    def forward(m: Model, x: Tensor, r: Tensor) -> Any:
        h = F.silu(x) * r
        return F.gelu(h + 1), h.view(-1)

    def changed(module: nn.Module) -> Callable[..., Any]:
        return lambda *inputs: [y.mul_(3) for y in module(*inputs)]

    model, inputs = Model(forward), leaves(2)
    assert_same_tensors(*(train_step(changed(m), m, inputs) for m in (fused_copy(model), model)))


def test_an_operand_from_inference_mode() -> None:
    with torch.inference_mode():
        mask = torch.randn(6)
    model = Model(lambda m, x: (x + mask).softmax(1))
    assert_same_tensors(*(train_step(m, m, [torch.eye(6)]) for m in (fused_copy(model), model)))
