"""The rows of whole_models.py: public architectures with random weights, and few layers.

The sizes are those on CUDA, and smaller ones on the CPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from race import Case, vary_constants
from torch import Tensor, nn

LAYERS = 4
CLASSES = 1000


@dataclass(frozen=True)
class Size:
    dtype: torch.dtype
    is_full: bool

    def pick(self, full: int, small: int) -> int:
        return full if self.is_full else small

    def randn(self, *shape: int, channels_last: bool = False) -> Tensor:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        return torch.randn(shape).to(self.dtype, memory_format=layout)


def tokens(vocabulary: int, batch: int, length: int) -> Callable[[], list[Any]]:
    return lambda: [torch.randint(vocabulary, (batch, length))]


def _next_token_loss(model: Any, ids: Tensor) -> Any:
    return model(ids, labels=ids, use_cache=False).loss


def class_loss(model: Any, x: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(x).float(), labels)


def llama(size: Size) -> Case:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=size.pick(128256, 8016),
        hidden_size=size.pick(2048, 512),
        intermediate_size=size.pick(8192, 2048),
        num_hidden_layers=LAYERS,
        num_attention_heads=size.pick(32, 8),
        num_key_value_heads=size.pick(8, 2),
        tie_word_embeddings=True,
    )
    inputs = tokens(config.vocab_size, 2, size.pick(2048, 256))
    return Case(transformers.LlamaForCausalLM(config), inputs, _next_token_loss, trains=True)


def qwen(size: Size, *, one_token: bool = False) -> Case:
    import transformers

    config = transformers.Qwen3Config(
        vocab_size=size.pick(151936, 9496),
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=LAYERS,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
    )
    shape = (1, 1) if one_token else (size.pick(8, 1), size.pick(2048, 256))
    return Case(
        transformers.Qwen3ForCausalLM(config),
        tokens(config.vocab_size, *shape),
        lambda model, ids: model(ids, use_cache=False, logits_to_keep=1).logits,
    )


def bert(size: Size) -> Case:
    import transformers

    config = transformers.BertConfig(num_hidden_layers=LAYERS, num_labels=9)
    shape = (size.pick(32, 2), size.pick(512, 128))
    return Case(
        transformers.BertForTokenClassification(config),
        lambda: [torch.randint(config.vocab_size, shape), torch.randint(9, shape)],
        lambda model, ids, labels: model(ids, labels=labels).loss,
        trains=True,
    )


def _decode(model: Any, ids: Tensor) -> Any:
    """Takes given tokens one at a time, so that a near tie can't lead two contenders apart."""
    cache = None
    for token in torch.split(ids, 1, dim=1):
        output = model(token, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
    return output.logits


def gpt2(size: Size, *, decodes: bool = False) -> Case:
    import transformers

    config = transformers.GPT2Config(
        n_layer=LAYERS, vocab_size=size.pick(50257, 3141), bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    if decodes:
        return Case(model, tokens(config.vocab_size, 1, 8), _decode)
    inputs = tokens(config.vocab_size, size.pick(4, 1), size.pick(1024, 256))
    autocast = None if size.dtype == torch.float32 else size.dtype
    return Case(model, inputs, _next_token_loss, trains=True, autocast=autocast)


def t5(size: Size) -> Case:
    import transformers

    sizes = {"d_model": 768, "d_ff": 2048, "num_heads": 12, "num_layers": LAYERS}
    config = transformers.T5Config(feed_forward_proj="gated-gelu", **sizes)
    return Case(
        transformers.T5EncoderModel(config),
        tokens(config.vocab_size, size.pick(32, 1), 512),
        lambda model, ids: model(ids).last_hidden_state,
    )


def whisper(size: Size) -> Case:
    import transformers

    config = transformers.WhisperConfig(
        d_model=size.pick(768, 384),
        encoder_ffn_dim=size.pick(3072, 1536),
        encoder_attention_heads=size.pick(12, 6),
        encoder_layers=LAYERS,
        decoder_layers=1,
    )
    return Case(
        transformers.WhisperModel(config).encoder,
        lambda: [size.randn(size.pick(16, 1), 80, 3000)],
        lambda model, x: model(x).last_hidden_state,
    )


def resnet(size: Size) -> Case:
    import timm

    batch = size.pick(64, 4)
    return Case(
        timm.create_model("resnet26").to(memory_format=torch.channels_last),
        lambda: [
            size.randn(batch, 3, 224, 224, channels_last=True),
            torch.randint(CLASSES, (batch,)),
        ],
        class_loss,
        trains=True,
    )


def classifier(name: str, size: Size, *, channels_last: bool = False) -> Case:
    import timm

    model = timm.create_model(name)
    if channels_last:
        model.to(memory_format=torch.channels_last)
    shape = (size.pick(256, 4), 3, 224, 224)
    return Case(model, lambda: [size.randn(*shape, channels_last=channels_last)])


def efficientnet(size: Size) -> Case:
    """With the initial running statistics, its input would fade away on the way."""
    case = classifier("efficientnet_b0", size, channels_last=True)
    vary_constants(case.model)
    torch.optim.swa_utils.update_bn([torch.randn(8, 3, 224, 224)], case.model)
    return case


def vae_decoder(size: Size) -> Case:
    import diffusers

    whole = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    side = size.pick(128, 8)
    decoder = whole.decoder.to(memory_format=torch.channels_last)
    return Case(decoder, lambda: [size.randn(1, 4, side, side, channels_last=True)])


def dit(size: Size) -> Case:
    import diffusers

    batch, side = size.pick(16, 1), size.pick(64, 32)
    return Case(
        diffusers.DiTTransformer2DModel(num_layers=LAYERS, sample_size=side, out_channels=8),
        lambda: [size.randn(batch, 4, side, side), *torch.randint(CLASSES, (2, batch))],
        lambda model, x, time, labels: model(x, time, labels).sample,
    )


def unet(size: Size) -> Case:
    import diffusers

    model = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(320, 640),
        layers_per_block=1,
        cross_attention_dim=768,
    )
    batch, side = size.pick(8, 1), size.pick(64, 16)
    return Case(
        model,
        lambda: [
            size.randn(batch, 4, side, side),
            torch.randint(1000, (batch,)),
            size.randn(batch, 77, 768),
        ],
        lambda model, x, time, text: model(x, time, text).sample,
    )


def mlp(size: Size) -> Case:
    width, rows = size.pick(4096, 1024), size.pick(4096, 256)
    blocks = [(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(LAYERS)]
    model = nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(width, width))
    return Case(model, lambda: [size.randn(rows, width)], rounding=2.0**-14)


@dataclass(frozen=True)
class Row:
    description: str
    build: Callable[[Size], Case]
    gigabytes: float = 4
    """About what a step needs on CUDA in f32."""
    has_liger: bool = False
    is_f32: bool = False


# fmt: off
ROWS = {
    "llama-train": Row("Llama 3.2 1B's width and vocabulary, 2 x 2048 tokens", llama, 26, True),
    "qwen3": Row("Qwen3 0.6B's width, 8 x 2048 tokens", qwen, 9, True),
    "qwen3-token": Row("the same, one token", partial(qwen, one_token=True), has_liger=True),
    "bert-train": Row("BERT base with dropout, 32 x 512 tokens", bert),
    "resnet-train": Row("ResNet-26, channels-last, batch 64", resnet),
    "convnext": Row("ConvNeXt atto, batch 256", partial(classifier, "convnext_atto")),
    "vit": Row("ViT small, batch 256", partial(classifier, "vit_small_patch16_224")),
    "vae-decoder": Row("Stable Diffusion's, 1024 x 1024, channels-last", vae_decoder, 10),
    "dit": Row("DiT XL's width, 16 x 1024 tokens", dit),
    "gpt2-train": Row("GPT-2 with dropout, f32 weights under autocast, 4 x 1024 tokens", gpt2, 8),
    "gpt2-decode": Row("GPT-2, 8 tokens one by one with a KV cache", partial(gpt2, decodes=True)),
    "t5": Row("T5 1.1 base's encoder, 32 x 512 tokens", t5),
    "whisper": Row("Whisper small's encoder, 16 x 30 s", whisper),
    "unet": Row("two levels of Stable Diffusion's UNet, 8 x 64 x 64", unet),
    "efficientnet": Row("EfficientNet B0, channels-last, batch 256", efficientnet, 6),
    "mlp-f32": Row("Linear, LayerNorm and GELU in f32, 4096 x 4096", mlp, 2, is_f32=True),
}
# fmt: on


def make(row: Row, dtype: torch.dtype, device: str) -> Case:
    size = Size(torch.float32 if row.is_f32 else dtype, is_full=device == "cuda")
    case = row.build(size)
    vary_constants(case.model)
    case.model.train(case.trains)
    nn.Module.to(case.model, torch.float32 if case.autocast else size.dtype)  # Diffusers' own warns
    return case
