"""Liger-Kernel's Triton kernels, for the chains that it has one for. Written for version 0.8."""

from collections.abc import Iterator
from importlib import metadata

import torch.nn.functional as F
from liger_kernel.transformers import functional as liger
from peers import Call, Model, UnsupportedError

LONGEST_ROW = 65536  # it refuses longer ones


def version() -> str:
    return metadata.version("liger-kernel")


def _over_rows(model: Model, chain: list[str]) -> Call | None:
    x, eps, first = model.x, model.steps[-1]["eps"], model.operands[0]
    if chain == ["layer_norm"]:
        return lambda: [liger.liger_layer_norm(x, first[0], first[1], eps)]
    if chain == ["rms_norm"]:
        return lambda: [liger.liger_rms_norm(x, first[0], eps)]
    if chain == ["add", "store", "rms_norm"]:
        weight = model.operands[2][0]
        return lambda: [*liger.liger_fused_add_rms_norm(x, first[0], weight, eps)]
    if chain == ["silu", "mul"]:
        return lambda: [liger.liger_swiglu(x, model.operands[1][0])]
    if chain == ["softmax"]:
        return lambda: [liger.liger_softmax(x)]
    return None


def ways(model: Model) -> Iterator[Call]:
    x, last = model.x, model.steps[-1]
    chain = [step["operation"] for step in model.steps]
    if chain == ["group_norm", "silu"]:
        settings = (*model.operands[0], x.shape[1], model.steps[0]["groups"], model.steps[0]["eps"])
        yield lambda: [F.silu(liger.liger_group_norm(x, *settings), inplace=True)]
        return
    call = _over_rows(model, chain)
    if call is None or (last["operation"] != "mul" and last["axes"] != [x.dim() - 1]):
        raise UnsupportedError("has no kernel for this chain")
    if x.shape[-1] > LONGEST_ROW:
        raise UnsupportedError(f"takes rows of at most {LONGEST_ROW} values")
    yield call
