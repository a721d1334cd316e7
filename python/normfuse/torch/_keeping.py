"""What PyTorch keeps for backward, and so what a model may overwrite before it."""

from typing import Any

import torch
from torch.fx import Node

from normfuse.torch import _aliases, _operations
from normfuse.torch._lowering import EXTREMES, NORMS, POOLS, ROTATIONS, SELECTIONS
from normfuse.torch._operations import BOOKKEEPING
from normfuse.torch._rules import changes_nothing

# For these PyTorch needs nothing large; and for these the result, which the next layer keeps.
TERMS = frozenset(("add", "sub", "neg"))
SUMS = frozenset(("sum", "mean", *(name for name in POOLS if "avg" in name)))
KEEP_NOTHING = TERMS | SUMS | {"clone", "causal_mask", *SELECTIONS, *EXTREMES}
KEEP_RESULT = frozenset(("relu", "sigmoid", "tanh", "exp", "softmax", "log_softmax"))
KEEP_RESULT |= {"sqrt", "rsqrt", "reciprocal"}
_KEEP_NO_INPUT = KEEP_NOTHING | KEEP_RESULT | {"seeded_dropout", "cross_entropy", *ROTATIONS}
_ALWAYS_KEPT = ("mask", "condition", "target", "cos", "sin")

# Nothing keeps the result of these, so not even a second derivative reads it.
FORGET_RESULT = TERMS | {"mul", "div", "maximum", "minimum", "seeded_dropout", *NORMS}
FORGET_RESULT |= {"gelu", "silu", "mish", "softplus", "elu", "selu", "leaky_relu", "prelu", "glu"}
FORGET_RESULT |= {"clamp", "clamp_min", "clamp_max", "hardtanh", "relu6", "hardswish", "softsign"}
FORGET_RESULT |= {"hardsigmoid", "abs", "square", "erf", "log", "log1p", "sin", "cos"}
FORGET_RESULT |= {"masked_fill", "where", "rms_over", "standardize", *ROTATIONS}

# In place, these copy their input to keep it.
COPY_IN_PLACE = frozenset(("silu", "mish", "hardswish", "hardsigmoid", "hardtanh", "relu6"))
_KEEP_FACTORS = frozenset(("mul", "div", "linear", "matmul", "mm", "bmm"))


def may_be_kept(result: Node) -> bool:
    """Whether the node of autograd that makes it may keep it."""
    maker = _operations.recognize(result)
    return maker is not None and maker.name in KEEP_RESULT


def may_need_gradient(node: Any) -> bool:
    """Known modules' graphs have no example values, and there a parameter is taken to need one."""
    if not isinstance(node, Node):
        return False
    return bool(
        getattr(node.meta.get("example_value"), "requires_grad", "example_value" not in node.meta)
    )


def is_kept_by_pytorch(node: Node) -> bool:
    """Whether PyTorch keeps the value for backward too, so that no model overwrites it."""
    for user in node.users:
        operation = _operations.recognize(user)
        name = operation.name if operation else _operations.name_of(user)
        if name in _KEEP_FACTORS:  # each for the gradient of the other
            factors = [*user.args, *user.kwargs.values()][:2]
            others = [factor for factor in factors if factor is not node] or factors
            keeps = any(each is node for each in factors) and any(map(may_need_gradient, others))
        elif operation is None:
            keeps = name in _aliases.CONVOLUTIONS and may_need_gradient(user)
        elif name in BOOKKEEPING:
            passes = name != "dtype" and (name != "copy" or changes_nothing(operation))
            keeps = passes and is_kept_by_pytorch(user)
        else:
            is_keeper = not operation.in_place and name not in _KEEP_NO_INPUT
            is_keeper |= any(operation.arguments.get(key) is node for key in _ALWAYS_KEPT)
            keeps = is_keeper and may_need_gradient(user)
        if keeps:
            return True
    return False


def gradient_role(value: Any) -> tuple[bool, bool]:
    """Whether it needs a gradient, and whether PyTorch refuses to overwrite it for that."""
    needs = bool(getattr(value, "requires_grad", False))
    return needs, needs and value.is_leaf and not isinstance(value, torch.nn.Parameter)


def may_change(node: Node, after: Node, value: Any = None) -> bool:
    """Whether a model that PyTorch can train may overwrite the tensor before backward."""
    is_fixed = gradient_role(value)[1]
    source: Any = node.args[0] if "is_passed_on" in node.meta else node
    is_exposed = not is_fixed and _aliases.is_seen_outside(node) and not is_kept_by_pytorch(source)
    return is_exposed or _aliases.is_written_after(node, after)
