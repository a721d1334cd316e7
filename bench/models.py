"""The five reference models as ordinary modules, at full size or cut down for tests."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class W1(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(list(shape))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.norm(x)
        return y


class W2(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.norm(x)
        return y


class W3(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convolution = nn.ConvTranspose2d(channels, 2 * channels, 3)
        self.bias = nn.Parameter(torch.randn(2 * channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = torch.mean(self.convolution(x), dim=(2, 3), keepdim=True)
        x = torch.logsumexp(x + self.bias, dim=1, keepdim=True)
        return torch.sum(x, dim=(2, 3)) * 10.0


class W4(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, features)
        self.norm = nn.GroupNorm(features // 32, features)
        self.scale = nn.Parameter(torch.randn(features))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.norm(self.linear(x))
        y = y * torch.sigmoid(y)
        y = y * self.scale
        return y * torch.sigmoid(y)


class W5(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, features)
        self.shift, self.scale = 2.0, 1.5

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu((self.linear(x) - self.shift) * self.scale)


# Each model from its input's shape; then that shape in full, and cut down.
MODELS: dict[
    str, tuple[Callable[[tuple[int, ...]], nn.Module], tuple[int, ...], tuple[int, ...]]
] = {
    "w1": (lambda shape: W1(shape[1:]), (16, 64, 256, 256), (3, 8, 40, 40)),
    "w2": (lambda shape: W2(shape[1]), (64, 64, 512, 512), (5, 6, 17, 19)),
    "w3": (lambda shape: W3(shape[1]), (16, 64, 512, 512), (3, 6, 18, 21)),
    "w4": (lambda shape: W4(shape[1]), (1024, 8192), (37, 256)),
    "w5": (lambda shape: W5(shape[1]), (1024, 8192), (37, 256)),
}


def build(name: str, device: str, *, full_size: bool) -> tuple[nn.Module, Tensor]:
    """The model and an input. Default weights and plain noise would hide most of what it does."""
    make, full, small = MODELS[name]
    shape = full if full_size else small
    torch.manual_seed(0)
    with torch.device(device), torch.no_grad():
        model = make(shape)
        for parameter_name, parameter in model.named_parameters():
            if parameter_name.startswith("norm.") or parameter_name.endswith("bias"):
                parameter.normal_(1.0, 1.0)
        planes = (*shape[:2], 1, 1) if len(shape) == 4 else (shape[0], 1)
        return model, torch.randn(shape).add_(torch.randn(planes))
