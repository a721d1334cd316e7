import sys
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from normfuse import _native
from normfuse.torch import _call, _frames, _rules


@pytest.fixture(params=["cpu", "cuda"])
def device(request: pytest.FixtureRequest) -> str:
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    return request.param


@pytest.fixture(autouse=True)
def inference() -> Iterator[None]:
    torch.manual_seed(0)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True)
def compilations_never_fail(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """The forward would run as Python, and so give the right result all the same."""
    failures, explain = [], _frames.why_cut

    def why_cut(*arguments: Any) -> str:
        if type(sys.exception()).__name__ in ("BackendCompilerFailed", "AssertionError"):
            failures.append(str(sys.exception()))
        return explain(*arguments)

    monkeypatch.setattr(_frames, "why_cut", why_cut)
    yield
    assert failures == []


@pytest.fixture
def cuda_rules(monkeypatch: pytest.MonkeyPatch) -> None:
    """`fuse` shares out the work on the CPU as it does on CUDA."""
    monkeypatch.setitem(_rules.DEVICES, "cpu", _rules.DEVICES["cuda"])


@pytest.fixture
def lone_layers_are_ours(monkeypatch: pytest.MonkeyPatch) -> None:
    """On every device, so that one which PyTorch runs is one that `fuse` has not found."""
    always = dict.fromkeys(["layer_norm", "batch_norm", "silu", "gelu"], lambda case: True)
    for name, rules in list(_rules.DEVICES.items()):
        monkeypatch.setitem(_rules.DEVICES, name, replace(rules, lone={**rules.lone, **always}))


@pytest.fixture
def training(inference: None) -> Iterator[None]:
    with torch.enable_grad():
        yield


@pytest.fixture
def backward_calls(monkeypatch: pytest.MonkeyPatch) -> list[SimpleNamespace]:
    """What has reached the library's backward: the steps' names, dy and the gradients."""
    calls, backward, prepare = [], _native.backward, _native.Prepared

    def note(steps: Any, dy: Any, gradients: list[Any]) -> None:
        specs = (step._spec[4] if "stats" in step._spec[0] else step._spec for step in steps)
        names = " ".join(spec[0] for spec in specs)
        calls.append(SimpleNamespace(steps=names, dy=dy, gradients=gradients))

    def spy(x: Any, steps: Any, dy: Any, gradients: Any, *others: Any) -> Any:
        note(steps, dy, [gradient for *_, gradient in gradients])
        return backward(x, steps, dy, gradients, *others)

    def prepare_spy(*call: Any) -> Any:
        _, _, steps, dy, gradients, _, inputs, _, _, results = call
        prepared = prepare(*call)

        def run(*arguments: Any) -> Any:
            made = prepared.run(*arguments)
            slots = {slot: arguments[index] for slot, index in inputs}
            slots |= dict(zip(results, made, strict=True))
            note(steps, slots[dy[0]], [slots[slot] for *_, (slot,) in gradients])
            return made

        return prepared if gradients is None else SimpleNamespace(run=run)

    monkeypatch.setattr(_native, "backward", spy)
    monkeypatch.setattr(_native, "Prepared", prepare_spy)
    monkeypatch.setattr(_call, "prepared", {})
    return calls
