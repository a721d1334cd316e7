"""What a benchmark says of many rows' ratios."""

import bisect
import statistics

EDGES = (0.6, 0.9, 1.0, 1.2, 1.5, 2.0)
WORST_SHOWN = 3


def mean_and_worst(ratios: dict[str, float]) -> str:
    worst = sorted(ratios, key=ratios.__getitem__)[:WORST_SHOWN]
    return (
        f"mean {statistics.geometric_mean(ratios.values()):.2f} over {len(ratios)}; "
        f"worst {', '.join(f'{name} {ratios[name]:.2f}' for name in worst)}"
    )


def distribution(ratios: dict[str, float]) -> str:
    bins = [bisect.bisect(EDGES, ratio) for ratio in ratios.values()]
    labels = [f"under {EDGES[0]:g}", *(f"from {edge:g}" for edge in EDGES)]
    counts = ", ".join(f"{bins.count(place)} {label}" for place, label in enumerate(labels))
    return f"median {statistics.median(ratios.values()):.2f}; {counts}"
