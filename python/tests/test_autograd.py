"""Fused models under autograd: what they keep, what they compute, and what they go along with."""

import copy
import gc
import weakref
from collections.abc import Callable
from typing import Any

import models
import normfuse as nf
import pytest
import torch
import torch.nn.functional as F
from models import kept_bytes
from normfuse.torch import functional as NF
from normfuse.torch import fuse, report
from support import (
    Model,
    assert_close,
    assert_same_tensors,
    assert_trains_the_same,
    parameter,
    randomized,
    train_step,
)
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("training")


def block() -> nn.Module:
    layers = [nn.LayerNorm(6), nn.Linear(6, 6), nn.Mish(), nn.BatchNorm1d(6), nn.SiLU()]
    return randomized(nn.Sequential(*layers))


def leaves(count: int, *shape: int) -> list[Tensor]:
    return [torch.randn(shape or (4, 6), requires_grad=True) for _ in range(count)]


def compiled(model: nn.Module) -> Any:
    torch.compiler.reset()
    return torch.compile(model, backend="normfuse")


ROUTES = pytest.mark.parametrize("route", [fuse, compiled], ids=["fuse", "compile"])


# What is kept


@pytest.mark.parametrize("by_hand", [True, False])
def test_w4s_tail_keeps_at_most_40_percent_of_eagers_memory(by_hand: bool) -> None:
    model, x = models.W4(256), torch.randn(1024, 256, requires_grad=True)
    model.linear = nn.Identity()
    if not by_hand:  # F.silu keeps less
        model = Model(lambda m, x: F.silu(F.silu(m.w4.norm(x)) * m.w4.scale), w4=model)
    ours, records = kept_bytes(lambda: fuse(model)(x)), 1024 * 8 * 16
    assert ours == x.nbytes + records + sum(p.nbytes for p in model.parameters())
    assert ours <= 0.4 * kept_bytes(lambda: model(x))


def test_a_residual_keeps_its_sum_and_shares_one_gradient(backward_calls: list[Any]) -> None:
    def forward(m: Model, x: Tensor, r: Tensor) -> Tensor:
        total = x + r
        return F.rms_norm(total, (6,)).cumsum(0) * total

    assert_trains_the_same(Model(forward), *leaves(2))
    assert backward_calls[0].steps == "store rms_norm"
    x, r = leaves(2)
    fused = fuse(Model(lambda m, x, r: F.layer_norm(x + r, (6,))))
    assert kept_bytes(lambda: fused(x, r)) == x.nbytes + 4 * 16


def test_a_linear_is_not_computed_again_and_keeps_its_dtype(backward_calls: list[Any]) -> None:
    model, x = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Mish()), torch.randn(4, 6).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        fused = fuse(model, strict=True)
        assert kept_bytes(lambda: fused(x)) == 2 * (4 * 6 + 6 * 8 + 4 * 8) + model[0].bias.nbytes
        y = fused(x)
    y.sum().backward()
    assert [call.steps for call in backward_calls] == ["gelu mish", "linear"]


def test_what_would_keep_more_than_pytorch_is_left_to_it(backward_calls: list[Any]) -> None:
    for forward in (lambda m, x, r: x.softmax(1), lambda m, x, r: (x + r - 1).sum(0)):
        fused = assert_trains_the_same(Model(forward), *leaves(2))
        assert "nothing to gain" in report(fused).left[0].reason
    assert not backward_calls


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


# Writes in place


def written_later(m: Model, x: Tensor, r: Tensor) -> Tensor:
    h = (x * 2).tanh().cumsum(0)
    x.view(-1)[:3] = 5
    return h * x


def residual_in_place(m: Model, x: Tensor, r: Tensor) -> Tensor:
    x += r
    return F.layer_norm(x, (6,), m.w)


def stream_in_place(m: Model, x: Tensor, r: Tensor) -> Tensor:
    h = x + r
    for _ in range(2):
        h += (h * 2).sigmoid().cumsum(0)
    return h


def after_a_linear(m: Model, x: Tensor, r: Tensor) -> Tensor:
    h = F.linear(x, r)
    h += m.w
    return F.hardswish(h, inplace=True)


