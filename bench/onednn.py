"""The part of oneDNN 3's C interface that its peer needs. The numbers are from dnnl_types.h."""

import contextlib
import ctypes
import functools
import os
import sys
from pathlib import Path

OLDEST = (3, 9)  # the first with RMSNorm

CPU, IN_ORDER, UNIMPLEMENTED = 1, 1, 3
F16, BF16, F32 = 1, 2, 3
TRAINING, INFERENCE = 0x40, 0x60
GLOBAL_STATS, USE_SCALE, USE_SHIFT, RMS_NORM = 0x1, 0x2, 0x4, 0x20
RELU, LINEAR, SWISH, GELU_ERF = 0x20, 0x26, 0x2C, 0x31
ADD, MUL, SOFTMAX = 0x1FFF0, 0x1FFF1, 0x30000
SRC, SRC_1, DST, WEIGHTS, BIAS = 0x1, 0x2, 0x11, 0x21, 0x29
MEAN, VARIANCE, SCALE, SHIFT = 0x31, 0x32, 0x33, 0x34
POST_OP = 0x8000  # times a post-op's place, from 1

Handle = ctypes.c_void_p
Dims = ctypes.c_int64 * 12


class Argument(ctypes.Structure):
    _fields_ = (("role", ctypes.c_int), ("memory", Handle))


@functools.cache
def library() -> ctypes.CDLL:
    """ONEDNN_LIBRARY, else the one in Python's environment, else the system's."""
    beside = Path(sys.prefix, "lib/libdnnl.so.3")
    path = os.environ.get("ONEDNN_LIBRARY") or (str(beside) if beside.exists() else beside.name)
    loaded = ctypes.CDLL(path)
    loaded.dnnl_version.restype = ctypes.POINTER(ctypes.c_int * 3)
    if tuple(loaded.dnnl_version().contents) < OLDEST:
        raise OSError(f"{path} is older than {OLDEST[0]}.{OLDEST[1]}")
    return loaded


def load_early() -> None:
    """It may bring a newer C++ runtime, which can't load once PyTorch has taken the system's."""
    with contextlib.suppress(OSError):
        library()


def call(name: str, *arguments: object) -> None:
    status = getattr(library(), f"dnnl_{name}")(*arguments)
    if status == UNIMPLEMENTED:
        raise NotImplementedError(name)
    if status != 0:
        raise RuntimeError(f"dnnl_{name} gave status {status}")


def create(name: str, *arguments: object) -> Handle:
    """Handles are small and hold no tensors, so they are left for the end of the process."""
    handle = Handle()
    call(name, ctypes.byref(handle), *arguments)
    return handle


@functools.cache
def engine() -> Handle:
    return create("engine_create", CPU, ctypes.c_size_t(0))


@functools.cache
def stream() -> Handle:
    return create("stream_create", engine(), IN_ORDER)
