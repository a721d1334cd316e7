"""Cross entropy as `fuse` finds it, and linear_cross_entropy."""

from typing import Any

import normfuse as nf
import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import _class_blocks, report
from normfuse.torch import functional as NF
from support import (
    Model,
    assert_same_model,
    assert_trains_the_same,
    chains,
    fused_copy,
    profiled,
)
from torch import Tensor, nn

CLASSES = 300


def labels(*shape: int, device: str) -> Tensor:
    target = torch.randint(CLASSES, shape, device=device)
    target.view(-1)[::4] = -100
    return target


def capped(x: Tensor) -> Tensor:
    return torch.tanh(x / 3) * 3


SPELLINGS = [
    (lambda m, x: F.cross_entropy(x.float().view(-1, CLASSES), m.target.view(-1)), "to"),
    (
        lambda m, x: F.cross_entropy(capped(x.float()).flatten(0, 1), m.target.flatten()),
        "to div tanh mul",
    ),
    (lambda m, x: m.loss(x.float().mul(2).transpose(1, 2), m.target), "to mul"),
    (lambda m, x: m.loss((y := x.float() / 2).view(-1, y.size(-1)), m.target.view(-1)), "to div"),
]


@pytest.mark.parametrize(("function", "before"), SPELLINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_steps_before_a_loss_join_it(
    function: Any, before: str, dtype: torch.dtype, device: str, backward_calls: list[Any]
) -> None:
    loss = nn.CrossEntropyLoss(torch.rand(CLASSES), reduction="none", label_smoothing=0.1)
    model = Model(function, loss=loss, target=labels(3, 5, device=device)).to(device)
    x = torch.randn(3, 5, CLASSES, device=device, dtype=dtype)
    assert chains(assert_same_model(model, x, strict=True)) == [f"{before} cross_entropy"]
    tolerance = 1e-4 if dtype == torch.float32 else 1e-2
    fused = assert_trains_the_same(model, x, strict=True, tolerance=tolerance)
    assert chains(fused) == [f"{before} cross_entropy"]
    assert backward_calls[-1].steps.endswith("cross_entropy")


def test_logits_that_are_returned_end_their_own_chain(device: str) -> None:
    model = Model(
        lambda m, x: (y := capped(x), F.cross_entropy(y, m.target)), target=labels(6, device=device)
    )
    for check in (assert_same_model, assert_trains_the_same):
        assert chains(check(model, torch.randn(6, CLASSES, device=device))) == [
            "div tanh mul",
            "cross_entropy",
        ]


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize("loss", [NF.cross_entropy, fused_copy(nn.CrossEntropyLoss())])
def test_backward_has_the_logits_and_their_records(loss: Any, device: str) -> None:
    x, target = torch.randn(6, CLASSES, device=device, requires_grad=True), labels(6, device=device)
    y = loss(x, target)
    kept = y.grad_fn.saved_tensors
    assert [tuple(tensor.shape) for tensor in kept] == [(6, CLASSES), (6,), (6, 4)]


def test_probabilities_and_bad_labels_stay_with_pytorch() -> None:
    x = torch.randn(4, 5)
    fused = assert_same_model(nn.CrossEntropyLoss(), x, x.softmax(1))
    assert not chains(fused) and report(fused).left
    with pytest.raises(RuntimeError, match="Long"):
        fused(x, torch.zeros(4, dtype=torch.int32))
    if nf.backends().host.backend == "cpu":
        with pytest.raises(IndexError, match="out of bounds"):
            fused(x, torch.tensor([0, 1, 5, 2]))


def factors(device: str, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    made = (torch.randn(3, 7, 16), torch.randn(CLASSES, 16) / 4, torch.randn(CLASSES))
    return [tensor.to(device, dtype).requires_grad_() for tensor in made]


def whole(x: Tensor, w: Tensor, b: Tensor, target: Tensor, **options: Any) -> Tensor:
    logits = F.linear(x.double(), w.double(), b.double())
    return F.cross_entropy(logits.mT, target, **options)


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_linear_loss_is_that_of_all_the_logits(
    reduction: str, is_weighted: bool, dtype: torch.dtype, device: str
) -> None:
    x, w, b = leaves = factors(device, dtype)
    target = labels(3, 7, device=device)
    weight = torch.rand(CLASSES, device=device) * 50 if is_weighted else None
    options = {"reduction": reduction, "label_smoothing": 0.1 * is_weighted}
    loss = NF.linear_cross_entropy(x, w, target, linear_bias=b, weight=weight, **options)
    exact = whole(x, w, b, target, weight=weight.double() if is_weighted else None, **options)
    assert loss.dtype == torch.float32
    dy = torch.rand_like(loss) + 0.5
    wanted = [exact, *torch.autograd.grad(exact, leaves, dy.double())]
    for _ in range(2):  # the second backward computes them again
        found = [loss, *torch.autograd.grad(loss, leaves, dy, retain_graph=True)]
        for ours, other in zip(found, wanted, strict=True):
            assert (ours.double() - other).norm() <= max(
                2 * torch.finfo(dtype).eps, 1e-5
            ) * other.norm()


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize(("reduction", "passes"), [("mean", 1), ("none", 2)])
def test_a_linear_loss_takes_a_chunk_at_a_time(reduction: str, passes: int, device: str) -> None:
    (x, w, _), target = factors(device), labels(3, 7, device=device)

    def step() -> None:
        NF.linear_cross_entropy(x, w, target, reduction=reduction, chunk_size=8).sum().backward()

    counts = profiled(step)
    assert counts["normfuse::chain"] == 3 * passes
    assert counts["aten::mm"] == 2 * 3 * passes  # the last few classes have their own
    assert counts["normfuse::chain_backward"] == 3
    assert not counts["aten::item"]


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize("tokens", [0, 5])
def test_no_counted_token_gives_nan_and_no_gradient(tokens: int, device: str) -> None:
    x, w = torch.randn(tokens, 16, device=device, requires_grad=True), factors(device)[1]
    loss = NF.linear_cross_entropy(x, w, torch.full((tokens,), -100, device=device))
    loss.backward()
    assert loss.isnan() and not x.grad.any() and not w.grad.any()


@pytest.mark.usefixtures("training")
def test_a_linear_loss_follows_autocast_and_a_frozen_weight(device: str) -> None:
    (x, w, b), target = factors(device), labels(3, 7, device=device)
    with torch.autocast(device, torch.float16):
        loss = NF.linear_cross_entropy(x, w.detach(), target, linear_bias=b)
    (ours,), (exact,) = (torch.autograd.grad(y * 65536, x) for y in (loss, whole(x, w, b, target)))
    assert ours.dtype == torch.float32
    assert 1e-5 < (ours - exact).norm() / exact.norm() < 2e-3


@pytest.mark.usefixtures("training")
def test_a_linear_loss_never_waits_for_the_device(device: str) -> None:
    if device != "cuda":
        pytest.skip("the CPU has nothing to wait for")
    (x, w, _), target = factors(device, torch.bfloat16), labels(3, 7, device=device)
    NF.linear_cross_entropy(x, w, target).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert profiled(lambda: NF.linear_cross_entropy(x, w, target).backward())["normfuse::chain"]
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_an_exported_linear_loss_trains(reduction: str, has_bias: bool, device: str) -> None:
    def forward(m: Any, x: Tensor, target: Tensor) -> Tensor:
        options: Any = {"linear_bias": m.head.bias, "reduction": reduction}
        return NF.linear_cross_entropy(x, m.head.weight, target, **options)

    model = Model(forward, head=nn.Linear(16, CLASSES, has_bias)).to(device)
    x, target = torch.randn(3, 7, 16, device=device).requires_grad_(), labels(3, 7, device=device)
    found = [
        torch.autograd.grad(module(x, target).square().sum(), [x, *module.parameters()])
        for module in (torch.export.export(model, (x, target)).module(), model)
    ]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_slow_products_on_a_gpu_are_announced(monkeypatch: pytest.MonkeyPatch) -> None:
    def refuse(*arguments: Any, **keywords: Any) -> None:
        raise TypeError("no out_dtype")

    monkeypatch.setattr(torch, "addmm", refuse)
    with pytest.warns(RuntimeWarning, match="slow f32 products.*no out_dtype"):
        assert not _class_blocks.widens.__wrapped__(torch.device("meta"), torch.bfloat16)


@pytest.mark.parametrize("labels", [[0, -100, 0], [-100] * 3])
def test_weights_that_sum_to_zero_give_pytorchs_gradients(labels: list[int], device: str) -> None:
    x, w = (torch.randn(3, 4, device=device, requires_grad=True) for _ in range(2))
    target, weight = torch.tensor(labels, device=device), torch.arange(3.0, device=device)
    with torch.enable_grad():
        ours = NF.linear_cross_entropy(x, w, target, weight=weight)
        theirs = F.cross_entropy(F.linear(x, w), target, weight)
    outcomes = ((loss, *torch.autograd.grad(loss, (x, w))) for loss in (ours, theirs))
    torch.testing.assert_close(*outcomes, equal_nan=True)
