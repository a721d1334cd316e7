"""A chain that returns a value from its middle adds the caller's gradient of it in its own pass."""

import gc
import weakref
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from models import kept_bytes
from support import (
    Model,
    assert_same_tensors,
    assert_trains_the_same,
    fused_copy,
    leaves,
    parameter,
    profiled,
    randomized,
)
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("training")


def add_layer_norm(m: Model, x: Tensor, r: Tensor) -> Any:
    h = x + r
    return m.norm(h), h


def add_rms_norm_by_hand(m: Model, x: Tensor, r: Tensor) -> Any:
    h = x + r
    return m.w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)), h


def gate_softmax(m: Model, x: Tensor, r: Tensor) -> Any:
    h = F.silu(x) * r
    return F.softmax(h * m.w, -1), h


def norm_plus_its_input(m: Model, x: Tensor, r: Tensor) -> Any:
    h = x * r
    return F.gelu(m.norm(h)) + h, h


def modulated_norm(m: Model, x: Tensor, r: Tensor) -> Any:
    h = x + r
    return m.norm(h) * m.w.cumsum(0), h


def clamp_rms_norm(m: Model, x: Tensor, r: Tensor) -> Any:
    h = x.clamp(-0.7, 0.7)
    return F.rms_norm(h, (6,), m.w) * r, h


def weight_in_both_parts(m: Model, x: Tensor, r: Tensor) -> Any:
    h = F.mish(x * m.w) / (2 + r.abs())
    return m.norm(h) * m.w + r, h


def lone_softmax_of_a_sum(m: Model, x: Tensor, r: Tensor) -> Any:
    h = x + r
    return F.softmax(h, -1), h


def lone_activation_before_a_norm(m: Model, x: Tensor, r: Tensor) -> Any:
    h = F.leaky_relu(x, 0.2)
    return m.norm(h) * r, h


def scale_before_a_softmax(m: Model, x: Tensor, r: Tensor) -> Any:
    h = x * r.detach()
    return F.softmax(h, -1), h


def scale_before_a_norm(m: Model, x: Tensor, r: Tensor) -> Any:
    h = x * m.w.detach()
    return m.norm(h) * r, h


def two_norms(m: Model, x: Tensor, r: Tensor) -> Any:
    h = m.norm(x * r)
    return F.rms_norm(h, (6,), m.w), h


def difference_after_a_gate(m: Model, x: Tensor, r: Tensor) -> Any:
    h = F.silu(x) * r
    return h - r - m.w, h


def sigmoid_of_a_product(m: Model, x: Tensor, r: Tensor) -> Any:
    h = torch.sigmoid(x * r)
    return F.silu(h + r) * m.w, h


def relu_of_a_sum(m: Model, x: Tensor, r: Tensor) -> Any:
    h = torch.relu(x + r)
    return m.norm(h) * r, h


FORWARDS = [add_layer_norm, add_rms_norm_by_hand, gate_softmax, norm_plus_its_input, modulated_norm]
FORWARDS += [clamp_rms_norm, lone_softmax_of_a_sum, lone_activation_before_a_norm]


@pytest.fixture(params=FORWARDS)
def model(request: pytest.FixtureRequest, device: str) -> nn.Module:
    return randomized(Model(request.param, norm=nn.LayerNorm(6), w=parameter(6))).to(device)


class Call:
    def __init__(self, module: nn.Module, through: Any = None) -> None:
        torch.manual_seed(1)
        x, r, self.dy, self.dh = torch.randn(4, 5, 6).to(module.w.device)
        self.inputs = [x.requires_grad_(), r.requires_grad_()]
        self.leaves = [*self.inputs, *module.parameters()]
        module.zero_grad()
        self.y, self.h = through(module, x, r) if through else module(x, r)

    def backward(self, **options: Any) -> list[Any]:
        torch.autograd.backward([self.y, self.h], [self.dy, self.dh], **options)
        return [leaf.grad for leaf in self.leaves if leaf.grad is not None]

    def grad(self, *tensors: Any, **options: Any) -> list[Any]:
        outputs, given = [self.y, self.h], [self.dy, self.dh]
        found = torch.autograd.grad(outputs, tensors, given, allow_unused=True, **options)
        return [gradient for gradient in found if gradient is not None]


def by_hook(call: Call, register: Any) -> list[Any]:
    seen = []

    def hook(*gradients: Any) -> None:
        seen.append(gradients[-1][0] if type(gradients[-1]) is tuple else gradients[-1])

    register(call.h)(hook)
    return call.backward() + seen


def scaled_by_a_hook(call: Call) -> list[Any]:
    call.h.register_hook(lambda gradient: gradient * 3)
    return call.backward()


def retained(call: Call) -> list[Any]:
    call.h.retain_grad()
    return [*call.backward(), call.h.grad]


