"""RMSNorm and SiLU through the C ABI alone, as another language would call it.

Usage: foreign_call.py LIBRARY, such as libnormfuse.so.0

It uses ctypes only to stand for a foreign function interface: Python has the package normfuse.
"""

import ctypes as c
import math
import sys

NF_F32 = 1
ROWS, WIDTH, EPS = 4, 256, 1e-5


# The library fills these in, so their sizes and alignment are all that a binding must know.
class Tensor(c.Structure):
    _fields_ = (("words", c.c_uint64 * 24),)


class Step(c.Structure):
    _fields_ = (("words", c.c_uint64 * 20),)


class Axes(c.Structure):
    _fields_ = (("code", c.c_uint64),)


def load(path: str) -> c.CDLL:
    library = c.CDLL(path)
    status, pointer, tensor = c.c_int, c.c_void_p, c.POINTER(Tensor)
    signatures: dict[str, list[type | None]] = {  # the result, then the arguments
        "nf_last_error": [c.c_char_p],
        "nf_context_create": [status, pointer, pointer],
        "nf_context_destroy": [None, pointer],
        "nf_default_stream": [pointer, pointer],
        "nf_tensor_import": [status, pointer, pointer, c.c_int, c.c_int, pointer, tensor],
        "nf_axis": [Axes, c.c_int],
        "nf_rms_norm": [Step, Axes, tensor, c.c_float],
        "nf_silu": [Step],
        "nf_run": [status, pointer, tensor, c.POINTER(Step), c.c_size_t, tensor],
        "nf_download": [status, pointer, tensor, pointer, c.c_size_t],
    }
    for name, (result, *arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def run(nf: c.CDLL, values: list[float]) -> list[float]:
    def check(status: int) -> None:
        if status != 0:
            sys.exit(nf.nf_last_error().decode())

    context = c.c_void_p()
    check(nf.nf_context_create(None, c.byref(context)))
    stream = nf.nf_default_stream(context)

    host, x = (c.c_float * len(values))(*values), Tensor()
    check(nf.nf_tensor_import(stream, host, NF_F32, 2, (c.c_int64 * 2)(ROWS, WIDTH), x))
    steps = (Step * 2)(nf.nf_rms_norm(nf.nf_axis(-1), None, EPS), nf.nf_silu())
    check(nf.nf_run(stream, x, steps, len(steps), x))
    check(nf.nf_download(stream, x, host, c.sizeof(host)))
    nf.nf_context_destroy(context)
    return list(host)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    x = [math.sin(i) for i in range(ROWS * WIDTH)]
    y = run(load(sys.argv[1]), x)
    for start in range(0, len(x), WIDTH):
        rms = math.sqrt(sum(value * value for value in x[start : start + WIDTH]) / WIDTH + EPS)
        for i in range(start, start + WIDTH):
            wanted = x[i] / rms / (1 + math.exp(-x[i] / rms))
            if not math.isclose(y[i], wanted, abs_tol=1e-4):
                sys.exit(f"value {i} is {y[i]}, not {wanted}")


if __name__ == "__main__":
    main()
