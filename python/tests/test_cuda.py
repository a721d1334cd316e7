"""CUDA tensors use PyTorch's stream and allocator."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import models
import normfuse as nf
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from normfuse.torch import SyncBatchNorm, fuse
from support import assert_close, assert_same_tensors, chains, fused_copy, module_with, randomized
from torch import nn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA device")

# Two passes, so it needs scratch.
STEPS = [nf.softmax(0), nf.mul(100), nf.softmax(1)]


def exact(x: torch.Tensor) -> torch.Tensor:
    return (x.double().softmax(0) * 100).softmax(1)


def test_work_is_queued_on_the_current_stream_without_waiting() -> None:
    x, source = torch.zeros(500, 600, device="cuda"), torch.randn(500, 600, device="cuda")
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        nf.run(x, STEPS)  # loads the kernels
        torch.cuda.synchronize()
        torch.cuda._sleep(500_000_000)
        x.copy_(source)
        y = nf.run(x, STEPS)
        assert not stream.query()
    stream.synchronize()
    assert_close(y, exact(source))


def test_scratch_comes_from_pytorch_and_goes_back() -> None:
    x = torch.randn(500, 600, device="cuda")
    before = torch.cuda.memory_stats()
    nf.run(x, STEPS, out=x)
    after = torch.cuda.memory_stats()
    assert after["allocation.all.allocated"] == before["allocation.all.allocated"] + 1
    assert after["allocation.all.current"] == before["allocation.all.current"]


@pytest.mark.parametrize("name", models.MODELS)
def test_a_graph_captures_a_fused_model(name: str) -> None:
    model, x = models.build(name, "cuda", full_size=False)
    reference, fused = copy.deepcopy(model).double(), fuse(model, strict=True)
    fused(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fused(x)
    x.normal_()
    graph.replay()
    assert_close(y, reference(x.double()))


def test_a_mixture_of_devices_is_refused() -> None:
    host, device = torch.ones(4), torch.ones(4, device="cuda")
    for x, other in ((host, device), (device, host)):
        with pytest.raises(nf.InvalidArgumentError, match=r"(?i)host"):
            nf.run(x, [nf.add(other)])


@contextlib.contextmanager
def no_synchronizing() -> Iterator[None]:
    """PyTorch reports its own waits. After one of ours, the device would have caught up."""
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    slept = torch.cuda.Event()
    slept.record()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not slept.query()


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize("name", ["w1", "w2", "w4"])
def test_a_graph_captures_a_training_step(name: str) -> None:
    model, x = models.build(name, "cuda", full_size=False)
    reference, fused = copy.deepcopy(model).double(), fuse(model, strict=True)
    dy = torch.randn_like(x)

    def step(module: nn.Module, x: torch.Tensor, dy: torch.Tensor) -> None:
        module.zero_grad()
        module(x).backward(dy)
        with torch.no_grad():
            for parameter in module.parameters():
                parameter.sub_(parameter.grad, alpha=1e-3)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(fused, x, dy)  # loads the kernels
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        step(fused, x, dy)

    reference.load_state_dict(model.state_dict())
    for _ in range(2):
        x.normal_()
        graph.replay()
        step(reference, x.double(), dy.double())
    for ours, exact in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad, exact.grad, 1e-4)
    for key, value in reference.state_dict().items():
        assert_close(model.state_dict()[key], value)


@pytest.fixture
def nccl(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    if not dist.is_available() or not dist.is_nccl_available():
        pytest.skip("PyTorch has no NCCL")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    yield
    dist.destroy_process_group()


def test_a_call_that_recurs_follows_its_tensors() -> None:
    """From the third call on, a chain's launches are those of the second, at other addresses."""

    def forward(m: Any, x: torch.Tensor, r: torch.Tensor) -> torch.Tensor:
        return F.silu(m.norm(x * r)) + r

    model = randomized(module_with(forward, norm=nn.BatchNorm1d(24))).cuda()
    fused, memory = fused_copy(model), torch.randn(1 << 20, device="cuda")
    starts = [(0, 1 << 19)] * 3 + [(64, 1 << 18), (3, 1 << 19), (0, 0), (0, 8), (1 << 19, 0)] * 2
    for pair in starts * 2:
        results = []
        for module in (fused, model):
            x, r = (memory[at : at + 96000].view(4000, 24).detach().requires_grad_() for at in pair)
            with torch.enable_grad():
                y = module(x, r)
                gradients = torch.autograd.grad(y, [x, r, *module.parameters()], y.detach().cos())
            results.append([y, *gradients, module.norm.running_var])
        assert_same_tensors(*results, 1e-3)
        memory.normal_()
    assert chains(fused) == ["mul batch_norm silu add"]


