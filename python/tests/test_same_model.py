"""A fused model is the same model."""

import inspect
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import normfuse as nf
import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import fuse, report, unfuse
from support import (
    GRADIENT_TOLERANCE,
    Model,
    assert_close,
    assert_same_model,
    assert_same_tensors,
    assert_trains_the_same,
    chains,
    fused_copy,
    parameter,
    profiled,
    randomized,
    train_step,
)
from torch import Tensor, nn
from torch.autograd import forward_ad


def block() -> nn.Module:
    return randomized(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.SiLU()))


def residual(m: Model, x: Tensor, r: Tensor) -> Tensor:
    r += x.tanh()
    return F.rms_norm(r, (6,))


def written_through_a_view(m: Model, x: Tensor, r: Tensor) -> Tensor:
    h = x.sigmoid()
    x[0].zero_()
    return h * x


def read_through_a_view(m: Model, x: Tensor, r: Tensor) -> Tensor:
    alias = x.view(-1, 6)
    return x.relu_().tanh() + alias


def read_between(m: Model, x: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
    alias = x.t()
    h = x.relu_()
    total = alias.cumsum(0)
    return h.tanh(), total


def cast_that_aliases(m: Model, x: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
    h = r.exp()
    return x.float().mul_(2).sigmoid(), (h.float().add_(1).tanh(), h)


def assigned(m: Model, x: Tensor, r: Tensor) -> Tensor:
    h = x.relu()
    h[:, 0] = 5
    total = torch.zeros(6, 6, device=x.device)
    total += h.tanh()
    return total


def own_autocast(m: Model, x: Tensor, r: Tensor) -> Tensor:
    with torch.autocast(x.device.type if type(x) is Tensor else "cpu", torch.bfloat16):
        return F.linear(x, r).relu()


@pytest.mark.parametrize(
    "forward",
    [
        residual,
        written_through_a_view,
        read_through_a_view,
        read_between,
        cast_that_aliases,
        assigned,
        own_autocast,
        lambda m, x, r: x.add_(x.t().clone()).mul_(r).tanh_(),
        lambda m, x, r: (x.tanh() + F.relu(x, inplace=True), r.sigmoid() * r.atan_()),
        lambda m, x, r: (x.tanh() + F.celu(x, inplace=True), r.exp() + torch.cos(x, out=r)),
        lambda m, x, r: (h := x + r, g := h.relu(), g.softmax(0), h.t()),
        lambda m, x, r: F.layer_norm(x.t(), (6,)).view(-1),
        lambda m, x, r: (x.t() * 2).relu().t().view(-1),
        lambda m, x, r: (x.relu() + torch.randn(6).to(x.device)).tanh(),
        lambda m, x, r: F.dropout1d(x.relu(), 0.5, True).tanh(),
        lambda m, x, r: x.relu() if isinstance(x, Tensor) else x.tanh(),
        lambda m, x, r: x.relu() if torch.is_tensor(x) else x.tanh(),
        lambda m, x, r: (x.relu() * (r > 0)).tanh() + 1,
        lambda m, x, r: ((r > 0).sum(0) * 2 + 1, (r > 0).float().mean().exp()),
        lambda m, x, r: (x.half().relu() * r).tanh(),
        lambda m, x, r: (x.half().relu() * r[0, 0]).tanh(),
        lambda m, x, r: (x.half() + r.bfloat16()).relu(),
        lambda m, x, r: (x.relu() + r.double()).tanh(),
        lambda m, x, r: x.relu() * torch.tensor(2.0) + 1,
        lambda m, x, r: x.half().softmax(1, dtype=torch.float32).sum(0, dtype=torch.float16),
        lambda m, x, r: {"top": x.relu().max(1).values.tanh(), "none": x[:0].relu().sum(0)},
    ],
)
def test_writes_views_and_promotion(forward: Callable[..., Any], device: str) -> None:
    inputs = [torch.randn(6, 6, device=device) for _ in range(2)]
    assert_same_model(Model(forward), *inputs)
    try:
        train_step(model := Model(forward), model, inputs)
    except RuntimeError as error:  # PyTorch itself can't train it
        assert "inplace operation" in str(error) or "out=" in str(error)
    else:  # PyTorch rounds the gradient of a 16-bit value, and a chain does not
        rounds = "half" in forward.__code__.co_names
        assert_trains_the_same(model, *inputs, tolerance=2e-2 if rounds else GRADIENT_TOLERANCE)


@pytest.mark.parametrize("strides", [(36, 1, 6, 1), (6, 1, 6, 6), (36, 1, 6, 6)], ids=str)
def test_axes_of_size_1_decide_the_format_as_in_pytorch(strides: tuple[int, ...]) -> None:
    assert_same_model(nn.GroupNorm(2, 6), torch.randn(36).as_strided((1, 6, 6, 1), strides))


def test_an_in_place_residual_is_one_chain_and_returns_its_input() -> None:
    fused = fuse(Model(lambda m, x, r: (residual(m, x, r), r)))
    x, r = torch.randn(4, 6), torch.randn(4, 6)
    assert fused(x, r)[1] is r
    assert r._version > 0
    assert chains(fused) == ["tanh add rms_norm"]


def test_pytorchs_errors_come_through() -> None:
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fuse(block())(torch.randn(4, 5))
    with pytest.raises(ValueError, match="expected 4D input"):
        fuse(nn.BatchNorm2d(6))(torch.randn(4, 6))
    with pytest.raises(ValueError, match="more than 1 value"):
        fuse(block())(torch.randn(1, 6))


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"track_running_stats": False}], ids=str
)
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_train_and_eval(kind: type[nn.Module], options: dict[str, Any], device: str) -> None:
    norm = kind(4, **{"affine": True, "track_running_stats": True, **options})
    model = randomized(nn.Sequential(norm, nn.ReLU())).to(device)
    fused = fused_copy(model, strict=True)
    for batch, training in enumerate((True, True, False, True, False), 2):
        x = torch.randn(batch, 4, 3, 5, device=device) + batch
        outcomes = [(m.train(training)(x), dict(m.state_dict())) for m in (fused, model)]
        assert_same_tensors(*outcomes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(dtype: torch.dtype, device: str) -> None:
    layers = [nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 8), nn.Softmax(-1)]
    x = torch.randn(5, 8, device=device)
    for count in range(1, len(layers) + 1):
        model = randomized(nn.Sequential(*layers[:count])).to(device)
        fused = fused_copy(model, strict=True)
        with torch.autocast(device, dtype):
            assert_same_tensors(fused(x), model(x), 4e-2)
        assert_same_tensors(fused(x), model(x))


