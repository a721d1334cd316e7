"""A backward workload in PyTorch: every gradient, from a forward that has already run."""

from collections.abc import Callable

import torch
import torch._functorch.config

Forward = Callable[[torch.Tensor], list[torch.Tensor]]


def backward_of(
    forward: Forward, x: torch.Tensor, operands: list[torch.Tensor], dy: torch.Tensor
) -> Callable[[], list[torch.Tensor]]:
    """Runs forward once. Each output, a stored value too, gets a copy of dy in its own layout."""
    # A compiled backward that reuses the saved tensors' memory could run only once.
    torch._functorch.config.donated_buffer = False
    inputs = [tensor.requires_grad_() for tensor in [x, *operands]]
    with torch.enable_grad():
        outputs = forward(x)
    given = [torch.empty_like(output).copy_(dy) for output in outputs]
    return lambda: list(torch.autograd.grad(outputs, inputs, given, retain_graph=True))
