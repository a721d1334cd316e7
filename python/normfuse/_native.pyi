"""The C extension.

`run` and `explain` take x, the steps, the output or None, a function (x, shape, dtype, is_records)
that makes a missing output, the dtype to hand to it, and slots: where that is a list, any array may
be given as a tuple whose first item is its index there. So it may in `backward`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from normfuse._steps import Step

_Allocate: TypeAlias = Callable[[Any, tuple[int, ...] | None, Any], Any]
_Device: TypeAlias = tuple[str, int, str, str, int]

version: str

def run(
    x: Any,
    steps: Iterable[Step],
    out: Any,
    allocate: _Allocate | None,
    dtype: Any,
    slots: list[Any] | None,
    /,
) -> Any: ...
def explain(
    x: Any,
    steps: Iterable[Step],
    out: Any,
    allocate: _Allocate | None,
    dtype: Any,
    slots: list[Any] | None,
    /,
) -> str: ...

# A gradient is (mode, of, gradient). With `explains` nothing runs, and the result is the text.
def backward(
    x: Any,
    steps: Sequence[Step],
    dy: Any,
    gradients: list[tuple[int, Any, Any]],
    slots: list[Any] | None,
    explains: bool = False,
    /,
) -> Any: ...
def output_shape(
    shape: tuple[int, ...], steps: Iterable[Step], slots: list[Any] | None, /
) -> tuple[int, ...]: ...

# The shapes, strides, dtypes and devices as a key; None unless all are the usual tensors.
def layouts(values: tuple[Any, ...], /) -> bytes | None: ...
def devices(backend: int, /) -> list[_Device]: ...
def host_device() -> _Device: ...
def use_torch(*hooks: object) -> None: ...
