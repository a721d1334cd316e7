"""Puts a graph of operations into one list of steps, with keeps and loads where it branches.

The steps start from the largest tensor and compute small operands where they are needed. So the
library's pass has its full size from the start, and only small values are computed repeatedly.
"""

import functools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

import normfuse as nf
from normfuse import Step
from normfuse._arrays import Kept
from normfuse._steps import with_arrays


class Value(NamedTuple):
    slot: int  # first, because that is where the extension looks
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"


class Form(NamedTuple):
    """Steps, and the value that they work on."""

    value: Value
    steps: list[Step]


# What gives a value: the stage that computes it, or the value itself if the chain is given it.
Source: TypeAlias = "Stage | Value"


@dataclass(eq=False)
class Stage:
    """One operation of a chain."""

    forms: list[Form]  # a + b has two
    result: Value
    sources: dict[int, Source]  # by slot, for each of its tensors that a kept value can stand for
    is_product: bool = False
    starts: Sequence[Value] = ()  # other operands that the steps may begin from, and keep

    @functools.cached_property
    def weight(self) -> tuple[bool, int, int]:
        """Whether it follows a product, its largest value so far, and its depth."""
        products, sizes, depths = zip(*map(_weight, self.sources.values()), strict=True)
        size = max(math.prod(self.result.shape), *sizes)
        return self.is_product or any(products), size, max(depths) + 1


def _weight(source: Source) -> tuple[bool, int, int]:
    return source.weight if isinstance(source, Stage) else (False, math.prod(source.shape), 0)


def _start_of(source: Source) -> Value:
    while isinstance(source, Stage):
        options = [source.sources[form.value.slot] for form in source.forms]
        options += [source.sources[value.slot] for value in source.starts]
        options += [other for other in source.sources.values() if _weight(other)[0]]
        source = max(options, key=_weight)
    return source


class _Writer:
    def __init__(self, x: Value, stored: Collection[Stage], shared: Collection[Source]) -> None:
        self.stored, self.shared = stored, shared
        self.items: list[Step | Source] = [x]  # a source marks where its value can be kept
        self.current: Source = x
        self.at_hand: set[Source] = {x}
        self.numbers: dict[Source, int] = {}

    def operand(self, source: Source) -> Value | Kept:
        if isinstance(source, Value) and source not in self.at_hand:
            return source
        return nf.kept(self.numbers.setdefault(source, len(self.numbers)))

    def write(self, stage: Source) -> None:
        if stage in self.shared and stage not in self.at_hand and isinstance(stage, Value):
            self.items += [nf.load(stage), stage]
            self.at_hand.add(stage)
            self.current = stage
        if isinstance(stage, Value) or stage in self.at_hand:
            return
        sources = stage.sources
        for source in sorted(sources.values(), key=_weight, reverse=True):
            self.write(source)
        form = max(stage.forms, key=lambda f: sources[f.value.slot] == self.current)
        if sources[form.value.slot] != self.current:
            self.items.append(nf.load(self.operand(sources[form.value.slot])))

        def replace(name: str, position: int, value: Value) -> Value | Kept:
            return self.operand(sources[value.slot]) if value.slot in sources else value

        self.items += [with_arrays(step, replace) for step in form.steps]
        if stage in self.stored:
            self.items.append(nf.store(stage.result))
        if stage.is_product:  # x is read again afterwards, which costs less than to keep it
            self.at_hand = {source for source in self.at_hand if isinstance(source, Stage)}
        self.items.append(stage)
        self.at_hand.add(stage)
        self.current = stage

    def steps(self) -> list[Step]:
        return [
            item if isinstance(item, Step) else nf.keep(self.numbers[item])
            for item in self.items
            if isinstance(item, Step) or item in self.numbers
        ]


def schedule(
    stages: Sequence[Stage], stored: Collection[Stage], varying: Collection[int]
) -> tuple[Value, list[Step]]:
    """x, and steps that end in the last stage's result and store those of `stored` on the way.

    A large input in one of the slots `varying` is read once and kept. Backward would otherwise
    write a gradient for each use, and add those up in further passes.
    """
    used = Counter(source for stage in stages for source in stage.sources.values())
    largest = max(stage.weight[1] for stage in stages)
    # A small result takes a pass of its own, which must not cut the large one in two.
    small = [stage for stage in stages if stage in stored and stage.weight[1] < largest]
    goals = small + [stage for stage in stages if stage not in used]
    x = _start_of(goals[0])
    inputs = (s for s, uses in used.items() if uses > 1 and isinstance(s, Value))
    shared = {v for v in inputs if v.slot in varying and math.prod(v.shape) == largest}
    writer = _Writer(x, stored, shared)
    for goal in goals:
        writer.write(goal)
    return x, writer.steps()
