"""Holds a contender's results to more exact ones, by how far off PyTorch eager is from those."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

# Tensors that are judged as one, such as all of a model's matrices' gradients.
Group = Sequence[Tensor]

# Values in a piece, so that a check of gigabytes needs little memory.
PIECE = 1 << 25


class WrongResultError(Exception):
    pass


def _pieces(group: Group) -> Iterator[Tensor]:
    """In f32, since PyTorch has no arithmetic for 8-bit floats and no norm of integers."""
    for tensor in group:
        rows = tensor.detach() if tensor.dim() else tensor.detach()[None]
        for piece in torch.split(rows, max(1, PIECE * len(rows) // max(1, rows.numel()))):
            yield piece.float()


def _norm(pieces: Iterator[Tensor]) -> float:
    norms = [torch.linalg.vector_norm(piece, dtype=torch.float64) for piece in pieces]
    return float(torch.linalg.vector_norm(torch.stack(norms))) if norms else 0.0


def _distance(got: Group, wanted: Group) -> float:
    return _norm(a - b for a, b in zip(_pieces(got), _pieces(wanted), strict=True))


def _kinds(group: Group) -> list[tuple[torch.dtype, list[int]]]:
    return [(tensor.dtype, [*tensor.shape]) for tensor in group]


class Checker:
    """A result may be off, in the 2-norm, by twice what eager's is and by `rounding` of itself."""

    def __init__(self, wanted: Sequence[Group], eager: Sequence[Group], rounding: float) -> None:
        self.wanted = wanted
        self.kinds = [_kinds(group) for group in eager]
        self.allowed = [
            2 * _distance(got, exact) + rounding * _norm(_pieces(exact))
            for got, exact in zip(eager, wanted, strict=True)
        ]

    def error(self, got: Group, wanted: Group) -> float:
        return _distance(got, wanted)

    def check(self, results: Sequence[Group]) -> None:
        rules = zip(results, self.wanted, self.kinds, self.allowed, strict=True)
        for i, (got, wanted, kinds, allowed) in enumerate(rules):
            if _kinds(got) != kinds:
                raise WrongResultError(f"result {i} is {_kinds(got)}, not {kinds}")
            if not (error := self.error(got, wanted)) <= allowed:  # so that NaN fails
                raise WrongResultError(f"result {i} is off by {error:.3g}, not {allowed:.3g}")


class SizeChecker(Checker):
    """Results that draw random numbers can only be asked to have about eager's 2-norm."""

    def __init__(self, eager: Sequence[Group], share: float) -> None:
        super().__init__(eager, eager, share)

    def error(self, got: Group, wanted: Group) -> float:
        return abs(_norm(_pieces(got)) - _norm(_pieces(wanted)))


class SameChecker(Checker):
    """Every value must be the wanted one, be that infinite or NaN."""

    def __init__(self, wanted: Sequence[Group]) -> None:
        super().__init__(wanted, wanted, 0)
        self.allowed = [0] * len(wanted)

    def error(self, got: Group, wanted: Group) -> float:
        pairs = zip(_pieces(got), _pieces(wanted), strict=True)
        return _norm(torch.isclose(a, b, 0, 0, True).logical_not().float() for a, b in pairs)
