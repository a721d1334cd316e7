#!/usr/bin/env python3
"""Times real chains on OpenCL beside CUDA, on the same GPU, through `normfuse bench --chain`.

PyTorch has no OpenCL tensors, so rows of chains.py are given to the command as steps.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import summary
import workers
from chain_table import BY_NAME, N
from command import BUILT, Command, CommandError
from workers import positive

DIRECTIONS = ("forward", "backward")

# In a shape, {n} is the batch.
CHAINS = {
    "llama-rms": "rms_norm",
    "add-rms": "add, store, rms_norm",
    "head-rms": "rms_norm",
    "add-ln": "add, layer_norm",
    "dropout-add-ln": "dropout, add, layer_norm",
    "swiglu": "silu, mul",
    "bias-gelu": "add(1x4096), gelu",
    "mask-softmax": "mul(0.125), add({n}x1x512x512), softmax",
    "rms-rope": "rms_norm, rope(0)",
    "cross-entropy": "cross_entropy",
    "odd-entropy": "cross_entropy",
    "mix-experts": "mul({n}x6x1), sum(1)",
    "add-rms-fp8": "add, store, rms_norm, quantize_dynamic",
    "adaln": "layer_norm, modulate",
    "time-gn-silu": "add({n}x640x1x1), group_norm, silu",
    "gn-silu": "group_norm, silu",
    "short-ln": "layer_norm",
    "quick-gelu": "keep, mul(1.702), sigmoid, mul(#0)",
    "channel-ln": "layer_norm(1)",
    "bn-add-relu": "batch_norm_training, add, relu",
    "bn-add-relu-7": "batch_norm_training, add, relu",
    "bn-hardswish": "batch_norm, hardswish",
    "relu-max-pool": "relu, max_pool",
    "log-softmax": "log_softmax",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", type=str.lower, metavar="ROW", help=f"of {', '.join(CHAINS)}")
    add("--normfuse", type=Path, default=BUILT, help="the command (default: build/cli/normfuse)")
    add("--against", type=str.lower, default="cuda", help="the other back end (default: cuda)")
    add("--direction", type=str.lower, choices=DIRECTIONS, help="by default both")
    add("--shrink", type=positive, default=1, help="divide each batch by this")
    add("--repeats", type=positive, default=21, help="timings behind each median")
    add("--jobs", type=positive, default=os.cpu_count(), help="processes that compile and check")
    add("--json", type=Path, metavar="FILE", help="save the results, after each row")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in CHAINS]:
        parser.error(f"unknown rows: {', '.join(unknown)}; see --help")
    return options


def arguments_of(name: str, direction: str, shrink: int) -> list[str]:
    x, batch = BY_NAME[name].inputs[0], max(1, BY_NAME[name].batch // shrink)
    shape = "x".join(str(batch if size == N else size) for size in x.shape)
    flags = ["--channels-last"] * x.channels_last + ["--backward"] * (direction == "backward")
    return [f"--shape={shape}", f"--chain={CHAINS[name].format(n=batch)}", *flags]


def compare(options: argparse.Namespace) -> bool:
    """Whether every row ran and was right."""
    command, backends = Command(options.normfuse.resolve(), "bf16"), (options.against, "opencl")
    conditions = "; ".join(f"{each}: {command.device(each)['name']}" for each in backends)
    print(conditions)
    rows = {
        f"{name} {direction}": arguments_of(name, direction, options.shrink)
        for name in options.names or CHAINS
        for direction in ([options.direction] if options.direction else DIRECTIONS)
        if direction == "forward" or BY_NAME[name].has_backward
    }
    with ThreadPoolExecutor(options.jobs) as threads:
        checks = {
            (row, backend): threads.submit(command.check_chain, arguments, backend)
            for row, arguments in rows.items()
            for backend in backends
        }

    print(f"{'ms':26}{backends[0]:>9}{backends[1]:>9}  OpenCL's speed")
    times, speeds = {}, {}
    for row, arguments in rows.items():
        try:
            for backend in backends:
                checks[row, backend].result()
            other, ours = (command.time_chain(arguments, b, options.repeats) for b in backends)
        except CommandError as error:
            print(f"{row:26}FAILED {error}", flush=True)
            continue
        times[row], speeds[row] = {"ms": {backends[0]: other, "opencl": ours}}, other / ours
        print(f"{row:26}{other:9.3f}{ours:9.3f}{other / ours:6.2f}", flush=True)
        workers.save(options, conditions, times)
    for direction in DIRECTIONS:
        if found := {row.split()[0]: s for row, s in speeds.items() if row.endswith(direction)}:
            print(f"OpenCL's speed, {direction}: {summary.mean_and_worst(found)}")
    return len(times) == len(rows)


def main() -> int:
    options = parse_arguments()
    os.environ.setdefault("NORMFUSE_COMPILE", "always")
    try:
        return 0 if compare(options) else 1
    except CommandError as error:
        print(f"opencl.py: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
