"""Seeded random forwards with aliases, writes in place, frozen tensors and unused outputs."""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import _layouts, fuse
from support import Model, compiled, parameter, randomized
from torch import Tensor, nn

# Each is of the earlier values a and b. An eps of 0.1 keeps a norm from magnifying rounding.
LINES = (
    *("F.gelu({a})", "{a}.tanh()", "{a} * {a}.sigmoid()", "{a}.softmax(0)", "2 - {a}"),
    *("m.norm({a})", "m.norm({a} + {b})", "F.rms_norm({a}, (6,), m.w, 0.1)"),
    *("m.batch({a})", "m.frozen({a})", "m.linear({a})", "F.linear({a}, {b}) * 0.3"),
    *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} + {b}[0]", "{a} * m.w", "{a} + m.w"),
    *("{a} * {b}.mean(0, keepdim=True)", "{a}.atan()", "{a}.clone()", "{a}.detach()", "{a}.t()"),
    *("{a}.view_as({a})", "{a}.contiguous()", "{a}.float()", "F.dropout({a}, 0.5, False)"),
    *("{a}.add_({b})", "{a}.add_(m.w)", "{a}.mul_(m.w)", "{a}.mul_(2)", "{a}.tanh_()"),
    *("F.silu({a}, inplace=True)", "{a}.atan_()", "({a}[1:].mul_(2), {a})[1]"),
    "m.linear({a}).t_()",
)
IMAGE_LINES = (
    *["m.conv({a})", "m.other({a})", "m.depthwise({a})", "m.up({a})"] * 3,
    *("m.group({a})", "m.batch({a})", "F.instance_norm({a}, eps=0.1) * 2", "{a}.softmax(1)"),
    *("{a}.relu()", "{a}.relu_()", "F.elu({a}, inplace=True)", "{a}.sigmoid()", "{a} / 2"),
    *("{a} + {b}", "{a} * {b}", "{a}.add_({b})", "{a} + {b}.mean((2, 3), keepdim=True)"),
    *("F.avg_pool2d({a}, 3, 1, 1)", "{a}.clone()", "{a}.contiguous()", "{a}.float()"),
    *("{a}.view(2, -1).atan().view_as({a})", "({a}[1:].mul_(2), {a})[1]"),
    *("m.conv({a}).transpose_(2, 3).mT", "m.other({a}).relu().unsqueeze_(0)[0]"),
    "F.dropout2d({a}, 0.5, False)",
    "(F.silu({a}[:, :2]) * {a}[:, 2:]).repeat(1, 2, 1, 1)",
    "m.last({a}.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).contiguous()",
)


@dataclass
class Program:
    source: str
    model: nn.Module
    inputs: list[Tensor]
    in_loss: list[bool]  # for each output, and then each input


def draw_source(draw: random.Random, choices: tuple[str, ...]) -> tuple[str, Any, int]:
    """A forward's text, its function, and the count of its outputs."""
    names, lines = ["x", "r"], ["def forward(m, x, r):"]
    for index in range(draw.randint(2, 8)):
        a, b = names[-1] if draw.random() < 0.7 else draw.choice(names), draw.choice(names)
        names.append(f"v{index}")
        lines.append(f"{names[-1]} = {draw.choice(choices).format(a=a, b=b)}")
    outputs = [names[-1], *(name for name in names[2:-1] if draw.random() < 0.25)]
    source = "\n    ".join([*lines, f"return [{', '.join(outputs)}]"])
    exec(source, scope := {"F": F, "__name__": __name__})
    return source, scope["forward"], len(outputs)


def draw_program(seed: int) -> Program:
    source, forward, outputs = draw_source(draw := random.Random(seed), LINES)
    torch.manual_seed(seed)
    parts = {"norm": nn.LayerNorm(6, 0.1), "linear": nn.Linear(6, 6), "w": parameter(6)}
    parts |= {"batch": nn.BatchNorm1d(6, 0.1), "frozen": nn.BatchNorm1d(6).eval()}
    model, inputs = randomized(Model(forward, **parts)), [torch.randn(6, 6) for _ in "xr"]
    for tensor in (*inputs, *model.parameters()):
        tensor.requires_grad_(draw.random() < 0.7)
    return Program(source, model, inputs, [draw.random() < 0.7 for _ in range(outputs + 2)])


