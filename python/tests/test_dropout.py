"""Dropout: its mask follows PyTorch's generator, and is the same on every way of one call."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import normfuse as nf
import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import _dropout, fuse
from normfuse.torch import functional as NF
from support import ROUTES, Model, assert_close, chains, fused_copy, module_with, profiled
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.usefixtures("training")


def seeded(function: Any, *arguments: Any) -> Any:
    torch.manual_seed(5)
    return function(*arguments)


@pytest.mark.parametrize("p", [0.1, 0.5, 1.0])
@pytest.mark.parametrize("seed", [0, -3, 0x1234_5678_9ABC_DEF0])
def test_pytorchs_operations_make_the_kernels_mask(p: float, seed: int, device: str) -> None:
    key = torch.tensor([seed], device=device)
    ours = nf.run(torch.ones(1003, device=device), [nf.dropout(p, key)])
    assert ours.equal(_dropout.factors_by_pytorch(1003, p, key))
    assert abs(float((ours == 0).float().mean()) - p) < 0.06


def test_the_mask_follows_the_seed_and_not_the_layout(device: str) -> None:
    x = torch.rand(40, 30, device=device) + 1
    y = seeded(NF.dropout, x)
    assert not NF.dropout(x).equal(y)
    assert seeded(NF.dropout, x.T.contiguous().T).equal(y)
    assert seeded(NF.dropout, x.clone(), 0.5, True, True).equal(y)
    assert y.equal(torch.where(y == 0, 0, 2 * x))
    assert NF.dropout(x, training=False) is x


def test_backward_keeps_only_the_seed(device: str, backward_calls: list[Any]) -> None:
    x, kept = torch.rand(40, 30, device=device).add(1).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        y = NF.dropout(x.T)
    y.backward(dy := torch.randn_like(y))
    assert sum(tensor.nbytes for tensor in kept) == 8
    assert x.grad.T.equal(dy * (y != 0) * 2)
    assert [call.steps for call in backward_calls] == ["dropout"]


@pytest.mark.parametrize("function", [NF.dropout, fuse(Model(lambda m, x: F.dropout(x)))])
def test_higher_and_batched_derivatives_use_the_same_mask(function: Any, device: str) -> None:
    x = torch.rand(50, device=device).add(1).requires_grad_()
    y = function(x)
    factors = (y != 0) * 2.0
    (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(slope.sum(), x, retain_graph=True)[0], 2 * factors**2)
    (rows,) = torch.autograd.grad(y, x, torch.eye(50, device=device), is_grads_batched=True)
    assert rows.equal(factors.diag())


@ROUTES
def test_a_dropout_joins_its_neighbours(route: Any, device: str, backward_calls: list[Any]) -> None:
    model = Model(
        lambda m, x, r: m.norm(m.drop(x) + r), drop=nn.Dropout(0.3), norm=nn.LayerNorm(16)
    )
    x, r = (torch.randn(9, 16, device=device, requires_grad=True) for _ in range(2))
    expected = model.to(device).norm(seeded(NF.dropout, x, 0.3) + r)
    wanted = torch.autograd.grad(expected, (x, r), dy := torch.randn_like(x))
    y = seeded(route(model), x, r)
    for ours, other in zip(
        (y, *torch.autograd.grad(y, (x, r), dy)), (expected, *wanted), strict=True
    ):
        assert_close(ours, other, 1e-4)
    assert backward_calls[-1].steps == "dropout add layer_norm"


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("is_known", [False, True])
def test_a_checkpoint_meets_the_same_masks(
    use_reentrant: bool, is_known: bool, device: str
) -> None:
    """A reentrant one runs without gradients first, where the chains are cut otherwise."""
    layers = nn.Sequential(
        nn.Linear(8, 8),
        nn.Dropout(),
        nn.Linear(8, 8),
        nn.ReLU(),
        nn.Dropout(0.2, True),
        nn.Linear(8, 8),
    )
    fused = fused_copy(
        (layers if is_known else Model(lambda m, x: m.layers(x), layers=layers)).to(device)
    )
    x, outcomes = torch.randn(6, 8, device=device, requires_grad=True), []
    for function in (fused, lambda x: checkpoint(fused, x, use_reentrant=use_reentrant)):
        x.grad = None
        y = seeded(function, x)
        y.sum().backward()
        outcomes.append((y, x.grad))
    for ours, other in zip(*outcomes, strict=True):
        assert_close(ours, other)
    assert " ".join(chains(fused)).count("dropout") == 2


def assert_recomputes_its_masks(blocks: list[Any], device: str, watched: str = "") -> None:
    """For blocks that scale each value by itself, so that at ones the gradient is the result."""
    modes = {watched: FlopCounterMode(display=False)}
    y = x = torch.ones(500, device=device, requires_grad=True)
    with modes.get("forward", contextlib.nullcontext()):
        for block in blocks:
            y = checkpoint(block, y, use_reentrant=True)
    with modes.get("backward", contextlib.nullcontext()):
        y.sum().backward()
    assert y.any() and not y.all()
    assert_close(x.grad, y.detach())


@pytest.mark.parametrize("watched", ["forward", "backward"])
@pytest.mark.parametrize("is_known", [False, True])
def test_a_mode_on_one_run_of_a_checkpoint_changes_no_mask(
    watched: str, is_known: bool, device: str
) -> None:
    layers = nn.Sequential(nn.Dropout(0.2), nn.Dropout(0.1, True), nn.ReLU())
    fused = fuse(layers if is_known else Model(lambda m, x: m.layers(x), layers=layers))
    for mode in (watched, "", watched):
        assert_recomputes_its_masks([fused, lambda x: fused(fused(x))], device, mode)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return 2 * x

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return 2 * dy


def test_a_forward_that_is_a_graph_only_without_gradients_keeps_its_masks(device: str) -> None:
    fused = fuse(Model(lambda m, x: m.drop(Double.apply(x).relu()), drop=nn.Dropout()))
    for _ in range(2):
        assert_recomputes_its_masks([fused], device)


def test_blocks_past_the_limit_on_graphs_keep_their_masks(device: str) -> None:
    """Backward meets the blocks in the other order, and so has graphs for other ones."""

    def forward(m: Any, x: Tensor) -> Tensor:
        return F.dropout(x.relu() * len(m.name), 0.1)

    blocks = fuse(nn.Sequential(*(Model(forward, name="a" * n) for n in range(1, 7))))
    assert_recomputes_its_masks(list(blocks), device)


def test_masks_that_cannot_be_repeated_are_an_error(device: str) -> None:
    outside = torch.compiler.disable(lambda x: F.dropout(x))
    fused = fuse(module_with(lambda m, x: outside(F.dropout(x.relu()))))
    with pytest.raises(nf.UnsupportedError, match="same dropout masks"):
        assert_recomputes_its_masks([fused], device, "backward")


def test_a_checkpoint_within_another_never_changes_a_mask(device: str) -> None:
    inner = nn.Sequential(nn.ReLU(), nn.Dropout())
    fused = fuse(Model(lambda m, x: checkpoint(m.inner, x, use_reentrant=True), inner=inner))
    for mode in ("", "forward", "backward"):
        assert_recomputes_its_masks([fused], device, mode)


@pytest.mark.parametrize("is_outer_reentrant", [False, True])
def test_checkpoints_of_both_kinds_nest(is_outer_reentrant: bool, device: str) -> None:
    fused = fuse(Model(lambda m, x: F.dropout(Double.apply(x * x.detach())) * 2))

    def outer(x: Tensor) -> Tensor:
        return checkpoint(fused, x * 1, use_reentrant=not is_outer_reentrant)

    for _ in range(2):
        x = torch.ones(500, device=device, requires_grad=True)
        y = checkpoint(outer, x, use_reentrant=is_outer_reentrant)
        y.sum().backward()
        assert y.any() and not y.all()
        assert_close(x.grad, y.detach())


def test_a_model_may_turn_its_dropout_off_before_a_recomputation(device: str) -> None:
    fused = fuse(Model(lambda m, x: m.drop(x.relu()) * 2, drop=nn.Dropout()))
    x = torch.ones(500, device=device, requires_grad=True)
    y = checkpoint(fused, x, use_reentrant=True)
    fused.eval()
    y.sum().backward()
    assert_close(x.grad, torch.full_like(x, 2))


def test_nested_checkpoints_may_go_back_on_another_thread(device: str) -> None:
    """As on CUDA, where that thread numbers autograd's nodes by a count of its own."""
    inner = nn.Sequential(nn.ReLU(), nn.Dropout())
    fused = fuse(Model(lambda m, x: checkpoint(m.inner, x, use_reentrant=True), inner=inner))
    with ThreadPoolExecutor(1) as pool:
        for mode in (contextlib.nullcontext(), FlopCounterMode(display=False)) * 2:
            x = torch.ones(500, device=device, requires_grad=True)
            with mode:
                y = checkpoint(fused, x, use_reentrant=True)
            pool.submit(y.sum().backward).result()
            assert_close(x.grad, y.detach())


