"""A 16-bit Linear onto a vocabulary of odd size, which `fuse` gives PyTorch as aligned products."""

import copy
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from models import kept_bytes
from normfuse.torch import _odd_linear, fuse
from support import (
    Model,
    assert_close,
    assert_same_model,
    assert_trains_the_same,
    fused_copy,
    profiled,
)
from torch import Tensor, nn

pytestmark = pytest.mark.usefixtures("cuda_rules")

WIDTH, CLASSES = 16, 8195
BF16 = 2e-2


@pytest.fixture(autouse=True)
def without_onednn(monkeypatch: pytest.MonkeyPatch) -> None:
    """It refuses interleaved batches, and PyTorch then switches it off for good."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


def head(device: str, classes: int = CLASSES, bias: bool = True) -> nn.Module:
    return nn.Linear(WIDTH, classes, bias).to(device, torch.bfloat16)


def hidden(device: str, *shape: int) -> Tensor:
    return torch.randn(*shape or (2, 150), WIDTH).to(device, torch.bfloat16)


def is_in_phases(call: Any) -> bool:
    counts = profiled(call)
    return counts["aten::bmm"] + counts["aten::baddbmm"] == 1


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("rest", range(8))
def test_every_size_has_the_result_and_gradients(rest: int, bias: bool, device: str) -> None:
    model, x = head(device, 8192 + rest, bias), hidden(device)
    fused = assert_same_model(model, x)
    assert is_in_phases(lambda: fused(x)) == (rest > 0)
    assert_trains_the_same(model, x, tolerance=BF16)


@pytest.mark.parametrize("rest", range(1, 8))
def test_each_phase_is_aligned(rest: int, monkeypatch: pytest.MonkeyPatch) -> None:
    calls = []
    monkeypatch.setattr(_odd_linear, "_multiply", lambda *tensors: calls.append(tensors))
    fuse(head("cpu", 8192 + rest))(hidden("cpu", 256))
    x, weight, _, y = calls[0]
    assert y.numel() > 0.99 * 256 * 8192
    for tensor in (x, weight, y):
        assert not any(n % 8 for n in (tensor.shape[2], *tensor.stride()[:2]))
        assert tensor.data_ptr() % 16 == 0


@pytest.mark.parametrize("shape", [(0,), (1,), (256,), (3, 0), (3, 171)], ids=str)
def test_any_number_of_rows_in_a_forward_of_ones_own(shape: tuple[int, ...], device: str) -> None:
    model = Model(lambda m, x: m.head(x.transpose(0, -2)).mul_(2), head=head(device))
    assert_same_model(model, hidden(device, *shape))
    assert_trains_the_same(model, hidden(device, *shape), tolerance=BF16)


SPELLINGS = {
    "inside larger tensors": lambda m, x: F.linear(x, m.head.weight[2:], m.head.bias[1:-1]),
    "operator": lambda m, x: x @ m.head.weight.T,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_forward_keeps_its_graph_for_it(name: str, device: str) -> None:
    model, x = Model(SPELLINGS[name], head=head(device)), hidden(device)
    fused = assert_same_model(model, x)
    assert is_in_phases(lambda: fused(x))


def test_a_tied_f32_head_under_autocast(device: str) -> None:
    def forward(m: Any, x: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16):
            return m.head(x + m.head.weight[:150])

    model, x = Model(forward, head=head(device).float()), hidden(device).float()
    fused = assert_trains_the_same(model, x, tolerance=BF16)
    assert is_in_phases(lambda: fused(x))


@pytest.mark.usefixtures("training")
def test_a_frozen_head_keeps_no_input(device: str) -> None:
    model, x = head(device).requires_grad_(False), hidden(device).requires_grad_()
    fused = assert_trains_the_same(model, x, tolerance=BF16)
    assert kept_bytes(lambda: fused(x)) == model.weight.nbytes


@pytest.mark.usefixtures("training")
def test_a_gradient_penalty(device: str) -> None:
    model, x, found = head(device), hidden(device).requires_grad_(), []
    for each in (fused_copy(model), model):
        (dx,) = torch.autograd.grad(each(x).square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(dx.square().sum(), [x, *each.parameters()]))
    for ours, theirs in zip(*found, strict=True):
        assert_close(ours, theirs, 2 * BF16)


@pytest.mark.usefixtures("training")
def test_calls_under_autocast_share_the_weights_cast(device: str) -> None:
    if device == "cpu":
        pytest.skip("the CPU's autocast has no einsum")
    model, x = head(device).float(), hidden(device, 3, 4).float().requires_grad_()
    fused = fused_copy(model)
    with torch.autocast(device, torch.bfloat16):
        kept = [kept_bytes(lambda m=m: [*map(m, x)]) for m in (fused, model)]
    assert kept[0] <= kept[1]


@pytest.mark.usefixtures("training")
def test_a_sparse_gradient(device: str) -> None:
    model, x = head(device, bias=False), hidden(device, 4).requires_grad_()
    places = torch.randint(CLASSES, (4, 1), device=device)
    found = [
        torch.autograd.grad(each(x).gather(1, places, sparse_grad=is_sparse).sum(), x)
        for each, is_sparse in ((fused_copy(model), True), (model, False))
    ]
    assert_close(found[0][0], found[1][0])


@pytest.mark.parametrize("change", [lambda x: x.float(), lambda x: x.repeat(1, 1, 2)])
def test_a_wrong_input_gets_pytorchs_error(change: Any, device: str) -> None:
    model, x = head(device), change(hidden(device))
    messages = []
    for each in (fuse(copy.deepcopy(model)), model):
        with pytest.raises(RuntimeError) as error:
            each(x)
        messages.append(str(error.value))
    assert messages[0] == messages[1]
