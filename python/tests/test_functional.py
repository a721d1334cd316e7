"""normfuse.torch.functional against PyTorch in float64."""

import copy
import inspect
from typing import Any

import normfuse as nf
import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import functional as NF
from support import assert_close
from torch import Tensor
from torch.autograd import forward_ad

SHAPE = (3, 8, 5, 6)
C = torch.Size([8])  # a Size stands for a random tensor of that shape
ROW = torch.Size([6])

CALLS: list[tuple[Any, ...]] = [
    ("layer_norm", (6,), ROW, ROW, 0.1),
    ("layer_norm", (5, 6)),
    ("rms_norm", (6,), ROW),
    ("group_norm", 4, C, C, 0.1),
    ("instance_norm", None, None, C, C),
    ("instance_norm", C, C, C, C, True, 0.3),
    ("instance_norm", C, C, C, C, False),
    ("batch_norm", C, C, C, C),
    ("batch_norm", C, C, C, C, True, 0.3, 0.1),
    ("normalize",),
    ("normalize", 1, (2, 3)),
    ("normalize", 3.0, -1),
    ("softmax", 1),
    ("log_softmax", -1),
    ("leaky_relu", 0.2),
    ("prelu", C),
    ("hardtanh", -0.5, 2.0),
    ("elu", 0.7),
    ("softplus", 2.0, 3.0),
    ("glu", 1),
    ("linear", torch.Size([7, 6]), torch.Size([7])),
    ("linear", ROW),
    ("conv_transpose2d", torch.Size([8, 3, 3, 2]), ROW, (2, 3), 1, (1, 0), 2, (1, 2)),
    ("sum",),
    ("sum", ()),
    ("mean", (0, 2), True),
    ("amax", 1),
    ("amin",),
    ("logsumexp", (2, 3)),
    *[(f"{kind}_pool{d}d", 2, 1, 1) for kind in ("max", "avg") for d in (2, 3)],
    *[(f"adaptive_{kind}_pool{d}d", 3) for kind in ("max", "avg") for d in (2, 3)],
    *[(name,) for name in ("relu", "relu6", "selu", "silu", "mish", "gelu", "sigmoid", "tanh")],
    *[(name,) for name in ("softsign", "hardsigmoid", "hardswish")],
]


def counterpart(name: str) -> Any:
    return getattr(F, name, None) or getattr(torch, name, None)


def make_arguments(call: tuple[Any, ...], device: str, dtype: torch.dtype) -> list[Any]:
    def make(item: Any) -> Any:
        return (torch.rand(item) + 0.5).to(device, dtype) if type(item) is torch.Size else item

    return [(3 * torch.randn(SHAPE)).to(device, dtype), *map(make, call[1:])]


