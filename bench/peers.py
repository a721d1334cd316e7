"""A workload as PyTorch tensors, which every peer runs; PyTorch itself, eager and compiled; and how
a peer is checked, and timed the way `normfuse bench` times its own.

A peer is a module or function that gives a `Call` for each way it has to run a `Model`.
"""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from backward_peers import Forward, backward_of
from command import Step, View, Workload

Call = Callable[[], list[torch.Tensor]]  # gives y and what was stored, or the gradients

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

DY = 1  # its number among the inputs of a backward workload

# As in cli/measure.c.
FLUSH_BYTES = 256 << 20
BATCH_SECONDS = 1e-3

# Flushes are queued ahead of the timings, so that the GPU never waits for Python: at least this
# many, and enough to last twice as long as the host needs for all the calls.
HEAD_START = 30

# On the CPU a slow peer gets fewer timings in a round, so that they take about this long.
ROUND_SECONDS = 1.0

# Of a value's size plus the output's root mean square. Peers make no promises and round between
# steps, so these only show that they compute the same function.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}


class UnsupportedError(Exception):
    """The peer lacks the operator or the dtype, so it does not compete on this row."""


def _norm_over(step: Step, v: torch.Tensor, operands: list[torch.Tensor]) -> torch.Tensor:
    norm: Callable[..., torch.Tensor] = getattr(F, step["operation"])
    axes = step["axes"]
    last = list(range(v.dim() - len(axes), v.dim()))
    if axes == last:
        return norm(v, operands[0].shape, *operands, eps=step["eps"])
    moved = norm(v.movedim(axes, last), operands[0].shape, *operands, eps=step["eps"])
    return moved.movedim(last, axes)


def _batch_norm(step: Step, v: torch.Tensor, operands: list[torch.Tensor]) -> torch.Tensor:
    weight, bias, mean, variance = operands
    training = step["operation"] == "batch_norm_training"
    return F.batch_norm(v, mean, variance, weight, bias, training, step["momentum"], step["eps"])


OPERATIONS: dict[str, Callable[[Step, torch.Tensor, list[torch.Tensor]], torch.Tensor]] = {
    "layer_norm": _norm_over,
    "rms_norm": _norm_over,
    "batch_norm": _batch_norm,
    "batch_norm_training": _batch_norm,
    "group_norm": lambda step, v, t: F.group_norm(v, step["groups"], t[0], t[1], step["eps"]),
    "softmax": lambda step, v, t: F.softmax(v, step["axes"][0]),
    "linear": lambda step, v, t: F.linear(v, t[0], t[1]),
    "conv_transpose2d": lambda step, v, t: F.conv_transpose2d(v, t[0], t[1]),
    "mean": lambda step, v, t: v.mean(step["axes"], step["keep_axes"]),
    "sum": lambda step, v, t: v.sum(step["axes"], step["keep_axes"]),
    "logsumexp": lambda step, v, t: v.logsumexp(step["axes"], step["keep_axes"]),
    "add": lambda step, v, t: v + t[0],
    "sub": lambda step, v, t: v - step["scalar"],
    "mul": lambda step, v, t: v * (t[0] if t else step["scalar"]),
    "modulate": lambda step, v, t: torch.addcmul(t[1], v, 1 + t[0]),
    "relu": lambda step, v, t: F.relu(v),
    "silu": lambda step, v, t: F.silu(v),
    "gelu": lambda step, v, t: F.gelu(v),
}


@dataclass
class Model:
    """A chain and its tensors. A `store` becomes one more output. With `dy` it runs backward."""

    x: torch.Tensor
    steps: list[Step]
    operands: list[list[torch.Tensor]]
    dy: torch.Tensor | None = None
    tf32: bool = False

    def forward(self, v: torch.Tensor) -> list[torch.Tensor]:
        stored = []
        for step, operands in zip(self.steps, self.operands, strict=True):
            if step["operation"] == "store":
                stored.append(v)
            else:
                v = OPERATIONS[step["operation"]](step, v, operands)
        return [v, *stored]

    def call(self, forward: Forward) -> Call:
        if self.dy is not None:
            operands = [t for step in self.operands for t in step]
            return backward_of(forward, self.x, operands, self.dy)
        return lambda: forward(self.x)

    def in_float64(self) -> list[torch.Tensor]:
        operands = [[t.double() for t in step] for step in self.operands]
        dy = None if self.dy is None else self.dy.double()
        wide = replace(self, x=self.x.double(), operands=operands, dy=dy)
        return wide.call(wide.forward)()


