"""A model's step on copies of the user's inputs, and how far apart two steps' results are."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

# Each output is a group by itself, and all the gradients are one.
Results = list[list[Tensor]]

_IMMUTABLE = (type(None), int, float, str, torch.dtype, torch.device)


def leaves(value: Any) -> Iterator[Any]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def _copy_of(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    wanted = dtype if dtype and tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(wanted, copy=True).requires_grad_(tensor.requires_grad)


class Step:
    """Calls a model, and if it `trains` goes back from its losses, or else from all its outputs."""

    def __init__(
        self, model: nn.Module, inputs: Any, trains: bool, dtype: torch.dtype | None = None
    ) -> None:
        self.model, self.trains = model, trains
        copies = {id(tensor): _copy_of(tensor, dtype) for tensor in tensors_in(inputs)}
        self.inputs = copy.deepcopy(inputs, dict(copies))
        self.tensors = {id(tensor): tensor for tensor in copies.values()}
        # Any other object may be one that each call changes, as a KV cache.
        self.has_state = not all(isinstance(x, (Tensor, *_IMMUTABLE)) for x in leaves(inputs))
        self.variables = [t for t in (*copies.values(), *model.parameters()) if t.requires_grad]
        self.given: list[Tensor] = []

    def _go_back(self, outputs: list[Tensor]) -> None:
        ends = [output for output in outputs if output.requires_grad]
        ends = [end for end in ends if end.dim() == 0] or ends
        if [given.shape for given in self.given] != [end.shape for end in ends]:
            generator = torch.Generator().manual_seed(0)
            drawn = (torch.randn(e.shape, generator=generator, device="cpu") for e in ends)
            self.given = [torch.empty_like(e).copy_(d) for e, d in zip(ends, drawn, strict=True)]
        for variable in self.variables:
            variable.grad = None
        torch.autograd.backward(ends, self.given)
        torch.clear_autocast_cache()

    def __call__(self) -> list[Tensor]:
        inputs = copy.deepcopy(self.inputs, dict(self.tensors)) if self.has_state else self.inputs
        with torch.set_grad_enabled(self.trains):
            outputs = tensors_in(self.model(*inputs[0], **inputs[1]))
        if self.trains:
            self._go_back(outputs)
        return outputs

    def results(self) -> Results:
        outputs = [[output.detach().clone()] for output in self()]
        gradients = [
            torch.zeros_like(v) if v.grad is None else v.grad for v in self.variables if self.trains
        ]
        return [*outputs, [gradient.to_dense() for gradient in gradients]] if gradients else outputs


def _error(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    """In the 2-norm, as a share of what is wanted. Infinities and NaN must match."""
    error = size = 0.0
    for a, b in zip(got, wanted, strict=True):
        if a.shape != b.shape:
            return math.inf
        a, b = (t if t.is_complex() else t.float() for t in (a, b))
        difference = (a - b).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)
        error += float(torch.linalg.vector_norm(difference.abs(), dtype=torch.float64)) ** 2
        finite = b.masked_fill(~b.isfinite(), 0)
        size += float(torch.linalg.vector_norm(finite.abs(), dtype=torch.float64)) ** 2
    if error == 0:
        return 0.0
    return math.sqrt(error / size) if size and not math.isnan(error) else math.inf


def errors(got: Results, wanted: Results) -> list[float]:
    if len(got) != len(wanted):
        return [math.inf] * len(wanted)
    return [_error(a, b) for a, b in zip(got, wanted, strict=True)]
