"""The Llama example on the back end that NORMFUSE_BACKEND names. Usage: test_llama.py PROGRAM"""

import array
import os
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from tiny_model import TinyModel, split

PROGRAM = sys.argv.pop(1)
SKIPPED = 77
QUERY = "model.layers.1.self_attn.q_proj.weight"


def run(*arguments: object, fails: bool = False) -> subprocess.CompletedProcess[str]:
    environment = dict(os.environ)
    if fails:  # the program then ends at once, and frees nothing
        environment["LSAN_OPTIONS"] = "detect_leaks=0"
    command = [PROGRAM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


class InFolder(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)


class LogitsTest(InFolder):
    def check(self, model: TinyModel, prompt_length: int, misalignment: int = 0) -> None:
        model.write(self.folder, misalignment)
        vocabulary = model.config["vocab_size"]
        prompt = [(vocabulary - 1 + 7 * i) % vocabulary for i in range(prompt_length)]
        done = run("-n", 5, "-o", self.folder / "logits", self.folder, *prompt)
        self.assertEqual(done.returncode, 0, done.stderr)
        generated = [int(token) for token in done.stdout.split()]
        got = split(list(array.array("f", (self.folder / "logits").read_bytes())), vocabulary)

        for row, want in zip(got, model.logits(prompt + generated[:-1]), strict=True):
            for ours, theirs in zip(row, want, strict=True):
                self.assertAlmostEqual(ours, theirs, delta=1e-4)
        self.assertEqual(generated, [row.index(max(row)) for row in got[-5:]])
        self.assertEqual(run("-n", 5, self.folder, *prompt).stdout, done.stdout)

    def test_grouped_heads_tied_weights_and_a_prompt_of_two_chunks(self) -> None:
        model = TinyModel("BF16", num_key_value_heads=2, tie_word_embeddings=True, rope_theta=50)
        self.check(model, 70)

    def test_one_key_head_of_its_own_width_and_a_prompt_of_one_token(self) -> None:
        rope = {"rope_type": "default", "rope_theta": 20.0}
        self.check(TinyModel("F16", num_key_value_heads=1, head_dim=10, rope_parameters=rope), 1)

    def test_default_sizes_and_data_that_is_not_aligned(self) -> None:
        self.check(TinyModel("F32"), 6, misalignment=1)


class BadInputTest(InFolder):
    def refused(self, cause: str, *arguments: object) -> None:
        done = run(*(arguments or (self.folder, 1)), fails=True)
        self.assertEqual((done.returncode, done.stdout), (1, ""), done.stderr)
        self.assertIn(cause, done.stderr)
        self.assertNotIn("Sanitizer", done.stderr)

    def test_arguments(self) -> None:
        TinyModel("F32").write(self.folder)
        for token in ("53", "-1", "1x", "", "9" * 30):
            self.refused(
                f"token is '{token}'; it must be an integer from 0 to 52", self.folder, token
            )
        self.refused("Usage", self.folder)
        self.refused("Usage", "-x", self.folder, 1)
        self.refused("the count is '0'", "-n", 0, self.folder, 1)
        self.refused("exceed the model's 100 positions", "-n", 99, self.folder, 1, 2)
        self.refused("No such file", "-o", self.folder / "missing" / "logits", self.folder, 1)
        self.refused("No such file", self.folder / "missing", 1)

    def test_configurations(self) -> None:
        changes: list[tuple[str, object, str]] = [
            ("hidden_size", None, "hidden_size must be an integer"),
            ("hidden_size", 2**40, "hidden_size must be an integer"),
            ("num_attention_heads", 0, "num_attention_heads must be an integer"),
            ("num_key_value_heads", 4, "must divide"),
            ("head_dim", 3, "must be even"),
            ("rms_norm_eps", "small", "must be a positive number"),
            ("tie_word_embeddings", 1, "must be true or false"),
            ("model_type", "gemma", 'must be "llama"'),
            ("hidden_act", "gelu", 'must be "silu"'),
            ("rope_scaling", {"rope_type": "llama3"}, "not supported"),
            ("rope_parameters", {"rope_type": "yarn"}, 'must be "default"'),
            ("mlp_bias", True, "not supported"),
            ("vocab_size", 54, "must have size 54 along axis 0"),
            ("num_hidden_layers", 3, "model.layers.2.input_layernorm.weight is not in the file"),
        ]
        for key, value, cause in changes:
            model = TinyModel("F32")
            model.config[key] = value
            model.write(self.folder)
            self.refused(cause)
        (self.folder / "config.json").write_text('{"hidden_size": ')
        self.refused("config.json: ")

    def test_entries(self) -> None:
        size = 24 * 24 * 4
        changes: list[tuple[str, object, str]] = [
            ("dtype", "I8", "has dtype I8"),
            ("dtype", 5, "has a malformed entry"),
            ("shape", [24 * 24], "must have rank 2"),
            ("data_offsets", [0], "has a malformed entry"),
            ("data_offsets", [0, size - 4], "has data_offsets that don't span"),
            ("data_offsets", [-size, 0], "has data_offsets that don't span"),
            ("data_offsets", [2**63 - 1 - size, 2**63 - 1], "ends outside the file"),
        ]
        for key, value, cause in changes:
            model = TinyModel("F32")
            model.header[QUERY][key] = value
            model.write(self.folder)
            self.refused(f"{QUERY} {cause}")

    def test_files(self) -> None:
        TinyModel("F32").write(self.folder)
        path = self.folder / "model.safetensors"
        whole = path.read_bytes()
        for length in (0, 7, 8, 100, len(whole) // 2, len(whole) - 1):
            path.write_bytes(whole[:length])
            self.refused("truncated")
        path.write_bytes(struct.pack("<Q", 2**64 - 1) + whole[8:])
        self.refused("no safetensors file")
        path.write_bytes(whole[:8] + b"?" + whole[9:])
        self.refused("malformed header")
        path.unlink()
        self.refused("No such file")


if __name__ == "__main__":
    # The program opens its back end before it reads the folder.
    probe = run(os.devnull, 0, fails=True)
    if probe.returncode == SKIPPED:
        print(probe.stderr, end="")
        sys.exit(SKIPPED)
    unittest.main()
