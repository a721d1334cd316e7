"""The CUDA kernels of a row of chains.py, with their times and launch shapes."""

import json
import tempfile
from pathlib import Path
from typing import Any

import chain_worker
import torch
from chain_worker import Settings
from peers import Call
from torch.profiler import ProfilerActivity, profile

NAME_WIDTH = 70


def _kernels(call: Call) -> list[dict[str, Any]]:
    call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        call()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        recorded.export_chrome_trace(str(trace))
        events = json.loads(trace.read_text())["traceEvents"]
    return sorted((e for e in events if e.get("cat") == "kernel"), key=lambda event: event["ts"])


def describe(name: str, contender: str, direction: str, settings: Settings) -> list[str]:
    """A kernel that starts early is charged only from the end of the one before it."""
    lines, end = [f"{name}, {direction}, {contender}:"], 0.0
    for kernel in _kernels(chain_worker.call_of(name, contender, direction, settings)):
        start, end = max(kernel["ts"], end), kernel["ts"] + kernel["dur"]
        launch = kernel["args"]
        blocks, threads = (torch.Size(launch[key]).numel() for key in ("grid", "block"))
        lines.append(
            f"{end - start:9.1f} us {blocks:7} x {threads:4} threads,"
            f" {launch['registers per thread']:3} registers  {kernel['name'][:NAME_WIDTH]}"
        )
    return lines
