"""In training, the values between PyTorch's Linears stay matrices, and nothing else can tell."""

import random
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from support import (
    Model,
    assert_same_tensors,
    assert_trains_the_same,
    fused_copy,
    parameter,
    randomized,
    train_step,
)
from test_autograd import penalty_gradients
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("training", "cuda_rules")

WIDTH = 8


def block(function: Any) -> nn.Module:
    """Its norm makes the forward worth a graph."""
    linears = {name: nn.Linear(WIDTH, WIDTH) for name in "abc"}
    parts = {"norm": nn.LayerNorm(WIDTH), "w": parameter(WIDTH), **linears}
    return randomized(Model(lambda m, x: function(m, m.norm(x)), **parts))


def mlp(m: Any, x: Tensor) -> Any:
    return m.b(F.gelu(m.a(x)))


def heads(m: Any, x: Tensor) -> Any:
    q, k, v = (part(x).view(len(x), -1, 2, 4).transpose(1, 2) for part in (m.a, m.b, m.c))
    return m.a(((q @ k.mT) @ v).transpose(1, 2).reshape(x.shape))


def written_between(m: Any, x: Tensor) -> Any:
    h = x.clone()
    first = m.a(h.detach().clone()).relu()
    h[0] += 1
    return m.c(first * m.b(h))


def viewed_without_gradients(m: Any, x: Tensor) -> Any:
    h = m.a(x).tanh()
    with torch.no_grad():
        view = h.view(x.shape)
    return m.b(view) + m.c(h)


def written_through_a_slice(m: Any, x: Tensor) -> Any:
    h = m.a(x)
    view = F.dropout(h[:, :3], 0.0).view(len(x), -1, WIDTH)
    return m.b(view.mul_(2)), h


FORWARDS = {
    "mlp": mlp,
    "heads": heads,
    "gate": lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)),
    "in place": lambda m, x: m.c(m.a(x).add_(m.b(x)).relu_()),
    "written between": written_between,
    "a weight": lambda m, x: m.b(m.a(x).tanh() * m.w),
    "a value for each token": lambda m, x: m.b(m.a(x) * x[0]),
    "returned too": lambda m, x: (h := m.a(x).tanh(), m.b(h)),
    "an axis by its number": lambda m, x: m.b(m.a(x).tanh().softmax(1)),
    "flattened": lambda m, x: m.b(m.a(x).relu().flatten(0, 1)),
    "viewed as its own dtype": lambda m, x: (m.b(h := m.a(x)), h.view(torch.float32)),
    "viewed without gradients": viewed_without_gradients,
    "written through a slice": written_through_a_slice,
    "given an axis in place": lambda m, x: mlp(m, x).unsqueeze_(1),
    "transposed in place": lambda m, x: mlp(m, x).transpose_(0, 1),
    "transposed": lambda m, x: mlp(m, x.transpose(0, 1)),
}


def views_behind(y: Tensor) -> int:
    seen, pending = set(), [y.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    return sum("View" in node.name() for node in seen)


@pytest.mark.parametrize(("name", "spared"), [("mlp", 2), ("gate", 4), ("heads", 6)])
def test_views_that_undo_each_other_go(name: str, spared: int) -> None:
    model, x = block(FORWARDS[name]), torch.randn(3, 5, WIDTH)
    assert views_behind(model(x)) - views_behind(fused_copy(model)(x)) == spared


def test_a_results_hook_outlives_a_write_in_place() -> None:
    y, seen = fused_copy(block(mlp))(torch.randn(3, 5, WIDTH)), []
    y.register_hook(seen.append)
    y.mul_(2).sum().backward()
    assert [gradient.unique().tolist() for gradient in seen] == [[2]]


@pytest.mark.parametrize("name", FORWARDS)
def test_it_trains_the_same_at_any_size(name: str, device: str) -> None:
    model = block(FORWARDS[name]).to(device)
    fused = fused_copy(model)
    for leading in [(3, 5), (4, 5), (2, 7), (6, 3), (1, 3), (2, 1)]:
        x = [torch.randn(*leading, WIDTH, device=device)]
        assert_same_tensors(train_step(fused, fused, x), train_step(model, model, x), 1e-4)


def test_an_empty_batch() -> None:
    model = block(mlp)
    fused = fused_copy(model)
    for leading in [(3, 5), (4, 6), (0, 6), (4, 0)]:
        x = torch.randn(*leading, WIDTH)
        torch.testing.assert_close(fused(x), model(x))


def test_dropout_keeps_its_mask(device: str) -> None:
    model = block(lambda m, x: m.b(F.dropout(m.a(x), 0.5))).to(device)
    assert_trains_the_same(model, torch.randn(3, 5, WIDTH, device=device))


def test_under_autocast(device: str) -> None:
    model = block(FORWARDS["gate"]).to(device)
    with torch.autocast(device, torch.bfloat16):
        assert_trains_the_same(model, torch.randn(3, 5, WIDTH, device=device), tolerance=0.1)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_in_a_checkpoint(is_reentrant: bool) -> None:
    model, x = block(heads), [torch.randn(3, 5, WIDTH)]
    fused = fused_copy(model)
    ours = train_step(lambda x: checkpoint(fused, x, use_reentrant=is_reentrant), fused, x)
    assert_same_tensors(ours, train_step(model, model, x), 1e-4)


def test_a_second_derivative() -> None:
    model, x = block(FORWARDS["gate"]), torch.randn(3, 5, WIDTH)
    ours, theirs = (penalty_gradients(m, m, x) for m in (fused_copy(model), model))
    assert_same_tensors(ours, theirs, 1e-4)


STEPS = [
    *(f"m.{name}({{0}})" for name in "aabbcc"),
    *("F.gelu({0})", "{0}.tanh() * m.w", "{0} * {1}", "{0} + {1}", "{0} - {1}[:1]"),
    *("m.a({0}).relu_()", "m.b({0}).add_({1})", "F.dropout({0}, 0.0)", "{0}.float()"),
    *("m.norm({0})", "{0}.tanh().softmax(1)", "{0}.reshape(-1, 8).view({1}.shape)"),
    "{0}.view(len(x), -1, 2, 4).transpose(2, 3).reshape(x.shape)",
    "{0}.transpose(0, 1).contiguous().transpose(0, 1)",
]


@pytest.mark.parametrize("seed", range(8))
def test_random_blocks(seed: int) -> None:
    draw, names, lines = random.Random(seed), ["x"], ["def forward(m, x):"]
    for index in range(10):
        step = draw.choice(STEPS).format(draw.choice(names[-2:]), draw.choice(names[-4:]))
        lines.append(f"    v{index} = {step}")
        names.append(f"v{index}")
    lines.append(f"    return m.c({names[-1]}), {draw.choice(names)}")
    scope = {"F": F}
    exec("\n".join(lines), scope)
    model = block(scope["forward"])
    fused = fused_copy(model)
    for leading in [(3, 5), (4, 5), (2, 7)]:
        x = [torch.randn(*leading, WIDTH)]
        assert_same_tensors(train_step(fused, fused, x), train_step(model, model, x), 1e-3)
