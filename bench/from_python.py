"""Times a small call from Python, and the five reference models, beside PyTorch eager."""

import argparse
import copy
import functools
import os
from collections.abc import Callable

import models
import normfuse as nf
import peers
import torch
import torch.nn.functional as F
from normfuse.torch import _timing, fuse
from torch import Tensor, nn

ROUNDS = 15
TOLERANCE = 1e-4  # of the largest value


def check(ours: Tensor, theirs: Tensor) -> None:
    error = float((ours - theirs).abs().max() / theirs.abs().max())
    if not error <= TOLERANCE:
        raise SystemExit(f"the result differs from PyTorch's by {error:.1e} of its largest value")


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
    for name, seconds in _timing.median_seconds(calls, x.device, ROUNDS).items():
        print(f"  {name:16} {1e6 * seconds:7.1f}")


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


PARTS = {"call": time_call, "workloads": time_workloads}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=("cpu", "cuda")
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")

    os.environ.setdefault("NORMFUSE_COMPILE", "always")
    torch.set_grad_enabled(False)
    machine = torch.cuda.get_device_name() if options.device == "cuda" else nf.backends().host
    print(f"{machine}, PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    for part in options.parts or PARTS:
        PARTS[part](options)


if __name__ == "__main__":
    main()
