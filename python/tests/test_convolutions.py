"""The work around a convolution: its bias, its layout, and who runs a transposed one."""

import copy
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from models import kept_bytes
from normfuse.torch import _chain, _layouts, fuse, report
from support import (
    Model,
    assert_close,
    assert_same_model,
    assert_trains_the_same,
    chains,
    fused_copy,
    profiled,
    randomized,
)
from test_memory import peak_bytes
from torch import Tensor, nn
from torch.profiler import ProfilerActivity

pytestmark = pytest.mark.usefixtures("cuda_rules")

KINDS = [f"Conv{kind}{rank}d" for kind in ("", "Transpose") for rank in (1, 2, 3)]


def as_own_forward(layers: nn.Sequential) -> nn.Module:
    return Model(lambda m, x: m.layers(x), layers=layers)


BOTH_GRAPHS = pytest.mark.parametrize("wrap", [lambda m: m, as_own_forward], ids=["known", "own"])


def convolution_inputs(call: Callable[[], Any]) -> list[tuple[bool, bool]]:
    """For each convolution that PyTorch runs: whether it has a bias, and a channels-last input."""
    call()
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profile:
        call()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    inputs = (event["args"] for event in events if event["name"] == "aten::convolution")
    return [(bool(each["Input Dims"][2]), each["Input Strides"][0][1] == 1) for each in inputs]


@BOTH_GRAPHS
@pytest.mark.parametrize("kind", KINDS)
def test_a_bias_goes_into_the_chain(kind: str, wrap: Any, device: str) -> None:
    layers = nn.Sequential(getattr(nn, kind)(4, 6, 2, groups=2), nn.GroupNorm(2, 6), nn.SiLU())
    model = wrap(randomized(layers)).to(device)
    x = torch.randn(2, 4, *[3] * int(kind[-2]), device=device)
    for check in (assert_same_model, assert_trains_the_same):
        fused = check(model, x)
        assert chains(fused) == ["add group_norm silu"]
    assert convolution_inputs(lambda: fused(x)) == [(False, False)]


@pytest.mark.parametrize(
    ("forward", "chain"),
    [
        (lambda m, x: F.conv2d(x, m.a.weight, bias=m.a.bias).relu_(), "add relu"),
        (lambda m, x: m.a(x[0]).tanh(), "add tanh"),
        (lambda m, x: (m.a(x) + m.b(x)) / 2, "add add add div"),
        (lambda m, x: m.a(x).min(1)[0].tanh(), "add min tanh"),
        (lambda m, x: F.layer_norm(m.a(x).permute(0, 2, 3, 1), (4,)), "add layer_norm"),
        (lambda m, x: F.layer_norm(m.a(x).flatten(2).transpose(1, 2), (4,)), "add layer_norm"),
        (lambda m, x: ((h := m.a(x)).cumsum(0), F.mish(h) * 2), "mish mul"),
    ],
)
def test_spellings_of_a_bias(forward: Any, chain: str, device: str) -> None:
    model = Model(forward, a=nn.Conv2d(4, 4, 1), b=nn.Conv2d(4, 4, 1)).to(device)
    for check in (assert_same_model, assert_trains_the_same):
        assert chains(check(model, torch.randn(2, 4, 4, 4, device=device))) == [chain]


@BOTH_GRAPHS
def test_a_bias_under_autocast_keeps_the_dtype(wrap: Any, device: str) -> None:
    model = wrap(nn.Sequential(nn.Conv2d(4, 6, 1), nn.GELU())).to(device)
    with torch.autocast(device, torch.bfloat16):
        fused = assert_trains_the_same(
            model, torch.randn(2, 4, 3, 3, device=device), tolerance=5e-2
        )
    assert chains(fused) == ["add gelu"]


def test_a_wrong_bias_is_pytorchs_error() -> None:
    for bias in (torch.ones(1), torch.ones(6).bfloat16()):
        model = fuse(nn.Sequential(nn.Conv2d(4, 6, 1), nn.GELU()))
        model(x := torch.randn(2, 4, 3, 3))
        model[0].bias = nn.Parameter(bias)
        with pytest.raises(RuntimeError, match="bias"):
            model(x)


def test_a_bias_and_a_relu_take_no_more_memory(device: str) -> None:
    layers = (nn.Conv2d(3, 32, 1), nn.ReLU(True), nn.Conv2d(32, 2, 1))
    model, x = nn.Sequential(*layers).to(device), torch.randn(4, 3, 32, 32, device=device)
    fused = fused_copy(model)
    assert kept_bytes(lambda: fused(x)) <= 1.01 * kept_bytes(lambda: model(x))
    assert peak_bytes(lambda: fused(x), device) <= 1.01 * peak_bytes(lambda: model(x), device)
    assert chains(fused) == ["add relu"]


