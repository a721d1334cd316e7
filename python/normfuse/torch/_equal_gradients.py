"""Terms of one sum have one gradient, which backward need write only once, or not at all.

Only terms that PyTorch hands the very same tensor may share it. Of any others, two that are views
of parameters would leave those with one buffer as their `grad`.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from normfuse import Step
from normfuse._steps import arrays_of, name_of
from normfuse.torch._affine import layout_of

_PASS_GRADIENT = ("add", "sub")


def _sums(x: int, steps: Sequence[Step]) -> list[list[int]]:
    """The slots that each run of sums adds up, and that have no other use. The last ends in y."""
    uses = Counter([x, *(slot[0] for step in steps for _, slot in arrays_of(step))])
    runs = [[x]]
    for step in steps:
        if name_of(step) not in _PASS_GRADIENT:
            runs.append([])
        elif name_of(step) == "add":
            runs[-1] += [slot[0] for _, slot in arrays_of(step)]
    return [[slot for slot in run if uses[slot] == 1] for run in runs]


def leaders(
    x: int,
    steps: Sequence[Step],
    terms: Collection[int],
    layouts: Mapping[int, tuple[Any, ...]],
    dy: Tensor,
) -> dict[int, int | None]:
    """For each slot that needs no gradient of its own, the slot whose it takes, or None for dy.

    Only `terms` share. `layouts` are those of the wanted gradients, by slot, of which one at least
    is left to compute.
    """
    found: dict[int, int | None] = {}
    runs = _sums(x, steps)
    for run in runs:
        first: dict[tuple[Any, ...], int | None] = (
            {(*layout_of(dy),): None} if run is runs[-1] else {}
        )
        for slot in (slot for slot in run if slot in terms and slot in layouts):
            if (leader := first.setdefault(layouts[slot], slot)) != slot:
                found[slot] = leader
    return found if len(found) < len(layouts) else {}
