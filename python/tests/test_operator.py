"""Chains as registered operators: under compilers, exporters, modes and the profiler."""

import copy
import io
import json
from pathlib import Path
from typing import Any

import normfuse as nf
import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import SyncBatchNorm
from normfuse.torch import functional as NF
from support import (
    Model,
    assert_close,
    assert_same_tensors,
    block,
    compiled,
    fused_copy,
    leaves,
    profiled,
    randomized,
    train_step,
)
from test_functional import CALLS, counterpart, differentiate, make_arguments
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

EACH_CALL = pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])


class Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any]] = []

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "normfuse":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def outcome(function: Any, name: str, arguments: list[Any]) -> list[Tensor]:
    """The result, the gradients, and the arguments afterwards."""
    arguments = copy.deepcopy(arguments)
    results = differentiate(function, name, arguments)
    return [*results, *(item for item in arguments if isinstance(item, Tensor))]


@EACH_CALL
def test_a_dispatch_mode_sees_the_operators_and_changes_no_bit(call: Any, device: str) -> None:
    name, arguments = call[0], make_arguments(call, device, torch.float32)
    arguments[0] = arguments[0].contiguous(memory_format=torch.channels_last)
    direct = outcome(getattr(NF, name), name, arguments)
    with Operators() as mode:
        observed = outcome(getattr(NF, name), name, arguments)
    assert all(map(torch.equal, observed, direct))
    assert observed[0].stride() == direct[0].stride()
    names = {func.name() for func, _ in mode.calls}
    assert "normfuse::chain" in names
    assert "normfuse::chain_backward" in names or name == "conv_transpose2d"
    for func, args in mode.calls:
        torch.library.opcheck(func, args, test_utils=("test_schema", "test_faketensor"))


@EACH_CALL
def test_meta_tensors_get_the_shape_and_dtype(call: Any) -> None:
    name, arguments = call[0], make_arguments(call, "cpu", torch.bfloat16)
    on_meta = [item.to("meta") if isinstance(item, Tensor) else item for item in arguments]
    ours, real = (outcome(getattr(NF, name), name, given) for given in (on_meta, arguments))
    assert [(t.shape, t.dtype, t.is_meta) for t in ours] == [(t.shape, t.dtype, True) for t in real]


@EACH_CALL
def test_second_derivatives(call: Any) -> None:
    def curvature(function: Any, arguments: list[Any]) -> Tensor:
        x = arguments[0].requires_grad_()
        with torch.enable_grad():
            (slope,) = torch.autograd.grad(function(*arguments).sin().sum(), x, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), x)[0]

    name, arguments = call[0], make_arguments(call, "cpu", torch.float32)
    arguments[0] /= 30 if name in ("sum", "linear", "conv_transpose2d") else 1
    exact = [item.double() if isinstance(item, Tensor) else item for item in arguments]
    try:
        expected = curvature(counterpart(name), exact)
    except RuntimeError as error:
        pytest.skip(f"PyTorch has none: {error}")
    assert_close(curvature(getattr(NF, name), arguments), expected, 2e-3)


def every_function(functions: Any, arguments: list[list[Any]]) -> list[Tensor]:
    return [functions[call[0]](*given).cos() for call, given in zip(CALLS, arguments, strict=True)]


def test_every_function_compiles_whole_with_inductor(device: str) -> None:
    arguments = [make_arguments(call, device, torch.float32) for call in CALLS]
    for given in arguments:
        given[0].requires_grad_()
    functions, outcomes = {name: getattr(NF, name) for name in NF.__all__}, []
    torch.compiler.reset()
    for function in (torch.compile(every_function, fullgraph=True), every_function):
        given = copy.deepcopy(arguments)
        with torch.enable_grad():
            results = function(functions, given)
            loss = sum(y.sum() for y in results)
            counts = profiled(loss.backward)
        assert counts["normfuse::chain_backward"] >= len(CALLS) - 1
        tensors = [item for items in given for item in items if isinstance(item, Tensor)]
        outcomes.append((results, [items[0].grad for items in given], tensors))
    assert_same_tensors(*outcomes, 1e-4)


def norm_and_gate(functions: Any) -> nn.Module:
    def forward(m: Model, x: Tensor) -> Tensor:
        h = functions.layer_norm(x * 2, (6,), m.norm.weight, m.norm.bias)
        return functions.glu(functions.silu(h + 1, inplace=True))

    torch.manual_seed(0)
    return randomized(Model(forward, norm=nn.LayerNorm(6)))


