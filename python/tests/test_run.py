"""normfuse.run on NumPy arrays and DLPack exports."""

import mmap
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest.mock import Mock

import normfuse as nf
import numpy as np
import pytest
import torch

random = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return random.standard_normal(shape, dtype=np.float32)


def rms(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.mean(x.astype(np.float64) ** 2, -1, keepdims=True) + 1e-5)


def assert_close(ours: np.ndarray, exact: np.ndarray) -> None:
    np.testing.assert_allclose(ours, exact, rtol=2e-5, atol=2e-6)


class Export:
    def __init__(self, array: Any) -> None:
        self.__dlpack_device__ = array.__dlpack_device__
        self.array = array

    def __dlpack__(self, **options: Any) -> object:
        return self.array.__dlpack__(**options)


class LegacyExport(Export):
    def __dlpack__(self, stream: int | None = None) -> object:
        return self.array.__dlpack__(stream=stream)


class Bufferless(mmap.mmap):
    """Its buffer slot refuses, as that of CuPy's and JAX's arrays does for device memory."""

    dtype = np.dtype(np.float32)

    def __new__(cls, *_: Any) -> "Bufferless":
        self = super().__new__(cls, -1, 1)
        self.close()
        return self


class BufferlessExport(Bufferless, Export):
    pass


