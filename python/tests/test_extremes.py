"""Steps at the ends of float32's range, in both directions, against PyTorch."""

import itertools
from collections.abc import Callable
from functools import partial

import normfuse as nf
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

pytestmark = pytest.mark.usefixtures("training")

LARGEST, SUBNORMAL = torch.finfo(torch.float32).max, 2.0**-149
MAGNITUDES = [SUBNORMAL, 1e-39, 1e-30, 1e-19, 1e-3, 0.5, 1, 2, 9, 21, 45, 88, 89, 100, 110, 1e4]
MAGNITUDES += [1e13, 3e19, 1e30, 1e38, LARGEST]
EXTREMES = torch.tensor([0, *MAGNITUDES, *(-value for value in MAGNITUDES)])

UNARY: dict[str, tuple[nf.Step, Callable[[Tensor], Tensor]]] = {
    "exp": (nf.exp(), torch.exp),
    "relu": (nf.relu(), F.relu),
    "leaky_relu": (nf.leaky_relu(3), partial(F.leaky_relu, negative_slope=3)),
    "hardtanh": (nf.hardtanh(-4, 1e35), partial(F.hardtanh, min_val=-4, max_val=1e35)),
    "elu": (nf.elu(3), partial(F.elu, alpha=3)),
    "selu": (nf.selu(), F.selu),
    "sigmoid": (nf.sigmoid(), torch.sigmoid),
    "tanh": (nf.tanh(), torch.tanh),
    "gelu": (nf.gelu(), F.gelu),
    "gelu_tanh": (nf.gelu("tanh"), partial(F.gelu, approximate="tanh")),
    "silu": (nf.silu(), F.silu),
    "mish": (nf.mish(), F.mish),
    "softplus": (nf.softplus(), F.softplus),
    "steep_softplus": (nf.softplus(50, 60), partial(F.softplus, beta=50, threshold=60)),
    "flat_softplus": (nf.softplus(-1e-30), partial(F.softplus, beta=-1e-30)),
    "softsign": (nf.softsign(), F.softsign),
    "hardsigmoid": (nf.hardsigmoid(), F.hardsigmoid),
    "hardswish": (nf.hardswish(), F.hardswish),
}

FUNCTIONS: dict[str, tuple[nf.Step, Callable[[Tensor], Tensor]]] = {
    **{
        name: (getattr(nf, name)(), getattr(torch, name))
        for name in (
            *("abs", "square", "sqrt", "rsqrt", "reciprocal"),
            *("log", "log1p", "erf", "sin", "cos"),
        )
    },
    **{
        f"pow_{exponent}": (nf.pow(exponent), partial(torch.pow, exponent=exponent))
        for exponent in (0, 1, 2, 3, 4, 7, 0.5, 0.25, 1.5, -0.5, -0.75, -1, -2, -3)
    },
}

BINARY: dict[str, tuple[Callable[[Tensor], nf.Step], Callable[[Tensor, Tensor], Tensor]]] = {
    "add": (nf.add, torch.add),
    "sub": (nf.sub, torch.sub),
    "mul": (nf.mul, torch.mul),
    "div": (nf.div, torch.div),
    "minimum": (nf.minimum, torch.minimum),
    "maximum": (nf.maximum, torch.maximum),
    "mul_offset": (partial(nf.mul_offset, 1), lambda v, t: v * (1 + t)),
    "modulate": (nf.modulate, lambda v, t: v * (1 + t)),
    "prelu": (nf.prelu, lambda v, t: F.prelu(v, t[0])),
}

STATISTICS: dict[str, Callable[..., nf.Step]] = {
    "layer_norm": nf.layer_norm,
    "rms_norm": nf.rms_norm,
    "l1_normalize": partial(nf.normalize, 1),
    "l2_normalize": partial(nf.normalize, 2),
    "softmax": nf.softmax,
    "log_softmax": nf.log_softmax,
    "sum": nf.sum,
    "mean": nf.mean,
    "amax": nf.amax,
    "logsumexp": nf.logsumexp,
}


def every_combination(count: int, device: str) -> list[Tensor]:
    """Rows that together hold each choice of `count` extreme values."""
    return list(torch.cartesian_prod(*[EXTREMES] * count).T.contiguous().to(device)[:, None])


def assert_finite_wherever_pytorch_is(
    step: nf.Step, formula: Callable[..., Tensor], inputs: list[Tensor], dy: Tensor
) -> None:
    """Except where the true value lies so little beyond float32's range that rounding decides."""

    def by_pytorch(dtype: torch.dtype) -> tuple[Tensor, ...]:
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        y = formula(*leaves)
        return y.detach(), *torch.autograd.grad(y, leaves, dy.to(dtype))

    ours = nf.run(inputs[0], [step]), *nf.backward(inputs[0], [step], dy, inputs)
    results = zip(ours, by_pytorch(torch.float32), by_pytorch(torch.float64), strict=True)
    for index, (mine, single, double) in enumerate(results):
        excess = double.abs() / LARGEST - 1
        expected = single.isfinite() & ~((excess > 0) & (excess < 1e-5))
        assert expected.any()
        wrong = (expected & ~mine.isfinite()).nonzero()[:4, -1].tolist()
        arguments = [[*(t[:, i] for t in inputs), dy[:, i]] for i in wrong]
        assert not wrong, f"result {index} is not finite for {arguments}"


