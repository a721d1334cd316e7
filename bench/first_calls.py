"""Models with random weights whose first call is timed, each with the way to call it."""

import functools
from collections.abc import Callable
from typing import Any

import models
import torch
from torch import nn

Case = tuple[nn.Module, Callable[[Any], object]]


def _reference(name: str, device: str) -> Case:
    model, x = models.build(name, device, full_size=device == "cuda")
    return model, lambda run: run(x)


def _llama(device: str, *, generates: bool) -> Case:
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=1000, num_hidden_layers=32, **sizes)
    ids = torch.randint(1000, (1, 64), device=device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "pad_token_id": 0}
    model = transformers.LlamaForCausalLM(config).eval().to(device)
    return model, lambda run: run.generate(**inputs, **options) if generates else run(**inputs)


def _efficientnet(device: str) -> Case:
    import timm

    x = torch.randn(2, 3, 224, 224, device=device)
    return timm.create_model("efficientnet_b0").eval().to(device), lambda run: run(x)


def _unet(device: str) -> Case:
    import diffusers

    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64, 128, 128), cross_attention_dim=64
    )
    x, text = torch.randn(1, 4, 32, 32, device=device), torch.randn(1, 8, 64, device=device)
    return model.eval().to(device), lambda run: run(x, 10, text)


MODELS: dict[str, Callable[[str], Case]] = {
    **{name: functools.partial(_reference, name) for name in ("w2", "w4")},
    "llama": functools.partial(_llama, generates=False),
    "llama-generate": functools.partial(_llama, generates=True),
    "efficientnet": _efficientnet,
    "unet": _unet,
}
UNLIKE_BLOCKS = ("efficientnet", "unet")
