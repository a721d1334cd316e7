"""Operations that branch and join, and operands that are computed themselves."""

import copy
import random
from typing import Any

import normfuse as nf
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import fuse, report
from support import (
    Model,
    assert_same_model,
    assert_trains_the_same,
    chains,
    fused_copy,
    parameter,
    profiled,
)
from torch import Tensor


def standardized(x: Tensor) -> Tensor:
    return (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 0.1)


GRAPHS = {
    "offset_weight": lambda m, x, r: F.rms_norm(x.float(), (24,)) * (1.0 + m.w.float()),
    "weight_of_a_norm": lambda m, x, r: F.layer_norm(x, (24,), m.w + 1, m.w * 2),
    "weight_cast_like_the_value": lambda m, x, r: (h := x.tanh()) * m.w.to(h.dtype),
    "computed_gate": lambda m, x, r: F.rms_norm(x, (24,), m.w) * F.silu(r),
    "self_gate": lambda m, x, r: x * torch.sigmoid(1.702 * x),
    "small_gate": lambda m, x, r: x * torch.sigmoid(m.w),
    "residual_around_a_norm": lambda m, x, r: (h := x + r) + F.layer_norm(h, (24,)),
    "unit_length": lambda m, x, r: x / x.norm(dim=-1, keepdim=True),
    "two_statistics": lambda m, x, r: standardized(x),
    "peak": lambda m, x, r: x / x.abs().amax(-1, keepdim=True),
    "tensor_over_the_value": lambda m, x, r: r / (x.square() + 1),
    "number_over_the_value": lambda m, x, r: 2 / (x.abs() + 1).sqrt(),
    "logarithms": lambda m, x, r: (x.pow(4) + 1).log() - r.abs().log1p().erf(),
    "sines": lambda m, x, r: x + torch.sin(r * x).pow(2) * r.cos(),
    "variance_along_an_axis": lambda m, x, r: x.var(1) + r.var((1,), False),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_connected_graph_is_one_chain(name: str, device: str) -> None:
    model = Model(GRAPHS[name], w=parameter(24)).to(device)
    x, r = torch.randn(2, 3, 5, 24, device=device)
    assert len(chains(assert_same_model(model, x, r, strict=True))) == 1
    assert len(chains(assert_trains_the_same(model, x, r, strict=True))) == 1


SLICED = {
    "halves": lambda m, x, r: (h := x + r)[..., :12].tanh() * h[..., 12:].sigmoid(),
    "chunks_after_a_bias": lambda m, x, r: torch.mul(*(F.silu(x + m.w) * 2).chunk(2, -1)),
    "one_row": lambda m, x, r: F.gelu((x * r[:, :1])[1]),
}


@pytest.mark.parametrize("name", SLICED)
def test_slices_do_not_end_a_chain_without_gradients(name: str, device: str) -> None:
    model = Model(SLICED[name], w=parameter(24)).to(device)
    x, r = torch.randn(2, 3, 5, 24, device=device)
    assert len(chains(assert_same_model(model, x, r, strict=True))) == 1
    assert_trains_the_same(model, x, r)


def assert_same_layout(model: Any, *inputs: Tensor) -> None:
    fused = fused_copy(model)
    for trains in (False, True):
        with torch.set_grad_enabled(trains):
            ours, theirs = ((y.stride(), y._is_view()) for y in (fused(*inputs), model(*inputs)))
        assert ours == theirs


def gate(h: Tensor) -> Tensor:
    half = h.shape[1] // 2
    return h[:, :half].tanh() * h[:, half:].sigmoid()


SPLIT = {
    "halves": SLICED["halves"],
    "chunks_after_a_bias": SLICED["chunks_after_a_bias"],
    "broadcast_condition": lambda m, x, r: gate(x + r),
    "operand_without_the_axis": lambda m, x, r: gate(x * m.w),
    "operand_used_twice": lambda m, x, r: gate(x * x.sigmoid()),
    "thirds": lambda m, x, r: (p := (x + r).split(8, dim=-1))[0].tanh() * p[1] + p[-1],
    "with_a_gap": lambda m, x, r: F.gelu((h := x - r)[..., -5:]) * h[..., 2:7] + h[..., 2:7],
}


@pytest.mark.parametrize("name", SPLIT)
def test_disjoint_slices_do_not_end_a_chain_with_gradients(name: str, device: str) -> None:
    model = Model(SPLIT[name], w=parameter(24)).to(device)
    x, r = torch.randn(3, 6, 24, device=device), torch.randn(3, 6, 1, device=device)
    fused = assert_trains_the_same(model, x, r, strict=True)
    assert len(chains(fused)) == 1
    assert_same_layout(model, x.mT.contiguous().mT, r)
    with torch.enable_grad():
        y = fused(x.requires_grad_(), r.requires_grad_())
    counts = profiled(lambda: y.backward(torch.ones_like(y)))
    assert counts["normfuse::chain_backward"] == 1
    assert counts["aten::slice_backward"] == 0
    assert counts["aten::cat"] <= 2


def test_a_cast_before_a_split_joins_the_chain(device: str) -> None:
    def gate(m: Model, x: Tensor) -> Tensor:
        h, g = x.float().chunk(2, dim=1)
        return (h * g.sigmoid()).to(x.dtype)

    x = torch.randn(6, 24, device=device, dtype=torch.bfloat16)
    for check in (assert_same_model, assert_trains_the_same):
        fused = check(Model(gate), x, tolerance=2e-2)
        assert len(chains(fused)) == 1
        assert not [entry for entry in report(fused).left if "float" in entry.operations]


def test_overlapping_slices_keep_their_gradients(device: str) -> None:
    model = Model(lambda m, x, r: (h := x + r)[:, :4].tanh() * h[:, 2:].sigmoid())
    fused = assert_trains_the_same(model, *torch.randn(2, 3, 6, 24, device=device))
    assert chains(fused) == ["tanh sigmoid mul"]


@pytest.mark.parametrize("name", ["broadcast_condition", "operand_without_the_axis"])
def test_a_split_input_may_be_overwritten_before_backward(name: str, device: str) -> None:
    model = Model(SPLIT[name], w=torch.randn(24, device=device))
    x, r = torch.randn(2, 3, 6, 24, device=device)
    gradients = []
    for module in (fused_copy(model), model):
        with torch.enable_grad():
            given = x.requires_grad_().clone()
            y = module(given, r)
            given.mul_(2)
            gradients.append(torch.autograd.grad(y.sum() + given.sum(), x))
    torch.testing.assert_close(*gradients)


def over_time(m: Any, x: Tensor) -> Tensor:
    return F.layer_norm(x.transpose(1, -1), (6,), m.w).transpose(-1, 1)


def over_channels(m: Any, x: Tensor) -> Tensor:
    return F.layer_norm(x.permute(0, 2, 3, 1), (6,), m.w).permute(0, 3, 1, 2)


PERMUTED = {
    "transposed": (lambda m, x: F.gelu(over_time(m, x)), "layer_norm gelu"),
    "permuted": (lambda m, x: over_channels(m, x).tanh(), "layer_norm tanh"),
    "scale_first": (lambda m, x: m.w[:, None, None] * over_channels(m, x), "layer_norm mul"),
    "residual": (lambda m, x: x + over_channels(m, x).relu(), "layer_norm relu add"),
    "branch": (lambda m, x: (h := over_time(m, x)) * h.erf(), "layer_norm erf mul"),
}


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", PERMUTED)
def test_a_permutation_does_not_end_a_chain(name: str, batch: int, device: str) -> None:
    function, chain = PERMUTED[name]
    model = Model(function, w=parameter(6)).to(device)
    x = torch.randn(batch, 6, 5, 7, device=device)
    assert chains(assert_same_model(model, x, strict=True)) == [chain]
    assert chains(assert_trains_the_same(model, x, strict=True)) == [chain]
    assert_same_layout(model, x)
    assert_same_layout(model, x.contiguous(memory_format=torch.channels_last))


@pytest.mark.parametrize("trains", [False, True])
def test_a_permuted_result_may_be_written_in_place(trains: bool, device: str) -> None:
    model = Model(PERMUTED["transposed"][0], w=parameter(6)).to(device)
    x, scale = torch.randn(2, 3, 6, 5, device=device, requires_grad=True)
    fused, outcomes = fused_copy(model), []
    for module in (fused, model):
        with torch.set_grad_enabled(trains):
            y = module(x.detach())
        with torch.enable_grad():
            y.mul_(factor := scale.detach().requires_grad_())
            gradients = torch.autograd.grad(y.sum(), [factor, module.w], allow_unused=True)
        outcomes.append((y.detach_(), gradients))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)
    assert chains(fused) == ["layer_norm gelu"]


