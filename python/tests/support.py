"""What the tests share."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any

import pytest
import torch
from normfuse.torch import fuse, report
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

# Relative to each value plus the mean magnitude. A 16-bit result has its own rounding.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
GRADIENT_TOLERANCE = 1e-4


def assert_close(ours: Tensor, exact: Tensor, tolerance: float | None = None) -> None:
    tolerance = tolerance or TOLERANCE.get(ours.dtype, 1e-12)
    ours, exact = ours.detach(), exact.detach().double().cpu()
    scale = float(exact[exact.isfinite()].abs().mean().nan_to_num())
    torch.testing.assert_close(
        ours.double().cpu(), exact, rtol=tolerance, atol=tolerance * scale, equal_nan=True
    )


class Model(nn.Module):
    """A module from a function of itself and its inputs, and its attributes."""

    def __init__(self, function: Callable[..., Any], **attributes: Any) -> None:
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *inputs: Any) -> Any:
        return self.function(self, *inputs)


def module_with(forward: Callable[..., Any], **attributes: Any) -> nn.Module:
    """The same, but the function is the forward itself, and so resumes after a graph break."""
    model = type("Own", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def fused_copy(model: nn.Module, strict: bool = False) -> nn.Module:
    """fuse() works in place, so a model to compare with must be another one."""
    return fuse(copy.deepcopy(model), strict=strict)


def profiled(call: Callable[[], Any]) -> Counter[str]:
    """How often each operator runs. Ours go by the name before their steps."""
    with torch.autograd.profiler.profile() as profile:
        call()
    return Counter(event.name.partition("(")[0] for event in profile.function_events)


def randomized(model: nn.Module) -> nn.Module:
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (tensor.dim() == 1 or "norm" in name):
            tensor.uniform_(0.5, 1.5)
    return model


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape))


def block() -> nn.Module:
    layers = [nn.LayerNorm(6), nn.Linear(6, 6), nn.Mish(), nn.BatchNorm1d(6), nn.SiLU()]
    return randomized(nn.Sequential(*layers))


def leaves(count: int, *shape: int) -> list[Tensor]:
    return [torch.randn(shape or (4, 6), requires_grad=True) for _ in range(count)]


def compiled(model: nn.Module) -> Any:
    torch.compiler.reset()
    return torch.compile(model, backend="normfuse")


ROUTES = pytest.mark.parametrize("route", [fuse, compiled], ids=["fuse", "compile"])


def chains(fused: nn.Module) -> list[str]:
    return [" ".join(entry.operations) for entry in report(fused).fused]


def assert_same_tensors(ours: Any, theirs: Any, tolerance: float | None = None) -> None:
    for mine, other in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        assert (mine.dtype, mine.shape) == (other.dtype, other.shape)
        assert mine.is_contiguous() == other.is_contiguous()
        assert_close(mine, other, tolerance)


def assert_same_model(
    model: nn.Module, *inputs: Tensor, strict: bool = False, tolerance: float | None = None
) -> nn.Module:
    """Compares two calls' results and their effects on inputs and state. Gives the fused model."""
    fused = fused_copy(model, strict)
    for _ in range(2):
        outcomes = []
        for module in (fused, model):
            given = copy.deepcopy(inputs)
            torch.manual_seed(1)
            outcomes.append((module(*given), given, dict(module.state_dict())))
        assert_same_tensors(*outcomes, tolerance)
    return fused


def train_step(module: Callable[..., Any], owner: nn.Module, inputs: Any) -> list[Any]:
    """The results, the inputs and the state after a call, and the gradients of a random loss."""
    leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
    torch.manual_seed(1)
    with torch.enable_grad():
        given = [leaf.clone() for leaf in leaves]  # which the model may write in place
        results = [y for y in tree_leaves(module(*given)) if y is not None]
        seen = [y for y in (*results, *given) if y.requires_grad]
        loss = sum((y * torch.randn(y.shape).to(y)).sum() for y in seen)
        owner.zero_grad()
        loss.backward()
    gradients = [t.grad for t in (*leaves, *owner.parameters())]
    flags = torch.tensor([*(y.requires_grad for y in results), *(g is None for g in gradients)])
    found = [gradient for gradient in gradients if gradient is not None]
    return [flags, results, given, dict(owner.state_dict()), found]


def assert_trains_the_same(
    model: nn.Module, *inputs: Tensor, strict: bool = False, tolerance: float = GRADIENT_TOLERANCE
) -> nn.Module:
    """As assert_same_model, with gradients."""
    fused = fused_copy(model, strict)
    for _ in range(2):
        outcomes = (train_step(module, module, inputs) for module in (fused, model))
        assert_same_tensors(*outcomes, tolerance)
    return fused
