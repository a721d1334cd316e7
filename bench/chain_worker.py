"""What a process of chains.py does with a row: compiles it, checks it and times it."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import chain_peers
import chain_random
import peers
import roster
import torch
import torch._dynamo.config
import torch._functorch.config
from chain_table import BY_NAME, Row, constant, in_f32
from checking import Checker, Group, SameChecker, SizeChecker, WrongResultError
from normfuse.torch import Report

# What backend="normfuse" names. This way the package needn't be installed with its metadata.
from normfuse.torch._backend import backend
from normfuse.torch._timing import synchronize
from peers import Call
from torch import Tensor
from workers import first_line

Function = Callable[..., Tensor | tuple[Tensor, ...]]

# By x's dtype: the share of a result's 2-norm that it may be off by, beyond twice eager's error.
ROUNDING = {torch.bfloat16: 2.0**-8, torch.float32: 2.0**-10}
# With dropout, a 2-norm may differ from eager's by this share.
RANDOM_TOLERANCE = 0.05


@dataclass(frozen=True)
class Settings:
    device: str
    shrink: int
    repeats: int
    contenders: tuple[str, ...]
    directions: tuple[str, ...]
    is_f32: bool = False
    calls: int = 1
    """Timed as one, each on the result of the last."""
    others: tuple[str, ...] = ()
    """Peers that have only some rows, and no part in a lead."""


@dataclass
class Outcome:
    ms: dict[str, dict[str, float]] = field(default_factory=dict)
    """By direction, then by contender or "copy"."""
    errors: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """The failures of the other peers."""
    is_spoiled: bool = False
    """Whether the process can't be trusted with another row."""
    chains: int = 0
    left: list[str] = field(default_factory=list)
    """The operations that normfuse left to PyTorch, with its reasons."""


class _Reports(logging.Handler):
    """The back end logs a report for each graph. This keeps the latest of each row."""

    def __init__(self) -> None:
        super().__init__()
        self.row = ""
        self.of_row: dict[str, Report] = {}

    def emit(self, record: logging.LogRecord) -> None:
        for argument in record.args or ():
            if isinstance(argument, Report):
                self.of_row[self.row] = argument


_reports = _Reports()


def start(device: str) -> None:
    # A compiled backward that reuses the saved tensors' memory could run only once.
    torch._functorch.config.donated_buffer = False
    torch._dynamo.config.recompile_limit = 64  # rows share functions
    logging.getLogger("normfuse").setLevel(logging.INFO)
    logging.getLogger("normfuse").addHandler(_reports)
    if device == "cuda":
        # Backward runs on its forward's stream, and the default stream can't be captured.
        stream: Callable[[], torch.cuda.Stream] = torch.cuda.Stream
        torch.cuda.set_stream(stream())


@functools.cache
def row_named(name: str) -> Row:
    return BY_NAME.get(name) or chain_random.draw(name)


@functools.cache
def _function(name: str, contender: str) -> Function:
    function = row_named(name).function
    if contender == "eager":
        return function
    if contender == "normfuse" and (ours := row_named(name).ours):
        return ours
    compiler = backend if contender == "normfuse" else "inductor"
    return torch.compile(function, backend=compiler, dynamic=False, fullgraph=True)


