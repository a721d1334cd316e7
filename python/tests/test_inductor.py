"""A fused model under torch.compile: what is ours, and what is Inductor's."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import fuse, unfuse
from support import Model, assert_same_tensors, fused_copy, randomized, train_step
from torch import Tensor, nn
from torch._inductor.fx_passes.pre_grad import pre_grad_passes
from torch._inductor.utils import run_and_get_code

pytestmark = pytest.mark.usefixtures("cuda_rules")


def before_lowering(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """Inductor's first passes, without the wait for its compilers."""
    return torch._dynamo.lookup_backend("aot_eager")(pre_grad_passes(graph, inputs), inputs)


def our_calls(call: Callable[[], Any]) -> list[str]:
    with torch.autograd.profiler.profile() as profile:
        call()
    names = (event.name for event in profile.function_events)
    return [name[10:] for name in names if name.startswith("normfuse::") and name.endswith(")")]


def check(model: nn.Module, x: Tensor, steps: list[str], backend: Any = before_lowering) -> None:
    fused = fused_copy(model)
    torch.compiler.reset()
    outer = torch.compile(fused, fullgraph=True, backend=backend)
    assert_same_tensors(train_step(outer, fused, [x]), train_step(model, model, [x]), 1e-4)
    expected = [f"chain({s})" for s in steps] + [f"chain_backward({s})" for s in reversed(steps)]
    assert our_calls(lambda: train_step(outer, fused, [x])) == expected


def block(forward: Callable[..., Any]) -> nn.Module:
    parts = {"norm": nn.GroupNorm(2, 6), "conv": nn.Conv1d(6, 6, 1), "last": nn.LayerNorm(5)}
    return randomized(Model(forward, act=nn.SiLU(True), drop=nn.Dropout(0), **parts))


def residual(m: Model, x: Tensor) -> Tensor:
    h = m.conv(m.act(m.norm(x)))
    h = h + x.mean(2, keepdim=True)
    return m.last(x + m.drop(F.silu(m.norm(h))).cumsum(2))


def test_a_group_norm_takes_its_neighbours_and_the_rest_is_inductors(device: str) -> None:
    x, steps = (
        torch.randn(4, 6, 5, device=device),
        ["group_norm, silu", "add, add, group_norm, silu"],
    )
    check(block(residual).to(device), x, steps, "inductor")


def test_a_group_norm_takes_the_layout_of_inductors_convolutions(device: str) -> None:
    def forward(m: Model, x: Tensor) -> Any:
        h = F.silu(m.norm(m.first(x)))
        return m.second(h), h, h.view(2, -1)

    convolutions = {name: nn.Conv2d(72, 72, 3) for name in ("first", "second")}
    model = randomized(Model(forward, norm=nn.GroupNorm(8, 72), **convolutions)).to(device)
    x, fused = torch.randn(2, 72, 9, 8, device=device), fused_copy(model)
    torch.compiler.reset()
    outer = torch.compile(fused, fullgraph=True)
    results, (code,) = run_and_get_code(outer, x)
    assert (
        "(2, 72, 7, 6), (3024, 1, 432, 72)" in code.partition("= torch.ops.normfuse.chain")[2][:900]
    )
    assert [y.stride() for y in results] == [y.stride() for y in model(x)]
    assert_same_tensors(train_step(outer, fused, [x]), train_step(model, model, [x]), 1e-4)


@pytest.mark.parametrize(
    ("forward", "steps"),
    [
        (lambda m, x: (h := m.norm(x * 3)) * torch.sigmoid(h), ["mul, group_norm, silu"]),
        (lambda m, x: 2 * F.gelu(m.norm(x), approximate="tanh"), ["group_norm, gelu_tanh, mul"]),
        (lambda m, x: 2 - m.norm(1 / x.exp()), ["group_norm"]),
        (lambda m, x: ((h := m.norm(x)).relu(), h), ["group_norm"]),
        (lambda m, x: m.norm((x * 2, x.add_(1))[0]), ["group_norm"]),
        (lambda m, x: m.norm(x).tanh().mean(2), []),
    ],
)
def test_what_joins_the_operator(forward: Any, steps: list[str], device: str) -> None:
    check(block(forward).to(device), torch.randn(4, 6, 5, device=device), steps)


@pytest.mark.parametrize(
    ("layer", "width", "steps"),
    [
        (nn.Linear(1024, 1024), 1024, ["linear"]),
        (nn.Linear(8, 8), 8, []),
        (nn.Softmax(-1), 32768, ["softmax"]),
        (nn.Softmax(-1), 8, []),
        (nn.GroupNorm(2, 8), 8, []),
    ],
    ids=str,
)
def test_a_layer_is_ours_only_where_that_is_clearly_faster(
    layer: nn.Module, width: int, steps: list[str], device: str
) -> None:
    check(nn.Sequential(layer).to(device), torch.randn(2, width, device=device), steps)


