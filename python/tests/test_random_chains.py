"""Random chains, shapes, strides and dtypes against PyTorch in float64."""

from collections.abc import Callable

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

Operation = Callable[[Tensor], Tensor]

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
) -> tuple[nf.Step, Operation]:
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
        return getattr(nf, name)(other), lambda v: getattr(torch, name)(v, other)
    if kind == "norm":
        name, sizes = data.draw(st.sampled_from(["layer_norm", "rms_norm"])), shape[axis:]
        w = operand(sizes)
        step = getattr(nf, name)(w, eps=EPS, dim=range(-len(sizes), 0))
        return step, lambda v: getattr(F, name)(v, sizes, w.to(v.dtype), eps=EPS)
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
    return nf.linear(weight), lambda v: F.linear(v, weight.to(v.dtype))


def draw_chain(
    data: st.DataObject, device: str, dtype: torch.dtype | None
) -> tuple[Tensor, list[nf.Step], Operation, Tensor, float]:
    """x, the steps, the same in PyTorch, the exact result, and the largest value on the way."""
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 6, 17]), min_size=1, max_size=4))
    x = draw_tensor(data, shape, dtype or data.draw(DTYPES), device)
    steps, operations, exact, largest = [], [], x.double(), 1.0
    for _ in range(data.draw(st.integers(1, 5))):
        step, operation = draw_step(data, list(exact.shape), device, dtype)
        steps.append(step)
        operations.append(operation)
        exact = operation(exact)
        largest = max(largest, float(exact.abs().max()))

    def in_pytorch(v: Tensor) -> Tensor:
        for operation in operations:
            v = operation(v)
        return v

    return x, steps, in_pytorch, exact, largest


def assert_within(ours: Tensor, exact: Tensor, largest: float) -> None:
    tolerances = {"rtol": TOLERANCE[ours.dtype], "atol": TOLERANCE[torch.float32] * largest}
    torch.testing.assert_close(ours.double(), exact, **tolerances)


@quick
@given(data=st.data())
def test_run(device: str, data: st.DataObject) -> None:
    x, steps, _, exact, largest = draw_chain(data, device, None)
    assert_within(nf.run(x, steps), exact, largest)


@quick
@given(data=st.data())
def test_fuse(device: str, data: st.DataObject) -> None:
    x, _, in_pytorch, exact, largest = draw_chain(data, device, torch.float32)
    ours = fuse(Model(lambda _, v: in_pytorch(v)), strict=True)(x)
    assert_within(ours, exact, largest)
    if device == "cpu":  # on CUDA, GroupNorm keeps channels-last and PyTorch's does not
        assert ours.is_contiguous() or not in_pytorch(x).is_contiguous()
