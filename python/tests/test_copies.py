"""Copies, replicas and pickles of a fused model."""

import copy
import io
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import normfuse as nf
import numpy as np
import pytest
import torch
from normfuse.torch import SyncBatchNorm, fuse, report, unfuse
from support import assert_close, block, chains, fused_copy
from torch import Tensor, nn

STORED = Path(__file__).parent / "stored"


class Gain(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(6))
        self.register_forward_hook(self.observe)  # a cycle

    def observe(self, *_: Any) -> None:
        self.was_called = True

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.gain).tanh()


def saved_and_loaded(model: nn.Module) -> nn.Module:
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def shallow(model: nn.Module) -> nn.Module:
    other = copy.copy(model)
    other._parameters = dict(other._parameters)
    return other


def replica(model: nn.Module) -> nn.Module:
    return model._replicate_for_data_parallel()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, shallow, replica])
def test_a_copy_is_fused_strict_and_runs_on_its_own_weights(duplicate: Callable[..., Any]) -> None:
    fused, x = fuse(Gain(), strict=True), torch.randn(4, 6)
    fused(x)
    other = duplicate(fused)
    other.gain = nn.Parameter(torch.full((6,), 3.0))
    assert type(other) is Gain
    assert_close(other(x), (3 * x).tanh())
    assert chains(other) == ["mul tanh"]
    assert_close(fused(x), x.tanh())
    with pytest.raises(nf.UnsupportedError, match="float64"):
        other(x.double())
    assert_close(unfuse(other)(x.double()), (3 * x).tanh(), 1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.utils.parametrize.register_parametrization(nn.LayerNorm(6), "weight", nn.Tanh()),
        lambda: torch.fx.symbolic_trace(block().eval()),
    ],
    ids=["parametrized", "graph module"],
)
def test_a_module_with_its_own_way_to_be_copied(make: Callable[[], nn.Module]) -> None:
    model, x = make(), torch.randn(4, 6)
    fused = fused_copy(model)
    other = copy.deepcopy(fused)
    for tensor in fused.parameters():
        tensor.zero_()
    assert_close(other(x), model(x))
    assert chains(other)


def test_data_parallel_on_a_gpu() -> None:
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    model, x = nn.Sequential(Gain(), block()).cuda().eval(), torch.randn(4, 6, device="cuda")
    replicas = nn.parallel.replicate(fused_copy(model), [0, 0], detach=True)
    for y in nn.parallel.parallel_apply(replicas, [x, x]):
        assert_close(y, model(x))
    assert "mul tanh" in chains(replicas[1])


def test_a_copy_of_a_model_of_many_modules() -> None:
    fused, x = fuse(block().eval()), torch.randn(4, 6)
    before = fused(x)
    copies = copy.deepcopy(fused), saved_and_loaded(fused)
    fused[0].weight.zero_()
    for other in copies:
        assert torch.equal(other(x), before)
        assert chains(other) == chains(fused) != []


@pytest.mark.parametrize("path", sorted(STORED.glob("*.pickle")), ids=lambda path: path.name)
def test_the_pickle_of_each_release_opens(path: Path) -> None:
    """Each has a strict fused ReLU and Tanh, a SyncBatchNorm of 2 channels with ReLU, and steps."""
    fused, norm, steps = pickle.loads(path.read_bytes())
    x = torch.randn(4, 2)
    assert_close(fused(x), x.relu().tanh())
    assert (chains(fused), report(fused).left) == (["relu tanh"], [])
    with pytest.raises(nf.UnsupportedError):
        fused(x.double())
    assert type(norm) is SyncBatchNorm
    assert_close(norm(x), torch.batch_norm(x, *[None] * 4, True, 0, 1e-5, False).relu())
    assert nf.run(np.float32([-2, 3]), steps).tolist() == [-3]


def test_a_pickle_of_format_1_with_python_forwards_and_a_cycle() -> None:
    """A fused Sequential of a Transformer layer that refers back to it, and a strict part."""
    fused, x, expected = pickle.loads((STORED / "0.1.0-nested.pkl").read_bytes())
    assert_close(fused(x), expected)
    assert any("gelu" in chain for chain in chains(fused))
    assert chains(fused[0].owner[0]) and fused[0].owner[0][0] is fused[0]
    with pytest.raises(nf.UnsupportedError, match="float64"):
        fused[1].double()(x.double())
