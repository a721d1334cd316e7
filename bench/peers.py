"""A workload in PyTorch, eager and compiled, timed the way `normfuse bench` times its own."""

import gc
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from backward_peers import Forward, backward_of
from command import Step, View, Workload

Call = Callable[[], object]

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

# As in tools/measure.c.
FLUSH_BYTES = 256 << 20
BATCH_SECONDS = 1e-3

# Flushes queued ahead of the timings, so that the GPU never waits for Python.
HEAD_START = 30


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


class Model:
    """A workload's tensors and its chain. A `store` becomes one more output."""

    def __init__(self, workload: Workload, device: str) -> None:
        def empty(view: View) -> torch.Tensor:
            dtype = DTYPES[workload["dtype"]]
            return torch.empty_strided(view["shape"], view["strides"], dtype=dtype, device=device)

        self.device = device
        self.backward = workload["backward"]
        self.x = empty(workload["x"]).normal_()
        self.steps = workload["steps"]
        self.operands = [
            [empty(view).uniform_(0.25, 1.75) for view in step["operands"]]
            if step["operation"] != "store"
            else []
            for step in self.steps
        ]
        if self.steps[0]["operation"] in ("linear", "conv_transpose2d"):
            self.operands[0][0].normal_(std=1 / 32)  # as in tools/fill.c

        # Products stay in full f32, but on w3, where ours is never computed, peers may use TF32.
        tf32 = self.steps[0]["tf32"] or workload["name"] == "w3"
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32

    def forward(self, v: torch.Tensor) -> list[torch.Tensor]:
        stored = []
        for step, operands in zip(self.steps, self.operands, strict=False):
            if step["operation"] == "store":
                stored.append(v)
            else:
                v = OPERATIONS[step["operation"]](step, v, operands)
        return [v, *stored]

    def call(self, forward: Forward) -> Call:
        if self.backward:
            return backward_of(forward, self.x, [t for step in self.operands for t in step])
        return lambda: forward(self.x)


def eager(model: Model) -> Call:
    return model.call(model.forward)


def compiled(model: Model) -> Call:
    forward = torch.compile(model.forward, dynamic=False, fullgraph=True)
    if model.device == "cpu":
        from torch._inductor.utils import run_and_get_code

        # It falls back to scalar code without a word, and beating that would prove nothing.
        _, sources = run_and_get_code(lambda: model.call(forward)())
        if not any("at::vec" in source for source in sources):
            raise RuntimeError("torch.compile made scalar code, so it is left out")
    return model.call(forward)


PEERS = {"eager": eager, "compile": compiled}


def _time_on_cuda(call: Call, repeats: int) -> list[float]:
    flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    event: Callable[..., torch.cuda.Event] = torch.cuda.Event
    pairs = [(event(enable_timing=True), event(enable_timing=True)) for _ in range(repeats)]
    for _ in range(3):
        call()
    for _ in range(HEAD_START):
        flush.zero_()
    for start, stop in pairs:
        flush.zero_()
        start.record()
        call()
        stop.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(stop) for start, stop in pairs]


def _time_on_cpu(call: Call, repeats: int) -> list[float]:
    def sample(batch: int) -> float:
        start = time.perf_counter()
        for _ in range(batch):
            call()
        return (time.perf_counter() - start) / batch

    sample(2)
    batch = max(1, int(BATCH_SECONDS / sample(1)))
    return [1e3 * sample(batch) for _ in range(repeats)]


def median_ms(call: Call, device: str, repeats: int) -> float:
    return statistics.median((_time_on_cuda if device == "cuda" else _time_on_cpu)(call, repeats))


def configure(threads: int) -> str:
    """Sets PyTorch up for inference and gives its version."""
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    return str(torch.__version__)


def forget_row() -> None:
    """Drops compiled code, which would count against the limit on recompiling, and memory."""
    torch.compiler.reset()
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
