from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from normfuse import _native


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


@pytest.fixture
def training(inference: None) -> Iterator[None]:
    with torch.enable_grad():
        yield


@pytest.fixture
def backward_calls(monkeypatch: pytest.MonkeyPatch) -> list[SimpleNamespace]:
    """What has reached the library's backward: the steps' names, dy and the gradients."""
    calls, backward = [], _native.backward

    def spy(x: Any, steps: Any, dy: Any, gradients: Any, *others: Any) -> Any:
        specs = (step._spec[4] if "stats" in step._spec[0] else step._spec for step in steps)
        names = " ".join(spec[0] for spec in specs)
        calls.append(SimpleNamespace(steps=names, dy=dy, gradients=[g for *_, g in gradients]))
        return backward(x, steps, dy, gradients, *others)

    monkeypatch.setattr(_native, "backward", spy)
    return calls
