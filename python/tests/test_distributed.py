"""SyncBatchNorm and DistributedDataParallel, in gloo processes on the loopback interface."""

import copy
import datetime
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import normfuse as nf
import pytest
import torch
import torch.distributed as dist
from normfuse.torch import SyncBatchNorm, fuse, report
from support import Model, assert_close, assert_same_tensors, chains, randomized, train_step
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.usefixtures("training")

OPTIONS = [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]


def pair(
    options: dict[str, Any], activation: nn.Module, **ours: Any
) -> tuple[nn.Module, nn.Module]:
    theirs = randomized(nn.BatchNorm2d(5, **options))
    norm = SyncBatchNorm(5, **options, **ours, activation=activation)
    norm.load_state_dict(theirs.state_dict())
    return norm, nn.Sequential(theirs, activation)


def share(batch: Tensor, sizes: tuple[int, ...], group: Any) -> Tensor:
    return batch.split(sizes)[dist.get_rank(group)]


def total(tensor: Tensor, group: Any) -> Tensor:
    dist.all_reduce(tensor := tensor.clone(), group=group)
    return tensor


def check_layer(sizes: tuple[int, ...], group: Any) -> None:
    """Against one process with the whole batch, in float64."""
    for index, options in enumerate(OPTIONS):
        norm, exact = pair(options, nn.SiLU(), process_group=group)
        exact.double()
        for plane in ((3, 4), (1, 1)):  # with the second, a process may have one value a channel
            x, dy = torch.randn(2, sum(sizes), 5, *plane)
            x = x + 10 + torch.arange(sum(sizes)).view(-1, 1, 1, 1)
            if index % 2:
                x = x.contiguous(memory_format=torch.channels_last)
            own, whole = share(x, sizes, group).requires_grad_(), x.double().requires_grad_()
            y, expected = norm(own), exact(whole)
            dx, *ours = torch.autograd.grad(y, [own, *norm.parameters()], share(dy, sizes, group))
            theirs = torch.autograd.grad(expected, [whole, *exact.parameters()], dy.double())
            assert_close(y, share(expected, sizes, group))
            assert_close(dx, share(theirs[0], sizes, group))
            summed = [total(gradient, group) for gradient in ours]
            for mine, other in zip(
                (*summed, *norm.buffers()), (*theirs[1:], *exact.buffers()), strict=True
            ):
                assert_close(mine, other)


def check_double_backward(sizes: tuple[int, ...], group: Any) -> None:
    norm, exact = pair({}, nn.SiLU(), process_group=group)
    x, found = torch.randn(sum(sizes), 5, 3, 2), []
    for module, given in ((norm, share(x, sizes, group)), (exact.double(), x.double())):
        y = module(given.requires_grad_())
        (slope,) = torch.autograd.grad(y.sin().sum(), given, create_graph=True)
        found += torch.autograd.grad(slope.square().sum(), given)
    assert_close(found[0], share(found[1], sizes, group), 1e-3)


def check_data_parallel(sizes: tuple[int, ...], group: Any, route: Callable[..., Any]) -> None:
    layers = [nn.Linear(6, 8), nn.RMSNorm(8, 0.1), nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()]
    tail = Model(lambda m, x: m.body(x), body=nn.Sequential(*layers))  # a frame for Dynamo
    exact = randomized(nn.Sequential(nn.Linear(6, 6, False), nn.BatchNorm1d(6), tail))
    model = SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(exact), group)
    parallel = route(model, {"process_group": group, "bucket_cap_mb": 1e-4})
    runs = (parallel, exact.double())
    optimizers = [torch.optim.SGD(run.parameters(), 0.01) for run in runs]
    for _ in range(3):
        x = torch.randn(sum(sizes), 6)
        y = parallel(share(x, sizes, group))
        assert "Chain" in y.grad_fn.name()
        (y.square().sum() * len(sizes)).backward()
        exact(x.double()).square().sum().backward()
        for mine, other in zip(model.parameters(), exact.parameters(), strict=True):
            assert_close(mine.grad, other.grad, 1e-4)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for key, value in exact.state_dict().items():
        assert_close(model.state_dict()[key], value, 1e-4)


def fused_in_parallel(model: nn.Module, options: dict[str, Any]) -> nn.Module:
    return DistributedDataParallel(fuse(model), **options)


def parallel_and_fused(model: nn.Module, options: dict[str, Any]) -> nn.Module:
    return fuse(DistributedDataParallel(model, **options))


def compiled_in_parallel(model: nn.Module, options: dict[str, Any]) -> Any:
    dist._DEFAULT_FIRST_BUCKET_BYTES = 64  # so that Dynamo cuts even this graph into buckets
    return torch.compile(DistributedDataParallel(model, **options), backend="normfuse")


def work(rank: int, store: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    patience = datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", store.as_uri(), patience, world_size=3, rank=rank)
    two = dist.new_group([1, 2])
    for sizes, group in (((4, 0, 1), None), ((0, 5), two), ((1, 4), two)):
        if group is None or rank > 0:
            torch.manual_seed(0)
            check_layer(sizes, group)
            check_double_backward(sizes, group)
            check_data_parallel(sizes, group, fused_in_parallel)
    alone, _ = dist.new_subgroups(1)
    with pytest.raises(nf.InvalidArgumentError, match="more than 1 value"):
        SyncBatchNorm(5, process_group=alone)(torch.ones(1, 5))
    if rank > 0:
        check_data_parallel((2, 5), two, parallel_and_fused)
        check_data_parallel((2, 5), two, compiled_in_parallel)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="PyTorch has no torch.distributed")
