"""What a node of an FX graph is: an operation that we know in one of its spellings, or foreign."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from normfuse.torch import _checked, _plain, _private
from normfuse.torch._dropout import draw_seed
from normfuse.torch._lowering import ACTIVATIONS, BINARY, EXTREMES, FUNCTIONS, SELECTIONS
from normfuse.torch._spellings import python_arguments, read_call
from normfuse.torch._tensors import DTYPES

IDLE = ("identity", "dtype")
BOOKKEEPING = ("to", "copy", *IDLE)  # each may give its very input

POINTWISE = frozenset((*BINARY, *FUNCTIONS, *ACTIVATIONS.values(), "exp", "pow"))
_POINTWISE = POINTWISE | {*BOOKKEEPING, *SELECTIONS, "clone", "prelu", "seeded_dropout"}
_POINTWISE |= {"clamp", "clamp_min", "clamp_max"}


@dataclass(eq=False)
class Operation:
    name: str
    arguments: dict[str, Any]  # by the lowering's names; nodes stand for values of the graph
    nodes: list[Node]  # several for a pattern; the last gives the result
    in_place: bool = False  # on its "input"
    is_pattern: bool = False
    is_idle: bool | None = None  # see _rules.changes_nothing

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def inputs(self) -> list[Node]:
        used = dict.fromkeys(source for node in self.nodes for source in node.all_input_nodes)
        return [node for node in used if node not in self.nodes]

    @property
    def module(self) -> _checked.Module | None:
        """The known module whose check of the input is part of the operation."""
        first = self.result.args[0] if self.result.args else None
        return first if isinstance(first, _checked.Module) else None

    @property
    def indices(self) -> Node | None:
        """The second result of a max or min, if it is used."""
        return self.nodes[1] if self.name in EXTREMES and len(self.nodes) == 3 else None

    @property
    def extreme_of_all(self) -> str | None:
        """The spelling of a max or min of all values, which is amax or amin but for a gradient."""
        spelling = name_of(self.result)
        return spelling if self.name in ("amax", "amin") and spelling in EXTREMES else None

    @property
    def is_pointwise(self) -> bool:
        """Whether each value of its result comes from one of each operand."""
        is_fixed = self.name == "batch_norm" and self.arguments["training"] is False
        return is_fixed or self.name in _POINTWISE

    @property
    def has_effects(self) -> bool:
        return self.in_place or _moves_statistics(self.name, self.arguments)


def _moves_statistics(name: str, arguments: dict[str, Any]) -> bool:
    flag = {"batch_norm": "training", "instance_norm": "use_input_stats"}.get(name)
    return bool(flag and arguments[flag] and arguments["running_mean"] is not None)


def name_of(node: Node) -> str:
    if node.target is getattr:
        return str(node.args[1])
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "call")


def recognize(node: Node) -> Operation | None:
    """The node keeps the answer."""
    if "operation" not in node.meta:
        node.meta["operation"] = read_operation(node)
    operation: Operation | None = node.meta["operation"]
    return operation


def _read_copy(node: Node) -> Operation | None:
    """A clone or a change of layout, of a tensor that is known to be floating."""
    name = name_of(node)
    takes_format = node.kwargs.keys() == {"memory_format"}
    if len(node.args) != 1 or not is_pytorchs(node) or (node.kwargs and not takes_format):
        return None
    is_ours = (
        getattr(node.meta.get("example_value"), "dtype", None) in DTYPES or "moves" in node.meta
    )
    if not is_ours or len(node.all_input_nodes) != 1:
        return None
    layout = node.kwargs.get(
        "memory_format", torch.contiguous_format if name == "contiguous" else None
    )
    arguments = {"input": node.args[0], "memory_format": layout}
    return Operation("clone" if name == "clone" else "copy", arguments, [node])


def read_operation(node: Node) -> Operation | None:
    if "is_left" in node.meta:
        return None
    if name_of(node) in ("clone", "contiguous", "to") and (copy := _read_copy(node)):
        return copy
    if node.target is getattr and node.args[1] == "dtype":
        return Operation("dtype", {"input": node.args[0]}, [node])
    if parts := node.meta.get("extreme"):  # its call, and the items that are taken of the result
        call = read_call(parts[0])
        return call and Operation(call.name, call.arguments, parts)
    call = read_call(node) if is_tensor(node) and not only_counts(node) else None
    if call is None:
        return None
    name, arguments, in_place = call
    if name == "dropout":
        is_valid = isinstance(arguments["p"], int | float) and 0 <= arguments["p"] <= 1
        is_off = is_valid and (arguments["training"] is False or arguments["p"] == 0)
        return Operation("identity", {"input": arguments["input"]}, [node]) if is_off else None
    if name == "type_as":
        name, arguments["dtype"] = "to", arguments.pop("other")
    if name == "to" and not isinstance(arguments["dtype"], torch.dtype | Node):
        return None
    if name in EXTREMES or arguments.get("return_indices", False) is not False:
        return None
    if name in ("minimum", "maximum") and _is_number(constant := arguments["other"]):
        if constant is arguments["input"]:
            return None
        return Operation(name, arguments | {"other": constant.args[0]}, [constant, node])
    if name in BINARY and (arguments["alpha"] != 1 or arguments["rounding_mode"] is not None):
        return None
    if name == "pow" and not isinstance(arguments["input"], Node):
        return None
    return Operation(name, arguments, [node], in_place)


def _is_number(node: Any) -> bool:
    """Whether it is a torch.tensor(number) that only one call takes."""
    return (
        isinstance(node, Node)
        and node.target is torch.tensor
        and [type(argument) for argument in node.args] in ([float], [int])
        and node.kwargs.keys() <= {"device"}
        and len(node.users) == 1
    )


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NOT_TENSORS = _words(
    "shape size dim ndim ndimension numel nelement stride dtype device item tolist is_cuda "
    "is_contiguous is_floating_point element_size requires_grad _assert count_batch"
)
_VIEWS = _words(
    "view view_as unsqueeze squeeze permute transpose t T mT expand expand_as chunk split "
    "unbind narrow select movedim unflatten detach data unpack numpy_T"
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


def only_counts(node: Node) -> bool:
    """Whether it adds to an integer input that nothing reads, as a BatchNorm counts its batches."""
    counter = node.args[0] if node.target == "add_" and not node.users else None
    return (
        isinstance(counter, Node)
        and counter.op == "placeholder"
        and getattr(counter.meta.get("example_value"), "dtype", None) == torch.int64
        and len(node.all_input_nodes) == 1
        and all(user.target == "add_" and not user.users for user in counter.users)
    )


def _unwraps_number(node: Node) -> bool:
    """Dynamo hands over a Python float that changes as a tensor, and takes it out again."""
    source = node.args[0] if node.target == "item" else None
    return isinstance(source, Node) and getattr(
        source.meta.get("grapharg"), "pass_arg_as_tensor", False
    )


def ignores_contents(node: Node) -> bool:
    """Whether the node reads no elements of a tensor that anything else uses."""
    if node.op in ("placeholder", "get_attr") or only_counts(node) or _unwraps_number(node):
        return True
    if node.target is draw_seed:
        return True
    name = name_of(node)
    if is_python_operator(node) and not is_tensor(node):
        return name != "setitem"
    return name not in ("item", "tolist") and (name in _VIEWS or name in _NOT_TENSORS)


def may_be_view(node: Node) -> bool:
    name = name_of(node)
    is_view = name in _VIEWS or name in _COPIES or _private.may_give_view(name)
    return node.op != "call_module" and is_view


def is_pytorchs(node: Node) -> bool:
    """Whether it is a method, an operator, or a function of torch, its functional or _plain."""
    if node.op != "call_function":
        return node.op == "call_method"
    name = name_of(node)
    homes = (vars(torch), vars(F), _private.NATIVE_FUNCTIONS, _plain.FUNCTIONS)
    return is_python_operator(node) or any(home.get(name) is node.target for home in homes)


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
    given = python_arguments(node)
    return bool(given.get("inplace") or given.get("max_norm"))