SEEN = {
    "view": lambda m, x: (h := over_time(m, x), h.exp()),
    "middle": lambda m, x: (h := over_time(m, x).exp(), h * 2),
    "write_between": lambda m, x: (h := over_time(m, x), x.mul_(2), h.exp() + x)[2],
    "write_after": lambda m, x: F.gelu(over_time(m, x)).add_(x).relu_(),
    "cast_to_itself": lambda m, x: (h := (x * 2).exp(), h.transpose(1, 2).float()),
}


@pytest.mark.parametrize("name", SEEN)
def test_values_around_a_permutation_are_as_in_pytorch(name: str, device: str) -> None:
    model = Model(SEEN[name], w=parameter(6)).to(device)
    x = torch.randn(3, 6, 5, device=device)
    assert chains(assert_same_model(model, x))
    if name != "write_between":  # whose backward PyTorch refuses
        assert_trains_the_same(model, x)


def test_a_norm_of_a_transposed_tensor_keeps_pytorchs_layout(device: str) -> None:
    model = Model(lambda m, x: F.layer_norm(x.transpose(1, 2), (24,), m.w), w=parameter(24))
    x = torch.randn(2, 24, 37, device=device)
    assert chains(assert_same_model(model.to(device), x, strict=True))
    assert chains(assert_trains_the_same(model, x, strict=True))


