"""Where a model's Python is cut into the pieces that Dynamo compiles."""

import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from torch import nn

from normfuse.torch import _private
from normfuse.torch._known import is_pytorchs
from normfuse.torch._sync_batch_norm import SyncBatchNorm

# Of one kind, with graphs of their own. Beyond these, compiling costs more than it gains.
MAX_BLOCKS = 4

_DRAW = re.compile(r"bernoulli_?|uniform_|normal_|dropout(\dd)?")

# Blocks with fewer modules than this between them are traced with their parent: that is quick, and
# fuses the parent's own operations too.
_MANY_MODULES = 12

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_LOSSES = frozenset(("loss_function", "cross_entropy", "CrossEntropyLoss"))

IN_BLOCKS = "it holds blocks, which are fused one by one"


def _lists_parts(container: nn.Module) -> bool:
    """Whether it has one of each of several classes, as a T5 block has its attention and its MLP.

    No two of those could share a graph, and each graph has guards to check at every call.
    """
    kinds = list(map(type, container.children()))
    return isinstance(container, nn.ModuleList) and len(set(kinds)) == len(kinds) > 1


def holds_blocks(module: nn.Module) -> bool:
    """Whether it should run as Python, so that a block is compiled once for all of its kind."""
    in_blocks = {
        part
        for container in module.modules()
        if isinstance(container, _CONTAINERS) and not _lists_parts(container)
        for block in container.children()
        if _private.children(block) and not isinstance(block, nn.ModuleList | nn.ModuleDict)
        for part in block.modules()
    }
    return len(in_blocks) >= _MANY_MODULES


def has_loss_around_blocks(module: nn.Module, function: Any) -> bool:
    """Whether the forward names a loss, and leaves its blocks to children that it calls.

    Given labels, it is worth compiling: graphs end at those children, and the last has the loss.
    """
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or _LOSSES.isdisjoint(code.co_names):
        return False
    lists = (child for child in module.children() if isinstance(child, _CONTAINERS))
    return not any(map(holds_blocks, lists))


def kind_of(module: nn.Module) -> tuple[Any, ...]:
    """Blocks of one kind can share their graphs."""
    return tuple(
        (type(part), *(nn.parameter.is_lazy(p) or p.shape for p in part.parameters(recurse=False)))
        for part in module.modules()
    )


@functools.lru_cache(1024)
def _draws(function: FunctionType, depth: int = 2) -> bool:
    """Whether it names a random draw at a given rate, or a function that it names does."""
    if is_pytorchs(function):
        return False
    names = function.__code__.co_names
    called = (f for f in map(function.__globals__.get, names) if type(f) is FunctionType)
    return any(map(_DRAW.fullmatch, names)) or any(depth and _draws(f, depth - 1) for f in called)


def layers_that_differ(model: nn.Module) -> set[type]:
    """The classes of the layers that draw at a rate of their own, as in stochastic depth.

    Dynamo makes a constant of such a rate, and so would compile too many blocks of one kind.
    """
    rates = defaultdict[tuple[Any, ...], set[float]](set)
    for block in model.modules():
        for path, layer in block.named_children():
            forward = inspect.getattr_static(type(layer), "forward")
            if type(forward) is FunctionType and not _private.children(layer) and _draws(forward):
                place = (type(layer), kind_of(block), path)
                for name, value in vars(layer).items():
                    rates[(*place, name)] |= {value} if type(value) is float else set()
    return {kind for (kind, *_), found in rates.items() if len(found) > MAX_BLOCKS}


def flags_in(*groups: Iterable[object]) -> list[object]:
    """Among a module's attributes or a call's arguments. They often choose a forward's branch."""
    return [value for group in groups for value in group if value is True or value is False]


def is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))


def hooked_parts(module: nn.Module) -> dict[str, nn.Module]:
    return {
        name: part for name, part in module.named_modules() if name and _private.has_hooks(part)
    }


def runs_alone(module: Any) -> bool:
    """Whether no graph can hold it: it talks to other processes, or reads a count back."""
    return isinstance(module, SyncBatchNorm) or (
        isinstance(module, _private.BatchNormBase) and module.momentum is None and module.training
    )
