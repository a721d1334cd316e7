"""A result that PyTorch's backward reads has its share of a second derivative."""

import gc
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import functional
from support import GRADIENT_TOLERANCE, ROUTES, Model, assert_same_tensors, chains, fused_copy
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.usefixtures("training")

ENDS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "exp": torch.exp,
    "sqrt": lambda v: (v.square() + 1).sqrt(),
    "rsqrt": lambda v: (v.square() + 1).rsqrt(),
    "reciprocal": lambda v: (v.square() + 1).reciprocal(),
    "softmax": lambda v: v.softmax(-1),
    "log_softmax": lambda v: v.log_softmax(0),
    "logsumexp": lambda v: v.logsumexp(-1, keepdim=True),
    "std": lambda v: v.std(0),
    "norm": lambda v: v.norm(dim=-1, keepdim=True),
    "norm of order 3": lambda v: torch.linalg.vector_norm(v, 3, 0),
    "sigmoid_": Tensor.sigmoid_,
    "elu_": lambda v: F.elu(v, 0.7, inplace=True),
    "selu_": lambda v: F.selu(v, inplace=True),
    "an idle cast": lambda v: v.tanh().float(),
    # PyTorch's backward reads none of these results.
    "elu": F.elu,
    "a copy": lambda v: v.tanh().clone(),
    "a quotient": lambda v: 1 / (v.square() + 1),
    "a power": lambda v: (v.square() + 1) ** -0.5,
}


def penalized(call: Callable[..., Any], device: str = "cpu", hooks: bool = False) -> list[Tensor]:
    """The gradients of a loss with a gradient penalty. With hooks, nothing holds the results."""
    torch.manual_seed(1)
    inputs = [torch.randn(5, 6).to(device).requires_grad_() for _ in range(2)]
    results = list(call(*inputs))
    loss = sum((y * torch.randn(y.shape).to(y)).sum() for y in results)
    while hooks and results:
        results.pop().register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
    first = torch.autograd.grad(loss, inputs, create_graph=True)
    total = loss + sum(gradient.square().sum() for gradient in first)
    return [g.contiguous() for g in (*first, *torch.autograd.grad(total, [*results, *inputs]))]


def assert_same_penalty(ours: Any, theirs: Any, **options: Any) -> None:
    for _ in range(2):  # the second call is a prepared one
        found = (penalized(call, **options) for call in (ours, theirs))
        assert_same_tensors(*found, GRADIENT_TOLERANCE)


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("goes_on", [False, True], ids=["last", "in mid-chain"])
def test_a_returned_result_and_its_hooks(end: str, goes_on: bool, device: str) -> None:
    def forward(m: Model, x: Tensor, r: Tensor) -> Any:
        h = ENDS[end](x * r)
        return (h, F.silu(h * r)) if goes_on else (h,)

    model = Model(forward)
    fused = fused_copy(model)
    assert_same_penalty(fused, model, device=device)
    assert_same_penalty(fused, model, device=device, hooks=True)
    assert chains(fused)[0].startswith("mul ")


@ROUTES
def test_a_result_that_the_module_stores(route: Any) -> None:
    def forward(m: Model, x: Tensor, r: Tensor) -> Tensor:
        m.gate = torch.sigmoid(x * r)
        return F.gelu(m.gate * x)

    def with_gate(module: Any) -> Any:
        return lambda x, r: (module(x, r), module.gate)

    assert_same_penalty(with_gate(route(Model(forward))), with_gate(Model(forward)))


def test_the_result_of_known_modules() -> None:
    model = nn.Sequential(nn.GELU(), nn.Tanh())
    fused = fused_copy(model)
    assert_same_penalty(lambda x, r: [fused(x * r)], lambda x, r: [model(x * r)])
    assert chains(fused) == ["gelu tanh"]


def gated(m: Model, x: Tensor, r: Tensor) -> Any:
    h = torch.sigmoid(x * r)
    return h, F.silu(h + r)


def test_under_a_checkpoint() -> None:
    fused = fused_copy(Model(gated))
    assert_same_penalty(lambda *xs: checkpoint(fused, *xs, use_reentrant=False), Model(gated))


@pytest.mark.parametrize("strict", [False, True])
def test_an_input_that_is_overwritten_with_the_result(strict: bool) -> None:
    model = Model(lambda m, x, r: x.mul_(r).sigmoid_())
    fused = fused_copy(model, strict)
    for hooks in {False, not strict}:
        assert_same_penalty(
            lambda x, r: [fused(x + 1, r)], lambda x, r: [model(x + 1, r)], hooks=hooks
        )


def test_a_norm_of_zeros_has_a_gradient_of_zeros() -> None:
    fused = fused_copy(Model(lambda m, x: (x * 2).norm(dim=-1)))
    x = torch.zeros(3, 4, requires_grad=True)
    (dx,) = torch.autograd.grad(fused(x).sum(), x, create_graph=True)
    assert torch.equal(dx, torch.zeros(3, 4))


CALLS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "sigmoid": lambda home, v: home.sigmoid(v),
    "softmax": lambda home, v: home.softmax(v, -1),
    "elu_": lambda home, v: home.elu(v, 0.7, inplace=True),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_result_of_a_function(name: str) -> None:
    def of(home: ModuleType) -> Any:
        return lambda x, r: [CALLS[name](home, x * r)]

    assert_same_penalty(of(functional), of(F))


def test_the_result_of_the_operator() -> None:
    def observed(x: Tensor, r: Tensor) -> Any:
        with FlopCounterMode(display=False):
            return [functional.softmax(x * r, -1)]

    assert_same_penalty(observed, lambda x, r: [F.softmax(x * r, -1)])


def test_the_result_takes_no_memory_once_the_caller_drops_it() -> None:
    fused = fused_copy(Model(lambda m, x, r: torch.sigmoid(x * r)))
    x, r = (torch.randn(64, 64, requires_grad=True) for _ in range(2))
    fused(x, r)
    gc.disable()
    try:
        y = fused(x, r)
        memory, loss = weakref.ref(y.untyped_storage()), y.sum()
        del y
        assert memory() is None and loss.requires_grad
    finally:
        gc.enable()


def test_a_third_derivative_of_layer_norm_is_that_of_its_formula(device: str) -> None:
    """PyTorch's own is not: its second derivative takes the statistics for constants."""

    def by_hand(x: Tensor, _: Any) -> Tensor:
        return (x - x.mean(-1, keepdim=True)) * (x.var(-1, False, keepdim=True) + 1e-5).rsqrt()

    x, scale, found = *torch.randn(2, 3, 6, device=device), []
    for norm, dtype in ((functional.layer_norm, torch.float32), (by_hand, torch.float64)):
        leaf = x.to(dtype, copy=True).requires_grad_()
        loss = (norm(leaf, (6,)) * scale).tanh().sum()
        for _ in range(3):
            (gradient,) = torch.autograd.grad(loss, leaf, create_graph=True)
            loss = gradient.square().sum()
        found.append(gradient)
    assert_same_tensors(found[0].double(), found[1], GRADIENT_TOLERANCE)