def on_a_view(m: Model, x: Tensor, r: Tensor) -> Tensor:
    h = x * r
    h[1:].mul_(m.w).tanh_()
    return h.cumsum(0)


def kept_by_the_model(m: Model, x: Tensor, r: Tensor) -> Tensor:
    h = x @ r
    row = h[0]
    return h.add_(m.w).sigmoid_().cumsum(0) * row


def reads_its_own_write(m: Model, x: Tensor, r: Tensor) -> Tensor:
    row = x[1]
    return x.mul_(2).add(row).tanh()


@ROUTES
@pytest.mark.parametrize(
    "forward",
    [
        written_later,
        residual_in_place,
        stream_in_place,
        after_a_linear,
        on_a_view,
        kept_by_the_model,
        reads_its_own_write,
    ],
)
def test_in_place_forms(forward: Any, route: Any, backward_calls: list[Any]) -> None:
    model, inputs = Model(forward, w=parameter(6)), leaves(2, 6, 6)
    other = copy.deepcopy(model)
    assert_same_tensors(train_step(route(other), other, inputs), train_step(model, model, inputs))
    assert backward_calls or forward is reads_its_own_write


def test_a_write_that_nothing_can_see_costs_no_copy() -> None:
    fused = fuse(Model(after_a_linear, w=parameter(6)))
    assert "Chain" in fused(*leaves(2, 6, 6)).grad_fn.name()


@pytest.mark.parametrize("changed", range(3))
def test_a_change_to_what_is_kept_raises(changed: int) -> None:
    tensors = [*(leaf * 1 for leaf in leaves(2)), parameter(6)]
    y = fuse(Model(lambda m, x, r, w: F.rms_norm(x, (6,), w) + r))(*tensors)
    tensors[changed].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_outputs_may_be_changed_afterwards() -> None:
    def forward(m: Model, x: Tensor, r: Tensor) -> Any:
        h = F.silu(x) * r
        return F.gelu(h + 1), h.view(-1)

    def changed(module: nn.Module) -> Callable[..., Any]:
        return lambda *inputs: [y.mul_(3) for y in module(*inputs)]

    model, inputs = Model(forward), leaves(2)
    assert_same_tensors(*(train_step(changed(m), m, inputs) for m in (fuse(model), model)))


def test_an_operand_from_inference_mode() -> None:
    with torch.inference_mode():
        mask = torch.randn(6)
    model = Model(lambda m, x: (x + mask).softmax(1))
    assert_same_tensors(*(train_step(m, m, [torch.eye(6)]) for m in (fuse(model), model)))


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


def test_a_returned_value_has_its_whole_gradient() -> None:
    model, (x,) = Model(lambda m, x: (h := F.gelu(x), F.layer_norm(h, (6,)))), leaves(1)
    outcomes = [m(x) for m in (fuse(model), model)]
    assert_same_tensors(*(torch.autograd.grad((y * x).sum(), h) for h, y in outcomes))


def test_a_clamp_by_tensors_keeps_pytorchs_gradient_at_a_tie() -> None:
    x = torch.randn(4, 6)
    assert_trains_the_same(Model(lambda m, x, r: F.gelu(x.clamp(min=r)) * 2), x, x)


def test_an_empty_batch_gives_zero_gradients() -> None:
    assert_trains_the_same(nn.Sequential(nn.LayerNorm(6), nn.GELU()), torch.randn(0, 6))


@ROUTES
def test_a_double_backward_raises(route: Any) -> None:
    (x,) = leaves(1)
    for y in (route(block())(x), NF.tanh(x)):
        with pytest.raises(nf.UnsupportedError, match="double backward"):
            torch.autograd.grad(y.sum(), x, create_graph=True)


# What it goes along with


