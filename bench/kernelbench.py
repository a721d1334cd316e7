#!/usr/bin/env python3
"""Times KernelBench's problems under fuse, beside eager and torch.compile.

FOLDER is yours, with level1/ and level2/ from github.com/ScalingIntelligence/KernelBench. Its files
are run as Python. A gain is eager's time over fuse's, and a lead the better peer's over it.
"""

import argparse
import functools
import os
import re
import sys
from pathlib import Path

import kernelbench_problems
import race
import races
import torch
from kernelbench_problems import Problem, Survey
from race import Outcome
from workers import first_line, positive

CONTENDERS = ("eager", "fuse", "compile", "eager-tf32", "fuse-tf32", "compile-tf32")
PRODUCT = re.compile(r"conv(_transpose)?\dd|linear|matmul|b?mm")
LONE = "it has nothing to fuse"


def parse_arguments() -> tuple[argparse.Namespace, list[Problem]]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER")
    add("names", nargs="*", metavar="PROBLEM", help="a level, or a problem such as 2/11")
    add("--only", type=str.lower, choices=["odd", "even"], help="by the problem's number")
    add("--cap", type=positive, metavar="N", help="cut the files' sizes down to N, as for a CPU")
    races.add_options(parser, CONTENDERS, repeats=5)
    options = parser.parse_intermixed_args()
    problems = kernelbench_problems.find(options.folder, options.cap)
    if not problems:
        parser.error(f"{options.folder} has no problems in level1/ or level2/")
    known = {name for each in problems for name in (each.name, str(each.level))}
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"unknown problems: {', '.join(unknown)}; see --list")
    problems = [p for p in problems if {p.name, str(p.level)} & set(options.names or known)]
    problems = [p for p in problems if options.only in (None, "odd" if p.number % 2 else "even")]
    if not problems:
        parser.error(f"none of those problems is {options.only}")
    return options, problems


def start(device: str, compiles: bool) -> None:
    """The compiler's own start must not hold the memory of a problem."""
    race.start()
    if compiles and device == "cuda":
        torch.compile(lambda x: x + 1)(torch.ones(8, device=device))


def entrant(problem: Problem, survey: Survey, options: argparse.Namespace) -> races.Entrant:
    has_tf32 = survey.has_product and options.device == "cuda"
    return races.Entrant(
        problem.name,
        functools.partial(kernelbench_problems.make, problem, survey.has_convolution),
        [each for each in options.contenders if has_tf32 or not each.endswith("-tf32")],
        survey.gigabytes,
        survey.gigabytes,
    )


def is_covered(outcome: Outcome) -> bool:
    """Whether PyTorch has only products, and lone operations that it runs as fast."""
    return "fuse" in outcome.ms and all(
        reason.startswith(LONE) or all(map(PRODUCT.fullmatch, operations.split()))
        for operations, reason in outcome.left
    )


def print_summary(outcomes: dict[str, Outcome], surveys: dict[Problem, Survey]) -> None:
    second = {problem: survey for problem, survey in surveys.items() if problem.level == 2}
    groups = {
        "level 1": [problem for problem in surveys if problem.level == 1],
        "level 2": [*second],
        "level 2 with a matrix product": [p for p, s in second.items() if s.has_product],
        "level 2 with a convolution": [p for p, s in second.items() if s.has_convolution],
    }
    for title, problems in groups.items():
        group = {problem.name: outcomes[problem.name] for problem in problems}
        if group:
            races.print_summary(title, group)
        if any("compile-tf32" in outcome.ms for outcome in group.values()):
            # Without a matrix product, PyTorch's default is TF32 already.
            for name in {p.name for p in problems if not surveys[p].has_product}:
                ms = group[name].ms
                group[name] = Outcome(ms | {f"{each}-tf32": time for each, time in ms.items()})
            races.print_ratios("fuse, over compile with TF32", group, "fuse", "compile-tf32")
            races.print_ratios("all with TF32, over eager", group, "fuse-tf32", "eager-tf32")
            races.print_ratios("all with TF32, over compile", group, "fuse-tf32", "compile-tf32")
    others = [name for name, outcome in outcomes.items() if not is_covered(outcome)]
    print(
        f"{len(outcomes) - len(others)} of {len(outcomes)} leave PyTorch only products, views and "
        f"lone operations" + f"; not {', '.join(others)}" * bool(others)
    )


def main() -> int:
    options, problems = parse_arguments()
    if options.list:
        print(*(f"{problem.name:6} {problem.path.stem}" for problem in problems), sep="\n")
        return 0
    race.start()
    surveys = {}
    for problem in problems:
        try:
            surveys[problem] = kernelbench_problems.survey(problem)
        except Exception as error:
            print(f"{problem.name} FAILED in PyTorch: {first_line(error)}")
    if not surveys:
        return 1
    os.environ.setdefault("NORMFUSE_COMPILE", "always")
    entrants = [entrant(problem, survey, options) for problem, survey in surveys.items()]
    compiles = any(name.startswith("compile") for name in options.contenders) and not options.peers
    setting = f"sizes cut to {options.cap}" if options.cap else "full sizes"
    outcomes = races.run(
        entrants, functools.partial(start, options.device, compiles), setting, options
    )
    print_summary(outcomes, surveys)
    return int(len(surveys) < len(problems) or any(each.errors for each in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
