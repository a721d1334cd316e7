"""The integer, boolean and 8-bit dtypes, and quantization."""

import pickle
from typing import Any

import normfuse as nf
import numpy as np
import pytest
import torch
from normfuse.torch import functional as NF
from normfuse.torch import report
from support import Model, chains, fused_copy
from torch import Tensor

ml_dtypes = pytest.importorskip("ml_dtypes")

LIMITS = {"int8": 127, "float8_e4m3fn": 448, "float8_e5m2": 57344}


class Export:
    """An array that has only DLPack."""

    def __init__(self, array: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("name", ["int32", "int64", "bool", *LIMITS])
@pytest.mark.parametrize("kind", ["numpy", "torch", "dlpack"])
def test_each_dtype_is_read_and_written(name: str, kind: str) -> None:
    if kind == "dlpack" and name.startswith("float8") and torch.__version__ < "2.9":
        pytest.skip("this PyTorch exports no 8-bit floats by DLPack")
    values = [0, 1, 1, 0, 1] if name == "bool" else [0, 1, -3, 96, -2]
    if kind == "numpy":
        x, y = np.array(values).astype(name), np.zeros(5, name)
    else:
        x, y = (torch.tensor(v).to(getattr(torch, name)) for v in (values, [0] * 5))
    wrap = Export if kind == "dlpack" else lambda array: array
    wide = np.empty(5, np.float32)
    nf.run(wrap(x), [nf.mul(0.5)], out=wide)
    assert (2 * wide).tolist() == values
    nf.run(wide, [nf.mul(2.0)], out=wrap(y))
    assert y.tolist() == values


def test_a_result_has_a_dtype_that_holds_it() -> None:
    x = np.array([[1, 5, 2]], np.int32)
    assert nf.run(x, [nf.softmax()]).dtype == np.float32
    assert nf.run(x, [nf.argmax(1)]).dtype == np.int64
    assert nf.run(x, [nf.argmin(1)], dtype="int32").dtype == np.int32
    assert nf.run(x, [nf.quantize("float8_e5m2", np.ones(1, "f"))]).dtype == ml_dtypes.float8_e5m2


@pytest.mark.parametrize("name", LIMITS)
@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_converts_as_in_ml_dtypes(
    name: str, source: torch.dtype, device: str
) -> None:
    x = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(source)
    q, _ = NF.quantize(x.to(device), getattr(torch, name), torch.ones(1, device=device))
    q, is_nan = q.cpu(), x.isnan()
    clamped = x[~is_nan].float().numpy().clip(-LIMITS[name], LIMITS[name])
    expected = (np.rint(clamped) if name == "int8" else clamped).astype(name)
    assert np.array_equal(q.view(torch.uint8)[~is_nan].numpy(), expected.view(np.uint8))
    assert (q[is_nan] == -128).all() if name == "int8" else q.float()[is_nan].isnan().all()


def assert_quantized(q: Tensor, scales: Tensor, exact: Tensor, name: str) -> None:
    groups = exact.double().unflatten(-1, (scales.shape[-1], -1))
    wanted = (groups.abs().amax(-1) / LIMITS[name]).clamp_min(1e-12)
    torch.testing.assert_close(scales.double(), wanted, rtol=1e-5, atol=0)
    scaled = (groups / wanted[..., None]).flatten(-2)
    half_step = {"int8": 0.5, "float8_e4m3fn": scaled.abs() / 16 + 2**-10}.get(
        name, scaled.abs() / 8 + 2**-17
    )
    assert q.dtype == getattr(torch, name)
    assert ((q.float() - scaled).abs() <= half_step * 1.001).all()


@pytest.mark.parametrize("name", LIMITS)
@pytest.mark.parametrize("group_size", [None, 16, 64])
def test_rows_and_groups_get_their_own_scales(
    name: str, group_size: int | None, device: str
) -> None:
    x = torch.randn(3, 64, 5, device=device).mT
    x[0, 0] = 0
    q, scales = NF.quantize(x, getattr(torch, name), group_size=group_size)
    assert q.is_contiguous() and scales.shape == (3, 5, 64 // (group_size or 64))
    assert_quantized(q, scales, x, name)


def test_a_norm_and_a_gate_quantize_in_their_own_pass(device: str) -> None:
    x, residual = torch.randn(2, 8, 256, device=device)
    total, scales = torch.empty_like(x), x.new_empty(8, 1)
    quantize = nf.quantize_dynamic(torch.float8_e4m3fn, scales)
    for steps, exact in (
        ([nf.add(residual), nf.store(total), nf.rms_norm()], torch.rms_norm(x + residual, [256])),
        ([nf.swiglu()], torch.nn.functional.silu(x[:, :128]) * x[:, 128:]),
    ):
        assert_quantized(nf.run(x, [*steps, quantize]), scales, exact, "float8_e4m3fn")
        assert "pass 2" not in nf.explain(x, [*steps, quantize])


def test_the_results_feed_a_scaled_product(device: str) -> None:
    if device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("the device has no fp8 product with a scale for each row")
    x, w = torch.randn(32, 128, device=device), torch.randn(48, 128, device=device)
    given = None if device == "cuda" else torch.tensor(0.02)  # all that the CPU's product takes
    (a, a_scale), (b, b_scale) = (NF.quantize(t, torch.float8_e4m3fn, given) for t in (x, w))
    y = torch._scaled_mm(a, b.t(), a_scale, b_scale.t(), out_dtype=torch.bfloat16)
    assert (y - x @ w.T).norm() < 0.06 * (x @ w.T).norm()
    assert NF.quantize(x, torch.float8_e4m3fn, group_size=32)[1].stride() == (1, 32)


@pytest.mark.usefixtures("training")
def test_quantize_refuses_to_drop_a_gradient() -> None:
    with pytest.raises(nf.UnsupportedError, match="no backward"):
        NF.quantize(torch.ones(2, 4, requires_grad=True), torch.int8)


@pytest.mark.parametrize(
    ("name", "cast"),
    [
        ("float8_e4m3fn", lambda v: v.clamp(-448, 448).to(torch.float8_e4m3fn)),
        ("int8", lambda v: v.round().clamp(-128, 127).to(torch.int8)),
        ("int8", lambda v: torch.round(torch.clamp(v, -127, 127)).to(torch.int8)),
    ],
)
def test_fuse_takes_a_quantization_by_groups(name: str, cast: Any, device: str) -> None:
    def forward(m: Any, x: Tensor, r: Tensor) -> Any:
        groups = (x.sigmoid() * r).view(4, -1, 16)
        scales = (groups.abs().amax(-1, keepdim=True) / LIMITS[name]).clamp(min=1e-12)
        return cast(groups / scales).view(4, -1), scales.squeeze(-1)

    x, r = torch.randn(2, 4, 64, device=device)
    fused = fused_copy(Model(forward), strict=True)
    assert_quantized(*fused(x, r), x.sigmoid() * r, name)
    assert chains(fused) == ["sigmoid mul abs amax div clamp div clamp to"]


@pytest.mark.parametrize("group_size", [None, 128])
def test_quantized_values_feed_scaled_mm(group_size: int | None, device: str) -> None:
    if device != "cuda" or torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("products with these scales need a Hopper GPU")
    if group_size and (
        torch.__version__ < "2.9" or tuple(map(int, torch.version.cuda.split("."))) < (12, 9)
    ):
        pytest.skip("scales for groups need PyTorch 2.9 and CUDA 12.9")
    a, b = (torch.randn(rows, 512, device=device) for rows in (256, 384))
    # Scales that differ widely, so that one in the wrong place shows.
    a, b = (t * torch.rand(len(t), 4, device=device).repeat_interleave(128, 1) for t in (a, b))
    (q, s), (p, u) = (NF.quantize(t, torch.float8_e4m3fn, group_size=group_size) for t in (a, b))
    product, exact = torch._scaled_mm(q, p.T, s, u.T, out_dtype=torch.bfloat16), a @ b.T
    assert (product - exact).norm() < 0.05 * exact.norm()


def test_a_cast_that_truncates_or_may_overflow_stays_with_pytorch() -> None:
    model = Model(
        lambda m, x: ((x * 9).clamp(-9, 9).to(torch.int8), (x * 99).to(torch.float8_e5m2))
    )
    fused, x = fused_copy(model), torch.randn(64)
    assert all(a.float().equal(b.float()) for a, b in zip(fused(x), model(x), strict=True))
    assert [entry.operations for entry in report(fused).left].count(("to",)) == 2


def test_steps_survive_pickling() -> None:
    x, tables = (
        np.random.default_rng(0).standard_normal((2, 4, 8), np.float32),
        np.ones((2, 2), "f"),
    )
    steps = [
        nf.rope(*tables, interleaved=True),
        nf.dropout(0.5, np.array([7])),
        nf.causal_mask(4, 3, 0.0),
        nf.where(x > 0, 1.0),
        nf.avg_pool1d(2),
        nf.cross_entropy(np.zeros((2, 4), np.int32), reduction="none"),
    ]
    assert np.array_equal(nf.run(x, pickle.loads(pickle.dumps(steps))), nf.run(x, steps))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nf.max_pool2d((2, 2, 2)), "max_pool: kernel_size"),
        (lambda: nf.avg_pool1d(2, padding=2), "avg_pool.*padding"),
        (lambda: nf.causal_mask(window=0), "causal_mask: window"),
        (lambda: nf.dropout(1.5, np.array([0])), "dropout.*p is 1.5"),
        (lambda: nf.masked_fill(np.ones(4, "f"), 0), "masked_fill.*BOOL"),
        (lambda: nf.cross_entropy(np.array([0, 1]), reduction="max"), "cross_entropy: reduction"),
        (lambda: nf.quantize_dynamic("int8", np.ones((2, 1), "f"), 3), "quantize_dynamic.*group"),
    ],
)
def test_a_bad_parameter_names_its_step(make: Any, message: str) -> None:
    with pytest.raises(nf.InvalidArgumentError, match=message):
        nf.run(np.ones((2, 4), "f"), [make()])
