"""A program of guards as the extension's guards.c runs it: the order and form of its instructions.

An operand is a variable's index, or ~ a constant's. Variable 0 is the frame's locals.
"""

import enum
import itertools
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence


class Op(enum.IntEnum):
    """As in guards.c. Those before IS load a value, and the others test one. An exception fails."""

    ATTRIBUTE = 0
    OWN_ATTRIBUTE = 1
    OWN_DICT = 2
    ITEM = 3
    CALL = 4
    IS = 5
    TYPE_IS = 6
    EQUALS = 7
    IS_EMPTY = 8
    HAS = 9
    LACKS = 10
    HAS_CODE = 11
    IS_UNIQUE = 12  # among the operands of all such instructions
    OUTPUT = 13
    MATCH = 14  # calls its first operand with the outputs since the last one
    # An ITEM and its only use, with no variable between them. The test has the third operand.
    ITEM_IS = 15
    ITEM_TYPE_IS = 16
    ITEM_IS_EMPTY = 17
    ITEM_HAS_CODE = 18


_OF_ITEM = {op: Op[f"ITEM_{op.name}"] for op in (Op.IS, Op.TYPE_IS, Op.IS_EMPTY, Op.HAS_CODE)}

Instruction = tuple[Op, int, int]


def _joined(
    instructions: Mapping[Instruction, int], outputs: Sequence[int]
) -> dict[tuple[Op, int, int, int], int]:
    """To keep an item in a variable would write its count of references, and so fetch it."""
    uses = Counter(itertools.chain(outputs, *(operands for _, *operands in instructions)))
    items = {made: (a, b) for (op, a, b), made in instructions.items() if op is Op.ITEM}
    joined = {(op, a, b, 0): made for (op, a, b), made in instructions.items()}
    for op, a, b in instructions:
        if op in _OF_ITEM and a in items and uses[a] == 1 and b <= 0:
            table, key = items[a]
            del joined[op, a, b, 0], joined[Op.ITEM, table, key, 0]
            joined[_OF_ITEM[op], table, key, b] = 0
    return joined


def assemble(
    instructions: Mapping[Instruction, int],
    modules: Collection[int],
    tensors: Sequence[int],
    test_of: Callable[[Sequence[int]], int],
) -> bytes:
    """`instructions` has the variable that each load makes, and `test_of` gives a MATCH's operand.

    What concerns neither a global nor one of the variables `modules` comes first, since arguments
    commonly tell a forward's graphs apart. Each half goes breadth first: an object is then on its
    way from memory while others are looked at, and like instructions come together. Its tests still
    precede any reading.
    """
    joined = _joined(instructions, tensors)
    places = {0: (False, 0)}  # whether a variable is in the second half, and its depth

    def rank(instruction: tuple[Op, int, int, int]) -> tuple[bool, int, bool, Op]:
        op, a, b, _ = instruction
        is_late, depth = max(places.get(a, (True, 0)), places.get(b, (False, 0)))
        return is_late, depth, op < Op.IS or op > Op.MATCH, op

    for instruction, made in joined.items():
        if instruction[0] < Op.IS:
            is_late, depth, *_ = rank(instruction)
            places[made] = is_late or made in modules, depth + 1

    code, numbers = array("i"), {0: 0}
    for half in (False, True):
        for op, a, b, c in sorted((i for i in joined if rank(i)[0] is half), key=rank):
            code.extend((op, numbers.get(a, a), numbers.get(b, b), c))
            if op < Op.IS:
                numbers[joined[op, a, b, c]] = len(numbers)
        # The second takes all the tensors, since only one test can tell that they are distinct.
        if outputs := [x for x in tensors if half or not places.get(x, (True,))[0]]:
            for x in outputs:
                code.extend((Op.OUTPUT, numbers.get(x, x), 0, 0))
            code.extend((Op.MATCH, test_of(outputs), 0, 0))
    return code.tobytes()
