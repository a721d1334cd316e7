"""Forwards whose Python does more than a graph of their operations would."""

import contextlib
import contextvars
import functools
import gc
import sys
import threading
import weakref
from dataclasses import dataclass
from types import MethodType
from typing import Any
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import _backend, _private, fuse, report
from support import (
    Model,
    assert_close,
    assert_same_tensors,
    assert_trains_the_same,
    chains,
    fused_copy,
    leaves,
    module_with,
    parameter,
    profiled,
)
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
def test_the_forward_does_what_its_python_says(forward: Any) -> None:
    cached_ramp.cache_clear()
    RAMPS.clear()
    model = module_with(forward, norm=nn.LayerNorm(6), w=parameter(6), counts=np.zeros(1))
    fused, x = fused_copy(model), torch.randn(4, 6)
    assert_same_tensors(*([module(x) for _ in range(3)] for module in (fused, model)))
    assert any("layer_norm" in chain for chain in chains(fused))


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
def test_slots_callables_and_arrays_are_followed(change: Any) -> None:
    state = {"slotted": Slotted(), "schedule": Schedule(), "array": np.ones(2)}
    model = Model(lambda m, x: x.tanh() * (m.slotted.value * m.schedule() * m.array[0]), **state)
    fused, x = fused_copy(model), torch.randn(4, 6)
    fused(x)
    change(model)
    change(fused)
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
def test_a_global_is_followed_wherever_forward_reads_it(
    model: nn.Module, monkeypatch: pytest.MonkeyPatch
) -> None:
    fused, x = fused_copy(model, strict=True), torch.randn(4, 6)
    fused(x)
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 3.0)
    assert_same_tensors(fused(x), model(x))


def test_keys_and_the_objects_of_methods_are_followed() -> None:
    schedule, x = Schedule(), torch.randn(4, 6)
    state = {"table": {2.0: True}, "rate": schedule.__call__}
    model = Model(lambda m, x: x.tanh() * (sum(m.table) * m.rate()), **state)
    fuse(model, strict=True)(x)
    model.table[5.0] = model.table.pop(2.0)
    assert_close(model(x), x.tanh() * 10)
    schedule.value = 3.0
    assert_close(model(x), x.tanh() * 15)


def test_make_fx_sees_every_operation() -> None:
    model, (x, other) = nn.Sequential(nn.Tanh(), nn.Softmax(-1)), torch.randn(2, 4, 6)
    assert_close(make_fx(fused_copy(model))(x)(other), model(other))


def test_symbolic_tracing_sees_every_module() -> None:
    inner = nn.Sequential(nn.BatchNorm1d(6), nn.Tanh())
    model, x = module_with(lambda m, x: m.inner(x) * 2, inner=inner.eval()), torch.randn(4, 6)
    traced = torch.fx.symbolic_trace(fused_copy(model))
    assert [n.target for n in traced.graph.nodes if n.op == "call_module"] == ["inner.0", "inner.1"]
    assert_close(traced(x), model(x))


@pytest.mark.parametrize("is_known", [True, False])
def test_a_function_mode_is_obeyed_and_a_default_device_is_no_obstacle(is_known: bool) -> None:
    class Negate(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            return -result if func is F.silu else result

    model, x = nn.Sequential(nn.LayerNorm(6), nn.SiLU()), torch.randn(4, 6)
    model = model if is_known else Model(lambda m, x: m.body(x), body=model)
    fused, expected = fused_copy(model), model(x)
    fused(x)
    with Negate():
        assert_close(fused(x), -expected)
    assert chains(fused) == []
    with torch.device("cpu"):
        assert_close(fused(x), expected)
    assert chains(fused) == ["layer_norm silu"]


def copies_unless_new(m: Any, x: Tensor, r: Tensor) -> Tensor:
    h = x.contiguous()
    if h is x:
        h = h.clone()
    return h.mul_(3).sigmoid()


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.t()])
def test_identity_decides_whether_an_input_is_written(layout: Any) -> None:
    x = layout(torch.randn(6, 6))
    fused, before = fuse(module_with(copies_unless_new)), x.clone()
    assert_close(fused(x, x), (before * 3).sigmoid())
    assert torch.equal(x, before)
    assert chains(fused) == [f"{'clone' if x.is_contiguous() else 'copy'} mul sigmoid"]


def test_the_same_tensor_twice_is_told_from_two_equal_ones() -> None:
    fused = fuse(module_with(lambda m, a, b: (a * 2).exp() if a is b else (a - b).exp()))
    x = torch.randn(4, 6)
    for other, expected in ((x, (2 * x).exp()), (x.clone(), x * 0 + 1)) * 2:
        assert_close(fused(x, other), expected)
        assert chains(fused)


