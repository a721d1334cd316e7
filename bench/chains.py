#!/usr/bin/env python3
"""Times real models' chains under normfuse, PyTorch eager and torch.compile, in both directions.

Several processes compile the rows side by side, and then take turns to check and time them. A lead
is the better peer's time over normfuse's.
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import chain_worker
from chain_table import BY_NAME, ROWS, N, Row
from chain_worker import Outcome, Settings

PEERS = ("eager", "compile")
OURS = "normfuse"
DIRECTIONS = ("forward", "backward")
MAX_JOBS = 12

# Each worker is one of many compilers already. The last two spare the CPU's peers a page fault on
# every fresh output.
ENVIRONMENT = {
    "NORMFUSE_COMPILE": "always",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
}


class Worker:
    """A process that keeps what it has compiled. After any failure a new one takes its place, since
    a kernel's fault spoils all later CUDA calls."""

    def __init__(self, settings: Settings, timeout: float) -> None:
        self.settings, self.timeout = settings, timeout
        self.pool: ProcessPoolExecutor | None = None
        self.pid = 0

    def start(self) -> ProcessPoolExecutor:
        if self.pool is None:
            self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self.pid = self.pool.submit(os.getpid).result()
            self.pool.submit(chain_worker.start, self.settings.device).result()
        return self.pool

    def stop(self) -> None:
        if self.pool is not None:
            self.pool.shutdown(wait=False)
            self.pool = None

    def kill(self) -> None:
        for child in multiprocessing.active_children():
            if child.pid == self.pid:
                child.kill()
        self.stop()

    def run(self, task: Callable[[str, Settings], Outcome], row: Row) -> Outcome:
        try:
            outcome = self.start().submit(task, row.name, self.settings).result(self.timeout)
        except Exception as error:
            reason = str(error).partition("\n")[0] or f"no result after {self.timeout:g} s"
            outcome = Outcome(errors=[f"{type(error).__name__}: {reason}"])
            self.kill()
        return outcome


def compile_side_by_side(rows: list[Row], workers: list[Worker]) -> dict[str, Worker | Outcome]:
    """For each row the worker that has it compiled, or the failure that ended its worker."""
    pending = iter(rows)
    places: dict[str, Worker | Outcome] = {}

    def take_rows(worker: Worker) -> None:
        for row in pending:
            outcome = worker.run(chain_worker.warm_up, row)
            places[row.name] = worker if worker.pool else outcome

    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(take_rows, workers))
    return places


def lead_of(outcome: Outcome, direction: str) -> float | None:
    """Needs both peers, or a failure of the faster one would flatter us."""
    times = outcome.ms.get(direction, {})
    if any(name not in times for name in (*PEERS, OURS)):
        return None
    return min(times[peer] for peer in PEERS) / times[OURS]


def print_heading(directions: tuple[str, ...]) -> None:
    columns = "".join(f"{name:>9}" for name in ("copy", *PEERS, OURS)) + f"{'lead':>6}"
    print(f"{'':17}" + "".join(f"{name + ', ms':^{len(columns)}}" for name in directions).rstrip())
    print(f"{'row':17}{columns * len(directions)}  chains")


def print_row(row: Row, outcome: Outcome, directions: tuple[str, ...], explains: bool) -> None:
    line = f"{row.name:17}"
    for direction in directions:
        times, lead = outcome.ms.get(direction, {}), lead_of(outcome, direction)
        for name in ("copy", *PEERS, OURS):
            line += f"{times[name]:9.3f}" if name in times else f"{'-':>9}"
        line += f"{lead:6.2f}" if lead else f"{'-':>6}"
    line += f"  {outcome.chains}" + (f", {len(outcome.left)} left" if outcome.left else "")
    line += f" (lacks {row.lacks})" if row.lacks else ""
    notes = [f"FAILED {error}" for error in outcome.errors]
    notes += [f"left {entry}" for entry in outcome.left if explains]
    print(line, *notes, sep="\n    ", flush=True)


def print_summary(outcomes: dict[str, Outcome], direction: str) -> None:
    counted = [name for name in outcomes if not BY_NAME[name].lacks]
    counted = [name for name in counted if direction == "forward" or BY_NAME[name].has_backward]
    leads = {name: lead for name in counted if (lead := lead_of(outcomes[name], direction))}
    if leads:
        worst = min(leads, key=leads.__getitem__)
        print(
            f"{direction}: mean lead {statistics.geometric_mean(leads.values()):.2f} over "
            f"{len(leads)} rows; the worst is {worst} at {leads[worst]:.2f}"
        )
    if missing := [name for name in counted if name not in leads]:
        print(f"{direction}: no lead for {', '.join(missing)}")


