"""The guards that a graph of `fuse` does without. Dynamo checks the others at every call."""

import re
from collections.abc import Callable
from typing import Any

from normfuse.torch import _private

# What our own forward reads while it is traced. Dynamo may reach PyTorch's names through ours.
_OURS = re.compile(
    r"G\['__import_normfuse_dot_torch(_dot__(forward|blocks|private|in_dynamo)'\]|'\]\._in_dynamo)"
    r"(?!.*\.(torch|nn|F)\b)"
)
_CELL = re.compile(r"(.*\.forward)(\.__func__)?\.__closure__\[\d+\]\.cell_contents(\[\d+\])?")


def is_needless(name: str, evaluate: Callable[[str], Any]) -> bool:
    """Of a guard on the expression `name`."""
    if _OURS.match(name) or _private.is_guarded_otherwise(name):
        return True
    # Each of our forwards has code of its own, which has a guard, and never changes its cells.
    cell = _CELL.fullmatch(name)
    function = getattr(evaluate(cell[1]), "__func__", None) if cell else None
    return function is not None and getattr(function, "normfuse_plain", None) is function
