"""Runs the Python samples of README.md and docs/."""

from pathlib import Path

import pytest
import torch
from samples import find_samples

SAMPLES = [sample for sample in find_samples() if sample.language == "python"]


def undefined_names() -> dict[str, object]:
    """What a sample may use without making it."""
    channels = 64
    return {
        "torch": torch,
        "model": torch.nn.Sequential(torch.nn.GroupNorm(32, channels), torch.nn.SiLU()),
        "x": torch.randn(4, channels),
        "residual": torch.randn(4, channels),
        "weight": torch.randn(channels),
        "bias": torch.randn(channels),
    }


@pytest.mark.parametrize("page", sorted({sample.page for sample in SAMPLES}))
def test_samples_run_in_the_order_of_their_page(
    page: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(tmp_path)
    names = undefined_names()
    for sample in SAMPLES:
        if sample.page == page:
            # The padding makes a traceback give the page's own line numbers.
            code = compile("\n" * (sample.line - 1) + sample.text, page, "exec")
            with torch.enable_grad():
                exec(code, names)