def test_two_and_three_processes_are_one_on_the_whole_batch(tmp_path: Path) -> None:
    torch.multiprocessing.spawn(work, (tmp_path / "store",), 3)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_one_process_is_a_batch_norm(options: dict[str, Any], device: str) -> None:
    norm, theirs = (module.to(device) for module in pair(options, nn.LeakyReLU(0.3)))
    for training in (True, True, False):
        x = torch.randn(4, 5, 3, 2, device=device) + 2
        ours = train_step(norm.train(training), norm, [x])
        assert_same_tensors(ours, train_step(theirs.train(training), theirs[0], [x]))


@pytest.mark.parametrize(
    "activation",
    [
        nn.ReLU(True),
        nn.ReLU6(),
        nn.Hardtanh(-0.5, 2),
        nn.ELU(0.3),
        nn.GELU("tanh"),
        nn.Softplus(2, 1),
    ],
    ids=lambda activation: type(activation).__name__,
)
def test_an_activation_brings_its_arguments(activation: nn.Module) -> None:
    x = torch.randn(4, 5, 3, 2)
    assert_close(*(module(x) for module in pair({}, activation)))


def test_the_converter_keeps_the_tensors_the_mode_and_the_keys() -> None:
    model = nn.Sequential(nn.BatchNorm1d(5, 0.1, None), nn.Sequential(nn.SyncBatchNorm(5)).eval())
    before, x = model.state_dict(keep_vars=True), torch.randn(4, 5)
    expected = copy.deepcopy(model)(x)
    assert SyncBatchNorm.convert_sync_batchnorm(model) is model
    assert [(type(m), m.training) for m in (model[0], model[1][0])] == [
        (SyncBatchNorm, True),
        (SyncBatchNorm, False),
    ]
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)
    assert_close(model(x), expected)


def test_the_converter_refuses_to_lose_a_forward() -> None:
    own = type("Own", (nn.BatchNorm1d,), {"forward": lambda self, x: x})
    model = nn.Sequential(nn.BatchNorm1d(5), own(5))
    with pytest.raises(nf.UnsupportedError, match="forward of its own"):
        SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is nn.BatchNorm1d


def test_a_fused_model_can_be_converted() -> None:
    model = nn.Sequential(nn.BatchNorm1d(5), nn.GELU())
    SyncBatchNorm.convert_sync_batchnorm(fuse(model))(torch.randn(4, 5))
    assert sorted(chains(model)) == ["gelu", "sync_batch_norm"]
    assert type(model[0]) is SyncBatchNorm


def test_pytorchs_converter_cannot_drop_the_activation() -> None:
    assert type(nn.SyncBatchNorm.convert_sync_batchnorm(SyncBatchNorm(5))) is nn.SyncBatchNorm
    with pytest.raises(nf.UnsupportedError, match="lose its activation"):
        nn.SyncBatchNorm.convert_sync_batchnorm(SyncBatchNorm(5, activation=nn.ReLU()))


def test_bad_arguments_raise_and_move_nothing() -> None:
    for activation in (nn.PReLU(), nn.ReLU, "relu"):
        with pytest.raises(nf.UnsupportedError, match="instance of ELU"):
            SyncBatchNorm(5, activation=activation)
    norm = SyncBatchNorm(5)
    for x in (torch.ones(5), torch.ones(4, 6), torch.ones(1, 5), torch.ones(4, 5).double()):
        with pytest.raises(nf.Error):
            norm(x)
    assert_same_tensors(dict(norm.state_dict()), dict(nn.SyncBatchNorm(5).state_dict()))


@pytest.mark.parametrize("is_known", [True, False])
def test_a_model_is_fused_around_it(is_known: bool) -> None:
    model = nn.Sequential(nn.GELU(), SyncBatchNorm(5, activation=nn.ReLU()))
    fused = fuse(model if is_known else Model(lambda m, x: m.body(x), body=model), strict=True)
    fused(torch.randn(4, 5))
    assert (chains(fused), report(fused).left) == (["gelu", "sync_batch_norm"], [])


def test_a_tool_that_folds_or_replaces_it_cannot_drop_the_activation() -> None:
    def replace(layer: nn.Module, norm: SyncBatchNorm) -> None:
        nn.Sequential(layer, norm)[1] = nn.BatchNorm1d(5, norm.eps, norm.momentum)

    def fold_by_hand(layer: nn.Module, norm: SyncBatchNorm) -> None:
        layer.bias.data /= (norm.running_var + norm.eps).sqrt()

    for layer, tool in (
        (nn.Conv1d(5, 5, 1), nn.utils.fuse_conv_bn_eval),
        (nn.Linear(5, 5), nn.utils.fuse_linear_bn_eval),
        (nn.Linear(5, 5), fold_by_hand),
        (nn.Linear(5, 5), replace),
    ):
        tool(layer.eval(), SyncBatchNorm(5).eval())
        with pytest.raises(nf.UnsupportedError, match="lose its activation"):
            tool(layer, SyncBatchNorm(5, activation=nn.ReLU()).eval())
    assert SyncBatchNorm(5, 0.25, activation=nn.ReLU()).eps == 0.25


def test_a_cumulative_average_may_have_lost_its_statistics() -> None:
    ours, theirs = pair({"momentum": None}, nn.ReLU())
    for norm in (ours, theirs[0]):
        norm.running_mean = norm.running_var = None
    x = torch.randn(4, 5, 3, 3)
    assert_close(ours(x), theirs(x))
