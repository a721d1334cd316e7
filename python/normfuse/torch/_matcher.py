"""Finds the chains in an FX graph, for `fuse` and for torch.compile alike.

A chain is a connected graph of operations that we know. It runs where its last operation stood, so
its earlier ones move down. They may pass only nodes that neither use their results nor write
anything; one that writes may pass no reader either, unless it only moves running statistics.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from normfuse import UnsupportedError
from normfuse.torch import _aliases, _odd_linear, _operations
from normfuse.torch._chain import Chain
from normfuse.torch._codegen import compile_nodes
from normfuse.torch._edits import needs_gradient
from normfuse.torch._gradient_joins import join_gradients
from normfuse.torch._lowering import BINARY, LAST, LOSSES, PRODUCTS
from normfuse.torch._operations import Operation
from normfuse.torch._patterns import find_pattern
from normfuse.torch._report import Entry, place_of
from normfuse.torch._rewrites import rewrite
from normfuse.torch._rows import keep_as_rows
from normfuse.torch._rules import ALONE, changes_nothing, is_worth_fusing

# A chain holds 64 steps. An operation makes at most three with its store, and a branch two more.
_MAX_STEPS, _OPERATION_STEPS, _BRANCH_STEPS = 64, 3, 2

# The further steps that the library expands an operation into, in either direction. These also
# leave it enough kept numbers, since each of a chain's own costs an operation and a branch.
_COMPOSITE_STEPS = {"where": 7, "masked_fill": 7, "seeded_dropout": 1, "cross_entropy": 18}
_COMPOSITE_STEPS |= dict.fromkeys(("max", "min", "argmax", "argmin"), 9) | dict.fromkeys(LOSSES, 16)

# The arguments that a chain may have computed itself.
_COMPUTABLE = ("input", "other", "weight", "bias", "dtype")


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
        else:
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


def _is_barrier(operation: Operation) -> bool:
    """Only the latest value leads into it, and no earlier one passes any but a BatchNorm."""
    return operation.has_effects or operation.name in PRODUCTS


def _only_moves_buffers(operation: Operation) -> bool:
    """Whether what it writes is neither made in the graph nor a tensor that needs a gradient."""
    statistics = (operation.arguments.get(key) for key in ("running_mean", "running_var"))
    return operation.name == "batch_norm" and all(
        isinstance(node, Node)
        and node.op in ("placeholder", "get_attr")
        and not needs_gradient(node)
        for node in statistics
    )


class _Run:
    """A chain that may still grow."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.results: set[Node] = set()
        self.at_hand: set[Node] = set()  # the results since the last barrier
        self.tail: Node | None = None
        self.steps = 0

    def given_to(self, operation: Operation) -> dict[str, Node]:
        """The arguments whose elements it has computed."""
        return {
            key: value
            for key, value in operation.arguments.items()
            if isinstance(value, Node) and value in self.results and key != "dtype"
        }

    def leads_into(self, operation: Operation) -> bool:
        """Whether the operation takes its latest value, and no other."""
        given = self.given_to(operation)
        keys = ("input", "other") if operation.name in (*BINARY, "where") else ("input",)
        return len(given) == 1 and any(given.get(key) is self.tail for key in keys)

    def can_feed(self, operation: Operation) -> bool:
        given = self.given_to(operation).items()
        return all(key in _COMPUTABLE and value in self.at_hand for key, value in given)

    def add(self, operation: Operation, others: Sequence["_Run"], steps: int) -> None:
        for other in others:
            self.operations += other.operations
            self.results |= other.results
            self.at_hand |= other.at_hand
        self.operations.append(operation)
        self.operations.sort(key=lambda each: each.result)
        self.results |= {operation.result, operation.indices or operation.result}
        self.steps = steps
        if _is_barrier(operation) and not _only_moves_buffers(operation):
            self.at_hand.clear()
        if operation.name != "dtype":
            self.tail = operation.result
            self.at_hand.add(operation.result)

    def can_pass(self, inputs: list[Node], writes: bool, reads: bool, is_known: bool) -> bool:
        effects = [operation for operation in self.operations if operation.has_effects]
        if reads and is_known and all(map(_only_moves_buffers, effects)):
            reads = not all(_aliases.allocates(node) or needs_gradient(node) for node in inputs)
        return not (writes or (effects and reads) or any(n in self.results for n in inputs))


def _steps_with(operation: Operation, runs: Sequence[_Run]) -> int:
    """At most how many the runs make, once the operation has joined them."""
    branches = sum(len(run.given_to(operation)) or 1 for run in runs)
    branches -= any(run.leads_into(operation) for run in runs)
    own = 0 if operation.name == "dtype" else _OPERATION_STEPS + branches * _BRANCH_STEPS
    return own + _COMPOSITE_STEPS.get(operation.name, 0) + sum(run.steps for run in runs)


def _ends_in_copy(run: _Run) -> bool:
    work = [operation.name for operation in run.operations if not changes_nothing(operation)]
    return work[-1:] in (["copy"], ["clone"])


