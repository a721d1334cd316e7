"""Compares the binary interface with pinned.txt, and checks what the libraries define and need.

The structs, enums and constants are found in the headers, so a new one can't go unpinned.
"""

import argparse
import difflib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

PINNED = Path(__file__).resolve().with_name("pinned.txt")
INCLUDE = PINNED.parents[2] / "include"

# Before glibc 2.34, threads and dlopen were in libraries of their own.
MAY_NEED = re.compile(r"(lib(c|m|pthread|dl|gomp|omp)|ld-linux[-\w]*)\.so[.\d]*")


def output_of(*command: str | Path) -> str:
    environment = {**os.environ, "LC_ALL": "C"}
    return subprocess.check_output(command, text=True, env=environment)


def read_headers() -> str:
    text = "".join(header.read_text() for header in sorted(INCLUDE.glob("normfuse/*.h")))
    return re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)


def facts_of(headers: str) -> Iterator[tuple[str, str]]:
    """The wording of each fact, and the C expression that gives its number."""
    for name in re.findall(r"#define (NF_MAX_\w+)", headers):
        yield name, name
    for kind, body, name in re.findall(
        r"typedef (struct|enum) \w* ?\{(.*?)\} (\w+);", headers, re.S
    ):
        yield f"{name} size", f"sizeof({name})"
        if kind == "enum":
            for enumerator in re.findall(r"(?:^|,)\s*(\w+)", body):
                yield enumerator, enumerator
            continue
        yield f"{name} alignment", f"_Alignof({name})"
        for field in re.findall(r"(\w+)(?:\[\w+\])*\s*[,;]", body):
            yield f"{name}.{field} offset", f"offsetof({name}, {field})"
            yield f"{name}.{field} size", f"sizeof((({name} *)0)->{field})"


def measure_types(headers: str, compiler: list[str]) -> list[str]:
    prints = (f'printf("{words} %d\\n", (int){value});' for words, value in facts_of(headers))
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "probe.c"), Path(folder, "probe")
        source.write_text(
            "#include <normfuse/normfuse.h>\n#include <stdio.h>\n"
            f"int main(void) {{ {' '.join(prints)} }}\n"
        )
        output_of(*compiler, "-I", INCLUDE, source, "-o", program)
        return output_of(program).splitlines()


def symbols_of(library: Path, table: str) -> list[str]:
    """Leaves out version nodes, which have the type A."""
    listing = output_of("nm", table, "--defined-only", library)
    return sorted(re.findall(r"^\w+ [^A] (\S+)$", listing, re.MULTILINE))


def dynamic_entries(library: Path, tag: str) -> list[str]:
    return re.findall(rf"\({tag}\).*\[(.+)\]", output_of("readelf", "--dynamic", library))


def find_faults(headers: str, shared: Path, static: Path) -> Iterator[str]:
    exported = {symbol.split("@")[0] for symbol in symbols_of(shared, "--dynamic")}
    declared = set(re.findall(r"^NF_API [^(]*?(\w+)\(", headers, re.MULTILINE))
    for name in sorted(exported - declared):
        yield f"{name} is exported, but no header declares it"
    for name in sorted(declared - exported):
        yield f"{name} is declared, but not exported"

    # A static link sees the internal names too. Those with a dot are the compiler's own.
    for name in sorted(exported.union(symbols_of(static, "--extern-only"))):
        if not name.startswith("nf_") and "." not in name:
            yield f"{name} lacks the prefix nf_, and could clash with a program's own name"
    for name in dynamic_entries(shared, "NEEDED"):
        if not MAY_NEED.fullmatch(name):
            yield f"the library needs {name}; it may need only libc, libm and the OpenMP runtime"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("static", type=Path)
    parser.add_argument("compiler", nargs="+")
    options = parser.parse_args()

    headers = read_headers()
    found = [f"soname {name}" for name in dynamic_entries(options.shared, "SONAME")]
    found += measure_types(headers, options.compiler) + symbols_of(options.shared, "--dynamic")
    if os.environ.get("PIN_ABI"):
        PINNED.write_text("\n".join(found) + "\n")

    faults = list(find_faults(headers, options.shared, options.static))
    pinned = PINNED.read_text().splitlines()
    if found != pinned:
        faults += difflib.unified_diff(pinned, found, "pinned", "built", n=0, lineterm="")
        faults.append("A lost line breaks existing programs. Pin additions with `ninja pin-abi`.")
    print("\n".join(faults) or f"{len(found)} facts are as pinned")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
