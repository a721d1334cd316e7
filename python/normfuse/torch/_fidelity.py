"""Where a graph of Dynamo's would not do what its Python does."""

import dis
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from normfuse.torch import _aliases, _private
from normfuse.torch._edits import example_of
from normfuse.torch._known import is_pytorchs
from normfuse.torch._operations import name_of
from normfuse.torch._private_dynamo import Dynamo

RANDOM = "it draws from Python's random numbers"
HANDLES = "it handles exceptions, and a graph can't"

# Running statistics, or the random generator.
_CHANGES_STATE = re.compile(
    r"(batch|instance)_norm|rand\w*|rrelu_?|gumbel_softmax"
    r"|(bernoulli|binomial|cauchy|exponential|geometric|multinomial|(log_)?normal|poisson|uniform)_?"
)

_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, __file__))


def _lines_in_try(code: CodeType) -> Iterator[int | None]:
    """Those whose exceptions reach an `except`, a `finally` or contextlib.suppress."""
    bytecode: Any = dis.Bytecode(code)
    if not bytecode.exception_entries:
        return
    instructions = list(bytecode)
    following = {a.offset: b.opname for a, b in pairwise(instructions)}
    starts = {i.offset for i in instructions if i.opname == "PUSH_EXC_INFO"}
    if "suppress" not in code.co_names:
        starts = {offset for offset in starts if following[offset] != "WITH_EXCEPT_START"}

    def is_handled(offset: int) -> bool:
        """A `with` passes the exception on to whatever covers its own handler."""
        for entry in bytecode.exception_entries:
            if entry.start <= offset < entry.end:
                return entry.target in starts or (
                    entry.target > offset and is_handled(entry.target)
                )
        return False

    yield from (i.positions.lineno for i in instructions if is_handled(i.offset))


def own_code(traced: list[CodeType]) -> set[CodeType]:
    """The model's, without PyTorch's and ours."""
    return {code for code in traced if not code.co_filename.startswith(_LIBRARIES)}


def runs_in_try(graph: GraphModule, own: set[CodeType]) -> bool:
    """Whether an error of the graph would have reached a handler of the forward's."""
    guarded = {(code.co_filename, str(line)) for code in own for line in _lines_in_try(code)}
    operations = (node for node in graph.graph.nodes if node.op.startswith("call"))
    return bool(guarded) and any(
        guarded.intersection(re.findall(r'File "(.+)", line (\d+)', node.stack_trace or ""))
        for node in operations
    )


def is_repeatable(graph: GraphModule) -> bool:
    """Whether a run of the graph leaves no trace, but for the seeds that dropouts have drawn."""
    nodes = list(graph.graph.nodes)
    _aliases.analyze(nodes)
    examples = (example_of(node) for node in nodes if node.op == "placeholder")
    if any(isinstance(x, torch.Tensor) and _private.is_written(x) for x in examples):
        return False
    return not any(
        _CHANGES_STATE.fullmatch(name_of(node))
        or (_aliases.may_write_input(node) and not _private.is_pure_operator(node.target))
        for node in nodes
        if node.op.startswith("call")
    )


def why_unfaithful(graph: GraphModule, dynamo: Dynamo) -> str:
    """Of the graph that Dynamo is compiling; empty if it can stand for its Python."""
    targets = [node.target for node in graph.graph.nodes if node.op == "call_function"]
    # Dynamo would run the Python of such a backward now, once, and not at each backward.
    if any(map(_private.is_higher_order, targets)):
        return "it calls an autograd.Function, a checkpoint or other nested code"
    if any(map(_private.changes_other_setting, targets)):
        return "it switches a setting, which an error would leave switched"
    if any(name_of(node) == "detach_" for node in graph.graph.nodes if node.op.startswith("call")):
        return "it detaches a tensor in place"  # which to Dynamo still requires a gradient
    methods = {node.target for node in graph.graph.nodes if node.op == "call_method"}
    written = (vars(torch.Tensor).get(str(name)) for name in methods)
    if any(type(method) is FunctionType and not is_pytorchs(method) for method in written):
        return "it calls a method of tensors that has been replaced"
    if any("move_to_end" in code.co_names for code in own_code(dynamo.traced_code())):
        return "it reorders a dict"
    if dynamo.has_drawn():
        return RANDOM
    return ""


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def restoring_modes(graph: GraphModule, function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph has its forward's `with` blocks as plain calls, which an exception would skip."""
    if not any(_private.changes_mode(node.target) for node in graph.graph.nodes):
        return function

    def run(*values: Any) -> Any:
        devices = ("cpu", "cuda")
        autocast = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices]
        is_grad_enabled, depth = torch.is_grad_enabled(), _autocast_depth()
        try:
            return function(*values)
        except BaseException:
            torch.set_grad_enabled(is_grad_enabled)
            for device, is_enabled, dtype in autocast:
                torch.set_autocast_enabled(device, is_enabled)
                torch.set_autocast_dtype(device, dtype)
            for _ in range(_autocast_depth() - depth):
                torch.autocast_decrement_nesting()
            torch.clear_autocast_cache()
            raise

    return run