def test_class_attributes_methods_and_context_variables_are_followed() -> None:
    offset, x = contextvars.ContextVar("offset", default=0.0), torch.randn(4, 6)
    child = module_with(lambda m, x: (x * m.gain).tanh())
    type(child).gain = 2.0
    fused = fuse(module_with(lambda m, x: (m.child(x) + offset.get()).relu(), child=child))
    assert_close(fused(x), (x * 2).tanh().relu())
    type(child).gain = 3.0
    offset.set(0.5)
    assert_close(fused(x), ((x * 3).tanh() + 0.5).relu())
    type(child).forward = lambda m, x: (x * 4).sigmoid()
    assert_close(fused(x), (x * 4).sigmoid() + 0.5)
    assert chains(fused)


def test_a_class_that_is_allowed_in_dynamos_graphs() -> None:
    child, x = module_with(lambda m, x: x * 2), torch.randn(4, 6)
    torch.compiler.allow_in_graph(type(child))
    fused = fuse(module_with(lambda m, x: m.child(x).tanh(), child=child), strict=True)
    assert_close(fused(x), (x * 2).tanh())
    type(child).forward = lambda m, x: x * 3
    assert_close(fused(x), (x * 3).tanh())
    child.__class__ = type(module_with(lambda m, x: x * 4))
    assert_close(fused(x), (x * 4).tanh())
    assert chains(fused) == ["mul tanh"]


def test_a_replaced_function_or_forward_of_pytorch_is_called(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    fused, x = fuse(nn.Sequential(nn.Tanh(), nn.SiLU(), nn.ELU())), torch.randn(4, 6)
    fused(x)
    monkeypatch.setattr(F, "silu", lambda x, inplace: x + 1)
    monkeypatch.setattr(nn.ELU, "forward", functools.wraps(nn.ELU.forward)(lambda m, x: x * 5))
    assert_close(fused(x), (x.tanh() + 1) * 5)


@pytest.mark.parametrize("is_known", [False, True], ids=["traced", "known"])
@pytest.mark.parametrize("place", ["class", "instance"])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((kind, "forward") for kind in (nn.Linear, nn.Identity, nn.Dropout, nn.Conv1d)),
        *((kind, name) for kind in (nn.Linear, nn.LayerNorm) for name in _private.CALLERS),
        (nn.Conv1d, "_conv_forward"),
    ],
)
def test_a_layers_method_that_is_replaced_is_called_until_it_is_put_back(
    kind: Any, name: str, place: str, is_known: bool
) -> None:
    layers = [nn.Linear(6, 6), nn.Identity(), nn.Dropout(0), nn.Conv1d(4, 4, 1), nn.LayerNorm(6)]
    stack, x = nn.Sequential(*layers, nn.Tanh()), torch.randn(4, 6)
    model = stack if is_known else module_with(lambda m, x: m.stack(x) * 2, stack=stack)
    fused, usual, before = fused_copy(model), getattr(kind, name), model(x)
    for _ in range(2):
        fused(x)

    def replaced(layer: nn.Module, *args: Any) -> Tensor:
        return usual(layer, *args).sin()

    with contextlib.ExitStack() as patches:
        parts = [part for part in (*model.modules(), *fused.modules()) if type(part) is kind]
        for owner in parts if place == "instance" else [kind]:
            method = replaced if owner is kind else MethodType(replaced, owner)
            patches.enter_context(mock.patch.object(owner, name, method))
        assert_close(fused(x), model(x))
    assert_close(fused(x), before)
    assert any("tanh" in chain for chain in chains(fused))


def test_a_replaced_call_behind_super_is_called() -> None:
    class Layer(nn.Linear):
        def __call__(self, x: Tensor) -> Any:
            return super().__call__(x)

    model, x = module_with(lambda m, x: m.layer(x).tanh() * 2, layer=Layer(6, 6)), torch.randn(4, 6)
    fused = fused_copy(model)
    for _ in range(2):
        fused(x)
    with mock.patch.object(nn.Linear, "__call__", lambda layer, x: x.sin()):
        assert_close(fused(x), model(x))


def test_decorators_run_at_each_call_around_one_graph() -> None:
    events = []

    def noted(forward: Any) -> Any:
        @functools.wraps(forward)
        def wrapper(*args: Any) -> Any:
            events.append((torch.compiler.is_compiling(), forward.__code__.co_varnames[:2]))
            return forward(*args)

        return wrapper

    fused = fuse(module_with(noted(torch.no_grad()(noted(lambda m, x: (x + 1).exp())))))
    for _ in range(3):
        fused(torch.randn(4))
    assert (len(events), events[-1]) == (6, (False, ("m", "x")))
    assert (chains(fused), report(fused).left) == (["add exp"], [])


@pytest.mark.parametrize(
    "forward",
    [
        staticmethod(lambda x: x.tanh() * 2),
        classmethod(lambda kind, x: x.tanh() * 2),
        functools.partialmethod(lambda m, x, gain: x.tanh() * gain, gain=2),
        torch.compiler.disable(lambda m, x: x.tanh() * 2),
        torch.compile(lambda m, x: x.tanh() * 2, backend="eager"),
    ],
)
def test_a_forward_that_is_no_plain_method(forward: Any) -> None:
    model, x = nn.Sequential(module_with(forward), nn.GELU()), torch.randn(4, 6)
    assert_close(fuse(model)(x), F.gelu(x.tanh() * 2))
    assert chains(model) == ["gelu"]