def test_classes_parameters_and_signatures_stay_and_unfuse_leaves_nothing() -> None:
    def outline(model: nn.Module) -> list[Any]:
        modules = [(m, type(m), inspect.signature(m.forward)) for m in model.modules()]
        return [
            repr(model),
            modules,
            [(k, id(v)) for k, v in model.state_dict(keep_vars=True).items()],
        ]

    model, x = Model(lambda m, x: m.body(x), body=block()), torch.randn(4, 6)
    before, attributes = outline(model), [set(vars(m)) for m in model.modules()]
    assert fuse(model) is model
    assert fuse(model) is model
    assert profiled(lambda: model(x))["normfuse::chain"] == 1
    assert outline(model) == before
    assert unfuse(model) is model
    assert profiled(lambda: model(x))["normfuse::chain"] == 0
    assert [set(vars(m)) for m in model.modules()] == attributes
    with pytest.raises(nf.InvalidArgumentError, match="not fused"):
        report(model)


def replace_parameter(m: Model) -> None:
    m.body[0].weight = parameter(6, 6)


def replace_module(m: Model) -> None:
    m.body[2] = nn.Tanh()


@pytest.mark.parametrize(
    "change",
    [
        replace_parameter,
        replace_module,
        lambda m: m.body.append(nn.Softmax(0)),
        lambda m: m.body[0].weight.mul_(2),
        lambda m: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}),
        lambda m: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}, assign=True),
        lambda m: m.body[1].train(),
        lambda m: setattr(m.body[1], "eps", 1.0),
        lambda m: setattr(m.body[0], "bias", None),
        lambda m: setattr(m.config, "scale", 5.0),
        lambda m: m.config.shifts.append(1.0),
        lambda m: m.body[1].register_forward_hook(lambda _, inputs, y: -y),
        lambda m: m.body[2].register_forward_pre_hook(lambda _, inputs: inputs[0] + 1),
        lambda m: m.register_forward_hook(lambda _, inputs, y: -y),
        lambda m: nn.utils.parametrize.register_parametrization(m.body[0], "weight", nn.Tanh()),
    ],
)
def test_a_later_change_is_followed(change: Callable[[Model], object]) -> None:
    config = SimpleNamespace(scale=2.0, shifts=[1.0])
    model = Model(
        lambda m, x: m.body(x) * m.config.scale + sum(m.config.shifts), body=block(), config=config
    ).eval()
    fused, x = fused_copy(model), torch.randn(4, 6)
    runs = [(fused, model), (fused.body, model.body)]  # through Dynamo, and as known modules
    before = [ours(x) for ours, _ in runs]
    for module in (model, fused):
        torch.manual_seed(1)
        change(module)
    assert not torch.allclose(model(x), before[0])
    for ours, theirs in runs:
        assert_close(ours(x), theirs(x))
        assert chains(ours)


