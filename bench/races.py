"""Runs many models' races: each worker prepares a model, and then they are timed one by one."""

import argparse
import dataclasses
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import race
import summary
import workers
from race import Case, Outcome
from workers import Worker, WorkerError

PEERS = ("eager", "compile", "liger", "eager-tf32", "compile-tf32")
SLOWER, MORE_MEMORY = 1.03, 1.01  # smaller differences are noise
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "NORMFUSE_CACHE_DIR")

NAME_WIDTH = 14
FIRST_CALLS = ("eager", "fuse", "compile")

USABLE_MEMORY = 0.9
PROCESS_GIGABYTES = 0.9  # CUDA's context, and the weights of a model that waits


@dataclass(frozen=True)
class Entrant:
    name: str
    make: Callable[[str], Case]
    """From the device. It is sent to a worker."""
    contenders: list[str]
    building_gigabytes: float
    """About what it needs on CUDA while the wanted result is computed."""
    entering_gigabytes: float
    """And while the contenders are compiled and checked."""
    must_fuse: bool = False


class Memory:
    """Keeps the workers from asking for more of the GPU than it has."""

    def __init__(self) -> None:
        self.held: dict[Worker, float] = {}
        self.changed = threading.Condition()

    def take(self, worker: Worker, needed: float, usable: float) -> None:
        with self.changed:
            self.changed.wait_for(
                lambda: not (held := sum(self.held.values())) or held + needed <= usable
            )
            self.held[worker] = needed

    def keep(self, worker: Worker, needed: float) -> None:
        with self.changed:
            self.held[worker] = needed
            self.changed.notify_all()


def add_options(parser: argparse.ArgumentParser, known: tuple[str, ...], repeats: int) -> None:
    def contenders(text: str) -> list[str]:
        names = text.lower().replace(",", " ").split()
        if not names or set(names) - set(known):
            raise argparse.ArgumentTypeError(f"{text!r} is not a list of {', '.join(known)}")
        return [name for name in known if name in names]

    add, listed = parser.add_argument, ",".join(known)
    add("--contenders", type=contenders, default=listed, metavar="LIST", help=f"of {listed}")
    add("--profile", action="store_true", help="show where a step's time goes, for eager and fuse")
    add("--cold", action="store_true", help="start with empty caches of kernels")
    workers.add_options(parser, repeats=repeats, jobs=15)


def _measure(place: Worker | WorkerError, options: argparse.Namespace) -> Outcome:
    try:
        if isinstance(place, WorkerError):
            raise place
        outcome = place.run(race.measure, options.repeats, ["eager", "fuse"] * options.profile)
    except WorkerError as error:
        return Outcome(errors=[str(error)])
    if outcome.is_spoiled:
        place.kill()
    return outcome


def _saved_peers(name: str, options: argparse.Namespace) -> list[str]:
    """Eager is always timed anew: it needs no compiler, and small differences from it matter."""
    saved = options.peers["rows"].get(name) if options.peers else None
    return [peer for peer in PEERS[1:] if saved and peer in saved["ms"]]


def _in_waves(
    entrants: list[Entrant], pool: list[Worker], options: argparse.Namespace
) -> Iterator[tuple[Entrant, Outcome]]:
    memory = Memory()

    def prepare(worker: Worker, entrant: Entrant) -> Worker | WorkerError:
        saved = _saved_peers(entrant.name, options)
        try:
            total = worker.run(race.gigabytes, options.device)
            usable = USABLE_MEMORY * total - PROCESS_GIGABYTES * len(pool)
            memory.take(worker, entrant.building_gigabytes, usable)
            worker.run(race.build, entrant.make, options.device)
            memory.keep(worker, entrant.entering_gigabytes)
            worker.run(race.enter, [name for name in entrant.contenders if name not in saved])
        except WorkerError as error:
            return error
        finally:
            memory.keep(worker, 0)
        return worker

    for first in range(0, len(entrants), len(pool)):
        wave = entrants[first : first + len(pool)]
        with ThreadPoolExecutor(len(wave)) as threads:
            places = list(threads.map(prepare, pool, wave))
        for entrant, place in zip(wave, places, strict=True):
            yield entrant, _measure(place, options)


def ratio(outcome: Outcome, ours: str, *peers: str) -> float | None:
    """The best peer's time over ours. It needs them all, or a failure would flatter us."""
    if any(name not in outcome.ms for name in (ours, *peers)):
        return None
    return min(outcome.ms[peer] for peer in peers) / outcome.ms[ours]


