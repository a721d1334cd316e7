"""Wall time of calls that are compared with each other."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping

import torch

# A sample of the slowest call fills this, so that waiting for the device is a small part of it.
_SAMPLE_SECONDS = 0.02

# A process that uses less than this share of a core over such a pause has no compiler running.
_PAUSE_SECONDS = 0.25
_IDLE_SHARE = 0.1
_MOST_PAUSES = 240


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_of(call: Callable[[], object], device: torch.device, count: int = 1) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / count


def _is_idle() -> bool:
    start = time.process_time()
    time.sleep(_PAUSE_SECONDS)
    return time.process_time() - start < _IDLE_SHARE * _PAUSE_SECONDS


def wait_for_kernels(call: Callable[[], object], device: torch.device) -> None:
    """Repeats a call until it has all its kernels, which CUDA's back end compiles in threads."""
    for _ in range(_MOST_PAUSES if device.type == "cuda" else 0):
        seconds_of(call, device)
        if _is_idle():
            return


def median_seconds(
    calls: Mapping[str, Callable[[], object]], device: torch.device, rounds: int
) -> dict[str, float]:
    """The calls take turns, in a changing order, so that a busy machine slows all alike.

    Each sample has as many calls, or they would share its cold start and its last wait unequally.
    """
    names, collects = list(calls), gc.isenabled()
    samples: dict[str, list[float]] = {name: [] for name in names}
    gc.disable()
    try:
        for call in calls.values():
            call()
        slowest = max(seconds_of(call, device) for call in calls.values())
        count = math.ceil(_SAMPLE_SECONDS / slowest)
        for _ in range(rounds):
            for name in names:
                samples[name].append(seconds_of(calls[name], device, count))
            names.append(names.pop(0))
    finally:
        if collects:
            gc.enable()
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
