"""torch.compile(model, backend="normfuse"), which PyTorch finds through the package's metadata."""

import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint, noop_context_fn

from normfuse import InvalidArgumentError
from normfuse.torch._matcher import match
from normfuse.torch._report import Report

_log = logging.getLogger("normfuse")


def _restore_checkpoint(node: Node, strict: bool) -> None:
    """Dynamo's operator is made for tracing: when run, it hides the chains from our kernels and
    draws new random numbers for backward."""
    body, *arguments = node.args
    assert isinstance(body, Node)
    module = body.meta["object"]
    contexts = module.meta.get("_checkpoint_context_fn", noop_context_fn)
    function = _compile(module, strict)

    def checkpointed(*values: Any) -> Any:
        return checkpoint(function, *values, use_reentrant=False, context_fn=contexts)

    node.target = checkpointed
    node.args, node.kwargs = tuple(arguments), {}
    node.meta["is_fused"] = True


def _compile(module: GraphModule, strict: bool) -> Callable[..., Any]:
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):
            node.meta["object"] = operator.attrgetter(node.target)(module)
        for path, _ in node.meta.get("nn_module_stack", {}).values():
            node.meta["module"] = path.partition(".")[2]
        if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
            _restore_checkpoint(node, strict)
    matched = match(graph, strict=strict)
    _log.info("%s", Report([chain.entry() for chain in matched.chains], matched.left))
    return matched.function


def backend(
    module: GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    if unknown := set(options or ()) - {"strict"}:
        raise InvalidArgumentError(f"unknown options {sorted(unknown)}; the only one is 'strict'")
    return _compile(module, bool(options and options.get("strict")))