SHAPES = ((3, 4, 8), (3, 4, 8), (3, 1, 8), (8,), (4, 1), ())
LINES = (
    *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} / (1 + {b} * {b})", "1 - {a}", "{a} * 0.5"),
    *("{a}.tanh()", "F.gelu({a})", "{a}.erf()", "({a}.square() + 1).rsqrt()", "{a}.sigmoid() ** 3"),
    *("{a}.softmax(-1)", "{a}.mean(-1, keepdim=True)", "{a}.sum(0, keepdim=True) * 0.3"),
    *("{a}.logsumexp(-1, keepdim=True)", "({a} + x).std(-1, keepdim=True)", "{a}.float()"),
    *("({a} + x).norm(dim=1, keepdim=True) * 0.3", "F.layer_norm({a} + y, (8,), w.exp(), eps=0.1)"),
    *("F.linear({a} + x, m.w) * 0.3", "({a} * 1).tanh_()", "{a}.atan()"),
    *("({a} + x)[1:2]", "({a} * y).chunk(4, 1)[2]"),
    *("({a} + x).permute(2, 0, 1).softmax(-1).permute(1, 2, 0)", "({b} - y).split([1, 7], 2)[0]"),
)


def draw_graph(draw: random.Random) -> str:
    names, lines = list("xyzwcs"), ["def forward(m, x, y, z, w, c, s):"]
    for index in range(draw.randint(2, 14)):
        a, b = (draw.choice(names[-3:] if draw.random() < 0.6 else names) for _ in "ab")
        names.append(f"v{index}")
        lines.append(f"{names[-1]} = {draw.choice(LINES).format(a=a, b=b)}")
    outputs = [names[-1], *(name for name in names[6:-1] if draw.random() < 0.15)]
    return "\n    ".join([*lines, f"return [{', '.join(outputs)}]"])


def outcome(model: Any, inputs: list[Tensor], in_loss: list[bool]) -> list[Any]:
    with torch.no_grad():
        inferred = model(*inputs)
    with torch.enable_grad():
        outputs = model(*inputs)
    used = [y for y, flag in zip(outputs, in_loss, strict=False) if flag and y.requires_grad]
    torch.manual_seed(1)
    torch.autograd.backward(used, [torch.randn(y.shape).to(y) for y in used])
    gradients = [tensor.grad for tensor in (*inputs, *model.parameters())]
    return [inferred, outputs, [y.requires_grad for y in outputs], gradients]


SEEDS = [range(start, start + 30) for start in range(0, 120, 30)]


@pytest.mark.parametrize(
    "seeds", [*SEEDS, pytest.param(range(120, 1500), marks=pytest.mark.slow)], ids=str
)
def test_a_random_graph_is_as_in_pytorch(seeds: range, device: str) -> None:
    fused_count = 0
    for seed in seeds:
        source = draw_graph(draw := random.Random(seed))
        exec(source, scope := {"F": F, "__name__": __name__})
        torch.manual_seed(seed)
        model = Model(scope["forward"], w=parameter(8, 8)).to(device)
        inputs = [torch.randn(s, device=device, requires_grad=draw.random() < 0.7) for s in SHAPES]
        in_loss = [draw.random() < 0.8 for _ in range(15)]
        fused, copies = copy.deepcopy((model, inputs))
        try:
            ours = outcome(fuse(fused), copies, in_loss)
            torch.testing.assert_close(ours, outcome(model, inputs, in_loss), rtol=2e-4, atol=2e-4)
        except Exception as error:
            error.add_note(source)
            raise
        fused_count += bool(chains(fused))
    assert fused_count > 0.8 * len(seeds)


def test_steps_keep_and_load_values() -> None:
    x, gate, dy = np.random.default_rng(0).standard_normal((3, 4, 16), np.float32)
    steps = [nf.keep(2), nf.std(-1, True), nf.keep(), nf.load(gate), nf.div(nf.kept())]
    steps += [nf.mul(nf.kept(2))]
    wide = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (x, gate)]
    with torch.enable_grad():
        y = wide[1] / wide[0].std(-1, keepdim=True) * wide[0]
    exact = [y.detach(), *torch.autograd.grad(y, wide, torch.tensor(dy).double())]
    ours = [nf.run(x, steps), *nf.backward(x, steps, dy, [x, gate])]
    for mine, other in zip(ours, exact, strict=True):
        np.testing.assert_allclose(mine, other.numpy(), rtol=1e-4, atol=1e-5)


def test_a_value_that_was_never_kept_is_refused() -> None:
    x, out = np.ones(4, np.float32), np.zeros(4, np.float32)
    with pytest.raises(nf.InvalidArgumentError, match=r"step 1 \(mul\).*kept value 3"):
        nf.run(x, [nf.keep(), nf.mul(nf.kept(3))], out=out)
    assert not out.any()