def _memory_ratio(outcome: Outcome) -> float | None:
    eager, ours = outcome.peak_mib.get("eager"), outcome.peak_mib.get("fuse")
    return ours / eager if eager and ours is not None else None


def _cell(value: float | None, width: int, digits: int) -> str:
    return f"{'-':>{width}}" if value is None else f"{value:{width}.{digits}f}"


def _print_heading(names: list[str]) -> None:
    times = "".join(f"{name:>{max(9, len(name) + 1)}}" for name in names)
    others = "  gain  lead  peak MiB: eager, fuse  chains  first call, s"
    print(f"{'ms a step':{NAME_WIDTH}}{times}{others}")


def _print_row(name: str, outcome: Outcome, names: list[str], explains: bool) -> None:
    line = f"{name[: NAME_WIDTH - 1]:{NAME_WIDTH}}"
    line += "".join(_cell(outcome.ms.get(each), max(9, len(each) + 1), 3) for each in names)
    line += _cell(ratio(outcome, "fuse", "eager"), 6, 2)
    line += _cell(ratio(outcome, "fuse", "eager", "compile"), 6, 2)
    line += _cell(outcome.peak_mib.get("eager"), 16, 0) + _cell(outcome.peak_mib.get("fuse"), 7, 0)
    firsts = (
        f"{n} {outcome.first_call_s[n]:.1f}" for n in FIRST_CALLS if n in outcome.first_call_s
    )
    notes = [f"FAILED {error}" for error in outcome.errors] + outcome.profile
    notes += [f"left {operations}: {reason}" for operations, reason in outcome.left if explains]
    print(f"{line}{outcome.chains:8}  {', '.join(firsts)}", *notes, sep="\n    ", flush=True)


def print_ratios(title: str, outcomes: dict[str, Outcome], ours: str, *peers: str) -> None:
    found = {name: each for name, o in outcomes.items() if (each := ratio(o, ours, *peers))}
    if found:
        print(f"  {title}: {summary.mean_and_worst(found)}")


def print_summary(title: str, outcomes: dict[str, Outcome]) -> None:
    def named(what: str, excesses: dict[str, float | None], limit: float) -> None:
        known = {name: excess for name, excess in excesses.items() if excess}
        found = [f"{name} {excess:.2f}" for name, excess in known.items() if excess > limit]
        if known:
            print(f"  {what} by over {limit - 1:.0%}: {', '.join(found) or 'none'}")

    print(f"{title}, {len(outcomes)} rows")
    print_ratios("fuse's gain over eager", outcomes, "fuse", "eager")
    print_ratios("over compile", outcomes, "fuse", "compile")
    print_ratios("its lead, over the better of those", outcomes, "fuse", "eager", "compile")
    print_ratios("over Liger", outcomes, "fuse", "liger")
    print_ratios("both, over compile", outcomes, "both", "compile")
    for ours, peer in (("fuse", "eager"), ("both", "compile")):
        named(
            f"{ours} is slower than {peer}",
            {n: ratio(o, peer, ours) for n, o in outcomes.items()},
            SLOWER,
        )
    named("fuse takes more memory", {n: _memory_ratio(o) for n, o in outcomes.items()}, MORE_MEMORY)
    if failed := [name for name, outcome in outcomes.items() if outcome.errors]:
        print(f"  FAILED: {', '.join(failed)}")


def run(
    entrants: list[Entrant], start: Callable[[], object], setting: str, options: argparse.Namespace
) -> dict[str, Outcome]:
    names = [n for n in options.contenders if any(n in each.contenders for each in entrants)]
    outcomes: dict[str, Outcome] = {}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty,
        workers.started(min(options.jobs, len(entrants)), start, options) as pool,
    ):
        if options.cold:
            os.environ.update({name: f"{empty}/{name}" for name in CACHES})
        conditions, saved = "", {}
        for entrant, outcome in _in_waves(entrants, pool, options):
            if not conditions:
                conditions = f"{pool[0].run(workers.describe_device, options.device)}, {setting}"
                print(conditions)
                saved = workers.saved_rows(options, conditions)
                _print_heading(names)
            for peer in _saved_peers(entrant.name, options):
                outcome.ms[peer] = saved[entrant.name]["ms"][peer]
                outcome.first_call_s[peer] = saved[entrant.name]["first_call_s"][peer]
            if entrant.must_fuse and "fuse" in outcome.ms and not outcome.chains:
                outcome.errors.append("nothing was fused")
            outcomes[entrant.name] = outcome
            _print_row(entrant.name, outcome, names, options.explain)
            workers.save(
                options, conditions, {n: dataclasses.asdict(o) for n, o in outcomes.items()}
            )
    return outcomes
