#!/usr/bin/env python3
"""Times real models' chains under normfuse, PyTorch eager and torch.compile, in both directions.

Several processes compile the rows side by side, and then take turns to check and time them. A lead
is the better peer's time over normfuse's.
"""

import argparse
import dataclasses
import functools
import inspect
import os
import re
import sys
import textwrap

import chain_profile
import chain_random
import chain_worker
import roster
import summary
import workers
from chain_table import BY_NAME, OF_TOKENS, Row
from chain_worker import Outcome, Settings, row_named
from workers import Worker, WorkerError, positive

PEERS = ("eager", "compile")
OURS = "normfuse"
OTHERS = [name for name in roster.PEERS if name not in PEERS]
DIRECTIONS = ("forward", "backward")
TOKEN_CALLS = 100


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
    notes = [f"FAILED {error}" for error in outcome.errors] + outcome.gaps
    notes += [
        f"{roster.PEERS[name].title}, {direction}: {ms:.3f}"
        for direction, times in outcome.ms.items()
        for name, ms in times.items()
        if name in OTHERS
    ]
    notes += [f"left {entry}" for entry in outcome.left if explains]
    print(line, *notes, sep="\n    ", flush=True)


def print_summary(outcomes: dict[str, Outcome], direction: str) -> None:
    counted = [
        row for row in map(row_named, outcomes) if direction == "forward" or row.has_backward
    ]
    for kind in ("real", "random"):
        names = [row.name for row in counted if bool(row.source) == (kind == "random")]
        leads = {name: lead for name in names if (lead := lead_of(outcomes[name], direction))}
        if leads:
            print(f"{direction} leads of {kind} chains: {summary.mean_and_worst(leads)}")
            print(f"    {summary.distribution(leads)}")
        if missing := [name for name in names if name not in leads]:
            print(f"{direction}: no lead for {', '.join(missing)}")
    times = {name: outcome.ms.get(direction, {}) for name, outcome in outcomes.items()}
    for peer in OTHERS:
        leads = {name: ms[peer] / ms[OURS] for name, ms in times.items() if {peer, OURS} <= {*ms}}
        if leads:
            print(f"{direction}, over {roster.PEERS[peer].title}: {summary.mean_and_worst(leads)}")


def list_rows(rows: list[Row]) -> None:
    for row in rows:
        print(f"{row.name}: {row.model}")
        print(f"    inputs: {'; '.join(each.describe(row.batch) for each in row.inputs)}")
        print(textwrap.indent(row.source or inspect.getsource(row.function).rstrip(), "    "))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", type=str.lower, metavar="ROW", help="`real`, the default, is the table")
    add("--random", type=positive, default=0, metavar="COUNT", help="draw this many random rows")
    add("--seed", type=positive, default=1, help="of the random rows")
    add("--direction", type=str.lower, choices=DIRECTIONS, help="by default both")
    add("--shrink", type=positive, help="divide each batch by this: 1 on CUDA, 8 on the CPU")
    add("--f32", action="store_true", help="make every bf16 input f32")
    add("--others", action="store_true", help=f"also time {', '.join(OTHERS)}, where they apply")
    add("--one-token", action="store_true", help=f"time {TOKEN_CALLS} dependent calls of batch 1")
    add(
        "--profile", type=float, default=0, metavar="LEAD", help="list the kernels of rows under it"
    )
    workers.add_options(parser, repeats=21, jobs=14)
    options = parser.parse_args()
    if options.profile and options.device != "cuda":
        parser.error("--profile lists CUDA's kernels")
    given = options.names or ([] if options.random else ["real"])
    real = OF_TOKENS if options.one_token else [*BY_NAME]
    names = [name for each in given for name in (real if each == "real" else [each])]
    names += [chain_random.name_of(options.seed, index) for index in range(options.random)]
    if unknown := [n for n in names if n not in BY_NAME and not re.fullmatch(r"random-\d+-\d+", n)]:
        parser.error(f"unknown rows: {', '.join(unknown)}; see --list")
    if options.one_token and (options.direction == "backward" or options.others or options.shrink):
        parser.error("--one-token is forward only, and takes neither --others nor --shrink")
    if options.one_token and not set(names) <= set(OF_TOKENS):
        parser.error(f"the rows of --one-token are {', '.join(OF_TOKENS)}")
    options.names = [*dict.fromkeys(names)]
    return options