@torch.enable_grad()
def outcome(program: Program, route: Callable[[nn.Module], Any]) -> list[Tensor | None]:
    """All that the caller can see, with its gradients."""
    model, leaves = copy.deepcopy((program.model, program.inputs))
    inputs = [leaf.clone() for leaf in leaves]
    seen = [*route(model)(*inputs), *inputs]
    whole = [y for y in seen if y.requires_grad and y._base is None]
    for y in whole:
        y.retain_grad()
    torch.manual_seed(1)
    used = [y for y, flag in zip(seen, program.in_loss, strict=True) if flag and y.requires_grad]
    torch.autograd.backward(used, [torch.randn(y.shape) for y in used])
    gradients = (tensor.grad for tensor in (*whole, *leaves, *model.parameters()))
    return [*seen, *gradients, *model.buffers()]


@pytest.mark.parametrize(
    ("route", "seeds"),
    [
        (fuse, range(300)),
        pytest.param(fuse, range(300, 4000), marks=pytest.mark.slow),
        pytest.param(compiled, range(300), marks=pytest.mark.slow),
    ],
    ids=["fuse", "fuse-more", "compile"],
)
def test_a_random_forward_trains_as_in_pytorch(route: Any, seeds: range) -> None:
    compared = 0
    for program in map(draw_program, seeds):
        try:
            expected = outcome(program, lambda model: model)
        except RuntimeError:  # it overwrites what PyTorch keeps, or what it is reading
            continue
        try:
            torch.testing.assert_close(outcome(program, route), expected, rtol=1e-4, atol=1e-4)
        except Exception as error:
            error.add_note(program.source)
            raise
        compared += 1
    assert compared > 0.8 * len(seeds)


def draw_image_program(seed: int) -> Program:
    source, forward, outputs = draw_source(draw := random.Random(seed), IMAGE_LINES)
    torch.manual_seed(seed)
    parts = {
        "conv": nn.Conv2d(4, 4, 3, padding=1),
        "other": nn.Conv2d(4, 4, 1),
        "depthwise": nn.Conv2d(4, 4, 3, padding=1, groups=4),
        "up": nn.ConvTranspose2d(4, 4, 3, padding=1),
        "group": nn.GroupNorm(2, 4, 0.1),
        "batch": nn.BatchNorm2d(4, 0.1),
        "last": nn.LayerNorm(4, 0.1),
    }
    model, inputs = randomized(Model(forward, **parts)), [torch.randn(2, 4, 3, 5) for _ in "xr"]
    for tensor in (*inputs, *model.parameters()):
        tensor.requires_grad_(draw.random() < 0.7)
    return Program(source, model, inputs, [True] * (outputs + 2))


def inferred(program: Program, route: Callable[[nn.Module], Any]) -> list[Any]:
    """All that the caller can see, with its strides and what shares its memory."""
    model, inputs = copy.deepcopy((program.model, [x.detach() for x in program.inputs]))
    seen = [*route(model)(*inputs), *inputs]
    addresses = [y.data_ptr() for y in seen]
    return [*seen, *(y.stride() for y in seen), *map(addresses.index, addresses)]


@pytest.mark.usefixtures("cuda_rules")
@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 1000), marks=pytest.mark.slow)], ids=str
)
def test_a_random_forward_with_convolutions(seeds: range, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_layouts, "allows_tf32", lambda product: True)
    compared = 0
    for program in map(draw_image_program, seeds):
        for observe in (inferred, outcome):
            try:
                expected = observe(program, lambda model: model)
            except RuntimeError:
                continue
            try:
                torch.testing.assert_close(observe(program, fuse), expected, rtol=2e-4, atol=2e-4)
            except Exception as error:
                error.add_note(f"{observe.__name__}: {program.source}")
                raise
            compared += 1
    assert compared > 1.6 * len(seeds)
