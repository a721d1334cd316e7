"""What a node of an FX graph is: an operation that we know in one of its spellings, or foreign."""

import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from normfuse.torch import _norm_modules
from normfuse.torch._lowering import BINARY, LOWERINGS


@dataclass(eq=False)
class Operation:
    name: str
    arguments: dict[str, Any]  # by the lowering's names; nodes stand for values of the graph
    nodes: list[Node]  # several for a pattern; the last gives the result
    in_place: bool = False  # on its "input"
    carrier: str = "input"  # the argument that is the chain's running value

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def inputs(self) -> list[Node]:
        used = dict.fromkeys(source for node in self.nodes for source in node.all_input_nodes)
        return [node for node in used if node not in self.nodes]

    @property
    def has_effects(self) -> bool:
        return self.in_place or _moves_statistics(self.name, self.arguments)


def _moves_statistics(name: str, arguments: dict[str, Any]) -> bool:
    flag = {"batch_norm": "training", "instance_norm": "use_input_stats"}.get(name)
    return bool(flag and arguments[flag] and arguments["running_mean"] is not None)


# Signatures of what has no lowering: operations that the planner follows itself, and pieces of
# patterns.
_SIGNATURES: dict[str, Callable[..., object]] = {
    **LOWERINGS,
    "to": lambda input, dtype: None,
    "type_as": lambda input, other: None,
    "dropout": lambda input, p=0.5, training=True, inplace=False: None,
    "pow": lambda input, exponent: None,
    "var": lambda input, dim, unbiased=True, keepdim=False, *, correction=None: None,
    **dict.fromkeys(("rsqrt", "sqrt", "square", "erf"), lambda input: None),
}
BOOKKEEPING = ("to", "identity", "dtype")

_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
_ALIASES = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "truediv": "div",
    "negative": "neg",
    "clip": "clamp",
    "expit": "sigmoid",
    "type": "to",
    "dropout1d": "dropout",
    "dropout2d": "dropout",
    "dropout3d": "dropout",
}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "train": "training"}
_OPERATORS = ("add", "sub", "mul", "truediv", "pow")


def _function_names() -> dict[object, str]:
    """Each function by the name of the method that does the same."""
    names: dict[object, str] = {operator.neg: "neg"}
    for name in (*_SIGNATURES, *_ALIASES):
        # torch's own batch_norm and instance_norm take their arguments in another order.
        homes = (F,) if name in ("batch_norm", "instance_norm") else (F, torch, torch.special)
        for spelling in (name, name + "_"):
            names |= {vars(home)[spelling]: spelling for home in homes if spelling in vars(home)}
    for name in _OPERATORS:
        names |= {getattr(operator, name): name, getattr(operator, "i" + name): name + "_"}
    return names


_FUNCTIONS = _function_names()
_METHODS = {
    **{f"__{name}__": name for name in _OPERATORS},
    **{f"__i{name}__": name + "_" for name in _OPERATORS},
}
_REFLECTED = {f"__r{name}__": name for name in _OPERATORS} | {"__rdiv__": "div"}

_signature = functools.cache(inspect.signature)


def name_of(node: Node) -> str:
    if node.target is getattr:
        return str(node.args[1])
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "call")


