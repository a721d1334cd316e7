"""Where normfuse can't run, PyTorch does, and the report and one warning say why."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import normfuse as nf
import normfuse.torch
import pytest
import torch
from normfuse.torch import fuse, report
from support import Model, block, chains, module_with
from torch import nn

PROGRAM = """
import copy, warnings, torch
{before}
import normfuse as nf
from torch import nn
from normfuse.torch import functional, fuse, report
class Net(torch.nn.Sequential):
    def forward(self, x):
        return self[0](x).tanh() * 2
x = torch.randn(4, 6, requires_grad=True)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for model in (Net(nn.LayerNorm(6)), nn.Sequential(nn.RMSNorm(6), nn.GELU())):
        fused = fuse(copy.deepcopy(model))
        for _ in range(2):
            ours, theirs = ((y := m(x), *torch.autograd.grad(y.sum(), x)) for m in (fused, model))
            torch.testing.assert_close(ours, theirs)
        print("fused", len(report(fused).fused))
print(*[w.message for w in caught if "normfuse" in str(w.message)], sep="\\n")
for call in (fuse(Net(torch.nn.LayerNorm(6)), strict=True), functional.gelu):
    try:
        call(x)
        print("ran")
    except nf.Error as error:
        print("raised", error)
"""


def output_of(before: str = "", **environment: str) -> list[str]:
    command = [sys.executable, "-c", PROGRAM.format(before=before)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_back_end_that_cannot_open() -> None:
    *counts, warning, strict, direct = output_of(NORMFUSE_BACKEND="cuda", CUDA_VISIBLE_DEVICES="")
    assert counts == ["fused 0", "fused 0"]
    assert "can't open its back end" in warning
    assert strict.startswith("raised") and "can't open" in strict and direct.startswith("raised")


def test_a_private_name_that_chains_need_is_absent() -> None:
    *counts, warning, strict, direct = output_of("del torch._C._functorch.is_legacy_batchedtensor")
    assert counts == ["fused 0", "fused 0"]
    assert all("is_legacy_batchedtensor" in line for line in (warning, strict, direct))


def test_a_private_name_of_dynamo_is_absent() -> None:
    *counts, warning, strict, direct = output_of("import torch._dynamo as d; del d.optimize")
    assert (counts, direct) == (["fused 1", "fused 1"], "ran")  # the known modules
    assert "_dynamo.optimize" in warning and "_dynamo.optimize" in strict


def test_a_private_name_is_found_absent_while_tracing() -> None:
    absent = "import torch._dynamo.variables as v; del v.UserMethodVariable"
    asks = "torch.nn.LayerNorm.forward = lambda m, x: x + hasattr(m.reset_parameters, '__self__')"
    *counts, warning, strict, _ = output_of(f"{absent}\n{asks}")
    assert counts == ["fused 0", "fused 1"]
    assert "UserMethodVariable" in warning and strict.startswith("raised")


def test_private_names_of_pytorch_stand_in_files_of_their_own() -> None:
    package = Path(normfuse.__file__).parent
    paths = (path for path in package.rglob("*.py") if not path.name.startswith("_private"))
    nodes = [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    ours = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {n.attr for _, n in nodes if isinstance(n, ast.Attribute) and type(n.ctx) is ast.Store}
    ours |= {
        "_fields",
        "_make",
        "_replace",
        "_asdict",
        "_check_input_dim",
    }  # named tuples'; our own
    used = {(path.name, node.attr) for path, node in nodes if isinstance(node, ast.Attribute)}
    for path, node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            used |= {
                (path.name, n) for n in (*node.module.split("."), *(a.name for a in node.names))
            }
    assert len(used) > 100
    assert {(f, n) for f, n in used if n[0] == "_" and n[:2] != "__" and n not in ours} == set()


def test_known_modules_need_no_dynamo() -> None:
    program = """
import sys, torch
from normfuse.torch import fuse
model = fuse(torch.nn.Sequential(torch.nn.BatchNorm1d(6), torch.nn.GELU()))
model(torch.randn(4, 6)).sum().backward()
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_report_is_of_the_latest_call() -> None:
    fused, x = fuse(block()), torch.randn(4, 6)
    assert str(report(fused)) == "left:  forward in the model: it has not been called yet"
    fused(x)
    assert chains(fused) == ["layer_norm linear mish batch_norm silu"]
    fused.double()(x.double())
    assert chains(fused) == []
    assert "float64" in report(fused).left[0].reason
    fused.float()(x)
    assert (len(chains(fused)), report(fused).left) == (1, [])


def test_the_report_leaves_out_a_branch_that_was_not_taken() -> None:
    parts = {"a": nn.Sequential(nn.Tanh()), "b": Model(lambda m, x: m.act(x) * 2, act=nn.GELU())}
    fused = fuse(module_with(lambda m, x: m.a(x) if x.tolist()[0] > 0 else m.b(x), **parts))
    for value, expected in (
        (1.0, "tanh in a.0"),
        (-1.0, "gelu, mul in b.act"),
        (2.0, "tanh in a.0"),
    ):
        fused(torch.tensor([value]))
        assert [str(entry) for entry in report(fused).fused] == [expected]


def test_a_wrong_call_raises_pytorchs_error_and_spoils_nothing() -> None:
    fused = fuse(Model(lambda m, x: m.norm(x).tanh(), norm=nn.LayerNorm(6)))
    for _ in range(10):
        with pytest.raises(RuntimeError, match="normalized_shape") as error:
            fused(torch.randn(4, 5))
        assert type(error.value) is RuntimeError
    fused(torch.randn(4, 6))
    assert chains(fused) == ["layer_norm tanh"]


def test_an_error_inside_a_graph_leaves_no_mode_behind() -> None:
    def forward(m: nn.Module, x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        with torch.enable_grad(), torch.autocast("cpu"):
            return (x[index] * 2).tanh()

    fused, x = fuse(module_with(forward)), torch.randn(4)
    fused(x, torch.tensor([1]))
    assert chains(fused) == ["mul tanh"]
    with pytest.raises(IndexError):
        fused(x, torch.tensor([9]))
    assert not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


@pytest.mark.parametrize("function", [fuse, normfuse.torch.unfuse, report])
def test_what_is_no_module_is_refused(function: object) -> None:
    with pytest.raises(TypeError, match="must be an unscripted nn"):
        function(nf.relu())
