"""What is remembered of a call must never outlive what it was worked out from."""

import copy
import sys
import threading
import weakref
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from normfuse import _native
from normfuse.torch import _frames, fuse, report
from normfuse.torch import functional as NF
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
    randomized,
)
from torch import Tensor, nn
from torch.nn.utils import parametrize

KNOWN_OR_NOT = pytest.mark.parametrize("is_known", [True, False], ids=["known", "traced"])


def layers(is_known: bool) -> tuple[nn.Module, nn.Sequential]:
    inner = nn.Sequential(nn.Softsign(), nn.LeakyReLU(0.1), nn.BatchNorm1d(6))
    body = randomized(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Identity(), inner))
    return (body if is_known else Model(lambda m, x: m.body(x), body=body)), body


def counted(monkeypatch: pytest.MonkeyPatch, owner: Any, name: str) -> list[None]:
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: calls.append(None) or function(*a))
    return calls


def as_attribute(body: Any) -> None:
    weight = body[1].weight.detach() * 2
    del body[1].weight
    body[1].weight = weight


def with_keywords(body: Any) -> None:
    body[0].register_forward_pre_hook(lambda _, a, k: ((a[0].exp(),), k), with_kwargs=True)


CHANGES = {
    "number": lambda body: setattr(body[1], "eps", 0.5),
    "nested number": lambda body: setattr(body[3][1], "negative_slope", 0.7),
    "mode": lambda body: body[3][2].eval(),
    "weight": lambda body: setattr(body[1], "weight", nn.Parameter(torch.arange(6.0))),
    "no bias": lambda body: setattr(body[1], "bias", None),
    "tied": lambda body: setattr(body[1], "bias", body[1].weight),
    "strides": lambda body: setattr(body[1].weight, "data", torch.arange(12.0)[::2]),
    "attribute": as_attribute,
    "parametrized": lambda body: parametrize.register_parametrization(body[1], "bias", nn.Tanh()),
    "hook": lambda body: body[2].register_forward_hook(lambda _, x, y: y.exp()),
    "hook with keywords": with_keywords,
    "forward": lambda body: setattr(body[1], "forward", torch.sin),
    "class": lambda body: setattr(body[2], "__class__", nn.Tanh),
    "child": lambda body: body[3].__setitem__(1, nn.Tanh()),
    "reordered": lambda body: body[3]._modules.update({"0": body[3]._modules.pop("0")}),
    "one more": lambda body: body[3].append(nn.Tanh()),
}


@KNOWN_OR_NOT
@pytest.mark.parametrize("change", CHANGES)
def test_a_module_is_followed_after_a_change(change: str, is_known: bool) -> None:
    model, x = layers(is_known)[0], torch.randn(4, 6)
    fused = fused_copy(model)
    for module in (fused, model):
        module(x), module(x)
        before = module(x)
        CHANGES[change](module if is_known else module.body)
    assert not torch.allclose(copy.deepcopy(model)(x), before)
    for _ in range(2):
        assert_close(fused(x), model(x))
    assert chains(fused)


def test_a_list_that_is_changed_in_place_is_followed() -> None:
    model, x = fuse(nn.Sequential(nn.Tanh(), nn.AvgPool1d([2], 1))), torch.randn(1, 2, 6)
    model(x), model(x)
    model[1].kernel_size = sizes = [2]
    model(x), model(x)
    sizes[0] = 3
    assert_close(model(x), F.avg_pool1d(x.tanh(), 3, 1))


def test_a_function_that_is_put_back_is_called_again(monkeypatch: pytest.MonkeyPatch) -> None:
    model, x = fuse(nn.Sequential(nn.Tanh(), nn.SiLU())), torch.randn(4, 6)
    with monkeypatch.context() as patch:
        patch.setattr(F, "silu", F.mish)
        assert_close(model(x), F.mish(x.tanh()))
    assert_close(model(x), F.silu(x.tanh()))


@KNOWN_OR_NOT
def test_hooks_that_come_later_are_called(is_known: bool) -> None:
    (model, body), x, seen = layers(is_known), torch.randn(4, 6), []
    plain = copy.deepcopy(body)
    fuse(model)(x), model(x)
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        model(x)
    assert set(seen) == set(model.modules())
    with_keywords(body), with_keywords(plain)
    assert_close(model(x), plain(x))