@pytest.mark.parametrize("draw", [np.random.rand, lambda: np.random.RandomState(None).rand()])
def test_numpys_random_numbers_are_drawn_anew_and_by_numpy(draw: Any) -> None:
    fused = fuse(module_with(lambda m, x: m.norm(x) * draw(), norm=nn.RMSNorm(1, 0.0)))
    np.random.seed(0)
    drawn = [float(fused(torch.ones(1))) for _ in range(4)]
    assert len(set(drawn)) == 4
    if draw is np.random.rand:
        assert drawn == pytest.approx(np.random.RandomState(0).rand(4))
    assert chains(fused)


def test_a_hook_gets_tensors_however_its_module_is_reached() -> None:
    model, seen = module_with(lambda m, x: m.call(x).exp() * 2, norm=nn.LayerNorm(6)), []
    model.call = lambda x: model.norm(x)
    model.norm.register_forward_hook(lambda *call: seen.append(float(call[2].std())))
    fuse(model)
    for _ in range(3):
        model(torch.randn(4, 6))
    assert seen == pytest.approx([1.02] * 3, abs=0.01)
    assert sorted(chains(model)) == ["exp mul", "layer_norm"]
    assert "norm has hooks" in report(model).left[0].reason


def test_compiling_loses_nothing_that_another_thread_adds_to_the_model() -> None:
    model = module_with(lambda m, x: m.norm(x).tanh(), norm=nn.LayerNorm(6), inbox=[])
    stop, count = threading.Event(), 0

    def deliver() -> None:
        nonlocal count
        while not stop.wait(0.001):
            model.inbox.append(count := count + 1)

    (thread := threading.Thread(target=deliver)).start()
    fuse(model)(torch.randn(4, 6))
    stop.set()
    thread.join()
    assert model.inbox == list(range(1, count + 1)) != []


@pytest.mark.parametrize("is_known", [True, False])
def test_a_replaced_weight_is_freed(is_known: bool) -> None:
    body, x = nn.Sequential(nn.LayerNorm(6), nn.Tanh()), torch.randn(4, 6)
    fused = fuse(body if is_known else Model(lambda m, x: m.body(x), body=body))
    fused(x)
    references = [weakref.ref(body[0].weight), weakref.ref(body[0])]
    body[0] = nn.LayerNorm(6)
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert profiled(lambda: fused(x))["normfuse::chain"] == 1


def count_graphs(monkeypatch: pytest.MonkeyPatch) -> list[Any]:
    graphs, match = [], _backend.match_graph
    monkeypatch.setattr(_backend, "match_graph", lambda *a: graphs.append(a) or match(*a))
    return graphs


def test_a_number_that_keeps_changing_becomes_a_variable(monkeypatch: pytest.MonkeyPatch) -> None:
    graphs, x = count_graphs(monkeypatch), torch.randn(4, 6)
    fused = fuse(module_with(lambda m, x, t: (x * t).tanh()), strict=True)
    for step in range(1, 40):
        assert_close(fused(x, step / 40), (x * step / 40).tanh())
    assert len(graphs) == 2


def test_what_keeps_changing_otherwise_stops_being_compiled(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    graphs, x = count_graphs(monkeypatch), torch.randn(4, 6)
    fused = fuse(module_with(lambda m, x, text: m.act(x * len(text)), act=nn.Tanh()))
    for length in range(1, 30):
        assert_close(fused(x, "a" * length), (x * length).tanh())
    assert (len(graphs), chains(fused)) == (8, ["tanh"])
    assert "too often" in report(fused).left[0].reason


def test_a_buffer_that_grows_needs_few_graphs(monkeypatch: pytest.MonkeyPatch) -> None:
    def forward(m: Any, x: Tensor) -> Tensor:
        m.seen = torch.cat([m.seen, x])
        return (m.seen * 2).softmax(0)

    graphs, x, fused = count_graphs(monkeypatch), torch.randn(2, 6), fuse(module_with(forward))
    fused.register_buffer("seen", x)
    for count in range(2, 14):
        assert_close(fused(x), (x.repeat(count, 1) * 2).softmax(0))
    assert (len(graphs), chains(fused)) == (2, ["mul softmax"])


class Scaled(torch.autograd.Function):
    factor = 2.0

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return dy * Scaled.factor


class ScaledCopy(Scaled):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize("function", [Scaled, ScaledCopy])
def test_a_functions_backward_runs_when_autograd_calls_it(
    function: Any, monkeypatch: pytest.MonkeyPatch
) -> None:
    model = module_with(lambda m, x: m.act(function.apply(x * 2) + 1), act=nn.GELU())
    assert chains(assert_trains_the_same(model, *leaves(1)))[-1].endswith("gelu")
    (x,) = leaves(1)
    results = [module(x).sum() for module in (fused_copy(model), model)]
    monkeypatch.setattr(Scaled, "factor", -7.0)
    assert_close(*(torch.autograd.grad(y, x)[0] for y in results))
