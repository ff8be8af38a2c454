"""A race's results, as Markdown tables."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.harl_run import HarlRun
from benchmarks.judge import Verdict
from benchmarks.peers import PeerRun
from benchmarks.suites import REGULAR
from benchmarks.turns import paired, table


@dataclass(frozen=True)
class Heat:
    """One operator's part of a race."""

    workload: str
    harl: HarlRun
    peers: dict[str, PeerRun]
    verdict: Verdict

    def over(self, peer: str) -> float:
        return paired(self.verdict.kernels["harl"], self.verdict.kernels[peer])

    def over_library(self) -> float:
        verdict = self.verdict
        return paired(verdict.kernels["harl"], verdict.libraries[verdict.best_library()])


def report(heats: Sequence[Heat]) -> str:
    return "\n\n".join(part for part in (_speeds(heats), _times(heats), _others(heats)) if part)


def _speeds(heats: Sequence[Heat]) -> str:
    rows = []
    for heat in heats:
        verdict, library = heat.verdict, heat.verdict.best_library()
        sides = verdict.kernels["harl"], verdict.kernels["warm"], verdict.libraries[library]
        cells = [f"{statistics.median(s):.0f} ({paired(s, verdict.peak):.0%})" for s in sides]
        ratios = f"{heat.over('warm'):.2f}", f"{heat.over_library():.2f}"
        rows.append([f"`{heat.workload}`", *cells[:2], f"{cells[2]} {library}", *ratios])
    if regular := [heat for heat in heats if heat.workload in REGULAR]:
        means = (
            statistics.geometric_mean(heat.over("warm") for heat in regular),
            statistics.geometric_mean(heat.over_library() for heat in regular),
        )
        rows.append(
            ["Geometric mean, regular shapes", "", "", "", *(f"**{m:.2f}**" for m in means)]
        )
    header = ["GFLOPS (share of peak)", "HARL", "Warm MetaSchedule", "Best library"]
    return table([*header, "HARL over MetaSchedule", "HARL over library"], rows)


def _times(heats: Sequence[Heat]) -> str:
    phases = ("start_up", "search", "build", "timing", "play_off")
    rows = []
    for heat in heats:
        run, peer = heat.harl, heat.peers["warm"]
        rows.append(
            [
                f"`{heat.workload}`",
                f"{peer.wall_s:.0f} s ({peer.trials})",
                f"{run.limit_s:.1f} s",
                f"{run.wall_s:.1f} s ({run.trials})",
                f"{run.first_kernel_s:.1f} s",
                *(f"{run.seconds[phase] / run.wall_s:.0%}" for phase in phases),
                f"{run.peak_bytes / 1e9:.1f} GB",
            ]
        )
    header = ["Wall time (trials)", "MetaSchedule", "HARL's limit", "HARL", "First kernel"]
    return table([*header, "Start-up", "Search", "Build", "Timing", "Play-off", "Memory"], rows)


def _others(heats: Sequence[Heat]) -> str:
    rows = [
        [
            f"{name}, `{heat.workload}`",
            f"{run.wall_s:.0f} s ({run.trials})",
            f"{heat.over(name):.2f}",
        ]
        for heat in heats
        for name, run in heat.peers.items()
        if name != "warm"
    ]
    return (
        table(["Other MetaSchedules", "Wall time (trials)", "HARL over it"], rows) if rows else ""
    )
