"""PyTorch's products with a vocabulary's weight, a block of its classes at a time."""

import functools
import warnings

import torch
from torch import Tensor

BLOCKS = 4

# Products are quickest on sizes and addresses that are multiples of this.
TILE = 64

# A GPU's product is several times as slow unless its rows are multiples of this.
VECTOR = 8


def blocks(classes: int) -> list[slice]:
    """Always BLOCKS of them, so that a compiler knows their count."""
    size = (classes // (BLOCKS * TILE)) * TILE
    return [slice(i * size, (i + 1) * size if i + 1 < BLOCKS else classes) for i in range(BLOCKS)]


def aligned(block: slice) -> list[slice]:
    """Its whole tiles of classes and then the rest, if one product of them all would be slow."""
    count = block.stop - block.start
    end = block.stop - count % TILE
    if count < TILE or count % VECTOR == 0:
        return [block]
    return [slice(block.start, end), slice(end, block.stop)]


@functools.cache
def widens(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether PyTorch's product of 16-bit factors can add to an f32 result."""
    factor = torch.zeros(8, 8, dtype=dtype, device=device)
    total = factor.float()
    try:
        torch.addmm(total, factor, factor, out_dtype=torch.float32, out=total)
    except torch.OutOfMemoryError:  # which says nothing of later calls
        raise
    except (RuntimeError, TypeError) as error:
        if device.type != "cpu":
            message = f"normfuse takes slow f32 products, since addmm says: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True


def add_product(total: Tensor, a: Tensor, b: Tensor, beta: int) -> None:
    """total = beta * total + a @ b, in f32. A beta of 0 reads nothing."""
    if a.dtype != torch.float32 and widens(a.device, a.dtype):
        torch.addmm(total, a, b, out_dtype=torch.float32, beta=beta, out=total)
    else:
        total.addmm_(a.float(), b.float(), beta=beta)
