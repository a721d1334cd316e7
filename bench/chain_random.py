"""Seeded random rows for chains.py: functions of the kinds that models have, written as source.

A row is a few pointwise steps, perhaps a norm, a softmax, a reduction or a pooling, and more
pointwise steps. No result or gradient is zero by construction, as that of a bias before a
BatchNorm is, since only rounding would be left to check.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from chain_table import Input, N, Row

X_BYTES = (20e6, 150e6)
MOST_FULL_OPERANDS = 2

SHORT = (16, 24, 32, 48, 64, 80, 96, 112)
USUAL = (192, 256, 384, 512, 640, 768, 1024, 1152, 1280, 1536, 2048, 2560, 3072, 4096, 5120, 8192)
LONG = (11008, 14336, 16384, 28672, 32000, 65536, 128256, 151936, 262144)
ODD = (49, 77, 197, 257, 577, 1001, 1025, 4097, 30522, 32001, 50257, 51865)
TOKENS = (49, 77, 128, 197, 256, 257, 512, 577, 1024, 1500, 2048, 4096)
CHANNELS = (24, 32, 40, 64, 96, 128, 144, 192, 256, 320, 512, 640, 960, 1280, 2048)
SIDES = (7, 7, 8, 13, 14, 16, 17, 28, 32, 35, 56, 64, 112, 128, 256)
SAMPLES = (250, 499, 800, 1500, 3000, 4096, 7999, 16000)

ACTIVATIONS = (
    *("F.relu({})", "F.gelu({})", "F.silu({})") * 3,
    "F.gelu({}, approximate='tanh')",
    "torch.tanh({})",
    "torch.sigmoid({})",
    "F.softplus({})",
    "F.elu({})",
    "F.mish({})",
    "F.leaky_relu({}, 0.2)",
    "F.hardswish({})",
    "F.relu6({})",
    "F.relu({}).square()",
)
FORMULAS = (
    "h * torch.sigmoid(1.702 * h)",
    "torch.tanh(h / 5.0) * 5.0",
    "h * torch.tanh(F.softplus(h))",
    "0.5 * h * (1.0 + torch.erf(h * 0.7071))",
    "h / (1.0 + h.abs())",
    "h * torch.rsqrt(1.0 + h * h)",
    "torch.log1p(h.abs())",
    "torch.exp(-0.5 * h.square())",
    "h.clamp(-1.7, 1.7)",
    "torch.maximum(h, 0.1 * h)",
)
BY_HAND = (
    "h * torch.rsqrt(h.pow(2).mean({0}, keepdim=True) + 1e-6)",
    "(h - h.mean({0}, keepdim=True)) / torch.sqrt(h.var({0}, correction=0, keepdim=True) + 1e-5)",
    "F.normalize(h, dim={0})",
)


class Draft:
    """A function of `h` as it is written, line by line."""

    def __init__(self, rng: random.Random, kind: str, shape: list[int], x: Input) -> None:
        self.rng, self.kind, self.shape, self.x = rng, kind, shape, x
        self.dtype = x.dtype
        self.has_channels = kind in ("image", "signal")
        self.channel = 1 if self.has_channels else len(shape) - 1
        self.inputs = {"x": x}
        self.lines: list[str] = []
        self.kept: list[str] = []
        self.outputs: list[str] = []
        self.coming_axes: set[int] = set()  # of a norm or softmax further on

    def assign(self, expression: str) -> None:
        self.lines.append(f"h = {expression}")

    def add_input(self, letter: str, given: Input) -> str:
        name = f"{letter}{len(self.inputs)}"
        self.inputs[name] = given
        return name

    def operand(self, axes: Sequence[int], *, is_scale: bool = False) -> str:
        """A new input that varies along these axes."""
        shape = [size if axis in axes else 1 for axis, size in enumerate(self.shape)][min(axes) :]
        is_full = len(axes) == len(self.shape)
        given = Input(
            tuple(shape),
            "near one" if is_scale else "normal",
            self.rng.choice((self.dtype, self.x.dtype)),
            channels_last=is_full and self.x.channels_last,
            has_gradient=not self.coming_axes or bool(self.coming_axes & set(axes)),
        )
        return self.add_input("r" if is_full else "w" if is_scale else "b", given)

    def some_axes(self) -> Sequence[int]:
        """By channel, by sample and channel, by row, or by element."""
        every = range(len(self.shape))
        choices: list[Sequence[int]] = [[self.channel]] * 3
        choices += [[0, self.channel]] * 2 * (len(every) > 2)
        choices += [[axis for axis in every if axis != self.channel]]
        full = sum(name.startswith("r") for name in self.inputs)
        return self.rng.choice(choices + [every] * 3 * (full < MOST_FULL_OPERANDS))

    def affine(self, *, has_bias: bool = True, dtype: torch.dtype | None = None) -> str:
        bias = Input((self.shape[self.channel],), dtype=dtype or self.dtype)
        weight = self.add_input("w", replace(bias, values="near one"))
        return f"{weight}, {self.add_input('b', bias)}" if has_bias else weight

    def keep(self) -> str:
        self.kept.append(f"k{len(self.lines)}")
        self.lines.append(f"{self.kept[-1]} = h")
        return self.kept[-1]

    def activate(self) -> None:
        self.assign(self.rng.choice([each.format("h") for each in ACTIVATIONS] + [*FORMULAS]))

    def combine(self) -> None:
        axes, choice = self.some_axes(), self.rng.randrange(7)
        if choice < 3:
            start = self.rng.choice(("h +", "h +", "h -", "h * 0.5 +"))
            self.assign(f"{start} {self.operand(axes)}")
        elif choice < 5:
            self.assign(f"h {self.rng.choice('***/')} {self.operand(axes, is_scale=True)}")
        elif choice == 5 and len(axes) < len(self.shape):
            self.assign(f"h * (1 + {self.operand(axes)}) + {self.operand(axes)}")
        else:
            gate = self.rng.choice(("F.silu", "torch.sigmoid", "F.gelu"))
            self.assign(f"h * {gate}({self.operand(axes)})")

    def pointwise(self, count: int) -> None:
        """Activations take turns with operands, so that none flattens another's result."""
        activates = self.rng.random() < 0.4
        for _ in range(count):
            if self.kept and self.rng.random() < 0.3:
                self.assign(
                    self.rng.choice(("h + {}", "h * torch.sigmoid({})")).format(self.kept.pop())
                )
            if self.rng.random() < 0.2:
                self.keep()
            self.activate() if activates else self.combine()
            activates = not activates

    def before(self, *axes: int) -> None:
        """The steps before a norm or softmax over these axes, and perhaps their result."""
        self.coming_axes = set(axes)
        count = self.rng.choice((0, 0, 1, 1, 2, 3))
        self.pointwise(count)
        self.coming_axes = set()
        if count and self.rng.random() < 0.35:
            self.outputs.append(self.keep())

    def after(self) -> None:
        self.pointwise(self.rng.choice((0, 1, 1, 2, 2, 3)))