def _bind(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    kwargs = {_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
    if kwargs.pop("out", None) is not None:
        return None
    try:
        bound = _signature(_SIGNATURES[name]).bind(*args, **kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    return dict(bound.arguments)


def _spelling(node: Node) -> tuple[str, tuple[Any, ...]]:
    target, args = node.target, node.args
    if node.op == "call_function":
        if target in _norm_modules.FUNCTIONS:
            return _norm_modules.FUNCTIONS[target], args[1:]
        return _FUNCTIONS.get(target, ""), args
    if node.op != "call_method" or not isinstance(target, str):
        return "", args
    if target in _CASTS:
        return "to", (*args, _CASTS[target])
    if target in _REFLECTED:
        return _REFLECTED[target], args[::-1]
    return _METHODS.get(target, target), args


def recognize(node: Node) -> Operation | None:
    """The operation, which may be one that only patterns can use."""
    if node.target is getattr and node.args[1] == "dtype":
        return Operation("dtype", {"input": node.args[0]}, [node])
    spelling, args = _spelling(node)
    name = _ALIASES.get(spelling.removesuffix("_"), spelling.removesuffix("_"))
    arguments = _bind(name, args, dict(node.kwargs)) if name in _SIGNATURES else None
    if arguments is None or not is_tensor(node):
        return None
    inplace = arguments.pop("inplace", False)
    if isinstance(inplace, Node):
        return None

    if name == "dropout":
        is_off = arguments["training"] is False or arguments["p"] == 0
        return Operation("identity", {"input": arguments["input"]}, [node]) if is_off else None
    if name == "type_as":
        name, arguments["dtype"] = "to", arguments.pop("other")
    if name == "to" and not isinstance(arguments["dtype"], torch.dtype | Node):
        return None
    if name == "adaptive_avg_pool2d" and arguments["output_size"] not in (1, (1, 1), [1, 1]):
        return None
    if name in BINARY and (arguments["alpha"] != 1 or arguments["rounding_mode"] is not None):
        return None
    return Operation(name, arguments, [node], bool(inplace) or spelling.endswith("_"))


def is_supported(operation: Operation) -> bool:
    return operation.name in LOWERINGS or operation.name in BOOKKEEPING


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NOT_TENSORS = _words(
    "shape size dim ndim ndimension numel nelement stride dtype device item tolist is_cuda "
    "is_contiguous is_floating_point element_size requires_grad _assert count_batch"
)
_VIEWS = _words(
    "view view_as unsqueeze squeeze permute transpose t T mT expand expand_as chunk split "
    "unbind narrow select movedim unflatten detach data unpack"
)
_COPIES = frozenset(["reshape", "reshape_as", "flatten", "contiguous", "getitem", "__getitem__"])


def is_python_operator(node: Node) -> bool:
    return getattr(node.target, "__module__", None) in ("_operator", "operator", "math")


def is_tensor(node: Node) -> bool:
    """False for sizes and the like. Where that can't be known yet, the planner looks again."""
    if "is_tensor" not in node.meta:
        if "example_value" in node.meta and not isinstance(
            node.meta["example_value"], tuple | list
        ):
            known = isinstance(node.meta["example_value"], torch.Tensor)
        elif is_python_operator(node):
            known = any(source.meta.get("is_tensor", True) for source in node.all_input_nodes)
        else:
            known = node.op in ("placeholder", "get_attr") or name_of(node) not in _NOT_TENSORS
        node.meta["is_tensor"] = known
    return bool(node.meta["is_tensor"])


def ignores_contents(node: Node) -> bool:
    """Whether the node reads no tensor's elements."""
    if node.op in ("placeholder", "get_attr"):
        return True
    name = name_of(node)
    if is_python_operator(node) and not is_tensor(node):
        return name != "setitem"
    return name not in ("item", "tolist") and (name in _VIEWS or name in _NOT_TENSORS)


def may_be_view(node: Node) -> bool:
    name = name_of(node)
    return node.op != "call_module" and (name in _VIEWS or name in _COPIES)


def is_pytorchs(node: Node) -> bool:
    """Whether it is a method, an operator, or a function of torch or torch.nn.functional."""
    if node.op != "call_function":
        return node.op == "call_method"
    name = name_of(node)
    return is_python_operator(node) or any(vars(m).get(name) is node.target for m in (torch, F))


def is_computation(node: Node) -> bool:
    """Whether leaving the node to PyTorch is worth a line in the report."""
    return node.op != "output" and not ignores_contents(node) and name_of(node) not in _COPIES


_WRITERS = _words(
    "setitem delitem backward batch_norm native_batch_norm instance_norm embedding_bag iadd "
    "isub imul itruediv ifloordiv imod ipow iand ior ixor imatmul ilshift irshift"
)


def may_have_effects(node: Node) -> bool:
    """Whether a foreign node may write a tensor or change state. What is unknown may."""
    if ignores_contents(node):
        return False
    name = name_of(node)
    if name.startswith("__"):
        name = name.strip("_")
    if name.startswith(("_", "set_", "register_")) or name.endswith("_") or name in _WRITERS:
        return True
    if node.kwargs.get("out") is not None or node.op == "call_module":
        return True
    if node.op == "call_method" or is_python_operator(node) or node.target is getattr:
        return False
    if not is_pytorchs(node):
        return True
    if not inspect.isfunction(node.target):
        return False
    given = dict(zip(_signature(node.target).parameters, node.args, strict=False)) | node.kwargs
    return bool(given.get("inplace") or given.get("max_norm"))
