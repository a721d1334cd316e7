"""A twin is a second face of a module: the same attributes, with another forward.

It shares the module's very __dict__, so parameters, buffers, hooks and the training flag are never
out of step, whichever of the two is changed. Only its submodules differ: they are twins too.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from normfuse.torch._sync_batch_norm import SyncBatchNorm

Forward = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]  # (twin, args, kwargs)

# By themselves these have nothing to fuse, and a twin would only slow their calls.
_INERT = frozenset(
    (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.Dropout, nn.Identity)
)

# Not shared. Module.compile() sets the second to a call of the very module that it is used on.
_OWN = ("_normfuse", "_compiled_call_impl")


@dataclass(eq=False)
class Family:
    """The twins of one model's modules."""

    make_forward: Callable[["Family", nn.Module], Forward]
    first_twin: Callable[[nn.Module, bool], nn.Module]  # of a new family, for copies and pickles
    strict: bool

    def __post_init__(self) -> None:
        self._twins = weakref.WeakValueDictionary[int, nn.Module]()

    def twin_of(self, module: nn.Module) -> nn.Module:
        if isinstance(module, Twin | torch.jit.ScriptModule) or type(module) is SyncBatchNorm:
            return module
        twin = self._twins.get(id(module))
        if twin is None:
            base: Any = type(module)
            twin = self._twins[id(module)] = object.__new__(_twin_class(base))
            object.__setattr__(twin, "__dict__", vars(module))
            object.__setattr__(twin, "_normfuse", Link(self, module))
            twin._compiled_call_impl = None
        return twin


class Link(MutableMapping[str, nn.Module | None]):
    """A twin's own state. As a mapping it is the twin's `_modules`."""

    def __init__(self, family: Family, module: nn.Module) -> None:
        self.family = family
        self.module = module
        self.forward = family.make_forward(family, module)
        self._children: dict[str, tuple[nn.Module, nn.Module]] = {}

    def twin_of(self, name: str, child: nn.Module) -> nn.Module:
        pair = self._children.get(name)
        if pair is None or pair[0] is not child:
            is_inert = type(child) in _INERT and not self.family.strict
            pair = self._children[name] = (child, child if is_inert else self.family.twin_of(child))
        return pair[1]

    def __getitem__(self, name: str) -> nn.Module | None:
        child = self.module._modules[name]
        return None if child is None else self.twin_of(name, child)

    def __setitem__(self, name: str, child: nn.Module | None) -> None:
        self.module._modules[name] = original_of(child)

    def __delitem__(self, name: str) -> None:
        del self.module._modules[name]
        self._children.pop(name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self.module._modules)

    def __len__(self) -> int:
        return len(self.module._modules)


class Twin:
    """Goes before the module's class among the bases of a twin's."""

    __slots__ = ()
    _normfuse: ClassVar[Link]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)` makes an ordinary module."""
        return cls.__bases__[1](*args, **kwargs)

    def __init_subclass__(cls) -> None:
        """Keeps twins out of registries of subclasses."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._normfuse.module)

    @property
    def _modules(self) -> Link:
        return self._normfuse

    def __getattr__(self, name: str) -> Any:
        link = self._normfuse
        value = link.module._modules.get(name)
        if value is not None:
            return link.twin_of(name, value)
        value = getattr(link.module, name)
        return link.twin_of(name, value) if isinstance(value, nn.Module) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN:
            object.__setattr__(self, name, value)
            return
        if name == "_modules":  # as a container renumbers its children
            value = type(value)((key, original_of(child)) for key, child in value.items())
        setattr(self._normfuse.module, name, original_of(value))

    def __delattr__(self, name: str) -> None:
        delattr(self._normfuse.module, name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        family = self._normfuse.family
        return family.first_twin, (self._normfuse.module, family.strict)

    def __copy__(self) -> nn.Module:
        return self._normfuse.family.twin_of(copy.copy(self._normfuse.module))

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        family = self._normfuse.family
        return family.first_twin(copy.deepcopy(self._normfuse.module, memo), family.strict)

    def __eq__(self, other: object) -> bool:
        """Hooks are given the twin, and may look it up among the model's modules."""
        return bool(self._normfuse.module == original_of(other))

    def __hash__(self) -> int:
        return hash(self._normfuse.module)

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        """Initializers often ask for `type(module)`, which only the originals answer right."""
        result = self._normfuse.module.apply(*args, **kwargs)
        return self if result is self._normfuse.module else result

    def _register_load_state_dict_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        """The hook refers to its module weakly, and the original may outlive the twin."""
        register: Callable[..., Any] = self._normfuse.module._register_load_state_dict_pre_hook
        return register(*args, **kwargs)

    def _replicate_for_data_parallel(self) -> Any:
        replicate: Callable[[], Any] = self._normfuse.module._replicate_for_data_parallel
        return replicate()


def original_of(value: Any) -> Any:
    return value._normfuse.module if isinstance(value, Twin) else value


@functools.cache
def _twin_class(base: type[nn.Module]) -> type[nn.Module]:
    @functools.wraps(base.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._normfuse.forward(self, args, kwargs)

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    members = {"__slots__": _OWN, "forward": forward, **names}
    return type(base.__name__, (Twin, base), members)
