"""benchmark(): the user's model with and without fuse."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from normfuse import InvalidArgumentError
from normfuse.torch import _blocks, _savings, _timing
from normfuse.torch._fuse import _check_model, fuse, report, unfuse
from normfuse.torch._report import Report
from normfuse.torch._savings import Cost, Saving
from normfuse.torch._trial import Results, Step, errors, tensors_in

_ROUNDS = 7
_PROFILES = 3  # the quickest counts
_SHOWN_CHAINS, _SHOWN_LEFT = 20, 8

# What rounding alone does to a short model's result, as a share of its 2-norm.
_ROUNDING_16, _ROUNDING_32 = 2.0**-8, 2.0**-16


@dataclass(frozen=True)
class Timing:
    plain_ms: float
    fused_ms: float
    first_call_ms: float
    agrees: bool
    difference: float
    """The largest of the outputs' and the gradients', as a share of the plain 2-norm."""
    method: str = field(repr=False)
    chains: list[Saving] = field(repr=False)
    left: list[Cost] = field(repr=False)
    report: Report = field(repr=False)

    def __str__(self) -> str:
        verdict = "agree" if self.agrees else "DO NOT AGREE"
        lines = [
            f"{self.plain_ms:.3f} ms without fuse, {self.fused_ms:.3f} ms with it: "
            f"{self.plain_ms / self.fused_ms:.2f} times as fast. "
            f"The first fused call took {self.first_call_ms / 1e3:.2f} s.",
            f"The results {verdict}: they differ by {self.difference:.1e} of their size.",
            self.method,
            "",
            " saved, ms  PyTorch normfuse  calls  chain" if self.chains else "No chain ran.",
        ]
        lines += (
            f"{c.saved_ms:10.3f}{c.plain_ms:9.3f}{c.fused_ms:9.3f}{c.calls:7}  {c.steps}"
            for c in _most_telling(self.chains)
        )
        if len(self.chains) > _SHOWN_CHAINS:
            lines.append(f"and {len(self.chains) - _SHOWN_CHAINS} more that matter less")
        if self.left:
            lines += ["", "        ms  calls  left to PyTorch"]
        lines += (f"{c.ms:10.3f}{c.calls:7}  {c.operation}" for c in self.left[:_SHOWN_LEFT])
        return "\n".join(lines)


def _most_telling(chains: list[Saving]) -> list[Saving]:
    """A large loss is shown like a large gain."""
    largest = sorted(chains, key=lambda c: -abs(c.saved_ms))[:_SHOWN_CHAINS]
    return [chain for chain in chains if chain in largest]


class _Detaching(TorchFunctionMode):
    """PyTorch won't copy a computed tensor, such as a pruned weight or a loss that is stored."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _copy(model: nn.Module, shared: Iterable[torch.Tensor] = ()) -> nn.Module:
    with _Detaching():
        return copy.deepcopy(model, {id(tensor): tensor for tensor in shared})


def _twin(model: nn.Module) -> nn.Module:
    return _copy(model, model.parameters())


def _random_state(device: torch.device) -> list[list[int]]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [state.tolist() for state in (torch.get_rng_state(), *on_gpu)]


def _forked(device: torch.device) -> Any:
    """Each block draws the same random numbers, and leaves the user's generators as they were."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def _results(step: Step, device: torch.device) -> Results:
    with _forked(device):
        return step.results()


def _compare(
    model: nn.Module, inputs: Any, trains: bool, device: torch.device
) -> tuple[bool, float]:
    """Rounding grows with depth, so a larger difference is judged by a run in a wider dtype."""
    plain = _results(Step(_twin(model), inputs, trains), device)
    fused = _results(Step(fuse(_twin(model)), inputs, trains), device)
    if not plain:
        raise InvalidArgumentError("the model's result holds no tensor to compare")
    floats = [
        t for t in (*model.parameters(), *tensors_in((inputs, plain))) if t.is_floating_point()
    ]
    is_narrow = torch.is_autocast_enabled(device.type) or any(t.itemsize < 4 for t in floats)
    rounding, difference = _ROUNDING_16 if is_narrow else _ROUNDING_32, max(errors(fused, plain))
    if difference <= rounding:
        return True, difference
    dtype = torch.float32 if is_narrow else torch.float64
    try:
        with torch.autocast(device.type, enabled=False):
            exact = _results(Step(_copy(model).to(dtype), inputs, trains, dtype), device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # it insists on its own dtype, so nothing excuses the difference
        return False, difference
    pairs = zip(errors(fused, exact), errors(plain, exact), strict=True)
    return all(ours <= 2 * theirs + rounding < float("inf") for ours, theirs in pairs), difference


def _quickest_profile(step: Callable[[], object], device: torch.device) -> list[_savings.Call]:
    profiles = (_savings.record(step, device) for _ in range(_PROFILES))
    return min(profiles, key=lambda calls: sum(call.ms for call in calls))


def _describe(trains: bool, checks_in_eval: bool, device: torch.device) -> str:
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    text = f"A step is forward{' and backward' if trains else ', without gradients,'} on {where}."
    if checks_in_eval:
        text += " It draws random numbers, so results were compared in eval mode."
    if device.type == "cuda":
        text += " The times below are the GPU's."
    return text


def _measure(model: nn.Module, inputs: Any, device: torch.device) -> Timing:
    trains = model.training and torch.is_grad_enabled()
    if _blocks.is_lazy(model):
        Step(model, inputs, trains)()  # which draws their parameters
    state = _random_state(device)
    outputs = Step(model, inputs, trains)()
    trains = trains and any(output.requires_grad for output in outputs)
    checks_in_eval = model.training and _random_state(device) != state
    del outputs

    plain, fused = Step(model, inputs, trains), Step(fuse(_twin(model)), inputs, trains)
    first_call = _timing.seconds_of(fused, device)
    _timing.wait_for_kernels(fused, device)
    checked = _twin(model).eval() if checks_in_eval else model
    agrees, difference = _compare(checked, inputs, trains, device)
    seconds = _timing.median_seconds({"plain": plain, "fused": fused}, device, _ROUNDS)
    plain_calls, fused_calls = _quickest_profile(plain, device), _quickest_profile(fused, device)
    return Timing(
        1e3 * seconds["plain"],
        1e3 * seconds["fused"],
        1e3 * first_call,
        agrees,
        difference,
        _describe(trains, checks_in_eval, device),
        _savings.savings(plain_calls, fused_calls),
        _savings.costs(fused_calls),
        report(fused.model),
    )


def benchmark(model: nn.Module, /, *args: Any, **kwargs: Any) -> Timing:
    """Times `model(*args, **kwargs)` with and without `fuse`, checks that the two agree, and prints
    what each chain saves and the largest items that are left to PyTorch.

    In training mode, with gradients enabled, backward is timed too. It works on copies, so the
    model, the inputs and the random generators stay as they were.
    """
    _check_model(model)
    inputs = (args, kwargs)
    devices = [t.device for t in (*model.parameters(), *model.buffers(), *tensors_in(inputs))]
    if others := {device.type for device in devices} - {"cpu", "cuda"}:
        raise InvalidArgumentError(f"a tensor is on {others.pop()}; it must be on the CPU or CUDA")
    device = next((device for device in devices if device.type == "cuda"), torch.device("cpu"))
    with _forked(device):
        timing = _measure(unfuse(_copy(model)), inputs, device)
    print(timing)
    return timing
