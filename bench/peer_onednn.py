"""oneDNN: primitives made ahead of time, writing to memory that is already there.

Pointwise steps go both as post-ops and as primitives of their own, since post-ops send some norms
to reference code. BatchNorm leaves the running statistics alone, which oneDNN does not keep.
"""

import ctypes
from collections.abc import Iterator

import onednn as dnnl
import torch
from command import Step
from peers import Call, Model, UnsupportedError

DTYPES = {torch.float32: dnnl.F32, torch.float16: dnnl.F16, torch.bfloat16: dnnl.BF16}
ACTIVATIONS = {"relu": (dnnl.RELU, 0), "silu": (dnnl.SWISH, 1), "gelu": (dnnl.GELU_ERF, 0)}
BINARY = {"add": dnnl.ADD, "mul": dnnl.MUL}
AFFINE = dnnl.USE_SCALE | dnnl.USE_SHIFT

Tensors = dict[int, torch.Tensor]  # by role
Link = tuple[Step, list[torch.Tensor]]


def version() -> str:
    return ".".join(map(str, dnnl.library().dnnl_version().contents))


def _layout(t: torch.Tensor) -> dnnl.Handle:
    sizes, strides = dnnl.Dims(*t.shape), dnnl.Dims(*t.stride())
    return dnnl.create("memory_desc_create_with_strides", t.dim(), sizes, DTYPES[t.dtype], strides)


def _eltwise(step: Step) -> tuple[int, ctypes.c_float, ctypes.c_float] | None:
    """The algorithm, alpha and beta of a step without tensors."""
    name, scalar = step["operation"], step["scalar"]
    if name in ACTIVATIONS:
        return ACTIVATIONS[name][0], ctypes.c_float(ACTIVATIONS[name][1]), ctypes.c_float(0)
    if name in ("mul", "sub") and not step["operands"]:
        alpha, beta = (scalar, 0.0) if name == "mul" else (1.0, -scalar)
        return dnnl.LINEAR, ctypes.c_float(alpha), ctypes.c_float(beta)
    return None


def _is_pointwise(step: Step) -> bool:
    return _eltwise(step) is not None or step["operation"] in BINARY


def _norm(link: Link, x: torch.Tensor, y: torch.Tensor) -> tuple[str, list[object], Tensors]:
    step, operands = link
    name, eps = step["operation"], ctypes.c_float(step["eps"])
    roles = (dnnl.SCALE, dnnl.SHIFT, dnnl.MEAN, dnnl.VARIANCE)
    # Its fast kernels take weights only in f32.
    tensors = {r: t.float().flatten().clone() for r, t in zip(roles, operands, strict=False)}
    if name in ("layer_norm", "rms_norm"):
        if step["axes"][-1] != x.dim() - 1:
            raise UnsupportedError("normalizes only the last axes")
        x, y = x.flatten(step["axes"][0]), y.flatten(step["axes"][0])
        flags = AFFINE if name == "layer_norm" else dnnl.USE_SCALE | dnnl.RMS_NORM
        kind, settings = "layer", [dnnl.INFERENCE, _layout(x), _layout(y), None, eps, flags]
    elif name == "group_norm":
        groups = ctypes.c_int64(step["groups"])
        kind, settings = "group", [dnnl.INFERENCE, _layout(x), _layout(y), groups, eps, AFFINE]
    else:
        training = name == "batch_norm_training"
        mode, flags = (dnnl.TRAINING, 0) if training else (dnnl.INFERENCE, dnnl.GLOBAL_STATS)
        kind, settings = "batch", [mode, _layout(x), _layout(y), eps, AFFINE | flags]
    return f"{kind}_normalization_forward", settings, {**tensors, dnnl.SRC: x, dnnl.DST: y}


