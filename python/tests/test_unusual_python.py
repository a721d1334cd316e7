"""Python that Dynamo would change the meaning of, and models that change after `fuse`."""

import contextlib
import copy
import functools
import gc
import inspect
import logging
import pickle
import random
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import fuse, report
from support import (
    assert_close,
    assert_same_tensors,
    chains,
    fused_copy,
    leaves,
    module_with,
    parameter,
    profiled,
)
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError, checkpoint
from torch.utils.flop_counter import FlopCounterMode


def with_norm(forward: Any, **attributes: Any) -> nn.Module:
    return module_with(forward, norm=nn.LayerNorm(6), **attributes)


def draws_once(self: Any, x: Tensor) -> Tensor:
    return self.norm(x).tanh() * random.random()


def draws_around_a_branch(self: Any, x: Tensor) -> Tensor:
    y = self.norm(x) + random.uniform(0, 1)
    return y.tanh() if random.random() < 0.5 else y * random.randint(1, 5)


def draws_from_its_own(self: Any, x: Tensor) -> Tensor:
    return self.norm(x).tanh() * self.generator.random()


@pytest.mark.parametrize("forward", [draws_once, draws_around_a_branch, draws_from_its_own])
def test_pythons_random_numbers_come_in_the_same_order(forward: Any) -> None:
    model, x = with_norm(forward, generator=random.Random(4)), torch.randn(4, 6)
    fused, outcomes = fused_copy(model), []
    for module in (fused, model):
        random.seed(2)
        results = [module(x) for _ in range(5)]
        outcomes.append((results, torch.tensor([random.random(), module.generator.random()])))
    assert_same_tensors(*outcomes)
    assert chains(fused)


def excepts(self: Any, x: Tensor, index: Tensor) -> Tensor:
    try:
        return self.norm(x).tanh()[index]
    except IndexError:
        return x * 2


def suppresses(self: Any, x: Tensor, index: Tensor) -> Tensor:
    with contextlib.suppress(IndexError):
        x = self.norm(x).tanh()[index]
    return x * 2


@pytest.mark.parametrize("forward", [excepts, suppresses])
def test_a_handler_gets_an_error_that_depends_on_values(forward: Any) -> None:
    model, x = with_norm(forward), torch.randn(4, 6)
    fused = fused_copy(model)
    for index in torch.tensor([[1], [9], [2]]):
        assert_close(fused(x, index), model(x, index))


def test_a_forward_with_a_handler_is_fused_until_an_error() -> None:
    fused, x = fuse(with_norm(excepts)), torch.randn(4, 6)
    for index, is_fused in ((1, True), (1, True), (9, False), (2, True)):
        fused(x, torch.tensor([index]))
        assert "layer_norm tanh" in chains(fused)
        assert ("layer_norm" not in chains(fused)) == is_fused


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.add_(1),
        lambda x: x.data.add_(1),
        lambda x: torch._foreach_add_([x], 1),
        lambda x: torch.randn_like(x),
    ],
)
def test_what_comes_before_a_handled_error_is_done_once(write: Any) -> None:
    def forward(self: Any, x: Tensor, index: Tensor) -> Any:
        return write(x), excepts(self, x, index)

    outcomes = []
    for module in (fuse(with_norm(forward)), with_norm(forward)):
        torch.manual_seed(0)
        x = torch.zeros(4, 6)
        outcomes.append([module(x, torch.tensor([9]))[1], x, torch.rand(3)])
    assert_same_tensors(*outcomes)


def test_finally_runs_after_an_error() -> None:
    def forward(self: Any, x: Tensor, index: Tensor) -> Tensor:
        try:
            return self.norm(x).tanh()[index]
        finally:
            self.calls += 1

    fused, x = fuse(with_norm(forward, calls=0)), torch.randn(4, 6)
    fused(x, torch.tensor([1]))
    with pytest.raises(IndexError):
        fused(x, torch.tensor([9]))
    assert fused.calls == 2


def test_a_failed_assertion_keeps_its_class() -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        assert x.isfinite().all(), "not finite"
        return self.norm(x).tanh()

    fused = fuse(with_norm(forward))
    fused(torch.randn(4, 6))
    with pytest.raises(AssertionError, match="not finite"):
        fused(torch.full((4, 6), torch.inf))


def test_an_error_leaves_no_setting_switched() -> None:
    def forward(self: Any, x: Tensor, index: Tensor) -> Tensor:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return self.norm(x).tanh()[index]

    fused, x = fuse(with_norm(forward)), torch.randn(4, 6)
    fused(x, torch.tensor([1]))
    with pytest.raises(IndexError):
        fused(x, torch.tensor([9]))
    assert torch.backends.cuda.flash_sdp_enabled()


def test_lazy_layers_get_the_same_weights_and_are_fused_afterwards() -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        return self.norm(self.lazy(x) + torch.rand(6)).tanh()

    x, outcomes = torch.randn(4, 3), []
    for prepare in (lambda model: model, fuse):
        model = prepare(with_norm(forward, lazy=nn.LazyLinear(6)))
        torch.manual_seed(0)
        outcomes.append([model(x), model(x), model.lazy.weight])
    assert_same_tensors(*outcomes)
    assert any("layer_norm tanh" in chain for chain in chains(model))


def test_a_forward_that_is_bound_to_another_module_runs_on_that_ones_weights() -> None:
    model, other = nn.Sequential(nn.LayerNorm(6), nn.Tanh()), nn.LayerNorm(6)
    other.weight.data.fill_(3)
    model[0].forward = other.forward
    x = torch.randn(4, 6)
    assert_close(fuse(model)(x), other(x).tanh())


