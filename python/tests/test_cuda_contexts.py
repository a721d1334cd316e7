"""CUDA tensors under green contexts, and in graphs that allocate their own memory."""

import os
import subprocess
import sys
from typing import Any

import normfuse as nf
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA device")

# One block, a cluster, and the whole GPU for each row.
SHAPES = [(64, 768), (8, 65536), (3, 2_200_000)]


def norm_and_gradient(x: Tensor, w: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    steps = [nf.layer_norm(w, w)]
    return nf.run(x, steps), nf.backward(x, steps, dy, [x])[0]


def assert_right(ours: tuple[Tensor, Tensor], x: Tensor, w: Tensor, dy: Tensor) -> None:
    with torch.enable_grad():
        x = x.double().requires_grad_()
        y = F.layer_norm(x, w.shape, w.double(), w.double())
        (dx,) = torch.autograd.grad(y, x, dy.double())
    for mine, exact in zip(ours, (y.detach(), dx), strict=True):
        torch.testing.assert_close(mine.double(), exact, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def green() -> Any:
    contexts = pytest.importorskip("torch.cuda.green_contexts")
    torch.zeros(1, device="cuda")  # a green context needs the primary one
    try:
        return contexts.GreenContext.create(num_sms=16, device_id=0)
    except RuntimeError as error:
        pytest.skip(f"there are no green contexts: {error}")


def run_behind_a_slow_write(source: Tensor, w: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    x = torch.zeros_like(source)
    norm_and_gradient(x, w, dy)  # loading a kernel would wait for the device
    torch.cuda._sleep(200_000_000)
    x.copy_(source)
    ours = norm_and_gradient(x, w, dy)
    copies = ours[0].clone(), ours[1].clone()
    torch.cuda.current_stream().synchronize()
    return copies


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_current", [True, False], ids=["current", "its_stream"])
def test_work_keeps_its_order_in_a_green_context(
    green: Any, is_current: bool, shape: tuple[int, int]
) -> None:
    x, dy = torch.randn(2, *shape, device="cuda")
    w = torch.randn(shape[1], device="cuda")
    torch.cuda.synchronize()
    if is_current:
        green.set_context()
        try:
            ours = run_behind_a_slow_write(x, w, dy)
        finally:
            green.pop_context()
    else:
        if not hasattr(green, "Stream"):
            pytest.skip("this PyTorch gives a green context no stream")
        with torch.cuda.stream(green.Stream()):
            ours = run_behind_a_slow_write(x, w, dy)
    assert_right(ours, x, w, dy)


def replay_a_graph_that_allocates(shape: tuple[int, int]) -> None:
    source, dy = torch.randn(2, *shape, device="cuda")
    w, matrix = torch.randn(shape[1], device="cuda"), torch.randn(512, 512, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ours = norm_and_gradient(source + 1, w * 2, dy * 3)
        product = nf.run(matrix + 1, [nf.linear(matrix / 512)])
    for _ in range(2):
        source.normal_()
        graph.replay()
        assert_right(ours, source + 1, w * 2, dy * 3)
        exact = F.linear((matrix + 1).double(), matrix.double() / 512)
        torch.testing.assert_close(product.double(), exact, rtol=1e-4, atol=1e-4)


def test_a_graph_captures_tensors_from_cuda_malloc_async() -> None:
    """PyTorch chooses its allocator once, so this takes a process of its own."""
    environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    subprocess.run([sys.executable, __file__], env=environment, check=True, timeout=300)


if __name__ == "__main__":
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    for each in SHAPES:
        replay_a_graph_that_allocates(each)