def _pointwise(d: Draft) -> None:
    if d.shape[d.channel] % 2 == 0 and d.rng.random() < 0.2:
        d.lines.append(f"h, gate = h.chunk(2, dim={d.channel})")
        d.shape[d.channel] //= 2
        d.assign(f"h * {d.rng.choice(ACTIVATIONS).format('gate')}")
    d.pointwise(d.rng.randint(1, 3))
    if d.rng.random() < 0.2:
        d.outputs.append(d.keep())
    d.pointwise(d.rng.randint(1, 2))


def _norm_of_features(d: Draft) -> None:
    choice, width = d.rng.randrange(5), d.shape[d.channel]
    if choice < 2 and not d.has_channels:
        affine = d.affine() if d.rng.random() < 0.8 else "None, None"
        d.assign(f"F.layer_norm(h, ({width},), {affine})")
    elif choice == 2 and not d.has_channels:
        d.assign(f"F.rms_norm(h, ({width},), {d.affine(has_bias=False)}, 1e-6)")
    else:
        formula = d.rng.choice((BY_HAND[0], *BY_HAND))
        d.assign(formula.format(d.channel) + f" * {math.sqrt(width):.2f}" * ("F." in formula))
        d.assign(f"h * {d.operand([d.channel], is_scale=True)}")