@ROUTES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(dtype: torch.dtype, route: Any, device: str) -> None:
    model = nn.Sequential(*block()[:2], nn.GELU(), nn.Linear(6, 6), nn.LayerNorm(6)).to(device)
    other, x = copy.deepcopy(model), torch.randn(64, 6, device=device)
    cast = torch.autocast(device, dtype)
    outcomes = train_step(cast(route(other)), other, [x]), train_step(cast(model), model, [x])
    assert_same_tensors(*outcomes, 16 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("cause", ["scale", "one element"])
def test_a_grad_scaler_sees_every_overflow(cause: str, strict: bool, device: str) -> None:
    model = block().to(device)
    optimizer, before = torch.optim.SGD(model.parameters(), 1.0), model[0].weight.clone()
    scaler = torch.amp.GradScaler(device, 2.0**30 if cause == "scale" else 4.0)
    scale, weights = scaler.get_scale(), torch.ones(4, 6, device=device)
    weights[2, 3] = 1.0 if cause == "scale" else 2.0**20
    with torch.autocast(device, torch.float16):
        y = fuse(model, strict)(torch.randn(4, 6, device=device))
    assert y.dtype == torch.float16
    scaler.scale((y * weights).sum()).backward()
    assert not any(p.grad.isfinite().all() for p in model.parameters())
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() < scale
    assert torch.equal(model[0].weight, before)


@ROUTES
@pytest.mark.filterwarnings("error:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("place", ["inside", "outside"])
def test_checkpoints(place: str, reentrant: bool, route: Any, backward_calls: list[Any]) -> None:
    def checkpointed(module: Any) -> Callable[[Tensor], Tensor]:
        return lambda x: checkpoint(module, x, use_reentrant=reentrant)

    body = nn.Sequential(nn.LayerNorm(6), nn.GELU(), nn.Dropout(), nn.GroupNorm(2, 6), nn.SiLU())
    model, (x,) = randomized(body), leaves(1)
    if place == "inside":
        model = Model(lambda m, x: checkpoint(m.body, x, use_reentrant=reentrant), body=body)
    other = copy.deepcopy(model)
    ours, theirs = route(other), model
    if place == "outside":
        ours, theirs = checkpointed(ours), checkpointed(theirs)
    assert_same_tensors(train_step(ours, other, [x]), train_step(theirs, model, [x]))
    assert [call.steps for call in backward_calls] == ["group_norm silu", "layer_norm gelu"]
    if route is fuse:
        assert kept_bytes(lambda: ours(x)) == x.nbytes


def test_a_checkpoint_of_a_closure_is_not_traced_away() -> None:
    def forward(m: Model, x: Tensor) -> Tensor:
        return checkpoint(lambda: m.body(x), use_reentrant=False)

    fused, (x,) = assert_trains_the_same(Model(forward, body=block()), *leaves(1)), leaves(1)
    assert kept_bytes(lambda: fused(x)) == 0


def test_saved_tensor_hooks_see_all_that_is_kept() -> None:
    model, x = block(), torch.randn(4, 6)
    other = copy.deepcopy(model)
    hooks = (lambda tensor: tensor.detach().numpy().copy(), torch.from_numpy)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        ours = train_step(fuse(other, strict=True), other, [x])
    assert_same_tensors(ours, train_step(model, model, [x]))


def test_backward_hooks_run_even_if_added_later() -> None:
    model, (x,) = block(), leaves(1)
    fused, seen = fuse(model), []
    fused(x)
    for register in (
        model[3].register_full_backward_hook,
        model[3].register_full_backward_pre_hook,
        nn.modules.module.register_module_full_backward_hook,
    ):
        with register(lambda m, *g: seen.append(g) if isinstance(m, nn.BatchNorm1d) else None):
            for module in (fused, model):
                (module(x) * x).sum().backward()
        assert_same_tensors(seen.pop(), seen.pop())


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return -dy


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.body(Reverse.apply(x)),
        lambda m, x: m.body(x) * Reverse.apply(m.w),
        lambda m, x: m.body(x.detach()) * m.w.detach() + x,
        lambda m, x: m.body(NF.gelu(x)),
    ],
)
def test_a_models_own_gradient_rules_hold(forward: Any, backward_calls: list[Any]) -> None:
    assert_trains_the_same(Model(forward, body=block(), w=parameter(6)), torch.randn(9, 6))
    assert backward_calls


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_functional_works_inside_a_compiled_model() -> None:
    model = Model(lambda m, x: NF.layer_norm(x.cos(), (6,), m.w).sin(), w=parameter(6))
    other, x = copy.deepcopy(model), torch.randn(4, 6)
    assert_same_tensors(train_step(compiled(other), other, [x]), train_step(model, model, [x]))
