"""Where a step's time goes, and the most memory that it holds."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from normfuse.torch._timing import synchronize
from torch.profiler import ProfilerActivity, profile

SHOWN = 12
NAME_WIDTH = 110


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """What a call adds to its model and inputs, in PyTorch's allocator."""
    if device.type == "cuda":
        # Blocks that others have left would be handed out whole, and counted so.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        call()
    profiler: Any = recorded.profiler
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate((event.nbytes() for event in events), initial=0)))


def _host_ms(call: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def _largest(title: str, items: list[tuple[float, int, str]]) -> list[str]:
    """Of items with their microseconds, count and name."""
    total, count = sum(item[0] for item in items), sum(item[1] for item in items)
    lines = [f"  {total / 1e3:.2f} ms in {count} {title}"]
    for microseconds, calls, name in sorted(items, reverse=True)[:SHOWN]:
        short = name.replace("void ", "").replace("at::native::", "")[:NAME_WIDTH]
        lines.append(f"  {microseconds / 1e3:8.3f} {calls:4} x {short}")
    return lines


def describe(name: str, call: Callable[[], object], device: torch.device) -> list[str]:
    host_ms = statistics.median(_host_ms(call, device) for _ in range(3))
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    with profile(activities=activities) as recorded:
        call()
        synchronize(device)
    events = recorded.key_averages()
    on_host = [event for event in events if event.device_type.name == "CPU"]
    kernels = [e for e in events if e.device_type.name == "CUDA" and not e.is_user_annotation]
    lines = [f"{name}: the host is done with a step after {host_ms:.2f} ms"]
    if kernels:
        lines += _largest("kernels", [(e.self_device_time_total, e.count, e.key) for e in kernels])
    items = [(e.self_cpu_time_total, e.count, e.key) for e in on_host if "Synchronize" not in e.key]
    return lines + _largest("calls on the host, which the profiler slows", items)
