#!/usr/bin/env python3
"""Writes a C file with the headers that NVRTC may include: embed_headers.py OUTPUT DEPFILE"""

import hashlib
import re
import runpy
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCE = HERE.parent
FOLDERS = [SOURCE / "gpu", HERE]
STAND_INS = HERE / "c_headers"


def find_headers() -> dict[str, Path]:
    """Every header of FOLDERS and all that they include, by the name that includes it."""
    pending = [path for folder in FOLDERS for path in folder.rglob("*")]
    headers: dict[str, Path] = {}
    while pending:
        path = pending.pop()
        name = path.relative_to(STAND_INS if path.parent == STAND_INS else SOURCE).as_posix()
        if path.suffix in (".h", ".cuh", ".cu") and path.is_file() and name not in headers:
            headers[name] = path
            included = re.findall(r'^#\s*include "(.+)"', path.read_text("utf-8"), re.MULTILINE)
            pending += [SOURCE / other for other in included]
    return dict(sorted(headers.items()))


def main() -> None:
    output, depfile = sys.argv[1:]
    headers = find_headers()
    names = ",\n".join(f'"{name}"' for name in headers)
    literal = runpy.run_path(str(SOURCE / "gpu" / "embed.py"))["literal"]
    texts = ",\n".join(map(literal, headers.values()))
    digest = hashlib.sha256((names + texts).encode()).hexdigest()
    Path(output).write_text(
        f"const int nf_cuda_header_count = {len(headers)};\n"
        f'const char nf_cuda_header_digest[] = "{digest}";\n'
        f"const char *const nf_cuda_header_names[] = {{\n{names}}};\n"
        f"const char *const nf_cuda_header_texts[] = {{\n{texts}}};\n",
        encoding="ascii",
    )
    # A folder changes when a file is added to it.
    inputs = sorted({*headers.values(), *(path.parent for path in headers.values())})
    target, *escaped = (path.as_posix().replace(" ", "\\ ") for path in [Path(output), *inputs])
    Path(depfile).write_text(f"{target}: {' '.join(escaped)}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
