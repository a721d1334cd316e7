"""torch.compile(model, backend="normfuse"), which PyTorch finds through the package's metadata."""

import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from normfuse import InvalidArgumentError
from normfuse.torch._matcher import match
from normfuse.torch._report import Report

_log = logging.getLogger("normfuse")


def backend(
    module: GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    if unknown := set(options or ()) - {"strict"}:
        raise InvalidArgumentError(f"unknown options {sorted(unknown)}; the only one is 'strict'")
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            node.meta["object"] = operator.attrgetter(node.target)(module)
        for path, _ in node.meta.get("nn_module_stack", {}).values():
            node.meta["module"] = path.partition(".")[2]
    matched = match(module.graph, strict=bool(options and options.get("strict")))
    _log.info("%s", Report([chain.entry() for chain in matched.chains], matched.left))
    return matched.function
