"""A fused step keeps, and peaks at, no more memory than PyTorch's."""

import itertools
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from models import kept_bytes
from support import (
    Model,
    assert_same_tensors,
    assert_trains_the_same,
    chains,
    fused_copy,
    leaves,
    parameter,
    profiled,
    randomized,
)
from test_autograd import penalty_gradients
from torch import Tensor, nn

pytestmark = pytest.mark.usefixtures("training")


def peak_bytes(call: Callable[[], object], device: str) -> int:
    """Of a call after the first, over what was allocated before it."""
    call()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


def sum_in_place(m: Model, x: Tensor, r: Tensor) -> Tensor:
    h = m.norm(x)
    h += r
    return h.relu_()


TAILS: dict[str, Callable[..., Tensor]] = {
    "norm, add, relu": lambda m, x, r: (m.norm(x) + r).relu(),
    "in place": sum_in_place,
    "scaled sum": lambda m, x, r: (x + r) / 2,
    "sum, elu": lambda m, x, r: F.elu(x + r),
    "layer scale": lambda m, x, r: r + x * m.w,
    "norm, add": lambda m, x, r: m.norm(x) + r,
    "masked softmax": lambda m, x, r: (x * 0.5 + torch.ones(64, 6).triu(-62).log()).softmax(1),
    "log_softmax": lambda m, x, r: (x - r).log_softmax(0),
    "sigmoid": lambda m, x, r: (x + m.w).sigmoid(),
    "tanh": lambda m, x, r: (x + r).tanh(),
    "exp": lambda m, x, r: (x - r).exp(),
    "sqrt": lambda m, x, r: (x + 9).sqrt(),
    "rsqrt": lambda m, x, r: (x + 9).rsqrt(),
    "reciprocal": lambda m, x, r: (x + 9).reciprocal(),
    "leaky_relu_": lambda m, x, r: F.leaky_relu(x + m.w, 0.2, True),
    "elu_": lambda m, x, r: F.elu(x + m.w, 0.7, True),
    "selu_": lambda m, x, r: F.selu(x + m.w, True),
}


@pytest.mark.parametrize("name", TAILS)
def test_a_chain_keeps_no_tensor_that_pytorch_does_not(name: str) -> None:
    def forward(m: Model, x: Tensor, r: Tensor) -> Tensor:
        return m.after(TAILS[name](m, (x / 8).cumsum(0), r.flip(0)).view(64, 6))

    model = randomized(
        Model(forward, norm=nn.BatchNorm1d(6), w=parameter(6), after=nn.Linear(6, 2))
    )
    x, r = leaves(2, 64, 6)
    fused = assert_trains_the_same(model, x, r)
    assert any(" " in chain for chain in chains(fused))
    assert kept_bytes(lambda: fused(x, r)) < kept_bytes(lambda: model(x, r)) + x.nbytes / 4


@pytest.mark.parametrize("name", ["in place", "layer scale", "masked softmax", "tanh", "elu_"])
def test_a_double_backward_follows_a_kept_result(name: str) -> None:
    def forward(m: Model, x: Tensor) -> Tensor:
        return TAILS[name](m, (x / 8).cumsum(0), x.flip(0))

    model, x = (
        randomized(Model(forward, norm=nn.BatchNorm1d(6), w=parameter(6))),
        torch.randn(64, 6),
    )
    outcomes = (penalty_gradients(m, m, x) for m in (fused_copy(model), model))
    assert_same_tensors(*outcomes, 1e-3)


def test_a_relus_gradient_from_its_result_is_pytorchs_at_the_ends(device: str) -> None:
    values = torch.tensor([0.0, -0.0, 1e-30, -1.0, torch.inf, -torch.inf], device=device)
    x, dy = torch.cartesian_prod(values, values).unbind(1)
    model, x = Model(lambda m, x: (x.flip(0) + m.zero).relu(), zero=0.0), x.clone().requires_grad_()
    ours, theirs = (torch.autograd.grad(m(x), x, dy) for m in (fused_copy(model), model))
    assert torch.equal(*ours, *theirs)


@pytest.mark.parametrize("name", ["scaled sum", "tanh", "sum, elu"])
def test_the_terms_of_a_first_sum_share_one_gradient(name: str, backward_calls: list[Any]) -> None:
    assert_trains_the_same(Model(TAILS[name]), *leaves(2))
    assert len(backward_calls[-1].gradients) == 1


@pytest.mark.parametrize("has_gradient", [False, True])
def test_differences_are_ours_where_pytorch_would_negate_twice(has_gradient: bool) -> None:
    model = randomized(Model(lambda m, x, r: x - m.w - r, w=parameter(6)))
    model.w.requires_grad_(has_gradient)
    fused = assert_trains_the_same(model, torch.randn(4, 6), torch.randn(4, 6))
    assert chains(fused) == ["sub sub"] * has_gradient


def test_a_last_term_gets_dy_itself(backward_calls: list[Any]) -> None:
    fused, (x, r) = fused_copy(Model(lambda m, x, r: r + F.silu(x))), leaves(2)
    dy = torch.randn(4, 6)
    assert torch.autograd.grad(fused(x, r), (x, r), dy)[1].data_ptr() == dy.data_ptr()
    assert [call.steps for call in backward_calls] == ["silu"]