def _feature_norm(d: Draft) -> None:
    d.before(d.channel)
    _norm_of_features(d)
    if d.kind == "heads" and d.rng.random() < 0.5:
        table = Input((N, 1, d.shape[-1]), dtype=d.dtype, has_gradient=False)
        half = d.shape[-1] // 2
        turned = f"torch.cat((-h[..., {half}:], h[..., :{half}]), -1)"
        d.assign(f"h * {d.add_input('cos', table)} + {turned} * {d.add_input('sin', table)}")
    elif d.rng.random() < 0.15:
        d.assign(f"h + {d.operand(range(len(d.shape)))}")
        d.outputs.append(d.keep())
        _norm_of_features(d)
    else:
        d.after()


def _channel_norm(d: Draft) -> None:
    plane, channels, choice = range(2, len(d.shape)), d.shape[1], d.rng.randrange(6)
    if choice < 2:
        groups = d.rng.choice([n for n in (1, 8, 32, 32) if channels % n == 0 and n < channels])
        d.before(1, *plane)
        d.assign(f"F.group_norm(h, {groups}, {d.affine()})")
    elif choice == 2:
        d.before(*plane)
        d.assign(f"F.instance_norm(h, None, None, {d.affine()})")
    else:
        is_training = choice < 5
        d.before(*((0, *plane) if is_training else ()))
        mean = Input((channels,), dtype=d.rng.choice((d.dtype, torch.float32)), has_gradient=False)
        running = f"{d.add_input('m', mean)}, {d.add_input('v', replace(mean, values='near one'))}"
        d.assign(f"F.batch_norm(h, {running}, {d.affine(dtype=mean.dtype)}, {is_training})")
    if d.rng.random() < 0.2:
        d.assign(d.rng.choice(ACTIVATIONS).format("h"))
        _shrink_planes(d)
    else:
        d.after()


def _softmax(d: Draft) -> None:
    axis = d.rng.choice((d.channel, d.channel, d.channel, d.rng.randrange(1, len(d.shape))))
    if d.kind == "scores":
        axis, keys = 3, d.shape[3]
        d.assign(d.rng.choice(("h * 0.125", "torch.tanh(h / 30.0) * 30.0")))
        if d.rng.random() < 0.4:
            d.assign(f"h + {d.operand([1, 2, 3])}")
        if d.rng.random() < 0.6:
            padding = d.add_input("padding", Input((N, 1, 1, keys), "padding"))
            d.assign(f"h.masked_fill({padding}, float('-inf'))")
        d.assign("F.softmax(h, -1)")
        return
    d.before(axis)
    if d.kind == "rows" and d.rng.random() < 0.3:
        labels = d.add_input("labels", Input((N,), "labels", classes=d.shape[1]))
        d.assign(f"F.cross_entropy(h.float(), {labels})")
        return
    d.assign(f"F.{d.rng.choice(('softmax', 'softmax', 'log_softmax'))}(h, {axis})")
    if d.rng.random() < 0.3:
        d.assign(f"h * {d.operand(d.some_axes(), is_scale=True)}")


def _shrink_planes(d: Draft) -> None:
    rank = len(d.shape) - 2
    pools = ("F.max_pool{0}d(h, 2)", "F.max_pool{0}d(h, 3, 2, 1)", "F.avg_pool{0}d(h, 2)")
    whole = ("F.adaptive_avg_pool{0}d(h, 1)", f"h.mean({tuple(range(2, len(d.shape)))})")
    d.assign(d.rng.choice((*pools, *whole)).format(rank))


def _pooling(d: Draft) -> None:
    d.pointwise(d.rng.randint(1, 3))
    _shrink_planes(d)


