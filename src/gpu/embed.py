#!/usr/bin/env python3
"""Writes a C file that holds other files: embed.py OUTPUT SYMBOL FILE...

A fatbin becomes an array. Sources become a list of strings that ends with NULL, so that the linker
keeps one copy of a file that several programs have.
"""

import re
import sys
from pathlib import Path

BYTES_PER_LINE = 32


def read(path: Path) -> bytes:
    """Source loses its comments and indentation, which are a third of it."""
    data = path.read_bytes()
    return data if path.suffix == ".fatbin" else re.sub(rb"(?s)(?:/\*.*?\*/| )+", b" ", data)


def literal(path: Path) -> str:
    """A string compiles many times faster than a list of numbers."""
    data, escapes = read(path), [f"\\{byte:o}" for byte in range(256)]
    return "\n".join(
        '"' + "".join(escapes[byte] for byte in data[start : start + BYTES_PER_LINE]) + '"'
        for start in range(0, max(len(data), 1), BYTES_PER_LINE)
    )


def main() -> None:
    output, symbol, *inputs = sys.argv[1:]
    literals = ",\n".join(literal(Path(name)) for name in inputs)
    if inputs[0].endswith(".fatbin"):
        text = f"_Alignas(16) const char {symbol}[] =\n{literals};\n"
    else:
        text = f"const char *const {symbol}[] = {{\n{literals},\n0}};\n"
    Path(output).write_text(text, encoding="ascii")


if __name__ == "__main__":
    main()
