"""Sums and concatenations of gradients that a chain's backward does in place of autograd."""

from typing import Any

import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import functional as NF
from support import (
    Model,
    assert_same_tensors,
    assert_trains_the_same,
    chains,
    fused_copy,
    leaves,
    parameter,
    profiled,
)
from test_autograd import penalty_gradients
from torch import Tensor, nn

pytestmark = pytest.mark.usefixtures("training")


def backward_operators(model: nn.Module, x: Tensor) -> Any:
    y = model(x.detach().requires_grad_())
    dy = torch.randn_like(y)
    model.zero_grad()
    return profiled(lambda: y.backward(dy))


def block(m: Model, x: Tensor) -> Tensor:
    return x + m.linear(F.silu(m.norm(x)))


def with_layers(forward: Any) -> nn.Module:
    return Model(forward, norm=nn.LayerNorm(6), linear=nn.Linear(6, 6), w=parameter(6))


def test_a_residuals_gradient_joins_in_the_chain(device: str, backward_calls: list[Any]) -> None:
    model, x = with_layers(block).to(device), torch.randn(4, 6, device=device)
    counts = backward_operators(assert_trains_the_same(model, x), x)
    assert backward_calls[-1].steps == "store layer_norm silu"
    assert counts["aten::add"] + counts["aten::add_"] == 0


def test_a_residual_whose_branch_is_cut_off_can_go_back_by_itself() -> None:
    def forward(m: Model, x: Tensor) -> Any:
        h = F.silu(m.norm(x))
        return h, m.linear(h.detach()) * x

    outcomes, model, (x,) = [], with_layers(forward), leaves(1)
    for module in (fused_copy(model), model):
        outcomes.append([torch.autograd.grad(y.sum(), x) for y in module(x)])
    assert_same_tensors(*outcomes)


def test_a_residual_may_come_from_the_same_run_of_operations() -> None:
    def forward(m: Model, x: Tensor) -> Tensor:
        h = x + m.w
        return m.second(m.first(h)).add_(h)

    parts = {"first": nn.BatchNorm1d(6), "second": nn.BatchNorm1d(6).eval()}
    assert_trains_the_same(Model(forward, w=parameter(6), **parts), torch.randn(4, 6))


def test_a_returned_input_is_the_callers_own_tensor() -> None:
    fused, (x,) = fused_copy(with_layers(lambda m, x: (block(m, x), x.contiguous()))), leaves(1)
    assert fused(x)[1] is x


def wavenet(m: Model, x: Tensor) -> Tensor:
    h = x + x.flip(0)
    return torch.tanh(h[:, :3]) * torch.sigmoid(h[:, 3:])


GATES = {
    "chunk": lambda m, x: (pair := x.chunk(2, -1))[0] * F.gelu(pair[1]),
    "slices": lambda m, x: F.silu(x[2:]) * x[:2],
    "split": lambda m, x: (p := x.split([1, 4, 1], 1))[1].tanh() * p[0] * p[2],
    "wavenet": wavenet,
}


@pytest.mark.parametrize("name", GATES)
def test_a_gates_halves_get_one_gradient(name: str, device: str) -> None:
    model, x = Model(GATES[name]), torch.randn(4, 6, device=device)
    fused = assert_trains_the_same(model, x)
    counts = backward_operators(fused, x)
    assert len(chains(fused)) == counts["normfuse::chain_backward"] == 1
    assert counts["aten::cat"] + counts["aten::slice_backward"] + counts["aten::zeros"] == 0


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: F.silu(x[:, :2]) * x[:, 4:],
        lambda m, x: F.silu(x[:, :4]) * x[:, 2:],
        lambda m, x: (F.silu((pair := x.chunk(2, 1))[0]) * pair[1], pair[1].cumsum(0)),
        lambda m, x: F.silu(x[:, :3]) + x[:, 3:],
        lambda m, x: (h := F.silu(x[:, :3]), (h * x[:, 3:]).sum().detach()),
    ],
)
def test_pieces_that_are_not_the_whole_keep_their_gradients(forward: Any) -> None:
    assert_trains_the_same(Model(forward), torch.randn(4, 6))


@pytest.mark.parametrize("forward", [block, *GATES.values()])
def test_a_double_backward_is_pytorchs(forward: Any) -> None:
    model, x = with_layers(forward), torch.randn(4, 6)
    assert_same_tensors(*(penalty_gradients(m, m, x) for m in (fused_copy(model), model)), 1e-3)


@pytest.mark.parametrize("name", ["max", "min"])
@pytest.mark.parametrize("odd", [torch.nan, torch.inf, -torch.inf, 0.0])
def test_the_extreme_of_all_values_shares_its_gradient_among_nans(
    name: str, odd: float, device: str
) -> None:
    x = torch.tensor([[1.0, odd, 3.0], [odd, 3.0, -2.0]], device=device, requires_grad=True)
    fused = fused_copy(Model(lambda m, x: getattr(x.neg().neg(), name)()))
    outcomes = [
        (y := f(x), *torch.autograd.grad(y, x))
        for f in (getattr(torch, name), getattr(NF, name), fused)
    ]
    for outcome in outcomes[1:]:
        torch.testing.assert_close(outcome, outcomes[0], equal_nan=True)