def _joined_by(operation: Operation, growing: Sequence[_Run]) -> list[_Run]:
    """The runs that become one with the operation: all that feed it, or else one, or none."""
    feeding = [run for run in reversed(growing) if not run.results.isdisjoint(operation.inputs)]
    if operation.name == "dtype":
        return feeding
    if "stands_alone" in operation.result.meta:
        return []
    if operation.name in PRODUCTS:  # a copy is made for it to read, and it would read the original
        feeding = [run for run in feeding if not _ends_in_copy(run)]
    if "begins_chain" in operation.result.meta:  # unless that leaves PyTorch an operation
        feeding = [run for run in feeding if not is_worth_fusing(run.operations, False)]
    choices = [[run] for run in feeding if run.leads_into(operation)]
    with_barriers = sum(any(map(_is_barrier, run.operations)) for run in feeding)
    if with_barriers <= 1 and not _is_barrier(operation):
        choices = [feeding, *choices] if all(r.can_feed(operation) for r in feeding) else choices
    return next((runs for runs in choices if _steps_with(operation, runs) < _MAX_STEPS), [])


def _group(nodes: list[Node], operations: dict[Node, Operation]) -> list[list[Operation]]:
    absorbed = {part for operation in operations.values() for part in operation.nodes[:-1]}
    runs: dict[_Run, None] = {}
    growing: list[_Run] = []
    for node in nodes:
        if node in absorbed:
            continue
        operation = operations.get(node)
        joined = _joined_by(operation, growing) if operation else []
        inputs = operation.inputs if operation else node.all_input_nodes
        writes = operation.has_effects if operation else _operations.may_have_effects(node)
        reads = not _operations.ignores_contents(node)
        passed = (inputs, writes, reads, operation is not None)
        growing = [run for run in growing if run not in joined and run.can_pass(*passed)]
        if operation and (joined or operation.name != "dtype"):
            run, *others = joined or [_Run()]
            run.add(operation, others, _steps_with(operation, joined))
            for other in others:
                del runs[other]
            runs[run] = None
            is_last = operation.name in LAST or "stands_alone" in node.meta
            growing += [] if is_last else [run]
    return [run.operations for run in runs]


@dataclass
class Matched:
    function: Callable[..., Any]  # takes the graph's placeholders, and gives its output
    chains: list[Chain]
    left: list[Entry]

    @property
    def gains(self) -> bool:
        return bool(self.chains) or any(e.reason == _odd_linear.ALIGNED for e in self.left)


def _is_silent(operation: Operation) -> bool:
    """Whether it is no news that PyTorch has it."""
    return operation.name == "copy" or "moves" in operation.result.meta


def _is_aligned(node: Node) -> bool:
    return "is_left" in node.meta and _odd_linear.is_odd(node)


def _left(node: Node, is_known: bool) -> Entry:
    reason = ALONE if is_known else "normfuse has no such step"
    reason = "PyTorch does it as fast" if "is_left" in node.meta else reason
    reason = _odd_linear.ALIGNED if _is_aligned(node) else reason
    return Entry(place_of(node), (_operations.name_of(node),), reason)


class _Call(NamedTuple):
    """A chain's, among the nodes of another graph."""

    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    run: Callable[..., Any]


def _compile(graph: Graph, chains: Sequence[Chain]) -> Callable[..., Any]:
    """What PyTorch runs is spelled anew in a copy, since chains read the graph when they plan."""
    code, copies = Graph(), dict[Node, Node]()
    code.output(code.graph_copy(graph, copies))

    def copied(nodes: list[Node]) -> list[Node]:
        return [copies[node] for node in nodes]

    calls = [_Call(copied(c.nodes), copied(c.inputs), copied(c.outputs), c.run) for c in chains]
    for node in filter(_is_aligned, code.nodes):
        node.target = _odd_linear.linear
    if chains and torch.is_grad_enabled():
        written = {copies[node] for node in copies if _aliases.is_written_after(node, node)}
        keep_as_rows(code, {node for call in calls for node in call.nodes}, written)
    *nodes, output = code.nodes
    inputs = [node for node in nodes if node.op == "placeholder"]
    body = [node for node in nodes if node.op != "placeholder"]
    return compile_nodes(inputs, body, output.args[0], calls)


def match(graph: Graph, *, strict: bool) -> Matched:
    """The graph as a function, with chains in place of the runs of operations that we know.

    Each get_attr and call_module node must hold its object as meta["object"].
    """
    rewrite(graph, strict)
    nodes = list(graph.nodes)
    operations = _recognize_all(nodes)
    _aliases.analyze(nodes)
    groups = [group for group in _group(nodes, operations) if is_worth_fusing(group, strict)]
    join_gradients(groups, operations)
    chains = [Chain(group, strict) for group in groups]

    taken = {node for chain in chains for node in chain.nodes}
    nodes = list(graph.nodes)
    left = [
        _left(node, node in operations)
        for node in nodes
        if node not in taken and _operations.is_computation(node) and node.op != "call_module"
        if "is_fused" not in node.meta  # as a checkpoint, whose body has been matched
        if node not in operations or not _is_silent(operations[node])
    ]
    if strict and left:
        raise UnsupportedError(f"can't fuse {left[0]}")
    return Matched(_compile(graph, chains), chains, left)
