"""The functions that modules call after looking at their input, with that look built in.

In a graph of known modules each is one node, so that a chain can take it. Its first argument
describes the module, and the others are those of the function in torch.nn.functional.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse.torch import _private

UNBATCHED_RANKS: dict[type[nn.Module], int] = {
    nn.InstanceNorm1d: 2,
    nn.InstanceNorm2d: 3,
    nn.InstanceNorm3d: 4,
}


@dataclass(frozen=True)
class Module:
    kind: type[nn.Module]
    channels: int | None = None  # where a wrong number is the module's error

    def check(self, shape: Sequence[int]) -> bool:
        """Raises as the module would. Gives whether the input lacks the batch axis."""
        if self.kind is nn.Softmax2d:
            if len(shape) not in (3, 4):
                raise ValueError(f"Softmax2d: expected input to be 3D or 4D, got {len(shape)}D")
            return False
        _private.check_rank(self.kind, torch.empty(shape, device="meta"))
        is_unbatched = len(shape) == UNBATCHED_RANKS.get(self.kind)
        if self.channels not in (None, shape[not is_unbatched]):
            raise ValueError(
                f"expected input's size at dim={int(not is_unbatched)} to match num_features "
                f"({self.channels}), but got: {shape[not is_unbatched]}."
            )
        return is_unbatched


def count_batch(counter: Tensor, momentum: float | None) -> float:
    """Counts a training batch, and gives its weight in the running statistics."""
    counter.add_(1)
    return 1.0 / float(counter) if momentum is None else momentum


def batch_norm(
    module: Module,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    module.check(input.shape)
    return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def instance_norm(
    module: Module,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    arguments = (running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    if module.check(input.shape):
        return F.instance_norm(input.unsqueeze(0), *arguments).squeeze(0)
    return F.instance_norm(input, *arguments)


def softmax(module: Module, input: Tensor, dim: int) -> Tensor:
    module.check(input.shape)
    return F.softmax(input, dim)


FUNCTIONS: dict[object, str] = {f: f.__name__ for f in (batch_norm, instance_norm, softmax)}
