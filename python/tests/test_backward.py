"""normfuse.backward: its arguments, every geometry, and the kinks."""

import sys
from collections.abc import Callable
from typing import Any

import normfuse as nf
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import functional as NF
from normfuse.torch import fuse
from support import Model, assert_close
from test_run import Export, normal
from torch import Tensor


def exact_gradients(function: Callable[..., Tensor], dy: Any, *arrays: Any) -> tuple[Tensor, ...]:
    tensors = [torch.as_tensor(array).double().requires_grad_() for array in arrays]
    with torch.enable_grad():
        return torch.autograd.grad(function(*tensors), tensors, torch.as_tensor(dy).double())


def assert_all_close(ours: Any, exact: Any) -> None:
    for mine, other in zip(ours, exact, strict=True):
        assert_close(torch.as_tensor(mine), other)


def test_gradients_come_in_the_order_asked_and_in_their_arrays_layout() -> None:
    x, w, b, dy = normal(7, 5).T, normal(7), normal(7).astype(np.float16), normal(5, 7)
    ours = nf.backward(x, [nf.layer_norm(w, b), nf.silu()], dy, [b, x, w])
    exact = exact_gradients(lambda b, x, w: F.silu(F.layer_norm(x, (7,), w, b)), dy, b, x, w)
    assert_all_close(ours, exact)
    assert [(g.dtype, g.strides) for g in ours] == [(a.dtype, a.strides) for a in (b, x, w)]


def test_an_array_that_is_used_twice_gets_the_sum() -> None:
    x, w, dy = normal(5, 7), normal(7), normal(5, 7)
    ours = nf.backward(x, [nf.mul(w), nf.tanh(), nf.mul(x), nf.add(w)], dy, [x, w])
    assert_all_close(ours, exact_gradients(lambda x, w: (x * w).tanh() * x + w, dy, x, w))


def test_out_accumulates_and_dx_may_be_dy() -> None:
    x, w, dy, total = normal(5, 7), normal(7), normal(5, 7), np.ones(7, np.float32)
    steps = [nf.rms_norm(w, 1e-5)]
    dx, dw = exact_gradients(lambda x, w: F.rms_norm(x, (7,), w, 1e-5), dy, x, w)
    ours = nf.backward(x, steps, dy, [x, w], out=[None, total], accumulate=True)
    assert ours[1] is total
    assert_all_close(ours, (dx, dw + 1))
    assert_all_close(nf.backward(x, steps, dy, [x], out=[dy]), [dx])


def test_a_residuals_own_gradient_joins_at_the_store() -> None:
    x, r, dy, other = (normal(5, 7) for _ in range(4))
    stored = np.broadcast_to(np.float32(0), x.shape)  # neither read nor written
    steps = [nf.add(r), nf.store(stored), nf.softmax()]
    ours = nf.backward(x, steps, dy, [x, r], given=[(stored, other)])
    exact = exact_gradients(lambda x, r: (x + r).softmax(-1), dy, x, r)
    assert_all_close(ours, [gradient + torch.from_numpy(other) for gradient in exact])


def test_tiles_exchange_their_sums() -> None:
    x, dy, norm = normal(3, 40), normal(3, 40), nf.layer_norm()
    records = nf.run(x, [nf.compute_stats(norm)])
    steps, tiles = [nf.use_stats(norm, records)], [(x[:, :9], dy[:, :9]), (x[:, 9:], dy[:, 9:])]
    sums = sum(nf.backward(tile, steps, g, [records])[0] for tile, g in tiles)
    parts = [nf.backward(tile, steps, g, [tile], given=[(records, sums)])[0] for tile, g in tiles]
    assert_all_close([np.hstack(parts)], exact_gradients(lambda x: F.layer_norm(x, (40,)), dy, x))


def test_backward_of_dlpack_exports(device: str) -> None:
    x, dy, dx = torch.randn(3, 3, 50, device=device)
    export = Export(x)
    nf.backward(export, [nf.gelu()], Export(dy), [export], out=[Export(dx)])
    assert_all_close([dx], exact_gradients(F.gelu, dy, x))


def test_running_statistics_and_records_stay_as_they_are() -> None:
    x, mean, variance, records = normal(9, 4), normal(4), normal(4), normal(4, 4)
    steps = [nf.save_stats(nf.batch_norm(mean, variance, training=True), records)]
    nf.run(x, steps)
    before = np.vstack([mean, variance, records])
    nf.backward(x, steps, x, [x])
    np.testing.assert_array_equal(np.vstack([mean, variance, records]), before)


X, W, KERNEL = normal(1, 2, 6), normal(6), normal(1, 1, 1, 1)


@pytest.mark.parametrize(
    ("steps", "options", "error", "message"),
    [
        ([nf.mul(W)], {"wrt": X}, TypeError, "must be a list"),
        ([nf.mul(W)], {"wrt": [X[:]]}, nf.InvalidArgumentError, "very same object"),
        ([nf.mul(W)], {"wrt": [W]}, nf.InvalidArgumentError, "shape"),
        ([nf.mul(W)], {"wrt": [X, W]}, nf.InvalidArgumentError, "out has 1"),
        ([nf.mul(W)], {"given": (W, W)}, TypeError, "an item of given"),
        ([nf.mul(W)], {"given": [(W, W)]}, nf.InvalidArgumentError, "store's target"),
        ([nf.mul(W)], {"out": None, "accumulate": True}, nf.InvalidArgumentError, "add to"),
        ([nf.mul(W)], {"dy": W}, nf.InvalidArgumentError, "dy"),
        ([nf.tanh(), nf.store(X)], {}, nf.InvalidArgumentError, "in-place store"),
        ([nf.tanh(), nf.store(X[:])], {}, nf.InvalidArgumentError, "in-place store"),
        ([nf.conv_transpose2d(KERNEL)], {}, nf.UnsupportedError, "no backward"),
        ([nf.relu], {}, TypeError, "not a normfuse.Step"),
    ],
)
def test_a_bad_backward_raises_and_writes_nothing(
    steps: list[nf.Step], options: dict[str, Any], error: type[Exception], message: str
) -> None:
    out = np.full(X.shape, 7, np.float32)
    with pytest.raises(error, match=message):
        nf.backward(X, steps, **{"dy": X.copy(), "wrt": [X], "out": [out], **options})
    assert (out == 7).all()


