"""Dropout's seed, and its mask outside a chain.

A call draws one seed, and whichever way the call takes makes the mask from that. So a checkpoint,
whose recomputation may be cut into other chains or left to PyTorch, meets the same mask again.
"""

import math
import struct
import threading

import torch
import torch.nn.functional as F
from torch import Tensor

import normfuse as nf
from normfuse import _native
from normfuse.torch import _private
from normfuse.torch._tensors import DTYPES, PLAIN_TYPES, why_unavailable

# As in src/core/philox.h.
_FACTORS, _KEY_STEPS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10
_PER_COUNTER, _LEVELS = 8, 1 << 16
_WORD = 0xFFFFFFFF


class _Draws(threading.local):
    count = 0


draws = _Draws()


def new_seed(device: torch.device) -> Tensor:
    """From the device's own generator, which checkpoints restore and graph replays advance."""
    return torch.randint(1 << 62, (1,), dtype=torch.int64, device=device)


def draw_seed(device: torch.device) -> Tensor:
    """For a dropout that the model spells as PyTorch's. A recomputation must draw as many."""
    draws.count += 1
    return new_seed(device)


def _random_levels(count: int, seed: Tensor) -> Tensor:
    """Philox-4x32 in int64, whose products wrap around to the right bits."""
    counter = torch.arange((count + _PER_COUNTER - 1) // _PER_COUNTER, device=seed.device)
    words = [counter & _WORD, counter >> 32, counter * 0, counter * 0]
    key = [seed.reshape(()), seed.reshape(()) >> 32]
    for _ in range(_ROUNDS):
        first, second = words[0] * _FACTORS[0], words[2] * _FACTORS[1]
        words = [second >> 32 ^ words[1] ^ key[0], second, first >> 32 ^ words[3] ^ key[1], first]
        words = [word & _WORD for word in words]
        key = [(part & _WORD) + step for part, step in zip(key, _KEY_STEPS, strict=True)]
    halves = [half for word in words for half in (word % _LEVELS, word >> 16)]
    return torch.stack(halves, -1).flatten()[:count]


def factors_by_pytorch(count: int, p: float, seed: Tensor) -> Tensor:
    (p,) = struct.unpack("f", struct.pack("f", p))  # as the step holds it
    is_kept: Tensor = _random_levels(count, seed) >= round(p * _LEVELS)
    return is_kept.float() * (1 / (1 - p) if p < 1 else 0.0)


def factors(shape: torch.Size, p: float, seed: Tensor) -> Tensor:
    """What dropout multiplies each value by, in f32."""
    count = math.prod(shape)
    if _private.is_observed() or _private.is_transformed() or not _is_ours(seed):
        return factors_by_pytorch(count, p, seed).view(shape)
    ones = seed.new_ones(count, dtype=torch.float32)
    _native.run(ones, [nf.dropout(p, seed)], ones, None, None, None)
    return ones.view(shape)


def _is_ours(tensor: Tensor) -> bool:
    if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided or tensor.is_nested:
        return False
    with _private.outside_tracing():
        return (tensor.is_cpu or tensor.is_cuda) and not why_unavailable(tensor.device)


def seeded_dropout(input: Tensor, p: float, seed: Tensor, inplace: bool = False) -> Tensor:
    """An input that no chain could take gets PyTorch's own dropout, on every way alike."""
    if not (0 < p <= 1 and _is_ours(input) and input.dtype in DTYPES):
        return F.dropout(input, p, True, inplace)
    scaling = factors(input.shape, p, seed.to(input.device))
    return input.mul_(scaling) if inplace else (input * scaling).to(input.dtype)
