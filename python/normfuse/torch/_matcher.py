"""Finds the chains in an FX graph, for `fuse` and for torch.compile alike.

A chain runs where its last operation stood, so its earlier ones move down. They may pass only
nodes that neither use their results nor write anything; one that writes may pass no reader either.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from normfuse import UnsupportedError
from normfuse.torch import _aliases, _operations
from normfuse.torch._chain import Chain, is_worth_fusing
from normfuse.torch._codegen import compile_nodes
from normfuse.torch._lowering import BINARY
from normfuse.torch._operations import Operation
from normfuse.torch._patterns import find_pattern
from normfuse.torch._report import Entry, place_of

# An operation makes at most three steps with its store, and a chain holds 64.
_MAX_OPERATIONS = 21


def _recognize_all(nodes: list[Node]) -> dict[Node, Operation]:
    """The supported operations, by the node that gives the result."""
    position = {node: index for index, node in enumerate(nodes)}
    known: dict[Node, Operation] = {}
    found: dict[Node, Operation] = {}
    overwritten: dict[Node, Node] = {}
    barrier = -1
    for node in nodes:
        _use_latest(node, overwritten)
        _operations.is_tensor(node)
        operation = _operations.recognize(node)
        if operation is None:
            barrier = position[node] if _operations.may_have_effects(node) else barrier
            continue
        known[node] = operation
        if operation.has_effects:
            barrier = position[node]
        if operation.in_place and isinstance(operation.arguments["input"], Node):
            overwritten[operation.arguments["input"]] = node
        pattern = find_pattern(node, known, position, barrier)
        if pattern and all(found.get(part, known[part]) is known[part] for part in pattern.nodes):
            for part in pattern.nodes:
                found.pop(part, None)
            found[node] = pattern
        elif _operations.is_supported(operation):
            found[node] = operation
    return found


def _use_latest(node: Node, overwritten: dict[Node, Node]) -> None:
    """After `x.relu_()`, x is the result: saying so lets the chain go on."""
    for source in node.all_input_nodes:
        latest = source
        while latest in overwritten:
            latest = overwritten[latest]
        if latest is not source:
            overwritten[source] = latest
            node.replace_input_with(source, latest)


class _Run:
    """A chain that may still grow."""

    def __init__(self, first: Operation) -> None:
        self.operations = [first]
        self.results = {first.result: first}
        self.tail = first.result

    def carrier_for(self, operation: Operation) -> str | None:
        """The argument by which the operation would continue the chain, if it can."""
        inside = {
            key: value
            for key, value in operation.arguments.items()
            if isinstance(value, Node) and value in self.results and key != "dtype"
        }
        if len(inside) != 1 or len(self.operations) == _MAX_OPERATIONS:
            return None
        ((key, value),) = inside.items()
        if operation.name == "dtype":
            return key
        commutes = operation.name in BINARY and operation.name != "div"
        return key if value is self.tail and (key == "input" or commutes) else None

    def add(self, operation: Operation) -> None:
        self.operations.append(operation)
        self.results[operation.result] = operation
        if operation.name != "dtype":
            self.tail = operation.result

    def can_pass(self, inputs: list[Node], writes: bool, reads: bool) -> bool:
        has_effects = any(operation.has_effects for operation in self.operations)
        return not (writes or (has_effects and reads) or any(n in self.results for n in inputs))


def _group(nodes: list[Node], operations: dict[Node, Operation]) -> list[list[Operation]]:
    absorbed = {part for operation in operations.values() for part in operation.nodes[:-1]}
    runs: list[_Run] = []
    growing: list[_Run] = []
    for node in nodes:
        if node in absorbed:
            continue
        operation = operations.get(node)
        taker = None
        for run in reversed(growing) if operation else ():
            if operation and (carrier := run.carrier_for(operation)):
                operation.carrier, taker = carrier, run
                run.add(operation)
                break
        inputs = operation.inputs if operation else node.all_input_nodes
        writes = operation.has_effects if operation else _operations.may_have_effects(node)
        reads = not _operations.ignores_contents(node)
        growing = [run for run in growing if run is taker or run.can_pass(inputs, writes, reads)]
        if operation and not taker and operation.name != "dtype":
            runs.append(_Run(operation))
            growing.append(runs[-1])
    return [run.operations for run in runs]


@dataclass
class Matched:
    function: Callable[..., Any]  # takes the graph's placeholders, and gives its output
    chains: list[Chain]
    left: list[Entry]


def match(graph: Graph, *, strict: bool) -> Matched:
    """The graph as a function, with chains in place of the runs of operations that we know.

    Each get_attr and call_module node must hold its object as meta["object"].
    """
    nodes = list(graph.nodes)
    operations = _recognize_all(nodes)
    _aliases.analyze(nodes)
    groups = _group(nodes, operations)
    chains = [Chain(group, strict) for group in groups if is_worth_fusing(group, strict)]

    taken = {node for chain in chains for node in chain.nodes}
    left = [
        Entry(
            place_of(node),
            (_operations.name_of(node),),
            "it has nothing to fuse with" if node in operations else "normfuse has no such step",
        )
        for node in nodes
        if node not in taken and _operations.is_computation(node) and node.op != "call_module"
        if "is_fused" not in node.meta  # a checkpoint, whose body has been matched
        if node not in operations or operations[node].name != "identity"
    ]
    if strict and left:
        raise UnsupportedError(f"can't fuse {left[0]}")

    inputs = [node for node in nodes if node.op == "placeholder"]
    body = [node for node in nodes if node.op not in ("placeholder", "output")]
    return Matched(compile_nodes(inputs, body, nodes[-1].args[0], chains), chains, left)