@pytest.mark.usefixtures("training")
@KNOWN_OR_NOT
def test_later_calls_prepare_nothing_and_hold_nothing(
    is_known: bool, device: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    model, prepared = (
        fuse(layers(is_known)[0].to(device)),
        counted(monkeypatch, _native, "Prepared"),
    )

    def step() -> list[Any]:
        x = torch.randn(4, 6, device=device, requires_grad=True)
        (y := model(x)).backward(dy := torch.randn_like(x))
        with torch.no_grad():
            return [weakref.ref(tensor) for tensor in (x, y, dy, x.grad, model(x))]

    step()
    count = len(prepared)
    assert [reference() for reference in step()] == [None] * 5
    assert len(prepared) == count >= 3


KINDS_OF_DY = [
    lambda dy: dy,
    lambda dy: dy.t().contiguous().t(),
    lambda dy: dy[:1].expand(4, 6),
    lambda dy: torch.complex(dy, dy).conj().imag,
    lambda dy: dy.to_sparse(),
]


@pytest.mark.usefixtures("training")
def test_one_chain_meets_every_kind_of_backward_twice(device: str) -> None:
    def forward(m: Any, x: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
        total = x + r
        y = m.norm(total).tanh()
        return total @ m.w, y

    model = randomized(module_with(forward, norm=nn.LayerNorm(6), w=parameter(6, 6))).to(device)
    fused, dy = fused_copy(model), torch.randn(4, 6, device=device)
    inputs = [leaf.to(device) for leaf in leaves(2)]

    def gradients(module: nn.Module, used: slice, given: Tensor, is_graph: bool) -> Any:
        outputs = module(*inputs)[used]
        found = torch.autograd.grad(outputs, inputs, [given] * len(outputs), create_graph=is_graph)
        return [torch.stack(found), torch.tensor(found[0].requires_grad)]

    cases = [(slice(1, 2), kind, False) for kind in KINDS_OF_DY]
    cases += [(used, KINDS_OF_DY[0], False) for used in (slice(1), slice(2))]
    for used, kind, is_graph in [*cases, (slice(2), KINDS_OF_DY[0], True)] * 2:
        ours = gradients(fused, used, kind(dy), is_graph)
        plain = kind(dy).to_dense().resolve_neg()
        assert_same_tensors(ours, gradients(model, used, plain, is_graph), 1e-4)
    assert chains(fused) == ["add layer_norm tanh"]


@pytest.mark.usefixtures("training")
def test_an_input_from_inference_mode_after_a_plain_one() -> None:
    model, (x,) = fuse(module_with(lambda m, x, r: F.gelu(x + r))), leaves(1)
    plain = torch.randn(4, 6)
    with torch.inference_mode():
        special = plain.clone()
    (expected,) = torch.autograd.grad(F.gelu(x + plain).sum(), x)
    for r in (plain, plain, special, special):
        assert_close(torch.autograd.grad(model(x, r).sum(), x)[0], expected, 1e-4)
        assert chains(model) == ["add gelu"]


@pytest.mark.usefixtures("training")
def test_functional_follows_its_numbers_and_tensors(device: str) -> None:
    x, weight = (t.to(device) for t in (*leaves(1), *leaves(1, 6)))
    dy, varying = torch.randn_like(x), torch.tensor(0.25)
    cases = [(weight, None, 0.5), (None, weight, 0.5), (weight, None, 2.0), (None, None, varying)]
    for arguments in cases * 3:
        varying += 0.25 * (arguments[2] is varying)
        results = [function(x, (6,), *arguments) for function in (NF.layer_norm, F.layer_norm)]
        assert_same_tensors(*([y, *torch.autograd.grad(y, x, dy)] for y in results), 1e-4)
    counts = profiled(lambda: NF.layer_norm(x, (6,), weight, None, 0.5).backward(dy))
    assert (counts["normfuse::chain"], counts["normfuse::chain_backward"]) == (1, 1)


def test_a_sequence_frees_what_an_unknown_child_gave() -> None:
    given, is_alive = [], []

    def watch(frame: Any, event: str, function: Any) -> None:
        if event == "c_call" and function is F.conv1d:
            is_alive.append(given[0]() is not None)

    first, last = nn.Identity(), nn.Conv1d(2, 2, 1, bias=False)
    first.register_forward_hook(lambda m, x, y: (given.append(weakref.ref(y := y * 2)), y)[1])
    model, x = fuse(nn.Sequential(first, nn.GELU(), nn.Tanh(), last)), torch.randn(1, 2, 6)
    sys.setprofile(watch)
    try:
        model(x)
    finally:
        sys.setprofile(None)
    assert (is_alive, chains(model)) == ([False], ["gelu tanh"])


class DropPath(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        return x * x.new_empty(len(x), 1).bernoulli_(1 - self.rate) if self.training else x


class Block(nn.Module):
    def __init__(self, path: nn.Module, name: str = "") -> None:
        super().__init__()
        self.norm, self.path, self.name = nn.LayerNorm(6), path, name

    def forward(self, x: Tensor) -> Tensor:
        return x + self.path(F.gelu(self.norm(x)) * (len(self.name) + 1))


def test_blocks_that_differ_in_a_layers_rate_share_their_graphs(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    compiled = counted(monkeypatch, _frames.Frames, "convert")
    model = nn.Sequential(*(Block(DropPath(index / 20)) for index in range(1, 9)))
    fused = assert_trains_the_same(model, torch.randn(4, 6))
    assert chains(fused) == ["layer_norm gelu mul"] * 8
    assert len(compiled) == 2


def test_a_block_without_graphs_stops_asking_for_them(monkeypatch: pytest.MonkeyPatch) -> None:
    model = nn.Sequential(*(Block(nn.Identity(), "a" * length) for length in range(6)))
    fused, x = fused_copy(model), torch.randn(4, 6)
    fused(x)
    first, asked = report(fused), counted(monkeypatch, _frames.Frames, "convert")
    assert_close(fused(x), model(x))
    assert (asked, report(fused)) == ([], first)
    assert [e.module for e in first.left if "of its own" in e.reason] == ["4", "5"]


def reasons(model: nn.Module) -> set[str]:
    return {entry.reason for entry in report(model).left if entry.operations == ("forward",)}


def test_a_kind_of_call_with_nothing_to_fuse_goes_past_dynamo(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    def forward(m: Any, x: Tensor, activates: bool) -> Tensor:
        return F.gelu(x @ m.w).tanh() if activates else x @ m.w

    model, x = randomized(module_with(forward, w=parameter(6, 6))), torch.randn(4, 6)
    fused = fused_copy(model)
    fused(x, True), fused(x, False), fused(x, False)
    calls = counted(monkeypatch, _frames.Frames, "call")
    assert torch.equal(fused(x, False), model(x, False))
    assert (calls, reasons(fused)) == ([], {_frames.NOTHING})
    assert_close(fused(x, True), model(x, True))
    assert chains(fused) == ["gelu tanh"]
    with torch.enable_grad():  # a checkpoint may have to recompute it
        fused(x, False)
    assert len(calls) == 2


@pytest.mark.parametrize("otherwise", [lambda x: x, lambda x: x.flip(0)], ids=["idle", "flip"])
def test_other_flags_and_dtypes_are_other_kinds_of_call(otherwise: Any) -> None:
    def forward(m: Any, x: Tensor) -> Tensor:
        return F.gelu(x * 2).tanh() if m.activates else otherwise(x)

    model, x = fuse(module_with(forward, activates=False)), torch.randn(4, 6)
    model(x), model(x), model(x)
    model.activates = True
    model(x.double()), model(x.double()), model(x.double())
    assert_close(model(x), F.gelu(x * 2).tanh())
    assert chains(model) == ["mul gelu tanh"]


def test_a_dropout_after_a_break_keeps_its_masks() -> None:
    def forward(m: Any, x: Tensor) -> Tensor:
        torch._dynamo.graph_break()
        return m.drop(x).flip(0)

    model, x = fuse(module_with(forward, drop=nn.Dropout(0.5))), torch.randn(4, 6)
    results = [(torch.manual_seed(0), model(x))[1] for _ in range(4)]
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_call_is_not_judged_by_that_of_another_thread() -> None:
    paused, may_go_on, x = threading.Event(), threading.Event(), torch.randn(4, 6)

    @torch.compiler.disable
    def meet() -> None:
        if threading.current_thread() is threading.main_thread():
            others.append(threading.Thread(target=torch.no_grad()(model), args=(x,)))
            others[-1].start()
            assert paused.wait(60)
            paused.clear()
        else:
            paused.set()
            may_go_on.wait(60)

    def forward(m: Any, x: Tensor) -> Tensor:
        meet()
        return F.gelu(x * 2).tanh()

    model, others = fuse(module_with(forward)), []
    for _ in range(3):
        model(x)
    may_go_on.set()
    for other in others:
        other.join()
    model(x)
    others[-1].join()  # whose call is the latest
    assert chains(model) == ["mul gelu tanh"]


def test_what_a_forward_has_asked_of_a_weight_is_asked_again() -> None:
    def forward(m: Any, x: Tensor) -> Tensor:
        traits = (m.w.shape[0], m.w.dtype is torch.float32, m.w.requires_grad, m.w.is_contiguous())
        return (x * (1 + sum(traits)) + ("extra" in m.table) + len(m.scales)).tanh()

    model, x = module_with(forward, w=parameter(2), table={}, scales=[1]), torch.randn(4, 6) / 9
    fused = fused_copy(model, strict=True)
    for change in (
        lambda m: None,
        lambda m: setattr(m.w, "data", torch.ones(3)),
        lambda m: setattr(m.w, "data", torch.ones(6)[::2]),
        lambda m: m.w.requires_grad_(False),
        lambda m: m.half(),
        lambda m: m.table.update(extra=1),
        lambda m: m.scales.pop(),
    ):
        change(model), change(fused)
        assert_close(fused(x), model(x))


def test_a_block_with_a_hook_resumes_without_dynamo(monkeypatch: pytest.MonkeyPatch) -> None:
    def forward(m: Any, x: Tensor) -> Tensor:
        return (m.inner(x.tanh() * 2) * m.scale).sigmoid()

    model, x = module_with(forward, inner=nn.Linear(6, 6), scale=2), torch.randn(4, 6)
    fused = fused_copy(model)
    hooks = [each.inner.register_forward_hook(lambda *a: a[2] + 1) for each in (model, fused)]
    fused(x)
    with monkeypatch.context() as patch:
        searches = counted(patch, _frames._blocks, "hooked_parts")
        fused(x), searches.clear()
        assert profiled(lambda: fused(x))["TorchDynamo Cache Lookup"] == len(searches) == 0
    for change in (lambda m: setattr(m, "scale", -3), lambda m: hooks.pop(0).remove()):
        change(model), change(fused)
        assert_close(fused(x), model(x))
    assert len(report(fused).fused) == 1


def unpacks(m: Any, x: Tensor) -> Tensor:
    q, k, v = m.project(x).view(4, 3, 6).transpose(0, 1)
    return m.norm(q @ k.t() @ v)


def writes_a_part(m: Any, x: Tensor) -> Tensor:
    parts = m.project(x).view(4, 3, 6).transpose(0, 1)
    return m.norm(parts[0].cos_() @ parts[1].clone().t() @ parts[2].clone())


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize(("forward", "is_stacked"), [(unpacks, True), (writes_a_part, False)])
def test_unpacking_a_tensor_keeps_pytorchs_backward(forward: Any, is_stacked: bool) -> None:
    model = module_with(forward, project=nn.Linear(6, 18), norm=nn.LayerNorm(6))
    fused = assert_trains_the_same(model, x := torch.randn(4, 6))
    counts = profiled(lambda: fused(x).sum().backward())
    assert counts["normfuse::chain"] and is_stacked == (counts["aten::select_backward"] == 0)


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize(("order", "axis"), [((2, 0, 3, 1, 4), 0), ((3, 0, 2, 4, 1), -3)])
def test_packed_heads_get_their_gradients_in_order(order: tuple[int, ...], axis: int) -> None:
    def forward(m: Any, x: Tensor) -> Any:
        q, k, v = m.project(x).reshape(2, 5, 3, 4, 2).permute(order).unbind(axis)
        return (q * k).tanh(), v

    model, x = module_with(forward, project=nn.Linear(6, 24)), torch.randn(2, 5, 6)
    fused = assert_trains_the_same(model, x)
    copies = []
    for each in (fused, model):
        y, v = each(x)
        copies.append(profiled((y.sum() + v.sum()).backward)["aten::clone"])
        with pytest.raises(RuntimeError, match="is a view and is being modified"):
            v.zero_()
    assert fused(x)[1].stride() == v.stride()
    assert copies[0] < copies[1]


def test_a_permutation_is_taken_apart_as_it_was_made() -> None:
    def forward(m: Any, x: Tensor) -> Tensor:
        heads = (source := x * 2).permute(2, 0, 1)
        source.transpose_(0, 1)
        q, k, v = heads.unbind(0)
        return (q * k).tanh() + v

    assert chains(assert_trains_the_same(module_with(forward), torch.randn(4, 4, 3)))