def test_a_blocks_batch_norms_count_their_batches() -> None:
    norms = {name: nn.BatchNorm1d(6) for name in "abc"}
    model = fuse(module_with(lambda m, x: m.c(m.b(m.a(x).relu()).relu()), **norms).cuda())
    for _ in range(3):
        model(torch.randn(4, 6, device="cuda"))
    assert [int(norm.num_batches_tracked) for norm in norms.values()] == [3, 3, 3]


@pytest.mark.usefixtures("training", "nccl")
@pytest.mark.parametrize("momentum", [0.1, None])
def test_one_nccl_rank_never_waits_for_the_device(momentum: float | None) -> None:
    after = (nn.GroupNorm(2, 8), nn.GELU())
    norm = SyncBatchNorm(8, momentum=momentum, activation=nn.SiLU())
    exact = nn.Sequential(nn.BatchNorm2d(8, momentum=momentum), nn.SiLU(), *copy.deepcopy(after))
    fused, exact = fuse(nn.Sequential(norm, *after).cuda()), exact.cuda().double()
    x, dy = torch.randn(2, 4, 8, 9, 7, device="cuda")

    def step(module: nn.Module, x: torch.Tensor, dy: torch.Tensor) -> list[torch.Tensor]:
        y = module(x := x.detach().requires_grad_())
        return [y, *torch.autograd.grad(y, [x, *module.parameters()], dy), *module.buffers()]

    step(fused, x, dy)  # connects NCCL and loads the kernels
    with no_synchronizing():
        ours = step(fused, x, dy)
    step(exact, x.double(), dy.double())
    for mine, other in zip(ours, step(exact, x.double(), dy.double()), strict=True):
        assert_close(mine, other, 1e-4)


@pytest.mark.parametrize("before", ["a kernel", "a copy", "a memset", "a join"])
def test_small_call_in_a_graph_waits_for_what_came_before(before: str) -> None:
    source = torch.randn(4, 1 << 22, device="cuda")
    x, y = torch.empty_like(source), torch.empty(4096, device="cuda")
    last, steps = x[-1, -4096:], [nf.add(1), nf.rms_norm(), nf.tanh()]
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        if before == "a kernel":
            torch.mul(source, 1, out=x)
        elif before == "a copy":
            x.copy_(source)
        elif before == "a memset":
            x.zero_()
        else:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.mul(source, 1, out=x)
            y.fill_(0)
            torch.cuda.current_stream().wait_stream(side)
        nf.run(last, steps, out=y)
        nf.run(y, steps, out=y)
    x.fill_(torch.nan)
    graph.replay()
    assert not y.isnan().any()
    assert torch.equal(y, nf.run(nf.run(last, steps), steps))


@pytest.mark.parametrize(
    ("m", "n", "k"), [(66001, 1000, 2048), (1000, 131001, 1024), (30001, 30003, 8300)]
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_huge_f32_linear_splits_in_flight_or_a_panel_at_a_time(
    m: int, n: int, k: int, is_transposed: bool
) -> None:
    gpu = torch.cuda.get_device_properties(0)
    if (gpu.major, gpu.multi_processor_count) != (9, 132):
        pytest.skip("these shapes are cut on sm_90 with 132 multiprocessors")
    x, weight, bias = (torch.randn(*shape, device="cuda") for shape in ((m, k), (n, k), (n,)))
    x, weight = (t.T.contiguous().T if is_transposed else t for t in (x, weight))
    x[-3, 5] = weight[-2, 7] = torch.inf  # their sums are repaired
    scale, y = torch.rand(m, 1, device="cuda") + 1, torch.empty(m, n, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    nf.run(x, [nf.linear(weight, bias), nf.mul(scale)], out=y)
    allowed = 0.6 * (x.nbytes + weight.nbytes) if is_transposed else 0.01 * y.nbytes
    assert torch.cuda.max_memory_allocated() - before < allowed
    for rows in (slice(0, None, 97), slice(-10, None)):
        wanted = F.linear(x[rows].double(), weight.double(), bias.double()) * scale[rows]
        torch.testing.assert_close(y[rows].double(), wanted, rtol=1e-5, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
def test_a_tensor_without_axes_on_the_cpu_is_a_number(dtype: torch.dtype) -> None:
    model = module_with(lambda m, x, scale: (x / scale).softmax(-1))
    fused, x = fused_copy(model), torch.randn(4, 6, device="cuda", dtype=torch.bfloat16)
    scale = torch.tensor(0, dtype=dtype)
    for _ in range(3):
        scale += 2
        assert_same_tensors(fused(x, scale), model(x, scale))
        assert chains(fused) == ["div softmax"]
