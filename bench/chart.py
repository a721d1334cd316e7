#!/usr/bin/env python3
"""Draws results of compare.py as SVG: a panel for each JSON file, and a bar for each row's lead."""

import argparse
import json
import math
import sys
from html import escape
from pathlib import Path
from typing import Any

# In pixels. Bars start at a lead of 1, and each doubling is as long as the next.
PANEL, NAME_END, ORIGIN, DOUBLING = 290, 96, 132, 38
TOP, PITCH, BAR = 66, 17, 11
SHORTEST, LONGEST = 0.55, 10
AHEAD, BEHIND, INK = "#2a78b8", "#c8553d", "#24292f"
CAPTION = "How many times as fast normfuse is as the best peer (logarithmic scale)"


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words)}</text>'


def _title(document: dict[str, Any]) -> str:
    backend, device = next(iter(document["devices"].items()))
    dtypes = {row["dtype"] for row in document["results"]}
    parts = [device["name"], *([device["features"]] if backend == "cpu" else [])]
    return ", ".join([*parts, *(dtypes if len(dtypes) == 1 else [])])


def _panel(document: dict[str, Any], left: int) -> list[str]:
    origin, rows = left + ORIGIN, document["results"]
    shapes = [_text(left + 12, TOP - 20, _title(document), ' font-weight="bold"')]
    for place, row in enumerate(rows):
        y, lead = TOP + place * PITCH, row["lead"]
        shapes.append(_text(left + NAME_END, y, row["name"], ' text-anchor="end"'))
        length = DOUBLING * math.log2(min(max(lead or 1, SHORTEST), LONGEST))
        shapes.append(
            f'<rect x="{origin + min(length, 0):.1f}" y="{y - BAR + 1}" width="{abs(length):.1f}" '
            f'height="{BAR}" fill="{AHEAD if length > 0 else BEHIND}"/>'
        )
        shapes.append(_text(origin + max(length, 0) + 4, y, f"{lead:.2f}" if lead else "n/a"))
    return [*shapes, f'<path d="M{origin} {TOP - BAR - 2}v{len(rows) * PITCH}" stroke="{INK}"/>']


def draw(documents: list[dict[str, Any]]) -> str:
    width = max(len(documents), 2) * PANEL + 10
    height = TOP + PITCH * max(len(document["results"]) for document in documents)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="{INK}">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(12, 22, CAPTION, ' font-size="14"'),
    ]
    for place, document in enumerate(documents):
        lines += _panel(document, place * PANEL)
    return "\n".join([*lines, "</svg>\n"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="JSON")
    try:
        print(draw([json.loads(path.read_text()) for path in parser.parse_args().results]), end="")
    except (OSError, ValueError, KeyError, TypeError) as error:
        print(f"chart.py: cannot read the results: {error!r}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
