"""The peers' runs. They are slow, so each is made once for a CPU and a TVM, and committed."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import tvm

from benchmarks.suites import TRIALS

ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class PeerRun:
    wall_s: float
    """From the start of the process to a built kernel."""
    trials: int
    trace: Any
    checkpoints: list[dict[str, Any]] = field(default_factory=list)
    """The same three, on the way. No peer looks at its trial limit, so each is a shorter run."""

    def after(self, trials: int) -> PeerRun:
        earlier = [each for each in self.checkpoints if each["trials"] == trials]
        return PeerRun(**earlier[0]) if earlier else self

    def stages(self) -> list[PeerRun]:
        return [*(PeerRun(**each) for each in self.checkpoints), self]


def machine_name(target: dict[str, Any]) -> str:
    """What a stored run is valid for: the CPU's model, the thread count and TVM's version."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*:\s*(.*)", info.read_text()) if info.exists() else None
    name = f"{model[1] if model else ''} {target['mcpu']} {target['num-cores']}t"
    return re.sub(r"[^a-z0-9.]+", "-", f"{name} tvm {tvm.__version__}".lower()).strip("-")


def peer_run(
    workload: str, target: dict[str, Any], variant: str = "warm", trials: int = TRIALS
) -> PeerRun:
    """The stored run of Ansor or of a MetaSchedule variant, made now if this machine has none."""
    path = ROOT / "benchmarks" / "peer_runs" / f"{machine_name(target)}.jsonl"
    key = {"workload": workload, "peer": variant, "budget": trials}
    for line in path.read_text().splitlines() if path.exists() else []:
        stored = json.loads(line)
        made, run = stored.pop("key"), PeerRun(**stored)
        if made == key or ({**made, "budget": trials} == key and run.after(trials) is not run):
            return run.after(trials)
    print(f"Running the peer {variant!r} on {workload}, once for this CPU.", file=sys.stderr)
    run = fresh_run(workload, target, variant, trials)
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps({"key": key, **asdict(run)}) + "\n")
    return run


def fresh_run(workload: str, target: dict[str, Any], variant: str, trials: int = TRIALS) -> PeerRun:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "winner.json"
        arguments = [workload, json.dumps(target), variant, str(trials), str(output)]
        host = "ansor" if variant in ("ansor", "harl") else "metaschedule"
        began, command = time.time(), [sys.executable, "-m", f"benchmarks.{host}", *arguments]
        subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
        return PeerRun(round(output.stat().st_mtime - began, 1), **json.loads(output.read_text()))
