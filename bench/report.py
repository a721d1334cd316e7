"""The timings of compare.py, as Markdown and JSON."""

import statistics
from dataclasses import dataclass, field

import summary as ratios
from command import Workload
from roster import PEERS

PYTORCH = ["eager", "compile"]


@dataclass
class Row:
    workload: Workload
    peers: list[str]  # those that count towards the best one
    # By contestant: a back end, a back end's copy ("cuda copy") or a peer. One median a round.
    rounds: dict[str, list[float]] = field(default_factory=dict)
    gaps: dict[str, str] = field(default_factory=dict)
    kernels: dict[str, str] = field(default_factory=dict)

    def record(self, contestant: str, ms: float) -> None:
        self.rounds.setdefault(contestant, []).append(ms)

    def ms(self, contestant: str) -> float | None:
        if contestant in self.gaps or contestant not in self.rounds:
            return None
        return statistics.median(self.rounds[contestant])

    def lead(self, backend: str, among: list[str] | None = None) -> float | None:
        """The best peer's time over ours."""
        ours = self.ms(backend)
        peers = [ms for peer in among or self.peers if (ms := self.ms(peer))]
        return min(peers) / ours if ours and peers else None

    def as_json(self, backends: list[str]) -> dict[str, object]:
        return {
            "name": self.workload["name"],
            "dtype": self.workload["dtype"],
            "ms": {contestant: self.ms(contestant) for contestant in self.rounds},
            "lead": self.lead(backends[0]),
            "kernels": self.kernels,
            "gaps": self.gaps,
        }


def _line(cells: list[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def _number(value: float | None, form: str) -> str:
    return "n/a" if value is None else format(value, form)


def header(backends: list[str], peers: list[str]) -> str:
    cells = ["name", "dtype", *(PEERS[peer].title for peer in peers), "copy"]
    cells += [cell for backend in backends for cell in (f"normfuse {backend}", "lead")]
    return _line(cells) + "\n" + _line(["---"] * len(cells))


def line(row: Row, backends: list[str], peers: list[str]) -> str:
    cells = [row.workload["name"], row.workload["dtype"]]
    cells += [_number(row.ms(name), "#.4g") for name in [*peers, f"{backends[0]} copy"]]
    for backend in backends:
        cells += [_number(row.ms(backend), "#.4g"), _number(row.lead(backend), ".2f")]
    return _line(cells)


def summary(rows: list[Row], backends: list[str]) -> list[str]:
    lines = []
    for backend in backends:
        for whom, among in (("the best peer", None), ("the better of PyTorch's two", PYTORCH)):
            leads = {r.workload["name"]: lead for r in rows if (lead := r.lead(backend, among))}
            if leads:
                lines.append(f"- {backend}, lead over {whom}: {ratios.mean_and_worst(leads)}.")
    places: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for who, why in row.gaps.items():
            title = PEERS[who].title if who in PEERS else who
            places.setdefault((title, why), []).append(row.workload["name"])
    return lines + [f"- {who} on {', '.join(names)}: {why}" for (who, why), names in places.items()]