@pytest.mark.parametrize("name", UNARY)
def test_activations_are_finite_wherever_pytorchs_are(name: str, device: str) -> None:
    x, dy = every_combination(2, device)
    assert_finite_wherever_pytorch_is(*UNARY[name], [x], dy)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_finite_wherever_pytorchs_are(name: str, device: str) -> None:
    x, dy = every_combination(2, device)
    assert_finite_wherever_pytorch_is(*FUNCTIONS[name], [x], dy)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_give_pytorchs_results_at_special_values(name: str, device: str) -> None:
    step, formula = FUNCTIONS[name]
    values = [-0.0, -torch.inf, 0, 1, -1, 2, -2, SUBNORMAL, -SUBNORMAL, torch.inf, torch.nan]
    x = torch.tensor(values, requires_grad=True)
    want = formula(x)
    (slope,) = torch.autograd.grad(want.sum(), x)
    x = x.detach().to(device)
    got = nf.run(x, [step]).cpu()
    torch.testing.assert_close(got, want, rtol=1e-5, atol=SUBNORMAL, equal_nan=True)
    is_zero = formula(torch.tensor(values, dtype=torch.float64)) == 0  # and not merely rounded so
    assert torch.equal(got.signbit()[is_zero], want.signbit()[is_zero])
    (dx,) = nf.backward(x, [step], torch.ones_like(x), [x])
    # At -0 and -inf, PyTorch's slopes of these two depend on its choice between pow and sqrt.
    kept = slice(2 if name in ("pow_-0.5", "pow_1.5") else 0, None)
    torch.testing.assert_close(dx.cpu()[kept], slope[kept], rtol=1e-4, atol=1e-44, equal_nan=True)


@pytest.mark.parametrize("name", BINARY)
def test_arithmetic_is_finite_wherever_pytorchs_is(name: str, device: str) -> None:
    x, operand, dy = every_combination(3, device)
    step, formula = BINARY[name]
    assert_finite_wherever_pytorch_is(step(operand), formula, [x, operand], dy)


@pytest.mark.parametrize("name", [name for name in UNARY if name != "exp"])
def test_gates_are_finite_wherever_pytorchs_are(name: str, device: str) -> None:
    a, b, dy = every_combination(3, device)
    step, activation = UNARY[name]
    formula = partial(F.glu, dim=0) if name == "sigmoid" else lambda x: x[:1] * activation(x[1:])
    assert_finite_wherever_pytorch_is(nf.gate(step, 0, "second"), formula, [torch.cat([a, b])], dy)


@pytest.mark.parametrize("name", STATISTICS)
@pytest.mark.parametrize("dim", [0, 1])
def test_statistics_are_finite_while_the_magnitudes_add_up(
    name: str, dim: int, device: str
) -> None:
    """The squares of most of these values overflow, and of the rest underflow."""
    totals = torch.tensor([1e-38, 1e-20, 1e20, 1e23, 1e30, 3e38] * 3)[:, None]
    for length in (2, 37, 40_000):
        x = torch.randn(len(totals), length)
        x[6:12] += 1e4  # a large mean
        x[12:, 0] = 1e9  # an outlier
        x = F.normalize(x, p=1) * totals
        x = x.movedim(1, dim).contiguous().to(device)
        steps = [STATISTICS[name](dim=dim)]
        y = nf.run(x, steps)
        (dx,) = nf.backward(x, steps, torch.randn_like(y), [x])
        assert y.isfinite().all()
        assert dx.isfinite().all()


@pytest.mark.parametrize("length", [2, 5000, 300_000])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_small_probability_has_a_logarithm(length: int, dim: int, device: str) -> None:
    gaps = torch.tensor([80.0, 87.0, 88.0, 95.0], device=device)
    x = torch.zeros(4, length, device=device)
    x[:, 0] = gaps
    x = x.movedim(1, dim).contiguous()
    logarithms = nf.run(x, [nf.softmax(dim)]).log().select(dim, -1)
    torch.testing.assert_close(logarithms, -gaps, rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_huge_constant_plane_has_the_gradient_of_a_zero_one(
    dtype: torch.dtype, device: str
) -> None:
    steps = [nf.instance_norm()]
    for length, value in itertools.product((3, 64, 1001, 70_000), (1e30, -1e37, 3.38e38)):
        dy = torch.randn(1, 2, length, dtype=dtype, device=device)
        x, zeros = torch.full_like(dy, value), torch.zeros_like(dy)
        assert torch.equal(nf.run(x, steps), zeros)
        assert torch.equal(*(nf.backward(v, steps, dy, [v])[0] for v in (x, zeros)))
