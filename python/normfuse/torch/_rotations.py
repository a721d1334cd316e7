"""Finds rotations of pairs, which models spell with slices and a cat or a stack."""

from typing import Any, NamedTuple

from torch.fx import Node

from normfuse.torch import _plain
from normfuse.torch._edits import (
    RESHAPES,
    argument,
    example_of,
    is_call,
    is_undisturbed,
    item_of,
    replace,
    shape_of,
)
from normfuse.torch._operations import read_operation


class _Half(NamedTuple):
    """The first or second members of the pairs along x's last axis."""

    x: Node
    interleaved: bool
    member: int
    nodes: list[Node]


def _by_slice(node: Node, x: Node, index: Any) -> _Half | None:
    *leading, last = index if isinstance(index, tuple) and index else (index,)
    shape = shape_of(x)
    if not shape or type(last) is not slice or any(i not in (..., slice(None)) for i in leading):
        return None
    if ... not in leading and len(leading) != len(shape) - 1:
        return None
    start, stop, step = (
        str(example_of(bound)) for bound in (last.start or 0, last.stop, last.step or 1)
    )
    half, reaches_end = str(example_of(x).shape[-1] // 2), stop in ("None", shape[-1])
    if step == "2" and start in ("0", "1") and reaches_end:
        return _Half(x, True, int(start), [node])
    if step == "1" and ((start, stop) == ("0", half) or (start == half and reaches_end)):
        return _Half(x, False, int(start == half), [node])
    return None


def _by_chunk(node: Node, cut: Node, member: int) -> _Half | None:
    x: Any = cut.args[0]
    shape, pieces = shape_of(x), example_of(cut)
    if not shape or not shape[-1].isdigit() or not isinstance(pieces, tuple | list):
        return None
    halved = [*shape[:-1], f"{int(shape[-1]) / 2:g}"]
    is_halved = list(map(shape_of, pieces)) == [halved, halved]
    return _Half(x, False, member, [cut, node]) if is_halved else None


def _by_unbind(node: Node, cut: Node, member: int) -> _Half | None:
    view: Any = cut.args[0]
    dim = argument(cut, 1, "dim", 0)
    if not is_call(view, *RESHAPES) or type(dim) is not int:
        return None
    x = view.args[0]
    shape, paired = shape_of(x), shape_of(view)
    if not shape or not paired or paired[:-2] != shape[:-1] or len(paired) != len(shape) + 1:
        return None
    axis = dim % len(paired) - len(paired)
    if axis < -2 or paired[axis] != "2" or example_of(x).dtype != example_of(view).dtype:
        return None
    return _Half(x, axis == -1, member, [view, cut, node])


def _half(node: Any) -> _Half | None:
    source, index = item_of(node)
    if type(index) is int and index in (0, 1):
        if is_call(source, "chunk", "split", "tensor_split"):
            return _by_chunk(node, source, index)
        return _by_unbind(node, source, index) if is_call(source, "unbind") else None
    return _by_slice(node, source, index) if isinstance(source, Node) else None


def _operands(node: Any, name: str) -> list[Any]:
    """Those of a call of this arithmetic operation; or none."""
    operation = read_operation(node) if isinstance(node, Node) else None
    if operation is None or operation.name != name or operation.in_place:
        return []
    return [operation.arguments[key] for key in ("input", "other") if key in operation.arguments]


def _joined(root: Node) -> tuple[Any, Any, bool, list[Node]] | None:
    """The two tensors that `root` lays side by side, or interleaves, along the last axis."""
    shape, interleaved = shape_of(root), is_call(root, *RESHAPES)
    join: Any = root.args[0] if interleaved else root
    if not shape or not is_call(
        join, *(["stack"] if interleaved else ["cat", "concat", "concatenate"])
    ):
        return None
    if interleaved and len(join.users) > 1:
        return None
    pair, dim = join.args[0], argument(join, 1, "dim", 0)
    if not isinstance(pair, tuple | list) or len(pair) != 2 or example_of(join) is None:
        return None
    if (
        dim not in (-1, example_of(join).dim() - 1)
        or example_of(join).dtype != example_of(root).dtype
    ):
        return None
    return pair[0], pair[1], interleaved, [join] if interleaved else []


def _is_whole(
    a: _Half | None, b: _Half | None, interleaved: bool, root: Node, parts: list[Node]
) -> bool:
    """Whether they are the two halves of one tensor, which is the same when `root` runs."""
    if not a or not b or (a[:3], b[:3]) != ((a.x, interleaved, 0), (a.x, interleaved, 1)):
        return False
    parts += [*a.nodes, *b.nodes]
    rows = [(shape_of(node) or [])[:-1] for node in (a.x, root)]
    return rows[0] == rows[1] and is_undisturbed(min(parts), root)


def _terms(node: Any, name: str) -> dict[int, tuple[_Half, Node]]:
    """Of a sum or difference of two halves, each times a table: those, by the half's member."""
    found = {}
    for place, product in enumerate(_operands(node, name)):
        factors = _operands(product, "mul")
        for piece, table in (factors, factors[::-1]) if factors else ():
            half, shape = _half(piece), shape_of(table)
            fits = half and shape and shape[-1:] == (shape_of(piece) or [])[-1:]
            if half and fits and (name == "add" or half.member == place):
                found[half.member] = half._replace(nodes=[*half.nodes, product]), table
                break
    return found


def rewrite_rotation(root: Node) -> None:
    """(-b, a) becomes rotate_half, and (a * cos - b * sin, b * cos + a * sin) becomes rope."""
    if not (joined := _joined(root)):
        return
    first, second, interleaved, parts = joined
    parts += [first, second]
    if negated := _operands(first, "neg"):
        a = _half(second)
        if a and _is_whole(a, _half(negated[0]), interleaved, root, parts):
            replace(root, _plain.rotate_half, a.x, interleaved, parts=parts)
        return
    minus, plus = _terms(first, "sub"), _terms(second, "add")
    if len(minus) != 2 or len(plus) != 2:
        return
    (a, cos), (_, sin) = minus[0], minus[1]
    is_same = (plus[0][0].x, plus[0][1], plus[1][1]) == (a.x, sin, cos)
    if is_same and all(
        _is_whole(t[0][0], t[1][0], interleaved, root, parts) for t in (minus, plus)
    ):
        replace(root, _plain.rope, a.x, cos, sin, None, interleaved, parts=parts)
