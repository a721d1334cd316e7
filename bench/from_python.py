"""Times the Python package beside PyTorch eager. Every result is checked before it is timed."""

import argparse
import copy
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import first_calls
import models
import normfuse as nf
import peers
import pretrained
import torch
import torch.nn.functional as F
from normfuse.torch import fuse
from torch import Tensor, nn

ROUNDS = 15
ROUND_SECONDS = 0.01
TOLERANCE = 1e-4  # of the largest value
ROUTES: dict[str, Callable[[nn.Module], Any]] = {"fuse": fuse, "compile": torch.compile}


def wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def check(ours: Tensor, theirs: Tensor) -> None:
    error = float((ours - theirs).abs().max() / theirs.abs().max())
    if not error <= TOLERANCE:
        raise SystemExit(f"the result differs from PyTorch's by {error:.1e} of its largest value")


def wall_seconds(calls: dict[str, Callable[[], object]], device: str) -> dict[str, float]:
    """Medians over interleaved rounds, so that a busy machine slows all alike."""

    def sample(call: Callable[[], object], count: int) -> float:
        wait(device)
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait(device)
        return (time.perf_counter() - start) / count

    quickest = min(sample(call, 2) for call in calls.values() for _ in range(2))
    count = max(1, int(ROUND_SECONDS / quickest))
    rounds = [[sample(call, count) for call in calls.values()] for _ in range(ROUNDS)]
    return dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))


class AddNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(4096, eps=1e-5)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        y: Tensor = self.norm(x + residual)
        return y


def time_call(options: argparse.Namespace) -> None:
    print("add + RMSNorm on one row of 4096, microseconds of wall time")
    x, r = torch.randn(2, 1, 4096, device=options.device)
    model = AddNorm().to(options.device)
    fused, weight = fuse(copy.deepcopy(model), strict=True), model.norm.weight
    calls: dict[str, Callable[[], Tensor]] = {
        "eager functions": lambda: F.rms_norm(x + r, (4096,), weight, 1e-5),
        "normfuse.run": lambda: nf.run(x, [nf.add(r), nf.rms_norm(weight, 1e-5)]),
        "eager module": lambda: model(x, r),
        "fused module": lambda: fused(x, r),
    }
    for call in calls.values():
        check(call(), model(x, r))
    for name, seconds in wall_seconds(dict(calls), options.device).items():
        print(f"  {name:16} {1e6 * seconds:7.1f}")


def time_this_first_call(name: str, route: str, device: str) -> None:
    model, call = first_calls.MODELS[name](device)
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))  # Dynamo's imports
    call(model)
    seconds = []
    for prepare in (lambda m: m, ROUTES[route]):
        wait(device)
        start = time.perf_counter()
        call(prepare(model))
        wait(device)
        seconds.append(time.perf_counter() - start)
    print(f"  {name:16} {route:8} {seconds[1] - seconds[0]:7.3f}")


def time_first_call(options: argparse.Namespace) -> None:
    print(
        "the first call less eager's, in a new process that has run the model, seconds", flush=True
    )
    for name in first_calls.MODELS:
        for route in ROUTES if options.compile and name in first_calls.UNLIKE_BLOCKS else ["fuse"]:
            command = [sys.executable, __file__, "--device", options.device, "--first-call-of"]
            with tempfile.TemporaryDirectory() as cache:
                environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
                subprocess.run([*command, name, route], check=True, env=environment)


def time_workloads(options: argparse.Namespace) -> None:
    print("the reference models, milliseconds:  eager    fused     copy  fused/copy  eager/fused")
    for name in models.MODELS if options.device == "cuda" else ("w1", "w4", "w5"):
        model, x = models.build(name, options.device, full_size=True)
        fused = fuse(copy.deepcopy(model), strict=True)
        y = fused(x)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            check(y, model(x))
        source = x.new_empty(sum(t.numel() for t in (x, y, *model.parameters())) // 2)
        del y
        calls = (
            functools.partial(model, x),
            functools.partial(fused, x),
            functools.partial(torch.empty_like(source).copy_, source),
        )
        eager, ours, moved = (peers.median_ms(call, options.device, ROUNDS) for call in calls)
        ratios = f"{ours / moved:11.2f} {eager / ours:12.2f}"
        print(f"  {name:31} {eager:8.3f} {ours:8.3f} {moved:8.3f} {ratios}")


def time_models(options: argparse.Namespace) -> None:
    print("whole models, milliseconds of wall time")
    for name in pretrained.NAMES:
        case = pretrained.load(name, options.device, weights=not options.random_weights)
        runs: dict[str, Callable[..., object]] = {"eager": case.model}
        runs["fuse"] = fuse(copy.deepcopy(case.model))
        if options.compile:
            torch.compiler.reset()
            runs["compile"] = torch.compile(case.model, backend="normfuse")
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            for run in runs.values():
                check(case.logits(run), case.logits(case.model))
        times = wall_seconds(
            {label: functools.partial(case.logits, run) for label, run in runs.items()},
            options.device,
        )
        print(f"  {name:24}", *(f"{label} {1e3 * s:8.2f}" for label, s in times.items()), sep="  ")


def training_cases(device: str) -> dict[str, tuple[nn.Module, Tensor]]:
    torch.manual_seed(0)
    with torch.device(device):
        tail = models.W4(8192 if device == "cuda" else 2048)
        tail.linear = nn.Identity()  # type: ignore[assignment]
        return {
            "w4-tail": (tail, torch.randn(1024, len(tail.scale), requires_grad=True)),
            "cnn": (models.Cnn(32), torch.randn(32, 1, 32, 32)),
            "transformer": (models.Transformer(256), torch.randint(128, (8, 128))),
        }


def gradients(model: nn.Module, x: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        wanted = [tensor for tensor in (x, *model.parameters()) if tensor.requires_grad]
        return torch.autograd.grad(model(x), wanted, dy)


def time_training(options: argparse.Namespace) -> None:
    print("forward and backward; milliseconds of wall time, and MiB kept for backward")
    for name, (model, x) in training_cases(options.device).items():
        runs, dy = {"eager": model, "fuse": fuse(copy.deepcopy(model))}, torch.randn_like(model(x))
        calls = {label: functools.partial(gradients, run, x, dy) for label, run in runs.items()}
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            theirs, ours = (torch.cat([g.flatten() for g in call()]) for call in calls.values())
        check(ours, theirs)
        print(f"  {name:12}", end="")
        for label, seconds in wall_seconds(dict(calls), options.device).items():
            kept = models.kept_bytes(functools.partial(runs[label], x)) / 2**20
            print(f"  {label} {1e3 * seconds:8.2f} ms {kept:6.1f} MiB", end="")
        print()


PARTS = {
    "call": time_call,
    "first": time_first_call,
    "workloads": time_workloads,
    "models": time_models,
    "training": time_training,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=("cpu", "cuda")
    )
    parser.add_argument("--random-weights", action="store_true", help="download no models")
    parser.add_argument(
        "--compile",
        action="store_true",
        help="time torch.compile too: our back end, or Inductor's first call",
    )
    parser.add_argument("--first-call-of", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")

    torch.set_grad_enabled(False)
    if options.first_call_of:
        name, route = options.first_call_of
        time_this_first_call(name, route, options.device)
        return
    machine = torch.cuda.get_device_name() if options.device == "cuda" else nf.backends().host
    print(f"{machine}, PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    for part in options.parts or PARTS:
        PARTS[part](options)


if __name__ == "__main__":
    main()
