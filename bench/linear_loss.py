#!/usr/bin/env python3
"""Times a training step of linear_cross_entropy beside PyTorch eager and Liger, with peak memory.

The loss is the mean. Memory is what a step adds to its inputs, and is measured only on CUDA.
"""

import argparse
import importlib
import sys
from collections.abc import Callable

import peers
import torch
import torch.nn.functional as F
from normfuse.torch import _timing, functional
from torch import Tensor

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

# Of the 2-norm. Each side has the rounding of 16-bit logits and gradients.
TOLERANCE = 2.0**-6


def eager(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), target)


def contenders(device: str) -> dict[str, Loss]:
    found: dict[str, Loss] = {"eager": eager, "normfuse": functional.linear_cross_entropy}
    try:
        liger = importlib.import_module("liger_kernel.transformers.functional")
    except ImportError as error:
        print(f"Liger is skipped: {error}")
    else:
        found |= {"Liger": liger.liger_fused_linear_cross_entropy} if device == "cuda" else {}
    return found


def measure(loss: Loss, inputs: list[Tensor], repeats: int) -> tuple[list[Tensor], float, int]:
    """The loss with its gradients, the milliseconds, and the peak bytes."""

    def step() -> list[Tensor]:
        value = loss(*inputs)
        return [value.detach(), *torch.autograd.grad(value, inputs[:2])]

    device, peak = inputs[0].device.type, 0
    _timing.wait_for_kernels(step, inputs[0].device)
    step()
    ms = peers.median_ms(step, device, repeats)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        peak = torch.cuda.max_memory_allocated() - before
    return step(), ms, peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--classes", type=int, default=128256)
    parser.add_argument("--repeats", type=int, default=10)
    given = parser.parse_args()

    torch.manual_seed(0)
    with torch.device(given.device):
        hidden = torch.randn(given.tokens, given.width, dtype=torch.bfloat16)
        weight = torch.randn(given.classes, given.width, dtype=torch.bfloat16) / given.width**0.5
        target = torch.randint(given.classes, (given.tokens,))
    inputs = [hidden.requires_grad_(), weight.requires_grad_(), target]
    outcomes = {
        name: measure(f, inputs, given.repeats) for name, f in contenders(given.device).items()
    }

    wanted, eager_ms, eager_peak = outcomes["eager"]
    errors = {}
    for name, (results, ms, peak) in outcomes.items():
        pairs = zip(results, wanted, strict=True)
        errors[name] = float(
            torch.stack([(a.float() - b).norm() / b.float().norm() for a, b in pairs]).max()
        )
        memory = f"{peak / 2**20:7.0f} MiB, {peak / eager_peak:4.0%}; " if peak else ""
        print(f"{name:9}{ms:8.2f} ms, {ms / eager_ms:.2f} x; {memory}off by {errors[name]:.1e}")
    return 0 if errors["normfuse"] <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
