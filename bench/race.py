"""What a worker does with a model: gives each contender a copy, checks it, and times all in turn.

The stages are separate tasks, so that other workers can have the GPU's memory between them.
"""

import copy
import functools
import gc
import importlib
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import race_profile
import torch
from checking import Checker, Group, SizeChecker, WrongResultError
from normfuse.torch import _timing, fuse, report
from torch import Tensor, nn
from workers import first_line

# With dropout, a 2-norm may differ from eager's by this share.
RANDOM_TOLERANCE = 0.25
TF32_ROUNDING = 2.0**-8


@dataclass
class Case:
    model: nn.Module
    make_inputs: Callable[[], list[Any]]
    call: Callable[..., Tensor] = lambda model, *inputs: model(*inputs)
    """Gives the output, or in training the loss."""
    trains: bool = False
    autocast: torch.dtype | None = None
    rounding: float = 2.0**-8


@dataclass
class Outcome:
    """The first three are by contender."""

    ms: dict[str, float] = field(default_factory=dict)
    first_call_s: dict[str, float] = field(default_factory=dict)
    peak_mib: dict[str, float] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    is_spoiled: bool = False
    """Whether the process can't be trusted with another row."""
    chains: int = 0
    left: list[tuple[str, str]] = field(default_factory=list)
    """The operations that normfuse left to PyTorch, with its reasons."""
    profile: list[str] = field(default_factory=list)


@dataclass
class Contender:
    model: Any
    setting: Callable[[], AbstractContextManager[object]] = nullcontext

    @functools.cached_property
    def parameters(self) -> list[Tensor]:
        return [*self.model.parameters()]


@contextmanager
def tf32(backend: Any, *, allowed: bool) -> Iterator[None]:
    before, backend.allow_tf32 = backend.allow_tf32, allowed
    try:
        yield
    finally:
        backend.allow_tf32 = before


@torch.no_grad()
def vary_constants(model: nn.Module) -> None:
    """Weights of 1 and biases of 0 would hide a wrong use of them."""
    statistics = [tensor for name, tensor in model.named_buffers() if "running_" in name]
    tensors = [*model.parameters(), *statistics]
    flags = [tensor.min() == tensor.max() for tensor in tensors]
    for tensor in itertools.compress(tensors, torch.stack(flags).tolist() if flags else []):
        tensor.add_(torch.randn_like(tensor), alpha=0.1 if tensor.dim() <= 1 else 0.02)


def _twin(model: nn.Module) -> nn.Module:
    """A copy that shares the parameters, which no step changes."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _without_dropout(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def _with_liger(model: nn.Module) -> Contender:
    """It replaces functions of the model's Python module too, which the others must not get."""
    liger = importlib.import_module("liger_kernel.transformers")
    source = sys.modules[type(model).__module__]
    before = dict(vars(source))
    getattr(liger, f"apply_liger_kernel_to_{source.__name__.rpartition('modeling_')[2]}")(
        model=model
    )
    replaced = {name: new for name, new in vars(source).items() if before.get(name, new) is not new}
    vars(source).update(before)
    return Contender(model, lambda: mock.patch.multiple(source, **replaced))


def _contender(name: str, model: nn.Module) -> Contender:
    kind = name.removesuffix("-tf32")
    if kind == "liger":
        return _with_liger(model)
    run: Any = fuse(model) if kind in ("fuse", "both") else model
    if kind in ("compile", "both"):
        run = torch.compile(run, dynamic=False)
    if kind == name:
        return Contender(run)
    return Contender(run, functools.partial(tf32, torch.backends.cuda.matmul, allowed=True))


