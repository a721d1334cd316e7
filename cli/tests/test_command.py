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
                listed = self.document(*shlex.split(example, comments=True), "--list")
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
        }.items():
            with self.subTest(line):
                done = run(*line.split())
                self.assertEqual((done.returncode, done.stdout), (2, b""))
                self.assertIn(named, done.stderr.decode())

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

    def test_small_calls_are_given_with_their_limits(self) -> None:
        results = self.document("bench", "--small-calls", "--repeats=1")["results"]
        self.assertEqual([(r["name"], r["limit_us"]) for r in results], [("core", 1), ("call", 2)])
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
