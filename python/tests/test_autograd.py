"""Fused models under autograd: what they keep, and what they compute."""

import copy
import gc
import weakref
from collections.abc import Callable
from typing import Any

import models
import pytest
import torch
import torch.nn.functional as F
from models import kept_bytes
from normfuse.torch import functional as NF
from normfuse.torch import fuse, report
from support import (
    ROUTES,
    Model,
    assert_close,
    assert_same_tensors,
    assert_trains_the_same,
    block,
    chains,
    fused_copy,
    leaves,
    parameter,
    profiled,
    randomized,
    train_step,
)
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.usefixtures("training")


# What is kept


@pytest.mark.parametrize("by_hand", [True, False])
def test_w4s_tail_keeps_at_most_40_percent_of_eagers_memory(by_hand: bool) -> None:
    model, x = models.W4(256), torch.randn(1024, 256, requires_grad=True)
    model.linear = nn.Identity()
    if not by_hand:  # F.silu keeps less
        model = Model(lambda m, x: F.silu(F.silu(m.w4.norm(x)) * m.w4.scale), w4=model)
    ours, records = kept_bytes(lambda: fused_copy(model)(x)), 1024 * 8 * 16
    assert ours == x.nbytes + records + sum(p.nbytes for p in model.parameters())
    share = ours / kept_bytes(lambda: model(x))
    print(f"{share:.1%} of eager's memory")
    assert share <= 0.4


def test_a_residual_keeps_its_sum_and_shares_one_gradient(backward_calls: list[Any]) -> None:
    def forward(m: Model, x: Tensor, r: Tensor) -> Tensor:
        total = x + r
        return F.rms_norm(total, (6,)).cumsum(0) * total

    assert_trains_the_same(Model(forward), *leaves(2))
    assert backward_calls[0].steps == "store rms_norm"
    x, r = leaves(2)
    fused = fuse(Model(lambda m, x, r: F.layer_norm(x + r, (6,))))
    assert kept_bytes(lambda: fused(x, r)) == x.nbytes


def test_a_linear_is_not_computed_again_and_keeps_its_dtype(backward_calls: list[Any]) -> None:
    model, x = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Mish()), torch.randn(4, 6).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        fused = fuse(model, strict=True)
        assert kept_bytes(lambda: fused(x)) == 2 * (4 * 6 + 6 * 8 + 4 * 8) + model[0].bias.nbytes
        y = fused(x)
    y.sum().backward()
    assert [call.steps for call in backward_calls] == ["gelu mish", "linear"]


def test_linears_stay_with_pytorch_and_the_report_says_so(backward_calls: list[Any]) -> None:
    fused = assert_trains_the_same(block().eval(), *leaves(1))
    assert [call.steps for call in backward_calls[:2]] == ["mish batch_norm silu", "layer_norm"]
    assert chains(fused) == ["layer_norm", "mish batch_norm silu"]
    assert [entry.operations for entry in report(fused).left] == [("linear",)]


def test_what_would_keep_more_than_pytorch_is_left_to_it(backward_calls: list[Any]) -> None:
    for forward in (lambda m, x, r: F.silu(x, True), lambda m, x, r: x + r - 1):
        fused = assert_trains_the_same(Model(forward), *leaves(2))
        assert "nothing to gain" in report(fused).left[0].reason
    assert not backward_calls


def test_a_sum_of_terms_keeps_nothing(backward_calls: list[Any]) -> None:
    fused = assert_trains_the_same(Model(lambda m, x, r: (x - r + 1).mean(0)), *leaves(2))
    assert {call.steps for call in backward_calls} == {"sub add mean"}
    assert kept_bytes(lambda: fused(*leaves(2))) == 0


def test_tensors_are_freed_without_the_garbage_collector() -> None:
    fused, (x, r) = fuse(Model(lambda m, x, r: F.layer_norm(x + r, (6,)) * r)), leaves(2)
    fused(x, r)
    gc.disable()
    try:
        r = r * 2
        y = fused(x, r)
        alive = weakref.ref(r.untyped_storage()), weakref.ref(y.untyped_storage())
        del r, y
        assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()


# What is computed


