"""The five reference models as ordinary modules, at full size or cut down, and two to train."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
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


class Cnn(nn.Module):
    """Ten classes from grey pictures, by a residual block."""

    def __init__(self, width: int) -> None:
        super().__init__()

        def convolution(channels: int) -> nn.Module:
            return nn.Conv2d(channels, width, 3, padding=1, bias=False)

        self.stem = nn.Sequential(convolution(1), nn.BatchNorm2d(width), nn.ReLU(inplace=True))
        self.first = nn.Sequential(convolution(width), nn.GroupNorm(4, width), nn.SiLU())
        self.second = nn.Sequential(convolution(width), nn.BatchNorm2d(width))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * width, 10))

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        y = self.second(self.first(x))
        y += x
        logits: Tensor = self.head(y.relu_())
        return logits


class Layer(nn.Module):
    HEADS = 4

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.project(self.norm(x)).unflatten(-1, (3, self.HEADS, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        y: Tensor = x + self.mlp(x)
        return y


class Transformer(nn.Module):
    """The next ASCII letter, from up to 256 before it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.letters = nn.Embedding(128, width)
        self.places = nn.Parameter(torch.randn(256, width) / 4)
        self.layers = nn.Sequential(Layer(width), Layer(width))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layers(self.letters(x) + self.places[: x.shape[1]]))
        return logits


def kept_bytes(call: Callable[[], object]) -> int:
    """Of the memory that the call saves for backward."""
    sizes = {}

    def pack(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        call()
    return sum(sizes.values())
