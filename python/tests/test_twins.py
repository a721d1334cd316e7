"""The module that fuse gives, in the hands of code that was written for the model."""

import copy
import gc
import io
import pickle
from pathlib import Path
from typing import Any

import normfuse as nf
import numpy as np
import pytest
import torch
from normfuse.torch import SyncBatchNorm, fuse, report
from support import assert_close, block, chains
from torch import nn

STORED = Path(__file__).parent / "stored"


def test_a_hook_can_look_its_module_up() -> None:
    model, seen = block(), []
    names = {module: name for name, module in model.named_modules()}
    for module in model:
        module.register_forward_hook(lambda module, *_: seen.append(names[module]))
    fuse(model)(torch.randn(4, 6))
    assert seen == ["0", "1", "2", "3", "4"]


def test_apply_meets_the_exact_types() -> None:
    fused, seen = fuse(block()), []
    assert fused.apply(lambda module: seen.append(type(module))) is fused
    assert seen == [nn.LayerNorm, nn.Linear, nn.Mish, nn.BatchNorm1d, nn.SiLU, nn.Sequential]


def test_a_loading_hook_outlives_the_fused_model() -> None:
    model, seen = block(), []
    fuse(model).register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
    gc.collect()
    model.load_state_dict(model.state_dict())
    assert seen == [model]


@pytest.mark.parametrize("remove", [lambda m: m.pop(1), lambda m: m.__delitem__(slice(1, 2))])
def test_removing_a_layer_leaves_the_model_unfused(remove: Any) -> None:
    model, x = block().eval(), torch.randn(4, 6)
    remove(fused := fuse(model))
    assert list(map(type, model)) == [nn.LayerNorm, nn.Mish, nn.BatchNorm1d, nn.SiLU]
    assert_close(fused(x), model(x))


def test_compiling_either_in_place_leaves_the_other() -> None:
    model, x, graphs = block().eval(), torch.randn(4, 6), []
    expected = model(x)

    def backend(graph: Any, _: Any) -> Any:
        return lambda *inputs: graphs.append(graph) or graph(*inputs)

    outer = type("Outer", (nn.Sequential,), {"forward": lambda m, x: m[0](x)})(model)
    outer.compile(backend=backend)
    assert_close(fuse(outer)(x), expected)
    assert not graphs
    outer = type(outer)(model)
    (fused := fuse(outer)).compile(backend=backend)
    outer(x)
    assert not graphs
    assert_close(fused(x), expected)
    assert graphs


def test_copies_are_fused_and_independent() -> None:
    fused, x, file = fuse(block().eval()), torch.randn(4, 6), io.BytesIO()
    before = fused(x)
    torch.save(fused, file)
    copies = copy.deepcopy(fused), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    copy.copy(fused).training = True
    assert not fused.training
    fused[0].weight.zero_()
    for other in copies:
        assert torch.equal(other(x), before)
        assert chains(other) == chains(fused) != []


@pytest.mark.parametrize("path", sorted(STORED.glob("*.pickle")), ids=lambda path: path.name)
def test_the_pickle_of_each_release_opens(path: Path) -> None:
    """Each has a strict fused ReLU and Tanh, a SyncBatchNorm of 2 channels with ReLU, and steps."""
    fused, norm, steps = pickle.loads(path.read_bytes())
    x = torch.randn(4, 2)
    assert_close(fused(x), x.relu().tanh())
    assert (chains(fused), report(fused).left) == (["relu tanh"], [])
    with pytest.raises(nf.UnsupportedError):
        fused(x.double())
    assert type(norm) is SyncBatchNorm
    assert_close(norm(x), torch.batch_norm(x, *[None] * 4, True, 0, 1e-5, False).relu())
    assert nf.run(np.float32([-2, 3]), steps).tolist() == [-3]
