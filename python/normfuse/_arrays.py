"""Arrays other than PyTorch's: taking them in, and making outputs like them."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from normfuse._errors import UnsupportedError

# A NumPy array, a PyTorch tensor, or anything with __dlpack__ or the buffer protocol.
Array: TypeAlias = Any
# A dtype of NumPy or PyTorch, or its name.
DType: TypeAlias = Any

NDARRAY = np.ndarray

_DLPACK_CUDA = 2
_LEGACY_DEFAULT_STREAM = 1

FLOATING_DTYPES = ("float32", "float16", "bfloat16")
QUANTIZED_DTYPES = ("int8", "float8_e4m3fn", "float8_e5m2")
ALL_DTYPES = (*FLOATING_DTYPES, "int32", "int64", "bool", *QUANTIZED_DTYPES)  # in nf_dtype's order
_OF_ML_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


@dataclass(frozen=True)
class Kept:
    """Stands for a kept value, in place of an array."""

    number: int


def dtype_name(dtype: DType, among: Sequence[str] = ALL_DTYPES) -> str:
    name = str(dtype).rpartition(".")[2]
    if name not in ALL_DTYPES and isinstance(dtype, type | str):
        name = np.dtype(dtype).name
    if name not in among:
        raise UnsupportedError(
            f"dtype is {name}; it must be {', '.join(among[:-1])} or {among[-1]}"
        )
    return name


def dtype_code(dtype: DType, among: Sequence[str]) -> int:
    return ALL_DTYPES.index(dtype_name(dtype, among)) + 1


def _is_on_cuda(array: Array) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] == _DLPACK_CUDA


def export_dlpack(array: Array) -> object:
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"this {type(array).__name__} is no array: it has no buffer or __dlpack__")
    stream = {"stream": _LEGACY_DEFAULT_STREAM} if _is_on_cuda(array) else {}
    try:
        return array.__dlpack__(max_version=(1, 0), **stream)
    except TypeError:  # a producer from before DLPack 1
        return array.__dlpack__(**stream)


def check_buffer(array: Array) -> None:
    """Refuses an array that means more than its buffer holds."""
    if isinstance(array, np.ma.MaskedArray):
        raise UnsupportedError("an array has a mask, which no step follows; pass array.filled(...)")


def dense_strides(shape: Sequence[int], like: Sequence[int]) -> list[int]:
    """Strides without gaps for `shape`, with the axes ordered as in the strides `like`."""
    strides = [0] * len(shape)
    step = 1
    for axis in sorted(range(len(shape)), key=lambda axis: (abs(like[axis]), -axis)):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return strides


def _as_numpy(array: Array) -> np.ndarray:
    if not hasattr(array, "__dlpack__"):
        return np.asarray(array)
    try:
        return np.from_dlpack(array)
    except (BufferError, RuntimeError) as error:  # NumPy before 2.6 takes no bfloat16 by DLPack
        if hasattr(array, "__array__"):
            return np.asarray(array)
        raise UnsupportedError(f"NumPy can't make a result like x ({error}); pass out=") from error


def allocate(x: Array, shape: Any, dtype: DType, is_records: bool = False) -> Array:
    """A NumPy array for the result, with x's order of axes in memory."""
    if not isinstance(x, np.ndarray):
        if _is_on_cuda(x):
            raise UnsupportedError("a CUDA array that is not PyTorch's needs out=")
        x = _as_numpy(x)
    dtype = None if dtype is None else dtype_name(dtype)
    if dtype in _OF_ML_DTYPES and "ml_dtypes" not in sys.modules:
        raise UnsupportedError(f"NumPy has no {dtype} until ml_dtypes is imported")
    if is_records:
        return np.empty(shape, dtype or np.float32)
    return np.empty_like(x, dtype, "C" if 0 in x.strides else "K", False, shape)