def _inputs(row: Row, settings: Settings) -> list[Tensor]:
    torch.manual_seed(0)
    batch = max(1, row.batch // settings.shrink)
    given = in_f32(*row.inputs) if settings.is_f32 else row.inputs
    if settings.calls > 1:  # or the second call would be compiled anew
        given = [*map(constant, given)]
    return [each.make(batch, settings.device) for each in given]


def _directions(name: str, settings: Settings) -> list[str]:
    return [d for d in settings.directions if d == "forward" or row_named(name).has_backward]


def _outputs(function: Function, inputs: list[Tensor]) -> list[Tensor]:
    result = function(*inputs)
    return [result] if isinstance(result, Tensor) else list(result)


def _call(function: Function, inputs: list[Tensor], direction: str) -> Call:
    """For backward, forward runs once here, and each output gets a gradient in its own layout."""
    if direction == "forward":
        return torch.no_grad()(lambda: _outputs(function, inputs))
    outputs = _outputs(function, inputs)
    torch.manual_seed(1)
    drawn = (torch.randn(y.shape, dtype=torch.bfloat16, device=y.device) for y in outputs)
    given = [torch.empty_like(y).copy_(dy) for y, dy in zip(outputs, drawn, strict=True)]
    leaves = [x for x in inputs if x.requires_grad]
    return lambda: list(torch.autograd.grad(outputs, leaves, given, retain_graph=True))


def call_of(name: str, contender: str, direction: str, settings: Settings) -> Call:
    return _call(_function(name, contender), _inputs(row_named(name), settings), direction)


def _groups(results: list[Tensor]) -> list[Group]:
    return [[result] for result in results]


def _checker(row: Row, inputs: list[Tensor], direction: str) -> Checker:
    """Holds results to those of the same function in f32."""
    eager = _groups(_call(row.function, inputs, direction)())
    if row.is_random:
        return SizeChecker(eager, RANDOM_TOLERANCE)
    wide = [
        x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in inputs
    ]
    return Checker(
        _groups(_call(row.function, wide, direction)()), eager, ROUNDING[inputs[0].dtype]
    )


def _time(call: Call, settings: Settings, checker: Checker | None = None) -> float:
    """On CUDA what is checked and timed is a graph's replay."""
    results = call()
    timed: Callable[[], object] = call
    if settings.device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            results = call()
        timed = graph.replay
        timed()
    if checker:
        checker.check(_groups(results))
    return peers.median_ms(timed, settings.device, settings.repeats)


def _run_of(function: Function, inputs: list[Tensor], calls: int, *, waits: bool = False) -> Call:
    @torch.no_grad()
    def run() -> list[Tensor]:
        results = inputs
        for _ in range(calls):
            results = _outputs(function, [results[0], *inputs[1:]])
            if waits:
                synchronize(inputs[0].device)
        return results

    return run


def _time_run(
    function: Function, inputs: list[Tensor], settings: Settings, checker: Checker
) -> float:
    """Kernels that overlap must give the values that they give one at a time."""
    checker.check(_groups(_call(function, inputs, "forward")()))
    wanted = _groups(_run_of(function, inputs, settings.calls, waits=True)())
    return _time(_run_of(function, inputs, settings.calls), settings, SameChecker(wanted))


def _copy(row: Row, inputs: list[Tensor], direction: str, calls: int) -> Call:
    """A kernel with the row's least traffic. A captured `copy_` of some sizes is slower."""
    tensors = inputs + _call(row.function, inputs, "forward")()
    if direction == "backward":
        tensors += [x for x in inputs if x.requires_grad]
    source = torch.zeros(sum(t.nbytes for t in tensors) // 8, device=inputs[0].device)
    target = torch.empty_like(source)
    return lambda: [torch.neg(source, out=target) for _ in range(calls)]


def _ways_of(peer: str, row: Row, direction: str, settings: Settings) -> Iterator[Call]:
    """Each on inputs of its own. There are none if the peer lacks the operator."""
    if peer == "liger":
        if function := chain_peers.in_liger(row.function):
            yield _call(function, _inputs(row, settings), direction)
    elif direction == "forward":
        with suppress(peers.UnsupportedError):
            if model := chain_peers.model_of(row.function, _inputs(row, settings)):
                yield from roster.PEERS[peer].ways(model)


@contextmanager
def _noting_failure(outcome: Outcome, what: str, notes: list[str] | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        (outcome.errors if notes is None else notes).append(f"{what}: {first_line(error)}")
        outcome.is_spoiled |= not isinstance(error, WrongResultError)


def _release_memory(settings: Settings) -> None:
    """Raises if a kernel has failed, which spoils the process."""
    if settings.device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def warm_up(name: str, settings: Settings) -> Outcome:
    """Runs everything once, so that all is compiled before anything is timed."""
    outcome = Outcome()
    _reports.row = name
    inputs = _inputs(row_named(name), settings)
    for direction in _directions(name, settings):
        for contender in settings.contenders:
            with _noting_failure(outcome, f"{contender}, {direction}"):
                _call(_function(name, contender), inputs, direction)()
        if "liger" in settings.others:  # the others compile nothing that would take long
            with _noting_failure(outcome, f"liger, {direction}"):
                for call in _ways_of("liger", row_named(name), direction, settings):
                    call()
    del inputs
    _release_memory(settings)
    return outcome


def _measure_direction(row: Row, direction: str, settings: Settings, outcome: Outcome) -> None:
    inputs = _inputs(row, settings)
    checker = _checker(row, inputs, direction)
    times = outcome.ms[direction] = {
        "copy": _time(_copy(row, inputs, direction, settings.calls), settings)
    }
    for contender in settings.contenders:
        with _noting_failure(outcome, f"{contender}, {direction}"):
            function = _function(row.name, contender)
            if settings.calls > 1:
                times[contender] = _time_run(function, inputs, settings, checker)
            else:
                times[contender] = _time(_call(function, inputs, direction), settings, checker)
    for peer in settings.others:
        with _noting_failure(outcome, f"{peer}, {direction}", outcome.gaps):
            for call in _ways_of(peer, row, direction, settings):
                checker.check(_groups(call()))  # before Liger has overwritten its inputs
                times[peer] = min(_time(call, settings), times.get(peer, float("inf")))


def measure(name: str, settings: Settings) -> Outcome:
    outcome = Outcome()
    _reports.row = name
    for direction in _directions(name, settings):
        with _noting_failure(outcome, direction):
            _measure_direction(row_named(name), direction, settings, outcome)
    if report := _reports.of_row.get(name):
        outcome.chains = len(report.fused)
        outcome.left = [f"{', '.join(entry.operations)}: {entry.reason}" for entry in report.left]
    if not outcome.is_spoiled:
        _release_memory(settings)
    return outcome
