"""Three public models, each with real input: a photograph or a few sentences."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

NAMES = ("resnet18", "resnet18-channels-last", "distilgpt2", "t5-small")

TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, "
    "must be in want of a wife. However little known the feelings or views of such a man may be "
    "on his first entering a neighbourhood, this truth is so well fixed in the minds of the "
    "surrounding families, that he is considered the rightful property of some one or other of "
    "their daughters."
)


@dataclass
class Case:
    model: nn.Module
    logits: Callable[[Callable[..., Any]], Tensor]  # of the model, or of a stand-in for it


def _resnet(name: str, device: str) -> Case:
    import timm
    from PIL import Image
    from sklearn.datasets import load_sample_image

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photographs = (load_sample_image(file) for file in ("china.jpg", "flower.jpg"))
    x = torch.stack([transform(Image.fromarray(photograph)) for photograph in photographs])
    layout = torch.channels_last if name.endswith("last") else torch.contiguous_format
    x = x.to(device, memory_format=layout)
    return Case(model.to(device, memory_format=layout), lambda run: run(x))


def _transformer(name: str, device: str) -> Case:
    import transformers

    is_t5 = name == "t5-small"
    kind = transformers.T5ForConditionalGeneration if is_t5 else transformers.GPT2LMHeadModel
    path = "google-t5/t5-small" if is_t5 else "distilbert/distilgpt2"
    model = kind.from_pretrained(path)
    ids = transformers.AutoTokenizer.from_pretrained(path)(TEXT, return_tensors="pt").input_ids
    inputs = dict.fromkeys(("input_ids", "decoder_input_ids")[: 1 + is_t5], ids.to(device))
    return Case(model.eval().to(device), lambda run: run(**inputs, use_cache=False).logits)


def load(name: str, device: str) -> Case:
    """Raises ImportError or OSError where a package or the weights can't be had."""
    return (_resnet if name.startswith("resnet") else _transformer)(name, device)
