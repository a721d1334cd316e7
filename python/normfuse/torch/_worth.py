"""Whether a forward is worth its graphs, each of which has guards to check at every call.

This is only for calls without gradients: a checkpoint must recompute a call in the way that it ran.
"""

from collections import Counter
from collections.abc import Sequence

from normfuse.torch._frames import CUT, NOTHING, UNSHARED
from normfuse.torch._report import Entry, InPart, whole_forward

IN_PARTS = "its chains lie within its parts, which are fused one by one"

# A forward's first call may have returned early.
_TRIALS = 2


class Worth:
    """That of one module, for each kind of call. It goes by what ran, and never by time or size."""

    def __init__(self) -> None:
        # What a call that runs as Python reports; empty for one that keeps its graphs.
        self.verdicts: dict[object, list[Entry]] = {}
        self._idle_calls = Counter[object]()

    def judge(self, kind: object, log: Sequence[Entry]) -> None:
        """After a call of a kind that has no verdict yet."""
        fused = [entry for entry in log if not entry.reason]
        reasons = {entry.reason for entry in log if entry.operations == ("forward",)}
        is_cut = any(reason.startswith(CUT) for reason in reasons)
        if fused and not (is_cut and all(type(entry) is InPart for entry in fused)):
            self.verdicts[kind] = []
        elif all(reason.startswith((CUT, NOTHING, UNSHARED)) for reason in reasons):
            self._idle_calls[kind] += 1
            if self._idle_calls[kind] >= _TRIALS:
                why = IN_PARTS if fused else UNSHARED if UNSHARED in reasons else NOTHING
                self.verdicts[kind] = [whole_forward(why)]
