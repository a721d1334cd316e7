#!/usr/bin/env python3
"""Draws the real chains' leads as SVG, from JSON files of chains.py.

Each file gets a band for each direction: a dot for each chain, with the mean and the worst named.
"""

import argparse
import json
import math
import statistics
import sys
from collections import Counter
from html import escape
from pathlib import Path
from typing import Any

# In pixels. Each doubling of the lead is as long as the next.
WIDTH, LEFT, RIGHT, TOP, TITLE, BAND, BOTTOM = 760, 250, 24, 36, 24, 62, 30
DOT = 6
AHEAD, BEHIND, INK, GRID = "#2a78b8", "#c8553d", "#24292f", "#d8dee4"
CAPTION = (
    "How many times as fast as the better of PyTorch eager and torch.compile; a dot is a chain"
)
BOLD = ' font-weight="bold"'


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words)}</text>'


def _line(x: float, top: float, length: float, colour: str, width: int = 1) -> str:
    return f'<path d="M{x:.1f} {top:.0f}v{length:.0f}" stroke="{colour}" stroke-width="{width}"/>'


def leads_of(document: dict[str, Any]) -> dict[str, dict[str, float]]:
    """By direction and row. A row that failed is refused, since its absence would flatter us."""
    found: dict[str, dict[str, float]] = {}
    for name, row in document["rows"].items():
        if name.startswith("random-"):
            continue
        if row["errors"]:
            raise ValueError(f"{name} failed: {row['errors'][0]}")
        for direction, ms in row["ms"].items():
            lead = min(ms["eager"], ms["compile"]) / ms["normfuse"]
            found.setdefault(direction, {})[name] = lead
    if not found:
        raise ValueError("it has no real chains")
    return found


class Axis:
    def __init__(self, leads: list[float]) -> None:
        self.first = math.floor(math.log2(min(*leads, 0.99)))
        self.last = math.ceil(math.log2(max(*leads, 1.01)))

    def x(self, lead: float) -> float:
        share = (math.log2(lead) - self.first) / (self.last - self.first)
        return LEFT + share * (WIDTH - LEFT - RIGHT)

    def draw(self, bottom: int) -> list[str]:
        shapes = []
        for lead in (2.0**power for power in range(self.first, self.last + 1)):
            shapes.append(
                _line(self.x(lead), TOP + TITLE, bottom - TOP - TITLE, INK if lead == 1 else GRID)
            )
            shapes.append(_text(self.x(lead), bottom + 16, f"{lead:g}x", ' text-anchor="middle"'))
        return shapes


def _band(direction: str, leads: dict[str, float], axis: Axis, top: int) -> list[str]:
    middle, mean = top + BAND / 2, statistics.geometric_mean(leads.values())
    worst = min(leads, key=leads.__getitem__)
    shapes = [
        _text(
            24, middle - 4, f"{direction}: mean {mean:.2f}x over {len(leads)}", ' font-size="14"'
        ),
        _text(24, middle + 13, f"worst {leads[worst]:.2f}x, {worst}"),
    ]
    columns = {name: round(axis.x(lead) / DOT) for name, lead in leads.items()}
    heights, stacked = Counter(columns.values()), Counter[int]()
    pitch = min(DOT, (BAND - 2 * DOT) / max(heights.values()))
    for name, column in columns.items():
        y = middle + pitch * (stacked[column] - (heights[column] - 1) / 2)
        stacked[column] += 1
        shapes.append(
            f'<circle cx="{axis.x(leads[name]):.1f}" cy="{y:.1f}" r="{DOT / 2}" '
            f'fill="{AHEAD if leads[name] >= 1 else BEHIND}" fill-opacity="0.8">'
            f"<title>{escape(name)} {leads[name]:.2f}x</title></circle>"
        )
    return [*shapes, _line(axis.x(mean), top + DOT, BAND - 2 * DOT, INK, 3)]


def draw(documents: list[dict[str, Any]]) -> str:
    panels = [(document["conditions"], leads_of(document)) for document in documents]
    axis = Axis(
        [lead for _, bands in panels for leads in bands.values() for lead in leads.values()]
    )
    shapes, y = [], TOP
    for title, bands in panels:
        shapes.append(_text(12, y + TITLE - 8, title, BOLD))
        y += TITLE
        for direction, leads in bands.items():
            shapes += _band(direction, leads, axis, y)
            y += BAND
    height = y + BOTTOM
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12" fill="{INK}">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        _text(12, 22, CAPTION, ' font-size="14"'),
    ]
    return "\n".join([*lines, *axis.draw(y), *shapes, "</svg>\n"])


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
