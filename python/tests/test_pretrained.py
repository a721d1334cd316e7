"""Public models keep their logits, and their norms and activations run on our kernels."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import pretrained
import pytest
import torch
from support import fused_copy

pytestmark = [pytest.mark.pretrained, pytest.mark.usefixtures("lone_layers_are_ours")]

# One of these is at the heart of each norm and activation, the hand-written ones included.
OPERATORS = (
    "batch_norm",
    "layer_norm",
    "rms_norm",
    "rsqrt",
    "relu",
    "relu_",
    "gelu",
    "tanh",
    "softmax",
)


def count_in_pytorch(call: Callable[[], Any]) -> Counter[str]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    names = (event.name.removeprefix("aten::") for event in profile.events())
    return Counter(name for name in names if name in OPERATORS)


@pytest.mark.parametrize("route", ["fuse", "compile"])
@pytest.mark.parametrize("name", pretrained.NAMES)
def test_logits_and_coverage(name: str, route: str) -> None:
    try:
        case = pretrained.load(name, "cpu")
    except (ImportError, OSError) as error:
        pytest.skip(f"{name} is not available: {error}")
    torch.compiler.reset()
    fused = (
        fused_copy(case.model) if route == "fuse" else torch.compile(case.model, backend="normfuse")
    )

    ours, theirs = case.logits(fused), case.logits(case.model)
    error = float((ours - theirs).abs().max() / theirs.abs().max())
    before = count_in_pytorch(lambda: case.logits(case.model))
    after = count_in_pytorch(lambda: case.logits(fused))
    print(f"{name} by {route}: error {error:.1e}; {dict(after)} left of {dict(before)}")
    assert error <= 1e-4
    assert before.total() > 10
    assert after.total() <= 0.1 * before.total()
