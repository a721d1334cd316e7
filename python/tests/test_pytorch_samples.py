"""The inputs that PyTorch tests its own functions and modules with: OpInfo and ModuleInfo."""

import copy
from collections.abc import Iterator
from typing import Any

import normfuse as nf
import pytest
import torch
from normfuse.torch import _known, report
from normfuse.torch import functional as NF
from support import Model, assert_close, chains, fused_copy
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

pytest.importorskip("expecttest", reason="PyTorch's samples need expecttest")

with torch.backends.__allow_nonbracketed_mutation():  # importing them freezes the settings
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

pytestmark = pytest.mark.usefixtures("training")

FUNCTIONS = [
    info
    for info in op_db
    if info.name.removeprefix("nn.functional.") in NF.__all__
    and "cudnn" not in info.variant_test_name
    and info.name != "nn.functional.linear_cross_entropy"
]
LINEAR_LOSSES = [info for info in op_db if info.full_name == "nn.functional.linear_cross_entropy"]
# PyTorch has no samples of these, or not in every version.
OUR_OWN = {"causal_mask", "quantize", "rope", "safe_softmax", "linear_cross_entropy"}
# What `fuse` takes, and `functional` has no function for.
MATCHED_NAMES = ("abs", "square", "sqrt", "rsqrt", "reciprocal", "log", "log1p", "erf", "pow")
MATCHED_NAMES += ("sin", "cos", "var", "std", "norm", "linalg.norm", "linalg.vector_norm")
MATCHED = [info for info in op_db if info.name in MATCHED_NAMES and not info.variant_test_name]
MODULES = [
    info for info in module_db if _known.known_class(info.module_cls, info.module_cls.forward)
]
MODULES += [info for info in module_db if info.module_cls is nn.CrossEntropyLoss]
WITHOUT_STEP = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose3d)
MODULES = [info for info in MODULES if not issubclass(info.module_cls, WITHOUT_STEP)]

# A gradient through a norm of two or three values is a difference of nearly equal terms.
TOLERANCE = 1e-3


def is_out_of_scope(arguments: Any) -> bool:
    """float64, a negative eps, and the indices of a pooling."""
    eps = arguments[-1].get("eps", 0) or 0
    if arguments[-1].get("return_indices"):
        return True
    return eps < 0 or any(item is torch.float64 for item in tree_leaves(arguments))


def widened(values: Any) -> Any:
    def widen(tensor: Tensor) -> Tensor:
        wide = tensor.detach().double() if tensor.is_floating_point() else tensor.detach().clone()
        return wide.requires_grad_(tensor.requires_grad)

    return tree_map_only(Tensor, widen, values)


def outcome(function: Any, args: Any, kwargs: Any, parameters: Any = ()) -> list[Tensor]:
    """The result, the gradients, and the arguments afterwards."""
    tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, Tensor)]
    wanted = [tensor for tensor in (*tensors, *parameters) if tensor.requires_grad]
    torch.manual_seed(0)
    y = function(
        *tree_map_only(Tensor, lambda t: t.clone() if t.requires_grad else t, args), **kwargs
    )
    if isinstance(y, tuple):  # with indices
        y, tensors = y[0], [y[1], *tensors]
    if not y.requires_grad:
        return [y, *tensors]
    torch.manual_seed(1)
    dy = torch.randn(y.shape).to(y)
    return [y, *torch.autograd.grad(y, wanted, dy, materialize_grads=True), *tensors]


def assert_same(ours: list[Tensor], exact: list[Tensor]) -> None:
    for mine, other in zip(ours, exact, strict=True):
        assert mine.shape == other.shape
        torch.testing.assert_close(
            mine.double(), other.double(), rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True
        )


def samples_of(info: Any, device: str) -> Iterator[tuple[Any, Any]]:
    for sample in info.sample_inputs(device, torch.float32, requires_grad=True):
        arguments = ((sample.input, *sample.args), sample.kwargs)
        if info.name == "where":  # its samples have the input first
            arguments = ((sample.args[0], sample.input, sample.args[1]), sample.kwargs)
        wants_indices = "adaptive_max" in info.name and sample.args[1:] == (True,)
        if not is_out_of_scope(arguments) and not wants_indices:
            yield arguments


def reference_for(info: Any) -> Any:
    """PyTorch's function. Its dropout has another mask, so ours gives the factors."""
    if name_of(info) != "dropout":
        return torch.where if info.name == "where" else info.op
    return lambda x, *a, **k: x * NF.dropout(torch.ones_like(x, dtype=torch.float32), *a, **k)


