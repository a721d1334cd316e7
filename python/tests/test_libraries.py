"""Small models of Transformers, Diffusers and timm, and the tools that people run them with."""

import copy
import inspect
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from normfuse.torch import _backend, _compiler, _frames, fuse, report, unfuse
from support import (
    Model,
    assert_close,
    assert_same_tensors,
    chains,
    fused_copy,
    module_with,
    parameter,
    profiled,
    randomized,
)
from torch import Tensor, nn

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("lone_layers_are_ours")

# One of these is at the heart of each norm and activation.
THEIRS = ["native_layer_norm", "native_group_norm", "batch_norm", "rsqrt", "silu", "silu_", "gelu"]


@pytest.fixture(autouse=True)
def dynamo_never_complains() -> Iterator[None]:
    """It would, on reaching its limit on recompiles."""
    records: list[logging.LogRecord] = []
    handler, logger = logging.Handler(logging.WARNING), logging.getLogger("torch._dynamo")
    handler.emit = records.append
    logger.addHandler(handler)
    yield
    logger.removeHandler(handler)
    assert [record.getMessage() for record in records] == []


def assert_all_ours(call: Callable[[], Any]) -> None:
    counts = profiled(call)
    assert {name: counts[f"aten::{name}"] for name in THEIRS if counts[f"aten::{name}"]} == {}
    assert counts["normfuse::chain"] > 0


def gradients(model: nn.Module, loss_of: Callable[[nn.Module], Tensor]) -> list[Tensor]:
    torch.manual_seed(1)
    model.zero_grad()
    with torch.enable_grad():
        (loss := loss_of(model)).backward()
    # Each is in one piece, since the tolerance goes by the mean, and some parts are nearly zero.
    found = [p.grad for p in model.parameters() if p.grad is not None]
    statistics = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
    return [torch.cat([t.flatten() for t in part]) for part in (found, [loss], statistics) if part]


def assert_same_training(
    fused: nn.Module, model: nn.Module, loss_of: Callable[..., Tensor]
) -> None:
    assert_same_tensors(gradients(fused, loss_of), gradients(model, loss_of), 2e-3)
    assert_all_ours(lambda: gradients(fused, loss_of))
    gradients(model, loss_of)


def language_model(name: str = "Llama", layers: int = 3) -> nn.Module:
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    if name != "GPT2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    config = getattr(transformers, f"{name}Config")(**sizes)
    return randomized(transformers.AutoModelForCausalLM.from_config(config)).eval()


def tokens(device: str = "cpu") -> Tensor:
    return torch.randint(2, 64, (2, 9), generator=torch.Generator().manual_seed(0)).to(device)


def language_loss(model: nn.Module) -> Tensor:
    ids = tokens(next(model.parameters()).device)
    return model(ids, labels=ids).loss


def generated(model: Any, device: str = "cpu") -> Any:
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    ids = tokens(device)
    return model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=3, **options
    ).logits


# Transformers


@pytest.mark.parametrize("name", ["Llama", "Qwen3", "GPT2"])
def test_generate_with_a_cache(name: str, device: str) -> None:
    model = language_model(name).to(device)
    fused = fused_copy(model)
    assert_same_tensors(generated(fused, device), generated(model, device), 1e-4)
    assert_all_ours(lambda: generated(fused, device))
    assert inspect.signature(fused.forward) == inspect.signature(model.forward)
    residual_and_norm = [c for c in chains(fused) if re.search(r"add (to )?\w+_norm", c)]
    assert len(residual_and_norm) == 3


@pytest.mark.parametrize("kind", ["growing", "sliding", "static"])
def test_a_callers_cache_gets_what_it_would_have(kind: str, device: str) -> None:
    model, ids = language_model("Mistral", layers=6).to(device), tokens(device)
    model.config.sliding_window = 4 if kind == "sliding" else None
    fused, results = fused_copy(model), []
    for module in (fused, model):
        options = {} if kind == "growing" else {"config": model.config}
        is_static = kind == "static"
        make = transformers.StaticCache if is_static else transformers.DynamicCache
        cache = make(**options, **({"max_cache_len": 12} if is_static else {}))
        layers = cache.layers
        parts = ids.split([3, 1, 1, 1, 3], 1)
        logits = [module(part, past_key_values=cache, use_cache=True).logits for part in parts]
        assert cache.layers is layers and len(layers) == 6
        results.append([*logits, *(t for layer in layers for t in (layer.keys, layer.values))])
    assert_same_tensors(*results, 1e-4)
    assert _frames.UNSHARED not in {entry.reason for entry in report(fused).left}


