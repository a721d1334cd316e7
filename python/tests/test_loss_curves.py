"""Small models learn real data as they do in stock PyTorch."""

import copy
import pydoc_data.topics
from collections.abc import Callable
from typing import Any

import models
import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import fuse
from support import compiled
from torch import Tensor, nn

STEPS = 200
LAST = 20

Batches = list[tuple[Tensor, Tensor]]


def digits() -> tuple[nn.Module, Batches]:
    data = pytest.importorskip("sklearn.datasets").load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(data.target)
    picks = torch.randint(len(labels), (STEPS, 32))
    return models.Cnn(width=8), [(images[pick], labels[pick]) for pick in picks]


def text() -> tuple[nn.Module, Batches]:
    letters = torch.tensor(
        list("".join(pydoc_data.topics.topics.values()).encode("ascii", "ignore"))
    )
    windows = letters[torch.randint(len(letters) - 33, (STEPS, 8, 1)) + torch.arange(33)]
    return models.Transformer(width=32), [(batch[:, :-1], batch[:, 1:]) for batch in windows]


def losses(model: nn.Module, batches: Batches, device: str) -> Tensor:
    optimizer, found = torch.optim.AdamW(model.parameters(), 2e-3), []
    for x, target in batches:
        loss = F.cross_entropy(model(x.to(device)).flatten(0, -2), target.to(device).flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
    return torch.stack(found)


@pytest.mark.usefixtures("training", "lone_layers_are_ours")
@pytest.mark.parametrize("route", [fuse, pytest.param(compiled, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("task", "norms"), [(digits, 3), (text, 5)], ids=["cnn", "transformer"])
def test_the_loss_follows_pytorchs(
    task: Callable[[], tuple[nn.Module, Batches]],
    norms: int,
    route: Callable[[nn.Module], Any],
    device: str,
    backward_calls: list[Any],
) -> None:
    model, batches = task()
    ours = losses(route(copy.deepcopy(model).to(device)), batches, device)
    theirs = losses(model.to(device), batches, device)
    last = theirs[-LAST:].mean()
    difference = abs(ours[-LAST:].mean() / last - 1)
    print(f"the loss fell from {theirs[0]:.4f} to {last:.4f}; ours differs by {difference:.1e}")
    assert last < 0.6 * theirs[0]
    assert difference <= 0.02
    assert sum(call.steps.count("_norm") for call in backward_calls) == norms * STEPS