def test_new_code_and_defaults_of_a_forward_take_effect() -> None:
    def forward(self: Any, x: Tensor, scale: float = 2.0) -> Tensor:
        return self.norm(x).tanh() * scale

    def reloaded(self: Any, x: Tensor, scale: float = 2.0) -> Tensor:
        return self.norm(x).sigmoid() * scale

    fused, x = fuse(with_norm(forward)), torch.randn(4, 6)
    normalized = F.layer_norm(x, (6,))
    assert_close(fused(x), normalized.tanh() * 2)
    forward.__defaults__ = (5.0,)
    assert_close(fused(x), normalized.tanh() * 5)
    forward.__code__ = reloaded.__code__
    assert_close(fused(x), normalized.sigmoid() * 5)
    assert chains(fused) == ["layer_norm sigmoid mul"]


def test_a_decorator_sees_a_function() -> None:
    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def wrapper(*args: Any) -> Any:
            return function(*args) * (2 if inspect.isfunction(function) else 0)

        return wrapper

    fused = fuse(with_norm(decorate(lambda self, x: self.norm(x).tanh())))
    x = torch.randn(4, 6)
    assert_close(fused(x), F.layer_norm(x, (6,)).tanh() * 2)
    assert chains(fused) == ["layer_norm tanh"]


def test_an_early_return_at_the_first_call_does_not_end_fusing() -> None:
    fused = fuse(with_norm(lambda self, x, skip: x[0] if skip else self.norm(x).tanh()))
    for skip in (True, False):
        fused(torch.randn(4, 6), skip)
    assert chains(fused) == ["layer_norm tanh"]


@pytest.mark.usefixtures("training")
def test_a_recomputation_that_is_fused_otherwise_is_an_error() -> None:
    model = fuse(with_norm(lambda self, x: (x * x.flip(0)).sigmoid() * x.roll(1)))
    (x,) = leaves(1)
    y = checkpoint(model, x, use_reentrant=False)
    with pytest.raises(CheckpointError), FlopCounterMode(display=False):
        y.sum().backward()


@pytest.mark.usefixtures("training")
def test_the_report_is_whole_after_a_checkpointed_backward() -> None:
    model = fuse(with_norm(lambda self, x: F.gelu(self.norm(x).tanh().roll(1) * x).flip(0)))
    y = checkpoint(model, *leaves(1), use_reentrant=False)
    before = report(model)
    y.sum().backward()
    assert len(before.fused) == 2 and report(model) == before


def added_bias(self: Any, x: Tensor) -> Tensor:
    return F.gelu(x + self.weight)


def scaled(self: Any, x: Tensor) -> Tensor:
    return F.gelu(x.detach() * self.weight)


@pytest.mark.parametrize("forward", [added_bias, scaled])
@pytest.mark.usefixtures("training")
def test_a_parameter_that_pytorch_does_not_keep_may_move_before_backward(forward: Any) -> None:
    model, outcomes = module_with(forward, weight=parameter(6)), []
    fused, (x,) = fused_copy(model), leaves(1)
    for module in (fused, model):
        y = module(x)
        with torch.no_grad():
            module.weight.add_(1)
        outcomes.append(torch.autograd.grad(y.sum(), module.weight))
    assert_same_tensors(*outcomes)
    assert chains(fused)


@pytest.mark.usefixtures("training")
def test_a_write_through_any_view_is_seen() -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        wide = x.roll(1) @ x.T
        y = F.gelu(wide + 1)
        wide.diagonal().zero_()
        return y + wide

    model, (x,) = module_with(forward), leaves(1)
    gradients = [torch.autograd.grad(m(x).sum(), x) for m in (fused_copy(model), model)]
    assert_same_tensors(*gradients)


def test_a_negative_zero_is_not_zero() -> None:
    fused = fuse(module_with(lambda self, x, scale: x.exp() * scale))
    for scale in (1.0, 2.0, 0.0, -0.0):
        assert fused(torch.ones(3), scale).signbit().all() == (str(scale) == "-0.0")


def test_a_bad_dropout_rate_is_an_error_in_eval_too() -> None:
    fused = fuse(with_norm(lambda self, x: F.dropout(self.norm(x), 1.5, False).tanh()))
    with pytest.raises(ValueError, match="probability"):
        fused(torch.randn(4, 6))


class Owner(nn.LayerNorm):
    released = 0

    def __del__(self) -> None:
        Owner.released += 1


def test_copying_finalizes_nothing() -> None:
    model = fuse(Owner(6))
    gc.collect()
    before = Owner.released
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    gc.collect()
    assert Owner.released == before and all(type(made) is Owner for made in copies)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no jit.trace")
def test_jit_trace_before_the_first_call_does_not_end_fusing() -> None:
    fused, x = fuse(with_norm(lambda self, x: self.norm(x).tanh())), torch.randn(4, 6)
    assert_close(torch.jit.trace(fused, x, check_trace=False)(x), F.layer_norm(x, (6,)).tanh())
    fused(x)
    assert profiled(lambda: fused(x))["normfuse::chain"] == 1


def test_a_message_that_is_logged_once_ends_no_graph() -> None:
    class Logger(logging.Logger):
        @functools.cache  # noqa: B019
        def warning_once(self, message: str) -> None:
            messages.append(message)

    logger, messages = Logger("once"), []

    def forward(self: Any, x: Tensor) -> Tensor:
        y = self.norm(x)
        logger.warning_once(f"the width is {self.norm.normalized_shape[0]}")
        return y.tanh()

    fused = fuse(with_norm(forward))
    for rows in (4, 4, 5):
        fused(torch.randn(rows, 6))
        assert messages == ["the width is 6"]
        assert chains(fused) == ["layer_norm tanh"]
