"""fuse(), unfuse() and the report."""

from typing import TypeVar

import torch
from torch import nn

from normfuse import InvalidArgumentError
from normfuse.torch import _forward, _known
from normfuse.torch._report import Entry, Report, join_names
from normfuse.torch._runs import Runs
from normfuse.torch._sync_batch_norm import SyncBatchNorm

Model = TypeVar("Model", bound=nn.Module)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model is a {type(model).__name__}; it must be an unscripted nn.Module")


def _fused(model: nn.Module, strict: bool) -> nn.Module:
    """The pickles of format 1 name this. Within a cycle, the model may still lack its state."""
    family = _forward.Family(strict)
    if vars(model):
        _forward.attach_all(model, family)
    _forward.attach(model, family)
    return model


def fuse(model: Model, strict: bool = False) -> Model:
    """Makes each run of supported operations in the model one chain, in place, and returns it.

    Classes, parameters and state_dict stay as they are. What normfuse can't do stays with PyTorch;
    with `strict` it is an UnsupportedError instead, here or at the call that shows it.
    """
    _check_model(model)
    if type(model) is SyncBatchNorm:
        raise TypeError("a SyncBatchNorm is fused already")
    kind = _known.known_class(type(model), type(model).forward)
    if strict and kind is not None:
        Runs(model, strict, _forward.is_plain).check(model, kind)
    # A part that was fused by itself stays as strict as it was.
    if strict or _forward.state_of(model):
        unfuse(model)
    _fused(model, bool(strict))
    return model


def unfuse(model: Model) -> Model:
    """Undoes `fuse`, in place, and returns the model."""
    _check_model(model)
    for module in model.modules():
        _forward.detach(module)
    return model


def _collect(
    module: nn.Module, path: str, since: int, entries: list[Entry], seen: set[nn.Module]
) -> None:
    """A call from before that of an enclosing module is not part of the model's latest."""
    seen.add(module)
    state = _forward.state_of(module)
    if state is not None and state.latest is not None and state.latest[0] > since:
        since, log = state.latest
        entries += [Entry(join_names(path, e.module), e.operations, e.reason) for e in log]
    for name, child in module.named_children():
        if child not in seen:
            _collect(child, join_names(path, name), since, entries, seen)


def report(fused: nn.Module) -> Report:
    """Lists the chains that ran in a fused model's latest call, and what PyTorch ran and why."""
    _check_model(fused)
    if not any(map(_forward.state_of, fused.modules())):
        raise InvalidArgumentError(
            f"this {type(fused).__name__} is not fused; call fuse on it first"
        )
    entries: list[Entry] = []
    _collect(fused, "", 0, entries, set())
    if not any((state := _forward.state_of(m)) and state.latest for m in fused.modules()):
        entries.append(Entry("", ("forward",), "it has not been called yet"))
    left = dict.fromkeys(entry for entry in entries if entry.reason)
    return Report([entry for entry in entries if not entry.reason], list(left))