def penalty(call: Call) -> list[Any]:
    (dx,) = call.grad(call.inputs[0], create_graph=True)
    tensors = [call.h, *call.inputs]  # after a difference, no gradient depends on h
    return list(torch.autograd.grad(dx.square().sum(), tensors, materialize_grads=True))


def loss_and_penalty(call: Call) -> list[Any]:
    loss = (call.y * call.dy + call.h * call.dh).sum()
    (dx,) = torch.autograd.grad(loss, call.inputs[0], create_graph=True)
    (loss + dx.square().mean()).backward()
    return [leaf.grad for leaf in call.leaves if leaf.grad is not None]


def only(call: Call, name: str) -> list[Any]:
    getattr(call, name).backward(call.dy)
    return [leaf.grad for leaf in call.leaves if leaf.grad is not None]


def with_hooks_on_weights(call: Call) -> list[Any]:
    def scale(weight: Tensor) -> None:
        weight.grad *= 2

    handles = [weight.register_hook(lambda gradient: gradient * 3) for weight in call.leaves[2:]]
    handles += [weight.register_post_accumulate_grad_hook(scale) for weight in call.leaves[2:]]
    gradients = only(call, "h")
    for handle in handles:
        handle.remove()
    return gradients


def weights_and_then_a_branch(call: Call) -> list[Any]:
    branch = call.h.exp().sum()
    found = torch.autograd.grad(call.y.square().sum() + branch, call.leaves[2:], allow_unused=True)
    branch.backward()
    return [*(gradient for gradient in found if gradient is not None), call.inputs[0].grad]


def batched(call: Call) -> list[Any]:
    given = [torch.stack([call.dy, call.dh]), torch.stack([call.dh, call.dy])]
    return list(torch.autograd.grad([call.y, call.h], call.inputs, given, is_grads_batched=True))


