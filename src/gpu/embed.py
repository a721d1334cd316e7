#!/usr/bin/env python3
"""Writes a C file that holds other files, joined and terminated: embed.py OUTPUT SYMBOL FILE..."""

import re
import sys
from pathlib import Path

BYTES_PER_LINE = 32


def read(path: Path) -> bytes:
    """Source loses its comments and indentation, which are a third of it."""
    data = path.read_bytes()
    return data if path.suffix == ".fatbin" else re.sub(rb"(?s)(?:/\*.*?\*/| )+", b" ", data)


def main() -> None:
    output, symbol, *inputs = sys.argv[1:]
    data = b"".join(read(Path(name)) for name in inputs)
    # A string compiles many times faster than a list of numbers.
    escapes = [f"\\{byte:o}" for byte in range(256)]
    lines = [
        '"' + "".join(escapes[byte] for byte in data[start : start + BYTES_PER_LINE]) + '"'
        for start in range(0, len(data), BYTES_PER_LINE)
    ]
    Path(output).write_text(
        f"_Alignas(16) const char {symbol}[] =\n" + "\n".join(lines) + ";\n", encoding="ascii"
    )


if __name__ == "__main__":
    main()
