"""The calls of a block that found no graph and will get none.

To learn that from Dynamo again would take longer than a small block's work. And a checkpoint's two
runs must save the same tensors, so its recomputation goes by what held at its first run.
"""

import math
import weakref
from dataclasses import dataclass
from types import CodeType

from torch import nn

from normfuse.torch import _private


@dataclass(slots=True)
class _Miss:
    reason: str
    since: float  # the number of autograd's next node when it began to hold
    after: weakref.ref[object] | None  # a checkpoint, in which it doesn't hold yet


class Misses(dict[tuple[int, int], dict[object, _Miss]]):
    """By the ids of a frame's code and of a block, and then by the kind of call."""

    def note(
        self, code: CodeType, block: nn.Module, kind: object, reason: str, after: object = None
    ) -> None:
        """It holds from now on, or from the first call outside the checkpoint `after`."""
        since = math.inf if after else _private.next_node_number()
        miss = _Miss(reason, since, weakref.ref(after) if after else None)
        known = self.setdefault((id(code), id(block)), {})
        if kind not in known or since < known[kind].since:
            known[kind] = miss

    def reason(self, code: CodeType, block: nn.Module, kind: object) -> str | None:
        miss = self.get((id(code), id(block)), {}).get(kind)
        if miss is None:
            return None
        if _private.is_unpacking_checkpoint():
            return miss.reason if _private.node_number() >= miss.since else None
        if miss.after:
            if (checkpoint := _private.running_checkpoint()) and checkpoint is miss.after():
                return None
            miss.since, miss.after = _private.next_node_number(), None
        return miss.reason