def _reduction(d: Draft) -> None:
    axis = d.rng.randrange(len(d.shape))
    names = ["sum", "sum", "mean", "mean", "amax", "amin", "logsumexp"]
    name = d.rng.choice(names + ["var", "std", "norm"] * (axis > 0))
    # Flat activations would leave some spreads at zero, where a root has no gradient.
    if name in ("std", "norm"):
        d.assign(f"h * {d.operand([axis], is_scale=True)}")
    else:
        d.coming_axes = {axis} if name == "var" else set()
        d.pointwise(d.rng.randint(1, 3))
    d.assign(f"h.{name}(dim={axis}{', keepdim=True' * (d.rng.random() < 0.5)})")


def _shape(rng: random.Random, kind: str) -> list[int]:
    side, tokens = rng.choice(SIDES), rng.choice(TOKENS)
    return {
        "rows": [N, rng.choice(rng.choice((SHORT, USUAL, USUAL, LONG, ODD)))],
        "tokens": [N, tokens, rng.choice(rng.choice((SHORT, USUAL, USUAL, USUAL)))],
        "heads": [N, rng.choice((8, 12, 16, 24, 32)), rng.choice((64, 80, 96, 128, 256))],
        "scores": [N, rng.choice((3, 8, 12, 16)), tokens, rng.choice((tokens, tokens, 77))],
        "image": [N, rng.choice(CHANNELS), side, side],
        "signal": [N, rng.choice(CHANNELS), rng.choice(SAMPLES)],
    }[kind]


_OF_FEATURES = (*[_feature_norm] * 4, _pointwise, _pointwise, _reduction)
_OF_CHANNELS = (*[_channel_norm] * 6, _feature_norm, _pointwise, _reduction, _softmax, _pooling)
BODIES: dict[str, tuple[Callable[[Draft], None], ...]] = {
    "rows": (*_OF_FEATURES, _softmax, _softmax),
    "tokens": (*_OF_FEATURES, _reduction),
    "heads": (_feature_norm, _feature_norm, _reduction),
    "scores": (_softmax,),
    "image": _OF_CHANNELS,
    "signal": _OF_CHANNELS,
}
KINDS = (*["rows"] * 5, *["tokens"] * 4, "heads", "scores", *["image"] * 5, "signal")


def _shape_and_batch(rng: random.Random, kind: str, itemsize: int) -> tuple[list[int], int]:
    while True:
        shape = _shape(rng, kind)
        sample = itemsize * math.prod(shape[1:])
        batch = int(math.exp(rng.uniform(*map(math.log, X_BYTES))) / sample)
        batch -= batch % 8 if batch > 8 and rng.random() < 0.8 else 0
        if batch >= 2 and batch * sample >= X_BYTES[0]:
            return shape, batch


def name_of(seed: int, index: int) -> str:
    return f"random-{seed}-{index}"


def draw(name: str) -> Row:
    """The name is the seed, so a row can be run again by itself."""
    rng = random.Random(name)
    kind = rng.choice(KINDS)
    precision = rng.choice(("bf16", "bf16", "bf16", "mixed", "mixed", "f32"))
    dtype = torch.float32 if precision == "f32" else torch.bfloat16
    shape, batch = _shape_and_batch(rng, kind, dtype.itemsize)
    x = Input(tuple(shape), dtype=dtype, channels_last=kind == "image" and rng.random() < 0.55)
    d, body = Draft(rng, kind, shape, x), rng.choice(BODIES[kind])
    d.assign("x.float()" if precision == "mixed" else "x")
    d.dtype = torch.float32 if precision == "mixed" else dtype
    body(d)
    result = "h.to(x.dtype)" if precision == "mixed" else "h"
    unused = {f"{kept} = h" for kept in d.kept if kept not in d.outputs}
    lines = [line for line in d.lines if line not in unused]
    lines.append(f"return {', '.join([result, *d.outputs])}")
    function = body.__name__.lstrip("_")
    source = "\n    ".join([f"def {function}({', '.join(d.inputs)}):", *lines])
    scope: dict[str, Any] = {"torch": torch, "F": F}
    exec(compile(source, name, "exec"), scope)
    return Row(
        name, f"{kind}, {precision}", scope[function], batch, [*d.inputs.values()], source=source
    )
