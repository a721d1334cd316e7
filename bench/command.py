"""The `normfuse` command as a source of workloads and timings."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

# Taken before OpenMP loads and binds this thread to one CPU, which children would inherit.
CPUS = sorted(os.sched_getaffinity(0))

BUILT = Path(__file__).resolve().parent.parent / "build/cli/normfuse"
TIMEOUT_SECONDS = 600


class View(TypedDict):
    number: int
    shape: list[int]
    strides: list[int]


class Step(TypedDict):
    operation: str
    axes: list[int]
    groups: int
    eps: float
    momentum: float
    scalar: float
    keep_axes: bool
    tf32: bool
    operands: list[View]


class Workload(TypedDict):
    name: str
    tables: list[str]
    dtype: str
    backward: bool
    x: View
    steps: list[Step]


class Device(TypedDict):
    name: str
    features: str
    is_gpu: bool
    compute_units: int


class Result(TypedDict):
    ms: float
    copy_ms: float
    kernels: str


class CommandError(Exception):
    """The command failed; the text is its own message."""


@dataclass(frozen=True)
class Command:
    path: Path
    dtype: str | None

    def _run(self, *arguments: str) -> dict[str, Any]:
        try:
            done = subprocess.run(
                [self.path, *arguments, "--json"],
                capture_output=True,
                errors="replace",
                timeout=TIMEOUT_SECONDS,
                preexec_fn=lambda: os.sched_setaffinity(0, CPUS),
            )
        except subprocess.TimeoutExpired as error:
            raise CommandError(f"no result after {TIMEOUT_SECONDS} s") from error
        except OSError as error:
            raise CommandError(f"cannot run {self.path}: {error.strerror}") from error
        if done.returncode != 0:
            raise CommandError(done.stderr.strip() or f"exit status {done.returncode}")
        document: dict[str, Any] = json.loads(done.stdout)
        return document

    def _bench(self, *arguments: str) -> dict[str, Any]:
        return self._run("bench", *arguments, *([f"--dtype={self.dtype}"] if self.dtype else []))

    def device(self, backend: str) -> Device:
        device: Device = self._run("info", f"--backend={backend}")["device"]
        return device

    def workloads(self, names: list[str]) -> list[Workload]:
        workloads: list[Workload] = self._bench("--list", *names)["workloads"]
        return workloads

    def time(
        self, name: str, backend: str, repeats: int, threads: int, inputs: Path | None
    ) -> Result:
        """With a folder for the inputs, it saves them there and checks its result."""
        options = [f"--backend={backend}", f"--repeats={repeats}", f"--threads={threads}"]
        options.append(f"--save-inputs={inputs}" if inputs else "--no-check")
        result: Result = self._bench(name, *options)["results"][0]
        return result

    def check_chain(self, chain: list[str], backend: str) -> None:
        """Of the options that describe a chain. It also fills the cache of kernels."""
        if not self._bench(*chain, f"--backend={backend}", "--repeats=1")["results"][0]["checked"]:
            raise CommandError(f"the result on {backend} could not be checked")

    def time_chain(self, chain: list[str], backend: str, repeats: int) -> float:
        options = (f"--backend={backend}", f"--repeats={repeats}", "--no-check")
        return float(self._bench(*chain, *options)["results"][0]["ms"])
