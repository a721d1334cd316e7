"""The speed bars: `first` must hold when an operator lands, and `tuned` once it is tuned."""

from dataclasses import dataclass
from typing import NamedTuple


class Bars(NamedTuple):
    first: float
    tuned: float


# Our time over the time of a CUDA copy of the same traffic. They are meant for an H100.
CUDA = {
    "w1": Bars(1.60, 1.25),
    "w2": Bars(1.55, 1.40),
    "w3": Bars(1.20, 1.05),
    "w4-tail": Bars(1.20, 1.10),
    "ln-768": Bars(1.12, 1.03),
    "ln-4k": Bars(1.12, 1.04),
    "ln-64k": Bars(1.60, 1.15),
    "add-rms": Bars(1.10, 1.02),
    "swiglu": Bars(1.08, 1.02),
    "softmax": Bars(1.60, 1.15),
    "gn-unet": Bars(1.70, 1.30),
    "gn-vae": Bars(1.65, 1.40),
    "gn-unet-nhwc": Bars(1.80, 1.45),
    "gn-vae-nhwc": Bars(1.70, 1.55),
    "bn-nhwc": Bars(1.70, 1.55),
    "ln-4k-back": Bars(1.40, 1.15),
    "gn-unet-nhwc-back": Bars(2.20, 1.80),
}

# The lead over the better of PyTorch's two, as a geometric mean over the GPU table.
CUDA_MEAN_LEAD = 1.65

# OpenCL on the same GPU, against the same copy.
OPENCL = {name: Bars(round(1.3 * bars.first, 3), bars.first) for name, bars in CUDA.items()}

# A copy is no yardstick for a product, so these are our time over the best peer's.
CUDA_OVER_PEER = {
    "w4": Bars(1 / 2, 1 / 2.7),
    "w5": Bars(1 / 2, 1 / 2.7),
    "w3-conv": Bars(1.00, 1.00),
    "linear-bf16": Bars(1.10, 1.10),
    "w5-tf32": None,
}

# Our time over a peer's: the better of PyTorch's two for the first bar, the best of all for the
# tuned one. That also asks for this lead, as a geometric mean over the forward passes.
CPU_MEAN_LEAD = 1.7
CPU = Bars(1.00, 1.10)
CPU_PRODUCTS = {"w4": Bars(1.10, 1.10), "w5": Bars(1.10, 1.10)}


@dataclass(frozen=True)
class Verdict:
    ratio: float
    first_bar: float | None = None
    first_holds: bool | None = None
    tuned_bar: float | None = None
    tuned_holds: bool | None = None


def judge(ratio: float, bars: Bars | None, first_ratio: float | None = None) -> Verdict:
    """`first_ratio` is for a first bar that has a yardstick of its own."""
    if bars is None:
        return Verdict(ratio)
    first_holds = (first_ratio or ratio) <= bars.first
    return Verdict(ratio, bars.first, first_holds, bars.tuned, ratio <= bars.tuned)
