"""fuse() and its report."""

import dataclasses
from collections.abc import Collection
from typing import Any, TypeVar, cast

import torch
from torch import nn

from normfuse import InvalidArgumentError, UnsupportedError
from normfuse.torch._matcher import Matched, match
from normfuse.torch._report import Entry, Report, join_names
from normfuse.torch._sync_batch_norm import SyncBatchNorm
from normfuse.torch._tensors import PLAIN_TYPES, TRANSFORMED, autocast_state, is_transformed
from normfuse.torch._trace import TENSOR, Trace, required_tensors, trace
from normfuse.torch._twin import Family, Twin, original_of
from normfuse.torch._watch import Untraceable

Model = TypeVar("Model", bound=nn.Module)

# After this many traces in a row that served one call each, the module's state or arguments change
# too often for tracing to pay.
_MAX_MISSES = 16

# The most kinds of call that keep their trace.
_MAX_VARIANTS = 32

_PLAIN = frozenset(PLAIN_TYPES)
_CONSTANTS = frozenset((type(None), bool, int, float, str, torch.dtype))


@dataclasses.dataclass
class _Variant:
    """How one kind of call runs: as `matched`, or else as Python for a `reason`."""

    traced: Trace | None = None
    matched: Matched | None = None
    reason: str = ""
    hooks: Collection[Any] | None = None

    def __post_init__(self) -> None:
        self.function = self.matched.function if self.matched and self.matched.chains else None
        self.holds = self.traced.watch.holds if self.traced and self.function else self._has_reason

    def _has_reason(self) -> bool:
        return self.hooks is None or bool(self.hooks)


def _kind(value: Any) -> object:
    kind = type(value)
    return (kind, value) if kind in _CONSTANTS else kind


class _Forward:
    """A twin's forward: the module's own, traced for each kind of call that it meets."""

    def __init__(self, family: Family, module: nn.Module) -> None:
        self.family = family
        self.module = module
        self.variants: dict[object, _Variant] = {}
        self.latest: _Variant | None = None
        self.misses = 0

    def make_variant(self, args: Collection[Any], kwargs: dict[str, Any]) -> _Variant:
        def stand_in(value: Any) -> Any:
            if value is TENSOR or isinstance(value, torch.Tensor):
                return TENSOR
            if type(value) not in _CONSTANTS:
                raise Untraceable(f"it takes a {type(value).__name__}")
            return value

        try:
            if self.misses > _MAX_MISSES:
                raise Untraceable("its attributes or arguments change at every call")
            keywords = {key: stand_in(value) for key, value in kwargs.items()}
            traced = trace(self.module, [*map(stand_in, args)], keywords, self.family.twin_of)
        except Untraceable as failure:
            if self.family.strict:
                name = type(self.module).__name__
                raise UnsupportedError(f"can't fuse the forward of {name}: {failure}") from None
            return _Variant(reason=str(failure), hooks=failure.hooks)
        return _Variant(traced, match(traced.graph, strict=self.family.strict))

    def find_variant(
        self, args: Collection[Any], kwargs: dict[str, Any], is_plain: bool
    ) -> _Variant:
        """A plain call has only tensors, by position."""
        kinds = (
            len(args) if is_plain else (*map(_kind, args), *kwargs, *map(_kind, kwargs.values()))
        )
        key = (kinds, self.module.training, torch.is_grad_enabled(), autocast_state())
        variant = self.variants.get(key)
        if variant is not None and variant.holds():
            self.misses = 0
        else:
            self.misses += not self.family.strict
            if len(self.variants) >= _MAX_VARIANTS:
                self.variants.clear()
            variant = self.variants[key] = self.make_variant(args, kwargs)
        self.latest = variant
        return variant

    def __call__(self, twin: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():  # Dynamo can't follow a twin's submodules
            return self.module.forward(*args, **kwargs)
        is_plain = not kwargs and _PLAIN.issuperset(map(type, args))
        variant = self.find_variant(args, kwargs, is_plain)
        if variant.function is not None:
            tensors = (
                args
                if is_plain
                else [v for v in (*args, *kwargs.values()) if isinstance(v, torch.Tensor)]
            )
            if not is_transformed():
                return variant.function(*tensors)
            if self.family.strict:
                raise UnsupportedError(f"can't fuse {type(self.module).__name__}: {TRANSFORMED}")
            self.latest = _Variant(reason=TRANSFORMED)
        return type(self.module).forward(twin, *args, **kwargs)


def _fused(module: nn.Module, strict: bool) -> nn.Module:
    """It traces nothing, as a module that is being unpickled may still lack its state."""
    return Family(_Forward, _fused, strict).twin_of(module)


def fuse(model: Model, strict: bool = False) -> Model:
    """Gives the model with each run of supported operations as one chain.

    The result has the model's class, call and state_dict, and shares all of its state: a change to
    either shows in both. What normfuse can't do stays with PyTorch; with `strict` it is an
    UnsupportedError instead, here or at the call that shows it.
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model is a {type(model).__name__}; it must be an unscripted nn.Module")
    if type(model) is SyncBatchNorm:
        raise TypeError("a SyncBatchNorm is fused already")
    fused = _fused(original_of(model), strict)
    if strict:
        report(fused)
    return cast(Model, fused)


def _add_to_report(twin: nn.Module, path: str, result: Report, seen: set[nn.Module]) -> None:
    if twin in seen:
        return
    seen.add(twin)
    if type(twin) is SyncBatchNorm:
        result.fused.append(Entry(path, ("sync_batch_norm",)))
        return
    if not isinstance(twin, Twin):
        result.left.append(Entry(path, ("forward",), "it is TorchScript"))
        return
    forward = cast(_Forward, twin._normfuse.forward)
    children = {name: child for name, child in twin._modules.items() if child is not None}
    if twin.__class__.forward is not nn.Module.forward:  # as in a ModuleList
        variant = forward.latest
        if variant is None or not variant.holds():
            with torch.no_grad():
                variant = forward.find_variant(required_tensors(twin), {}, is_plain=True)
        if variant.traced is None or variant.matched is None:
            result.left.append(Entry(path, ("forward",), variant.reason))
        else:
            chains = variant.matched.chains
            left = [*variant.matched.left, *(entry for chain in chains for entry in chain.left)]
            fused = [entry for chain in chains for entry in chain.entries()]
            for entries, found in ((result.fused, fused), (result.left, left)):
                entries += [
                    dataclasses.replace(e, module=join_names(path, e.module)) for e in found
                ]
            children = {name: twin.get_submodule(name) for name in variant.traced.called}
    for name, child in children.items():
        _add_to_report(forward.family.twin_of(child), join_names(path, name), result, seen)


def report(fused: nn.Module) -> Report:
    """Lists the chains of a model that `fuse` gave, and what it leaves to PyTorch and why.

    It describes each module's latest call; before any, a call with tensors and without gradients.
    """
    if not isinstance(fused, Twin):
        raise InvalidArgumentError(f"this {type(fused).__name__} did not come from fuse()")
    result = Report()
    _add_to_report(fused, "", result, set())
    return result