def test_hooks_see_real_tensors_once_and_fusion_returns_without_them() -> None:
    model, seen = Model(lambda m, x: m.body(x).tanh(), body=block()), []
    fused, x = fuse(model), torch.randn(4, 6)
    fused(x)
    for register in (
        model.body[0].register_forward_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        with register(lambda m, inputs, y: seen.append(y) if isinstance(m, nn.Linear) else None):
            fused(x)
        assert_close(seen.pop(), model.body[0](x))
        assert not seen
        fused(x)
        assert chains(fused) == ["linear batch_norm silu tanh"]


def count(m: Model, x: Tensor) -> Tensor:
    m.calls += 1
    return m.norm(x) * m.calls


def remember(m: Model, x: Tensor) -> Tensor:
    m.history.append(m.norm(x))
    return sum(m.history)


def accumulate(m: Model, x: Tensor) -> Tensor:
    m.total += m.norm(x).sum(0)
    return m.total * 2


@pytest.mark.parametrize(
    "forward", [count, remember, accumulate, lambda m, x: m.norm(x) * random.random()]
)
def test_python_side_effects_happen_once_for_each_call(forward: Callable[..., Any]) -> None:
    model = Model(forward, norm=nn.LayerNorm(6), calls=0, history=[], total=torch.zeros(6))
    fused, x, outcomes = fused_copy(model), torch.randn(4, 6), []
    for module in (fused, model):
        random.seed(0)
        outcomes.append([module(x) for _ in range(3)])
    assert_same_tensors(*outcomes)
    assert chains(fused)[0].startswith("layer_norm")


def test_keywords_and_plain_arguments() -> None:
    class Optional(nn.Module):
        def forward(self, x: Tensor, bias: Tensor | None = None, *, scale: float = 1) -> Tensor:
            return (x if bias is None else x + bias).relu() * scale

    model, (x, bias) = Optional(), torch.randn(2, 4, 6)
    fused = fused_copy(model)
    calls = [{"x": x}, {"bias": bias, "x": x}, *({"x": x, "scale": i / 7} for i in range(40))]
    for keywords in calls:
        assert_close(fused(**keywords), model(**keywords))
        assert chains(fused)
    assert_close(fuse(nn.Tanh(), strict=True)(input=x), x.tanh())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="PyTorch has no TorchScript")
def test_a_scripted_submodule_is_left_alone() -> None:
    model = nn.Sequential(torch.jit.script(nn.Linear(6, 6)), block())
    assert chains(assert_same_model(model, torch.randn(4, 6))) == ["linear batch_norm silu"]


def test_a_fused_model_can_be_compiled() -> None:
    model, x = block().eval(), torch.randn(4, 6)
    for outer in (fused_copy(model), nn.Sequential(fused_copy(model))):
        assert_close(torch.compile(outer, backend="eager")(x), model(x))


def test_other_dtypes_and_inference_mode() -> None:
    model, x = block().eval(), torch.randn(4, 6)
    fused = fused_copy(model)
    with torch.inference_mode():
        assert_close(fuse(nn.ReLU(inplace=True))(fused(x)), model(x).relu())
    fused.double()
    model.double()
    assert torch.equal(fused(x.double()), model(x.double()))
    assert "float64" in report(fused).left[0].reason


def test_forward_mode_and_vmap_are_pytorchs() -> None:
    model, x = block().eval(), torch.randn(4, 6)
    fused = fused_copy(model)
    with forward_ad.dual_level():
        duals = [m(forward_ad.make_dual(x, torch.ones(4, 6))) for m in (fused, model)]
        assert_same_tensors(*(forward_ad.unpack_dual(dual).tangent for dual in duals))
    assert_close(torch.vmap(fused)(x[None]), model(x)[None])


def test_a_training_call_without_gradients_may_come_before_backward() -> None:
    model, x = block(), torch.randn(4, 6)
    fused = fuse(model)
    with torch.enable_grad():
        loss = fused(x).sum()
    fused(x)
    loss.backward()
    assert model[1].weight.grad.abs().min() > 0


@pytest.mark.parametrize("is_known", [True, False])
def test_threads_share_a_model(is_known: bool, device: str) -> None:
    model = block() if is_known else Model(lambda m, x: m.body(x) * 2, body=block())
    model = model.eval().requires_grad_(False).to(device)
    inputs = [torch.randn(rows, 6, device=device) for rows in range(1, 33)]
    with ThreadPoolExecutor(4) as pool:
        ours = list(pool.map(fused_copy(model, strict=True), inputs))
    assert_same_tensors(ours, list(map(model, inputs)))
