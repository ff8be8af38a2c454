"""A race's results, as Markdown tables."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.harl_run import HarlRun
from benchmarks.judge import Verdict
from benchmarks.peers import PeerRun
from benchmarks.suites import AWKWARD, REGULAR
from benchmarks.turns import paired, table

FIFTH, MINUTE, TENTH = "fifth", "minute", "tenth"
SEEDS = (FIFTH, "second seed", "third seed")


@dataclass(frozen=True)
class Heat:
    """One operator's part of a race."""

    workload: str
    runs: dict[str, HarlRun]
    peers: dict[str, PeerRun]
    verdict: Verdict

    def over(self, run: str, peer: str) -> float:
        return paired(self.verdict.kernels[run], self.verdict.kernels[peer])


def report(heats: Sequence[Heat]) -> str:
    parts = [_speeds(heats, FIFTH), _times(heats), _speeds(heats, MINUTE)]
    return "\n\n".join(filter(None, [*parts, _others(heats), _seeds(heats)]))


def _speeds(heats: Sequence[Heat], run: str) -> str:
    rows, ratios = [], {}
    for heat in (heat for heat in heats if run in heat.runs):
        verdict, library = heat.verdict, heat.verdict.best_library()
        sides = verdict.kernels[run], verdict.kernels["warm"], verdict.libraries[library]
        cells = [f"{statistics.median(s):.0f} ({paired(s, verdict.peak):.0%})" for s in sides]
        ratios[heat.workload] = pair = heat.over(run, "warm"), verdict.over_library(run)
        cells[2] += f" {library}"
        rows.append([f"`{heat.workload}`", *cells, *(f"{ratio:.2f}" for ratio in pair)])
    for name, suite in (("regular", REGULAR), ("awkward", AWKWARD), ("all", REGULAR + AWKWARD)):
        if pairs := [ratios[workload] for workload in suite if workload in ratios]:
            means = (statistics.geometric_mean(column) for column in zip(*pairs, strict=True))
            rows.append([f"Geometric mean, {name}", "", "", "", *(f"**{m:.2f}**" for m in means)])
    header = ["GFLOPS (share of peak)", f"HARL, a {run}", "MetaSchedule", "Best library"]
    return table([*header, "Over MetaSchedule", "Over the library"], rows) if rows else ""


def _times(heats: Sequence[Heat]) -> str:
    phases = ("start_up", "search", "build", "timing", "play_off")
    rows = []
    for heat in heats:
        run, peer = heat.runs[FIFTH], heat.peers["warm"]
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
    return table([*header, "Start-up", "Search", "Build", "Timing", "Re-measuring", "Memory"], rows)


def _others(heats: Sequence[Heat]) -> str:
    rows = []
    for heat in heats:
        for name, peer in heat.peers.items():
            if name != "warm":
                run = TENTH if name == "long" else FIFTH
                times = [f"{x.wall_s:.0f} s ({x.trials})" for x in (peer, heat.runs[run])]
                rows.append([f"`{heat.workload}`, {name}", *times, f"{heat.over(run, name):.2f}"])
    header = ["Wall time (trials)", "MetaSchedule", "HARL", "HARL's speed over it"]
    return table(header, rows) if rows else ""


def _seeds(heats: Sequence[Heat]) -> str:
    rows = [
        [f"`{heat.workload}`", *(f"{heat.over(seed, FIFTH):.2f}" for seed in SEEDS[1:])]
        for heat in heats
        if SEEDS[-1] in heat.runs
    ]
    return table(["Speed over the first seed's", "Second", "Third"], rows) if rows else ""
