"""The decoder in examples/llama gives Transformers' logits for a public model."""

import os
import subprocess
from pathlib import Path

import numpy
import pretrained
import pytest
import torch

pytestmark = pytest.mark.pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 8
SKIPPED = 77


@pytest.fixture(scope="module")
def program() -> str:
    if "NORMFUSE_LLAMA_EXAMPLE" not in os.environ:
        pytest.skip("NORMFUSE_LLAMA_EXAMPLE names no program; scripts/test-python builds one")
    return os.environ["NORMFUSE_LLAMA_EXAMPLE"]


@pytest.fixture(scope="module")
def folder(program: str) -> str:
    hub = pytest.importorskip("huggingface_hub")
    files = ["config.json", "model.safetensors", "tokenizer*.json"]
    try:
        return hub.snapshot_download(MODEL, allow_patterns=files)
    except OSError as error:
        pytest.skip(f"{MODEL} is not available: {error}")


@pytest.mark.parametrize("backend", ["cpu", "cuda", "opencl"])
def test_prefill_and_cached_decoding(
    program: str, folder: str, backend: str, tmp_path: Path
) -> None:
    transformers = pytest.importorskip("transformers")
    prompt = transformers.AutoTokenizer.from_pretrained(folder)(pretrained.TEXT).input_ids
    # OpenCL may be on a CPU, where it is slow. Elsewhere the prompt takes two chunks.
    prompt = prompt[:12] if backend == "opencl" else prompt
    done = subprocess.run(
        [program, "-n", str(NEW_TOKENS), "-o", tmp_path / "logits", folder, *map(str, prompt)],
        env={**os.environ, "NORMFUSE_BACKEND": backend},
        capture_output=True,
        text=True,
    )
    if done.returncode == SKIPPED:
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stderr
    generated = [int(token) for token in done.stdout.split()]

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs = model(torch.tensor([prompt + generated[:-1]]), use_cache=False).logits[0]
    ours = torch.from_numpy(numpy.fromfile(tmp_path / "logits", "float32")).view_as(theirs)
    errors = (ours - theirs).abs().amax(-1) / theirs.abs().amax(-1)
    prefill, decoding = errors[: len(prompt)].max(), errors[len(prompt) :].max()
    print(f"{len(prompt)} tokens on {backend}: error {prefill:.1e}, and then {decoding:.1e}")
    assert errors.max() <= 1e-4
    assert generated == theirs[-NEW_TOKENS:].argmax(-1).tolist()
