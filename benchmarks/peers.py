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
FOLDER = ROOT / "benchmarks" / "peer_runs"


@dataclass(frozen=True)
class PeerRun:
    wall_s: float
    """From the start of the process to a built kernel."""
    trials: int
    trace: Any
    checkpoints: list[dict[str, Any]] = field(default_factory=list)
    """The same three, on the way. No peer looks at its trial limit, so each is a shorter run."""
    failure: str | None = None
    """Why the peer could not tune the program. It then has no trace."""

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
    key = {"workload": workload, "peer": variant, "budget": trials}
    for made, run in stored_runs(target):
        if made == key or ({**made, "budget": trials} == key and run.after(trials) is not run):
            return run.after(trials)
    print(f"Running the peer {variant!r} on {workload}, once for this CPU.", file=sys.stderr)
    store(target, key, run := fresh_run(workload, target, variant, trials))
    return run


def stored_runs(target: dict[str, Any]) -> list[tuple[dict[str, Any], PeerRun]]:
    """This machine's runs, each with its key."""
    path = _path(target)
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [(line.pop("key"), PeerRun(**line)) for line in lines]


def store(target: dict[str, Any], key: dict[str, Any], run: PeerRun) -> None:
    FOLDER.mkdir(exist_ok=True)
    with _path(target).open("a") as file:
        file.write(json.dumps({"key": key, **asdict(run)}) + "\n")


def fresh_run(workload: str, target: dict[str, Any], variant: str, trials: int = TRIALS) -> PeerRun:
    host = "drop_in.ansor_run" if variant in ("ansor", "harl") else "metaschedule"
    return timed_run(f"benchmarks.{host}", workload, json.dumps(target), variant, str(trials))


def timed_run(module: str, *arguments: str) -> PeerRun:
    """Run a module's command, which writes its winner to the path that is its last argument."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "winner.json"
        began, command = time.time(), [sys.executable, "-m", module, *arguments, str(output)]
        subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
        return PeerRun(round(output.stat().st_mtime - began, 1), **json.loads(output.read_text()))


def _path(target: dict[str, Any]) -> Path:
    return FOLDER / f"{machine_name(target)}.jsonl"
