"""Finding the NVRTC that PyTorch's wheels bring."""

import os
import sys
from pathlib import Path

import pytest
from normfuse._run import nvrtc_path


def install(site: Path, file: str) -> str:
    library = site / "nvidia" / file
    library.parent.mkdir(parents=True)
    library.touch()
    return str(library.parent)


def test_the_users_folders_come_first_and_then_each_wheels(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    newer = install(tmp_path / "a", "cu13/lib/libnvrtc.so.13")
    older = install(tmp_path / "b", "cuda_nvrtc/lib/libnvrtc.so.12")
    install(tmp_path / "b", "cu13/lib/libcublas.so.13")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "a"), str(tmp_path / "b")])
    monkeypatch.setenv("NORMFUSE_NVRTC_PATH", "/mine")
    assert os.fsdecode(nvrtc_path()).split(os.pathsep) == ["/mine", newer, older]


def test_without_a_wheel_there_is_no_folder(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delenv("NORMFUSE_NVRTC_PATH", raising=False)
    assert nvrtc_path() == b""