@pytest.mark.parametrize("autocast", [False, True])
def test_one_compiled_graph_serves_every_shape(autocast: bool, device: str) -> None:
    ours, theirs = (norm_and_gate(functions).to(device) for functions in (NF, F))
    torch.compiler.reset()
    outer = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, stance in ((4, "default"), (9, "fail_on_recompile")):
        x = torch.randn(rows, 5, 6, device=device)
        with torch.compiler.set_stance(stance), torch.autocast(device, enabled=autocast):
            outcomes = train_step(outer, ours, [x]), train_step(theirs, theirs, [x])
        assert_same_tensors(*outcomes, 1e-4)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_loaded_and_trained(strict: bool) -> None:
    ours, theirs, shapes = norm_and_gate(NF), norm_and_gate(F), [({0: torch.export.Dim("rows")},)]
    program = torch.export.export(ours, (torch.randn(4, 6),), dynamic_shapes=shapes, strict=strict)
    assert sum("normfuse.chain" in str(node.target) for node in program.graph.nodes) == 3
    torch.export.save(program, file := io.BytesIO())
    loaded, x = torch.export.load(io.BytesIO(file.getvalue())).module(), torch.randn(7, 6)
    assert_same_tensors(train_step(loaded, loaded, [x]), train_step(theirs, theirs, [x]), 1e-4)


def test_a_program_of_another_version_is_refused() -> None:
    with Operators() as mode:
        NF.relu(x := torch.ones(3))
    program = json.loads(mode.calls[0][1][0]) | {"version": 2}
    with pytest.raises(nf.UnsupportedError, match="version 2"):
        torch.ops.normfuse.chain(json.dumps(program), [x])


def convolutional() -> nn.Module:
    body = nn.Sequential(
        nn.GroupNorm(2, 6), nn.SiLU(), nn.Conv1d(6, 6, 1, bias=False), nn.LayerNorm(5)
    )
    return randomized(Model(lambda m, x: m.body(x).tanh() * 2, body=body)).eval()


@pytest.mark.parametrize("strict", [False, True])
def test_a_fused_model_exports_as_the_plain_one(strict: bool) -> None:
    if strict and torch.__version__ < "2.11":
        pytest.skip("this PyTorch's strict export loses a parameter behind an instance's forward")
    model, x = convolutional(), torch.randn(4, 6, 5)
    program = torch.export.export(fused_copy(model), (x,), strict=strict)
    assert "normfuse" not in str([node.target for node in program.graph.nodes])
    assert_close(program.module()(x), model(x))


@pytest.mark.parametrize("route", ["functional", "fuse"])
def test_onnx_gets_standard_operators(route: str, tmp_path: Path) -> None:
    onnx, runtime, _ = map(pytest.importorskip, ("onnx", "onnxruntime", "onnxscript"))
    model = norm_and_gate(F) if route == "functional" else block().eval()
    ours = norm_and_gate(NF) if route == "functional" else fused_copy(model, strict=True)
    x, path = torch.randn(4, 6), str(tmp_path / "model.onnx")
    torch.onnx.export(ours.eval(), (x,), path, dynamo=True, verbose=False)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close(torch.from_numpy(y), model(x))


def test_our_own_back_end_matches_a_fused_norm_with_its_neighbours(
    backward_calls: list[Any],
) -> None:
    model, x = (
        Model(lambda m, x: m.norm(x * 3).tanh(), norm=nn.GroupNorm(2, 6)),
        torch.randn(4, 6, 5),
    )
    fused = fused_copy(model)
    assert_same_tensors(
        train_step(compiled(fused), fused, [x]), train_step(model, model, [x]), 1e-4
    )
    assert [call.steps for call in backward_calls] == ["mul group_norm tanh"]


def test_many_fused_models_can_each_be_compiled() -> None:
    graphs = []
    torch.compiler.reset()
    for width in range(2, 14):
        fused = fused_copy(nn.Sequential(nn.LayerNorm(width), nn.GELU()))
        torch.compile(fused, backend=lambda g, _: graphs.append(g) or g)(torch.randn(3, width))
    assert len(graphs) == 12


@pytest.mark.parametrize(
    "make", [block, convolutional, lambda: norm_and_gate(NF), lambda: SyncBatchNorm(6)]
)
def test_the_profiler_shows_each_chain_in_both_directions(
    make: Any, backward_calls: list[Any]
) -> None:
    model = make()
    fused = model if type(model) is SyncBatchNorm else fused_copy(model)
    x = torch.randn(4, 6, 5) if make is convolutional else torch.randn(4, 6)
    train_step(fused, fused, [x])
    backward_calls.clear()
    counts = profiled(lambda: train_step(fused, fused, [x]))
    assert counts["normfuse::chain"] == counts["normfuse::chain_backward"] > 0
    assert counts["normfuse::chain"] == len(backward_calls) or fused is model


def test_a_backward_under_a_mode_that_its_forward_was_not_under() -> None:
    model, (x,) = block(), leaves(1)
    with torch.enable_grad():
        losses = [module(x).sum() for module in (fused_copy(model), model)]
    with Operators():
        assert_close(*(torch.autograd.grad(loss, x)[0] for loss in losses), 1e-4)
