"""Calls in forked children and on threads with small stacks, each in a process of its own."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs fork and /proc")

IN_A_CHILD = """
import os, signal, sys, time
import numpy as np

def use_openmp():
    import torch
    torch.set_num_threads(4)
    torch.ones(1 << 22).exp()

def normalize():
    import normfuse as nf
    x = np.random.default_rng(0).standard_normal((512, 4096), dtype=np.float32)
    exact = x / np.sqrt(np.mean(x * x, -1, keepdims=True))
    np.testing.assert_allclose(nf.run(x, [nf.rms_norm(eps=0)]), exact, rtol=1e-4)

def threads():
    return len(os.listdir("/proc/self/task"))

def in_child(work):
    child = os.fork()
    if child == 0:
        signal.alarm(200)
        work()
        sys.stdout.flush()
        os._exit(0)
    return child
"""


def output_of(code: str) -> str:
    environment = os.environ | {"NORMFUSE_BACKEND": "cpu", "OMP_NUM_THREADS": "4"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_loader_worker_may_be_the_first_to_import() -> None:
    code = """
use_openmp()
from torch.utils.data import DataLoader
print(*DataLoader([0], num_workers=1, timeout=200, multiprocessing_context="fork",
                  collate_fn=lambda _: normalize() or "finished"))
"""
    assert output_of(IN_A_CHILD + code) == "finished"


def test_so_may_a_child_whose_parent_has_gone() -> None:
    code = """
use_openmp()
parent = os.getpid()
def work():
    while os.getppid() == parent:
        time.sleep(0.01)
    normalize()
    print("finished")
in_child(work)
"""
    assert output_of(IN_A_CHILD + code) == "finished"


@pytest.mark.parametrize("first", ["pass", "import torch"])
def test_a_child_that_loads_openmp_itself_keeps_its_threads(first: str) -> None:
    code = f"""
def work():
    {first}
    import normfuse as nf
    x = np.ones((512, 4096), np.float32)
    before = threads()
    nf.run(x, [nf.softmax()])
    print(threads() - before)
os.waitpid(in_child(work), 0)
"""
    assert output_of(IN_A_CHILD + code) == "3"


def test_a_training_step_fits_a_thread_of_128_kib() -> None:
    code = """
import threading, torch
import normfuse.torch.functional as fused

def step(F):
    torch.manual_seed(0)
    x, w, g = (torch.randn(*shape, requires_grad=True) for shape in ((64, 8, 96), (96, 96), (8,)))
    y = F.softmax(F.glu(F.linear(F.silu(F.group_norm(x, 2, g)), w) / 10), -1)
    return torch.autograd.grad(y, (x, w, g), torch.randn_like(y))

results = []
threading.stack_size(128 << 10)
thread = threading.Thread(target=lambda: results.extend(step(fused)))
thread.start(), thread.join()
torch.testing.assert_close(results, list(step(torch.nn.functional)), rtol=1e-3, atol=1e-4)
print(len(results))
"""
    assert output_of(code) == "3"
