"""State that Dynamo takes for a constant, and that a fused model must still follow."""

import os
from types import SimpleNamespace
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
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
