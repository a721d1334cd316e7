"""What `fuse` takes alone, and what it leaves to PyTorch."""

import math
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from models import kept_bytes
from normfuse.torch import fuse, report
from support import Model, assert_same_model, assert_trains_the_same, chains, profiled
from torch import nn

pytestmark = pytest.mark.usefixtures("cuda_rules")

LONG = 16384

# A module, the shape of a sample, and whether it is ours on CUDA in inference and in training.
LONE: list[tuple[Any, tuple[int, ...], bool, bool]] = [
    (nn.ReLU(), (6,), False, False),
    (nn.GELU(), (6,), False, False),
    (nn.Softmax(1), (64,), False, True),
    (nn.LogSoftmax(1), (6,), True, True),
    (nn.LogSoftmax(1), (64,), False, False),
    (nn.LogSoftmax(1), (LONG,), True, True),
    (nn.LogSoftmax(1), (6, 3), True, True),
    (nn.LayerNorm(6), (6,), True, True),
    (nn.GLU(1), (6, 3), True, True),
    (nn.GroupNorm(2, 4), (4, 3), True, True),
    (nn.InstanceNorm1d(4), (4, 3), True, True),
    (nn.BatchNorm1d(4).eval(), (4, 3), True, True),
    (nn.MaxPool2d(2), (2, 4, 4), True, True),
    (nn.AdaptiveAvgPool2d(1), (2, 7, 7), True, False),
    (nn.AdaptiveAvgPool2d(1), (2, 16, 16), False, False),
    (nn.AvgPool1d(8, 1), (2, 2048), True, False),
    (nn.AvgPool1d(8), (2, 2048), False, False),
    (nn.AvgPool3d(3, 2), (1, 16, 16, 16), True, False),
    (nn.MaxPool3d(2), (1, 16, 16, 16), True, False),
    (nn.MaxPool3d(3, dilation=2), (1, 16, 16, 16), False, False),
    (nn.AvgPool2d(7), (2, 7, 7), False, False),
    (nn.Linear(6, 6), (6,), False, False),
    (nn.Linear(1024, 1024), (1024,), True, True),
]


@pytest.mark.parametrize(("layer", "shape", "infers", "trains"), LONE, ids=str)
@pytest.mark.parametrize("is_known", [True, False])
def test_a_lone_operation_is_ours_at_any_batch_size_or_at_none(
    layer: nn.Module,
    shape: tuple[int, ...],
    infers: bool,
    trains: bool,
    is_known: bool,
    device: str,
) -> None:
    model = nn.Sequential(layer) if is_known else Model(lambda m, x: m.layer(x), layer=layer)
    x = torch.randn(5, *shape, device=device)
    assert bool(chains(assert_trains_the_same(model.to(device), x))) == trains
    fused = assert_same_model(model, x)
    assert bool(chains(fused)) == infers
    fused(x[:1])
    assert bool(chains(fused)) == infers
    assert chains(assert_same_model(model, x, strict=True))


def test_a_softmax_into_another_dtype_is_ours_in_training(device: str) -> None:
    model = Model(lambda m, x: x.softmax(1, dtype=torch.float32))
    x = torch.randn(5, 6, device=device, dtype=torch.bfloat16)
    assert chains(assert_trains_the_same(model, x, tolerance=2e-2)) == ["softmax"]


@pytest.mark.parametrize(
    ("shape", "dim", "is_ours"),
    [
        *(((8, 300), 1, True), ((30, 300), 1, False), ((3, 200), -1, True)),
        *(((3, 300), -1, False), ((3, 4), 0, False), ((3, 4), None, False)),
    ],
)
def test_a_lone_sum_is_ours_if_its_groups_are_short(
    shape: tuple[int, ...], dim: int | None, is_ours: bool, device: str
) -> None:
    model, x = Model(lambda m, x: x.sum(dim)), torch.randn(5, *shape, device=device)
    assert bool(chains(assert_same_model(model, x))) == is_ours
    assert chains(assert_trains_the_same(model, x)) == []


@pytest.mark.parametrize("order", [2, math.inf])
def test_a_lone_norm_has_pytorchs_gradient_at_a_nan(order: float, device: str) -> None:
    model, x = Model(lambda m, x: x.norm(order, -1)), torch.randn(5, 6, device=device)
    x[0, 0] = math.nan
    assert bool(chains(assert_trains_the_same(model, x))) == (order == 2)


def test_a_lone_clamp_is_ours_only_in_training(device: str) -> None:
    model, x = Model(lambda m, x: x.clamp(-0.5, 0.5)), torch.randn(5, 6, device=device)
    assert chains(assert_trains_the_same(model, x)) == ["clamp"]
    assert chains(assert_same_model(model, x)) == []


