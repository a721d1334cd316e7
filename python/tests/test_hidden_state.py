"""Forwards whose Python does more than a graph of their operations would."""

import contextlib
import copy
import functools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import torch
from normfuse.torch import fuse
from support import Model, assert_close, assert_same_tensors, chains, parameter
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

RAMPS: dict[int, Tensor] = {}
SCALE = 2.0


@functools.cache
def cached_ramp(size: int) -> Tensor:
    return torch.arange(float(size))


def stored_ramp(size: int) -> Tensor:
    if size not in RAMPS:
        RAMPS[size] = torch.arange(float(size))
    return RAMPS[size]


def cached(m: Any, x: Tensor) -> Tensor:
    return m.norm(x) * cached_ramp(6)


def stored(m: Any, x: Tensor) -> Tensor:
    return m.norm(x) * stored_ramp(6)


def seeded(m: Any, x: Tensor) -> Tensor:
    torch.manual_seed(3)
    return m.norm(x + torch.randn_like(x))


def own_generator(m: Any, x: Tensor) -> Tensor:
    return m.norm(x + torch.randn(6, generator=torch.Generator()))


def from_numpy(m: Any, x: Tensor) -> Tensor:
    total = torch.from_numpy(np.zeros((4, 6), np.float32))
    total += m.norm(x)
    return total.tanh()


def counted(m: Any, x: Tensor) -> Tensor:
    m.counts[0] += 1
    return m.norm(x) * float(m.counts[0])


def by_dtype(m: Any, x: Tensor) -> Tensor:
    return m.norm(x) if x.dtype is torch.float32 else x.tanh()


def by_type(m: Any, x: Tensor) -> Tensor:
    return m.norm(x) if type(x) is Tensor else x.tanh()


def by_gradient(m: Any, x: Tensor) -> Tensor:
    return m.norm(x) if m.w.grad is None else x.tanh()


def by_inner_type(m: Any, x: Tensor) -> Tensor:
    return m.norm(x) if all(type(v) is Tensor for v in (x,)) else x.tanh()


def by_match(m: Any, x: Tensor) -> Tensor:
    match x:
        case Tensor():
            return m.norm(x)
    return x.tanh()


def recovers(m: Any, x: Tensor) -> Tensor:
    try:
        x = x.view(5, -1)
    except RuntimeError:
        x = x.cos()
    return m.norm(x)


def suppresses(m: Any, x: Tensor) -> Tensor:
    with contextlib.suppress(RuntimeError):
        x = x.view(5, -1)
    return m.norm(x)


def chooses_attention(m: Any, x: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return m.norm(x).tanh()


def sets_default_dtype(m: Any, x: Tensor) -> Tensor:
    torch.set_default_dtype(torch.float64)
    tiny = torch.full((6,), 1e-60)
    torch.set_default_dtype(torch.float32)
    return m.norm(x) * (tiny * 1e60).float()


def switches_by_another_name(m: Any, x: Tensor) -> Tensor:
    with getattr(torch.nn.attention, sdpa_kernel_name())(SDPBackend.MATH):
        return m.norm(x).tanh()


def sdpa_kernel_name() -> str:
    return "sdpa_kernel"


@pytest.mark.parametrize(
    "forward",
    [
        *(cached, stored, seeded, own_generator, from_numpy, counted),
        *(by_dtype, by_type, by_gradient, by_inner_type, by_match, recovers, suppresses),
        *(chooses_attention, sets_default_dtype, switches_by_another_name),
    ],
)
def test_the_forward_stays_python(forward: Any) -> None:
    cached_ramp.cache_clear()
    RAMPS.clear()
    model = type("Own", (nn.Module,), {"forward": forward})()
    model.norm, model.w, model.counts = nn.LayerNorm(6), parameter(6), np.zeros(1)
    fused, x = fuse(copy.deepcopy(model)), torch.randn(4, 6)
    assert_same_tensors(*([module(x) for _ in range(3)] for module in (fused, model)))
    assert chains(fused) == ["layer_norm"]


@dataclass(slots=True)
class Slotted:
    value: float = 2.0


class Schedule:
    def __init__(self) -> None:
        self.value = 2.0

    def __call__(self) -> float:
        return self.value


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.slotted, "value", 3.0),
        lambda m: setattr(m.schedule, "value", 3.0),
        lambda m: m.array.fill(3.0),
    ],
)
def test_slots_callables_and_arrays_are_watched(change: Any) -> None:
    state = {"slotted": Slotted(), "schedule": Schedule(), "array": np.ones(2)}
    model = Model(lambda m, x: x.tanh() * (m.slotted.value * m.schedule() * m.array[0]), **state)
    fused, x = fuse(model, strict=True), torch.randn(4, 6)
    fused(x)
    change(model)
    assert_close(fused(x), model(x))


class Base(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.tanh() * SCALE


class Inherits(Base):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).relu()


class Comprehends(nn.Module):
    def forward(self, x: Tensor) -> list[Tensor]:
        return [v.tanh() * SCALE for v in (x, -x)]


class HasProperty(nn.Module):
    @property
    def scale(self) -> float:
        return SCALE

    def forward(self, x: Tensor) -> Tensor:
        return x.tanh() * self.scale


@pytest.mark.parametrize(
    "model", [Inherits(), Comprehends(), HasProperty(), Model(lambda m, x: x.tanh() * SCALE)]
)
def test_a_global_is_watched_wherever_forward_reads_it(
    model: nn.Module, monkeypatch: pytest.MonkeyPatch
) -> None:
    fused, x = fuse(model, strict=True), torch.randn(4, 6)
    fused(x)
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 3.0)
    assert_same_tensors(fused(x), model(x))


def test_keys_and_the_objects_of_methods_are_watched() -> None:
    schedule, x = Schedule(), torch.randn(4, 6)
    state = {"table": {2.0: True}, "rate": schedule.__call__}
    model = Model(lambda m, x: x.tanh() * (sum(m.table) * m.rate()), **state)
    fused = fuse(model, strict=True)
    model.table[5.0] = model.table.pop(2.0)
    assert_close(fused(x), model(x))
    schedule.value = 3.0
    assert_close(fused(x), model(x))


def test_make_fx_sees_every_operation() -> None:
    model, (x, other) = nn.Sequential(nn.Tanh(), nn.Softmax(-1)), torch.randn(2, 4, 6)
    assert_close(make_fx(fuse(model))(x)(other), model(other))
