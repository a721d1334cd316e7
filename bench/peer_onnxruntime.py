"""ONNX Runtime: a fully optimized graph, with its inputs and outputs bound ahead of time.

Weights are inputs and not constants, since nothing derived from them may be kept between calls.
"""

from collections.abc import Iterator

import onnx
import onnxruntime
import torch
from command import CPUS, Step
from onnx import TensorProto, helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors
from peers import Call, Model, UnsupportedError

DTYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
}
OPSETS = {"": 23, "com.microsoft": 1}
IR_VERSION = 11
FATAL_ONLY = 4
PLAIN = {"relu": "Relu", "gelu": "Gelu", "add": "Add", "sub": "Sub", "mul": "Mul"}
ROW_NORMS = {"layer_norm": "LayerNormalization", "rms_norm": "RMSNormalization"}


def version() -> str:
    return str(onnxruntime.__version__)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: dict[str, torch.Tensor] = {}
        self.constants: list[TensorProto] = []

    def input(self, tensor: torch.Tensor) -> str:
        name = f"input{len(self.inputs)}"
        self.inputs[name] = tensor
        return name

    def shape(self, *sizes: int) -> str:
        name = f"shape{len(self.constants)}"
        self.constants.append(helper.make_tensor(name, TensorProto.INT64, [len(sizes)], sizes))
        return name

    def add(self, operator: str, *inputs: str, outputs: int = 1, **attributes: float) -> str:
        domain, _, operator = operator.rpartition(":")
        names = [f"value{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(
            helper.make_node(operator, inputs, names, None, None, domain, None, **attributes)
        )
        return names[0]


def _group_norm(
    graph: Graph, step: Step, v: str, operands: list[torch.Tensor], like: torch.Tensor
) -> str:
    """As exporters write it, but with LayerNorm, which is faster here than InstanceNorm."""
    rows = graph.add("Reshape", v, graph.shape(len(like), step["groups"], -1))
    ones = like.new_ones(like[0].numel() // step["groups"])
    rows = graph.add("LayerNormalization", rows, graph.input(ones), epsilon=step["eps"])
    return _affine(graph, rows, operands, like)


def _group_norm_by_instances(
    graph: Graph, step: Step, v: str, operands: list[torch.Tensor], like: torch.Tensor
) -> str:
    rows = graph.add("Reshape", v, graph.shape(len(like), step["groups"], -1))
    ones, zeros = map(graph.input, (like.new_ones(step["groups"]), like.new_zeros(step["groups"])))
    rows = graph.add("InstanceNormalization", rows, ones, zeros, epsilon=step["eps"])
    return _affine(graph, rows, operands, like)


def _affine(graph: Graph, rows: str, operands: list[torch.Tensor], like: torch.Tensor) -> str:
    weight, bias = (graph.input(t.view(-1, *[1] * (like.dim() - 2))) for t in operands)
    v = graph.add("Reshape", rows, graph.shape(*like.shape))
    return graph.add("Add", graph.add("Mul", v, weight), bias)


def _add_step(
    graph: Graph, step: Step, v: str, operands: list[torch.Tensor], like: torch.Tensor
) -> str:
    name, eps = step["operation"], step["eps"]
    if name in ("mul", "sub") and not operands:
        operands = [like.new_tensor(step["scalar"])]
    inputs = [v, *map(graph.input, operands)]
    if name in PLAIN:
        return graph.add(PLAIN[name], *inputs)
    if name == "silu":
        return graph.add("Mul", v, graph.add("Sigmoid", v))  # which it fuses
    if name == "softmax":
        return graph.add("Softmax", v, axis=step["axes"][0])
    if name == "linear":
        return graph.add("Gemm", *inputs, transB=1)
    if name in ROW_NORMS and step["axes"][-1] == like.dim() - 1:
        return graph.add(ROW_NORMS[name], *inputs, axis=step["axes"][0], epsilon=eps)
    if name == "batch_norm":
        return graph.add("BatchNormalization", *inputs, epsilon=eps)
    if name == "batch_norm_training":
        keep = 1 - step["momentum"]
        return graph.add(
            "BatchNormalization", *inputs, outputs=3, epsilon=eps, momentum=keep, training_mode=1
        )
    raise UnsupportedError(f"{name} is not mapped to its operators")


def _build(model: Model, like: torch.Tensor, alternative: bool) -> tuple[Graph, str]:
    graph = Graph()
    v = graph.input(model.x)
    if alternative and [step["operation"] for step in model.steps] == ["add", "rms_norm"]:
        inputs = (graph.input(operands[0]) for operands in model.operands)
        operator = "com.microsoft:SkipSimplifiedLayerNormalization"
        return graph, graph.add(operator, v, *inputs, epsilon=model.steps[1]["eps"])
    for step, operands in zip(model.steps, model.operands, strict=True):
        if step["operation"] == "group_norm":
            write = _group_norm if alternative else _group_norm_by_instances
            v = write(graph, step, v, operands, like)
        else:
            v = _add_step(graph, step, v, operands, like)
    return graph, v


def _serialize(graph: Graph, output: str, y: torch.Tensor) -> bytes:
    def declare(name: str, t: torch.Tensor) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, DTYPES[t.dtype], t.shape)

    inputs = [declare(name, t) for name, t in graph.inputs.items()]
    body = helper.make_graph(graph.nodes, "chain", inputs, [declare(output, y)], graph.constants)
    opsets = [helper.make_opsetid(domain, number) for domain, number in OPSETS.items()]
    return bytes(
        helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString()
    )


def _bind(serialized: bytes, graph: Graph, output: str, y: torch.Tensor) -> Call:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads = torch.get_num_threads()
    if threads > 1:  # bound like OpenMP's, by numbers that start at 1
        places = (str(CPUS[i * len(CPUS) // threads] + 1) for i in range(1, threads))
        settings.add_session_config_entry("session.intra_op_thread_affinities", ";".join(places))
    settings.log_severity_level = FATAL_ONLY
    session = onnxruntime.InferenceSession(serialized, settings, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, t in graph.inputs.items():
        binding.bind_input(name, "cpu", 0, DTYPES[t.dtype], t.shape, t.data_ptr())
    binding.bind_output(output, "cpu", 0, DTYPES[y.dtype], y.shape, y.data_ptr())

    def call(keep_alive: Graph = graph) -> list[torch.Tensor]:
        session.run_with_iobinding(binding)
        return [y]

    return call


def ways(model: Model) -> Iterator[Call]:
    if not model.x.is_contiguous():
        raise UnsupportedError("takes only contiguous tensors")
    has_product = model.steps[0]["operation"] == "linear"
    shape = (len(model.x), len(model.operands[0][0])) if has_product else model.x.shape
    seen, found = set(), False
    for alternative in (False, True):
        y = model.x.new_empty(shape)
        graph, output = _build(model, y, alternative)
        serialized = _serialize(graph, output, y)
        if serialized in seen:
            continue
        seen.add(serialized)
        try:
            call = _bind(serialized, graph, output, y)
        except (errors.NotImplemented, errors.InvalidGraph):
            if y.dtype == torch.float32:
                raise
            continue
        found = True
        yield call
    if not found:
        raise UnsupportedError("has no kernel for this dtype")
