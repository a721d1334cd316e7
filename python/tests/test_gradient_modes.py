"""A forward that turns gradients off and on. No rewrite may move work across such a switch."""

import random
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from support import Model, assert_trains_the_same, parameter
from torch import Tensor, nn

pytestmark = pytest.mark.usefixtures("training", "cuda_rules")


def frozen_convolution(m: Any, x: Tensor) -> Any:
    with torch.no_grad():
        h = m.conv(x)
    return (h.permute(0, 2, 3, 1) * m.w).tanh()


def first_item_frozen(m: Any, x: Tensor) -> Any:
    h = (x * m.w).tanh().flatten(1)[:2]
    with torch.no_grad():
        frozen = h[0]
    return (h[0] * h[1] + frozen).tanh()


def frozen_slices(m: Any, x: Tensor) -> Any:
    h = (x * m.w).tanh()
    with torch.no_grad():
        a, b = h[:1], h[1:]
    return (a * b * m.w).sin()


def frozen_chunks(m: Any, x: Tensor) -> Any:
    h = x @ m.matrix
    with torch.no_grad():
        a, b = h.chunk(2, 1)
    return (a.sigmoid() * b * m.w).sin()


def model_of(forward: Any) -> nn.Module:
    return Model(forward, conv=nn.Conv2d(4, 4, 1), w=parameter(4), matrix=parameter(4, 4))


@pytest.mark.parametrize(
    "forward", [frozen_convolution, first_item_frozen, frozen_slices, frozen_chunks]
)
def test_what_is_made_without_gradients_passes_none_on(forward: Any, device: str) -> None:
    assert_trains_the_same(model_of(forward).to(device), torch.randn(2, 4, 4, 4, device=device))


# Each gives a tensor of x's shape, or two halves for the next line.
LINES = (
    *("v = ({a} * m.w).tanh()", "v = F.silu({a} + {b})", "v = m.conv({a})", "v = {a} @ m.matrix"),
    *("v = F.rms_norm({a}, (4,), m.w)", "v = {a}.float()", "v = F.dropout({a}, 0.0)"),
    *("v = {a}.transpose(1, 3)", "v = {a}.permute(0, 2, 3, 1)", "v = {a}.reshape(2, 4, 4, 4)"),
    *("v = {a}.contiguous()", "v = {a}.clone()", "v = {a} - {a}.max(1, True)[0]"),
    *("p, q = {a}.chunk(2, 0)", "p, q = {a}[:1], {a}[1:]", "p, q = {a}", "p, q = {a}.unbind(0)"),
    *("p = {a}[0]", "q = {a}[1]", "v = p.sigmoid() * q + {a}", "v = (p * q).tanh() * m.w + x"),
)


def draw_forward(draw: random.Random) -> str:
    names, lines = ["x"], ["def forward(m, x):", "p = q = x"]
    for index in range(draw.randint(3, 9)):
        line = draw.choice(LINES).format(a=draw.choice(names[-2:]), b=draw.choice(names))
        if line.startswith("v"):
            names.append(f"v{index}")
            line = names[-1] + line[1:]
        lines.append("with torch.no_grad(): " * (draw.random() < 0.25) + line)
    return "\n    ".join([*lines, f"return ({names[-1]} * m.w + p * q).sin()"])


@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 600), marks=pytest.mark.slow)], ids=str
)
def test_a_random_forward_trains_as_in_pytorch(seeds: range) -> None:
    for seed in seeds:
        source = draw_forward(random.Random(seed))
        exec(source, scope := {"F": F, "torch": torch, "__name__": __name__})
        torch.manual_seed(seed)
        try:
            assert_trains_the_same(model_of(scope["forward"]), torch.randn(2, 4, 4, 4))
        except Exception as error:
            error.add_note(source)
            raise