def _describe(link: Link, x: torch.Tensor, y: torch.Tensor) -> tuple[str, list[object], Tensors]:
    """A primitive's name, the arguments of its descriptor, and its tensors."""
    step, operands = link
    name, ends = step["operation"], {dnnl.SRC: x, dnnl.DST: y}
    if "norm" in name:
        return _norm(link, x, y)
    if eltwise := _eltwise(step):
        algorithm, *scalars = eltwise
        settings: list[object] = [dnnl.INFERENCE, algorithm, _layout(x), _layout(y), *scalars]
        return "eltwise_forward", settings, ends
    if name in BINARY:
        settings = [BINARY[name], *map(_layout, (x, operands[0], y))]
        return "binary", settings, {**ends, dnnl.SRC_1: operands[0]}
    if name == "softmax":
        settings = [dnnl.INFERENCE, dnnl.SOFTMAX, _layout(x), _layout(y), step["axes"][0]]
        return "softmax_forward", settings, ends
    if name == "linear":
        weight, bias = operands[0].T, operands[1][None]
        settings = [*map(_layout, (x, weight, bias, y))]
        return "matmul", settings, {**ends, dnnl.WEIGHTS: weight, dnnl.BIAS: bias}
    raise UnsupportedError(f"{name} is not mapped to its primitives")


def _post_ops(links: list[Link], tensors: Tensors) -> dnnl.Handle:
    attributes, post_ops = dnnl.create("primitive_attr_create"), dnnl.create("post_ops_create")
    for place, (step, operands) in enumerate(links, 1):
        if eltwise := _eltwise(step):
            dnnl.call("post_ops_append_eltwise", post_ops, *eltwise)
        else:
            algorithm = BINARY[step["operation"]]
            dnnl.call("post_ops_append_binary", post_ops, algorithm, _layout(operands[0]))
            tensors[dnnl.POST_OP * place | dnnl.SRC_1] = operands[0]
    dnnl.call("primitive_attr_set_post_ops", attributes, post_ops)
    return attributes


class Primitive:
    """A step, with the rest of `links` as its post-ops."""

    def __init__(self, links: list[Link], x: torch.Tensor, y: torch.Tensor) -> None:
        if links[0][0]["operation"] == "group_norm" and x.dim() == 2:  # it needs a third axis
            x, y = x[..., None], y[..., None]
            links = [(step, [t[..., None] for t in operands]) for step, operands in links]
        name, settings, self.tensors = _describe(links[0], x, y)
        attributes = _post_ops(links[1:], self.tensors)
        plan = dnnl.create(f"{name}_primitive_desc_create", dnnl.engine(), *settings, attributes)
        arguments = (dnnl.Argument * len(self.tensors))()
        for argument, (role, t) in zip(arguments, self.tensors.items(), strict=True):
            data = dnnl.Handle(t.data_ptr())
            argument.role = role
            argument.memory = dnnl.create("memory_create", _layout(t), dnnl.engine(), data)
        primitive = dnnl.create("primitive_create", plan)
        self.arguments = (primitive, dnnl.stream(), len(arguments), arguments)


def _cut(model: Model, hosts: str) -> list[list[Link]]:
    """Groups of steps. `hosts` take post-ops: "none", "all", or all but the "norms"."""
    groups: list[list[Link]] = []
    for link in zip(model.steps, model.operands, strict=True):
        refused = hosts == "none" or not groups or not _is_pointwise(link[0])
        if refused or (hosts == "norms" and "norm" in groups[-1][0][0]["operation"]):
            groups.append([])
        groups[-1].append(link)
    return groups


def _bind(model: Model, groups: list[list[Link]]) -> Call:
    primitives: list[Primitive] = []
    value = model.x
    for links in groups:
        step, operands = links[0]
        if step["operation"] == "linear":
            y = value.new_empty(len(value), len(operands[0]))
        else:
            y = value if primitives and _is_pointwise(step) else torch.empty_like(value)
        primitives.append(Primitive(links, value, y))
        value = y
    execute, outputs = dnnl.library().dnnl_primitive_execute, [value]

    def call() -> list[torch.Tensor]:
        for primitive in primitives:
            execute(*primitive.arguments)  # it is done when this returns
        return outputs

    return call


def ways(model: Model) -> Iterator[Call]:
    cuts = [_cut(model, hosts) for hosts in ("none", "norms", "all")]
    found = False
    for groups in {len(groups): groups for groups in cuts}.values():
        try:
            call = _bind(model, groups)
        except NotImplementedError:
            continue
        found = True
        yield call
    if not found:
        raise UnsupportedError("has no kernel for this dtype and instruction set")