def list_rows(rows: list[Row]) -> None:
    for row in rows:
        shape = " x ".join(str(row.batch if size == N else size) for size in row.inputs[0].shape)
        lacks = f"; lacks {row.lacks}" if row.lacks else ""
        print(f"{row.name:17} {shape:26} {row.function.__name__}, as in {row.model}{lacks}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="ROW", help="by default all")
    add("--list", action="store_true", help="describe the rows and run nothing")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--direction", choices=DIRECTIONS, help="by default both")
    add("--shrink", type=positive, help="divide each batch by this: 1 on CUDA, 8 on the CPU")
    add("--repeats", type=positive, default=21, help="timings behind each median")
    add("--jobs", type=positive, default=min(MAX_JOBS, os.cpu_count() or 1), help="processes")
    add("--timeout", type=positive, default=180, help="seconds that a row may take")
    add("--explain", action="store_true", help="say what was left to PyTorch, and why")
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--peers", type=Path, metavar="FILE", help="take the peers' times from a saved run")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BY_NAME]:
        parser.error(f"unknown rows: {', '.join(unknown)}; see --list")
    if arguments.peers and not arguments.peers.is_file():
        parser.error(f"{arguments.peers} is not a file")
    return arguments


def saved_times(path: Path, conditions: str) -> dict[str, dict[str, dict[str, float]]]:
    saved = json.loads(path.read_text())
    if saved["conditions"] != conditions:
        print(f"WARNING: the peers' times are from {saved['conditions']}")
    return {name: outcome["ms"] for name, outcome in saved["rows"].items()}


def run(rows: list[Row], workers: list[Worker], arguments: argparse.Namespace) -> bool:
    """Whether every row ran and was right."""
    settings = workers[0].settings
    places = compile_side_by_side(rows, workers)
    device = workers[0].start().submit(chain_worker.describe_device, settings.device).result()
    conditions = device + (f", batches over {settings.shrink}" if settings.shrink > 1 else "")
    print(conditions)
    saved = saved_times(arguments.peers, conditions) if arguments.peers else {}

    print_heading(settings.directions)
    outcomes = {}
    for row in rows:
        place = places[row.name]
        outcome = place.run(chain_worker.measure, row) if isinstance(place, Worker) else place
        if outcome.errors and isinstance(place, Worker):
            place.kill()
        for direction, times in outcome.ms.items():
            earlier = saved.get(row.name, {}).get(direction, {})
            times.update({peer: earlier[peer] for peer in PEERS if peer in earlier})
        print_row(row, outcome, settings.directions, arguments.explain)
        outcomes[row.name] = outcome
        if arguments.json:
            results = {name: dataclasses.asdict(each) for name, each in outcomes.items()}
            arguments.json.write_text(json.dumps({"conditions": conditions, "rows": results}))
    for direction in settings.directions:
        print_summary(outcomes, direction)
    return not any(outcome.errors for outcome in outcomes.values())


def main() -> int:
    arguments = parse_arguments()
    rows = [BY_NAME[name] for name in arguments.names] or ROWS
    if arguments.list:
        list_rows(rows)
        return 0
    for name, value in ENVIRONMENT.items():
        if arguments.device == "cpu" or not name.startswith("MALLOC"):
            os.environ.setdefault(name, value)
    if arguments.device == "cpu":
        os.environ.setdefault("NORMFUSE_BACKEND", "cpu")
    settings = Settings(
        device=arguments.device,
        shrink=arguments.shrink or (8 if arguments.device == "cpu" else 1),
        repeats=arguments.repeats,
        contenders=(OURS,) if arguments.peers else (*PEERS, OURS),
        directions=(arguments.direction,) if arguments.direction else DIRECTIONS,
    )
    workers = [Worker(settings, arguments.timeout) for _ in range(min(arguments.jobs, len(rows)))]
    try:
        return 0 if run(rows, workers, arguments) else 1
    finally:
        for worker in workers:
            worker.stop()


if __name__ == "__main__":
    sys.exit(main())
