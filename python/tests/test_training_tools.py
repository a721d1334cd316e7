"""Fused models with autocast, GradScaler, checkpoints, hooks and gradient rules of their own."""

import copy
from collections.abc import Callable
from typing import Any

import pytest
import torch
from models import kept_bytes
from normfuse.torch import functional as NF
from normfuse.torch import fuse
from support import (
    ROUTES,
    Model,
    assert_same_tensors,
    assert_trains_the_same,
    block,
    compiled,
    fused_copy,
    leaves,
    parameter,
    randomized,
    train_step,
)
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("training")


@ROUTES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(dtype: torch.dtype, route: Any, device: str) -> None:
    model = nn.Sequential(*block()[:2], nn.GELU(), nn.Linear(6, 6), nn.LayerNorm(6)).to(device)
    other, x = copy.deepcopy(model), torch.randn(64, 6, device=device)
    cast = torch.autocast(device, dtype)
    outcomes = train_step(cast(route(other)), other, [x]), train_step(cast(model), model, [x])
    assert_same_tensors(*outcomes, 16 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("cause", ["scale", "one element"])
def test_a_grad_scaler_sees_every_overflow(cause: str, strict: bool, device: str) -> None:
    model = block().to(device)
    optimizer, before = torch.optim.SGD(model.parameters(), 1.0), model[0].weight.clone()
    scaler = torch.amp.GradScaler(device, 2.0**30 if cause == "scale" else 4.0)
    scale, weights = scaler.get_scale(), torch.ones(4, 6, device=device)
    weights[2, 3] = 1.0 if cause == "scale" else 2.0**20
    with torch.autocast(device, torch.float16):
        y = fuse(model, strict)(torch.randn(4, 6, device=device))
    assert y.dtype == torch.float16
    scaler.scale((y * weights).sum()).backward()
    assert not any(p.grad.isfinite().all() for p in model.parameters())
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() < scale
    assert torch.equal(model[0].weight, before)


@ROUTES
@pytest.mark.filterwarnings("error:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("place", ["inside", "outside"])
def test_checkpoints(place: str, reentrant: bool, route: Any, backward_calls: list[Any]) -> None:
    def checkpointed(module: Any) -> Callable[[Tensor], Tensor]:
        return lambda x: checkpoint(module, x, use_reentrant=reentrant)

    body = nn.Sequential(nn.LayerNorm(6), nn.GELU(), nn.Dropout(), nn.GroupNorm(2, 6), nn.SiLU())
    model, (x,) = randomized(body), leaves(1)
    if place == "inside":
        model = Model(lambda m, x: checkpoint(m.body, x, use_reentrant=reentrant), body=body)
    other = copy.deepcopy(model)
    ours, theirs = route(other), model
    # Our dropout has a mask of its own.
    body[2] = Model(lambda m, x: NF.dropout(x))
    if place == "outside":
        ours, theirs = checkpointed(ours), checkpointed(theirs)
    assert_same_tensors(train_step(ours, other, [x]), train_step(theirs, model, [x]))
    assert [call.steps for call in backward_calls] == [
        "layer_norm gelu dropout group_norm silu",
        "dropout",
    ]
    if route is fuse:
        assert kept_bytes(lambda: ours(x)) == x.nbytes


def test_a_checkpoint_of_a_closure_is_not_traced_away() -> None:
    def forward(m: Model, x: Tensor) -> Tensor:
        return checkpoint(lambda: m.body(x), use_reentrant=False)

    fused, (x,) = assert_trains_the_same(Model(forward, body=block()), *leaves(1)), leaves(1)
    assert kept_bytes(lambda: fused(x)) == 0


def test_saved_tensor_hooks_see_all_that_is_kept() -> None:
    model, x = block(), torch.randn(4, 6)
    other = copy.deepcopy(model)
    hooks = (lambda tensor: tensor.detach().numpy().copy(), torch.from_numpy)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        ours = train_step(fuse(other, strict=True), other, [x])
    assert_same_tensors(ours, train_step(model, model, [x]))


def test_backward_hooks_run_even_if_added_later() -> None:
    model, (x,) = Model(lambda m, x: m.body(x), body=block()), leaves(1)
    fused, seen = fused_copy(model), []
    fused(x)
    for register in (
        lambda m: m.body[3].register_full_backward_hook,
        lambda m: m.body[3].register_full_backward_pre_hook,
        lambda m: nn.modules.module.register_module_full_backward_hook,
    ):
        for module in (fused, model):
            with register(module)(
                lambda m, *g: seen.append(g) if type(m) is nn.BatchNorm1d else None
            ):
                (module(x) * x).sum().backward()
        assert len(seen) == 2
        assert_same_tensors(seen.pop(), seen.pop())


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return -dy


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.body(Reverse.apply(x)),
        lambda m, x: m.body(x) * Reverse.apply(m.w),
        lambda m, x: m.body(x.detach()) * m.w.detach() + x,
        lambda m, x: m.body(NF.gelu(x)),
    ],
)
def test_a_models_own_gradient_rules_hold(forward: Any, backward_calls: list[Any]) -> None:
    assert_trains_the_same(Model(forward, body=block(), w=parameter(6)), torch.randn(9, 6))
    assert backward_calls


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_functional_works_inside_a_compiled_model() -> None:
    model = Model(lambda m, x: NF.layer_norm(x.cos(), (6,), m.w).sin(), w=parameter(6))
    other, x = copy.deepcopy(model), torch.randn(4, 6)
    assert_same_tensors(train_step(compiled(other), other, [x]), train_step(model, model, [x]))