def test_backward_keeps_no_references_and_explaining_it_runs_nothing() -> None:
    x, dy, dx = normal(2, 6), normal(2, 6), np.zeros((2, 6), np.float32)
    counts = [sys.getrefcount(array) for array in (x, dy, dx)]
    assert nf.explain_backward(x, [nf.layer_norm()], dy, [x], out=[dx]).startswith("1 pass")
    assert not dx.any()
    nf.backward(x, [nf.mul(x)], dy, [x], out=[dx])
    assert [sys.getrefcount(array) for array in (x, dy, dx)] == counts


def layer_norm(module: Any, x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return module.layer_norm(x, w.shape, w, b)


def batch_norm(module: Any, x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return module.batch_norm(x, None, None, w, b, True)


def group_norm(module: Any, x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return module.group_norm(x, 2, w, b)


# The norm, whether it is channels-last, a shape whose groups stay on chip and one that is split.
GEOMETRIES = {
    "rows": (layer_norm, False, (9, 70), (2, 600_001)),
    "segments": (batch_norm, False, (3, 5, 20, 21), (3, 2, 400, 501)),
    "columns": (batch_norm, True, (3, 5, 6, 7), (2, 3, 500, 601)),
    "grouped columns": (group_norm, True, (3, 6, 5, 7), (1, 6, 400, 501)),
}


@pytest.mark.parametrize("size", ["resident", "split"])
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_geometry(geometry: str, size: str, device: str) -> None:
    norm, channels_last, *shapes = GEOMETRIES[geometry]
    shape = shapes[size == "split"]
    x, dy = torch.randn(2, *shape, device=device)
    if channels_last:
        x, dy = (t.contiguous(memory_format=torch.channels_last) for t in (x, dy))
    w, b = torch.randn(2, shape[1], device=device)
    step = {
        layer_norm: nf.layer_norm(w, b),
        batch_norm: nf.batch_norm(None, None, w, b, True),
        group_norm: nf.group_norm(2, w, b),
    }[norm]
    text = nf.explain_backward(x, [step, nf.silu()], dy, [x, w, b])
    assert text.startswith("1 pass") and geometry in text
    exact = exact_gradients(lambda *tensors: F.silu(norm(F, *tensors)), dy, x, w, b)
    assert_all_close(nf.backward(x, [step, nf.silu()], dy, [x, w, b]), exact)

    model = fuse(Model(lambda _, *tensors: F.silu(norm(F, *tensors))))
    with torch.enable_grad():  # this keeps records
        tensors = [tensor.requires_grad_() for tensor in (x, w, b)]
        ours = torch.autograd.grad(model(*tensors), tensors, dy)
    assert_all_close(ours, exact)
    assert ours[0].stride() == x.stride()


PIECEWISE = (
    *("relu", "relu6", "hardtanh", "leaky_relu", "elu", "selu"),
    *("softplus", "hardsigmoid", "hardswish", "softsign"),
)
KINKS: dict[str, Callable[[Any, Tensor, Tensor], Tensor]] = {
    **{name: lambda m, x, t, name=name: getattr(m, name)(x) for name in PIECEWISE},
    "prelu": lambda m, x, t: m.prelu(x, t[0, :1]),
    "l1": lambda m, x, t: m.normalize(x, 1),
    "l2 of zeros": lambda m, x, t: m.normalize(x * 0.0, eps=0.5),
    "clamp": lambda m, x, t: x.clamp(-1, 6),
    "clamp to a point": lambda m, x, t: x.clamp(1, 1),
    "clamp the wrong way": lambda m, x, t: x.clamp(3, 1),
    "clamp above": lambda m, x, t: x.clamp(max=3),
    "clamp_min": lambda m, x, t: x.clamp_min(0),
    "clamp_max": lambda m, x, t: x.clamp_max(3),
    "minimum": lambda m, x, t: torch.minimum(x, t),
    "maximum": lambda m, x, t: torch.maximum(x, t),
    "amax": lambda m, x, t: x.amax(1),
    "amin": lambda m, x, t: x.amin(),
    "hardswish by hand": lambda m, x, t: x * F.hardsigmoid(x),
}


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize("name", KINKS)
def test_kinks_take_pytorchs_subgradient(name: str, device: str, backward_calls: list[Any]) -> None:
    x = torch.tensor([-3.0, -1, 0, 1, 3, 6, 20], device=device).repeat(2, 3).requires_grad_()
    t = x.detach().flip(1).add(2).requires_grad_()
    functions = [
        fuse(Model(lambda _, x, t: KINKS[name](F, x, t)), strict=True),
        lambda x, t: KINKS[name](NF, x, t),
        lambda x, t: KINKS[name](F, x.double(), t.double()),
    ]
    dy = torch.rand_like(functions[0](x, t)) + 1
    *ours, exact = (
        torch.autograd.grad(f(x, t), (x, t), dy, materialize_grads=True) for f in functions
    )
    for gradients in ours:
        assert_all_close(gradients, exact)
    assert backward_calls
