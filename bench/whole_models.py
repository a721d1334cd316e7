#!/usr/bin/env python3
"""Times whole models under fuse, beside eager, torch.compile, both together, and Liger.

A gain is eager's time over fuse's, and a lead the better of eager's and torch.compile's over it.
"""

import argparse
import functools
import importlib.util
import sys

import race
import races
import small_model_table
import torch
import whole_model_table

GROUPS = {"large": whole_model_table.ROWS, "small": small_model_table.ROWS}
ROWS = GROUPS["large"] | GROUPS["small"]
CONTENDERS = ("eager", "fuse", "liger", "compile", "both")
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        type=str.lower,
        metavar="MODEL",
        help="or `large`, the default, or `small`",
    )
    add("--dtype", type=str.lower, choices=DTYPES, help="by default bf16 on CUDA, f32 on the CPU")
    races.add_options(parser, CONTENDERS, repeats=9)
    options = parser.parse_args()
    names = [name for given in options.names or ["large"] for name in GROUPS.get(given, [given])]
    if unknown := [name for name in names if name not in ROWS]:
        parser.error(f"unknown models: {', '.join(unknown)}; see --list")
    is_listing_all = options.list and not options.names
    options.names = [*(ROWS if is_listing_all else dict.fromkeys(names))]
    options.dtype = options.dtype or ("bf16" if options.device == "cuda" else "f32")
    return options


def entrant(name: str, options: argparse.Namespace) -> races.Entrant:
    row = ROWS[name]
    return races.Entrant(
        name,
        functools.partial(whole_model_table.make, row, DTYPES[options.dtype]),
        [each for each in options.contenders if each != "liger" or row.has_liger],
        row.gigabytes,
        row.gigabytes / 4,  # half the bytes, and none for most of a compiler's time
        must_fuse=True,
    )


def main() -> int:
    options = parse_arguments()
    if options.list:
        print(*(f"{name:14} {ROWS[name].description}" for name in options.names), sep="\n")
        return 0
    has_liger = options.device == "cuda" and importlib.util.find_spec("liger_kernel")
    if "liger" in options.contenders and not has_liger:
        print("Liger is skipped: it needs CUDA and the package liger-kernel")
        options.contenders.remove("liger")
    entrants = [entrant(name, options) for name in options.names]
    outcomes = races.run(entrants, race.start, options.dtype, options)
    races.print_summary("whole models", outcomes)
    return int(any(outcome.errors for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
