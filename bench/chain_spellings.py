"""Chains of norms and activations, spelled in PyTorch the way their models spell them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[Tensor, Tensor]

# Language


def llama_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    h = x.to(torch.float32)
    variance = h.pow(2).mean(-1, keepdim=True)
    h = h * torch.rsqrt(variance + 1e-6)
    return weight * h.to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Pair:
    residual = residual + x
    return llama_rms_norm(residual, weight), residual


def gemma_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    h = x.float()
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    return (h * (1.0 + weight.float())).type_as(x)


def olmo_rms_norm_add(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    h = x.to(torch.float32)
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    return residual + (weight * h).to(x.dtype)


def cohere_layer_norm(x: Tensor, weight: Tensor) -> Tensor:
    h = x.to(torch.float32)
    mean = h.mean(-1, keepdim=True)
    variance = (h - mean).pow(2).mean(-1, keepdim=True)
    h = (h - mean) * torch.rsqrt(variance + 1e-5)
    return (weight.to(torch.float32) * h).to(x.dtype)


def mamba_gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    h = x.to(torch.float32) * F.silu(gate.to(torch.float32))
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * h.to(x.dtype)


def rms_norm_then_gate(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return (llama_rms_norm(x, weight) * F.silu(gate.to(torch.float32))).to(x.dtype)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return layer_norm(x + residual, weight, bias)


def f32_residual_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Pair:
    residual = residual + x.float()
    return layer_norm(residual, weight, bias).to(x.dtype), residual


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def tanh_geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


def gpt2_gelu(x: Tensor) -> Tensor:
    inner = math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))
    return 0.5 * x * (1.0 + torch.tanh(inner))


def squared_relu(x: Tensor) -> Tensor:
    return torch.square(F.relu(x))


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return F.softmax(scores * 0.125 + mask, dim=-1, dtype=torch.float32).to(scores.dtype)


def capped_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    capped = torch.tanh(scores / 50.0) * 50.0
    return F.softmax(capped + mask, dim=-1, dtype=torch.float32).to(scores.dtype)


def router_softmax(logits: Tensor) -> Tensor:
    return F.softmax(logits, dim=-1, dtype=torch.float32)


def rms_norm_rope(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    q = llama_rms_norm(x, weight)
    half = q.shape[-1] // 2
    return q * cos + torch.cat((-q[..., half:], q[..., :half]), dim=-1) * sin


def rope_at_positions(q: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensor:
    """As an engine has it: the tables are a cache with a row for each position."""
    cos, sin = cos[positions], sin[positions]
    a, b = q.chunk(2, dim=-1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)


def qwen_heads(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    q = llama_rms_norm(x, weight).transpose(1, 2)
    half = q.shape[-1] // 2
    rotated = torch.cat((-q[..., half:], q[..., :half]), dim=-1)
    return q * cos.unsqueeze(1) + rotated * sin.unsqueeze(1)


def masked_fill_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return F.softmax((scores * 0.125).masked_fill(mask, -math.inf), dim=-1)


def causal_softmax(scores: Tensor) -> Tensor:
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    return F.softmax((scores * 0.125).masked_fill(~seen, -math.inf), dim=-1)


def greedy_token(logits: Tensor) -> Tensor:
    return (torch.tanh(logits.float() / 30.0) * 30.0).argmax(-1)


def to_fp8(x: Tensor) -> Pair:
    scale = (x.abs().amax(-1, keepdim=True) / 448.0).clamp(min=1e-12)
    return (x / scale).clamp(-448.0, 448.0).to(torch.float8_e4m3fn), scale


def add_rms_norm_fp8(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    h, residual = add_rms_norm(x, residual, weight)
    return *to_fp8(h.float()), residual


def swiglu_fp8_groups(gate: Tensor, up: Tensor) -> Pair:
    return to_fp8(swiglu(gate, up).float().view(gate.shape[0], -1, 128))


def dropout_add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return layer_norm(F.dropout(x, 0.1) + residual, weight, bias)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels)


def capped_logits(logits: Tensor) -> Tensor:
    return torch.tanh(logits / 30.0) * 30.0


def time_step(delta: Tensor, bias: Tensor) -> Tensor:
    return F.softplus(delta.float() + bias[..., None]).to(delta.dtype)


def mix_experts(outputs: Tensor, weights: Tensor) -> Tensor:
    return (outputs.type(weights.dtype) * weights.unsqueeze(-1)).sum(dim=1).type(outputs.dtype)


def mean_of_tokens(x: Tensor, padding: Tensor) -> Tensor:
    mask = (~padding).unsqueeze(-1).to(x.dtype)
    return (x * mask).sum(1) / mask.sum(1).clamp(min=1e-9)


# Diffusion


def adaptive_layer_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


def gated_add_adaln(x: Tensor, update: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> Pair:
    x = x + gate.unsqueeze(1) * update
    return adaptive_layer_norm(x, scale, shift), x


def interleaved_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    rotated = torch.stack([-imaginary, real], dim=-1).flatten(3)
    return (x.float() * cos[None, :, None] + rotated.float() * sin[None, :, None]).to(x.dtype)


def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 32, weight, bias))


def time_group_norm_silu(x: Tensor, time: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return group_norm_silu(x + time[:, :, None, None], weight, bias)


def scale_shift_group_norm(
    x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    return F.silu(F.group_norm(x, 32, weight, bias) * (1 + scale) + shift)


def chunked_geglu(x: Tensor) -> Tensor:
    h, gate = x.chunk(2, dim=-1)
    return h * F.gelu(gate)


def channel_rms_norm_silu(x: Tensor, gamma: Tensor) -> Tensor:
    return F.silu(F.normalize(x, dim=1) * math.sqrt(x.shape[1]) * gamma)


# Vision


def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def biased_softmax(scores: Tensor, bias: Tensor) -> Tensor:
    return F.softmax(scores + bias.unsqueeze(0), dim=-1)


def layer_scale_norm(
    x: Tensor, update: Tensor, gamma: Tensor, weight: Tensor, bias: Tensor
) -> Pair:
    x = x + update * gamma
    return layer_norm(x, weight, bias), x


def channels_first_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    x = (x - mean) / torch.sqrt(variance + 1e-6)
    return weight[:, None, None] * x + bias[:, None, None]


def class_probabilities(logits: Tensor) -> Tensor:
    return F.softmax(logits.float(), dim=1).to(logits.dtype)


def unit_length(x: Tensor) -> Tensor:
    length: Tensor = x.norm(p=2, dim=-1, keepdim=True)
    return x / length


def squeeze_excite_gate(x: Tensor, scale: Tensor) -> Tensor:
    return x * torch.sigmoid(scale)


def batch_norm_add_relu(x: Tensor, identity: Tensor, *norm: Tensor) -> Tensor:
    mean, variance, weight, bias = norm
    return F.relu(F.batch_norm(x, mean, variance, weight, bias, training=True) + identity)


def batch_norm_silu(x: Tensor, *norm: Tensor) -> Tensor:
    mean, variance, weight, bias = norm
    return F.silu(F.batch_norm(x, mean, variance, weight, bias, training=True))


def conditional_batch_norm(x: Tensor, gain: Tensor, bias: Tensor, *running: Tensor) -> Tensor:
    mean, variance = running
    gain, bias = (1 + gain).view(x.shape[0], -1, 1, 1), bias.view(x.shape[0], -1, 1, 1)
    return F.relu(F.batch_norm(x, mean, variance, training=True) * gain + bias)


def frozen_batch_norm_hardswish(x: Tensor, *norm: Tensor) -> Tensor:
    mean, variance, weight, bias = norm
    return F.hardswish(F.batch_norm(x, mean, variance, weight, bias))


def frozen_batch_norm_relu(x: Tensor, *norm: Tensor) -> Tensor:
    mean, variance, weight, bias = norm
    return F.relu(F.batch_norm(x, mean, variance, weight, bias))


def silu_global_mean(x: Tensor) -> Tensor:
    return F.silu(x).mean((2, 3), keepdim=True)


def instance_norm_leaky_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.leaky_relu(F.instance_norm(x, weight=weight, bias=bias), 0.01)


def batch_norm_relu_pool(x: Tensor, *norm: Tensor) -> Tensor:
    mean, variance, weight, bias = norm
    y = F.relu(F.batch_norm(x, mean, variance, weight, bias, training=True))
    return F.max_pool2d(y, 3, stride=2, padding=1)


def relu_max_pool(x: Tensor) -> Tensor:
    return F.max_pool2d(F.relu(x), 2)


def batch_norm_relu_average_pool(x: Tensor, *norm: Tensor) -> Tensor:
    mean, variance, weight, bias = norm
    return F.avg_pool2d(F.relu(F.batch_norm(x, mean, variance, weight, bias, training=True)), 2)


# Speech


def half_step_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return layer_norm(x * 0.5 + residual, weight, bias)


def channel_glu(x: Tensor) -> Tensor:
    return F.glu(x, dim=1)


def channel_norm_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.group_norm(x, x.shape[1], weight, bias))


def transposed_layer_norm_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(layer_norm(x.transpose(-2, -1), weight, bias).transpose(-2, -1))


def tanh_sigmoid_gate(x: Tensor, condition: Tensor) -> Tensor:
    h = x + condition
    half = h.shape[1] // 2
    return torch.tanh(h[:, :half]) * torch.sigmoid(h[:, half:])


def add_elu(x: Tensor, shortcut: Tensor) -> Tensor:
    return F.elu(shortcut + x)


def log_probabilities(logits: Tensor) -> Tensor:
    return F.log_softmax(logits, dim=-1, dtype=torch.float32)


def snake(x: Tensor, alpha: Tensor) -> Tensor:
    return x + (alpha + 1e-9).reciprocal() * torch.sin(alpha * x).pow(2)