SUMS: dict[str, tuple[Callable[..., Tensor], list[bool]]] = {
    "difference": (lambda m, x, r: (x - r).sum(0), [True, False]),
    "both terms": (lambda m, x, r: (x + r + m.w).sum(-1, keepdim=True), [True, True]),
    "all axes": (lambda m, x, r: (x.tanh() + r).sum(), [False, True]),
    "steps after": (lambda m, x, r: F.silu((x - r).sum(0) * m.w), [True, False]),
    "kept result": (lambda m, x, r: (x + r).sum(1).sigmoid(), [True, True]),
    "read twice": (lambda m, x, r: (x * r + r).sum(0), [False, False]),
    "read after": (lambda m, x, r: (x - r).sum(0, keepdim=True) * x, [False, False]),
}


@pytest.mark.parametrize("name", SUMS)
def test_the_terms_of_a_sum_over_axes_get_a_view(name: str, device: str) -> None:
    function, repeats = SUMS[name]
    model = randomized(Model(function, w=parameter(6))).to(device)
    inputs = [x.detach().to(device).requires_grad_() for x in leaves(2)]
    assert_trains_the_same(model, *inputs)
    y = (fused := fused_copy(model))(*inputs)
    gradients = torch.autograd.grad(y, inputs, torch.randn_like(y))
    assert chains(fused)
    assert [0 in gradient.stride() for gradient in gradients] == repeats


class Residual(nn.Module):
    """With a projection, whose result PyTorch does not keep."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.body, self.shortcut = (
            nn.Sequential(nn.Conv2d(width, width, 1, bias=False), nn.BatchNorm2d(width))
            for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        h = self.body(x)
        h += self.shortcut(x)
        return h.relu_()


@pytest.mark.parametrize("trains", [False, True])
def test_a_residual_network_peaks_no_higher(trains: bool, device: str) -> None:
    model = nn.Sequential(*(Residual(16) for _ in range(4))).to(device).train(trains)
    fused, x = fused_copy(model), torch.randn(8, 16, 16, 16, device=device)

    def step(module: nn.Module) -> None:
        with torch.set_grad_enabled(trains):
            loss = module(x).square().sum()
        if trains:
            torch.autograd.grad(loss, list(module.parameters()))

    ours, theirs = (peak_bytes(lambda m=m: step(m), device) for m in (fused, model))
    assert ours <= 1.01 * theirs
    assert sum(chain.endswith("add relu") for chain in chains(fused)) == 4


@pytest.mark.parametrize("width", [2048, 2049])
@pytest.mark.parametrize("tail", ["gelu", "layer_norm gelu", "tanh"])
def test_an_f32_mlp_peaks_no_higher(width: int, tail: str, device: str) -> None:
    if device != "cuda":
        pytest.skip("only on CUDA does scratch come from PyTorch")
    layers = {"linear": nn.Linear(width, width), "layer_norm": nn.LayerNorm(width)}
    layers |= {"gelu": nn.GELU(), "tanh": nn.Tanh()}
    model = nn.Sequential(*[layers[name] for name in f"linear {tail}".split()] * 3).to(device)
    fused, x = fused_copy(model), torch.randn(4096, width, device=device)
    with torch.no_grad():
        ours, theirs = (peak_bytes(lambda m=m: m(x), device) for m in (fused, model))
        torch.testing.assert_close(fused(x), model(x), rtol=1e-4, atol=1e-4)
    assert ours <= 1.01 * theirs
    assert chains(fused) == [f"linear {tail}"] * 3


@pytest.mark.usefixtures("cuda_rules")
def test_a_large_linear_begins_a_chain_unless_it_would_leave_an_operation_alone() -> None:
    def forward(m: Model, x: Tensor) -> Tensor:
        return m.small(m.second(m.first(x.relu()).tanh()).sigmoid())

    large = {name: nn.Linear(1024, 1024) for name in ("first", "second")}
    model, x = Model(forward, **large, small=nn.Linear(1024, 8)), torch.randn(5, 1024)
    fused = fused_copy(model)
    with torch.no_grad():
        torch.testing.assert_close(fused(x), model(x))
    assert chains(fused) == ["relu linear tanh", "linear sigmoid linear"]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_max_pooling_keeps_two_bytes_for_each_result(layout: Any, device: str) -> None:
    model = nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.BatchNorm2d(4)).to(device)
    x = torch.randn(2, 4, 9, 8, device=device).to(memory_format=layout)
    assert chains(assert_trains_the_same(model, x)) == ["relu max_pool2d batch_norm"]
    fused = fused_copy(model[:2])
    assert kept_bytes(lambda: fused(x.requires_grad_())) == x.nbytes + 2 * (2 * 4 * 5 * 4)


def test_a_dropout_that_is_off_costs_no_call_or_copy(device: str) -> None:
    def forward(m: Model, x: Tensor) -> Tensor:
        h = F.dropout(x, 0.0)
        return m.norm(h + m.linear(h))

    model = Model(forward, norm=nn.LayerNorm(64), linear=nn.Linear(64, 64)).to(device)
    x = torch.randn(512, 64, device=device)
    fused = assert_trains_the_same(model, x)
    fused(x)  # Dynamo's own examples may be copies
    assert profiled(lambda: fused(x)).keys().isdisjoint(["aten::clone", "aten::dropout"])
    assert chains(fused) == ["add layer_norm"]


def test_a_stochastic_depth_copies_nothing(device: str) -> None:
    def forward(m: Model, x: Tensor) -> Tensor:
        mask = x.new_empty(len(x), 1).bernoulli_(0.8).div_(0.8)
        return x + m.linear(x) * m.w * mask

    model = Model(forward, w=parameter(64), linear=nn.Linear(64, 64)).to(device)
    x = torch.randn(512, 64, device=device)
    fused = assert_trains_the_same(model, x)
    assert not profiled(lambda: fused(x))["aten::clone"]
