"""The steps of a chain. Each means what it means in PyTorch; docs/operators.md has the formulas."""

import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from operator import index
from typing import Any, Literal, TypeAlias

from normfuse._arrays import FLOATING_DTYPES, Array, DType, Kept, dtype_code
from normfuse._errors import InvalidArgumentError, UnsupportedError

__all__ = [
    "Step",
    "abs",
    "add",
    "amax",
    "amin",
    "batch_norm",
    "clamp",
    "compute_stats",
    "conv_transpose2d",
    "cos",
    "div",
    "elu",
    "erf",
    "exp",
    "gate",
    "geglu",
    "gelu",
    "glu",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "instance_norm",
    "keep",
    "kept",
    "layer_norm",
    "leaky_relu",
    "linear",
    "load",
    "log",
    "log1p",
    "log_softmax",
    "logsumexp",
    "maximum",
    "mean",
    "merge_stats",
    "minimum",
    "mish",
    "modulate",
    "mul",
    "mul_offset",
    "neg",
    "normalize",
    "pow",
    "prelu",
    "reciprocal",
    "reglu",
    "relu",
    "rms_norm",
    "round_to",
    "rsqrt",
    "safe_softmax",
    "save_stats",
    "selu",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "softsign",
    "sqrt",
    "square",
    "std",
    "store",
    "sub",
    "sum",
    "swiglu",
    "tanh",
    "use_stats",
    "var",
    "vector_norm",
]

# One axis, several, or None for all.
Dim: TypeAlias = int | Sequence[int] | None
Pair: TypeAlias = int | Sequence[int]


class Step:
    """One step, made by a function of this package. It refers to its arrays and can be reused."""

    __slots__ = ("_spec",)

    def __init__(
        self,
        name: str,
        operands: tuple[Array, ...] = (),
        numbers: tuple[float, ...] = (),
        dim: Dim = None,
        inner: "Step | None" = None,
    ) -> None:
        if dim is not None:
            dim = (dim,) if type(dim) is int else _axes(dim)
        if inner is not None and type(inner) is not Step:
            raise TypeError(f"{name} is given {inner!r}, not a normfuse.Step")
        self._spec: tuple[Any, ...] = (name, operands, numbers, dim, inner and inner._spec)

    def __repr__(self) -> str:
        name, *_, inner = self._spec
        return f"<normfuse.Step {name}{f' of {inner[0]}' if inner else ''}>"


def _innermost(step: Step) -> tuple[Any, ...]:
    """Past the steps that only give it records or a precision."""
    spec = step._spec
    while spec[0] in ("save_stats", "use_stats", "allow_tf32"):
        spec = spec[4]
    return spec


def name_of(step: Step) -> str:
    return str(_innermost(step)[0])


def without_saving(step: Step) -> Step:
    if step._spec[0] != "save_stats":
        return step
    inner = Step.__new__(Step)
    inner._spec = step._spec[4]
    return inner


def axes_of(step: Step) -> tuple[int, ...] | None:
    axes: tuple[int, ...] | None = _innermost(step)[3]
    return axes


def operands_of(step: Step) -> Iterator[tuple[str, Array]]:
    """Each array or kept value of the step and of those that it wraps, with its step's name."""
    spec = step._spec
    while spec is not None:
        yield from ((spec[0], operand) for operand in spec[1] if operand is not None)
        spec = spec[4]


def arrays_of(step: Step) -> Iterator[tuple[str, Array]]:
    return (pair for pair in operands_of(step) if type(pair[1]) is not Kept)


def with_arrays(step: Step, replace: Callable[[str, int, Array], Array]) -> Step:
    """A copy that has replace(the step's name, the array's position, array) for each array."""

    def copy(name: str, arrays: tuple[Array, ...], numbers: Any, dim: Dim, inner: Any) -> Step:
        new = (
            array if array is None or type(array) is Kept else replace(name, i, array)
            for i, array in enumerate(arrays)
        )
        return Step(name, tuple(new), numbers, dim, inner and copy(*inner))

    return copy(*step._spec)


def _integers(value: Pair) -> tuple[int, ...]:
    return tuple(map(index, value)) if isinstance(value, Sequence) else (index(value),)


