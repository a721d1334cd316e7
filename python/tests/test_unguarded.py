"""State that Dynamo takes for a constant, and that a fused model must still follow."""

import functools
import os
import subprocess
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from normfuse.torch import report
from support import Model, assert_close, chains, fused_copy
from torch import Tensor, nn


def pair(factor: Any) -> tuple[nn.Module, nn.Module]:
    model = Model(lambda m, x: (x * factor(m, x)).tanh().softmax(-1), options=SimpleNamespace())
    return fused_copy(model), model


def assert_same(models: tuple[nn.Module, nn.Module], x: Tensor) -> None:
    for _ in range(2):
        assert_close(*(model(x) for model in models))


@pytest.mark.parametrize(
    "factor",
    [
        lambda m, x: 3 if "scale" in m.__dict__ else 1,
        lambda m, x: vars(m).get("scale", 1),
        lambda m, x: m.options.__dict__.get("scale", 1),
    ],
)
def test_an_attribute_that_is_added_later(factor: Any) -> None:
    models, x = pair(factor), torch.randn(4, 6)
    assert_same(models, x)
    for model in models:
        model.scale = model.options.scale = 3
    assert_same(models, x)


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize(
    "factor",
    [
        lambda m, x: 3 if x.is_leaf else 1,
        lambda m, x: 3 if x.grad_fn is None else 1,
        lambda m, x: 3 if x._base is None else 1,
    ],
)
def test_where_an_input_comes_from(factor: Any) -> None:
    models, x = pair(factor), torch.randn(4, 6, requires_grad=True)
    for given in (x, x[:], x * 1):
        assert_same(models, given)


def test_an_environment_variable(monkeypatch: pytest.MonkeyPatch) -> None:
    models, x = pair(lambda m, x: 3 if os.getenv("STEEP") else 1), torch.randn(4, 6)
    assert_same(models, x)
    monkeypatch.setenv("STEEP", "1")
    assert_same(models, x)
    assert chains(models[0])


def test_a_process_group_that_is_made_later() -> None:
    models, x = pair(lambda m, x: 3 if dist.is_initialized() else 1), torch.randn(4, 6)
    assert_same(models, x)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert_same(models, x)
    finally:
        dist.destroy_process_group()
    assert_same(models, x)


def test_a_replaced_method_of_tensors(monkeypatch: pytest.MonkeyPatch) -> None:
    models, x = pair(lambda m, x: 2), torch.randn(4, 6)
    assert_same(models, x)
    monkeypatch.setattr(Tensor, "tanh", lambda x: x.sin())
    assert_same(models, x)


def test_a_replaced_function_behind_a_known_layer(monkeypatch: pytest.MonkeyPatch) -> None:
    model, x = nn.Sequential(nn.BatchNorm1d(6), nn.ReLU()), torch.randn(4, 6)
    models = (fused_copy(model), model)
    assert_same(models, x)
    with monkeypatch.context() as patch:
        patch.setattr(F, "batch_norm", lambda x, *_: x)
        assert_same(models, x)
    assert_same(models, x)
    assert chains(models[0]) == ["batch_norm relu"]


def test_a_weight_that_draws_random_numbers_is_read_in_its_turn() -> None:
    linear, x = nn.Linear(6, 6), torch.randn(4, 4, 4, 6)
    nn.utils.parametrize.register_parametrization(linear, "weight", nn.RReLU())
    model = nn.Sequential(nn.Dropout2d(), linear, nn.Tanh())
    results = []
    for module in (fused_copy(model), model):
        torch.manual_seed(0)
        results.append(module(x))
    assert_close(*results)


@pytest.mark.parametrize("is_method", [False, True])
def test_a_cached_tensor_is_made_once_and_in_its_turn(is_method: bool) -> None:
    class Tables:
        @functools.cache  # noqa: B019
        def draw(self, size: int) -> Tensor:
            return torch.randn(size)

    draw = Tables().draw if is_method else functools.cache(lambda size: torch.randn(size))
    x, results = torch.randn(4, 6), []
    for model in pair(lambda m, x: torch.rand(6) + draw(6) - torch.rand(6)):
        draw.cache_clear()
        torch.manual_seed(0)
        results.append([model(x), model(x)])
        draw(6).mul_(3)
        results[-1].append(model(x))
    assert_close(*map(torch.stack, results))


def test_a_cached_number_ends_no_graph_and_follows_its_cache() -> None:
    settings = {"scale": 2}

    @functools.cache
    def scale(name: str) -> int:
        return settings[name]

    fused, plain = models = pair(lambda m, x: scale("scale"))
    x = torch.randn(4, 6)
    assert_same(models, x)
    assert chains(fused) == ["mul tanh softmax"]
    settings["scale"] = 5
    assert_same(models, x)
    scale.cache_clear()
    assert_close(fused(x), plain(x))
    assert_close(fused(x), (x * 5).tanh().softmax(-1))


def test_the_caches_of_einops_end_no_graph() -> None:
    einops = pytest.importorskip("einops")
    models = pair(lambda m, x: einops.rearrange(x, "a (b c) -> a (c b)", b=2))
    assert_same(models, torch.randn(4, 6))
    assert [entry for entry in report(models[0]).left if entry.operations == ("forward",)] == []


def test_dynamo_gives_no_advice_on_what_runs_as_python() -> None:
    program = """if True:
        import functools, zlib, torch
        from normfuse.torch import fuse
        ramp = functools.cache(lambda size: torch.arange(size))
        class Model(torch.nn.Module):
            def forward(self, x):
                return (x * x.sum().item() + zlib.crc32(b"") + ramp(6)).softmax(-1)
        fuse(Model())(torch.randn(4, 6))
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "dynamo" not in done.stderr.lower()


def test_sizes_may_be_an_array() -> None:
    model = nn.Sequential(nn.Tanh(), nn.AdaptiveAvgPool2d(np.array([2, 2])))
    assert_same((fused_copy(model), model), torch.randn(2, 3, 4, 4))
