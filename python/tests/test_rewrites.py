"""Forwards that look like what a rewrite of the graph is for, and differ in one thing."""

from typing import Any

import pytest
import torch
import torch.nn.functional as F
from support import Model, assert_same_model, assert_trains_the_same, parameter
from torch import Tensor, nn

pytestmark = pytest.mark.usefixtures("cuda_rules")


def chunks_by_axis(m: Any, x: Tensor) -> Any:
    a, b = (x * m.w).tanh().chunk(2, axis=1)
    return a.sigmoid() * b


def unbind_by_axis(m: Any, x: Tensor) -> Any:
    a, b, c, d = (x * m.w).tanh().permute(2, 0, 1).unbind(axis=2)
    return (a * b + c).tanh() * d


def pairs_by_axis(m: Any, x: Tensor) -> Any:
    a, b = (x * m.w).view(4, 4, 2, 2).unbind(axis=-1)
    return torch.stack((-b, a), axis=-1).flatten(2).tanh()


def loss_after(view: Any) -> Any:
    labels = torch.arange(16) % 4
    return lambda m, x: F.cross_entropy(view((x * m.w).tanh()), labels.to(x.device))


def written_through_einsum(m: Any, x: Tensor) -> Any:
    h = (x * m.w).sin() * 2
    a, b, c, d = (h[i] for i in range(4))
    torch.einsum("ij->ji", a).mul_(2)
    return (a * b + c).tanh() + d


def source_of_einsum_written(m: Any, x: Tensor) -> Any:
    h = (x * m.w).sin() * 2
    view = torch.einsum("ijk->jik", h)
    a, b, c, d = (view[i] for i in range(4))
    h.mul_(2)
    return (a * b + c).tanh() + d


FORWARDS = {
    "chunk(axis=)": chunks_by_axis,
    "unbind(axis=)": unbind_by_axis,
    "pairs by axis=": pairs_by_axis,
    "view(size=)": loss_after(lambda h: h.view(size=(16, 4))),
    "view(dtype)": loss_after(lambda h: h.view(torch.float32).view(16, 4)),
    "the first true": lambda m, x: (x * m.w).tanh() * (x > 0).max(1, True)[1],
    "one constant twice": lambda m, x: (torch.max(c := torch.tensor(0.5), c) + x).tanh(),
    "written through einsum": written_through_einsum,
    "source of einsum written": source_of_einsum_written,
}


@pytest.mark.parametrize("name", FORWARDS)
def test_it_is_as_in_pytorch(name: str, device: str) -> None:
    model, x = Model(FORWARDS[name], w=parameter(4)).to(device), torch.randn(4, 4, 4, device=device)
    assert_same_model(model, x)
    assert_trains_the_same(model, x)


def test_a_single_element_keeps_the_dtype_of_its_tensor(device: str) -> None:
    model = Model(lambda m, x, scale: (x * scale)[0, 0].tanh() * 2)
    x = torch.randn(4, 4, device=device, dtype=torch.bfloat16)
    assert_same_model(model, x, torch.randn((), device=device))


def test_a_bias_is_read_before_a_later_write(device: str) -> None:
    def forward(m: Any, x: Tensor) -> Any:
        h = m.conv(x)
        m.conv.bias.add_(1)
        return (h.permute(0, 2, 3, 1) * 2).tanh()

    model = Model(forward, conv=nn.Conv2d(4, 4, 1)).to(device)
    assert_same_model(model, torch.randn(2, 4, 3, 3, device=device))


@pytest.mark.usefixtures("training")
def test_a_returned_view_still_leads_to_its_product(device: str) -> None:
    def forward(m: Any, x: Tensor) -> Any:
        rows = x.view(-1, 1024)
        y = (rows @ m.w).view(2, 3, 1024).tanh() * 2
        return rows, y

    model = Model(forward, w=nn.Parameter(torch.randn(1024, 1024) / 32)).to(device)
    x = torch.randn(2, 3, 1024, device=device, requires_grad=True)
    fused = assert_trains_the_same(model, x)
    ours, exact = (torch.autograd.grad(y.sum(), rows) for rows, y in (fused(x), model(x)))
    torch.testing.assert_close(ours, exact, rtol=1e-4, atol=1e-4)