@pytest.mark.parametrize(
    ("padding", "pool", "strict", "is_ours"),
    [
        (0, True, False, True),
        (1, True, False, False),
        (0, False, False, False),
        (1, False, True, True),
    ],
)
@BOTH_GRAPHS
def test_a_transposed_convolution_is_ours_only_where_a_mean_removes_it(
    padding: int, pool: bool, strict: bool, is_ours: bool, wrap: Any, device: str
) -> None:
    after = nn.AdaptiveAvgPool2d(1) if pool else nn.SiLU()
    model = wrap(nn.Sequential(nn.ConvTranspose2d(4, 6, 3, padding=padding), after)).to(device)
    fused = assert_same_model(model, torch.randn(2, 4, 5, 5, device=device), strict=strict)
    assert chains(fused)[0].startswith("conv_transpose2d" if is_ours else "add")
    assert [entry.reason for entry in report(fused).left] == ["PyTorch does it as fast"][is_ours:]


# Layouts


@pytest.fixture
def free_copies(monkeypatch: pytest.MonkeyPatch) -> None:
    """Every region pays, and f32 stays exact."""
    monkeypatch.setattr(_layouts, "_PASS_COST", 0)
    monkeypatch.setattr(_layouts, "_JOINED_COST", 0)
    monkeypatch.setattr(_layouts, "allows_tf32", lambda product: True)


def stack(rank: int = 2, count: int = 3, **options: Any) -> nn.Sequential:
    kind = getattr(nn, f"Conv{rank}d")
    blocks = [
        (kind(16, 16, 3, padding=1, **options), nn.GroupNorm(2, 16), nn.SiLU())
        for _ in range(count)
    ]
    return randomized(nn.Sequential(*(layer for block in blocks for layer in block)))


@BOTH_GRAPHS
@pytest.mark.parametrize("rank", [2, 3])
def test_16_bit_convolutions_run_channels_last(rank: int, wrap: Any, device: str) -> None:
    model = wrap(stack(rank)).to(device, torch.bfloat16)
    x = torch.randn(2, 16, *[4] * rank).to(device, torch.bfloat16)
    fused = fused_copy(model)
    assert_close(fused(x), copy.deepcopy(model).float()(x.float()), 0.1)
    assert fused(x).stride() == model(x).stride()
    assert convolution_inputs(lambda: fused(x)) == [(False, True)] * 3
    convolution = next(m for m in model.modules() if hasattr(m, "kernel_size"))
    if convolution(x.movedim(1, -1).contiguous().movedim(-1, 1)).is_contiguous():
        pytest.skip("on this processor PyTorch's convolution does not stay channels-last")
    assert profiled(lambda: fused(x))["normfuse::chain"] == 3 + 2  # and a copy at each end


def test_a_pointwise_chain_writes_the_layout_that_its_caller_expects(device: str) -> None:
    model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.ReLU()).to(device, torch.bfloat16)
    fused = assert_same_model(
        model, torch.randn(2, 16, 5, 5).to(device, torch.bfloat16), tolerance=0.03
    )
    assert chains(fused) == ["copy", "add relu clone"]


@pytest.mark.usefixtures("free_copies")
@pytest.mark.parametrize("tail", [lambda h, x: h, lambda h, x: x + h])
def test_a_statistic_has_one_layout(tail: Any, monkeypatch: pytest.MonkeyPatch) -> None:
    def forward(m: Model, x: Tensor) -> Tensor:
        return tail(F.instance_norm(m.b(F.instance_norm(m.a(x)).relu())), x)

    plans, make = [], _chain.make_plan
    monkeypatch.setattr(_chain, "make_plan", lambda *a: plans.append(make(*a)) or plans[-1])
    a, b = (nn.Conv2d(16, 16, 3, padding=1) for _ in range(2))
    assert_same_model(Model(forward, a=a, b=b), torch.randn(2, 16, 4, 6))
    norms = [plan for plan in plans if "instance_norm" in str(plan.steps)]
    assert [(plan.x.strides[1], plan.y.strides[1]) for plan in norms] == [(1, 1)] * 2


@pytest.mark.parametrize("case", ["groups", "f32", "gradients", "one"])
def test_where_channels_last_does_not_pay(case: str, device: str) -> None:
    dtype = torch.float32 if case == "f32" else torch.bfloat16
    fused = fuse(
        stack(2, count := 1 if case == "one" else 3, groups=2 if case == "groups" else 1).to(
            device, dtype
        )
    )
    x = torch.randn(2, 16, 4, 4).to(device, dtype)
    with torch.set_grad_enabled(case == "gradients"):
        assert convolution_inputs(lambda: fused(x)) == [(False, False)] * count


