"""Lone passes over strided or broadcast tensors, and the copies inside PyTorch's other calls."""

from typing import Any

import pytest
import torch
import torch.nn.functional as F
from support import Model, assert_same_model, assert_trains_the_same, chains, fused_copy
from torch import Tensor

pytestmark = pytest.mark.usefixtures("cuda_rules")

SHAPE = (3, 4, 32, 32)

# With the chains that each makes in inference.
FORWARDS: dict[str, tuple[Any, list[str]]] = {
    "alike": (lambda m, x: x + x.flip(0), []),
    "alike in another order": (lambda m, x: x.mT * x.flip(0).mT, []),
    "broadcast": (lambda m, x: x + x[0, 0, 0], ["add"]),
    "transposed": (lambda m, x: x.mT - x, ["sub"]),
    "in place": (lambda m, x: x.mul_(x[:, :1].flip(0)), ["mul"]),
    "a number first": (lambda m, x: 2 - x[::2], ["sub"]),
    "a number first, dense": (lambda m, x: 2 - x, []),
    "small samples": (lambda m, x: x[:, 0] + x[0, 0, 0], []),
    "integers": (lambda m, x: x.argsort() + x[0, 0, 0].argsort(), []),
    "heads joined": (lambda m, x: x.transpose(1, 2).contiguous(), ["copy"]),
    "reshape that copies": (lambda m, x: x.transpose(1, 2).reshape(-1, 32, 128), ["copy"]),
    "flatten that copies": (lambda m, x: x.transpose(1, 2).flatten(2), ["copy"]),
    "six axes": (lambda m, x: x.view(-1, 4, 4, 8, 4, 8).permute(0, 2, 4, 3, 5, 1).flatten(), []),
    "pixel shuffle": (lambda m, x: x.view(-1, 2, 2, 32, 32).permute(0, 3, 1, 4, 2).flatten(), []),
    "reshape that views": (lambda m, x: x.transpose(1, 2).reshape(-1, 32, 4, 2, 16).zero_(), []),
    "factors": (
        lambda m, x: (x.transpose(1, 2) * 0.5) @ x.permute(0, 2, 3, 1),
        ["mul copy", "copy"],
    ),
    "factors that lie well": (lambda m, x: x @ x.mT, []),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_what_pytorch_would_take_one_value_at_a_time_is_ours(name: str, device: str) -> None:
    forward, wanted = FORWARDS[name]
    model, x = Model(forward), torch.randn(SHAPE, device=device)
    fused = assert_same_model(model, x)
    assert chains(fused) == wanted
    for batch in (5, 7):  # which makes it a symbol
        x = torch.randn(batch, *SHAPE[1:], device=device)
        ours, theirs = fused(x.clone()), model(x.clone())
        torch.testing.assert_close(ours, theirs, check_stride=True)
        assert chains(fused) == wanted


@pytest.mark.parametrize("name", ["broadcast", "reshape that copies", "factors"])
def test_with_gradients_it_stays_pytorchs(name: str, device: str) -> None:
    fused = assert_trains_the_same(Model(FORWARDS[name][0]), torch.randn(SHAPE, device=device))
    assert chains(fused) == []


@pytest.mark.parametrize(("name", "function"), [("gelu", F.gelu), ("to", Tensor.float)])
def test_long_formulas_and_casts_are_ours_in_16_bits(name: str, function: Any, device: str) -> None:
    model, x = Model(lambda m, x: function(x)), torch.randn(SHAPE, device=device)
    assert chains(assert_same_model(model, x.bfloat16())) == [name]
    assert chains(assert_same_model(model, x)) == []
    assert chains(assert_trains_the_same(model, x.bfloat16(), tolerance=2e-2)) == []


def test_the_repeated_heads_of_a_growing_cache(device: str) -> None:
    def forward(m: Any, x: Tensor, keys: Tensor) -> Any:
        return x.tanh() * 2, keys[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)

    fused, x = fused_copy(Model(forward)), torch.randn(3, 8, device=device)
    for length in (32, 33, 34):
        keys = torch.randn(3, 4, length, 32, device=device)
        assert fused(x, keys)[1].equal(keys.repeat_interleave(2, 1))
        assert chains(fused) == ["tanh mul", "copy"]


@pytest.mark.parametrize("shape", [(3, 1, 32, 32), (1, 4, 32, 32), (3, 4, 1, 32)], ids=str)
def test_a_cast_of_a_broadcast_tensor_has_pytorchs_strides(shape: Any, device: str) -> None:
    model, x = Model(lambda m, x: x.float()), torch.randn(shape).to(device, torch.bfloat16)
    fused = fused_copy(model)
    torch.testing.assert_close(fused(x.expand(SHAPE)), model(x.expand(SHAPE)), check_stride=True)
    assert chains(fused) == ["to"]


def test_a_reshape_that_copies_gives_no_view(device: str) -> None:
    fused = fused_copy(Model(FORWARDS["reshape that copies"][0]))
    y = fused(torch.randn(SHAPE, device=device))
    with torch.enable_grad():
        assert y.add_(torch.ones(1, device=device, requires_grad=True)).requires_grad


def test_a_reshape_that_views_still_does_in_inference_mode(device: str) -> None:
    fused = fused_copy(Model(FORWARDS["reshape that views"][0]))
    with torch.inference_mode():
        fused(x := torch.randn(SHAPE, device=device))
    assert not x.any()
