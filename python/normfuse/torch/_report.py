"""What was fused, and what was left to PyTorch."""

import functools
import threading
from collections import deque
from dataclasses import dataclass, field

from torch.fx import Node


@dataclass(frozen=True)
class Entry:
    module: str
    """The qualified name of the module where it begins; "" for the model itself."""
    operations: tuple[str, ...]
    reason: str = ""
    """Why it was left."""

    def __str__(self) -> str:
        reason = f": {self.reason}" if self.reason else ""
        return f"{', '.join(self.operations)} in {self.module or 'the model'}{reason}"


@dataclass(frozen=True)
class Report:
    fused: list[Entry] = field(default_factory=list)
    """One entry for each chain."""
    left: list[Entry] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join(
            [f"fused: {entry}" for entry in self.fused] + [f"left:  {entry}" for entry in self.left]
        )


class _Running(threading.local):
    """What runs adds its entries to `log`, which the innermost call of a fused module has set."""

    def __init__(self) -> None:
        self.log: list[Entry] | deque[Entry] = deque(maxlen=0)
        self.ended: tuple[int, list[Entry]] = (0, [])  # the latest call's: id(its state), its log


running = _Running()


@functools.lru_cache(256)
def whole_forward(reason: str) -> Entry:
    return Entry("", ("forward",), reason)


def place_of(node: Node) -> str:
    return str(node.meta.get("module", ""))


def join_names(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if outer and inner else outer or inner