@pytest.mark.usefixtures("free_copies")
def test_an_input_without_a_batch_axis_keeps_its_layout() -> None:
    x = torch.randn(2, 8, 4, 4)
    assert_same_model(nn.Sequential(nn.Conv2d(16, 4, 3), nn.ReLU()), x.flatten(0, 1))
    assert_same_model(nn.Sequential(nn.Flatten(0, 1), nn.Conv2d(16, 4, 3), nn.ReLU()), x)


@pytest.mark.usefixtures("free_copies")
def test_a_pooling_that_takes_the_channels_for_a_depth(device: str) -> None:
    model = Model(lambda m, x: F.max_pool3d(m.layers(x).relu(), 2), layers=stack())
    x = torch.randn(2, 16, 8, 8, device=device, dtype=torch.bfloat16)
    with torch.no_grad():
        model.to(device, torch.bfloat16)
        torch.testing.assert_close(fused_copy(model)(x), model(x), atol=0.05, rtol=0.05)


def residual(m: Model, x: Tensor) -> Tensor:
    h = m.b(m.a(x).relu_())
    h += x
    return h.relu_()


def written_through_a_view(m: Model, x: Tensor) -> Any:
    h = m.a(x).float()
    h.view(-1)[:9] = 1
    return m.b(h), h


def written_after_a_read(m: Model, x: Tensor) -> Any:
    h = m.a(x)
    before = m.b(h)
    h.mul_(2)
    x += m.b(h)
    return before, h


@pytest.mark.usefixtures("free_copies")
@pytest.mark.parametrize(
    "forward",
    [
        residual,
        written_through_a_view,
        written_after_a_read,
        lambda m, x: m.b(m.a(x)),
        lambda m, x: (m.a(x) * m.b(x).sigmoid()).view(2, -1),
        lambda m, x: F.adaptive_avg_pool2d(F.gelu(m.a(x)), 1),
        lambda m, x: m.b(F.max_pool2d(m.a(x), 2)).softmax(1).max(1)[0],
        lambda m, x: m.a(x).max(1, keepdim=True),
        lambda m, x: ((h := F.silu(m.a(x))), m.b(h).view(h.size(0), -1)),
    ],
)
def test_other_code_sees_pytorchs_strides(forward: Any, device: str) -> None:
    a, b = (nn.Conv2d(16, 16, 3, padding=1) for _ in range(2))
    model, x = Model(forward, a=a, b=b).to(device), torch.randn(2, 16, 4, 6, device=device)
    fused = assert_same_model(model, x)
    ours, theirs = (torch.utils._pytree.tree_leaves(m(x.clone())) for m in (fused, model))
    assert [y.stride() for y in ours] == [y.stride() for y in theirs]
    assert all(is_last for _, is_last in convolution_inputs(lambda: fused(x)))


@pytest.mark.usefixtures("free_copies")
@BOTH_GRAPHS
def test_each_call_follows_the_layout_of_its_input_and_weights(wrap: Any, device: str) -> None:
    fused, x = fuse(wrap(stack(count=1)).to(device)), torch.randn(2, 16, 4, 4, device=device)
    expected = fused(x)
    assert expected.is_contiguous()
    first = fused(x.contiguous(memory_format=torch.channels_last))
    for y in (first, fused.to(memory_format=torch.channels_last)(x)):
        assert y.is_contiguous(memory_format=torch.channels_last)
        assert_close(y, expected)


@pytest.mark.parametrize(
    ("forward", "chain"),
    [
        (lambda m, x: F.silu(x).contiguous(memory_format=torch.channels_last), "silu copy"),
        (lambda m, x: x.tanh().to(memory_format=torch.channels_last), "tanh copy"),
        (lambda m, x: x.transpose(1, 3).contiguous().tanh(), "copy tanh"),
        (lambda m, x: (x.clone().mul_(2).tanh(), x), "clone mul tanh"),
        (lambda m, x: ((h := F.gelu(x)), torch.clone(h)), "gelu clone"),
        (lambda m, x: F.gelu(x).contiguous() * 2, "gelu mul"),
    ],
)
def test_a_copy_joins_its_neighbour(forward: Any, chain: str, device: str) -> None:
    model, x = Model(forward), torch.randn(2, 3, 4, 5, device=device)
    fused = assert_same_model(model, x)
    assert chains(fused) == [chain]
    ours, theirs = (torch.utils._pytree.tree_leaves(m(x)) for m in (fused, model))
    assert [y.stride() for y in ours] == [y.stride() for y in theirs]
    assert len({y.data_ptr() for y in ours}) == len(ours)
    assert_trains_the_same(model, x)