@pytest.mark.parametrize("shape", [(9,), (9, 4)])
def test_a_lone_loss_is_ours(shape: tuple[int, ...], device: str) -> None:
    labels = torch.randint(9, (5, *shape[1:]), device=device)
    model = Model(lambda m, x: F.cross_entropy(x, labels))
    x = torch.randn(5, *shape, device=device)
    assert chains(assert_trains_the_same(model, x)) == ["cross_entropy"]


def test_a_linear_is_pytorchs_where_that_has_tensor_cores(device: str) -> None:
    fused, x = fuse(nn.Linear(1024, 1024).to(device)), torch.randn(2, 1024, device=device)
    fused(x)
    assert chains(fused) == ["linear"]
    with torch.autocast(device, torch.bfloat16):
        fused(x)
    assert chains(fused) == []
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        fused(x)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    assert [entry.operations for entry in report(fused).left] == [("linear",)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gate_between_linears_is_one_chain(dtype: torch.dtype, device: str) -> None:
    layers = {name: nn.Linear(6, 6) for name in ("gate", "up", "down")}
    model = Model(lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x)), **layers).to(device, dtype)
    x = torch.randn(4, 6).to(device, dtype)
    assert chains(assert_trains_the_same(model, x, tolerance=5e-2)) == ["silu mul"]
    found = chains(assert_same_model(model, x, tolerance=5e-2))
    assert found == (
        ["linear silu", "linear mul linear"] if dtype == torch.float32 else ["silu mul"]
    )


def test_a_frozen_linear_keeps_no_input(device: str) -> None:
    model = nn.Linear(1024, 1024).requires_grad_(False).to(device)
    x = torch.randn(64, 1024, device=device, requires_grad=True)
    fused = assert_trains_the_same(model, x)
    assert kept_bytes(lambda: fused(x)) == model.weight.nbytes + model.bias.nbytes
    assert chains(fused) == ["linear"]


def test_a_module_that_is_never_ours_alone_keeps_its_own_forward() -> None:
    layers = nn.ModuleList([nn.ReLU(), nn.Linear(6, 6), nn.Linear(1024, 1024), nn.GroupNorm(1, 2)])
    fuse(Model(lambda m, x: x, layers=layers))
    assert ["forward" in vars(layer) for layer in layers] == [False, False, True, True]


@pytest.mark.parametrize(
    ("forward", "chain"),
    [
        (lambda m, x: x * x.sigmoid(), ["silu"]),
        (lambda m, x: x.relu().neg(), ["relu neg"]),
        (lambda m, x: x.float().relu().contiguous(), []),
    ],
)
def test_several_operations_are_always_ours(forward: Any, chain: list[str], device: str) -> None:
    assert chains(assert_same_model(Model(forward), torch.randn(1, 2, device=device))) == chain


@pytest.mark.parametrize("model", [nn.Dropout(), Model(lambda m, x: F.dropout(x))])
def test_a_lone_dropout_is_pytorchs_with_its_mask(model: nn.Module, device: str) -> None:
    x = torch.randn(4, 6, device=device)
    fused = assert_same_model(model, x)
    assert profiled(lambda: fused(x))["aten::randint"] == 0


def through_views(m: Any, x: torch.Tensor) -> torch.Tensor:
    return torch.addmm(m.b, x.view(-1, 512), m.w).view(*x.shape[:-1], 2048)


def into_another_shape(m: Any, x: torch.Tensor) -> torch.Tensor:
    return torch.addmm(m.b, x.view(-1, 512), m.w).view(3, 2, 2048)


def changed_between(m: Any, x: torch.Tensor) -> torch.Tensor:
    y = torch.addmm(bias := m.b.clone(), x.view(-1, 512), m.w)
    bias.zero_()
    return y.view(2, 3, 2048)


# With whether the product is a Linear.
PRODUCTS = {
    "operator": (lambda m, x: x @ m.w, True),
    "transposed": (lambda m, x: torch.matmul(x, m.v.T), True),
    "mm": (lambda m, x: x[0].mm(m.v.t()), True),
    "through views": (through_views, True),
    "into another shape": (into_another_shape, True),
    "changed between": (changed_between, True),
    "scaled": (lambda m, x: torch.addmm(m.b, x[0], m.w, beta=2), False),
    "a matrix for a bias": (lambda m, x: torch.addmm(m.w[:3], x[0], m.w), False),
    "no parameter": (lambda m, x: x @ m.w.flip(0), False),
}


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_with_a_large_parameter_is_a_linear(name: str, device: str) -> None:
    function, is_linear = PRODUCTS[name]
    shapes = {"w": (512, 2048), "v": (2048, 512), "b": (2048,)}
    weights = {key: nn.Parameter(torch.randn(shape) / 20) for key, shape in shapes.items()}
    model, x = Model(function, **weights).to(device), torch.randn(2, 3, 512, device=device)
    assert ("linear" in chains(assert_trains_the_same(model, x))) == is_linear
    with torch.no_grad():
        assert ("linear" in chains(assert_same_model(model, x))) == is_linear