def python(code: str, **environment: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-c", "import numpy as np, normfuse as nf, sys\n" + code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_the_residual_stream_is_updated_in_place() -> None:
    x, residual, weight = normal(5, 300), normal(5, 300), normal(300)
    total = x + residual
    y = nf.run(x, [nf.add(residual), nf.store(residual), nf.rms_norm(weight, 1e-5)])
    assert_close(y, rms(total) * weight)
    np.testing.assert_array_equal(residual, total)


def test_views_are_read_and_written_where_they_lie() -> None:
    memory = normal(6, 20)
    before = memory.copy()
    out = memory[:, 1::2]
    assert nf.run(memory[:, ::2], [nf.relu()], out=out) is out
    np.testing.assert_array_equal(memory[:, ::2], before[:, ::2])
    np.testing.assert_array_equal(out, np.maximum(before[:, ::2], 0))
    assert_close(nf.run(before[::-1, ::-3], [nf.rms_norm(eps=1e-5)]), rms(before[::-1, ::-3]))


def test_the_result_keeps_the_order_of_axes_and_takes_a_dtype() -> None:
    x = normal(2, 5, 7, 4).transpose(0, 3, 1, 2)
    assert nf.run(x, [nf.group_norm(2)]).strides == x.strides
    assert nf.run(x, [nf.glu(1)]).transpose(0, 2, 3, 1).flags.c_contiguous
    np.testing.assert_array_equal(
        nf.run(x, [], dtype=np.float16), x.astype(np.float16), strict=True
    )
    assert nf.run(x, [], dtype="f2").dtype == np.float16
    assert nf.run(np.broadcast_to(normal(6), (4, 6)), [nf.neg()]).flags.c_contiguous
    assert nf.run(x, [nf.sum()]).shape == ()
    assert nf.run(x[:0], [nf.layer_norm()]).shape == (0, 4, 5, 7)


def test_bfloat16_of_ml_dtypes() -> None:
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    x = normal(9).astype(bfloat16)
    np.testing.assert_array_equal(nf.run(x, [nf.neg()]), -x, strict=True)


@pytest.mark.parametrize("export", [Export, LegacyExport])
def test_dlpack_shares_memory_and_is_released(export: type[Export]) -> None:
    x, out = normal(4, 6).T, np.zeros((6, 4), np.float32)
    nf.run(export(x), [nf.mul(export(x))], out=export(out))
    np.testing.assert_array_equal(out, x * x)
    np.testing.assert_array_equal(nf.run(export(x), [nf.neg()]), -x)
    alive = weakref.ref(x)
    del x
    assert alive() is None


def test_another_librarys_array_on_the_device(device: str) -> None:
    x = torch.randn(3, 50, device=device)
    out = torch.empty_like(x)
    nf.run(Export(x), [nf.softmax()], out=Export(out))
    torch.testing.assert_close(out, x.softmax(-1))


def test_records_of_tiles_merge() -> None:
    x, norm = normal(3, 40), nf.rms_norm(eps=1e-5)
    parts = np.stack([nf.run(tile, [nf.compute_stats(norm)]) for tile in (x[:, :9], x[:, 9:])])
    whole = nf.run(parts, [nf.merge_stats()])
    assert_close(nf.run(x[:, :9], [nf.use_stats(norm, whole)]), rms(x)[:, :9])


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_new_records_are_contiguous_float32_whatever_x_is(convert: Any) -> None:
    x = normal(4, 4).astype(np.float16).T
    records = np.asarray(nf.run(convert(x), [nf.compute_stats(nf.layer_norm())]))
    assert_close(records[:, 1], x.mean(1, dtype=np.float64))


def test_gates_and_modulation() -> None:
    x, scale, shift = normal(3, 8), normal(4), normal(4)
    gated = np.maximum(x[:, :4], 0) * x[:, 4:]
    assert_close(nf.run(x, [nf.reglu(), nf.modulate(scale, shift)]), gated * (1 + scale) + shift)
    assert_close(nf.run(x, [nf.reglu(), nf.mul_offset(2, scale)]), gated * (2 + scale))


READ_ONLY = np.broadcast_to(np.float32(1), (2, 6))


@pytest.mark.parametrize(
    ("x", "steps", "error", "message"),
    [
        (normal(2, 6), [nf.group_norm(4)], nf.InvalidArgumentError, "group"),
        (normal(2, 6), [nf.group_norm(2**32 + 2)], nf.InvalidArgumentError, "group"),
        (normal(2, 6), [nf.softmax(2)], nf.InvalidArgumentError, "axis"),
        (normal(2, 6), [nf.softmax(2**32)], nf.InvalidArgumentError, "axis"),
        (normal(2, 6), [nf.add(normal(5))], nf.InvalidArgumentError, "broadcast"),
        (normal(2, 6), [nf.store(READ_ONLY)], nf.InvalidArgumentError, "read-only"),
        (normal(2, 6), [nf.store(Export(READ_ONLY))], nf.InvalidArgumentError, "read-only"),
        (normal(2, 6), [nf.relu()] * 65, nf.UnsupportedError, "65 steps"),
        (normal(2, 6), [nf.relu], TypeError, "not a normfuse.Step"),
        (normal(2, 6), [nf.elu("a")], TypeError, "real number"),
        (normal(2, 6), nf.relu(), TypeError, "list of steps"),
        (normal(2, 6), {nf.relu(), nf.neg()}, TypeError, "list of steps"),
        (normal(2, 6), [nf.neg(), nf.layer_norm((6,))], TypeError, r"step 1 \(layer_norm\).*tuple"),
        (normal(2, 6), [nf.mul(np.ones(6))], nf.UnsupportedError, r"step 0 \(mul\).*float64"),
        (normal(2, 6), [nf.mul(np.ma.masked_less(normal(6), 0))], nf.UnsupportedError, "mask"),
        (np.ma.masked_less(normal(2, 6), 0), [], nf.UnsupportedError, "mask"),
        (np.zeros((2, 6)), [], nf.UnsupportedError, "x: .*float64"),
        (np.zeros((2, 6), ">f4"), [], nf.UnsupportedError, "dtype"),
        (Export(np.zeros((2, 6), np.int16)), [], nf.UnsupportedError, "dtype"),
        (normal(*[1] * 9), [], nf.UnsupportedError, "9 axes"),
        ([[1.0] * 6] * 2, [], TypeError, "x: this list is no array"),
        (normal(2, 6), [nf.layer_norm(None, 1e-5)], TypeError, "array 2 of 2: this float"),
    ],
)
def test_a_bad_call_raises_and_writes_nothing(
    x: Any, steps: list[nf.Step], error: type[Exception], message: str
) -> None:
    out = np.full((2, 6), 7, np.float32)
    with pytest.raises(error, match=message):
        nf.run(x, steps, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: nf.sum(()), nf.InvalidArgumentError),
        (lambda: nf.sum(True), nf.InvalidArgumentError),
        (lambda: nf.clamp(), nf.InvalidArgumentError),
        (lambda: nf.hardtanh(2, 1), nf.InvalidArgumentError),
        (lambda: nf.gate(nf.silu), TypeError),
        (lambda: nf.batch_norm(normal(2), normal(2), None, None, 1e-3), TypeError),
    ],
)
def test_a_step_that_can_only_be_a_mistake_is_refused(make: Any, error: type[Exception]) -> None:
    with pytest.raises(error):
        make()