WAYS = {
    "backward": Call.backward,
    "leaves": lambda c: c.grad(*c.leaves),
    "weights": lambda c: c.grad(*c.leaves[2:]),
    "the value": lambda c: c.grad(c.h),
    "the value and leaves": lambda c: c.grad(c.h, *c.leaves),
    "its edge": lambda c: c.grad(torch.autograd.graph.get_gradient_edge(c.h), *c.leaves),
    "as an input": lambda c: [*c.backward(inputs=[c.h, *c.leaves]), c.h.grad],
    "hook": lambda c: by_hook(c, lambda h: h.register_hook),
    "node's hook": lambda c: by_hook(c, lambda h: h.grad_fn.register_hook),
    "node's prehook": lambda c: by_hook(c, lambda h: h.grad_fn.register_prehook),
    "changing hook": scaled_by_a_hook,
    "retain_grad": retained,
    "penalty": penalty,
    "loss and penalty": loss_and_penalty,
    "y alone": lambda c: only(c, "y"),
    "the value alone": lambda c: only(c, "h"),
    "batched": batched,
    "hooks on weights": with_hooks_on_weights,
    "weights, then a branch": weights_and_then_a_branch,
    "inputs": lambda c: c.grad(*c.inputs),
    "again": lambda c: c.grad(*c.leaves, retain_graph=True) + c.grad(c.h, *c.leaves),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_gradient_is_pytorchs(model: nn.Module, way: str) -> None:
    assert_same_tensors(WAYS[way](Call(fused_copy(model))), WAYS[way](Call(model)))


@pytest.mark.parametrize("forward", [weight_in_both_parts, two_norms, scale_before_a_norm])
@pytest.mark.parametrize("way", [way for way in WAYS if "branch" not in way])
def test_the_first_part_may_have_weights(forward: Any, way: str, device: str) -> None:
    model = randomized(Model(forward, norm=nn.LayerNorm(6), w=parameter(6))).to(device)
    assert_same_tensors(WAYS[way](Call(fused_copy(model))), WAYS[way](Call(model)))


@pytest.mark.parametrize("forward", [difference_after_a_gate, sigmoid_of_a_product, relu_of_a_sum])
@pytest.mark.parametrize("way", WAYS)
def test_a_part_may_only_subtract_or_end_in_a_result_that_pytorch_keeps(
    forward: Any, way: str, device: str
) -> None:
    model = randomized(Model(forward, norm=nn.LayerNorm(6), w=parameter(6))).to(device)
    assert_same_tensors(WAYS[way](Call(fused_copy(model))), WAYS[way](Call(model)))


@pytest.mark.parametrize("way", ["backward", "leaves"])
def test_autograd_adds_nothing(model: nn.Module, way: str) -> None:
    call = Call(fused_copy(model))
    counts = profiled(lambda: WAYS[way](call))
    assert counts["aten::add"] + counts["aten::add_"] == 0


@pytest.mark.parametrize(
    "forward",
    [
        *(gate_softmax, clamp_rms_norm, weight_in_both_parts),
        *(lone_activation_before_a_norm, scale_before_a_softmax),
        *(difference_after_a_gate, sigmoid_of_a_product),
    ],
)
def test_a_pointwise_first_part_takes_no_pass_of_its_own(forward: Any, device: str) -> None:
    model = randomized(Model(forward, norm=nn.LayerNorm(6), w=parameter(6))).to(device)
    counts = profiled(Call(fused_copy(model)).backward)
    assert sum(n for name, n in counts.items() if name.startswith("normfuse::chain_backward")) == 1
    assert counts["aten::neg"] == 0


def widened_sum(m: Model, x: Tensor, r: Tensor) -> Any:
    h = F.gelu(x.float()) * 0.5 + (r if m.is_exposed else r @ m.w)
    return m.norm(h).to(x.dtype), h


@pytest.mark.parametrize("is_exposed", [False, True])
def test_a_wide_sum_keeps_its_narrow_term_for_one_pass(is_exposed: bool, device: str) -> None:
    """Unless the caller may overwrite that term, as PyTorch lets it."""
    w = nn.Parameter(torch.randn(6, 6).bfloat16(), requires_grad=False)
    model = randomized(Model(widened_sum, norm=nn.LayerNorm(6), w=w, is_exposed=is_exposed))
    x, r = torch.randn(2, 40, 6).to(device, torch.bfloat16).requires_grad_()
    fused = assert_trains_the_same(model.to(device), x, r, tolerance=2e-2)
    assert kept_bytes(lambda: fused(x * 1, r * 1)) <= kept_bytes(lambda: model(x * 1, r * 1))
    y, h = fused(x * 1, term := r * 1)
    if is_exposed:
        term.zero_()
    counts = profiled((y.sum() + h.sum()).backward)
    assert counts["normfuse::chain_backward"] == 1 + is_exposed


def test_a_first_part_that_keeps_no_input_can_join_the_second(device: str) -> None:
    model = Model(scale_before_a_softmax, w=parameter(6)).to(device)
    assert_same_tensors(Call(fused_copy(model)).backward(), Call(model).backward())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_under_a_checkpoint(model: nn.Module, use_reentrant: bool) -> None:
    def through(*call: Any) -> Any:
        return checkpoint(*call, use_reentrant=use_reentrant)

    assert_same_tensors(Call(fused_copy(model), through).backward(), Call(model).backward())


def test_the_value_is_freed_after_backward(model: nn.Module) -> None:
    fused = fused_copy(model)
    Call(fused)
    gc.disable()
    try:
        call = Call(fused)
        call.backward()
        value = weakref.ref(call.h)
        del call.h
        assert value() is None
    finally:
        gc.enable()


def test_the_value_alone_reaches_no_later_operand() -> None:
    def forward(m: Model, x: Tensor, r: Tensor, scale: Tensor) -> Any:
        h = x + r
        return m.norm(h) * scale, h

    fused = fused_copy(Model(forward, norm=nn.LayerNorm(6)))
    x, r, source = (torch.randn(4, 6, requires_grad=True) for _ in range(3))
    y, h = fused(x, r, source.exp())
    h.sum().backward()
    y.sum().backward()  # the exponential has not yet freed what it keeps
    assert source.grad is not None


@pytest.mark.parametrize("adds", [False, True])
def test_a_second_derivative_reaches_a_value_that_pytorch_keeps(adds: bool) -> None:
    def forward(m: Model, x: Tensor, r: Tensor) -> Any:
        h = torch.tanh(x + r if adds else x)
        return F.gelu(m.norm(h) * r), h

    model = randomized(Model(forward, norm=nn.LayerNorm(6), w=parameter(6)))
    assert_same_tensors(penalty(Call(fused_copy(model))), penalty(Call(model)))


def test_a_weight_may_get_other_memory_before_backward() -> None:
    model = randomized(Model(add_layer_norm, norm=nn.LayerNorm(6)))
    inputs, found = leaves(2), []
    for module in (fused_copy(model), model):
        y, h = module(*inputs)
        weight = module.norm.weight
        old, weight.data = weight.data, weight.data.clone()
        old.fill_(torch.nan)
        found.append(torch.autograd.grad((y.sin() + h.sin()).sum(), [*inputs, weight]))
    assert_same_tensors(*found, 1e-4)


def test_backward_may_be_called_under_torch_compile() -> None:
    model = randomized(Model(add_layer_norm, norm=nn.LayerNorm(6)))
    for module in (fused := fused_copy(model), model):
        torch.manual_seed(0)
        y, h = module(*leaves(2))
        torch.compile(lambda loss: loss.backward(), backend="eager")((y.sin() + h.sin()).sum())
    assert_same_tensors(fused.norm.weight.grad, model.norm.weight.grad, 1e-4)