def test_a_model_that_is_not_fused_compiles_as_before() -> None:
    model, x, graphs = block(residual), torch.randn(4, 6, 5), []
    for module in (model, fused_copy(model), model):
        torch.compiler.reset()
        torch.compile(module, backend=lambda g, i: graphs.append(pre_grad_passes(g, i)) or g)(x)
    assert graphs[0].code == graphs[2].code != graphs[1].code


def stack() -> nn.Module:
    layers = (layer for _ in range(20) for layer in (nn.LayerNorm(5), nn.Sequential(nn.Tanh())))
    return nn.Sequential(*layers)


def test_a_fused_module_adds_hardly_a_guard() -> None:
    counts = []
    for model in (stack(), fused_copy(stack())):
        torch.compiler.reset()
        outer = torch.compile(lambda x, model=model: model(x), backend="eager")
        outer(torch.randn(4, 5))
        (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(outer.__wrapped__.__code__)
        lines = str(entry.guard_manager).splitlines()
        counts.append(sum("_modules['38']" in line.partition("#")[0] for line in lines))
    assert 0 < counts[1] <= counts[0] + 2


def after_a_change(change: str, prepare: Callable[[nn.Module], nn.Module]) -> float:
    class Scale(nn.Module):
        def __init__(self, factor: float) -> None:
            super().__init__()
            self.factor = nn.Parameter(torch.tensor(factor))

        def forward(self, x: Tensor) -> Tensor:
            return x * self.factor

    class Shift(Scale):
        def forward(self, x: Tensor) -> Tensor:
            return x + self.factor

    parts = {"a": Scale(2.0), "b": Scale(3.0)}
    model, x = prepare(Model(lambda m, x: m.b(m.a.forward(x)), **parts)), torch.ones(4)
    torch.compiler.reset()
    model.b.register_forward_pre_hook(lambda *_: None)
    outer = torch.compile(model, backend="eager")
    assert outer(x)[0] == 6
    if change == "forward":
        model.b.forward = torch.neg
    elif change == "another's forward":
        model.b.forward = model.a.forward
    elif change == "class":
        model.b.__class__ = Shift
    elif change == "class's forward":
        Scale.forward = lambda self, x: x * 0
    elif change == "hook":
        model.b.register_forward_hook(lambda module, args, y: y + 1)
    elif change == "module":
        model.b = Shift(3.0)
    else:
        unfuse(model)
        model.b.forward = torch.neg
    return outer(x)[0].item()


@pytest.mark.parametrize("change", ["forward", "another's forward", "module", "unfuse"])
def test_a_change_after_compiling_is_seen(change: str) -> None:
    assert after_a_change(change, fuse) == {"another's forward": 4, "module": 5}.get(change, -2)


@pytest.mark.parametrize(("change", "value"), [("class", 5), ("class's forward", 0), ("hook", 7)])
def test_other_changes_are_seen_where_dynamo_sees_them(change: str, value: float) -> None:
    assert after_a_change(change, fuse) in (value, after_a_change(change, lambda model: model))


@pytest.mark.parametrize("skips", [False, True])
def test_a_first_hook_is_seen_where_dynamo_sees_it(skips: bool) -> None:
    def after_a_hook(model: nn.Module) -> Tensor:
        torch.compiler.reset()
        outer = torch.compile(lambda x: model(x), backend="eager")
        outer(x)
        model[1].register_forward_hook(lambda module, args, y: y * 0)
        return outer(x)

    model, x = stack()[:2], torch.randn(4, 5)
    fused = fused_copy(model)
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=skips):
        ours, theirs = after_a_hook(fused), after_a_hook(model)
    assert not ours.any() or (skips and torch.equal(ours, theirs))


def test_cuda_graphs_replay_the_operator() -> None:
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    model = block(residual).cuda()
    torch.compiler.reset()
    outer = torch.compile(fused_copy(model), mode="reduce-overhead", fullgraph=True)
    for x in torch.randn(4, 4, 6, 5, device="cuda"):
        assert_same_tensors(outer(x), model(x), 1e-4)
    assert our_calls(lambda: outer(x)) == []  # a replay calls no Python


def test_the_norm_of_a_transposed_tensor_has_pytorchs_strides(device: str) -> None:
    model = block(lambda m, x: m.norm(x.transpose(1, 2)).view(4, -1)).to(device)
    check(model, torch.randn(4, 5, 6, device=device), [])


def test_a_replaced_forward_of_a_norm_is_followed(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(nn.GroupNorm, "forward", lambda norm, x: x * norm.weight[:, None])
    check(block(lambda m, x: m.norm(x).tanh()), torch.randn(4, 6, 5), [])
