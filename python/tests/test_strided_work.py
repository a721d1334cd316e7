"""Lone passes over strided or broadcast tensors, and the copies inside PyTorch's other calls."""

from typing import Any

import pytest
import torch
import torch.nn.functional as F
from support import Model, assert_same_model, assert_trains_the_same, chains, fused_copy, profiled
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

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


def test_a_reshape_that_views_still_does_in_inference_mode(device: str) -> None:
    fused = fused_copy(Model(FORWARDS["reshape that views"][0]))
    with torch.inference_mode():
        fused(x := torch.randn(SHAPE, device=device))
    assert not x.any()


ENDS = {
    "returned": lambda y: y,
    "transposed": lambda y: y.transpose(1, 2),
    "reshaped": lambda y: y.transpose(1, 2).reshape(3, 32, -1),
    "copied": lambda y: y.transpose(1, 2).contiguous().view(3, 32, -1),
}


def attention(end: str) -> Model:
    def forward(m: Any, x: Tensor, bias: Tensor) -> Tensor:
        q, k, v = x.transpose(2, 3)
        mask = bias.permute(0, 3, 1, 2)
        return ENDS[end](F.scaled_dot_product_attention(q, k, v, attn_mask=mask))

    return Model(forward)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("end", ENDS)
def test_attention_gets_a_dense_mask(end: str, dtype: torch.dtype, device: str) -> None:
    x, bias = (torch.randn(s).to(device, dtype) for s in ((3, 3, 32, 4, 16), (3, 32, 32, 4)))
    bias[0, :, 20:], bias[1, 5], bias[2, 7] = -torch.inf, -torch.inf, torch.finfo(dtype).min
    model = attention(end)
    with sdpa_kernel(SDPBackend.MATH):  # which is what a GPU takes for a strided mask
        wanted = model(x, bias)
        fused = assert_same_model(model, x, bias)
    assert chains(fused)[0] == "copy"
    if device == "cuda":
        assert profiled(lambda: fused(x, bias))["aten::_scaled_dot_product_attention_math"] == 0
        tolerance = 4 * torch.finfo(dtype).eps + 1e-5
        torch.testing.assert_close(
            fused(x, bias), wanted, atol=tolerance, rtol=tolerance, check_stride=True
        )


def test_attention_with_gradients_keeps_its_kernel(device: str) -> None:
    """PyTorch's fused ones have no second derivative."""
    x, bias = (torch.randn(s, device=device) for s in ((3, 3, 32, 4, 16), (3, 32, 32, 4)))
    assert chains(assert_trains_the_same(attention("returned"), x, bias)) == []
