"""Rotary embeddings: `functional.rope`, and the spellings that `fuse` finds."""

from typing import Any

import normfuse as nf
import pytest
import torch
from models import kept_bytes
from normfuse.torch import functional as NF
from normfuse.torch import report
from support import (
    Model,
    assert_close,
    assert_same_model,
    assert_trains_the_same,
    chains,
    fused_copy,
)
from torch import Tensor, nn


def by_complex_numbers(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half = cos.shape[-1]
    pairs = x[..., : 2 * half].unflatten(-1, (half, 2) if interleaved else (2, half))
    axis = -1 if interleaved else -2
    turned = torch.complex(*pairs.unbind(axis)) * torch.complex(cos, sin)
    return torch.cat(
        (torch.stack((turned.real, turned.imag), axis).flatten(-2), x[..., 2 * half :]), -1
    )


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("half", [8, 3])
@pytest.mark.parametrize("index", [None, torch.int32, torch.int64])
@pytest.mark.parametrize("learns", [False, True])
def test_rope_turns_pairs(
    interleaved: bool, half: int, index: Any, learns: bool, device: str, backward_calls: list[Any]
) -> None:
    x = torch.randn(2, 5, 3, 16, device=device).transpose(1, 2).requires_grad_()
    tables = [torch.randn(5, half, device=device, requires_grad=learns) for _ in range(2)]
    positions = index and torch.randint(5, (2, 1, 5), dtype=index, device=device)
    y = NF.rope(x, *tables, positions, interleaved)
    cos, sin = (table.double()[positions if index else ...] for table in tables)
    exact, dy = by_complex_numbers(x.double(), cos, sin, interleaved), torch.randn_like(y)
    leaves = [x, *tables] if learns else [x]
    assert_close(y, exact)
    for ours, other in zip(
        *(torch.autograd.grad(v, leaves, dy.to(v)) for v in (y, exact)), strict=True
    ):
        assert_close(ours, other)
    assert backward_calls


def test_a_position_out_of_range_is_an_error_or_nan(device: str) -> None:
    x, table = torch.ones(2, 4, device=device), torch.ones(3, 2, device=device)
    positions = torch.tensor([1, 3], device=device)
    if device == "cpu" and nf.backends().host.backend == "cpu":
        with pytest.raises(nf.InvalidArgumentError, match="a position is 3"):
            NF.rope(x, table, table, positions)
    else:
        assert NF.rope(x, table, table, positions).isnan().all(-1).tolist() == [False, True]


def by_slices(x: Tensor) -> Tensor:
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def by_chunks(x: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat([-b, a], 3)


def every_two(x: Tensor) -> Tensor:
    return torch.stack((-x[:, :, :, 1::2], x[:, :, :, ::2]), dim=-1).flatten(-2)


def rotating(rotate: Any) -> nn.Module:
    return Model(lambda m, x, cos, sin: x * cos + rotate(x) * sin)


def inputs(device: str, width: int = 8) -> list[Tensor]:
    """The halves of these tables differ."""
    return [
        torch.randn(2, 5, 3, width, device=device).transpose(1, 2),
        *torch.randn(2, 5, width, device=device),
    ]


@pytest.mark.parametrize("rotate", [by_slices, by_chunks, every_two])
def test_a_rotation_is_one_chain(rotate: Any, device: str, backward_calls: list[Any]) -> None:
    for check in (assert_same_model, assert_trains_the_same):
        fused = check(rotating(rotate), *inputs(device), strict=True)
        assert chains(fused) == ["mul rotate_half mul add"]
        fused(*(x[..., 1:, :] for x in inputs(device)))  # its sizes are symbols now
        assert chains(fused) == ["mul rotate_half mul add"]
    assert "rotate_half" in backward_calls[0].steps


@pytest.mark.parametrize("dim", [-1, 3])
def test_a_norm_before_it_saves_no_records_that_would_take_a_pass(dim: int, device: str) -> None:
    def forward(m: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        h = x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-6)
        return h * cos + by_slices(h) * sin

    x, tables = torch.randn(2, 3, 5, 128, device=device), torch.randn(2, 5, 128).to(device)
    fused = fused_copy(Model(forward))
    assert kept_bytes(lambda: fused(x.requires_grad_(), *tables)) == x.nbytes + tables.nbytes


@pytest.mark.parametrize(
    "rotate",
    [
        lambda x: torch.cat((x[..., 4:], -x[..., :4]), -1),
        lambda x: torch.cat((-x[..., :4], x[..., 4:]), -1),
        lambda x: torch.cat((-x[..., 3:], x[..., :3]), -1),
        lambda x: torch.cat((-x[..., 1::2], x[..., ::2]), -1),
        lambda x: torch.stack((-x[..., 4:], x[..., :4]), -1).flatten(-2),
        lambda x: torch.cat((-x[..., 4:], x.exp()[..., :4]), -1),
        lambda x: torch.cat((-x[..., 4:], x.relu_()[..., :4]), -1),
    ],
)
def test_what_only_looks_like_a_rotation_is_none(rotate: Any) -> None:
    fused = assert_same_model(rotating(rotate), *inputs("cpu"))
    assert "rotate_half" not in " ".join(chains(fused))


@pytest.mark.parametrize("width", [7, 4098])
def test_an_odd_or_very_wide_rotation_stays_with_pytorch(width: int, device: str) -> None:
    fused = assert_trains_the_same(rotating(by_slices), *inputs(device, width))
    assert any("rotate_half" in entry.operations for entry in report(fused).left)


@pytest.mark.usefixtures("training")
def test_a_rotation_keeps_only_its_tables(device: str) -> None:
    (x, cos, sin), kept = inputs(device), []
    fused = fused_copy(rotating(by_slices))
    fused(x.requires_grad_(), cos, sin)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        y = fused(x, cos, sin)
    assert sum(tensor.numel() for tensor in kept) == 2 * cos.numel()
    (dx,) = torch.autograd.grad(y, x, dy := torch.randn_like(y))
    assert_close(dx, torch.autograd.grad(x * cos + by_slices(x) * sin, x, dy)[0])


@pytest.mark.parametrize("dim", [-1, -2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_diffusers_rotation_joins_the_norm_before_it(
    dim: int, dtype: torch.dtype, device: str
) -> None:
    rotate = pytest.importorskip("diffusers.models.embeddings").apply_rotary_emb
    model = Model(lambda m, x, *tables: rotate(m.norm(x), tables, True, dim), norm=nn.RMSNorm(8))
    x, cos, sin = inputs(device)
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    for check in (assert_same_model, assert_trains_the_same):
        fused = check(model.to(device, dtype), x.to(dtype), cos, sin, tolerance=tolerance)
        (chain,) = chains(fused)
        assert chain.startswith("rms_norm rotate_half")


SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
TRANSFORMERS = {
    "llama": ({}, "mul rotate_half mul add"),
    "qwen3": ({}, "rms_norm mul mul rotate_half mul add"),
    "cohere": ({}, "mul rotate_half mul add"),
    "glm": ({}, "mul rotate_half mul add"),
    "gpt_neox": ({}, "mul rotate_half mul add"),
    "gptj": ({"rotary_dim": 8}, "mul rotate_half mul add"),
    "gpt_oss": ({"num_local_experts": 2, "num_experts_per_tok": 1}, "rope"),
}


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers_rotations_are_fused(name: str, device: str) -> None:
    transformers = pytest.importorskip("transformers")
    options, chain = TRANSFORMERS[name]
    config = transformers.AutoConfig.for_model(name, **SMALL, **options, use_cache=False)
    model = transformers.AutoModel.from_config(config).to(device).eval()
    fused, tokens = fused_copy(model), torch.randint(1, 50, (2, 6), device=device)
    dy, outcomes = torch.randn(2, 6, 32, device=device), []
    for each in (fused, model):
        y = each(tokens).last_hidden_state
        outcomes.append([y, *torch.autograd.grad(y, each.get_input_embeddings().weight, dy)])
    for ours, other in zip(*outcomes, strict=True):
        assert_close(ours, other, 1e-3)
    found = [" ".join(word for word in each.split() if word != "to") for each in chains(fused)]
    assert found.count(chain) == 2
