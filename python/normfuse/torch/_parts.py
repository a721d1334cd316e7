"""Where a chain that needs gradients is cut, and which of its parts are worth taking."""

from collections.abc import Sequence

import torch
from torch.fx import Node

from normfuse.torch import _aliases
from normfuse.torch._keeping import (
    COPY_IN_PLACE,
    FORGET_RESULT,
    KEEP_NOTHING,
    KEEP_RESULT,
    SUMS,
    TERMS,
    may_need_gradient,
)
from normfuse.torch._lowering import NORMS, POOLS, POSITIONS, PRODUCTS, ROTATIONS
from normfuse.torch._operations import BOOKKEEPING, IDLE, Operation
from normfuse.torch._rules import changes_nothing

_STAND_ALONE = (*PRODUCTS, *POSITIONS, "to_8_bits")

ALL_NORMS = frozenset((*NORMS, "rms_over", "standardize"))
_MIXING = ALL_NORMS | {*PRODUCTS, *POOLS, *ROTATIONS}


def cut(operations: Sequence[Operation], outputs: Sequence[Node]) -> list[list[Operation]]:
    """The parts that become one node each of autograd's graph.

    A product stands alone: backward would compute it again for the steps after it, and would take
    its input from those before it in f32, whatever autocast says. The gradient of a value in
    mid-chain is never whole, so one that the caller may ask for ends a part. What has no
    backward stands alone too.
    """
    parts: list[list[Operation]] = [[]]
    has_ended = is_write_seen = False
    latest = None
    for operation in operations:
        if operation.name not in IDLE:
            overwrites = operation.in_place and operation.arguments["input"] is latest
            has_ended |= operation.name in _STAND_ALONE or (is_write_seen and not overwrites)
            if has_ended and parts[-1]:
                parts.append([])
            has_ended = operation.name in _STAND_ALONE
            is_write_seen = operation.in_place and _aliases.is_seen_outside(operation.result)
        parts[-1].append(operation)
        latest = latest if operation.name == "dtype" else operation.result
        if operation.name != "dtype" and operation.result in outputs:
            has_ended |= _aliases.may_be_asked_for_gradient(operation.result)
    return parts


def shared_result(before: Sequence[Operation], part: Sequence[Operation]) -> Node | None:
    """The value at which a chain is cut into the two, if it is a new one that the caller gets."""
    if not before or not part:
        return None
    last, nodes = before[-1].result, {node for operation in part for node in operation.nodes}
    is_new = before[-1].name in FORGET_RESULT and _aliases.allocates(last)
    is_new |= before[-1].name == "to" and converts(before[-1])
    if before[-1].name in KEEP_RESULT and _aliases.allocates(last):
        is_new = sum(operation.name not in BOOKKEEPING for operation in before) > 1
    is_read = any(last in node.all_input_nodes for node in nodes)
    is_first = all(user in nodes or user > max(nodes) for user in last.users)
    is_shared = is_new and is_read and is_first and _aliases.may_be_asked_for_gradient(last)
    return last if is_shared else None


def is_pointwise(operations: Sequence[Operation]) -> bool:
    """As far as their names tell."""
    return not any(operation.name in _MIXING for operation in operations)


def converts(operation: Operation) -> bool:
    """Whether it is known to change the dtype, which takes PyTorch a pass and a tensor more."""
    ends = (operation.arguments["input"], operation.result)
    values = [getattr(node, "meta", {}).get("example_value") for node in ends]
    return len({value.dtype for value in values if isinstance(value, torch.Tensor)}) > 1


def last_computed(operations: Sequence[Operation]) -> Operation | None:
    """The operation whose very result the chain ends with, unless that is a cast or a copy."""
    work = [o for o in operations if not changes_nothing(o)]
    return work[-1] if work and work[-1].name not in (*BOOKKEEPING, "clone") else None


def pays(operations: Sequence[Operation], adds_share: bool) -> bool:
    """False where fusing would save little or no time, and keep more for backward than PyTorch.

    `adds_share` says that its backward would also add the caller's share of an input's gradient.
    """
    work = [operation for operation in operations if operation.name not in BOOKKEEPING]
    if any(operation.name == "seeded_dropout" for operation in work):
        return True  # without us it would take a pass more, to make the same mask
    if len(work) == 1 and work[0].in_place:
        is_private = _aliases.is_private(work[0].arguments["input"], work[0].nodes)
        return is_private and work[0].name in COPY_IN_PLACE
    if len(work) == 1 and work[0].name in KEEP_RESULT:
        return len(operations) == 1 or any(map(converts, operations))  # the rules take a lone one
    names = {operation.name for operation in work}
    if len(work) > 1 and names <= TERMS | SUMS and names & SUMS:
        return True  # PyTorch would spread the gradient in a pass, and sum it again for each term
    if adds_share and names <= TERMS and (names - {"add"} or any(map(converts, operations))):
        return True  # PyTorch would negate or cast in one pass, and add the share in another
    if names <= TERMS and sum(map(_negates_gradient, work)) > 1:
        return True  # PyTorch would negate each gradient in a pass of its own
    return not KEEP_NOTHING.issuperset(names)


def _negates_gradient(operation: Operation) -> bool:
    key = {"sub": "other", "neg": "input"}.get(operation.name)
    return key is not None and may_need_gradient(operation.arguments.get(key))
