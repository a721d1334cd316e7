"""Running a chain, and asking how and where it runs."""

import importlib.machinery
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from normfuse import _arrays, _native
from normfuse._arrays import Array, DType
from normfuse._errors import Error, InvalidArgumentError
from normfuse._steps import Step

_Allocate = Callable[[Array, tuple[int, ...] | None, DType], Array]
_BACKENDS = {"cuda": 2, "opencl": 3, "cpu": 1}

# Where the wheels that PyTorch depends on keep NVRTC, within the namespace package `nvidia`.
_NVRTC_FOLDERS = ("cu13/lib", "cuda_nvrtc/lib")

# Filled in once the program has imported PyTorch, which is never imported for it.
_torch_allocators: dict[type, _Allocate] = {}


def allocator(x: Array, out: Array, dtype: DType) -> _Allocate:
    if dtype is not None and out is not None:
        raise InvalidArgumentError("give out or dtype, not both")
    if not _torch_allocators and "torch" in sys.modules:
        from normfuse.torch import _tensors

        _torch_allocators.update(dict.fromkeys(_tensors.PLAIN_TYPES, _tensors.allocate))
    return _torch_allocators.get(type(x), _arrays.allocate)


def run(x: Array, steps: Iterable[Step], *, out: Array = None, dtype: DType = None) -> Array:
    """Applies the steps to x, fused, and returns the result.

    The result goes into `out`, which may be x itself. Without one it is a new array with x's order
    of axes in memory: a tensor for a tensor, else a NumPy array. Its default `dtype` is that of a
    last argmax, argmin or quantization; or else x's if that is a floating one, and float32 if not.
    """
    return _native.run(x, steps, out, allocator(x, out, dtype), dtype, None)


def explain(x: Array, steps: Iterable[Step], *, out: Array = None, dtype: DType = None) -> str:
    """Describes the passes and kernels that the same `run` would use, and runs nothing."""
    return _native.explain(x, steps, out, allocator(x, out, dtype), dtype, None)


def nvrtc_path() -> bytes:
    """The folders in which a new GPU context looks for NVRTC: the user's, then the wheels'."""
    package = importlib.machinery.PathFinder.find_spec("nvidia")
    roots = (package.submodule_search_locations if package else None) or []
    folders = [Path(root, folder).absolute() for root in roots for folder in _NVRTC_FOLDERS]
    found = [str(folder) for folder in folders if any(folder.glob("libnvrtc.so.*"))]
    chosen = os.environ.get("NORMFUSE_NVRTC_PATH")
    return os.fsencode(os.pathsep.join([chosen, *found] if chosen else found))


class Device(NamedTuple):
    backend: str
    ordinal: int
    name: str
    features: str
    memory_bytes: int

    def __str__(self) -> str:
        return f"{self.backend}:{self.ordinal} {self.name} ({self.features})"


@dataclass(frozen=True)
class Backends:
    host: Device
    """Where host arrays run."""
    devices: tuple[Device, ...]
    unavailable: dict[str, str]
    """Why each back end without a device has none."""

    def __str__(self) -> str:
        missing = [f"{name}: unavailable: {reason}" for name, reason in self.unavailable.items()]
        return "\n".join([*map(str, self.devices), *missing, f"host arrays run on {self.host}"])


def backends() -> Backends:
    """The devices of every back end, and the one that host arrays run on."""
    devices: list[Device] = []
    unavailable = {}
    for name, code in _BACKENDS.items():
        try:
            devices += map(Device._make, _native.devices(code))
        except Error as error:
            unavailable[name] = str(error)
    return Backends(Device._make(_native.host_device()), tuple(devices), unavailable)
