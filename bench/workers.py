"""Processes that prepare a benchmark's rows side by side, and then take turns to time them."""

import argparse
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

ENVIRONMENT = {
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # each worker is one of many compilers already
    "KINETO_LOG_LEVEL": "6",  # or the profiler announces each start and stop
}
# These spare the CPU's peers a page fault on every fresh output.
CPU_ENVIRONMENT = {
    "NORMFUSE_BACKEND": "cpu",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
}


class WorkerError(Exception):
    """A task raised, crashed or hung."""


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0][:300]


class Worker:
    """A process that keeps what it has compiled. After any failure a new one takes its place, since
    a kernel's fault spoils all later CUDA calls."""

    def __init__(self, start: Callable[[], object], timeout: float) -> None:
        self.start, self.timeout = start, timeout
        self.pool: ProcessPoolExecutor | None = None
        self.pid = 0

    def stop(self) -> None:
        if self.pool is not None:
            self.pool.shutdown(wait=False)
            self.pool = None

    def kill(self) -> None:
        for child in multiprocessing.active_children():
            if child.pid == self.pid:
                child.kill()
        self.stop()

    def run(self, task: Callable[..., Result], *arguments: object) -> Result:
        try:
            if self.pool is None:
                self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                self.pid = self.pool.submit(os.getpid).result()
                self.pool.submit(self.start).result(self.timeout)
            return self.pool.submit(task, *arguments).result(self.timeout)
        except Exception as error:
            self.kill()
            is_late = isinstance(error, TimeoutError)
            reason = f"no result after {self.timeout:g} s" if is_late else first_line(error)
            raise WorkerError(reason) from error


@contextmanager
def started(
    count: int, start: Callable[[], object], options: argparse.Namespace
) -> Iterator[list[Worker]]:
    """Each runs `start` before its first task."""
    for name, value in (ENVIRONMENT | (CPU_ENVIRONMENT if options.device == "cpu" else {})).items():
        os.environ.setdefault(name, value)
    workers = [Worker(start, options.timeout) for _ in range(count)]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.stop()


def side_by_side(
    workers: list[Worker], items: Sequence[Item], prepare: Callable[[Worker, Item], object]
) -> dict[Item, Worker | WorkerError]:
    """For each item the worker that has prepared it, or what went wrong."""
    pending = iter(items)
    places: dict[Item, Worker | WorkerError] = {}

    def take_items(worker: Worker) -> None:
        for item in pending:
            try:
                prepare(worker, item)
                places[item] = worker
            except WorkerError as error:
                places[item] = error

    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(take_items, workers))
    return places


def describe_device(device: str) -> str:
    import torch

    name = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    return f"{name}, PyTorch {torch.__version__}"


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _saved_run(text: str) -> dict[str, Any]:
    try:
        saved = json.loads(Path(text).read_text())
        return {"conditions": saved["conditions"], "rows": saved["rows"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"{text} is no saved run: {first_line(error)}") from error


def add_options(parser: argparse.ArgumentParser, *, repeats: int, jobs: int) -> None:
    add = parser.add_argument
    add("--list", action="store_true", help="describe the rows and run nothing")
    add("--device", type=str.lower, choices=["cuda", "cpu"], default="cuda")
    add("--repeats", type=positive, default=repeats, help="timings behind each median")
    add("--jobs", type=positive, default=min(jobs, os.cpu_count() or 1), help="processes")
    add("--timeout", type=positive, default=400, help="seconds that a row may take")
    add("--explain", action="store_true", help="say what was left to PyTorch, and why")
    add("--json", type=Path, metavar="FILE", help="save the results, after each row")
    add("--peers", type=_saved_run, metavar="FILE", help="take the peers' times from a saved run")


def saved_rows(options: argparse.Namespace, conditions: str) -> dict[str, Any]:
    if options.peers and options.peers["conditions"] != conditions:
        print(f"WARNING: the peers' times are from {options.peers['conditions']}")
    return dict(options.peers["rows"]) if options.peers else {}


def save(options: argparse.Namespace, conditions: str, rows: dict[str, Any]) -> None:
    if options.json:
        options.json.write_text(json.dumps({"conditions": conditions, "rows": rows}))
