"""What each chain saves, from the profiles of a plain model's step and of a fused one's.

The two lists of calls are aligned as two texts are. What only the plain step has is what a chain
has replaced.
"""

import bisect
import json
import os
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from normfuse.torch._timing import synchronize

_OURS = "normfuse::"
_BACKWARD = "autograd::engine::evaluate_function: "


@dataclass
class Call:
    name: str
    shapes: str = ""
    ms: float = 0.0
    is_chain: bool = False
    is_backward: bool = False


@dataclass(frozen=True)
class Saving:
    steps: str
    """Of a chain, or of several that PyTorch runs nothing between."""
    calls: int
    plain_ms: float
    fused_ms: float

    @property
    def saved_ms(self) -> float:
        return self.plain_ms - self.fused_ms


@dataclass(frozen=True)
class Cost:
    operation: str
    calls: int
    ms: float


def _outermost_calls(events: Sequence[dict[str, Any]]) -> tuple[list[Call], list[float]]:
    """Operators, chains and nodes of backward, each with its time on the host; and their starts."""
    on_host = (e for e in events if e.get("cat") in ("cpu_op", "user_annotation"))
    calls: list[Call] = []
    starts: list[float] = []
    end = -np.inf
    for event in sorted(on_host, key=lambda event: (event["ts"], -event["dur"])):
        name = event["name"]
        if "::" in name and event["ts"] >= end:
            shapes = str(event.get("args", {}).get("Input Dims", [])[:2])
            shown = name.removeprefix(_BACKWARD).removeprefix("aten::")
            calls.append(Call(shown, shapes, event["dur"] / 1e3, False, name.startswith(_BACKWARD)))
            starts.append(event["ts"])
            end = event["ts"] + event["dur"]
        if name.startswith(_OURS) and not calls[-1].is_chain:
            steps = name.partition("(")[2].removesuffix(")") or name.removeprefix(_OURS)
            calls[-1].name, calls[-1].is_chain = (
                "backward of " * calls[-1].is_backward + steps,
                True,
            )
    return calls, starts


def calls_in(events: Sequence[dict[str, Any]], *, on_gpu: bool) -> list[Call]:
    """From a trace in Chrome's format. On a GPU a call's time is that of the work it launched."""
    calls, starts = _outermost_calls(events)
    if not on_gpu or not calls:
        return calls
    launches = (e for e in events if e.get("cat") in ("cuda_runtime", "cuda_driver"))
    launched_at = {event["args"]["correlation"]: event["ts"] for event in launches}
    for call in calls:
        call.ms = 0.0
    for event in events:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            time = launched_at.get(event["args"]["correlation"], -np.inf)
            if place := bisect.bisect(starts, time):
                calls[place - 1].ms += event["dur"] / 1e3
    return calls


def record(step: Callable[[], object], device: torch.device) -> list[Call]:
    on_gpu = device.type == "cuda"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*clears events at the end of each cycle")
        with profile(activities=activities, record_shapes=True) as recorded:
            step()
            synchronize(device)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        recorded.export_chrome_trace(str(path))
        return calls_in(json.loads(path.read_text())["traceEvents"], on_gpu=on_gpu)


def _common(plain: Sequence[Call], fused: Sequence[Call]) -> list[tuple[int, int]]:
    """The places of a longest common subsequence. difflib's greedy one mixes up repeated layers."""
    numbers: dict[tuple[str, str], int] = {}
    a, b = (
        np.array(
            [
                -1 if c.is_chain else numbers.setdefault((c.name, c.shapes), len(numbers))
                for c in calls
            ]
        )
        for calls in (plain, fused)
    )
    lengths = np.zeros((len(a) + 1, len(b) + 1), np.int32)
    for i, number in enumerate(a):
        best = np.maximum(lengths[i, 1:], lengths[i, :-1] + (b == number))
        lengths[i + 1, 1:] = np.maximum.accumulate(best)
    pairs, i, j = [], len(a), len(b)
    while i and j:
        if a[i - 1] == b[j - 1]:
            i, j = i - 1, j - 1
            pairs.append((i, j))
        elif lengths[i - 1, j] == lengths[i, j]:
            i -= 1
        else:
            j -= 1
    return pairs[::-1]


def _savings_in_order(plain: list[Call], fused: list[Call]) -> list[Saving]:
    """A chain runs in the place of its last operation, so what has no partner is the next one's."""
    found, plain_ms, fused_ms, last_i, last_j = [], 0.0, 0.0, -1, -1
    for i, j in [*_common(plain, fused), (len(plain), len(fused))]:
        only_fused = fused[last_j + 1 : j]
        plain_ms += sum(call.ms for call in plain[last_i + 1 : i])
        fused_ms += sum(call.ms for call in only_fused)
        if chains := [call.name for call in only_fused if call.is_chain]:
            found.append(Saving("; ".join(chains), 1, plain_ms, fused_ms))
            plain_ms = fused_ms = 0.0
        last_i, last_j = i, j
    return found


def savings(plain: list[Call], fused: list[Call]) -> list[Saving]:
    """Summed over chains of the same steps, with the largest first."""
    forward = ([call for call in calls if not call.is_backward] for calls in (plain, fused))
    backward = ([call for call in calls[::-1] if call.is_backward] for calls in (plain, fused))
    alike = defaultdict(list)
    for saving in _savings_in_order(*forward) + _savings_in_order(*backward):
        alike[saving.steps].append(saving)
    sums = (
        Saving(steps, len(all_), sum(s.plain_ms for s in all_), sum(s.fused_ms for s in all_))
        for steps, all_ in alike.items()
    )
    return sorted(sums, key=lambda saving: -saving.saved_ms)


def costs(fused: list[Call]) -> list[Cost]:
    """Of what PyTorch still runs, with the largest first."""
    others = [call for call in fused if not call.is_chain]
    sums = (
        Cost(name, count, sum(call.ms for call in others if call.name == name))
        for name, count in Counter(call.name for call in others).items()
    )
    return sorted(sums, key=lambda cost: -cost.ms)
