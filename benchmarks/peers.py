"""The peers' runs. They are slow, so each is made once for a CPU and a TVM, and committed."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tvm

ROOT = Path(__file__).parent.parent
TRIALS = 256


@dataclass(frozen=True)
class PeerRun:
    wall_s: float
    """From the start of the process to a built kernel."""
    trials: int
    trace: Any
    early: dict[str, Any] | None = None
    """For Ansor, `wall_s` and `trace` after its first trials."""


def machine_name(target: dict[str, Any]) -> str:
    """What a stored run is valid for: the CPU's model, the thread count and TVM's version."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*:\s*(.*)", info.read_text()) if info.exists() else None
    name = f"{model[1] if model else ''} {target['mcpu']} {target['num-cores']}t"
    return re.sub(r"[^a-z0-9.]+", "-", f"{name} tvm {tvm.__version__}".lower()).strip("-")


def peer_run(workload: str, target: dict[str, Any], variant: str = "warm") -> PeerRun:
    """The stored run of Ansor or of a MetaSchedule variant, made now if this machine has none."""
    path = ROOT / "benchmarks" / "peer_runs" / f"{machine_name(target)}.jsonl"
    key = {"workload": workload, "peer": variant, "budget": TRIALS}
    for line in path.read_text().splitlines() if path.exists() else []:
        stored = json.loads(line)
        if stored.pop("key") == key:
            return PeerRun(**stored)
    print(f"Running the peer {variant!r} on {workload}, once for this CPU.", file=sys.stderr)
    run = fresh_run(workload, target, variant)
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps({"key": key, **asdict(run)}) + "\n")
    return run


def fresh_run(workload: str, target: dict[str, Any], variant: str) -> PeerRun:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "winner.json"
        arguments = [workload, json.dumps(target), variant, str(TRIALS), str(output)]
        host = "ansor" if variant in ("ansor", "harl") else "metaschedule"
        # SketchPolicy's search sometimes aborts the process. It then starts again, with a new seed.
        for seed in ([], ["--seed", "2"], ["--seed", "3"])[: 3 if variant == "ansor" else 1]:
            began, command = time.time(), [sys.executable, "-m", f"benchmarks.{host}", *arguments]
            done = subprocess.run([*command, *seed], cwd=ROOT, stdout=subprocess.DEVNULL)
            if not done.returncode:
                break
        done.check_returncode()
        return PeerRun(round(output.stat().st_mtime - began, 1), **json.loads(output.read_text()))
