"""A checkpoint's two runs go the same way, also while a forward uses up its graphs."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import _blocks, _frames, report
from support import assert_close, fused_copy, module_with, parameter
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("training")


@pytest.fixture(autouse=True, params=[2, 3])
def few_graphs(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """So the last graph is made in either run."""
    monkeypatch.setattr(_frames, "_MAX_GRAPHS", request.param)
    monkeypatch.setattr(_blocks, "MAX_BLOCKS", 2)


def with_table(m: Any, x: Tensor, text: str) -> Tensor:
    """Its recomputation finds the table, and so takes another branch."""
    if m.text != text:
        m.text, m.table = text, torch.arange(6.0).cos() * len(text)
    return x + F.gelu(x * m.weight * m.table)


def after_break(m: Any, x: Tensor, text: str) -> Tensor:
    x = (x * m.weight).tanh()
    torch._dynamo.graph_break()
    if m.text != text:
        m.text, m.table = text, torch.arange(6.0).cos() * len(text)
    return x + F.gelu(x * m.table)


def without_state(m: Any, x: Tensor, text: str) -> Tensor:
    return x + F.gelu(x * m.weight / len(text + m.text))


def each_block(blocks: Any, x: Tensor, text: str) -> Tensor:
    for block in blocks:
        x = checkpoint(block, x, text, use_reentrant=False)
    return x


def all_blocks(blocks: Any, x: Tensor, text: str) -> Tensor:
    def run(x: Tensor) -> Tensor:
        for block in blocks:
            x = block(x, text)
        return x

    return checkpoint(run, x, use_reentrant=False)


def one_block_again(blocks: Any, x: Tensor, text: str) -> Tensor:
    def run(x: Tensor) -> Tensor:
        for count in range(1, 3):
            x = blocks[0](x, text * count + "!" * count)
        return x

    return checkpoint(run, x, use_reentrant=False)


def nested(blocks: Any, x: Tensor, text: str) -> Tensor:
    def run(x: Tensor) -> Tensor:
        return blocks[0](each_block([blocks[0]], blocks[0](x, text), text), text + "!")

    return checkpoint(run, x, use_reentrant=False)


def two_batches(blocks: Any, x: Tensor, text: str) -> Tensor:
    return each_block(blocks, x, text) + each_block(blocks, x.sin(), text + "!")


@pytest.mark.parametrize("forward", [with_table, after_break, without_state])
@pytest.mark.parametrize("run", [each_block, all_blocks, one_block_again, nested, two_batches])
def test_a_forward_that_needs_ever_new_graphs(forward: Any, run: Callable[..., Tensor]) -> None:
    kind = type(module_with(forward))
    plain = nn.ModuleList(kind() for _ in range(3))
    for index, block in enumerate(plain):
        block.weight, block.text = parameter(6), "?" * index
    fused, x = fused_copy(plain), torch.randn(4, 6, requires_grad=True)
    for length in range(1, 6):
        ours, theirs = (
            torch.autograd.grad(run(m, x, "a" * length).sum(), (x, m[0].weight))
            for m in (fused, plain)
        )
        assert_close(torch.cat([ours[0], ours[1][None]]), torch.cat([theirs[0], theirs[1][None]]))
    run(fused, x, "b")
    reasons = [entry.reason for block in fused for entry in report(block).left]
    assert any("too often" in reason or reason == _frames.UNSHARED for reason in reasons)


def with_dropout(m: Any, x: Tensor, text: str) -> Tensor:
    return x + F.dropout(F.relu(x * m.weight * len(text + m.text)), 0.5) / 16


def offloaded(block: Any, x: Tensor, text: str) -> Tensor:
    with torch.autograd.graph.save_on_cpu():
        return block(x, text)


def in_two_checkpoints(block: Any, x: Tensor, text: str) -> Tensor:
    return each_block([block, block], x, text)


def as_a_constant(block: Any, x: Tensor, text: str) -> Tensor:
    with torch.no_grad():
        gate = block(block(torch.ones_like(x), "a"), text)
    return x * gate


@pytest.mark.parametrize("inner", [offloaded, in_two_checkpoints, as_a_constant])
def test_masks_agree_where_the_checkpoint_cannot_compare_what_is_saved(inner: Any) -> None:
    """The result is homogeneous in x, so with any masks it is x times its gradient."""
    kind = type(module_with(with_dropout))
    blocks = nn.ModuleList(kind() for _ in range(3))
    for block in blocks:
        block.weight, block.text = parameter(6), ""
    fused = fused_copy(blocks)

    def run(x: Tensor, text: str) -> Tensor:
        for index, block in enumerate(fused):
            x = inner(block, x, text + "!" * index).abs()
        return x

    for length in range(1, 6):
        x = torch.randn(16, 6, requires_grad=True)
        y = checkpoint(run, x, "a" * length, use_reentrant=False).sum()
        assert_close((x * torch.autograd.grad(y, x)[0]).sum(), y)