def name_of(info: Any) -> str:
    return info.name.removeprefix("nn.functional.")


def test_pytorch_has_samples_of_every_function() -> None:
    assert set(map(name_of, FUNCTIONS)) == set(NF.__all__) - OUR_OWN


@pytest.mark.parametrize("info", FUNCTIONS, ids=lambda info: info.full_name)
def test_a_function_gives_pytorchs_results(info: Any, device: str) -> None:
    compared = 0
    for arguments in samples_of(info, device):
        exact = outcome(reference_for(info), *widened(arguments))
        assert_same(outcome(getattr(NF, name_of(info)), *arguments), exact)
        compared += 1
    assert compared > 0 or info.variant_test_name == "with_dtype"


@pytest.mark.parametrize("step", [5, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("info", FUNCTIONS, ids=lambda info: info.full_name)
def test_a_strict_fuse_takes_the_samples(info: Any, step: int, device: str) -> None:
    function = getattr(nn.functional, name_of(info), None) or getattr(torch, name_of(info))
    samples = list(samples_of(info, device))
    for arguments in samples[:: step * (1 + len(samples) // 100)]:  # each is compiled
        if name_of(info) == "dropout" and not (
            arguments[1].get("p", 1) and arguments[1].get("training", 1)
        ):
            continue
        exact = outcome(reference_for(info), *widened(arguments))
        fused = fused_copy(Model(lambda m, args, kwargs: function(*args, **kwargs)), strict=True)
        assert_same(outcome(lambda *a, fused=fused, **k: fused(a, k), *arguments), exact)
        assert chains(fused)


@pytest.mark.parametrize("info", LINEAR_LOSSES, ids=lambda info: info.full_name)
def test_a_linear_loss_gives_pytorchs_results(info: Any, device: str) -> None:
    compared = 0
    for (x, weight, target), options in samples_of(info, device):
        if weight.dim() == 2 and not target.is_floating_point():
            arguments = ((x, weight, target), options)
            assert_same(
                outcome(NF.linear_cross_entropy, *arguments), outcome(info.op, *widened(arguments))
            )
            compared += 1
    assert compared > 0


@pytest.mark.parametrize("step", [5, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("info", MATCHED, ids=lambda info: info.full_name)
def test_a_fused_model_gives_pytorchs_results(info: Any, step: int, device: str) -> None:
    function, samples, matched = info.op, list(samples_of(info, device)), 0
    for arguments in samples[:: step if len(samples) > 20 else 1]:
        exact = outcome(function, *widened(arguments))
        fused = fused_copy(Model(lambda m, args, kwargs: function(*args, **kwargs) * 1.0))
        assert_same(outcome(lambda *a, fused=fused, **k: fused(a, k), *arguments), exact)
        matched += bool(chains(fused))
    assert matched > 0 or info.name == "pow"  # whose samples have tensors as exponents


@pytest.mark.parametrize(
    "info", [i for i in FUNCTIONS if i.error_inputs_func], ids=lambda info: info.full_name
)
def test_a_function_refuses_what_pytorch_refuses(info: Any) -> None:
    for case in info.error_inputs("cpu"):
        sample = case.sample_input
        # Ours has its own words, and its InvalidArgumentError is a ValueError and a RuntimeError.
        with pytest.raises((case.error_type, nf.UnsupportedError)):
            getattr(NF, name_of(info))(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("info", MODULES, ids=lambda info: info.name)
def test_a_strict_module_gives_pytorchs_results(info: Any, training: bool, device: str) -> None:
    samples = info.module_inputs_func(info, device, torch.float32, True, training)
    for sample in samples:
        made, given = sample.constructor_input, sample.forward_input
        module = info.module_cls(*made.args, **made.kwargs).to(device).train(training)
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):
            module(*given.args, **given.kwargs)
        is_ours = not getattr(module, "return_indices", False)
        is_ours &= type(module) not in (nn.Flatten, nn.Identity, nn.Dropout, nn.Dropout2d)
        fused, exact = fused_copy(module, strict=is_ours), copy.deepcopy(module).double()
        expected = outcome(exact, *widened((given.args, given.kwargs)), exact.parameters())
        assert_same(outcome(fused, given.args, given.kwargs, fused.parameters()), expected)
        for mine, other in zip(fused.buffers(), exact.buffers(), strict=True):
            assert_close(mine, other, 1e-4)
        assert not is_ours or (chains(fused) and not report(fused).left)
    assert samples