def test_every_function_is_compared() -> None:
    """The others take masks, indices or other ranks, and have test files of their own."""
    others = {"causal_mask", "cross_entropy", "dropout", "linear_cross_entropy", "masked_fill"}
    others |= {"argmax", "argmin", "max", "min", "quantize", "rope", "safe_softmax", "where"}
    others |= {name for name in NF.__all__ if name.endswith("pool1d")}
    assert {call[0] for call in CALLS} == set(NF.__all__) - others


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_results_and_running_statistics(
    call: tuple[Any, ...], dtype: torch.dtype, device: str
) -> None:
    ours = make_arguments(call, device, dtype)
    exact = [item.double() if isinstance(item, Tensor) else item for item in ours]
    result = getattr(NF, call[0])(*ours)
    assert (result.dtype, result.device.type) == (dtype, device)
    assert_close(result, counterpart(call[0])(*exact))
    for mine, other in zip(ours, exact, strict=True):
        if isinstance(mine, Tensor):
            assert_close(mine, other)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_autocast_gives_pytorchs_dtype(call: tuple[Any, ...], device: str) -> None:
    arguments = make_arguments(call, device, torch.bfloat16)
    if call[0] in ("linear", "conv_transpose2d"):
        arguments = make_arguments(call, device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = (f(*arguments) for f in (getattr(NF, call[0]), counterpart(call[0])))
    assert ours.dtype == theirs.dtype
    assert_close(ours, theirs, 3e-2)


@pytest.mark.parametrize("name", [n for n in NF.__all__ if inspect.isfunction(counterpart(n))])
def test_signatures_are_pytorchs(name: str) -> None:
    def outline(function: Any) -> list[tuple[str, Any]]:
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    theirs = getattr(F, f"{name}_with_indices", counterpart(name))  # which it dispatches to
    ours = [entry for entry in outline(getattr(NF, name)) if entry[0] != "chunk_size"]
    assert ours == outline(theirs)


def test_channels_last_is_kept(device: str) -> None:
    x = torch.randn(SHAPE, device=device).to(memory_format=torch.channels_last)
    for y in (NF.group_norm(x, 2), NF.silu(x), NF.glu(x, 1)):
        assert y.is_contiguous(memory_format=torch.channels_last)


def test_a_weight_at_an_odd_address() -> None:
    x, weight = torch.randn(4, 6), torch.frombuffer(bytearray(25), dtype=torch.float32, offset=1)
    weight.copy_(x[0])
    assert_close(NF.layer_norm(x, (6,), weight), F.layer_norm(x, (6,), x[0]))


def test_inplace_out_and_dtype() -> None:
    x, out = torch.randn(SHAPE), torch.empty(0)
    assert NF.sum(x, 1, out=out) is out
    assert_close(out, x.double().sum(1))
    assert_close(NF.softmax(x.half(), 1, dtype=torch.float32), x.half().double().softmax(1), 2e-5)
    assert NF.relu(x, inplace=True) is x
    assert x.min() == 0


def test_rms_norms_default_eps_is_pytorchs() -> None:
    for dtype in (torch.float32, torch.bfloat16):
        x = (1e-4 * torch.randn(4, 6)).to(dtype)
        assert_close(NF.rms_norm(x, (6,)), F.rms_norm(x, (6,)))


def test_what_we_cannot_do_raises() -> None:
    x = torch.randn(SHAPE)
    for bad in (x.double(), x.long(), x.double().to("meta"), torch._neg_view(x)):
        with pytest.raises(nf.UnsupportedError):
            NF.relu(bad)
    with pytest.raises(nf.InvalidArgumentError, match="normalized_shape"):
        NF.layer_norm(x, (5,))
    for kind in (nf.InvalidArgumentError, IndexError):
        with pytest.raises(kind, match="reduced axis"):
            NF.amax(x[:0], 0)


def differentiate(function: Any, name: str, arguments: list[Any]) -> tuple[Tensor, ...]:
    running = (1, 2) if name in ("batch_norm", "instance_norm") else ()
    wanted = [
        item.requires_grad_()
        for index, item in enumerate(arguments)
        if isinstance(item, Tensor) and index not in running
    ]
    with torch.enable_grad():
        y = function(*arguments)
    torch.manual_seed(1)
    return y, *torch.autograd.grad(y, wanted, torch.randn(y.shape).bfloat16().to(y))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_gradients(call: tuple[Any, ...], dtype: torch.dtype, device: str) -> None:
    name, ours = call[0], make_arguments(call, device, dtype)
    exact = [item.double() if isinstance(item, Tensor) else item for item in ours]
    results = differentiate(getattr(NF, name), name, ours)
    for mine, other in zip(
        (*results, *ours), (*differentiate(counterpart(name), name, exact), *exact), strict=True
    ):
        if isinstance(mine, Tensor):
            assert_close(mine, other)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_gradients_under_autocast(call: tuple[Any, ...], device: str) -> None:
    name, arguments = call[0], make_arguments(call, device, torch.float32)
    functions = (getattr(NF, name), counterpart(name))
    cast = torch.autocast(device, torch.bfloat16)
    ours, theirs = (differentiate(cast(f), name, copy.deepcopy(arguments)) for f in functions)
    for mine, other in zip(ours, theirs, strict=True):
        assert mine.dtype == other.dtype
        assert_close(mine, other, 3e-2)


def test_autocast_asks_pytorch_once_for_each_dtype(device: str) -> None:
    x = torch.randn(SHAPE, device=device)
    with torch.autocast(device, torch.bfloat16):
        for y in (x, x.bfloat16()):
            assert NF.gelu(y).dtype == F.gelu(y).dtype
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            NF.gelu(x)
    assert "aten::gelu" not in {event.name for event in profile.events()}


def test_a_convolution_without_a_batch_axis_gives_only_what_is_needed() -> None:
    x, weight = torch.randn(2, 4, 5, requires_grad=True), torch.randn(2, 3, 2, 2)
    with torch.enable_grad():
        losses = [module.conv_transpose2d(x, weight).square().sum() for module in (NF, F)]
    assert_close(*(torch.autograd.grad(loss, x)[0] for loss in losses))


@pytest.mark.usefixtures("training")
def test_in_place_under_autograd() -> None:
    leaf, gradients = torch.randn(4, 6, requires_grad=True), []
    for module in (NF, F):
        x = leaf * 2
        view = x[:, 1:]
        assert module.silu(view, inplace=True) is view
        gradients += torch.autograd.grad(x.square().sum(), leaf)
    assert_close(*gradients)
    before = leaf.detach().clone()
    with pytest.raises(RuntimeError, match="leaf"):
        NF.relu(leaf, inplace=True)
    assert torch.equal(leaf, before)


def test_a_gradient_is_never_dropped() -> None:
    x, weight = torch.randn(4, 6), torch.ones(6, requires_grad=True)
    with torch.enable_grad(), pytest.raises(nf.UnsupportedError, match="gradient"):
        nf.run(x, [nf.layer_norm(weight)])
    with torch.enable_grad(), pytest.raises(nf.UnsupportedError, match="out="):
        NF.sum(weight, out=torch.empty(0))
    with torch.enable_grad(), pytest.raises(TypeError, match="stands for a number"):
        NF.leaky_relu(x, weight[0])
    with forward_ad.dual_level(), pytest.raises(nf.UnsupportedError, match="forward-mode"):
        NF.silu(forward_ad.make_dual(x, x))


def test_autograd_notices_that_a_saved_tensor_was_overwritten() -> None:
    x, weight = torch.randn(6), torch.ones(6, requires_grad=True)
    with torch.enable_grad():
        loss = (x * weight).sum()
    NF.relu(x, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
