"""Gradients that backward doesn't write, and inputs that it reads only once."""

from typing import Any

import pytest
import torch
import torch.nn.functional as F
from normfuse import _native
from support import (
    Model,
    assert_same_model,
    assert_same_tensors,
    assert_trains_the_same,
    chains,
    fused_copy,
    parameter,
)
from torch import Tensor

pytestmark = pytest.mark.usefixtures("training")

# Each with the number of gradients that the library must write, of those of x, a, b and w.
SUMS = {
    "terms in a row": (lambda m, x, a, b: F.gelu(F.silu(x) * m.w + a + b), 3),
    "x among them": (lambda m, x, a, b: F.gelu(x - m.w + a + 1 + b), 2),
    "a last sum": (lambda m, x, a, b: F.silu(x) + a - m.w + b, 2),
    "differences": (lambda m, x, a, b: x - m.w - a - b, 3),
    "a step between": (lambda m, x, a, b: F.gelu((F.silu(x) + a) * m.w + b), 4),
    "a term with another use": (lambda m, x, a, b: F.gelu(F.silu(x) * m.w + a + b) * a, 4),
    "two dtypes": (lambda m, x, a, b: F.gelu(F.silu(x) * m.w + a + b.half()), 4),
}


@pytest.mark.parametrize("name", SUMS)
def test_terms_of_one_sum_share_a_gradient(
    name: str, device: str, backward_calls: list[Any]
) -> None:
    forward, written = SUMS[name]
    model, inputs = Model(forward, w=parameter(6)).to(device), torch.randn(3, 4, 6, device=device)
    assert_trains_the_same(model, *inputs, tolerance=2e-3 if name == "two dtypes" else 1e-5)
    assert len(backward_calls[-1].gradients) == written


def test_leaves_that_share_a_gradient_accumulate_apart() -> None:
    model, outcomes = Model(SUMS["x among them"][0], w=parameter(6)), []
    inputs, dy = torch.randn(3, 4, 6), torch.randn(4, 6)
    for module in (fused_copy(model), model):
        x, a, b = (tensor.clone().requires_grad_() for tensor in inputs)
        module(x, a, b).backward(dy)
        (2 * a).sum().backward()
        module(x, a, b).backward(dy)
        outcomes.append([x.grad, a.grad, b.grad])
    assert_same_tensors(*outcomes, 1e-5)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 6), torch.float32), ((4, 6), torch.bfloat16)], ids=["summed", "cast"]
)
def test_views_of_two_parameters_get_buffers_of_their_own(shape: Any, dtype: torch.dtype) -> None:
    def forward(m: Model, x: Tensor) -> Tensor:
        return F.gelu(F.silu(x.float()) + m.a.view(shape) + m.b.view(shape)).to(dtype)

    size = shape[0] * shape[1]
    model = fused_copy(Model(forward, a=parameter(size), b=parameter(size)).to(dtype))
    model(torch.randn(4, 6, dtype=dtype)).sum().backward()
    assert chains(model)
    assert model.a.grad.data_ptr() != model.b.grad.data_ptr()


REDUCTIONS = {
    "amax": lambda h, dim: h.amax(dim),
    "amin": lambda h, dim: h.amin(dim, keepdim=True),
    "logsumexp": lambda h, dim: h.logsumexp(dim),
    "std": lambda h, dim: h.std(dim),
    "var": lambda h, dim: h.var(dim).tanh(),
    "norm": lambda h, dim: h.norm(dim=dim),
}


@pytest.mark.usefixtures("cuda_rules")
@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize(
    ("shape", "dim", "saves"),
    [((3, 70, 8), 1, True), ((3, 9000), -1, True), ((3, 20, 8), 1, False), ((3, 700), -1, False)],
)
def test_a_long_reduction_keeps_records_for_a_gpu(
    name: str, shape: tuple[int, ...], dim: int, saves: bool, device: str, monkeypatch: Any
) -> None:
    def forward(m: Model, x: Tensor) -> Any:
        return REDUCTIONS[name]((x * torch.sigmoid(m.w)).clamp(-1, 1), dim)  # with ties

    steps, prepare = set(), _native.Prepared

    def note(label: str, x: Any, given: Any, *others: Any) -> Any:
        steps.update(step._spec[0] for step in given)
        return prepare(label, x, given, *others)

    monkeypatch.setattr(_native, "Prepared", note)
    model = Model(forward, w=parameter(shape[-1])).to(device)
    assert_trains_the_same(model, 3 * torch.randn(shape, device=device))
    assert ("save_stats" in steps) == saves


def test_a_value_from_before_a_training_batch_norm_stays_in_its_chain(device: str) -> None:
    def forward(m: Model, x: Tensor) -> Any:
        h = x * m.w
        return m.norm(h) * torch.sigmoid(h), h

    model = Model(forward, w=parameter(6), norm=torch.nn.BatchNorm1d(6)).to(device)
    fused = assert_trains_the_same(model, torch.randn(9, 6, device=device))
    assert chains(fused) == ["mul", "batch_norm sigmoid mul"]  # cut where h is returned


def test_such_a_value_has_read_the_statistics_before_they_moved(device: str) -> None:
    def forward(m: Model, x: Tensor) -> Any:
        h = F.silu(x + m.norm.running_mean)
        return m.norm(h) * h + m.norm.running_mean

    model = Model(forward, norm=torch.nn.BatchNorm1d(6)).to(device)
    assert_trains_the_same(model, torch.randn(9, 6, device=device))
    assert_same_model(model, torch.randn(9, 6, device=device))
