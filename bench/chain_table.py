"""The rows of chains.py: each chain with its inputs, at a model's widths."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import chain_spellings as spelled
import torch
from normfuse.torch import functional
from torch import Tensor

N = -1  # in a shape, the row's batch


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    values: Literal["normal", "near one", "mask", "padding", "labels"] = "normal"
    dtype: torch.dtype = torch.bfloat16
    channels_last: bool = False
    has_gradient: bool = True
    classes: int = 0

    def describe(self, batch: int) -> str:
        shape = " x ".join(str(batch if size == N else size) for size in self.shape)
        is_number = self.values not in ("labels", "padding")
        dtype = str(self.dtype).removeprefix("torch.") if is_number else self.values
        notes = " channels-last" * self.channels_last + " constant" * (not self.has_gradient)
        return f"{shape} {dtype}{notes}"

    def make(self, batch: int, device: str) -> Tensor:
        shape = [batch if size == N else size for size in self.shape]
        if self.values == "labels":
            return torch.randint(self.classes, shape, device=device)
        if self.values == "padding":  # at least half of each row is not
            ends = torch.randint(shape[-1] // 2, shape[-1], (*shape[:-1], 1), device=device)
            return torch.arange(shape[-1], device=device) >= ends
        values = torch.randn(shape, device=device)
        if self.values == "near one":
            values = (0.25 * values).exp()
        elif self.values == "mask":
            values = torch.full_like(values, torch.finfo(self.dtype).min).triu(1)
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return values.to(self.dtype, memory_format=layout).requires_grad_(self.has_gradient)


@dataclass(frozen=True)
class Row:
    name: str
    model: str
    function: Callable[..., Tensor | tuple[Tensor, ...]]
    batch: int
    inputs: list[Input]
    is_random: bool = False
    has_backward: bool = True
    ours: Callable[..., Tensor | tuple[Tensor, ...]] | None = None
    """The same by `functional`, where PyTorch has no spelling of a step for `fuse` to find."""
    source: str = ""
    """Of a random row's function."""


def data(*shape: int) -> Input:
    return Input(shape)


def image(*shape: int) -> Input:
    return Input(shape, channels_last=True)


def weight(*shape: int) -> Input:
    return Input(shape, "near one")


def mask(*shape: int) -> Input:
    return Input(shape, "mask", has_gradient=False)


def constant(given: Input) -> Input:
    return replace(given, has_gradient=False)


def in_f32(*given: Input) -> list[Input]:
    return [replace(each, dtype=torch.float32) for each in given]


def affine(width: int) -> list[Input]:
    return [weight(width), data(width)]


def batch_norm(channels: int) -> list[Input]:
    return [constant(data(channels)), constant(weight(channels)), *affine(channels)]


