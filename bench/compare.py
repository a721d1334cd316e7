#!/usr/bin/env python3
"""Times normfuse beside PyTorch eager and torch.compile, row by row in one run.

Prints a Markdown table of milliseconds with each row's speed bars. A peer that fails leaves a gap
with its reason. The exit status is 1 if normfuse itself failed on a row.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import report
from command import Command, CommandError, Device

# Without these glibc returns each large output to the kernel, and PyTorch pays to fault it in anew.
MALLOC_SETTINGS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    built = Path(__file__).resolve().parent.parent / "build/tools/normfuse"
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="workloads (default: the device's table)")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    add("--opencl", action="store_true", help="also time the OpenCL back end, beside CUDA")
    add("--normfuse", type=Path, default=built, help="the command (default: build/tools/normfuse)")
    add("--dtype", choices=["f32", "f16", "bf16"], help="instead of each workload's own")
    add("--threads", type=positive, help="CPU threads for all (default: normfuse's choice)")
    add("--repeats", type=positive, help="timings a round (default: 7 on the CPU, 21 on CUDA)")
    add("--rounds", type=positive, help="turns that each takes (default: 3 on the CPU, 1 on CUDA)")
    add("--json", type=Path, metavar="FILE", help="also write the results here, after each row")
    options = parser.parse_args()
    if options.opencl and options.device != "cuda":
        parser.error("--opencl needs --device cuda")
    options.backends = [options.device, *(["opencl"] if options.opencl else [])]
    options.repeats = options.repeats or (7 if options.device == "cpu" else 21)
    options.rounds = options.rounds or (3 if options.device == "cpu" else 1)
    return options


def time_ours(row: report.Row, command: Command, options: argparse.Namespace, check: bool) -> None:
    for backend in options.backends:
        if backend in row.gaps:
            continue
        try:
            name = row.workload["name"]
            result = command.time(name, backend, options.repeats, options.threads, check)
        except CommandError as error:
            row.gaps[backend] = str(error)
            continue
        row.record(backend, result["ms"])
        row.record(f"{backend} copy", result["copy_ms"])
        row.kernels[backend] = result["kernels"]


def time_row(row: report.Row, command: Command, options: argparse.Namespace) -> None:
    import peers

    model: peers.Model | None = None
    calls: dict[str, peers.Call] = {}
    for turn in range(options.rounds):
        time_ours(row, command, options, check=turn == 0)
        for peer, prepare in peers.PEERS.items():
            if peer in row.gaps:
                continue
            try:
                model = model or peers.Model(row.workload, options.device)
                calls[peer] = calls.get(peer) or prepare(model)
                row.record(peer, peers.median_ms(calls[peer], options.device, options.repeats))
            except Exception as error:
                row.gaps[peer] = " ".join(f"{type(error).__name__}: {error}".split())[:300]


def open_devices(command: Command, backends: list[str]) -> dict[str, Device]:
    devices = {backend: command.device(backend) for backend in backends}
    if "opencl" in devices and not devices["opencl"]["is_gpu"]:
        raise CommandError(f"OpenCL's device is no GPU: {devices['opencl']['name']}")
    return devices


def compare(options: argparse.Namespace) -> int:
    command = Command(options.normfuse.resolve(), options.dtype)
    devices = open_devices(command, options.backends)
    options.threads = options.threads or command.device("cpu")["compute_units"]
    table = "cpu" if options.device == "cpu" else "gpu"
    workloads = [
        w for w in command.workloads(options.names) if options.names or table in w["tables"]
    ]

    import peers

    version = peers.configure(options.threads)
    for backend, device in devices.items():
        print(f"{backend}: {device['name']} ({device['features']}).")
    threads = f", {options.threads} threads" if options.device == "cpu" else ""
    print(f"PyTorch {version}{threads}. Medians in milliseconds.\n")
    print(report.header(options.backends), flush=True)

    own_dtypes = {w["name"]: w["dtype"] for w in Command(command.path, None).workloads([])}
    rows: list[report.Row] = []
    for workload in workloads:
        rows.append(report.Row(workload, workload["dtype"] == own_dtypes[workload["name"]]))
        time_row(rows[-1], command, options)
        print(report.line(rows[-1], options.backends), flush=True)
        if options.json:
            results = [row.as_json(options.backends) for row in rows]
            setting = {"devices": devices, "pytorch": version, "threads": options.threads}
            options.json.write_text(json.dumps({**setting, "results": results}, indent=2) + "\n")
        peers.forget_row()
    print("", *report.summary(rows, options.backends), sep="\n")
    return int(any(backend in row.gaps for row in rows for backend in options.backends))


def main() -> int:
    options = parse_arguments()
    if options.device == "cpu" and not MALLOC_SETTINGS.keys() <= os.environ.keys():
        # glibc reads them only when a process starts.
        os.execve(sys.executable, [sys.executable, *sys.argv], {**MALLOC_SETTINGS, **os.environ})
    try:
        return compare(options)
    except (CommandError, ModuleNotFoundError, OSError) as error:
        print(f"compare.py: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
