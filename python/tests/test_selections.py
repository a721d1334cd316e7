"""Masks, extremes and pooling: in `functional`, and as `fuse` finds them."""

import math
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import functional as NF
from normfuse.torch import report
from support import (
    Model,
    assert_close,
    assert_same_model,
    assert_same_tensors,
    assert_trains_the_same,
    chains,
    profiled,
    randomized,
)
from torch import Tensor, nn


def ones(x: Tensor) -> Tensor:
    return torch.ones(x.shape[-2:], device=x.device)


def both(result: Any) -> Any:
    return result.values.tanh(), result.indices + 1


SPELLINGS = [
    (lambda m, x: (x * 0.5).masked_fill(m.mask, -math.inf).softmax(-1), "mul masked_fill softmax"),
    (lambda m, x: (x * 2).masked_fill_(m.mask, 2).tanh(), "mul masked_fill tanh"),
    (lambda m, x: torch.masked_fill(x.tanh(), m.mask, m.scalar), "tanh masked_fill"),
    (lambda m, x: torch.where(m.mask, x.tanh(), x * 2), "tanh mul where"),
    (lambda m, x: torch.where(m.mask, 0.5, x.tanh()), "tanh where"),
    (lambda m, x: x.tanh().where(m.mask, m.scalar).exp(), "tanh where exp"),
    (lambda m, x: x.masked_fill(ones(x).triu(1).bool(), -1e9).softmax(-1), "causal_mask softmax"),
    (lambda m, x: x.masked_fill(ones(x).tril(2) == 0, 0.0).exp(), "causal_mask exp"),
    (lambda m, x: x.tanh().masked_fill(~ones(x).bool().tril(-1), 3.0), "tanh causal_mask"),
    (lambda m, x: torch.max(x.tanh(), 1)[0] * 2, "tanh max mul"),
    (lambda m, x: x.relu().min(dim=-1, keepdim=True).values.exp(), "relu min exp"),
    (lambda m, x: both(x.relu().max(2)), "relu max tanh"),
    (lambda m, x: x - x.max(-1, True)[0], "max sub"),
    (lambda m, x: x.tanh().max() * 2, "tanh amax mul"),
    (lambda m, x: torch.min(x.tanh(), x), "tanh minimum"),
    (lambda m, x: torch.max(x * 2, torch.tensor(0.5)), "mul maximum"),
    (lambda m, x: torch.min(x + 1, torch.tensor(0.5, device=x.device)), "add minimum"),
    (lambda m, x: F.max_pool2d(x.relu(), 3, 2, 1).tanh(), "relu max_pool2d tanh"),
    (lambda m, x: torch.max_pool2d(x * 2, 2, ceil_mode=True), "mul max_pool2d"),
    (lambda m, x: F.avg_pool2d(x.exp(), 3, 1, 1, False, False) - x, "exp avg_pool2d sub"),
    (lambda m, x: F.avg_pool3d(x.tanh(), 2, divisor_override=3), "tanh avg_pool3d"),
    (lambda m, x: F.adaptive_max_pool2d(x.tanh(), (None, 3)), "tanh adaptive_max_pool2d"),
    (lambda m, x: F.adaptive_avg_pool1d(x[0].tanh(), 4), "tanh adaptive_avg_pool1d"),
    (lambda m, x: F.max_pool1d(x[0], 2, dilation=2).exp(), "max_pool1d exp"),
]


def model_of(function: Any, device: str) -> nn.Module:
    model = Model(function, scalar=nn.Parameter(torch.tensor(0.25)))
    model.register_buffer("mask", torch.arange(42).view(6, 7) % 3 == 0)
    return model.to(device)


@pytest.mark.parametrize(("function", "chain"), SPELLINGS, ids=[chain for _, chain in SPELLINGS])
def test_a_spelling_is_one_chain(
    function: Any, chain: str, device: str, backward_calls: list[Any]
) -> None:
    x = torch.randn(2, 4, 6, 7, device=device)
    for each in (x, x.contiguous(memory_format=torch.channels_last)):
        assert chains(assert_same_model(model_of(function, device), each)) == [chain]
    assert_trains_the_same(model_of(function, device), x)
    # PyTorch keeps less for the first, and has another gradient of a NaN for the second.
    assert backward_calls or chain in ("max sub", "tanh amax mul")


@pytest.mark.parametrize(
    ("function", "chain"),
    [
        (lambda m, x: x.tanh().argmax(1) + 1, "tanh argmax"),
        (lambda m, x: torch.argmin(x.relu(), dim=-1, keepdim=True), "relu argmin"),
        (lambda m, x: x.tanh().max(2)[1], "tanh argmax"),
    ],
)
def test_a_position_ends_its_chain(function: Any, chain: str, device: str) -> None:
    model = Model(lambda m, x: (x * 2, function(m, x)))
    x = torch.randn(2, 4, 6, 7, device=device)
    assert chains(assert_same_model(model, x)) == [chain]
    assert_trains_the_same(model, x)
    alone = Model(lambda m, x: x.tanh().argmax(1))
    assert chains(assert_trains_the_same(alone, x, strict=True)) == ["tanh", "argmax"]


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: F.max_pool2d(x.tanh(), 2, return_indices=True),
        lambda m, x: F.adaptive_max_pool2d(x.tanh(), 2, True),
        lambda m, x: torch.adaptive_max_pool1d(x[0].tanh(), 2),
        lambda m, x: x.tanh().argmax(),
        lambda m, x: torch.where(m.mask, 1.0, 2.0) * x,
        lambda m, x: x.tanh().masked_fill(m.mask.triu(1), 0),
        lambda m, x: F.dropout2d(x.tanh()),
    ],
)
def test_what_has_no_step_stays_with_pytorch(function: Any, device: str) -> None:
    fused = assert_same_model(model_of(function, device), torch.randn(2, 4, 6, 7, device=device))
    assert report(fused).left


