"""More rows of whole_models.py: training steps so small that a GPU waits for the host."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from race import Case
from torch import Tensor, nn
from whole_model_table import CLASSES, LAYERS, Row, Size, class_loss, tokens

BATCH = 8
TOKENS = 128
VOCABULARY = 4096


def _language_loss(model: Any, ids: Tensor) -> Any:
    return model(ids, labels=ids).loss


def language_model(name: str, settings: dict[str, Any], _: Size) -> Case:
    import transformers

    kind = getattr(transformers, name)
    model = kind(kind.config_class(vocab_size=VOCABULARY, **settings))
    return Case(model, tokens(VOCABULARY, BATCH, TOKENS), _language_loss, trains=True)


def encoder(size: Size) -> Case:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return Case(
        nn.TransformerEncoder(layer, LAYERS),
        lambda: [size.randn(BATCH, TOKENS, 256), size.randn(BATCH, TOKENS, 256)],
        lambda model, x, target: F.mse_loss(model(x).float(), target.float()),
        trains=True,
    )


def classifier(name: str, settings: dict[str, Any], size: Size) -> Case:
    import timm

    return Case(
        timm.create_model(name, **settings),
        lambda: [size.randn(BATCH, 3, 224, 224), torch.randint(CLASSES, (BATCH,))],
        class_loss,
        trains=True,
    )


def segformer(size: Size) -> Case:
    import transformers

    config = transformers.SegformerConfig(num_labels=CLASSES, drop_path_rate=0.0)
    return Case(
        transformers.SegformerForImageClassification(config),
        lambda: [size.randn(BATCH, 3, 128, 128), torch.randint(CLASSES, (BATCH,))],
        lambda model, x, labels: model(x, labels=labels).loss,
        trains=True,
    )


def unet(size: Size) -> Case:
    import diffusers

    model = diffusers.UNet2DModel(
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(64, 128),
        layers_per_block=1,
    )
    return Case(
        model,
        lambda: [size.randn(BATCH, 3, 32, 32), torch.randint(1000, (BATCH,))],
        lambda model, x, time: F.mse_loss(model(x, time).sample.float(), x.float()),
        trains=True,
    )


def _language(description: str, name: str, **settings: Any) -> Row:
    return Row(f"{description}, {BATCH} x {TOKENS} tokens", partial(language_model, name, settings))


def _vision(description: str, name: str, **settings: Any) -> Row:
    return Row(f"{description}, batch {BATCH}", partial(classifier, name, settings))


_LLAMA = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}

ROWS = {
    "s-encoder": Row(f"nn.TransformerEncoder of width 256, {BATCH} x {TOKENS} tokens", encoder),
    "s-distilbert": _language("DistilBERT", "DistilBertForMaskedLM", n_layers=LAYERS),
    "s-bart": _language("BART", "BartForConditionalGeneration", encoder_layers=2, decoder_layers=2),
    "s-llama": _language(
        "Llama of width 512", "LlamaForCausalLM", num_hidden_layers=LAYERS, **_LLAMA
    ),
    "s-convnext": _vision("ConvNeXt tiny of five blocks", "convnext_tiny", depths=(1, 1, 2, 1)),
    "s-resnet": _vision("ResNet-18", "resnet18"),
    "s-vit": _vision("ViT tiny", "vit_tiny_patch16_224", depth=LAYERS),
    "s-swin": _vision(
        "Swin tiny of eight blocks",
        "swin_tiny_patch4_window7_224",
        depths=(2, 2, 2, 2),
        drop_path_rate=0.0,
    ),
    "s-mixer": _vision("MLP-Mixer S/16", "mixer_s16_224"),
    "s-segformer": Row(f"SegFormer B0, {BATCH} x 128 x 128", segformer),
    "s-unet": Row(f"a UNet of widths 64 and 128, {BATCH} x 32 x 32", unet),
}
