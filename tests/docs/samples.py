"""Finds the code samples in README.md and docs/, and checks all that need no Python package.

Usage: samples.py COMPILER...

A C sample is a part of a file that the build compiles, or else compiles after context.h. A CMake
or Meson sample is a part of a file that scripts/test-packaging builds. A Python sample must parse;
python/tests/test_docs.py runs it.
"""

import ast
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

BLOCK = re.compile(r"^( *)(```+|~~~+) *(\S*)[^\n]*\n(.*?)^\1\2 *$", re.MULTILINE | re.DOTALL)
CHAIN_IN_TABLE = re.compile(r"^\| [^|`]+ \| `(nf_\w+\([^`]*)`", re.MULTILINE)
NOT_CODE = {"", "text", "sh", "json", "ini"}
LOOKS_LIKE_CODE = re.compile(r"\bnf_\w+\(.*\);|^(import \w|from \S+ import )", re.MULTILINE)

BUILT_FILES = {
    "c": ["examples/*.[ch]", "src/**/*.[ch]", "tests/**/*.[ch]", "include/**/*.h"],
    "cmake": ["tests/packaging/CMakeLists.txt"],
    "meson": ["tests/packaging/meson.build"],
}


@dataclass(frozen=True)
class Sample:
    page: str
    line: int
    language: str
    text: str


def find_samples() -> list[Sample]:
    samples = []
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        text = page.read_text(encoding="utf-8")
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start(4)) + 1
            name = str(page.relative_to(ROOT))
            samples.append(Sample(name, line, block[3], textwrap.dedent(block[4])))
    return [*samples, cookbook()]


def cookbook() -> Sample:
    """The chains in the cookbook's table, as one sample."""
    name = "docs/operators.md"
    before, table = (ROOT / name).read_text(encoding="utf-8").split("## Cookbook")
    chains = CHAIN_IN_TABLE.findall(table.split("\n## ")[0])
    if not chains:
        raise ValueError(f"{name} has no chains in its cookbook")
    lines = [f"(void)(nf_step[]){{{chain}}};" for chain in chains]
    return Sample(name, before.count("\n") + 1, "c", "\n".join(lines))


def is_excerpt(sample: Sample) -> bool:
    """Of a file that is built, white space aside."""
    wanted = " ".join(sample.text.split())
    files = (file for pattern in BUILT_FILES[sample.language] for file in ROOT.glob(pattern))
    return any(wanted in " ".join(file.read_text(encoding="utf-8").split()) for file in files)


def as_c_file(sample: Sample) -> str:
    """Whatever has its address taken and isn't in context.h is a tensor, or an array of them."""
    known = set(re.findall(r"\w+", (HERE / "context.h").read_text()))
    lines = ['#include "context.h"']
    for name, bracket in dict(re.findall(r"[(,{=]\s*&(\w+)(\[?)", sample.text)).items():
        if name not in known:
            lines.append(f"extern nf_tensor {name}{'[]' if bracket else ''};")
    body = f'#line {sample.line} "{sample.page}"\n{sample.text}'
    defines_function = re.search(r"^\w[^=;\n]*\)\n\{", sample.text, re.MULTILINE)
    if defines_function:
        return f"#include <normfuse/normfuse.h>\n{body}"
    return "\n".join([*lines, "void sample(void) {", body, "}"])


def find_fault(sample: Sample, compiler: list[str]) -> str:
    if sample.language in NOT_CODE:
        unlabelled = sample.language == "" and LOOKS_LIKE_CODE.search(sample.text)
        return "it looks like code: name its language" if unlabelled else ""
    if sample.language == "python":
        try:
            ast.parse(sample.text)
        except SyntaxError as error:
            return str(error)
        return ""
    if sample.language not in BUILT_FILES:
        return f"nothing checks a sample in '{sample.language}'"
    if is_excerpt(sample):
        return ""
    if sample.language != "c":
        return f"it is no part of {BUILT_FILES[sample.language][0]}"

    flags = ["-std=c11", "-Wall", "-Wno-unused", "-Werror", f"-I{ROOT / 'include'}", f"-I{HERE}"]
    command = [*compiler, *flags, "-fsyntax-only", "-xc", "-"]
    result = subprocess.run(command, input=as_c_file(sample), text=True, capture_output=True)
    if result.returncode == 0:
        return ""
    return f"it is no part of a built file, and fails after tests/docs/context.h:\n{result.stderr}"


def main() -> int:
    samples = find_samples()
    faults = [(sample, fault) for sample in samples if (fault := find_fault(sample, sys.argv[1:]))]
    for sample, fault in faults:
        print(f"{sample.page}:{sample.line}: {fault}")
    checked = sum(sample.language not in NOT_CODE for sample in samples)
    print(f"{checked} samples, {len(faults)} faults")
    return 1 if faults or not checked else 0


if __name__ == "__main__":
    sys.exit(main())
