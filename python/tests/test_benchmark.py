"""normfuse.torch.benchmark. No test depends on how long anything takes."""

import copy
from typing import Any

import pytest
import torch
from normfuse import InvalidArgumentError
from normfuse.torch import _benchmark, benchmark, fuse, report
from normfuse.torch._savings import Call, Saving, calls_in, costs, savings
from torch import Tensor, nn
from torch.nn.utils import prune

pytestmark = pytest.mark.usefixtures("training")


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_benchmark, "_ROUNDS", 1)
    monkeypatch.setattr(_benchmark, "_PROFILES", 1)


def network(*more: nn.Module) -> nn.Sequential:
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(4, 4, 3, bias=False), nn.BatchNorm2d(4), nn.SiLU()) for _ in range(2)]
    return nn.Sequential(*blocks[0], *blocks[1], *more)


@pytest.mark.parametrize("trains", [False, True])
def test_it_prints_each_chain_and_what_is_left(
    device: str, trains: bool, capsys: pytest.CaptureFixture[str]
) -> None:
    timing = benchmark(network().train(trains).to(device), torch.randn(2, 4, 9, 9, device=device))
    assert capsys.readouterr().out == f"{timing}\n"
    assert timing.agrees and "The results agree" in str(timing)
    chains = {chain.steps.startswith("backward of"): chain for chain in timing.chains}
    assert set(chains) == {False, trains}
    for chain in chains.values():
        assert "silu" in chain.steps and chain.steps in str(timing)
        assert chain.plain_ms > 0 and chain.fused_ms > 0
    assert sum(chain.calls for chain in timing.chains) == 2 * (1 + trains)
    assert any("conv" in cost.operation and cost.calls == 2 for cost in timing.left)
    assert len(timing.report.fused) == 2


def test_the_model_the_input_and_the_generator_stay_as_they_were() -> None:
    model = nn.Sequential(nn.ELU(inplace=True), *network(nn.Dropout()))
    x = torch.randn(2, 4, 9, 9)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    timing = benchmark(model, x)
    assert timing.agrees and "eval mode" in timing.method
    after = (model.state_dict(), x, torch.get_rng_state())
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert all(each.training for each in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    with pytest.raises(InvalidArgumentError, match="not fused"):
        report(model)


def test_a_fused_model_is_compared_with_its_plain_self_and_stays_fused() -> None:
    model, x = fuse(network().eval()), torch.randn(2, 4, 9, 9)
    assert all(chain.plain_ms > 0 for chain in benchmark(model, x).chains)
    model(x)
    assert report(model).fused


def test_it_takes_keywords_nested_results_and_objects_that_a_call_changes() -> None:
    class Cache:
        length = 0

    class Model(nn.Module):
        def forward(self, x: Tensor, *, cache: Cache, model: float) -> Any:
            assert cache.length == 0
            cache.length += 1
            y = (x * model).masked_fill(x < 0, -torch.inf)
            return {"y": [y, None], "loss": x.softmax(-1).square().sum()}

    x, cache = torch.randn(3, 8, requires_grad=True), Cache()
    assert benchmark(Model(), x, cache=cache, model=2.0).agrees
    assert x.grad is None and cache.length == 0


def test_a_model_may_hold_computed_tensors() -> None:
    model, x = network(), torch.randn(2, 4, 9, 9)
    prune.l1_unstructured(model[0], "weight", 0.5)
    model.losses = {"extra": (loss := model(x).sum())}
    assert benchmark(model, x).agrees
    assert model.losses["extra"] is loss and model[0].weight.grad_fn


def test_lazy_parameters_are_no_randomness_of_the_model() -> None:
    timing = benchmark(nn.Sequential(nn.LazyLinear(8), nn.GELU()), torch.randn(3, 8))
    assert timing.agrees and "random" not in timing.method


def test_the_rounding_of_a_deep_16_bit_model_is_no_disagreement() -> None:
    torch.manual_seed(0)
    layers = [m for _ in range(8) for m in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU())]
    timing = benchmark(nn.Sequential(*layers).bfloat16(), torch.randn(8, 32).bfloat16())
    assert timing.agrees and timing.difference > 2**-8


@pytest.mark.parametrize("factor", [1.001, torch.nan])
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_wrong_result_or_gradient_is_reported(
    monkeypatch: pytest.MonkeyPatch, factor: float, in_backward: bool
) -> None:
    def spoil(_: nn.Module, inputs: Any, y: Tensor) -> Tensor:
        if not in_backward:
            return y * factor
        y.register_hook(lambda dy: dy * factor)
        return y

    def spoiled(model: nn.Module) -> nn.Module:
        model.register_forward_hook(spoil)
        return fuse(model)

    monkeypatch.setattr(_benchmark, "fuse", spoiled)
    timing = benchmark(network(), torch.randn(2, 4, 9, 9))
    assert not timing.agrees and "DO NOT AGREE" in str(timing)


def test_bad_arguments_are_named() -> None:
    with pytest.raises(TypeError, match=r"nn\.Module"):
        benchmark(torch.relu, torch.ones(2))
    with pytest.raises(InvalidArgumentError, match="on meta"):
        benchmark(nn.ReLU(), torch.ones(2, device="meta"))
    with pytest.raises(InvalidArgumentError, match="no tensor"):
        benchmark(nn.Identity(), 3)


def test_a_chain_is_credited_with_its_operations_on_both_sides_of_a_product() -> None:
    plain = [Call("mm", ms=9), Call("silu", ms=1), Call("mm", ms=9), Call("mul", ms=2)] * 3
    fused = [Call("mm", ms=9), Call("mm", ms=9), Call("silu, mul", ms=2, is_chain=True)] * 3
    assert savings(plain, fused) == [Saving("silu, mul", 3, 9, 6)]
    assert [(cost.operation, cost.calls, cost.ms) for cost in costs(fused)] == [("mm", 6, 54)]


def test_a_kernel_counts_for_the_call_that_launched_it() -> None:
    def event(category: str, name: str, start: int, length: int, correlation: int = 0) -> Any:
        times = {"ts": start, "dur": length}
        return {"cat": category, "name": name, **times, "args": {"correlation": correlation}}

    trace = [
        event("cpu_op", "Torch-Compiled Region: 0/0", 0, 40),
        event("cpu_op", "aten::linear", 1, 10),
        event("cpu_op", "aten::addmm", 2, 8),
        event("cuda_runtime", "cudaLaunchKernel", 3, 1, 7),
        event("user_annotation", "normfuse::chain(add, relu)", 20, 10),
        event("cuda_driver", "cuLaunchKernel", 21, 1, 8),
        event("kernel", "product", 25, 3000, 7),
        event("kernel", "ours", 3025, 1000, 8),
    ]
    found = [(call.name, call.ms, call.is_chain) for call in calls_in(trace, on_gpu=True)]
    assert found == [("linear", 3, False), ("add, relu", 1, True)]
