"""Whether a forward is worth its graphs, each of which has guards to check at every call.

This is only for calls without gradients and outside checkpoints, whose two runs must be alike.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from normfuse.torch._blocks import flags_in
from normfuse.torch._compiler import CUT
from normfuse.torch._frames import NOTHING, UNSHARED
from normfuse.torch._odd_linear import ALIGNED
from normfuse.torch._private import any_autocast
from normfuse.torch._report import Entry, whole_forward

# A forward's first call may have returned early.
_TRIALS = 2


def kind_of_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What commonly chooses a forward's branches and our rules, and is quick to find."""
    kind = flags_in(module.__dict__.values())
    for value in (*args, *kwargs.values()):
        if type(value) is Tensor:
            kind += value.dtype, value.is_cuda
        else:
            kind.append(value if type(value) is bool else type(value))
    return any_autocast(), *kwargs, *kind


class Worth:
    """That of one module, for each kind of call. It goes by what ran, and never by time or size."""

    def __init__(self) -> None:
        # What a call that runs as Python reports; empty for one that keeps its graphs.
        self.verdicts: dict[object, list[Entry]] = {}
        self._idle_calls = Counter[object]()

    def judge(self, kind: object, log: Sequence[Entry]) -> bool:
        """After a call of a kind that has no verdict yet. True if it keeps its graphs."""
        gains = any(entry.reason in ("", ALIGNED) or len(entry.operations) > 1 for entry in log)
        draws = any("dropout" in entry.operations for entry in log)  # with other masks as Python
        if gains or draws:
            self.verdicts[kind] = []
            return True
        reasons = {entry.reason for entry in log if entry.operations == ("forward",)}
        if all(reason.startswith((CUT, NOTHING, UNSHARED)) for reason in reasons):
            self._idle_calls[kind] += 1
            if self._idle_calls[kind] >= _TRIALS:
                self.verdicts[kind] = [whole_forward(UNSHARED if UNSHARED in reasons else NOTHING)]
        return False
