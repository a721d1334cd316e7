"""The spellings that become chains, in fuse and in torch.compile."""

import copy
import cProfile
import inspect
import logging
import math
from collections.abc import Callable
from typing import Any

import models
import normfuse as nf
import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import _backend, _spellings, fuse, report
from support import (
    GRADIENT_TOLERANCE,
    Model,
    assert_close,
    assert_same_model,
    assert_same_tensors,
    assert_trains_the_same,
    chains,
    compiled,
    fused_copy,
    parameter,
    randomized,
    train_step,
)
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

WORKLOAD_CHAINS = {
    "w1": "layer_norm",
    "w2": "batch_norm",
    "w3": "conv_transpose2d mean add logsumexp sum mul",
    "w4": "linear group_norm silu mul silu",
    "w5": "linear sub mul relu",
}


@pytest.mark.parametrize("name", models.MODELS)
def test_reference_models_are_one_chain_and_match_float64(name: str, device: str) -> None:
    model, x = models.build(name, device, full_size=False)
    exact = copy.deepcopy(model).double()
    fused = fuse(model, strict=True)
    expected = exact(x.double())
    assert expected.std() > 0.1
    assert_close(fused(x), expected)
    assert chains(fused) == [WORKLOAD_CHAINS[name]]
    for key, value in exact.state_dict().items():
        assert_close(fused.state_dict()[key], value)


@pytest.mark.parametrize("name", models.MODELS)
def test_reference_models_gradients_match_float64(
    name: str, device: str, backward_calls: list[Any]
) -> None:
    model, x = models.build(name, device, full_size=False)
    exact, fused = copy.deepcopy(model).double(), fuse(model, strict=True)
    outcomes = train_step(fused, fused, [x]), train_step(exact, exact, [x.double()])
    for ours, theirs in zip(*map(tree_leaves, outcomes), strict=True):
        assert_close(ours, theirs, GRADIENT_TOLERANCE)
    assert backward_calls


def llama(m: Model, x: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
    total = x + r
    dtype = total.dtype
    h = total.to(torch.float32)
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    return m.w * h.to(dtype), total


def t5(m: Model, x: Tensor, r: Tensor) -> Tensor:
    x = x * torch.rsqrt(x.to(torch.float32).pow(2).mean(-1, keepdim=True) + 1e-6)
    if m.w.dtype in (torch.float16, torch.bfloat16):
        x = x.to(m.w.dtype)
    return m.w * x


def convnext(m: Model, x: Tensor, r: Tensor) -> Tensor:
    u = x.mean(1, keepdim=True)
    return (x - u) / torch.sqrt((x - u).pow(2).mean(1, keepdim=True) + 1e-6)


def gpt2(m: Model, x: Tensor, r: Tensor) -> Tensor:
    inner = math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))
    return 0.5 * x * (1.0 + torch.tanh(inner))


def swiglu(m: Model, x: Tensor, r: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return F.silu(a) * b


def in_place(m: Model, x: Tensor, r: Tensor) -> Tensor:
    h = m.w * x
    h += r
    h.relu_()
    return F.elu(h.div_(3), inplace=True)


SPELLINGS: list[tuple[Callable[..., Any], str]] = [
    (llama, "add to rms_norm to mul"),
    (convnext, "layer_norm"),
    (gpt2, "gelu"),
    (swiglu, "silu mul"),
    (in_place, "mul add relu div elu"),
    (lambda m, x, r: 2 - x.tanh(), "tanh sub"),
    (lambda m, x, r: r - torch.neg(x).exp(), "neg exp sub"),
    (lambda m, x, r: torch.sigmoid(x) * x / 3, "silu div"),
    (lambda m, x, r: x * F.softplus(x).tanh(), "mish"),
    (lambda m, x, r: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))), "gelu"),
    (lambda m, x, r: m.w * x / torch.sqrt(torch.mean(x**2, -1, True) + 1e-5), "rms_norm"),
    (lambda m, x, r: x.add(r).clamp(min=-1).softmax(dim=1), "add clamp softmax"),
    (lambda m, x, r: F.dropout(F.relu6(x), 0.5, False).amax(axis=0), "relu6 amax"),
    (lambda m, x, r: F.normalize(x.view(x.size(0) * 2, -1)) * x.shape[0], "normalize mul"),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("forward", "chain"), SPELLINGS, ids=[chain for _, chain in SPELLINGS])
def test_spelling(forward: Callable[..., Any], chain: str, dtype: torch.dtype, device: str) -> None:
    model = Model(forward, w=parameter(6)).to(device, dtype)
    x, r = torch.randn(2, 4, 5, 6).to(device, dtype)
    fused = fused_copy(model)
    fused(x, r)
    assert chains(fused) == [chain]
    assert report(fused).left == []
    assert_same_model(model, x, r, tolerance=None if dtype == torch.float32 else 4e-2)
    if dtype == torch.float32 and forward is not in_place:  # which PyTorch can't train
        assert_trains_the_same(model, x, r, strict=True)


