"""Dynamo's graphs as functions with chains, for `fuse` and torch.compile(backend="normfuse").

PyTorch finds `backend` through the package's metadata.
"""

import logging
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint, noop_context_fn

from normfuse import InvalidArgumentError
from normfuse.torch import _private
from normfuse.torch._edits import has_true_examples
from normfuse.torch._functions import call_by_name, call_in_turn
from normfuse.torch._inductor import spell_out
from normfuse.torch._matcher import Matched, match
from normfuse.torch._report import Report
from normfuse.torch._slices import move_slices_up
from normfuse.torch._unpacking import restore_unbinds, unbind_before_permutations

_log = logging.getLogger("normfuse")


def _restore_checkpoint(node: Node, strict: bool) -> None:
    """Dynamo's operator is made for tracing: when run, it hides the chains from our kernels and
    draws new random numbers for backward."""
    body, *arguments = node.args
    assert isinstance(body, Node)
    module = body.meta["object"]
    contexts = _private.checkpoint_contexts(module, noop_context_fn)
    function = _compile(module, strict)

    def checkpointed(*values: Any) -> Any:
        return checkpoint(function, *values, use_reentrant=False, context_fn=contexts)

    node.target = checkpointed
    node.args, node.kwargs = tuple(arguments), {}
    node.meta["is_fused"] = True


def _qualified_name(source: str) -> str:
    """`a.0.b` from Dynamo's `L['self']._modules['a'][0].b`."""
    words = re.findall(r"\w+", source)[2:]
    return ".".join(word for word in words if word not in ("_modules", "forward", "__self__"))


def match_graph(module: GraphModule, strict: bool) -> Matched:
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):
            node.meta["object"] = operator.attrgetter(node.target)(module)
        for source, _ in node.meta.get("nn_module_stack", {}).values():
            node.meta["module"] = _qualified_name(source)
        if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
            _restore_checkpoint(node, strict)
        elif node.target is call_by_name:
            node.meta["is_fused"] = True
        elif node.target is call_in_turn:
            spell_out(node)  # it is better matched with its neighbours
    if has_true_examples(graph):
        move_slices_up(graph)
        restore_unbinds(graph)
        unbind_before_permutations(graph)
    return match(graph, strict=strict)


def _compile(module: GraphModule, strict: bool) -> Callable[..., Any]:
    matched = match_graph(module, strict)
    _log.info("%s", Report([chain.entry for chain in matched.chains], matched.left))
    return matched.function


def backend(
    module: GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    if unknown := set(options or ()) - {"strict"}:
        raise InvalidArgumentError(f"unknown options {sorted(unknown)}; the only one is 'strict'")
    return _compile(module, bool(options and options.get("strict")))