def measure(place: Worker | WorkerError, name: str, settings: Settings) -> Outcome:
    try:
        if isinstance(place, WorkerError):
            raise place
        outcome = place.run(chain_worker.measure, name, settings)
    except WorkerError as error:
        return Outcome(errors=[str(error)])
    if outcome.is_spoiled:
        place.kill()
    return outcome


def print_kernels(
    place: Worker, name: str, outcome: Outcome, settings: Settings, limit: float
) -> None:
    for direction, times in outcome.ms.items():
        if (lead_of(outcome, direction) or limit) < limit:
            for contender in {min(PEERS, key=times.__getitem__), OURS} & {*settings.contenders}:
                lines = place.run(chain_profile.describe, name, contender, direction, settings)
                print(*lines, sep="\n", flush=True)


def run(pool: list[Worker], settings: Settings, options: argparse.Namespace) -> bool:
    """Whether every row ran and was right."""

    def settings_of(name: str) -> Settings:
        is_saved = options.peers and name in options.peers["rows"]
        return dataclasses.replace(settings, contenders=(OURS,)) if is_saved else settings

    places = workers.side_by_side(
        pool,
        options.names,
        lambda worker, name: worker.run(chain_worker.warm_up, name, settings_of(name)),
    )
    device = pool[0].run(workers.describe_device, settings.device)
    conditions = device + ", f32" * settings.is_f32
    if settings.calls > 1:
        conditions += f", {settings.calls} calls of one token"
    elif settings.shrink > 1:
        conditions += f", batches over {settings.shrink}"
    print(conditions)
    saved = workers.saved_rows(options, conditions)

    print_heading(settings.directions)
    outcomes = {}
    for name in options.names:
        outcome = outcomes[name] = measure(places[name], name, settings_of(name))
        for direction, times in outcome.ms.items():
            earlier = saved[name]["ms"].get(direction, {}) if name in saved else {}
            times.update({peer: earlier[peer] for peer in PEERS if peer in earlier})
        print_row(row_named(name), outcome, settings.directions, options.explain)
        workers.save(options, conditions, {n: dataclasses.asdict(o) for n, o in outcomes.items()})
    for direction in settings.directions:
        print_summary(outcomes, direction)
    for name, outcome in outcomes.items():  # last, since the profiler slows a process for good
        if isinstance(place := places[name], Worker) and not outcome.errors:
            print_kernels(place, name, outcome, settings_of(name), options.profile)
    return not any(outcome.errors for outcome in outcomes.values())


def find_others(device: str) -> tuple[str, ...]:
    versions, missing = roster.find(device)
    others = [name for name in OTHERS if name in versions]
    print(*(f"{roster.PEERS[name].title}: {versions[name]}" for name in others), sep="\n")
    return tuple(name for name in others if name not in missing)


def main() -> int:
    options = parse_arguments()
    if options.list:
        list_rows([row_named(name) for name in options.names])
        return 0
    os.environ.setdefault("NORMFUSE_COMPILE", "always")
    settings = Settings(
        device=options.device,
        shrink=options.shrink or (8 if options.device == "cpu" else 1),
        repeats=options.repeats,
        contenders=(*PEERS, OURS),
        directions=(options.direction,) if options.direction else DIRECTIONS,
        is_f32=options.f32,
        others=find_others(options.device) if options.others else (),
    )
    if options.one_token:
        settings = dataclasses.replace(
            settings, shrink=sys.maxsize, directions=("forward",), calls=TOKEN_CALLS
        )
    start = functools.partial(chain_worker.start, options.device)
    with workers.started(min(options.jobs, len(options.names)), start, options) as pool:
        return 0 if run(pool, settings, options) else 1


if __name__ == "__main__":
    sys.exit(main())
