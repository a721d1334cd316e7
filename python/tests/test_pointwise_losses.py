"""The losses that compare each value with one of a target, as `fuse` finds them."""

import functools
import math
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from support import (
    Model,
    assert_close,
    assert_same_model,
    assert_trains_the_same,
    chains,
    fused_copy,
)
from test_memory import peak_bytes
from torch import Tensor, nn

LOSSES = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "smooth l1": functools.partial(F.smooth_l1_loss, beta=0.4),
    "smooth l1 without a bend": functools.partial(F.smooth_l1_loss, beta=0.0),
    "huber": functools.partial(F.huber_loss, delta=0.7),
    "kl": F.kl_div,
    "kl of logarithms": functools.partial(F.kl_div, log_target=True),
    "binary": F.binary_cross_entropy_with_logits,
}
EACH = pytest.mark.parametrize("name", LOSSES)


def loss_of(name: str, reduction: str = "mean") -> Any:
    is_batch = name.startswith("kl") and reduction == "mean"
    return functools.partial(LOSSES[name], reduction="batchmean" if is_batch else reduction)


def pair(*shape: int, device: str) -> tuple[Tensor, Tensor]:
    return torch.randn(shape, device=device), torch.rand(shape, device=device)


@EACH
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_loss_joins_its_neighbours(name: str, reduction: str, device: str) -> None:
    x, target = pair(3, 5, 7, device=device)
    loss = loss_of(name, reduction)
    model = Model(lambda m, x: loss(x * x.sigmoid().sqrt(), m.target) * 2, target=target)
    for check in (assert_same_model, assert_trains_the_same):
        (chain,) = chains(check(model, x, strict=True))
        assert chain.split()[-2:] == [loss.func.__name__, "mul"]


@EACH
def test_a_target_that_needs_a_gradient(name: str, device: str) -> None:
    loss = loss_of(name)
    model = Model(lambda m, x, target: loss(x.tanh() * 2, target))
    assert chains(assert_trains_the_same(model, *pair(4, 9, device=device)))


@EACH
def test_kinks_and_ends_of_the_range(name: str, device: str) -> None:
    x = torch.tensor([0, 0.5, 0.7, 0.4, -90, 90, 1e10, math.inf, -math.inf, math.nan, 1, 1])
    target = torch.tensor([0, 0.5, 0, 0, 1, 0, 0.5, 0.5, 0, 0.5, -1, math.nan])
    loss, found = loss_of(name, "none"), []
    model = Model(lambda m, x, target: loss(x, target))
    for module in (fused_copy(model, strict=True), model):
        with torch.enable_grad():
            y = module(leaf := x.to(device).requires_grad_(), target.to(device))
        (dx,) = torch.autograd.grad(y, leaf, torch.ones_like(y))
        found.append((y, dx[y.isfinite()]))
    torch.testing.assert_close(*found, equal_nan=True)


@EACH
def test_a_second_derivative(name: str) -> None:
    loss, (x, target), found = loss_of(name), pair(4, 9, device="cpu"), []
    model = Model(lambda m, x: loss(x.tanh(), target))
    for module in (fused_copy(model), model):
        with torch.enable_grad():
            (dx,) = torch.autograd.grad(module(x.requires_grad_()), x, create_graph=True)
            found += torch.autograd.grad(dx.square().sum(), x)
    assert_close(*found)


@EACH
@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dtypes_and_strides(name: str, casts: bool, dtype: torch.dtype, device: str) -> None:
    loss, (x, target) = loss_of(name, "none"), pair(2, 6, 3, 4, device=device)
    model = Model(lambda m, x, target: loss(x.abs(), target))
    x = x.to(torch.bfloat16, memory_format=torch.channels_last)
    with torch.autocast(device, torch.bfloat16, enabled=casts):
        assert chains(assert_same_model(model, x, target.to(dtype), tolerance=0.02))


@pytest.mark.parametrize("shape", [(), (5,), (4, 3, 2)])
def test_a_mean_over_the_batch(shape: tuple[int, ...]) -> None:
    model = Model(lambda m, x, target: F.kl_div(x, target, reduction="batchmean"))
    assert_same_model(model, *pair(*shape, device="cpu"), strict=True)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, t: F.mse_loss(x, t[0]),
        lambda x, t: F.kl_div(x, t),
        lambda x, t: F.l1_loss(x, t, size_average=False),
    ],
)
def test_pytorch_keeps_what_it_warns_of(loss: Any) -> None:
    fused = fused_copy(Model(lambda m, x, target: loss(x.tanh() * 2, target)))
    x, target = pair(4, 9, device="cpu")
    found = []
    for call in (fused, fused, lambda x, target: loss(x.tanh() * 2, target)):
        with pytest.warns(UserWarning):
            found.append(call(x, target))
    assert_close(*found[1:])


def test_weights_and_integer_targets_are_pytorchs() -> None:
    x, target = pair(4, 9, device="cpu")
    weighted = nn.BCEWithLogitsLoss(pos_weight=torch.rand(9))
    assert_same_model(Model(lambda m, x: m.loss(x * 2, target), loss=weighted), x)
    assert_same_model(Model(lambda m, x: F.mse_loss(x * 2, (target * 3).long())), x)


@pytest.mark.parametrize(("width", "is_ours"), [(9, False), (4096, True)])
def test_a_lone_loss_needs_large_samples(width: int, is_ours: bool, device: str) -> None:
    inputs = pair(2, width, device=device)
    assert bool(chains(assert_same_model(nn.MSELoss(), *inputs))) == is_ours
    assert not chains(assert_trains_the_same(nn.MSELoss(), *inputs))


@EACH
def test_a_loss_takes_no_more_memory(name: str, device: str) -> None:
    loss, (x, target) = loss_of(name), pair(16, 4096, device=device)
    model = Model(lambda m, x, target: loss(x, target))

    def peak(module: nn.Module) -> int:
        def step() -> None:
            with torch.enable_grad():
                torch.autograd.grad(module(x.requires_grad_() * 1, target), x)

        return peak_bytes(step, device)

    assert peak(fused_copy(model, strict=True)) <= 1.01 * peak(model)