# fmt: off
ROWS = [
    Row("llama-rms", "Llama 3 8B", spelled.llama_rms_norm, 16384, [data(N, 4096), weight(4096)]),
    Row("add-rms", "Qwen2.5 7B", spelled.add_rms_norm, 16384,
        [data(N, 3584), data(N, 3584), weight(3584)]),
    Row("gemma-rms", "Gemma 2 2B", spelled.gemma_rms_norm, 16384, [data(N, 2304), data(2304)]),
    Row("rms-add", "OLMo 2 13B", spelled.olmo_rms_norm_add, 8192,
        [data(N, 5120), data(N, 5120), weight(5120)]),
    Row("head-rms", "Qwen3 8B", spelled.llama_rms_norm, 16384, [data(N, 32, 128), weight(128)]),
    Row("cohere-ln", "Command R", spelled.cohere_layer_norm, 8192, [data(N, 8192), weight(8192)]),
    Row("gate-rms", "Mamba-2 2.7B", spelled.mamba_gated_rms_norm, 8192,
        [data(N, 5120), data(N, 5120), weight(5120)]),
    Row("rms-gate", "Qwen3-Next", spelled.rms_norm_then_gate, 8192,
        [data(N, 32, 128), data(N, 32, 128), weight(128)]),
    Row("add-ln", "BERT large", spelled.add_layer_norm, 32768,
        [data(N, 1024), data(N, 1024), *affine(1024)]),
    Row("f32-add-ln", "GPT-2 large, mixed precision", spelled.f32_residual_layer_norm, 16384,
        [data(N, 1280), *in_f32(data(N, 1280), *affine(1280))]),
    Row("swiglu", "Llama 3 8B", spelled.swiglu, 4096, [data(N, 14336), data(N, 14336)]),
    Row("geglu", "Gemma 2 2B", spelled.tanh_geglu, 4096, [data(N, 9216), data(N, 9216)]),
    Row("bias-gelu", "BERT large", spelled.bias_gelu, 16384, [data(N, 4096), data(4096)]),
    Row("gpt2-gelu", "GPT-2", spelled.gpt2_gelu, 16384, [data(N, 3072)]),
    Row("relu2", "Nemotron Mini 4B", spelled.squared_relu, 8192, [data(N, 9216)]),
    Row("mask-softmax", "GPT-2 medium", spelled.masked_softmax, 16,
        [data(N, 16, 512, 512), mask(N, 1, 512, 512)]),
    Row("cap-softmax", "Gemma 2 2B", spelled.capped_softmax, 8,
        [data(N, 8, 1024, 1024), mask(N, 1, 1024, 1024)]),
    Row("router", "Qwen3 30B-A3B", spelled.router_softmax, 131072, [data(N, 128)]),
    Row("rms-rope", "Qwen3 8B", spelled.rms_norm_rope, 16384,
        [data(N, 32, 128), weight(128), constant(data(N, 1, 128)), constant(data(N, 1, 128))]),
    Row("heads-rope", "Qwen3 8B, with its transpose", spelled.qwen_heads, 8,
        [data(N, 2048, 32, 128), weight(128), *[constant(data(N, 2048, 128))] * 2]),
    Row("rope-positions", "Llama 3 8B, served", spelled.rope_at_positions, 16384,
        [data(N, 32, 128), *[constant(data(8192, 64))] * 2, Input((N, 1), "labels", classes=8192)],
        ours=functional.rope),
    Row("fill-softmax", "DistilBERT", spelled.masked_fill_softmax, 32,
        [data(N, 12, 512, 512), Input((N, 1, 1, 512), "padding")]),
    Row("causal-softmax", "GPT-2 medium", spelled.causal_softmax, 16, [data(N, 16, 512, 512)]),
    Row("cap-argmax", "Gemma 2 2B", spelled.greedy_token, 512, [data(N, 256000)],
        has_backward=False),
    Row("add-rms-fp8", "Llama 3 8B, served", spelled.add_rms_norm_fp8, 16384,
        [data(N, 4096), data(N, 4096), weight(4096)], has_backward=False),
    Row("swiglu-fp8", "DeepSeek V3", spelled.swiglu_fp8_groups, 4096,
        [data(N, 18432), data(N, 18432)], has_backward=False),
    Row("dropout-add-ln", "BERT large", spelled.dropout_add_layer_norm, 32768,
        [data(N, 1024), data(N, 1024), *affine(1024)], is_random=True),
    Row("cross-entropy", "Llama 3", spelled.cross_entropy, 1024,
        [data(N, 128256), Input((N,), "labels", classes=128256)]),
    Row("odd-entropy", "GPT-2", spelled.cross_entropy, 2048,
        [data(N, 50257), Input((N,), "labels", classes=50257)]),
    Row("cap-logits", "Gemma 2 2B", spelled.capped_logits, 256, [data(N, 256000)]),
    Row("bias-softplus", "Mamba 2.8B", spelled.time_step, 4,
        [data(N, 5120, 2048), *in_f32(data(5120))]),
    Row("mix-experts", "DeepSeek V2 Lite", spelled.mix_experts, 4096,
        [data(N, 6, 2048), *in_f32(weight(N, 6))]),
    Row("mean-tokens", "Sentence-BERT", spelled.mean_of_tokens, 256,
        [data(N, 384, 768), Input((N, 384), "padding")]),

    Row("adaln", "FLUX.1", spelled.adaptive_layer_norm, 4,
        [data(N, 4096, 3072), data(N, 3072), data(N, 3072)]),
    Row("gate-adaln", "DiT XL", spelled.gated_add_adaln, 32,
        [data(N, 1024, 1152), data(N, 1024, 1152), *[data(N, 1152)] * 3]),
    Row("pairs-rope", "FLUX.1", spelled.interleaved_rope, 4,
        [data(N, 4608, 24, 128), *in_f32(*[constant(data(4608, 128))] * 2)]),
    Row("time-gn-silu", "SDXL's UNet", spelled.time_group_norm_silu, 16,
        [image(N, 640, 64, 64), data(N, 640), *affine(640)]),
    Row("gn-silu", "Stable Diffusion's VAE", spelled.group_norm_silu, 4,
        [data(N, 256, 256, 256), *affine(256)]),
    Row("film-gn-silu", "ADM", spelled.scale_shift_group_norm, 32,
        [data(N, 384, 64, 64), data(N, 384, 1, 1), data(N, 384, 1, 1), *affine(384)]),
    Row("chunk-geglu", "SDXL's UNet", spelled.chunked_geglu, 4, [data(N, 4096, 5120)]),
    Row("channel-rms-silu", "Wan 2.1's VAE", spelled.channel_rms_norm_silu, 4,
        [data(N, 192, 4, 120, 208), weight(192, 1, 1, 1)]),

    Row("short-ln", "Swin T", spelled.layer_norm, 401408, [data(N, 96), *affine(96)]),
    Row("window-softmax", "Swin T", spelled.biased_softmax, 8192,
        [data(N, 3, 49, 49), data(3, 49, 49)]),
    Row("head-ln", "ViT-22B's queries", spelled.layer_norm, 32768, [data(N, 16, 64), *affine(64)]),
    Row("quick-gelu", "CLIP ViT-L", spelled.quick_gelu, 16384, [data(N, 4096)]),
    Row("scale-add-ln", "DINOv2 L", spelled.layer_scale_norm, 128,
        [data(N, 257, 1024), data(N, 257, 1024), weight(1024), *affine(1024)]),
    Row("channel-ln", "SAM's neck", spelled.channels_first_layer_norm, 32,
        [data(N, 256, 64, 64), *affine(256)]),
    Row("class-softmax", "SegFormer on Cityscapes", spelled.class_probabilities, 8,
        [data(N, 19, 512, 512)]),
    Row("unit-length", "CLIP ViT-L", spelled.unit_length, 65536, [data(N, 768)]),
    Row("se-gate", "EfficientNet B0", spelled.squeeze_excite_gate, 256,
        [image(N, 240, 28, 28), data(N, 240, 1, 1)]),
    Row("bn-add-relu", "ResNet-50", spelled.batch_norm_add_relu, 128,
        [image(N, 512, 28, 28), image(N, 512, 28, 28), *batch_norm(512)]),
    Row("class-bn-relu", "BigGAN", spelled.conditional_batch_norm, 64,
        [image(N, 384, 32, 32), data(N, 384), data(N, 384), *batch_norm(384)[:2]]),
    Row("bn-hardswish", "MobileNetV3, frozen", spelled.frozen_batch_norm_hardswish, 512,
        [image(N, 480, 14, 14), *batch_norm(480)]),
    Row("frozen-bn-relu", "DETR's ResNet-50", spelled.frozen_batch_norm_relu, 16,
        [data(N, 128, 100, 167), *in_f32(*batch_norm(128))]),
    Row("bn-add-relu-7", "ResNet-50", spelled.batch_norm_add_relu, 256,
        [data(N, 2048, 7, 7), data(N, 2048, 7, 7), *in_f32(*batch_norm(2048))]),
    Row("silu-mean-7", "EfficientNet B0", spelled.silu_global_mean, 512, [data(N, 1152, 7, 7)]),
    Row("in-leaky", "nnU-Net", spelled.instance_norm_leaky_relu, 2,
        [data(N, 64, 64, 64, 64), *affine(64)]),
    Row("bn-relu-pool", "ResNet-50", spelled.batch_norm_relu_pool, 64,
        [image(N, 64, 112, 112), *batch_norm(64)]),
    Row("relu-max-pool", "VGG-16", spelled.relu_max_pool, 64, [data(N, 128, 112, 112)]),
    Row("bn-relu-avg-pool", "CLIP ResNet-50", spelled.batch_norm_relu_average_pool, 64,
        [image(N, 64, 112, 112), *batch_norm(64)]),

    Row("half-add-ln", "Conformer L", spelled.half_step_layer_norm, 128,
        [data(N, 500, 512), data(N, 500, 512), *affine(512)]),
    Row("channel-glu", "Conformer L", spelled.channel_glu, 128, [data(N, 1024, 500)]),
    Row("bn-silu", "Conformer L", spelled.batch_norm_silu, 128,
        [data(N, 512, 500), *batch_norm(512)]),
    Row("gn-gelu", "wav2vec 2.0 base", spelled.channel_norm_gelu, 4,
        [data(N, 512, 31999), *affine(512)]),
    Row("time-ln-gelu", "wav2vec 2.0 large", spelled.transposed_layer_norm_gelu, 8,
        [data(N, 512, 7999), *affine(512)]),
    Row("wavenet-gate", "VITS", spelled.tanh_sigmoid_gate, 128,
        [data(N, 384, 800), data(N, 384, 1)]),
    Row("add-elu", "EnCodec", spelled.add_elu, 32, [data(N, 64, 24000), data(N, 64, 24000)]),
    Row("log-softmax", "Parakeet CTC", spelled.log_probabilities, 32768, [data(N, 1025)]),
    Row("snake", "DAC", spelled.snake, 8, [data(N, 192, 22016), weight(1, 192, 1)]),
]
# fmt: on

BY_NAME = {row.name: row for row in ROWS}

# The rows whose batch is of tokens, and whose first result can be the next call's x.
OF_TOKENS = (
    *("llama-rms", "add-rms", "gemma-rms", "rms-add", "head-rms", "cohere-ln", "gate-rms"),
    *("rms-gate", "add-ln", "f32-add-ln", "swiglu", "geglu", "bias-gelu", "rms-rope"),
    *("rope-positions", "cap-logits"),
)
