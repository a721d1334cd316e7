"""cuDNN's graph API, for LayerNorm and RMSNorm. PyTorch's BatchNorm is cuDNN's already."""

import math
from collections.abc import Iterator

import cudnn
import torch
from peers import Call, Model, UnsupportedError


def version() -> str:
    return f"{cudnn.backend_version_string()}, front end {cudnn.__version__}"


def _describe(
    model: Model, graph: cudnn.pygraph
) -> tuple[dict[cudnn.tensor, torch.Tensor], list[torch.Tensor]]:
    """Adds the chain to the graph. Gives the memory of each of its tensors, and the outputs."""
    norm, weights = model.steps[-1], model.operands[-1]
    length = math.prod(weights[0].shape)
    memory = {}

    def read(tensor: torch.Tensor, *, by_value: bool = False) -> cudnn.tensor:
        shape = (-1, 1 if by_value else length, 1, 1)
        view = tensor.view(shape)
        node = graph.tensor(
            dim=view.shape, stride=view.stride(), data_type=view.dtype, is_pass_by_value=by_value
        )
        memory[node] = view
        return node

    def write(node: cudnn.tensor) -> torch.Tensor:
        memory[node.set_output(True).set_data_type(model.x.dtype)] = torch.empty_like(model.x)
        return memory[node]

    value, stored = read(model.x), []
    if model.steps[0]["operation"] == "add":
        value = graph.add(value, read(model.operands[0][0]))
        stored.append(write(value))
    arguments = dict(zip(["scale", "bias"], map(read, weights), strict=False))
    y, *_ = getattr(graph, norm["operation"].replace("_", ""))(
        norm_forward_phase=cudnn.norm_forward_phase.INFERENCE,
        input=value,
        epsilon=read(torch.tensor(norm["eps"]), by_value=True),
        **arguments,
    )
    return memory, [write(y), *stored]


def ways(model: Model) -> Iterator[Call]:
    chain = [step["operation"] for step in model.steps]
    known = chain in (["layer_norm"], ["rms_norm"], ["add", "store", "rms_norm"])
    if not known or model.steps[-1]["axes"][-1] != model.x.dim() - 1 or not model.x.is_contiguous():
        raise UnsupportedError("has no graph for this chain")
    handle = cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    single = cudnn.data_type.FLOAT
    graph = cudnn.pygraph(intermediate_data_type=single, compute_data_type=single, handle=handle)
    memory, outputs = _describe(model, graph)
    try:
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    except cudnn.cudnnGraphNotSupportedError as error:
        raise UnsupportedError("has no engine for this graph") from error
    workspace = torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device="cuda")

    def call() -> list[torch.Tensor]:
        graph.execute(memory, workspace, handle=handle)
        return outputs

    yield call
