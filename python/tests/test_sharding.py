"""FSDP2 and tensor parallelism, in two gloo processes on the loopback interface."""

import copy
import datetime
import os
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from normfuse.torch import fuse
from support import Model, assert_close, chains, randomized
from torch import Tensor, nn


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.act = nn.RMSNorm(8), nn.SiLU()
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        return x + self.down(self.act(self.gate(h)) * self.up(h))


def layers_in_turn(m: Model, x: Tensor) -> Tensor:
    for layer in m.layers:
        x = layer(x)
    return m.norm(x)


def sharded(model: Any, mesh: Any) -> nn.Module:
    from torch.distributed.fsdp import fully_shard

    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def tensor_parallel(model: Any, mesh: Any) -> nn.Module:
    from torch.distributed.tensor import parallel

    for layer in model.layers:
        plan = dict.fromkeys(("gate", "up"), parallel.ColwiseParallel())
        parallel.parallelize_module(layer, mesh, plan | {"down": parallel.RowwiseParallel()})
    return model


def check(tool: Any, fuses_first: bool, mesh: Any) -> None:
    torch.manual_seed(0)
    layers = nn.ModuleList(Layer() for _ in range(3))
    plain = randomized(Model(layers_in_turn, layers=layers, norm=nn.LayerNorm(8)))
    model, plain = copy.deepcopy(plain), tool(plain, mesh)
    model = tool(fuse(model), mesh) if fuses_first else fuse(tool(model, mesh))
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, foreach=False) for m in (model, plain)]
    for _ in range(3):
        x, results = torch.randn(4, 8), []
        for module, optimizer in zip((model, plain), optimizers, strict=True):
            results.append(module(x))
            optimizer.zero_grad()
            results[-1].sin().sum().backward()
            optimizer.step()
        assert_close(*results, 1e-4)
        assert sum("rms_norm" in chain for chain in chains(model)) == 3
        assert sum("silu" in chain for chain in chains(model)) == 3
    for mine, other in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(*(p.to_local() if hasattr(p, "to_local") else p for p in (mine, other)), 1e-4)


def work(rank: int, store: Path) -> None:
    from torch.distributed.device_mesh import init_device_mesh

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    patience = datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", store.as_uri(), patience, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    for tool in (sharded, tensor_parallel):
        for fuses_first in (False, True):
            check(tool, fuses_first, mesh)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="PyTorch has no torch.distributed")
def test_a_model_is_fused_before_or_after_it_is_sharded(tmp_path: Path) -> None:
    torch.multiprocessing.spawn(work, (tmp_path / "store",), 2)
