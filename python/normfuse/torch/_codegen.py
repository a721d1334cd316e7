"""Turns FX nodes into a Python function that frees each value after its last use."""

import keyword
from collections.abc import Callable, Iterable, Sequence
from types import NoneType
from typing import Any, Protocol

from torch.fx import Node

from normfuse.torch._plain import identity


class Block(Protocol):
    """Stands for `nodes`, at the place of the last."""

    @property
    def nodes(self) -> list[Node]: ...
    @property
    def inputs(self) -> list[Node]: ...
    @property
    def outputs(self) -> list[Node]: ...
    @property
    def run(self) -> Callable[..., Sequence[Any]]: ...


class Handed(list[Any]):
    """Holds a function's first argument, which the function takes out, and so can free early."""


class _Writer:
    def __init__(self, given: Iterable[Node]) -> None:
        self.given = set(given)
        self.objects: dict[str, Any] = {}

    def refer(self, value: Any) -> str:
        name = f"object_{len(self.objects)}"
        self.objects[name] = value
        return name

    def is_variable(self, node: Node) -> bool:
        return node.op != "get_attr" or node in self.given

    def text(self, value: Any) -> str:
        if isinstance(value, Node):
            return (
                f"v_{value.name}" if self.is_variable(value) else self.refer(value.meta["object"])
            )
        if isinstance(value, list):
            return f"[{self.items(value)}]"
        if isinstance(value, dict):
            pairs = (f"{self.refer(key)}: {self.text(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, slice):
            return f"slice({self.items((value.start, value.stop, value.step))})"
        if type(value) is tuple:
            return f"({self.items(value)})"
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return f"{self.refer(type(value))}({self.items(value)})"
        return repr(value) if type(value) in (int, bool, NoneType) else self.refer(value)

    def items(self, values: Iterable[Any]) -> str:
        return "".join(f"{self.text(value)}, " for value in values)

    def call(self, node: Node) -> str:
        if node.target is identity:
            return f"{self.text(node)} = {self.text(node.args[0])}"
        keywords = f"**{self.text(node.kwargs)}"
        if all(key.isidentifier() and not keyword.iskeyword(key) for key in node.kwargs):
            keywords = ", ".join(f"{key}={self.text(item)}" for key, item in node.kwargs.items())
        if node.op == "call_method":
            callee, args = f"({self.text(node.args[0])}).{node.target}", node.args[1:]
        else:
            callee = self.refer(node.meta["object"] if node.op == "call_module" else node.target)
            args = node.args
        return f"{self.text(node)} = {callee}({self.items(args)}{keywords})"

    def block(self, block: Block) -> str:
        return (
            f"[{self.items(block.outputs)}] = {self.refer(block.run)}({self.items(block.inputs)})"
        )


def compile_nodes(
    inputs: Sequence[Node], nodes: Sequence[Node], output: Any, blocks: Sequence[Block] = ()
) -> Callable[..., Any]:
    """A function of `inputs` that runs `nodes` and returns `output`, with values for its nodes."""
    writer = _Writer(inputs)
    owners = {node: block for block in blocks for node in block.nodes}
    statements: list[tuple[str, list[Node]]] = []
    for node in nodes:
        block = owners.get(node)
        if block is None and node.op != "get_attr":
            statements.append((writer.call(node), [node, *node.all_input_nodes]))
        elif block is not None and node is block.nodes[-1]:
            statements.append((writer.block(block), block.inputs + block.outputs))

    needed: set[Node] = set()
    map_nodes(output, needed.add)
    lines = [f"return {writer.text(output)}"]
    for statement, touched in reversed(statements):
        dead = [n for n in dict.fromkeys(touched) if n not in needed and writer.is_variable(n)]
        needed.update(dead)
        lines.append(f"{statement}; del {writer.items(dead)}" if dead else statement)

    for first in map(writer.text, inputs[:1]):
        lines.append(f"if type({first}) is {writer.refer(Handed)}: {first} = {first}.pop()")
    source = f"def fused({writer.items(inputs)}):\n    " + "\n    ".join(reversed(lines))
    exec(compile(source, "<normfuse>", "exec"), writer.objects)
    function: Callable[..., Any] = writer.objects["fused"]
    return function


def map_nodes(value: Any, function: Callable[[Node], Any]) -> Any:
    """`value` with the function's result in place of each node in it."""
    if isinstance(value, Node):
        return function(value)
    if isinstance(value, list | tuple):
        return tuple(map_nodes(item, function) for item in value)
    if isinstance(value, dict):
        return {key: map_nodes(item, function) for key, item in value.items()}
    return value
