"""CUDA tensors use PyTorch's stream and allocator."""

import copy

import models
import normfuse as nf
import pytest
import torch
from normfuse.torch import fuse
from support import assert_close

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