def _axes(dim: Pair) -> tuple[int, ...]:
    """No axes would mean all of them to PyTorch, and none to NumPy."""
    axes = _integers(dim)
    if not axes or isinstance(dim, bool):
        raise InvalidArgumentError(f"dim is {dim!r}; it must be an axis, several, or None for all")
    return axes


def is_number(operand: Array | float) -> bool:
    return isinstance(operand, Real) and not hasattr(operand, "__dlpack__")


def _arithmetic(name: str, other: Array | float) -> Step:
    if other is None:
        raise TypeError(f"{name} needs an array or a number, not None")
    return Step(name, (), (float(other),)) if is_number(other) else Step(name, (other,))


def per_axis(name: str, value: Pair, least: int, axes: int = 2) -> tuple[int, ...]:
    """An option for each axis, from as many integers or from one for all."""
    values = _integers(value)
    if len(values) not in (1, axes) or min(values) < least:
        count = "an integer" if axes == 1 else f"1 or {axes} integers"
        raise InvalidArgumentError(f"{name} is {value}; it must be {count} from {least} up")
    return values * (axes // len(values))


def _product(step: Step, allow_tf32: bool) -> Step:
    return Step("allow_tf32", inner=step) if allow_tf32 else step


def layer_norm(
    weight: Array = None, bias: Array = None, eps: float = 1e-5, *, dim: Dim = -1
) -> Step:
    """LayerNorm over `dim`. Weight and bias have the sizes of those axes."""
    return Step("layer_norm", (weight, bias), (eps,), dim)


def rms_norm(weight: Array = None, eps: float | None = None, *, dim: Dim = -1) -> Step:
    """RMSNorm over `dim`. The default eps is float32's, as in PyTorch."""
    return Step("rms_norm", (weight,), (2.0**-23 if eps is None else eps,), dim)


def group_norm(
    num_groups: int, weight: Array = None, bias: Array = None, eps: float = 1e-5
) -> Step:
    """GroupNorm of (N, C, ...). Weight and bias are (C)."""
    return Step("group_norm", (weight, bias), (index(num_groups), eps))


def instance_norm(weight: Array = None, bias: Array = None, eps: float = 1e-5) -> Step:
    """InstanceNorm of (N, C, L, ...). Weight and bias are (C)."""
    return Step("instance_norm", (weight, bias), (eps,))


def batch_norm(
    running_mean: Array,
    running_var: Array,
    weight: Array = None,
    bias: Array = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Step:
    """BatchNorm of (N, C, ...). Training moves the running statistics, unless they are None."""
    if training not in (False, True):
        raise TypeError(f"batch_norm: training is {training!r}; it must be a bool")
    operands = (running_mean, running_var, weight, bias)
    if training:
        return Step("batch_norm_training", operands, (momentum, eps))
    return Step("batch_norm", operands, (eps,))


def normalize(p: float = 2.0, dim: Dim = 1, eps: float = 1e-12) -> Step:
    """Divides by the L1 or L2 norm over `dim`, or by eps if that is larger."""
    if p not in (1, 2):
        raise UnsupportedError(f"normalize: p is {p}; it must be 1 or 2")
    return Step("l1_normalize" if p == 1 else "l2_normalize", (), (eps,), dim)


def softmax(dim: Dim = -1) -> Step:
    """exp(v) / sum(exp(v)) over `dim`."""
    return Step("softmax", (), (), dim)


def safe_softmax(dim: Dim = -1) -> Step:
    """A softmax that gives zeros, in place of NaN, for a group that is all -inf."""
    return Step("safe_softmax", (), (), dim)


def log_softmax(dim: Dim = -1) -> Step:
    """v - log(sum(exp(v))) over `dim`."""
    return Step("log_softmax", (), (), dim)


def save_stats(norm: Step, records: Array) -> Step:
    """The norm, softmax, reduction, loss or max pooling, which also writes its records."""
    return Step("save_stats", (records,), inner=norm)


def use_stats(norm: Step, records: Array) -> Step:
    """The norm, by these records instead of the value's own statistics."""
    return Step("use_stats", (records,), inner=norm)


def compute_stats(norm: Step) -> Step:
    """The norm's records alone, as the last step. They are contiguous float32."""
    return Step("compute_stats", inner=norm)


def merge_stats() -> Step:
    """Merges records along the first axis, as the only step."""
    return Step("merge_stats")


def sum(dim: Dim = None, keepdim: bool = False) -> Step:
    """The sum over `dim`."""
    return Step("sum", (), (keepdim,), dim)


def mean(dim: Dim = None, keepdim: bool = False) -> Step:
    """The mean over `dim`."""
    return Step("mean", (), (keepdim,), dim)


def amax(dim: Dim = None, keepdim: bool = False) -> Step:
    """The maximum over `dim`."""
    return Step("amax", (), (keepdim,), dim)


def amin(dim: Dim = None, keepdim: bool = False) -> Step:
    """The minimum over `dim`."""
    return Step("amin", (), (keepdim,), dim)


def logsumexp(dim: Dim = None, keepdim: bool = False) -> Step:
    """log(sum(exp(v))) over `dim`."""
    return Step("logsumexp", (), (keepdim,), dim)


def var(dim: Dim = None, keepdim: bool = False, *, correction: float = 1) -> Step:
    """sum((v - mean)^2) / max(count - correction, 0) over `dim`."""
    return Step("var", (), (correction, keepdim), dim)


def std(dim: Dim = None, keepdim: bool = False, *, correction: float = 1) -> Step:
    """The square root of `var`."""
    return Step("std", (), (correction, keepdim), dim)


def vector_norm(ord: float = 2, dim: Dim = None, keepdim: bool = False) -> Step:
    """sum(abs(v)^ord)^(1 / ord) over `dim`, for any order but 0."""
    return Step("vector_norm", (), (ord, keepdim), dim)


def add(other: Array | float) -> Step:
    """v + other, with broadcasting."""
    return _arithmetic("add", other)


def sub(other: Array | float) -> Step:
    """v - other, with broadcasting."""
    return _arithmetic("sub", other)


def mul(other: Array | float) -> Step:
    """v * other, with broadcasting."""
    return _arithmetic("mul", other)


def div(other: Array | float) -> Step:
    """v / other, with broadcasting."""
    return _arithmetic("div", other)


def minimum(other: Array | float) -> Step:
    """The smaller of v and other, with broadcasting."""
    return _arithmetic("minimum", other)


def maximum(other: Array | float) -> Step:
    """The larger of v and other, with broadcasting."""
    return _arithmetic("maximum", other)


def mul_offset(offset: float, weight: Array) -> Step:
    """v * (offset + weight), as in Gemma's RMSNorm."""
    return Step("mul_offset", (weight,), (offset,))


def modulate(scale: Array = None, shift: Array = None) -> Step:
    """v * (1 + scale) + shift, as in adaLN."""
    return Step("modulate", (scale, shift))


def round_to(dtype: DType) -> Step:
    """Rounds the value to the nearest number of `dtype`."""
    return Step("round_to", (), (dtype_code(dtype, FLOATING_DTYPES),))


def store(target: Array) -> Step:
    """Writes the value to `target`, and passes on what was stored."""
    return Step("store", (target,))


def keep(number: int = 0) -> Step:
    """Remembers the value, in f32, under a number from 0 to 15."""
    return Step("keep", (), (index(number),))


def kept(number: int = 0) -> Kept:
    """The value last kept under `number`, for a later step's operand, weight or bias."""
    return Kept(index(number))


def load(source: Array | Kept) -> Step:
    """Drops the value, and goes on from an array of any shape or a kept value."""
    return Step("load", (source,))


def neg() -> Step:
    """-v."""
    return Step("neg")


def exp() -> Step:
    """exp(v)."""
    return Step("exp")


def abs() -> Step:
    """The magnitude of v."""
    return Step("abs")


def square() -> Step:
    """v * v."""
    return Step("square")


def sqrt() -> Step:
    """The square root of v."""
    return Step("sqrt")


def rsqrt() -> Step:
    """1 / sqrt(v)."""
    return Step("rsqrt")


def reciprocal() -> Step:
    """1 / v."""
    return Step("reciprocal")


def log() -> Step:
    """The natural logarithm of v."""
    return Step("log")


def log1p() -> Step:
    """log(1 + v), accurate near 0."""
    return Step("log1p")


def erf() -> Step:
    """The error function of v."""
    return Step("erf")


def sin() -> Step:
    """The sine of v, in radians."""
    return Step("sin")


def cos() -> Step:
    """The cosine of v, in radians."""
    return Step("cos")


def pow(exponent: float) -> Step:
    """v to the power of a finite number."""
    return Step("pow", (), (exponent,))


def relu() -> Step:
    """max(v, 0)."""
    return Step("relu")


def selu() -> Step:
    """The scaled ELU."""
    return Step("selu")


def sigmoid() -> Step:
    """1 / (1 + exp(-v))."""
    return Step("sigmoid")


def tanh() -> Step:
    """tanh(v)."""
    return Step("tanh")


def silu() -> Step:
    """v * sigmoid(v)."""
    return Step("silu")


def mish() -> Step:
    """v * tanh(softplus(v))."""
    return Step("mish")


def softsign() -> Step:
    """v / (1 + abs(v))."""
    return Step("softsign")


def hardsigmoid() -> Step:
    """clamp(v + 3, 0, 6) / 6."""
    return Step("hardsigmoid")


def hardswish() -> Step:
    """v * hardsigmoid(v)."""
    return Step("hardswish")


def leaky_relu(negative_slope: float = 0.01) -> Step:
    """v where it is positive, else negative_slope * v."""
    return Step("leaky_relu", (), (negative_slope,))


def prelu(weight: Array) -> Step:
    """A leaky ReLU whose slope is (1), or (C) along axis 1."""
    return Step("prelu", (weight,))


def clamp(min: float | None = None, max: float | None = None) -> Step:
    """min(max(v, min), max)."""
    if min is None and max is None:
        raise InvalidArgumentError("clamp needs a min or a max")
    return Step("clamp", (), (-math.inf if min is None else min, math.inf if max is None else max))


def hardtanh(min_val: float = -1.0, max_val: float = 1.0) -> Step:
    """A clamp with no gradient at the limits themselves. ReLU6 is hardtanh(0, 6)."""
    if min_val > max_val:
        raise InvalidArgumentError(f"min_val is {min_val}; it must not exceed max_val, {max_val}")
    return Step("hardtanh", (), (min_val, max_val))


def elu(alpha: float = 1.0) -> Step:
    """v where it is positive, else alpha * (exp(v) - 1)."""
    return Step("elu", (), (alpha,))


def gelu(approximate: str = "none") -> Step:
    """GELU by erf, or by "tanh"."""
    if approximate not in ("none", "tanh"):
        raise InvalidArgumentError(f"approximate is {approximate!r}; it must be 'none' or 'tanh'")
    return Step("gelu" if approximate == "none" else "gelu_tanh")


def softplus(beta: float = 1.0, threshold: float = 20.0) -> Step:
    """log(1 + exp(beta * v)) / beta, or v where beta * v exceeds the threshold."""
    return Step("softplus", (), (beta, threshold))


def gate(activation: Step, dim: int = -1, activated: Literal["first", "second"] = "first") -> Step:
    """Cuts the value in two along `dim`: the activation of one half times the other."""
    if activated not in ("first", "second"):
        raise InvalidArgumentError(f"activated is {activated!r}; it must be 'first' or 'second'")
    return Step("gate", (), (index(dim), 1 if activated == "first" else 2), inner=activation)


def glu(dim: int = -1) -> Step:
    """a * sigmoid(b), of the halves a and b along `dim`."""
    return gate(sigmoid(), dim, "second")


def swiglu(dim: int = -1) -> Step:
    """silu(a) * b, of the halves a and b along `dim`."""
    return gate(silu(), dim)


def geglu(dim: int = -1) -> Step:
    """gelu(a) * b, of the halves a and b along `dim`."""
    return gate(gelu(), dim)


def reglu(dim: int = -1) -> Step:
    """relu(a) * b, of the halves a and b along `dim`."""
    return gate(relu(), dim)


def linear(weight: Array, bias: Array = None, *, allow_tf32: bool = False) -> Step:
    """v @ weight.T + bias."""
    return _product(Step("linear", (weight, bias)), allow_tf32)


def conv_transpose2d(
    weight: Array,
    bias: Array = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
    *,
    allow_tf32: bool = False,
) -> Step:
    """The transposed convolution of (N, C, H, W)."""
    numbers = (
        *per_axis("stride", stride, 1),
        *per_axis("padding", padding, 0),
        *per_axis("output_padding", output_padding, 0),
        *per_axis("dilation", dilation, 1),
        per_axis("groups", index(groups), 1)[0],
    )
    return _product(Step("conv_transpose2d", (weight, bias), numbers), allow_tf32)