def test_a_block_may_use_all_of_a_cache() -> None:
    def forward(m: Any, x: Tensor, cache: Any) -> Tensor:
        keys, _ = cache.update(x.tanh() * 2, x, m.layer_idx)
        seen.append(copy.deepcopy(cache.layers) if m.layer_idx == 1 else None)
        first = cache.layers[0].keys + cache.layers[-1].values
        return (keys + first + sum(layer.keys for layer in cache.layers))[:, :, -1:].sigmoid()

    def run(blocks: Any) -> Tensor:
        x, cache = torch.linspace(-1, 1, 8).view(1, 2, 1, 4), transformers.DynamicCache()
        for block in blocks:
            x = block(x, cache)
        assert type(cache.layers) is type(seen[-2]) is list and len(seen[-2]) == 2
        return x

    seen: list[Any] = []
    blocks = nn.ModuleList(module_with(forward, layer_idx=index) for index in range(3))
    assert_same_tensors([run(fused_copy(blocks))], [run(blocks)], 1e-5)


def test_a_cache_sees_its_last_layers_update() -> None:
    class Counting(transformers.DynamicCache):
        def update(self, *args: Any, **kwargs: Any) -> Any:
            result = super().update(*args, **kwargs)
            self.done = self.layers[-1].get_seq_length()
            return result

    fused = fuse(language_model())
    fused(tokens(), past_key_values=(cache := Counting(config=fused.config)))
    assert cache.done == 9


def test_the_layers_share_their_graphs(monkeypatch: pytest.MonkeyPatch) -> None:
    graphs, counts, match = [], [], _backend.match_graph
    monkeypatch.setattr(_backend, "match_graph", lambda *a: graphs.append(a) or match(*a))
    for layers in (2, 12):
        generated(fuse(language_model(layers=layers)))
        counts.append(len(graphs))
    assert counts[1] == 2 * counts[0] > 0


def test_a_decoder_that_asks_whether_its_cache_is_empty(device: str) -> None:
    """Keys that are stored twice would not change the logits."""
    sizes = {"vocab_size": 64, "num_mel_bins": 4, "d_model": 24, "max_source_positions": 10}
    sizes |= {"encoder_layers": 1, "decoder_layers": 3, "pad_token_id": 0}
    config = transformers.WhisperConfig(**sizes, encoder_ffn_dim=32, decoder_ffn_dim=32)
    model = randomized(transformers.WhisperModel(config)).eval().to(device)
    sound, results = torch.randn(2, 4, 20, device=device), []
    for module in (fused_copy(model), model):
        cache = None
        for ids in tokens(device).split([3, 1, 1, 4], 1):
            cache = module(sound, decoder_input_ids=ids, past_key_values=cache).past_key_values
        caches = (cache.self_attention_cache, cache.cross_attention_cache)
        results.append([layer.keys for each in caches for layer in each.layers])
    assert_same_tensors(*results, 1e-3)


def test_an_encoder_and_a_decoder() -> None:
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2}
    config = transformers.T5Config(**sizes, num_heads=4, decoder_start_token_id=0)
    model = randomized(transformers.T5ForConditionalGeneration(config)).eval()
    fused = fused_copy(model)
    assert_same_tensors(first := generated(fused), generated(model), 1e-4)
    assert_all_ours(lambda: generated(fused))
    assert all(map(torch.equal, generated(fused), first))
    assert not any(entry.reason.startswith(_compiler.CUT) for entry in report(fused).left)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_are_fused_and_run_twice(reentrant: bool, device: str) -> None:
    model, runs = language_model().to(device).train(), []
    fused = fused_copy(model)
    for module in (model, fused):
        module.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_training(fused, model, language_loss)
    fused.model.layers[1].mlp.gate_proj.register_forward_pre_hook(lambda *_: runs.append(1))
    assert_same_training(fused, model, language_loss)
    assert len(runs) == 2 * 2


