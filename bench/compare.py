#!/usr/bin/env python3
"""Times normfuse beside its peers, on the same inputs and row by row in one run.

The rows are the workloads of `normfuse bench`. Every output is checked. A peer that is missing or
fails leaves a gap in the Markdown table, with its reason. The exit status is 1 if normfuse fails.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

import report
import roster
from command import BUILT, Command, CommandError, Device
from workers import positive

if TYPE_CHECKING:
    import peers

CPU_SETTINGS = {
    # Or glibc returns each large output to the kernel, and PyTorch pays to fault it in anew.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(16 << 30),
    # Or two threads may share a core, and spin there waiting for each other.
    "OMP_PROC_BIND": "spread",
}

# Long enough for the idle threads of one contestant to stop spinning before the next one starts.
PAUSE_SECONDS = 0.1


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="workloads (default: the device's table)")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    add("--opencl", action="store_true", help="also time the OpenCL back end, beside CUDA")
    add("--normfuse", type=Path, default=BUILT, help="the command (default: build/cli/normfuse)")
    add("--dtype", choices=["f32", "f16", "bf16"], help="instead of each workload's own")
    add("--threads", type=positive, help="CPU threads for all (default: normfuse's choice)")
    add("--isa", choices=list(roster.ISA_CAPS), help="cap the CPU's instruction set for all")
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


def time_ours(
    row: report.Row, command: Command, options: argparse.Namespace, inputs: Path | None
) -> None:
    for backend in options.backends:
        if backend in row.gaps:
            continue
        try:
            name = row.workload["name"]
            result = command.time(name, backend, options.repeats, options.threads, inputs)
        except CommandError as error:
            row.gaps[backend] = str(error)
            continue
        row.record(backend, result["ms"])
        row.record(f"{backend} copy", result["copy_ms"])
        row.kernels[backend] = result["kernels"]


def note_gap(row: report.Row, peer: str, error: Exception) -> None:
    import peers

    reason = f"{type(error).__name__}: {error}"
    if isinstance(error, peers.UnsupportedError):
        reason = str(error)
    row.gaps[peer] = " ".join(reason.split())[:300]


def prepare_peers(
    row: report.Row, names: list[str], options: argparse.Namespace, inputs: Path
) -> dict[str, "peers.Call"]:
    """Checks each way that a peer has to run the row, and gives its fastest."""
    import peers

    calls = {}
    model, checker = None, None
    for peer in names:
        try:
            model = model or peers.load_model(row.workload, options.device, inputs)
            checker = checker or peers.Checker(model)
            ways = list(roster.PEERS[peer].ways(model))
            for call in ways:
                checker.check(call())
            if len(ways) > 1:
                ways.sort(key=lambda call: peers.median_ms(call, options.device, options.repeats))
            calls[peer] = ways[0]
        except Exception as error:
            note_gap(row, peer, error)
    return calls


def time_row(
    row: report.Row, command: Command, names: list[str], options: argparse.Namespace
) -> None:
    import peers

    with tempfile.TemporaryDirectory() as folder:
        time_ours(row, command, options, Path(folder))
        row.rounds.clear()  # compiling takes long, and the machine's state may drift meanwhile
        calls = prepare_peers(row, names, options, Path(folder))
    for _ in range(options.rounds):
        time.sleep(PAUSE_SECONDS)
        time_ours(row, command, options, None)
        for peer, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            try:
                row.record(peer, peers.median_ms(call, options.device, options.repeats))
            except Exception as error:
                note_gap(row, peer, error)


def open_devices(command: Command, backends: list[str]) -> dict[str, Device]:
    devices = {backend: command.device(backend) for backend in backends}
    if "opencl" in devices and not devices["opencl"]["is_gpu"]:
        raise CommandError(f"OpenCL's device is no GPU: {devices['opencl']['name']}")
    return devices


def print_setting(
    devices: dict[str, Device], versions: dict[str, str], options: argparse.Namespace
) -> None:
    for backend, device in devices.items():
        threads = f", {options.threads} threads" if backend == "cpu" else ""
        print(f"{backend}: {device['name']} ({device['features']}{threads}).")
    for peer, version in versions.items():
        counts = roster.counts(peer, options.isa)
        note = "" if counts else f"; it cannot be capped at {options.isa}, so it does not count"
        print(f"{roster.PEERS[peer].title}: {version}{note}.")
    print("Medians in milliseconds.\n")
    print(report.header(options.backends, list(versions)), flush=True)


def compare(options: argparse.Namespace) -> int:
    command = Command(options.normfuse.resolve(), options.dtype)
    devices = open_devices(command, options.backends)
    options.threads = options.threads or command.device("cpu")["compute_units"]
    table = "cpu" if options.device == "cpu" else "gpu"
    workloads = [
        w for w in command.workloads(options.names) if options.names or table in w["tables"]
    ]

    versions, missing = roster.find(options.device)
    import peers

    peers.configure(options.threads)
    print_setting(devices, versions, options)
    present = [peer for peer in versions if peer not in missing]
    counted = [peer for peer in versions if roster.counts(peer, options.isa)]

    rows: list[report.Row] = []
    for workload in workloads:
        row = report.Row(workload, counted)
        row.gaps.update(dict.fromkeys(missing, "missing"))
        time_row(row, command, present, options)
        rows.append(row)
        print(report.line(row, options.backends, list(versions)), flush=True)
        results = [row.as_json(options.backends) for row in rows]
        document = {
            "devices": devices,
            "peers": versions,
            "threads": options.threads,
            "results": results,
        }
        if options.json:
            options.json.write_text(json.dumps(document, indent=2) + "\n")
        peers.forget_row()
    print("", *report.summary(rows, options.backends), sep="\n")
    return int(any(backend in row.gaps for row in rows for backend in options.backends))


def main() -> int:
    options = parse_arguments()
    os.environ.update(roster.ISA_CAPS.get(options.isa, {}))
    if options.device == "cpu" and not CPU_SETTINGS.keys() <= os.environ.keys():
        # glibc reads them only when a process starts.
        os.execve(sys.executable, [sys.executable, *sys.argv], {**CPU_SETTINGS, **os.environ})
    try:
        return compare(options)
    except (CommandError, ModuleNotFoundError, OSError) as error:
        print(f"compare.py: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
