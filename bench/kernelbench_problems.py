"""KernelBench's problem files, each with `Model`, `get_init_inputs` and `get_inputs`."""

import ast
import functools
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from race import TF32_ROUNDING, Case, vary_constants
from torch.utils._python_dispatch import TorchDispatchMode

# Its activations, norms, poolings, reductions and losses. All of level 2 is taken.
LEVEL_1 = (*range(19, 50), 53, 88, 94, 95, 96, 98, 100)

F32_ROUNDING = 2.0**-12
SMALL_BATCH, SMALL_GROUPS = 4, 4


@dataclass(frozen=True, order=True)
class Problem:
    level: int
    number: int
    path: Path
    cap: int | None
    """Of its sizes."""

    @property
    def name(self) -> str:
        return f"{self.level}/{self.number}"


def find(folder: Path, cap: int | None) -> list[Problem]:
    found = [
        Problem(level, int(path.name.partition("_")[0]), path, cap)
        for level in (1, 2)
        for path in folder.glob(f"level{level}/*_*.py")
        if path.name.partition("_")[0].isdecimal()
    ]
    return sorted(each for each in found if each.level == 2 or each.number in LEVEL_1)


def _cap_sizes(tree: ast.Module, cap: int) -> None:
    for statement in tree.body:
        if isinstance(statement, ast.Assign):
            name = ast.unparse(statement.targets[0])
            most = SMALL_BATCH if "batch" in name else SMALL_GROUPS if "groups" in name else cap
            for node in ast.walk(statement.value):
                if isinstance(node, ast.Constant) and type(node.value) is int:
                    node.value = min(node.value, most)


@functools.cache
def _load(problem: Problem) -> dict[str, Any]:
    tree = ast.parse(problem.path.read_text())
    if problem.cap:
        _cap_sizes(tree, problem.cap)
    names: dict[str, Any] = {}
    exec(compile(tree, problem.path, "exec"), names)
    return names


class Survey(TorchDispatchMode):
    """What a problem runs, and the most bytes that its tensors hold at once."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operators: set[str] = set()
        self.live = self.peak = self.output = 0

    def _free(self, size: int) -> None:
        self.live -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.operators.add(func.__name__.partition(".")[0])
        for tensor in result if isinstance(result, tuple) else [result]:
            if isinstance(tensor, torch.Tensor) and not func.is_view:
                self.live += tensor.nbytes
                weakref.finalize(tensor, self._free, tensor.nbytes)
        self.peak = max(self.peak, self.live)
        return result

    @property
    def has_product(self) -> bool:
        return bool(self.operators & {"mm", "addmm", "bmm"})

    @property
    def has_convolution(self) -> bool:
        return "convolution" in self.operators

    @property
    def gigabytes(self) -> float:
        """With the wanted result, and room for a library's copies in another layout or format."""
        copies = 2 if self.has_convolution or self.has_product else 1
        return 0.5 + (copies * self.peak + self.output) / 2**30


def survey(problem: Problem) -> Survey:
    """From a run on tensors that have no memory."""
    names = _load(problem)
    with torch.no_grad(), torch.device("meta"), Survey() as found:
        model = names["Model"](*names["get_init_inputs"]())
        inputs = names["get_inputs"]()
        found.output = model(*inputs).nbytes
    result: Survey = found
    return result


def make(problem: Problem, has_convolution: bool, device: str) -> Case:
    """It stays in training mode, as KernelBench runs it. Convolutions use TF32 by default."""
    names = _load(problem)
    model = names["Model"](*names["get_init_inputs"]())
    vary_constants(model)
    rounding = TF32_ROUNDING if has_convolution and device == "cuda" else F32_ROUNDING
    return Case(model, names["get_inputs"], rounding=rounding)
