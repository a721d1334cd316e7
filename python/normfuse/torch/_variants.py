"""A graph of known modules, matched once for each kind of inputs where its rewrites need them.

Such a graph has no example values, and serves every shape, dtype and device.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse import _native
from normfuse.torch._aliases import CONVOLUTIONS
from normfuse.torch._codegen import Handed
from normfuse.torch._convolutions import Traits, traits_of
from normfuse.torch._edits import is_call
from normfuse.torch._matcher import Matched, match
from normfuse.torch._private import allows_tf32
from normfuse.torch._report import running
from normfuse.torch._tensors import autocast_state

# A model that sees ever new shapes must not grow without bound.
_MAX_CALLS = 128


def _copy(graph: Graph) -> Graph:
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def _settings() -> tuple[object, ...]:
    return autocast_state(), allows_tf32("convolution"), allows_tf32("linear")


class _Variants:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.by_traits: dict[object, Matched] = {}
        self.by_call: dict[object, Matched] = {}

    def _match(self, traits: Sequence[Traits | None], settings: object) -> Matched:
        key = (*traits, settings)
        if key not in self.by_traits:
            graph = _copy(self.graph)
            for node, each in zip(graph.find_nodes(op="placeholder"), traits, strict=False):
                node.meta["traits"] = each
            self.by_traits[key] = match(graph, strict=False)
        return self.by_traits[key]

    def _find(self, inputs: tuple[Any, ...], is_usual: bool) -> Matched:
        x, *others = map(traits_of, inputs)
        if not is_usual or x is None or None in others:
            return self._match((), None)
        settings = (torch.is_grad_enabled(), *_settings())
        return self._match([x._replace(shape=(None,) * len(x.shape)), *others], settings)

    def _for_call(self, x: Any, tensors: tuple[Any, ...]) -> Matched:
        inputs = (x[0] if type(x) is Handed else x, *tensors)
        key = (_native.kind_of(inputs), _settings())
        if (matched := self.by_call.get(key)) is None:
            if len(self.by_call) >= _MAX_CALLS:
                self.by_call.clear()
            matched = self.by_call[key] = self._find(inputs, key[0] is not None)
        return matched

    def run(self, x: Any, *tensors: Any) -> Any:
        matched = self._for_call(x, tensors)
        result = matched.function(x, *tensors)
        running.log.extend(matched.left)
        return result


def _needs_traits(node: Node) -> bool:
    return is_call(node, *CONVOLUTIONS, "linear") or (
        node.target is F.dropout and bool(node.args[2])
    )


def match_known(graph: Graph, strict: bool) -> Matched:
    if strict or not any(map(_needs_traits, graph.nodes)):
        return match(graph, strict=strict)
    return Matched(_Variants(graph).run, [], [])
