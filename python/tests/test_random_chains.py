"""Random chains, shapes, strides and dtypes against PyTorch in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import normfuse as nf
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from normfuse.torch import fuse
from support import TOLERANCE, Model
from torch import Tensor

DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
ACTIVATIONS = ("relu", "silu", "gelu", "mish", "tanh", "sigmoid", "elu", "softplus", "hardswish")
EPS = 0.1  # keeps a group of equal values from magnifying earlier rounding

# Of the value, and of the step's operands.
Operation = Callable[..., Tensor]

quick = settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def draw_tensor(data: st.DataObject, shape: list[int], dtype: torch.dtype, device: str) -> Tensor:
    order = data.draw(st.permutations(range(len(shape))))
    gap = data.draw(st.integers(1, 2))
    memory = torch.randn([*(shape[axis] for axis in order), gap]).to(device, dtype)[..., -1]
    return memory.permute([order.index(axis) for axis in range(len(shape))])


def draw_step(
    data: st.DataObject, shape: list[int], device: str, dtype: torch.dtype | None
) -> tuple[Any, ...]:
    """The step, the same in PyTorch, and its operands."""

    def operand(sizes: list[int]) -> Tensor:
        return draw_tensor(data, sizes, dtype or data.draw(DTYPES), device)

    kind = data.draw(
        st.sampled_from(["activation", "binary", "norm", "softmax", "reduce", "other"])
    )
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    if kind == "activation":
        name = data.draw(st.sampled_from(ACTIVATIONS))
        return getattr(nf, name)(), getattr(F, name)
    if kind == "binary":
        name = data.draw(st.sampled_from(["add", "sub", "mul", "minimum", "maximum"]))
        other = operand([size if data.draw(st.booleans()) else 1 for size in shape[axis:]])
        return getattr(nf, name)(other), getattr(torch, name), other
    if kind == "norm":
        name, sizes = data.draw(st.sampled_from(["layer_norm", "rms_norm"])), shape[axis:]
        w = operand(sizes)
        step = getattr(nf, name)(w, eps=EPS, dim=range(-len(sizes), 0))
        return step, lambda v, w: getattr(F, name)(v, sizes, w, eps=EPS), w
    if kind == "softmax":
        name = data.draw(st.sampled_from(["softmax", "log_softmax"]))
        return getattr(nf, name)(axis), lambda v: getattr(F, name)(v, axis)
    if kind == "reduce":
        name = data.draw(st.sampled_from(["mean", "amax", "amin", "logsumexp"]))
        keep = len(shape) == 1 or data.draw(st.booleans())
        return getattr(nf, name)(axis, keep), lambda v: getattr(torch, name)(v, axis, keep)
    if len(shape) > 2 and shape[2] > 1:
        groups = data.draw(st.sampled_from([g for g in (1, 2, 3) if shape[1] % g == 0]))
        return nf.group_norm(groups, eps=EPS), lambda v: F.group_norm(v, groups, eps=EPS)
    weight = draw_tensor(data, [data.draw(st.integers(1, 9)), shape[-1]], torch.float32, device)
    return nf.linear(weight), F.linear, weight


@dataclass
class Chain:
    x: Tensor
    steps: list[nf.Step]
    operations: list[tuple[Operation, list[Tensor]]]

    @property
    def tensors(self) -> list[Tensor]:
        return [self.x, *(tensor for _, operands in self.operations for tensor in operands)]

    def values(self, tensors: list[Tensor]) -> list[Tensor]:
        """In PyTorch, with these for its tensors: x and each step's result."""
        values, others = tensors[:1], iter(tensors[1:])
        for operation, operands in self.operations:
            values.append(operation(values[-1], *[next(others) for _ in operands]))
        return values

    def fused(self) -> Tensor:
        operands = self.tensors[1:]
        return fuse(Model(lambda _, x: self.values([x, *operands])[-1]), strict=True)(self.x)

    def exact(self) -> tuple[Tensor, float]:
        """The result, and the largest value on the way."""
        values = self.values([tensor.double() for tensor in self.tensors])
        return values[-1], largest(values[1:])

    def exact_gradients(self, dy: Tensor) -> tuple[list[Tensor], float]:
        """Those of its tensors, and a measure of the terms that make them up."""
        with torch.enable_grad():
            tensors = [tensor.detach().double().requires_grad_() for tensor in self.tensors]
            values = self.values(tensors)
            gradients = torch.autograd.grad(values[-1], [*tensors, *values], dy.double())
        return list(gradients[: len(tensors)]), largest(gradients) * largest(values)


def largest(tensors: list[Tensor]) -> float:
    return max([1.0, *(float(tensor.detach().abs().max()) for tensor in tensors)])


def draw_chain(data: st.DataObject, device: str, dtype: torch.dtype | None) -> Chain:
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 6, 17]), min_size=1, max_size=4))
    chain = Chain(draw_tensor(data, shape, dtype or data.draw(DTYPES), device), [], [])
    for _ in range(data.draw(st.integers(1, 5))):
        step, operation, *operands = draw_step(data, list(chain.exact()[0].shape), device, dtype)
        chain.steps.append(step)
        chain.operations.append((operation, operands))
    return chain


def assert_within(ours: Tensor, exact: Tensor, largest: float) -> None:
    tolerances = {"rtol": TOLERANCE[ours.dtype], "atol": TOLERANCE[torch.float32] * largest}
    torch.testing.assert_close(ours.double(), exact, **tolerances)


@quick
@given(data=st.data())
def test_run(device: str, data: st.DataObject) -> None:
    chain = draw_chain(data, device, None)
    assert_within(nf.run(chain.x, chain.steps), *chain.exact())


@quick
@given(data=st.data())
def test_fuse(device: str, data: st.DataObject) -> None:
    chain = draw_chain(data, device, torch.float32)
    ours = chain.fused()
    assert_within(ours, *chain.exact())
    if device == "cpu":  # on CUDA, GroupNorm keeps channels-last and PyTorch's does not
        assert ours.is_contiguous() or not chain.values(chain.tensors)[-1].is_contiguous()


@quick
@given(data=st.data())
def test_backward(device: str, data: st.DataObject) -> None:
    chain = draw_chain(data, device, None)
    dy = draw_tensor(data, list(chain.exact()[0].shape), data.draw(DTYPES), device)
    exact, scale = chain.exact_gradients(dy)
    wanted = data.draw(st.sets(st.integers(0, len(exact) - 1), min_size=1))
    ours = nf.backward(chain.x, chain.steps, dy, [chain.tensors[i] for i in wanted])
    for gradient, index in zip(ours, wanted, strict=True):
        assert gradient.dtype == chain.tensors[index].dtype
        assert_within(gradient, exact[index], scale)


@quick
@given(data=st.data())
def test_fuse_under_autograd(device: str, data: st.DataObject) -> None:
    chain = draw_chain(data, device, torch.float32)
    dy = draw_tensor(data, list(chain.exact()[0].shape), torch.float32, device)
    exact, scale = chain.exact_gradients(dy)
    wanted = data.draw(st.sets(st.integers(0, len(exact) - 1), min_size=1))
    tensors = [chain.tensors[index].requires_grad_() for index in wanted]
    with torch.enable_grad():
        ours = torch.autograd.grad(chain.fused(), tensors, dy)
    for gradient, index in zip(ours, wanted, strict=True):
        assert_within(gradient, exact[index], scale)