def test_pooling_modules_join_a_sequence(device: str) -> None:
    model = nn.Sequential(
        *(
            nn.Conv2d(3, 4, 1, bias=False),
            nn.ReLU(True),
            nn.MaxPool2d(2),
            nn.Conv2d(4, 4, 1, bias=False),
        ),
        *(nn.BatchNorm2d(4), nn.ReLU(True), nn.AvgPool2d(3, 2, 1), nn.AdaptiveMaxPool2d(2)),
    )
    x = torch.randn(5, 3, 12, 14, device=device)
    for check in (assert_same_model, assert_trains_the_same):
        assert chains(check(randomized(model.to(device)), x, tolerance=1e-3)) == [
            "relu max_pool2d",
            "batch_norm relu avg_pool2d adaptive_max_pool2d",
        ]


def test_an_input_that_is_overwritten_before_a_pooling_takes_two_chains(device: str) -> None:
    model = nn.Sequential(nn.ReLU(True), nn.MaxPool1d(2))
    fused = assert_same_model(model, torch.randn(3, 4, 8, device=device), strict=True)
    assert chains(fused) == ["relu", "max_pool1d"]


def test_a_long_run_of_composite_steps_is_cut_into_chains(device: str) -> None:
    def forward(m: Any, x: Tensor) -> Tensor:
        values = [x]
        for _ in range(12):
            x = torch.where(m.mask, x.tanh(), x - x.max(-1, keepdim=True)[0] * 0.5)
            values.append(x)
        return F.cross_entropy(sum(values) / 9, m.labels, label_smoothing=0.1)

    model = model_of(forward, device)
    model.labels = torch.randint(7, (6,), device=device)
    for check in (assert_same_model, assert_trains_the_same):
        assert len(chains(check(model, torch.randn(6, 7, device=device), strict=True))) > 3


def test_a_copy_that_is_only_read_is_skipped() -> None:
    def forward(m: Any, x: Tensor) -> Tensor:
        before = x.clone().detach()
        return (x.relu_() if m.writes else x.relu()) + before

    assert not report(assert_same_model(Model(forward, writes=False), torch.randn(9))).left
    assert report(assert_same_model(Model(forward, writes=True), torch.randn(9))).left


@pytest.mark.usefixtures("training")
def test_a_masked_nan_and_a_masked_row_leave_no_trace(device: str) -> None:
    x = torch.randn(5, 6, device=device)
    x[0, 5] = math.nan
    y = NF.safe_softmax(NF.causal_mask(x.requires_grad_(), -1, 2), -1)
    y.backward(dy := torch.randn_like(y))
    seen = torch.ones_like(x).tril(-1).triu(-2).bool()
    exact = x.detach().double().requires_grad_()
    expected = F.pad(exact[1:].masked_fill(~seen[1:], -math.inf).softmax(-1), (0, 0, 1, 0))
    expected.backward(dy.double())
    assert_close(y, expected)
    assert_close(x.grad, exact.grad)


TABLE = torch.linspace(-1, 1, 12).view(6, 2)
CALLS = {
    "masked_fill": lambda f, x: f.masked_fill(x, x[0] > 0, 2.0),
    "where": lambda f, x: f.where(x > 0, x, x[0, 0]),
    "causal_mask": lambda f, x: f.causal_mask(x, 1, 3, 0.5),
    "safe_softmax": lambda f, x: f.safe_softmax(f.causal_mask(x, -1), -1),
    "max": lambda f, x: tuple(f.max(x, 1)),
    "min": lambda f, x: f.min(x, -1, keepdim=True).values,
    "argmax": lambda f, x: (x * 1, f.argmax(x, 1)),
    "max_pool": lambda f, x: f.max_pool2d(x, 3, 2, 1),
    "avg_pool": lambda f, x: f.avg_pool1d(x, 3, 2, 1, True, False),
    "adaptive_pool": lambda f, x: f.adaptive_max_pool2d(f.adaptive_avg_pool1d(x, 5), (2, 3)),
    "rope": lambda f, x: f.rope(x, TABLE.to(x).cos(), TABLE.to(x).sin()),
    "cross_entropy": lambda f, x: f.cross_entropy(x, (x[:, 0] > 0).long(), label_smoothing=0.1),
    "linear_cross_entropy": lambda f, x: f.linear_cross_entropy(
        x[0], x[1], (x[2, :, 0] > 0).long()
    ),
    "quantize": lambda f, x: (x * 1, *f.quantize(x.detach(), torch.int8, group_size=4)),
}


def derivatives(function: Any, x: Tensor, create_graph: bool = False) -> list[Tensor]:
    results = function(NF, x)
    results = results if isinstance(results, tuple) else (results,)
    return [*results, *torch.autograd.grad(results[0].sin().sum(), x, create_graph=create_graph)]


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize("name", CALLS)
def test_compilers_and_higher_derivatives_agree_with_the_kernels(name: str, device: str) -> None:
    x = torch.randn(3, 6, 8, device=device, requires_grad=True)
    direct = derivatives(CALLS[name], x)
    torch.compiler.reset()
    compiled = torch.compile(CALLS[name], backend="aot_eager", fullgraph=True)
    assert_same_tensors(derivatives(compiled, x), direct)
    assert any(key.startswith("normfuse::") for key in profiled(lambda: compiled(NF, x)))
    twice = derivatives(CALLS[name], x, create_graph=True)
    assert_same_tensors(twice, direct)
    (curvature,) = torch.autograd.grad(twice[-1].sum(), x)
    assert curvature.isfinite().all() and curvature.any()
