"""The C extension.

`run` and `explain` take x, the steps, the output or None, a function (x, shape, dtype, is_records)
that makes a missing output, the dtype to hand to it, and slots: where that is a list, any array may
be given as a tuple whose first item is its index there. So it may in `backward`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeAlias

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

class Prepared:
    """A call on PyTorch's tensors whose steps are read once. The caller checks PyTorch's modes.

    It is a backward call if it has gradients, and then y is dy. `slots` is what they hold before
    each call. `inputs` pairs a slot with an index into the arguments of `run`, which may count from
    the end. A layout is (slot, shape, strides, dtype, the CUDA device or -1): the tensors of
    `fresh` are allocated at each call, and those of `unread` never.
    """

    def __new__(
        cls,
        label: str,
        x: Any,
        steps: Iterable[Step],
        y: Any,
        gradients: list[tuple[int, Any, Any]] | None,
        slots: Sequence[Any],
        inputs: list[tuple[int, int]],
        fresh: list[tuple[Any, ...]],
        unread: list[tuple[Any, ...]],
        results: tuple[int, ...],
        /,
    ) -> Self: ...
    def run(self, *inputs: Any) -> tuple[Any, ...]:
        """Gives what the slots of `results` hold after the call."""

    def run_unseen(self, *inputs: Any) -> tuple[Any, ...]:
        """The same without a range for the profiler."""

# A key for all that a plan depends on, but for autocast and TF32: layouts, numbers, the gradient
# mode and each tensor's part in it. None for a rare value, or if a tracer must see the call.
def kind_of(values: tuple[Any, ...], /) -> bytes | None: ...

# Whether all tests of a program of _guard_code.py pass for `root`.
def check_guards(program: bytes, constants: tuple[Any, ...], root: Any, /) -> bool: ...

# Whether the module's forward is that function, as a method of that type, bound to the module.
def has_forward(kind: type, function: Any, module: Any, /) -> bool: ...
def devices(backend: int, /) -> list[_Device]: ...
def host_device() -> _Device: ...
def use_torch(hooks: object, /) -> None: ...
