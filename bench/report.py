"""One row's timings, what they say about the bars, and both as Markdown and JSON."""

import statistics
from dataclasses import asdict, dataclass, field, replace

import bars
from command import Workload
from roster import PEERS

PYTORCH = ["eager", "compile"]


@dataclass
class Row:
    workload: Workload
    has_own_dtype: bool  # the GPU bars are set for no other
    peers: list[str]  # those that count towards the best one
    # By contestant: a back end, a back end's copy ("cuda copy") or a peer. One median a round.
    rounds: dict[str, list[float]] = field(default_factory=dict)
    gaps: dict[str, str] = field(default_factory=dict)
    unsupported: set[str] = field(default_factory=set)  # gaps that leave the best peer known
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

    def is_judged_by_peers(self, backend: str) -> bool:
        return backend == "cpu" or self.workload["name"] in bars.CUDA_OVER_PEER

    def knows_best_peer(self) -> bool:
        return all(self.ms(peer) or peer in self.unsupported for peer in self.peers)

    def _bars(self, backend: str) -> bars.Bars | None:
        name = self.workload["name"]
        if self.is_judged_by_peers(backend) and not all(map(self.ms, PYTORCH)):
            return None
        if backend == "cpu":
            in_table = "cpu" in self.workload["tables"]
            return bars.CPU_PRODUCTS.get(name, bars.CPU) if in_table else None
        table = {**bars.CUDA, **bars.CUDA_OVER_PEER} if backend == "cuda" else bars.OPENCL
        return table.get(name) if self.has_own_dtype else None

    def verdict(self, backend: str) -> bars.Verdict | None:
        if self.is_judged_by_peers(backend):
            if not (lead := self.lead(backend)):
                return None
            verdict = bars.judge(
                1 / lead, self._bars(backend), 1 / (self.lead(backend, PYTORCH) or lead)
            )
            unproven = backend == "cpu" and verdict.tuned_holds and not self.knows_best_peer()
            return replace(verdict, tuned_holds=None) if unproven else verdict
        ours, copy = self.ms(backend), self.ms("cuda copy")
        return bars.judge(ours / copy, self._bars(backend)) if ours and copy else None

    def as_json(self, backends: list[str]) -> dict[str, object]:
        return {
            "name": self.workload["name"],
            "dtype": self.workload["dtype"],
            "ms": {contestant: self.ms(contestant) for contestant in self.rounds},
            "lead": self.lead(backends[0]),
            "bars": {b: asdict(verdict) for b in backends if (verdict := self.verdict(b))},
            "kernels": self.kernels,
            "gaps": self.gaps,
        }


def _line(cells: list[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def _number(value: float | None, form: str) -> str:
    return "n/a" if value is None else format(value, form)


def _bar(bar: float | None, holds: bool | None) -> str:
    words = {True: "holds", False: "**missed**", None: "unknown"}
    return "" if bar is None else f"{bar:.2f} {words[holds]}"


def header(backends: list[str], peers: list[str]) -> str:
    cells = ["name", "dtype", *(PEERS[peer].title for peer in peers), "copy"]
    for backend in backends:
        yardstick = "best peer" if backend == "cpu" else "copy"
        cells += [f"normfuse {backend}", f"over {yardstick}", "first", "tuned"]
    return _line(cells) + "\n" + _line(["---"] * len(cells))


def line(row: Row, backends: list[str], peers: list[str]) -> str:
    cells = [row.workload["name"], row.workload["dtype"]]
    cells += [_number(row.ms(name), "#.4g") for name in [*peers, f"{backends[0]} copy"]]
    for backend in backends:
        cells.append(_number(row.ms(backend), "#.4g"))
        if verdict := row.verdict(backend):
            by_peer = backend != "cpu" and row.is_judged_by_peers(backend)
            cells.append(f"{verdict.ratio:.3f}{' of best peer' if by_peer else ''}")
            cells.append(_bar(verdict.first_bar, verdict.first_holds))
            cells.append(_bar(verdict.tuned_bar, verdict.tuned_holds))
        else:
            cells += ["n/a", "", ""]
    return _line(cells)


def _mean_lead(
    rows: list[Row], backend: str, which: str, among: list[str] | None = None
) -> list[str]:
    leads = [lead for row in rows if (lead := row.lead(backend, among))]
    if not leads:
        return []
    whom = "the better of PyTorch's two" if among else "the best peer"
    return [
        f"- {backend}: {statistics.geometric_mean(leads):.2f} times as fast as {whom}, as a "
        f"geometric mean over {len(leads)} of {len(rows)} rows{which}."
    ]


def summary(rows: list[Row], backends: list[str]) -> list[str]:
    lines = [line for backend in backends for line in _mean_lead(rows, backend, "")]
    if "cpu" in backends:
        forward = [row for row in rows if not row.workload["backward"]]
        passes = [row for row in forward if row.workload["steps"][0]["operation"] != "linear"]
        which = f" that are forward passes (the tuned bar is {bars.CPU_MEAN_LEAD})"
        lines += _mean_lead(passes, "cpu", which)
    if "cuda" in backends:
        lines += _mean_lead(rows, "cuda", f" (the tuned bar is {bars.CUDA_MEAN_LEAD})", PYTORCH)
    places: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for who, why in row.gaps.items():
            title = PEERS[who].title if who in PEERS else who
            places.setdefault((title, why), []).append(row.workload["name"])
    return lines + [f"- {who} on {', '.join(names)}: {why}" for (who, why), names in places.items()]