def test_a_branch_on_a_parameters_dtype_follows_the_parameter(device: str) -> None:
    model = Model(t5, w=parameter(6)).to(device)
    fused, x = fused_copy(model), torch.randn(4, 6, device=device)
    assert_same_tensors(fused(x, x), model(x, x))
    assert chains(fused) == ["rms_norm mul"]
    model.bfloat16()
    fused.bfloat16()
    assert_same_tensors(fused(x.bfloat16(), x), model(x.bfloat16(), x))
    assert chains(fused) == ["rms_norm to mul"]


def test_modules_fuse_across_their_borders(device: str) -> None:
    layers = [
        nn.Conv2d(4, 6, 1, bias=False),
        nn.Sequential(nn.BatchNorm2d(6), nn.PReLU(6), nn.Identity(), nn.Dropout()),
        nn.InstanceNorm2d(6, affine=True),
        nn.Hardswish(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(6, 8),
        nn.GLU(),
        nn.LogSoftmax(1),
    ]
    model = randomized(nn.Sequential(*layers)).to(device).eval()
    fused = assert_same_model(model, torch.randn(3, 4, 5, 5, device=device))
    assert str(report(fused)).splitlines() == [
        "fused: batch_norm, prelu, instance_norm, hardswish, adaptive_avg_pool2d in 1.0",
        "fused: linear, glu, log_softmax in 6",
        "left:  conv2d in 0: normfuse has no such step",
    ]


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x, r: x * torch.sigmoid(r),
        lambda m, x, r: x * torch.rsqrt(r.pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda m, x, r: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-6),
        lambda m, x, r: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6),
        lambda m, x, r: (x - x.mean(0, True)) / (x.var(1, False, True) + 1e-5).sqrt(),
        lambda m, x, r: (x - x.mean(1, True)) / (x.var(1, keepdim=True) + 1e-5).sqrt(),
        lambda m, x, r: (x * (gate := x.sigmoid()), gate),
        lambda m, x, r: torch.add(x.relu(), r, alpha=2).relu(),
        lambda m, x, r: torch.div(x.exp(), 0.3, rounding_mode="floor").tanh(),
        lambda m, x, r: r / x.exp() + 1 / x.sigmoid(),
        lambda m, x, r: (h := x.tanh()) + F.layer_norm(h, (6,)) * h,
    ],
)
def test_a_near_miss_keeps_its_meaning(forward: Callable[..., Any]) -> None:
    assert_same_model(Model(forward), *torch.randn(2, 6, 6))


def test_a_pattern_that_is_left_gets_its_input_from_the_chain_before() -> None:
    def forward(m: Model, x: Tensor) -> Tensor:
        h = x.tanh()
        variance, dtype = h.pow(2).mean(-1, keepdim=True), h.dtype
        return (h * torch.rsqrt(variance + m.eps)).to(dtype)

    assert_same_model(Model(forward, eps=torch.tensor(1e-5)), torch.randn(4, 6))


def test_strict_names_what_it_cannot_fuse() -> None:
    x = torch.randn(3)
    with pytest.raises(nf.UnsupportedError, match="cumsum"):
        fuse(Model(lambda m, x: x.relu().cumsum(0)), strict=True)(x)
    with pytest.raises(nf.UnsupportedError, match="Dynamo can't trace it: Data-dependent"):
        fuse(Model(lambda m, x: x.relu() if x.sum() > 0 else x), strict=True)(x)
    with pytest.raises(nf.UnsupportedError, match="LPPool1d"):
        fuse(nn.Sequential(nn.ReLU(), nn.LPPool1d(2, 1)), strict=True)(x[None])
    model = nn.Sequential(nn.Conv1d(3, 3, 1), nn.ReLU())
    with pytest.raises(nf.UnsupportedError, match="conv1d in 0"):
        fuse(model, strict=True)
    assert not any("forward" in vars(module) for module in model.modules())
    with pytest.raises(nf.UnsupportedError, match=r"silu.*float64"):
        fuse(nn.SiLU(), strict=True)(torch.randn(3).double())


def test_compile_knows_each_module_in_dynamos_spelling(caplog: pytest.LogCaptureFixture) -> None:
    norms = [nn.LayerNorm(6), nn.RMSNorm(6), nn.GroupNorm(2, 4), nn.BatchNorm2d(4)]
    norms += [nn.InstanceNorm2d(4), nn.Softmax(1), nn.LogSoftmax(1)]
    names = "ReLU ReLU6 LeakyReLU PReLU Hardtanh ELU SELU Sigmoid Tanh GELU SiLU Mish Softplus"
    names += " Softsign Hardsigmoid Hardswish GLU"
    others = [nn.Linear(6, 6), nn.ConvTranspose2d(4, 4, 1), nn.AdaptiveAvgPool2d(1)]
    layers = nn.ModuleList([*norms, *(getattr(nn, name)() for name in names.split()), *others])
    model = Model(lambda m, x: [layer(x) * 2 for layer in m.layers], layers=layers.eval())
    x = torch.randn(3, 4, 5, 6)
    with caplog.at_level(logging.INFO, "normfuse"):
        assert_same_tensors(compiled(model)(x), model(x))
    assert "left:" not in caplog.text
    assert caplog.text.count("fused:") == len(layers)