def test_only_what_is_needed_is_computed(backward_calls: list[Any]) -> None:
    def forward(m: Model, x: Tensor) -> Any:
        first = F.silu(x)
        second = first * m.w
        return m.norm(second), second.t(), first.t()

    model = Model(forward, w=parameter(6), norm=nn.LayerNorm(6))
    model.norm.bias.requires_grad_(False)
    third, second, first = fuse(model)(torch.randn(4, 6))
    assert [y.requires_grad for y in (first, second, third)] == [False, True, True]
    second.sum().backward(retain_graph=True)
    assert model.norm.weight.grad is None
    assert_close(model.w.grad, first.sum(1))
    third.sum().backward()
    calls = [(call.steps, len(call.gradients)) for call in backward_calls]
    assert calls == [("silu round_to mul", 1), ("silu round_to mul round_to layer_norm", 2)]


def test_dy_is_read_where_it_lies(backward_calls: list[Any]) -> None:
    (x,) = leaves(1)
    for dy in (torch.randn(6).expand(4, 6), torch.randn(6, 12)[:, ::3].t()):
        ours, theirs = (torch.autograd.grad(m.gelu(x), x, dy) for m in (NF, F))
        assert_close(*ours, *theirs)
        assert (backward_calls[-1].dy.data_ptr(), backward_calls[-1].dy.stride()) == (
            dy.data_ptr(),
            dy.stride(),
        )


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y.sgn(),
        lambda y: F.embedding(torch.tensor([1, 1, 3]), y, sparse=True),
        lambda y: torch._neg_view(y),
    ],
    ids=["zero", "sparse", "negated"],
)
def test_gradients_that_have_no_plain_memory(after: Callable[[Tensor], Tensor]) -> None:
    (x,) = leaves(1)
    y = x.detach().requires_grad_()
    (dy,) = torch.autograd.grad(after(y).sum(), y)
    (ours,) = torch.autograd.grad(after(NF.silu(x)).sum(), x)
    assert_close(ours, *torch.autograd.grad(F.silu(x), x, dy.to_dense().clone()))


@pytest.mark.parametrize(
    "same", [lambda h: h, lambda h: h.contiguous(), lambda h: h.cpu(), lambda h: (+h).flatten(1)]
)
def test_a_returned_value_has_its_whole_gradient(same: Callable[[Tensor], Tensor]) -> None:
    def forward(m: Model, x: Tensor) -> Any:
        y = F.layer_norm(h := F.gelu(x), (6,))
        return same(h), y

    (x,) = leaves(1)
    outcomes = [m(x) for m in (fuse(Model(forward)), Model(forward))]
    assert_same_tensors(*(torch.autograd.grad((y * x).sum(), h) for h, y in outcomes))


@ROUTES
def test_a_tensors_hook_sees_its_whole_gradient(route: Any) -> None:
    def forward(m: Model, x: Tensor) -> Tensor:
        y = m.norm(h := F.gelu(x)) * h.atan()
        h.register_hook(lambda gradient: 3 * gradient)
        return y

    model, inputs = Model(forward, norm=nn.LayerNorm(6)), leaves(1)
    other = copy.deepcopy(model)
    assert_same_tensors(train_step(route(other), other, inputs), train_step(model, model, inputs))


def test_running_statistics_may_move_before_backward() -> None:
    model, (x,) = block().eval(), leaves(1)
    wanted = [x, *model.parameters()]
    expected = torch.autograd.grad(model(x).square().sum(), wanted)
    fused = fuse(model)
    loss = fused(x).square().sum()
    fused.train()(x)
    assert_same_tensors(torch.autograd.grad(loss, wanted), expected)


def test_a_clamp_by_tensors_keeps_pytorchs_gradient_at_a_tie() -> None:
    x = torch.randn(4, 6)
    assert_trains_the_same(Model(lambda m, x, r: F.gelu(x.clamp(min=r)) * 2), x, x)


def test_an_empty_batch_gives_zero_gradients() -> None:
    assert_trains_the_same(nn.Sequential(nn.LayerNorm(6), nn.GELU()), torch.randn(0, 6))


# Higher derivatives