def load_model(workload: Workload, device: str, inputs: Path) -> Model:
    def load(view: View) -> torch.Tensor:
        saved = bytearray((inputs / f"{workload['name']}.{view['number']}").read_bytes())
        block = torch.frombuffer(saved, dtype=DTYPES[workload["dtype"]]).to(device)
        shape, strides = view["shape"], view["strides"]
        span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        return block.repeat(-(-span // len(block))).as_strided(shape, strides)

    steps = workload["steps"]
    operands = [[*map(load, s["operands"])] if s["operation"] != "store" else [] for s in steps]
    dy = load({**workload["x"], "number": DY}) if workload["backward"] else None

    # Products stay in full f32, but on w3, where ours is never computed, peers may use TF32.
    tf32 = steps[0]["tf32"] or workload["name"] == "w3"
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    return Model(load(workload["x"]), steps, operands, dy, tf32)


class Checker:
    """Holds every value of a peer's outputs to the model's in float64."""

    def __init__(self, model: Model) -> None:
        tolerance = max(TOLERANCES[model.x.dtype], TOLERANCES[torch.float16] * model.tf32)
        self.wanted = [output.float() for output in model.in_float64()]
        self.allowed = [w.abs().add_(w.square().mean().sqrt()).mul_(tolerance) for w in self.wanted]

    def check(self, outputs: list[torch.Tensor]) -> None:
        for got, wanted, allowed in zip(outputs, self.wanted, self.allowed, strict=True):
            if got.shape != wanted.shape:
                raise ValueError(f"wrong result: shape {[*got.shape]}, not {[*wanted.shape]}")
            right = int(((got - wanted).abs_() <= allowed).count_nonzero())  # NaN is not right
            if right < got.numel():
                raise ValueError(f"wrong result: {got.numel() - right} of {got.numel()} values")


def eager(model: Model) -> Iterator[Call]:
    yield model.call(model.forward)


def compiled(model: Model) -> Iterator[Call]:
    forward = torch.compile(model.forward, dynamic=False, fullgraph=True)
    if model.x.is_cpu:
        from torch._inductor.utils import run_and_get_code

        # It falls back to scalar code without a word, and beating that would prove nothing.
        _, sources = run_and_get_code(lambda: model.call(forward)())
        if not any("at::vec" in source for source in sources):
            raise RuntimeError("torch.compile made scalar code, so it is left out")
    yield model.call(forward)


def _seconds_on_host(call: Callable[[], object], calls: int = 5) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def _time_on_cuda(call: Callable[[], object], repeats: int) -> list[float]:
    flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    event: Callable[..., torch.cuda.Event] = torch.cuda.Event
    pairs = [(event(enable_timing=True), event(enable_timing=True)) for _ in range(repeats)]
    for _ in range(3):
        call()
    flush_seconds = _seconds_on_host(lambda: flush.zero_()[0].item())
    for _ in range(HEAD_START + int(2 * repeats * _seconds_on_host(call) / flush_seconds)):
        flush.zero_()
    for start, stop in pairs:
        flush.zero_()
        start.record()
        call()
        stop.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(stop) for start, stop in pairs]


def _time_on_cpu(call: Callable[[], object], repeats: int) -> list[float]:
    def sample(batch: int) -> float:
        start = time.perf_counter()
        for _ in range(batch):
            call()
        return (time.perf_counter() - start) / batch

    first = sample(1)
    seconds = first if first > ROUND_SECONDS / 4 else sample(2)
    batch = max(1, int(BATCH_SECONDS / seconds))
    repeats = max(1, min(repeats, int(ROUND_SECONDS / seconds)))
    return [1e3 * sample(batch) for _ in range(repeats)]


def median_ms(call: Callable[[], object], device: str, repeats: int) -> float:
    return statistics.median((_time_on_cuda if device == "cuda" else _time_on_cpu)(call, repeats))


def version() -> str:
    return str(torch.__version__)


def configure(threads: int) -> None:
    """Sets PyTorch up for inference. The other peers take their thread count from it."""
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True


def forget_row() -> None:
    """Drops compiled code, which would count against the limit on recompiling, and memory."""
    torch.compiler.reset()
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
