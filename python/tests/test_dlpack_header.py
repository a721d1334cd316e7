"""The extension's own declarations of DLPack, against the header that PyTorch ships."""

import subprocess
from pathlib import Path

import pytest
import torch

PINS = Path(__file__).parents[2] / "tests" / "interfaces" / "dlpack.c"


def test_declarations_agree_with_the_header() -> None:
    headers = Path(torch.__file__).parent / "include"
    if "DLPackExchangeAPI" not in (headers / "ATen" / "dlpack.h").read_text():
        pytest.skip("this PyTorch ships an older DLPack")
    command = ["cc", "-std=c11", "-fsyntax-only", "-isystem", headers, PINS]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
