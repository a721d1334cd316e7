"""Attention with a strided input, which `fuse` copies so that PyTorch's fused kernels take it."""

from typing import Any

import pytest
import torch
import torch.nn.functional as F
from support import (
    Model,
    assert_same_model,
    assert_trains_the_same,
    chains,
    fused_copy,
    module_with,
    profiled,
)
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.usefixtures("cuda_rules")

BATCH, TOKENS, HEADS, WIDTH = 3, 300, 4, 16

ENDS = {
    "returned": lambda y: y,
    "transposed": lambda y: y.transpose(1, 2),
    "reshaped": lambda y: y.transpose(1, 2).reshape(BATCH, TOKENS, -1),
    "copied": lambda y: y.transpose(1, 2).contiguous().view(BATCH, TOKENS, -1),
}


def attention(end: str = "returned", **options: Any) -> Model:
    def forward(m: Any, x: Tensor, bias: Tensor) -> Tensor:
        q, k, v = x.transpose(2, 3)
        mask = bias.permute(0, 3, 1, 2)
        return ENDS[end](F.scaled_dot_product_attention(q, k, v, attn_mask=mask, **options))

    return Model(forward)


def inputs(device: str, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    shapes = ((3, BATCH, TOKENS, HEADS, WIDTH), (BATCH, TOKENS, TOKENS, HEADS))
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def assert_same_attention(model: Model, x: Tensor, bias: Tensor, is_fused: bool = True) -> None:
    fused, tolerance = fused_copy(model), 4 * torch.finfo(x.dtype).eps + 1e-5
    with sdpa_kernel(SDPBackend.MATH):  # which is what a GPU takes for a strided input
        wanted = model(x, bias)
        ours = fused(x, bias)
    for each in (ours, fused(x, bias)) if x.is_cuda else (ours,):
        torch.testing.assert_close(each, wanted, atol=tolerance, rtol=tolerance, check_stride=True)
    assert ("copy" in chains(fused)) == is_fused
    if x.is_cuda:
        counts = profiled(lambda: fused(x, bias))
        assert counts["aten::_scaled_dot_product_attention_math"] == (not is_fused)


@pytest.mark.parametrize("end", ENDS)
def test_the_result_keeps_its_strides(end: str, device: str) -> None:
    assert_same_attention(attention(end, scale=0.5), *inputs(device, torch.bfloat16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_hidden_keys_and_rows(dtype: torch.dtype, device: str) -> None:
    (x, bias), least = inputs(device, dtype), torch.finfo(dtype).min
    for sample, value in enumerate((-torch.inf, least, max(least, -1e30))):
        bias[sample, :100, 200:] = bias[sample, 100:200, :280] = bias[sample, 250] = value
    bias[0, 251, :100], bias[0, 251, 100:] = -torch.inf, least
    assert_same_attention(attention(), x, bias)


@pytest.mark.parametrize("is_boolean", [False, True])
def test_strided_heads(is_boolean: bool, device: str) -> None:
    x, bias = inputs(device, torch.bfloat16)
    bias[1, 5] = -torch.inf
    mask = (bias[..., :1] > 0 if is_boolean else bias[..., :1]).contiguous()
    x = x.transpose(2, 4).contiguous().transpose(2, 4)
    assert_same_attention(attention(), x, mask, is_fused=not is_boolean)


def test_a_wider_mask_keeps_its_kernel(device: str) -> None:
    x, bias = inputs(device)
    assert_same_attention(attention(), x.bfloat16(), bias, is_fused=False)


def test_without_keys(device: str) -> None:
    model = Model(lambda m, q, k, mask: F.scaled_dot_product_attention(q.mT, k, k, mask).cos() * 2)
    given = [torch.randn(2, 4, *s, device=device) for s in ((16, 8), (0, 16), (8, 0))]
    assert chains(assert_same_model(model, *given)) == ["cos mul"]


def test_with_gradients_it_keeps_its_kernel(device: str) -> None:
    assert chains(assert_trains_the_same(attention(), *inputs(device))) == []


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_keeps_its_fast_path(need_weights: bool, device: str) -> None:
    def forward(m: Any, x: Tensor) -> Any:
        h = m.norm(x).relu()
        y, weights = m.attention(h, h, h, need_weights=need_weights)
        return (y + x).tanh(), weights, weights is None

    attention = nn.MultiheadAttention(16, 2, batch_first=True)
    plain = module_with(forward, norm=nn.LayerNorm(16), attention=attention).to(device).eval()
    fused = fused_copy(plain)
    for rows in (0, 2, 3) if device == "cpu" else (2, 3):  # on CUDA it takes no empty batch
        x = torch.randn(rows, 4, 16, device=device)
        torch.testing.assert_close(fused(x), plain(x), atol=1e-4, rtol=1e-4)
    assert profiled(lambda: fused(x))["aten::_native_multi_head_attention"] == 1
    assert chains(fused)