@pytest.mark.parametrize("name", ["Llama", "Bert"])
def test_the_loss_for_labels_is_a_chain(name: str, device: str) -> None:
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 128}
    config = getattr(transformers, f"{name}Config")(intermediate_size=48, **sizes)
    kind = transformers.LlamaForCausalLM if name == "Llama" else transformers.BertForMaskedLM
    model = kind(config).to(device).eval()
    fused = fused_copy(model)
    assert_same_tensors(gradients(fused, language_loss), gradients(model, language_loss), 2e-3)
    assert sum(chain.endswith("cross_entropy") for chain in chains(fused)) == 1
    assert any(".1" in entry.module for entry in report(fused).fused)
    gradients(fused.bfloat16(), language_loss)
    assert profiled(lambda: gradients(fused, language_loss))["aten::_log_softmax"] == 0
    assert ("to cross_entropy" if name == "Llama" else "cross_entropy") in chains(fused)


def test_a_loss_is_fused_in_a_forward_that_builds_objects() -> None:
    sizes = {"vocab_size": 64, "d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = transformers.BartConfig(**sizes, encoder_layers=2, decoder_layers=2)
    fused = fuse(transformers.BartForConditionalGeneration(config))
    with torch.enable_grad():
        language_loss(fused)
    assert any("cross_entropy" in chain for chain in chains(fused))


def test_hidden_states_and_attentions_are_collected() -> None:
    model = language_model()
    model.set_attn_implementation("eager")
    fused = fused_copy(model)
    fused(tokens())
    outcomes = (
        m(tokens(), output_hidden_states=True, output_attentions=True) for m in (fused, model)
    )
    assert_same_tensors(*((o.logits, o.hidden_states, o.attentions) for o in outcomes), 1e-4)
    assert any("softmax" in chain for chain in chains(fused))


def test_trainer(tmp_path: Path) -> None:
    pytest.importorskip("accelerate")
    data = [{"input_ids": ids, "labels": ids, "unused": 0} for ids in tokens()]
    options = {"max_steps": 2, "save_strategy": "no", "report_to": [], "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, disable_tqdm=True, **options)
    model = language_model()
    fused = fused_copy(model)
    with torch.enable_grad():
        losses = [
            transformers.Trainer(m, arguments, train_dataset=data).train().training_loss
            for m in (fused, model)
        ]
    assert losses[0] == pytest.approx(losses[1], 1e-4)
    assert chains(fused)


# Tools, before and after fuse

ORDERS = pytest.mark.parametrize("fuses_first", [False, True])


def in_order(model: nn.Module, tool: Callable[[nn.Module], Any], fuses_first: bool) -> Any:
    model = copy.deepcopy(model)
    torch.manual_seed(1)
    return tool(fuse(model)) if fuses_first else fuse(tool(model))


@ORDERS
def test_peft(fuses_first: bool) -> None:
    peft = pytest.importorskip("peft")

    def adapt(model: nn.Module) -> nn.Module:
        options = {"target_modules": "all-linear", "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))

    base = language_model()
    fused = in_order(base, adapt, fuses_first)
    torch.manual_seed(1)
    model = adapt(base)
    assert_same_training(fused, model, language_loss)
    assert_same_tensors(generated(fused), generated(model), 1e-4)
    assert_all_ours(lambda: generated(fused))
    with fused.disable_adapter(), model.disable_adapter():
        assert_close(fused(tokens()).logits, model(tokens()).logits, 1e-4)
    assert_close(*(m.merge_and_unload()(tokens()).logits for m in (fused, model)), 1e-4)


@ORDERS
def test_accelerates_prepare(fuses_first: bool) -> None:
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    model = Model(lambda m, x: (m.linear(x) * m.w).tanh(), linear=nn.Linear(6, 6), w=parameter(6))
    fused, x = in_order(model, accelerator.prepare, fuses_first), torch.randn(4, 6)
    expected = model(x)
    assert_same_tensors(fused(x), accelerator.prepare(model)(x), 2e-2)
    assert chains(fused) == ["mul tanh"]
    other = copy.deepcopy(fused)
    other.w.zero_()
    assert not other(x).any()
    assert_close(accelerator.unwrap_model(fused, keep_fp32_wrapper=False)(x), expected)
    assert profiled(lambda: unfuse(fused)(x))["normfuse::chain"] == 0
    accelerate.state.AcceleratorState._reset_state(True)


@ORDERS
def test_accelerates_offload(fuses_first: bool, device: str) -> None:
    accelerate = pytest.importorskip("accelerate")
    model = language_model()
    fused = in_order(model, lambda m: accelerate.cpu_offload(m, torch.device(device)), fuses_first)
    expected = model(tokens()).logits
    for _ in range(2):
        assert_close(fused(tokens(device)).logits, expected, 1e-4)
    assert_all_ours(lambda: fused(tokens(device)))
    assert all(p.is_meta for p in fused.parameters())
    accelerate.hooks.remove_hook_from_submodules(fused)
    assert_close(fused.cpu()(tokens()).logits, expected, 1e-4)
    assert_all_ours(lambda: fused(tokens()))
    assert profiled(lambda: unfuse(fused)(tokens()))["normfuse::chain"] == 0


# Blocks that differ


def assert_every_block_is_fused(model: nn.Module, kinds: Any, run: Callable[..., Tensor]) -> None:
    fused = fused_copy(model)
    blocks = [name for name, module in model.named_modules() if isinstance(module, kinds)]
    assert len(blocks) > 8  # Dynamo's limit for one piece of code
    for training in (True, False):
        for module in (fused, model):
            module.train(training)
        if training:
            assert_same_training(fused, model, lambda m: run(m).square().mean())
        else:
            assert_close(run(fused), run(model), 1e-3)
            assert_all_ours(lambda: run(fused))
        found = report(fused)
        whole = {entry.module for entry in found.left if entry.operations == ("forward",)}
        for name in blocks:
            assert name not in whole
            assert any(f"{entry.module}.".startswith(f"{name}.") for entry in found.fused)


def test_every_block_of_a_unet(device: str) -> None:
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16, 24),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
    ).to(device)
    x, text = torch.randn(2, 4, 8, 8, device=device), torch.randn(2, 3, 8, device=device)
    kinds = (
        diffusers.models.resnet.ResnetBlock2D,
        diffusers.models.attention.BasicTransformerBlock,
    )
    assert_every_block_is_fused(randomized(model), kinds, lambda m: m(x, 7, text).sample)


def test_every_block_of_an_efficientnet(device: str) -> None:
    timm = pytest.importorskip("timm")
    options = {"channel_multiplier": 0.25, "depth_multiplier": 0.7, "drop_path_rate": 0.2}
    model = timm.models.efficientnet._gen_efficientnet("efficientnet_b0", **options).to(device)
    x, kinds = torch.randn(8, 3, 64, 64, device=device), {type(b) for s in model.blocks for b in s}
    assert_every_block_is_fused(model, tuple(kinds), lambda m: m(x))


def test_other_models_use_up_nothing() -> None:
    for width in range(2, 14):
        fused = fuse(Model(lambda m, x: m.norm(x) * 2, norm=nn.LayerNorm(width)))
        fused(torch.randn(3, width))
        assert chains(fused) == ["layer_norm mul"]
    graphs, model = [], unfuse(fused)
    torch.compile(model, backend=lambda g, _: graphs.append(g) or g)(torch.randn(3, 13))
    assert len(graphs) == 1


@pytest.mark.parametrize("training", [False, True])
def test_pytorchs_own_transformer(training: bool) -> None:
    model = randomized(nn.Transformer(8, 2, 2, 2, 16, 0.0, "gelu")).train(training)
    fused, x = fused_copy(model), torch.randn(5, 3, 8)
    assert_same_training(fused, model, lambda m: m(x, x).sin().sum())