def test_compile_follows_branches_and_autocast(
    device: str, caplog: pytest.LogCaptureFixture
) -> None:
    def forward(m: Model, x: Tensor, r: Tensor) -> Any:
        if x.dim() == 2:
            x = F.silu(x, inplace=True) * x.shape[0]
        with torch.autocast(device, torch.bfloat16):
            low = m.linear(r).relu()
        return llama(m, x, r), low.float()

    model = Model(forward, w=parameter(6), linear=nn.Linear(6, 6)).to(device)
    fused = compiled(model)
    with caplog.at_level(logging.INFO, "normfuse"):
        for rows in (4, 5, 9):
            ours = torch.randn(2, rows, 6, device=device)
            theirs = ours.clone()
            (results, low), (expected, their_low) = fused(*ours), model(*theirs)
            assert_same_tensors((results, ours), (expected, theirs))
            assert_close(low, their_low, 3e-2)
    assert "linear in linear: PyTorch does it as fast" in caplog.text
    assert "rms_norm" in caplog.text

    with torch.enable_grad():
        x, r = torch.randn(2, 3, 4, 6, device=device)
        gradients = [torch.autograd.grad(run(x, r)[0][0].sum(), model.w) for run in (fused, model)]
    assert_same_tensors(*gradients)


@pytest.mark.parametrize(
    ("call", "is_ours"),
    [
        (lambda x: F.elu_(x, 1.5), True),
        (lambda x: F.elu_(x, 1.5, 1), True),
        (lambda x: F.elu_(x, 1.5, 0.5), False),
        (lambda x: F.elu_(x, 1.5, 1, 3), False),
        (lambda x: F.elu(x, 1.5, True), True),
        (lambda x: F.hardtanh_(x, -0.5, 2), True),
        (lambda x: F.leaky_relu_(x, 0.3), True),
        (lambda x: torch.softmax(x, 0, torch.bfloat16).float(), True),
        (lambda x: F.softmax(x, 0, 5, torch.bfloat16).float(), True),
        (lambda x: torch.special.log_softmax(x, 1), True),
        (lambda x: torch.special.expit(x), True),
        (lambda x: torch.layer_norm(x, (6,), None, None, 0.5, False), True),
        (lambda x: torch.group_norm(x, 2, None, None, 0.5, False), True),
        (lambda x: torch.batch_norm(x, None, None, None, None, True, 0.1, 0.5, False), True),
        (lambda x: torch.dropout(x, 0.5, False).tanh(), True),
        (lambda x: x.sum(1, True), True),
        (lambda x: torch.mean(x, axis=1, keepdims=True), True),
        (lambda x: x.clip(None, 0.5), True),
        (lambda x: x.to(torch.float16, False, True).float(), False),
        (lambda x: torch.sub(x, 1, alpha=3), False),
        (lambda x: x.div(0.3, rounding_mode="trunc"), False),
    ],
)
def test_arguments_mean_what_pytorchs_schema_says(call: Any, is_ours: bool) -> None:
    model, x = Model(lambda m, x: call(x * 2)), torch.randn(4, 6)
    fused = assert_same_model(model, x, tolerance=1e-2)
    assert (report(fused).left == []) == is_ours


def test_every_argument_of_every_matched_function_has_pytorchs_name() -> None:
    """Or else it would be taken as unknown, and the usual call would never be matched."""
    for function, spelling in _spellings._FUNCTIONS.items():
        name = _spellings._ALIASES.get(spelling.rstrip("_"), spelling.rstrip("_"))
        ours = _spellings._python_parameters(_spellings._SIGNATURES[name])
        required = {p.name for p in ours if p.default is inspect.Parameter.empty}
        overloads = _spellings._overloads(function)
        assert any(required <= {p.name for p in overload} for overload in overloads), function


def test_matching_takes_a_time_in_proportion_to_the_writes() -> None:
    """Counts Python's calls, which unlike seconds are the same on every run."""

    def calls_for(writes: int) -> int:
        def forward(x: Tensor) -> Tensor:
            total = x * 2
            for _ in range(writes):
                total += x.tanh().cumsum(0)
            return total

        profile = cProfile.Profile()

        def backend(graph: Any, inputs: Any) -> Any:
            function = profile.runcall(_backend.backend, graph, inputs)
            return lambda *values: profile.runcall(function, *values)

        torch.compiler.reset()
        with torch.enable_grad():
            torch.compile(forward, backend=backend)(torch.randn(4, requires_grad=True))
        return sum(entry.callcount for entry in profile.getstats())

    calls_for(1)
    assert calls_for(100) < 11 * calls_for(10)


@pytest.mark.parametrize("kind", [nn.Dropout, nn.Dropout1d, nn.Dropout2d])
def test_strict_takes_a_dropout_that_is_off(kind: Any) -> None:
    shape = (2, 3, 4) if kind is nn.Dropout1d else (2, 3, 4, 5)
    model = Model(lambda m, x: (x.tanh(), m.drop(x)), drop=kind()).eval()
    assert chains(assert_same_model(model, torch.randn(shape), strict=True)) == ["tanh"]
