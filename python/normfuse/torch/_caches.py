"""A KV cache of Transformers, as a block sees it during its call.

Each block finds its state in the cache by its layer's index. Dynamo would make a constant of that,
and so a graph for each layer. Here a stand-in has the block's own entry at a fixed place, and the
guard is only that the index asked for is the stand-in's. Any other use goes to the true container.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import nn

from normfuse.torch import _private

# What differs from layer to layer or from token to token, as Dynamo names it.
VARYING = (
    r".*\.(layer_idx|own_index|own_length)$",
    r".*\.own_entry\.(keys|values|cumulative_length)$",
)

_INNER_CACHES = ("self_attention_cache", "cross_attention_cache")

_ABSENT: Any = type("Absent", (), {})

_Kind = TypeVar("_Kind")


class _StandIn:
    """For a list or dict. It hands a changed entry on to that before any other use of it."""

    def __init__(self, whole: Any, index: int, entry: Any) -> None:
        self.whole, self.own_index, self.own_entry = whole, index, entry
        self.own_length = len(whole)
        self.is_changed = self.is_spent = False

    def settled(self) -> Any:
        if self.is_changed and type(self.whole) is list and len(self.whole) == self.own_index:
            self.whole.append(self.own_entry)
        elif self.is_changed:
            self.whole[self.own_index] = self.own_entry
        self.is_changed, self.is_spent = False, True
        return self.whole

    def pinned(self) -> Any:
        """For a use that may reach the own entry by another way. Dynamo would not notice that in
        another layer, so this has it make a constant of the index."""
        tuple(range(self.own_index))
        return self.settled()

    def has(self, key: object) -> bool:
        is_open = not self.is_spent and self.own_entry is not _ABSENT
        return is_open and isinstance(key, int) and key == self.own_index

    def __getitem__(self, key: Any) -> Any:
        if self.has(key):
            return self.own_entry
        return (self.settled() if isinstance(key, int) and key >= 0 else self.pinned())[key]

    def __setitem__(self, key: Any, entry: Any) -> None:
        if self.has(key):
            self.own_entry, self.is_changed = entry, True
        else:
            self.pinned()[key] = entry

    def __len__(self) -> int:
        return len(self.whole) if self.is_spent else self.own_length

    def __reduce_ex__(self, protocol: Any) -> Any:
        whole = self.pinned()
        return type(whole), (whole,)


def _handed_on(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.pinned(), name)(*args, **kwargs)


def _handing_on(stand_in: type[_Kind]) -> type[_Kind]:
    """The list or dict in a stand-in stays empty, so none of its methods may run."""
    own = {*vars(_StandIn), *vars(stand_in), "__new__", "__getattribute__", "__class_getitem__"}
    for name, method in vars(stand_in.__bases__[-1]).items():
        if callable(method) and name not in own:
            setattr(stand_in, name, _handed_on(name))
    return stand_in


@_handing_on
class _List(_StandIn, list[Any]):
    def append(self, entry: Any) -> None:
        if not self.is_spent and self.own_length == self.own_index:
            self.own_entry, self.is_changed = entry, True
            self.own_length += 1
        else:
            self.pinned().append(entry)

    def __radd__(self, other: Any) -> Any:
        return other + self.pinned()


@_handing_on
class _Dict(_StandIn, dict[Any, Any]):
    def get(self, key: Any, otherwise: Any = None) -> Any:
        return self.own_entry if self.has(key) else self.settled().get(key, otherwise)


# A cache's attributes, the name of one, and the stand-in that has taken its place.
Shown = tuple[dict[str, Any], str, _StandIn]


def path_to_index(block: nn.Module) -> list[str] | None:
    """The names that lead to the part which knows the layer's index, if all parts agree on it."""
    indices = {name: vars(part).get("layer_idx") for name, part in block.named_modules()}
    known = {name: index for name, index in indices.items() if type(index) is int}
    if len(set(known.values())) != 1:
        return None
    return [name for name in next(iter(known)).split(".") if name]


def _show(cache: Any, kind: type, index: int, shown: list[Shown]) -> None:
    attributes = vars(cache)
    if type(layers := attributes.get("layers")) is list:
        entry = layers[index] if index < len(layers) else _ABSENT
        attributes["layers"] = stand_in = _List(layers, index, entry)
        shown.append((attributes, "layers", stand_in))
    if type(flags := attributes.get("is_updated")) is dict:
        attributes["is_updated"] = table = _Dict(flags, index, flags.get(index, _ABSENT))
        shown.append((attributes, "is_updated", table))
    for name in _INNER_CACHES:
        if name in attributes and isinstance(attributes[name], kind):
            _show(attributes[name], kind, index, shown)


def show_own_layer(block: Any, path: list[str], args: Any, kwargs: Any) -> list[Shown]:
    """Puts stand-ins in the caches among the arguments, until `restore`."""
    shown: list[Shown] = []
    kind: Any = getattr(sys.modules.get("transformers.cache_utils"), "Cache", None)
    for cache in (*args, *kwargs.values()) if kind else ():
        if kind not in type(cache).__mro__:  # isinstance would also ask each for its __class__
            continue
        part = block
        for name in path:
            part = None if part is None else _private.children(part).get(name)
        if type(index := getattr(part, "layer_idx", None)) is int and index >= 0:
            _show(cache, kind, index, shown)
    return shown


def states_of(shown: Iterable[Shown]) -> tuple[object, ...]:
    """The kinds of entries, of which each needs graphs of its own."""
    entries = [stand_in.own_entry for _, _, stand_in in shown]
    return tuple((type(entry), getattr(entry, "is_initialized", None)) for entry in entries)


def restore(shown: Iterable[Shown]) -> None:
    for attributes, name, stand_in in shown:
        whole = stand_in.settled()
        if attributes.get(name) is stand_in:
            attributes[name] = whole
