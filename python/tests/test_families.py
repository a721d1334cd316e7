"""Inputs that differ only in their sizes get their plans from the first such call's."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import _chain, _training, fuse, report
from support import (
    GRADIENT_TOLERANCE,
    Model,
    assert_close,
    assert_same_tensors,
    chains,
    fused_copy,
    randomized,
    train_step,
)
from torch import Tensor, nn

pytestmark = pytest.mark.usefixtures("cuda_rules")

WIDTH = 24


def residual(m: Model, x: Tensor) -> Any:
    h = x + x.flip(0)
    return m.norm(h), h


def gate(m: Model, x: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return F.silu(a) * b


# With whether a later length needs no plan of its own: without gradients, and with them.
FORWARDS: dict[str, tuple[Callable[[Model, Tensor], Any], bool, bool]] = {
    "residual": (residual, True, True),
    "transposed": (lambda m, x: (x.transpose(0, 1) * 2).softmax(0), True, True),
    "scores": (lambda m, x: (x @ x.mT * 0.1).softmax(-1), True, True),
    "groups": (lambda m, x: F.group_norm(x.mT, 6).relu(), True, True),
    "reduced": (lambda m, x: x.tanh().amax(1, keepdim=True), True, False),
    "gate": (gate, True, False),
    "pooled": (lambda m, x: F.max_pool1d(x.mT.tanh(), 2), False, False),
}


@pytest.fixture
def plans(monkeypatch: pytest.MonkeyPatch) -> list[None]:
    made, make = [], _chain.make_plan
    for module in (_chain, _training):
        monkeypatch.setattr(module, "make_plan", lambda *a: made.append(None) or make(*a))
    return made


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", FORWARDS)
def test_a_new_length(name: str, trains: bool, plans: list[None], device: str) -> None:
    forward, *is_resized = FORWARDS[name]
    model = randomized(Model(forward, norm=nn.LayerNorm(WIDTH))).to(device)
    fused, counts = fused_copy(model), []
    for length in (17, 18, 21, 19, WIDTH, 22, 3):
        x = torch.randn(5, length, WIDTH, device=device)
        plans.clear()
        found = [train_step(m, m, [x]) if trains else m(x) for m in (fused, model)]
        assert_same_tensors(*found, GRADIENT_TOLERANCE)
        assert chains(fused) and not [e for e in report(fused).left if "shape" in e.reason]
        counts.append(len(plans))
    assert (counts[2] == counts[3] == counts[5] == 0) == is_resized[trains]


def test_the_bits_and_strides_are_those_of_a_plan_of_its_own(device: str) -> None:
    model = nn.Sequential(nn.GroupNorm(2, 6), nn.SiLU()).to(device)
    x = torch.randn(11, 6, 1, 21, device=device).to(memory_format=torch.channels_last)
    fused = fused_copy(model)
    fused(torch.randn(9, 6, 1, 19, device=device).to(memory_format=torch.channels_last))
    ours, own = fused(x), fused_copy(model)(x)
    assert ours.equal(own) and ours.stride() == own.stride()


def test_a_size_that_a_layer_names_is_still_checked() -> None:
    fused = fuse(nn.LayerNorm(WIDTH, elementwise_affine=False))
    assert_close(fused(x := torch.randn(9, WIDTH)), F.layer_norm(x, (WIDTH,)))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        fused(torch.randn(9, WIDTH + 1))