class Race:
    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device = case, torch.device(device)
        self.has_dropout = any(
            isinstance(m, nn.Dropout) and m.training and m.p for m in case.model.modules()
        )
        self.contenders: dict[str, Contender] = {}
        self.wanted: list[Group] = []
        self.outcome = Outcome()

    def inputs(self) -> list[Any]:
        torch.manual_seed(1)
        with self.device:
            return self.case.make_inputs()

    def step(self, contender: Contender, inputs: list[Any], *, casts: bool = True) -> list[Group]:
        """The output; or the loss, the gradients of the matrices, and those of the rest."""
        dtype = self.case.autocast
        autocast = torch.autocast(self.device.type, dtype) if dtype and casts else nullcontext()
        with contender.setting(), torch.set_grad_enabled(self.case.trains):
            with autocast:
                output = self.case.call(contender.model, *inputs)
            if not self.case.trains:
                return [[output]]
            found = torch.autograd.grad(output, contender.parameters)
        matrices, others = [g for g in found if g.dim() > 1], [g for g in found if g.dim() <= 1]
        return [[output.detach()], matrices, others]

    @contextmanager
    def noting_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.outcome.errors.append(f"{what}: {first_line(error)}")
            self.outcome.is_spoiled |= not isinstance(error, WrongResultError)

    def release_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def compute_wanted(self) -> None:
        """In full f32, and without dropout."""
        model = self.case.model
        is_wide = all(parameter.itemsize == 4 for parameter in model.parameters())
        wide = _without_dropout(_twin(model) if is_wide else copy.deepcopy(model).float())
        inputs = [
            x.float() if isinstance(x, Tensor) and x.is_floating_point() else x
            for x in self.inputs()
        ]
        with tf32(torch.backends.cudnn, allowed=False):
            self.wanted = self.step(Contender(wide), inputs, casts=False)

    def checker(self, eager: str, inputs: list[Any]) -> Checker:
        """Dropout allows only a loose check, so a second fused copy is checked without it."""

        def results(name: str) -> list[Group]:
            return self.step(_contender(name, _without_dropout(_twin(self.case.model))), inputs)

        rounding = self.case.rounding if eager == "eager" else TF32_ROUNDING
        exact = Checker(self.wanted, results(eager), rounding)
        if not self.has_dropout:
            return exact
        with self.noting_failure("fuse, without dropout"):
            exact.check(results(eager.replace("eager", "fuse")))
        dropping = _contender(eager, _twin(self.case.model))
        return SizeChecker(self.step(dropping, inputs), RANDOM_TOLERANCE)

    def enter(self, names: list[str]) -> None:
        """Makes each contender's first call, and then checks it."""
        inputs, entered = self.inputs(), {}
        for name in names:
            with self.noting_failure(name):
                contender = _contender(name, _twin(self.case.model))
                call = functools.partial(self.step, contender, inputs)
                self.outcome.first_call_s[name] = _timing.seconds_of(call, self.device)
                if name.startswith(("fuse", "both")):
                    _timing.wait_for_kernels(call, self.device)
                entered[name] = contender
            self.release_memory()
        checker = functools.cache(lambda eager: self.checker(eager, inputs))
        for name, contender in entered.items():
            with self.noting_failure(name):
                eager = "eager-tf32" if name.endswith("-tf32") else "eager"
                checker(eager).check(self.step(contender, inputs))
                self.contenders[name] = contender
        self.wanted = []
        if "fuse" in entered:
            ran = report(entered["fuse"].model)
            self.outcome.chains = len(ran.fused)
            self.outcome.left = [
                *dict.fromkeys((" ".join(e.operations), e.reason) for e in ran.left)
            ]

    def measure(self, rounds: int, profiled: list[str]) -> None:
        inputs, outcome = self.inputs(), self.outcome
        calls = {n: functools.partial(self.step, c, inputs) for n, c in self.contenders.items()}
        seconds = _timing.median_seconds(calls, self.device, rounds) if calls else {}
        outcome.ms = {name: 1e3 * each for name, each in seconds.items()}
        for name, call in calls.items():
            with self.noting_failure(f"{name}, measuring"):
                outcome.peak_mib[name] = race_profile.peak_bytes(call, self.device) / 2**20
                if name in profiled:
                    outcome.profile += race_profile.describe(name, call, self.device)


_races: list[Race] = []  # this process's one


def start() -> None:
    warnings.simplefilter("ignore")


def build(make: Callable[[str], Case], device: str) -> None:
    _races.clear()
    torch.compiler.reset()
    gc.collect()
    torch.manual_seed(0)
    with torch.device(device):
        _races.append(Race(make(device), device))
    _races[0].compute_wanted()
    _races[0].release_memory()


def enter(names: list[str]) -> None:
    _races[0].enter(names)
    gc.collect()
    _races[0].release_memory()


def measure(rounds: int, profiled: list[str]) -> Outcome:
    race = _races[0]
    race.measure(rounds, profiled)
    race.release_memory()
    return race.outcome


def gigabytes(device: str) -> float:
    return torch.cuda.mem_get_info()[1] / 2**30 if device == "cuda" else float("inf")