def test_a_chain_that_pytorch_runs_has_the_same_mask(device: str) -> None:
    torch.compiler.reset()
    function = torch.compile(lambda x: F.dropout(x.tanh(), 0.4), backend="normfuse")
    x = torch.randn(7, 9, device=device)
    assert profiled(lambda: function(x))["normfuse::chain"] == 1
    with torch.autograd.forward_ad.dual_level():
        assert not profiled(lambda: function(x))["normfuse::chain"]
        left = seeded(function, x)
    assert_close(left, seeded(function, x))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_compiled_code_has_one_mask_a_call(
    backend: str, is_checkpointed: bool, device: str
) -> None:
    def body(x: Tensor) -> Tensor:
        return NF.dropout(x).square() + 8 * NF.dropout(x)

    def function(x: Tensor) -> Tensor:
        return checkpoint(body, x, use_reentrant=False) if is_checkpointed else body(x)

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    x = torch.ones(500, device=device, requires_grad=True)
    y = seeded(compiled, x)
    y.sum().backward()
    assert set(y.tolist()) == {0, 4, 16, 20}  # the two masks differ
    assert x.grad.equal(y + y % 16)
    assert not compiled(x).equal(y)
    # On CUDA a compiled checkpoint draws from a copy of the generator, made at its first call.
    assert (is_checkpointed and device == "cuda") or seeded(compiled, x).equal(y)


def test_each_replay_of_a_graph_has_a_new_mask(device: str) -> None:
    if device != "cuda":
        pytest.skip("only CUDA has graphs")
    fused = fuse(nn.Sequential(nn.ReLU(), nn.Dropout()))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        x = torch.ones(4096, device=device, requires_grad=True)
        torch.autograd.grad(fused(x).sum(), x)
    stream.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        y = fused(x)
        (dx,) = torch.autograd.grad(y.sum(), x)
    masks = []
    for _ in range(2):
        graph.replay()
        assert dx.equal(y) and set(y.tolist()) == {0, 2}
        masks.append(y.clone())
    assert not masks[0].equal(masks[1])
    assert chains(fused) == ["relu dropout"]