def test_a_partial_overlap_is_refused() -> None:
    memory = normal(10)
    with pytest.raises(nf.InvalidArgumentError, match="overlap"):
        nf.run(memory[:-1], [nf.relu()], out=memory[1:])


def test_calls_keep_no_references() -> None:
    x, weight = normal(2, 6), normal(6)
    counts = sys.getrefcount(x), sys.getrefcount(weight)
    nf.run(x, [nf.mul(weight)])
    nf.explain(x, [nf.mul(weight)])
    with pytest.raises(nf.Error):
        nf.run(x, [nf.mul(weight), nf.softmax(5)])
    assert (sys.getrefcount(x), sys.getrefcount(weight)) == counts


def test_explain_counts_passes_and_runs_nothing() -> None:
    x = normal(4, 64)
    before = x.copy()
    assert nf.explain(x, [nf.layer_norm(), nf.silu()], out=x).startswith("1 pass")
    assert nf.explain(x, [nf.rms_norm(), nf.softmax(0)]).startswith("2 passes")
    np.testing.assert_array_equal(x, before)


def test_threads_get_their_own_results() -> None:
    inputs = [normal(40, 500 + i) for i in range(16)]
    steps = [nf.layer_norm(), nf.softmax(0)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: nf.run(x, steps), inputs * 4))
    for x, result in zip(inputs * 4, results, strict=True):
        np.testing.assert_array_equal(result, nf.run(x, steps))


def test_the_gil_is_released() -> None:
    """With switching all but off, the other thread can only run inside a call."""
    x, steps, go, ran = normal(512, 1024), [nf.mish()] * 8, threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    nf.run(x, steps, out=x)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        for _ in range(1000):
            if not ran:
                nf.run(x, steps, out=x)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_host_arrays_stay_on_the_cpu_and_pytorch_is_not_imported() -> None:
    code = "nf.run(np.ones(3, 'f'), []); print(nf.backends().host.backend, 'torch' in sys.modules)"
    assert python(code, NORMFUSE_BACKEND=" Auto ").stdout == "cpu False\n"


def test_a_named_back_end_that_is_missing_is_an_error() -> None:
    result = python("nf.run(np.ones(3, 'f'), [])", NORMFUSE_BACKEND="cuda:63")
    assert "Error: " in result.stderr
    assert "cuda" in result.stderr.splitlines()[-1].lower()


def test_the_report_accounts_for_every_back_end() -> None:
    report = nf.backends()
    assert report.host in report.devices
    assert {d.backend for d in report.devices} | {*report.unavailable} == {"cpu", "cuda", "opencl"}
    assert report.host.backend == os.environ.get("NORMFUSE_BACKEND", "cpu")


def test_an_array_whose_buffer_refuses_is_taken_by_dlpack() -> None:
    x, weight, out = normal(3, 40), normal(40), normal(3, 40)
    steps = [nf.rms_norm(BufferlessExport(weight), 1e-5)]
    assert_close(nf.run(BufferlessExport(x), steps), rms(x) * weight)
    nf.run(x, steps, out=BufferlessExport(out))
    assert_close(out, rms(x) * weight)


def test_a_refused_array_is_refused_for_its_true_cause(monkeypatch: pytest.MonkeyPatch) -> None:
    class Unexportable(BufferlessExport):
        def __dlpack__(self, **options: Any) -> object:
            raise BufferError("the array is sharded")

    with pytest.raises(ValueError, match="closed"):
        nf.run(Bufferless(), [])
    with pytest.raises(BufferError, match="sharded"):
        nf.run(Unexportable(normal(3)), [])
    with pytest.raises(nf.UnsupportedError, match="dtype of 64 bits"):
        nf.run(BufferlessExport(np.zeros(3)), [])
    with pytest.raises(nf.UnsupportedError, match="dtype datetime64"):
        nf.run(np.zeros(3, "datetime64[s]"), [])
    with pytest.raises(nf.UnsupportedError, match="format 'd'"):
        nf.run(memoryview(np.zeros(3)), [])
    monkeypatch.setattr(np, "from_dlpack", Mock(side_effect=BufferError))  # as before NumPy 2.6
    with pytest.raises(nf.UnsupportedError, match="pass out="):
        nf.run(Export(torch.zeros(3, dtype=torch.bfloat16)), [])