def penalty_gradients(module: Any, owner: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
    x = x.detach().requires_grad_()
    y = module(x * 1)
    (slope,) = torch.autograd.grad(sum(t.sin().sum() for t in tree_leaves(y)), x, create_graph=True)
    wanted = [x, *owner.parameters()]
    return slope, *torch.autograd.grad(slope.square().sum(), wanted, materialize_grads=True)


def stream(m: Model, x: Tensor) -> Any:
    total = x + m.linear(x)
    return F.silu(m.norm(total)) * total, total.t()


def overwrites(m: Model, x: Tensor) -> Tensor:
    y = (x * 2).tanh().cumsum(0)
    x.mul_(3)
    return F.gelu(x.add_(m.norm.bias)) * y


@ROUTES
@pytest.mark.parametrize(
    "forward",
    [
        stream,
        overwrites,
        lambda m, x: m.body(x),
        lambda m, x: m.norm(m.norm(x).tanh().cumsum(0)),  # the weight is also behind the input
        lambda m, x: NF.softmax(NF.layer_norm(x, (6,), m.norm.weight), 0) * x,
    ],
)
def test_a_double_backward_is_pytorchs(forward: Any, route: Any) -> None:
    model = randomized(Model(forward, norm=nn.LayerNorm(6), linear=nn.Linear(6, 6), body=block()))
    other, x, outcomes = copy.deepcopy(model), torch.randn(8, 6), []
    ours = route(other)
    assert profiled(lambda: outcomes.append(penalty_gradients(ours, other, x)))["normfuse::chain"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "NF", F)
        assert_same_tensors(outcomes[0], penalty_gradients(model, model, x), 1e-3)


def test_a_batch_of_gradients() -> None:
    model, (x,), dy = block(), leaves(1), torch.randn(3, 4, 6)
    outcomes = [m(x) for m in (fused_copy(model), model)]
    assert "Chain" in outcomes[0].grad_fn.name()
    assert_same_tensors(
        *(torch.autograd.grad(y, x, dy, is_grads_batched=True) for y in outcomes), 1e-4
    )


@pytest.mark.parametrize(("shape", "dim"), [((2, 8200), -1), ((2, 520, 3), 1), ((4, 6), -1)])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_only_a_long_softmax_keeps_records(
    name: str, shape: tuple[int, ...], dim: int, device: str
) -> None:
    model = Model(lambda m, x: getattr(x * 3, name)(dim) * 2)
    x = torch.randn(shape, device=device, requires_grad=True)
    fused = assert_trains_the_same(model, x)
    records = x.numel() // shape[dim] * 16 if shape[dim] > 6 else 0
    assert kept_bytes(lambda: fused(x)) == x.nbytes + records


@pytest.mark.parametrize("term", [(4, 3, 1), (3, 1), (1,), (4, 3, 5), (2, 1, 1, 1)])
@pytest.mark.parametrize("keepdim", [True, False])
def test_a_term_before_a_mean_has_pytorchs_gradient(
    term: tuple[int, ...], keepdim: bool, device: str
) -> None:
    model = Model(lambda m, x, b: (F.silu(x) + b).mean(-1, keepdim))
    assert_trains_the_same(model, *(torch.randn(s, device=device) for s in ((4, 3, 5), term)))


def test_a_batch_norm_and_the_modulation_after_it_are_one_chain(device: str) -> None:
    model = Model(lambda m, x, s: F.relu(m.norm(x) * (1 + s)), norm=nn.BatchNorm1d(6))
    fused = assert_trains_the_same(model.to(device), *(t.to(device) for t in leaves(2)))
    assert chains(fused) == ["batch_norm add mul relu"]


def test_a_reader_of_running_statistics_sees_them_moved(device: str) -> None:
    model = Model(lambda m, x: m.norm(x) * (1 + m.norm.running_mean), norm=nn.BatchNorm1d(6))
    assert_trains_the_same(model.to(device), torch.randn(4, 6, device=device))


@pytest.mark.parametrize("gate", [(4, 3, 1), (3, 1), (5,), (1, 3, 5), ()])
@pytest.mark.parametrize(
    "norm", [lambda h: h, lambda h: h.softmax(-1) * 2], ids=["none", "softmax"]
)
def test_functions_of_small_operands_have_pytorchs_gradients(
    gate: tuple[int, ...], norm: Any, device: str
) -> None:
    model = Model(lambda m, x, s, t: norm(x.tanh() * torch.sigmoid(s * 2) + F.gelu(t)) * s)
    shapes = (4, 3, 5), gate, (3, 1)
    assert_trains_the_same(model, *(torch.randn(shape, device=device) for shape in shapes))


def test_a_reader_of_their_memory_sees_running_statistics_moved() -> None:
    def forward(m: Model, x: Tensor, start: Tensor) -> Any:
        whole = start.detach() * 1
        y = F.batch_norm(x, whole.view(6), torch.ones(6), training=True, momentum=1.0)
        return y.relu() * (whole + 1)

    assert_trains_the_same(Model(forward), torch.randn(4, 6), torch.randn(1, 6))
