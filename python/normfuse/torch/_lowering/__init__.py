"""PyTorch's operations as steps.

Each function is named after an operation and has its signature, so that a call's arguments can be
bound to it. A tensor here is anything with a shape: the steps only carry it along.
"""

from normfuse.torch._lowering.formulas import (
    ACTIVATIONS,
    BINARY,
    FUNCTIONS,
    NORMS,
    PRODUCTS,
    activation_call,
)
from normfuse.torch._lowering.losses import LOSSES
from normfuse.torch._lowering.pooling import POOLS
from normfuse.torch._lowering.registry import LOWERINGS, NoSingleChain
from normfuse.torch._lowering.selections import EXTREMES, LAST, POSITIONS, ROTATIONS, SELECTIONS

__all__ = [
    "ACTIVATIONS",
    "BINARY",
    "EXTREMES",
    "FUNCTIONS",
    "LAST",
    "LOSSES",
    "LOWERINGS",
    "NORMS",
    "POOLS",
    "POSITIONS",
    "PRODUCTS",
    "ROTATIONS",
    "SELECTIONS",
    "NoSingleChain",
    "activation_call",
]
