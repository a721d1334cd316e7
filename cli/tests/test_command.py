"""The normfuse command as a user meets it. Usage: test_command.py PATH-TO-NORMFUSE"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import unittest
import unittest.mock
from pathlib import Path
from typing import Any

COMMAND = sys.argv.pop(1)


def run(*arguments: str | bytes, backend: str = "cpu") -> subprocess.CompletedProcess[bytes]:
    environment = {**os.environ, "NORMFUSE_BACKEND": backend}
    return subprocess.run([COMMAND, *arguments], capture_output=True, env=environment)


class CommandTest(unittest.TestCase):
    def text(self, *arguments: str) -> str:
        done = run(*arguments)
        self.assertEqual((done.returncode, done.stderr), (0, b""))
        return done.stdout.decode()

    def document(self, *arguments: str) -> dict[str, Any]:
        document: dict[str, Any] = json.loads(self.text(*arguments, "--json"))
        return document

    def test_help_and_version(self) -> None:
        self.assertIn("normfuse bench", self.text("--help"))
        self.assertIn("--repeats", self.text("bench", "--help"))
        self.assertRegex(self.text("--version"), r"^normfuse \d+\.\d+\.\d+\n$")

    def test_the_manuals_examples_are_valid(self) -> None:
        page = (Path(__file__).resolve().parents[2] / "docs/command.md").read_text(encoding="utf-8")
        examples = re.findall(r"^(?:\w+=\S+ )*normfuse (bench[^[\n]*)$", page, re.MULTILINE)
        self.assertTrue(examples)
        for example in examples:
            with self.subTest(example):
                # To time them would take minutes, and devices that may be absent.
                listed = self.document(*shlex.split(example.split("  #")[0]), "--list")
                self.assertTrue(listed["workloads"])

    def test_a_bad_command_line_is_named(self) -> None:
        for line, named in {
            "": "Usage",
            "frob": "unknown command 'frob'",
            "--frob": "unknown option '--frob'",
            "info w1": "'w1'",
            "info --backend": "--backend",
            "bench --frob": "unknown option '--frob'",
            "bench cpu-token w99": "unknown workload 'w99'",
            "bench --dtype f64": "'f64'",
            "bench --repeats 0": "'0'",
            "bench --repeats=3x": "'3x'",
            "bench --threads": "--threads",
            "bench --sweep widths": "'widths'",
            "bench --sweep all w1": "no workload",
            "bench --sweep all --small-calls": "each other",
            "bnech": "nearest is 'bench'",
            "bench --chian=relu": "nearest is '--chain'",
            "bench --json=1": "--json takes no value",
            "bench -x": "'-x'",
            "bench w6": "nearest is 'w1' (LayerNorm over C, H and W)",
            "info --repeats 3": "no option of info",
            "explain": "--shape and --chain",
            "bench --chain relu": "--shape is missing",
            "explain --shape 4x8 silu": "--chain is missing before 'silu'",
            "bench --backward w1": "--chain is missing",
            "bench --shape 4x8 --chain add, relu": "in quotes",
            "bench --shape 4x8 --chain relu --channels-last": "at least 3 axes",
            "bench --shape 4x8 --chain quantize --backward": "quantize has no gradient",
            "bench --shape 4x0 --chain relu": "no values",
            "bench --shape 4x --chain relu": "'4x' is no shape",
            "bench --shape 4x-8 --chain relu": "'4x-8' is no shape",
            "bench --shape 99999999999x99999999999 --chain relu": "too many values",
            "bench --shape 1x1x1x1x1x1x1x1x1 --chain relu": "more than 8 axes",
            "cache wipe": "'wipe'",
        }.items():
            with self.subTest(line):
                done = run(*line.split())
                self.assertEqual((done.returncode, done.stdout), (2, b""))
                self.assertIn(named, done.stderr.decode())

    def test_a_mistake_in_a_chain_is_named(self) -> None:
        for chain, named in {
            "add, rms_nrom": "unknown step 'rms_nrom'; the nearest is 'rms_norm'",
            "rms": "nearest is 'rms_norm'",
            "Swish": "nearest is 'silu'",
            "residual, rms_norm": "nearest is 'add'",
            "gate(swish)": "unknown activation 'swish'; the nearest is 'silu'",
            "add -> relu": "commas part them",
            "rms_norm(eps=1e-6)": "leave out eps",
            "add,, relu": "lacks a step",
            " ": "needs steps",
            "relu(3)": "'3' is an argument too many",
            "clamp(1, 2, 3)": "clamp(min=-1, max=1): '3' is an argument too many",
            "clamp(min=0, min=1)": "min is given twice",
            "group_norm(grups=2)": "nearest is 'groups'",
            "group_norm(3)": "group_norm",
            "group_norm(0)": "'0' is no whole number",
            "softmax(2)": "no axis 2",
            "mean(0": "does not end with ')'",
            "mul(half)": "'half' is no number",
            "mul(1x7)": "mul",
            "mul(#3)": "kept",
            "gate(sliu)": "nearest is 'silu'",
            "quantize(f32)": "none of i8, f8_e4m3, f8_e5m2",
            "quantize, relu": "last",
            "merge_stats": "records",
            "linear(2000000000), linear(2000000000)": "too many values",
            "relu," * 65: "at most 64 steps",
        }.items():
            with self.subTest(chain):
                done = run("bench", "--shape", "4x8", "--chain", chain)
                self.assertEqual((done.returncode, done.stdout), (2, b""))
                self.assertIn(named, done.stderr.decode())

    def own(self, shape: str, chain: str, *options: str) -> dict[str, Any]:
        arguments = ["--shape", shape, "--chain", chain, "--repeats=1", "--threads=1", *options]
        result: dict[str, Any] = self.document("bench", *arguments)["results"][0]
        self.assertTrue(result["checked"])
        self.assertEqual(result["least_ms"], result["ms"])
        return result

    def test_a_chain_is_checked_and_timed(self) -> None:
        result = self.own("64x256", "add, store, rms_norm, quantize", "--dtype", "bf16")
        self.assertEqual(result["bytes"], 64 * 256 * (2 + 2 + 2 + 1) + 256 * 2 + 2)
        self.assertEqual(result["title"], "add, store, rms_norm, quantize of 64 x 256")
        self.assertTrue(result["kernels"].startswith("1 pass"))

    def test_every_step_runs_forward_and_backward(self) -> None:
        steps = self.text("steps").split("\n\n")[0].splitlines()
        self.assertGreater(len(steps), 80)
        for step in (signature.split("(")[0] for signature in steps):
            with self.subTest(step):
                self.own("2x32x4x6", step)
                if not step.startswith(("arg", "quantize", "conv")):
                    self.own("2x32x4x6", step, "--backward", "--channels-last", "--dtype=bf16")

    def test_steps_take_arguments_and_kept_values(self) -> None:
        for chain in (
            "keep, mul(1x8x1), sin, square, div([8, 1]), add(#0)",
            "keep(3), mean(1, 2), neg, add(#3), layer_norm(axes=-2, -1), swiglu, linear(5)",
            "group_norm(groups=4), gate(leaky_relu, 1), clamp(max=0.5), load, softmax(dim=1)",
            "rms_norm, rope(1), mul(0.125), causal_mask(3), softmax, dropout(0.5), store(f16)",
            "layer_norm, log",
        ):
            for options in ([], ["--backward"]):
                with self.subTest(chain, options=options):
                    self.own("3x8x16", chain, *options)

    def test_a_large_chain_is_checked_at_a_smaller_shape(self) -> None:
        self.own("1x96x128x128", "group_norm(32), mul(1x96x1x1), silu", "--dtype=bf16")

    def test_a_chain_without_a_finite_result_says_that_it_is_not_checked(self) -> None:
        self.assertIn("not checked", self.text("bench", "--shape=8", "--chain=exp, neg, sqrt"))

    def test_case_and_spaces_do_not_matter(self) -> None:
        plain = self.text("explain", "--shape=4x8", "--dtype=bf16", "--chain=add,rms_norm,mul(1x8)")
        for shape, dtype, chain in (
            ("4 X 8", "BF16", " Add , RMS Norm,MUL ( 1 x 8 ) ,"),
            ("(4, 8)", "bfloat16", "nf_add(),\tRMSNorm, mul(Operand = [1, 8])"),
            ("4\u00d78", " bf16 ", "ADD, rms-norm(-1), mul(1X8)"),
        ):
            typed = self.text("Explain", "--Shape", shape, "--dtype", dtype, "--chain", chain)
            self.assertEqual(typed, plain)

    def test_explain_shows_the_tensors_and_the_passes(self) -> None:
        text = self.text("explain", "--shape=4x8", "--chain=keep, swiglu, linear(8), add(#0)")
        self.assertRegex(
            text, r"linear: weight 8 x 4 f32, bias 8 f32\n  add: operand #0\n  y 4 x 8"
        )
        self.assertRegex(text, r"\n\d+ passes")
        (result,) = self.document("explain", "CPU-token")["results"]
        self.assertEqual([step["name"] for step in result["steps"]], ["add", "rms_norm"])

    @unittest.skipIf(os.name == "nt", "Windows has no cache")
    def test_the_cache_is_shown_and_cleared(self) -> None:
        with (
            tempfile.TemporaryDirectory() as folder,
            unittest.mock.patch.dict(os.environ, NORMFUSE_CACHE_DIR=folder),
        ):
            for name in ("a" * 32 + ".nfc", "b" * 32 + ".nfc", "notes.txt"):
                Path(folder, name).write_text("text")
            self.assertIn(f"{folder} (2 entries", self.text("cache"))
            self.assertRegex(self.text("cache", "--clear"), r"removed 2 entries\n.*\(0 entries")
            self.assertEqual([path.name for path in Path(folder).iterdir()], ["notes.txt"])
            os.environ["NORMFUSE_CACHE_DIR"] = f"{folder}/absent"
            self.assertIn("removed 0 entries", self.text("cache", "clear"))
            os.environ["NORMFUSE_CACHE_DIR"] = f"{folder}/notes.txt"
            done = run("cache", "--clear")
            self.assertEqual(done.returncode, 1)
            self.assertIn(b"cannot clear", done.stderr)

    def test_info_shows_every_back_end_and_the_choice(self) -> None:
        self.assertRegex(self.text("info"), r"(?s)\ncuda\n.*\nopencl\n.*\nselected: cpu:0")
        info = self.document("info")
        self.assertEqual(info["selected"], "cpu")
        self.assertEqual(list(info["backends"]), ["cuda", "opencl", "cpu"])
        for name, backend in info["backends"].items():
            self.assertEqual(backend["available"], bool(backend["devices"]))
            self.assertEqual(bool(backend["reason"]), name != "cpu")

    def test_info_names_the_library_for_products(self) -> None:
        self.assertIn(f"matrix products: {self.document('info')['blas']}\n", self.text("info"))
        with unittest.mock.patch.dict(os.environ, NORMFUSE_BLAS="builtin"):
            self.assertEqual(self.document("info")["blas"], "built-in")

    def test_info_names_a_kernel_compiler_and_cache_except_on_the_cpu(self) -> None:
        self.assertIsNone(self.document("info")["compiler"])
        self.assertNotIn("kernel cache", self.text("info"))
        done = run("info", "--json", backend="cuda,opencl")
        if done.returncode != 0:
            self.skipTest("neither GPU back end has a device")
        text = run("info", backend="cuda,opencl").stdout.decode()
        self.assertIn(f"kernel compiler: {json.loads(done.stdout)['compiler']}\n", text)
        self.assertRegex(text, r"kernel cache: \S")

    def test_the_option_wins_over_the_variable(self) -> None:
        done = run("info", "--json", "--backend", "cpu", backend="nonsense")
        self.assertEqual(json.loads(done.stdout)["selected"], "cpu")

    def test_a_failure_gives_the_librarys_message(self) -> None:
        for subcommand in ("info", "bench"):
            done = run(subcommand, backend="nonsense")
            self.assertEqual(done.returncode, 1)
            self.assertIn(b"nonsense", done.stderr)

    def test_json_stays_valid_whatever_a_message_holds(self) -> None:
        info = json.loads(
            run("info", "--json", "--backend", b'a"b\\c\x01\xff\xc3d').stdout.decode()
        )
        self.assertIsNone(info["selected"])
        self.assertIn('a"b\\c', info["error"])

    def test_the_list_gives_shapes_and_traffic(self) -> None:
        self.assertIn("1024 x 8192", self.text("bench", "--list"))
        rows = {row["name"]: row for row in self.document("bench", "--list")["workloads"]}
        self.assertEqual(rows["add-rms"]["bytes"], 2 * (4 * 16384 * 4096 + 4096))
        self.assertEqual(rows["gn-unet-nhwc"]["x"]["strides"], [128 * 128 * 320, 1, 128 * 320, 320])

    def test_bench_checks_and_times_the_named_rows(self) -> None:
        bench = self.document("bench", "cpu-token", "cpu-ln-cached", "--dtype=bf16", "--repeats=3")
        self.assertEqual([row["name"] for row in bench["results"]], ["cpu-token", "cpu-ln-cached"])
        self.assertEqual(bench["results"][0]["bytes"], 4 * 4096 * 2)
        for row in bench["results"]:
            self.assertTrue(row["checked"])
            self.assertTrue(row["kernels"].startswith("1 pass"))
            self.assertAlmostEqual(row["gb_per_s"] * row["ms"] * 1e6 / row["bytes"], 1, 3)
            self.assertAlmostEqual(row["ratio_to_copy"] * row["copy_ms"] / row["ms"], 1, 3)

    def test_bench_prints_a_table(self) -> None:
        table = self.text("bench", "cpu-token", "--repeats", "1", "--threads", "1", "--explain")
        self.assertRegex(table, r"(?s)1 thread,.*GB/s.*\ncpu-token +f32 .*1 pass")

    def test_small_calls_are_timed(self) -> None:
        results = self.document("bench", "--small-calls", "--repeats=1")["results"]
        self.assertEqual([r["name"] for r in results], ["core", "call"])
        self.assertGreater(min(r["us"] for r in results), 0)

    def test_saved_inputs_are_named_by_their_numbers_in_the_list(self) -> None:
        row = self.document("bench", "--list", "cpu-token")["workloads"][0]
        views = [row["x"], *(view for step in row["steps"] for view in step["operands"])]
        with tempfile.TemporaryDirectory() as folder:
            self.text("bench", "cpu-token", "--repeats=1", "--save-inputs", folder)
            sizes = {path.name: path.stat().st_size for path in Path(folder).iterdir()}
        self.assertEqual(set(sizes), {f"cpu-token.{view['number']}" for view in views})
        self.assertGreaterEqual(min(sizes.values()), 4 * 4096)
        done = run("bench", "cpu-token", "--save-inputs", folder)
        self.assertEqual(done.returncode, 1)
        self.assertIn(f"cannot write {folder}", done.stderr.decode())

    @unittest.skipUnless(Path("/dev/full").exists(), "needs /dev/full")
    def test_a_full_disk_is_a_failure(self) -> None:
        with Path("/dev/full").open("wb") as full:
            done = subprocess.run([COMMAND, "--help"], stdout=full, stderr=subprocess.PIPE)
        self.assertEqual(done.returncode, 1)


if __name__ == "__main__":
    unittest.main()
